"""The Python that a build runs on and compiles against: a pinned one, never the machine's."""

import re
import subprocess
import sys
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.conda import conda_environment
from ferrule_tools.errors import UsageError

_ASK = (
    "import sys; print(sys.implementation.name, '%d.%d' % sys.version_info[:2]"
    " + ('t' if 't' in sys.abiflags else ''))"
)


def python_series(named: str | None) -> str:
    """The series, such as "3.12" or "3.14t", of a version, an interpreter, or this Python.

    Raises:
        UsageError: It is no CPython, or one that is not pinned.
    """
    if named is None:
        free_threaded = "t" if "t" in sys.abiflags else ""
        series = f"{sys.version_info.major}.{sys.version_info.minor}{free_threaded}"
    elif re.fullmatch(r"\d+\.\d+t?", named):
        series = named
    else:
        series = _ask(named)
    known = pins.tools()["python"]
    if series not in known:
        raise UsageError(
            f"Cannot build for Python {series}.", f"Choose one with --python: {', '.join(known)}."
        )
    return series


def _ask(interpreter: str) -> str:
    fix = "Give --python a CPython interpreter, or a version such as 3.12."
    try:
        answer = subprocess.run(
            [interpreter, "-c", _ASK],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        ).stdout.split()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"Cannot run {interpreter}: {error}.", fix) from None
    if len(answer) != 2 or answer[0] != "cpython":
        raise UsageError(f"{interpreter} is not CPython 3.", fix)
    return answer[1]


def install_python(series: str, arch: str | None = None) -> Path:
    """The prefix of the pinned release of that series."""
    specs = [f"python=={pins.tools()['python'][series]}"]
    if series.endswith("t"):
        specs.append(f"python_abi * *_cp{series.replace('.', '')}")
    return conda_environment(f"python-{series}", specs, arch=arch)
