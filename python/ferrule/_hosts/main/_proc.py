"""The main program of a proc that is a process."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from ferrule._hosts._launch import BOOT_SCRIPT, LIFELINE, join_parent, read_config
from ferrule._hosts._ptracer import admit_agent
from ferrule._messaging import Address, control_of, parents_invitation
from ferrule._runtime import main_proc, recorder, serve_breakpoints
from ferrule._serialize import host_script_in, load_pickler
from ferrule._shape import Extent, Point


def _take_path(path: list[str], prefixes: tuple[str, str] | None) -> None:
    if prefixes is None:
        sys.path[:0] = path
    elif prefixes == (sys.prefix, sys.base_prefix):
        sys.path[:] = path + [entry for entry in sys.path if entry not in path]
    else:
        # Another Python: it gets the user's own folders, and not the client's libraries.
        inside = tuple(os.path.join(prefix, "lib") for prefix in prefixes)
        ours = [p for p in path if not p.startswith(inside) and not p.endswith("-packages")]
        sys.path[:0] = ours


def _collect_logging() -> None:
    """Shows INFO records through the handler of last resort, so `basicConfig` still works."""
    logging.getLogger().setLevel(logging.INFO)
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)
        logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))


class _ScriptModule(ModuleType):
    """A proc's `__main__`, which holds the globals of the client's script."""

    @property
    def __file__(self) -> str:  # type: ignore[override]
        """What multiprocessing runs in a child that it spawns. The script must not run again."""
        return BOOT_SCRIPT


def script_global(name: str) -> object:
    """In such a child: a class or function of the script, from the proc that has it."""
    parent = parents_invitation()
    if parent is not None and not name.startswith("__"):
        control = control_of(Address(*parent["address"]), "The parent")
        for value in control.ask("script_global", name).get():
            return value
    raise AttributeError(f"The script's {name!r} has not been sent to this process's parent.")


def _set_title(mesh: str, rank: int) -> None:
    """What `ps` and `top` call this process. Linux keeps 15 bytes of it."""
    suffix = f"[{rank}]"
    name = mesh.encode()[: 15 - len(suffix)].decode(errors="ignore")
    with suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(f"{name}{suffix}".encode())


def prepare(homes: list[str], config: dict[str, Any]) -> None:
    """All that is the same for every proc of a mesh, and that starts no thread."""
    _collect_logging()
    homes += config["path"]
    # Before joining, since from then on the control thread unpickles, and it must import nothing.
    load_pickler()
    import_module("ferrule.actor")
    faulthandler.enable(all_threads=False)
    host_script_in(_ScriptModule("__main__"))


def join(config: dict[str, Any]) -> None:
    _set_title(config["mesh"], config["rank"])
    joined = join_parent(config, Point(config["rank"], Extent(*config["shape"])))
    joined.node.die_with(LIFELINE)
    admit_agent(config["parent"])


def enter_folders(config: dict[str, Any]) -> None:
    _take_path(config["path"], config["prefixes"])
    try:
        os.chdir(config["cwd"])
    except OSError as error:
        print(f"ferrule: staying in {os.getcwd()}: {error}", file=sys.stderr)


def serve(config: dict[str, Any]) -> None:
    recorder().title = f"{config['mesh']} {config['rank']}"
    main_proc().serve()


def run_proc(homes: list[str]) -> None:
    """`homes` is where `_boot` looks for cloudpickle."""
    config = read_config()
    del sys.argv[2:]
    prepare(homes, config)
    join(config)
    enter_folders(config)
    serve_breakpoints()
    serve(config)
