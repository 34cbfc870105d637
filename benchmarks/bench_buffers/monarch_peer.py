"""`monarch_peer PARALLELISM SIZE...` prints Monarch's median seconds to read each size."""

import json
import statistics
import sys
import time
from typing import Any

import monarch
from monarch.actor import Actor, endpoint, this_host
from monarch.rdma import RDMABuffer


class Side(Actor):  # type: ignore[misc]
    @endpoint  # type: ignore[untyped-decorator]
    def offer(self, size: int) -> Any:
        self.memory = memoryview(bytearray(b"\1") * size)
        return RDMABuffer(self.memory)

    @endpoint  # type: ignore[untyped-decorator]
    def time_reads(self, buffer: Any, size: int) -> float:
        into = memoryview(bytearray(size))
        times = []
        for _ in range(4 if size > 1 << 20 else 200):
            start = time.perf_counter()
            buffer.read_into(into, timeout=60).get()
            times.append(time.perf_counter() - start)
        assert into.tobytes() == b"\1" * size
        return statistics.median(times[1:])


def main(parallelism: int, *sizes: int) -> None:
    monarch.configure(rdma_allow_tcp_fallback=True, rdma_tcp_fallback_parallelism=parallelism)
    procs = this_host().spawn_procs(per_host={"sides": 2})
    sides = procs.spawn("sides", Side)
    owner, reader = sides.slice(sides=0), sides.slice(sides=1)
    seconds = {}
    for size in sizes:
        buffer = owner.offer.call_one(size).get()
        seconds[f"read {size}"] = reader.time_reads.call_one(buffer, size).get()
    procs.stop().get()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
