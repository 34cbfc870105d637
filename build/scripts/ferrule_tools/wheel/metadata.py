"""A wheel's `.dist-info` folder ahead of the wheel, for installers that are resolving."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from pyproject_hooks import HookMissing

from ferrule_tools.options import Options
from ferrule_tools.progress import step
from ferrule_tools.wheel.finish import extract
from ferrule_tools.wheel.pipeline import build, with_options
from ferrule_tools.wheel.plan import plan
from ferrule_tools.wheel.project import load_project
from ferrule_tools.wheel.workspace import open_workspace


def prepare_metadata(path: Path, out: Path, options: Options) -> Path:
    """Gives the metadata that the wheel will have.

    The project's own backend is asked for it. If that cannot answer, or the toolchain adds to the
    metadata after linking, the wheel is built; the cache then has it for the build that follows.

    Args:
        path: The project's folder, or its sdist.
        out: Where the `.dist-info` folder goes.
        options: As for the build.

    Returns:
        The `.dist-info` folder.

    Raises:
        ToolError: The project cannot be read, or its backend failed.
    """
    project = with_options(load_project(path), options)
    if not project.config.sbom and project.config.torch is None:
        with (
            open_workspace(plan(project), "metadata") as space,
            step(f"read {project.name}'s metadata") as current,
            suppress(HookMissing),
        ):
            name = space.hooks(current).prepare_metadata_for_build_wheel(
                str(space.scratch), space.settings, _allow_fallback=False
            )
            return Path(shutil.copytree(space.scratch / name, out / name))
    with tempfile.TemporaryDirectory() as scratch:
        extract(build(path, Path(scratch), options).wheel, tree := Path(scratch, "tree"))
        (info,) = tree.glob("*.dist-info")
        (info / "RECORD").unlink()
        return Path(shutil.copytree(info, out / info.name))
