"""The public surface of the installed packages, and how it differs from a release's.

`python -m ci.surface` prints the surface as JSON. A release keeps that output in tests/released/,
and tests/packaging/test_released.py holds every later commit to it.
"""

import argparse
import dis
import importlib
import inspect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ci.bootstrap import ROOT
from ferrule._settings import all_settings
from ferrule_tools.audit import RULES

Json = dict[str, Any]

_RUNTIME = ("", ".actor", ".alloc", ".buffer", ".collective", ".rdma", ".store")
_MODULES = (
    *(f"ferrule{name}" for name in _RUNTIME),
    *(f"ferrule_tools.{name}" for name in ("audit", "backend", "inject")),
)
# Classes that a program is given, and does not make.
GIVEN = {
    "ActorMesh",
    "Context",
    "Endpoint",
    "Future",
    "HostMesh",
    "Instance",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "Stream",
}
_PROGRAMS = {"ferrule": "ferrule.__main__", "ferrule-tools": "ferrule_tools.cli"}
# The special methods that give a class a syntax of its own, such as `with` or `await`.
_PROTOCOLS = re.compile(
    r"__(a?enter|a?exit|a?iter|await|call|class_getitem|contains|getitem|len)__"
)


def parameters(function: Callable[..., object]) -> list[str]:
    """Each parameter as `KIND name` or `KIND name=default`."""
    return [
        f"{each.kind.name} {each.name}"
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("ferrule")


def _attributes(cls: type) -> set[str]:
    """What the class and its bases define, declare, or set in `__init__`."""
    names = {name for name in dir(cls) if _PROTOCOLS.fullmatch(name)}
    for base in filter(_is_ours, cls.__mro__):
        found = {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            found |= {op.argval for op in dis.get_instructions(init) if op.opname == "STORE_ATTR"}
        names |= {name for name in found if not name.startswith("_")}
    return names


def _describe_class(name: str, cls: type, public: dict[type, str]) -> Json:
    members = {}
    for key in sorted(_attributes(cls)):
        member = getattr(cls, key, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        members[key] = {"parameters": parameters(member)} if is_method and key[0] != "_" else {}  # type: ignore[arg-type]
    bases = [
        public.get(base, base.__name__)
        for base in cls.__mro__[1:-1]
        if base in public or base.__module__ == "builtins" or base.__name__ == "Mapping"
    ]
    is_made = name not in GIVEN and not issubclass(cls, BaseException)
    init = cls.__init__  # type: ignore[misc]
    made = {"parameters": parameters(init)} if is_made and inspect.isfunction(init) else {}
    return {**made, "bases": bases, "members": members}


def _names() -> Json:
    things = {}
    for module in map(importlib.import_module, _MODULES):
        hooks = [name for name in vars(module) if re.match("build_|get_requires|prepare_", name)]
        for name in getattr(module, "__all__", hooks):
            things[f"{module.__name__}.{name}"] = getattr(module, name)
    public = {thing: thing.__name__ for thing in things.values() if inspect.isclass(thing)}
    described: Json = {}
    for path, thing in things.items():
        if path.startswith("ferrule.rdma."):
            described[path] = {}  # The same objects as in ferrule.buffer.
        elif inspect.isclass(thing):
            described[path] = _describe_class(path.rpartition(".")[2], thing, public)
        else:
            described[path] = {"parameters": parameters(thing)} if callable(thing) else {}
    return described


class _ParserBuiltError(Exception):
    """Carries a program's parser out of its `main`, before anything is parsed."""


def parser_of(program: str, *words: str) -> argparse.ArgumentParser:
    """The parser that a program builds for a command line that starts with `words`."""

    def stop(parser: argparse.ArgumentParser, *_: object) -> None:
        raise _ParserBuiltError(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            importlib.import_module(_PROGRAMS[program]).main(list(words))
        except _ParserBuiltError as built:
            parser: argparse.ArgumentParser = built.args[0]
    return parser


def _subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    (action,) = (each for each in parser._actions if each.nargs == argparse.PARSER)
    return dict(action.choices)  # type: ignore[arg-type]


def _describe_parser(parser: argparse.ArgumentParser) -> Json:
    actions = [each for each in parser._actions if each.nargs != argparse.PARSER]
    return {
        "flags": {
            flag: "switch" if each.nargs == 0 else "value"
            for each in actions
            for flag in each.option_strings
        },
        "required": sum(each.required for each in actions),
    }


def _commands() -> Json:
    commands = {}
    for program in _PROGRAMS:
        commands[program] = _describe_parser(top := parser_of(program))
        for name in _subcommands(top):
            parser = _subcommands(parser_of(program, name))[name]
            commands[f"{program} {name}"] = _describe_parser(parser)
    return commands


def _sessions() -> list[str]:
    pattern = r'^@nox\.session(?:\(name="([\w-]+)"\))?\ndef (\w+)'
    found = re.findall(pattern, (ROOT / "noxfile.py").read_text(), re.MULTILINE)
    return [named or function for named, function in found]


def describe() -> Json:
    """Every public name, setting, command, audit rule and nox session."""
    return {
        "names": _names(),
        "settings": {each.variable: repr(each.default) for each in all_settings().values()},
        "commands": _commands(),
        "rules": sorted(RULES),
        "sessions": _sessions(),
    }


def _broken_calls(old: list[str], new: list[str]) -> Iterator[str]:
    def by_position(listed: list[str]) -> list[str]:
        return [each for each in listed if "POSITIONAL" in each.split()[0]]

    kept = by_position(old)
    if by_position(new)[: len(kept)] != kept or not set(old) <= set(new):
        yield f"took {old}, and takes {new}"
    for added in set(new) - set(old):
        if "=" not in added and not added.startswith("VAR_"):
            yield f"now requires {added}"


def breaks(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Each way in which `new` would break a program written against `old`. Additions break none."""
    if path.endswith("/parameters"):
        yield from (f"{path} {problem}" for problem in _broken_calls(old, new))
    elif path.endswith("/required"):
        if new > old:
            yield f"{path} arguments were {old}, and are {new}"
    elif isinstance(old, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(old, list):
        yield from (f"{path}/{each} is gone" for each in old if each not in new)
    elif old != new:
        yield f"{path} was {old}, and is {new}"


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, sort_keys=True))
