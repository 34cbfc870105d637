"""Applies renames so that a kill at any point can be undone by the next run.

The work folder, inside site-packages, tells how far a run came:

    no journal        nothing was touched, or everything was finished
    journal           old paths are being moved to old/N
    journal, adding   all old paths are out, and the new ones are being moved in

Deleting the journal is the commit. Undoing can itself be cut short and started again.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ferrule_tools.errors import ToolError
from ferrule_tools.inject.changes import Changes
from ferrule_tools.inject.stored import DamagedError, Moves, encode, read_moves
from ferrule_tools.inject.target import Target
from ferrule_tools.progress import say

WORK = ".ferrule-inject"


class Journal:
    """Use it only while `locked`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.work = target.site / WORK
        self.stage = self.work / "new"
        self._file, self._adding = self.work / "journal.json", self.work / "adding"

    @contextmanager
    def applied(self, changes: Changes) -> Iterator[None]:
        """Makes the changes, and commits them unless the body raises. Call `recover` after."""
        (self.work / "old").mkdir(parents=True)
        site, draft = self._target.site, self.work / "draft"
        moves = Moves(
            remove=[os.path.relpath(path, site) for path in changes.remove],
            add=[os.path.relpath(place, site) for _, place in changes.add],
        )
        draft.write_bytes(encode(moves))
        draft.rename(self._file)
        for number, path in enumerate(changes.remove):
            slot = self.work / "old" / str(number)
            if not _renamed(path, slot):
                _copy(path, draft)
                draft.rename(slot)
                _delete(path)
        self._adding.touch()
        for staged, place in changes.add:
            if not _renamed(staged, place):
                _copy(staged, place)
        yield
        self._file.unlink()

    @property
    def pending(self) -> bool:
        """Whether a run has left a journal of changes that it did not finish."""
        return self._file.exists()

    def recover(self) -> None:
        """Undoes whatever was not committed, and clears the work folder."""
        if self.pending:
            remove, add = self._read()
            if self._adding.exists():
                for place in reversed(add):
                    _delete(place)
                self._adding.unlink()
            for number, path in reversed(list(enumerate(remove))):
                slot = self.work / "old" / str(number)
                if os.path.lexists(slot):
                    _delete(path)
                    if not _renamed(slot, path):
                        _copy(slot, path)
                        slot.rename(f"{slot}.restored")
            self._file.unlink()
        _delete(self.work)

    def _read(self) -> tuple[list[Path], list[Path]]:
        with suppress(DamagedError):
            moves = read_moves(self._file)
            remove, add = (
                [Path(os.path.normpath(self._target.site / name)) for name in names]
                for names in (moves.remove, moves.add)
            )
            if all(map(self._target.holds, remove + add)):
                return remove, add
        raise ToolError(
            f"{self._file} is damaged, or names paths outside {self._target.name}.",
            f"Take what you need from {self.work}/old, then delete {self.work}.",
        )


@contextmanager
def locked(site: Path) -> Iterator[list[Path]]:
    """Locks the folder itself, so there is no lock file to leave behind. Gives the folders made."""
    made = [folder for folder in (site, *site.parents) if not folder.exists()]
    while True:
        site.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(site, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"waiting for another injection into {site}")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The holder before us may have removed the folder that we locked.
            if site.exists() and os.path.samestat(os.fstat(descriptor), site.stat()):
                try:
                    yield made
                finally:
                    for folder in made:
                        with suppress(OSError):
                            folder.rmdir()
                return
        finally:
            os.close(descriptor)


def _renamed(source: Path, destination: Path) -> bool:
    """False across file systems, and for a folder in a lower layer of a container's overlay."""
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _copy(source: Path, destination: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, destination, symlinks=True)
    else:
        shutil.copy2(source, destination, follow_symlinks=False)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
