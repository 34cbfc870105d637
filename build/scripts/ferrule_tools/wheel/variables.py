"""The user's variables: those that `--env` passes to a build, and those that it is not given."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ferrule_tools.errors import UsageError
from ferrule_tools.options import Options
from ferrule_tools.toolchain.environment import INHERITED
from ferrule_tools.wheel.loss import Loss
from ferrule_tools.wheel.project import Project

# These decide the version, which must be the one that `pip wheel` gives. They always pass.
_VERSION = re.compile(
    r"(SETUPTOOLS_SCM|VCS_VERSIONING)_(PRETEND|OVERRIDES)_\w+|PDM_BUILD_SCM_VERSION|PBR_VERSION"
    r"|(POETRY|UV)_DYNAMIC_VERSIONING_\w+"
)
# Backends and build tools read these in every project with native code.
_OF_THE_TOOLS = re.compile(
    r"CC|CXX|FC|(C|CXX|CPP|F|LD|RUST)FLAGS|CPATH|LIBRARY_PATH|PKG_CONFIG_PATH|SKBUILD_\w+"
    r"|CMAKE_(ARGS|BUILD_TYPE|PREFIX_PATH)|MATURIN_PEP517_ARGS|CARGO_PROFILE_\w+"
)
# Every shell has these, and a build has its own or needs none.
_AMBIENT = re.compile(
    r"_|PATH|HOME|PWD|OLDPWD|USER|LOGNAME|HOSTNAME|SHELL|SHLVL|TERM|TMPDIR|TZ|LANG(UAGE)?|LC_\w+"
    r"|PYTHON(PATH|UNBUFFERED|DONTWRITEBYTECODE)|(XDG|FERRULE)_\w+|VIRTUAL_ENV"
    r"|PEP517_\w+|_PYPROJECT_\w+"
)
_PYTHON_ENTRY_POINTS = ("setup.py", "build.py", "hatch_build.py", "pdm_build.py")
_QUOTED = re.compile(r"""["'](\w+)["']""")
_READERS = {
    r"CMakeLists\.txt|.*\.cmake": re.compile(r"ENV[{ ](\w+)"),
    r"build\.rs": re.compile(r'(?:var|var_os|env!)\(\s*"(\w+)"|env-changed=(\w+)'),
    r"(GNUm|M|m)akefile|.*\.mk|configure": re.compile(r"\$[({](\w+)|^ifn?def (\w+)", re.MULTILINE),
    r"pyproject\.toml": re.compile(r"""env ?= ?["'](\w+)|env[.:](\w+)|variable ?= ?["'](\w+)"""),
}
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+\(?([\w.,\s]+?)(?:\)|\sas\s|$)", re.M)


def passed(options: Options) -> dict[str, str]:
    """The variables that a build gets from its user, which are part of its cache key.

    Raises:
        UsageError: A name is not a variable's, or has two values.
    """
    variables = {name: value for name, value in os.environ.items() if _VERSION.fullmatch(name)}
    for name, given in options.env.items():
        values = {given} if isinstance(given, str) else set(given)
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(
                f"{name!r}, in `env`, is not a variable's name.", "Use letters, digits and _."
            )
        if len(values) != 1 or "\0" in "".join(values):
            raise UsageError(f"`env` gives {name} as {given!r}.", "Give it one value, as text.")
        variables[name] = values.pop()
    return variables


def combined(own: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """A build's variables with the user's on top. Search paths and flags add to the build's own,
    which keeps the portable compiler first on the PATH."""
    variables = dict(own)
    for name, value in users.items():
        if name == "RUSTFLAGS" and "CARGO_ENCODED_RUSTFLAGS" in own:
            # cargo reads only the encoded form once that is set.
            flags = [own["CARGO_ENCODED_RUSTFLAGS"], *value.split()]
            variables["CARGO_ENCODED_RUSTFLAGS"] = "\x1f".join(filter(None, flags))
        elif own.get(name) and name.endswith(("PATH", "FLAGS", "_ARGS")):
            separator = os.pathsep if name.endswith("PATH") else " "
            variables[name] = separator.join(filter(None, [own[name], value]))
        else:
            variables[name] = value
    return variables


def withheld(project: Project, *, native: bool) -> list[Loss]:
    """The variables of the user's shell that the build would read, and was not given.

    Args:
        project: Its build files are searched for the names.
        native: The wheel has native code, so compilers' own variables count too.
    """
    given = passed(project.config)
    candidates = {
        name
        for name in os.environ.keys() - given.keys()
        if not _AMBIENT.fullmatch(name) and not INHERITED.fullmatch(name)
    }
    readers = {
        n: "the build tools read" for n in candidates if native and _OF_THE_TOOLS.fullmatch(n)
    }
    for file, names in _reads(project):
        for name in names & candidates:
            readers.setdefault(name, f"{os.path.relpath(file, project.folder)} reads")
    return [
        Loss(
            "variable",
            name,
            f"{name} is set in your shell and {reader} it, but the build was not given it.",
            f'To pass it, add --env {name}="${name}".',
        )
        for name, reader in sorted(readers.items())
    ]


def build_scripts(project: Project) -> Iterator[tuple[Path, str]]:
    """The Python files that configure a build, with their text: its entry points, and the
    project's own modules that those import."""
    folders = [project.folder / entry for entry in (".", *project.backend_path)]
    todo = [project.folder / name for name in _PYTHON_ENTRY_POINTS]
    todo += _module_files(folders, project.backend.partition(":")[0])
    seen = set()
    while todo:
        if (file := todo.pop(0)) in seen or not _is_in_tree(project, file):
            continue
        seen.add(file)
        text = file.read_text("utf-8", "replace")
        yield file, text
        for package, names in _IMPORT.findall(text):
            inner = [f"{package}.{name.strip()}" for name in names.split(",")]
            for module in (package, *inner):
                todo += _module_files([*folders, file.parent], module)


def _is_in_tree(project: Project, file: Path) -> bool:
    tree = project.snapshot
    return os.path.relpath(file, tree.root) in tree.files and file.is_file()


def _module_files(folders: list[Path], module: str) -> list[Path]:
    path = module.strip(".").replace(".", "/")
    return [
        folder / f"{path}{end}" for folder in folders for end in (".py", "/__init__.py") if path
    ]


def _reads(project: Project) -> Iterator[tuple[Path, set[str]]]:
    # Scripts read through helpers and loops, so in one that reads any, each quoted word counts.
    scripts = list(build_scripts(project))
    if any(re.search("environ|getenv", text) for _, text in scripts):
        yield from ((file, set(_QUOTED.findall(text))) for file, text in scripts)
    for file in (project.snapshot.root / name for name in project.snapshot.files):
        for names, reader in _READERS.items():
            if re.fullmatch(names, file.name) and file.is_file():
                found = reader.finditer(file.read_text("utf-8", "replace"))
                yield file, {match[match.lastindex or 0] for match in found}
