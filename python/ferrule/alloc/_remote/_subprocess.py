"""A process that runs `_bootstrap`, here or through a launcher such as ssh.

Ray's nodes get this file as text, so it too needs only the standard library.
"""

from __future__ import annotations

import os
import queue
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

_MARK = b"ferrule-says:"


class Subprocess:
    def __init__(self, argv: Sequence[str], environ: Mapping[str, str] | None = None) -> None:
        self._program = os.path.basename(argv[0])
        # In its own session, since Ctrl-C must leave it to the client to stop the procs in order.
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=environ,
            start_new_session=True,
        )
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._output: deque[str] = deque(maxlen=20)
        self._writing = threading.Lock()
        self._hung_up = False
        self.ended = threading.Event()
        threading.Thread(target=self._read, name="ferrule-host", daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout, open(self._process.stdout.fileno(), "rb", closefd=False) as pipe:
            while line := pipe.readline(1 << 16):
                _, marked, answer = line.partition(_MARK)
                if marked:
                    self._answers.put(answer.decode("ascii", "replace"))
                elif line.strip():
                    self._output.append(line.decode(errors="replace").rstrip()[:500])
        status = self._process.wait()
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        self._answers.put(ascii(("refused", f"{self._program} {how}", list(self._output))))
        self.hang_up()
        self.ended.set()

    def output(self) -> list[str]:
        """Its last lines."""
        return list(self._output)

    def exchange(self, message: bytes) -> str:
        """Sends a message, and waits for the answer or for the process to end."""
        assert self._process.stdin is not None
        rest = memoryview(message)
        with self._writing, suppress(BrokenPipeError):
            while rest and not self._hung_up:
                rest = rest[self._process.stdin.write(rest) :]
        if self._hung_up:
            self.hang_up()
            self.ended.wait()
        if self.ended.is_set() and self._answers.empty():
            return ascii(("refused", f"{self._program} has ended"))
        return self._answers.get()

    def hang_up(self) -> None:
        """Closes its input, which tells the agent at the far end to exit."""
        assert self._process.stdin is not None
        self._hung_up = True
        if self._writing.acquire(blocking=False):
            self._process.stdin.close()
            self._writing.release()

    def finish(self, timeout: float) -> None:
        """Waits for it to end, and kills it after `timeout`."""
        self.hang_up()
        for number, seconds in ((signal.SIGTERM, timeout), (signal.SIGKILL, 1.0)):
            if self.ended.wait(seconds):
                return
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
        self.ended.wait(1.0)
