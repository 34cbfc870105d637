"""The `record` rule: the wheel holds exactly what its RECORD says, at harmless paths."""

import base64
import hashlib
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Protocol

from packaging.utils import canonicalize_name

from ferrule_tools.audit.archive import Archive, escapes
from ferrule_tools.audit.report import Finding

# The wheel format forbids md5 and sha1.
_ALGORITHMS = frozenset(
    {"sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s"}
)
_REPACK = "Build the wheel again; after editing one, repack it with `wheel pack`."


class Digest(Protocol):
    @property
    def name(self) -> str: ...
    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


def hasher(archive: Archive, name: str) -> Digest:
    algorithm = (archive.record or {}).get(name, ("", ""))[0].partition("=")[0]
    return hashlib.new(algorithm if algorithm in _ALGORITHMS else "sha256")


def spelled(digest: Digest) -> str:
    return f"{digest.name}={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}"


def check(archive: Archive, digests: Mapping[str, str]) -> Iterator[Finding]:
    for file, message in (*_layout(archive), *_contents(archive, digests)):
        yield Finding("record", "error", file, message, _REPACK)


def _layout(archive: Archive) -> Iterator[tuple[str, str]]:
    for name, count in Counter(member.filename for member in archive.members).items():
        if count > 1:
            yield name, f"is in the archive {count} times, and installers differ on which wins"
        if escapes(name):
            yield name, "escapes the folder that it is installed into"
    for member in archive.members:
        if stat.S_ISLNK(member.external_attr >> 16):
            yield member.filename, "is a symbolic link, which pip installs as a file of text"
    if len(archive.dist_infos) != 1:
        count = len(archive.dist_infos)
        yield archive.name, f"has {count} .dist-info folders, and installers need exactly one"
        return
    folder = archive.dist_infos[0]
    if not canonicalize_name(folder).startswith(f"{archive.project}-"):
        yield folder, f"is not the metadata of {archive.project}, so installers refuse the wheel"
    for name in (f"{folder}/METADATA", f"{folder}/WHEEL"):
        if name not in archive.by_name:
            yield name, "is missing, so installers refuse the wheel"
    if archive.record is None:
        yield f"{folder}/RECORD", "is missing or malformed, so no file can be verified"


def _contents(archive: Archive, digests: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if archive.record is None:
        return
    unsigned = {f"{archive.dist_infos[0]}/RECORD{suffix}" for suffix in ("", ".jws", ".p7s")}
    for name, member in archive.by_name.items():
        if name in unsigned:
            continue
        if name not in archive.record:
            yield name, "is not in RECORD, so nothing vouches for it and strict installers stop"
            continue
        digest, size = archive.record[name]
        if digest.partition("=")[0] not in _ALGORITHMS:
            yield name, "has no sha256 or stronger hash in RECORD, so it cannot be verified"
        elif digest.rstrip("=") != digests[name] or size not in ("", str(member.file_size)):
            yield name, "does not match its hash or size in RECORD: it changed after the build"
    for name, (digest, _) in archive.record.items():
        if name in archive.by_name:
            continue
        if escapes(name):
            yield name, "is in RECORD and escapes the folder: uninstalling would delete it"
        elif digest and not name.endswith("/"):
            yield name, "is in RECORD but not in the wheel, so whatever uses it fails"
