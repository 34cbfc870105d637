"""Settings: each is the variable `FERRULE_<NAME>`, and a keyword of `ferrule.configure`."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, Generic, TypeVar

from ferrule._errors import FerruleValueError

T = TypeVar("T")

# A package declares its settings in its own `_settings` module.
_PACKAGES = (
    *("_serialize", "_messaging", "_runtime", "_hosts"),
    *("alloc", "buffer", "collective", "store"),
)
_declared: dict[str, Setting[Any]] = {}


def _variable(name: str) -> str:
    return f"FERRULE_{name.upper()}"


class Setting(Generic[T]):
    """One setting. The environment is read on first use; after that, use `configure`."""

    def __init__(self, name: str, default: T, parse: Callable[[str], T], doc: str) -> None:
        self.name = name
        self.variable = _variable(name)
        self.default = default
        self.doc = doc
        self._parse = parse
        self._value = default
        self._known = self._given = False
        _declared[name] = self

    def get(self) -> T:
        if not self._known:
            text = os.environ.get(self.variable, "").strip()
            self._value = self.parse(text) if text else self.default
            self._known, self._given = True, bool(text)
        return self._value

    def get_or(self, default: T) -> T:
        """As `get`, with another default."""
        value = self.get()
        return value if self._given else default

    def forget(self) -> None:
        """Makes the next `get` read the environment again."""
        self._known = False

    def parse(self, text: str) -> T:
        try:
            return self._parse(text)
        except ValueError as error:
            raise FerruleValueError(
                f"The setting {self.name} ({self.variable}) cannot be {text!r}: {error}."
            ) from None


def all_settings() -> dict[str, Setting[Any]]:
    import_module("ferrule._timeline")
    for package in _PACKAGES:
        import_module(f"ferrule.{package}._settings")
    return _declared


def configure(**values: object) -> None:
    """Changes settings for this process and the procs that it starts later.

    Args:
        **values: The new value of each setting, by name. `None` restores the default.

    Raises:
        ValueError: A name or a value is wrong. Nothing changes then.

    Example:
        ferrule.configure(host_timeout=30, max_message_size="16GiB")
    """
    settings = _declared if values.keys() <= _declared.keys() else all_settings()
    for name, value in values.items():
        if name not in settings:
            raise FerruleValueError(
                f"There is no setting {name!r}. The settings are: {', '.join(sorted(settings))}."
            )
        if value is not None:
            settings[name].parse(str(value))
    for name, value in values.items():
        set_unchecked(name, None if value is None else str(value))


def set_unchecked(name: str, text: str | None) -> None:
    """Changes a setting without importing the package that declares it."""
    if text is None:
        os.environ.pop(_variable(name), None)
    else:
        os.environ[_variable(name)] = text
    if name in _declared:
        _declared[name].forget()


def flag(text: str) -> bool:
    word = text.lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("use 1 or 0")
    return word in ("1", "true", "yes", "on")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("use a whole number from 1 up")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ValueError("use a number of seconds above 0")


def size(text: str) -> int:
    """Bytes, or a number with the unit KiB, MiB, GiB or TiB."""
    for power, unit in enumerate(("kib", "mib", "gib", "tib"), 1):
        number = text[:-3].strip()
        if text.lower().endswith(unit) and number.replace(".", "", 1).isdecimal():
            return int(float(number) * (1 << 10 * power))
    if not text.isdecimal():
        raise ValueError("use a number of bytes, or a size such as 64MiB or 2GiB")
    return int(text)
