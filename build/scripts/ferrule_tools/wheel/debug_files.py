"""Debug files: what stripping takes out of a wheel's binaries, filed by build id."""

import re
import shutil
from pathlib import Path

from ferrule_tools.progress import Step, say
from ferrule_tools.toolchain.programs import Programs

_FOLDER = "debug"


def save(current: Step, programs: Programs, binary: Path, out: Path) -> None:
    """Writes the debug file of `binary` where `deliver` finds it for a wheel in `out`."""
    listing = current.run([programs.llvm("readelf"), "--notes", "--sections", binary])
    build_id = re.search(r"Build ID: (\w\w)(\w+)", listing)
    if not build_id or ".debug_info" not in listing:
        say(f"  {binary.name} has no debug file: it is prebuilt, or the project stripped it")
        return
    file = out / _FOLDER / ".build-id" / build_id[1] / f"{build_id[2]}.debug"
    file.parent.mkdir(parents=True, exist_ok=True)
    current.run([programs.llvm("objcopy"), "--only-keep-debug", binary, file])
    file.chmod(0o644)


def gather(built: Path, out: Path) -> None:
    """Adds the debug files of the wheel `built`, if it has any, to those of a wheel in `out`."""
    if (built.parent / _FOLDER).is_dir():
        shutil.copytree(built.parent / _FOLDER, out / _FOLDER, dirs_exist_ok=True)


def folder_of(delivered: Path) -> Path:
    return delivered.with_suffix(".debug")


def deliver(built: Path, delivered: Path) -> Path | None:
    """Copies the debug files of the wheel `built`, if it has any, beside its copy `delivered`."""
    if not (built.parent / _FOLDER).is_dir():
        return None
    folder = folder_of(delivered)
    shutil.copytree(built.parent / _FOLDER, folder, dirs_exist_ok=True)
    say(f"> the debug files are in {folder}")
    return folder
