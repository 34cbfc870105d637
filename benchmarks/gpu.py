"""Buffers in GPU memory.

One process reads another's buffer on GPU 0. Each figure is a median, with the floors taking turns
with Ferrule. A floor is the driver's own copy within one process, followed by a wait. It needs
NVIDIA's driver, so it runs by itself: `python -m benchmarks.gpu [MIB]`.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator

import ferrule
from benchmarks.__main__ import HEAD, line
from benchmarks.harness import Row, interleaved
from ferrule.actor import Actor, endpoint, this_host
from ferrule.buffer import GpuMemory, RDMAAction, RDMABuffer

LARGE = 256 << 20
SMALL = 4 << 10
ROW = 1 << 10

Work = Callable[[], object]


class Owner(Actor):
    @endpoint
    def offer(self, on_gpu: bool, size: int, backend: str) -> RDMABuffer:
        if not on_gpu:
            return RDMABuffer(bytearray(b"\1") * size, backend)
        memory = GpuMemory(0, size)
        memory.store(b"\1" * size)
        return RDMABuffer(memory, backend)


class _Driver:
    """Its calls go to GPU 0, on a stream of its own."""

    def __init__(self) -> None:
        self._library, self._stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuStreamCreate", ctypes.byref(self._stream), 1)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with error {code}.")

    def pinned(self, size: int) -> int:
        address = ctypes.c_size_t()
        self._call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(size), 0)
        return address.value

    def copy(self, to: int, source: int, size: int) -> Work:
        def work() -> None:
            self._call("cuMemcpyAsync", *map(ctypes.c_size_t, (to, source, size)), self._stream)
            self._call("cuStreamSynchronize", self._stream)

        return work


def _read(handle: RDMABuffer, into: object) -> Work:
    return lambda: handle.read_into(into).get()


def _row(case: str, unit: str, ours: Work, others: dict[str, Work]) -> Row:
    scale, repeat = (1e6, 200) if unit == "µs" else (1e3, 7)
    seconds = interleaved({"": ours, **others}, repeat=repeat)
    return Row(case, unit, seconds.pop("") * scale, {n: s * scale for n, s in seconds.items()})


def _without_cache(work: Work) -> Work:
    def uncached() -> None:
        ferrule.configure(cuda_ipc_cache=False)
        work()
        ferrule.configure(cuda_ipc_cache=None)

    return uncached


def run(large: int = LARGE) -> Iterator[Row]:
    mine, spare, small, host = (
        GpuMemory(0, large),
        GpuMemory(0, large),
        GpuMemory(0, SMALL),
        bytearray(large),
    )
    driver, size = _Driver(), f"{large >> 20} MiB"
    gpu, other = mine._block.address, spare._block.address
    pinned, pageable = driver.pinned(large), ctypes.addressof(ctypes.c_char.from_buffer(host))
    with this_host().spawn_procs() as procs:
        offer = procs.spawn("owner", Owner).offer.call_one
        on_gpu, on_host, over_tcp, host_over_tcp = (
            offer(is_on_gpu, large, backend).get()
            for backend in ("local", "tcp")
            for is_on_gpu in (True, False)
        )
        within_gpu = {"cuMemcpy": driver.copy(other, gpu, large)}
        yield _row(f"local, {size} from GPU to GPU", "ms", _read(on_gpu, mine), within_gpu)
        assert mine.load() == b"\1" * large
        uncached = _without_cache(_read(offer(True, 4 << 20, "local").get(), small))
        floors = {"cuMemcpy": driver.copy(gpu, other, SMALL), "cuda_ipc_cache=0": uncached}
        yield _row("local, 4 KiB from GPU to GPU", "µs", _read(on_gpu, small), floors)
        floors = {
            "pinned": driver.copy(pinned, gpu, large),
            "pageable": driver.copy(pageable, gpu, large),
        }
        yield _row(f"local, {size} from GPU to host", "ms", _read(on_gpu, host), floors)
        floors = {
            "pinned": driver.copy(gpu, pinned, large),
            "pageable": driver.copy(gpu, pageable, large),
        }
        yield _row(f"local, {size} from host to GPU", "ms", _read(on_host, mine), floors)
        floors = {"host to host": _read(host_over_tcp, host)}
        yield _row(f"tcp, {size} from GPU to GPU", "ms", _read(over_tcp, mine), floors)
        shard = GpuMemory(0, large // 4)
        for backend, handle in (("local", on_gpu), ("tcp", over_tcp)):
            block = (large // 4 // ROW, ROW), (4 * ROW, 1)
            columns = RDMAAction().read_remote(shard, handle, 0, *block)
            case = f"{backend}, a quarter of that in rows of 1 KiB"
            yield _row(case, "ms", _submit(columns), {"contiguous": _read(handle, shard)})


def _submit(action: RDMAAction) -> Work:
    return lambda: action.submit().get()


if __name__ == "__main__":
    print(__doc__, HEAD, sep="\n")
    for row in run(int(sys.argv[1]) << 20 if sys.argv[1:] else LARGE):
        print(line(row), flush=True)
