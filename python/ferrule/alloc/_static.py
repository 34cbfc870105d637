"""Hosts that already run `ferrule worker`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from time import monotonic

from ferrule._errors import ActorError, AllocationError, FerruleValueError, SupervisionError
from ferrule.actor._job import Address, new_id
from ferrule.actor._link import Link
from ferrule.actor._settings import HOST_TIMEOUT
from ferrule.actor._sites import Site
from ferrule.alloc._initializer import Entry, Initializer, Reservation, words
from ferrule.alloc._keys import derive, load_key
from ferrule.alloc._network import parse_address, resolve

WORKER_INBOX = "worker"
#: Failures that mean "not yet": a pod's name and port appear some time after it is scheduled.
_ABSENT = ("Cannot find the address", "os error", "nothing was heard")


def worker_secret(key: bytes) -> bytes:
    return derive(key, b"worker")


class Static(Initializer):
    """Hosts that run `ferrule worker`, each at its `HOST:PORT`.

    `key` is the path or the text of the workers' key file, by default `FERRULE_KEY_FILE`. A worker
    that is not there yet is tried for `wait` seconds, by default the setting `host_timeout`.
    """

    injects = False

    def __init__(
        self,
        addresses: Iterable[str],
        key: str | bytes | os.PathLike[str] | None = None,
        *,
        wait: float | None = None,
    ) -> None:
        self.addresses = words("addresses", addresses)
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


class _WorkerLine:
    def __init__(self, site: Site) -> None:
        self._site, self._session = site, new_id()
        # With no name, the connection is for whichever process listens on the port.
        self.link = Link(Address("", "", "", None), WORKER_INBOX, "The worker", -1, False)
        site.dial(self.link)

    def open(self) -> Entry:
        installed, own = self.link.ask("open", self._session).get()
        return Entry(self, installed, (self._site.reached.get(),), own)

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
        self.link.ask("finish", self._session)._wait(timeout)
        self._site.close()


class _Workers(Reservation):
    def __init__(self, addresses: list[str], secret: bytes, wait: float) -> None:
        super().__init__()
        self._addresses, self._secret, self._wait = addresses, secret, wait

    def acquire(self) -> Sequence[str]:
        return self._addresses

    def _reach(self, address: str) -> Site:
        host, port = parse_address(address)
        route = tuple((ip, port) for ip in resolve(host))
        site = self.take(lambda: Site("", route, self._secret), Site.close)
        site.reached._wait(None)
        if site.lost:
            raise AllocationError(f"{site.lost}.")
        return site

    def enter(self, index: int) -> Entry:
        deadline, pause = monotonic() + self._wait, 0.05
        while True:
            try:
                return _WorkerLine(self._reach(self._addresses[index])).open()
            except AllocationError as error:
                if not any(sign in str(error) for sign in _ABSENT):
                    raise
                if monotonic() >= deadline:
                    raise AllocationError(f"{error} Is `ferrule worker` running there?") from None
            self.pause(pause)
            pause = min(pause * 1.5, 1.0)
