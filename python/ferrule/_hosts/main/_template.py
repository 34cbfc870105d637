"""The main program of a template, and the first steps of each proc that is forked from it."""

from __future__ import annotations

import fcntl
import gc
import marshal
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from ferrule._hosts import _template_protocol as protocol
from ferrule._hosts._launch import LIFELINE, LISTENER, read_config
from ferrule._hosts._preload import import_modules
from ferrule._hosts.main._fork_hazards import Unfit, check_forkable, open_files
from ferrule._hosts.main._listing import Listing
from ferrule._hosts.main._proc import enter_folders, join, prepare, serve
from ferrule._hosts.main._seeds import Seeds
from ferrule._hosts.main._variable_use import noting_variables
from ferrule._runtime import serve_breakpoints


def _end_with_agent() -> None:
    """Has the kernel kill this group when the lifeline closes. A thread would forbid forking."""
    fcntl.fcntl(LIFELINE, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(LIFELINE, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(LIFELINE, fcntl.F_SETFL, os.O_ASYNC)
    with suppress(BlockingIOError):
        os.set_blocking(LIFELINE, False)
        os.read(LIFELINE, 1)
        # It had closed already.
        os._exit(1)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _module_files(names: set[str]) -> Iterator[str]:
    for name in names:
        # Not by `getattr`, which makes a lazy module load.
        with suppress(AttributeError, KeyError):
            path = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]
            if isinstance(path, str):
                yield path


class _Template:
    def __init__(self) -> None:
        self._agent = socket.socket(fileno=LISTENER)
        self.listing, self.seeds = Listing(), Seeds()
        self._stamps: dict[str, object] = {}

    def _send(self, kind: str, details: str | list[str] | list[int]) -> None:
        self._agent.send(marshal.dumps((kind, details)))

    def _give_up(self, kind: str, why: str = "") -> NoReturn:
        self._send(kind, why[:1000])
        # The agent kills this process and its group.
        self._agent.recv(1)
        os._exit(1)

    def load(self, modules: list[str]) -> None:
        """Imports the modules, and returns only if procs can be forked."""
        files, loaded = open_files(), set(sys.modules)
        try:
            with noting_variables() as used, self.seeds.watching():
                import_modules(modules)
        except BaseException as error:
            self._give_up(protocol.UNFIT, f"the import raised {type(error).__name__}")
        try:
            check_forkable(files)
            self.seeds.check()
        except Unfit as why:
            self._give_up(protocol.UNFIT, str(why))
        self._stamps = {path: _stamp(path) for path in _module_files(sys.modules.keys() - loaded)}
        # A proc's collector would otherwise write to every object, and so copy every page.
        gc.freeze()
        self._send(protocol.READY, sorted(used))

    def fork_procs(self) -> None:
        """Serves the agent. It returns only in a new proc, which then has its own descriptors."""
        while True:
            most = protocol.MAX_BATCH * protocol.DESCRIPTORS_EACH
            request, descriptors, _, _ = socket.recv_fds(self._agent, 16, most)
            if not request:
                os._exit(0)
            if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
                self._give_up(protocol.STALE)
            pids = _fork_orphans(descriptors)
            if pids is None:
                self._agent.detach()
                return
            for fd in descriptors:
                os.close(fd)
            self._send(protocol.FORKED, pids)


def _fork_orphans(descriptors: list[int]) -> list[int] | None:
    """Forks a proc for every four descriptors. Returns their pids, or in each of them `None`.

    A process in between forks them and exits. The agent so adopts them, and is their parent as it
    is of any proc: it learns how each ended, whatever becomes of the template.
    """
    reader, writer = os.pipe()
    if between := os.fork():
        os.close(writer)
        with open(reader, "rb") as pipe:
            told = pipe.read()
        # An import may have had SIGCHLD ignored. The wait then fails, once the child is gone.
        with suppress(ChildProcessError):
            os.waitpid(between, 0)
        return [int(pid) for pid in told.split()]
    pids, each = [], protocol.DESCRIPTORS_EACH
    for end in range(each, len(descriptors) + 1, each):
        try:
            pids.append(os.fork())
        except OSError:
            # The agent starts the rest afresh, or reports the limit that prevents it.
            break
        if not pids[-1]:
            for target, fd in enumerate(descriptors[end - each : end], 1):
                os.dup2(fd, target)
            for fd in (*descriptors, reader, writer):
                os.close(fd)
            return None
    os.write(writer, " ".join(map(str, pids)).encode())
    os._exit(0)


def _renew_identity() -> None:
    """What the standard library made for the template, and does not make again after a fork."""
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    if multiprocessing := sys.modules.get("multiprocessing"):
        multiprocessing.current_process().authkey = os.urandom(32)


def run_template(homes: list[str]) -> None:
    """It returns only in a proc, when that has ended. `homes` is as for `run_proc`."""
    config = read_config()
    for fd in (LISTENER, LIFELINE):
        os.set_inheritable(fd, False)
    _end_with_agent()
    sys.argv[1:] = ["proc"]
    prepare(homes, config)
    enter_folders(config)
    template, usual_hook = _Template(), sys.breakpointhook
    template.load(config["modules"])
    template.fork_procs()

    config = read_config()
    template.listing.rewrite(config["argv"], config["variables"])
    template.seeds.renew()
    _renew_identity()
    join(config)
    imported_hook = sys.breakpointhook
    serve_breakpoints()
    if imported_hook is not usual_hook:
        sys.breakpointhook = imported_hook
    serve(config)
