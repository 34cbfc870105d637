"""Values that show any wrong byte: each word depends on the value's tag and on its own place."""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]
#: Seconds after which a wait is a hang. No fault lasts a quarter as long.
HANG_TIMEOUT = 45.0


class WrongValueError(Exception):
    """A value differs from what was sent. No injected fault may cause this."""


def words(tag: int, count: int) -> Words:
    """The first word is the tag."""
    value = np.arange(count, dtype=np.uint32)
    value *= np.uint32(2654435761)
    value += np.uint32(tag)
    return value


def check(what: str, seen: Words, expected: Words) -> None:
    if (seen.dtype, seen.shape) != (expected.dtype, expected.shape):
        raise WrongValueError(
            f"{what} is {seen.dtype} {seen.shape}, not {expected.dtype} {expected.shape}"
        )
    wrong = np.flatnonzero(seen != expected)
    if len(wrong):
        first = wrong[0]
        raise WrongValueError(
            f"{what} has {len(wrong)} wrong words of {seen.size}: word {first} is "
            f"{seen.flat[first]:#x}, not {expected.flat[first]:#x}"
        )


class Quarantine:
    """Memory that nothing may touch any more. It is marked, and checked a while later."""

    _MARK = 0xDEADBEEF
    _KEPT = 4

    def __init__(self) -> None:
        self._held: list[tuple[str, Words]] = []

    def admit(self, what: str, memory: Words) -> None:
        memory[...] = self._MARK
        self._held.append((what, memory))
        self.release(self._KEPT)

    def release(self, keep: int = 0) -> None:
        while len(self._held) > keep:
            what, memory = self._held.pop(0)
            check(what, memory, np.full_like(memory, self._MARK))
