"""The options of `ferrule check`, its hosts, and the order of its checks."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count, permutations
from typing import NamedTuple, TypeVar

import ferrule.actor
from ferrule import FerruleError, FerruleValueError, Future, _info, _settings, alloc
from ferrule._check._host import describe_host
from ferrule._check._paths import PATIENCE, Party, client_party, try_paths, try_store
from ferrule._check._probe import Probe, cause
from ferrule._check._report import Host, Pair, Report, Trial, blocked_line, host_lines, pair_lines
from ferrule.actor import HostMesh
from ferrule.buffer import RDMABuffer

T = TypeVar("T")

_BACKENDS = ("local", "rdma", "tcp")
_FORCED = "FERRULE_BUFFER_BACKEND"
#: With more hosts than this, each is checked only with its two neighbours.
_ALL_PAIRS_UP_TO = 8
#: After a failed start, this many hosts are started again at a time, each by itself.
_STARTS = 64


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


def _each_alone(args: argparse.Namespace) -> list[alloc.Launcher]:
    """A launcher for each host, if there are several and the user named them."""
    launchers = [
        _launcher(argparse.Namespace(**vars(args) | {option: [name]}))
        for option in ("ssh", "workers")
        for name in getattr(args, option) or ()
    ]
    return list(filter(None, launchers)) if len(launchers) > 1 else []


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
        yield from permutations(range(hosts), 2)
    else:
        yield from ((host, (host + step) % hosts) for host in range(hosts) for step in (1, -1))


def _memories(reader: Host, owner: Host, every: bool) -> Iterator[tuple[int | None, int | None]]:
    """Within a host each GPU reads the next, and between hosts the one of its own number."""
    yield None, None
    gpus = min(reader.gpus, owner.gpus)
    for gpu in range(gpus if every else min(gpus, 1)):
        yield gpu, (gpu + 1) % gpus if reader is owner else gpu


class _Checks:
    """Runs one transfer at a time, so that each has the links to itself."""

    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        #: Each trial has patterns of its own, so that stale bytes cannot pass.
        self._seeds = count(1, 3)

    def _wait(self, call: Future[T]) -> T:
        return call.get(PATIENCE + 4 * self._timeout)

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
            return Trial(backend, "failed", cause(error))

    def pair(self, reader: _End, owner: _End) -> Pair:
        pair = Pair(reader.host.name, reader.memory, owner.host.name, owner.memory)
        pair.trials = [self._trial(reader, owner, backend) for backend in _BACKENDS]
        seed = next(self._seeds)
        try:
            if isinstance(handle := self._offer(owner, seed, None), str):
                reason = handle
            else:
                choice = reader.probe.choose.call_one(handle, reader.gpu, seed, self._timeout)
                pair.chosen, pair.explanation = self._wait(choice)
                return pair
        except FerruleError as error:
            reason = cause(error)
        if forced := owner.host.variables.get(_FORCED) or reader.host.variables.get(_FORCED):
            reason = f"with {_FORCED}={forced}: {reason}"
        pair.trials.append(Trial("auto", "failed", reason))
        return pair


class _Run:
    """Fills a report, and prints each part as it is found."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._report = args, Report(args.size)

    def _show(self, lines: Iterable[str]) -> None:
        if not self._args.json:
            rows = (row for line in lines for row in line.split("\n"))
            print(*map(_info.printable, rows), "", sep="\n", flush=True)

    def fail(self, error: FerruleError) -> None:
        # Below its heading a failed start names the hosts, which an earlier one may have done.
        is_start = isinstance(error, alloc.AllocationError)
        named = cause(error).split("\n", 1)[-1] if is_start else cause(error)
        if any(named in known for known in self._report.errors):
            return
        if self._report.client is None:
            self._report.client = describe_host()
            self._show(host_lines(self._report.client, "client"))
        self._report.errors.append(cause(error))
        self._show([f"FAILED: {cause(error)}"])

    def _allocate(self, launcher: alloc.Launcher | None) -> HostMesh:
        if launcher is None:
            return alloc.ProcessAllocator().allocate()
        return alloc.RemoteAllocator(launcher, interface=self._args.interface).allocate()

    def check(self, launcher: alloc.Launcher | None) -> None:
        with self._allocate(launcher) as mesh:
            if self._has_started(mesh):
                return self._check_hosts(mesh, launcher is not None)
        # One host that fails releases all, which would leave the good ones out of the report.
        alone = _each_alone(self._args)
        for first in range(0, len(alone), _STARTS):
            with ExitStack() as held:
                some = alone[first : first + _STARTS]
                for mesh in [held.enter_context(self._allocate(each)) for each in some]:
                    if self._has_started(mesh):
                        self._check_hosts(mesh, True)

    def _has_started(self, mesh: HostMesh) -> bool:
        try:
            mesh.initialized.get()
        except FerruleError as error:
            self.fail(error)
            return False
        return True

    def _check_hosts(self, mesh: HostMesh, is_remote: bool) -> None:
        report, args = self._report, self._args
        procs = mesh.spawn_procs({"ends": 2}, name="check")
        spawned = procs.spawn("probes", Probe).flatten("rank")
        probes = [spawned.slice(rank=rank) for rank in range(len(procs))]
        calls = [reader.describe.call_one() for reader in probes[0::2]]
        hosts: list[Host] = []
        parties: list[Party] = []
        for call, reader, owner in zip(calls, probes[0::2], probes[1::2], strict=True):
            try:
                hosts.append(call.get(PATIENCE))
            except FerruleError as error:
                self.fail(error)
                continue
            parties.append(Party(hosts[-1].name, reader, owner))
            self._show(host_lines(hosts[-1]))
        report.hosts += hosts
        cut: set[tuple[int, int]] = set()
        if is_remote and parties:
            parties.append(client_party())
            cut = self._check_paths(parties)
        checks = _Checks(args.size, args.timeout)
        for near, far in _host_pairs(len(hosts), args.all_pairs):
            if (near, far) in cut:
                continue
            for mine, theirs in _memories(hosts[near], hosts[far], args.all_gpus):
                reading = _End(hosts[near], parties[near].reader, mine)
                owning = _End(hosts[far], parties[far].owner, theirs)
                report.pairs.append(checks.pair(reading, owning))
                self._show(pair_lines(report.pairs[-1]))
        if not report.failures():
            failure = try_store(procs.slice(ends=1), parties)
            report.store = failure or "ok"
            self._show([f"FAILED: the store: {failure}" if failure else "store: put and get work"])

    def _check_paths(self, parties: list[Party]) -> set[tuple[int, int]]:
        """Returns the readers and owners between which no buffer can move."""
        found = try_paths(parties, self._args.timeout)
        tried = 2 * len(parties) * (len(parties) - 1)
        self._report.paths += tried
        self._report.blocked += [path for _, path in found]
        summary = f"paths: {tried - len(found)} of {tried} work, for messages and buffers"
        self._show([summary, *(blocked_line(path) for _, path in found)])
        return {ends for ends, path in found if path.kind == "buffers"}

    def finish(self) -> int:
        failures = self._report.failures()
        if self._args.json:
            print(json.dumps({"ok": not failures, **asdict(self._report)}, indent=2))
        elif failures:
            print(f"FAILED: {'; '.join(failures)}")
        else:
            print(f"ok: every transfer of {self._report.size} bytes arrived whole")
        return 1 if failures else 0


def run(args: argparse.Namespace) -> int:
    checks = _Run(args)
    # A proc that dies fails its checks, and the others go on.
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    try:
        try:
            launcher = _launcher(args)
        except FerruleValueError as error:
            print(f"ferrule: {error}", file=sys.stderr)
            return 2
        checks.check(launcher)
    except FerruleError as error:
        checks.fail(error)
    return checks.finish()
