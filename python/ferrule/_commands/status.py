"""`ferrule status`: every proc and actor of a job, once or on a live screen."""

from __future__ import annotations

import argparse
import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ferrule._commands._jobs import LocalJob, add_job_argument, find_job, join, show, write
from ferrule._commands._render import Detail, fitted, render
from ferrule._commands._report import Json, Report, public
from ferrule._commands._survey import Survey
from ferrule._settings import seconds
from ferrule._text import plain

#: Seconds between the two looks that give rates and confirm cycles.
_SECOND_LOOK_AFTER = 0.5
#: A single report is folded further while it is longer than this.
_MOST_LINES = 200
#: The alternate screen, with no cursor and no wrapping of long lines; and back.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_argument(parser)
    parser.add_argument("--json", action="store_true", help="print every rank, for programs")
    parser.add_argument("--all", action="store_true", help="do not fold equal ranks")
    parser.add_argument("--watch", action="store_true", help="keep it on screen, until q or Ctrl-C")
    parser.add_argument(
        "--interval", type=seconds, default=1.0, metavar="SECONDS", help="for --watch; by default 1"
    )


def _reports(job: LocalJob) -> Iterator[Json]:
    """A new one each time that one is asked for, until the job has ended."""
    survey = Survey(join(job))
    earlier = Report(job, survey.take())
    if earlier.needs_second_look():
        time.sleep(_SECOND_LOOK_AFTER)
    else:
        yield earlier.document
    while job.is_running():
        report = Report(job, survey.take())
        report.compare(earlier)
        yield report.document
        earlier = report


def run(args: argparse.Namespace) -> int:
    job = find_job(args.job)
    if args.watch and sys.stdout.isatty() and not args.json:
        with _screen() as is_quit:
            for report in _reports(job):
                _draw(report, args.all)
                if is_quit(args.interval):
                    return 0
    else:
        for report in _reports(job):
            if args.json:
                print(json.dumps(public(report), indent=None if args.watch else 2), flush=True)
            elif args.all:
                show(render(report, Detail.EVERY_RANK))
            else:
                show(fitted(report, _MOST_LINES, Detail.ENDPOINTS))
            if not args.watch:
                return 0
            time.sleep(args.interval)
    print(f"ferrule: the job {job.id} has ended.", file=sys.stderr)
    return 0 if args.watch else 1


def _draw(report: Json, every_rank: bool) -> None:
    columns, rows = os.get_terminal_size()
    columns, room = columns or 80, max(2, (rows or 24) - 1)
    lines = render(report, Detail.EVERY_RANK) if every_rank else fitted(report, room)
    if len(lines) > room:
        lines[room - 1 :] = [f"... and {len(lines) - room + 1} more lines: run it without --watch"]
    lines += [""] * (room - len(lines)) + [f"{time.strftime('%H:%M:%S')}  q quits"]
    write("\x1b[H" + "\r\n".join(f"\x1b[2K{_shortened(plain(line), columns)}" for line in lines))


def _shortened(line: str, columns: int) -> str:
    """Both ends are kept, since a frame's line and function come after its path."""
    if len(line) <= columns:
        return line
    head = columns // 3 if line.startswith("    at ") else columns * 2 // 3
    return f"{line[:head]}...{line[len(line) - max(0, columns - head - 3) :]}"


@contextmanager
def _screen() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits for so many seconds, and says whether q was typed."""
    keys = [sys.stdin.fileno()] if sys.stdin is not None and sys.stdin.isatty() else []

    def is_quit(timeout: float) -> bool:
        typed = select.select(keys, [], [], timeout)[0]
        return bool(typed) and os.read(keys[0], 1) in (b"q", b"Q", b"")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    saved = [termios.tcgetattr(fd) for fd in keys]
    try:
        for fd in keys:
            tty.setcbreak(fd)
        write(_ENTER)
        yield is_quit
    finally:
        write(_LEAVE)
        for fd, modes in zip(keys, saved, strict=True):
            termios.tcsetattr(fd, termios.TCSADRAIN, modes)
