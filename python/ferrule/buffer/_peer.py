"""Chooses the backend for each owner, and remembers why."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Container
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from ferrule._native import transfer
from ferrule.buffer import _adapters, _process, _settings
from ferrule.buffer._adapters import Adapter
from ferrule.buffer._errors import (
    AbsentError,
    BufferRefusedError,
    FallbackWarning,
    UnavailableError,
)
from ferrule.buffer._rdma_settings import RETRY_AFTER


class OwnerInfo(NamedTuple):
    """What a handle says of the process that owns its memory."""

    #: A random name, since a pid can be reused.
    id: int
    host: str
    pid: int
    #: The descriptor of its lease table, in its own process.
    table: int | None
    address: str
    #: Its CURVE public key, if it encrypts.
    server_key: str | None
    #: The backends that it cannot serve: name, reason, and whether that is usual on its host.
    refusals: tuple[tuple[str, str, bool], ...]


class Peer:
    """What this process knows about reaching one owner's host memory, or its device memory."""

    __slots__ = (
        "__weakref__",
        "_connected",
        "_retries",
        "_warned",
        "info",
        "is_own",
        "on_device",
        "owner",
        "passed_over",
    )

    def __init__(self, info: OwnerInfo, on_device: bool) -> None:
        self.info = info
        self.on_device = on_device
        self.owner = transfer.Owner(
            info.id, info.host, info.pid, info.table, info.address, info.server_key
        )
        self.is_own = info.id == transfer.process_id()
        #: Why each backend that was skipped cannot be used.
        self.passed_over: dict[Adapter, str] = {}
        self._connected: set[Adapter] = {_adapters.TCP}
        #: For a backend that is `retried`: when that is next due, and the wait that led to it.
        self._retries: dict[str, tuple[float, float]] = {}
        self._warned: set[tuple[str, bool]] = set()

    def choose(
        self, forced: str | None, tickets: Container[str], refused: Container[str]
    ) -> Adapter:
        """`refused` names the backends that cannot serve the buffer in question."""
        forced = forced or _settings.BACKEND.get()
        if forced:
            return self._use_forced(_adapters.named(forced).for_buffer(tickets), tickets)
        for backend in _adapters.automatic:
            adapter, name = backend.for_buffer(tickets), backend.name
            if (
                (adapter in self.passed_over and not self._readmit(adapter))
                or name in refused
                or (adapter.ticketed and name not in tickets)
            ):
                continue
            if adapter not in self._connected:
                try:
                    self._connect(adapter)
                except UnavailableError as error:
                    self.pass_over(adapter, error)
                    continue
            return adapter
        raise AssertionError("tcp is never passed over")

    def _readmit(self, adapter: Adapter) -> bool:
        """Gives a backend another try, if that is due."""
        retry = self._retries.get(adapter.name)
        if retry is None or monotonic() < retry[0]:
            return False
        self.passed_over.pop(adapter, None)
        return True

    def _plan_retry(self, name: str) -> None:
        """The wait doubles while the failures follow each other."""
        now, least = monotonic(), RETRY_AFTER.get()
        was_due, waited = self._retries.get(name, (now, 0.0))
        is_repeat = now - was_due < 32 * least
        wait = min(max(2 * waited, least), 32 * least) if is_repeat else least
        self._retries[name] = now + wait, wait

    def _use_forced(self, adapter: Adapter, tickets: Container[str]) -> Adapter:
        if adapter.ticketed and adapter.name not in tickets:
            raise refusal(adapter, "the owner did not offer this buffer through it")
        if adapter not in self._connected:
            try:
                self._connect(adapter)
            except UnavailableError as error:
                raise refusal(adapter, error) from None
        return adapter

    def _connect(self, adapter: Adapter) -> None:
        for name, why, absent in self.info.refusals:
            if name == adapter.name:
                raise (AbsentError if absent else UnavailableError)(f"in the owner: {why}")
        adapter.connect(self.owner)
        self._connected.add(adapter)

    def pass_over(self, adapter: Adapter, error: UnavailableError) -> None:
        """Warns once. The owner's other buffers keep `adapter` if it has refused only one."""
        why, only_one = str(error).rstrip("."), isinstance(error, BufferRefusedError)
        with _process.current.lock:
            if not only_one and adapter not in self.passed_over:
                if adapter.retried:
                    self._plan_retry(adapter.name)
                self.passed_over[adapter] = why
            if isinstance(error, AbsentError) or (adapter.name, only_one) in self._warned:
                return
            self._warned.add((adapter.name, only_one))
            _cache.warned.append(self)
        warnings.warn(
            f"The {adapter.name} backend cannot be used with {'a buffer of ' * only_one}pid "
            f"{self.owner.pid} at {self.owner.address}, so a slower one will be: {why}.",
            FallbackWarning,
            stacklevel=2,
        )


def refusal(adapter: Adapter, why: object) -> UnavailableError:
    """The error keeps the bare reason as `why`, for `ferrule check`."""
    why = str(why).rstrip(".")
    error = UnavailableError(
        f"The {adapter.name} backend was forced, but cannot be used: {why}. Leave out backend= and "
        "FERRULE_BUFFER_BACKEND to use the fastest one that works."
    )
    vars(error)["why"] = why
    return error


class _Cache:
    """A `Peer` lasts as long as its handles. Nothing reports an owner's exit, so only the latest
    are kept longer: a few of any kind, and more of those whose fallback took time to find."""

    def __init__(self) -> None:
        self.peers: WeakValueDictionary[tuple[OwnerInfo, bool], Peer] = WeakValueDictionary()
        self.recent: deque[Peer] = deque(maxlen=64)
        self.warned: deque[Peer] = deque(maxlen=1024)


_cache = _Cache()


def _after_fork() -> None:
    global _cache
    _cache = _Cache()


os.register_at_fork(after_in_child=_after_fork)


def peer_for(info: OwnerInfo, on_device: bool) -> Peer:
    if peer := _cache.peers.get((info, on_device)):
        return peer
    peer, process = Peer(info, on_device), _process.current
    with process.lock:
        process.has_peers = True
        _cache.recent.append(peer)
        return _cache.peers.setdefault((info, on_device), peer)
