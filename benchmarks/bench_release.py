"""Releasing.

`ferrule-tools release` of markupsafe 3.0.4 for six Pythons on two CPUs, divided by its twelve
wheels. The toolchain and the Pythons are cached, and every wheel is compiled. `pip wheel` builds
the same sdist once, with the machine's compiler, and neither audits nor tests it.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, commands_in_turns, median_seconds
from ci.published import published_sdist
from ferrule_tools.sources.archive import unpack

PYTHONS = "3.10,3.11,3.12,3.13,3.14,3.14t"
WHEELS = 12
GOAL = 3
CASES = {
    "Release a wheel, with its tests": [],
    "Release a wheel, with `--no-tests`": ["--no-tests"],
}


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
            pip = commands_in_turns({"pip": pip_wheel}, repeat=3)["pip"]
            each = median_seconds(partial(release, *options), repeat=1, warmup=0) / WHEELS
            yield Row(case, "s", each, {"pip wheel": pip}, f"at most {GOAL}x", each <= GOAL * pip)
