"""Compiled code.

Each project is built from PyPI's sdist with the default compiler, and timed beside PyPI's own
wheel of the same release. A start gives the least CPU time of 25 calls. The rebuild is
`ferrule-tools wheel` on bottleneck, after a change to one C file.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import OverStarts, Row
from ci.published import published_sdist
from ferrule_tools.progress import step
from ferrule_tools.sources.archive import unpack
from ferrule_tools.venvs import uv

_ARRAY = "import bottleneck, numpy; a = numpy.random.default_rng(0).random(1_000_000)"
_TEXT = "import regex; text = 'On 2026-12-25 ann@example.org wrote of 3.14 things. ' * 5000"
_ROWS = (
    "import msgpack; rows = [{'id': n, 'name': str(n), 'at': [n / 3] * 4} for n in range(20000)]"
)
# For each requirement, its cases: the name, the set-up and the statement.
_CASES = {
    "bottleneck==1.6.0": [
        ("bottleneck `nanmax`, 1M float64", _ARRAY, "bottleneck.nanmax(a)"),
        ("bottleneck `nansum`, 1M float64", _ARRAY, "bottleneck.nansum(a)"),
    ],
    "regex==2025.11.3": [
        ("regex `findall`, 260 kB", _TEXT, r"regex.findall(r'\w+@\w+\.\w+|\d+(?:[-.]\d+)+', text)"),
    ],
    "msgpack==1.1.2": [
        ("msgpack `packb`, 20,000 rows", _ROWS, "msgpack.packb(rows)"),
        ("msgpack `unpackb`", f"{_ROWS}; data = msgpack.packb(rows)", "msgpack.unpackb(data)"),
    ],
}
_TIMER = """import sys, time, timeit
print(min(timeit.repeat(sys.argv[2], sys.argv[1], time.process_time, repeat=25, number=1)))"""


def _wheel(project: Path, out: Path, *options: str) -> str:
    command = [sys.executable, "-m", "ferrule_tools", "wheel", str(project), "-o", str(out)]
    return str(json.loads(subprocess.check_output([*command, "--json", *options]))["wheel"])


def _install(folder: Path, requirement: str) -> Path:
    with step(f"install {Path(requirement).name}") as current:
        options = [f"--python={sys.executable}", "--only-binary=:all:", f"--target={folder}"]
        uv(current, ["pip", "install", *options, requirement])
    return folder


def _milliseconds(site: Path, setup: str, statement: str) -> float:
    command = [sys.executable, "-S", "-c", _TIMER, setup, statement]
    env = {**os.environ, "PYTHONPATH": str(site), "OPENBLAS_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, env=env, cwd=site)) * 1e3


def _speeds(scratch: Path, requirement: str) -> Iterator[Row]:
    ours = _install(scratch / "ours", _wheel(published_sdist(requirement), scratch))
    theirs = _install(scratch / "theirs", requirement)
    for case, *code in _CASES[requirement]:
        rounds = [[_milliseconds(site, *code) for site in (ours, theirs)] for _ in range(7)]
        own, other = map(OverStarts, zip(*rounds, strict=True))
        yield Row(case, "ms", own, {"PyPI's wheel": other}, "at most 1.1x", own <= 1.1 * other)


def _rebuild(scratch: Path) -> Row:
    project, log = scratch / "bottleneck", scratch / "ccache.log"
    unpack(published_sdist(next(iter(_CASES))), project)
    options = [f"--env=CCACHE_NAMESPACE={uuid.uuid4()}", f"--env=CCACHE_STATSLOG={log}"]

    def build() -> tuple[float, int]:
        log.unlink(missing_ok=True)
        start = time.perf_counter()
        _wheel(project, scratch, *options)
        return time.perf_counter() - start, log.read_text().split().count("cache_miss")

    first, files = build()
    with (project / "bottleneck/src/nonreduce_template.c").open("a") as source:
        source.write("int changed = 1;\n")
    second, compiled = build()
    return Row(
        f"Rebuild after one line has changed: {compiled} of {files} files compiled",
        "s",
        second,
        {"empty compiler cache": first},
        "one file compiled",
        compiled == 1,
    )


def run() -> Iterator[Row]:
    for requirement in _CASES:
        with tempfile.TemporaryDirectory() as scratch:
            yield from _speeds(Path(scratch), requirement)
    with tempfile.TemporaryDirectory() as scratch:
        yield _rebuild(Path(scratch))
