"""An sdist that stands alone: the project's files and the third-party sources that it pins."""

import gzip
import os
import re
import tarfile
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from ferrule_tools.audit.headers import read_headers
from ferrule_tools.errors import UsageError
from ferrule_tools.progress import step
from ferrule_tools.sources.fetch import BUNDLED
from ferrule_tools.toolchain.environment import EPOCH
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import statics
from ferrule_tools.wheel.compilers import setup_of
from ferrule_tools.wheel.pipeline import deliver
from ferrule_tools.wheel.plan import build_series, source_archives
from ferrule_tools.wheel.project import load_project
from ferrule_tools.wheel.workspace import Job, open_workspace


def build_sdist(path: Path, out: Path) -> Path:
    project = load_project(path)
    archives = source_archives(project)
    # Metadata needs no static libraries.
    job = Job(
        project,
        Target(),
        build_series(project, None),
        statics.merge([]),
        {},
        {},
        setup_of(project.config),
    )
    with open_workspace(job, "sdist") as space, step(f"pack {project.name}'s sdist") as current:
        info = space.hooks(current).prepare_metadata_for_build_wheel(str(space.scratch))
        metadata = space.scratch / info / "METADATA"
        top = _make_pkg_info(metadata, sbom=project.config.sbom)
        own = (project.snapshot.root / name for name in project.snapshot.files)
        files = {
            **{str(p.relative_to(project.folder)): p for p in own if project.folder in p.parents},
            **{f"{BUNDLED}/{archive.name}": archive for archive in archives.values()},
            "PKG-INFO": metadata,
        }
        sdist = space.scratch / f"{top}.tar.gz"
        _pack({f"{top}/{name}": file for name, file in files.items()}, sdist)
        return deliver(sdist, out)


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
                top = Path(name).parts[0]
                if not Path(os.path.normpath(f"{name}/../{member.linkname}")).is_relative_to(top):
                    raise UsageError(
                        f"{file} links to a folder outside the project, which an sdist cannot.",
                        "Move that folder into the project.",
                    )
                tar.addfile(member)
