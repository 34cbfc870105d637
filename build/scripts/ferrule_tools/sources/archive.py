"""Hashes and unpacks tar archives that have one top folder."""

import gzip
import hashlib
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ferrule_tools.cache import file_digest

MAX_UNPACKED = 4 << 30
# One time for every file, or make would try to regenerate configure scripts.
_MTIME = 1_000_000_000


class BadArchiveError(Exception):
    """The message completes the sentence "The archive ..."."""


def contents_hash(archive: Path) -> str:
    """Covers each file's path, bytes and executable bit, and each link's target.

    It leaves out what differs between two archives of one commit: compression, order, owners,
    times and the top folder's name.
    """
    entries = []
    with _members(archive) as (tar, members):
        for name, member in members:
            if member.issym():
                entries.append((name, "link", member.linkname))
            elif stream := tar.extractfile(member):
                sha = hashlib.sha256()
                while chunk := stream.read(1 << 20):
                    sha.update(chunk)
                entries.append((name, "exec" if member.mode & 0o100 else "file", sha.hexdigest()))
    return _combine(entries)


def folders_hash(root: Path, folders: Iterable[str]) -> str:
    """The same kind of hash for files that came in a wheel, which has no links or modes."""
    files = (path for folder in folders for path in (root / folder).rglob("*") if path.is_file())
    return _combine((str(path.relative_to(root)), "file", file_digest(path)) for path in files)


def unpack(archive: Path, destination: Path, *, keep_top: bool = False) -> None:
    """Unpacks the top folder's contents into `destination`, or with `keep_top` all as it is.

    Raises:
        BadArchiveError: It is damaged or too large, or a path or a link leaves it.
    """
    links = []
    with _members(archive, keep_top) as (tar, members):
        for name, member in members:
            path = destination / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                links.append((path, member.linkname))
            elif stream := tar.extractfile(member):
                with path.open("wb") as file:
                    shutil.copyfileobj(stream, file)
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
                os.utime(path, (_MTIME, _MTIME))
    # Links come last, and each one's folder exists by now, so nothing is written through one.
    for path, target in links:
        if os.path.lexists(path):
            raise BadArchiveError(f"has both a link and other files at {path.name}")
        path.symlink_to(target)
    for path, target in links:
        if not Path(os.path.realpath(path)).is_relative_to(destination.resolve()):
            raise BadArchiveError(f"has a link that leaves it: {path.name} -> {target}")


def _combine(entries: Iterable[tuple[str, str, str]]) -> str:
    text = "".join(f"{field}\0" for entry in sorted(entries) for field in entry)
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@contextmanager
def _members(
    archive: Path, keep_top: bool = False
) -> Iterator[tuple[tarfile.TarFile, Iterator[tuple[str, tarfile.TarInfo]]]]:
    try:
        with tarfile.open(archive) as tar:
            yield tar, _checked(tar, keep_top)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, KeyError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise BadArchiveError(f"is cut short or is not a tar archive ({reason})") from None


def _checked(tar: tarfile.TarFile, keep_top: bool) -> Iterator[tuple[str, tarfile.TarInfo]]:
    top, total = None, 0
    for member in tar:
        path = PurePosixPath(member.name)
        if member.isdir():
            continue
        if path.is_absolute() or ".." in path.parts:
            raise BadArchiveError(f"has a path that leaves it: {member.name}")
        if not keep_top and (len(path.parts) < 2 or top not in (None, path.parts[0])):
            raise BadArchiveError(f"does not keep its files in one top folder: {member.name}")
        if not (member.isfile() or member.issym() or member.islnk()):
            raise BadArchiveError(f"holds a device or a pipe: {member.name}")
        top, total = path.parts[0], total + member.size
        if total > MAX_UNPACKED:
            raise BadArchiveError(f"unpacks to more than {MAX_UNPACKED >> 30} GiB")
        yield "/".join(path.parts[0 if keep_top else 1 :]), member
