"""The hosts, procs and stores of a soak.

Long-lived ones are paused and cut off briefly, but last to the end, where their usage is compared.
Disposable ones are also killed, and replaced.
"""

import os
import re
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ci.labs.network import Host
from ci.soak.values import HANG_TIMEOUT
from ci.soak.workers import Echo, Worker, open_watchdog_links
from ferrule import store
from ferrule.actor import HostMesh, ProcMesh, this_host
from ferrule.alloc import RemoteAllocator, Static
from ferrule.store._client import client_for

_serial = count(1)


class Proc:
    """`dead` is set before a proc is killed or lost, and alone makes an error expected."""

    worker: Any

    def __init__(self, name: str, mesh: ProcMesh, host: Host | None) -> None:
        self.name, self.mesh, self.dead = name, mesh, False
        #: Set whenever a scenario with it begins.
        self.busy = threading.Event()
        self.echo: Any = mesh.spawn(f"{name}-echo", Echo)
        self.pid: int = self.echo.pid.call_one().get(HANG_TIMEOUT)
        if host is not None:
            self.pid = pid_outside(host, self.pid)

    def signal(self, number: signal.Signals) -> None:
        os.kill(self.pid, number)


def pid_outside(host: Host, inner: int) -> int:
    """The id by which this process knows a process of that host."""
    return next(pid for pid in host.processes() if _inner_pid(pid) == inner)


def _inner_pid(pid: int) -> int | None:
    with suppress(OSError):
        return int(re.findall(r"NSpid:.*\t(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    return None


class Store:
    """It has a volume on each host of `hosts`."""

    def __init__(self, name: str, hosts: HostMesh, places: Sequence[Host | None]) -> None:
        self.name, self.dead = f"{name}{next(_serial)}", False
        self.busy = threading.Event()
        each = {"volumes": len(places) // len(hosts)}
        self.mesh = hosts.spawn_procs(each, name=self.name).flatten("all")
        self.volumes = [
            Proc(f"volume {rank} of {self.name}", self.mesh.slice(all=rank), place)
            for rank, place in enumerate(places)
        ]
        store.initialize(mesh=self.mesh, store_name=self.name).get(HANG_TIMEOUT)

    def controller_pid(self) -> int:
        """The controller runs on the client's host."""
        store.keys(store_name=self.name).get(HANG_TIMEOUT)
        pid = client_for(self.name).store.procs[0].status().get(HANG_TIMEOUT)[0].pid
        assert pid is not None
        return pid

    def close(self) -> None:
        store.shutdown(self.name).get(HANG_TIMEOUT)
        self.mesh.stop().get(HANG_TIMEOUT)


class Cluster:
    """Two hosts in one allocation, and a third, which gets lost, in its own.

    With no `hosts`, everything runs on this one.
    """

    def __init__(self, hosts: Sequence[Host], addresses: Sequence[str]) -> None:
        self.hosts, self._addresses = hosts, addresses
        self._places: list[Host | None] = [*hosts] or [None] * 3
        self._main = RemoteAllocator(Static(addresses[:2])).allocate() if hosts else this_host()
        self._main.initialized.get(HANG_TIMEOUT)
        self._spare: HostMesh | None = None
        self.long_lived = [self._worker("long_lived", host) for host in (0, 1)]
        self.long_lived_store = Store("long_lived", self._main, self._places[:2])
        #: By host.
        self.disposable: dict[int, Proc] = {}
        self.disposable_store: Store | None = None

    def _worker(self, kind: str, host: int) -> Proc:
        if not self.hosts:
            hosts = self._main
        elif host < 2:
            hosts = self._main.slice(hosts=host)
        else:
            hosts = self._spare = RemoteAllocator(Static(self._addresses[2:])).allocate()
        name = f"{kind}{next(_serial)}-on-{'abc'[host]}"
        proc = Proc(name, hosts.spawn_procs(name=name), self._places[host])
        proc.worker = proc.mesh.spawn(name, Worker)
        return proc

    def warm_up(self) -> None:
        for hosts in (self._main, this_host()):
            open_watchdog_links(hosts)
        for proc in self.long_lived:
            proc.worker.open_watchdog_links.call_one(self._main).get(HANG_TIMEOUT)

    def workers(self) -> list[Proc]:
        return [
            proc for proc in [*self.long_lived, *self.disposable.copy().values()] if not proc.dead
        ]

    def stores(self) -> list[Store]:
        return [
            one for one in (self.long_lived_store, self.disposable_store) if one and not one.dead
        ]

    def _remove_worker(self, host: int) -> None:
        if proc := self.disposable.pop(host, None):
            proc.mesh.stop().get(HANG_TIMEOUT)
        if host == 2 and self._spare is not None:
            self._spare.shutdown().get(HANG_TIMEOUT)
            self._spare = None

    def replace_worker(self, host: int) -> None:
        self._remove_worker(host)
        self.disposable[host] = self._worker("disposable", host)

    def _remove_store(self) -> None:
        if self.disposable_store is not None:
            self.disposable_store.close()
            self.disposable_store = None

    def replace_store(self) -> None:
        self._remove_store()
        self.disposable_store = Store("disposable", self._main, self._places[:2])

    def add_disposables(self) -> None:
        for host in range(3):
            self.replace_worker(host)
        self.replace_store()

    def remove_disposables(self) -> None:
        self._remove_store()
        for host in range(3):
            self._remove_worker(host)

    def close(self) -> None:
        self.long_lived_store.close()
        self._main.shutdown().get(HANG_TIMEOUT)
        if self.hosts:
            # The stores' controllers ran there.
            this_host().shutdown().get(HANG_TIMEOUT)
