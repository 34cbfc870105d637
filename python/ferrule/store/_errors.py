"""What can go wrong with a store."""

from __future__ import annotations

from collections.abc import Iterable

from ferrule._errors import FerruleError, FerruleTimeoutError, FerruleValueError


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


class VolumeLostError(StoreError, ConnectionError):
    """A volume that the call needs has died, or cannot be reached."""


class NotLoadedWarning(RuntimeWarning):
    """A get succeeded, but left a model without some or all of the stored values."""


def no_answer(who: str, seconds: float, effect: str) -> StoreTimeoutError:
    return StoreTimeoutError(
        f"There was no answer from {who} in {seconds:g} s. {effect} That process may be "
        "suspended or overloaded; if it is only slow, raise the setting store_timeout."
    )


def amount(nbytes: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB")):
        if nbytes >> power:
            return f"{nbytes} bytes ({nbytes / (1 << power):.1f} {unit})"
    return f"{nbytes} bytes"


def listing(names: Iterable[str], most: int = 50) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
