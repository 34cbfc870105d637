"""The private environment with nox and the toolchain's dependencies. It needs only Python."""

import ast
import fcntl
import hashlib
import http.client
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOX = "nox==2026.10.20"
PIP = "pip-26.2.1-py3-none-any.whl"
PIP_SHA256 = "71138adf1f4ca900cdb7d289c21b7494329f2332b6d85f0e1c42108c0384ed3e"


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


def _download_pip(folder: Path) -> Path:
    """pip's own wheel, which runs as it is. Debian's and Ubuntu's python3 come without pip."""
    index = (os.environ.get("PIP_INDEX_URL") or "https://pypi.org/simple").rstrip("/")
    try:
        with urllib.request.urlopen(f"{index}/pip/", timeout=60) as page:
            links = re.findall(r"""href=["']([^"'#]*)""", page.read().decode())
            link = next(link for link in links if link.endswith(PIP))
            address = urllib.parse.urljoin(page.url, link)
        with urllib.request.urlopen(address, timeout=60) as answer:
            data = answer.read()
    except (OSError, ValueError, StopIteration, http.client.HTTPException) as error:
        # Only the kind of error, whose text can hold the password of the index.
        fault = "it is not listed" if isinstance(error, StopIteration) else type(error).__name__
    else:
        if hashlib.sha256(data).hexdigest() == PIP_SHA256:
            (folder / PIP).write_bytes(data)
            return folder / PIP
        fault = "its hash is not the pinned one"
    sys.exit(
        f"error: {sys.executable} has no pip, and the index did not give {PIP}: {fault}.\n"
        "Check the network, name a mirror in PIP_INDEX_URL, or install python3-venv."
    )


def _install(folder: Path, requirements: list[str]) -> None:
    python = folder / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    # ensurepip comes second: it takes seconds to install a pip that may then be replaced.
    if _pip_can_install_elsewhere():
        pip: list[str | Path] = [sys.executable, "-m", "pip", "--python", python]
    elif importlib.util.find_spec("ensurepip"):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [python, "-m", "pip"]
    else:
        pip = [python, _download_pip(folder) / "pip"]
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
