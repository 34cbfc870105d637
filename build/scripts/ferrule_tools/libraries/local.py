"""Libraries that the user has built: an installed prefix, an archive of one, or a single file."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ferrule_tools.cache import digest, file_digest
from ferrule_tools.errors import UsageError
from ferrule_tools.libraries.linkage import choose_linkage, name_of
from ferrule_tools.libraries.prefix import (
    LIBRARY,
    Origin,
    copy_installed,
    copy_library,
    library_folders,
    write_origins,
)
from ferrule_tools.progress import Step, say
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel.statics import licence_files

_READ = ("include/**/*", "lib*/**/*", "bin/*config", "share/pkgconfig/*", "share/**/cmake/**/*")


def is_prefix(folder: Path, target: Target) -> bool:
    libraries = (file for lib in library_folders(folder, target) for file in lib.iterdir())
    return (folder / "include").is_dir() or any(LIBRARY.fullmatch(f.name) for f in libraries)


def check_prefix(folder: Path, target: Target) -> None:
    if not is_prefix(folder, target):
        raise UsageError(
            f"{folder}, in `library`, has no include folder and no library in lib.",
            "Name the folder that `make install` filled: the one with include/ and lib/ in it.",
        )
    if (folder / "include/features.h").exists():
        raise UsageError(
            f"{folder}, in `library`, is a whole system, with a glibc of its own.",
            "Name a conda-forge package, or a prefix that holds only the library.",
        )


def contents_digest(path: Path) -> str:
    """Covers all that `fill` reads."""
    if path.is_file():
        files = [path, *_headers_beside(path), *_licences_beside(path)]
    else:
        files = [*(file for glob in _READ for file in path.glob(glob)), *_licences(path)]
    return digest(sorted((str(file), file_digest(file)) for file in files if file.is_file()))


def fill(
    current: Step,
    prefix: Path,
    path: Path,
    target: Target,
    others: Sequence[Path],
    origin: Origin | None = None,
) -> None:
    """Makes `prefix` from the installation, or the one library file, at `path`."""
    if path.is_dir():
        copy_installed(path, prefix, target)
    else:
        _copy_file(path, prefix)
    files = sorted(file.name for file in (prefix / "lib").iterdir() if file.is_file())
    choose_linkage(current, prefix, files, target, others)
    origin = origin or _describe(path, prefix)
    if not origin.texts:
        say(f"warning: {origin.name} has no licence file, so the wheel will hold none for it.")
    write_origins(prefix, [replace(origin, libraries=files, compiled_in=True)])


def _copy_file(file: Path, prefix: Path) -> None:
    for folder in ("include", "lib"):
        (prefix / folder).mkdir()
    names = file.parent.glob(f"lib{name_of(file.name)}.so*") if file.suffix != ".a" else [file]
    for each in sorted(names):
        copy_library(each, prefix / "lib")
    if file.suffix != ".a" and not (link := prefix / f"lib/lib{name_of(file.name)}.so").exists():
        link.symlink_to(file.name)
    for header, name in _headers_beside(file).items():
        (prefix / "include" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(header, prefix / "include" / name)


def _headers_beside(file: Path) -> dict[Path, Path]:
    """Each with its name in `#include`."""
    for folder in (file.parent / "include", file.parent.parent / "include"):
        if folder.is_dir() and not (folder / "features.h").exists():
            return {p: p.relative_to(folder) for p in folder.rglob("*") if p.is_file()}
    return {header: Path(header.name) for header in file.parent.glob("*.h*")}


def _licences(root: Path) -> list[Path]:
    folders = [root, *root.glob("share/licenses/*/"), *root.glob("share/doc/*/")]
    return [file for folder in folders if folder.is_dir() for file in licence_files(folder)]


def _licences_beside(file: Path) -> list[Path]:
    in_prefix = file.parent.name.startswith("lib")
    return _licences(file.parent) or (_licences(file.parent.parent) if in_prefix else [])


def _describe(path: Path, prefix: Path) -> Origin:
    """By its pkg-config file if it has just one, or else by its first library."""
    descriptions = list(prefix.glob("lib/pkgconfig/*.pc"))
    libraries = sorted(f"lib{name_of(file.name)}" for file in prefix.glob("lib/lib*"))
    name, version = re.sub(r"[^\w.-]+", "-", [*libraries, path.name][0]), "unknown"
    if len(descriptions) == 1:
        stated = re.search(r"(?m)^Version: *([\w.+~-]+)", descriptions[0].read_text("latin-1"))
        name, version = descriptions[0].stem, stated[1] if stated else version
    texts = _licences(path) if path.is_dir() else _licences_beside(path)
    license = f"LicenseRef-{re.sub(r'[^A-Za-z0-9.]+', '-', name)}"
    return Origin(name, version, license, texts=list(map(str, texts)))
