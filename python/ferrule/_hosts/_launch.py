"""Starting an agent or a proc.

The child gets its listening socket as descriptor 3 and a pipe, its lifeline, as 4. Its
configuration, with the job's key, comes down that pipe and so is in no command line, file or
environment. When the pipe closes, the parent is gone.
"""

from __future__ import annotations

import marshal
import os
import signal
from collections.abc import Mapping, Sequence
from fcntl import F_DUPFD_CLOEXEC, fcntl
from typing import Any

from ferrule._messaging import Address, Job, advertised_ip, job, join_job, set_advertised_ip
from ferrule._native import channel
from ferrule._shape import Point

LISTENER, LIFELINE = 3, 4
AGENT_INBOX = "agent"
#: On another host's agent: where the client's heartbeats go, and the service that tries addresses.
CLIENT_INBOX, NETWORK_INBOX = "client", "network"
BOOT_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "main", "_boot.py")


def command(python: str, role: str, *flags: str) -> list[str]:
    if os.path.isfile(BOOT_SCRIPT):
        return [python, *flags, BOOT_SCRIPT, role]
    # In a frozen app this package is inside an archive, so that Python needs its own Ferrule.
    return [python, "-u", "-m", "ferrule._hosts.main._boot", role]


def module_command(python: str, module: str) -> list[str]:
    """Runs `main()` of a module of this very Ferrule, in a process that is no proc."""
    return [*command(python, "module"), module]


def spawn(argv: list[str], environ: Mapping[str, str], descriptors: Sequence[int]) -> int:
    """Starts a child that leads a new process group, with these as its descriptors from 1 up."""
    sources: list[int] = []
    try:
        # Above the targets, so that no dup2 overwrites the source of another.
        sources.extend(fcntl(fd, F_DUPFD_CLOEXEC, 10) for fd in descriptors)
        actions: list[Any] = [(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(sources, 1)]
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        return os.posix_spawn(
            argv[0], argv, environ, file_actions=actions, setpgroup=0, setsigmask=()
        )
    finally:
        for fd in sources:
            os.close(fd)


def send_config(lifeline: int, config: dict[str, Any]) -> None:
    data = marshal.dumps(config, 4)
    data = len(data).to_bytes(8, "little") + data
    try:
        while data:
            data = data[os.write(lifeline, data) :]
    except BrokenPipeError:
        # It has died already, which whoever watches it will find and report.
        pass


def launch(
    argv: list[str],
    environ: Mapping[str, str],
    name: str,
    config: dict[str, Any],
    output: tuple[int, int],
) -> tuple[int, int]:
    """Returns the child's pid and our end of its lifeline."""
    listener = channel.bind(name)
    theirs, ours = os.pipe()
    try:
        pid = spawn(argv, environ, (*output, listener, theirs))
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(listener)
        os.close(theirs)
    send_config(ours, config)
    return pid, ours


def read_config() -> dict[str, Any]:
    def read(count: int) -> bytes:
        data = b""
        while len(data) < count:
            data += os.read(LIFELINE, count - len(data)) or os._exit(1)
        return data

    config: dict[str, Any] = marshal.loads(read(int.from_bytes(read(8), "little")))
    return config


def describe_status(status: int) -> tuple[str, int | None, int | None]:
    """A wait status in words, then as a signal and an exit status."""
    if not os.WIFSIGNALED(status):
        return f"exited with status {os.WEXITSTATUS(status)}", None, os.WEXITSTATUS(status)
    number = os.WTERMSIG(status)
    try:
        name = signal.Signals(number).name
    except ValueError:
        name = "a signal"
    return f"was killed by {name} (signal {number})", number, None


def job_config(address: Address) -> dict[str, Any]:
    """What a new process at `address` needs to join this process's job."""
    here = job()
    ours = {"client": here.address.id, "advertised": advertised_ip(), "parent": os.getpid()}
    return {**here.invitation(address), **ours}


def join_parent(config: dict[str, Any], point: Point | None = None) -> Job:
    """In the child: joins the job that `job_config` describes."""
    joined = join_job(config, LISTENER, point)
    set_advertised_ip(config["advertised"])
    return joined
