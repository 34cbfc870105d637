"""One start: prints the figures of each case, as JSON. With `--alone` the peers are left out."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

from benchmarks.bench_store import peers, values
from benchmarks.bench_store.figures import Figures
from benchmarks.bench_store.values import LARGE
from benchmarks.harness import interleaved, median_seconds
from ferrule import store
from ferrule.actor import Actor, Future, endpoint, this_host

Work = Callable[[], object]
#: By peer, and then by case.
PEERS: dict[str, peers.Times] = {}


def beside(case: str, scale: float) -> dict[str, float]:
    return {peer: times[case] * scale for peer, times in PEERS.items() if case in times}


def against(
    floor: str, limit: float, cases: dict[str, tuple[str, Work]], work: Work, repeat: int = 9
) -> Iterator[Figures]:
    works = {floor: work} | {case: run for case, (_, run) in cases.items()}
    seconds = interleaved(works, repeat=repeat, warmup=3)
    for case, (title, _) in cases.items():
        others = {floor: seconds[floor] * 1e3} | beside(case, 1e3)
        goal = f"{limit} times {floor}"
        yield Figures(title, "ms", seconds[case] * 1e3, others, goal, limit, floor)


def large() -> Iterator[Figures]:
    source, into = values.matrix(), values.matrix() * 0
    cases: dict[str, tuple[str, Work]] = {
        "large put": ("256 MiB, repeated put", lambda: store.put("k", source).get()),
        "large get": ("256 MiB, get in place", lambda: store.get("k", into).get()),
    }
    yield from against("memcpy", 1.1, cases, values.memcpy(LARGE))
    assert torch.equal(into, source)


def state_dict() -> Iterator[Figures]:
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


def fresh() -> Iterator[Figures]:
    """Each segment is freed before the next is made: in a virtual machine, pages that the guest
    has never used cost seven times more, on both sides, and would hide the difference."""
    source, pid = values.matrix(), store.stats().get()["volumes"][0]["pid"]
    floors, puts = [], []
    for _ in range(5):
        start = time.perf_counter()
        with values.first_touch(source):
            floors.append(time.perf_counter() - start)
        puts.append(median_seconds(lambda: store.put("k", source).get(), repeat=1, warmup=0))
        store.delete("k").get()
        while _segment_bytes(pid):
            time.sleep(0.01)
    floor, put = median(floors[2:]) * 1e3, median(puts[2:]) * 1e3
    title, others = "256 MiB, put into memory never used before", beside("fresh put", 1e3)
    others = {"first touch": floor} | others
    yield Figures(title, "ms", put, others, "1.25 times first touch", 1.25, "first touch")


def small() -> Iterator[Figures]:
    source = values.small()
    works: dict[str, Work] = {
        "put": lambda: store.put("k", source).get(),
        "get": lambda: store.get("k").get(),
        "put in the background": lambda: _in_background(store.put("k", source)),
        "get in the background": lambda: _in_background(store.get("k")),
    }
    if "ray" in sys.modules:
        works |= peers.ray_small(source)
    # In turns of 200, since a wake-up's cost varies threefold with what else the machine does.
    turns = [
        {name: median_seconds(work, repeat=200) for name, work in works.items()} for _ in range(5)
    ]
    micros = {name: median(turn[name] for turn in turns) * 1e6 for name in works}
    for verb in "put", "get":
        others = {"Ray": micros[f"Ray {verb}"]} if f"Ray {verb}" in micros else {}
        others |= beside(f"small {verb}", 1e6)
        goal = "3 times faster than Ray"
        yield Figures(f"4 KiB, {verb}", "µs", micros[verb], others, goal, 1 / 3, "Ray")
    for verb in "put", "get":
        yield Figures(f"4 KiB, {verb}, with a callback", "µs", micros[f"{verb} in the background"])


def _in_background(call: Future[Any]) -> None:
    """A callback keeps the waiting thread from running the call itself."""
    call.add_done_callback(id)
    call.get()


def reshard() -> Iterator[Figures]:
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


def many() -> Iterator[Figures]:
    def both(tensors: int) -> Work:
        state = values.many(tensors)

        def work() -> None:
            store.put_state_dict(state, f"k{tensors}").get()
            store.get_state_dict(f"k{tensors}", state).get()

        return work

    works = {str(tensors): both(tensors) for tensors in (3000, 30000)}
    trips = {}
    for name, work in works.items():
        with store.LatencyTracker() as tracker:
            work()
        trips[name] = sum(record.round_trips for record in tracker.records)
    seconds = interleaved(works, repeat=3, warmup=1)
    for name in works:
        puts, gets = beside(f"{name} put", 1e3), beside(f"{name} get", 1e3)
        others = {peer: puts[peer] + gets[peer] for peer in puts}
        yield Figures(
            f"{int(name):,} tensors of 1 KiB, put and get", "ms", seconds[name] * 1e3, others
        )
    title, growth = "30,000 tensors against 3,000", seconds["30000"] / seconds["3000"]
    goal = "linear: 10, within 25%"
    yield Figures(f"{title}, time", "times", growth, {}, goal, 12.5, on_page=False)
    growth = trips["30000"] / trips["3000"]
    yield Figures(f"{title}, round trips", "times", growth, {}, "no more", 1, on_page=False)


class Reader(Actor):
    @endpoint
    def follow(self, last: int) -> None:
        import numpy

        into, seen = numpy.zeros((8192, 8192), "float32"), 0
        while seen < last:
            seen = int(store.get("k", into, wait=60).get()[0, 0])


def memory() -> Iterator[Figures]:
    pid, source, most, steps = store.stats().get()["volumes"][0]["pid"], values.matrix(), 0, 20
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
    yield Figures(title, "versions", most / LARGE, {}, "at most 3", 3)


def _segment_bytes(pid: int) -> int:
    """What the kernel says that the volume's segments hold."""
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    sizes = {}
    for path in paths:
        try:
            # By inode: a segment that is being handed to a client is open twice.
            if "ferrule-store" in os.readlink(path):
                status = os.stat(path)
                sizes[status.st_ino] = status.st_blocks * 512
        except FileNotFoundError:
            continue
    return sum(sizes.values())


def measure(case: Callable[[], Iterator[Figures]]) -> list[Figures]:
    store.initialize().get()
    rows = list(case())
    store.shutdown().get()
    return rows


def main(*args: str) -> None:
    everything = [large, state_dict, fresh, small, reshard, many, memory]
    cases = [case for case in everything if case.__name__ in args] or everything
    rows: dict[object, list[Figures]] = {}
    if "--alone" not in args:
        states = peers.state_dicts()
        PEERS["DCP"] = peers.checkpoint_times(states)
        if find_spec("ray") is None:
            print("Ray is not installed, so its figures are left out.", file=sys.stderr)
        else:
            with peers.ray_running():
                rows[small] = measure(small)
                PEERS["Ray"] = peers.ray_times(states)
        del states
    for case in cases:
        for row in rows.get(case) or measure(case):
            print(json.dumps(asdict(row)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
