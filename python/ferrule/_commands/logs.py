"""`ferrule logs`: the output that a job's state actors keep, and with `-f` what follows."""

from __future__ import annotations

import argparse
import sys
from time import monotonic, sleep

from ferrule._commands._jobs import add_job_argument, find_job, join, show
from ferrule._commands._survey import Answers, Survey
from ferrule._future import succeeded, wait_all
from ferrule._hosts import LogQuery
from ferrule._messaging import HOST_TIMEOUT, Address, link_to
from ferrule._text import uncoloured

_POLL = 0.1
#: Seconds between looks for new allocations, and for state actors that replace lost ones.
_SURVEY_EVERY = 2.0


def _number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"use a whole number from 0 up, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument("--mesh", help="only the procs that were spawned with this name")
    parser.add_argument("--rank", type=_number, help="only this rank")
    parser.add_argument("-n", "--tail", type=_number, metavar="N", help="the last N lines of each")


def run(args: argparse.Namespace) -> int:
    job = find_job(args.job)
    survey, query = Survey(join(job)), LogQuery(args.mesh, args.rank, args.tail)
    #: By inbox: each state actor, and how far it has been read.
    states: dict[str, tuple[Address, int | None]] = {}
    surveyed_at, is_first = float("-inf"), True
    while is_first or (args.follow and job.is_running()):
        if monotonic() - surveyed_at > _SURVEY_EVERY:
            answers, surveyed_at = survey.take(accounts=is_first), monotonic()
            for _, census in answers.censuses():
                if census.state_actor is not None:
                    states.setdefault(census.state_actor[1], (census.state_actor[0], None))
            if is_first and (problem := _why_nothing_matches(answers, query)):
                print(f"ferrule: {problem}", file=sys.stderr)
                if not args.follow:
                    return 1
        is_whole = _read(states, query, args.follow)
        if not args.follow:
            is_whole &= len(answers.censuses()) == len(answers.agents)
            if not is_whole:
                print("ferrule: a host did not answer, so lines may be missing.", file=sys.stderr)
            return 0 if is_whole else 1
        is_first = False
        sleep(_POLL)
    return 0


def _why_nothing_matches(answers: Answers, query: LogQuery) -> str:
    procs = [proc for proc, _ in answers.procs.values()]
    ranks = {proc.rank for proc in procs if query.mesh in (None, proc.mesh)}
    if query.mesh is not None and not ranks:
        known = ", ".join(sorted({repr(proc.mesh) for proc in procs})) or "none"
        return f"no mesh is named {query.mesh!r}; there are {known}."
    if query.rank is not None and query.rank not in ranks:
        return f"no proc has the rank {query.rank}."
    return ""


def _read(states: dict[str, tuple[Address, int | None]], query: LogQuery, follow: bool) -> bool:
    """Shows what is new, and says whether every state actor answered."""
    asked = {
        inbox: link_to(address, inbox, "The state actor").ask("read", query, cursor, follow)
        for inbox, (address, cursor) in states.items()
    }
    wait_all(asked.values(), HOST_TIMEOUT.get())
    for inbox, reply in asked.items():
        if succeeded(reply):
            lines, cursor = reply.get()
            states[inbox] = states[inbox][0], cursor
            show([uncoloured(line) for line in lines])
    return all(map(succeeded, asked.values()))
