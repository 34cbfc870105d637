"""`ferrule worker`: starts an agent for each client that holds the key.

The key only lets a client start an agent. Each job's connections, which this process passes on
from its one port, use that job's own key.
"""

from __future__ import annotations

import argparse
import signal
import sys
import threading

from ferrule._hosts import find_python
from ferrule._keys import load_key
from ferrule._messaging import (
    Route,
    format_address,
    listen,
    own_addresses,
    parse_address,
    resolve,
    start_job,
    withdraw_invitation,
)
from ferrule._native import VERSION
from ferrule._runtime import Actor, Port, endpoint, main_proc
from ferrule._threads import start_thread
from ferrule.alloc._launchers._static import WORKER_INBOX, worker_secret
from ferrule.alloc._remote import INSTALL_FOLDER, PYTHON_ARGS, Subprocess

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_STOP_TIME = 15.0


class _Worker(Actor):
    def __init__(self, python: str, ip: str | None, port: int) -> None:
        self._python, self._ip, self._port = python, ip, port
        self._children: dict[str, Subprocess] = {}
        self._lock = threading.Lock()

    @endpoint
    def open(self, session: str) -> tuple[str, Route]:
        with self._lock:
            self._children = {s: c for s, c in self._children.items() if not c.ended.is_set()}
            self._children[session] = Subprocess([self._python, *PYTHON_ARGS])
        return INSTALL_FOLDER, tuple(
            (ip, self._port) for ip in ([self._ip] if self._ip else own_addresses())
        )

    @endpoint(explicit_response_port=True)
    def exchange(self, port: Port[str], session: str, message: bytes) -> None:
        child = self._children[session]
        start_thread("exchange", lambda: port.send(child.exchange(message)))

    @endpoint
    def hang_up(self, session: str) -> None:
        if child := self._children.get(session):
            child.hang_up()

    @endpoint(explicit_response_port=True)
    def finish(self, port: Port[None], session: str) -> None:
        def finish() -> None:
            if child := self._children.get(session):
                child.finish(_STOP_TIME)
            port.send(None)

        start_thread("finish", finish)

    def end_jobs(self) -> None:
        """The lock is never released, so that no new job can start."""
        self._lock.acquire()
        for child in self._children.values():
            child.hang_up()
        for child in self._children.values():
            child.finish(_STOP_TIME)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        required=True,
        metavar="HOST:PORT",
        help="0.0.0.0:PORT or :PORT for every address; port 0 picks one",
    )


def run(args: argparse.Namespace) -> int:
    host, port = parse_address(args.listen)
    secret = worker_secret(load_key("`ferrule worker`"))
    ip = None if host in ("", "*", "0.0.0.0", "::") else resolve(host)[0]
    # Blocked before any thread starts, so that all inherit the mask and only `sigwait` gets them.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    start_job(secret)
    withdraw_invitation()
    port = listen(ip, port)
    worker = _Worker(find_python(), ip, port)
    main_proc().start_service(WORKER_INBOX, "worker", lambda: worker)
    print(f"ferrule worker {VERSION} listens on {format_address((ip or '*', port))}", flush=True)
    number = signal.sigwait(_STOP_SIGNALS)
    print(f"ferrule worker: stopping on {signal.Signals(number).name}", file=sys.stderr)
    worker.end_jobs()
    return 0
