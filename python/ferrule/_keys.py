"""Key files, for hosts that were not started by the client and so cannot be handed a key."""

from __future__ import annotations

import hashlib
import os
import re
import stat

from ferrule._errors import AllocationError, FerruleTypeError

VARIABLE = "FERRULE_KEY_FILE"
_KEY = re.compile(rb"\s*([0-9a-fA-F]{64})\s*")
_HOW = f"Make one with `ferrule keygen`, copy it to every host, and set {VARIABLE} to its path."


def new_key() -> str:
    return os.urandom(32).hex()


def derive(key: bytes, purpose: bytes) -> bytes:
    """A secret of 64 bytes, from which neither the key nor another purpose's secret follows."""
    return hashlib.blake2b(purpose, key=key, person=b"ferrule").digest()


def _parse(text: bytes) -> bytes | None:
    found = _KEY.fullmatch(text)
    return bytes.fromhex(found[1].decode()) if found else None


def _read(path: str) -> bytes:
    try:
        with open(os.open(os.path.expanduser(path), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            mode, flags = os.fstat(file.fileno()).st_mode, os.fstatvfs(file.fileno()).f_flag
            text = file.read(1024) if stat.S_ISREG(mode) else b""
    except OSError as error:
        raise AllocationError(
            f"Cannot read the key file {path}: {error.strerror}. {_HOW}"
        ) from None
    key = _parse(text)
    if key is None:
        raise AllocationError(f"{path} does not hold a key, which is 64 hex digits. {_HOW}")
    # Kubernetes gives a secret to a user other than root through its group, on a read-only mount.
    if mode & (0o037 if flags & os.ST_RDONLY else 0o077):
        raise AllocationError(
            f"The key file {path} is open to other users (mode {stat.S_IMODE(mode):o}). Run "
            "chmod 600 on it, or make a new key if they may have read it."
        )
    return key


def load_key(who: str, key: str | bytes | os.PathLike[str] | None = None) -> bytes:
    """`key` is a key file's path or its text. No error repeats a key."""
    if key is None:
        path = os.environ.get(VARIABLE)
        if not path:
            raise AllocationError(f"{who} needs a key, and {VARIABLE} is not set. {_HOW}")
        if _parse(os.fsencode(path)):
            raise AllocationError(f"{VARIABLE} holds a key, and must hold the path of a key file.")
        return _read(path)
    if not isinstance(key, (str, bytes, os.PathLike)):
        raise FerruleTypeError(f"key= is a key file's path or text, not a {type(key).__name__}.")
    if parsed := _parse(os.fsencode(key)):
        return parsed
    if isinstance(key, bytes) or re.fullmatch(r"\s*[0-9a-fA-F]{24,}\s*", os.fspath(key)):
        raise AllocationError(f"key= is not a key, which is 64 hex digits. {_HOW}")
    return _read(os.fspath(key))
