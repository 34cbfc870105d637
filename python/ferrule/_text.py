"""Text from other processes and hosts, made safe to show in a terminal."""

from __future__ import annotations

import re
from collections.abc import Sequence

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


def with_output(message: str, output: Sequence[str]) -> str:
    """An error's message, followed by the last lines that the failed process wrote."""
    if not output:
        return message
    return "\n".join([message, "Its last output:", *(f"  | {line}" for line in output)])
