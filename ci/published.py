"""Other people's sdists from the package index, for tests and benchmarks."""

import hashlib
import sys
import urllib.request
from pathlib import Path

from ferrule_tools.cache import cached
from ferrule_tools.config import read_toml
from ferrule_tools.progress import step
from ferrule_tools.venvs import uv


def published_sdist(requirement: str) -> Path:
    """The sdist of a pinned requirement, kept in the user's cache."""

    def make(folder: Path) -> None:
        (folder / "in.txt").write_text(requirement)
        with step(f"download {requirement}") as current:
            options = ["--no-deps", f"--python={sys.executable}", "-o", str(folder / "pylock.toml")]
            # Only the file is wanted, whichever Pythons it supports.
            options.append("--python-version=3.13")
            uv(current, ["pip", "compile", *options, folder / "in.txt"])
        sdist = read_toml(folder / "pylock.toml")["packages"][0]["sdist"]
        with urllib.request.urlopen(sdist["url"], timeout=120) as response:
            data = response.read()
        assert hashlib.sha256(data).hexdigest() == sdist["hashes"]["sha256"]
        (folder / sdist["url"].rpartition("/")[2]).write_bytes(data)

    return next(cached("published-sdists", requirement, make).glob("*.tar.gz"))
