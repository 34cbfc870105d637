"""A library prefix: `include`, `lib` and `bin`, and a manifest of what a wheel must credit."""

import json
import re
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ferrule_tools.elf import MAGIC
from ferrule_tools.progress import say
from ferrule_tools.toolchain.target import Target

LIBRARY = re.compile(r"lib[\w+.-]+?\.(a|so(\.[\w.]+)?)")

_MANIFEST = "origins.json"
_CONFIG_PROGRAM = re.compile(r"(?!pkg-).+[-_]config")
_STATED_PREFIX = re.compile(r"""(?m)^prefix *= *["']?(/[^"'\s]+)""")


@dataclass
class Origin:
    """A package, folder or source that files of a prefix came from.

    Attributes:
        name: Its name in the SBOM.
        version: Its version, or "unknown".
        license: An SPDX expression.
        purl: Its package URL, or empty.
        texts: The paths of its licence texts.
        libraries: The names of its files in `lib`.
        compiled_in: Its code reaches a wheel whether or not one of those files is bundled.
    """

    name: str
    version: str
    license: str
    purl: str = ""
    texts: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    compiled_in: bool = False


def write_origins(prefix: Path, origins: Iterable[Origin]) -> None:
    """Writes the manifest, and copies the licence texts into the prefix."""
    entries = []
    for origin in origins:
        folder = prefix / "licenses" / origin.name
        folder.mkdir(parents=True)
        texts = {Path(text).name: str(shutil.copy(text, folder)) for text in origin.texts}
        entries.append({**asdict(origin), "texts": sorted(texts.values())})
    (prefix / _MANIFEST).write_text(json.dumps(entries))


def read_origins(prefix: Path) -> list[Origin]:
    """Nothing, for a prefix that did not come from `--library`."""
    manifest = prefix / _MANIFEST
    entries = json.loads(manifest.read_text()) if manifest.exists() else []
    return [Origin(**entry) for entry in entries]


def library_folders(root: Path, target: Target) -> list[Path]:
    names = ("lib", "lib64", f"lib/{target.arch}-linux-gnu")
    return [root / name for name in names if (root / name).is_dir()]


def copy_installed(root: Path, prefix: Path, target: Target) -> None:
    """Copies what a build needs of the installation at `root`, and points its paths at the copy."""
    for name in ("include", "lib/pkgconfig", "bin"):
        (prefix / name).mkdir(parents=True, exist_ok=True)
    folders = library_folders(root, target)
    trees = [root / "include", *root.glob("share/cmake"), *root.glob("share/*/cmake")]
    trees += [tree for lib in folders for tree in (lib / "cmake", *lib.glob("*/include"))]
    for tree in filter(Path.is_dir, trees):
        where = re.sub(r"^lib(64|/\w+-linux-gnu)/", "lib/", str(tree.relative_to(root)))
        shutil.copytree(tree, prefix / where, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    for folder in folders:
        for file in sorted(folder.iterdir()):
            if LIBRARY.fullmatch(file.name) and file.is_file():
                copy_library(file, prefix / "lib")
    for folder in (*folders, root / "share"):
        for file in folder.glob("pkgconfig/*.pc"):
            (prefix / "lib/pkgconfig" / file.name).write_text(_moved(file, root, prefix), "latin-1")
    for file in root.glob("bin/*"):
        if _CONFIG_PROGRAM.fullmatch(file.name) and file.is_file():
            _copy_program(file, root, prefix, target)


def copy_library(file: Path, lib: Path) -> None:
    """Each further name of one file becomes a link to it."""
    real = file.resolve()
    if not (lib / real.name).exists():
        shutil.copyfile(real, lib / real.name)
    if not (lib / file.name).exists():
        (lib / file.name).symlink_to(real.name)


def _moved(file: Path, root: Path, prefix: Path) -> str:
    text = file.read_text("latin-1")
    olds = sorted({str(root), *_STATED_PREFIX.findall(text)}, key=len, reverse=True)
    places = "|".join(map(re.escape, olds))
    text = re.sub(rf"({places})(?![\w.-])", str(prefix), text)
    return re.sub(r"(?m)^(libdir *=.*/lib)(64|/\w+-linux-gnu)\b", r"\1", text)


def _copy_program(file: Path, root: Path, prefix: Path, target: Target) -> None:
    if not file.read_bytes().startswith(MAGIC):
        text = _moved(file, root, prefix)
    elif target.is_cross:
        say(f"  {file.name} is a program for {target.arch}, so this build cannot run it")
        return
    else:
        old = re.sub(r"[^\w/]", lambda found: f"[{found[0]}]", str(root))
        edit = shlex.quote(f"s:{old}:{prefix}:g")
        text = f'#!/bin/sh\nsaid=$({shlex.quote(str(file))} "$@") || exit\n'
        text += f"printf '%s\\n' \"$said\" | sed {edit}\n"
    (prefix / "bin" / file.name).write_text(text, "latin-1")
    (prefix / "bin" / file.name).chmod(0o755)
