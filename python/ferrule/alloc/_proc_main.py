"""The main program of a proc that is a process."""

from __future__ import annotations

import os
import sys

from ferrule._shape import Extent, Point
from ferrule.actor._control import Proc
from ferrule.actor._job import Address, Job
from ferrule.alloc._launch import LIFELINE, LISTENER, read_config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def join_job(config: dict[str, Any], point: Point | None = None) -> tuple[Job, Proc]:
    joined = Job(Address(*config["address"]), config["secret"], LISTENER)
    joined.root = Address(*config["root"])
    joined.routes.update(config["routes"])
    joined.advertised = config["advertised"]
    joined.point = point or joined.point
    joined.proc = Proc(joined.address, joined.point)
    return joined, joined.proc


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


def _collect_logging(logging: Any) -> None:
    """Through the handler of last resort, so that the user's own `basicConfig` still works."""
    logging.getLogger().setLevel(logging.INFO)
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)
        logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))


class _AwaitLogging:
    """An import hook, since importing `logging` up front would add 12 ms to every proc."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "logging":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)  # type: ignore[comparison-overlap]
        spec: Any = next(filter(None, others))
        execute = spec.loader.exec_module

        def execute_and_collect(module: Any) -> None:
            execute(module)
            if module.__name__ == name:
                _collect_logging(module)

        spec.loader.exec_module = execute_and_collect
        return spec


def run_proc(homes: list[str]) -> None:
    # Before joining, since from then on a message can make another thread import `logging`.
    if "logging" in sys.modules:
        _collect_logging(sys.modules["logging"])
    else:
        sys.meta_path.insert(0, _AwaitLogging())  # type: ignore[arg-type]
    config = read_config()
    joined, proc = join_job(config, Point(config["rank"], Extent(*config["shape"])))
    joined.node.die_with(LIFELINE)
    homes += config["path"]
    _take_path(config["path"], config["prefixes"])
    try:
        os.chdir(config["cwd"])
    except OSError as error:
        print(f"ferrule: staying in {os.getcwd()}: {error}", file=sys.stderr)
    proc.serve()
