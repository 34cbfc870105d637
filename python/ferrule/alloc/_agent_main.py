"""The main program of an agent."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from ferrule.actor._job import job
from ferrule.alloc._children import ProcessAgent
from ferrule.alloc._launch import AGENT_INBOX, LIFELINE, read_config
from ferrule.alloc._proc_main import join_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _close_inherited() -> None:
    """A pipe or socket that leaked from the client would be held open for as long as the job."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > LIFELINE:
            try:  # noqa: SIM105 - one of them was the listing's own
                os.close(fd)
            except OSError:
                pass


def _leave_terminal() -> None:
    """In a background group of the client's terminal, a proc that opened it would be stopped.

    Without a terminal the agent stays in the client's session, which the kernel schedules as one.
    """
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        os.setpgid(0, os.getpgid(os.getppid()))
        os.setsid()
    except OSError:
        os.setpgid(0, 0)


def serve(config: dict[str, Any], lifeline: int = LIFELINE) -> None:
    """Serves until the lifeline closes or a signal says to end, and leaves nothing behind."""
    os.set_inheritable(lifeline, False)
    woken, wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    agent = ProcessAgent(AGENT_INBOX, config, wake)
    for number in (_signal.SIGTERM, _signal.SIGHUP, _signal.SIGINT):
        _signal.signal(number, lambda *_: agent.finish())
    proc = job().proc
    assert proc is not None
    proc.start_service(AGENT_INBOX, "agent", lambda: agent)
    try:
        agent.watch(woken, lifeline)
    finally:
        agent.kill_everything()
    os._exit(0)


def run_agent() -> None:
    _close_inherited()
    _leave_terminal()
    config = read_config()
    join_job(config)
    serve(config)
