"""The user's cache: folders named by a digest of their inputs, safe against kills and races.

An entry `KIND/KEY` has `KEY.lock` beside it, held while it is made or removed, and `KEY.done` once
it is whole. A process lists each entry that it uses in a file of its own in `users/`, which it
keeps locked while it lives. `cache_upkeep` removes no entry that a live process has listed.
"""

import atexit
import fcntl
import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ferrule_tools.overlap import POLL_INTERVAL, raise_if_stopped

USERS = "users"

# The locks of the current task and of those that started it. A command that inherited another
# task's lock would hold it after that task had let go.
_held: ContextVar[tuple[int, ...]] = ContextVar("held", default=())
# For each folder, the lock that this process's threads take before they take its file's.
_turns: dict[Path, threading.Lock] = {}
_listing = threading.Lock()
_lists: dict[Path, tuple[int, str]] = {}
_listed: set[Path] = set()


def cache_root() -> Path:
    """`ferrule` in `$XDG_CACHE_HOME`, or in `~/.cache`. It may not exist yet."""
    named = os.environ.get("XDG_CACHE_HOME", "")
    base = Path(named) if os.path.isabs(named) else Path.home() / ".cache"
    return base.resolve() / "ferrule"


def digest(*inputs: object) -> str:
    """16 hex digits for `inputs`, as JSON. What JSON cannot hold counts by its `str`."""
    text = json.dumps(inputs, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """The file's SHA-256, in hex. Raises `OSError` if it cannot be read."""
    sha = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            sha.update(chunk)
    return sha.hexdigest()


def held_locks() -> tuple[int, ...]:
    """Children inherit these, so one that outlives us keeps others out of what it is writing."""
    return _held.get()


@contextmanager
def admission(mode: int) -> Iterator[None]:
    """Held shared to start using an entry, and exclusively to choose entries for removal."""
    (cache_root() / USERS).mkdir(parents=True, exist_ok=True)
    fd = os.open(cache_root() / USERS, os.O_RDONLY)
    try:
        fcntl.flock(fd, mode)
        yield
    finally:
        os.close(fd)


def use(entry: Path) -> None:
    """Keeps pruning away from `entry`, and from the cache's shared stores, until we exit."""
    root = cache_root()
    if entry in _listed or not entry.is_relative_to(root):
        return
    with _listing, admission(fcntl.LOCK_SH):
        if root not in _lists:
            fd, name = _lists[root] = tempfile.mkstemp(prefix=f"{os.getpid()}-", dir=root / USERS)
            fcntl.flock(fd, fcntl.LOCK_EX)
            atexit.register(_remove_list, name, os.getpid())
        os.write(_lists[root][0], os.fsencode(entry) + b"\n")
    _listed.add(entry)


def _remove_list(name: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(name).unlink(missing_ok=True)


def own_list() -> Path | None:
    """This process's file in `users/`, if it has used the cache."""
    return Path(_lists[cache_root()][1]) if cache_root() in _lists else None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Has `folder` to itself, after waiting for any other holder.

    The kernel drops the lock however the holder ends. The lock file's time marks the last use.
    """
    use(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        turn = _turns.setdefault(folder, threading.Lock())
        while not turn.acquire(timeout=POLL_INTERVAL):
            raise_if_stopped()
        stack.callback(turn.release)
        fd = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o644)
        stack.callback(os.close, fd)
        if not _try_lock(fd):
            sys.stderr.write(f"waiting for another process that is using {folder}\n")
            while not _try_lock(fd):
                raise_if_stopped()
                time.sleep(POLL_INTERVAL)
        raise_if_stopped()
        stack.callback(_held.reset, _held.set((*_held.get(), fd)))
        os.utime(fd)
        yield


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def cached(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """An entry of the cache, made unless an earlier call finished making it.

    It is made in place, since environments cannot be moved. Only the marker beside it, written
    last, says that it is whole; a folder without one is thrown away.

    Args:
        kind: The folder that entries of this sort share, such as `wheels`.
        key: The entry's name, with a digest of all that decides its contents.
        make: Fills the empty folder. If it raises, so does this, and nothing is kept.

    Returns:
        The folder `kind/key`. It is not pruned while this process lives.
    """
    folder = cache_root() / kind / key
    marker = Path(f"{folder}.done")
    use(folder)
    if marker.exists() and folder.is_dir():
        with suppress(OSError):
            os.utime(f"{folder}.lock")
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
