"""Runs shell commands that were written for cibuildwheel's containers on the user's own machine."""

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from ferrule_tools.cache import cache_root
from ferrule_tools.progress import Command, Step, StepError, say
from ferrule_tools.venvs import uv_environment

SYSTEM_TOOLS = ("yum", "dnf", "microdnf", "apt-get", "apt", "apk", "zypper", "rpm", "sudo")
_CONFINE = Path(__file__).parents[1] / "scripts/confine.py"
_MARK = "ferrule-tools: "
_PIP_FROM_UV = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_EXTRA_INDEX_URL": "UV_INDEX",
    "PIP_CERT": "SSL_CERT_FILE",
}


def fill_in(text: str, places: Mapping[str, Path], *, quoted: bool) -> str:
    """Replaces each `{name}` of `places`. `#{name}` stands for the braces themselves.

    With `quoted`, a path is made one word for the shell, whatever quotes surround it.
    """

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        path = str(places[match[2]])
        if not quoted or shlex.quote(path) == path:
            return path
        around = _open_quote(text[: match.start()])
        return f"{around}{shlex.quote(path)}{around}"

    return re.sub(rf"(#?)\{{({'|'.join(places)})\}}", replacement, text)


def _open_quote(text: str) -> str:
    closed = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(['"]).*""", r"\1", text, flags=re.DOTALL)
    return closed[-1] if closed.endswith(("'", '"')) else ""


def searched_first(folder: Path, path: str) -> str:
    """A search path that starts with `folder`."""
    return os.pathsep.join(dict.fromkeys([str(folder), *path.split(os.pathsep)]))


def assigned(
    current: Step, assignments: str, variables: Mapping[str, str], folder: Path
) -> dict[str, str]:
    """The variables after the shell has run assignments such as `A="$B:$(pwd)"` in `folder`.

    Raises:
        StepError: They are malformed, or a command in them failed.
    """
    if not assignments:
        return dict(variables)
    with tempfile.NamedTemporaryFile() as file:
        # To a file: the log would keep the user's secrets.
        script = f"set -ae\n{assignments}\n/usr/bin/env -0 >{shlex.quote(file.name)}"
        fix = "Mend `environment` or `test-environment` in [tool.cibuildwheel]."
        current.run(["/bin/sh", "-c", script], env=variables, cwd=folder, fix=fix)
        pairs = (os.fsdecode(line).partition("=") for line in file.read().split(b"\0") if line)
        return {k: v for k, _, v in pairs if k not in ("PWD", "OLDPWD", "SHLVL", "_")}


def without_system_tools(variables: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The variables for a command whose package managers only say that they were not run.

    Its pip and uv get the user's index settings.
    """
    (folder := scratch / "stand-ins").mkdir(exist_ok=True)
    for name in SYSTEM_TOOLS:
        (folder / name).write_text(f'#!/bin/sh\necho "{_MARK}not run: {name} $*" >&2\n')
        (folder / name).chmod(0o755)
    if not (folder / "uv").exists():
        (folder / "uv").symlink_to(find_uv_bin())
    ours = uv_environment()
    index = {k: v for k, v in ours.items() if k.startswith(("UV_", "PIP_", "SSL_CERT_"))}
    index |= {pip: ours[name] for pip, name in _PIP_FROM_UV.items() if name in ours}
    return {**index, **variables, "PATH": searched_first(folder, variables["PATH"])}


def run_hook(
    current: Step,
    key: str,
    command: str,
    variables: Mapping[str, str],
    folder: Path,
    scratch: Path,
) -> None:
    """Runs a command such as `before-build`, which may write only to temporary folders.

    Args:
        current: The step whose log gets the output.
        key: Its key in `[tool.cibuildwheel]`, for messages.
        command: For the shell.
        variables: Its environment.
        folder: Where it starts, in the cache.
        scratch: A folder in the cache, which is its HOME.

    Raises:
        StepError: It failed.
    """
    env = {**without_system_tools(variables, scratch), "HOME": str(scratch)}
    writable = [str(cache_root()), env["UV_CACHE_DIR"], tempfile.gettempdir(), "/tmp", "/dev"]
    words: Command = [sys.executable, "-I", _CONFINE, *writable, "--", "/bin/sh", "-c", command]
    try:
        output = current.run(words, env=env, cwd=folder)
    except StepError as error:
        error.message = f"`{key}` of [tool.cibuildwheel] failed."
        error.fix = error.fix or "It runs on this machine, and not in a manylinux container."
        if "Permission denied" in error.output:
            error.fix += " It may not write outside {project}: install there, or use --library."
        raise
    for line in output.splitlines():
        if line.startswith(_MARK):
            say(f"  `{key}`: {line.removeprefix(_MARK)}")
