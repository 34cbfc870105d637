"""Copies and saving.

One client on one host, with float32 tensors. A save lasts from the end of a put until `flush`
returns, so it has the checksum, the manifest and every `fsync`. `save_file` is the safetensors
library's, which has neither checksum nor sync. For the puts during a save the client copies on one
thread, and the saver is never idle. The controller is killed with 1,000 keys in the store.
"""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file

import ferrule.actor
from benchmarks.bench_store import values
from benchmarks.harness import OverStarts, Row, median_seconds
from ferrule import store
from ferrule._native.segment import set_copy_threads

STARTS = 3


def _over_starts(start: Callable[[], Mapping[str, float]]) -> dict[str, OverStarts]:
    """Each call of `start` starts its own stores, and gives seconds by name."""
    starts = [start() for _ in range(STARTS)]
    return {name: OverStarts(each[name] for each in starts) for name in starts[0]}


def _put(name: str, value: Any) -> None:
    store.put("k", value, store_name=name).get()


def _time_copies(value: Any, puts: int) -> dict[str, float]:
    for name in "12":
        store.initialize(replicas=int(name), store_name=name).get()
    turns = [
        [median_seconds(partial(_put, name, value), repeat=puts, warmup=0) for name in "12"]
        for _ in range(10)
    ]
    for name in "12":
        store.shutdown(name).get()
    return dict(zip("12", map(median, zip(*turns[3:], strict=True)), strict=True))


def _copies() -> Iterator[Row]:
    cases = [("256 MiB", values.matrix(), "ms", 1e3, 1), ("4 KiB", values.small(), "µs", 1e6, 200)]
    for title, value, unit, scale, puts in cases:
        one, two = (
            s.times(scale) for s in _over_starts(partial(_time_copies, value, puts)).values()
        )
        case, goal = f"{title}, put with two copies", "2.2 times one copy"
        yield Row(case, unit, two, {"one copy": one}, goal, two <= 2.2 * one)


def _time_saving(state: dict[str, Any], root: str | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="bench", dir=root) as path:
        store.initialize(path=f"{path}/store").get()
        times: dict[str, list[float]] = {"save": [], "save_file": [], "save_file and fsync": []}
        for _ in range(5):
            _put("store", state)
            start = time.perf_counter()
            store.flush().get()
            times["save"].append(time.perf_counter() - start)
            # The store removes the last version's file after `flush` has returned.
            while len(os.listdir(f"{path}/store")) > 4:
                time.sleep(0.01)
            start = time.perf_counter()
            save_file(state, f"{path}/peer")
            times["save_file"].append(time.perf_counter() - start)
            with open(f"{path}/peer", "rb") as file:
                os.fsync(file.fileno())
            times["save_file and fsync"].append(time.perf_counter() - start)
            os.unlink(f"{path}/peer")
        store.shutdown().get()
        start = time.perf_counter()
        store.initialize(path=f"{path}/store").get()
        loading = time.perf_counter() - start
        loaded = store.get("k").get()
        assert all(torch.equal(loaded[name], state[name]) for name in state)
        store.shutdown().get()
    return {"load": loading, **{name: median(seen[2:]) for name, seen in times.items()}}


def _saving(where: str, root: str | None) -> Iterator[Row]:
    state = values.model()
    title = f"State dict of {sum(t.nbytes for t in state.values()) / values.MIB:.0f} MiB"
    ms = {n: s.times(1e3) for n, s in _over_starts(partial(_time_saving, state, root)).items()}
    saving, peer = ms["save"], "save_file" if root else "save_file and fsync"
    peers, met = {"save_file": ms["save_file"], peer: ms[peer]}, saving <= 1.3 * ms[peer]
    yield Row(f"{title}, saved to {where}", "ms", saving, peers, f"1.3 times {peer}", met)
    if root is None:
        yield Row(f"{title}, loaded by a new store from the page cache", "ms", ms["load"])


def _time_puts_while_saving(source: Any) -> dict[str, float]:
    names = "plain", "saving"
    with tempfile.TemporaryDirectory(prefix="bench") as path:
        store.initialize(store_name="plain").get()
        store.initialize(path=path, store_name="saving").get()

        def burst(name: str) -> float:
            """The first put sets the saver going, and each later one keeps it so."""
            seconds = median_seconds(partial(_put, name, source), repeat=12, warmup=1)
            store.flush(store_name="saving").get()
            return seconds

        turns = [list(map(burst, names)) for _ in range(5)]
        for name in names:
            store.shutdown(name).get()
    return dict(zip(names, map(median, zip(*turns[2:], strict=True)), strict=True))


def _puts_while_saving() -> Iterator[Row]:
    set_copy_threads(1)
    seconds = _over_starts(partial(_time_puts_while_saving, values.matrix()))
    set_copy_threads(min(len(os.sched_getaffinity(0)), 8))
    plain, saving = seconds["plain"].times(1e3), seconds["saving"].times(1e3)
    title, goal = "256 MiB, put during a save", "under 10% slower"
    yield Row(title, "ms", saving, {"with no folder": plain}, goal, saving < 1.1 * plain)


def _restart() -> Iterator[Row]:
    """Each store is killed once, since supervision delays a proc that keeps dying."""
    times = []
    for _ in range(5):
        store.initialize().get()
        store.put_batch({f"k{number}": values.small() for number in range(1000)}).get()
        os.kill(store.stats().get()["controller"]["pid"], signal.SIGKILL)
        times.append(median_seconds(lambda: store.get("k0").get(), repeat=1, warmup=0))
        store.shutdown().get()
    yield Row("From the controller's death to the next get", "ms", OverStarts(times).times(1e3))


def run() -> Iterator[Row]:
    hook: Callable[..., None] = ferrule.actor.unhandled_fault_hook
    yield from _copies()
    yield from _saving("tmpfs", "/dev/shm")
    yield from _saving("disk", None)
    yield from _puts_while_saving()
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    yield from _restart()
    ferrule.actor.unhandled_fault_hook = hook
