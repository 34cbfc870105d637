"""The agent whose procs are child processes.

It adopts every orphan below it, so nothing that a proc starts can outlive that proc, not even a
daemon in a session of its own. Where it cannot adopt, as under qemu-user, it finds them by the
marks that they inherit.
"""

from __future__ import annotations

import os
import resource
import select
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from heapq import heappop, heappush
from time import monotonic, sleep
from typing import TYPE_CHECKING

from ferrule._hosts._agent import Agent, why_no_proc
from ferrule._hosts._environment import ProcOverrides, SpawnEnvironment
from ferrule._hosts._launch import AGENT_INBOX, describe_status, job_config
from ferrule._hosts._new_proc import MARK, NewProc
from ferrule._hosts._preload import LATE_VARIABLES
from ferrule._hosts._python import find_python
from ferrule._hosts._record import ProcRecord
from ferrule._messaging import advertised_ip, job, route_to
from ferrule._native.channel import adopt_orphans
from ferrule._text import plain

if TYPE_CHECKING:
    from ferrule._hosts._templates import Templates

#: A daemon may clear its environment, so each proc also has its pid, plus `_LIMIT_MARK`, as a limit
#: that Linux has not enforced since 2.4. Limits survive `exec` and `setsid`.
_RLIMIT_LOCKS, _LIMIT_MARK = 10, 1 << 40
_PIPE_SIZE = 64 << 10
_MAX_TITLE = 60


def _kill(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _children() -> list[int]:
    me = os.getpid()
    if os.path.exists(f"/proc/self/task/{me}/children"):
        tasks = os.listdir("/proc/self/task")
        return [int(p) for t in tasks for p in _read(f"/proc/self/task/{t}/children").split()]
    stats = ((p, _read(f"/proc/{p}/stat")) for p in os.listdir("/proc") if p.isdigit())
    return [int(p) for p, stat in stats if stat and int(stat.rpartition(b")")[2].split()[1]) == me]


def _has_mark(pid: int, records: Sequence[ProcRecord]) -> bool:
    with suppress(OSError, ValueError):
        marked_pid = resource.prlimit(pid, _RLIMIT_LOCKS)[0] - _LIMIT_MARK
        if any(record.pid == marked_pid for record in records):
            return True
    environ = set(_read(f"/proc/{pid}/environ").split(b"\0"))
    return any(f"{MARK}={record.id}".encode() in environ for record in records)


class ProcessAgent(Agent):
    """Its endpoints run on the actor's thread, and `watch` on the main one."""

    def __init__(self, client: str, python: str, workspace: Sequence[str], wake: int) -> None:
        """`workspace` is put on the path of procs that other hosts ask for."""
        super().__init__(AGENT_INBOX, client)
        self._python, self._workspace, self._wake = python, workspace, wake
        #: By pid: each running proc, and this end of its lifeline.
        self._alive: dict[int, tuple[ProcRecord, int]] = {}
        #: Procs that have exited, until all that they started is gone too.
        self._dying: list[ProcRecord] = []
        self._templates: Templates | None = None
        self._finished = False
        #: By descriptor: the proc that writes to it, and which of its streams it is.
        self._pipes: dict[int, tuple[ProcRecord, int]] = {}
        self._output = select.epoll()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        try:
            adopt_orphans()
            self._adopts = True
        except OSError:
            self._adopts = False

    def launch(self, record: ProcRecord, environment: SpawnEnvironment, own: ProcOverrides) -> None:
        if environment.prefixes is None:
            variables = {**os.environ, **environment.variables}
            environment = environment._replace(variables=variables, path=self._workspace)
        environ = {**environment.variables, **own.variables}
        if route_to(job().address.host_id):
            environ.setdefault("FERRULE_BUFFER_ADDRESS", advertised_ip())
        config = {
            **job_config(record.address),
            "mesh": plain(record.name)[:_MAX_TITLE],
            "rank": record.point.rank,
            "shape": (record.point.extent.labels, record.point.extent.sizes),
            "cwd": environment.cwd,
            "path": list(environment.path),
            "prefixes": environment.prefixes,
        }
        python = find_python(own.python) if own.python else self._python
        new, record.pid = NewProc(record, python, environ, config), 0
        try:
            if environment.preload is None:
                self._watch_proc(new, new.spawn())
            elif own.why_afresh or not self._adopts:
                self.start_afresh(new, own.why_afresh or "this system lets no agent adopt a fork")
            else:
                self._started_templates().add(new, environment.preload)
        except BaseException:
            new.close()
            raise

    def _started_templates(self) -> Templates:
        if self._templates is None:
            # It imports `socket`, which would slow the start of every agent and proc.
            from ferrule._hosts._templates import Templates

            self._templates = Templates(self)
            self._wake_up()
        return self._templates

    def start_afresh(self, new: NewProc, why: str) -> None:
        """For a proc that was to be forked."""
        record = new.record
        try:
            self._watch_proc(new, new.spawn())
        except OSError as error:
            new.close()
            self._end_pending(record, f"its proc could not be started: {why_no_proc(error)}")
        else:
            self.note_start(record)
            notice = f"ferrule: started afresh, not forked, because {plain(why)}\n"
            self.note_output(record, 2, notice.encode(errors="backslashreplace"))

    def start_forked(self, new: NewProc, pid: int, output: Sequence[tuple[int, bytes]]) -> None:
        """`output` is what the template's import wrote, as the proc's own would have."""
        variables = {k: v for k, v in new.environ.items() if k == MARK or k in LATE_VARIABLES}
        self._watch_proc(new, pid, argv=new.argv, variables=variables)
        self.note_start(new.record)
        for stream, data in output:
            self.note_output(new.record, stream, data)

    def _watch_proc(self, new: NewProc, pid: int, **config: object) -> None:
        record = new.record
        record.pid, record.pending = pid, ""
        with suppress(OSError, ValueError):
            _, hard = resource.prlimit(pid, _RLIMIT_LOCKS)
            resource.prlimit(pid, _RLIMIT_LOCKS, (_LIMIT_MARK + pid, hard))
        lifeline, readers = new.hand_over(**config)
        self._alive[pid] = record, lifeline
        for stream, reader in enumerate(readers, 1):
            os.set_blocking(reader, False)
            self._pipes[reader] = record, stream
            self._output.register(reader, select.EPOLLIN)

    def _end_pending(self, record: ProcRecord, reason: str) -> None:
        """Ends a proc that never had a process."""
        record.pending = ""
        self.note_start(record)
        self.note_exit(record, reason, None, None)
        self._leave_template(record)
        self._dying.append(record)
        self._wake_up()

    def _leave_template(self, record: ProcRecord) -> None:
        if self._templates is not None:
            self._templates.forget(record)

    def end(self, record: ProcRecord, grace: float) -> None:
        def send_signal(number: int) -> None:
            if record.exit_info is None:
                record.signalled = True
                if record.pending:
                    return self.kill(record)
                _kill(-record.pid, number)
                _kill(record.pid, number)

        def terminate() -> None:
            if record.exit_info is None and grace >= 1:
                self.collect_output()
                self.note_output(record, 2, b"ferrule: killed, still busy after stop_timeout\n")
                killed = f"killed after {record.waited + grace:.1f} s"
                if record.waited >= 0.1:
                    killed += f": {record.waited:.1f} s for earlier messages, {grace:.1f} s to end"
                record.killed = [f"{killed} (timeout=, or stop_timeout)"]
            send_signal(signal.SIGTERM)

        self.later(grace, terminate)
        self.later(grace + min(grace, 0.5), lambda: send_signal(signal.SIGKILL))

    def kill(self, record: ProcRecord) -> None:
        if record.pending:
            self._end_pending(record, "its proc was killed before it had started")
        else:
            _kill(record.pid, signal.SIGKILL)

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        heappush(self._timers, (monotonic() + seconds, id(action), action))
        self._wake_up()

    def finish(self) -> None:
        """Ends `watch`, from any thread or a signal handler."""
        self._finished = True
        self._wake_up()

    def _wake_up(self) -> None:
        # A full pipe wakes the main thread just as well.
        with suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def collect_output(self) -> None:
        for fd, _ in self._output.poll(0, len(self._pipes) + 1):
            self._read_pipe(fd)

    def _read_pipe(self, fd: int) -> bool:
        """Returns whether more may be there."""
        try:
            data = os.read(fd, _PIPE_SIZE)
        except BlockingIOError:
            return False
        if data:
            self.note_output(self._pipes[fd][0], self._pipes[fd][1], data)
        else:
            self._close_pipe(fd)
        return len(data) == _PIPE_SIZE

    def _close_pipe(self, fd: int) -> None:
        if self._pipes.pop(fd, None):
            self._output.unregister(fd)
            os.close(fd)

    def watch(self, woken: int, lifeline: int) -> None:
        """Runs until `lifeline` is readable. `woken` is readable after SIGCHLD or a new timer."""
        poller = select.poll()
        for fd in (woken, lifeline):
            poller.register(fd, select.POLLIN)
        while True:
            with self.lock:
                while self._timers and self._timers[0][0] <= monotonic():
                    heappop(self._timers)[2]()
                waits = [self._timers[0][0] - monotonic()] if self._timers else []
                paused = self.is_backed_up()
                if paused or self._dying:
                    waits.append(0.01)
            if (templates := self._templates) is not None:
                poller.register(templates, select.POLLIN)
            poller.register(self._output, 0 if paused else select.POLLIN)
            ready = dict(poller.poll(max(0.0, min(waits)) * 1000 if waits else None))
            if lifeline in ready or self._finished:
                return
            with self.lock:
                if self._output.fileno() in ready:
                    self.collect_output()
                if templates is not None and templates.fileno() in ready:
                    templates.serve()
                if woken in ready:
                    os.read(woken, 4096)
                if woken in ready or self._dying:
                    self._reap()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            if pid in self._alive:
                self._on_exit(*self._alive.pop(pid), status)
            elif self._templates is not None and pid in self._templates.running:
                self._templates.on_exit(pid, status)
        if self._dying and not self._kill_orphans():
            dying, self._dying = self._dying, []
            self.note_gone(dying)

    def _on_exit(self, record: ProcRecord, lifeline: int, status: int) -> None:
        # First, since a forked child would hold the proc's sockets open and hide its death.
        _kill(-record.pid, signal.SIGKILL)
        os.close(lifeline)
        for fd in [fd for fd, (writer, _) in self._pipes.items() if writer is record]:
            # Bounded: a survivor may still be writing, and a pipe can be enlarged to 1 MiB.
            for _ in range(16):
                if not self._read_pipe(fd):
                    break
            self._close_pipe(fd)
        how, number, code = describe_status(status)
        where = f"pid {record.pid} on {os.uname().nodename}"
        self.note_exit(record, f"its proc ({where}) {how}", number, code)
        self._leave_template(record)
        self._dying.append(record)

    def _orphans(self) -> list[int]:
        """The processes below this one that no living proc accounts for."""
        if not self._adopts:
            everyone = (int(name) for name in os.listdir("/proc") if name.isdigit())
            return [pid for pid in everyone if _has_mark(pid, self._dying)]
        living = [record for record, _ in self._alive.values()]
        leaders = {*self._alive, *(self._templates.running if self._templates else ())}
        return [
            pid
            for pid in _children()
            if pid not in leaders and not (os.getpgid(pid) in leaders or _has_mark(pid, living))
        ]

    def _kill_orphans(self) -> bool:
        """Says if there were any."""
        found = False
        for pid in self._orphans():
            try:
                os.kill(pid, signal.SIGKILL)
                found = True
            except (PermissionError, ProcessLookupError):
                pass
        return found

    def kill_everything(self) -> None:
        """The client is gone. The lock is never released, so that no new proc can start."""
        self.lock.acquire()
        # This makes orphans of the templates.
        self._templates = None
        for pid in self._alive:
            _kill(-pid, signal.SIGKILL)
        self._dying += [record for record, _ in self._alive.values()]
        self._alive.clear()
        deadline = monotonic() + 10
        while self._kill_orphans() and monotonic() < deadline:
            sleep(0.001)
            self._reap()
