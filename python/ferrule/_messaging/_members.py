"""The processes of a job from which all others can be found: its agents, and those that have none.

A process that knows some keeps them in a memory-only file too. So a command such as `ferrule
status` finds the whole job even while the client runs no Python.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Sequence
from threading import Lock
from typing import Any, NamedTuple

from ferrule._messaging._address import Address, route_to, set_route
from ferrule._messaging._job import Job, JobLocal
from ferrule._native import channel

MEMBERS_FILE = "ferrule-members"
#: Of a group of members, so many know all the others. The rest know only these.
SEEDS = 2


class Member(NamedTuple):
    address: Address
    #: The inbox of its agent's service, if it is an agent.
    agent: str | None = None


class _Directory:
    def __init__(self, _: Job) -> None:
        self.by_source: dict[str, Sequence[Member]] = {}
        self.lock = Lock()


_directory = JobLocal(_Directory)
_file: list[int] = []


def known_members() -> list[Member]:
    return [member for group in _directory.get().by_source.copy().values() for member in group]


def set_members(source: str, members: Sequence[Member]) -> None:
    """Replaces what `source`, such as one allocation, has made known."""
    directory = _directory.get()
    with directory.lock:
        directory.by_source[source] = members
        if not members:
            del directory.by_source[source]
        rows = [(m.address.fields(), route_to(m.address.host_id), m.agent) for m in known_members()]
        with open(channel.memory_file(MEMBERS_FILE), "wb", closefd=False) as file:
            _file.append(file.fileno())
            file.write(marshal.dumps(rows, 4))
        while len(_file) > 1:
            os.close(_file.pop(0))


def members_from(rows: Sequence[Any]) -> list[Member]:
    """What another process's file holds. This process learns the routes to them."""
    members = []
    for fields, route, agent in rows:
        members.append(Member(Address(*fields), agent))
        if route:
            set_route(members[-1].address.host_id, route)
    return members


def _close_in_child() -> None:
    while _file:
        os.close(_file.pop())


os.register_at_fork(after_in_child=_close_in_child)
