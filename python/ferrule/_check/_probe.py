"""The actor at each end of a check."""

from __future__ import annotations

import random
import socket
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from ferrule import FerruleError, Future, store
from ferrule._check._host import describe_host, number_in
from ferrule._check._report import Host, Trial
from ferrule._messaging import HOST_TIMEOUT, interface_of, parse_address, why_no_path
from ferrule.actor import Actor, ActorError, endpoint
from ferrule.buffer import (
    FallbackWarning,
    GpuMemory,
    RDMABuffer,
    Traffic,
    TransferError,
    UnavailableError,
    traffic_with,
)

#: A transfer is repeated this often, unless that many seconds have passed.
_REPEATS, _ENOUGH = 5, 0.5
#: Bytes that try a path: more than any MTU.
PATH_SIZE = 16 << 10
STORE_NAME = "check"
_STORED_SIZE = 1 << 20


def cause(error: FerruleError) -> str:
    inner = error.exception if isinstance(error, ActorError) else error
    return str(inner) or type(inner).__name__


def _pattern(size: int, seed: int) -> bytes:
    """Bytes whose period is a prime, so that a misplaced chunk shows."""
    whole, rest = divmod(size, 65521)
    period = random.Random(seed).randbytes(65521)
    return period * whole + period[:rest]


class _Memory:
    """Host memory, or with `gpu` that GPU's, which starts as the pattern of `seed`."""

    def __init__(self, gpu: int | None, size: int, seed: int) -> None:
        self.size = size
        self.data = bytearray(size) if gpu is None else GpuMemory(gpu, size)
        self.fill(seed)

    def fill(self, seed: int) -> None:
        if isinstance(self.data, GpuMemory):
            self.data.store(_pattern(self.size, seed))
        else:
            self.data[:] = _pattern(self.size, seed)

    def verify(self, seed: int, what: str) -> None:
        found = self.data.load() if isinstance(self.data, GpuMemory) else self.data
        if found != _pattern(self.size, seed):
            raise TransferError(f"{what} succeeded, but the bytes are wrong. Please report this.")


def _best_rate(size: int, transfer: Callable[[], Future[None]]) -> float:
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _ENOUGH:
        start = perf_counter()
        transfer().get()
        times.append(perf_counter() - start)
    return size / min(times) / 1e9


def _describe_local(trial: Trial, on_gpu: bool, before: Traffic, after: Traffic) -> None:
    if not on_gpu:
        trial.path = "process_vm_readv and process_vm_writev"
    elif after.staged_by_owners > before.staged_by_owners:
        trial.path = "staged by the owner"
    else:
        trial.path = "CUDA IPC"


def _describe_rdma(trial: Trial, on_gpu: bool, before: Traffic, after: Traffic) -> None:
    earlier = {(route.port, route.owner_address): route.bytes for route in before.routes}
    used = [r for r in after.routes if r.bytes > earlier.get((r.port, r.owner_address), 0)]
    trial.link = sum(route.gigabits for route in used) / 8 or None
    trial.path = ", ".join(f"{route.port} to {route.owner_address}" for route in used)
    if after.direct == before.direct:
        causes = "`rdma_gpudirect`, dma-buf or nvidia-peermem" if on_gpu else "the memlock limit"
        trial.notes.append(f"copied through a ring, as under 512 KiB or for {causes}")
    elif on_gpu:
        trial.path += ", GPUDirect"
    trial.notes += [f"not {route.port}: {route.problem}" for route in after.routes if route.problem]


def _describe_tcp(trial: Trial, on_gpu: bool, owner_address: str) -> None:
    ip = owner_address.rpartition(":")[0].strip("[]")
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as path:
        # This sends nothing: it only has the kernel choose the route.
        path.connect((ip, 1))
        own = path.getsockname()[0]
    interface = "lo" if own == ip else interface_of(own) or own
    megabits = number_in(f"/sys/class/net/{interface}/speed") or 0
    trial.link = megabits / 8000 if megabits > 0 else None
    trial.path = f"{interface} to {ip}" + ", through pinned memory" * on_gpu


def measure(handle: RDMABuffer, backend: str, gpu: int | None, seed: int, timeout: float) -> Trial:
    """Reads a buffer that is forced to `backend`, and then writes it."""
    size, trial = handle.size(), Trial(backend, "ok")
    memory, before = _Memory(gpu, size, seed - 1), traffic_with(handle)
    try:
        # The first transfer connects and registers, so it is not timed.
        handle.read_into(memory.data, timeout=timeout).get()
    except UnavailableError as error:
        return Trial(backend, "unavailable", str(getattr(error, "why", error)))
    memory.verify(seed, "A read")
    memory.fill(seed - 1)
    trial.read = _best_rate(size, lambda: handle.read_into(memory.data, timeout=timeout))
    memory.verify(seed, "A read")
    memory.fill(seed + 1)
    trial.write = _best_rate(size, lambda: handle.write_from(memory.data, timeout=timeout))
    after, on_gpu = traffic_with(handle), gpu is not None
    if backend == "tcp":
        _describe_tcp(trial, on_gpu, after.owner_address)
    else:
        describe = _describe_local if backend == "local" else _describe_rdma
        describe(trial, on_gpu, before, after)
    return trial


def _try_message(owner: Probe, timeout: float) -> str:
    """Why a call to `owner` fails, or else ""."""
    try:
        owner.echo.call_one(bytes(PATH_SIZE)).get(timeout)
    except TimeoutError:
        return f"{PATH_SIZE} bytes got no answer in {timeout:g} s. Compare the MTUs on the way."
    except FerruleError as error:
        if why := why_no_path(error):
            return f"{why} Look for a firewall."
        return cause(error)
    return ""


def _try_buffer(handle: RDMABuffer, timeout: float) -> str:
    """Why a buffer of the pattern 0 cannot be read, or else ""."""
    address, patience = traffic_with(handle).owner_address, min(timeout, HOST_TIMEOUT.get())
    try:
        # A transfer cannot tell a refusal from silence.
        socket.create_connection(parse_address(address), patience).close()
    except OSError as error:
        return (
            f"no connection to {address} ({error.strerror or f'no answer in {patience:g} s'}). "
            "Look for a firewall: FERRULE_BUFFER_PORTS fixes the ports to open."
        )
    memory = _Memory(None, handle.size(), 1)
    try:
        handle.read_into(memory.data, timeout=timeout).get()
        memory.verify(0, "A read")
    except (ConnectionError, TimeoutError):
        return (
            f"{address} takes connections, but {memory.size} bytes did not arrive. Compare the "
            "MTUs on the way, and look for a firewall."
        )
    except FerruleError as error:
        return cause(error)
    return ""


class Probe(Actor):
    """The owner's buffer holds the pattern of `seed`, and the reader writes that of `seed + 1`."""

    def __init__(self) -> None:
        # The report gives each of these reasons.
        warnings.simplefilter("ignore", FallbackWarning)
        self._offered: tuple[_Memory, RDMABuffer] | None = None

    @endpoint
    def describe(self) -> Host:
        return describe_host()

    @endpoint
    def echo(self, data: bytes) -> bytes:
        return data

    @endpoint
    def reach(
        self, targets: list[tuple[Probe, RDMABuffer]], timeout: float
    ) -> list[tuple[str, str]]:
        """For each owner: why messages fail, and why buffers do. All wait at the same time."""
        with ThreadPoolExecutor(2 * len(targets)) as pool:
            tries = [
                (pool.submit(_try_message, to, timeout), pool.submit(_try_buffer, its, timeout))
                for to, its in targets
            ]
        return [(message.result(), buffer.result()) for message, buffer in tries]

    @endpoint
    def put(self, seed: int) -> None:
        store.put(str(seed), _pattern(_STORED_SIZE, seed), store_name=STORE_NAME).get()

    @endpoint
    def get(self, seed: int) -> None:
        if store.get(str(seed), store_name=STORE_NAME).get() != _pattern(_STORED_SIZE, seed):
            raise TransferError("A get succeeded, but the bytes are wrong. Please report this.")

    @endpoint
    def offer(self, gpu: int | None, size: int, seed: int, backend: str | None) -> RDMABuffer | str:
        """A buffer in place of the last one, or the reason why `backend` cannot serve it."""
        if self._offered:
            (_, old), self._offered = self._offered, None
            old.drop().get()
        memory = _Memory(gpu, size, seed)
        try:
            self._offered = memory, RDMABuffer(memory.data, backend)
        except UnavailableError as error:
            return f"in the owner: {getattr(error, 'why', error)}"
        return self._offered[1]

    @endpoint
    def verify_written(self, seed: int) -> None:
        assert self._offered
        self._offered[0].verify(seed + 1, "A write")

    @endpoint
    def choose(
        self, handle: RDMABuffer, gpu: int | None, seed: int, timeout: float
    ) -> tuple[str, str]:
        """The backend that a read takes by itself, and its explanation."""
        memory = _Memory(gpu, handle.size(), seed - 1)
        handle.read_into(memory.data, timeout=timeout).get()
        memory.verify(seed, "A read")
        return handle.backend, handle.explain()

    @endpoint
    def measure(
        self, handle: RDMABuffer, backend: str, gpu: int | None, seed: int, timeout: float
    ) -> Trial:
        return measure(handle, backend, gpu, seed, timeout)
