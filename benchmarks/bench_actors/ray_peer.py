"""`ray_peer.py` does what `client.py` does with one proc, on a compiled graph of Ray's."""

import asyncio
import os
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import ray
from ray.dag import InputNode

#: Ray's default limit. Each call in flight takes a buffer of its own.
IN_FLIGHT = 10


class Echo:
    def echo(self, value: object) -> object:
        return value

    def length(self, array: memoryview) -> int:
        return len(array)

    def pid(self) -> int:
        return os.getpid()


def compiled(method: str, **options: object) -> Any:
    """An actor runs one graph at a time, so a graph of another kind ends the last one."""
    key = repr((method, options))
    if key not in graphs:
        tear_down()
        with InputNode() as value:
            graphs[key] = getattr(actor, method).bind(value).experimental_compile(**options)
    return graphs[key]


def tear_down() -> None:
    while graphs:
        graphs.popitem()[1].teardown()


def round_trip(count: int) -> list[float]:
    times, graph = [], compiled("echo")
    for number in range(count):
        start = perf_counter()
        reply = graph.execute(number).get()
        times.append(perf_counter() - start)
        assert reply == number
    return times


def pipelined(count: int) -> list[float]:
    times, graph = [], compiled("echo")
    for _ in range(count * 50):
        start = perf_counter()
        replies = [ref.get() for ref in [graph.execute(n) for n in range(IN_FLIGHT)]]
        times.append((perf_counter() - start) / IN_FLIGHT)
        assert replies == list(range(IN_FLIGHT))
    return times


def awaited(count: int) -> list[float]:
    async def main() -> list[float]:
        times, graph = [], compiled("echo", enable_asyncio=True)
        for number in range(count):
            start = perf_counter()
            reply = await (await graph.execute_async(number))
            times.append(perf_counter() - start)
            assert reply == number
        tear_down()  # It belongs to this event loop.
        return times

    return asyncio.run(main())


def large(count: int) -> list[float]:
    import numpy

    graph = compiled("length", _buffer_size_bytes=65 << 20, _max_inflight_executions=1)
    array, times = numpy.ones(64 << 20, numpy.uint8), []
    for _ in range(count):
        start = perf_counter()
        assert graph.execute(array).get() == len(array)
        times.append(perf_counter() - start)
    return times


routes = Path("/proc/net/route").read_text().splitlines()[1:]
if routes or not Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists():
    sys.exit("Ray must not reach the network: run `python -m benchmarks actors`.")
ray.init(
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=1 << 30,
    log_to_driver=False,
    logging_level="error",
)
actor = ray.remote(Echo).remote()
graphs: dict[str, Any] = {}
pid = ray.get(actor.pid.remote())
print("=", pid, flush=True)
for line in sys.stdin:
    case, runs = line.split()
    print("=", *globals()[case](int(runs)), flush=True)
tear_down()
ray.shutdown()
