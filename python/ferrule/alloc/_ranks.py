"""Joining processes that torchrun, or a launcher like it, has already started into one job.

torch's store is open to anyone who reaches it, so it carries only rank 0's address and a salt.
Between hosts the job's key is derived from that salt and the key file. On one host rank 0 hands a
generated key to the other processes of its user, over a Unix socket.
"""

from __future__ import annotations

import json
import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

from ferrule._errors import (
    AllocationError,
    FerruleTimeoutError,
    FerruleValueError,
    SupervisionError,
)
from ferrule._future import Future
from ferrule._shape import Extent, Point
from ferrule.actor._actor import Actor, endpoint
from ferrule.actor._job import Address, Job, found_job, new_id, start_thread
from ferrule.actor._link import link_to
from ferrule.actor._proc_mesh import ProcMesh
from ferrule.actor._sites import site_of
from ferrule.alloc._keys import VARIABLE, derive, load_key
from ferrule.alloc._network import advertise, is_loopback, listen_for_job, open_toward

if TYPE_CHECKING:
    from ferrule.actor._job import Route
    from ferrule.actor._ports import Port

    #: A rank's process, its host, where it listens, its address, and rank 0's as it found it.
    Card = tuple[str, str, Route, str, str]

_ROSTER = "roster"
_WHO = "Joining ranks on several hosts"
#: By process id: the mesh, and torch's store, which may be serving the other ranks.
_joined: dict[int, tuple[ProcMesh, object]] = {}


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "")
    if text.isdecimal():
        return int(text)
    if default is None:
        raise AllocationError(
            f"{name} is not set to a number, so this process is no rank. Start it with torchrun, "
            "or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        )
    return default


def _host() -> str:
    """Equal for the ranks of one launcher that can reach each other's Unix sockets."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        network = os.stat("/proc/self/ns/net").st_ino
        return f"{file.read().strip()} {network} {os.environ.get('GROUP_RANK')}"


def _torch_store(timeout: float) -> Any:
    try:
        import torch.distributed as dist
    except ImportError:
        raise AllocationError("Ranks find each other through torch, which is missing.") from None
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    try:
        return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
    except (RuntimeError, ValueError) as error:
        raise AllocationError(f"Cannot reach torch's store at MASTER_ADDR: {error}") from error


def _is_this_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _hand_out(listener: socket.socket, secret: bytes) -> None:
    with listener, suppress(OSError):
        while True:
            peer, _ = listener.accept()
            with peer, suppress(OSError):
                if _is_this_user(peer):
                    peer.sendall(secret)


def _collect(salt: str) -> bytes:
    with socket.socket(socket.AF_UNIX) as peer, suppress(OSError):
        peer.connect(f"\0ferrule-key/{salt}")
        if _is_this_user(peer) and len(secret := peer.recv(64, socket.MSG_WAITALL)) == 64:
            return secret
    raise AllocationError("Rank 0 gave no key: it has ended, or runs as another user.")


class _Roster(Actor):
    def __init__(self, size: int) -> None:
        self.cards: list[Card | None] = [None] * size
        self.waiting: list[Port[Any]] = []
        #: The ranks that have taken in the answer, and are ready for each other's calls.
        self.ready: dict[int, Port[None]] = {}

    @endpoint(explicit_response_port=True)
    def arrive(self, port: Port[Any], rank: int, card: Card) -> None:
        self.cards[rank] = card
        self.waiting.append(port)
        if len(self.waiting) == len(self.cards):
            for waiter in self.waiting:
                waiter.send(self.cards)

    @endpoint(explicit_response_port=True)
    def leave(self, port: Port[None], rank: int) -> None:
        self.ready[rank] = port
        if len(self.ready) == len(self.cards):
            # Rank 0 last, since it may exit as soon as it hears.
            for waiter in sorted(self.ready, reverse=True):
                self.ready[waiter].send(None)

    @endpoint
    def missing(self) -> list[int]:
        return [rank for rank, card in enumerate(self.cards) if card is None]


class _Joining:
    def __init__(self, timeout: float) -> None:
        self.rank, self.size = _number("RANK"), _number("WORLD_SIZE")
        if self.rank >= self.size:
            raise AllocationError(f"RANK is {self.rank}, but WORLD_SIZE is only {self.size}.")
        self.timeout, self.deadline = timeout, monotonic() + timeout
        # Without LOCAL_WORLD_SIZE, the ranks are taken to be on several hosts if there is a key.
        on_this_host = _number("LOCAL_WORLD_SIZE", 0 if os.environ.get(VARIABLE) else self.size)
        self.key = load_key(_WHO) if on_this_host < self.size else None
        self.store = _torch_store(timeout)
        self.entry = f"ferrule/root/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.handout: socket.socket | None = None
        self.route: Route = ()
        self.seen_at = ""

    def found(self) -> Job:
        salt = new_id() + new_id()
        here = found_job(self.key and derive(self.key, f"ranks {salt}".encode()))
        assert here.proc is not None
        here.proc.start_service(_ROSTER, "roster", lambda: _Roster(self.size))
        if self.key:
            master = os.environ.get("MASTER_ADDR", "")
            self.route = listen_for_job(master if is_loopback(master) else None)
        else:
            listener = self.handout = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0ferrule-key/{salt}")
            listener.listen(self.size)
            start_thread("key", lambda: _hand_out(listener, here.secret))
        self.store.set(self.entry, json.dumps([here.address.id, _host(), self.route, salt]))
        return here

    def follow(self) -> Job:
        try:
            self.store.wait([self.entry], timedelta(seconds=self.timeout))
            name, host, route, salt = json.loads(self.store.get(self.entry))
        except (RuntimeError, ValueError) as error:
            raise AllocationError(f"Rank 0 did not join in {self.timeout:g} s: {error}") from error
        if host != _host() and not (self.key and route):
            load_key(_WHO)
            raise AllocationError(f"{_WHO} needs a key, and {VARIABLE} is not set for rank 0.")
        here = found_job(derive(self.key, f"ranks {salt}".encode()) if self.key else _collect(salt))
        here.root = Address(name, name, name, None)
        if host == _host():
            here.address.site = name
            return here
        here.routes[name] = tuple((ip, port) for ip, port in route)
        site = site_of(name)
        site.reached._wait(None)
        if site.lost:
            raise AllocationError(f"Rank {self.rank} cannot join rank 0: {site.lost}.")
        self.seen_at = site.reached.get()[0]
        if _number("LOCAL_RANK", 0) == 0:
            open_toward(self.seen_at)
            self.route = here.routes[here.address.site]
        return here

    def ask(self, here: Job, *message: Any) -> Any:
        roster = link_to(here.root, _ROSTER, "Rank 0")
        reply: Future[Any] = roster.ask(*message)
        try:
            with suppress(FerruleTimeoutError):
                return reply.get(max(0.0, self.deadline - monotonic()))
            missing = roster.ask("missing").get(5)
        except (SupervisionError, FerruleTimeoutError) as error:
            raise AllocationError(f"Rank {self.rank} could not join. {error}") from None
        raise AllocationError(
            f"After {self.timeout:g} s, {len(missing)} of {self.size} ranks have not joined: "
            f"{', '.join(map(str, missing[:16]))}. Every rank must make this call."
        )

    def run(self) -> ProcMesh:
        here = self.follow() if self.rank else self.found()
        card = here.address.id, _host(), self.route, here.advertised, self.seen_at
        try:
            cards = self.ask(here, "arrive", self.rank, card)
        finally:
            if self.handout is not None:
                self.handout.shutdown(socket.SHUT_RDWR)
        mesh = _take_place(here, self.rank, cards)
        self.ask(here, "leave", self.rank)
        return mesh


def _take_place(here: Job, rank: int, cards: list[Card]) -> ProcMesh:
    """The ranks of one host are one site, behind the port of the first of them that listens."""
    hosts: dict[str, list[int]] = {}
    for index, card in enumerate(cards):
        hosts.setdefault(card[1], []).append(index)
    sites = {}
    for host, ranks in hosts.items():
        name, _, route, advertised, _ = next((cards[r] for r in ranks if cards[r][2]), cards[0])
        sites[host] = name
        if route:
            here.routes[name] = route
        if rank in ranks:
            here.address.site = name
            seen_at = next((card[4] for card in cards if card[4]), "127.0.0.1")
            advertise(seen_at if 0 in ranks else advertised)
    each = len(cards) // len(hosts)
    blocks = [list(range(first, first + each)) for first in range(0, len(cards), each)]
    even = list(hosts.values()) == blocks
    extent = (
        Extent(["hosts", "gpus"], [len(hosts), each]) if even else Extent(["ranks"], [len(cards)])
    )
    assert here.proc is not None
    here.point = here.proc.point = Point(rank, extent)
    members = [
        (Address(name, name, sites[host], None), r) for r, (name, host, *_) in enumerate(cards)
    ]
    return ProcMesh("ranks", extent, members)


def join_ranks(timeout: float = 300.0) -> ProcMesh:
    """Makes the ranks that torchrun started one job, and returns them as a mesh, in order.

    Every rank calls it, before any other use of actors, and it returns once all have. The mesh is
    `{"hosts": nodes, "gpus": ranks on each}`, or `{"ranks": all}` if the nodes differ. Ranks on
    several hosts need the same key in `FERRULE_KEY_FILE`.
    """
    if not (isinstance(timeout, (int, float)) and 0 < timeout < 1e9):
        raise FerruleValueError(f"timeout is a number of seconds above 0, not {timeout!r}.")
    if os.getpid() not in _joined:
        joining = _Joining(timeout)
        _joined[os.getpid()] = joining.run(), joining.store
    return _joined[os.getpid()][0]
