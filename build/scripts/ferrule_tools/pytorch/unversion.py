"""Frees a library's imports from the symbol versions of libraries that it will no longer name.

patchelf can clear a symbol's version, but leaves the record that the version is needed, and the
loader stops at a record whose library is not loaded.
"""

import struct
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

_UNVERSIONED = 1
_SH_INFO_OFFSET = 44
_DT_CHECKSUM = 0x6FFFFDF8  # the loader ignores it


def unversion(path: Path, libraries: Collection[str]) -> None:
    """Edits the 64-bit, little-endian library at `path` in place."""
    with path.open("r+b") as file:
        elf = ELFFile(file)
        number = elf.get_section_index(".gnu.version_r")
        if number is None:
            return
        needs: Any = elf.get_section(number)
        versions: Any = elf.get_section_by_name(".gnu.version")
        dynamic: Any = elf.get_section_by_name(".dynamic")
        kept, dropped, offset = [], set(), 0
        for need, names in needs.iter_versions():
            if need.name in libraries:
                dropped |= {name["vna_other"] for name in names}
            else:
                kept.append((offset, need))
            offset += need["vn_next"]
        if not dropped:
            return
        edits: list[tuple[int, bytes]] = [
            (versions["sh_offset"] + 2 * index, struct.pack("<H", _UNVERSIONED))
            for index, (version,) in enumerate(struct.iter_unpack("<H", versions.data()))
            if version in dropped
        ]
        # The chain must start where the section does, so the first record that stays moves there.
        places = [0, *(at for at, _ in kept[1:])]
        steps = [*(after - place for place, after in pairwise(places)), 0]
        for (at, need), place, to_next in zip(kept, places, steps, strict=False):
            fields = (need["vn_cnt"], need["vn_file"], need["vn_aux"] + at - place, to_next)
            edits.append((needs["sh_offset"] + place, struct.pack("<HHIII", 1, *fields)))
        header = elf["e_shoff"] + number * elf["e_shentsize"]
        edits.append((header + _SH_INFO_OFFSET, struct.pack("<I", len(kept))))
        for index, tag in enumerate(dynamic.iter_tags()):
            at = dynamic["sh_offset"] + 16 * index
            if kept and tag["d_tag"] == "DT_VERNEEDNUM":
                edits.append((at + 8, struct.pack("<Q", len(kept))))
            elif not kept and tag["d_tag"] in ("DT_VERNEED", "DT_VERNEEDNUM", "DT_VERSYM"):
                edits.append((at, struct.pack("<Q", _DT_CHECKSUM)))
        for at, data in edits:
            file.seek(at)
            file.write(data)
