"""A proc that an agent has accepted, and that has no process yet."""

from __future__ import annotations

import os
from typing import Any

from ferrule._hosts._launch import command, send_config, spawn
from ferrule._hosts._record import ProcRecord
from ferrule._native import channel

#: Set in each proc, and so inherited by what it starts: it says whose an orphan is.
MARK = "FERRULE_PROC"


class NewProc:
    """Its socket listens already, so callers can connect and send while it waits for a template."""

    def __init__(
        self, record: ProcRecord, python: str, environ: dict[str, str], config: dict[str, Any]
    ) -> None:
        self.record, self.python, self.config = record, python, config
        self.environ = {**environ, MARK: record.id}
        # With -u, C's stdio is unbuffered too, so output shows while a call runs.
        self.argv = command(python, "proc", "-u")
        # Only for `ps`: the proc drops these from its `sys.argv`.
        self.argv += [f"mesh={config['mesh']}", f"rank={config['rank']}"]
        #: The agent's ends of its two streams; the proc's ends, and its socket; its lifeline.
        self._readers: list[int] = []
        self._theirs: list[int] = []
        self._lifeline: list[int] = []
        try:
            for _ in range(2):
                reader, writer = os.pipe()
                self._readers.append(reader)
                self._theirs.append(writer)
            self._theirs.append(channel.bind(record.id))
        except BaseException:
            self.close()
            raise

    def descriptors(self) -> list[int]:
        """Its descriptors 1 to 4. Each call cuts the lifeline of whoever was given them before."""
        _close(self._lifeline)
        self._lifeline += os.pipe()
        return [*self._theirs, self._lifeline[0]]

    def spawn(self) -> int:
        """Starts it afresh, and returns its pid."""
        return spawn(self.argv, self.environ, self.descriptors())

    def hand_over(self, **more: object) -> tuple[int, list[int]]:
        """Sends its process the configuration. Gives the agent's ends of lifeline and streams."""
        lifeline, readers, self._readers = self._lifeline.pop(), self._readers, []
        self.close()
        send_config(lifeline, {**self.config, **more})
        return lifeline, readers

    def close(self) -> None:
        for descriptors in (self._readers, self._theirs, self._lifeline):
            _close(descriptors)


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
