"""What can go wrong with a store."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NoReturn

from ferrule._errors import FerruleError, FerruleTimeoutError, FerruleValueError
from ferrule._text import amount as amount
from ferrule._text import report_error


class StoreError(FerruleError, RuntimeError):
    """A store call failed."""


class NoStoreError(StoreError):
    """No store of that name is running."""


class MissingKeyError(StoreError, KeyError):
    """The key, or that version of it, is not in the store."""

    def __str__(self) -> str:
        return str(self.args[0])


class WaitTimeoutError(MissingKeyError, FerruleTimeoutError):
    """The key or version was still missing when `wait` ran out."""


class StoreTimeoutError(StoreError, FerruleTimeoutError):
    """The controller or a volume is alive, but did not answer within `store_timeout` seconds."""


class VersionError(StoreError, FerruleValueError):
    """A put needs a `version=` label, or another one."""


class MismatchError(StoreError, FerruleValueError):
    """A destination has another dtype or shape than the stored value. Nothing was changed."""


class StateDictMismatchError(MismatchError, KeyError):
    """A state dict has other keys than the stored one. Nothing was changed.

    Attributes:
        missing: The paths that only the caller's state dict has.
        unexpected: The paths that only the stored one has.
    """

    missing: list[tuple[object, ...]]
    unexpected: list[tuple[object, ...]]

    def __str__(self) -> str:
        return str(self.args[0])


class StoreFullError(StoreError, MemoryError):
    """A put does not fit the store's capacity or the host's memory. The old value stays."""

    #: The limit that was met, as a clause.
    _limit = ""


class VolumeLostError(StoreError, ConnectionError):
    """A volume that the call needs has died, or cannot be reached."""

    #: The volume's index, if it was this process that could not reach it.
    volume: int | None = None


class SegmentGoneError(VolumeLostError):
    """A living volume no longer has the memory that a call was given.

    That follows a restart. A put or get then begins again, and raises this only after many tries.
    """


class PutAgainError(StoreError):
    """The controller or a volume died in the middle of a put.

    The put then begins again, and raises this only after many tries. The old value stays.
    """


class SaveError(StoreError, OSError):
    """The store's folder cannot be used, or a version could not be saved to it."""


class DamagedFileError(SaveError):
    """A file of the store's folder is missing, or differs from what was saved. It is named."""


class DegradedWarning(RuntimeWarning):
    """The store goes on with less than it should have: too few copies, or a damaged file."""


class NotLoadedWarning(RuntimeWarning):
    """A get succeeded, but left a model without some or all of the stored values."""


def no_answer(who: str, seconds: float, effect: str) -> StoreTimeoutError:
    return StoreTimeoutError(
        f"There was no answer from {who} in {seconds:g} s. {effect} That process may be "
        "suspended or overloaded; if it is only slow, raise the setting store_timeout."
    )


def no_room(what: str, limit: str, advice: str) -> StoreFullError:
    error = StoreFullError(f"{what}{limit}. {advice}")
    error._limit = limit
    return error


def exit_for_restart(where: str, error: BaseException) -> NoReturn:
    """Ends a proc of the store that cannot go on, so that supervision starts another."""
    report_error(where, error)
    os._exit(1)


def listing(names: Iterable[str], most: int = 50, separator: str = ", ") -> str:
    names = list(names)
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
