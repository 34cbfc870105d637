"""A project's files as they are now. Builds work on a copy, so the original is never written to."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import cache_root, digest, file_digest, remove_tree

_TOOL_FOLDERS = {".git", ".hg", ".nox", ".tox", ".hypothesis", "__pycache__"}
_GENERATED_MARKS = ("CACHEDIR.TAG", "CMakeCache.txt", "pyvenv.cfg", "meson-private", "conda-meta")


@dataclass(frozen=True)
class Snapshot:
    root: Path
    files: dict[str, str]
    """Each relative path, with a digest of what is there."""

    @property
    def digest(self) -> str:
        return digest(self.files)

    def copy_to(self, destination: Path) -> None:
        """Makes `destination` hold exactly these files. Unchanged ones keep their times, so that
        cargo, which goes by times, rebuilds only what has changed."""
        destination.mkdir(parents=True, exist_ok=True)
        folders = {str(parent) for name in self.files for parent in Path(name).parents}
        for parent, subfolders, names in os.walk(destination):
            for path in (Path(parent, name) for name in (*subfolders, *names)):
                name = str(path.relative_to(destination))
                if path.is_dir() and not path.is_symlink():
                    if name not in folders:
                        remove_tree(path)
                elif self.files.get(name) != _fingerprint(path, destination):
                    path.unlink()
        now = time.time()
        for name in self.files:
            source, path = self.root / name, destination / name
            if os.path.lexists(path):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if _is_inner_link(source, self.root):
                path.symlink_to(os.readlink(source))
            else:
                shutil.copyfile(source, path)
                path.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
                os.utime(path, (now, now))


def take_snapshot(root: Path) -> Snapshot:
    """The files that git does not ignore. Outside git, all but what tools have generated."""
    found = {str(path.relative_to(root)): _fingerprint(path, root) for path in _list(root, root)}
    return Snapshot(root, {name: mark for name, mark in sorted(found.items()) if mark})


def git(folder: Path, *arguments: str) -> str | None:
    """git's answer, or None where there is no git or no repository."""
    if not shutil.which("git"):
        return None
    result = subprocess.run(["git", "-C", folder, *arguments], capture_output=True)
    return None if result.returncode else os.fsdecode(result.stdout).rstrip("\n")


def _list(folder: Path, root: Path) -> Iterator[Path]:
    listed = None
    if not (folder / "PKG-INFO").exists() and git(folder, "check-ignore", ".") is None:
        listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    paths = [folder / name for name in listed.split("\0") if name] if listed else _walk(folder)
    for path in paths:
        if path.is_relative_to(cache_root()) and not root.is_relative_to(cache_root()):
            continue
        if path.parent == root / "dist" and path.name.endswith((".whl", ".tar.gz", "SUMS")):
            continue
        if not path.is_dir() or _is_inner_link(path, root):
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):
            yield from _list(path, root)  # A submodule, or a link to a folder elsewhere.


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name in _TOOL_FOLDERS:
            continue
        if path.is_symlink() or not path.is_dir():
            yield path
        elif not _is_generated(path):
            yield from _walk(path)


def _is_generated(folder: Path) -> bool:
    by_setuptools = folder.parent.name == "build" and folder.name.startswith(
        ("lib.", "temp.", "bdist.")
    )
    return by_setuptools or any((folder / mark).exists() for mark in _GENERATED_MARKS)


def _is_inner_link(path: Path, root: Path) -> bool:
    if not path.is_symlink() or os.path.isabs(target := os.readlink(path)):
        return False
    return Path(os.path.normpath(path.parent / target)).is_relative_to(root)


def _fingerprint(path: Path, root: Path) -> str:
    """Empty for what cannot be copied, such as a deleted file that git still lists."""
    if _is_inner_link(path, root):
        return f"link {os.readlink(path)}"
    if not path.is_file():
        return ""
    return f"{'exec' if path.stat().st_mode & 0o100 else 'file'} {file_digest(path)}"
