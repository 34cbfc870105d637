"""The command line of `Options`, for every command that builds wheels."""

import argparse
from collections.abc import Collection
from typing import Any

from ferrule_tools.errors import UsageError
from ferrule_tools.options import SPECS, Options, parse_pairs


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_options(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    """Adds a flag for each field of `Options`, except those named in `without`."""
    for name, spec in SPECS.items():
        if name in without:
            continue
        how: dict[str, Any] = {"action": "store_true"}
        if spec.kind != "flag":
            how = {"action": "append", "default": [], "metavar": spec.metavar}
            how["choices"] = spec.choices
        flags = [spec.short, _flag(name)] if spec.short else [_flag(name)]
        parser.add_argument(*flags, help=spec.help, **how)


def read_options(args: argparse.Namespace, *, without: Collection[str] = ()) -> Options:
    """The options that a parser from `add_options`, with the same `without`, has read.

    Raises:
        UsageError: An option that takes one value got several, or a KEY=VALUE is malformed.
    """
    values: dict[str, Any] = {}
    for name, spec in SPECS.items():
        if name in without:
            continue
        given = getattr(args, name)
        if spec.kind == "flag":
            values[name] = given
        elif spec.kind == "list":
            values[name] = tuple(given)
        elif spec.kind == "pairs":
            values[name] = parse_pairs(given, spec.short or _flag(name))
        elif len(set(given)) > 1:
            raise UsageError(
                f"{_flag(name)} takes one value, and was given {' and '.join(given)}.",
                "Give it once. To build for several Pythons or CPUs, use `ferrule-tools release`.",
            )
        elif given:
            values[name] = given[0]
    return Options(**values)
