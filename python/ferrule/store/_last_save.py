"""A store with a folder saves what is committed before it ends, by `shutdown` or with its job."""

from __future__ import annotations

from ferrule._errors import FerruleError
from ferrule._messaging import job
from ferrule._text import complain
from ferrule.store._client import Client, flush_store
from ferrule.store._errors import NoStoreError, SaveError
from ferrule.store._registry import StoreInfo

#: By store: the saves that this process will make when its job ends.
_at_exit: dict[str, _ExitSave] = {}


def save_before_shutdown(name: str, store: StoreInfo) -> None:
    # The process's usual client is waiting for this shutdown.
    client = Client(name, None, lambda _: None, store=store)
    try:
        flush_store(client, None, None, None).get()
    except (NoStoreError, SaveError) as error:
        raise SaveError(
            f"{error} The store was not shut down. Mend that and call shutdown() again, or give up "
            "what is unsaved with shutdown(save=False)."
        ) from None
    finally:
        client.close()


class _ExitSave:
    def __init__(self, name: str, store: StoreInfo) -> None:
        # It connects now, since no thread can start once Python is exiting.
        self._name, self._client = name, Client(name, None, self._forget, store=store)

    def _forget(self, _: Client) -> None:
        job().cancel_at_exit(self)
        if _at_exit.get(self._name) is self:
            del _at_exit[self._name]

    def __call__(self, grace: float) -> None:
        """After Ctrl-C, `grace` is below a second, and nothing is waited for."""
        if grace >= 1 and not self._client.closed:
            try:
                flush_store(self._client, None, None, None).get()
            except FerruleError as error:
                complain(f"ferrule: the store {self._name!r} ends with changes unsaved. {error}")


def save_at_exit(name: str, store: StoreInfo) -> None:
    """Has the job's exit wait for the saver before it stops any host that is allocated by now."""
    if store.saver is not None:
        save = _at_exit[name] = _at_exit.get(name) or _ExitSave(name, store)
        job().cancel_at_exit(save)
        job().at_exit(save)


def save_now_for_exit(name: str) -> None:
    if save := _at_exit.get(name):
        save(job().grace_period())
