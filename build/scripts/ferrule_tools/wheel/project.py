"""A PEP 517 project, read from a folder or an sdist."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ferrule_tools.cache import cached, file_digest
from ferrule_tools.config import Config, list_of, load_config, read_toml, typed
from ferrule_tools.errors import UsageError
from ferrule_tools.sources.archive import BadArchiveError, unpack
from ferrule_tools.wheel.preparation import Preparation
from ferrule_tools.wheel.tree import Tree, survey

OUR_BACKEND = "ferrule_tools.backend"

_LEGACY = {"requires": ["setuptools>=40.8.0"], "build-backend": "setuptools.build_meta:__legacy__"}


@dataclass(frozen=True)
class Project:
    """What its `pyproject.toml` says, with the backend that really builds it."""

    name: str
    folder: Path
    config: Config
    backend: str
    backend_path: tuple[str, ...]
    requires: tuple[Requirement, ...]
    preparation: Preparation = field(default_factory=Preparation)

    @cached_property
    def snapshot(self) -> Tree:
        """What its build sees, as it was when this was first read."""
        return survey(self.folder, self.config)

    @property
    def origin(self) -> Path:
        """The user's own folder, where a release builds from an sdist that may lack the tests."""
        return self.preparation.origin or self.folder

    @property
    def uses_rust(self) -> bool:
        """Whether its build needs cargo and rustc."""
        inside = self.folder.relative_to(self.snapshot.root)
        paths = map(Path, self.snapshot.files)
        return any(p.name == "Cargo.toml" and p.is_relative_to(inside) for p in paths) or any(
            canonicalize_name(r.name) in ("maturin", "setuptools-rust") for r in self.requires
        )


def load_project(path: Path) -> Project:
    """Reads a project, and runs none of it.

    Args:
        path: Its folder, or its sdist, which is unpacked into the cache.

    Raises:
        UsageError: There is no project there, or its configuration is wrong.
    """
    if not path.exists():
        raise UsageError(f"{path} does not exist.", "Name a project's folder or its sdist.")
    folder = path.resolve() if path.is_dir() else _unpack_sdist(path)
    pyproject = folder / "pyproject.toml"
    if not pyproject.exists() and not (folder / "setup.py").exists():
        raise UsageError(
            f"{path} has no pyproject.toml and no setup.py.",
            "Name a project's folder or its sdist.",
        )
    table = read_toml(pyproject) if pyproject.exists() else {}
    config = load_config(pyproject) if pyproject.exists() else Config()
    system = _build_system(table, config, pyproject)
    requires = tuple(parse_requirement(text, pyproject) for text in system["requires"])
    stated = typed(table, "project", dict, {}, str(pyproject)).get("name")
    name = str(stated or path.resolve().name.removesuffix(".tar.gz"))
    return Project(
        name=re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII),
        folder=folder,
        config=config,
        backend=system["build-backend"],
        backend_path=tuple(system.get("backend-path", ())),
        requires=requires,
    )


def parse_requirement(text: object, where: Path | str) -> Requirement:
    """Raises `UsageError`, which names `where`, if `text` is not a requirement."""
    try:
        return Requirement(str(text))
    except InvalidRequirement:
        raise UsageError(
            f"{text!r}, in {where}, is not a requirement.", "Write it as NAME or NAME==VERSION."
        ) from None


def _build_system(table: dict[str, Any], config: Config, pyproject: Path) -> dict[str, Any]:
    system = typed(table, "build-system", dict, {}, str(pyproject))
    where = f"[build-system] in {pyproject}"
    if system.get("build-backend") == OUR_BACKEND:
        system, where = config.build_system, f"[tool.ferrule.build-system] in {pyproject}"
        if not system or system.get("build-backend") == OUR_BACKEND:
            raise UsageError(
                f"{pyproject} builds with {OUR_BACKEND}, but names no backend for it to drive.",
                "Add a [tool.ferrule.build-system] table, with `requires` and `build-backend`.",
            )
    typed(system, "build-backend", str, None, where)
    list_of(system, "requires", str, where)
    for entry in list_of(system, "backend-path", str, where):
        if os.path.isabs(entry) or Path(os.path.normpath(entry)).parts[:1] == ("..",):
            raise UsageError(
                f"{where}: `backend-path` holds {entry!r}, which is outside the project.",
                "Give a relative path that stays in the project's folder.",
            )
    return {**_LEGACY, **system}


def _unpack_sdist(sdist: Path) -> Path:
    if not os.access(sdist, os.R_OK):
        raise UsageError(f"Cannot read {sdist}.", "Check its permissions.")
    try:
        return cached("sdists", file_digest(sdist)[:16], lambda folder: unpack(sdist, folder))
    except BadArchiveError as error:
        raise UsageError(
            f"{sdist} {error}.", "Name a .tar.gz sdist, or unpack it and name the folder."
        ) from None
