"""This process as a member of a job: its address, its key, and what happens at exit and fork.

`start_job` is the one place where a `Job` is made. Other modules keep their own state for the job
in a `JobLocal`, so a forked child, which gets a new job, starts with all of it fresh.
"""

from __future__ import annotations

import atexit
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from time import monotonic
from typing import Any, Generic, TypeVar

from ferrule._errors import FerruleValueError
from ferrule._future import wait_for
from ferrule._messaging._address import Address, new_id, routes_to, set_route
from ferrule._messaging._callbacks import CallbackThread
from ferrule._messaging._parent import offer_to_children, parents_invitation
from ferrule._messaging._safe_point import at_safe_point
from ferrule._messaging._settings import SHARED_MEMORY_CALLS, STOP_TIMEOUT
from ferrule._native import channel
from ferrule._shape import NO_DIMENSIONS, Extent, Point
from ferrule._text import report_error
from ferrule._threads import in_thread, require_real_threads

T = TypeVar("T")

#: The grace period after Ctrl-C, in seconds: the user wants the prompt back, not the results.
_GRACE_AFTER_INTERRUPT = 0.2
_MAX_OPEN_FILES = 1 << 16


class Job:
    """Only this module writes its fields.

    Attributes:
        address: This process's own.
        root: The client's, which holds the job's named controllers.
        point: This process's place in the mesh that it was spawned in.
        secret: The key that every connection of the job must prove.
        node: The native side, which owns the sockets.
        callbacks: Runs the callbacks of replies.
        forked: Whether this is the parent's job, seen from a forked child. It is unusable then.
    """

    def __init__(
        self, address: Address, root: Address, point: Point, secret: bytes, listener: int
    ) -> None:
        self.address, self.root, self.point, self.secret = address, root, point, secret
        self.node = channel.Node(address.node, secret, listener, rings=SHARED_MEMORY_CALLS.get())
        self.callbacks = CallbackThread(self.node)
        self.forked = False
        self._locals: dict[JobLocal[Any], Any] = {}
        self._closers: list[Callable[[float], None]] = []
        self._interrupted_at = float("-inf")
        atexit.register(self._exit)

    @property
    def short_id(self) -> str:
        return short_job_id(self.root)

    def set_place(self, host_id: str, point: Point) -> None:
        """For a rank of torchrun, which learns its place only after it has joined."""
        self.address.host_id, self.point = host_id, point
        offer_to_children(self._invitation_for_children())

    def _invitation_for_children(self) -> dict[str, Any]:
        point = self.point.rank, self.point.extent.labels, self.point.extent.sizes
        return {**self.invitation(self.address), "point": point}

    def invitation(self, address: Address) -> dict[str, Any]:
        """Plain data, with which a new process at `address` calls `join_job`."""
        return {
            "address": address.fields(),
            "root": self.root.fields(),
            "secret": self.secret,
            "routes": routes_to(address.host_id, self.address.host_id, self.root.host_id),
        }

    def note_interrupt(self) -> None:
        """Ctrl-C has just ended a wait."""
        self._interrupted_at = monotonic()

    def grace_period(self, cause: BaseException | None = None) -> float:
        """The seconds that procs get to stop. `cause` is the exception that is ending them."""
        if isinstance(cause, KeyboardInterrupt) or monotonic() - self._interrupted_at < 1:
            return _GRACE_AFTER_INTERRUPT
        return STOP_TIMEOUT.get()

    def at_exit(self, close: Callable[[float], None]) -> None:
        """Has `close(grace_period)` run when the job shuts down, before those added earlier."""
        self._closers.append(close)

    def cancel_at_exit(self, close: Callable[[float], None]) -> None:
        with suppress(ValueError):
            self._closers.remove(close)

    def shut_down(self, grace: float) -> None:
        """Stops this process's actors and releases its allocations. The job can still be used."""
        for close in self._closers[::-1]:
            close(grace)

    def exit_first(self) -> None:
        """Moves the job's exit ahead of every `atexit` handler registered so far."""
        atexit.unregister(self._exit)
        atexit.register(self._exit)

    def stop_on_sigterm(self) -> None:
        """Makes SIGTERM run the job's exit first, unless the program handles that signal itself.

        Python lets only the main thread do this, so on another it does nothing.
        """
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, _on_sigterm)

    def _exit(self) -> None:
        if self.forked:
            return
        grace = self.grace_period(getattr(sys, "last_value", None))
        # After a second Ctrl-C the process just exits, and its agents then kill every proc.
        with suppress(KeyboardInterrupt):
            while self._closers:
                try:
                    self._closers.pop()(grace)
                except Exception as error:
                    report_error("stopping at exit", error)
            self.node.drain(min(grace, 1.0))


def short_job_id(root: Address) -> str:
    """What `ferrule ps` calls the job of this client."""
    return root.id[:8]


class JobLocal(Generic[T]):
    """A value that is made once for each job, as `threading.local` does for each thread."""

    def __init__(self, make: Callable[[Job], T]) -> None:
        self._make = make

    def get(self) -> T:
        current = job()
        if self not in current._locals:
            with _lock:
                if self not in current._locals:
                    current._locals[self] = self._make(current)
        value: T = current._locals[self]
        return value


_current: Job | None = None
#: Held while a job, or the value of a `JobLocal`, is being made.
_lock = RLock()
_start_hooks: list[Callable[[], object]] = []
#: The jobs of the processes that this one was forked from. They are never freed, since their
#: native objects may hold locks that another thread had at the fork.
_inherited: list[Job] = []


def on_job_start(hook: Callable[[], object]) -> None:
    """Has `hook` run whenever this process gets a job. `job()` already works inside it."""
    _start_hooks.append(hook)


def start_job(
    secret: bytes | None = None,
    *,
    address: Address | None = None,
    root: Address | None = None,
    point: Point | None = None,
    listener: int | None = None,
) -> Job:
    """Makes this process the client of a new job, or with `secret` and `root` a member of that one.

    `listener` is a socket that the parent has already bound for `address`.
    """
    global _current
    with _lock:
        if _current is not None:
            raise FerruleValueError(
                "This process already belongs to a job, since it has used actors. Join the "
                "other job before any other call of ferrule.actor or ferrule.store."
            )
        require_real_threads()
        _allow_many_files()
        address = address or Address.of_process(new_id())
        _current = Job(
            address,
            root or address,
            Point(0, NO_DIMENSIONS) if point is None else point,
            secret or os.urandom(64),
            channel.bind(address.node) if listener is None else listener,
        )
        offer_to_children(_current._invitation_for_children())
        for hook in _start_hooks:
            hook()
        return _current


def join_job(
    invitation: dict[str, Any], listener: int | None = None, point: Point | None = None
) -> Job:
    """Starts this process's job from what `Job.invitation` gave."""
    for host_id, route in invitation["routes"].items():
        set_route(host_id, route)
    address, root = Address(*invitation["address"]), Address(*invitation["root"])
    return start_job(
        invitation["secret"], address=address, root=root, point=point, listener=listener
    )


def job() -> Job:
    """This process's job. The first call starts one, unless the process has joined another."""
    current = _current
    if current is not None:
        return current
    with _lock:
        if _current is not None:
            return _current
        parents = _inherited[-1]._invitation_for_children() if _inherited else parents_invitation()
        if parents is None:
            started = start_job()
            started.stop_on_sigterm()
            return started
        # A child has none of its parent's threads or sockets, so it joins as a new process.
        address = Address.of_process(new_id(), Address(*parents["address"]).host_id)
        rank, labels, sizes = parents["point"]
        point = Point(rank, Extent(labels, sizes))
        return join_job({**parents, "address": address.fields()}, point=point)


def job_if_started() -> Job | None:
    return _current


def _on_sigterm(number: int, frame: object) -> None:
    at_safe_point(number, lambda: _exit_and_die(number))


def _exit_and_die(number: int) -> None:
    # A second signal ends the process at once, and its agents then kill every proc.
    signal.signal(number, signal.SIG_DFL)
    if _current is not None:
        # On another thread and with a limit, since this one may be waiting with a lock held.
        wait_for(in_thread("shutdown", _current._exit), 4 * STOP_TIMEOUT.get() + 10)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
    signal.raise_signal(number)
    # Process 1 of a container is immune to a signal that it does not handle.
    os._exit(128 + number)


def _allow_many_files() -> None:
    """Every actor that is called takes a socket, and the usual soft limit is 1,024."""
    with suppress(OSError, ValueError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def _after_fork() -> None:
    global _current, _lock
    parent, _current, _lock = _current, None, RLock()
    if parent is not None:
        parent.forked = True
        _inherited.append(parent)
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
