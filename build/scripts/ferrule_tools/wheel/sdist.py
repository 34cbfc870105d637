"""Sdists: the project's own, and one that stands alone with the third-party sources it pins."""

import gzip
import os
import re
import tarfile
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version
from pathspec import GitIgnoreSpec

from ferrule_tools.audit.headers import read_headers
from ferrule_tools.audit.report import some
from ferrule_tools.options import Options
from ferrule_tools.progress import say, showing_output, step
from ferrule_tools.sources.fetch import BUNDLED
from ferrule_tools.toolchain.environment import EPOCH
from ferrule_tools.wheel.pipeline import deliver, with_options
from ferrule_tools.wheel.plan import plan, source_archives
from ferrule_tools.wheel.project import Project, load_project
from ferrule_tools.wheel.result import explaining
from ferrule_tools.wheel.snapshot import take_snapshot
from ferrule_tools.wheel.variants import for_backend
from ferrule_tools.wheel.workspace import open_workspace


def build_release_sdist(path: Path, out: Path, options: Options | None = None) -> Path:
    """Makes the sdist that `python -m build --sdist` would, with the project's own backend.

    Args:
        path: The project's folder, or an sdist of it.
        out: The folder for the sdist.
        options: As for a wheel: a `setup.py` may need its libraries and variables here too.

    Returns:
        The sdist in `out`. It is `build_sdist`'s for a project that builds with
        `ferrule_tools.backend` or pins sources.

    Raises:
        ToolError: The project cannot be read, or its backend failed.
    """
    project = with_options(load_project(path), options or Options())
    if project.config.build_system or project.config.sources:
        return build_sdist(path, out, options)
    # An sdist has tests and pages, which `exclude` keeps only from the wheel's build.
    project = replace(project, config=replace(project.config, exclude=()))
    with (
        showing_output(project.config.verbose),
        explaining(project),
        open_workspace(for_backend(plan(project)), "sdist") as space,
        step(f"pack {project.name}'s sdist") as current,
    ):
        name = space.hooks(current, "sdist").build_sdist(str(space.scratch), space.settings)
        for loss in project.snapshot.left_out:
            say(f"warning: {loss}")
        return deliver(space.scratch / name, out)


def build_sdist(path: Path, out: Path, options: Options | None = None) -> Path:
    """Packs the project's files, with the archives of the sources that it pins.

    Files that git ignores can hold secrets, so only those that `include` names are packed.

    Args:
        path: The project's folder.
        out: The folder for the sdist.
        options: As for a wheel.

    Returns:
        The sdist in `out`. The same files give the same bytes.

    Raises:
        ToolError: A source cannot be fetched, or the backend gives no metadata.
    """
    project = with_options(load_project(path), options or Options())
    archives = source_archives(project)
    # Metadata needs no static libraries.
    job = for_backend(plan(replace(project, config=replace(project.config, static=()))))
    with open_workspace(job, "sdist") as space, step(f"pack {project.name}'s sdist") as current:
        info = space.hooks(current).prepare_metadata_for_build_wheel(str(space.scratch))
        metadata = space.scratch / info / "METADATA"
        top = _make_pkg_info(metadata, sbom=project.config.sbom)
        files = {
            **{name: project.folder / name for name in _own_files(project)},
            **{f"{BUNDLED}/{archive.name}": archive for archive in archives.values()},
            "PKG-INFO": metadata,
        }
        sdist = space.scratch / f"{top}.tar.gz"
        _pack({f"{top}/{name}": file for name, file in files.items()}, sdist)
        return deliver(sdist, out)


def _own_files(project: Project) -> set[str]:
    tree = project.snapshot
    paths = (tree.root / name for name in tree.files)
    seen = {str(p.relative_to(project.folder)) for p in paths if project.folder in p.parents}
    included = GitIgnoreSpec.from_lines(project.config.include).match_files(seen)
    packed = {*take_snapshot(project.folder).files, *map(str, included)}
    if rest := sorted(name for name in seen - packed if ".egg-info/" not in name):
        say(
            f"warning: The sdist lacks files that a build here sees, which git ignores: "
            f"{some(rest)}. If its wheel needs them, list them in `include` of [tool.ferrule]."
        )
    return packed


def _make_pkg_info(metadata: Path, *, sbom: bool) -> str:
    """Edits a wheel's METADATA in place, and returns the name of the sdist's top folder."""
    text = metadata.read_text("utf-8")
    fields = read_headers(text.split("\n"))
    if sbom:
        # The wheel adds the licences of what it links. These fields arrived in version 2.4.
        version = max(Version(fields["metadata-version"][0]), Version("2.4"))
        lines = f"Metadata-Version: {version}\nDynamic: License-Expression\nDynamic: License-File"
        metadata.write_text(re.sub("(?m)^Metadata-Version:.*", lines, text, count=1), "utf-8")
    name = canonicalize_name(fields["name"][0]).replace("-", "_")
    return f"{name}-{Version(fields['version'][0])}"


def _pack(files: dict[str, Path], sdist: Path) -> None:
    with gzip.GzipFile(sdist, "wb", mtime=EPOCH) as zipped, tarfile.open(None, "w", zipped) as tar:
        for name, file in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.mtime = EPOCH
            if file.is_file():
                member.size = file.stat().st_size
                member.mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
                with file.open("rb") as stream:
                    tar.addfile(member, stream)
            elif file.is_dir():  # a snapshot lists a folder only where it is a link
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(file)
                tar.addfile(member)
