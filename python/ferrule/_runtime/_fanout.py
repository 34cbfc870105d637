"""Sending a mesh's large arguments once to each other host that has several of its actors.

They go to the argument cache in that host's agent. Each actor gets a claim on them by its own link,
which keeps the order of its messages. It answers with a receipt once it has taken them, and a
receipt also fails when its actor ends. Until then the arguments count as queued for that actor, and
after the last receipt of a host they are dropped there.

Ctrl-C may come at any line. So a claim is noted before its arguments are sent, the actors' messages
all go out in one step, and after an interrupt the actors are asked afresh whether they are past it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, count, starmap
from pickle import PickleBuffer, dumps
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ferrule._future import is_settled, wait_all, when_all
from ferrule._messaging import (
    PING,
    UNLIMITED,
    Job,
    JobLocal,
    Link,
    apply_backpressure,
    control_of,
    job,
    make_head,
    may_block,
    new_id,
    open_links,
    queue_full,
    queue_limit,
)
from ferrule._native.channel import Conn, Ticket
from ferrule._runtime._shared_arguments import SHARED_CALL, TAKE, Claim, Taker, cache_of
from ferrule._serialize import Buffers, Packed, pack_internal, size_of
from ferrule._shape import Extent

#: Bytes of arguments from which sharing takes less time than sending them again.
SHARE_FROM = 256 << 10
#: Seconds to wait, once for each link, to learn which host its actor is on.
_LOCATE_TIMEOUT = 1.0
_HAND_OVER_TIMEOUT = 1.0

_SHARED_CALL_HEAD, _TAKE_HEAD = make_head(SHARED_CALL), make_head(TAKE)

#: The arguments of `Conn.call` or `Conn.post`.
_Message = tuple[Conn, bytes, int, bytes, Buffers, int]


class _Session:
    """This process's use of one connection to a cache."""

    def __init__(self) -> None:
        self.name, self.latest = new_id(), 0
        #: Held while arguments are sent, so that they arrive in the order of their numbers.
        self.lock = RLock()


class _Senders:
    def __init__(self, _: Job) -> None:
        self.sessions: WeakKeyDictionary[Link, _Session] = WeakKeyDictionary()
        #: For each actor, oldest first: the receipts that it owes, each with its bytes.
        self.owed: WeakKeyDictionary[Link, dict[Ticket, int]] = WeakKeyDictionary()
        self.waited_for: WeakSet[Link] = WeakSet()


_senders = JobLocal(_Senders).get


def _is_starting(link: Link) -> bool:
    return link.place.gate is not None and not is_settled(link.place.gate)


def _by_cache(links: Sequence[Link]) -> dict[Link, list[int]]:
    """The ranks that can share, by their host's cache. The others get the arguments themselves."""
    here, waited_for = job(), _senders().waited_for
    far = {r: link for r, link in enumerate(links) if link.address.host_id != here.address.host_id}
    if len(far) < 2:
        return {}
    # A restart may have moved a proc to another host. One that is still starting has had none.
    unsure = {ln for ln in far.values() if not (is_settled(ln.located) or _is_starting(ln))}
    if unsure and not here.callbacks.is_current():
        wait_all([link.located for link in unsure if link not in waited_for], _LOCATE_TIMEOUT)
        waited_for.update(unsure)
    hosts: dict[str, list[int]] = {}
    for rank, link in far.items():
        is_placed = link not in unsure or is_settled(link.located)
        proc = link.address
        if is_placed and proc.agent is not None and proc.node == proc.id and not link.has_ended():
            hosts.setdefault(proc.agent[0], []).append(rank)
    groups = {}
    for ranks in hosts.values():
        if len(ranks) > 1:
            first = links[ranks[0]].address
            cache = cache_of(first)
            # A link that waits for another mesh's procs would fail if those did.
            if (is_settled(cache.located) or cache.place.gate is first.gate) and not (
                cache.has_ended()
            ):
                groups[cache] = ranks
    return groups


def _put(
    cache: Link, claims: dict[Link, Claim], takers: list[Taker], payload: bytes, buffers: Buffers
) -> None:
    """Adds the claim to `claims` first. A cache ignores the drop of what it never got."""
    session = _senders().sessions.setdefault(cache, _Session())
    # Not `with`: from Python 3.14 an interrupt can come between its `__enter__` and its block.
    try:
        session.lock.acquire()
        if not session.latest:
            cache.tell("open", session.name, job().address)
        session.latest += 1
        claim = claims[cache] = Claim(session.name, session.latest)
        cache.tell("put", claim, takers, [PickleBuffer(p) for p in (payload, *(buffers or ()))])
        cache.tell("commit", claim)
    finally:
        try:  # noqa: SIM105  # `suppress` runs Python that could be interrupted
            session.lock.release()
        except RuntimeError:
            pass  # The interrupt came while another thread had it.


def _send_at_once(results: list[Any], *sends: Iterable[object]) -> None:
    """Runs `starmap`s of native methods. No bytecode runs meanwhile, so no signal handler does."""
    results.extend(chain(*sends))


def _drop_after(
    cache: Link, claim: Claim, receipts: Sequence[tuple[Link, Ticket]], size: int
) -> None:
    """Counts `size` bytes against each link until its receipt, and then drops the arguments."""
    arrivals = count(1)

    def watch(owed: dict[Ticket, int], receipt: Ticket) -> None:
        def arrived() -> None:
            owed.pop(receipt, None)
            if next(arrivals) == len(receipts):
                cache.tell("drop", claim)

        owed[receipt] = size
        job().callbacks.watch(receipt, arrived)

    for link, receipt in receipts:
        watch(_senders().owed.setdefault(link, {}), receipt)


def _wait_for_receipts(link: Link, size: int) -> None:
    """Backpressure, for the bytes that wait for an actor on its own host."""
    owed, limit = _senders().owed.get(link, {}).copy(), queue_limit()
    queued = sum(owed.values())
    for receipt, its_size in owed.items():
        if queued + size <= limit:
            return
        if receipt.wait(None if may_block() else 0) is None:
            raise queue_full(link, queued, size)
        queued -= its_size


def share_call(
    links: Sequence[Link], head: bytes, payload: bytes, buffers: Buffers, replies: bool
) -> list[Ticket] | None:
    """Like `send_all`, with backpressure. If no host can share, it sends nothing and gives None."""
    groups = _by_cache(links)
    if not groups:
        return None
    size, key = size_of(payload, buffers), new_id()
    sharing = [links[rank] for ranks in groups.values() for rank in ranks]
    apply_backpressure(set(links).difference(sharing), size)
    apply_backpressure(sharing, len(head))
    for link in sharing:
        _wait_for_receipts(link, size)

    claims: dict[Link, Claim] = {}
    takes = [(link.conn, _TAKE_HEAD, 0, key.encode(), None, UNLIMITED) for link in sharing]
    calls: list[_Message] = [
        (link.conn, head, rank, payload, buffers, UNLIMITED) for rank, link in enumerate(links)
    ]
    # What each of `calls` gave, and then the receipts.
    sent: list[Any] = []
    try:
        for cache, ranks in groups.items():
            takers = [Taker(links[r].address.id, links[r].inbox, (PING,)) for r in ranks]
            _put(cache, claims, takers, payload, buffers)
            announcement = dumps((key, head, claims[cache]), 5)
            for r in ranks:
                calls[r] = links[r].conn, _SHARED_CALL_HEAD, r, announcement, None, UNLIMITED
        send = Conn.call if replies else Conn.post
        _send_at_once(sent, starmap(send, calls), starmap(Conn.call, takes))
        receipts = iter(sent[len(calls) :])
        for cache, ranks in groups.items():
            _drop_after(cache, claims[cache], [(links[r], next(receipts)) for r in ranks], size)
    except BaseException:
        for link, receipt in zip(sharing, sent[len(calls) :], strict=False):
            _senders().owed.get(link, {}).pop(receipt, None)
        for cache, claim in claims.items():
            if sent:
                # A ticket can be watched only once, and any of the receipts may have been.
                _drop_after(cache, claim, [_ping(links[r]) for r in groups[cache]], size)
            else:
                cache.tell("drop", claim)
        raise
    return sent[: len(calls)] if replies else []


def _ping(link: Link) -> tuple[Link, Ticket]:
    """A receipt for all that has been sent by this link."""
    ticket = link.conn.call(make_head(PING), 0, b"", None, UNLIMITED)
    assert ticket is not None
    return link, ticket


def hand_over_shared(timeout: float) -> None:
    """Before this process ends: has actors that owe a receipt read what it has sent them.

    A receipt that came later would reset the connection, and lose what the kernel had yet to send.
    """
    owed = _senders().owed
    links = [link for link in open_links() if owed.get(link)]
    asked = [control_of(link.address, link.name).ask("read_ahead", link.inbox) for link in links]
    wait_all(asked, min(timeout, _HAND_OVER_TIMEOUT))


def send_spawn(
    controls: Sequence[Link],
    extent: Extent,
    recipe: Packed,
    request_with: Callable[[Packed | Claim], object],
    inbox_of: Callable[[int], str],
) -> None:
    """Sends each proc `request_with` the recipe, or with a claim on it, free of backpressure."""
    head = make_head("spawn", extent)
    groups = _by_cache(controls) if size_of(*recipe.parts()) >= SHARE_FROM else {}

    claims: dict[Link, Claim] = {}

    def messages(ranks: Iterable[int], carried: Packed | Claim) -> list[_Message]:
        payload, buffers = pack_internal(((request_with(carried),), {}), "an actor")
        return [(controls[rank].conn, head, rank, payload, buffers, UNLIMITED) for rank in ranks]

    def question(rank: int) -> tuple[str, str]:
        return "constructed", inbox_of(rank)

    def drop_once_constructed() -> None:
        """A proc that was sent no request answers at once, and a second drop does nothing."""
        for cache, claim in claims.items():
            constructed = when_all([controls[r].ask(*question(r)) for r in groups[cache]])
            constructed.add_done_callback(partial(_drop, cache, claim))

    try:
        requests = []
        for cache, ranks in groups.items():
            takers = [Taker(controls[r].address.id, controls[r].inbox, question(r)) for r in ranks]
            _put(cache, claims, takers, *recipe.parts())
            requests += messages(ranks, claims[cache])
        shared = {rank for ranks in groups.values() for rank in ranks}
        requests += messages([rank for rank in range(len(controls)) if rank not in shared], recipe)
        _send_at_once([], starmap(Conn.post, requests))
        drop_once_constructed()
    except BaseException:
        drop_once_constructed()
        raise


def _drop(cache: Link, claim: Claim, _: object) -> None:
    cache.tell("drop", claim)
