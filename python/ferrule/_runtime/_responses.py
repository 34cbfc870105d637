"""Sending a call's result or error back, over the connection that the call came by."""

from __future__ import annotations

from pickle import dumps
from typing import Any, TypeVar

from ferrule._errors import FerruleValueError
from ferrule._future import Future, error_of
from ferrule._native.channel import Conn
from ferrule._runtime._ports import Channel, Port
from ferrule._runtime._receiver import PortReceiver
from ferrule._runtime._supervision import EndpointFault, FaultQueue
from ferrule._serialize import RaisedException, capture, pack, pack_internal
from ferrule._text import complain

R = TypeVar("R")


class Responder:
    """Answers the calls of one actor. Any thread may use it."""

    def __init__(self, name: str, faults: FaultQueue, is_service: bool) -> None:
        self._name, self._faults = name, faults
        self.pack = pack_internal if is_service else pack
        #: The endpoint of each call whose response port has not been used yet.
        self.unanswered: dict[tuple[Conn, int], str] = {}
        #: The channels through which other procs may answer some of those calls.
        self.relays: set[PortReceiver[Any]] = set()
        #: From here on, closing the inbox is what answers the remaining calls.
        self.stopping = False

    def answer(self, conn: Conn, call_id: int, endpoint: str, value: object) -> None:
        """A `call_id` of 0 marks a message that wants no reply."""
        if call_id:
            try:
                payload, buffers = self.pack(value, f"the result of {endpoint}")
            except Exception as error:
                self.fail(conn, call_id, endpoint, error)
            else:
                conn.reply(call_id, False, payload, buffers)

    def fail(self, conn: Conn, call_id: int, endpoint: str, error: BaseException) -> None:
        """Gives the error to the caller, or to the actor's owner if nobody waits for a reply."""
        raised = capture(error)
        if call_id:
            reply_raised(conn, call_id, raised)
            return
        # The owner gets the traceback. This line stays in the logs even if the owner is gone.
        line = f"{self._name}.{endpoint} failed with nobody waiting: {raised.summary}"
        complain(line)
        self._faults.add(EndpointFault(endpoint, raised))

    def close(self) -> None:
        """The actor's inbox has closed."""
        relays, self.relays = self.relays, set()
        for relay in relays.copy():
            relay.close()


def reply_raised(conn: Conn, call_id: int, raised: RaisedException) -> None:
    conn.reply(call_id, True, raised.to_bytes(), None)


class ResponsePort(Port[R]):
    """Answers one call."""

    __slots__ = ("_call_id", "_conn", "_endpoint", "_relay", "_responder", "answered")

    def __init__(self, responder: Responder, conn: Conn, call_id: int, endpoint: str) -> None:
        self._responder, self._conn, self._call_id = responder, conn, call_id
        self._endpoint = endpoint
        self.answered = False
        self._relay: tuple[Port[R], PortReceiver[R]] | None = None

    def _deliver(self, raised: bool, value: Any, rank: int | None) -> None:
        if self.answered:
            raise FerruleValueError(f"This call of {self._endpoint} has been answered already.")
        self._close()
        send = self._responder.fail if raised else self._responder.answer
        send(self._conn, self._call_id, self._endpoint, value)

    def _close(self) -> None:
        self.answered = True
        self._responder.unanswered.pop((self._conn, self._call_id), None)
        if self._relay is not None:
            self._relay[1].close()

    def endpoint_raised(self, error: BaseException) -> None:
        """If the call has been answered already, the error goes to the actor's owner."""
        if self.answered:
            self._responder.fail(self._conn, 0, self._endpoint, error)
        else:
            self.exception(error)

    @property
    def conn(self) -> Conn:
        """The connection that the call came by."""
        return self._conn

    def fail_with(self, raised: RaisedException) -> None:
        self._close()
        reply_raised(self._conn, self._call_id, raised)

    def __reduce__(self) -> Any:
        """Another proc cannot use this connection, so it gets a channel that is relayed to it."""
        if self._relay is None:
            self._relay = _, receiver = Channel.open(once=True)
            self._responder.relays.add(receiver)
            receiver.recv().add_done_callback(lambda got: self._relayed(receiver, got))
            if self.answered:
                self._close()
        port, _ = self._relay
        return port.__reduce__()

    def _relayed(self, receiver: PortReceiver[R], got: Future[R]) -> None:
        actor_lives = receiver in self._responder.relays
        self._responder.relays.discard(receiver)
        if actor_lives and not self.answered:
            error = error_of(got)
            self._deliver(error is not None, got.get() if error is None else error, None)

    # The default argument outlives the module's globals when the interpreter is torn down.
    def __del__(self, _dumps: Any = dumps) -> None:
        if self._call_id and not self.answered and not self._responder.stopping:
            self._close()
            text = f"{self._endpoint} dropped its response port without answering."
            self._conn.reply(self._call_id, True, _dumps((text, text, None, None)), None)
