"""The workout's part for the channel: calls by socket and by ring, a fork, and a peer's death."""

import os
import pickle
import signal
import time
from typing import Any

from ci.suspending import suspend
from ferrule.actor import Actor, SupervisionError, endpoint, this_host

#: Around the sizes at which a message leaves the ring, and is lent to Python and not copied.
SIZES = (0, 1, 7, 8, 9, 1000, 4097, 70_001, (2 << 20) + 4099)
_PATIENCE = 300


class Mirror(Actor):
    @endpoint
    def echo(self, value: object) -> object:
        return bytes(value) if isinstance(value, memoryview) else value

    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint(explicit_response_port=True)
    def replies_by_ring(self, port: Any) -> None:
        port.send(port._conn.sent_by_ring)


def _echo_all(mirror: Any, values: list[bytes]) -> None:
    replies = [mirror.echo.call_one(value) for value in values]
    assert [reply.get(_PATIENCE) for reply in replies] == values


def _wrap_both_rings(mirror: Any, data: bytes) -> None:
    """A ring holds 64 KiB, so this many messages of 1,000 bytes go round each more than once."""
    enough, deadline = 200, time.monotonic() + _PATIENCE
    calls = replies = 0
    while min(calls, replies) < enough:
        assert time.monotonic() < deadline, f"only {calls} calls and {replies} replies took a ring"
        _echo_all(mirror, [data[: 1000 + extra] for extra in range(64)])
        calls = mirror.echo._conns[0].sent_by_ring
        replies = mirror.replies_by_ring.call_one().get(_PATIENCE)


def _carry_every_size(mirror: Any, data: bytes) -> None:
    _wrap_both_rings(mirror, data)
    _echo_all(mirror, [data[:size] for size in SIZES])
    for size in SIZES:
        lent = pickle.PickleBuffer(bytearray(data[:size]))
        assert mirror.echo.call_one(lent).get(_PATIENCE) == data[:size]


def _call_from_a_fork(mirror: Any, data: bytes) -> None:
    """The child lacks its parent's rings, so a touch of one ends it with a signal."""
    if not (child := os.fork()):
        status = 1
        try:
            _echo_all(mirror, [data[:size] for size in SIZES])
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def _kill_with_calls_waiting(mirror: Any, data: bytes) -> None:
    _wrap_both_rings(mirror, data)
    pid = mirror.pid.call_one().get(_PATIENCE)
    suspend(pid)
    unanswered = [mirror.echo.call_one(data[:size]) for size in SIZES]
    os.kill(pid, signal.SIGKILL)
    for reply in unanswered:
        assert isinstance(reply.exception(_PATIENCE), SupervisionError)


def calls(data: bytes) -> None:
    with this_host().spawn_procs() as procs:
        mirror = procs.spawn("mirror", Mirror)
        _carry_every_size(mirror, data)
        _call_from_a_fork(mirror, data)
    # A killed proc reports no leaks, so this is another.
    with this_host().spawn_procs() as procs:
        _kill_with_calls_waiting(procs.spawn("victim", Mirror), data)
