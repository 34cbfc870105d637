"""`xoscar_peer.py` does what `client.py` does with one proc, on xoscar with uvloop at each end.

The caller is in the pool's main process, from which xoscar uses a Unix socket.
"""

import asyncio
import os
import sys
from time import perf_counter
from typing import Any

import uvloop
import xoscar
from xoscar.backends.allocate_strategy import ProcessIndex


class Echo(xoscar.Actor):  # type: ignore[misc]
    def echo(self, value: object) -> object:
        return value

    async def async_echo(self, value: object) -> object:
        return value

    @xoscar.extensible  # type: ignore[untyped-decorator]
    def batch_echo(self, value: object) -> object:
        return value

    def length(self, array: memoryview) -> int:
        return len(array)

    def pid(self) -> int:
        return os.getpid()


async def _one_by_one(method: Any, count: int) -> list[float]:
    times = []
    for number in range(count):
        start = perf_counter()
        reply = await method(number)
        times.append(perf_counter() - start)
        assert reply == number
    return times


async def round_trip(actor: Any, count: int) -> list[float]:
    return await _one_by_one(actor.echo, count)


async def awaited(actor: Any, count: int) -> list[float]:
    return await _one_by_one(actor.async_echo, count)


async def pipelined(actor: Any, count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = perf_counter()
        replies = await asyncio.gather(*(actor.echo(n) for n in range(2000)))
        times.append((perf_counter() - start) / 2000)
        assert replies == list(range(2000))
    return times


async def batched(actor: Any, count: int) -> list[float]:
    times, method = [], actor.batch_echo
    for _ in range(count):
        start = perf_counter()
        replies = await method.batch(*(method.delay(n) for n in range(2000)))
        times.append((perf_counter() - start) / 2000)
        assert replies == list(range(2000))
    return times


async def large(actor: Any, count: int) -> list[float]:
    import numpy

    array, times = numpy.ones(64 << 20, numpy.uint8), []
    for _ in range(count):
        start = perf_counter()
        assert await actor.length(array) == len(array)
        times.append(perf_counter() - start)
    return times


async def main() -> None:
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=1, use_uvloop=True) as pool:
        where = {"address": pool.external_address, "allocate_strategy": ProcessIndex(1)}
        actor = await xoscar.create_actor(Echo, **where)
        pid = await actor.pid()
        assert pid != os.getpid()
        print("=", pid, flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            case, runs = line.split()
            print("=", *await globals()[case](actor, int(runs)), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
