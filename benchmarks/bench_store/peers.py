"""The median seconds of Ray's object store and of torch.distributed.checkpoint, by case."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.bench_store import values
from benchmarks.harness import median_seconds

Times = dict[str, float]
#: By case: a state dict, and how often to time it.
States = dict[str, tuple[dict[str, Any], int]]


def state_dicts() -> States:
    return {
        "large": ({"w": values.matrix()}, 5),
        "model": (values.model(), 5),
        "small": ({"w": values.small()}, 50),
        "3000": (values.many(3000), 1),
        "30000": (values.many(30000), 1),
    }


@contextmanager
def ray_running() -> Iterator[None]:
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes or not Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists():
        raise RuntimeError("Ray must not reach the network: run `python -m benchmarks store`.")
    import ray

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=2 << 30, log_to_driver=False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        ray.shutdown()


def ray_small(tensor: Any) -> dict[str, Callable[[], object]]:
    import ray

    ref = ray.put(tensor)
    return {"Ray put": lambda: ray.put(tensor), "Ray get": lambda: ray.get(ref)}


def ray_times(states: States) -> Times:
    import ray

    matrix, kept = values.matrix(), []
    times = {"fresh put": median_seconds(lambda: kept.append(ray.put(matrix)), repeat=3, warmup=0)}
    kept.clear()
    for name, (state, repeat) in states.items():
        if name != "small":
            times.update(_ray_pair(ray, name, state, repeat))
    rows = [ray.put(half) for half in matrix.chunk(2)]
    columns = [torch.zeros_like(quarter).contiguous() for quarter in matrix.chunk(4, 1)]

    def reshard() -> None:
        for index, column in enumerate(columns):
            for half, row in zip(column.chunk(2), ray.get(rows), strict=True):
                half.copy_(row.chunk(4, 1)[index])

    times["reshard"] = median_seconds(reshard, repeat=5)
    return times


def _ray_pair(ray: Any, name: str, state: dict[str, Any], repeat: int) -> Times:
    put = median_seconds(lambda: ray.put(state), repeat=repeat, warmup=repeat // 2)
    ref = ray.put(state)

    def get() -> None:
        for key, tensor in ray.get(ref).items():
            state[key].copy_(tensor)

    return {
        f"{name} put": put,
        f"{name} get": median_seconds(get, repeat=repeat, warmup=repeat // 4),
    }


def checkpoint_times(states: States) -> Times:
    times = {}
    for name, (state, repeat) in states.items():
        if name != "30000":  # That alone would take 18 s of each start.
            times.update(_checkpoint_pair(name, state, min(repeat, 3)))
    times["fresh put"] = times["large put"]
    return times


def _checkpoint_pair(name: str, state: dict[str, Any], repeat: int) -> Times:
    import torch.distributed.checkpoint as dcp

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = {"put": dcp.save, "get": dcp.load}
        return {
            f"{name} {verb}": median_seconds(
                lambda call=call: call(state, checkpoint_id=folder, no_dist=True),  # type: ignore[misc]
                repeat=repeat,
                warmup=0,
            )
            for verb, call in calls.items()
        }
