"""`ferrule trace`: the timeline of a running job so far."""

from __future__ import annotations

import argparse
import sys

from ferrule._commands._jobs import add_job_argument, find_job, join, show
from ferrule._commands._survey import Survey
from ferrule._errors import FerruleValueError
from ferrule._future import succeeded
from ferrule._messaging import control_of
from ferrule._runtime import Ring, write_ring
from ferrule._timeline import TRACE_EVENTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_argument(parser)
    parser.add_argument("-o", "--output", default="trace.json", help="by default trace.json")


def run(args: argparse.Namespace) -> int:
    found = find_job(args.job)
    answers, ring = Survey(join(found)).take(), Ring()
    holders = {agent.address.id: agent.address for agent, _ in answers.censuses()}
    is_whole = len(answers.censuses()) == len(answers.agents)
    if succeeded(answers.others[found.root.id][1]):
        holders[found.root.id] = found.root
    else:
        is_whole = False
    for address in holders.values():
        is_whole &= ring.pull(control_of(address, "The process"), TRACE_EVENTS.get())
    events = sum(batch.size for batch in ring.contents()[0])
    if not events:
        raise FerruleValueError(
            "This job has recorded nothing. Start it with FERRULE_TRACE set to a file's name."
        )
    write_ring(args.output, ring)
    show([f"Wrote {events:,} events to {args.output}."])
    if not is_whole:
        print(
            "ferrule: the client or a host did not answer, so its events are missing.",
            file=sys.stderr,
        )
    return 0
