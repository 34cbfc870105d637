"""The files that travel to other hosts: the runtime, and the user's workspace."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, cache_from_source, find_spec
from types import ModuleType
from typing import TypeAlias

from ferrule._errors import AllocationError, FerruleTypeError, FerruleValueError
from ferrule.alloc._remote._bootstrap import content_name, pyc_header
from ferrule.alloc._settings import MAX_WORKSPACE_SIZE

Source: TypeAlias = str | os.PathLike[str] | ModuleType
Workspace: TypeAlias = Source | Iterable[Source] | None

_HERE = os.path.dirname(os.path.abspath(__file__))
#: The folder that holds the package `ferrule`.
INSTALL_FOLDER = _HERE.removesuffix("/ferrule/alloc/_remote")


class Bundle:
    """Files, named by their content. `files` maps each one's place in the bundle to its path."""

    def __init__(self, kind: str, files: dict[str, str]) -> None:
        self.manifest: list[tuple[str, int, int]] = []
        self._files, contents = files, []
        for place, path in sorted(files.items()):
            try:
                with open(path, "rb") as file:
                    contents.append(file.read())
            except OSError as error:
                raise AllocationError(f"Cannot send {path}: {error.strerror}.") from None
            mode = 0o700 if os.access(path, os.X_OK) else 0o600
            self.manifest.append((place, len(contents[-1]), mode))
        self.content = b"".join(contents)
        self.name = content_name(kind, self.manifest, self.content)

    def bytecode(self) -> dict[str, bytes]:
        """What this Python has already compiled of it. Compiling is most of a bare host's start."""
        found = {}
        for place, path in self._files.items():
            compiled = cache_from_source(path, optimization="") if place.endswith(".py") else ""
            with suppress(OSError), open(compiled, "rb") as file:
                if file.read(16) == pyc_header(MAGIC_NUMBER, path):
                    found[place] = file.read()
        return found


def source_of(module: str) -> str:
    """The text of one of this package's files."""
    try:
        with open(os.path.join(_HERE, f"{module}.py"), encoding="utf-8") as file:
            return file.read()
    except OSError as error:
        raise AllocationError(
            f"Other hosts are started from Ferrule's source files, which this program lacks "
            f"({error}). Install the wheel as files, not inside an archive."
        ) from None


def _is_left_out(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or entry.name in ("__pycache__", "node_modules"):
        return True
    marks = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
    return entry.is_dir() and any(os.path.exists(f"{entry.path}/{mark}") for mark in marks)


def _walk(folder: str, prefix: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Links are followed, except back into a folder that is being walked."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in list(os.scandir(folder)):
        if _is_left_out(entry):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield prefix + entry.name, entry.path


def runtime_bundle() -> Bundle:
    spec = find_spec("cloudpickle")
    if spec is None or spec.origin is None:
        raise AllocationError("Other hosts need this Python's cloudpickle: pip install cloudpickle")
    files = dict(_walk(f"{INSTALL_FOLDER}/ferrule", "ferrule/"))
    files.update(_walk(os.path.dirname(spec.origin), "cloudpickle/"))
    return Bundle("runtime", {place: path for place, path in files.items() if place[-4:] != ".pyi"})


def _root(source: object) -> tuple[str, str]:
    """A source's path, and its place in the bundle: "" for a folder of modules."""
    if isinstance(source, ModuleType):
        name = source.__name__.partition(".")[0]
        top = __import__(name) if "." in source.__name__ else source
        if folders := list(getattr(top, "__path__", ())):
            return folders[0], name
        if getattr(top, "__file__", None) is None:
            raise FerruleValueError(f"workspace= cannot send {name}, which has no file.")
        source = top.__file__
    if not isinstance(source, (str, os.PathLike)):
        raise FerruleTypeError(f"workspace= takes paths and modules, not {source!r}.")
    path = os.path.abspath(os.path.expanduser(source))
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise FerruleValueError(f"workspace= names {path}, which is no file or folder.")
    is_module = os.path.isfile(path) or os.path.isfile(f"{path}/__init__.py")
    return path, os.path.basename(path) if is_module else ""


def workspace_roots(workspace: Workspace) -> list[tuple[str, str]]:
    if workspace is None:
        return []
    several = isinstance(workspace, Iterable) and not isinstance(workspace, (str, bytes))
    return [_root(source) for source in (workspace if several else [workspace])]  # type: ignore[union-attr]


def _is_key(path: str, key_file: str | None) -> bool:
    return key_file is not None and os.path.exists(key_file) and os.path.samefile(path, key_file)


def workspace_bundle(roots: list[tuple[str, str]]) -> Bundle:
    files: dict[str, str] = {}
    key_file = os.environ.get("FERRULE_KEY_FILE")
    for root, name in roots:
        found = [(name, root)] if os.path.isfile(root) else _walk(root, name and f"{name}/")
        for place, path in found:
            if not _is_key(path, key_file) and files.setdefault(place, path) != path:
                raise AllocationError(
                    f"workspace= has both {files[place]} and {path}, which would be one file on "
                    "the hosts. Leave one out."
                )
    if not files:
        raise AllocationError(f"workspace= has no file to send in {roots[0][0]}.")
    sizes = {path: os.path.getsize(path) for path in files.values()}
    if sum(sizes.values()) > MAX_WORKSPACE_SIZE.get():
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        raise AllocationError(
            f"workspace= has {sum(sizes.values())} bytes, and the limit is "
            f"{MAX_WORKSPACE_SIZE.get()}. Its largest files are {', '.join(largest)}. Name only "
            "your modules, or raise the setting max_workspace_size."
        )
    return Bundle("workspace", files)
