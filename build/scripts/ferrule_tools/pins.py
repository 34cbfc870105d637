"""Reads pins.toml, the one table of sources and tools."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from ferrule_tools.config import read_toml
from ferrule_tools.errors import UsageError

PINS_FILE = Path(__file__).with_name("pins.toml")


@dataclass(frozen=True)
class Source:
    """A third-party source in `pins.toml`: the hash of its contents, and where it is found."""

    name: str
    version: str
    contents: str
    license: str
    debian: str = ""
    upstream: str = ""
    zig: tuple[str, ...] = ()

    @property
    def file_name(self) -> str:
        """The archive's name in Debian, which mirrors and sdists use too."""
        return PurePosixPath(self.debian).name


@cache
def _table() -> dict[str, Any]:
    return read_toml(PINS_FILE)


def tools() -> dict[str, Any]:
    """The `[tools]` table of `pins.toml`."""
    return dict(_table()["tools"])


def gcc() -> dict[str, Any]:
    return dict(_table()["gcc"])


def cuda() -> dict[str, Any]:
    return dict(_table()["cuda"])


def source(name: str) -> Source:
    """The pinned source called `name`. Raises `UsageError` if there is none."""
    sources = _table()["sources"]
    if name not in sources:
        raise UsageError(
            f"No source named {name!r} is pinned.", f"The pinned ones are: {', '.join(sources)}."
        )
    return Source(name, **{**sources[name], "zig": tuple(sources[name].get("zig", ()))})
