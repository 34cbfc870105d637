"""What a new proc inherits from the process that spawns it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._hosts._settings import LOG_DIR, LOG_TAIL
from ferrule._messaging import job

#: Variables that describe this host, and so are not passed to another.
_LOCAL_ONLY = (
    "FERRULE_PYTHON",
    "FERRULE_KEY_FILE",
    "FERRULE_ADDRESS",
    "FERRULE_PROC",
    "FERRULE_BUFFER_ADDRESS",
)


class SpawnEnvironment(NamedTuple):
    variables: dict[str, str]
    log_tail: int
    #: The spawner's working folder and `sys.path`, for a proc on its host.
    cwd: str = "."
    path: Sequence[str] = ()
    #: The spawner's `sys.prefix` and `sys.base_prefix`. `None` for a proc on another host, whose
    #: `variables` are added to its agent's.
    prefixes: tuple[str, str] | None = None
    #: The folder for the proc's log file, if it is to have one.
    log_dir: str = ""
    #: The modules of the template to fork the proc from. With `None` it is started afresh.
    preload: tuple[str, ...] | None = None


class ProcOverrides(NamedTuple):
    """What one proc has of its own, from `env=` and `bootstrap_command=`."""

    variables: dict[str, str]
    python: str | None = None
    #: Why it has no template, although its mesh has `preload`.
    why_afresh: str = ""


def checked_variables(env: object, what: str = "env") -> dict[str, str]:
    """A user's variables. The values may be secrets, so no error shows one."""
    if not isinstance(env, Mapping):
        raise FerruleTypeError(f"{what}= must be a dict, not a {type(env).__name__}.")
    if not all(isinstance(text, str) for pair in env.items() for text in pair):
        raise FerruleTypeError(f"The names and values in {what}= are strings.")
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise FerruleValueError(f"{name!r} cannot name a variable, or its value has a NUL.")
    return dict(env)


def child_environ() -> dict[str, str]:
    """The variables for a child process."""
    environ = dict(os.environ)
    if hasattr(sys, "_MEIPASS"):
        # PyInstaller points the loader at its own libraries, and saves the user's setting.
        environ.pop("LD_LIBRARY_PATH", None)
        if "LD_LIBRARY_PATH_ORIG" in environ:
            environ["LD_LIBRARY_PATH"] = environ.pop("LD_LIBRARY_PATH_ORIG")
    return environ


def spawn_environment(host_id: str, preload: tuple[str, ...] | None) -> SpawnEnvironment:
    """A proc on another host gets only Ferrule's settings."""
    log_dir = LOG_DIR.get() and os.path.join(os.path.abspath(LOG_DIR.get()), job().short_id)
    if host_id != job().address.host_id:
        settings = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("FERRULE_") and name not in _LOCAL_ONLY
        }
        return SpawnEnvironment(settings, LOG_TAIL.get(), log_dir=log_dir, preload=preload)
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = "/"
    path = [os.path.join(cwd, entry) for entry in sys.path if isinstance(entry, str)]
    if bundle := getattr(sys, "_MEIPASS", None):
        # PyInstaller's folder holds parts of its own Python, which would break a real one.
        path = [entry for entry in path if not entry.startswith(bundle)]
    prefixes = sys.prefix, sys.base_prefix
    return SpawnEnvironment(child_environ(), LOG_TAIL.get(), cwd, path, prefixes, log_dir, preload)
