"""A store with two copies and a folder, under load, while one process after another is killed.

No call may fail unless its own proc was the victim, no get may be wrong, and none may be older than
the last put that succeeded.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import ferrule
import ferrule.actor
from ci.labs.network import Host, wait_until
from ci.soak import stored
from ci.soak.cluster import pid_outside
from ci.soak.faults import HOST_TIMEOUT
from ci.soak.resuming import resume_often
from ci.soak.values import HANG_TIMEOUT, WrongValueError
from ferrule import store
from ferrule.actor import (
    Actor,
    ActorError,
    HostMesh,
    ProcMesh,
    SupervisionError,
    endpoint,
    this_host,
)
from ferrule.alloc import RemoteAllocator, Static
from ferrule.store._client import client_for

_NAME = "durable"
_DRIVERS = 2
#: A host is cut off after the first kill, and then after every so many.
_CUT_EVERY = 70


class Client(Actor):
    @endpoint
    def publish(self, place: stored.Place, version: int, part: int) -> None:
        stored.publish(place, version, part)

    @endpoint
    def fetch(self, place: stored.Place, seed: int) -> int:
        return stored.fetch(place, random.Random(seed))


class Site:
    """One host, in an allocation of its own, with a volume and a client of the store."""

    def __init__(self, lab: Host | None, address: str | None) -> None:
        self.lab, self.address = lab, address
        self.hosts: HostMesh = (
            RemoteAllocator(Static([address])).allocate() if address else this_host()
        )
        self.procs = {kind: self.hosts.spawn_procs(name=kind) for kind in ("volume", "client")}
        self.client: Any = self.procs["client"].spawn("client", Client)
        self.client.initialized.get(HANG_TIMEOUT)
        #: Is odd while its client is dead. Only a change of it excuses an error.
        self.deaths = 0

    def pid(self, kind: str) -> int:
        pid = _pid_of(self.procs[kind])
        return pid if self.lab is None else pid_outside(self.lab, pid)


class Driver:
    """Overwrites keys of its own from one host, and reads them from another."""

    def __init__(self, sites: list[Site], name: str, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._sites, self._name, self._rng = sites, name, random.Random(f"{seed} {name}")
        self._versions = count(1)
        #: The versions that a get may give: the last whose put succeeded, and all tried since.
        self.allowed: dict[stored.Place, list[int]] = {}

    def step(self, kind: str = "") -> None:
        rng, kind = self._rng, kind or self._rng.choice(list(stored.WRITERS))
        place, version = stored.Place(_NAME, f"{kind}-{self._name}", kind), next(self._versions)
        living = [site for site in self._sites if not site.deaths % 2]
        reader, writers = rng.choice(living), rng.sample(living, stored.WRITERS[kind])
        before = {site: site.deaths & ~1 for site in (reader, *writers)}
        allowed = self.allowed.get(place, [])
        allowed += [version] if allowed else []
        puts = [w.client.publish.call_one(place, version, n) for n, w in enumerate(writers)]
        calls = [*zip(writers, puts, strict=True)]
        if allowed:
            calls.append((reader, reader.client.fetch.call_one(place, rng.getrandbits(32))))
        errors = [(site, call.exception(2 * HANG_TIMEOUT)) for site, call in calls]
        for site, error in errors:
            if error is not None and not (site.deaths != before[site] and _is_a_death(error)):
                raise AssertionError(
                    f"A call on {place.key} failed, and its proc lives."
                ) from error
        if allowed and errors[-1][1] is None:
            _check_version(place, calls[-1][1].get(), allowed)
        if any(error for _, error in errors[: len(puts)]):
            self.counts["puts ended by their writer's death"] += 1
        else:
            self.allowed[place] = [version]
            self.counts["puts"] += 1

    def check_all(self, reader: Site) -> None:
        """While nothing is being put."""
        for place, allowed in self.allowed.items():
            got = reader.client.fetch.call_one(place, self._rng.getrandbits(32))
            _check_version(place, got.get(2 * HANG_TIMEOUT), allowed)


def _is_a_death(error: BaseException) -> bool:
    """A proc that is cut off may also find that it has lost the store, but never a wrong value."""
    cause = error.exception if isinstance(error, ActorError) else None
    return isinstance(error, SupervisionError) or isinstance(cause, store.StoreError)


def _check_version(place: stored.Place, version: int, allowed: list[int]) -> None:
    if version not in allowed:
        raise WrongValueError(f"{place.key} gave version {version}, not one of {allowed}")


class Killer:
    def __init__(self, sites: list[Site], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._sites, self._rng = sites, random.Random(f"{seed} kills")
        _stats()  # It connects this process.
        saver = client_for(_NAME).store.saver
        assert saver is not None
        self._saver = saver

    def kill_one(self) -> None:
        """Each process is as likely as any other. An agent takes its host's procs along."""
        victims: list[tuple[str, Callable[[], None]]] = [
            ("controller", lambda: _kill(_stats()["controller"]["pid"])),
            ("saver", lambda: _kill(_pid_of(self._saver))),
        ]
        for index, site in enumerate(self._sites):
            victims += [(kind, partial(self._kill_proc, site, kind)) for kind in site.procs]
            if site.lab is not None:
                victims.append(("agent", partial(self._kill_agent, index)))
        kind, kill = self._rng.choice(victims)
        time.sleep(self._rng.uniform(0, 0.2))
        kill()
        self.counts[f"{kind}s killed"] += 1

    def _kill_proc(self, site: Site, kind: str) -> None:
        pid = site.pid(kind)
        site.deaths += kind == "client"
        _kill(pid)
        time.sleep(self._rng.uniform(0, 0.2))
        site.procs[kind].restart(0).get(HANG_TIMEOUT)
        site.deaths += kind == "client"

    def _kill_agent(self, index: int) -> None:
        stat = Path(f"/proc/{self._sites[index].pid('volume')}/stat").read_text()
        self._lose_host(index, partial(_kill, int(stat.rpartition(")")[2].split()[1])))

    def cut_off_a_host(self) -> None:
        index = self._rng.randrange(len(self._sites))
        lab = self._sites[index].lab
        assert lab is not None
        self._lose_host(index, lab.cut, lab.mend)
        self.counts["hosts cut off"] += 1

    def _lose_host(
        self, index: int, begin: Callable[[], None], end: Callable[[], None] = lambda: None
    ) -> None:
        site = self._sites[index]
        pids = [site.pid(kind) for kind in site.procs]
        site.deaths += 1
        begin()
        wait_until(lambda: not any(map(_is_running, pids)), "its procs to end", HANG_TIMEOUT)
        self.await_copies(len(self._sites) - 1)
        end()
        site.hosts.shutdown().get(HANG_TIMEOUT)
        self._sites[index] = Site(site.lab, site.address)
        store.add_volumes(self._sites[index].procs["volume"], store_name=_NAME).get(HANG_TIMEOUT)

    def await_copies(self, volumes: int) -> None:
        """Two copies outlast one death, so the next waits until there are two again."""

        def whole() -> bool:
            stats = _stats()
            if stats["lost"]:
                raise WrongValueError(f"the store has lost {stats['lost']}")
            return sum(it["alive"] for it in stats["volumes"]) == volumes and not stats["degraded"]

        wait_until(whole, "every value to have its copies", HANG_TIMEOUT)


def _stats() -> dict[str, Any]:
    return store.stats(_NAME).get(HANG_TIMEOUT)


def _pid_of(proc: ProcMesh) -> int:
    """On its own host. It waits for a restart that is due."""
    proc.initialized.get(HANG_TIMEOUT)
    [status] = proc.status().get(HANG_TIMEOUT)
    assert status.pid is not None, status
    return status.pid


def _is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not _is_running(pid), f"process {pid} to die", HANG_TIMEOUT)


def _under_load(drivers: list[Driver], steps: Sequence[Callable[[], None]]) -> list[str]:
    stop, failures = threading.Event(), []

    def drive(driver: Driver) -> None:
        try:
            while not stop.wait(0.02):
                driver.step()
        except BaseException:
            failures.append(traceback.format_exc())
            stop.set()

    threads = [threading.Thread(target=drive, args=[driver], daemon=True) for driver in drivers]
    for thread in threads:
        thread.start()
    try:
        for step in steps:
            if not stop.is_set():
                step()
    except Exception:
        failures.append(traceback.format_exc())
    stop.set()
    for thread in threads:
        thread.join()
    return failures


def _survive(
    labs: Sequence[Host], addresses: Sequence[str], kills: int, seed: int
) -> tuple[list[str], Counter[str]]:
    """Gives the failures, and how often each thing happened."""
    ferrule.configure(host_timeout=HOST_TIMEOUT, tcp_peer_timeout=HOST_TIMEOUT)
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    sites = [Site(*pair) for pair in zip(labs, addresses, strict=True)]
    sites = sites or [Site(None, None) for _ in range(3)]
    with tempfile.TemporaryDirectory(prefix="soak") as path:
        # A mesh cannot span allocations, so the store starts on two procs that then stop.
        with this_host().spawn_procs({"volumes": 2}) as first:
            store.initialize(mesh=first, replicas=2, path=path, store_name=_NAME).get(HANG_TIMEOUT)
            for site in sites:
                store.add_volumes(site.procs["volume"], store_name=_NAME).get(HANG_TIMEOUT)
        # Its values are put once, and so last only if each lost copy is made again.
        cold = Driver(sites, "cold", seed)
        killer, drivers = (
            Killer(sites, seed),
            [Driver(sites, f"{n}", seed) for n in range(_DRIVERS)],
        )
        killer.await_copies(len(sites))
        for kind in stored.WRITERS:
            cold.step(kind)

        def fault(cause: Callable[[], None]) -> None:
            cause()
            killer.await_copies(len(sites))
            cold.check_all(sites[killer.counts.total() % len(sites)])

        steps = []
        for number in range(kills):
            steps.append(partial(fault, killer.kill_one))
            if labs and number % _CUT_EVERY == 0:
                steps.append(partial(fault, killer.cut_off_a_host))
        failures = _under_load(drivers, steps)
        if not failures:
            _check_memory_and_folder([cold, *drivers], sites[0], path)
    return failures, sum((driver.counts for driver in drivers), killer.counts)


def _check_memory_and_folder(drivers: list[Driver], reader: Site, path: str) -> None:
    for driver in drivers:
        driver.check_all(reader)
    store.shutdown(_NAME).get(HANG_TIMEOUT)
    store.initialize(path=path, store_name=_NAME).get(HANG_TIMEOUT)
    for driver in drivers:
        driver.check_all(reader)
    store.shutdown(_NAME).get(HANG_TIMEOUT)


def soak_durability(
    labs: Sequence[Host], addresses: Sequence[str], kills: int, restarts: int, seed: int
) -> list[str]:
    """Gives the failures."""
    failures, counts = _survive(labs, addresses, kills, seed) if kills else ([], Counter())
    if restarts and not failures:
        try:
            counts += resume_often(restarts, seed)
        except WrongValueError:
            failures.append(traceback.format_exc())
    summary = "; ".join(f"{what} {times}" for what, times in sorted(counts.items()))
    print(f"soak: {summary}", file=sys.stderr)
    return failures
