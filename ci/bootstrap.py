"""The private environment with nox and the toolchain's dependencies. It needs only Python."""

import ast
import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOX = "nox==2026.10.20"


def _requirements() -> list[str]:
    # Python 3.10 has no TOML parser, and a TOML list of strings is also a Python one.
    text = (ROOT / "build/scripts/pyproject.toml").read_text()
    (listed,) = re.findall(r"^dependencies = (\[.*?^\])", text, re.DOTALL | re.MULTILINE)
    return [NOX, *ast.literal_eval(listed)]


def _pip_can_install_elsewhere() -> bool:
    """Whether this Python has a pip with `--python`, which came in 22.3."""
    from importlib import metadata  # slow, and needed only once

    try:
        release = re.findall(r"\d+", metadata.version("pip"))
    except metadata.PackageNotFoundError:
        return False
    return [int(number) for number in release[:2]] >= [22, 3]


def _install(folder: Path, requirements: list[str]) -> None:
    python = folder / "bin/python"
    # ensurepip takes seconds to install a pip that the requirements may then replace.
    if _pip_can_install_elsewhere():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        pip: list[str | Path] = [sys.executable, "-m", "pip", "--python", python]
    elif importlib.util.find_spec("ensurepip"):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [python, "-m", "pip"]
    else:
        sys.exit(
            f"error: {sys.executable} has neither ensurepip nor pip 22.3 or later, so it cannot "
            "install nox.\n"
            "Debian and Ubuntu package them apart: install python3-venv, or use another Python."
        )
    options = ["--quiet", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, "install", *options, *requirements], check=True)
    # pip would compile on one core. As there, a file that does not compile is no error.
    workers = f"-j{min(len(os.sched_getaffinity(0)), 8)}"
    subprocess.run([python, "-m", "compileall", "-qq", workers, folder / "lib"], check=False)


def tools_python() -> Path:
    """The environment's interpreter. It is made once, in the user's cache."""
    requirements = _requirements()
    identity = repr([requirements, os.path.realpath(sys.executable), sys.version])
    named = os.environ.get("XDG_CACHE_HOME", "")
    cache = Path(named) if os.path.isabs(named) else Path.home() / ".cache"
    folder = cache / "ferrule/nox" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                print("> install nox and the toolchain's dependencies", file=sys.stderr)
                shutil.rmtree(folder, ignore_errors=True)
                _install(folder, requirements)
                (folder / "done").touch()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "see the message above"
        sys.exit(
            f"error: could not install nox in {folder}: {cause}.\n"
            "Check the disk and the package index, or set XDG_CACHE_HOME to another folder."
        )
    return folder / "bin/python"
