"""Seeded faults. Each waits for a scenario with its victim to begin, so as to land in mid-work."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from ci.labs.network import wait_until
from ci.soak.cluster import Cluster, Proc, Store
from ci.soak.values import HANG_TIMEOUT, WrongValueError
from ci.soak.workers import Echo
from ferrule import ResourceLimitError
from ferrule.actor import ActorError, SupervisionError

#: Seconds of silence after which a host, or a buffer's peer, counts as lost.
HOST_TIMEOUT = 7
#: TCP doubles its wait between retransmissions, so a cut can silence a link for twice as long.
_SHORT_FAULT = 1.5
#: Bytes left to a limited proc: enough for small calls, and less than a thread's stack.
_SPARE_MEMORY = 4 << 20
#: More than the 64 MiB of address space that malloc has reserved for each thread.
_TOO_LARGE = 72 << 20


class _Faults:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._cluster = cluster
        self._rng = random.Random(f"{seed} {type(self).__name__}")

    def _aim_at(self, victim: Proc | Store) -> None:
        victim.busy.clear()
        victim.busy.wait(1)
        time.sleep(self._rng.uniform(0, 0.008))

    def _kill(self, proc: Proc) -> None:
        proc.dead = True
        proc.signal(signal.SIGKILL)
        proc.mesh.ended().get(HANG_TIMEOUT)


class ProcFaults(_Faults):
    """Of the first two hosts. `step` returns the seconds to sleep, as a driver's does."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        super().__init__(cluster, seed)
        self._queued: list[str] = []

    def warm_up(self) -> None:
        """A proc that meets a dead one asks that host's agent why, and keeps the link."""
        cluster = self._cluster
        for host in range(2):
            cluster.replace_worker(host)
            self._kill(victim := cluster.disposable[host])
            for caller in cluster.long_lived:
                with suppress(ActorError):
                    caller.worker.exchange.call_one(victim.echo, 0, 0, 1).get(HANG_TIMEOUT)
                    raise WrongValueError(f"{victim.name} answered after its death")

    def step(self) -> float:
        rng, cluster = self._rng, self._cluster
        if not self._queued:
            self._queued = ["worker killed"] * 2 + [
                "volume killed",
                "worker paused",
                "volume paused",
                "agent paused",
                "controller paused",
                "descriptors used up",
                "threads used up",
                "memory used up",
            ]
            rng.shuffle(self._queued)
        fault, host, disposable_store = (
            self._queued.pop(),
            rng.randrange(2),
            cluster.disposable_store,
        )
        assert disposable_store is not None
        if fault == "worker killed":
            self._aim_at(cluster.disposable[host])
            self._kill(cluster.disposable[host])
            cluster.replace_worker(host)
        elif fault == "volume killed":
            self._aim_at(disposable_store)
            disposable_store.dead = True
            self._kill(disposable_store.volumes[host])
            cluster.replace_store()
        elif fault == "worker paused":
            worker = rng.choice([cluster.long_lived[host], cluster.disposable[host]])
            self._pause(worker, worker.pid)
        elif fault == "agent paused":
            worker = cluster.long_lived[host]
            stat = Path(f"/proc/{worker.pid}/stat").read_text()
            self._pause(worker, int(stat.rpartition(")")[2].split()[1]))
        elif fault == "controller paused":
            store = rng.choice([cluster.long_lived_store, disposable_store])
            self._pause(store, store.controller_pid())
        elif fault == "descriptors used up":
            self._use_up_descriptors(cluster.long_lived[host])
        elif fault in ("threads used up", "memory used up"):
            self._use_up_memory(cluster.long_lived[host], fault == "threads used up")
        else:
            store = rng.choice([cluster.long_lived_store, disposable_store])
            self._pause(store, store.volumes[host].pid)
        self.counts[fault] += 1
        return rng.uniform(0.5, 2)

    def _pause(self, participant: Proc | Store, pid: int) -> None:
        self._aim_at(participant)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(self._rng.uniform(0.05, _SHORT_FAULT))
        os.kill(pid, signal.SIGCONT)

    def _use_up_descriptors(self, beside: Proc) -> None:
        """In a proc of its own: a spawn must fail, and the rest go on."""
        with beside.mesh.host_mesh.spawn_procs(name="limited") as proc:
            first = proc.spawn("first", Echo)
            first.use_up_descriptors.call_one().get(HANG_TIMEOUT)
            error = proc.spawn("second", Echo).initialized.exception(HANG_TIMEOUT)
            if not (isinstance(error, SupervisionError) and "ulimit -n" in str(error)):
                raise WrongValueError(f"with no descriptors: {error!r}")
            # A cut link may delay its answer.
            wait_until(
                lambda: proc.status().get(HANG_TIMEOUT)[0].state == "running",
                "a proc with no descriptors to answer",
                HANG_TIMEOUT,
            )
            first.free_descriptors.call_one().get(HANG_TIMEOUT)

    def _use_up_memory(self, beside: Proc, for_threads: bool) -> None:
        """In a proc of its own: a spawn or a large message must fail, and name the limit."""
        with beside.mesh.host_mesh.spawn_procs(name="limited") as proc:
            first = proc.spawn("first", Echo)
            first.limit_memory.call_one(_SPARE_MEMORY).get(HANG_TIMEOUT)
            if for_threads:
                error = proc.spawn("second", Echo).initialized.exception(HANG_TIMEOUT)
            else:
                large = np.zeros(_TOO_LARGE // 4, np.uint32)
                error = first.echo.call_one(0, large).exception(HANG_TIMEOUT)
            if not isinstance(getattr(error, "exception", None), ResourceLimitError):
                raise WrongValueError(f"with no memory to spare: {error!r}")
            first.pid.call_one().get(HANG_TIMEOUT)


class LinkFaults(_Faults):
    """Short cuts of any host, and in every third turn one that loses the third host."""

    def step(self) -> float:
        if self.counts.total() % 3 == 0:
            self._lose_host()
            self.counts["host lost"] += 1
        else:
            number = self._rng.randrange(3)
            host = self._cluster.hosts[number]
            self._aim_at(self._cluster.disposable.get(number, self._cluster.long_lived_store))
            host.cut()
            time.sleep(self._rng.uniform(0.05, _SHORT_FAULT))
            host.mend()
            self.counts["link cut briefly"] += 1
        # Two short cuts in a row must not add up to a long one.
        return self._rng.uniform(2 * _SHORT_FAULT, 4 * _SHORT_FAULT)

    def _lose_host(self) -> None:
        host, proc = self._cluster.hosts[2], self._cluster.disposable[2]
        self._aim_at(proc)
        host.cut()
        # No error can come of the cut before `HOST_TIMEOUT` has passed.
        proc.dead = True
        proc.mesh.ended().get(HANG_TIMEOUT)
        wait_until(lambda: proc.pid not in host.processes(), f"{proc.name} to end", HANG_TIMEOUT)
        host.mend()
        self._cluster.replace_worker(2)
