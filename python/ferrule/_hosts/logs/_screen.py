"""What the client's terminal is to show: lines behind their rank, folded where they repeat."""

from __future__ import annotations

from time import monotonic
from typing import TypeAlias

from ferrule._text import plain, rank_ranges

#: A proc and one of its streams.
Source: TypeAlias = tuple[str, int]


#: A window that has gathered this many characters closes early.
_MAX_FOLDED = 4 << 20


def prefix(name: str, ranks: list[int]) -> str:
    """`[trainers 0-3,6] `."""
    return f"[{plain(name)} {','.join(rank_ranges(ranks))}] "


class _Window:
    """The lines of one stream of one mesh, each with the ranks that printed it."""

    def __init__(self, seconds: float) -> None:
        self.due = monotonic() + seconds
        self.entries: list[tuple[str, list[int]]] = []
        self._places: dict[str, list[int]] = {}
        self._last: dict[int, int] = {}
        self._size = 0

    def add(self, rank: int, line: str) -> None:
        from bisect import bisect

        # Only an entry after the rank's previous one will do, or its lines would change order.
        places = self._places.setdefault(line, [])
        at = bisect(places, self._last.get(rank, -1))
        if at == len(places):
            places.append(len(self.entries))
            self.entries.append((line, []))
        self._last[rank] = places[at]
        self.entries[places[at]][1].append(rank)
        self._size += len(line) + 8
        if self._size > _MAX_FOLDED:
            self.due = 0


class Screen:
    def __init__(self) -> None:
        self._chunks: list[tuple[int, str]] = []
        self.backlog = 0
        self._windows: dict[tuple[str, int], _Window] = {}
        #: The source whose unfinished line the cursor is at the end of.
        self._open: Source | None = None
        self._shown: dict[Source, str] = {}

    def take(self) -> list[tuple[int, str]]:
        chunks, self._chunks, self.backlog = self._chunks, [], 0
        return chunks

    def _write(self, stream: int, text: str) -> None:
        self._chunks.append((stream, text))
        self.backlog += len(text)

    def _end_line(self) -> None:
        if self._open is not None:
            self._write(self._open[1], "\n")
            self._open = None

    def add_unfinished(self, source: Source, start: str, text: str) -> None:
        shown = self._shown.get(source, "")
        if text == shown:
            return
        if self._open != source:
            self._end_line()
            self._write(source[1], start + text)
        elif text.startswith(shown):
            self._write(source[1], text[len(shown) :])
        else:
            self._write(source[1], f"\r{start}{text.ljust(len(shown))}")
        self._open, self._shown[source] = source, text

    def forget(self, source: Source) -> None:
        """Ends its unfinished line."""
        self._shown.pop(source, None)
        if self._open == source:
            self._end_line()

    def add_lines(
        self, source: Source, name: str, rank: int, lines: list[str], window: float | None
    ) -> None:
        start, key = prefix(name, [rank]), (name, source[1])
        if lines and source in self._shown:
            self.add_unfinished(source, start, lines[0])
            self.forget(source)
            lines = lines[1:]
        if not lines:
            return
        if window is None:
            self._release(key)
            self._end_line()
            self._write(source[1], "".join([f"{start}{line}\n" for line in lines]))
            return
        folding = self._windows.get(key) or self._windows.setdefault(key, _Window(window))
        for line in lines:
            folding.add(rank, line)
        if not folding.due:
            self._release(key)

    def is_folding(self) -> bool:
        return bool(self._windows)

    def release_folded(self, now: float) -> None:
        for key in [key for key, window in self._windows.items() if window.due <= now]:
            self._release(key)

    def release_mesh(self, name: str) -> None:
        for stream in (1, 2):
            self._release((name, stream))

    def _release(self, key: tuple[str, int]) -> None:
        if window := self._windows.pop(key, None):
            self._end_line()
            lines = [f"{prefix(key[0], ranks)}{line}\n" for line, ranks in window.entries]
            self._write(key[1], "".join(lines))
