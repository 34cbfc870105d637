"""Follows the dynamic loader's search through an installed wheel, without running anything."""

import posixpath
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ferrule_tools.audit.binary import Binary

_ORIGIN = re.compile(r"\$(?:ORIGIN|\{ORIGIN\})(?=/|$)")


@dataclass
class Load:
    """What opening `root` brings into the process."""

    root: Binary
    binaries: list[Binary] = field(default_factory=list)
    # Each library that the search does not find in the wheel, with a file that asks for it.
    outside: list[tuple[Binary, str]] = field(default_factory=list)


def from_origin(binary: Binary, entry: str) -> str | None:
    """Where a search path leads once installed, or None if it does not start at $ORIGIN."""
    if not (match := _ORIGIN.match(entry)):
        return None
    return posixpath.normpath(posixpath.dirname(binary.place) + entry[match.end() :])


def loads(binaries: Sequence[Binary]) -> list[Load]:
    """One load for each extension module and program, then for each library still unreached."""
    places = {binary.place: binary for binary in binaries}
    wanted = {name for binary in binaries for name in binary.needed}
    result, reached = [], set()
    for root in sorted(binaries, key=lambda b: (not _is_entry(b), b.basename in wanted)):
        if _is_entry(root) or root not in reached:
            result.append(_load(root, places))
            reached.update(result[-1].binaries)
    return result


def _is_entry(binary: Binary) -> bool:
    return binary.is_extension or binary.is_program


def _load(root: Binary, places: dict[str, Binary]) -> Load:
    load, seen, loaded = Load(root, [root]), {root}, {root.soname}
    queue: deque[tuple[Binary, list[str]]] = deque([(root, [])])
    while queue:
        binary, inherited = queue.popleft()
        # DT_RPATH also serves the libraries further down. DT_RUNPATH serves its own file alone,
        # and turns every DT_RPATH off for that file.
        if binary.runpath:
            search = _folders(binary, binary.runpath)
        else:
            search = inherited = list(dict.fromkeys(_folders(binary, binary.rpath) + inherited))
        for name in binary.needed:
            if name in loaded:
                continue
            paths = [from_origin(binary, name)] if "/" in name else [f"{d}/{name}" for d in search]
            found = next((places[path] for path in paths if path in places), None)
            if found is None:
                load.outside.append((binary, name))
                continue
            loaded.update((name, found.soname))
            if found not in seen:
                seen.add(found)
                load.binaries.append(found)
                queue.append((found, inherited))
    return load


def _folders(binary: Binary, entries: Iterable[str]) -> list[str]:
    return [folder for entry in entries if (folder := from_origin(binary, entry))]
