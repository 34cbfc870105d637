"""Reads `[tool.ferrule]`."""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ferrule_tools.errors import UsageError
from ferrule_tools.options import SPECS, Options, Settings

LOSS_RULES = ("binary", "extension", "probe", "sdist", "version")
"""What `allow` may name besides the audit's rules: the kinds of thing that a build can lose."""


@dataclass(frozen=True)
class Allow:
    """Lets through the findings of `rule` in the wheel's members that match the glob `file`.

    For one of `LOSS_RULES`, `file` matches the name of what was lost.
    """

    rule: str
    reason: str
    file: str = "*"


@dataclass(frozen=True)
class LibrarySource:
    """A library to build from a pinned archive. `options` go to its `configure` or to CMake."""

    name: str
    version: str
    url: str
    sha256: str
    license: str
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Config(Options):
    """`[tool.ferrule]`: the options of a build, and the keys that have no flag."""

    allow: tuple[Allow, ...] = ()
    strict: bool = False
    smoke_test: str | None = None
    abi3: str | None = None
    abi3t: str | None = None
    sbom: bool = False
    export: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    library_source: tuple[LibrarySource, ...] = ()
    build_system: dict[str, Any] | None = None

    def abi3t_series(self, series: str) -> str | None:
        """The Python that builds the abi3t wheel, if it serves `series`, such as "3.15t"."""
        match = re.fullmatch(r"3\.(\d+)t?", series)
        if self.abi3t and match and int(match[1]) >= int(oldest := self.abi3t[len("cp3") :]):
            return f"3.{oldest}"
        return None


def read_toml(path: Path) -> dict[str, Any]:
    """The file's table. A byte-order mark is accepted.

    Raises:
        UsageError: It cannot be read, or is not TOML in UTF-8.
    """
    # Slow to import, and most audits read no configuration.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.", "Mend that line.") from None


def load_config(pyproject: Path) -> Config:
    """The `[tool.ferrule]` of the file `pyproject`, with a default for each key that it lacks.

    Raises:
        UsageError: The file cannot be read, or has an unknown key or a wrong value.
    """
    where = f"[tool.ferrule] in {pyproject}"
    tool = typed(read_toml(pyproject), "tool", dict, {}, str(pyproject))
    table = typed(tool, "ferrule", dict, {}, f"[tool] in {pyproject}")
    check_keys(table, [field.name.replace("_", "-") for field in fields(Config)], where)
    build_system = typed(table, "build-system", dict, None, where)
    check_keys(build_system or {}, ("requires", "build-backend"), f"`build-system` of {where}")
    return Config(
        **{name: _option(table, name, where) for name in SPECS},
        allow=tuple(_allow(entry, where) for entry in list_of(table, "allow", dict, where)),
        strict=typed(table, "strict", bool, False, where),
        smoke_test=typed(table, "smoke-test", str, None, where),
        abi3=typed(table, "abi3", str, None, where),
        abi3t=_abi3t(table, where),
        sbom=typed(table, "sbom", bool, False, where),
        export=tuple(list_of(table, "export", str, where)),
        sources=tuple(list_of(table, "sources", str, where)),
        library_source=_library_sources(typed(table, "library-source", dict, {}, where), where),
        build_system=build_system,
    )


def _abi3t(table: Mapping[str, Any], where: str) -> str | None:
    value: str | None = typed(table, "abi3t", str, None, where)
    if value is not None and not re.fullmatch(r"cp3(1[5-9]|[2-9]\d)", value):
        raise UsageError(
            f"{where}: `abi3t` is {value!r}.",
            'Name the oldest Python that the wheel serves, "cp315" or later: abi3t began there.',
        )
    return value


def _option(table: Mapping[str, Any], name: str, where: str) -> Any:
    spec, key = SPECS[name], name.replace("_", "-")
    if spec.kind == "flag":
        return typed(table, key, bool, False, where)
    if spec.kind == "list":
        return tuple(list_of(table, key, str, where))
    if spec.kind == "pairs":
        return _pairs(typed(table, key, dict, {}, where), f"`{key}` of {where}")
    value = typed(table, key, str, None, where)
    if spec.choices and value not in (None, *spec.choices):
        raise UsageError(f"{where}: `{key}` is {value!r}.", suggest(value, spec.choices, "choices"))
    return value


def _pairs(table: Mapping[str, Any], where: str) -> Settings:
    return {
        key: list_of(table, key, str, where)
        if isinstance(value, list)
        else typed(table, key, str, "", where)
        for key, value in table.items()
    }


def _library_sources(tables: Mapping[str, Any], where: str) -> tuple[LibrarySource, ...]:
    forms = {
        "version": (r"\w[\w.+~-]*", "the library's version"),
        "url": (r".+", "the address of its source archive, or a path in the project"),
        "sha256": (r"[0-9a-f]{64}", "what `sha256sum` prints for that archive"),
        "license": (r".+", "an SPDX expression, such as MIT"),
    }
    sources = []
    for name in tables:
        table = typed(tables, name, dict, {}, f"`library-source` of {where}")
        here = f"`library-source.{name}` of {where}"
        check_keys(table, (*forms, "options"), here)
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise UsageError(f"{here} has punctuation in its name.", "Use a name like libyaml.")
        for key, (form, meaning) in forms.items():
            if not re.fullmatch(form, typed(table, key, str, "", here)):
                raise UsageError(f"{here} has no valid `{key}`.", f"Set it to {meaning}.")
        _check_license(table["license"], here)
        options = tuple(list_of(table, "options", str, here))
        sources.append(LibrarySource(name, **{**table, "options": options}))
    return tuple(sources)


def _check_license(expression: str, where: str) -> None:
    from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

    try:
        canonicalize_license_expression(expression)
    except InvalidLicenseExpression as error:
        raise UsageError(
            f"{where} has no valid `license`: {error}.",
            "Set it to an SPDX expression, such as MIT.",
        ) from None


def check_keys(table: Mapping[str, object], known: Collection[str], where: str) -> None:
    """Raises `UsageError`, which names `where`, if `table` has a key that is not `known`."""
    for key in table:
        if key not in known:
            raise UsageError(f"{where} has an unknown key, {key!r}.", suggest(key, known, "keys"))


def suggest(word: str, known: Collection[str], plural: str) -> str:
    """A sentence with the `known` word nearest to `word`, or with all of them, called `plural`."""
    import difflib

    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"The {plural} are: {', '.join(known)}."


def _allow(entry: dict[str, Any], where: str) -> Allow:
    where = f"An `allow` entry of {where}"
    check_keys(entry, ("rule", "file", "reason"), where)
    for key in ("rule", "reason"):
        if not typed(entry, key, str, "", where).strip():
            raise UsageError(
                f"{where} has no {key}.",
                'Write it as { rule = "needed", file = "pkg/_C*.so", reason = "why it is safe" }.',
            )
    return Allow(entry["rule"], entry["reason"], typed(entry, "file", str, "*", where))


_KINDS = {str: "string", list: "list", dict: "table", bool: "boolean"}


def typed(table: Mapping[str, Any], key: str, kind: type, default: Any, where: str) -> Any:
    """`table[key]`, or else `default`. Raises `UsageError`, which names `where`, unless it is a
    `kind`.
    """
    if key in table and not isinstance(table[key], kind):
        raise UsageError(f"{where}: `{key}` is {table[key]!r}.", f"Make it a {_KINDS[kind]}.")
    return table.get(key, default)


def list_of(table: Mapping[str, Any], key: str, kind: type, where: str) -> list[Any]:
    """The list `table[key]`, or an empty one. Raises `UsageError` unless each item is a `kind`."""
    items: list[Any] = typed(table, key, list, [], where)
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(
                f"{where}: `{key}` holds {item!r}.", f"Make each entry a {_KINDS[kind]}."
            )
    return items
