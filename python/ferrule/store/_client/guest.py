"""Being the client of another job's store: the visit to its gateway, and heartbeats."""

from __future__ import annotations

from pickle import loads
from time import sleep

from ferrule._errors import AllocationError, SerializationError, SupervisionError
from ferrule._future import deadline_after, succeeded, time_left, wait_for
from ferrule._messaging import (
    HOST_TIMEOUT,
    Address,
    Link,
    PeerHost,
    host_table,
    is_remote,
    job,
    parse_address,
    peer_host,
    resolve,
    route_to,
    routes_to,
)
from ferrule._serialize import dumps_whole
from ferrule.store._controller.guests import guest_inbox
from ferrule.store._errors import NoStoreError, no_answer
from ferrule.store._registry import RemoteStore, StoreInfo, Welcome
from ferrule.store._settings import TIMEOUT
from ferrule.store._volume import VolumeInfo

GATEWAY_INBOX = "gateway"


def welcome_to(store: StoreInfo, secret: bytes) -> Welcome:
    """All that a process of any job needs to be a client of this store."""
    [link] = store.controller._links()
    hosts = link.address.host_id, *(volume.job_host for volume in store.volumes)
    pickled = dumps_whole(store._replace(procs=[]))
    return Welcome(secret, job().address.host_id, routes_to(*hosts), pickled)


def _reach(remote: RemoteStore, wait: float) -> PeerHost:
    """Tries again for `wait` seconds while nothing answers. A pod's name, too, appears late."""
    deadline, pause = deadline_after(wait), 0.05
    while True:
        try:
            addresses = map(parse_address, remote.address.split(","))
            route = tuple((ip, port) for host, port in addresses for ip in resolve(host))
        except AllocationError as error:
            failure = f"Cannot connect to the store at {remote.address}. {error}"
        else:
            gateway = PeerHost("", route, remote.secret)
            if gateway.wait():
                return gateway
            # One is enough. A name may also stand for addresses at which nothing listens.
            if gateway.refusals:
                raise NoStoreError(
                    f"The connection to the store was refused ({'; '.join(gateway.refusals)}). "
                    "Both jobs need the same key file, from key= or else FERRULE_KEY_FILE, and "
                    "the same version of Ferrule."
                )
            failure = (
                f"Cannot connect to the store: {gateway.lost}. Is that job running, and is this "
                "what its store.address() gave?"
            )
        left = time_left(deadline)
        if left == 0:
            raise NoStoreError(failure)
        sleep(pause if left is None else min(pause, left))
        pause = min(pause * 1.5, 1.0)


def visit(remote: RemoteStore, wait: float = 0.0) -> Welcome:
    """Asks a store's gateway. It blocks."""
    gateway = _reach(remote, wait)
    try:
        # With no name, the connection is for whichever node listens on the port.
        link = Link(Address.of_process(""), GATEWAY_INBOX, "The store's gateway")
        link.dial_through(gateway)
        reply = link.ask("welcome")
        if not wait_for(reply, TIMEOUT.get()):
            raise no_answer(f"the store at {remote.address}", TIMEOUT.get(), "It was given up.")
        welcome = reply.get()
    except SupervisionError as error:
        raise NoStoreError(f"The store at {remote.address} has gone. {error}") from None
    finally:
        gateway.close()
    if not isinstance(welcome, Welcome):
        raise NoStoreError(f"The job at {remote.address} has no store for this one. {welcome}")
    link.conn.abort("the visit is over")
    # The gateway's port leads to every process of its host.
    return welcome._replace(routes=welcome.routes | {welcome.host_id: (gateway.reached.get(),)})


def accept(welcome: Welcome) -> StoreInfo:
    """Lets this process dial the store's hosts."""
    for host_id, route in welcome.routes.items():
        if host_id != job().address.host_id:
            host_table().add_foreign(host_id, route, welcome.secret)
    try:
        store: StoreInfo = loads(welcome.store)
    except Exception as error:
        raise SerializationError(f"Cannot unpickle the store's strategy: {error!r}") from error
    return store


def accept_volumes(volumes: list[VolumeInfo], secret: bytes) -> None:
    """For those that were added later. Their routes came with them."""
    for host_id in {volume.job_host for volume in volumes}:
        if is_remote(host_id):
            host_table().add_foreign(host_id, route_to(host_id), secret)


class Heartbeats:
    """The controller ends a guest's session once these stop."""

    def __init__(self, session: int, secret: bytes) -> None:
        self._inbox, self._secret, self._job = guest_inbox(session), secret, job()
        self._conn = self._job.node.connection()

    def send_to(self, controller: Link) -> None:
        """From now on, to the process that this link leads to. It does not block."""
        node, timeout = self._job.node, HOST_TIMEOUT.get()
        conn = self._conn = node.connection()

        def dial(address: tuple[str, int] | None) -> None:
            name, inbox = controller.address.node, self._inbox
            node.dial(
                conn, name, inbox, self._secret, wait=True, address=address, heartbeat=timeout
            )

        def located(_: object) -> None:
            if not is_remote(host := controller.address.host_id):
                return dial(None)
            reached = peer_host(host).reached
            reached.add_done_callback(lambda _: dial(reached.get()) if succeeded(reached) else None)

        controller.located.add_done_callback(located)

    def stop(self) -> None:
        if not self._job.forked:
            self._conn.abort("the guest has disconnected")
