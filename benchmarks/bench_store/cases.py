"""Prints one row for each case, as JSON. With `--alone` the peers are left out."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.util import find_spec
from itertools import count
from typing import Any

import torch

from benchmarks.bench_store import peers, values
from benchmarks.bench_store.values import LARGE
from benchmarks.harness import Row, interleaved
from ferrule import store
from ferrule.actor import Actor, endpoint, this_host

Work = Callable[[], object]
#: By peer, and then by case.
PEERS: dict[str, peers.Times] = {}


def beside(case: str, scale: float) -> dict[str, float]:
    return {peer: times[case] * scale for peer, times in PEERS.items() if case in times}


def against(
    floor: str, limit: float, cases: dict[str, tuple[str, Work]], work: Work, repeat: int = 15
) -> Iterator[Row]:
    works = {floor: work} | {case: run for case, (_, run) in cases.items()}
    seconds = interleaved(works, repeat=repeat, warmup=3)
    for case, (title, _) in cases.items():
        others = {floor: seconds[floor] * 1e3} | beside(case, 1e3)
        met = seconds[case] <= limit * seconds[floor]
        yield Row(title, "ms", seconds[case] * 1e3, others, f"{limit} times {floor}", met)


def large() -> Iterator[Row]:
    source, into = values.matrix(), values.matrix() * 0
    cases: dict[str, tuple[str, Work]] = {
        "large put": ("256 MiB, repeated put", lambda: store.put("k", source).get()),
        "large get": ("256 MiB, get in place", lambda: store.get("k", into).get()),
    }
    yield from against("memcpy", 1.1, cases, values.memcpy(LARGE))
    assert torch.equal(into, source)


def state_dict() -> Iterator[Row]:
    source = values.model()
    into = {key: tensor * 0 for key, tensor in source.items()}
    nbytes = sum(tensor.nbytes for tensor in source.values())
    title = f"State dict of {len(source)} tensors, {nbytes / values.MIB:.0f} MiB"
    cases: dict[str, tuple[str, Work]] = {
        "model put": (f"{title}, put", lambda: store.put_state_dict(source, "k").get()),
        "model get": (f"{title}, get in place", lambda: store.get_state_dict("k", into).get()),
    }
    yield from against("memcpy", 1.25, cases, values.memcpy(nbytes))
    assert all(torch.equal(into[key], source[key]) for key in source)


def fresh() -> Iterator[Row]:
    source, numbers, kept = values.matrix(), count(), []
    title = "256 MiB, put into memory never used before"
    cases: dict[str, tuple[str, Work]] = {
        "fresh put": (title, lambda: store.put(f"k{next(numbers)}", source).get())
    }
    yield from against(
        "first touch", 1.25, cases, lambda: kept.append(values.first_touch(source)), 5
    )


def small() -> Iterator[Row]:
    source = values.small()
    works: dict[str, Work] = {
        "put": lambda: store.put("k", source).get(),
        "get": lambda: store.get("k").get(),
    }
    for verb, factor, goal in ("put", 3, "3 times faster than Ray"), ("get", 1, "faster than Ray"):
        micros = interleaved({verb: works[verb]}, repeat=2000, warmup=100)[verb] * 1e6
        others = beside(f"small {verb}", 1e6)
        met = micros * factor <= others["Ray"] if "Ray" in others else None
        yield Row(f"4 KiB, {verb}", "µs", micros, others, goal, met)


def reshard() -> Iterator[Row]:
    whole = values.matrix().cumsum(1)
    rows, columns = whole.shape
    for index, half in enumerate(whole.chunk(2)):
        spec = store.TensorSlice((index * rows // 2, 0), half.shape, whole.shape)
        store.put("k", half, 1, tensor_slice_spec=spec).get()
    shards = [torch.zeros(rows, columns // 4) for _ in range(4)]

    def get() -> None:
        for index, shard in enumerate(shards):
            spec = store.TensorSlice((0, index * columns // 4), shard.shape, whole.shape)
            store.get("k", shard, spec).get()

    title = "2 row shards to 4 column shards, 256 MiB, all four gets"
    yield from against("memcpy", 1.5, {"reshard": (title, get)}, values.memcpy(LARGE))
    assert torch.equal(torch.cat(shards, 1), whole)


def many() -> Iterator[Row]:
    def both(tensors: int) -> Work:
        state = values.many(tensors)

        def work() -> None:
            store.put_state_dict(state, f"k{tensors}").get()
            store.get_state_dict(f"k{tensors}", state).get()

        return work

    works = {str(tensors): both(tensors) for tensors in (3000, 30000)}
    seconds, trips = interleaved(works, repeat=5, warmup=2), {}
    for name, work in works.items():
        with store.LatencyTracker() as tracker:
            work()
        trips[name] = sum(record.round_trips for record in tracker.records)
    others = {
        name: {peer: (t[f"{name} put"] + t[f"{name} get"]) * 1e3 for peer, t in PEERS.items()}
        for name in works
    }
    few, lots = seconds["3000"] * 1e3, seconds["30000"] * 1e3
    yield Row("3,000 tensors of 1 KiB, put and get", "ms", few, others["3000"])
    title, goal = "30,000 tensors of 1 KiB, put and get", "linear: 10 times 3,000, within 25%"
    yield Row(title, "ms", lots, {"3,000": few} | others["30000"], goal, lots <= 12.5 * few)
    met = trips["30000"] <= trips["3000"]
    yield Row(
        "Those 30,000", "round trips", trips["30000"], {"3,000": trips["3000"]}, "no more", met
    )


class Reader(Actor):
    @endpoint
    def follow(self, last: int) -> None:
        import numpy

        into, seen = numpy.zeros((8192, 8192), "float32"), 0
        while seen < last:
            seen = int(store.get("k", into, wait=60).get()[0, 0])


def memory() -> Iterator[Row]:
    pid, source, most, steps = store.stats().get()["volumes"][0]["pid"], values.matrix(), 0, 40
    with this_host().spawn_procs() as procs:
        reader = procs.spawn("reader", Reader)
        reader.initialized.get()
        following = reader.follow.call_one(steps)
        for step in range(1, steps + 1):
            source[0, 0] = step
            store.put("k", source).get()
            most = max(most, _segment_bytes(pid))
        following.get()
    title = "Memory under steady overwriting of 256 MiB, with one reader"
    yield Row(title, "versions", most / LARGE, {}, "at most 3", most <= 3 * LARGE)


def _segment_bytes(pid: int) -> int:
    """What the kernel says that the volume's segments hold."""
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    total = 0
    for path in paths:
        try:
            total += os.stat(path).st_blocks * 512 * ("ferrule-store" in os.readlink(path))
        except FileNotFoundError:
            continue
    return total


def main(*args: str) -> None:
    if "--alone" not in args:
        if find_spec("ray") is None:
            print("Ray is not installed, so its figures are left out.", file=sys.stderr)
        else:
            PEERS["Ray"] = peers.ray_times()
        PEERS["DCP"] = peers.checkpoint_times()
    cases: list[Any] = [large, state_dict, fresh, small, reshard, many, memory]
    for case in [case for case in cases if case.__name__ in args] or cases:
        store.initialize().get()
        for row in case():
            print(json.dumps(asdict(row)), flush=True)
        store.shutdown().get()


if __name__ == "__main__":
    main(*sys.argv[1:])
