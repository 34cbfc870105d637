"""The pinned Rust."""

import shlex
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cache_root
from ferrule_tools.conda import conda_environment
from ferrule_tools.toolchain.target import Target

PROGRAMS = ("cargo", "cargo-clippy", "cargo-fmt", "clippy-driver", "rustc", "rustdoc", "rustfmt")


def install_rust(target: Target) -> Path:
    version = pins.tools()["rust"]
    specs = [f"rust=={version}"]
    if target.is_cross:
        specs.append(f"rust-std-{target.triple}=={version}")
    # zig links, so the GCC that the package would bring is 500 MB of nothing.
    gcc = (
        "gcc_impl*",
        "binutils*",
        "ld_impl*",
        "sysroot*",
        "kernel-headers*",
        "*-devel_*",
        "libsan*",
    )
    return conda_environment("rust", specs, without=gcc)


def rustc_wrapper(source: Path) -> str:
    """Keeps this machine's paths, and the name of its registry mirror, out of panic messages."""
    cache, project = shlex.quote(str(cache_root())), shlex.quote(str(source))
    return f"""\
set -- "$@" --remap-path-prefix={cache}=ferrule --remap-path-prefix={project}=.
for registry in "$CARGO_HOME"/registry/src/*; do
    set -- "$@" --remap-path-prefix="$registry"=crates
done
exec "$@"
"""
