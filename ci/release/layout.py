"""Puts a release in `dist/`, whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ci.release.preflight import SUMS, check_destination
from ferrule_tools.cache import file_digest, locked, remove_tree


@contextmanager
def staged(dist: Path) -> Iterator[Path]:
    """An empty folder, which becomes `dist` if the block succeeds."""
    check_destination(dist)
    work = dist.parent / ".nox/release-stage"
    with locked(work):
        remove_tree(work)
        stage = work / "new"
        stage.mkdir(parents=True)
        try:
            yield stage
            sums = [f"{file_digest(file)}  {file.name}\n" for file in sorted(stage.iterdir())]
            (stage / SUMS).write_text("".join(sums))
            check_destination(dist)
            if dist.exists():
                dist.rename(work / "old")
            stage.rename(dist)
        finally:
            remove_tree(work)
