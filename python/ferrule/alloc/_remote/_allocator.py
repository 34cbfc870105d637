"""Procs that are processes on other hosts."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from queue import Empty, SimpleQueue

from ferrule._errors import AllocationError, FerruleError, FerruleTypeError
from ferrule._future import deadline_after, time_left
from ferrule._hosts import AGENT_INBOX, Host, Placement, checked_variables
from ferrule._messaging import HOST_TIMEOUT, PORT, Address, Gate, Link, job, new_id
from ferrule._shape import Extent
from ferrule._text import printable, with_output
from ferrule._threads import start_thread
from ferrule.alloc._allocator import Allocator
from ferrule.alloc._remote._address_selection import exchange_addresses
from ferrule.alloc._remote._bundle import (
    Workspace,
    runtime_bundle,
    workspace_bundle,
    workspace_roots,
)
from ferrule.alloc._remote._handshake import Handshake, Payload
from ferrule.alloc._remote._launcher import Launcher, Reservation, node_count, string_list
from ferrule.alloc._settings import PARALLEL_STARTS, START_TIMEOUT

#: After one host fails, how long the others have to fail too and be named in the same error.
_MORE_FAILURES = 0.5
_MAX_NAMED = 8


class RemoteAllocator(Allocator):
    """Procs run on the hosts that a launcher provides, which form the dimension "hosts".

    Args:
        initializer: The launcher: `SSH`, `Slurm`, `Ray`, `Static` or a `Launcher` of your own.
        workspace: Folders, files or modules of yours to send, which the procs can then import.
        env: Variables to add to the procs' environment.
        interface: The network interface that every host is to use, in place of one that is found
            to work.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: A path of `workspace` does not exist, or a name in `env` cannot be a variable's.

    Example:
        with RemoteAllocator(SSH(["a", "b"]), workspace="src").allocate() as hosts:
            procs = hosts.spawn_procs({"gpus": 8})
    """

    def __init__(
        self,
        initializer: Launcher,
        workspace: Workspace = None,
        *,
        env: Mapping[str, str] | None = None,
        interface: str | None = None,
    ) -> None:
        if not isinstance(initializer, Launcher):
            raise FerruleTypeError(
                f'RemoteAllocator takes a launcher such as SSH(["a"]), not {initializer!r}.'
            )
        node_count(getattr(initializer, "size", None), "A launcher's size")
        self.initializer, self.roots = initializer, workspace_roots(workspace)
        self.env = checked_variables(env or {})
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
        if not isinstance(self._reservation, Reservation):
            raise FerruleTypeError(
                f"A launcher's reserve() must return a Reservation, not {self._reservation!r}."
            )
        if not hasattr(self._reservation, "released"):
            name = type(self._reservation).__name__
            raise FerruleTypeError(f"{name}.__init__ must call super().__init__().")
        self._handshakes: list[Handshake] = []
        self._lock = threading.RLock()
        gate = Gate(lambda: self._reservation.why)
        names = [new_id() for _ in range(allocator.initializer.size)]
        hosts = [Host(Address.of_process(name, gate=gate), AGENT_INBOX) for name in names]
        super().__init__(Extent(["hosts"], [len(hosts)]), hosts, gate)

    def _pack(self) -> Payload:
        allocator, root = self._allocator, self._job.root
        bundles = [runtime_bundle()] if allocator.initializer.injects else []
        if allocator.roots:
            bundles.append(workspace_bundle(allocator.roots))
        settings = {
            s.variable: str(s.get()) for s in (HOST_TIMEOUT, PORT) if s.variable in os.environ
        }
        config = {
            "root": root.fields(),
            "client": self._job.address.id,
            "environ": {**settings, **allocator.env},
            "interface": allocator.interface,
        }
        return Payload(bundles, config)

    def bring_up(self) -> None:
        # Packed first: the files are those of this moment, and a mistake costs no wait in a queue.
        payload = self._pack()
        labels = string_list("The result of acquire()", self._reservation.acquire())
        if len(labels) != len(self.hosts):
            raise AllocationError(
                f"The launcher's size is {len(self.hosts)}, but its acquire() named {len(labels)} "
                "hosts."
            )
        self._handshakes = [
            Handshake(host.address.node, label)
            for host, label in zip(self.hosts, labels, strict=True)
        ]
        failures = self._start_all(payload)
        self._reservation.pause(0)
        if failures:
            lines = [
                f"{host.label}: {failures[host]}" for host in self._handshakes if host in failures
            ]
            more = [f"and {len(lines) - _MAX_NAMED} more"] if lines[_MAX_NAMED:] else []
            head = f"{len(lines)} of {len(labels)} hosts could not start, so all are released."
            raise AllocationError("\n".join([head, *lines[:_MAX_NAMED], *more]))
        exchange_addresses(self._handshakes)

    def _start_one(self, index: int, payload: Payload) -> None:
        host = self._handshakes[index]
        self._reservation.pause(0)
        entry = self._reservation._enter(index)
        with self._lock:
            host.entry = entry
            if self._reservation.released.is_set():
                host.finish(0)
                return
        host.start(payload)

    def _start_all(self, payload: Payload) -> dict[Handshake, str]:
        """Returns why each host that failed did so. The first failure ends the wait for others."""
        results: SimpleQueue[tuple[Handshake, str]] = SimpleQueue()

        def start(index: int) -> None:
            try:
                self._start_one(index, payload)
                results.put((self._handshakes[index], ""))
            except Exception as error:
                known = isinstance(error, FerruleError)
                results.put((self._handshakes[index], str(error) if known else repr(error)))

        waiting = deque(range(len(self._handshakes)))
        due: dict[Handshake, float] = {}
        failures: dict[Handshake, str] = {}
        give_up = float("inf")
        while due or (waiting and not failures):
            while waiting and not failures and len(due) < PARALLEL_STARTS.get():
                index = waiting.popleft()
                due[self._handshakes[index]] = deadline_after(START_TIMEOUT.get())
                start_thread("start", lambda index=index: start(index))  # type: ignore[misc]
            some = ", ".join(host.label for host in list(due)[:3])
            left = len(due) + len(waiting)
            self._reservation.why = f"{left} of {len(self.hosts)} hosts are starting: {some}"
            try:
                host, failure = results.get(timeout=time_left(min(give_up, *due.values())))
            except Empty:
                failures.update({h: _too_slow(h) for h, at in due.items() if not time_left(at)})
                break
            del due[host]
            if failure:
                failures[host] = failure
                give_up = min(give_up, deadline_after(_MORE_FAILURES))
        return failures

    def release(self) -> None:
        self._reservation.released.set()
        with self._lock:
            for host in self._handshakes:
                host.hang_up()
            deadline = deadline_after(HOST_TIMEOUT.get())
            for host in self._handshakes:
                host.finish(time_left(deadline))
            self._reservation.release()


def _too_slow(host: Handshake) -> str:
    output = host.entry.pipe.output() if host.entry else []
    return with_output(
        f"it did not start within {START_TIMEOUT.get():g} s (the setting start_timeout).",
        [printable(line) for line in output],
    )
