"""Ferrule's last release, which benchmarks run beside this checkout."""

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
_ROOT = Path(__file__).parents[1]


def find() -> Path | None:
    """The wheel that `RELEASED_WHEEL` names, or else one built from git and cached."""
    if named := os.environ.get(VARIABLE):
        if not zipfile.is_zipfile(named):
            sys.exit(f"{VARIABLE} is {named}, which is not a wheel. Name the file, or unset it.")
        return Path(named)
    if is_in_git(otherwise=f", or set {VARIABLE} to its wheel"):
        return next(cached("bench", f"ferrule-{COMMIT}", _build).glob("*.whl"))
    return None


def is_in_git(otherwise: str = "") -> bool:
    """Whether this checkout has the release's commit. If not, it says so."""
    look = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    if shutil.which("git") and not subprocess.run(look, cwd=_ROOT, capture_output=True).returncode:
        return True
    print(
        f"This checkout lacks commit {COMMIT}, so the last release's figures are left out. "
        f"Fetch that commit{otherwise}.",
        file=sys.stderr,
    )
    return False


def check_out(folder: Path) -> None:
    subprocess.run(["git", "clone", "-q", "--no-checkout", _ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "-q", COMMIT], cwd=folder, check=True)


def _build(into: Path) -> None:
    print(f"Building {COMMIT}, once. That takes minutes; {VARIABLE} skips it.", file=sys.stderr)
    # That commit's own toolchain must build it.
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as checkout:
        check_out(Path(checkout))
        command = [sys.executable, "ci/nox", "-s", "wheel"]
        subprocess.run(command, cwd=checkout, env=environ, stdout=sys.stderr, check=True)
        (wheel,) = Path(checkout, "dist").glob("ferrule-*.whl")
        shutil.copy(wheel, into)


def unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    compileall.compile_dir(folder, quiet=1)
