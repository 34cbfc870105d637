"""The wheel of Ferrule's last release, which the benchmark runs beside this checkout's."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from ferrule_tools.cache import cached

COMMIT = "6eb0c73"
VARIABLE = "RELEASED_WHEEL"
#: Where it is unpacked, in the jobs' `HOME`.
FOLDER = "released"
_ROOT = Path(__file__).parents[2]


def find() -> Path | None:
    """The wheel that `RELEASED_WHEEL` names, or else one built from git and cached."""
    if named := os.environ.get(VARIABLE):
        if not zipfile.is_zipfile(named):
            sys.exit(f"{VARIABLE} is {named}, which is not a wheel. Name the file, or unset it.")
        return Path(named)
    look = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    if shutil.which("git") and not subprocess.run(look, cwd=_ROOT, capture_output=True).returncode:
        return next(cached("bench", f"ferrule-{COMMIT}", _build).glob("*.whl"))
    print(
        f"This checkout lacks commit {COMMIT}, so the last release's figures are left out. "
        f"Fetch that commit, or set {VARIABLE} to its wheel.",
        file=sys.stderr,
    )
    return None


def _build(into: Path) -> None:
    print(f"Building {COMMIT}, once. That takes minutes; {VARIABLE} skips it.", file=sys.stderr)
    # That commit's own toolchain must build it.
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["git", "clone", "-q", "--no-checkout", _ROOT, checkout], check=True)
        subprocess.run(["git", "checkout", "-q", COMMIT], cwd=checkout, check=True)
        command = [sys.executable, "ci/nox", "-s", "wheel"]
        subprocess.run(command, cwd=checkout, env=environ, stdout=sys.stderr, check=True)
        (wheel,) = Path(checkout, "dist").glob("ferrule-*.whl")
        shutil.copy(wheel, into)


def unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    compileall.compile_dir(folder, quiet=1)
