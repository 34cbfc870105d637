"""The pinned Rust, set up to follow the user's registries but not their build settings."""

import os
import shlex
from pathlib import Path
from typing import Any

import tomli_w

from ferrule_tools import pins
from ferrule_tools.cache import cache_root, cached, digest
from ferrule_tools.conda import conda_environment
from ferrule_tools.config import read_toml
from ferrule_tools.toolchain.target import Target

PROGRAMS = ("cargo", "cargo-clippy", "cargo-fmt", "clippy-driver", "rustc", "rustdoc", "rustfmt")

_NETWORK_TABLES = ("credential-alias", "http", "net", "registries", "registry", "source")
_NETWORK_VARIABLES = ("CARGO_HTTP_", "CARGO_NET_", "CARGO_REGISTRIES_", "CARGO_REGISTRY_")
_RELEASE_DEFAULTS = {
    "codegen-units": 16,
    "debug": False,
    "debug-assertions": False,
    "lto": False,
    "opt-level": 3,
    "overflow-checks": False,
    "panic": "unwind",
    "rpath": False,
    "strip": False,
}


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


def cargo_variables(project: Path) -> dict[str, str]:
    """cargo also reads `.cargo/config.toml` in every folder above the project, such as the user's
    home. Variables outrank those files, so these restate what the project itself asks for."""
    own = _config_in(project / ".cargo")
    flags = _words(own.get("build", {}).get("rustflags", []))
    for name, table in own.get("target", {}).items():
        if "linux" in name and "musl" not in name and name.startswith("cfg("):
            flags += _words(table.get("rustflags", []))
    variables = {
        "CARGO_HOME": str(_cargo_home()),
        "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(f for f in flags if "target-cpu=native" not in f),
        "CARGO_INCREMENTAL": "0",
        "CARGO_TERM_COLOR": "never",
        "RUSTC_WORKSPACE_WRAPPER": "",
    }
    manifest = read_toml(project / "Cargo.toml") if (project / "Cargo.toml").exists() else {}
    wanted = {**_RELEASE_DEFAULTS, **_release(manifest), **_release(own)}
    for folder in project.parents:
        for key in _release(_config_in(folder / ".cargo")).keys() & _RELEASE_DEFAULTS.keys():
            name = f"CARGO_PROFILE_RELEASE_{key.upper().replace('-', '_')}"
            variables[name] = str(wanted[key]).lower()
    return variables | {k: v for k, v in os.environ.items() if k.startswith(_NETWORK_VARIABLES)}


def _release(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("profile", {}).get("release", {}))


def _words(flags: str | list[str]) -> list[str]:
    return flags.split() if isinstance(flags, str) else list(flags)


def _config_in(folder: Path) -> dict[str, Any]:
    files = [folder / name for name in ("config", "config.toml") if (folder / name).is_file()]
    return read_toml(files[0]) if files else {}


def _cargo_home() -> Path:
    """One in the cache, with the user's own settings for reaching a registry."""
    users = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo").absolute()
    config = {key: table for key, table in _config_in(users).items() if key in _NETWORK_TABLES}
    for source in config.get("source", {}).values():
        for key in source.keys() & {"directory", "local-registry"}:
            source[key] = str(users.parent / source[key])

    def make(home: Path) -> None:
        home.chmod(0o700)
        (home / "config.toml").write_text(tomli_w.dumps(config))
        (home / "credentials.toml").symlink_to(users / "credentials.toml")

    return cached("cargo", digest(config, users), make)
