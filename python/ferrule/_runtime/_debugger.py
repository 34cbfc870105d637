"""`breakpoint()` in a proc, which has no terminal: it waits for `ferrule debug` to attach.

The paused thread runs pdb, with a `Session` as its input and output. The control thread passes it
the terminal's lines. Both hold `Session._lock`, and neither waits with it.
"""

from __future__ import annotations

import os
import sys
from queue import SimpleQueue
from threading import Lock, current_thread, get_ident
from types import FrameType
from typing import Any, NamedTuple

from ferrule._messaging import current_actor, job
from ferrule._runtime._ports import Port
from ferrule._text import complain, plain

#: The most characters that wait for a terminal.
_MAX_OUTPUT = 1 << 20


class Answer(NamedTuple):
    output: str
    #: "paused" at a prompt, "resumed", "quit", or "taken" by another terminal.
    state: str


class Session:
    """One thread under the debugger, until it continues."""

    encoding = "utf-8"

    def __init__(self) -> None:
        actor = current_actor()
        self.thread, self.name = get_ident(), actor.name if actor else current_thread().name
        #: Set while it waits at a prompt: the file, line and function, and pdb's words for that.
        self.where = self._banner = ""
        self.frame: FrameType | None = None
        self.debugger: Any = None
        self._lock = Lock()
        self._lines: SimpleQueue[str] = SimpleQueue()
        self._output = self._terminal = ""
        self._port: Port[Answer] | None = None
        self._at_prompt = False

    def stopped_at(self, frame: FrameType, banner: str) -> None:
        self.where = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        self.frame, self._banner = frame, banner
        sessions[self.thread] = self
        if self._port is None:
            here = job()
            complain(
                f"ferrule: {plain(self.name)} is paused at {plain(self.where)}. To attach, run "
                f"this on any host of the job: ferrule debug {here.short_id} "
                f"--rank {here.point.rank}"
            )

    def write(self, text: str) -> int:
        with self._lock:
            self._output = (self._output + text)[-_MAX_OUTPUT:]
        return len(text)

    def flush(self) -> None:
        """Output is sent at the next prompt."""

    def readline(self) -> str:
        with self._lock:
            self._at_prompt = True
            self._answer("paused")
        return f"{self._lines.get()}\n"

    def end(self, state: str) -> None:
        sessions.pop(self.thread, None)
        self.frame = None
        with self._lock:
            self._answer(state)

    def _answer(self, state: str) -> None:
        if self._port is not None:
            port, output, self._port, self._output = self._port, self._output, None, ""
            port.send(Answer(output, state))

    def exchange(self, port: Port[Answer], terminal: str, line: str | None) -> None:
        """Runs a line, and answers at the next prompt. `None` attaches that terminal."""
        with self._lock:
            if line is None:
                self._answer("taken")
                self._terminal, self._port = terminal, port
                if self._at_prompt:
                    self._output = self._banner
                    self._answer("paused")
            elif terminal != self._terminal:
                port.send(Answer("", "taken"))
            else:
                self._port, self._at_prompt = port, False
                self._lines.put(line)


#: By thread.
sessions: dict[int, Session] = {}


def _on_breakpoint(*, header: str | None = None) -> None:
    # If this thread is being stepped, pdb must not stop inside itself.
    sys.settrace(None)
    from ferrule._runtime._pdb import Debugger

    if (session := sessions.get(get_ident())) is None:
        session = Session()
        session.debugger = Debugger(session)
    if header is not None:
        complain(header)
    session.debugger.set_trace(sys._getframe(1))


def serve_breakpoints() -> None:
    """For a proc. `PYTHONBREAKPOINT` keeps its meaning, so 0 there turns breakpoints off."""
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _on_breakpoint
        os.register_at_fork(after_in_child=_leave_breakpoints_to_python)


def _leave_breakpoints_to_python() -> None:
    """No terminal could find a forked child."""
    sessions.clear()
    if sys.breakpointhook is _on_breakpoint:
        sys.breakpointhook = sys.__breakpointhook__
