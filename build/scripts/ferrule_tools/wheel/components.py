"""What is linked into a wheel besides the project's own code."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ferrule_tools import pins
from ferrule_tools.conda import Package, installed_packages
from ferrule_tools.libraries.prefix import read_origins
from ferrule_tools.progress import Step
from ferrule_tools.toolchain.gcc import SHARED_RUNTIMES
from ferrule_tools.toolchain.sysroot import install_libgcc
from ferrule_tools.wheel.bundle import libraries_for
from ferrule_tools.wheel.statics import licence_files
from ferrule_tools.wheel.workspace import Workspace

_GCC_LICENCE = "GPL-3.0-or-later WITH GCC-exception-3.1"
_CPU_DETECTION = re.compile(rb"__cpu_indicator_init|__init_cpu_features")


@dataclass(frozen=True)
class Component:
    """Third-party code in a wheel, with its licence's `texts`."""

    name: str
    version: str
    license: str
    """An SPDX expression, or empty where the component states none."""
    purl: str = ""
    texts: list[Path] = field(default_factory=list)


def pinned(name: str, texts: list[Path] | None = None) -> Component:
    """The component for the pinned source `name`, with these licence `texts`."""
    pin = pins.source(name)
    origin = re.fullmatch(r"https://github\.com/(.+)/archive/(\w+)\.tar\.gz", pin.upstream)
    purl = f"pkg:github/{origin[1]}@{origin[2]}" if origin else ""
    return Component(name, pin.version, pin.license, purl, texts or [])


def from_conda(package: Package) -> Component:
    return Component(
        package.name, package.version, package.spdx, package.purl, package.licence_texts
    )


def from_libraries(space: Workspace, binaries: list[Path]) -> list[Component]:
    """What came from `--library`, and is compiled in or will be bundled."""
    bundled = libraries_for(binaries, space.toolchain, space.job.target)
    return [
        Component(each.name, each.version, each.license, each.purl, list(map(Path, each.texts)))
        for prefix in space.job.setup.prefixes
        for each in read_origins(prefix)
        if each.compiled_in or any(prefix / "lib" / name in bundled for name in each.libraries)
    ]


def from_toolchain(space: Workspace, binaries: list[Path]) -> list[Component]:
    """The compiler's runtime libraries: the static ones, and those that will be bundled."""
    if prefix := space.toolchain.compiler.prefix:
        return _from_gcc(space, prefix, binaries)
    zig = space.toolchain.programs.zig.parent
    version = pins.tools()["pypi"]["ziglang"]
    parts = [
        pinned("libc++", [zig / "lib/libcxx/LICENSE.TXT"]),
        Component(
            "zig-compiler-rt", version, "MIT", f"pkg:pypi/ziglang@{version}", [zig / "LICENSE"]
        ),
    ]
    if any(_CPU_DETECTION.search(binary.read_bytes()) for binary in binaries):
        parts += map(from_conda, installed_packages(install_libgcc(space.job.target)))
    return parts


def _from_gcc(space: Workspace, prefix: Path, binaries: list[Path]) -> list[Component]:
    packages = installed_packages(prefix)
    (compiler,) = (each for each in packages if each.name.startswith("gcc_impl"))
    exception = prefix / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"
    parts = [Component("gcc-runtime", compiler.version, _GCC_LICENCE, texts=[exception])]
    # GCC's packages lack the texts of the GNU licences, and those of binutils have them.
    gnu = next(p for p in packages if p.name.startswith("binutils_impl")).licence_texts[0].parent
    for library in libraries_for(binaries, space.toolchain, space.job.target):
        if library.name in SHARED_RUNTIMES:
            name = library.name.partition(".")[0]
            # A cross compiler's own packages hold the target's libraries.
            real = f"/{library.name}."
            owner = next(each for each in packages if any(real in file for file in each.files))
            license, files = _GCC_LICENCE, [exception, gnu / "COPYING3"]
            if name == "libquadmath":
                license, files = "LGPL-2.1-or-later", [gnu / "COPYING3.LIB", gnu / "COPYING3"]
            parts.append(replace(from_conda(owner), name=name, license=license, texts=files))
    return parts


def from_static(prefix: Path) -> list[Component]:
    """Their licence texts are in the prefix, under the name of the wheel that each came in."""
    return [Component(**entry) for entry in json.loads((prefix / "components.json").read_text())]


def from_cargo(current: Step, space: Workspace) -> list[Component]:
    """The standard library, and the crates that the project's libraries and programs link."""
    prefix = Path(space.toolchain.variables["RUSTC"]).resolve().parent.parent
    version = next(each.version for each in installed_packages(prefix) if each.name == "rust")
    texts = prefix / "share/doc/rust"
    std = [
        texts / "COPYRIGHT-library.html",
        *(texts / "licenses" / f"{name}.txt" for name in ("MIT", "Apache-2.0")),
    ]
    command = [
        "cargo",
        "metadata",
        "--format-version=1",
        "--filter-platform",
        space.job.target.triple,
    ]
    output = space.run(current, command)
    metadata = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    crates = [
        Component(
            crate["name"],
            crate["version"],
            (crate["license"] or "").replace("/", " OR "),
            f"pkg:cargo/{crate['name']}@{crate['version']}",
            licence_files(Path(crate["manifest_path"]).parent),
        )
        for crate in _linked(metadata)
        if crate["id"] not in metadata["workspace_members"]
    ]
    return [
        Component(
            "rust-std", version, "MIT OR Apache-2.0", texts=[text for text in std if text.exists()]
        ),
        *crates,
    ]


def _linked(metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
    packages = {package["id"]: package for package in metadata["packages"]}
    edges = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}

    def kinds(package: str) -> set[str]:
        return {kind for target in packages[package]["targets"] for kind in target["kind"]}

    waiting = [each for each in metadata["workspace_members"] if kinds(each) & {"cdylib", "bin"}]
    seen = set()
    while waiting:
        package = waiting.pop()
        if package not in seen and "proc-macro" not in kinds(package):
            seen.add(package)
            yield packages[package]
            # A dependency with no kind is a normal one: not for build scripts, nor for tests.
            waiting += [
                d["pkg"] for d in edges[package] if any(not k["kind"] for k in d["dep_kinds"])
            ]
