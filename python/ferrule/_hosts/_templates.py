"""An agent's templates: processes that have imported `preload`, and that fork procs on request.

Nothing here waits for a template. Every method is called with the agent's lock held.
"""

from __future__ import annotations

import marshal
import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Protocol

from ferrule._hosts import _template_protocol as protocol
from ferrule._hosts._launch import command, describe_status, send_config, spawn
from ferrule._hosts._new_proc import MARK, NewProc
from ferrule._hosts._preload import LATE_VARIABLES, early_variables
from ferrule._hosts._record import ProcRecord

#: Seconds that a template outlives its last proc, for a restart or the next mesh.
_LINGER = 30.0
#: Bytes of an import's output that are repeated in each proc's log.
_MAX_OUTPUT = 1 << 20
_MAX_REFUSALS = 32


class Starter(Protocol):
    """What the templates need of their agent."""

    def start_afresh(self, new: NewProc, why: str) -> None: ...
    def start_forked(self, new: NewProc, pid: int, output: Sequence[tuple[int, bytes]]) -> None: ...
    def later(self, seconds: float, action: Callable[[], object]) -> None: ...


class _Needs(NamedTuple):
    """What all the procs of one template have in common."""

    python: str
    modules: tuple[str, ...]
    variables: frozenset[tuple[str, str]]
    cwd: str
    path: tuple[str, ...]
    prefixes: tuple[str, str] | None
    cpus: frozenset[int]

    @classmethod
    def of(cls, new: NewProc, modules: tuple[str, ...]) -> _Needs:
        variables = frozenset(early_variables({**new.environ, MARK: ""}).items())
        cwd, path, prefixes = (new.config[key] for key in ("cwd", "path", "prefixes"))
        cpus = frozenset(os.sched_getaffinity(0))
        return cls(new.python, modules, variables, cwd, tuple(path), prefixes, cpus)


def _late(environ: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name in LATE_VARIABLES}


class _Template:
    def __init__(self, needs: _Needs, first: NewProc) -> None:
        self.needs, self.late = needs, _late(first.environ)
        #: The late variables that its import read or wrote. `None` until it is ready.
        self.used: list[str] | None = None
        self.output: list[tuple[int, bytes]] = []
        #: Procs that it has yet to be asked for, and those that it has been asked for.
        self.waiting: list[NewProc] = []
        self.asked: list[NewProc] = []
        #: The ids of its procs that have not ended, and how many it has ever had.
        self.users: set[str] = set()
        self.served = 0
        #: Once it is being killed: why its procs start afresh, or "" if another is to fork them.
        self.why_ended: str | None = None
        #: By descriptor: which of its streams that is.
        self.streams: dict[int, int] = {}
        with ExitStack() as theirs, ExitStack() as ours:
            self.socket, their_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self.socket).setblocking(False)
            theirs.enter_context(their_socket)
            writers = []
            for stream in (1, 2):
                reader, writer = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writer)
                os.set_blocking(reader, False)
                self.streams[reader] = stream
                writers.append(writer)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            descriptors = [*writers, their_socket.fileno(), their_lifeline]
            self.pid = spawn(self._argv(), self._environ(first), descriptors)
            self.close = ours.pop_all().close
        config = {key: first.config[key] for key in ("cwd", "path", "prefixes")}
        send_config(lifeline, {**config, "modules": needs.modules})

    def _argv(self) -> list[str]:
        title = f"preload={','.join(self.needs.modules)}".ljust(protocol.TITLE_ROOM)
        return [*command(self.needs.python, "template", "-u"), title]

    def _environ(self, first: NewProc) -> dict[str, str]:
        """What its procs rewrite comes last."""
        early = early_variables(first.environ)
        del early[MARK]
        return {**early, MARK: "template".ljust(protocol.VARIABLES_ROOM), **self.late}

    def objection_to(self, new: NewProc) -> str:
        """Why this one proc cannot be a fork, or else ""."""
        late = _late(new.environ)
        if names := [name for name in self.used or () if late.get(name) != self.late.get(name)]:
            return f"the import uses {', '.join(names)}, of which this rank has its own value"
        if len(ascii([new.record.id, late])) > protocol.VARIABLES_ROOM:
            return f"its values of {', '.join(late)} are too long"
        return ""


class Templates:
    """`fileno` is readable when `serve` has work."""

    def __init__(self, agent: Starter) -> None:
        self._agent = agent
        self._events = select.epoll()
        self.fileno = self._events.fileno
        #: By pid: those that have not been reaped. Each leads a process group, which its forks
        #: stay in until they are procs.
        self.running: dict[int, _Template] = {}
        self._by_descriptor: dict[int, _Template] = {}
        self._usable: dict[_Needs, _Template] = {}
        #: Why the latest templates were unfit. Only restarts rely on it, as modules get mended.
        self._refusals: dict[_Needs, str] = {}

    def add(self, new: NewProc, modules: tuple[str, ...]) -> None:
        """Has a template fork this proc, now or when it is ready.

        Raises:
            OSError: No template can be started.
        """
        needs = _Needs.of(new, modules)
        if new.record.address.restarts and needs in self._refusals:
            return self._agent.start_afresh(new, self._refusals[needs])
        if (template := self._usable.get(needs)) is None:
            self._refusals.pop(needs, None)
            template = self._usable[needs] = _Template(needs, new)
            self.running[template.pid] = template
            for fd in (template.socket.fileno(), *template.streams):
                self._by_descriptor[fd] = template
                self._events.register(fd, select.EPOLLIN)
        what = f" to import {', '.join(modules)}" if modules else ""
        new.record.pending = f"it waits for its template (pid {template.pid}){what}"
        template.waiting.append(new)
        template.users.add(new.record.id)
        template.served += 1
        self._ask(template)

    def forget(self, record: ProcRecord) -> None:
        """This proc has ended, perhaps before it had a process."""
        for template in [each for each in self.running.values() if record.id in each.users]:
            template.users.remove(record.id)
            for new in (*template.waiting, *template.asked):
                if new.record is record:
                    new.close()
            template.waiting = [new for new in template.waiting if new.record is not record]
            if not template.users:
                self._end_when_idle(template)

    def _end_when_idle(self, template: _Template) -> None:
        def end_if_unused(served: int = template.served) -> None:
            if template.served == served:
                self._end(template, "")

        if template.used is None or template.asked:
            # It may be stuck, which is then why its procs were stopped.
            self._end(template, "")
        else:
            self._agent.later(_LINGER, end_if_unused)

    def serve(self) -> None:
        for fd, _ in self._events.poll(0):
            if (template := self._by_descriptor.get(fd)) is None:
                continue
            if fd in template.streams:
                self._read_output(template, fd)
            else:
                self._read_message(template)

    def _unregister(self, fd: int) -> None:
        if self._by_descriptor.pop(fd, None):
            self._events.unregister(fd)

    def _read_output(self, template: _Template, fd: int) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(fd, _MAX_OUTPUT)):
                self._unregister(fd)
            elif template.used is None and template.why_ended is None:
                template.output.append((template.streams[fd], data))
                if sum(len(each) for _, each in template.output) > _MAX_OUTPUT:
                    self._refuse(template, "the import writes too much output to repeat")

    def _read_message(self, template: _Template) -> None:
        try:
            message = template.socket.recv(protocol.MAX_MESSAGE)
        except ConnectionError:
            message = b""
        if not message:
            # Its exit status follows, unless it is an import that has closed the socket.
            self._unregister(template.socket.fileno())
            self._agent.later(1.0, lambda: self._end(template, "its template stopped answering"))
        elif template.why_ended is None:
            self._take(template, *marshal.loads(message))

    def _take(self, template: _Template, kind: str, details: Any) -> None:
        if kind == protocol.READY:
            for fd in template.streams:
                self._read_output(template, fd)
            template.used = details
        elif kind == protocol.FORKED:
            self._adopt(template, details)
        elif kind == protocol.UNFIT:
            self._refuse(template, details)
        else:
            self._end(template, "")
        self._ask(template)

    def _ask(self, template: _Template) -> None:
        """One request is under way at a time, so requests grow just when many procs wait."""
        if template.used is None or template.asked or template.why_ended is not None:
            return
        while template.waiting and len(template.asked) < protocol.MAX_BATCH:
            new = template.waiting.pop(0)
            if why := template.objection_to(new):
                self._agent.start_afresh(new, why)
            else:
                template.asked.append(new)
        if template.asked:
            try:
                descriptors = [fd for new in template.asked for fd in new.descriptors()]
                socket.send_fds(template.socket, [b"fork"], descriptors)
            except OSError as error:
                self._end(template, f"its template could not be asked for it: {error}")

    def _adopt(self, template: _Template, pids: list[int]) -> None:
        asked, template.asked = template.asked, []
        for index, new in enumerate(asked):
            if new.record.exit_info is not None:
                # Its lifeline is closed, which ends the fork.
                continue
            if index < len(pids) and _lead_own_group(pids[index]):
                self._agent.start_forked(new, pids[index], template.output)
            else:
                self._agent.start_afresh(new, "its template could not fork")

    def _refuse(self, template: _Template, why: str) -> None:
        self._refusals[template.needs] = why
        if len(self._refusals) > _MAX_REFUSALS:
            del self._refusals[next(iter(self._refusals))]
        self._end(template, why)

    def _end(self, template: _Template, why: str) -> None:
        """Its procs go on waiting until it is gone: its import may hold what theirs will need."""
        if template.why_ended is None:
            template.why_ended = why
            del self._usable[template.needs]
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(template.pid, signal.SIGKILL)
            if template.pid in self.running:
                os.kill(template.pid, signal.SIGKILL)

    def on_exit(self, pid: int, status: int) -> None:
        """The agent has reaped one of `running`. Procs that were forked from it are unharmed."""
        template = self.running.pop(pid)
        self._end(template, f"its template {describe_status(status)[0]}")
        for fd in (template.socket.fileno(), *template.streams):
            self._unregister(fd)
        template.close()
        for new in (*template.asked, *template.waiting):
            if new.record.exit_info is None:
                self._start_otherwise(new, template)

    def _start_otherwise(self, new: NewProc, ended: _Template) -> None:
        if ended.why_ended:
            return self._agent.start_afresh(new, ended.why_ended)
        try:
            self.add(new, ended.needs.modules)
        except OSError as error:
            self._agent.start_afresh(new, f"no template could be started: {error}")


def _lead_own_group(pid: int) -> bool:
    """It fails unless the process is a child of this one that has not been reaped."""
    try:
        os.setpgid(pid, pid)
    except OSError:
        return False
    return True
