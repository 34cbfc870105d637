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
from typing import Any, NamedTuple

from ferrule._errors import (
    AllocationError,
    FerruleTimeoutError,
    FerruleValueError,
    SupervisionError,
)
from ferrule._future import Future, deadline_after, time_left
from ferrule._hosts import admit_agent
from ferrule._keys import VARIABLE, derive, load_key
from ferrule._messaging import (
    SEEDS,
    Address,
    Job,
    Member,
    Route,
    advertise,
    advertised_ip,
    is_loopback,
    link_to,
    listen_for_job,
    new_id,
    open_toward,
    peer_host,
    route_to,
    set_members,
    set_route,
    start_job,
)
from ferrule._runtime import Actor, Port, endpoint, main_proc
from ferrule._shape import Extent, Point
from ferrule._threads import start_thread
from ferrule.actor import ProcMesh


class _RankInfo(NamedTuple):
    """What a rank tells the others of itself."""

    process: str
    #: From `_machine`.
    machine: str
    #: Where it listens, if it does.
    route: Route
    advertised_ip: str
    #: Rank 0's address, as this rank reached it.
    root_ip: str


_RENDEZVOUS = "rendezvous"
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


def _machine() -> str:
    """Equal for the ranks of one launcher that can reach each other's Unix sockets."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        network = os.stat("/proc/self/ns/net").st_ino
        return f"{file.read().strip()} {network} {os.environ.get('GROUP_RANK')}"


def _admit_siblings() -> None:
    """torchrun is to its ranks what an agent is to its procs. Any other parent, such as a shell,
    has children that are no part of the job."""
    parent = os.getppid()
    with suppress(OSError), open(f"/proc/{parent}/cmdline", "rb") as file:
        words = {os.path.basename(word) for word in file.read().split(b"\0")[:4]}
        if words & {b"torchrun", b"torch.distributed.run", b"torch.distributed.launch"}:
            admit_agent(parent)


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


class _Rendezvous(Actor):
    def __init__(self, size: int) -> None:
        self.infos: list[_RankInfo | None] = [None] * size
        self.waiting: list[Port[Any]] = []
        #: The ranks that have taken in the answer, and are ready for each other's calls.
        self.ready: dict[int, Port[None]] = {}

    @endpoint(explicit_response_port=True)
    def arrive(self, port: Port[Any], rank: int, info: _RankInfo) -> None:
        self.infos[rank] = info
        self.waiting.append(port)
        if len(self.waiting) == len(self.infos):
            for waiter in self.waiting:
                waiter.send(self.infos)

    @endpoint(explicit_response_port=True)
    def leave(self, port: Port[None], rank: int) -> None:
        self.ready[rank] = port
        if len(self.ready) == len(self.infos):
            # Rank 0 last, since it may exit as soon as it hears.
            for waiter in sorted(self.ready, reverse=True):
                self.ready[waiter].send(None)

    @endpoint
    def missing(self) -> list[int]:
        return [rank for rank, info in enumerate(self.infos) if info is None]


class _Joining:
    def __init__(self, timeout: float) -> None:
        self.rank, self.size = _number("RANK"), _number("WORLD_SIZE")
        if self.rank >= self.size:
            raise AllocationError(f"RANK is {self.rank}, but WORLD_SIZE is only {self.size}.")
        self.timeout, self.deadline = timeout, deadline_after(timeout)
        # Without LOCAL_WORLD_SIZE, the ranks are taken to be on several hosts if there is a key.
        on_this_host = _number("LOCAL_WORLD_SIZE", 0 if os.environ.get(VARIABLE) else self.size)
        self.key = load_key(_WHO) if on_this_host < self.size else None
        self.store = _torch_store(timeout)
        self.entry = f"ferrule/root/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.handout: socket.socket | None = None
        self.route: Route = ()
        self.root_ip = ""

    def lead(self) -> Job:
        salt = new_id() + new_id()
        here = start_job(self.key and derive(self.key, f"ranks {salt}".encode()))
        main_proc().start_service(_RENDEZVOUS, "rendezvous", lambda: _Rendezvous(self.size))
        if self.key:
            master = os.environ.get("MASTER_ADDR", "")
            self.route = listen_for_job(master if is_loopback(master) else None)
        else:
            listener = self.handout = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0ferrule-key/{salt}")
            listener.listen(self.size)
            start_thread("key", lambda: _hand_out(listener, here.secret))
        self.store.set(self.entry, json.dumps([here.address.id, _machine(), self.route, salt]))
        return here

    def follow(self) -> Job:
        try:
            self.store.wait([self.entry], timedelta(seconds=self.timeout))
            name, host, route, salt = json.loads(self.store.get(self.entry))
        except (RuntimeError, ValueError) as error:
            raise AllocationError(f"Rank 0 did not join in {self.timeout:g} s: {error}") from error
        if host != _machine() and not (self.key and route):
            load_key(_WHO)
            raise AllocationError(f"{_WHO} needs a key, and {VARIABLE} is not set for rank 0.")
        secret = derive(self.key, f"ranks {salt}".encode()) if self.key else _collect(salt)
        is_beside_root = host == _machine()
        address = Address.of_process(new_id(), name if is_beside_root else None)
        here = start_job(secret, address=address, root=Address.of_process(name))
        if is_beside_root:
            return here
        set_route(name, tuple((ip, port) for ip, port in route))
        self.root_ip = peer_host(name).wait() or ""
        if not self.root_ip:
            raise AllocationError(f"Rank {self.rank} cannot join rank 0: {peer_host(name).lost}.")
        if _number("LOCAL_RANK", 0) == 0:
            open_toward(self.root_ip)
            self.route = route_to(address.host_id)
        return here

    def ask(self, here: Job, *message: Any) -> Any:
        rendezvous = link_to(here.root, _RENDEZVOUS, "Rank 0")
        reply: Future[Any] = rendezvous.ask(*message)
        try:
            with suppress(FerruleTimeoutError):
                return reply.get(time_left(self.deadline))
            missing = rendezvous.ask("missing").get(5)
        except (SupervisionError, FerruleTimeoutError) as error:
            raise AllocationError(f"Rank {self.rank} could not join. {error}") from None
        raise AllocationError(
            f"After {self.timeout:g} s, {len(missing)} of {self.size} ranks have not joined: "
            f"{', '.join(map(str, missing[:16]))}. Every rank must make this call."
        )

    def run(self) -> ProcMesh:
        _admit_siblings()
        here = self.follow() if self.rank else self.lead()
        info = _RankInfo(here.address.id, _machine(), self.route, advertised_ip(), self.root_ip)
        try:
            infos = self.ask(here, "arrive", self.rank, info)
        finally:
            if self.handout is not None:
                self.handout.shutdown(socket.SHUT_RDWR)
        mesh = _take_place(here, self.rank, infos)
        self.ask(here, "leave", self.rank)
        return mesh


def _take_place(here: Job, rank: int, infos: list[_RankInfo]) -> ProcMesh:
    """The ranks of one machine are one host, behind the port of the first of them that listens."""
    hosts: dict[str, list[int]] = {}
    for index, info in enumerate(infos):
        hosts.setdefault(info.machine, []).append(index)
    host_ids = {}
    for machine, ranks in hosts.items():
        listener = next((infos[r] for r in ranks if infos[r].route), infos[0])
        host_ids[machine] = listener.process
        if listener.route:
            set_route(listener.process, listener.route)
        if rank in ranks:
            root_ip = next((info.root_ip for info in infos if info.root_ip), "127.0.0.1")
            advertise(root_ip if 0 in ranks else listener.advertised_ip)
    each = len(infos) // len(hosts)
    blocks = [list(range(first, first + each)) for first in range(0, len(infos), each)]
    even = list(hosts.values()) == blocks
    extent = (
        Extent(["hosts", "gpus"], [len(hosts), each]) if even else Extent(["ranks"], [len(infos)])
    )
    main_proc().point = Point(rank, extent)
    here.set_place(host_ids[infos[rank].machine], main_proc().point)
    members = [
        (Address.of_process(info.process, host_ids[info.machine]), index)
        for index, info in enumerate(infos)
    ]
    known = members if rank < SEEDS else members[:SEEDS]
    set_members("ranks", [Member(address) for address, _ in known])
    return ProcMesh("ranks", extent, members)


def join_ranks(timeout: float = 300.0) -> ProcMesh:
    """Makes the ranks that torchrun started one job.

    Every rank calls it, before any other use of actors, and it returns once all have. Ranks on
    several hosts need the same key in `FERRULE_KEY_FILE`.

    Args:
        timeout: The most seconds to wait for the other ranks.

    Returns:
        The ranks in order: `{"hosts": nodes, "gpus": ranks on each}`, or `{"ranks": all}` if the
        nodes differ.

    Raises:
        AllocationError: This process is no rank, the key is missing, or a rank did not join.
        ValueError: This process has already used actors, or `timeout` is not above 0.
    """
    if not (isinstance(timeout, (int, float)) and 0 < timeout < 1e9):
        raise FerruleValueError(f"timeout is a number of seconds above 0, not {timeout!r}.")
    if os.getpid() not in _joined:
        joining = _Joining(timeout)
        _joined[os.getpid()] = joining.run(), joining.store
    return _joined[os.getpid()][0]
