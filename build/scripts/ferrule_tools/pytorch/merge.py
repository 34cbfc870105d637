"""Packs the builds for several releases of torch into one wheel.

What the builds share stays where it is. What depends on the release moves to
`<name>.torch/<release>/`, and a selector takes its place.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.audit.torch_manifest import MANIFEST
from ferrule_tools.cache import digest
from ferrule_tools.elf import open_elf
from ferrule_tools.errors import ToolError
from ferrule_tools.pytorch.install import Torch
from ferrule_tools.pytorch.libraries import Library, loosen, patchelf, read_library
from ferrule_tools.pytorch.metadata import join_metadata
from ferrule_tools.pytorch.releases import Served, specifier
from ferrule_tools.pytorch.selector import Choice, choosing_module, link_selector
from ferrule_tools.pytorch.stand_ins import Tools, link_stand_in
from ferrule_tools.wheel.finish import PACKER, binaries, extract

# The folder of what is installed outside site-packages. Its real name holds the version.
_DATA = "outside.data"
_ORIGIN = re.compile(r"\$ORIGIN|\$\{ORIGIN\}")


@dataclass(frozen=True)
class Build:
    """The project's wheel for one release.

    Attributes:
        wheel: As the project's backend and the toolchain made it.
        torch: What it was linked against.
        served: The versions of torch that it works beside.
        cuda: The release of CUDA that it was built with.
        nvidia: That toolkit's shared libraries, by the name under which each is needed.
    """

    wheel: Path
    torch: Torch
    served: Served
    cuda: str | None
    nvidia: Mapping[str, Path]


class _Tree:
    """A build, unpacked. Its files are named by their paths in the wheel."""

    def __init__(self, build: Build, folder: Path) -> None:
        self.build, self.folder, self.release = build, folder, build.served.release
        extract(build.wheel, folder)
        (self.info,) = folder.glob("*.dist-info")
        for data in folder.glob("*.data"):
            for part in [data / name for name in ("purelib", "platlib") if (data / name).exists()]:
                shutil.copytree(part, folder, dirs_exist_ok=True)
                shutil.rmtree(part)
            data.rename(folder / _DATA)
        self.libraries = {
            path.relative_to(folder): read_library(path, build.torch, build.nvidia)
            for path in binaries(folder)
        }

    def files(self) -> set[Path]:
        paths = (path for path in self.folder.rglob("*") if not path.is_relative_to(self.info))
        return {path.relative_to(self.folder) for path in paths if path.is_file()}

    def needs_of(self, name: Path) -> dict[str, Path]:
        """The wheel's own libraries that one of them names, the nearest where two have a name."""
        nearest_last = sorted(
            self.libraries, key=lambda other: len(os.path.commonpath([other, name]))
        )
        by_name = {other.name: other for other in nearest_last}
        return {n: by_name[n] for n in self.libraries[name].needed if n in by_name}

    def loaded_with(self, name: Path) -> list[Library]:
        names = [name]
        for each in names:
            names += [other for other in self.needs_of(each).values() if other not in names]
        return [self.libraries[each] for each in names]


def merge(tools: Tools, builds: Sequence[Build], python: Path, out: Path) -> Path:
    """Writes the one wheel to `out`. `builds` are oldest first, and only the last may be stable.

    Raises:
        ToolError: The builds differ in a file that no selector can stand for.
    """
    trees = [_Tree(build, tools.scratch / build.served.release) for build in builds]
    first = trees[0]
    package, _, *tags = first.build.wheel.name.split("-")
    infos = {tree.release: tree.info for tree in trees}
    version = join_metadata(infos, specifier([build.served for build in builds]))
    stem = f"{package}-{version}"
    manifest = _Merger(tools, package, trees).merge()
    (first.info / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    first.info.rename(first.folder / f"{stem}.dist-info")
    if (first.folder / _DATA).exists():
        (first.folder / _DATA).rename(first.folder / f"{stem}.data")
    wheel = out / "-".join([stem, *tags])
    tools.run([python, "-I", PACKER, first.folder, wheel])
    return wheel


class _Merger:
    """Gathers everything in the first tree."""

    def __init__(self, tools: Tools, package: str, trees: Sequence[_Tree]) -> None:
        self.tools, self.package, self.trees = tools, package, trees
        self.root = trees[0].folder

    def merge(self) -> dict[str, object]:
        """Returns the manifest."""
        differing = self._differing()
        selected = self._selected(differing)
        modules = {name for name in differing - selected if name.suffix == ".py"}
        for name in sorted(differing | selected):
            if name not in selected | modules or name.parts[0] == _DATA:
                raise self._refusal(name)
        for tree in self.trees:
            for library in tree.libraries.values():
                loosen(self.tools, library)
        choices = [self._move_libraries(tree, selected) for tree in self.trees]
        for name in sorted(selected):
            self._add_selector(name, [each[name] for each in choices])
        for name in sorted(modules):
            self._add_module(name)
        return {
            "version": 1,
            "abi": "stable" if self.trees[0].build.served.stable else "c++",
            "builds": [
                _manifest_entry(tree.build, each)
                for tree, each in zip(self.trees, choices, strict=True)
            ],
        }

    def _differing(self) -> set[Path]:
        first, *others = self.trees
        files = first.files()
        for other in others:
            if alone := sorted(files ^ other.files()):
                has, lacks = (first, other) if alone[0] in files else (other, first)
                raise ToolError(
                    f"{alone[0]} is in the build for torch {has.release}, and not in that for "
                    f"{lacks.release}.",
                    "Make each release build the same files, or build a wheel for each.",
                )
        return {
            name
            for name in files
            for other in others
            if not filecmp.cmp(first.folder / name, other.folder / name, shallow=False)
        }

    def _selected(self, differing: set[Path]) -> set[Path]:
        """The libraries that get a selector."""

        def needs_one(tree: _Tree, library: Library) -> bool:
            # A selector also imports torch, which a library that only uses OpenMP would not expect.
            return (
                library.path.relative_to(tree.folder) in differing
                or bool(library.cuda_imports)
                or (library.uses_torch and not self.trees[0].build.served.stable)
                or (library.uses_openmp and not library.uses_torch)
            )

        return {
            name
            for tree in self.trees
            for name in tree.libraries
            if any(needs_one(tree, library) for library in tree.loaded_with(name))
        }

    def _refusal(self, name: Path) -> ToolError:
        releases = " and ".join(tree.release for tree in self.trees)
        return ToolError(
            f"{name} depends on the release of torch ({releases}), and only a library or a Python "
            "module in site-packages can be chosen when it is loaded.",
            "Make it the same for each release, or leave it out of the wheel.",
        )

    def _home(self, tree: _Tree) -> Path:
        return Path(f"{self.package}.torch", tree.release)

    def _move_libraries(self, tree: _Tree, selected: set[Path]) -> dict[Path, Choice]:
        # The loader takes two libraries of one name for the same, even from different packages.
        moved = {
            name: self._home(tree)
            / f"{name.name.partition('.')[0]}-{digest(self.package, name)[:8]}.so"
            for name in sorted(selected)
        }
        for name, path in moved.items():
            with open_elf(tree.folder / name) as elf:
                if elf.interpreter():
                    raise self._refusal(name)
                old_paths = [*elf.rpath, *elf.runpath]
            renamed = {
                n: moved[each].name for n, each in tree.needs_of(name).items() if each in moved
            }
            back = f"$ORIGIN/{os.path.relpath(name.parent, path.parent)}"
            search = ["$ORIGIN"] * bool(renamed) + [_ORIGIN.sub(back, each) for each in old_paths]
            os.renames(tree.folder / name, self.root / path)
            patchelf(
                self.tools,
                self.root / path,
                ["--set-soname", path.name],
                *(["--replace-needed", old, new] for old, new in renamed.items()),
                *([["--force-rpath", "--set-rpath", ":".join(search)]] if search else []),
            )
        return {name: self._choice(tree, name, path) for name, path in moved.items()}

    def _choice(self, tree: _Tree, name: Path, path: Path) -> Choice:
        libraries, build = tree.loaded_with(name), tree.build
        symbols = {symbol for library in libraries for symbol in library.cuda_imports}
        if not symbols:
            return Choice(build.served, path)
        other = path.with_name(f"{path.stem}-without-cuda.so")
        options = ["-Wl,-rpath,$ORIGIN,--no-as-needed", str(self.root / path)]
        output = self.root / other
        link_stand_in(self.tools, dict.fromkeys(symbols), output, quiet=False, options=options)
        # The link adds the compiler's own folder to the search path.
        patchelf(self.tools, output, ["--set-rpath", "$ORIGIN"])
        # The C++ ABI passes CUDA's own structures, which change with its major version.
        major = int(build.cuda.partition(".")[0]) if build.cuda and not build.served.stable else 0
        needs = sorted({each for library in libraries for each in library.nvidia})
        return Choice(build.served, path, other, major, needs)

    def _add_selector(self, name: Path, choices: Sequence[Choice]) -> None:
        # C++ names are forwarded only if a library imports them without naming this one.
        imported = {s for tree in self.trees for x in tree.libraries.values() for s in x.imports}
        functions = {
            symbol
            for tree in self.trees
            for symbol in tree.libraries[name].exports
            if not symbol.startswith("_Z") or symbol in imported
        } - {"_init", "_fini", "_end", "_edata", "__bss_start"}
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        link_selector(self.tools, self.package, name, choices, functions, self.root / name)

    def _add_module(self, name: Path) -> None:
        choices = [Choice(tree.build.served, self._home(tree) / name) for tree in self.trees]
        for tree, choice in zip(self.trees, choices, strict=True):
            (self.root / choice.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tree.folder / name, self.root / choice.path)
        (self.root / name).write_text(choosing_module(self.package, name, choices))


def _manifest_entry(build: Build, choices: Mapping[Path, Choice]) -> dict[str, object]:
    return {
        "release": build.served.release,
        "torch": str(build.served.version),
        "abi": "stable" if build.served.stable else "c++",
        "cuda": build.cuda,
        "libraries": [
            {
                "selector": str(name),
                "library": str(choice.path),
                "without_cuda": choice.without_cuda and str(choice.without_cuda),
            }
            for name, choice in choices.items()
        ],
    }
