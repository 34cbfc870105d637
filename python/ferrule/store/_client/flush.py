"""Waiting for the store's folder to catch up."""

from __future__ import annotations

from ferrule._future import Future
from ferrule.store._client.connection import Client
from ferrule.store._errors import SaveError
from ferrule.store._protocol import Flush, Latest
from ferrule.store._settings import TIMEOUT

#: Extra seconds for the reply, so that the controller's own timeout, which says more, comes first.
_MARGIN = 1.0


def flush_store(
    client: Client, key: str | None, version: int | None, wait: float | None
) -> Future[None]:
    """It comes after this process's earlier changes of `key`, or with `None` of any key."""
    ticket = client.new_ticket()

    async def run() -> None:
        client.check_connected()
        if client.store.saver is None:
            raise SaveError(
                f"The store {client.name!r} has no folder to save to. Give initialize() a path=."
            )
        if key is not None and (version is not None or wait is not None):
            await client.ask(Latest(ticket, key, version, wait, or_equal=True), wait=wait or 0.0)
        await client.ask(Flush(ticket, key, TIMEOUT.get()), wait=_MARGIN)

    keys = list(client.last_calls.copy()) if key is None else [key]
    return client.start(run(), keys, tickets=[ticket])
