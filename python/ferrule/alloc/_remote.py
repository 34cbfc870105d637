"""Procs that are processes on other hosts."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from ferrule._errors import AllocationError, FerruleTypeError, FerruleValueError
from ferrule._shape import Extent
from ferrule._text import printable, with_output
from ferrule.actor._host_mesh import Host
from ferrule.actor._job import Address, Gate, job, new_id, start_thread
from ferrule.actor._settings import HOST_TIMEOUT
from ferrule.alloc._allocator import Allocator, Placement
from ferrule.alloc._arrival import Arrival, Cargo
from ferrule.alloc._bundle import Workspace, runtime_bundle, workspace_bundle, workspace_roots
from ferrule.alloc._initializer import Initializer
from ferrule.alloc._launch import AGENT_INBOX
from ferrule.alloc._meeting import introduce
from ferrule.alloc._settings import PARALLEL_STARTS, PORT, START_TIMEOUT

if TYPE_CHECKING:
    from ferrule.actor._link import Link

#: After one host fails, how long the others have to fail too and be named in the same error.
_MORE_FAILURES = 0.5
_MAX_NAMED = 8


class RemoteAllocator(Allocator):
    """Procs run on the hosts of `initializer`, which form the dimension "hosts".

    `workspace` is folders, files or modules of yours to send, which the procs can then import.
    `env` is added to the procs' environment. `interface` names the network interface that every
    host is to use, in place of one that is found to work.
    """

    def __init__(
        self,
        initializer: Initializer,
        workspace: Workspace = None,
        *,
        env: Mapping[str, str] | None = None,
        interface: str | None = None,
    ) -> None:
        if not isinstance(initializer, Initializer):
            raise FerruleTypeError(
                f'RemoteAllocator takes an initializer such as SSH(["a"]), not {initializer!r}.'
            )
        self.initializer, self.roots = initializer, workspace_roots(workspace)
        self.env = dict(env or {})
        # The values may be secrets, so the error shows none.
        if not all(isinstance(text, str) for pair in self.env.items() for text in pair):
            raise FerruleTypeError("The names and values in env= are strings.")
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise FerruleValueError(f"{name!r} cannot name a variable, or its value has a NUL.")
        if not isinstance(interface, (str, type(None))):
            raise FerruleTypeError(f"interface is the name of a network interface: {interface!r}.")
        self.interface = interface

    def start_hosts(self) -> Placement:
        return _Hosts(self)

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        return self.initializer.start_state_actor(agents)


class _Hosts(Placement):
    def __init__(self, allocator: RemoteAllocator) -> None:
        self._allocator, self._job = allocator, job()
        self._reservation = allocator.initializer.reserve()
        self._arrivals: list[Arrival] = []
        self._lock = threading.RLock()
        gate = Gate(lambda: self._reservation.why)
        names = [new_id() for _ in range(allocator.initializer.size)]
        hosts = [Host(Address(name, name, name, None, gate), AGENT_INBOX) for name in names]
        super().__init__(Extent(["hosts"], [len(hosts)]), hosts, gate)

    def _pack(self) -> Cargo:
        allocator, root = self._allocator, self._job.root
        bundles = [runtime_bundle()] if allocator.initializer.injects else []
        if allocator.roots:
            bundles.append(workspace_bundle(allocator.roots))
        settings = {
            s.variable: str(s.get()) for s in (HOST_TIMEOUT, PORT) if s.variable in os.environ
        }
        config = {
            "root": (root.id, root.node, root.site, root.agent),
            "client": self._job.address.id,
            "environ": {**settings, **allocator.env},
            "interface": allocator.interface,
        }
        return Cargo(bundles, config)

    def bring_up(self) -> None:
        # Packed first: the files are those of this moment, and a mistake costs no wait in a queue.
        cargo = self._pack()
        labels = self._reservation.acquire()
        self._arrivals = [
            Arrival(host.address.node, label)
            for host, label in zip(self.hosts, labels, strict=True)
        ]
        failures = self._start_all(cargo)
        self._reservation.pause(0)
        if failures:
            lines = [
                f"{host.label}: {failures[host]}" for host in self._arrivals if host in failures
            ]
            more = [f"and {len(lines) - _MAX_NAMED} more"] if lines[_MAX_NAMED:] else []
            head = f"{len(lines)} of {len(labels)} hosts could not start, so all are released."
            raise AllocationError("\n".join([head, *lines[:_MAX_NAMED], *more]))
        introduce(self._arrivals)

    def _start_one(self, index: int, cargo: Cargo) -> None:
        host = self._arrivals[index]
        self._reservation.pause(0)
        entry = self._reservation.enter(index)
        with self._lock:
            host.entry = entry
            if self._reservation.released.is_set():
                host.finish(0)
                return
        host.start(cargo)

    def _start_all(self, cargo: Cargo) -> dict[Arrival, str]:
        """Returns why each host that failed did so. The first failure ends the wait for others."""
        results: SimpleQueue[tuple[Arrival, str]] = SimpleQueue()

        def start(index: int) -> None:
            try:
                self._start_one(index, cargo)
                results.put((self._arrivals[index], ""))
            except Exception as error:
                known = isinstance(error, AllocationError)
                results.put((self._arrivals[index], str(error) if known else repr(error)))

        waiting = deque(range(len(self._arrivals)))
        due: dict[Arrival, float] = {}
        failures: dict[Arrival, str] = {}
        give_up = float("inf")
        while due or (waiting and not failures):
            while waiting and not failures and len(due) < PARALLEL_STARTS.get():
                index = waiting.popleft()
                due[self._arrivals[index]] = monotonic() + START_TIMEOUT.get()
                start_thread("start", lambda index=index: start(index))  # type: ignore[misc]
            some = ", ".join(host.label for host in list(due)[:3])
            left = len(due) + len(waiting)
            self._reservation.why = f"{left} of {len(self.hosts)} hosts are starting: {some}"
            try:
                host, failure = results.get(
                    timeout=max(0, min(give_up, *due.values()) - monotonic())
                )
            except Empty:
                failures.update({h: _too_slow(h) for h, at in due.items() if at <= monotonic()})
                break
            del due[host]
            if failure:
                failures[host] = failure
                give_up = min(give_up, monotonic() + _MORE_FAILURES)
        return failures

    def release(self) -> None:
        self._reservation.released.set()
        with self._lock:
            for host in self._arrivals:
                host.hang_up()
            deadline = monotonic() + HOST_TIMEOUT.get()
            for host in self._arrivals:
                host.finish(max(0.0, deadline - monotonic()))
            self._reservation.release()


def _too_slow(host: Arrival) -> str:
    output = host.entry.line.output() if host.entry else []
    return with_output(
        f"it did not start within {START_TIMEOUT.get():g} s (the setting start_timeout).",
        [printable(line) for line in output],
    )
