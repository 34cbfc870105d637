"""The saver: it loads the folder into a new store, and then makes one save after another.

It keeps nothing that the folder and the controller do not have, so supervision can restart it at
any moment.
"""

from __future__ import annotations

from contextlib import suppress
from threading import Lock
from time import time_ns
from typing import TypeVar

from ferrule._runtime import is_tracing
from ferrule._text import complain
from ferrule._threads import start_thread
from ferrule._timeline import record_span
from ferrule.actor import Actor, endpoint
from ferrule.store._client.connection import Client
from ferrule.store._client.runner import Work
from ferrule.store._errors import (
    DamagedFileError,
    NoStoreError,
    PutAgainError,
    SaveError,
    StoreError,
    StoreTimeoutError,
    VolumeLostError,
    exit_for_restart,
)
from ferrule.store._protocol import (
    BeginSaving,
    NextSave,
    NoteLoaded,
    ReportSave,
    SaveEverything,
    SaveOrder,
)
from ferrule.store._registry import StoreInfo
from ferrule.store._saving.folder import Folder
from ferrule.store._saving.loading import load_version
from ferrule.store._saving.manifest import Contents, SavedVersion
from ferrule.store._saving.writing import CHUNK, write_version

T = TypeVar("T")

#: More seconds than the controller lets a `NextSave` wait.
_PATIENCE = 3600.0
#: How often the load of a version begins again, each time because a proc of the store has died.
_LOAD_ATTEMPTS = 3


class Saver(Actor):
    def __init__(self, name: str, store: StoreInfo, path: str) -> None:
        self._client, self._path = Client(name, None, lambda _: None, store=store), path
        self._folder: Folder | None = None
        self._buffer = bytearray(CHUNK)
        self._last_complaint = ""
        self._tidying = Lock()
        start_thread("store-save", self._save_forever)

    def _run(self, work: Work[T], *tickets: int) -> T:
        """If the work fails, `tickets` are released."""
        return self._client.start(work, (), tickets=tickets).get()

    def _opened(self) -> Folder:
        folder = self._folder = self._folder or Folder(self._path)
        return folder

    @endpoint
    def contents(self) -> Contents:
        return self._opened().contents

    @endpoint
    def load(self, key: str, saved: SavedVersion) -> str:
        """Puts a saved version. If it is damaged, says how."""
        damage = ""
        try:
            self._load(self._opened(), key, saved)
        except DamagedFileError as error:
            damage = str(error)
        self._run(self._client.ask(NoteLoaded(key, saved.version, saved.id, damage)))
        return damage

    @endpoint
    def begin(self) -> None:
        """Nothing is saved before this."""
        self._run(self._client.ask(BeginSaving()))

    def __cleanup__(self, exc: BaseException | None) -> None:
        with self._tidying:
            pass

    def _load(self, folder: Folder, key: str, saved: SavedVersion) -> None:
        client = self._client
        for attempt in range(1, _LOAD_ATTEMPTS + 1):
            ticket = client.new_ticket()
            try:
                return self._run(
                    load_version(client, folder, key, saved, ticket, self._buffer), ticket
                )
            except (PutAgainError, VolumeLostError):
                if attempt == _LOAD_ATTEMPTS:
                    raise

    def _save_forever(self) -> None:
        try:
            while True:
                with suppress(StoreTimeoutError):
                    self._save_next()
        except NoStoreError:
            pass
        except BaseException as error:
            exit_for_restart("the store's saver", error)

    def _save_next(self) -> None:
        client = self._client
        ticket = client.new_ticket()
        order = self._run(client.ask(NextSave(ticket), wait=_PATIENCE), ticket)
        if order is None:
            return
        error, skipped, start = "", {}, time_ns()
        try:
            if self._folder is not None and not self._folder.is_still_there():
                self._folder.close()
                self._folder = None
            if self._folder is None and not order.whole:
                client.release(ticket)
                return self._run(client.ask(SaveEverything()))
            skipped = self._save(order)
        except (OSError, StoreError, MemoryError) as failure:
            why = str(failure) if isinstance(failure, SaveError) else f"{self._path}: {failure}."
            error = f"Cannot save to {why} The folder still has what was saved before."
        client.release(ticket)
        if is_tracing():
            details: dict[str, object] = {"keys": len(order.keys), "error": error}
            record_span("save", "store", start, time_ns(), details)
        with self._tidying:
            self._run(client.ask(ReportSave(order.mark, error, skipped)))
            if self._folder is not None and not error:
                # A large file takes a while to remove, which `flush` need not wait for. What
                # cannot be removed now is tried again after the next save.
                with suppress(OSError):
                    self._folder.remove_unlisted()
        if error and error != self._last_complaint:
            complain(f"ferrule: {error}")
        self._last_complaint = error

    def _save(self, order: SaveOrder) -> dict[str, str]:
        """Saves all of these keys or none, but for lost keys. Says why each of those is left."""
        folder = self._opened()
        contents: Contents = {} if order.whole else dict(folder.contents)
        skipped = {}
        try:
            for key, versions in order.keys.items():
                before = folder.contents.get(key, [])
                on_disk = {(saved.version, saved.id): saved for saved in before}
                if versions and versions[-1].parts is None and versions[-1][:2] not in on_disk:
                    contents[key] = before
                    skipped[key] = (
                        f"Version {versions[-1].number} of {key!r} was lost with its volume before "
                        "it was saved. Put it again, or delete the key."
                    )
                    continue
                contents[key] = [
                    on_disk.get(version[:2])
                    or self._run(write_version(self._client, folder, key, version, self._buffer))
                    for version in versions
                    if version.parts is not None or version[:2] in on_disk
                ]
            contents = {key: versions for key, versions in contents.items() if versions}
            if contents != folder.contents:
                folder.commit(contents)
            folder.sync()
        except BaseException:
            folder.remove_unlisted()
            raise
        return skipped
