"""Chooses the backend for each owner, and remembers why."""

from __future__ import annotations

from ferrule._native import transfer
from ferrule.buffer import _paths, _process, _settings
from ferrule.buffer._errors import (
    AbsentError,
    BufferRefusedError,
    FallbackWarning,
    UnavailableError,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from ferrule.buffer._paths import Path

    # A backend that the owner cannot serve, with the reason and whether it is merely absent.
    Refusal = tuple[str, tuple[str, bool]]
    # The arguments of `transfer.Owner`, then its refusals.
    Contact = tuple[tuple[int, str, int, int | None, str, str | None], tuple[Refusal, ...]]

# A route lasts as long as its handles. Nothing tells of an owner's end, so only the latest outlast
# them: a few of any kind, and more of those that have warned, which took time to find out why.
_RECENT_KEPT = 64
_WARNED_KEPT = 1024


class Route:
    """What this process knows about reaching one owner's host memory, or its device memory."""

    __slots__ = (
        "__weakref__",
        "_connected",
        "_warned",
        "contact",
        "is_own",
        "on_device",
        "owner",
        "passed_over",
    )

    def __init__(self, contact: Contact, on_device: bool) -> None:
        self.contact = contact
        self.on_device = on_device
        self.owner = transfer.Owner(*contact[0])
        self.is_own = contact[0][0] == transfer.process_id()
        self.passed_over: dict[str, str] = {}
        self._connected: set[Path] = {_paths.TCP}
        self._warned: set[tuple[str, bool]] = set()

    def choose(self, forced: str | None, tickets: Container[str], refused: Container[str]) -> Path:
        """`refused` names the backends that cannot serve the buffer in question."""
        forced = forced or _settings.BACKEND.get()
        if forced:
            return self._insist(_paths.named(forced), tickets)
        for path in _paths.automatic:
            name = path.name
            if (
                name in self.passed_over
                or name in refused
                or (path.ticketed and name not in tickets)
            ):
                continue
            if path not in self._connected:
                try:
                    self._connect(path)
                except UnavailableError as error:
                    self.pass_over(path, error)
                    continue
            return path
        raise AssertionError("tcp is never passed over")

    def _insist(self, path: Path, tickets: Container[str]) -> Path:
        if path.ticketed and path.name not in tickets:
            raise refusal(path, "the owner did not offer this buffer through it")
        if path not in self._connected:
            try:
                self._connect(path)
            except UnavailableError as error:
                raise refusal(path, error) from None
        return path

    def _connect(self, path: Path) -> None:
        if refused := dict(self.contact[1]).get(path.name):
            why, absent = refused
            raise (AbsentError if absent else UnavailableError)(f"in the owner: {why}")
        path.connect(self)
        self._connected.add(path)

    def pass_over(self, path: Path, error: UnavailableError) -> None:
        """Warns once. The owner's other buffers keep `path` if it has refused only one."""
        why, only_one = str(error).rstrip("."), isinstance(error, BufferRefusedError)
        process = _process.current
        with process.lock:
            if not only_one:
                self.passed_over.setdefault(path.name, why)
            if isinstance(error, AbsentError) or (path.name, only_one) in self._warned:
                return
            self._warned.add((path.name, only_one))
            process.warned_routes = [*process.warned_routes[1 - _WARNED_KEPT :], self]
        import warnings

        warnings.warn(
            f"The {path.name} backend cannot be used with {'a buffer of ' * only_one}pid "
            f"{self.owner.pid} at {self.owner.address}, so a slower one will be: {why}.",
            FallbackWarning,
            stacklevel=2,
        )


def refusal(path: Path, why: object) -> UnavailableError:
    return UnavailableError(
        f"The {path.name} backend was forced, but cannot be used: {str(why).rstrip('.')}. Leave "
        "out backend= and FERRULE_BUFFER_BACKEND to use the fastest one that works."
    )


def route_to(contact: Contact, on_device: bool) -> Route:
    process, key = _process.current, (contact, on_device)
    if route := process.routes.get(key):
        return route
    route = Route(contact, on_device)
    with process.lock:
        process.recent_routes = [*process.recent_routes[1 - _RECENT_KEPT :], route]
        return process.routes.setdefault(key, route)
