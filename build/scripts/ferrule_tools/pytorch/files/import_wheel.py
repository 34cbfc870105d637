"""`import_wheel.py FOLDER PLAN.json`: imports an installed wheel, and loads each of its libraries.

Each library that the packages leave unloaded gets a process of its own, since a project may hold
two that register the same operators.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import site
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path

import torch

folder = Path(sys.argv[1])
plan = json.loads(Path(sys.argv[2]).read_text())


@contextlib.contextmanager
def as_far_as_possible(what: str) -> Iterator[None]:
    """Passes over a need for another package or for a GPU, which is no fault of the build."""
    try:
        yield
    except Exception as error:
        top = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        frames = traceback.extract_tb(error.__traceback__)
        if top and top not in ("torch", *plan["packages"]):
            print(f"note: {what} was not wholly imported: only a smoke test would install {top}")
        elif frames[-1].filename == torch.cuda.__file__:
            print(f"note: {what} was not wholly imported: it needs a GPU")
        elif plan["cuda"] and torch.version.cuda is None and not isinstance(error, OSError):
            print(f"note: {what} does not import beside a CPU-only torch: {error!r}")
        else:
            raise


def import_packages() -> None:
    imported = []
    for name in plan["packages"]:
        with as_far_as_possible(name):
            imported.append(importlib.import_module(name))
    whole = len(imported) == len(plan["packages"])
    (folder / "loaded").write_bytes(Path("/proc/self/maps").read_bytes() * whole)


def load(path: str, module: str | None) -> None:
    torch.ops.load_library(str(folder / path))
    if module:
        loader = ExtensionFileLoader(module, str(folder / path))
        spec = ModuleSpec(module, loader, origin=loader.path)
        # A library of operators often has an entry point that makes no module.
        with as_far_as_possible(module), contextlib.suppress(SystemError):
            loader.exec_module(importlib.util.module_from_spec(spec))


def in_a_child(what: str, action: Callable[[], None], *, cpu_only: bool = False) -> None:
    sys.stdout.flush()
    if not (child := os.fork()):
        status = 0
        try:
            if cpu_only:
                torch.version.cuda = None
            action()
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        os._exit(status)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        how = f" ({signal.strsignal(-status)})" if status < 0 else ""
        sys.exit(f"Loading {what} failed{how}{', as on a CPU-only torch' * cpu_only}.")


site.addsitedir(str(folder))
sys.path.insert(0, str(folder))
for cpu_only in [False, True] if plan["cuda"] else [False]:
    in_a_child("its packages", import_packages, cpu_only=cpu_only)
    loaded = (folder / "loaded").read_text(errors="replace")
    for path, module in plan["libraries"].items():
        if f"{folder / path}\n" not in loaded:
            in_a_child(path, partial(load, path, module), cpu_only=cpu_only)
if plan["cuda"]:
    print("note: its libraries also load as they would beside a CPU-only torch")
