"""A client's requests that have no answer yet, and the link that they went by.

When the controller is restarted, they are all sent to the new one, in their order.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock
from time import monotonic
from typing import Any

from ferrule._future import Future, error_of
from ferrule._messaging import UNLIMITED, ExitInfo, Link, Reply, make_head
from ferrule.actor import ActorMesh, ActorStartError, SupervisionError
from ferrule.store._protocol import Request
from ferrule.store._wire import encode_request

_REQUEST_HEAD, _RELEASE_HEAD = make_head("request"), make_head("release")


class Exchange:
    """One request. `reply` and `link` are those of its latest sending."""

    __slots__ = ("link", "number", "reply", "request", "sent_at")

    link: Link
    reply: Future[bytes]

    def __init__(self, request: Request[Any], number: int) -> None:
        self.request, self.number, self.sent_at = request, number, monotonic()

    def send(self, link: Link, message: bytes) -> None:
        """`Link.ask("request", ...)`, with arguments that `encode_request` has pickled."""
        ticket = link.conn.call(_REQUEST_HEAD, 0, message, None, UNLIMITED)
        assert ticket is not None
        self.reply = Reply(ticket, link, "request")
        self.link = link


class Line:
    """The way to a store's controller, whichever process that is in."""

    def __init__(
        self,
        controller: ActorMesh,
        on_restart: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._controller, self._on_restart, self._on_end = controller, on_restart, on_end
        self.session = 0
        #: Unlike an endpoint, a link never blocks on a full queue, which has no deadline.
        [self.link] = controller._links()
        #: In the order of their sending.
        self.unanswered: dict[Exchange, None] = {}
        #: The process of the last controller that was found dead.
        self._dead = ""
        #: Held while requests are sent again. It is the first of a client's locks.
        self._lock = RLock()

    def release(self, message: bytes) -> None:
        """`Link.tell("release", ...)`, with arguments that `encode_release` has pickled."""
        self.link.conn.post(_RELEASE_HEAD, 0, message, None, UNLIMITED)

    def watch(self) -> None:
        """Follows the controller even while no request is under way."""
        link = self.link

        def explained(exit_info: Future[ExitInfo]) -> None:
            if not self.follow(link):
                self._on_end()

        link.ended.add_done_callback(lambda _: link.exit_info().add_done_callback(explained))

    def follow(self, ended: Link) -> bool:
        """Says whether there may be a controller after the one at `ended`, and if so sends it each
        request that has failed. Call it once that link's `exit_info` is known."""
        with self._lock:
            link = self.link
            if link is ended:
                exit_info = ended.exit_info().get()
                is_final = exit_info.stopped or exit_info.unreachable or not ended.broken
                if is_final or ended.address.id == self._dead:
                    return False
                self._dead = ended.address.id
                self._on_restart()
                [link] = self._controller._links()
            for exchange in self.unanswered.copy():
                if exchange.link is not link and _was_cut_off(exchange.reply):
                    request = exchange.request.after(monotonic() - exchange.sent_at)
                    exchange.send(link, encode_request(self.session, (), request, exchange.number))
            if link is not self.link:
                self.link = link
                self.watch()
        return True


def _was_cut_off(reply: Future[bytes]) -> bool:
    return reply.done() and is_death(error_of(reply))


def is_death(error: BaseException | None) -> bool:
    """Whether a call failed because its receiver's process died, which a restart may mend."""
    if not isinstance(error, SupervisionError) or isinstance(error, ActorStartError):
        return False
    return not error.stopped
