"""Copies and saving.

One client on one host, with the store benchmark's float32 tensors. Each figure is a median, taken
in turns with what is beside it. A save lasts from the end of a put until `flush` returns, so it has
the checksum, the manifest and every `fsync`. `save_file` is the safetensors library's, which has
neither checksum nor sync; on disk it is also timed with an `fsync`. For the puts during a save
the client copies on one thread, which leaves a core free, and the saver is never idle. The
controller is killed with 1,000 keys in the store.
"""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file

import ferrule.actor
from benchmarks.bench_store import values
from benchmarks.harness import Row, median_seconds
from ferrule import store
from ferrule._native.segment import set_copy_threads


def _put(name: str, value: Any) -> None:
    store.put("k", value, store_name=name).get()


def _copies() -> Iterator[Row]:
    for replicas in 1, 2:
        store.initialize(replicas=replicas, store_name=f"{replicas}").get()
    cases = [("256 MiB", values.matrix(), "ms", 1e3, 1), ("4 KiB", values.small(), "µs", 1e6, 200)]
    for title, value, unit, scale, puts in cases:
        turns = [
            [median_seconds(partial(_put, name, value), repeat=puts, warmup=0) for name in "12"]
            for _ in range(18)
        ]
        one, two = (median(times) * scale for times in zip(*turns[3:], strict=True))
        goal = "2.2 times one copy"
        yield Row(f"{title}, put with two copies", unit, two, {"one": one}, goal, two <= 2.2 * one)
    for name in "12":
        store.shutdown(name).get()


def _saving(where: str, root: str | None) -> Iterator[Row]:
    state = values.model()
    title = f"State dict of {sum(t.nbytes for t in state.values()) / values.MIB:.0f} MiB"
    with tempfile.TemporaryDirectory(prefix="bench", dir=root) as path:
        store.initialize(path=f"{path}/store").get()
        times: dict[str, list[float]] = {"save": [], "save_file": [], "save_file and fsync": []}
        for _ in range(9):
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
    peers = {name: median(seen[2:]) * 1e3 for name, seen in times.items()}
    saving, peer = peers.pop("save"), "save_file" if root else "save_file and fsync"
    peers = {"save_file": peers["save_file"], peer: peers[peer]}
    met = saving <= 1.3 * peers[peer]
    yield Row(f"{title}, saved to {where}", "ms", saving, peers, f"1.3 times {peer}", met)
    if root is None:
        yield Row("A new store on that folder, from the page cache", "ms", loading * 1e3)


def _puts_while_saving() -> Iterator[Row]:
    source = values.matrix()
    set_copy_threads(1)
    with tempfile.TemporaryDirectory(prefix="bench") as path:
        store.initialize(store_name="plain").get()
        store.initialize(path=path, store_name="saving").get()

        def burst(name: str) -> float:
            """The first put sets the saver going, and each later one keeps it so."""
            seconds = median_seconds(partial(_put, name, source), repeat=12, warmup=1)
            store.flush(store_name="saving").get()
            return seconds

        turns = [(burst("plain"), burst("saving")) for _ in range(7)]
        for name in "plain", "saving":
            store.shutdown(name).get()
    set_copy_threads(min(len(os.sched_getaffinity(0)), 8))
    plain, saving = (median(times) * 1e3 for times in zip(*turns[2:], strict=True))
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
    yield Row("From the controller's death to the next get", "ms", median(times) * 1e3)


def run() -> Iterator[Row]:
    hook: Callable[..., None] = ferrule.actor.unhandled_fault_hook
    yield from _copies()
    yield from _saving("tmpfs", "/dev/shm")
    yield from _saving("disk", None)
    yield from _puts_while_saving()
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    yield from _restart()
    ferrule.actor.unhandled_fault_hook = hook
