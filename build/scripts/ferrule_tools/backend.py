"""A PEP 517 backend, so that pip and build give the same wheel as `ferrule-tools wheel`.

It drives the backend named in `[tool.ferrule.build-system]`. Imports are late because a project
that carries the toolchain in its tree has only `tomli` installed until the first hook has answered.
"""

from collections.abc import Mapping
from pathlib import Path

from ferrule_tools.config import read_toml
from ferrule_tools.errors import without_traceback

_Settings = Mapping[str, str | list[str]] | None


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:
    """The toolchain's own dependencies, unless it was installed, and they with it."""
    pyproject = Path(__file__).parent.parent / "pyproject.toml"
    project = read_toml(pyproject).get("project", {}) if pyproject.exists() else {}
    return list(project["dependencies"]) if project.get("name") == "ferrule-tools" else []


get_requires_for_build_sdist = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    """The settings `arch` and `glibc` are the command's options. Others go to the inner backend."""
    from ferrule_tools.toolchain.target import Target
    from ferrule_tools.wheel import pipeline

    settings = dict(config_settings or {})
    with without_traceback():
        target = Target(**{k: str(settings.pop(k)) for k in ("arch", "glibc") if k in settings})
        wheel, _ = pipeline.build_wheel(
            Path(), Path(wheel_directory), target=target, settings=settings
        )
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: _Settings = None) -> str:
    from ferrule_tools.wheel import sdist

    with without_traceback():
        return sdist.build_sdist(Path(), Path(sdist_directory)).name
