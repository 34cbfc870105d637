"""What is linked into a wheel besides the project's own code."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferrule_tools import pins
from ferrule_tools.progress import Step
from ferrule_tools.wheel.statics import licence_files
from ferrule_tools.wheel.workspace import Workspace


@dataclass(frozen=True)
class Component:
    name: str
    version: str
    license: str
    """An SPDX expression, or empty where the component states none."""
    purl: str = ""
    texts: list[Path] = field(default_factory=list)


def pinned(name: str, texts: list[Path] | None = None) -> Component:
    pin = pins.source(name)
    origin = re.fullmatch(r"https://github\.com/(.+)/archive/(\w+)\.tar\.gz", pin.upstream)
    purl = f"pkg:github/{origin[1]}@{origin[2]}" if origin else ""
    return Component(name, pin.version, pin.license, purl, texts or [])


def from_toolchain(space: Workspace) -> list[Component]:
    zig = space.toolchain.programs.zig.parent
    version = pins.tools()["pypi"]["ziglang"]
    return [
        pinned("libc++", [zig / "lib/libcxx/LICENSE.TXT"]),
        Component(
            "zig-compiler-rt", version, "MIT", f"pkg:pypi/ziglang@{version}", [zig / "LICENSE"]
        ),
    ]


def from_static(prefix: Path) -> list[Component]:
    """Their licence texts are in the prefix, under the name of the wheel that each came in."""
    return [Component(**entry) for entry in json.loads((prefix / "components.json").read_text())]


def from_cargo(current: Step, space: Workspace) -> list[Component]:
    """The standard library, and the crates that the project's libraries and programs link."""
    version = pins.tools()["rust"]
    texts = (Path(space.toolchain.variables["RUSTC"]).resolve().parent.parent) / "share/doc/rust"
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
    return [Component("rust-std", version, "MIT OR Apache-2.0", texts=std), *crates]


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
