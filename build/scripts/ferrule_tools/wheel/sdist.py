"""An sdist that stands alone: the project's files and the third-party sources that it pins."""

import email.parser
import gzip
import tarfile
from pathlib import Path

from packaging.utils import canonicalize_name

from ferrule_tools.progress import step
from ferrule_tools.sources.fetch import BUNDLED
from ferrule_tools.toolchain.environment import EPOCH
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import statics
from ferrule_tools.wheel.pipeline import deliver
from ferrule_tools.wheel.plan import build_series, source_archives
from ferrule_tools.wheel.project import load_project
from ferrule_tools.wheel.workspace import Job, open_workspace


def build_sdist(path: Path, out: Path) -> Path:
    project = load_project(path)
    archives = source_archives(project)
    # Metadata needs no static libraries.
    job = Job(project, Target(), build_series(project, None), statics.merge([]), {}, {})
    with open_workspace(job, "sdist") as space, step(f"pack {project.name}'s sdist") as current:
        info = space.hooks(current).prepare_metadata_for_build_wheel(str(space.scratch))
        metadata = space.scratch / info / "METADATA"
        fields = email.parser.BytesHeaderParser().parsebytes(metadata.read_bytes())
        if project.config.sbom:
            # The wheel adds the licences of what it links.
            first, _, rest = metadata.read_text().partition("\n")
            metadata.write_text(
                f"{first}\nDynamic: License-Expression\nDynamic: License-File\n{rest}"
            )
        top = f"{canonicalize_name(fields['Name']).replace('-', '_')}-{fields['Version']}"
        own = (project.snapshot.root / name for name in project.snapshot.files)
        files = {
            **{str(p.relative_to(project.folder)): p for p in own if project.folder in p.parents},
            **{f"{BUNDLED}/{archive.name}": archive for archive in archives.values()},
            "PKG-INFO": metadata,
        }
        sdist = space.scratch / f"{top}.tar.gz"
        _pack({f"{top}/{name}": file for name, file in files.items() if file.is_file()}, sdist)
        return deliver(sdist, out)


def _pack(files: dict[str, Path], sdist: Path) -> None:
    with gzip.GzipFile(sdist, "wb", mtime=EPOCH) as zipped, tarfile.open(None, "w", zipped) as tar:
        for name, file in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = file.stat().st_size, EPOCH
            member.mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
            with file.open("rb") as stream:
                tar.addfile(member, stream)
