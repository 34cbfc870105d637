"""Opens a wheel that nobody has vouched for, and streams its members in bounded memory."""

import csv
import io
import os
import stat
import struct
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from isal import igzip_lib, isal_zlib  # inflating is most of an audit; zlib takes twice as long
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion

from ferrule_tools.audit.headers import Headers, read_headers
from ferrule_tools.errors import UsageError

MAX_ENTRIES = 200_000
MAX_SIZE = 16 << 30
MAX_INDEX = 64 << 20  # for the zip's directory, and for RECORD and METADATA
CHUNK = 1 << 20

_REFETCH = "Download or build the wheel again."


class Archive:
    """A wheel's name and members. Several threads may read members at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.name = self.path.name
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise UsageError(f"{path} is not a file.", "Name a .whl file.")
            self._file = self.path.open("rb")
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
        try:
            self.members = self._list()
            self.project, self.version, _, self.tags = parse_wheel_filename(self.name)
        except (InvalidWheelFilename, InvalidVersion):
            self._file.close()
            raise UsageError(
                f"{self.name} is not the name of a wheel, so its tags are unknown.",
                "Give it back its name: NAME-VERSION-PYTHON-ABI-PLATFORM.whl.",
            ) from None
        except BaseException:
            self._file.close()
            raise
        self.by_name = {member.filename: member for member in self.members}

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def damaged(self, why: str) -> UsageError:
        """The error to raise for a wheel that cannot be read. `why` completes its sentence."""
        return UsageError(f"{self.name} is damaged: {why}.", _REFETCH)

    def too_large(self, what: str) -> UsageError:
        """The error to raise for a wheel past a limit. `what` completes its sentence."""
        return UsageError(
            f"{self.name} is past a limit: {what}.",
            "No index would accept it either. Split it, or check that it is really a wheel.",
        )

    def chunks(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        """The member's bytes, checked against its stated size and CRC.

        Raises:
            UsageError: The member is damaged.
        """
        size = crc = 0
        try:
            for chunk in self._inflate(member):
                size += len(chunk)
                if size > member.file_size:
                    break
                crc = isal_zlib.crc32(chunk, crc)
                yield chunk
        except isal_zlib.error as error:  # type: ignore[misc]  # its stub calls it an instance
            raise self.damaged(f"{member.filename} cannot be unpacked ({error})") from None
        if (size, crc) != (member.file_size, member.CRC):
            raise self.damaged(f"{member.filename} does not match its size or checksum")

    def text(self, name: str) -> str:
        """The member `name` as UTF-8, with bad bytes replaced.

        Raises:
            UsageError: It is damaged, or larger than `MAX_INDEX`.
        """
        member = self.by_name[name]
        if member.file_size > MAX_INDEX:
            raise self.too_large(f"{name} is over {MAX_INDEX >> 20} MiB")
        return b"".join(self.chunks(member)).decode("utf-8", "replace")

    @cached_property
    def dist_infos(self) -> list[str]:
        """The names of the `.dist-info` folders at the wheel's top. A sound wheel has one."""
        tops = {name.partition("/")[0] for name in self.by_name if "/" in name}
        return sorted(top for top in tops if top.endswith(".dist-info"))

    @cached_property
    def record(self) -> dict[str, tuple[str, str]] | None:
        """Each path's hash and size as written, or None if there is no readable RECORD."""
        if len(self.dist_infos) != 1 or f"{self.dist_infos[0]}/RECORD" not in self.by_name:
            return None
        rows: dict[str, tuple[str, str]] = {}
        try:
            for row in csv.reader(io.StringIO(self.text(f"{self.dist_infos[0]}/RECORD"), None)):
                if len(row) not in (0, 3) or len(rows) > MAX_ENTRIES:
                    return None
                if row:
                    rows[row[0]] = (row[1], row[2])
        except csv.Error:
            return None
        return rows

    def headers(self, file: str) -> Headers:
        """The fields of METADATA or WHEEL. Empty if it is missing, which `record` reports."""
        name = f"{''.join(self.dist_infos)}/{file}"
        return read_headers(io.StringIO(self.text(name) if name in self.by_name else "", None))

    def _list(self) -> list[zipfile.ZipInfo]:
        self._size = os.fstat(self._file.fileno()).st_size
        self._check_directory(*self._stated_directory())
        try:
            with zipfile.ZipFile(self._file) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, struct.error) as why:
            if os.pread(self._file.fileno(), 2, 0) == b"PK":
                raise self.damaged(f"it is cut short, or its index is broken ({why})") from None
            raise UsageError(f"{self.name} is not a zip file, so not a wheel.", _REFETCH) from None
        self._check_directory(len(members), 0)
        if (size := sum(member.file_size for member in members)) > MAX_SIZE:
            raise self.too_large(f"it unpacks to {size >> 30:,} GiB, over {MAX_SIZE >> 30} GiB")
        if sum(member.compress_size for member in members) > self._size:
            raise self.damaged("its members overlap, or run past its end")
        return [member for member in members if not member.filename.endswith("/")]

    def _stated_directory(self) -> tuple[int, int]:
        """Entries and bytes. `zipfile` would load the whole directory before telling."""
        tail = os.pread(self._file.fileno(), 1 << 17, max(0, self._size - (1 << 17)))
        end = tail.rfind(b"PK\5\6")
        if end < 0 or end + 22 > len(tail):
            return 0, 0
        if end >= 76 and tail[end - 76 : end - 72] == b"PK\6\6":
            return struct.unpack_from("<QQ", tail, end - 44)
        return struct.unpack_from("<HI", tail, end + 10)

    def _check_directory(self, entries: int, size: int) -> None:
        if entries > MAX_ENTRIES:
            raise self.too_large(f"it has {entries:,} entries, over {MAX_ENTRIES:,}")
        if size > MAX_INDEX:
            raise self.too_large(f"its list of entries is over {MAX_INDEX >> 20} MiB")

    def _inflate(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        if member.flag_bits & 1:
            raise self.damaged(f"{member.filename} is encrypted")
        if member.compress_type == zipfile.ZIP_STORED:
            yield from self._raw(member, CHUNK)
            return
        if member.compress_type != zipfile.ZIP_DEFLATED:
            raise UsageError(
                f"{self.name} packs {member.filename} by a method that not all installers read.",
                "Pack the wheel with deflate.",
            )
        # This one allocates a chunk at once. zlib's kind doubles it, and retakes the GIL each time.
        stream, most = igzip_lib.IgzipDecompressor(), min(CHUNK, member.file_size + 1)
        for data in self._raw(member, CHUNK // 4):
            while not stream.eof and (chunk := stream.decompress(data, most)):
                yield chunk
                if len(chunk) < most:
                    break
                data = b""

    def _raw(self, member: zipfile.ZipInfo, step: int) -> Iterator[bytes]:
        descriptor, at = self._file.fileno(), member.header_offset
        longest = 30 + 4 * len(member.orig_filename)
        header = os.pread(descriptor, longest, at) if 0 <= at < self._size else b""
        if len(header) < 30 or header[:4] != b"PK\3\4":
            raise self.damaged(f"{member.filename} is not where the index says")
        name_size, extra_size = struct.unpack_from("<HH", header, 26)
        # Installers that stream a wheel believe this name, and the others believe the index.
        name = header[30 : 30 + name_size].decode("utf-8" if header[7] & 8 else "cp437", "replace")
        if name != member.orig_filename or 30 + name_size > len(header):
            raise self.damaged(f"{member.filename} has another name outside the index")
        at += 30 + name_size + extra_size
        end = at + member.compress_size
        for offset in range(at, end, step):
            yield os.pread(descriptor, min(step, end - offset), offset)


def in_data(name: str) -> tuple[str, str]:
    """The scheme and the path below it, for a member of the .data folder. Both empty for others."""
    top, scheme, rest = [*name.split("/", 2), "", ""][:3]
    return (scheme, rest) if top.endswith(".data") else ("", "")


def escapes(name: str) -> bool:
    """Whether an installer that trusts this name could write outside the place it meant to."""
    parts = name.replace("\\", "/").split("/")
    return not parts[0] or ".." in parts
