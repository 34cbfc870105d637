"""Buffers.

One process reads or writes another's memory, which is already paged in on both sides. Beside the
peers, each system runs in a network namespace with only loopback, and every byte is checked. NIXL
posts one prepared request again and again, with a progress thread in the owner; over tcp it has
`UCX_TLS=tcp` and the better of 256 KiB and 1 MiB segments. Mooncake has its connection pool and
4 MiB slices. Without an RDMA device, Mooncake and Monarch use tcp on one host too; Monarch has the
better of 1 and 4 streams. The floors are one `process_vm_readv` or `process_vm_writev`, Python's
blocking sockets, and libc's memcpy on one thread. Extra memory is the rise in peak resident size.
A first transfer with memory from `buffer.allocate` includes mapping it.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from benchmarks.bench_buffers import beside_peers
from benchmarks.bench_buffers.beside_peers import STARTS
from benchmarks.bench_buffers.owner import Owner, address_of, peak_mib, reset_peak, touched
from benchmarks.harness import OverStarts, Row, interleaved, median_seconds
from ferrule.buffer import OwnerLostError, RDMAAction

LARGE = 256 << 20
SMALL = 4 << 10
HUGE = 4 << 30


def run() -> Iterable[Row]:
    yield from beside_peers.rows()
    yield from _allocated()
    yield from _encrypted()
    yield from _strided()
    yield from _dead_owner()
    yield from _memory()


def _over_owners(
    measure: Callable[[Owner], dict[str, float]], *, allocated: bool = False
) -> dict[str, OverStarts]:
    """Milliseconds, from the seconds that `measure` gives for each of several fresh owners."""
    starts = []
    for _ in range(STARTS):
        with Owner(LARGE, allocated=allocated) as owner:
            starts.append(measure(owner))
    return {name: OverStarts(start[name] * 1e3 for start in starts) for name in starts[0]}


def _allocated() -> Iterator[Row]:
    memory, source = touched(LARGE, 0), touched(LARGE, 1)

    def measure(owner: Owner) -> dict[str, float]:
        buffer, memory[0], memory[-1] = owner.buffers["local"], 0, 0
        first = median_seconds(lambda: buffer.read_into(memory).get(), repeat=1, warmup=0)
        assert memory[0] == memory[-1] == 1
        works: dict[str, Callable[[], object]] = {
            "read": lambda: buffer.read_into(memory).get(),
            "write": lambda: buffer.write_from(memory).get(),
            "memcpy": lambda: ctypes.memmove(address_of(memory), address_of(source), LARGE),
        }
        return {"first": first, **interleaved(works, repeat=7)}

    ms = _over_owners(measure, allocated=True)
    floor = {"memcpy": ms["memcpy"]}
    case, goal = "256 MiB from buffer.allocate", "faster than one memcpy"
    for way in ("read", "write"):
        yield Row(f"{case}, {way}", "ms", ms[way], floor, goal, ms[way] < ms["memcpy"])
    yield Row(f"{case}, first read", "ms", ms["first"], floor)


def _encrypted() -> Iterator[Row]:
    memory = touched(LARGE, 0)

    def measure(owner: Owner) -> dict[str, float]:
        buffer = owner.buffers["curve"]
        return {"read": median_seconds(lambda: buffer.read_into(memory).get(), repeat=1)}

    yield Row("tcp with CURVE, read 256 MiB", "ms", _over_owners(measure)["read"])


def _strided() -> Iterator[Row]:
    rows, width = 8192, 8 << 10
    memory = touched(rows * width, 0)

    def measure(owner: Owner) -> dict[str, float]:
        works = {}
        for backend in ("local", "tcp"):
            buffer, strides = owner.buffers[backend], (LARGE // rows, 1)
            columns = RDMAAction().read_remote(memory, buffer, 0, (rows, width), strides)
            works[f"{backend} columns"] = _submit(columns)
            works[f"{backend} whole"] = _submit(RDMAAction().read_remote(memory, buffer))
        return interleaved(works, repeat=5)

    ms = _over_owners(measure)
    for backend in ("local", "tcp"):
        case = f"{backend}, read a 64 MiB column shard in rows of 8 KiB"
        yield Row(case, "ms", ms[f"{backend} columns"], {"contiguous": ms[f"{backend} whole"]})


def _submit(action: RDMAAction) -> Callable[[], None]:
    return lambda: action.submit().get()


def _dead_owner() -> Iterator[Row]:
    memory = touched(SMALL, 0)
    for backend in ("local", "tcp"):
        times = []
        for _ in range(STARTS):
            with Owner(SMALL) as owner:
                owner.buffers[backend].read_into(memory).get()
                start = time.perf_counter()
                os.kill(owner.pid, signal.SIGKILL)
                try:
                    while True:
                        owner.buffers[backend].read_into(memory).get()
                except OwnerLostError:
                    times.append(time.perf_counter() - start)
        case = f"{backend}, from killing the owner to the error"
        yield Row(case, "ms", OverStarts(times).times(1e3))


def _memory() -> Iterator[Row]:
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 3 * HUGE:
        print("The 4 GiB transfer needs a host with 12 GiB, and is left out.", file=sys.stderr)
        return
    memory = touched(HUGE, 0)
    with Owner(HUGE) as owner:
        for backend in ("local", "tcp"):
            before = reset_peak(os.getpid()), reset_peak(owner.pid)
            memory[-1] = 0
            owner.buffers[backend].read_into(memory).get()
            owner.buffers[backend].write_from(memory).get()
            assert memory[-1] == 1
            extra = peak_mib(os.getpid()) - before[0], peak_mib(owner.pid) - before[1]
            case = f"{backend}, extra memory to read and write 4 GiB, on the worse side"
            yield Row(case, "MiB", max(extra), goal="under 128 MiB", met=max(extra) < 128)
