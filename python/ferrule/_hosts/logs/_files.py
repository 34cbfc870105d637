"""A proc's output in a file on its own host, for the setting `log_dir`."""

from __future__ import annotations

import os
import re

from ferrule._hosts.logs._lines import Lines
from ferrule._text import uncoloured

_MAX_NAME = 60


class LogFile:
    """`<folder>/<mesh>-<rank>.log`. It is opened for each write, so it holds no descriptor.

    Raises:
        OSError: The file cannot be made.
    """

    def __init__(self, folder: str, mesh: str, rank: int) -> None:
        name = re.sub(r"[^\w.-]|^[.-]", "_", mesh)[:_MAX_NAME]
        self.path = os.path.join(folder, f"{name}-{rank}.log")
        self._streams = {1: Lines(), 2: Lines()}
        os.makedirs(folder, 0o700, exist_ok=True)
        self._append([])

    def write(self, stream: int, data: bytes) -> None:
        if lines := self._streams[stream].feed(data):
            self._append(lines)

    def finish(self, last_line: str) -> None:
        rest = [line for lines in self._streams.values() for line in lines.feed(b"", final=True)]
        self._append([*rest, last_line])

    def _append(self, lines: list[str]) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(self.path, flags, 0o600), "w", encoding="utf-8") as file:
            file.write("".join(f"{uncoloured(line)}\n" for line in lines))
