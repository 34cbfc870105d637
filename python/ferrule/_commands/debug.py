"""`ferrule debug`: this terminal as the pdb prompt of an actor that waits in `breakpoint()`."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from ferrule._commands._jobs import add_job_argument, find_job, join, show
from ferrule._commands._render import table
from ferrule._commands._survey import Survey
from ferrule._errors import FerruleValueError
from ferrule._future import succeeded
from ferrule._hosts import ProcSummary
from ferrule._messaging import control_of, job
from ferrule._text import plain

_ENDINGS = {
    "quit": "has failed that call with BdbQuit.",
    "resumed": "has resumed.",
    "taken": "has been taken over by another terminal.",
}


class _Paused(NamedTuple):
    proc: ProcSummary
    host: str
    thread: int
    name: str
    where: str

    def __str__(self) -> str:
        return f"{self.name} on {self.proc.mesh} {self.proc.rank}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_argument(parser)
    parser.add_argument("--actor", help="the actor's name, if several are paused")
    parser.add_argument("--rank", type=int, help="its proc's rank, if several are paused")


def _choose(paused: list[_Paused], args: argparse.Namespace) -> _Paused:
    if not paused:
        raise FerruleValueError("No actor of this job is waiting in breakpoint().")
    found = [p for p in paused if args.actor in (None, p.name) and args.rank in (None, p.proc.rank)]
    if len(found) == 1:
        return found[0]
    listed = sorted(found or paused, key=lambda each: (each.name, each.proc.rank))
    rows = [[f"{n}.", str(each), each.host, each.where] for n, each in enumerate(listed, 1)]
    show(["These are paused:", *table(rows)])
    if not found:
        raise FerruleValueError("None of them has that name and rank.")
    with suppress(EOFError):
        answer = input("Attach to which? ").strip().rstrip(".")
        if answer.isdecimal() and 1 <= int(answer) <= len(listed):
            return listed[int(answer) - 1]
    raise FerruleValueError(f"Type a number from 1 to {len(listed)}, or pass --actor and --rank.")


def run(args: argparse.Namespace) -> int:
    answers = Survey(join(find_job(args.job))).take()
    paused = [
        _Paused(proc, reply.get()["host"], **pause)
        for proc, reply in answers.procs.values()
        if reply is not None and succeeded(reply)
        for pause in reply.get().get("breakpoints", ())
    ]
    chosen = _choose(paused, args)
    if sys.stdin.isatty():
        with suppress(ImportError):
            # It gives `input` line editing and a history.
            import_module("readline")
    show([f"Attached to {chosen} on {chosen.host}. c continues it; Ctrl-D leaves it paused."])
    control = control_of(chosen.proc.address, chosen.proc.mesh, chosen.proc.rank)
    line: str | None = None
    try:
        while True:
            answer: Any = control.ask("debug", chosen.thread, job().address.id, line).get()
            *lines, prompt = answer.output.split("\n")
            if answer.state in _ENDINGS:
                show([*lines, *filter(None, [prompt]), f"{chosen} {_ENDINGS[answer.state]}"])
                return 0
            show(lines)
            line = input(plain(prompt))
    except (EOFError, KeyboardInterrupt):
        show(["", f"Detached from {chosen}, which stays in the debugger."])
        return 0
