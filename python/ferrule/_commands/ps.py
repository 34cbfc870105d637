"""`ferrule ps`: this user's jobs on this host."""

from __future__ import annotations

import argparse
import json
import shlex
from typing import Any

from ferrule._commands._jobs import LocalJob, age_of, local_jobs, read_proc, show
from ferrule._commands._render import duration, size, table
from ferrule._runtime import resident_bytes

_MAX_COMMAND = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list, for programs")


def _describe(job: LocalJob) -> dict[str, Any]:
    client = job.client
    words = read_proc(client.pid, "cmdline").split(b"\0")[:-1] if client else None
    return {
        "job": job.id,
        "pid": client.pid if client else None,
        "seconds": round(age_of(job.processes[0].pid), 1),
        "procs": sum(process.address.agent is not None for process in job.processes),
        "memory": sum(resident_bytes(process.pid) or 0 for process in job.processes),
        "command": words and [word.decode(errors="backslashreplace") for word in words],
    }


def run(args: argparse.Namespace) -> int:
    jobs = [_describe(job) for job in local_jobs()]
    if args.json:
        print(json.dumps(jobs, indent=2))
        return 0
    rows = [["JOB", "PID", "AGE", "PROCS", "MEMORY", "COMMAND"]]
    for job in jobs:
        command = shlex.join(job["command"]) if job["command"] else "(its client is elsewhere)"
        figures = job["pid"] or "-", duration(job["seconds"]), job["procs"], size(job["memory"])
        rows.append([job["job"], *map(str, figures), " ".join(command.split())[:_MAX_COMMAND]])
    show(table(rows) if jobs else ["You have no job on this host."])
    return 0
