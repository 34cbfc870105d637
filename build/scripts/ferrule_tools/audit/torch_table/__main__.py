"""`python -m ferrule_tools.audit.torch_table [--check]`."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from ferrule_tools.audit import torch_abi, torch_table
from ferrule_tools.audit.torch_table import Build, Export
from ferrule_tools.audit.torch_table.survey import Library, Published, conda_builds, index_builds
from ferrule_tools.errors import ToolError, without_traceback
from ferrule_tools.progress import say

_DOWNLOADS = 4


def describe(published: Published, libraries: list[Library]) -> Build:
    needed = {name for library in libraries for name in library.needed}
    linked = {n for n in needed if torch_abi.is_nvidia_library(n) or n == torch_abi.OPENMP}
    (c10,) = (library for library in libraries if library.soname == "libc10.so")
    return Build(
        published.version,
        published.arch,
        published.source,
        new_strings=any(
            map(torch_abi.has_new_strings, filter(torch_abi.is_torch_symbol, c10.exports))
        ),
        cuda=torch_abi.cuda_major(needed),
        libraries=frozenset(
            linked | {lib.soname for lib in libraries if torch_abi.is_torch_library(lib.soname)}
        ),
    )


def regenerate(published: Iterable[Published], folder: Path) -> None:
    ordered = sorted(published, key=lambda p: (p.version, p.arch, p.source, p.file))
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        list(pool.map(Published.fetch, ordered))
    builds: list[Build] = []
    in_builds: dict[str, int] = defaultdict(int)
    in_libraries: dict[str, int] = defaultdict(int)
    for number, one in enumerate(ordered):
        libraries = one.libraries()
        builds.append(describe(one, libraries))
        for bit, soname in enumerate(torch_abi.LOADS):
            for name in chain(*(lib.exports for lib in libraries if lib.soname == soname)):
                in_builds[name] |= 1 << number
                in_libraries[name] |= 1 << bit
    exports: dict[int, Export] = {}
    for name in filter(torch_table.would_list, in_builds):
        other = exports.get(key := torch_table.key_of(name), Export())
        exports[key] = Export(other.builds | in_builds[name], other.libraries | in_libraries[name])
    torch_table.write(folder, builds, exports)
    say(f"{len(exports):,} symbols of {len(builds)} builds are in {folder}")


def check(published: Iterable[Published]) -> None:
    known = {(build.version, build.arch) for build in torch_table.TABLE.builds}
    if new := [one.file for one in published if (one.version, one.arch) not in known]:
        raise ToolError(
            f"The audit's table of torch lacks {', '.join(new)}.",
            "Run `ci/nox -s torch-table`, and commit what it writes.",
        )
    say(f"The table has every release on the index, up to {torch_table.TABLE.builds[-1].version}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the table of what torch exports.")
    parser.add_argument("--check", action="store_true", help="only fail if a release is missing")
    args = parser.parse_args()
    with without_traceback():
        if args.check:
            check(index_builds())
        else:
            from_index = index_builds()
            # A version is judged by all its builds, so one of conda-forge's never stands alone.
            versions = {one.version for one in from_index}
            others = [one for one in conda_builds() if one.version in versions]
            regenerate([*from_index, *others], torch_table.FOLDER)


if __name__ == "__main__":
    main()
