"""pdb on a `Session` of `_debugger.py`. It is imported at the first breakpoint."""

from __future__ import annotations

import pdb
from types import FrameType
from typing import Any

_PLUMBING = ("ferrule", "asyncio", "threading", "selectors", "contextlib")
_OWN = ["ferrule._runtime._debugger"]


def _is_plumbing(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def _is_in_users_code(frame: FrameType | None) -> bool:
    """Whether any of the user's code is still on the stack, above the runtime's."""
    has_user = False
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "ferrule" and has_user:
            return True
        has_user |= package not in _PLUMBING
        frame = frame.f_back
        if frame is not None and frame.f_back is None:
            # The outermost frame of a proc's main thread is its boot script.
            break
    return has_user


class Debugger(pdb.Pdb):
    def __init__(self, session: Any) -> None:
        super().__init__(stdin=session, stdout=session, nosigint=True, readrc=False, skip=_OWN)
        self._session = session
        #: How the user has left the debugger, once they have.
        self._left_as = ""

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self._left_as = ""
        if frame is not None and not _is_in_users_code(frame):
            # A step has led out of the endpoint, and there is nothing more to see.
            self.set_continue()
        else:
            if frame is not None:
                entry = self.format_stack_entry((frame, frame.f_lineno), "\n-> ")
                self._session.stopped_at(frame, f"> {entry}\n{self.prompt}")
            try:
                super().interaction(frame, traceback)
            finally:
                self._session.where = ""
        if self._left_as:
            self._session.end(self._left_as)

    def get_stack(self, frame: FrameType | None, traceback: Any) -> tuple[list[Any], int]:
        """Without the frames that lead from the thread's start to the user's code."""
        stack, at = super().get_stack(frame, traceback)
        first = next((n for n, (each, _) in enumerate(stack[:at]) if not _is_plumbing(each)), at)
        return stack[first:], at - first

    def set_continue(self) -> None:
        super().set_continue()
        # With breakpoints of its own, pdb goes on tracing, and the terminal waits for the next.
        self._left_as = "" if self.breaks else "resumed"

    def set_quit(self) -> None:
        super().set_quit()
        self._left_as = "quit"

    def do_quit(self, arg: str) -> bool:
        """q(uit): Fails the running call with BdbQuit. The actor lives on."""
        # Newer Pythons would ask on standard input, and then end the process.
        self.set_quit()
        return True

    do_q = do_exit = do_quit

    def do_interact(self, arg: str) -> None:
        """interact: Not available in a proc."""
        self.error("interact needs the proc's own terminal. Type statements at this prompt.")
