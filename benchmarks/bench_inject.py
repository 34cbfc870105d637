"""Injecting the runtime.

Whole commands, seven times each, into a new environment with no pip. Only `ferrule-tools inject`
also audits the wheels and imports the result.
"""

import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from benchmarks.harness import Row, commands_in_turns

REPEAT = 7
INJECT = (sys.executable, "-m", "ferrule_tools", "inject")


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


def _inject_afresh(runtime: Path, python: Path) -> list[str | Path]:
    empty_cache = f"XDG_CACHE_HOME={python.parents[1] / 'cache'}"
    return ["env", empty_cache, *INJECT, runtime, "--python", python]


def run() -> Iterator[Row]:
    runtime = Path(os.environ["FERRULE_WHEEL"]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        _run(sys.executable, "-m", "pip", "download", "cloudpickle", "-d", scratch)
        wheels = [runtime, *Path(scratch).glob("*.whl")]

        def into_new(command: Callable[[Path], list[str | Path]]) -> Callable[[], None]:
            prefixes = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(REPEAT + 1)]
            for prefix in prefixes:
                venv.create(prefix, symlinks=True)
            return lambda: _run(*command(prefixes.pop() / "bin/python"))

        pip = [sys.executable, "-m", "pip", "--python"]
        uv = [find_uv_bin(), "pip", "install", "--no-index", "--no-cache", "--python"]
        times = commands_in_turns(
            {
                "given": into_new(lambda python: [*INJECT, *wheels, "--python", python]),
                "fetched": into_new(lambda python: [*INJECT, runtime, "--python", python]),
                "first": into_new(partial(_inject_afresh, runtime)),
                "pip": into_new(lambda python: [*pip, python, "install", "--no-index", *wheels]),
                "uv": into_new(lambda python: [*uv, python, *wheels]),
            },
            repeat=REPEAT,
        )
    given, fetched, first = times.pop("given"), times.pop("fetched"), times.pop("first")
    case = "Inject the runtime and cloudpickle"
    yield Row(f"{case}, both at hand", "s", given, times, "1 s", given < 1)
    yield Row(f"{case}, which is cached", "s", fetched, {}, "1 s", fetched < 1, on_page=False)
    yield Row(f"{case}, which is downloaded", "s", first)
