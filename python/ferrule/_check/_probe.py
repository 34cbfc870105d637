"""The actor at each end of a check."""

from __future__ import annotations

import os
import random
import resource
import socket
import warnings
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from ferrule import Future, _info
from ferrule._check._report import Host, Trial
from ferrule._messaging import interface_of
from ferrule._settings import all_settings
from ferrule.actor import Actor, endpoint
from ferrule.buffer import (
    FallbackWarning,
    GpuMemory,
    RDMABuffer,
    Traffic,
    TransferError,
    UnavailableError,
    nccl_variables,
    traffic_with,
)

#: A transfer is repeated this often, unless that many seconds have passed.
_REPEATS, _ENOUGH = 5, 0.5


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


def _number_in(path: str) -> int | None:
    with suppress(OSError, ValueError), open(path) as file:
        return int(file.read())
    return None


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
    megabits = _number_in(f"/sys/class/net/{interface}/speed") or 0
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


class Probe(Actor):
    """The owner's buffer holds the pattern of `seed`, and the reader writes that of `seed + 1`."""

    def __init__(self) -> None:
        # The report gives each of these reasons.
        warnings.simplefilter("ignore", FallbackWarning)
        self._offered: tuple[_Memory, RDMABuffer] | None = None

    @endpoint
    def describe(self) -> Host:
        info = _info.gather()
        memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        names = [setting.variable for setting in all_settings().values()]
        variables = {name: os.environ[name] for name in names if name in os.environ}
        return Host(
            socket.gethostname(),
            os.uname().release,
            None if memlock == resource.RLIM_INFINITY else memlock,
            _number_in("/proc/sys/kernel/yama/ptrace_scope"),
            variables | nccl_variables(),
            info,
        )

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
