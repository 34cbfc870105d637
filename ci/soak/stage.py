"""The hosts, procs and stores of a soak.

Steady ones are paused and cut off briefly, but last to the end, where their usage is compared.
Mortal ones are also killed, and replaced.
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
from ci.soak.players import Echo, Player
from ci.soak.values import PATIENCE
from ferrule import store
from ferrule.actor import HostMesh, ProcMesh, this_host
from ferrule.alloc import RemoteAllocator, Static

_serial = count(1)


class Proc:
    """`dead` is set before a proc is killed or lost, and is all that excuses an error."""

    player: Any

    def __init__(self, name: str, mesh: ProcMesh, host: Host | None) -> None:
        self.name, self.mesh, self.dead = name, mesh, False
        #: Set whenever a play with it begins.
        self.busy = threading.Event()
        self.echo: Any = mesh.spawn(f"{name}-echo", Echo)
        self.pid: int = self.echo.pid.call_one().get(PATIENCE)
        if host is not None:
            self.pid = next(pid for pid in host.processes() if _inner_pid(pid) == self.pid)

    def signal(self, number: signal.Signals) -> None:
        os.kill(self.pid, number)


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
        store.initialize(mesh=self.mesh, store_name=self.name).get(PATIENCE)

    def close(self) -> None:
        store.shutdown(self.name).get(PATIENCE)
        self.mesh.stop().get(PATIENCE)


class Stage:
    """Two hosts in one allocation, and a third, which gets lost, in its own.

    With no `hosts`, everything runs on this one.
    """

    def __init__(self, hosts: Sequence[Host], workers: Sequence[str]) -> None:
        self.hosts, self._workers = hosts, workers
        self._places: list[Host | None] = [*hosts] or [None] * 3
        self._main = RemoteAllocator(Static(workers[:2])).allocate() if hosts else this_host()
        self._main.initialized.get(PATIENCE)
        self._outpost: HostMesh | None = None
        self.steady = [self._player("steady", host) for host in (0, 1)]
        self.steady_store = Store("steady", self._main, self._places[:2])
        #: By host.
        self.mortal: dict[int, Proc] = {}
        self.mortal_store: Store | None = None

    def _player(self, kind: str, host: int) -> Proc:
        if not self.hosts:
            hosts = self._main
        elif host < 2:
            hosts = self._main.slice(hosts=host)
        else:
            hosts = self._outpost = RemoteAllocator(Static(self._workers[2:])).allocate()
        name = f"{kind}{next(_serial)}-on-{'abc'[host]}"
        proc = Proc(name, hosts.spawn_procs(name=name), self._places[host])
        proc.player = proc.mesh.spawn(name, Player)
        return proc

    def players(self) -> list[Proc]:
        return [proc for proc in [*self.steady, *self.mortal.copy().values()] if not proc.dead]

    def stores(self) -> list[Store]:
        return [one for one in (self.steady_store, self.mortal_store) if one and not one.dead]

    def _remove_player(self, host: int) -> None:
        if proc := self.mortal.pop(host, None):
            proc.mesh.stop().get(PATIENCE)
        if host == 2 and self._outpost is not None:
            self._outpost.shutdown().get(PATIENCE)
            self._outpost = None

    def replace_player(self, host: int) -> None:
        self._remove_player(host)
        self.mortal[host] = self._player("mortal", host)

    def _remove_store(self) -> None:
        if self.mortal_store is not None:
            self.mortal_store.close()
            self.mortal_store = None

    def replace_store(self) -> None:
        self._remove_store()
        self.mortal_store = Store("mortal", self._main, self._places[:2])

    def add_mortals(self) -> None:
        for host in range(3):
            self.replace_player(host)
        self.replace_store()

    def remove_mortals(self) -> None:
        self._remove_store()
        for host in range(3):
            self._remove_player(host)

    def close(self) -> None:
        self.steady_store.close()
        self._main.shutdown().get(PATIENCE)
        if self.hosts:
            # The stores' controllers ran there.
            this_host().shutdown().get(PATIENCE)
