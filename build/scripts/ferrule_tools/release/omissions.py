"""Finds what a release lost because the project has a file and its sdist lacks it."""

import os
import re
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from ferrule_tools.audit.report import some
from ferrule_tools.errors import ToolError
from ferrule_tools.options import Options
from ferrule_tools.progress import say
from ferrule_tools.release.plan import Cell, Request
from ferrule_tools.wheel.loss import Loss
from ferrule_tools.wheel.losses import is_allowed
from ferrule_tools.wheel.pipeline import build, with_options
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


def lost_through_sdist(request: Request, cell: Cell, sdist: Path, wheel: Path) -> tuple[Loss, ...]:
    """The files that a wheel built from the project's folder has, and `wheel` lacks.

    A build that finds its data by a glob succeeds with less, so only a second build can tell. It
    is made only if the sdist lacks a file of the folder.

    Args:
        request: The project and the user's choices.
        cell: The one that `wheel` was built for.
        sdist: What `wheel` was built from.
        wheel: The release's wheel.

    Returns:
        One loss for all such files, unless there are none or `allow` accepts each.

    Raises:
        ToolError: The project is `strict`, and has such a loss.
    """
    if not request.project.is_dir():
        return ()
    options = replace(cell.options, root=request.options.root)
    source = with_options(load_project(request.project), options)
    seen = {os.path.relpath(source.snapshot.root / n, source.folder) for n in source.snapshot.files}
    if seen <= load_project(sdist).snapshot.files.keys():
        return ()
    say("> the sdist lacks some of the project's files, so a wheel of the folder is compared")
    with tempfile.TemporaryDirectory(prefix="ferrule-compare-") as scratch:
        try:
            whole = build(request.project, Path(scratch), options, cell.preparation).wheel
        except ToolError as error:
            say(f"warning: the folder does not build, so nothing was compared: {error.message}")
            return ()
        missing = sorted(_members(whole) - _members(wheel))
    if not (missing := [n for n in missing if not is_allowed(Loss("sdist", n, "", ""), source)]):
        return ()
    loss = Loss(
        "sdist",
        some(missing),
        f"The wheel lacks {some(missing)}, which a wheel built from the project's folder has.",
        "Have the backend pack their sources in the sdist: with setuptools, list them in "
        "MANIFEST.in. Files above the project must be linked or copied into it first.",
    )
    if source.config.strict:
        raise ToolError(loss.message, loss.fix)
    say(f"warning: {loss}")
    return (loss,)


def _members(wheel: Path) -> set[str]:
    """Without the version in `NAME-VERSION.data`, or the hash in a bundled library's name."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    own = (name for name in names if not name.partition("/")[0].endswith(".dist-info"))
    return {re.sub(r"^[^/]+\.data/|-[0-9a-f]{8}(?=\.so)", "", name) for name in own}
