"""Hosts that already run `ferrule worker`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial

from ferrule._errors import ActorError, AllocationError, FerruleValueError, SupervisionError
from ferrule._future import deadline_after, time_left, wait_for
from ferrule._keys import derive, load_key
from ferrule._messaging import HOST_TIMEOUT, Address, Link, PeerHost, new_id, parse_address, resolve
from ferrule.alloc._remote import HostEntry, Launcher, Reservation, string_list

WORKER_INBOX = "worker"


def worker_secret(key: bytes) -> bytes:
    return derive(key, b"worker")


class Static(Launcher):
    """Hosts that run `ferrule worker`.

    Args:
        addresses: Each worker's `HOST:PORT`.
        key: The path or the text of the workers' key file, by default `FERRULE_KEY_FILE`.
        wait: Seconds to keep trying a worker that is not there yet, by default the setting
            `host_timeout`.

    Raises:
        ValueError: There is no address, or one lacks its host or port.
        AllocationError: The key is missing, malformed or open to other users.
    """

    injects = False

    def __init__(
        self,
        addresses: Iterable[str],
        key: str | bytes | os.PathLike[str] | None = None,
        *,
        wait: float | None = None,
    ) -> None:
        self.addresses = string_list("addresses", addresses)
        self.size = len(self.addresses)
        if not self.addresses:
            raise FerruleValueError("Static needs the address of at least one worker.")
        for address in self.addresses:
            if not all(parse_address(address)):
                raise FerruleValueError(f"A worker's address has a host and a port: {address!r}.")
        if wait is not None and not (isinstance(wait, (int, float)) and wait >= 0):
            raise FerruleValueError(f"wait is a number of seconds, not {wait!r}.")
        self._wait, self._secret = wait, worker_secret(load_key("Static", key))

    def reserve(self) -> Reservation:
        wait = HOST_TIMEOUT.get() if self._wait is None else self._wait
        return _Workers(self.addresses, self._secret, wait)


class _WorkerPipe:
    def __init__(self, peer: PeerHost) -> None:
        self._peer, self._session = peer, new_id()
        # With no name, the connection is for whichever process listens on the port.
        self.link = Link(Address.of_process(""), WORKER_INBOX, "The worker")
        self.link.dial_through(peer)

    def open(self) -> HostEntry:
        installed, own = self.link.ask("open", self._session).get()
        return HostEntry(self, installed, (self._peer.reached.get(),), own)

    def exchange(self, message: bytes) -> str:
        try:
            return str(self.link.ask("exchange", self._session, message).get())
        except (ActorError, SupervisionError) as error:
            return ascii(("refused", str(error).partition("\n")[0]))

    def output(self) -> list[str]:
        return []

    def hang_up(self) -> None:
        self.link.tell("hang_up", self._session)

    def finish(self, timeout: float) -> None:
        wait_for(self.link.ask("finish", self._session), timeout)
        self._peer.close()


class _Workers(Reservation):
    def __init__(self, addresses: list[str], secret: bytes, wait: float) -> None:
        super().__init__()
        self._addresses, self._secret, self._wait = addresses, secret, wait

    def acquire(self) -> Sequence[str]:
        return self._addresses

    def _enter(self, index: int) -> HostEntry:
        """Tries again until something answers: a pod's name and port appear after it is placed."""
        host, port = parse_address(self._addresses[index])
        deadline, pause = deadline_after(self._wait), 0.05
        while True:
            try:
                route = tuple((ip, port) for ip in resolve(host))
            except AllocationError as error:
                failure = str(error)
            else:
                peer = self.take(partial(PeerHost, "", route, self._secret), PeerHost.close)
                if peer.wait():
                    return _WorkerPipe(peer).open()
                failure = f"{peer.lost}."
                if peer.refused:
                    raise AllocationError(failure)
            if not time_left(deadline):
                raise AllocationError(f"{failure} Is `ferrule worker` running there?")
            self.pause(pause)
            pause = min(pause * 1.5, 1.0)
