"""The `record` rule: the wheel holds exactly what its RECORD says, at harmless paths."""

import base64
import hashlib
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Protocol

from packaging.utils import canonicalize_name, canonicalize_version

from ferrule_tools.audit.archive import Archive, escapes, in_data
from ferrule_tools.audit.binary import installed_at
from ferrule_tools.audit.report import Finding

# The wheel format forbids md5 and sha1.
_ALGORITHMS = frozenset(
    {"sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s"}
)
_SCHEMES = ("purelib", "platlib", "scripts", "headers", "data")
_REPACK = "Build the wheel again; after editing one, repack it with `wheel pack`."


class Digest(Protocol):
    """The part of a `hashlib` object that is used here."""

    @property
    def name(self) -> str: ...
    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


def hasher(archive: Archive, name: str) -> Digest:
    """A new hash, of the algorithm that RECORD gives for the member `name`, or else SHA-256."""
    algorithm = (archive.record or {}).get(name, ("", ""))[0].partition("=")[0]
    return hashlib.new(algorithm if algorithm in _ALGORITHMS else "sha256")


def spelled(digest: Digest) -> str:
    """The hash as RECORD writes it, such as `sha256=47DEQ...`."""
    return f"{digest.name}={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}"


def check(archive: Archive, digests: Mapping[str, str]) -> Iterator[Finding]:
    """What would make an installer refuse the wheel. `digests` has each member's real hash."""
    for file, message in (
        *_layout(archive),
        *_places(archive),
        *_metadata(archive),
        *_contents(archive, digests),
    ):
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


def _places(archive: Archive) -> Iterator[tuple[str, str]]:
    owners: dict[str, str] = {}
    for name in archive.by_name:
        if escapes(name):
            continue
        scheme, rest = in_data(name)
        if scheme and not (scheme in _SCHEMES and rest):
            yield name, f"is in none of .data's {', '.join(_SCHEMES)}, so installers refuse it"
        elif (other := owners.setdefault(installed_at(name), name)) != name:
            yield name, f"is installed in the same place as {other}, so one of them is lost"


def _metadata(archive: Archive) -> Iterator[tuple[str, str]]:
    folder = "".join(archive.dist_infos)
    if f"{folder}/WHEEL" in archive.by_name:
        stated = "".join(archive.headers("WHEEL")["wheel-version"][:1])
        if stated.partition(".")[0] != "1":
            yield f"{folder}/WHEEL", f"has Wheel-Version {stated[:20]!r}, and installers need 1.x"
    if f"{folder}/METADATA" in archive.by_name:
        headers = archive.headers("METADATA")
        name, version = ("".join(headers[key][:1])[:200] for key in ("name", "version"))
        # A local version may be added to the file's name alone, and installers allow that.
        versions = {canonicalize_version(v) for v in (archive.version, archive.version.public)}
        if canonicalize_name(name) != archive.project or (
            canonicalize_version(version) not in versions
        ):
            yield (
                f"{folder}/METADATA",
                f"describes {name!r} {version!r}, unlike the wheel's name, so installers refuse it",
            )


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
