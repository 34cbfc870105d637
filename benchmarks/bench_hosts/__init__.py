"""Many hosts.

The hosts are network namespaces of one machine behind a real sshd, and the client has one too. So
they share its cores, and the network has no delay. A start is timed from before `import ferrule`
to the reply of an actor that is defined in the script; a bare host has an empty home. Every call
is encrypted, and bulk data is not. Raw TCP is one `sendall` and `recv_into` between the same
procs, into the same memory. It needs root.
"""

import json
import shutil
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Row
from ci.labs.network import Host, Network
from ci.labs.pythons import client_environ, client_packages, host_python
from ci.labs.sshd import start_sshd

HERE = Path(__file__).parent
MANY = 32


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


def _make_bare(hosts: Sequence[Host]) -> None:
    for host in hosts:
        shutil.rmtree(host.home / ".cache", ignore_errors=True)


def _starts(lab: _Lab) -> Iterator[Row]:
    one, rounds = lab.network.hosts[:1], []
    for _ in range(5):
        _make_bare(one)
        rounds.append([lab.measure(case, one)["start"] for case in ("start", "start", "login")])
    bare, cached, login = (1e3 * statistics.median(seen) for seen in zip(*rounds, strict=True))
    floor = {"`ssh host true`": login}
    yield Row(
        "Bare SSH host to first reply", "ms", bare, floor, "at most 1 s more", bare <= login + 1e3
    )
    yield Row("The same with the runtime cached", "ms", cached, floor)


def _parallel(lab: _Lab) -> Iterator[Row]:
    slow, hosts = lab.network.folder / "slow-python", lab.network.hosts[:8]
    slow.write_text(f'#!/bin/sh\ncase $1 in -S) sleep 1;; esac\nexec {lab.python} "$@"\n')
    slow.chmod(0o755)
    together = lab.measure("start", hosts, slow)["start"]
    in_turn = lab.measure("start", hosts, slow, FERRULE_PARALLEL_STARTS="1")["start"]
    case, others = "Start 8 hosts whose logins take 1 s each", {"one at a time": in_turn}
    yield Row(case, "s", together, others, "under half", together < in_turn / 2)


def _traffic(lab: _Lab) -> Iterator[Row]:
    seen = lab.measure("traffic", lab.network.hosts[:2])
    ours, monarch = 1e6 * seen["call"], 1e6 * lab.run("monarch_peer.py")
    others = {"Monarch on one host": monarch, "raw TCP": 1e6 * seen["ping"]}
    case = "Encrypted round trip between hosts"
    yield Row(case, "µs", ours, others, "6 times faster than Monarch", 6 * ours <= monarch)
    get, read, raw = (1e3 * seen[name] for name in ("get", "read", "stream"))
    floor = {"raw TCP": raw}
    yield Row(
        "Store get of 256 MiB between hosts", "ms", get, floor, "within 1.5x", get <= 1.5 * raw
    )
    yield Row("Buffer read of 256 MiB between hosts", "ms", read, floor)


def _many(lab: _Lab) -> Iterator[Row]:
    hosts = lab.network.hosts
    _make_bare(hosts)
    floor = {f"{MANY} of `ssh host true` at once": lab.measure("login", hosts)["start"]}
    yield Row(
        f"{MANY} bare hosts to first replies", "s", lab.measure("start", hosts)["start"], floor
    )
    seen = lab.measure("many", hosts)
    yield Row("The same with the runtime cached", "s", seen["start"], floor)
    yield Row(f"One call to all {MANY}", "ms", 1e3 * seen["call"])
    yield Row(f"Shut down {MANY}", "ms", 1e3 * seen["shutdown"])
    yield Row("For each host, the client holds", "descriptors", seen["descriptors"] / MANY)
    yield Row("For each host, its `ssh` takes (PSS)", "MiB", seen["launchers"] / MANY / 2**20)
    yield Row("For each host, an idle client uses", "µs of CPU a second", 1e6 * seen["idle"] / MANY)


def run() -> Iterator[Row]:
    with Network([f"h{number}" for number in range(MANY)], client_packages()) as network:
        lab = _Lab(network)
        for part in (_starts, _traffic, _many, _parallel):
            yield from part(lab)
