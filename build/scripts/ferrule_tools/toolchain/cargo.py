"""cargo's settings: the project's own for building, and the user's for reaching a registry."""

import os
import re
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w

from ferrule_tools.cache import cached, digest
from ferrule_tools.config import read_toml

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
_CFG_TERM = re.compile(r'\w+\s*=\s*"[^"]*"|\w+\b(?!\s*\()')
_CFG_CALL = re.compile(r"(cfg|all|any|not)\s*\(([01,\s]*)\)")


def cargo_variables(source: Path, project: Path, rustc: Path, triple: str) -> dict[str, str]:
    """cargo also reads `.cargo/config.toml` in every folder above `source`, such as the user's
    home. Variables outrank those files, so these restate what the project itself asks for."""
    folders = [*reversed(project.parents), project]
    own = [_config_in(folder / ".cargo") for folder in folders if folder.is_relative_to(source)]
    flags = "".join(f"\x1f{flag}" for flag in _rustflags(own, rustc, triple))
    portable = re.sub(r"\x1f(-C|--codegen)[\x1f=]?target[-_]cpu=native", "", flags)
    variables = {
        "CARGO_HOME": str(_cargo_home()),
        "CARGO_ENCODED_RUSTFLAGS": portable[1:],
        "CARGO_INCREMENTAL": "0",
        "CARGO_TERM_COLOR": "never",
        "RUSTC_WORKSPACE_WRAPPER": "",
    }
    manifest = read_toml(project / "Cargo.toml") if (project / "Cargo.toml").exists() else {}
    wanted = dict(_RELEASE_DEFAULTS)
    for config in (manifest, *own):
        wanted |= _release(config)
    for folder in source.parents:
        for key in _release(_config_in(folder / ".cargo")).keys() & _RELEASE_DEFAULTS.keys():
            name = f"CARGO_PROFILE_RELEASE_{key.upper().replace('-', '_')}"
            variables[name] = str(wanted[key]).lower()
    return variables | {k: v for k, v in os.environ.items() if k.startswith(_NETWORK_VARIABLES)}


def _rustflags(configs: Sequence[dict[str, Any]], rustc: Path, triple: str) -> list[str]:
    """As cargo chooses: the flags of every `[target]` table that matches, or else `[build]`'s."""
    targets = [entry for config in configs for entry in config.get("target", {}).items()]
    tables = [table for name, table in targets if name == triple]
    tables += [
        table
        for name, table in sorted(targets, key=lambda entry: entry[0])
        if name.startswith("cfg(") and _holds(name, _cfg_facts(rustc, triple))
    ]
    return _flags_in(tables) or _flags_in([config.get("build", {}) for config in configs])


def _flags_in(tables: Sequence[dict[str, Any]]) -> list[str]:
    values = (table.get("rustflags", []) for table in tables)
    return [flag for each in values for flag in (each.split() if isinstance(each, str) else each)]


@cache
def _cfg_facts(rustc: Path, triple: str) -> set[str]:
    said = subprocess.check_output([rustc, "--print=cfg", f"--target={triple}"], text=True)
    return {"true", *said.split()}


def _holds(expression: str, facts: set[str]) -> bool:
    """Each term becomes 0 or 1, and then each call, from the inside out."""

    def call(match: re.Match[str]) -> str:
        none, every = "1" not in match[2], "0" not in match[2]
        return "01"[{"any": not none, "not": none}.get(match[1], every)]

    text = _CFG_TERM.sub(lambda term: "01"["".join(term[0].split()) in facts], expression)
    while _CFG_CALL.search(text):
        text = _CFG_CALL.sub(call, text)
    return text == "1"


def _release(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("profile", {}).get("release", {}))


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
