"""`python -m benchmarks.bench_buffers.one_start SYSTEM SIZE...` starts an owner and reads from it.

Its last line is JSON: the median seconds of a read and of a write, for each size. Every byte of
each case is checked. The system `memcpy` copies within this process.
"""

import ctypes
import json
import multiprocessing
import random
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

from benchmarks.bench_buffers.owner import address_of, touched
from benchmarks.bench_buffers.systems import SYSTEMS
from benchmarks.harness import median_seconds

#: About how long a case is timed for, if three transfers take less.
SECONDS = 0.1


def _scramble(memory: memoryview) -> int:
    """Fills `memory` with new bytes, and returns their checksum."""
    # No chunk's size is a multiple of this prime, so a misplaced chunk shows.
    block = random.randbytes(65_521)
    for start in range(0, len(memory), len(block)):
        memory[start : start + len(block)] = block[: len(memory) - start]
    return zlib.crc32(memory)


def _own(name: str, size: int, reader: Connection) -> None:
    system, memory = SYSTEMS[name](), touched(size, 0)
    reader.send(system.offer(memory))
    for function, size in iter(reader.recv, None):
        reader.send(function(memory[:size]))


def _time(transfer: Callable[[], object]) -> float:
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS / 2:
        transfer()
        count += 1
    return median_seconds(transfer, repeat=max(3, 2 * count), warmup=0)


def _within_process(sizes: list[int]) -> dict[str, float]:
    into, source = touched(max(sizes), 0), touched(max(sizes), 1)
    copy = partial(ctypes.memmove, address_of(into), address_of(source))
    seconds = {size: _time(partial(copy, size)) for size in sizes}
    return {f"{way} {size}": seconds[size] for way in ("read", "write") for size in sizes}


def _with_owner(name: str, sizes: list[int]) -> dict[str, float]:
    owner, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_own, args=(name, max(sizes), theirs), daemon=True
    )
    process.start()
    theirs.close()
    system, whole = SYSTEMS[name](), touched(max(sizes), 0)
    system.connect(owner.recv(), whole)
    seconds = {}
    for size in sizes:
        memory = whole[:size]
        transfers = system.transfers(memory)
        owner.send((_scramble, size))
        expected = owner.recv()
        seconds[f"read {size}"] = _time(transfers["read"])
        if zlib.crc32(memory) != expected:
            sys.exit(f"{name} read the wrong bytes.")
        expected = _scramble(memory)
        seconds[f"write {size}"] = _time(transfers["write"])
        owner.send((zlib.crc32, size))
        if owner.recv() != expected:
            sys.exit(f"{name} wrote the wrong bytes.")
    del transfers, system
    owner.send(None)
    process.join()
    return seconds


if __name__ == "__main__":
    measure = _within_process if sys.argv[1] == "memcpy" else partial(_with_owner, sys.argv[1])
    print(json.dumps(measure([int(size) for size in sys.argv[2:]])))
