"""This process's connection to one store."""

from __future__ import annotations

import atexit
import os
import time
from _pickle import dumps, loads
from _thread import RLock, allocate_lock

from ferrule._errors import FerruleValueError
from ferrule._future import Future, wait_all
from ferrule._hints import TypeVar
from ferrule._messaging import job
from ferrule._native.segment import set_copy_threads
from ferrule.actor import SupervisionError
from ferrule.buffer import host_id
from ferrule.store._checks import check_name
from ferrule.store._errors import NoStoreError
from ferrule.store._operation import Operation, after, background
from ferrule.store._registry import look_up
from ferrule.store._settings import COPY_THREADS

T = TypeVar("T")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from ferrule.store._access import Memory
    from ferrule.store._operation import Steps
    from ferrule.store._pool import Location
    from ferrule.store._registry import StoreInfo
    from ferrule.store._tracker import Trace

#: Each keeps a segment alive.
_MOST_SPARES = 4

_clients: dict[str, Client] = {}
#: By store: this process's last call of initialize or shutdown, while it is under way.
_turns: dict[str, Future[None]] = {}
_lock = RLock()


class Client:
    store: StoreInfo

    def __init__(self, name: str) -> None:
        self.name, self.host = name, host_id()
        self.closed = False
        #: By segment. The controller says when to forget one.
        self.memory: dict[int, Memory] = {}
        #: Room for the next small put, by volume asked for and size class.
        self._spares: dict[tuple[int, int], Location] = {}
        #: The tickets that the controller has yet to be told are done with.
        self.released: list[int] = []
        self.bytes_read = self.bytes_written = self.message_bytes = self.round_trips = 0
        self.lock, self._sending = allocate_lock(), allocate_lock()
        self._id = self._tickets = 0
        self._volumes: dict[int, int] = {}
        #: By key: the last put or delete, while it is under way.
        self.changes: dict[str, Future[Any]] = {}
        self._connected = Operation(self._connect(_turns.get(name)))

    def _connect(self, turn: Future[None] | None) -> Steps[None]:
        try:
            if turn is not None:
                yield turn
            self.store = yield from look_up(self.name)
            controller = self.store.controller
            yield (joined := controller.join.call_one(job().address.host_id, _age()))
            self._request, [self._link] = controller.request, controller._links()
            self._id = joined.get()
            if threads := COPY_THREADS.get():
                set_copy_threads(threads)
        except BaseException as error:
            self.close()
            if isinstance(error, SupervisionError):
                raise self._ended(error) from None
            raise
        self._link.ended.add_done_callback(lambda _: self.close())
        # Last registered, first run: before the job stops its procs.
        atexit.unregister(_finish_changes)
        atexit.register(_finish_changes)

    def close(self) -> None:
        with _lock:
            if _clients.get(self.name) is self:
                del _clients[self.name]
        self.closed = True
        self.memory.clear()

    def _ended(self, cause: SupervisionError) -> NoStoreError:
        if cause.stopped:
            return NoStoreError(f"The store {self.name!r} has been shut down.")
        return NoStoreError(
            f"The store {self.name!r} has lost its controller, and with it all keys. Call "
            f"shutdown(), and initialize() again. {cause}"
        )

    def run(self, steps: Steps[T], keys: Iterable[str], changes: bool = False) -> Future[T]:
        """Starts a call, after this process's earlier puts and deletes of these keys."""
        with self.lock:
            pending = self.changes
            earlier = [pending[key] for key in keys if key in pending] if pending else None
            mine: list[Operation[T]] = []
            if changes:
                if earlier or not self._id:
                    steps = self._after(earlier or (), steps, (), None)
                operation = Operation(self._changing(keys, steps, mine))
                mine.append(operation)
                pending.update(dict.fromkeys(keys, operation))
            elif earlier or not self._id:
                # Later changes must not get ahead of a read that has to wait its turn.
                sent: Future[None] = Future()
                pending.update(dict.fromkeys(keys, sent))
                operation = Operation(self._after(earlier or (), steps, keys, sent))
            else:
                operation = Operation(steps)
        return operation.start()

    def _after(
        self,
        earlier: Sequence[Future[Any]],
        steps: Steps[T],
        keys: Iterable[str],
        sent: Future[None] | None,
    ) -> Steps[T]:
        try:
            yield after(self._connected)
            self._connected.get()
            for change in dict.fromkeys(earlier):
                yield after(change)
            first = next(steps)
        finally:
            if sent is not None:
                self._make_way(keys, sent)
                sent._resolve(None)
        yield first
        return (yield from steps)

    def _make_way(self, keys: Iterable[str], finished: Future[Any]) -> None:
        with self.lock:
            for key in keys:
                if self.changes.get(key) is finished:
                    del self.changes[key]

    def _changing(self, keys: Iterable[str], steps: Steps[T], mine: list[Operation[T]]) -> Steps[T]:
        try:
            return (yield from steps)
        finally:
            self._make_way(keys, mine.pop())

    def ticket(self) -> int:
        with self.lock:
            self._tickets += 1
            return self._tickets

    def take_spare(self, kind: tuple[int, int]) -> Location | None:
        with self.lock:
            return self._spares.pop(kind, None)

    def keep_spare(self, kind: tuple[int, int], spare: Location) -> tuple[int, int] | None:
        """Gives the kind of one that must go back to make room."""
        with self.lock:
            self._spares[kind] = spare
            if len(self._spares) <= _MOST_SPARES:
                return None
            oldest = next(iter(self._spares))
            del self._spares[oldest]
            return oldest

    def volume_for(self, rank: int) -> int:
        volume = self._volumes.get(rank)
        if volume is None:
            strategy, hosts = self.store.strategy, [volume.host for volume in self.store.volumes]
            volume = strategy.choose(rank, self.host, hosts)
            if type(volume) is not int or not 0 <= volume < len(hosts):
                raise FerruleValueError(
                    f"{type(strategy).__name__}.choose gave {volume!r}, which is not the index "
                    f"of one of the {len(hosts)} volumes."
                )
            self._volumes[rank] = volume
        return volume

    def count_messages(self, trace: Trace | None, nbytes: int, round_trips: int) -> None:
        with self.lock:
            self.message_bytes += nbytes
            self.round_trips += round_trips
        if trace:
            trace.message_bytes += nbytes
            trace.round_trips += round_trips

    def ask(self, trace: Trace | None, name: str, *args: object) -> Steps[Any]:
        with self._sending:
            released = self._take_released() if self.released else ()
        message = dumps((self._id, released, name, args), 5)
        yield (reply := self._request.call_one(message))
        try:
            answer = reply.get()
        except SupervisionError as error:
            self.close()
            raise self._ended(error) from None
        self.count_messages(trace, len(message) + len(answer), 1)
        result, gone = loads(answer)
        for segment in gone:
            self.memory.pop(segment, None)
        if isinstance(result, Exception):
            if isinstance(result, NoStoreError):
                self.close()
            raise result
        return result

    def finish(self, trace: Trace | None, ticket: int, soon: bool = False) -> None:
        """Lets go of what a ticket holds, without waiting. A message of its own would add a third
        to a small get, so with `soon` it may go with the next one, or after a millisecond."""
        self.released.append(ticket)
        if soon:
            background().notice(self)
        else:
            self.send_releases(trace)

    def _take_released(self) -> list[int]:
        with self.lock:
            return [self.released.pop() for _ in range(len(self.released))]

    def send_releases(self, trace: Trace | None = None) -> None:
        # Under a lock, so that no later request gets ahead of it.
        with self._sending:
            tickets = self._take_released()
            if tickets and not self.closed:
                message = dumps((self._id, tickets), 5)
                # Unlike a broadcast, this neither waits for room nor minds a store that has ended.
                self._link.tell("finish", message)
                self.count_messages(trace, len(message), 0)

    def attend(self) -> None:
        background().neglected.pop(self, None)
        self.send_releases()


class Hold:
    """Keeps a version's memory from reuse for as long as a view of it lives."""

    def __init__(self, client: Client, ticket: int) -> None:
        self._client, self._ticket, self._tasks = client, ticket, background().tasks

    def __del__(self) -> None:
        # This may run anywhere, even under a lock. In a forked child nobody reads either queue.
        self._client.released.append(self._ticket)
        self._tasks.put(self._client.send_releases)


def _age() -> float:
    """Seconds since this process started."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def client_for(name: str) -> Client:
    client = _clients.get(name) if type(name) is str else None
    if client is None:
        check_name(name)
        with _lock:
            client = _clients.get(name)
            if client is None:
                client = _clients[name] = Client(name)
                client._connected.start()
    return client


def unfinished_changes(name: str) -> list[Future[Any]]:
    with _lock:
        client, turn = _clients.get(name), _turns.get(name)
    return [*([turn] if turn else ()), *(client.changes.copy().values() if client else ())]


def hold_calls(name: str, turn: Future[None]) -> None:
    """Later calls wait for `turn`, and then go to the store that has this name by then."""
    with _lock:
        _turns[name] = turn
        client = _clients.pop(name, None)
    turn.add_done_callback(lambda _: _resume(name, client, turn))


def _resume(name: str, client: Client | None, turn: Future[None]) -> None:
    with _lock:
        if _turns.get(name) is turn:
            del _turns[name]
        if client is not None and turn._error is not None and not client.closed:
            _clients.setdefault(name, client)
    if client is not None and turn._error is None:
        client.close()


def _finish_changes() -> None:
    for name in list(_clients):
        wait_all(unfinished_changes(name), None if job().grace_period() >= 1 else 0)
    for client in list(_clients.values()):
        client.memory.clear()


def _after_fork() -> None:
    global _lock
    _lock = RLock()
    for client in list(_clients.values()):
        client.lock, client._sending = allocate_lock(), allocate_lock()
        client.close()
    _turns.clear()


os.register_at_fork(after_in_child=_after_fork)
