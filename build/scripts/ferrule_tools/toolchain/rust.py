"""Rust: the release that the project asks for, or the pinned one."""

import re
import shlex
from pathlib import Path

from packaging.version import Version

from ferrule_tools import pins
from ferrule_tools.cache import cache_root
from ferrule_tools.conda import NoSuchPackageError, conda_environment
from ferrule_tools.config import read_toml, typed
from ferrule_tools.progress import say
from ferrule_tools.toolchain.target import Target

PROGRAMS = ("cargo", "cargo-clippy", "cargo-fmt", "clippy-driver", "rustc", "rustdoc", "rustfmt")

_RELEASE = re.compile(r"\d+\.\d+(\.\d+)?")
# Our own compilers link, so the GCC that the package would bring is 500 MB of nothing.
_GCC = ("gcc_impl*", "binutils*", "ld_impl*", "sysroot*", "kernel-headers*", "*-devel_*", "libsan*")


def install_rust(target: Target, constraint: str | None = None) -> Path:
    """The prefix of a release that fits `constraint`, such as "=1.85"; by default the pinned one.

    Raises:
        NoSuchPackageError: conda-forge has no such release for the target.
    """
    constraint = constraint or f"=={pins.tools()['rust']}"
    specs = [f"rust{constraint}"]
    if target.is_cross:
        specs.append(f"rust-std-{target.triple}{constraint}")
    return conda_environment("rust", specs, without=_GCC)


def rust_for(source: Path, project: Path, target: Target) -> Path:
    """The prefix of the Rust that the project's files ask for. Where conda-forge lacks that
    release, this says so and gives the pinned one."""
    pinned = pins.tools()["rust"]
    folders = [folder for folder in (project, *project.parents) if folder.is_relative_to(source)]
    file, channel = _toolchain_file(folders)
    wishes = []
    if _RELEASE.fullmatch(channel):
        wishes.append((f"{file} asks for Rust {channel}", [f"={channel}"]))
    elif channel != "stable":
        wishes.append((f"{file} asks for Rust {channel!r}", []))
    if (oldest := _rust_version(project, folders)) > Version(pinned):
        same_series = f">={oldest},<{oldest.major}.{oldest.minor + 1}"
        wishes.append((f"`rust-version` asks for Rust {oldest}", [same_series, f">={oldest}"]))
    for wish, constraints in wishes:
        for constraint in constraints:
            try:
                prefix = install_rust(target, constraint)
            except NoSuchPackageError:
                continue
            say(f"> {wish}, and gets it")
            return prefix
        say(f"warning: {wish}, which conda-forge does not have for {target.arch}.")
    if wishes:
        say(f"> Rust {pinned} is used instead")
    return install_rust(target)


def _toolchain_file(folders: list[Path]) -> tuple[str, str]:
    """The name and the channel of the file that rustup would obey."""
    names = ("rust-toolchain", "rust-toolchain.toml")
    for file in (folder / name for folder in folders for name in names):
        if file.is_file():
            words = file.read_text("utf-8-sig", errors="replace").split()
            if len(words) == 1 and not file.suffix:
                return file.name, words[0]
            table = typed(read_toml(file), "toolchain", dict, {}, file.name)
            return file.name, typed(table, "channel", str, "stable", file.name)
    return "", "stable"


def _rust_version(project: Path, folders: list[Path]) -> Version:
    """The newest `rust-version` of the project's crates and of the workspaces around it."""
    manifests = {*project.rglob("Cargo.toml"), *(folder / "Cargo.toml" for folder in folders)}
    stated = [
        found
        for manifest in manifests
        if manifest.is_file()
        for found in re.findall(
            r"(?m)^\s*rust-version\s*=\s*[\"'](\d+\.\d+(?:\.\d+)?)",
            manifest.read_text(errors="replace"),
        )
    ]
    return max(map(Version, stated), default=Version("1.0"))


def rustc_wrapper(source: Path, debug: bool = False) -> str:
    """Keeps this machine's paths, and the name of its registry mirror, out of panic messages."""
    cache, project = shlex.quote(str(cache_root())), shlex.quote(str(source))
    more = " -Cdebuginfo=2 -Cstrip=none" if debug else ""
    return f"""\
set -- "$@" --remap-path-prefix={cache}=ferrule --remap-path-prefix={project}=.{more}
for registry in "$CARGO_HOME"/registry/src/*; do
    set -- "$@" --remap-path-prefix="$registry"=crates
done
exec "$@"
"""
