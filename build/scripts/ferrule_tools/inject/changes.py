"""Turns a plan into renames: whole folders where it can, so a package appears in one step."""

import configparser
import filecmp
import json
import os
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.audit.archive import in_data
from ferrule_tools.cache import file_digest
from ferrule_tools.errors import ToolError
from ferrule_tools.inject.package import INSTALLER, RECEIPT, Wheel
from ferrule_tools.inject.resolve import Plan
from ferrule_tools.inject.stored import Receipt, encode
from ferrule_tools.inject.target import Target


@dataclass(frozen=True)
class Changes:
    """The files that one injection removes from a target and adds to it."""

    remove: list[Path]
    add: list[tuple[Path, Path]]  # where each is staged, and where it goes
    staged: Path  # the folder that holds all of those, and mirrors the root


def prepare(plan: Plan, target: Target, stage: Path) -> Changes:
    """Unpacks the wheels under `stage`, and writes nothing else."""
    empty_before = sorted(plan.empty_before | set(_empty_folders(plan, target)))
    merged = stage / "0"  # each wheel's folder mirrors the root
    for number, wheel in enumerate(plan.install):
        receipt = Receipt(wheel.digest, empty_before, sorted(plan.made))
        _unpack(wheel, target, stage / str(number), receipt, wheel.name in plan.requested)
        if number:
            _merge(stage / str(number), merged, wheel)
    spared = {Path(os.path.normpath(target.site / folder)) for folder in empty_before}
    spared |= {target.site, *target.site.parents, target.scheme["platlib"]}
    old = {path for package in plan.remove for path in package.files if target.holds(path)}
    old -= _shared(old, plan)
    remove = _gathered({*old, *_bytecode(old)}, spared, [p.info for p in plan.remove], target)
    add = list(_placements(merged, Path("/"), remove, target)) if plan.install else []
    add = _without_shared(add, remove, plan)
    # Metadata leaves first and arrives last, so pip never lists a package that is half there.
    return Changes(
        remove=sorted(remove, key=lambda path: (path.suffix != ".dist-info", path)),
        add=sorted(add, key=lambda move: (move[1].suffix == ".dist-info", move[1])),
        staged=merged,
    )


def _unpack(wheel: Wheel, target: Target, stage: Path, receipt: Receipt, requested: bool) -> None:
    # Slow to import, and of no use to a run that changes nothing.
    import installer
    from installer.exceptions import InstallerError
    from installer.sources import WheelFile

    from ferrule_tools.inject.scripts import Destination

    scheme = {key: str(path) for key, path in target.scheme.items()}
    scheme["headers"] += f"/{wheel.name}"
    destination = Destination(scheme, target.shebang, "posix", destdir=str(stage))
    metadata = {"INSTALLER": f"{INSTALLER}\n".encode(), RECEIPT: encode(receipt)}
    if requested:
        metadata["REQUESTED"] = b""
    if not wheel.from_index:
        metadata["direct_url.json"] = _origin(wheel.path)
    try:
        with WheelFile.open(wheel.path) as source, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about bytecode in the wheel, which is left out
            installer.install(source, destination, metadata)
    except (FileExistsError, NotADirectoryError) as error:
        raise ToolError(
            f"{wheel.path.name} has a file twice: {str(error).replace(str(stage), '')}.",
            "Build the wheel again.",
        ) from None
    except (InstallerError, ValueError, AssertionError, configparser.Error, zipfile.error) as error:
        why = str(error.args[-1]) if error.args else "its entry points are malformed"
        raise ToolError(
            f"{wheel.path.name} cannot be installed: {why}", "Build the wheel again."
        ) from None
    # A wheel that was packed on Windows has no modes.
    scripts = stage / target.scheme["scripts"].relative_to("/")
    for key, script in map(in_data, wheel.record):
        if key == "scripts" and (path := scripts / script).is_file():
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)


def _origin(wheel: Path) -> bytes:
    """PEP 610's record, by which `pip freeze` names the file and not a release on the index."""
    sha256 = file_digest(wheel)
    archive = {"hash": f"sha256={sha256}", "hashes": {"sha256": sha256}}
    return json.dumps({"url": wheel.resolve().as_uri(), "archive_info": archive}).encode()


def _merge(source: Path, merged: Path, wheel: Wheel) -> None:
    for path in list(source.iterdir()):
        other = merged / path.name
        if not other.exists():
            path.rename(other)
        elif path.is_dir() and other.is_dir():
            _merge(path, other, wheel)
        elif not _identical(path, other):
            raise ToolError(
                f"Conflict: {wheel.path.name} and another of the wheels have different files "
                f"named {source.name}/{path.name}.",
                "Nothing was changed. Leave one of them out.",
            )


def _identical(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _shared(paths: set[Path], plan: Plan) -> set[Path]:
    """Those that a package which stays also owns, as NVIDIA's all own nvidia/__init__.py."""
    shared: set[Path] = set()
    staying = [package for package in plan.neighbours if paths and package not in plan.remove]
    for site in {package.info.parent for package in staying}:
        places = {os.path.relpath(path, site): path for path in paths}
        names = set(places)
        for package in staying:
            if package.info.parent == site:
                shared.update(places[name] for name in package.claims(names))
    return shared


def _without_shared(
    moves: list[tuple[Path, Path]], leaving: set[Path], plan: Plan
) -> list[tuple[Path, Path]]:
    """A place may be taken only by the same bytes, which another package owns."""
    taken = {path: new for new, path in moves if path not in leaving and os.path.lexists(path)}
    shared = _shared(set(taken), plan)
    for path, new in taken.items():
        if path not in shared or not _identical(new, path):
            raise ToolError(
                f"Conflict: {path} already exists, and no earlier injection of this wheel made it.",
                "Nothing was changed. Remove what owns that file, or use --target DIR.",
            )
    return [(new, path) for new, path in moves if path not in taken]


def _empty_folders(plan: Plan, target: Target) -> Iterator[str]:
    """The empty folders that the wheels are about to write into."""
    folders = set(target.scheme.values())
    for name in {os.path.dirname(file) for wheel in plan.install for file in wheel.record}:
        key, rest = in_data(name)
        folders.add(target.scheme[key] / rest if key in target.scheme else target.site / name)
    for folder in folders.union(*(path.parents for path in folders)) - {target.site}:
        if folder.is_dir() and target.holds(folder) and not any(folder.iterdir()):
            yield os.path.relpath(folder, target.site)


def _bytecode(files: Iterable[Path]) -> Iterator[Path]:
    sources = {path for path in files if path.suffix == ".py"}
    for folder in {path.parent for path in sources}:
        for cached in folder.glob("__pycache__/*"):
            if folder / f"{cached.name.partition('.')[0]}.py" in sources:
                yield cached


def _gathered(files: set[Path], spared: set[Path], whole: list[Path], target: Target) -> set[Path]:
    """`files` and `whole`, with each folder that they would leave empty in their place."""
    going = {path for path in files if path.is_symlink() or path.is_file()} | set(whole)
    folders = {above for path in files for above in path.parents if target.holds(above)} - spared
    folders |= {folder / "__pycache__" for folder in folders}
    for folder in sorted(folders, key=lambda path: -len(path.parts)):
        if folder.is_dir() and not folder.is_symlink() and set(folder.iterdir()) <= going:
            going.add(folder)
    return {path for path in going if going.isdisjoint(path.parents)}


def _placements(
    staged: Path, place: Path, leaving: set[Path], target: Target
) -> Iterator[tuple[Path, Path]]:
    for source in staged.iterdir():
        path = place / source.name
        if path in leaving or not os.path.lexists(path):
            if not (target.holds(path) or target.site.is_relative_to(path)):
                raise ToolError(
                    f"{path} is outside {target.name}'s folders, through a symbolic link.",
                    "Remove the link, or use --target DIR.",
                )
            yield source, path
        elif source.is_dir() and path.is_dir():
            yield from _placements(source, path, leaving, target)
        else:
            yield source, path
