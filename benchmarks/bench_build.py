"""Building.

Wall time of `ci/nox -s wheel` on two cores, in a copy of the checkout with an empty cache, so the
cold build includes every download. Its CPU time is that of every process that it starts. The Rust
change is one line of the bindings crate. Import time is the median of 40 interpreters, less that
of a bare one.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Row, interleaved
from benchmarks.tree_time import Times, time_tree
from ferrule_tools.wheel.snapshot import take_snapshot

# What the cold build took with its steps in turn, on the machine of docs/performance.md while
# that was busy with other work.
_SERIAL_CPU_SECONDS = 472


def _build(checkout: Path, cache: Path) -> Times:
    env = {**os.environ, "XDG_CACHE_HOME": str(cache)}
    return time_tree([checkout / "ci/nox", "-s", "wheel"], env, cores=2)


def _at_most(case: str, unit: str, value: float, limit: float) -> Row:
    return Row(case, unit, value, goal=f"at most {limit} {unit}", met=value <= limit)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        checkout, cache = Path(scratch, "checkout"), Path(scratch, "cache")
        take_snapshot(Path(__file__).parent.parent).copy_to(checkout)
        cold = _build(checkout, cache)
        yield _at_most("Cold build", "s", cold.wall, 600)
        yield _at_most("CPU time of the cold build", "s", cold.cpu, _SERIAL_CPU_SECONDS)
        share = _at_most("Cold build's wall time", "% of CPU time", 100 * cold.wall / cold.cpu, 60)
        yield replace(share, on_page=False)
        yield _at_most("Nothing changed", "s", _build(checkout, cache).wall, 10)
        source = checkout / "crates/bindings/src/lib.rs"
        with source.open("a") as file:
            file.write("pub const CHANGED: u8 = 1;\n")
        yield _at_most("One line of Rust changed", "s", _build(checkout, cache).wall, 90)
        (wheel,) = checkout.glob("dist/*.whl")
        yield _at_most("Size of the wheel", "MB", wheel.stat().st_size / 1e6, 5)
    times = interleaved(
        {
            "bare": lambda: subprocess.run([sys.executable, "-c", "pass"], check=True),
            "ours": lambda: subprocess.run(
                [sys.executable, "-c", "import ferrule.buffer"], check=True
            ),
        },
        repeat=40,
    )
    yield _at_most("`import ferrule.buffer`", "ms", (times["ours"] - times["bare"]) * 1e3, 15)
