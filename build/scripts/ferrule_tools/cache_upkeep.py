"""Measures the cache and keeps it within its limit, safely beside running builds."""

import fcntl
import json
import math
import os
import re
import shutil
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import USERS, admission, cache_root, locked, own_list, remove_tree
from ferrule_tools.errors import UsageError
from ferrule_tools.progress import say

DEFAULT_LIMIT = "10G"
LIMIT_VARIABLE = "FERRULE_CACHE_LIMIT"

_LIMIT_FILE = "limit"
_MEASURED_FILE = "measured.json"
_TRASH = "trash"
# A checkout's nox runs from here, and does not list itself as a user.
_NOX = "nox"
# Nor do the environments in its `.nox/`, which link to the interpreters with these names.
_NEVER_PRUNED = (_NOX, "conda/nox-")
# Each subfolder of these is a kind of its own.
_NESTED = ("work",)
_MEASURE_EVERY = 3600
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


@dataclass(frozen=True)
class Entry:
    """Something in the cache that is removed whole or not at all.

    Attributes:
        path: Its folder or file.
        blocks: The bytes of each of its files, by inode: environments share files by hard links.
        used: When it was last used, in seconds since 1970.
        has_lock: Its users list it by name. Any user of the cache may be using one without, such
            as uv's downloads or a log.
    """

    path: Path
    blocks: dict[int, int]
    used: float
    has_lock: bool

    @property
    def name(self) -> str:
        """Its path within the cache."""
        return str(self.path.relative_to(cache_root()))

    @property
    def size(self) -> int:
        """In bytes, with the files that it shares."""
        return sum(self.blocks.values())


@dataclass(frozen=True)
class Pruned:
    """What `prune` did: the entries removed, those spared as in use, and bytes freed and left."""

    removed: list[Entry]
    spared: list[Entry]
    freed: int
    size: int


def parse_size(text: str, where: str) -> float:
    """Bytes, from a text such as `500M`, `10 GB` or `1.5GiB`. `none` is infinity.

    Raises:
        UsageError: It is no size. The message names `where`.
    """
    if text.strip().lower() == "none":
        return math.inf
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise UsageError(f"{where} is {text!r}, which is not a size.", "Write 500M, 10G or none.")
    unit = match[2] or ""
    return int(float(match[1]) * (1024 ** list(_UNITS).index(unit) if match[3] else _UNITS[unit]))


def show_size(size: float) -> str:
    """Such as `1.5 GB`."""
    if size == math.inf:
        return "none"
    unit = max(
        (name for name, factor in _UNITS.items() if factor <= max(size, 1)), key=_UNITS.__getitem__
    )
    return f"{size / _UNITS[unit]:.{1 if unit else 0}f} {unit}B"


def limit() -> float:
    """In bytes: the variable's, or else what `set_limit` saved, or else the default.

    Raises:
        UsageError: The one that applies is no size.
    """
    if named := os.environ.get(LIMIT_VARIABLE):
        return parse_size(named, LIMIT_VARIABLE)
    saved = cache_root() / _LIMIT_FILE
    text = saved.read_text("utf-8-sig", "replace") if saved.exists() else DEFAULT_LIMIT
    return parse_size(text, str(saved))


def set_limit(text: str) -> None:
    """Saves the limit in the cache. Raises `UsageError` if `text` is no size."""
    parse_size(text, "The limit")
    cache_root().mkdir(parents=True, exist_ok=True)
    (cache_root() / _LIMIT_FILE).write_text(f"{text}\n")


def entries() -> list[Entry]:
    """Everything in the cache, least recently used first."""
    found = (_measure(path) for path in _paths())
    return sorted(found, key=lambda entry: entry.used)


def total_size(some: Sequence[Entry]) -> int:
    """In bytes, with each shared file counted once."""
    return sum({inode: size for entry in some for inode, size in entry.blocks.items()}.values())


def used_now() -> set[Path]:
    """The entries that live processes have listed, ours included."""
    with admission(fcntl.LOCK_EX):
        return set().union(*_live_lists().values())


def prune(max_size: float, unused_for: float = math.inf, *, dry_run: bool = False) -> Pruned:
    """Removes entries that no live process uses, least recently used first.

    Args:
        max_size: Entries go until the cache has at most this many bytes.
        unused_for: Entries unused for this many seconds go whatever the size.
        dry_run: Only works out what would go.

    Returns:
        What went, and what is left.
    """
    trash = cache_root() / _TRASH
    with locked(trash):
        found = entries()
        holders = Counter(inode for entry in found for inode in entry.blocks)
        before = size = total_size(found)
        removed, spared = [], []
        trash.mkdir(exist_ok=True)
        with admission(fcntl.LOCK_EX):
            lists = _live_lists()
            listed = set().union(*lists.values())
            alone = lists.keys() <= {own_list()}
            for entry in found:
                if size <= max_size and time.time() - entry.used < unused_for:
                    continue
                busy = entry.path in listed or not (entry.has_lock or alone)
                kept = busy or entry.name.startswith(_NEVER_PRUNED)
                if kept or not _discard(entry, trash, dry_run):
                    spared.append(entry)
                    continue
                removed.append(entry)
                holders.subtract(entry.blocks.keys())
                size -= sum(bytes_ for inode, bytes_ in entry.blocks.items() if not holders[inode])
        # The slow part, which keeps no build waiting.
        remove_tree(trash)
    return Pruned(removed, spared, before - size, size)


def keep_within_limit() -> None:
    """Prunes to the limit, at the end of a command that has used the cache.

    That command's work is done, so a problem here is only a warning.
    """
    try:
        if (most := limit()) != math.inf:
            _prune_if_due(most)
    except (UsageError, OSError) as error:
        say(f"warning: the cache was not pruned: {error}")


def _prune_if_due(most: float) -> None:
    """Measuring takes seconds. It is put off, for up to an hour, while the size last measured and
    all that the disk has gained since are together within the limit."""
    stamp = cache_root() / _MEASURED_FILE
    with suppress(OSError, ValueError):
        size, disk, when = json.loads(stamp.read_text())
        growth = max(0, shutil.disk_usage(cache_root()).used - disk)
        if size + growth <= most and 0 <= time.time() - when < _MEASURE_EVERY:
            return
    done = prune(most)
    stamp.write_text(json.dumps([done.size, shutil.disk_usage(cache_root()).used, time.time()]))
    if done.removed:
        say(f"> the cache was over its limit of {show_size(most)}: freed {show_size(done.freed)}")


def _paths() -> Iterator[Path]:
    for kind in _children(cache_root()):
        if kind.name in (USERS, _TRASH) or not kind.is_dir():
            continue
        for folder in _children(kind) if kind.name in _NESTED else [kind]:
            inside = _children(folder)
            locks = {path.with_suffix("") for path in inside if path.suffix == ".lock"}
            if kind.name == "logs":
                yield from inside
            elif locks and kind.name != _NOX:
                yield from locks | {path for path in inside if path.is_dir()}
            elif inside:
                yield folder


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _measure(path: Path) -> Entry:
    """Other processes add and remove files meanwhile."""
    blocks, changed, todo = {}, 0.0, [str(path)]
    while todo:
        with suppress(OSError):
            status = os.lstat(name := todo.pop())
            blocks[status.st_ino] = status.st_blocks * 512
            changed = max(changed, min(status.st_mtime, status.st_ctime))
            if stat.S_ISDIR(status.st_mode):
                todo += (f"{name}/{child}" for child in os.listdir(name))
    try:
        return Entry(path, blocks, os.stat(f"{path}.lock").st_mtime, has_lock=True)
    except FileNotFoundError:
        return Entry(path, blocks, changed, has_lock=False)


def _live_lists() -> dict[Path, set[Path]]:
    """By file. A killed process's list, which is not locked, is removed."""
    lists = {}
    for path in _children(cache_root() / USERS):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                names = os.fsdecode(file.read()).splitlines()
                lists[path] = set(map(Path, names))
    return lists


def _discard(entry: Entry, trash: Path, dry_run: bool) -> bool:
    """Moves it to the trash, unless a step that has outlived its build still holds its lock."""
    lock = Path(f"{entry.path}.lock")
    with ExitStack() as stack:
        if entry.has_lock:
            try:
                fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        if not dry_run:
            Path(f"{entry.path}.done").unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                entry.path.rename(Path(tempfile.mkdtemp(dir=trash), entry.path.name))
            # Nobody waits on it: a process lists an entry before it opens the lock.
            lock.unlink(missing_ok=True)
    return True
