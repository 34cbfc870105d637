"""One soak: a warm-up, a measurement at rest, the long round, and another measurement."""

import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Sequence

import ferrule
import ferrule.actor
from ci.labs.network import Host
from ci.soak import usage
from ci.soak.cluster import Cluster
from ci.soak.faults import HOST_TIMEOUT, LinkFaults, ProcFaults
from ci.soak.scenarios import Driver
from ci.soak.values import HANG_TIMEOUT
from ferrule import store

_DRIVERS = 3
#: Longer than Ferrule keeps an idle connection or thread.
_IDLE_SECONDS = 13
_Part = Driver | ProcFaults | LinkFaults
_Measurement = tuple[dict[int, usage.Usage], dict[str, usage.Allocated]]


def _log(text: str) -> None:
    print(f"soak: {text}", file=sys.stderr, flush=True)


def _round(cluster: Cluster, parts: Sequence[_Part], seconds: float) -> list[str]:
    """Gives the failures. The first one ends the round."""
    stop, failures = threading.Event(), []

    def repeat(part: _Part) -> None:
        try:
            while not stop.wait(part.step()):
                pass
        except BaseException:
            failures.append(traceback.format_exc())
            stop.set()

    cluster.add_disposables()
    threads = [threading.Thread(target=repeat, args=[part], daemon=True) for part in parts]
    for thread in threads:
        thread.start()
    stop.wait(seconds)
    stop.set()
    for thread in threads:
        thread.join(5 * HANG_TIMEOUT)
        if thread.is_alive():
            stack = traceback.format_stack(sys._current_frames()[thread.ident or 0])
            failures.append("A thread hangs at:\n" + "".join(stack))
    if not failures:
        cluster.remove_disposables()
    return failures


def _empty(cluster: Cluster, drivers: Sequence[Driver]) -> None:
    name = cluster.long_lived_store.name
    store.delete_batch(store.keys(store_name=name).get(HANG_TIMEOUT), store_name=name).get(
        HANG_TIMEOUT
    )
    for driver in drivers:
        driver.forget_keys()
    _measure(cluster)


def _measure(cluster: Cluster) -> _Measurement:
    for proc in cluster.long_lived:
        proc.worker.rest.call_one(cluster.long_lived_store.name).get(HANG_TIMEOUT)
    procs = [*cluster.long_lived, *cluster.long_lived_store.volumes]
    allocated = {proc.name: proc.echo.trim.call_one().get(HANG_TIMEOUT) for proc in procs}
    allocated["the client"] = usage.give_back_memory()
    return usage.take(), allocated


def _leaks(cluster: Cluster, start: _Measurement) -> list[str]:
    before, allocated_before = start
    names = {
        proc.pid: proc.name for proc in [*cluster.long_lived, *cluster.long_lived_store.volumes]
    }
    names[os.getpid()] = "the client"
    deadline = time.monotonic() + HANG_TIMEOUT
    while True:
        after, allocated = _measure(cluster)
        gained = usage.gains(allocated_before, allocated)
        found = usage.leaks(before, after, names) + usage.kept(gained)
        for proc in cluster.long_lived:
            if held := proc.worker.registered.call_one().get(HANG_TIMEOUT):
                found.append(f"{proc.name} still has {held} buffers")
        if held := store.stats(cluster.long_lived_store.name).get(HANG_TIMEOUT)["bytes_stored"]:
            found.append(f"the store has no key, but holds {held} bytes")
        if not found or time.monotonic() > deadline:
            _log(f"before: {usage.summary(before)}")
            _log(f"after:  {usage.summary(after)}")
            _log(f"most growth: {usage.growth(before, after, names)}")
            malloc, objects = map(max, zip(*gained.values(), strict=True))
            _log(f"most gained in use: {malloc >> 10} KiB from malloc; {objects} small objects")
            return found
        time.sleep(2)


def _orphans(before: set[int]) -> list[str]:
    deadline = time.monotonic() + HANG_TIMEOUT
    while (left := (now := usage.take()).keys() - before) and time.monotonic() < deadline:
        time.sleep(0.2)
    return [f"{now[pid].command} (pid {pid}) outlives its job" for pid in left]


def soak(hosts: Sequence[Host], addresses: Sequence[str], seconds: float, seed: int) -> list[str]:
    """Gives the failures."""
    ferrule.configure(
        host_timeout=HOST_TIMEOUT, tcp_peer_timeout=HOST_TIMEOUT, store_pool_seconds=2
    )
    # Deaths are the soak's own doing, and each call that one fails is checked.
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    usage.unmap_what_is_freed()
    initial_pids = set(usage.take())
    cluster = Cluster(hosts, addresses)
    drivers = [Driver(cluster, number, seed) for number in range(_DRIVERS)]
    proc_faults = ProcFaults(cluster, seed)
    parts: list[_Part] = [*drivers, proc_faults]

    _log("warming up")
    cluster.warm_up()
    drivers[0].warm_up()
    proc_faults.warm_up()
    if failures := _round(cluster, parts, 3):
        return failures
    _empty(cluster, drivers)
    time.sleep(_IDLE_SECONDS)
    before = _measure(cluster)

    _log(f"running for {seconds:g} s with seed {seed}")
    parts += [LinkFaults(cluster, seed)] if hosts else []
    failures = _round(cluster, parts, seconds)
    counts = sum((part.counts for part in parts), Counter[str]())
    _log("; ".join(f"{what} {times}" for what, times in sorted(counts.items())))
    if failures:
        return failures
    _empty(cluster, drivers)
    failures = _leaks(cluster, before)
    cluster.close()
    return failures + _orphans(initial_pids)
