"""Letting other jobs use a store.

A gateway is a TCP port with a key of its own, which comes from a key file. To whoever proves that
key it gives the job's own key, and the addresses of the store's processes.
"""

from __future__ import annotations

import os
from functools import partial
from pickle import dumps
from threading import Lock

from ferrule._errors import FerruleError, FerruleTypeError, FerruleValueError
from ferrule._future import Future
from ferrule._keys import derive, load_key
from ferrule._messaging import (
    JobLocal,
    chosen_address,
    format_address,
    job,
    new_id,
    own_addresses,
    parse_address,
    resolve,
)
from ferrule._messaging import listen as listen_on
from ferrule._native import channel
from ferrule._threads import start_thread
from ferrule.store._checks import DEFAULT_NAME, check_name, checked_wait
from ferrule.store._client.guest import GATEWAY_INBOX, visit, welcome_to
from ferrule.store._errors import StoreError
from ferrule.store._lifecycle import _result, in_turn
from ferrule.store._registry import RemoteStore, StoreInfo, Welcome, no_store, registry

#: By store, `listen` and secret: the address, and the node that listens there.
_gateways: JobLocal[dict[tuple[str, str | None, bytes], tuple[str, channel.Node]]] = JobLocal(
    lambda _: {}
)
_lock = JobLocal(lambda _: Lock())


def _secret(who: str, key: str | bytes | os.PathLike[str] | None) -> bytes:
    return derive(load_key(who, key), b"store")


def address(
    listen: str | None = None,
    key: str | bytes | os.PathLike[str] | None = None,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[str]:
    """Lets other jobs that hold the same key file `connect` to a store, while this process lives.

    Whoever holds the key can run code in this job.

    Args:
        listen: `HOST:PORT`, or `:PORT` for all of this host's addresses. By default the setting
            `address`, or else all, and a free port.
        key: The path or the text of a key file, by default `FERRULE_KEY_FILE`.
        store_name: The store, if the job has several.

    Returns:
        A future of `HOST:PORT`, or of several of them joined by commas. It holds no secret. The
        same arguments give the same address again.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        AllocationError: At the call, if the key is missing; from the future, if the port is taken.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        print(store.address(":29700").get())
    """
    check_name(store_name)
    if not isinstance(listen, (str, type(None))):
        raise FerruleTypeError(f"listen is a string such as ':29700', not {listen!r}.")
    host, port = (None, 0) if listen is None else parse_address(listen)
    secret = _secret("store.address()", key)

    def open_gateway() -> str:
        _welcome(store_name)
        ip = chosen_address() if host is None else None
        if host not in (None, "", "*", "0.0.0.0", "::"):
            ip = resolve(host)[0]
        gateways, name = _gateways.get(), (store_name, listen, secret)
        with _lock.get():
            if name not in gateways:
                gateways[name] = _open(store_name, ip, port, secret)
        return gateways[name][0]

    return in_turn(store_name, open_gateway, replaces_store=False)


def _open(store_name: str, ip: str | None, port: int, secret: bytes) -> tuple[str, channel.Node]:
    name = new_id()
    node = channel.Node(name, secret, channel.bind(name))
    inbox = node.open_inbox(GATEWAY_INBOX)
    port = listen_on(ip, port, node)
    start_thread("store-gateway", partial(_serve, store_name, inbox))
    return ",".join(format_address((at, port)) for at in ([ip] if ip else own_addresses())), node


def _welcome(name: str) -> Welcome:
    found = _result(_result(registry()).find.call_one(name))
    if isinstance(found, RemoteStore):
        raise StoreError(f"The store {name!r} is another job's. Use its address, {found.address}.")
    if not isinstance(found, StoreInfo):
        raise no_store(name, found)
    return welcome_to(found, job().secret)


def _serve(name: str, inbox: channel.Inbox) -> None:
    while True:
        if message := inbox.receive(None):
            conn, call, *_ = message
            answer: Welcome | str
            try:
                answer = _welcome(name)
            except FerruleError as error:
                answer = str(error)
            if call:
                conn.reply(call, False, dumps(answer, 5), None)


def connect(
    address: str,
    key: str | bytes | os.PathLike[str] | None = None,
    *,
    wait: float | None = None,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Joins another job's store. Every proc of this job can then use it, under `store_name`.

    `shutdown` then only disconnects. If that job ends, calls raise `NoStoreError` until one serves
    a store at the same address again.

    Args:
        address: What `store.address()` gave in that job.
        key: The path or the text of the same key file, by default `FERRULE_KEY_FILE`.
        wait: Seconds to keep trying if nothing answers there yet. A wrong key fails at once.
        store_name: What this job calls the store.

    Returns:
        A future that is done once the store has answered. This process's later calls wait for it.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        AllocationError: At the call, if the key is missing, malformed or open to other users.
        NoStoreError: Nothing answers there, the keys differ, or that job has no store.
        StoreError: This job has another store of that name.

    Example:
        store.connect("trainer-0:29700").get()
    """
    check_name(store_name)
    if not isinstance(address, str):
        hint = " Call get() on it." if isinstance(address, Future) else ""
        raise FerruleTypeError(f"address is HOST:PORT, not a {type(address).__name__}.{hint}")
    if not all(all(parse_address(each)) for each in address.split(",")):
        raise FerruleValueError(f"A store's address has a host and a port: {address!r}.")
    seconds = checked_wait(wait) or 0.0
    remote = RemoteStore(address, _secret("store.connect()", key))

    def join() -> None:
        is_own = visit(remote, seconds).secret == job().secret
        stores = _result(registry())
        if not _result(stores.add.call_one(store_name, remote)):
            found = _result(stores.find.call_one(store_name))
            if found != remote and not (is_own and isinstance(found, StoreInfo)):
                raise StoreError(
                    f"This job already has a store named {store_name!r}. Call shutdown() first, "
                    "or give connect() another store_name=."
                )

    # Connecting again must not end the calls that are under way.
    return in_turn(store_name, join, replaces_store=False)
