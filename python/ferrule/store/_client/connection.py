"""This process's connection to one store, and the order of its calls.

A call comes after this process's earlier puts and deletes of the same keys. Usually there are none
under way, and its first message is sent at once. Otherwise it waits for them in the background.

Any thread may use a `Client`. `lock` guards its counters, spares and `last_calls`, and is never
held across a wait or a message.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import CORO_CREATED, getcoroutinestate
from itertools import count
from threading import Lock
from typing import Any, TypeAlias, TypeVar

from ferrule._errors import FerruleValueError
from ferrule._future import (
    Future,
    is_settled,
    resolved,
    set_exception,
    set_result,
    succeeded,
    time_left,
)
from ferrule._messaging import job, why_no_path
from ferrule._native.segment import set_copy_threads
from ferrule._native.tensor import describe
from ferrule._threads import in_thread
from ferrule.actor import SupervisionError, UnreachableError
from ferrule.buffer import RDMABuffer, host_id
from ferrule.store._client.guest import Heartbeats, accept, accept_volumes, visit
from ferrule.store._client.requests import Exchange, Line, is_death
from ferrule.store._client.runner import Operation, Work, background, pause, until
from ferrule.store._errors import NoStoreError, StoreError, no_answer
from ferrule.store._protocol import ListVolumes, Location, Request
from ferrule.store._registry import (
    FIRST_PROCESS,
    RemoteStore,
    StoreInfo,
    Welcome,
    find_registry,
    no_store,
)
from ferrule.store._settings import COPY_THREADS, TIMEOUT
from ferrule.store._tracker import Trace
from ferrule.store._volume import SegmentMapping
from ferrule.store._wire import decode_reply, encode_release, encode_request

T = TypeVar("T")

#: The most spare slots that a client holds. Each one keeps a whole segment from being freed.
_MOST_SPARES = 4
#: How often a process tries to join, if each time the controller dies before it answers.
_JOIN_ATTEMPTS = 5


class Mapped:
    """A segment that this process has mapped."""

    __slots__ = ("mapping", "view", "written")

    def __init__(self, mapping: SegmentMapping) -> None:
        self.mapping, self.view = mapping, describe(mapping)
        #: The offsets of the large slots whose pages this process has faulted in.
        self.written: set[int] = set()

    def __del__(self) -> None:
        # Unmapping lets go of the GIL. A daemon thread that does so inside native code, such as
        # the view's destructor, aborts an interpreter that is exiting. So the mapping goes last.
        with suppress(AttributeError):  # `__init__` was interrupted.
            del self.view


SegmentMemory: TypeAlias = Mapped | RDMABuffer


class Client:
    #: Set once it has connected.
    store: StoreInfo

    def __init__(
        self,
        name: str,
        after: Future[None] | None,
        on_close: Callable[[Client], None],
        welcome: Welcome | None = None,
        store: StoreInfo | None = None,
    ) -> None:
        """It connects once `after`, an `initialize` or `shutdown` that is under way, has ended.

        With `welcome` it is the guest of that store, whatever this job has under the name. With
        `store` it is a client of that one, which the registry may not know yet.
        """
        self._welcome = welcome
        self._heartbeats: Heartbeats | None = None
        #: The key of the store's job.
        self.secret = job().secret
        self.name, self.host = name, host_id()
        self.closed, self._on_close = False, on_close
        #: By segment. The controller says when to forget one.
        self.memory: dict[int, SegmentMemory] = {}
        #: Slots for the next small put, by the volume asked for and the size class.
        self._spares: dict[tuple[int, int], Location] = {}
        #: Tickets that this process has released, and that the controller has yet to be told of.
        self._released: set[int] = set()
        self.bytes_read = self.bytes_written = self.message_bytes = self.round_trips = 0
        self.lock = Lock()
        self._session = 0
        self.new_ticket: Callable[[], int] = count(1).__next__
        #: Whether the strategy has no choice, so that a put need not find out its rank.
        self.has_one_volume = False
        self._volume_by_rank: dict[int, int] = {}
        #: By key: what the next call on that key must wait for.
        self.last_calls: dict[str, Future[Any]] = {}
        self._background = background()
        self._connecting = Operation(self._connect(store), after or resolved(None))
        self._connecting.start()

    async def _connect(self, store: StoreInfo | None) -> None:
        try:
            self.store = store or await self._find_store()
            self._line = Line(self.store.controller, self._on_restart, self.close)
            session = await self._join()
            if self._welcome:
                self._heartbeats = Heartbeats(session, self.secret)
                self._heartbeats.send_to(*self.store.controller._links())
            if threads := COPY_THREADS.get():
                set_copy_threads(threads)
            self._session = self._line.session = session
        except BaseException as error:
            self.close()
            if isinstance(error, SupervisionError):
                raise self._store_ended(error) from None
            raise
        self._line.watch()

    async def _join(self, attempts: int = _JOIN_ATTEMPTS) -> int:
        caller = job().address.host_id, _process_age(), self.is_guest
        joined = self.store.controller.join.call_one(*caller)
        try:
            return await self._result(joined, self._controller())
        except SupervisionError as error:
            if attempts == 1 or not is_death(error):
                raise
        return await self._join(attempts - 1)

    def _on_restart(self) -> None:
        """A new controller knows of no spare, and would not say when to unmap a segment."""
        with self.lock:
            self._spares.clear()
        self.memory = {}
        if self._heartbeats:
            self._heartbeats.send_to(*self.store.controller._links())

    async def _find_store(self) -> StoreInfo:
        if self._welcome is None:
            registry = await self._result(find_registry(), FIRST_PROCESS)
            if registry is None:
                raise no_store(self.name, [])
            found = await self._result(registry.find.call_one(self.name), FIRST_PROCESS)
            if isinstance(found, StoreInfo):
                return found
            if not isinstance(found, RemoteStore):
                raise no_store(self.name, found)
            await until(visiting := in_thread("store-setup", partial(visit, found)))
            self._welcome = visiting.get()
        self.secret = self._welcome.secret
        return accept(self._welcome)

    @property
    def is_guest(self) -> bool:
        return self._welcome is not None

    def store_id(self) -> str:
        """The same in every client of one store, and never that of another."""
        return str(self._line.link.inbox)

    async def _result(self, reply: Future[T], who: str) -> T:
        if not await until(reply, TIMEOUT.get()):
            raise no_answer(who, TIMEOUT.get(), "The call was given up.")
        return reply.get()

    def check_connected(self) -> None:
        """Raises the error of a connection that failed."""
        if not self._session:
            self._connecting.get()

    def close(self) -> None:
        self.closed = True
        self._on_close(self)
        self.memory.clear()
        if self._heartbeats:
            self._heartbeats.stop()

    def _controller(self) -> str:
        return f"the controller of the store {self.name!r}"

    def _store_ended(self, cause: SupervisionError) -> NoStoreError:
        if cause.stopped:
            return NoStoreError(f"The store {self.name!r} has been shut down.")
        if self._welcome is not None:
            return NoStoreError(
                f"The store {self.name!r}, which is another job's, has ended or cannot be reached. "
                f"The next call connects again. {cause}"
            )
        if why_no_path(cause):
            return NoStoreError(f"This process cannot reach the store {self.name!r}. {cause}")
        if isinstance(cause, UnreachableError):
            return NoStoreError(
                f"The connection to the store {self.name!r} failed, though the store may still "
                f"run with all its keys. The next call connects again. {cause}"
            )
        return NoStoreError(
            f"The store {self.name!r} has lost its controller, which cannot be restarted or "
            f"reached. Call shutdown(), and initialize() again. {cause}"
        )

    def start(
        self, work: Work[T], keys: Sequence[str], changes: bool = False, tickets: Sequence[int] = ()
    ) -> Future[T]:
        """Starts a call in its turn. If it fails, `tickets` are released.

        Later calls on `keys` wait for its end if it `changes` them, and else for its first message.
        """
        call: _Call[T] | None = None
        try:
            with self.lock:
                last = self.last_calls
                earlier = [last[key] for key in keys if key in last] if last else []
                if not self._session:
                    earlier.append(self._connecting)
                if earlier:
                    call = queued = _QueuedCall(self, work, keys, changes, tickets, earlier)
                    last.update(dict.fromkeys(keys, queued.sent or call))
                elif changes:
                    call = _Call(self, work, keys, tickets)
                    for key in keys:
                        last[key] = call
                else:
                    call = _Call(self, work, (), tickets)
            call.start()
        except BaseException:
            if call is None:
                work.close()
            else:
                call.cancel()
            raise
        return call

    def unblock(self, keys: Sequence[str], blocker: Future[Any]) -> None:
        with self.lock:
            for key in keys:
                if self.last_calls.get(key) is blocker:
                    del self.last_calls[key]

    def take_spare(self, kind: tuple[int, int]) -> Location | None:
        with self.lock:
            return self._spares.pop(kind, None)

    def keep_spare(
        self, kind: tuple[int, int], spare: Location
    ) -> tuple[tuple[int, int], Location] | None:
        """Returns an older spare, and its kind, that must now be returned to the controller."""
        with self.lock:
            self._spares[kind] = spare
            if len(self._spares) <= _MOST_SPARES:
                return None
            oldest = next(iter(self._spares))
            return oldest, self._spares.pop(oldest)

    def volume_for(self, rank: int) -> int:
        volume = 0 if self.has_one_volume else self._volume_by_rank.get(rank)
        if volume is None:
            self.check_connected()
            strategy, hosts = self.store.strategy, [volume.host for volume in self.store.volumes]
            volume = strategy.choose(rank, self.host, hosts)
            if type(volume) is not int or not 0 <= volume < len(hosts):
                raise FerruleValueError(
                    f"{type(strategy).__name__}.choose gave {volume!r}, which is not the index "
                    f"of one of the {len(hosts)} volumes."
                )
            with self.lock:
                if len(hosts) == len(self.store.volumes):
                    self._volume_by_rank[rank], self.has_one_volume = volume, len(hosts) == 1
        return volume

    def count_messages(self, trace: Trace | None, nbytes: int, round_trips: int) -> None:
        with self.lock:
            self.message_bytes += nbytes
            self.round_trips += round_trips
        if trace:
            trace.message_bytes += nbytes
            trace.round_trips += round_trips

    async def ask(self, request: Request[T], trace: Trace | None = None, wait: float = 0.0) -> T:
        """One round trip. The controller may take `wait` seconds beyond the usual time limit."""
        if not self._session:
            self.check_connected()
        released = tuple(self._released.copy()) if self._released else ()
        line, number = self._line, self.new_ticket() if request.changes else 0
        message = encode_request(self._session, released, request, number)
        exchange, timeout = Exchange(request, number), TIMEOUT.get() + wait
        try:
            exchange.send(line.link, message)
            line.unanswered[exchange] = None
            if released:
                self._released.difference_update(released)
            reply = exchange.reply
            await pause(reply, exchange.sent_at + timeout)
            if succeeded(reply):
                answer = reply.get()
            else:
                answer = await self._answer_after_failure(exchange, released, timeout)
        finally:
            line.unanswered.pop(exchange, None)
            if number:
                self._released.add(number)
        self.count_messages(trace, len(message) + len(answer), 1)
        outcome, freed, roster = decode_reply(request, answer)
        for segment in freed:
            self.memory.pop(segment, None)
        if isinstance(outcome, Exception):
            if isinstance(outcome, NoStoreError):
                self.close()
            raise outcome
        if roster > self.store.roster and type(request) is not ListVolumes:
            await self._update_volumes()
        return outcome

    async def _answer_after_failure(
        self, exchange: Exchange, released: Sequence[int], timeout: float
    ) -> bytes:
        """Waits for the answer of a later controller, if there is one."""
        while True:
            link, reply = exchange.link, exchange.reply
            if not await until(reply, time_left(exchange.sent_at + timeout)):
                effect = "The call was given up, though a put or delete may yet take effect."
                raise no_answer(self._controller(), timeout, effect)
            try:
                return reply.get()
            except SupervisionError as error:
                if not (is_death(error) and self._line.follow(link)):
                    self.close()
                    raise self._store_ended(error) from None
            self._released.update(released)

    async def _update_volumes(self) -> None:
        roster, volumes = await self.ask(ListVolumes())
        if self._welcome:
            accept_volumes(volumes, self.secret)
        with self.lock:
            if roster > self.store.roster:
                self.store = self.store._replace(volumes=volumes, roster=roster)
                self._volume_by_rank, self.has_one_volume = {}, False

    def release(self, ticket: int, trace: Trace | None = None, lazily: bool = False) -> None:
        """Gives up what a ticket holds, without waiting.

        A message of its own would add a third to a small get. With `lazily` the ticket travels
        with the next request, or else after a millisecond.
        """
        self._released.add(ticket)
        if lazily:
            self._background.defer(self)
        else:
            self._send_released(trace)

    def release_from_finalizer(self, ticket: int) -> None:
        """Takes no lock. In a forked child it does nothing, since no worker reads this queue."""
        self._released.add(ticket)
        self._background.tasks.put(self._send_released)

    def on_tick(self) -> None:
        self._send_released()

    def _send_released(self, trace: Trace | None = None) -> None:
        # Tickets stay listed until they are sent. So no request can overtake a release, and an
        # interrupt loses none. The controller does not mind getting one twice.
        released = tuple(self._released.copy())
        if released and self._session and not self.closed:
            message = encode_release(self._session, released)
            self._line.release(message)
            self.count_messages(trace, len(message), 0)
        self._released.difference_update(released)


class _Call(Operation[T]):
    """An operation that later calls on `keys` wait for."""

    __slots__ = ("_client", "_keys", "_tickets")

    def __init__(
        self,
        client: Client,
        work: Work[T],
        keys: Sequence[str],
        tickets: Sequence[int],
        ready: Future[None] | None = None,
    ) -> None:
        Operation.__init__(self, work, ready)
        self._client, self._keys, self._tickets = client, keys, tickets

    def cancel(self) -> None:
        """After an interrupt in `Client.start`. The call ends in its turn, and unless it has
        begun it does nothing, since later calls may not know that they must wait for it."""
        if getcoroutinestate(self._work) == CORO_CREATED:
            self._work.close()
        self.recover()

    def _on_end(self, failed: bool) -> None:
        if failed:
            for ticket in self._tickets:
                self._client.release(ticket)
        if self._keys:
            self._client.unblock(self._keys, self)


class _QueuedCall(_Call[T]):
    """A call that begins once the `earlier` ones have ended."""

    __slots__ = ("_cancelled", "_earlier", "_ready", "sent")

    def __init__(
        self,
        client: Client,
        work: Work[T],
        keys: Sequence[str],
        changes: bool,
        tickets: Sequence[int],
        earlier: list[Future[Any]],
    ) -> None:
        self._ready: Future[None] = Future()
        super().__init__(client, work, keys, tickets, self._ready)
        self._earlier, self._cancelled = earlier, False
        #: For a read: later changes must not overtake its request.
        self.sent: Future[None] | None = None if changes else Future()

    def start(self) -> None:
        _settle_after(self._earlier, self._ready)
        super().start()

    def cancel(self) -> None:
        # A worker may be about to begin it, so that worker is the one to give it up.
        self._cancelled = True
        _settle_after(self._earlier, self._ready)
        self.recover()

    def _step(self) -> None:
        if self._cancelled and getcoroutinestate(self._work) == CORO_CREATED:
            self._work.close()
            self._on_end(True)
            set_exception(self, StoreError("The call was interrupted before it began."))
        else:
            super()._step()
        if self.sent is not None:
            sent, keys = self.sent, self._keys
            self.sent, self._keys = None, ()
            self._client.unblock(keys, sent)
            set_result(sent, None)

    def _on_end(self, failed: bool) -> None:
        super()._on_end(failed)
        self._earlier = []


def _settle_after(
    earlier: list[Future[Any]], ready: Future[None], first: int = 0, _: object = None
) -> None:
    """Settles `ready` once all of `earlier` have ended, whether or not they failed."""
    for index in range(first, len(earlier)):
        if not is_settled(earlier[index]):
            earlier[index].add_done_callback(partial(_settle_after, earlier, ready, index + 1))
            return
    set_result(ready, None)


def _process_age() -> float:
    """Seconds since this process started."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
