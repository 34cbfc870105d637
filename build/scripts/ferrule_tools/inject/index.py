"""Fetches one wheel for the target with our own pip, which knows the user's index settings."""

import datetime
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ferrule_tools.audit.policy import dotted
from ferrule_tools.cache import cache_root, cached, digest, evict
from ferrule_tools.inject.package import Wheel
from ferrule_tools.inject.target import Target
from ferrule_tools.progress import step

_IMPLEMENTATIONS = {"cpython": "cp", "pypy": "pp"}


def fetch(name: str, versions: SpecifierSet, target: Target) -> Wheel:
    """The newest wheel that fits. An answer is reused for the rest of the day."""
    libc = target.libc or ((1, 2) if target.musl else (2, 17))
    options = [
        "--no-deps",
        "--no-input",
        "--only-binary=:all:",
        f"--python-version={dotted(target.version)}",
        f"--implementation={_IMPLEMENTATIONS.get(target.implementation, target.implementation)}",
        f"--abi={target.abi}",
        *(f"--platform={platform}" for platform in target.platforms(libc)),
        f"{name}{versions}",
    ]
    env = {k: v for k, v in os.environ.items() if k != "PIP_REQUIRE_VIRTUALENV"}
    if index := env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL"):
        env.setdefault("PIP_INDEX_URL", index)

    def download(folder: Path) -> None:
        _forget_old_downloads()
        with step(f"fetch {name}{versions}") as fetching:
            fetching.run(
                [sys.executable, "-m", "pip", "download", "--dest", folder, *options],
                env={**env, "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
                fix=f"Give inject a wheel of {name} too, or check the network and pip's index.",
            )

    settings = {key: value for key, value in env.items() if key.startswith("PIP_")}
    key = f"{name}-{digest(options, settings, datetime.date.today())}"
    return Wheel(next(cached("downloads", key, download).glob("*.whl")), from_index=True)


def _forget_old_downloads() -> None:
    """Yesterday's stay, since a run that began before midnight may still be reading them."""
    for marker in (cache_root() / "downloads").glob("*.done"):
        with suppress(OSError):
            if time.time() - marker.stat().st_mtime > 2 * 24 * 3600:
                evict(marker.with_suffix(""))
