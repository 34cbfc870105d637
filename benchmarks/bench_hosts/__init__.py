"""Many hosts.

The hosts are network namespaces of one machine behind a real sshd, and the client has one too. So
they share its cores, and the network has no delay. A start is timed from before `import ferrule`
to the reply of an actor that is defined in the script; a bare host has an empty home. Every call
is encrypted, and bulk data is not. Raw TCP is one `sendall` and `recv_into` between the same
procs, into the same memory. Copies are counted at the client's network interface. Its CPU is that
of all its threads, with one actor on each host. It needs root, and 8 GB of memory.
"""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import OverStarts, Row
from ci.labs.network import Host, Network
from ci.labs.pythons import client_environ, client_packages, host_python
from ci.labs.sshd import start_sshd

HERE = Path(__file__).parent
FEW, MANY, STARTS = 20, 200, 3


class _Lab:
    def __init__(self, network: Network) -> None:
        self.network, self.python = network, host_python(network.folder / "python")
        start_sshd(network)

    def run(self, script: str, *args: str | Path, **env: str) -> Any:
        environ = {**client_environ(), **env}
        output = self.network.client.run(sys.executable, HERE / script, *args, env=environ)
        return json.loads(output.splitlines()[-1])

    def measure(
        self, case: str, hosts: Sequence[Host], python: Path | None = None, **env: str
    ) -> Any:
        return self.run("client.py", case, python or self.python, *(h.name for h in hosts), **env)


def _over(starts: Sequence[dict[str, float]], name: str, factor: float = 1) -> OverStarts:
    return OverStarts(factor * seen[name] for seen in starts)


def _make_bare(hosts: Sequence[Host]) -> None:
    for host in hosts:
        shutil.rmtree(host.home / ".cache", ignore_errors=True)


def _starts(lab: _Lab) -> Iterator[Row]:
    one, rounds = lab.network.hosts[:1], []
    for _ in range(5):
        _make_bare(one)
        rounds.append([lab.measure(case, one)["start"] for case in ("start", "start", "login")])
    bare, cached, login = (OverStarts(seen).times(1e3) for seen in zip(*rounds, strict=True))
    floor = {"`ssh host true`": login}
    yield Row(
        "Bare SSH host to first reply", "ms", bare, floor, "at most 1 s more", bare <= login + 1e3
    )
    yield Row("SSH host with the runtime cached to first reply", "ms", cached, floor)


def _parallel(lab: _Lab) -> Iterator[Row]:
    slow, hosts = lab.network.folder / "slow-python", lab.network.hosts[:8]
    slow.write_text(f'#!/bin/sh\ncase $1 in -S) sleep 1;; esac\nexec {lab.python} "$@"\n')
    slow.chmod(0o755)
    together = lab.measure("start", hosts, slow)["start"]
    in_turn = lab.measure("start", hosts, slow, FERRULE_PARALLEL_STARTS="1")["start"]
    case, others = "Start 8 hosts whose logins take 1 s each", {"one at a time": in_turn}
    yield Row(case, "s", together, others, "under half", together < in_turn / 2)


def _traffic(lab: _Lab) -> Iterator[Row]:
    starts = [lab.measure("traffic", lab.network.hosts[:2]) for _ in range(STARTS)]
    ours = _over(starts, "call", 1e6)
    monarch = OverStarts(1e6 * lab.run("monarch_peer.py") for _ in range(STARTS))
    others = {"Monarch on one host": monarch, "raw TCP": _over(starts, "ping", 1e6)}
    case = "Encrypted round trip between hosts"
    yield Row(case, "µs", ours, others, "6 times faster than Monarch", 6 * ours <= monarch)
    get, read, raw = (_over(starts, name, 1e3) for name in ("get", "read", "stream"))
    floor = {"raw TCP": raw}
    yield Row(
        "Store get of 256 MiB between hosts", "ms", get, floor, "within 1.5x", get <= 1.5 * raw
    )
    yield Row("Buffer read of 256 MiB between hosts", "ms", read, floor)


def _arguments(lab: _Lab) -> Iterator[Row]:
    starts = [lab.measure("arguments", lab.network.hosts[:2]) for _ in range(STARTS)]
    case, other = "A call with 16 MiB to 8 actors on each of 2 hosts", "`call_one` to each"
    ours, each = (_over(starts, name, 1e3) for name in ("mesh", "each"))
    yield Row(case, "ms", ours, {other: each})
    ours, each = (_over(starts, f"{name} copies") for name in ("mesh", "each"))
    goal = "one for each host, within 10%"
    yield Row(f"{case}: the client sends", "copies", ours, {other: each}, goal, ours <= 2.2)


def _many(lab: _Lab) -> Iterator[Row]:
    hosts, few, many = lab.network.hosts, [], []
    _make_bare(hosts)
    floor = {f"{MANY} of `ssh host true` at once": lab.measure("login", hosts)["start"]}
    for _ in range(STARTS):
        many.append(lab.measure("many", hosts))
        few.append(lab.measure("many", hosts[:FEW]))
    # Only the first start finds the hosts bare.
    yield Row(f"{MANY} bare hosts to first replies", "s", many[0]["start"], floor)
    cached = _over(many[1:], "start")
    yield Row(f"{MANY} hosts with the runtime cached to first replies", "s", cached, floor)
    yield Row(f"One call to {MANY} hosts", "ms", _over(many, "call", 1e3))
    yield Row(f"Shut down {MANY} hosts", "s", _over(many, "shutdown"))

    def each_host(case: str, unit: str, name: str, factor: float, first: int = 0) -> Row:
        ours = _over(many[first:], name, factor / MANY)
        others = {f"with {FEW} hosts": _over(few, name, factor / FEW)}
        return Row(f"For each of {MANY} hosts, {case}", unit, ours, others)

    call = each_host("the client's CPU in a call", "µs", "call cpu", 1e6)
    goal, (with_few,) = f"no more than with {FEW}", call.others.values()
    yield replace(call, goal=goal, met=call.ferrule <= with_few)
    yield each_host("the client's CPU in a start", "ms", "start cpu", 1e3, first=1)
    yield each_host("the client's CPU in an idle second", "µs", "idle cpu", 1e6)
    yield each_host("the client holds", "descriptors", "descriptors", 1)
    yield each_host("its `ssh` takes (PSS)", "MiB", "launchers", 2**-20)


def run() -> Iterator[Row]:
    with Network([f"h{number}" for number in range(MANY)], client_packages()) as network:
        lab = _Lab(network)
        for part in (_starts, _traffic, _arguments, _many, _parallel):
            yield from part(lab)
