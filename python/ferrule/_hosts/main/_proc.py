"""The main program of a proc that is a process."""

from __future__ import annotations

import logging
import os
import sys

from ferrule._hosts._launch import LIFELINE, join_parent, read_config
from ferrule._runtime import main_proc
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


def run_proc(homes: list[str]) -> None:
    """`homes` is where `_boot` looks for cloudpickle."""
    _collect_logging()
    config = read_config()
    homes += config["path"]
    joined = join_parent(config, Point(config["rank"], Extent(*config["shape"])))
    joined.node.die_with(LIFELINE)
    _take_path(config["path"], config["prefixes"])
    try:
        os.chdir(config["cwd"])
    except OSError as error:
        print(f"ferrule: staying in {os.getcwd()}: {error}", file=sys.stderr)
    main_proc().serve()
