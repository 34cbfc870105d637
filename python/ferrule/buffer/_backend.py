"""The protocol for a backend written in Python, and its adapter to the router."""

from __future__ import annotations

import sys
from _thread import start_new_thread
from time import monotonic, sleep

from ferrule._errors import FerruleError, FerruleTypeError, FerruleValueError
from ferrule._future import Future
from ferrule.buffer import _paths
from ferrule.buffer._errors import TransferError, TransferTimeoutError
from ferrule.buffer._futures import deadline_after, time_left

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from ferrule._native.transfer import Item, Lease, Owner
    from ferrule.buffer._paths import Step
    from ferrule.buffer._route import Route

_CHUNK = 1 << 20


class Backend:
    """A way to move bytes. Ferrule supplies strides, batches, range checks, threads and futures.

    `expose` or `connect` may raise `UnavailableError` with the reason, to be passed over.
    """

    name: str

    def expose(self, address: int, size: int, writable: bool) -> Any:
        """In the owner: opens host memory to peers, and returns a ticket that can be pickled."""
        raise NotImplementedError

    def revoke(self, ticket: Any) -> bool:
        """In the owner: refuses new transfers, and says whether the last one has ended.

        A drop repeats this until it is true, and holds the memory until then.
        """
        raise NotImplementedError

    def connect(self, owner: Owner) -> None:
        """In a reader, before it uses an owner, which has a `host`, a `pid` and an `address`."""

    def read(self, ticket: Any, offset: int, into: memoryview, timeout: float | None) -> None:
        """Fills `into`, which may be empty, and blocks for at most `timeout` seconds."""
        raise NotImplementedError

    def write(self, ticket: Any, offset: int, data: memoryview, timeout: float | None) -> None:
        """Returns once `data` is in the owner's memory."""
        raise NotImplementedError


def register_backend(backend: Backend | type[Backend], *, before: str | None = None) -> None:
    """Adds a backend, for `RDMABuffer(..., backend=name)`. Call it in owner and reader alike.

    With `before`, the name of another backend, it is also chosen automatically, ahead of that one.
    """
    instance = backend() if isinstance(backend, type) else backend
    if not isinstance(instance, Backend) or not isinstance(getattr(instance, "name", None), str):
        raise FerruleTypeError(f"{backend!r} is not a ferrule.buffer.Backend with a `name`.")
    methods = ("expose", "revoke", "read", "write")
    if missing := [m for m in methods if getattr(type(instance), m) is getattr(Backend, m)]:
        raise FerruleTypeError(f"The backend {instance.name!r} must define {', '.join(missing)}.")
    if instance.name in _paths.by_name or instance.name == "auto":
        raise FerruleValueError(f"The backend name {instance.name!r} is taken. Choose another.")
    path = Added(instance)
    if before is not None:
        names = [other.name for other in _paths.automatic]
        if before not in names:
            raise FerruleValueError(f"before={before!r} must be one of {', '.join(names)}.")
        _paths.automatic.insert(names.index(before), path)
    _paths.by_name[path.name] = path


class Added(_paths.Path):
    """The backend sees only staging memory, so it cannot touch the caller's late (invariant 3)."""

    merit = "it is the first in the order of registration that works"
    ticketed = True

    def __init__(self, backend: Backend) -> None:
        self.name = backend.name
        self.backend = backend

    def connect(self, route: Route) -> None:
        self.backend.connect(route.owner)

    def submit(self, route: Route, steps: Sequence[Step], timeout: float | None) -> Future[None]:
        future: Future[None] = Future()
        work = [(handle._tickets[self.name], item) for handle, item in steps]
        start_new_thread(self._run, (work, timeout, future))
        return future

    def _run(
        self, work: list[tuple[Any, Item]], timeout: float | None, future: Future[None]
    ) -> None:
        failure: BaseException | None = None
        try:
            self._move_all(work, deadline_after(timeout))
        except FerruleError as error:
            failure = error.with_traceback(None)
        except BaseException as error:
            kind = TransferTimeoutError if isinstance(error, TimeoutError) else TransferError
            failure = kind(f"The backend {self.name} failed: {error!r}")
            failure.__cause__ = error
        work.clear()
        if failure is None:
            future._resolve(None)
        else:
            future._fail(failure)

    def _move_all(self, work: list[tuple[Any, Item]], deadline: float | None) -> None:
        # An empty read finds a dropped buffer before any other has been changed.
        for ticket in {id(ticket): ticket for ticket, _ in work}.values():
            self.backend.read(ticket, 0, memoryview(bytearray()), _check(deadline))
        for ticket, item in work:
            for start in range(0, item.nbytes, _CHUNK):
                size = min(_CHUNK, item.nbytes - start)
                if item.write:
                    self._move(ticket, item, start, memoryview(item.gather(start, size)), deadline)
                else:
                    packed = bytearray(size)
                    self._move(ticket, item, start, memoryview(packed), deadline)
                    item.scatter(start, packed)

    def _move(
        self, ticket: Any, item: Item, start: int, packed: memoryview, deadline: float | None
    ) -> None:
        move = self.backend.write if item.write else self.backend.read
        done = 0
        for offset, size in item.runs(start, len(packed)):
            move(ticket, offset, packed[done : done + size], _check(deadline))
            done += size


def _check(deadline: float | None) -> float | None:
    if deadline is not None and monotonic() >= deadline:
        raise TransferTimeoutError(
            "The transfer timed out and was given up. Its target range may be partly written."
        )
    return time_left(deadline)


class Exposure:
    """The tickets of one buffer. Its lease keeps the memory until each is revoked (invariant 4)."""

    def __init__(self) -> None:
        self.tickets: list[tuple[Backend, Any]] = []
        self.lease: Lease | None = None

    def close(self) -> None:
        start_new_thread(self.revoke, ())

    def revoke(self) -> None:
        try:
            while self.tickets:
                self.tickets = [(b, ticket) for b, ticket in self.tickets if not b.revoke(ticket)]
                sleep(0.002 if self.tickets else 0)
        except Exception:
            # Peers may still have access, so the memory stays held and drop() times out.
            _unrevoked.append(self)
            sys.excepthook(*sys.exc_info())
            return
        if self.lease is not None:
            self.lease.release()


_unrevoked: list[Exposure] = []
