"""A store's client. This module keeps the one `Client` that the process has for each store.

| Module | Holds |
|---|---|
| `put`, `get`, `flush` | the steps of each call |
| `packing`, `unpacking` | a value as parts; a stored version matched with a destination |
| `filling` | destinations that only torch can fill |
| `tree`, `arrays`, `table` | nested containers; tensors and arrays; a part's table of contents |
| `access` | the copies to and from volumes |
| `connection` | requests to the controller, and the order of calls |
| `guest` | reaching another job's store |
| `observing` | counts for `ferrule status`, and phases for the timeline |
| `requests` | sending them again to a controller that has been restarted |
| `runner` | the threads that run a call |
"""

from __future__ import annotations

import atexit
import os
from threading import Lock, RLock
from typing import Any

from ferrule._future import Future, error_of, wait_all
from ferrule._messaging import job
from ferrule.store._checks import check_name
from ferrule.store._client.connection import Client
from ferrule.store._client.filling import is_module
from ferrule.store._client.flush import flush_store
from ferrule.store._client.get import start_get
from ferrule.store._client.observing import observe
from ferrule.store._client.put import start_put
from ferrule.store._client.requests import is_death
from ferrule.store._client.runner import StoreFuture
from ferrule.store._client.unpacking import KeyRead

__all__ = [
    "Client",
    "KeyRead",
    "StoreFuture",
    "client_for",
    "flush_store",
    "has_client",
    "hold_calls",
    "is_death",
    "is_module",
    "start_get",
    "start_put",
    "unfinished_calls",
]

_clients: dict[str, Client] = {}
#: By store: this process's last `initialize` or `shutdown`, while it is under way.
_transitions: dict[str, Future[Any]] = {}
#: Guards both.
_lock = RLock()


def client_for(name: str) -> Client:
    client = _clients.get(name) if type(name) is str else None
    if client is None or client.closed:
        check_name(name)
        with _lock:
            client = _clients.get(name)
            if client is None or client.closed:
                client = _clients[name] = Client(name, _transitions.get(name), _forget)
                observe(client)
                # Last registered, first run: so before the job stops its procs.
                job()
                atexit.unregister(_finish_calls)
                atexit.register(_finish_calls)
    return client


def has_client(name: str) -> bool:
    return name in _clients


def _forget(client: Client) -> None:
    with _lock:
        if _clients.get(client.name) is client:
            del _clients[client.name]


def unfinished_calls(name: str) -> list[Future[Any]]:
    """This process's calls that are changing the store."""
    with _lock:
        client, transition = _clients.get(name), _transitions.get(name)
    calls = list(client.last_calls.copy().values()) if client else []
    return [transition, *calls] if transition else calls


def hold_calls(name: str, transition: Future[Any]) -> None:
    """Later calls wait for `transition`, and then go to the store that has this name by then."""
    with _lock:
        _transitions[name] = transition
        client = _clients.pop(name, None)
    transition.add_done_callback(lambda _: _resume_calls(name, client, transition))


def _resume_calls(name: str, client: Client | None, transition: Future[None]) -> None:
    failed = error_of(transition) is not None
    with _lock:
        if _transitions.get(name) is transition:
            del _transitions[name]
        if client is not None and failed and not client.closed:
            _clients.setdefault(name, client)
    if client is not None and not failed:
        client.close()


def _finish_calls() -> None:
    """At exit. Each call has its own deadline. After Ctrl-C none is waited for."""
    for name in list(_clients):
        wait_all(unfinished_calls(name), None if job().grace_period() >= 1 else 0)
    for client in list(_clients.values()):
        client.memory.clear()


def _after_fork() -> None:
    global _lock
    _lock = RLock()
    for client in list(_clients.values()):
        client.lock = Lock()
        client.close()
    _transitions.clear()


os.register_at_fork(after_in_child=_after_fork)
