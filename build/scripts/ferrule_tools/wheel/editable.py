"""Editable installs, laid out as setuptools and maturin do.

A project's Python files are used where they are. The portable build's native code and generated
files are put beside them.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from ferrule_tools.cache import remove_tree
from ferrule_tools.progress import say, step
from ferrule_tools.toolchain.environment import EPOCH
from ferrule_tools.wheel.finish import PACKER, binaries, extract
from ferrule_tools.wheel.project import Project
from ferrule_tools.wheel.snapshot import EDITABLE_RECORD


def make_editable(wheel: Path, project: Project, out: Path) -> Path:
    """Writes the built files into the project, and makes the wheel that points at them.

    The files are listed in the project's `.ferrule-editable`, so that builds do not see them and
    the next editable install replaces them.

    Args:
        wheel: The project's finished wheel.
        project: What it was built from.
        out: The folder for the editable wheel.

    Returns:
        The editable wheel, with the same name and metadata.

    Raises:
        OSError: The project's folder cannot be written to.
    """
    record = project.folder / EDITABLE_RECORD
    with tempfile.TemporaryDirectory() as name, step("make the wheel editable") as current:
        tree = Path(name)
        extract(wheel, tree)
        (info,) = tree.glob("*.dist-info")
        tops = [top for top in sorted(tree.iterdir()) if top != info and top.suffix != ".data"]
        homes = {top: home for top in tops if (home := _home(top, project))}
        folders = sorted(set(homes.values()))
        # Modules find the wheel's own libraries by a relative path, so those go beside them.
        support = [top for top in tops if top.is_dir() and not top.name.isidentifier()]
        placed = [*homes.items(), *((top, folder) for top in support for folder in folders)]
        _remove_recorded(record, project)
        native = set(binaries(tree))
        built = {
            destination: file
            for top, folder in placed
            for file in _files(top)
            if not (destination := folder / file.relative_to(tree)).exists()
            or (file in native and not _is_same(file, destination))
        }
        names = (os.path.relpath(path, project.folder) for path in built)
        record.write_text("".join(f"{name}\n" for name in names), "utf-8")
        for destination, file in built.items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.unlink(missing_ok=True)  # A running program may have it mapped.
            shutil.copy(file, destination)
        for top in tops:
            if top in homes:
                remove_tree(top) if top.is_dir() else top.unlink()
            elif any(file.suffix == ".py" for file in _files(top)):
                say(f"  {top.name} has no folder of that name in the project, so it is a copy")
        paths = "".join(f"{folder}\n" for folder in folders)
        (tree / f"{info.name.partition('-')[0]}-editable.pth").write_text(paths, "utf-8")
        command: list[str | Path] = [sys.executable, "-I", PACKER, tree, out / wheel.name]
        current.run(command, env={"SOURCE_DATE_EPOCH": str(EPOCH)})
    return out / wheel.name


def _files(top: Path) -> list[Path]:
    return [path for path in [top, *sorted(top.rglob("*"))] if path.is_file()]


def _is_same(one: Path, other: Path) -> bool:
    return one.read_bytes() == other.read_bytes()


def _home(top: Path, project: Project) -> Path | None:
    """The folder of the project that most of the Python files in `top` were copied from."""
    tree = project.snapshot
    by_digest: dict[str, list[str]] = {}
    for name, mark in tree.files.items():
        by_digest.setdefault(mark.partition(" ")[2], []).append(f"/{name}")
    votes = Counter(
        tree.root / name.removesuffix(ending).lstrip("/")
        for file in _files(top)
        if file.suffix == ".py"
        for name in by_digest.get(hashlib.sha256(file.read_bytes()).hexdigest(), [])
        if name.endswith(ending := f"/{file.relative_to(top.parent)}")
    )

    def rank(folder: Path) -> tuple[bool, int, bool, int]:
        stale = folder.parts[-2:] == ("build", "lib")
        return not stale, votes[folder], folder.is_relative_to(project.folder), -len(folder.parts)

    return max(votes, key=rank, default=None)


def _remove_recorded(record: Path, project: Project) -> None:
    for name in record.read_text("utf-8").splitlines() if record.exists() else []:
        path = project.folder / name
        if path.parent.resolve().is_relative_to(project.snapshot.root):
            path.unlink(missing_ok=True)
