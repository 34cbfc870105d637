"""This user's jobs on this host, found through the memory-only files that their processes hold.

Only the same user can open those, and none of a job's Python has to run for it.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any, NamedTuple

from ferrule._errors import FerruleValueError
from ferrule._messaging import (
    INVITATION_FILE,
    MEMBERS_FILE,
    Address,
    Member,
    join_job,
    members_from,
    new_id,
    read_memory_files,
    short_job_id,
    withdraw_invitation,
)
from ferrule._text import plain


class Process(NamedTuple):
    pid: int
    address: Address
    invitation: dict[str, Any]
    #: The rows of its file of members.
    members: list[Any]


class LocalJob(NamedTuple):
    root: Address
    #: Those on this host, oldest first.
    processes: list[Process]

    @property
    def id(self) -> str:
        return short_job_id(self.root)

    @property
    def client(self) -> Process | None:
        return next((each for each in self.processes if each.address.id == self.root.id), None)

    def is_running(self) -> bool:
        return any(
            read_memory_files(each.pid, INVITATION_FILE)
            for each in self.processes
            if each.address.agent is None
        )


def read_proc(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def stat_fields(pid: int) -> list[bytes]:
    """From the state on. Empty if the process has ended."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def age_of(pid: int) -> float:
    fields = stat_fields(pid)
    with open("/proc/uptime") as file:
        uptime = float(file.read().split()[0])
    return max(0.0, uptime - int(fields[19]) / os.sysconf("SC_CLK_TCK")) if fields else 0.0


def _process(pid: int, network: str) -> Process | None:
    try:
        # Root could read any user's. A process in another network namespace is on another host.
        if os.stat(f"/proc/{pid}").st_uid != os.geteuid() or _network(pid) != network:
            return None
    except OSError:
        return None
    for invitation in read_memory_files(pid, INVITATION_FILE):
        address = Address(*invitation["address"])
        files = read_memory_files(pid, MEMBERS_FILE) if address.agent is None else []
        return Process(pid, address, invitation, [row for rows in files for row in rows])
    return None


def _network(pid: int | str) -> str:
    return os.readlink(f"/proc/{pid}/ns/net")


def local_jobs() -> list[LocalJob]:
    jobs: dict[str, LocalJob] = {}
    network = _network("self")
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())
    for process in filter(None, (_process(pid, network) for pid in pids)):
        root = Address(*process.invitation["root"])
        jobs.setdefault(root.id, LocalJob(root, [])).processes.append(process)
    for found in jobs.values():
        found.processes.sort(key=lambda process: -age_of(process.pid))
    return list(jobs.values())


def add_job_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="its id in `ferrule ps`, or the pid of any of its processes; by default the only job",
    )


def find_job(name: str | None) -> LocalJob:
    jobs = local_jobs()
    found = jobs
    if name is not None:
        found = [job for job in jobs if any(str(each.pid) == name for each in job.processes)]
        found = found or [job for job in jobs if job.root.id.startswith(name)]
    if len(found) == 1:
        return found[0]
    if not jobs:
        raise FerruleValueError("You have no job on this host. Run this on one of the job's hosts.")
    if not found:
        ids = ", ".join(job.id for job in jobs)
        raise FerruleValueError(f"You have no job {name!r} on this host, only {ids}.")
    ids = ", ".join(job.id for job in found)
    raise FerruleValueError(f"Name one of your jobs: {ids}. `ferrule ps` says what each is.")


def join(found: LocalJob) -> list[Member]:
    """Makes this process a member of the job. Returns those that it can start to ask."""
    # A trace that this shell has switched on is for the jobs that it starts.
    os.environ.pop("FERRULE_TRACE", None)
    beside = found.client or found.processes[0]
    address = Address.of_process(new_id(), beside.address.host_id)
    join_job({**beside.invitation, "address": address.fields()})
    withdraw_invitation()
    members = members_from([row for process in found.processes for row in process.members])
    return [Member(found.root), *members]


def show(lines: list[str]) -> None:
    """Every line that holds a job's text is shown through this."""
    text = "".join(f"{plain(line)}\n" for line in lines)
    write(text)


def write(text: str) -> None:
    encoding = sys.stdout.encoding
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
