"""Virtual environments, made with uv from the index that the user has set up."""

import configparser
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from ferrule_tools.cache import cache_root, cached, digest, use
from ferrule_tools.errors import UsageError
from ferrule_tools.progress import Command, Step, step

_FROM_PIP = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}
_INDEX_FIX = "Check the network and the package index. pip's and uv's settings both apply."


def _pip_files() -> list[Path]:
    """As pip reads them: a later one wins."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    system = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    user = [Path.home() / ".pip/pip.conf", config_home / "pip/pip.conf"]
    site = Path(sys.prefix, "pip.conf")
    return [*system, site, Path(named)] if os.path.isfile(named) else [*system, *user, site]


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for file in _pip_files():
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            raise UsageError(
                f"pip's settings in {file} cannot be read.", "`pip config list` says why."
            ) from None
    settings = {
        key.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for key, value in parser.items(section)
    }
    for name, value in os.environ.items():
        if name.startswith("PIP_"):
            settings[name[4:].lower().replace("_", "-")] = value
    return settings


def uv_environment() -> dict[str, str]:
    """This process's environment, with pip's index settings, which uv does not read, added.

    Raises:
        UsageError: One of pip's settings files cannot be read.
    """
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    pip = _pip_settings()
    if "UV_INDEX_URL" in env:
        pip.pop("index-url", None)
    for key, variable in _FROM_PIP.items():
        values = pip.get(key, "").split()
        if key == "find-links":
            # pip passes over a folder that is not there; uv stops.
            values = [value for value in values if "://" in value or os.path.exists(value)]
        if values:
            env.setdefault(variable, ("," if key == "find-links" else " ").join(values))
    env.setdefault("UV_SYSTEM_CERTS", "1")
    env.setdefault("UV_CACHE_DIR", str(cache_root() / "uv"))
    return {**env, "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}


def uv(current: Step, arguments: Command) -> str:
    """Runs uv in the step `current`, and returns its output. Raises `StepError` if it fails."""
    use(cache_root() / "uv")
    # From the root, so that the settings of a project in the current folder do not apply.
    return current.run(
        [find_uv_bin(), *arguments], env=uv_environment(), cwd=Path("/"), fix=_INDEX_FIX
    )


def make_venv(
    current: Step,
    folder: Path,
    python: Path | str,
    requirements: Sequence[str | Path] = (),
    *,
    system_site: bool = False,
) -> Path:
    """Makes a virtual environment. Paths must be absolute.

    Args:
        current: The step that logs the work.
        folder: Where it goes.
        python: The interpreter that it is based on.
        requirements: Requirements or wheels to install.
        system_site: It also sees the packages of `python`.

    Returns:
        Its interpreter.

    Raises:
        StepError: uv failed.
    """
    shared = ["--system-site-packages"] if system_site else []
    uv(current, ["venv", "--no-project", "--allow-existing", "--python", python, *shared, folder])
    interpreter = folder / "bin" / "python"
    if requirements:
        uv(current, ["pip", "install", "--python", interpreter, "--", *requirements])
    return interpreter


def cached_venv(name: str, python: Path | str, requirements: Sequence[str]) -> Path:
    """An environment in the cache. It is shared: do not change it.

    Args:
        name: What it is for, in messages and in the folder's name.
        python: The interpreter that it is based on.
        requirements: Resolved once, when it is first made.

    Returns:
        Its folder.

    Raises:
        StepError: uv failed.
    """

    def make(folder: Path) -> None:
        with step(f"install {name}") as install:
            make_venv(install, folder, python, requirements)

    return cached("venvs", f"{name}-{digest(python, sorted(requirements))}".replace(" ", "-"), make)
