"""The user's cache: folders named by a digest of their inputs, safe against kills and races."""

import fcntl
import hashlib
import json
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_held: set[int] = set()


def cache_root() -> Path:
    named = os.environ.get("XDG_CACHE_HOME", "")
    base = Path(named) if os.path.isabs(named) else Path.home() / ".cache"
    return base.resolve() / "ferrule"


def digest(*inputs: object) -> str:
    text = json.dumps(inputs, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    sha = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            sha.update(chunk)
    return sha.hexdigest()


def held_locks() -> tuple[int, ...]:
    """Children inherit these, so one that outlives us keeps others out of what it is writing."""
    return tuple(_held)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Has `folder` to itself. The kernel drops the lock however the holder ends."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    fd = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o644)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another process that is using {folder}", file=sys.stderr)
            fcntl.flock(fd, fcntl.LOCK_EX)
        _held.add(fd)
        yield
    finally:
        _held.discard(fd)
        os.close(fd)


def cached(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """The folder `kind/key`, which `make` fills unless an earlier call finished doing so.

    It is made in place, since environments cannot be moved. Only the marker beside it, written
    last, says that it is whole; a folder without one is thrown away.
    """
    folder = cache_root() / kind / key
    marker = Path(f"{folder}.done")
    if marker.exists() and folder.is_dir():
        return folder
    with locked(folder):
        if not (marker.exists() and folder.is_dir()):
            marker.unlink(missing_ok=True)
            remove_tree(folder)
            folder.mkdir()
            try:
                make(folder)
                marker.touch()
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return folder


def evict(folder: Path) -> None:
    """Removes a folder that `cached` gave."""
    with locked(folder):
        Path(f"{folder}.done").unlink(missing_ok=True)
        remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """Removes `folder` if it exists, read-only subfolders too."""
    if not folder.exists():
        return
    try:
        shutil.rmtree(folder)
    except PermissionError:
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)
