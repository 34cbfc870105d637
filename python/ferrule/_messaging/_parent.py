"""How a child that multiprocessing has spawned finds its parent's job.

Such a child inherits no memory and no descriptor. So each process keeps an invitation in a
memory-only file, which only the same user can open, through /proc.
"""

from __future__ import annotations

import marshal
import os
import re
from contextlib import suppress
from typing import Any

from ferrule._native import channel

_NAME = "ferrule-job"
#: In the command line of a child of the methods "spawn" and "forkserver", and of the fork server.
_CHILD_COMMAND = re.compile(
    rb"\0-c\0(import sys; )?from multiprocessing\.(spawn|forkserver) import"
)
#: This process's file, once it has one.
_file: list[int] = []


def offer_to_children(invitation: dict[str, Any]) -> None:
    _withdraw()
    _file.append(channel.memory_file(_NAME))
    os.write(_file[0], marshal.dumps(invitation, 4))


def _withdraw() -> None:
    while _file:
        os.close(_file.pop())


os.register_at_fork(after_in_child=_withdraw)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def parents_invitation() -> dict[str, Any] | None:
    """That of the nearest ancestor with a job, if only multiprocessing lies between."""
    # Not `multiprocessing.parent_process()`, which is unset while the child's task is unpickled.
    pid = os.getpid()
    with suppress(OSError):
        while _CHILD_COMMAND.search(_read(f"/proc/{pid}/cmdline")):
            pid = int(_read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])
            for fd in os.listdir(f"/proc/{pid}/fd"):
                path = f"/proc/{pid}/fd/{fd}"
                with suppress(FileNotFoundError):
                    if os.readlink(path) == f"/memfd:{_NAME} (deleted)":
                        invitation: dict[str, Any] = marshal.loads(_read(path))
                        return invitation
    return None
