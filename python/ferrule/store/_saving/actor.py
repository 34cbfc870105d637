"""The saver: it loads the folder into a new store, and then makes one save after another.

Before a save, it loads again what the store has lost with a volume.

It keeps nothing that the folder and the controller do not have, so supervision can restart it at
any moment.
"""

from __future__ import annotations

from contextlib import suppress
from threading import Lock
from time import time_ns
from typing import TypeAlias, TypeVar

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
    listing,
)
from ferrule.store._protocol import (
    BeginSaving,
    CountFlushes,
    NextSave,
    NoteLoaded,
    NoteReloaded,
    ReportSave,
    SaveEverything,
    SaveOrder,
    VersionToSave,
)
from ferrule.store._registry import StoreInfo
from ferrule.store._saving.folder import Folder, is_full
from ferrule.store._saving.loading import load_version
from ferrule.store._saving.manifest import Contents, SavedFile, SavedVersion
from ferrule.store._saving.writing import CHUNK, write_version

T = TypeVar("T")
#: One key's saved versions, by number and id.
_OnDisk: TypeAlias = dict[tuple[int, str], SavedVersion]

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
        #: The files that were broken when the store began, of which its user has been told.
        self._known_broken: set[SavedFile] = set()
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
    def load(self, key: str, saved: SavedVersion, keep: int) -> str:
        """Puts one of a key's last `keep` saved versions. If it is damaged, says how."""
        damage = ""
        try:
            self._load(self._opened(), key, saved)
        except DamagedFileError as error:
            damage, versions = str(error), self._opened().contents[key]
            if older := listing(str(it.version) for it in versions[:-keep]):
                damage += (
                    f" The folder also has version {older} of {key!r}, until that key is next put: "
                    f"initialize() loads them with keep={len(versions)}."
                )
        self._run(self._client.ask(NoteLoaded(key, saved.version, saved.id, damage)))
        return damage

    @endpoint
    def begin(self) -> None:
        """Nothing is saved before this."""
        self._run(self._client.ask(BeginSaving()))

    def __cleanup__(self, exc: BaseException | None) -> None:
        with self._tidying:
            pass

    def _load(self, folder: Folder, key: str, saved: SavedVersion, again: bool = False) -> None:
        client = self._client
        for attempt in range(1, _LOAD_ATTEMPTS + 1):
            ticket = client.new_ticket()
            try:
                return self._run(
                    load_version(client, folder, key, saved, ticket, self._buffer, again), ticket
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
        if self._folder is None and not order.whole:
            client.release(ticket)
            return self._run(client.ask(SaveEverything()))
        error, skipped, undeleted, start = "", {}, None, time_ns()
        try:
            for key, version in order.reloads:
                self._reload(key, version)
            try:
                if self._is_replaced() and not order.whole:
                    return self._run(client.ask(SaveEverything()))
                skipped = self._save_making_room(order)
            except (OSError, StoreError, MemoryError) as failure:
                undeleted = self._undeleted(order) if is_full(failure) else None
                error = self._explain(failure, undeleted)
        finally:
            client.release(ticket)
        flushes = self._run(client.ask(CountFlushes()))
        if flushes and not (order.whole and error) and not self._is_intact():
            if not order.whole:
                return self._run(client.ask(SaveEverything()))
            error = f"Cannot save to {self._path}: something else removes or changes its files."
        if is_tracing() and order.keys:
            details: dict[str, object] = {"keys": len(order.keys), "error": error}
            record_span("save", "store", start, time_ns(), details)
        with self._tidying:
            self._run(client.ask(ReportSave(order.mark, error, skipped, flushes, undeleted)))
            if self._folder is not None and not error:
                # A large file takes a while to remove, which `flush` need not wait for. What
                # cannot be removed now is tried again after the next save.
                with suppress(OSError):
                    self._folder.remove_unlisted()
        if error and error != self._last_complaint:
            complain(f"ferrule: {error}")
        self._last_complaint = error

    def _explain(self, failure: BaseException, undeleted: list[str] | None) -> str:
        why = str(failure) if isinstance(failure, SaveError) else f"{self._path}: {failure}."
        error = f"Cannot save to {why} The folder still has what was saved before."
        if undeleted:
            error += (
                f" That includes {listing(map(repr, undeleted), 8)}, deleted since. To give up "
                f"such a key for its room, call flush({undeleted[0]!r})."
            )
        return error

    def _is_replaced(self) -> bool:
        """If the folder is no longer the one that was opened, lets go of that one."""
        if self._folder is not None and not self._folder.is_still_there():
            self._folder.close()
            self._folder = None
        return self._folder is None

    def _is_intact(self) -> bool:
        """Whether the disk still has what the saver wrote, as far as names and sizes show."""
        folder = self._folder
        try:
            if folder is None or not (folder.is_still_there() and folder.has_manifest()):
                return False
            return folder.broken_files() <= self._known_broken
        except OSError:
            return False

    def _reload(self, key: str, version: VersionToSave) -> None:
        number, is_damaged = version.number, False
        try:
            listed = self._opened().contents.get(key, [])
            for saved in listed:
                if (saved.version, saved.id) == version[:2]:
                    return self._load(self._opened(), key, saved, again=True)
            why = f"Version {number} of {key!r} is not in the folder; put it again."
            if listed:
                why += (
                    f" The folder has version {listing(str(it.version) for it in listed)}, for a "
                    "new store after shutdown(save=False)."
                )
        except DamagedFileError as error:
            why, is_damaged = str(error), self._folder is not None
        except (OSError, StoreError, MemoryError) as error:
            why = f"It cannot be loaded from the folder. {error}"
        self._run(self._client.ask(NoteReloaded(0, key, number, version.id, why, is_damaged)))

    def _undeleted(self, order: SaveOrder) -> list[str] | None:
        """The deleted keys that the folder has, if that is known."""
        if self._folder is None:
            return None
        try:
            self._folder.sync()
        except OSError:
            return None
        named = (key for key in self._folder.contents if order.whole or key in order.keys)
        return sorted(key for key in named if not order.keys.get(key))

    def _save_making_room(self, order: SaveOrder) -> dict[str, str]:
        folder = self._opened()
        try:
            return self._save(folder, order)
        except OSError as error:
            gone = folder.contents.keys() & order.may_go_first
            if not (gone and is_full(error)):
                raise
        folder.commit({key: it for key, it in folder.contents.items() if key not in gone})
        folder.remove_unlisted()
        return self._save(folder, order)

    def _save(self, folder: Folder, order: SaveOrder) -> dict[str, str]:
        """Saves all of these keys or none, but for lost keys. Says why each of those is left."""
        before, skipped = folder.contents, {}
        contents: Contents = {} if order.whole else dict(before)
        broken = folder.broken_files() if order.whole else set()
        try:
            for key, versions in order.keys.items():
                on_disk = _usable(before.get(key, []), versions, broken)
                if versions and versions[-1].parts is None and versions[-1][:2] not in on_disk:
                    contents[key] = list(on_disk.values())
                    skipped[key] = (
                        f"Version {versions[-1].number} of {key!r} was lost with its volume, and "
                        "is not in the folder. Put it again, or delete the key."
                    )
                else:
                    contents[key] = self._save_key(folder, key, versions, on_disk)
            contents = {key: versions for key, versions in contents.items() if versions}
            if contents != before or (order.whole and not folder.has_manifest()):
                folder.commit(contents)
            folder.sync()
        except BaseException:
            folder.remove_unlisted()
            raise
        if order.whole:
            self._known_broken = broken
        if before.keys() - contents.keys():
            # Whoever deletes a key may be waiting for its room.
            with suppress(OSError):
                folder.remove_unlisted()
        return skipped

    def _save_key(
        self, folder: Folder, key: str, versions: list[VersionToSave], on_disk: _OnDisk
    ) -> list[SavedVersion]:
        if versions and all(version[:2] in on_disk for version in versions):
            # It is unchanged, so it keeps the older versions that a small `keep` left unloaded.
            return list(on_disk.values())
        return [
            on_disk.get(version[:2])
            or self._run(write_version(self._client, folder, key, version, self._buffer))
            for version in versions
            if version.parts is not None or version[:2] in on_disk
        ]


def _usable(
    listed: list[SavedVersion], versions: list[VersionToSave], broken: set[SavedFile]
) -> _OnDisk:
    """One that came damaged counts too: its entry stays, for whoever restores the file."""
    excused = {version[:2] for version in versions if version.came_damaged}
    return {
        (saved.version, saved.id): saved
        for saved in listed
        if broken.isdisjoint(saved.files()) or (saved.version, saved.id) in excused
    }
