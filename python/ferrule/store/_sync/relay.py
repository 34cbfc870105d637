"""The relay: one process for each store and user on a host that has subscribers.

It owns the host's copy of each key, so no reader that dies or stalls takes that along. It has the
store's key, joins the store as a guest, and ends when its last subscriber has gone.
"""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from functools import partial
from pickle import load
from threading import Lock

from ferrule._errors import FerruleError
from ferrule._future import Future, error_of, resolved, wait_for
from ferrule._messaging import (
    HOST_TIMEOUT,
    is_remote,
    open_toward,
    peer_host,
    start_job,
    withdraw_invitation,
)
from ferrule._runtime import main_proc
from ferrule._settings import set_unchecked
from ferrule._threads import in_thread, start_thread
from ferrule.store._client import Client
from ferrule.store._errors import StoreError, StoreTimeoutError
from ferrule.store._registry import Welcome
from ferrule.store._sync.messages import Fetch, Ready, receive, send
from ferrule.store._sync.mirror import Mirror, duplicate_descriptor
from ferrule.store._sync.peers import PEER_INBOX, PeerService
from ferrule.store._sync.update import Update
from ferrule.store._volume.sharing import SegmentServer, is_own_user


class _Relay:
    def __init__(self, name: str, welcome: Welcome) -> None:
        self._name, self._welcome = name, welcome
        self._client: Client | None = None
        #: Held while `_client` is made.
        self._connecting = Lock()
        #: By key.
        self._mirrors: dict[str, Mirror] = {}
        self._subscribers = 0
        #: Guards `_mirrors` and `_subscribers`. Take it before a mirror's `changed`.
        self._lock = Lock()
        self._descriptors = SegmentServer(duplicate_descriptor)
        main_proc().start_service(PEER_INBOX, "relay", lambda: PeerService(self._mirrors))

    def run(self, listener: socket.socket) -> None:
        while True:
            peer, _ = listener.accept()
            if not is_own_user(peer):
                peer.close()
                continue
            with self._lock:
                self._subscribers += 1
            start_thread("relay-subscriber", partial(self._serve, peer))

    def _connected(self) -> Client:
        with self._connecting:
            if self._client is None or self._client.closed:
                client = Client(self._name, None, lambda _: None, welcome=self._welcome)
                client.check_connected()
                hosts = (volume.job_host for volume in client.store.volumes)
                reached = (peer_host(host).wait() for host in hosts if is_remote(host))
                if ip := next(filter(None, reached), None):
                    open_toward(ip)
                self._client = client
            return self._client

    def _serve(self, peer: socket.socket) -> None:
        """A subscriber has one key, and its socket stands for it."""
        key, mirror = "", None
        work: Future[Ready | None] = resolved(None)
        try:
            with suppress(OSError):
                while True:
                    request = receive(peer)
                    if mirror is None:
                        key, mirror = request.key, self._join(request.key, peer)
                    intact = mirror.release(peer)
                    if request is None:
                        send(peer, intact)
                        continue
                    work = in_thread("relay-update", partial(self._update, mirror, peer, request))
                    while not wait_for(work, min(HOST_TIMEOUT.get() / 10, 1)):
                        send(peer, None)
                    error = error_of(work)
                    send(peer, work.get() if error is None else _for_subscriber(error))
        finally:
            # Other hosts may be waiting for that update.
            wait_for(work)
            self._leave(key, mirror, peer)
            peer.close()

    def _join(self, key: str, subscriber: object) -> Mirror:
        with self._lock:
            mirror = self._mirrors.setdefault(key, Mirror())
            with mirror.changed:
                mirror.plans[subscriber] = {}
        return mirror

    def _update(self, mirror: Mirror, subscriber: object, request: Fetch) -> Ready:
        update = Update(self._connected(), mirror, request)
        with mirror.turn:
            plan = update.run(subscriber)
            mirror.lease(subscriber, plan)
        placements = None if plan.id == request.plan else plan.placements
        sizes = {arena.id: arena.size for arena in plan.arenas}
        return Ready(plan.id, placements, sizes, self._descriptors.name, update.bytes_moved)

    def _leave(self, key: str, mirror: Mirror | None, subscriber: object) -> None:
        with self._lock:
            self._subscribers -= 1
            if not self._subscribers:
                os._exit(0)
            if mirror is None:
                return
            mirror.release(subscriber)
            with mirror.changed:
                del mirror.plans[subscriber]
                if not mirror.plans:
                    del self._mirrors[key]
        with mirror.turn:
            mirror.free_unused()


def _for_subscriber(error: BaseException) -> StoreError:
    """After any error but a timeout, the subscriber tries the volumes itself."""
    if isinstance(error, StoreTimeoutError):
        return error
    return StoreError(str(error) if isinstance(error, FerruleError) else repr(error))


def main() -> None:
    listener, name, welcome = load(sys.stdin.buffer)
    if os.fork():
        os._exit(0)
    # It may outlive the reader that started it, so it keeps neither its pipes nor its folder.
    os.chdir("/")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nowhere, fd)
    # A relay has a job of its own, which is no user's: it is not listed, and writes no timeline.
    set_unchecked("trace", None)
    start_job(welcome.secret)
    withdraw_invitation()
    _Relay(name, welcome).run(socket.socket(fileno=listener))
