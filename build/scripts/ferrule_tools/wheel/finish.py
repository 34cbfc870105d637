"""Turns a backend's wheel into the final one: stripped, retagged, the same bytes each time."""

import os
import platform
import zipfile
from contextlib import suppress
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ferrule_tools.cache import remove_tree
from ferrule_tools.elf import ElfError, Header
from ferrule_tools.progress import Step, say
from ferrule_tools.toolchain.environment import Toolchain
from ferrule_tools.toolchain.programs import Programs
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import bundle, debug_files

PACKER = Path(__file__).parent.parent / "scripts" / "pack_wheel.py"


def extract(wheel: Path, tree: Path) -> None:
    """Unpacks `wheel` into the folder `tree`, and keeps the executable bits."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = archive.extract(member, tree)
            if not member.is_dir():
                os.chmod(path, 0o755 if member.external_attr >> 16 & 0o100 else 0o644)


def binaries(tree: Path) -> list[Path]:
    """The ELF libraries and programs. Not a GPU's code, whose driver needs its symbol table."""
    found = []
    for path in sorted(path for path in tree.rglob("*") if path.is_file()):
        with path.open("rb") as file, suppress(ElfError):
            if Header(file).loadable:
                found.append(path)
    return found


def finish(
    current: Step,
    toolchain: Toolchain,
    target: Target,
    tree: Path,
    name: str,
    out: Path,
) -> Path:
    """`name` is the file name that the backend gave the wheel. Returns the new one, in `out`."""
    programs = toolchain.programs
    (info,) = tree.glob("*.dist-info")
    native = binaries(tree)
    for binary in native:
        if toolchain.setup.debug:
            debug_files.save(current, programs, binary, out)
        _tidy(current, programs, target, binary)
    *head, python, abi, platforms = name.removesuffix(".whl").split("-")
    if native or platforms != "any":
        platforms = ".".join(target.platform_tags)
        _retag(info / "WHEEL", python, abi, target)
    wheel = out / f"{'-'.join([*head, python, abi, platforms])}.whl"
    pack: list[str | Path] = [toolchain.python, "-I", PACKER, tree, wheel]
    current.run(pack, env=toolchain.variables)
    native = binaries(tree)
    if libraries := bundle.libraries_for(native, toolchain, target):
        wheel.write_bytes(bundle.repair(current, toolchain, wheel, native, libraries))
        remove_tree(tree)
        extract(wheel, tree)
        current.run(pack, env=toolchain.variables)
    return wheel


def _has_appended_data(binary: Path) -> bool:
    """A self-extracting program keeps its payload after its ELF image, and finds it by offset."""
    with binary.open("rb") as file, suppress(ELFError):
        elf = ELFFile(file)
        ends = [elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"]]
        ends += [part["p_offset"] + part["p_filesz"] for part in elf.iter_segments()]
        sections = (each for each in elf.iter_sections() if each["sh_type"] != "SHT_NOBITS")
        ends += [section["sh_offset"] + section["sh_size"] for section in sections]
        file.seek(max(ends))
        return bool(file.read().strip(b"\0"))
    return False


def _tidy(current: Step, programs: Programs, target: Target, binary: Path) -> None:
    if _has_appended_data(binary):
        say(f"  {binary.name} has data after its ELF image, so it is not stripped")
    else:
        _strip(current, programs, binary)
    # A cross build runs on this machine's Python, which names modules for its own CPU.
    ours, theirs = (f"-{arch}-linux-gnu.so" for arch in (platform.machine(), target.arch))
    binary.rename(binary.with_name(binary.name.replace(ours, theirs)))


def _strip(current: Step, programs: Programs, binary: Path) -> None:
    current.run([programs.llvm("strip"), "--strip-unneeded", binary])
    if "PATH)" in current.run([programs.llvm("readelf"), "--dynamic", binary]):
        patchelf = programs.by_name()["patchelf"]
        paths = current.run([patchelf, "--print-rpath", binary]).strip().split(":")
        portable = [path for path in paths if path.startswith(("$ORIGIN", "${ORIGIN}"))]
        if portable != paths:
            # Setting the path overwrites the old text, which removing it would leave in the file.
            current.run([patchelf, "--set-rpath", ":".join(portable), binary])
        if not portable:
            current.run([patchelf, "--remove-rpath", binary])


def _retag(wheel_file: Path, python: str, abi: str, target: Target) -> None:
    lines = [line for line in wheel_file.read_text().splitlines() if line and line[:4] != "Tag:"]
    lines += [
        f"Tag: {interpreter}-{one_abi}-{tag}"
        for interpreter in python.split(".")
        for one_abi in abi.split(".")
        for tag in target.platform_tags
    ]
    wheel_file.write_text("\n".join(lines) + "\n")
