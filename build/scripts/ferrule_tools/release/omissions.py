"""Recognises a build that missed a file which the project has and its sdist lacks."""

import os
import re
from pathlib import Path

from ferrule_tools.options import Options
from ferrule_tools.wheel.pipeline import with_options
from ferrule_tools.wheel.project import load_project

_MISSING = re.compile(
    r"([\w./+-]+): No such file|'([^']+)' file not found|No such file or directory: '([^']+)'"
    r"|Cannot find source file:\s+(\S+)|'([^']+)' doesn't match any files"
)


def explain_omission(output: str, project: Path, sdist: Path, options: Options) -> str:
    """The fix for a build from `sdist` that printed `output`, if an omission is the cause.

    Args:
        output: Of the build, or of its error.
        project: The folder that the sdist was made from.
        sdist: What was built.
        options: Those that the sdist was made with.

    Returns:
        A fix that names the file, or nothing.
    """
    names = {os.path.basename(match[match.lastindex or 0]) for match in _MISSING.finditer(output)}
    if not names or not project.is_dir():
        return ""
    names -= {os.path.basename(name) for name in load_project(sdist).snapshot.files}
    source = with_options(load_project(project), options)
    for name in source.snapshot.files:
        if os.path.basename(name) in names:
            path = os.path.relpath(source.snapshot.root / name, source.folder)
            move = "link or copy it into the project, and " if path.startswith("../") else ""
            return (
                f"{path} is not in the sdist, which the wheels are built from. To mend that, "
                f"{move}have the backend pack it: with setuptools, list it in MANIFEST.in."
            )
    return ""
