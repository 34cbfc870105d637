"""Reads `[tool.cibuildwheel]` and the `CIBW_` variables, as cibuildwheel does for Linux."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import bracex

from ferrule_tools.config import list_of, read_toml, typed
from ferrule_tools.errors import UsageError
from ferrule_tools.options import Settings, parse_pairs

COMMANDS = ("before-all", "before-build", "before-test", "test-command")
ASSIGNMENTS = ("environment", "test-environment")
SELECTION = ("build", "skip", "test-skip", "archs", "enable")
WORDS = ("environment-pass", "test-requires", "test-extras", "test-groups", "test-sources")
OTHER_PLATFORMS = ("macos", "windows", "ios", "android", "pyodide")

_PLATFORM_SUFFIXES = tuple(f"-{name}" for name in OTHER_PLATFORMS)
_TITLE = "[tool.cibuildwheel]"


@dataclass(frozen=True)
class Layer:
    """One level of the configuration. A later one replaces a key, unless it inherits it."""

    where: str
    values: Mapping[str, Any]
    inherit: Mapping[str, str]
    select: tuple[str, ...] | None = None  # the builds that an override is for

    def applies_to(self, identifier: str | None) -> bool:
        """With no identifier, whether it applies to every build."""
        return self.select is None or (identifier is not None and matches(self.select, identifier))


@dataclass(frozen=True)
class Table:
    """A project's configuration. An identifier names a build, as in `cp312-manylinux_x86_64`.

    Each reader raises `UsageError` if the value has the wrong type.
    """

    layers: tuple[Layer, ...]
    other_platforms: tuple[str, ...] = ()  # those that have a table

    def items(self, key: str, identifier: str | None = None) -> list[str]:
        """The key's value for one build, as a list of words, commands or assignments."""
        found: list[str] = []
        for layer in self.layers:
            if key in layer.values and layer.applies_to(identifier):
                new, rule = read_value(layer, key), layer.inherit.get(key, "none")
                if key == "config-settings" and rule != "none":
                    first, last = (found, new) if rule == "append" else (new, found)
                    replaced = {pair.partition("=")[0] for pair in last}
                    found = [p for p in first if p.partition("=")[0] not in replaced] + last
                else:
                    found = {"none": new, "append": found + new, "prepend": new + found}[rule]
        return found

    def last(self, key: str, identifier: str) -> Any:
        """The value, as it was written, of a key that cannot be inherited. None if it is unset."""
        layers = (each for each in reversed(self.layers) if each.applies_to(identifier))
        return next((each.values[key] for each in layers if key in each.values), None)

    def command(self, key: str, identifier: str) -> str:
        """One line for the shell, or an empty one."""
        return " && ".join(self.items(key, identifier))

    def settings(self, identifier: str) -> Settings:
        """`config-settings`, for the backend."""
        return parse_pairs(self.items("config-settings", identifier), "config-settings")

    def selects(self, identifier: str) -> bool:
        """Whether `build` and `skip` leave this build in."""
        wanted = matches(self.items("build") or ["*"], identifier)
        return wanted and not matches(self.items("skip"), identifier)


def read_table(pyproject: Path, environ: Mapping[str, str]) -> Table:
    """Reads a project's configuration, and checks each value that a release uses.

    Args:
        pyproject: The file. It need not exist, or have the table.
        environ: Variables, of which those like `CIBW_TEST_COMMAND` outrank the file.

    Returns:
        The table, which is empty if nothing is set.

    Raises:
        UsageError: The file is not TOML, or a value is malformed.
    """
    document = read_toml(pyproject) if pyproject.exists() else {}
    tool = typed(document, "tool", dict, {}, str(pyproject))
    table = typed(tool, "cibuildwheel", dict, {}, f"[tool] in {pyproject}")
    nested = ("linux", "overrides", *OTHER_PLATFORMS)
    layers = [
        _layer(_TITLE, {key: value for key, value in table.items() if key not in nested}),
        _layer("[tool.cibuildwheel.linux]", typed(table, "linux", dict, {}, _TITLE)),
    ]
    for number, override in enumerate(list_of(table, "overrides", dict, _TITLE), 1):
        where = f"override {number} of {_TITLE}"
        select = read_value(Layer(where, {"select": override.get("select", "")}, {}), "select")
        if not select:
            raise UsageError(f"{where} has no `select`.", 'Add one, such as select = "cp312-*".')
        values = {key: value for key, value in override.items() if key != "select"}
        layers.append(_layer(where, values, tuple(select)))
    layers += _from_variables(environ)
    for layer in layers:
        for key in layer.values.keys() & {*COMMANDS, *ASSIGNMENTS, *SELECTION, *WORDS}:
            read_value(layer, key)
    others = tuple(name for name in OTHER_PLATFORMS if name in table)
    return Table(tuple(layer for layer in layers if layer.values), others)


def matches(patterns: Iterable[str], identifier: str) -> bool:
    """Whether any glob, which may have `{a,b}` in it, matches the identifier."""
    try:
        globs = [glob for pattern in patterns for glob in bracex.expand(pattern)]
    except bracex.ExpansionLimitException:
        raise UsageError(
            f"A selector of {_TITLE} has too many alternatives in braces.", "Use * instead."
        ) from None
    return any(fnmatchcase(identifier, glob) for glob in globs)


def read_value(layer: Layer, key: str) -> list[str]:
    """One layer's value, as `Table.items` gives it. Raises `UsageError` if it is malformed."""
    value = layer.values[key]
    takes_table = key in (*ASSIGNMENTS, "config-settings")
    try:
        if isinstance(value, dict) and takes_table:
            items = list(_pairs(key, value))
        elif isinstance(value, str):
            items = _split(key, value)
        elif isinstance(value, list) and not takes_table and all(type(v) is str for v in value):
            one_each = key in ("test-requires", "test-sources")
            items = value if one_each else [item for text in value for item in _split(key, text)]
        else:
            raise ValueError(f"it takes a string or a {'table' if takes_table else 'list of them'}")
        if any("\0" in item for item in items):
            raise ValueError("it holds a NUL character")
    except ValueError as error:
        raise UsageError(
            f"{layer.where}: `{key}` is {value!r}: {str(error).lower()}.", "Mend that value."
        ) from None
    return items


def _split(key: str, text: str) -> list[str]:
    if key in (*COMMANDS, *ASSIGNMENTS):
        return [text.strip()] if text.strip() else []
    if key == "config-settings":
        return [word if "=" in word else f"{word}=" for word in shlex.split(text)]
    if key in ("test-requires", "test-sources"):
        return shlex.split(text)
    return (text.replace(",", " ") if key == "test-extras" else text).split()


def _pairs(key: str, table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        if isinstance(value, dict):  # an unquoted key with dots, such as cmake.build-type
            yield from _pairs(key, {f"{name}.{inner}": each for inner, each in value.items()})
        elif key == "config-settings":
            yield from (f"{name}={each}" for each in (value if type(value) is list else [value]))
        elif re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not isinstance(value, list):
            yield f'{name}="{value}"'  # the shell expands it, as in cibuildwheel
        else:
            raise ValueError(f"{name!r} is not a variable with one value")


def _layer(where: str, table: Mapping[str, Any], select: tuple[str, ...] | None = None) -> Layer:
    values = {key: value for key, value in table.items() if key != "inherit"}
    return Layer(where, values, _inherit(table.get("inherit", {}), where), select)


def _inherit(value: object, where: str) -> dict[str, str]:
    """A table, or text such as "environment: prepend; test-requires"."""
    if isinstance(value, str):
        parts = (part.partition(":") for part in value.split(";") if part.strip())
        value = {key.strip(): rule.strip() or "append" for key, _, rule in parts}
    if not isinstance(value, dict) or any(
        rule not in ("none", "append", "prepend") for rule in value.values()
    ):
        raise UsageError(
            f"{where}: `inherit` is {value!r}.", 'Give each key "append", "prepend" or "none".'
        )
    return value


def _from_variables(environ: Mapping[str, str]) -> Iterator[Layer]:
    keys = {
        name[5:].lower().replace("_", "-").replace("x86-64", "x86_64"): value
        for name, value in environ.items()
        if name.startswith("CIBW_")
    }
    inherit = _inherit(keys.pop("inherit", {}), "CIBW_INHERIT")
    for suffix in ("", "-linux"):
        values, rules = (
            {
                key.removesuffix(suffix): value
                for key, value in table.items()
                if key.endswith("-linux") == bool(suffix) and not key.endswith(_PLATFORM_SUFFIXES)
            }
            for table in (keys, inherit)
        )
        yield Layer("the CIBW_ variables", values, rules)
