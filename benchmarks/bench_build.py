"""Building.

Wall time of `ci/nox -s wheel` on two cores, in a copy of the checkout with an empty cache, so the
cold build includes every download. Its CPU time is that of every process that it starts. Beside it
is the same command in the last release. Import time is the median of 40 interpreters, less that of
a bare one.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import released
from benchmarks.harness import Row, interleaved
from benchmarks.tree_time import Times, time_tree
from ferrule_tools.wheel.snapshot import take_snapshot

_RELEASE = "Ferrule's last release"


def _build(checkout: Path, cache: Path) -> Times:
    # Each checkout's own toolchain must build it.
    env = {**os.environ, "XDG_CACHE_HOME": str(cache), "PYTHONPATH": ""}
    return time_tree([checkout / "ci/nox", "-s", "wheel"], env, cores=2)


def _at_most(case: str, unit: str, value: float, limit: float, on_page: bool = True) -> Row:
    return Row(case, unit, value, {}, f"at most {limit} {unit}", value <= limit, on_page)


def _cold_release() -> Times | None:
    if not released.is_in_git():
        return None
    with tempfile.TemporaryDirectory() as scratch:
        released.check_out(Path(scratch, "checkout"))
        return _build(Path(scratch, "checkout"), Path(scratch, "cache"))


def _cold_rows(cold: Times, before: Times | None) -> Iterator[Row]:
    if before is None:
        yield Row("Cold build", "s", cold.wall)
        yield Row("CPU time of the cold build", "s", cold.cpu)
    else:
        yield Row("Cold build", "s", cold.wall, {_RELEASE: before.wall})
        beside, met = {_RELEASE: before.cpu}, cold.cpu <= before.cpu
        yield Row("CPU time of the cold build", "s", cold.cpu, beside, "no more", met)
    share = 100 * cold.wall / cold.cpu
    yield _at_most("Cold build's wall time", "% of CPU time", share, 60, on_page=False)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        checkout, cache = Path(scratch, "checkout"), Path(scratch, "cache")
        take_snapshot(Path(__file__).parent.parent).copy_to(checkout)
        yield from _cold_rows(_build(checkout, cache), _cold_release())
        yield _at_most("Nothing changed", "s", _build(checkout, cache).wall, 10, on_page=False)
        source = checkout / "crates/bindings/src/lib.rs"
        with source.open("a") as file:
            file.write("pub const CHANGED: u8 = 1;\n")
        rebuild = _build(checkout, cache).wall
        yield _at_most("One line of Rust changed", "s", rebuild, 90, on_page=False)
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
    yield _at_most("`import ferrule.buffer`", "ms", (times["ours"] - times["bare"]) * 1e3, 50)
