"""A proc's bytes as lines of text that are safe to show."""

from __future__ import annotations

from codecs import getincrementaldecoder

from ferrule._text import printable

#: A longer line is cut into several, so that output without newlines takes bounded memory.
MAX_LINE = 16 << 10


def _as_left_on_screen(line: str) -> str:
    """A progress bar redraws itself after a carriage return. Only its last state counts."""
    return printable(line.rstrip("\r").rpartition("\r")[2])


class Lines:
    """One stream of one proc."""

    def __init__(self) -> None:
        self._decode = getincrementaldecoder("utf-8")("backslashreplace").decode
        self._rest = ""

    @property
    def unfinished(self) -> str:
        return _as_left_on_screen(self._rest)

    def feed(self, data: bytes, final: bool = False) -> list[str]:
        *lines, rest = (self._rest + self._decode(data, final)).split("\n")
        rest = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        if rest and (final or len(rest) > MAX_LINE):
            lines.append(rest)
            rest = ""
        self._rest = rest
        whole = map(_as_left_on_screen, lines)
        return [
            line[at : at + MAX_LINE] for line in whole for at in range(0, len(line) or 1, MAX_LINE)
        ]
