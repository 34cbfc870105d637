"""Reads what the published builds of torch export, from the package index and conda-forge."""

import asyncio
import gzip
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import rattler
from isal import isal_zlib
from packaging.version import Version
from rattler.package_streaming import download_and_extract

from ferrule_tools.audit.archive import CHUNK
from ferrule_tools.audit.spool import Layout, Spool
from ferrule_tools.cache import cached
from ferrule_tools.conda import SUBDIRS
from ferrule_tools.elf import Elf, open_elf
from ferrule_tools.errors import ToolError
from ferrule_tools.package_index import IndexWheel, open_wheel, torch_wheels
from ferrule_tools.progress import step

_LIBRARY = re.compile(r"lib(torch\w*|c10\w*|shm|caffe2_nvrtc|nvfuser_codegen|gomp[-\w]*)\.so[.\d]*")
_CONDA_VARIANT = re.compile(r"cpu|cuda\d\d")
# From this release on, the index's own builds have the new string ABI on every CPU.
_ONE_STRING_ABI = Version("2.7")


@dataclass(frozen=True)
class Library:
    soname: str
    needed: list[str]
    exports: list[str]


@dataclass(frozen=True)
class Published:
    """One build of torch, and how to read its libraries."""

    version: Version
    arch: str
    source: str  # "pypi" or "conda-forge"
    file: str
    read: Callable[[], Iterator[Library]]

    def fetch(self) -> Path:
        """Its libraries' names are kept in the cache, so a new release costs only itself."""

        def make(folder: Path) -> None:
            with step(f"read {self.file}"):
                text = json.dumps([vars(library) for library in self.read()])
            (folder / "libraries.json.gz").write_bytes(gzip.compress(text.encode(), 1))

        return cached("torch-exports", self.file, make) / "libraries.json.gz"

    def libraries(self) -> list[Library]:
        listed = json.loads(gzip.decompress(self.fetch().read_bytes()))
        return [Library(**fields) for fields in listed]


def index_builds() -> list[Published]:
    """One wheel for each version and CPU. Those for other Pythons hold the same libraries."""
    builds = []
    for arch in SUBDIRS:
        wheels = [w for w in chain(*torch_wheels(arch).values()) if not w.version.local]
        newest = {w.version: w for w in wheels if not any("t" in name for name in w.pythons)}
        builds += [
            Published(version, arch, "pypi", wheel.filename, partial(_read_wheel, wheel))
            for version, wheel in newest.items()
        ]
    return builds


def conda_builds() -> list[Published]:
    """The builds that the index lacks: CPU ones, and older CUDA ones with the new string ABI."""
    builds = []
    for arch, subdir in SUBDIRS.items():
        chosen: dict[tuple[Version, bool], dict[str, rattler.RepoDataRecord]] = {}
        records = asyncio.run(_conda_records(subdir))
        for record in sorted(records, key=lambda r: (r.build_number, str(r.build))):
            version, build = Version(str(record.version)), str(record.build)
            is_cpu = build.startswith("cpu")
            if _CONDA_VARIANT.match(build) and (is_cpu or version < _ONE_STRING_ABI):
                chosen.setdefault((version, is_cpu), {})[record.name.normalized] = record
        for (version, _), packages in chosen.items():
            # From 2.1 on, `libtorch` has the C++ libraries and `pytorch` the Python bindings.
            if "pytorch" in packages and ("libtorch" in packages or version < Version("2.1")):
                file = f"{subdir}-{packages['pytorch'].file_name}"
                read = partial(_read_conda, list(packages.values()))
                builds.append(Published(version, arch, "conda-forge", file, read))
    return builds


async def _conda_records(subdir: str) -> list[rattler.RepoDataRecord]:
    channel = os.environ.get("FERRULE_CONDA_CHANNEL") or "conda-forge"
    found = await rattler.Gateway().query(
        [channel], [rattler.Subdir(subdir)], ["pytorch >=2", "libtorch >=2"], recursive=False
    )
    return [record for records in found for record in records]


def _library(elf: Elf, name: str) -> Library:
    return Library(elf.soname or name, elf.needed, list(elf.defined_names()))


def _read_conda(records: Sequence[rattler.RepoDataRecord]) -> Iterator[Library]:
    async def extract(url: str, folder: Path) -> None:
        await download_and_extract(rattler.Client(), url, folder)

    for record in records:
        with tempfile.TemporaryDirectory(prefix="ferrule-torch-") as folder:
            asyncio.run(extract(record.url, Path(folder)))
            for path in sorted(Path(folder).rglob("lib*.so*")):
                if _LIBRARY.fullmatch(path.name) and not path.is_symlink():
                    with open_elf(path) as elf:
                        yield _library(elf, path.name)


def _read_wheel(wheel: IndexWheel) -> Iterator[Library]:
    with open_wheel(wheel) as archive, tempfile.TemporaryDirectory() as scratch:
        for member in archive.infolist():
            folder, _, name = member.filename.rpartition("/")
            if folder in ("torch/lib", "torch.libs") and _LIBRARY.fullmatch(name):
                inflate = partial(_inflate, archive, member)
                spool, chunks = Spool(Path(scratch, name), member.file_size, inflate), inflate()
                first = next(chunks)
                for _ in spool.fill(Layout(first), chain([first], chunks)):
                    pass
                yield _library(Elf(spool), name)
                spool.rest()


def _inflate(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """The member's bytes. `archive.open` would use zlib, which takes three times as long."""
    packed = zipfile.ZipInfo(member.filename)
    packed.header_offset, packed.flag_bits = member.header_offset, member.flag_bits
    packed.file_size = packed.compress_size = member.compress_size
    inflater, crc = isal_zlib.decompressobj(-15), 0
    with archive.open(packed) as stream:
        while data := stream.read(CHUNK):
            chunk = inflater.decompress(data) if member.compress_type else data
            crc = isal_zlib.crc32(chunk, crc)
            yield chunk
    if crc != member.CRC:
        raise ToolError(f"{member.filename} does not match its checksum.", "Run this again.")
