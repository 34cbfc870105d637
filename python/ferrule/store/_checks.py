"""Checks of the arguments that several calls share."""

from __future__ import annotations

from typing import Any

from ferrule._errors import FerruleTypeError, FerruleValueError

DEFAULT_NAME = "store"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise FerruleTypeError(f"store_name is a string that is not empty, not {name!r}.")


def checked_key(key: object) -> str:
    if type(key) is str:
        return key
    if not isinstance(key, str):
        raise FerruleTypeError(f"A key is a string, not {type(key).__name__}.")
    # A subclass would have to be imported by the controller.
    return str.__str__(key)


def checked_keys(keys: Any) -> list[str]:
    if isinstance(keys, (str, bytes)) or not hasattr(keys, "__iter__"):
        raise FerruleTypeError(f"keys is a list of strings, not {type(keys).__name__}.")
    return list(dict.fromkeys(map(checked_key, keys)))


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = int(value.__index__())
    except (AttributeError, TypeError):
        raise FerruleTypeError(f"{name} is a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise FerruleValueError(f"{name} is {least} or more, not {number}.")
    return number


def checked_version(version: object) -> int | None:
    return None if version is None else whole_number("version", version, 0)


def checked_wait(wait: object) -> float | None:
    if wait is None:
        return None
    if isinstance(wait, bool) or not isinstance(wait, (int, float)) or not wait >= 0:
        raise FerruleValueError(f"wait is seconds from 0 up, or None, not {wait!r}.")
    return float(wait)
