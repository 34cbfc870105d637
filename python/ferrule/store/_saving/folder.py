"""The files of a store's folder, and the order of writes that keeps it whole.

A data file is written once, under a new name. It is synced, and so is the folder, before a manifest
names it. The manifest is replaced by a rename, and only when that is synced too is a file removed.
So whenever a process or the host dies, the manifest on disk names whole files.

The lock file is also ballast, as large as the manifest. Emptying it makes room on a full disk for
the manifest that lets other files go.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import time
from contextlib import ExitStack, suppress
from functools import partial
from zlib import crc32

from ferrule._future import resolved
from ferrule._threads import in_thread
from ferrule.store._errors import DamagedFileError, SaveError
from ferrule.store._saving import manifest
from ferrule.store._saving.manifest import DATA_FILE, Contents, SavedFile

_LOCK, _NEXT_MANIFEST = "store.lock", f"{manifest.NAME}.next"
#: Seconds to wait for the lock. The saver of a job that was killed ends a moment after it.
_LOCK_PATIENCE = 5.0
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
#: From this many bytes on, another thread finds their checksum while they are written.
_CHECKSUM_BESIDE_FROM = 1 << 20
#: The bytes that are handed to the disk at a time.
_STEP = 8 << 20


class Folder:
    def __init__(self, path: str) -> None:
        """Makes or opens the folder, and holds its lock until `close`."""
        self.path = path
        self.contents: Contents = {}
        #: The bytes of the manifest.
        self._manifest = b""
        try:
            if not os.path.isdir(path):
                os.makedirs(path, exist_ok=True)
                _sync(os.path.dirname(path))
            self._lock_file = open(self.path_of(_LOCK), "ab")  # noqa: SIM115
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._lock()
                self._open()
                on_failure.pop_all()
        except SaveError:
            raise
        except OSError as error:
            raise SaveError(
                f"Cannot use {path} as a store's folder: {error}. It must be a folder that this "
                "user can write to, on a file system that has flock()."
            ) from None

    def _lock(self) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                raise SaveError(
                    f"Another store is using {self.path}. Shut that one down, or copy the folder."
                )
            time.sleep(0.02)

    def _open(self) -> None:
        path = self.path_of(manifest.NAME)
        if os.path.lexists(path):
            with open(path, "rb") as file:
                self._manifest = file.read()
            self.contents = manifest.decode(self._manifest, path)
            self.remove_unlisted()
        elif self._data_files():
            raise DamagedFileError(
                f"{path} is missing, though the folder has a store's files. They were left as they "
                "are. Restore the manifest, or start the store on another folder."
            )
        else:
            self.commit({})

    def close(self) -> None:
        self._lock_file.close()

    def is_still_there(self) -> bool:
        """False if the folder has been removed or replaced since it was opened."""
        try:
            return os.path.samestat(
                os.fstat(self._lock_file.fileno()), os.stat(self.path_of(_LOCK))
            )
        except (FileNotFoundError, NotADirectoryError):
            return False

    def has_manifest(self) -> bool:
        """False if it has been removed or changed from outside."""
        try:
            with open(self.path_of(manifest.NAME), "rb") as file:
                return file.read() == self._manifest
        except FileNotFoundError:
            return False

    def broken_files(self) -> set[SavedFile]:
        """The files of `contents` that are missing or have another size. None is read."""
        return {file for file in self._listed() if self._size_of(file.name) != file.bytes}

    def _size_of(self, name: str) -> int | None:
        try:
            return os.stat(self.path_of(name)).st_size
        except FileNotFoundError:
            return None

    def _listed(self) -> list[SavedFile]:
        return [file for it in self.contents.values() for saved in it for file in saved.files()]

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _data_files(self) -> set[str]:
        return {name for name in os.listdir(self.path) if DATA_FILE.fullmatch(name)}

    def create(self, key: str, version: int, kind: str) -> FileWriter:
        """The name only hints at the key, which may be any text."""
        hint = re.sub(r"[^A-Za-z0-9_-]+", "_", key)[:80].lstrip("-")
        number = str(version)[:40]
        return FileWriter(self.path_of(f"{hint or '_'}.v{number}.{os.urandom(8).hex()}.{kind}"))

    def commit(self, contents: Contents) -> None:
        """Makes `contents`, whose files are all synced, what the folder holds. Call `sync` next."""
        data = manifest.encode(contents)
        grows = len(data) > len(self._manifest)
        if grows:
            self._fill_ballast(len(data))
        try:
            try:
                self._write_next(data)
            except OSError as error:
                if grows or not is_full(error):
                    raise
                self._lock_file.truncate(0)
                os.fsync(self._lock_file.fileno())
                self._write_next(data)
            _sync(self.path)
            os.replace(self.path_of(_NEXT_MANIFEST), self.path_of(manifest.NAME))
            self.contents, self._manifest = contents, data
        finally:
            # If another program has taken the room, the next commit tries again.
            with suppress(OSError):
                self._fill_ballast(len(self._manifest))

    def _write_next(self, data: bytes) -> None:
        with open(self.path_of(_NEXT_MANIFEST), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _fill_ballast(self, nbytes: int) -> None:
        """The bytes are random, since a file system may compress zeros."""
        fd = self._lock_file.fileno()
        while (lack := nbytes - os.fstat(fd).st_size) > 0:
            os.write(fd, os.urandom(lack))

    def sync(self) -> None:
        """Puts the last `commit` on disk."""
        _sync(self.path)

    def remove_unlisted(self) -> None:
        """Removes the files of superseded versions, and those of a save that did not finish."""
        # If the last rename is not on disk yet, the manifest that is may still name them.
        self.sync()
        listed = {file.name for file in self._listed()}
        for name in (*(self._data_files() - listed), _NEXT_MANIFEST):
            with suppress(FileNotFoundError):
                os.unlink(self.path_of(name))


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _sync(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class FileWriter:
    """A new data file. Leaving a `with` block closes it."""

    def __init__(self, path: str) -> None:
        self._name, self._fd = os.path.basename(path), os.open(path, _NEW_FILE, 0o666)
        self._size = self._handed_over = self._crc = 0

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(self, *details: object) -> None:
        os.close(self._fd)

    def write(self, data: bytes | memoryview) -> None:
        left = memoryview(data)
        if len(left) < _CHECKSUM_BESIDE_FROM:
            checksum = resolved(crc32(data, self._crc))
        else:
            checksum = in_thread("store-checksum", partial(crc32, data, self._crc))
        while left:
            count = os.write(self._fd, left[:_STEP])
            left, self._size = left[count:], self._size + count
            if (waiting := self._size - self._handed_over) >= _STEP:
                # This starts the disk on those bytes, so that `finish` has little to wait for.
                os.posix_fadvise(self._fd, self._handed_over, waiting, os.POSIX_FADV_DONTNEED)
                self._handed_over = self._size
        self._crc = checksum.get()

    def finish(self) -> SavedFile:
        os.fsync(self._fd)
        return SavedFile(self._name, self._size, f"{self._crc:08x}")


class FileReader:
    """A data file, to be read to its end and then checked. Leaving a `with` block closes it.

    Every way in which it differs from its entry in the manifest is a `DamagedFileError`.
    """

    def __init__(self, folder: Folder, saved: SavedFile) -> None:
        self._path, self._saved, self._crc = folder.path_of(saved.name), saved, 0
        #: The bytes that have not been read.
        self.left = saved.bytes
        try:
            size = os.stat(self._path).st_size
            if size == saved.bytes:
                self._file = open(self._path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            raise DamagedFileError(f"{self._path} is missing.") from None
        except OSError as error:
            raise SaveError(f"Cannot open {self._path}: {error}.") from None
        if size != saved.bytes:
            raise self.damaged(f"it has {size} bytes, and had {saved.bytes}")

    def __enter__(self) -> FileReader:
        return self

    def __exit__(self, *details: object) -> None:
        self._file.close()

    def damaged(self, why: str) -> DamagedFileError:
        return DamagedFileError(f"{self._path} is damaged: {why}.")

    def read(self, nbytes: int) -> bytes:
        if nbytes > self.left:
            raise self.damaged("its header is longer than the file")
        data = bytearray(nbytes)
        self.read_into(memoryview(data))
        return bytes(data)

    def read_into(self, memory: memoryview) -> None:
        try:
            count = self._file.readinto(memory)
        except OSError as error:
            raise self.damaged(f"it cannot be read ({error})") from None
        if count != len(memory):
            raise self.damaged("it was cut short while it was read")
        self._crc, self.left = crc32(memory, self._crc), self.left - count

    def check(self) -> None:
        if self.left or f"{self._crc:08x}" != self._saved.crc32:
            raise self.damaged("its content does not match its checksum")
