"""Buffers.

One process reads or writes another's memory, which is already paged in on both sides. Each figure
is a median, with the floors taking turns with Ferrule. memcpy is libc's, on one thread and within
one process. The raw TCP stream is `sendall` and `recv_into` over loopback. Monarch's `RDMABuffer`
has one path on a host without an RDMA device; it runs in a network namespace of its own, and the
better of its default and `rdma_tcp_fallback_parallelism=4` is shown. Extra memory is the rise in
peak resident size. A first transfer with memory from `buffer.allocate` includes mapping it.
"""

import ctypes
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.bench_buffers.owner import Owner, address_of, peak_mib, reset_peak, touched
from benchmarks.harness import Row, interleaved, median_seconds
from ferrule.buffer import OwnerLostError, RDMAAction

LARGE = 256 << 20
SMALL = 4 << 10
HUGE = 4 << 30
SMALL_CALLS = 200


def run() -> Iterable[Row]:
    monarch = _monarch()
    with Owner(LARGE) as owner:
        yield from _large(owner, monarch.get(str(LARGE)))
        yield from _small(owner, monarch.get(str(SMALL)))
        yield from _strided(owner)
    yield from _allocated()
    yield from _dead_owner()
    yield from _memory()


def _monarch() -> dict[str, float]:
    """Its best seconds for each size."""
    if find_spec("monarch") is None:
        print("Monarch is not installed, so its figures are left out.", file=sys.stderr)
        return {}
    script = str(Path(__file__).with_name("monarch_peer.py"))
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    best: dict[str, float] = {}
    for parallelism in ("1", "4"):
        command = [*isolated, sys.executable, script, parallelism, str(LARGE), str(SMALL)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True)
        for size, seconds in json.loads(done.stdout.splitlines()[-1]).items():
            best[size] = min(seconds, best.get(size, seconds))
    return best


def _process_vm_readv(owner: Owner, into: memoryview) -> Callable[[], None]:
    call = ctypes.CDLL(None, use_errno=True).process_vm_readv
    call.restype = ctypes.c_ssize_t
    here = (ctypes.c_size_t * 2)(address_of(into), len(into))
    there = (ctypes.c_size_t * 2)(owner.address, len(into))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)

    def read() -> None:
        if call(owner.pid, here, one, there, one, flags) != len(into):
            raise OSError(ctypes.get_errno(), "process_vm_readv failed")

    return read


def _stream(connection: socket.socket, into: memoryview) -> Callable[[], None]:
    def read() -> None:
        connection.sendall(len(into).to_bytes(8, "little"))
        done = 0
        while done < len(into):
            if not (count := connection.recv_into(into[done:])):
                raise ConnectionError("the owner has ended")
            done += count

    return read


def _large(owner: Owner, monarch: float | None) -> Iterator[Row]:
    memory, source = touched(LARGE, 0), touched(LARGE, 1)
    local, tcp = owner.buffers["local"], owner.buffers["tcp"]
    tcp.read_into(memory).get()
    assert memory[0] == memory[-1] == 1
    seconds = interleaved(
        {
            "local read": lambda: local.read_into(memory).get(),
            "local write": lambda: local.write_from(memory).get(),
            "process_vm_readv": _process_vm_readv(owner, memory),
            "memcpy": lambda: ctypes.memmove(address_of(memory), address_of(source), LARGE),
            "tcp read": lambda: tcp.read_into(memory).get(),
            "tcp write": lambda: tcp.write_from(memory).get(),
            "raw TCP": _stream(owner.stream, memory),
        },
        repeat=15,
    )
    ms = {name: value * 1e3 for name, value in seconds.items()}
    peer = {"Monarch": monarch * 1e3} if monarch else {}
    for backend, floors, goal, limit in (
        ("local", ("memcpy", "process_vm_readv"), "faster than memcpy", ms["memcpy"]),
        ("tcp", ("raw TCP",), "at most 1.3 times raw TCP", 1.3 * ms["raw TCP"]),
    ):
        for way in ("read", "write"):
            ours = ms[f"{backend} {way}"]
            others = {floor: ms[floor] for floor in floors} | (peer if way == "read" else {})
            yield Row(f"{backend}, {way} 256 MiB", "ms", ours, others, goal, ours < limit)
    encrypted = median_seconds(lambda: owner.buffers["curve"].read_into(memory).get(), repeat=3)
    yield Row("tcp with CURVE, read 256 MiB", "ms", encrypted * 1e3, {"raw TCP": ms["raw TCP"]})


def _allocated() -> Iterator[Row]:
    memory, source = touched(LARGE, 0), touched(LARGE, 1)
    firsts = []
    for _ in range(5):
        with Owner(LARGE, allocated=True) as owner:
            firsts.append(median_seconds(_read(owner, memory), repeat=1, warmup=0))
    assert memory[0] == memory[-1] == 1
    with Owner(LARGE, allocated=True) as owner:
        buffer = owner.buffers["local"]
        seconds = interleaved(
            {
                "read": _read(owner, memory),
                "write": lambda: buffer.write_from(memory).get(),
                "memcpy": lambda: ctypes.memmove(address_of(memory), address_of(source), LARGE),
            },
            repeat=15,
        )
    floor = {"memcpy": seconds["memcpy"] * 1e3}
    case, goal = "256 MiB from buffer.allocate", "faster than one memcpy"
    for way in ("read", "write"):
        met = seconds[way] < seconds["memcpy"]
        yield Row(f"{case}, {way}", "ms", seconds[way] * 1e3, floor, goal, met)
    yield Row(f"{case}, first read", "ms", statistics.median(firsts) * 1e3, floor)


def _read(owner: Owner, into: memoryview) -> Callable[[], None]:
    return lambda: owner.buffers["local"].read_into(into).get()


def _small(owner: Owner, monarch: float | None) -> Iterator[Row]:
    memory = touched(SMALL, 0)
    local, tcp = owner.buffers["local"], owner.buffers["tcp"]

    works: dict[str, Callable[[], object]] = {
        "local": lambda: local.read_into(memory).get(),
        "process_vm_readv": _process_vm_readv(owner, memory),
        "tcp": lambda: tcp.read_into(memory).get(),
        "raw TCP": _stream(owner.stream, memory),
    }
    # Single calls are timed, as Monarch's are.
    turns = [
        {name: median_seconds(work, repeat=SMALL_CALLS) for name, work in works.items()}
        for _ in range(31)
    ]
    us = {name: statistics.median(turn[name] for turn in turns) * 1e6 for name in works}
    for backend, floor, factor in (("local", "process_vm_readv", 40), ("tcp", "raw TCP", 6)):
        others = {floor: us[floor], **({"Monarch": monarch * 1e6} if monarch else {})}
        met = us[backend] * factor <= monarch * 1e6 if monarch else None
        goal = f"{factor} times faster than Monarch"
        yield Row(f"{backend}, read 4 KiB", "µs", us[backend], others, goal, met)


def _strided(owner: Owner) -> Iterator[Row]:
    rows, width = 8192, 8 << 10
    memory = touched(rows * width, 0)
    for backend in ("local", "tcp"):
        buffer = owner.buffers[backend]
        columns = RDMAAction().read_remote(memory, buffer, 0, (rows, width), (LARGE // rows, 1))
        whole = RDMAAction().read_remote(memory, buffer)
        seconds = interleaved({"columns": _submit(columns), "whole": _submit(whole)}, repeat=9)
        case = f"{backend}, read a 64 MiB column shard in rows of 8 KiB"
        yield Row(case, "ms", seconds["columns"] * 1e3, {"contiguous": seconds["whole"] * 1e3})


def _submit(action: RDMAAction) -> Callable[[], None]:
    return lambda: action.submit().get()


def _dead_owner() -> Iterator[Row]:
    memory = touched(SMALL, 0)
    for backend in ("local", "tcp"):
        times = []
        for _ in range(5):
            with Owner(SMALL) as owner:
                owner.buffers[backend].read_into(memory).get()
                start = time.perf_counter()
                os.kill(owner.pid, signal.SIGKILL)
                try:
                    while True:
                        owner.buffers[backend].read_into(memory).get()
                except OwnerLostError:
                    times.append(time.perf_counter() - start)
        yield Row(
            f"{backend}, from killing the owner to the error", "ms", statistics.median(times) * 1e3
        )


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
