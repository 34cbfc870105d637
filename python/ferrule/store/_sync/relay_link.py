"""A subscriber's connection to its host's relay, which the first subscriber there starts."""

from __future__ import annotations

import errno
import os
import socket
import subprocess
from contextlib import suppress
from hashlib import sha256
from pickle import dumps
from typing import Any

from ferrule._hosts import child_environ, find_python, module_command
from ferrule._messaging import HOST_TIMEOUT
from ferrule.store._client import Client
from ferrule.store._client.guest import welcome_to
from ferrule.store._settings import SHARED_MEMORY
from ferrule.store._strategy import HostStrategy
from ferrule.store._sync.messages import Fetch, Ready, receive, send
from ferrule.store._volume.sharing import is_own_user

#: Seconds for the relay's Python to start, on a host that is very busy.
_START_TIMEOUT = 120


def relay_name(client: Client) -> str:
    """The same for all of this user's readers of one store, whichever job they are of."""
    digest = sha256(client.secret + client.store_id().encode()).hexdigest()
    return f"\0ferrule-relay-{os.geteuid()}-{digest[:24]}"


class RelayLink:
    """Its methods raise `OSError` if the relay is gone, or silent for `host_timeout`."""

    def __init__(self, client: Client) -> None:
        self.name, self.pid = relay_name(client), os.getpid()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(HOST_TIMEOUT.get())
        # Only one process can bind the name, so only one starts a relay.
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self.name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                self._socket.connect(self.name)
            else:
                listener.listen(4096)
                self._socket.connect(self.name)
                _start_relay(client, listener.fileno())
        if not is_own_user(self._socket):
            raise PermissionError("another user's process has taken its socket")

    def serves(self, client: Client) -> bool:
        """Not after a fork, nor once the store's name has passed to another store."""
        return (self.name, self.pid) == (relay_name(client), os.getpid())

    def fetch(self, request: Fetch) -> Ready:
        """Raises what the relay raised. After a `Ready`, call `release`."""
        send(self._socket, request)
        reply: Any = None
        while reply is None:
            reply = receive(self._socket)
        if not isinstance(reply, Ready):
            raise reply
        return reply

    def release(self) -> bool:
        """Whether the relay's memory has stayed as it was since the last `fetch`."""
        send(self._socket, None)
        return bool(receive(self._socket))

    def close(self) -> None:
        with suppress(AttributeError, OSError):
            if self.pid == os.getpid():
                # A forked child may hold the socket too.
                self._socket.shutdown(socket.SHUT_RDWR)
        with suppress(AttributeError):  # `__init__` failed.
            self._socket.close()

    __del__ = close


def _start_relay(client: Client, listener: int) -> None:
    """The job's key goes down a pipe. The process forks, so it is no child of the reader's."""
    store = client.store._replace(strategy=HostStrategy())
    try:
        started = subprocess.run(
            module_command(find_python(), "ferrule.store._sync.relay"),
            input=dumps((listener, client.name, welcome_to(store, client.secret)), 5),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            # Subscribers read the volumes that they can map. The relay gets only the others.
            env=child_environ() | {SHARED_MEMORY.variable: "0"},
            pass_fds=[listener],
            start_new_session=True,
            timeout=_START_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not start in {_START_TIMEOUT} s") from None
    if started.returncode:
        said = started.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"it exited with status {started.returncode} as it started: {said}")
