"""Building.

Wall time of `ci/nox -s wheel` in a copy of the checkout with an empty cache, so the cold build
includes every download. The Rust change is one line of the bindings crate. Import time is the
median of 40 interpreters, less that of a bare one.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, interleaved
from ferrule_tools.wheel.snapshot import take_snapshot


def _build(checkout: Path, cache: Path) -> float:
    env = {**os.environ, "XDG_CACHE_HOME": str(cache)}
    start = time.perf_counter()
    subprocess.run([checkout / "ci/nox", "-s", "wheel"], env=env, check=True)
    return time.perf_counter() - start


def _at_most(case: str, unit: str, value: float, limit: float) -> Row:
    return Row(case, unit, value, goal=f"at most {limit} {unit}", met=value <= limit)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        checkout, cache = Path(scratch, "checkout"), Path(scratch, "cache")
        take_snapshot(Path(__file__).parent.parent).copy_to(checkout)
        yield _at_most("Cold build", "s", _build(checkout, cache), 600)
        yield _at_most("Nothing changed", "s", _build(checkout, cache), 10)
        source = checkout / "crates/bindings/src/lib.rs"
        with source.open("a") as file:
            file.write("pub const CHANGED: u8 = 1;\n")
        yield _at_most("One line of Rust changed", "s", _build(checkout, cache), 90)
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
