"""Text from other processes and hosts, made safe to show in a terminal."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 9}


def printable(line: str) -> str:
    """Keeps colours, drops cursor movements, and spells out every other control character."""
    if line.isprintable():
        return line
    if "\x1b[" not in line:
        return line.translate(_CONTROLS)
    pieces = re.split(r"(\x1b\[[0-9;?]*[A-Za-z])", line)
    pieces[0::2] = [text.translate(_CONTROLS) for text in pieces[0::2]]
    pieces[1::2] = [code if code.endswith("m") else "" for code in pieces[1::2]]
    return "".join(pieces)


def plain(text: str) -> str:
    """Spells out all that a terminal would not show as itself, colours and line breaks included."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def uncoloured(line: str) -> str:
    """A line from `printable`, without its colours."""
    return re.sub(r"\x1b\[[0-9;?]*m", "", line)


def amount(nbytes: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB")):
        if nbytes >> power:
            return f"{nbytes} bytes ({nbytes / (1 << power):.1f} {unit})"
    return f"{nbytes} bytes"


def rank_ranges(ranks: Iterable[int]) -> list[str]:
    """`["0-3", "6"]`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]


def with_output(message: str, output: Sequence[str]) -> str:
    """An error's message, followed by the last lines that the failed process wrote."""
    if not output:
        return message
    return "\n".join([message, "Its last output:", *(f"  | {line}" for line in output)])


def complain(message: str) -> None:
    """Writes to standard error and never raises, whatever a program has done to `sys.stderr`."""
    text = "".join(f"{printable(line)}\n" for line in message.split("\n"))
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except Exception:
        with suppress(OSError):
            os.write(2, text.encode("utf-8", "backslashreplace"))


def report_error(where: str, error: BaseException) -> None:
    """Shows an error that has no caller. `sys.excepthook` is user code, so it is not asked."""
    try:
        import traceback

        details = "".join(traceback.format_exception(error)).rstrip()
    except Exception:
        details = type(error).__name__
    complain(f"ferrule: {where} raised:\n{details}")
