"""`client.py MODULE PROCS` is a job on Ferrule's or Monarch's actors.

It prints its procs' ids once all have replied. Then, for each line `CASE COUNT` on its standard
input, it prints the seconds of each of COUNT runs. At the end of the input it stops.
"""

import os
import sys
from time import perf_counter

api = __import__(sys.argv[1], fromlist=["Actor"])


class Echo(api.Actor):  # type: ignore[name-defined,misc]
    @api.endpoint  # type: ignore[untyped-decorator]
    def echo(self, value: object) -> object:
        return value

    @api.endpoint  # type: ignore[untyped-decorator]
    def length(self, array: memoryview) -> int:
        return len(array)

    @api.endpoint  # type: ignore[untyped-decorator]
    def pid(self) -> int:
        return os.getpid()


class AsyncEcho(api.Actor):  # type: ignore[name-defined,misc]
    @api.endpoint  # type: ignore[untyped-decorator]
    async def echo(self, value: object) -> object:
        return value


def round_trip(count: int) -> list[float]:
    times = []
    for number in range(count):
        start = perf_counter()
        reply = echoes.echo.call_one(number).get()
        times.append(perf_counter() - start)
        assert reply == number
    return times


def awaited(count: int) -> list[float]:
    import asyncio

    async def main() -> list[float]:
        echo, times = procs.spawn(f"async{os.urandom(4).hex()}", AsyncEcho), []
        for number in range(count):
            start = perf_counter()
            reply = await echo.echo.call_one(number)
            times.append(perf_counter() - start)
            assert reply == number
        await echo.stop()
        return times

    return asyncio.run(main())


def pipelined(count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = perf_counter()
        replies = [future.get() for future in [echoes.echo.call_one(n) for n in range(2000)]]
        times.append((perf_counter() - start) / 2000)
        assert replies == list(range(2000))
    return times


def fan_out(count: int) -> list[float]:
    times = []
    for number in range(count):
        start = perf_counter()
        replies = echoes.echo.call(number).get()
        times.append(perf_counter() - start)
        assert list(replies.values()) == [number] * len(pids)
    return times


def large(count: int) -> list[float]:
    import numpy

    array, times = numpy.ones(64 << 20, numpy.uint8), []
    for _ in range(count):
        start = perf_counter()
        assert echoes.length.call_one(array).get() == len(array)
        times.append(perf_counter() - start)
    return times


def death(count: int) -> list[float]:
    vars(api)["unhandled_fault_hook"] = lambda failure: None
    times = []
    for rank in range(count):
        start = perf_counter()
        os.kill(pids[rank], 9)
        try:
            while True:
                echoes.slice(n=rank).echo.call_one(0).get()
        except Exception as error:
            times.append(perf_counter() - start)
            assert "Supervision" in type(error).__name__, error
    return times


procs = api.this_host().spawn_procs(per_host={"n": int(sys.argv[2])})
echoes = procs.spawn("echoes", Echo)
pids = list(echoes.pid.call().get().values())
print("=", *pids, flush=True)
for line in sys.stdin:
    case, runs = line.split()
    print("=", *globals()[case](int(runs)), flush=True)
procs.stop().get()
