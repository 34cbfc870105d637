"""How a child that multiprocessing has spawned, or a command, finds a running job.

Such a process inherits no memory and no descriptor. So each process keeps an invitation in a
memory-only file, which only the same user can open, through /proc.
"""

from __future__ import annotations

import marshal
import os
import re
from contextlib import suppress
from typing import Any

from ferrule._native import channel

INVITATION_FILE = "ferrule-job"
#: In the command line of a child of the methods "spawn" and "forkserver", and of the fork server.
_CHILD_COMMAND = re.compile(
    rb"\0-c\0(import sys; )?from multiprocessing\.(spawn|forkserver) import"
)
#: This process's file, once it has one.
_file: list[int] = []


def offer_to_children(invitation: dict[str, Any]) -> None:
    withdraw_invitation()
    _file.append(channel.memory_file(INVITATION_FILE))
    os.write(_file[0], marshal.dumps(invitation, 4))


def withdraw_invitation() -> None:
    """For a process that is no user's job, and that `ferrule ps` is not to list."""
    while _file:
        os.close(_file.pop())


os.register_at_fork(after_in_child=withdraw_invitation)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read_memory_files(pid: int, name: str) -> list[Any]:
    """What the first of a process's memory-only files of this name holds, if it has a whole one."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for fd in descriptors:
            # It may be closed meanwhile, or still be being written.
            with suppress(FileNotFoundError, EOFError):
                if os.readlink(fd.path) == f"/memfd:{name} (deleted)":
                    return [marshal.loads(_read(fd.path))]
    return []


def parents_invitation() -> dict[str, Any] | None:
    """That of the nearest ancestor with a job, if only multiprocessing lies between."""
    # Not `multiprocessing.parent_process()`, which is unset while the child's task is unpickled.
    pid = os.getpid()
    with suppress(OSError):
        while _CHILD_COMMAND.search(_read(f"/proc/{pid}/cmdline")):
            pid = int(_read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])
            if found := read_memory_files(pid, INVITATION_FILE):
                return dict(found[0])
    return None
