"""A folder's files as they are now, and how to make a copy hold exactly those."""

import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import cache_root, digest, file_digest, remove_tree
from ferrule_tools.wheel.git_state import git, listed_files

__all__ = ["Snapshot", "git", "take_snapshot"]

LINK = "link "
EDITABLE_RECORD = ".ferrule-editable"
"""Lists the built files that an editable install has put into a project."""

_DELIVERED = (".whl", ".tar.gz", "SUMS", ".debug")
_TOOL_FOLDERS = {".git", ".hg", ".jj", ".svn", ".nox", ".tox", ".hypothesis", "__pycache__"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_BUILD_MARKS = ("CACHEDIR.TAG", "CMakeCache.txt", "meson-private")


@dataclass(frozen=True)
class Snapshot:
    """Files under a folder.

    Attributes:
        root: The folder.
        files: Each relative path, with a digest of what is there.
    """

    root: Path
    files: dict[str, str]

    @property
    def digest(self) -> str:
        """Changes with any file's name, contents or executable bit, and not with its time."""
        return digest(self.files)

    def copy_to(self, destination: Path) -> None:
        """Makes `destination` hold exactly these files, and removes all else from it.

        Unchanged files keep their times, so that cargo, which goes by times, rebuilds only what
        has changed.
        """
        destination.mkdir(parents=True, exist_ok=True)
        parents = {Path(os.path.dirname(name)) for name in self.files}
        folders = {str(folder) for parent in parents for folder in (parent, *parent.parents)}
        for parent, subfolders, names in os.walk(destination):
            inside = Path(parent).relative_to(destination)
            for entry in (*subfolders, *names):
                path, name = Path(parent, entry), str(inside / entry)
                if path.is_dir() and not path.is_symlink():
                    if name not in folders:
                        remove_tree(path)
                elif self.files.get(name) != fingerprint(path, as_link=path.is_symlink()):
                    path.unlink()
        now = time.time()
        for name, mark in self.files.items():
            source, path = self.root / name, destination / name
            if os.path.lexists(path):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if mark.startswith(LINK):
                path.symlink_to(mark.removeprefix(LINK))
            else:
                shutil.copyfile(source, path)
                path.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
                os.utime(path, (now, now))


def take_snapshot(root: Path) -> Snapshot:
    """A folder's sources, as a clone or an sdist has them. A build sees more: see `tree.survey`.

    Args:
        root: The folder.

    Returns:
        The files that git does not ignore. Outside git, all but what tools have generated.

    Raises:
        OSError: A file cannot be read.
    """
    found = {
        str(path.relative_to(root)): fingerprint(path, as_link=is_inner_link(path, root))
        for path in _list(root, root)
    }
    return Snapshot(root, {name: mark for name, mark in sorted(found.items()) if mark})


def _list(folder: Path, root: Path) -> Iterator[Path]:
    listed = []
    if not (folder / "PKG-INFO").exists() and git(folder, "check-ignore", ".") is None:
        listed = listed_files(folder, "--cached", "--others", "--exclude-standard")
    cache = cache_root()
    for path in [folder / name for name in listed] or _walk(folder):
        if is_own_output(path, root) or (cache in path.parents and cache not in root.parents):
            continue
        if not path.is_dir() or is_inner_link(path, root):
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):
            yield from _list(path, root)  # A submodule, or a link to a folder elsewhere.


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name in _TOOL_FOLDERS:
            continue
        if path.is_symlink() or not path.is_dir():
            yield path
        elif not is_tool_folder(path) and not is_build_folder(path):
            yield from _walk(path)


def is_own_output(path: Path, project: Path) -> bool:
    """Whether `path` is something that the toolchain has delivered into the project."""
    if path.name.endswith(_DELIVERED):
        return path.parent == project / "dist"
    return path.name == EDITABLE_RECORD


def is_tool_folder(folder: Path) -> bool:
    """Whether `folder` is an environment or a tool's own state, which no project ships."""
    by_setuptools = folder.parent.name == "build" and folder.name.startswith(
        ("lib.", "temp.", "bdist.")
    )
    marks = (*_ENVIRONMENT_MARKS, *(["CACHEDIR.TAG"] if folder.name.startswith(".") else []))
    return (
        by_setuptools
        or folder.name in _TOOL_FOLDERS
        or any(os.path.exists(folder / mark) for mark in marks)
    )


def is_build_folder(folder: Path) -> bool:
    """Whether `folder` holds an earlier build by cargo, CMake or meson, and not its sources."""
    marked = any(os.path.exists(folder / mark) for mark in _BUILD_MARKS)
    return marked and not os.path.exists(folder / "CMakeLists.txt")


def is_inner_link(path: Path, root: Path) -> bool:
    """Whether `path` is a link that leads to the same file in a copy of `root`."""
    if not path.is_symlink() or os.path.isabs(target := os.readlink(path)):
        return False
    relative = Path(os.path.normpath(path.parent.relative_to(root) / target))
    return relative.parts[:1] != ("..",) and os.path.realpath(root / relative) == os.path.realpath(
        path
    )


def fingerprint(path: Path, *, as_link: bool) -> str:
    """Empty for what cannot be copied, such as a socket, or a deleted file that git still lists."""
    if as_link:
        return f"{LINK}{os.readlink(path)}"
    if not path.is_file():
        return ""
    return f"{'exec' if path.stat().st_mode & 0o100 else 'file'} {file_digest(path)}"
