"""The main program of an agent."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from contextlib import suppress

from ferrule._hosts._launch import AGENT_INBOX, LIFELINE, join_parent, read_config
from ferrule._hosts._process_agent import ProcessAgent
from ferrule._runtime import CACHE_INBOX, ArgumentCache, main_proc


def _close_inherited() -> None:
    """A pipe or socket that leaked from the client would be held open for as long as the job."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > LIFELINE:
            # One of them was the listing's own, and is closed already.
            with suppress(OSError):
                os.close(fd)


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


def serve_as_agent(client: str, python: str, workspace: Sequence[str], lifeline: int) -> None:
    """Serves until the lifeline closes or a signal says to end, and leaves nothing behind."""
    os.set_inheritable(lifeline, False)
    woken, wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    agent = ProcessAgent(client, python, workspace, wake)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: agent.finish())
    service = main_proc().start_service(AGENT_INBOX, "agent", lambda: agent)
    # If its thread fails, nothing could stop the procs any more.
    service.finished.add_done_callback(lambda _: agent.finish())
    cache = main_proc().start_service(CACHE_INBOX, "arguments", ArgumentCache)
    cache.finished.add_done_callback(lambda _: agent.finish())
    try:
        agent.watch(woken, lifeline)
    finally:
        agent.kill_everything()
    os._exit(0)


def run_agent() -> None:
    _close_inherited()
    _leave_terminal()
    config = read_config()
    join_parent(config)
    serve_as_agent(config["client"], config["python"], (), LIFELINE)
