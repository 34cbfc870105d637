"""The state actor: one for each allocation, holding its procs' status and logs.

It has no timer. The client keeps a `pull` open, and is told when to pull again if something is
due later. Backpressure reaches the procs: while the client is behind, agents get no
acknowledgement, stop reading their procs' pipes, and the procs wait in `write`.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from ferrule._hosts.logs._events import LogEvent, LogOptions, ProcOutput, ProcStarted
from ferrule._hosts.logs._lines import Lines
from ferrule._hosts.logs._retention import Retention
from ferrule._hosts.logs._screen import Screen, prefix
from ferrule._messaging import ExitInfo, place_id_of
from ferrule._runtime import Actor, Port, endpoint

T = TypeVar("T")

#: An unfinished line is shown after this long. Most are finished by the very next write.
_PARTIAL_DELAY = 0.1
_MAX_PAUSE = 0.05
_MAX_BACKLOG = 4 << 20


#: For `ferrule logs -f`: the characters of new lines that are kept, and for how many seconds after
#: it last asked.
_MAX_RECENT, _FOLLOWED_FOR = 8 << 20, 30.0


class LogQuery(NamedTuple):
    """Which lines `ferrule logs` wants. `None` means all."""

    mesh: str | None
    rank: int | None
    tail: int | None

    def matches(self, log: _Log) -> bool:
        return self.mesh in (None, log.name) and self.rank in (None, log.rank)


class _Log:
    def __init__(self, started: ProcStarted) -> None:
        self.name, self.rank = started.name, started.rank
        self.status: dict[str, Any] = {}
        self.streams = {1: Lines(), 2: Lines()}
        self.tail: deque[str] = deque(maxlen=started.log_tail)
        self.options = LogOptions(started.proc_id)

    def note_start(self, started: ProcStarted) -> None:
        if self.status.get("state", "pending") == "pending":
            self.status = {"host": started.host, "pid": started.pid or None}
            if started.pending:
                self.status.update(state="pending", reason=started.pending)

    def lines(self, count: int | None) -> list[str]:
        lines = [*self.tail, *filter(None, (s.unfinished for s in self.streams.values()))]
        return last(lines, count)


def last(lines: list[T], count: int | None) -> list[T]:
    return lines if count is None else lines[max(0, len(lines) - count) :]


class StateActor(Actor):
    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}
        self._retention = Retention(self._logs)
        self._screen = Screen()
        self._unfinished: dict[tuple[str, int], float] = {}
        self._puller: Port[Any] | None = None
        self._held_acks: list[Port[None]] = []
        self._flushing: list[Port[None]] = []
        self._flushed: list[Port[None]] = []
        #: While a command follows: the latest lines, their size, and how many there have been.
        self._recent: deque[tuple[_Log, str]] = deque()
        self._recent_size = self._line_count = 0
        self._followed_until = 0.0

    @endpoint(explicit_response_port=True)
    def record(self, ack: Port[None], events: list[LogEvent]) -> None:
        for event in events:
            if isinstance(event, ProcStarted):
                self._logs.setdefault(event.proc_id, _Log(event)).note_start(event)
            elif event.proc_id not in self._logs:
                continue
            elif isinstance(event, ProcOutput):
                self._take_output(event.proc_id, event.stream, event.data)
            elif isinstance(event, LogOptions):
                log = self._logs[event.proc_id]
                if event.window != log.options.window:
                    self._screen.release_mesh(log.name)
                log.options = event
            else:
                self._take_exit(event.proc_id, event.exit_info)
        self._offer()
        if self._screen.backlog > _MAX_BACKLOG:
            self._held_acks.append(ack)
        else:
            ack.send(None)

    def _take_output(self, id: str, stream: int, data: bytes, final: bool = False) -> None:
        log = self._logs[id]
        lines = log.streams[stream].feed(data, final)
        log.tail.extend(lines)
        self._line_count += len(lines)
        if self._followed_until:
            self._keep_recent(log, lines)
        if log.options.shown:
            self._screen.add_lines((id, stream), log.name, log.rank, lines, log.options.window)
        if lines:
            self._unfinished.pop((id, stream), None)
        if log.options.shown and log.streams[stream].unfinished:
            self._unfinished.setdefault((id, stream), monotonic() + _PARTIAL_DELAY)

    def _keep_recent(self, log: _Log, lines: list[str]) -> None:
        if monotonic() > self._followed_until:
            self._recent, self._recent_size, self._followed_until = deque(), 0, 0.0
            return
        self._recent.extend((log, line) for line in lines)
        self._recent_size += sum(len(line) + 64 for line in lines)
        while self._recent_size > _MAX_RECENT:
            self._recent_size -= len(self._recent.popleft()[1]) + 64

    def _take_exit(self, id: str, exit_info: ExitInfo) -> None:
        for stream in (1, 2):
            self._take_output(id, stream, b"", final=True)
            self._unfinished.pop((id, stream), None)
            self._screen.forget((id, stream))
        state = "stopped" if exit_info.stopped else "failed"
        self._logs[id].status.update(exit_info._asdict(), state=state)
        self._retention.add(id)

    def _offer(self) -> None:
        """Answers the client's open pull, if there is anything to show."""
        if self._puller is None:
            return
        now = float("inf") if self._flushing else monotonic()
        self._screen.release_folded(now)
        for source, due in list(self._unfinished.items()):
            if due <= now:
                del self._unfinished[source]
                log = self._logs[source[0]]
                text = log.streams[source[1]].unfinished
                self._screen.add_unfinished(source, prefix(log.name, [log.rank]), text)
        chunks = self._screen.take()
        waiting = bool(self._unfinished) or self._screen.is_folding()
        if chunks:
            self._flushed += self._flushing
        else:
            _answer(self._flushing)
        self._flushing = []
        if chunks or waiting:
            puller, self._puller = self._puller, None
            puller.send((chunks, 0 if chunks else _MAX_PAUSE))
        _answer(self._held_acks)

    @endpoint(explicit_response_port=True)
    def pull(self, port: Port[Any]) -> None:
        """Gives text to show, and seconds to pause. Pulling says that the last text was shown."""
        _answer(self._flushed)
        self._puller = port
        self._offer()

    @endpoint(explicit_response_port=True)
    def flush(self, port: Port[None]) -> None:
        """Answers once the client has shown all that has been recorded."""
        self._flushing.append(port)
        self._offer()

    @endpoint
    def logs(self, places: list[list[str]], tail: int | None, prefixed: bool) -> str:
        """`places` has the ids of each rank's processes, in order."""
        text = []
        for ids in places:
            logs = [self._logs[id] for id in ids if id in self._logs]
            start = prefix(logs[0].name, [logs[0].rank]) if prefixed and logs else ""
            lines = [line for log in logs for line in log.lines(tail)]
            text += [f"{start}{line}\n" for line in last(lines, tail)]
        return "".join(text)

    @endpoint
    def read(self, query: LogQuery, cursor: int | None, follow: bool) -> tuple[list[str], int]:
        """The lines since `cursor`, or without one all that are kept; and the next cursor."""
        notes = []
        if cursor is None:
            places: dict[str, list[tuple[_Log, str]]] = {}
            for id, log in sorted(
                self._logs.items(), key=lambda each: (each[1].name, each[1].rank)
            ):
                if query.matches(log):
                    # A follower gets an unfinished line once it is finished.
                    lines = log.tail if follow else log.lines(None)
                    places.setdefault(place_id_of(id), []).extend((log, line) for line in lines)
            found = [pair for pairs in places.values() for pair in last(pairs, query.tail)]
        else:
            new = self._line_count - cursor
            found = [pair for pair in islice(reversed(self._recent), new) if query.matches(pair[0])]
            found.reverse()
            if (missed := new - len(self._recent)) > 0:
                notes.append(f"ferrule: {missed} lines came too fast to be followed")
        if follow:
            self._followed_until = monotonic() + _FOLLOWED_FOR
        return notes + [prefix(g.name, [g.rank]) + line for g, line in found], self._line_count

    @endpoint
    def status(self, ids: list[str]) -> list[dict[str, Any]]:
        return [self._logs[id].status if id in self._logs else {} for id in ids]


def _answer(ports: list[Port[None]]) -> None:
    while ports:
        ports.pop().send(None)
