"""The options of a build. Each is a flag of `ferrule-tools wheel` and a key of `[tool.ferrule]`.

A field of `Options` is all that a new option needs: the parser, the configuration reader and the
wheel's cache key are derived from the fields.
"""

# `_option` makes a field, which the linter cannot see.
# ruff: noqa: RUF009

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from ferrule_tools.errors import UsageError

Settings = Mapping[str, str | list[str]]
Kind = Literal["text", "flag", "list", "pairs"]
_Self = TypeVar("_Self", bound="Options")


@dataclass(frozen=True)
class Spec:
    """How one option is written and what it affects.

    Attributes:
        kind: `text` is one string, `flag` a boolean, `list` a flag that may be repeated, and
            `pairs` a repeated KEY=VALUE, which is a table in `[tool.ferrule]`.
        metavar: The name of its value in `--help`.
        help: Its line in `--help`.
        short: A one-letter flag for it, such as `-C`.
        choices: The values that it may have, if they are few.
        is_path: On the command line, a value that names a file is relative to the working
            folder. In `[tool.ferrule]` it is relative to the project.
        or_package: With `is_path`, a word without a slash names a package, and not a folder.
        in_cache_key: Another value means another build. Off where the job holds the resolved
            value, and for options that do not shape the wheel.
    """

    kind: Kind
    metavar: str | None
    help: str
    short: str | None = None
    choices: Sequence[str] | None = None
    is_path: bool = False
    or_package: bool = False
    in_cache_key: bool = True


def _option(kind: Kind, metavar: str | None, summary: str, **more: Any) -> Any:
    empty: Any = {"text": lambda: None, "flag": bool, "list": tuple, "pairs": dict}[kind]
    return field(default_factory=empty, metadata={"spec": Spec(kind, metavar, summary, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked of a build. An option that was not given is None, False or empty.

    Example:
        build_wheel(project, out, options=Options(compiler="clang", glibc="2.28"))
    """

    arch: str | None = _option(
        "text",
        None,
        "default: this machine's",
        choices=("x86_64", "aarch64"),
        in_cache_key=False,
    )
    glibc: str | None = _option(
        "text", "2.N", "the oldest to run on; default: 2.17", in_cache_key=False
    )
    python: str | None = _option(
        "text", "PY", "an interpreter, or a version such as 3.12 or 3.14t", in_cache_key=False
    )
    compiler: str | None = _option(
        "text",
        None,
        "default: gcc, or clang with `static` or `strict`; the other if only it can",
        choices=("gcc", "clang"),
        in_cache_key=False,
    )
    library: tuple[str, ...] = _option(
        "list",
        "NAME",
        "a library to build with: a conda-forge package, ./PREFIX, or an archive",
        is_path=True,
        or_package=True,
        in_cache_key=False,
    )
    keep_debug: bool = _option("flag", None, "write the debug files beside the wheel")
    # The job holds what these resolve to, so one release's build serves any list that has it.
    torch: str | None = _option(
        "text", "RELEASES", "of torch, as in 2.10, 2.9,2.10 or 2.7-2.16", in_cache_key=False
    )
    cuda: str | None = _option(
        "text", "RELEASE", "of CUDA, as in 12.9; `auto` takes each torch's own", in_cache_key=False
    )
    cuda_arch: str | None = _option(
        "text", "GPUS", "to compile kernels for, as in 80,90", in_cache_key=False
    )
    static: tuple[str, ...] = _option(
        "list",
        "LIBRARY",
        "a project, wheel or requirement with static archives",
        is_path=True,
        in_cache_key=False,
    )
    config_setting: Settings = _option(
        "pairs",
        "KEY=VALUE",
        "a setting for the project's own backend",
        short="-C",
        in_cache_key=False,
    )
    # The job holds what these resolve to: the variables, and the tree with its git state.
    env: Settings = _option("pairs", "NAME=VALUE", "a variable for the build", in_cache_key=False)
    root: str | None = _option(
        "text",
        "DIR",
        "the folder that the build sees; default: the git repository, or else the project",
        is_path=True,
        in_cache_key=False,
    )
    include: tuple[str, ...] = _option(
        "list", "PATTERN", "files to copy that would be left out", in_cache_key=False
    )
    exclude: tuple[str, ...] = _option(
        "list", "PATTERN", "files that the build does not need", in_cache_key=False
    )
    no_git: bool = _option("flag", None, "give the build no git state", in_cache_key=False)
    verbose: bool = _option(
        "flag", None, "show the build's output as it is written", short="-v", in_cache_key=False
    )

    def updated(self: _Self, given: "Options") -> _Self:
        """These options with `given` on top: its values win, and its lists add to these."""
        changes: dict[str, Any] = {}
        for name, spec in SPECS.items():
            old, new = getattr(self, name), getattr(given, name)
            if spec.kind == "list":
                changes[name] = (*old, *new)
            elif spec.kind == "pairs":
                changes[name] = {**old, **new}
            else:
                changes[name] = old if new in (None, False) else new
        return replace(self, **changes)

    def cache_key(self) -> dict[str, Any]:
        """The options that were given and that shape the wheel."""
        values = {name: getattr(self, name) for name, spec in SPECS.items() if spec.in_cache_key}
        return {name: value for name, value in values.items() if value}


SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Options)}


def parse_pairs(pairs: Iterable[str], flag: str) -> Settings:
    """Reads KEY=VALUE texts. A key that is repeated gets the list of its values.

    Raises:
        UsageError: A text has no key or no `=`. The message names `flag`.
    """
    values: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(
                f"{flag} {pair} has no key and value.", f"Write it as {flag} KEY=VALUE."
            )
        values.setdefault(key, []).append(value)
    return {key: each[0] if len(each) == 1 else each for key, each in values.items()}
