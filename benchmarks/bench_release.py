"""Releasing.

`ferrule-tools release` of markupsafe 3.0.4 for six Pythons on two CPUs, after one run that fills
the cache with the toolchain and the Pythons. Each timed run sets a new variable and turns ccache
off, so every wheel is compiled again. Beside it is `pip wheel` of the same sdist with the machine's
compiler, for one Python and CPU, with pip's cache warm: the median of three runs just before. The
release is run once, and its time is divided by its twelve wheels.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, median_seconds
from ci.published import published_sdist
from ferrule_tools.sources.archive import unpack

PYTHONS = "3.10,3.11,3.12,3.13,3.14,3.14t"
WHEELS = 12
GOAL = 3
CASES = {"A wheel, built and tested": [], "A wheel, with `--no-tests`": ["--no-tests"]}


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        scratch, sdist = Path(name), published_sdist("markupsafe==3.0.4")
        unpack(sdist, scratch / "source")
        numbers = itertools.count()

        def release(*options: str) -> None:
            out = scratch / f"release-{next(numbers)}"
            command = [sys.executable, "-m", "ferrule_tools", "release", f"--python={PYTHONS}"]
            command += [f"--env=RUN={time.time_ns()}", "--env=CCACHE_DISABLE=1", *options]
            subprocess.run([*command, "-o", out, scratch / "source"], check=True, stdout=sys.stderr)
            assert len(list(out.glob("*.whl"))) == WHEELS

        def pip_wheel() -> None:
            # In a new folder, so that neither pip nor setuptools has anything to reuse.
            unpack(sdist, folder := scratch / f"pip-{next(numbers)}")
            command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."]
            subprocess.run(command, cwd=folder, check=True)

        release()
        for case, options in CASES.items():
            pip = median_seconds(pip_wheel, repeat=3)
            each = median_seconds(partial(release, *options), repeat=1, warmup=0) / WHEELS
            yield Row(case, "s", each, {"pip wheel": pip}, f"at most {GOAL}x", each <= GOAL * pip)
