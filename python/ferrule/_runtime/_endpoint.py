"""The five ways to call an endpoint of a mesh."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from itertools import count
from operator import attrgetter
from threading import Lock
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import Future, copy_outcome, deadline_after, error_of, time_left
from ferrule._messaging import (
    Link,
    MeshReply,
    Reply,
    apply_backpressure,
    job,
    latest_process,
    make_head,
    queue_limit,
)
from ferrule._native.channel import Conn, Ticket, send_all
from ferrule._runtime._fanout import SHARE_FROM, share_call
from ferrule._runtime._ports import Port
from ferrule._runtime._supervision import report_lost_broadcast, watch_broadcasts
from ferrule._runtime._trace import STAMPED, is_tracing, recorder, stamping_pack
from ferrule._serialize import pack, size_of
from ferrule._shape import Extent, ValueMesh

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")


_is_broken = attrgetter("broken")
#: Seconds between the times that `choose` asks another process whether dead actors are back.
_LOOK_AGAIN_AFTER = 0.1


class _Actors(Protocol):
    """What an endpoint needs of its `ActorMesh`."""

    _name: str
    _extent: Extent

    def _links(self) -> list[Link]: ...


class Endpoint(Generic[P, R]):
    """One endpoint of a mesh of actors. Each way to call it has sent the message on return."""

    def __init__(self, mesh: _Actors, name: str) -> None:
        self._mesh, self._name = mesh, name
        self._what = f"the arguments of {mesh._name}.{name}"
        self._is_traced = is_tracing()
        self._pack = stamping_pack(f"{mesh._name}.{name}") if self._is_traced else pack
        self._links: list[Link] = []
        #: When `choose` may next look whether a dead actor is back.
        self._look_again_at = 0.0
        self._connect()

    def _connect(self) -> None:
        owner = job()
        head = make_head(self._name, self._mesh._extent, owner.address)
        self._head = head + STAMPED if self._is_traced else head
        if self._is_traced:
            # A forked child has yet to begin passing its events on.
            recorder().start()
        # The connections first: another thread that sees the new links must use them too.
        links = self._mesh._links()
        for earlier, link in zip(self._links, links, strict=False):
            if earlier.broken and earlier.job is owner:
                link.take_over(earlier)
        self._conns: list[Conn] = [link.conn for link in links]
        self._links = links
        self._job = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._mesh, self._name)

    def __repr__(self) -> str:
        return f"<endpoint {self._name} of {self._mesh!r}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        raise FerruleTypeError(
            f"{self._name} is an endpoint of a mesh. Use .call(), .call_one(), .choose(), "
            ".stream() or .broadcast()."
        )

    def _send_one(self, rank: int, args: Any, kwargs: Any) -> Reply[R]:
        payload, buffers = self._pack((args, kwargs), self._what)
        if self._job.forked or self._links[rank].broken:
            self._connect()
        link = self._links[rank]
        # A limit of 0 accepts only an empty queue. That is the usual case, and it saves looking
        # up the real limit.
        ticket = link.conn.call(self._head, rank, payload, buffers, 0)
        while ticket is None:
            ticket = link.conn.call(self._head, rank, payload, buffers, queue_limit())
            if ticket is None:
                apply_backpressure([link], len(self._head) + size_of(payload, buffers))
        return Reply(ticket, link, self._name)

    def _send_all(self, args: Any, kwargs: Any, replies: bool) -> list[Ticket]:
        payload, buffers = self._pack((args, kwargs), self._what)
        if self._job.forked or any(map(_is_broken, self._links)):
            self._connect()
        if not replies:
            for link in self._links:
                if not link.has_broadcast:
                    watch_broadcasts(link, self._name)
        if (size_of(payload, buffers) if buffers else len(payload)) >= SHARE_FROM:
            shared = share_call(self._links, self._head, payload, buffers, replies)
            if shared is not None:
                return shared
        tickets = send_all(self._conns, self._head, payload, buffers, 0, replies)
        while tickets is None:
            tickets = send_all(self._conns, self._head, payload, buffers, queue_limit(), replies)
            if tickets is None:
                apply_backpressure(self._links, len(self._head) + size_of(payload, buffers))
        return tickets

    def _each(self, args: Any, kwargs: Any) -> list[Reply[R]]:
        tickets = self._send_all(args, kwargs, True)
        return [Reply(t, link, self._name) for t, link in zip(tickets, self._links, strict=True)]

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls every actor. The future fails as soon as any of them does.

        Args:
            *args: The method's arguments, which are pickled before this returns.
            **kwargs: Its keyword arguments.

        Returns:
            A future of all the results. It fails with `ActorError` if the method raises, and with
            `SupervisionError` if the actor is gone.

        Raises:
            SerializationError: An argument cannot be pickled.
            MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
            SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.

        Example:
            losses = trainers.step.call(batch).get().values()
        """
        tickets, extent = self._send_all(args, kwargs, True), self._mesh._extent
        return MeshReply(tickets, self._links, self._name, lambda values: ValueMesh(extent, values))

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the one actor of a mesh of one.

        Args:
            *args: The method's arguments, which are pickled before this returns.
            **kwargs: Its keyword arguments.

        Returns:
            A future of the result. It fails with `ActorError` if the method raises, and with
            `SupervisionError` if the actor is gone.

        Raises:
            SerializationError: An argument cannot be pickled.
            MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
            SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.
            ValueError: The mesh has several actors.

        Example:
            loss = trainers.slice(gpus=0).step.call_one(batch).get()
        """
        if len(self._links) != 1:
            raise FerruleValueError(
                f"call_one needs a mesh of one actor, and {self._mesh._name} has "
                f"{self._mesh._extent}. Use call() or choose(), or slice() the mesh first."
            )
        return self._send_one(0, args, kwargs)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls one actor, taking the living ones in turn.

        Args:
            *args: The method's arguments, which are pickled before this returns.
            **kwargs: Its keyword arguments.

        Returns:
            A future of the result, which fails as that of `call_one` does.

        Raises:
            SerializationError: An argument cannot be pickled.
            MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
            SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.
        """
        return self._send_one(self._next_rank(), args, kwargs)

    def _next_rank(self) -> int:
        links = self._links
        # Each process begins at a rank of its own, so that many callers spread out.
        turns = links[0].turns.get(self._name) or links[0].turns.setdefault(
            self._name, count(int(self._job.address.id[:6], 16))
        )
        first = next(turns)
        for step in range(len(links)):
            rank = (first + step) % len(links)
            link = links[rank]
            if not (link.end_seen or link.found_dead_in) or self._is_alive(rank):
                break
            next(turns)
        return rank

    def _is_alive(self, rank: int) -> bool:
        """For an actor whose link has ended at some time. It does not wait for a restart."""
        link = self._links[rank]
        if link.broken and link.is_dead():
            keeper = link.place.keeper
            if keeper is not None and keeper.id == self._job.address.id:
                if latest_process(link.place).get().id != link.address.id:
                    self._connect()
            elif not time_left(self._look_again_at):
                self._look_again_at = deadline_after(_LOOK_AGAIN_AFTER)
                self._connect()
        return not self._links[rank].is_dead()

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Stream[R]:
        """Calls every actor, and gives a future for each result in the order of arrival.

        Args:
            *args: The method's arguments, which are pickled before this returns.
            **kwargs: Its keyword arguments.

        Returns:
            An iterator of futures. `async for` gives the results themselves.

        Raises:
            SerializationError: An argument cannot be pickled.
            MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
            SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.
        """
        return Stream(self._each(args, kwargs))

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls every actor and wants no result. A failure goes to the mesh's owner.

        Args:
            *args: The method's arguments, which are pickled before this returns.
            **kwargs: Its keyword arguments.

        Raises:
            SerializationError: An argument cannot be pickled.
            MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
            SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.
        """
        self._send_all(args, kwargs, False)
        for link in self._links:
            if link.end_seen or (link.found_dead_in and link.is_dead()):
                report_lost_broadcast(link, self._name)


class Stream(Generic[R]):
    """`for` gives futures, the first of which gets the first result; `async for` the results."""

    def __init__(self, replies: list[Reply[R]]) -> None:
        futures: list[Future[R]] = [Future() for _ in replies]
        self._futures, unsettled = iter(futures), futures[::-1]

        def arrived(reply: Future[R]) -> None:
            copy_outcome(reply, unsettled.pop())

        for reply in replies:
            reply.add_done_callback(arrived)

    def __iter__(self) -> Iterator[Future[R]]:
        return self

    def __next__(self) -> Future[R]:
        return next(self._futures)

    async def __aiter__(self) -> AsyncIterator[R]:
        for future in self._futures:
            yield await future


class Accumulator(Generic[P, R, A]):
    """Calls every actor and folds the results, in rank order, with `combine`.

    Args:
        endpoint: What to call.
        identity: The value that the fold starts from.
        combine: Takes the total so far and one result, and returns the new total.
    """

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint, self._identity, self._combine = endpoint, identity, combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        """Makes the call, and folds its results.

        Args:
            *args: The method's arguments, which are pickled before this returns.
            **kwargs: Its keyword arguments.

        Returns:
            A future of the total, which fails as that of `Endpoint.call` does.

        Raises:
            SerializationError: An argument cannot be pickled.
            MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
            SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.
        """
        once = Lock()
        folded: list[A] = []

        def fold(values: list[R]) -> A:
            # Two waiters may both get here, and `combine` may change its first argument.
            with once:
                if not folded:
                    total = self._identity
                    for value in values:
                        total = self._combine(total, value)
                    folded.append(total)
            return folded[0]

        endpoint = self._endpoint
        tickets = endpoint._send_all(args, kwargs, True)
        return MeshReply(tickets, endpoint._links, endpoint._name, fold)


def send(
    endpoint: Endpoint[..., R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls all actors or one, and passes each result or error to `port`.

    Args:
        endpoint: What to call.
        args: The method's arguments.
        kwargs: Its keyword arguments.
        port: Where the results go. With `None` they are dropped, and a failure is reported.
        selection: "all", or "choose" for one actor.

    Raises:
        SerializationError: An argument cannot be pickled.
        MessageTooLargeError: The arguments are larger than the setting `max_message_size`.
        SendQueueFullError: The caller is an endpoint, and a receiver has fallen too far behind.
        ValueError: `selection` is neither of those.
    """
    if selection not in ("all", "choose"):
        raise FerruleValueError(f'selection is "all" or "choose", not {selection!r}.')
    if port is None and selection == "all":
        endpoint.broadcast(*args, **kwargs)
        return

    def forward(rank: int, reply: Future[R]) -> None:
        if port is None:
            # As with a broadcast, a failure must show. Raising here prints it.
            reply.get()
        elif error_of(reply) is None:
            port._deliver(False, reply.get(), rank)
        else:
            port._deliver(True, error_of(reply), rank)

    if selection == "choose":
        first = endpoint._next_rank()
        replies = [endpoint._send_one(first, args, kwargs)]
    else:
        first, replies = 0, endpoint._each(args, kwargs)
    for rank, reply in enumerate(replies, first):
        reply.add_done_callback(lambda done, rank=rank: forward(rank, done))  # type: ignore[misc]
