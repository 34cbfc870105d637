"""A PEP 517 and PEP 660 backend, so that pip and build give the wheel of `ferrule-tools wheel`.

It drives the backend named in `[tool.ferrule.build-system]`. Imports are late because a project
that carries the toolchain in its tree has only `tomli` installed until the first hook has answered.

Each hook works on the project in the working folder. Of its `config_settings`, `arch` and `glibc`
are the command's options, and the others go to the inner backend. A hook that fails raises
`SystemExit` with the error's words, so that pip shows no traceback.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ferrule_tools.config import read_toml
from ferrule_tools.errors import without_traceback
from ferrule_tools.options import Options

_Settings = Mapping[str, str | list[str]] | None


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:
    """The toolchain's own dependencies, unless it was installed, and they with it."""
    pyproject = Path(__file__).parent.parent / "pyproject.toml"
    project = read_toml(pyproject).get("project", {}) if pyproject.exists() else {}
    return list(project["dependencies"]) if project.get("name") == "ferrule-tools" else []


get_requires_for_build_sdist = get_requires_for_build_editable = get_requires_for_build_wheel


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: _Settings = None
) -> str:
    """Writes the wheel's `.dist-info` folder, without compiling where that is possible.

    Args:
        metadata_directory: Where the folder goes.
        config_settings: As for `build_wheel`.

    Returns:
        The folder's name.
    """
    from ferrule_tools.wheel.metadata import prepare_metadata

    with without_traceback():
        return prepare_metadata(Path(), Path(metadata_directory), _options(config_settings)).name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds the portable wheel and passes it through the gate.

    Args:
        wheel_directory: Where the wheel goes.
        config_settings: `arch`, `glibc`, and the inner backend's.
        metadata_directory: Not read: the same inputs give the same metadata.

    Returns:
        The wheel's file name.
    """
    from ferrule_tools.cache_upkeep import keep_within_limit
    from ferrule_tools.wheel.pipeline import build

    with without_traceback():
        built = build(Path(), Path(wheel_directory), _options(config_settings))
    keep_within_limit()
    return built.wheel.name


def build_editable(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds as `build_wheel` does, and puts the native code beside the project's Python files.

    Args:
        wheel_directory: Where the editable wheel goes.
        config_settings: As for `build_wheel`.
        metadata_directory: Not read.

    Returns:
        The editable wheel's file name.
    """
    from ferrule_tools.wheel.editable import make_editable
    from ferrule_tools.wheel.project import load_project

    with tempfile.TemporaryDirectory() as scratch, without_traceback():
        wheel = Path(scratch, build_wheel(scratch, config_settings))
        return make_editable(wheel, load_project(Path()), Path(wheel_directory).absolute()).name


def build_sdist(sdist_directory: str, config_settings: _Settings = None) -> str:
    """Packs the project's files with the sources that it pins.

    Args:
        sdist_directory: Where the sdist goes.
        config_settings: Not read.

    Returns:
        The sdist's file name.
    """
    from ferrule_tools.wheel import sdist

    with without_traceback():
        return sdist.build_sdist(Path(), Path(sdist_directory)).name


def _options(config_settings: _Settings) -> Options:
    inner = dict(config_settings or {})
    arch, glibc = (str(inner.pop(key)) if key in inner else None for key in ("arch", "glibc"))
    return Options(arch=arch, glibc=glibc, config_setting=inner)
