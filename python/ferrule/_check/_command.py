"""The options of `ferrule check`, its hosts, and the order of its checks."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import combinations, count
from typing import NamedTuple, TypeVar

import ferrule.actor
from ferrule import FerruleError, FerruleValueError, Future, _info, _settings, alloc
from ferrule._check._probe import Probe
from ferrule._check._report import Host, Pair, Trial, host_lines, pair_lines
from ferrule.actor import ActorError, HostMesh
from ferrule.buffer import RDMABuffer

T = TypeVar("T")

_BACKENDS = ("local", "rdma", "tcp")
#: With more hosts than this, each is checked only with the next.
_ALL_PAIRS_UP_TO = 8
#: Seconds that a proc may take to start, to import torch or to fill its memory.
_PATIENCE = 300.0


def _option(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"cannot be {text!r}: {error}") from None

    return checked


def _size(text: str) -> int:
    if not 1 <= (size := _settings.size(text)) <= 16 << 30:
        raise ValueError("use a size from 1 byte to 16GiB")
    return size


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number = _option(_settings.count)
    hosts = parser.add_argument_group(
        "hosts", "By default this host, or inside a Slurm allocation all of its nodes."
    )
    where = hosts.add_mutually_exclusive_group().add_argument
    where("--here", action="store_true", help="only this host")
    where("--ssh", type=_names, metavar="HOST,...", help="hosts to log in to")
    where("--workers", type=_names, metavar="HOST:PORT,...", help="hosts that run `ferrule worker`")
    where("--slurm", type=number, metavar="NODES", help="nodes of this allocation, or of a new job")
    where("--ray", type=number, metavar="NODES", help="nodes of a running Ray cluster")
    add = hosts.add_argument
    add("--gpus-per-node", type=number, metavar="N", help="GPUs to reserve from Slurm or Ray")
    add("--python", metavar="PATH", help="the interpreter on ssh, Slurm or Ray hosts")
    add("--interface", metavar="NAME", help="the network interface that every host is to use")
    add = parser.add_argument
    add("--size", type=_option(_size), default=256 << 20, help="of each transfer (256MiB)")
    add("--timeout", type=_option(_settings.seconds), default=60.0, help="for each transfer (60 s)")
    add("--all-gpus", action="store_true", help="check each GPU, and not only the first")
    add("--all-pairs", action="store_true", help=f"even among over {_ALL_PAIRS_UP_TO} hosts")
    add("--json", action="store_true", help="print JSON")


def _launcher(args: argparse.Namespace) -> alloc.Launcher | None:
    """`None` stands for this host alone."""
    python = {"python": args.python} if args.python else {}
    is_named = args.here or args.ray or args.ssh is not None or args.workers is not None
    if args.slurm or (not is_named and "SLURM_JOB_ID" in os.environ):
        return alloc.Slurm(args.slurm, gpus_per_node=args.gpus_per_node, **python)
    if args.ray:
        return alloc.Ray(args.ray, gpus_per_node=args.gpus_per_node or 0, **python)
    if args.gpus_per_node:
        raise FerruleValueError("--gpus-per-node goes with --slurm or --ray.")
    if args.ssh is not None:
        return alloc.SSH(args.ssh, **python)
    if args.python:
        raise FerruleValueError("--python goes with --ssh, --slurm or --ray.")
    if args.workers is not None:
        return alloc.Static(args.workers)
    if args.interface:
        raise FerruleValueError("--interface goes with --ssh, --workers, --slurm or --ray.")
    return None


class _End(NamedTuple):
    host: Host
    probe: Probe
    gpu: int | None

    @property
    def memory(self) -> str:
        return "host" if self.gpu is None else f"gpu {self.gpu}"


def _host_pairs(hosts: int, every: bool) -> Iterator[tuple[int, int]]:
    yield from ((host, host) for host in range(hosts))
    if every or hosts <= _ALL_PAIRS_UP_TO:
        yield from combinations(range(hosts), 2)
    else:
        yield from ((host, (host + 1) % hosts) for host in range(hosts))


def _memories(reader: Host, owner: Host, every: bool) -> Iterator[tuple[int | None, int | None]]:
    """Within a host each GPU reads the next, and between hosts the one of its own number."""
    yield None, None
    gpus = min(reader.gpus, owner.gpus)
    for gpu in range(gpus if every else min(gpus, 1)):
        yield gpu, (gpu + 1) % gpus if reader is owner else gpu


def _cause(error: FerruleError) -> str:
    cause = error.exception if isinstance(error, ActorError) else error
    return str(cause) or type(cause).__name__


class _Checks:
    """Runs one transfer at a time, so that each has the links to itself."""

    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        #: Each trial has patterns of its own, so that stale bytes cannot pass.
        self._seeds = count(1, 3)

    def _wait(self, call: Future[T]) -> T:
        return call.get(_PATIENCE + 4 * self._timeout)

    def _offer(self, owner: _End, seed: int, backend: str | None) -> RDMABuffer | str:
        return self._wait(owner.probe.offer.call_one(owner.gpu, self._size, seed, backend))

    def _trial(self, reader: _End, owner: _End, backend: str) -> Trial:
        seed = next(self._seeds)
        try:
            if isinstance(handle := self._offer(owner, seed, backend), str):
                return Trial(backend, "unavailable", handle)
            measure = reader.probe.measure.call_one
            trial = self._wait(measure(handle, backend, reader.gpu, seed, self._timeout))
            if trial.status == "ok":
                self._wait(owner.probe.verify_written.call_one(seed))
            return trial
        except FerruleError as error:
            return Trial(backend, "failed", _cause(error))

    def pair(self, reader: _End, owner: _End) -> Pair:
        pair = Pair(reader.host.name, reader.memory, owner.host.name, owner.memory)
        pair.trials = [self._trial(reader, owner, backend) for backend in _BACKENDS]
        seed = next(self._seeds)
        try:
            if isinstance(handle := self._offer(owner, seed, None), str):
                pair.trials.append(Trial("auto", "failed", handle))
            else:
                choice = reader.probe.choose.call_one(handle, reader.gpu, seed, self._timeout)
                pair.chosen, pair.explanation = self._wait(choice)
        except FerruleError as error:
            pair.trials.append(Trial("auto", "failed", _cause(error)))
        return pair


def _check(mesh: HostMesh, args: argparse.Namespace) -> bool:
    def show(lines: Iterable[str]) -> None:
        if not args.json:
            print(*map(_info.printable, lines), "", sep="\n", flush=True)

    mesh.initialized.get()
    procs = mesh.spawn_procs({"ends": 2}, name="check")
    spawned = procs.spawn("probes", Probe).flatten("rank")
    probes = [spawned.slice(rank=rank) for rank in range(len(procs))]
    readers, owners = probes[0::2], probes[1::2]
    hosts = [call.get(_PATIENCE) for call in [probe.describe.call_one() for probe in readers]]
    for host in hosts:
        show(host_lines(host))
    checks, pairs = _Checks(args.size, args.timeout), []
    for near, far in _host_pairs(len(hosts), args.all_pairs):
        for mine, theirs in _memories(hosts[near], hosts[far], args.all_gpus):
            ends = _End(hosts[near], readers[near], mine), _End(hosts[far], owners[far], theirs)
            pairs.append(checks.pair(*ends))
            show(pair_lines(pairs[-1]))
    failed = sum(not pair.ok for pair in pairs)
    if args.json:
        found = {"hosts": list(map(asdict, hosts)), "pairs": list(map(asdict, pairs))}
        print(json.dumps({"ok": not failed, "size": args.size, **found}, indent=2))
    elif failed:
        print(f"FAILED: {failed} of {len(pairs)} checks, with {args.size} bytes in each transfer")
    else:
        print(f"ok: every transfer of {args.size} bytes arrived whole")
    return not failed


def run(args: argparse.Namespace) -> int:
    launcher = _launcher(args)
    # A proc that dies fails its checks, and the others go on.
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    if launcher is None:
        allocator: alloc.Allocator = alloc.ProcessAllocator()
    else:
        allocator = alloc.RemoteAllocator(launcher, interface=args.interface)
    with allocator.allocate() as mesh:
        return 0 if _check(mesh, args) else 1
