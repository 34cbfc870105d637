"""The first program on another host. It is sent as text, and needs only the standard library.

It checks that this Python can run the client's Ferrule, fetches what the cache lacks, and becomes
the host's agent. The client sends marshalled values. Each answer is one marked line of ASCII,
which survives a login banner, and launchers that buffer output by the line.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import signal
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import MAGIC_NUMBER, cache_from_source, find_spec
from typing import Any

#: Each file's path, size and mode.
Manifest = list[tuple[str, int, int]]

MARK = "ferrule-says:"
#: A folder that no job has used for this many seconds is removed when another is added.
_UNUSED_FOR = 30 * 86400


class Refusal(Exception):
    """Why this host cannot take part."""


def recv() -> Any:
    header = sys.stdin.buffer.read(8)
    size = int.from_bytes(header, "little")
    data = sys.stdin.buffer.read(size)
    if len(header) < 8 or len(data) < size:
        os._exit(1)
    return marshal.loads(data)


def send(*answer: object) -> None:
    print(f"\n{MARK}{answer!a}", flush=True)


def content_name(kind: str, manifest: Manifest, content: bytes) -> str:
    import hashlib

    digest = hashlib.sha256(ascii(manifest).encode())
    digest.update(content)
    return f"{kind}-{digest.hexdigest()[:32]}"


def pyc_header(magic: bytes, source: str) -> bytes:
    """How bytecode for this file begins, if it is up to date (PEP 552)."""
    found = os.stat(source)
    fields = 0, int(found.st_mtime), found.st_size
    return magic + b"".join((field & 0xFFFFFFFF).to_bytes(4, "little") for field in fields)


def _check(machine: str, suffix: str) -> None:
    if os.uname().sysname != "Linux" or os.uname().machine != machine:
        raise Refusal(
            f"it is {os.uname().sysname} on {os.uname().machine}, and this Ferrule is for Linux "
            f"on {machine}. Run `ferrule worker` from that host's own wheel, and use Static"
        )
    # A free-threaded Python lists .abi3.so as a suffix, and then crashes on it.
    if suffix not in EXTENSION_SUFFIXES or ("t" in sys.abiflags and suffix == ".abi3.so"):
        kind = "free-threaded Python" if "t" in sys.abiflags else "Python"
        raise Refusal(
            f"its {kind} {sys.version.split()[0]} ({sys.executable}) cannot load this Ferrule's "
            f"_native{suffix}. Name a Python of the client's kind with python="
        )


def _why_unusable(folder: str) -> str:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found, flags = os.lstat(folder), os.statvfs(folder).f_flag
    except OSError as error:
        return str(error.strerror)
    # A link is refused too, since its mode is 0o777.
    if found.st_uid != os.geteuid() or found.st_mode & 0o022:
        return "another user could change it"
    if flags & os.ST_NOEXEC:
        return "it is mounted noexec"
    return "" if os.access(folder, os.W_OK) else "it is read-only"


def find_cache(chosen: str) -> str:
    """Compute nodes often have no home, or one that is read-only."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [os.path.join(base, "ferrule", "hosts")] if os.path.isabs(base) else []
    for temporary in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/var/tmp"]):
        folders.append(os.path.join(temporary, f"ferrule-{os.geteuid()}"))
    faults = []
    for folder in [os.path.expanduser(chosen)] if chosen else folders:
        if not (fault := _why_unusable(folder)):
            return os.path.abspath(folder)
        faults.append(f"{folder}: {fault}")
    raise Refusal(
        f"it has no folder for the cache ({'; '.join(faults)}). Name one with the setting "
        "host_cache"
    )


def _is_whole(folder: str, manifest: Manifest) -> bool:
    """A cleaner of old files, or a crash, can take files from a folder that was whole."""
    try:
        return all(os.stat(f"{folder}/{path}").st_size == size for path, size, _ in manifest)
    except OSError:
        return False


def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def _store_bytecode(source: str, code: bytes) -> None:
    path = cache_from_source(source, optimization="")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(pyc_header(MAGIC_NUMBER, source) + code)


def _store(folder: str, manifest: Manifest, content: bytes, bytecode: dict[str, bytes]) -> None:
    """The folder appears whole or not at all, however many hosts share the disk and do this."""
    draft, rest = f"{folder}.{os.urandom(8).hex()}", memoryview(content)
    try:
        for path, size, mode in manifest:
            os.makedirs(os.path.dirname(f"{draft}/{path}"), exist_ok=True)
            with open(os.open(f"{draft}/{path}", os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                file.write(rest[:size])
            rest = rest[size:]
            if path in bytecode and not sys.pycache_prefix:
                _store_bytecode(f"{draft}/{path}", bytecode[path])
        try:
            os.rename(draft, folder)
        except OSError:
            if not os.path.isdir(folder):
                raise
            if not _is_whole(folder, manifest):
                # Another job may be running from it, so it is repaired in place.
                for path, _, _ in manifest:
                    os.makedirs(os.path.dirname(f"{folder}/{path}"), exist_ok=True)
                    os.replace(f"{draft}/{path}", f"{folder}/{path}")
    except OSError as error:
        raise Refusal(f"cannot write {folder}: {error.strerror}") from None
    finally:
        if os.path.exists(draft):
            _remove(draft)


def _lock(folder: str, exclusive: bool) -> int | None:
    fd = None
    try:
        fd = os.open(folder, os.O_RDONLY)
        fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        return fd
    except OSError:
        if fd is not None:
            os.close(fd)
        return None


def _prune(cache: str) -> None:
    """A running job holds a lock on its folders. Where locks do not work, nothing is removed."""
    for entry in os.scandir(cache):
        kind, _, digest = entry.name.partition(".")[0].partition("-")
        try:
            unused = entry.stat().st_mtime < time.time() - _UNUSED_FOR
        except OSError:
            continue
        ours = kind in ("runtime", "workspace") and len(digest) == 32
        if ours and unused and (fd := _lock(entry.path, exclusive=True)) is not None:
            _remove(entry.path)
            os.close(fd)


def _parcels(upload: Any) -> Any:
    """An upload is a list, or else the marshalled list compressed."""
    if not isinstance(upload, bytes):
        return upload
    import zlib

    try:
        return marshal.loads(zlib.decompress(upload))
    except zlib.error:
        raise Refusal("what it was sent was damaged on the way") from None


def _fetch(manifests: dict[str, Manifest], chosen: str) -> dict[str, str]:
    """The folder of each kind of bundle."""
    cache = find_cache(chosen or os.environ.get("FERRULE_HOST_CACHE", "")) if manifests else ""
    lacking = [name for name in manifests if not _is_whole(f"{cache}/{name}", manifests[name])]
    # A Python that was built without zlib's headers has no such module.
    send("lacks", lacking, MAGIC_NUMBER, bool(lacking and find_spec("zlib")))
    for name, (check, bytecode, content) in zip(lacking, _parcels(recv()), strict=True):
        found = (
            content_name(name.partition("-")[0], manifests[name], content),
            content_name("", [], bytecode),
        )
        if found != (name, check):
            raise Refusal(f"{name} was damaged on the way")
        _store(f"{cache}/{name}", manifests[name], content, marshal.loads(bytecode))
    for name in manifests:
        os.utime(f"{cache}/{name}")
        _lock(f"{cache}/{name}", exclusive=False)
    if lacking:
        _prune(cache)
    return {name.partition("-")[0]: f"{cache}/{name}" for name in manifests}


def _main() -> None:
    offer = recv()
    # Until the client's heartbeats begin, only this ends a start whose client has vanished.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(min(offer["timeout"], 1e8)) + 5)
    if not offer["installed"]:
        _check(*offer["platform"])
    folders = _fetch(offer["manifests"], offer["cache"])
    sys.path.insert(0, offer["installed"] or folders["runtime"])
    try:
        from ferrule._hosts.main import run_remote_agent
    except ImportError as error:
        raise Refusal(f"{sys.executable} cannot import Ferrule: {error}") from None
    run_remote_agent(
        [folders[kind] for kind in ("workspace", "runtime") if kind in folders], recv, send
    )


if __name__ == "__main__":
    try:
        _main()
    except Refusal as refusal:
        send("refused", str(refusal))
