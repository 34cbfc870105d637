"""A Python on one of a lab's hosts, which runs the functions that the lab's maker names."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ci.labs.network import Argument, Host
from ci.labs.pythons import client_environ

P = ParamSpec("P")
T = TypeVar("T")


class Client:
    """It can import from `path`. `launcher` is a command to run it under, such as salloc."""

    def __init__(
        self,
        host: Host,
        path: Sequence[Path] = (),
        env: Mapping[str, str] = {},
        launcher: Sequence[Argument] = (),
    ) -> None:
        self._host = host
        handle, name = tempfile.mkstemp(".log", "client-", host.folder)
        self._log = Path(name)
        self._argv = [sys.executable, "-u", "-m", "ci.labs.client", name]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": handle}
        self._process = host.start(
            *launcher, *self._argv, env={**client_environ(*path), **env}, **pipes
        )
        os.close(handle)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        assert self._process.stdin is not None and self._process.stdout is not None
        # Twice, so that a request that cannot be unpickled is still read to its end.
        pickle.dump(pickle.dumps((function, args, kwargs)), self._process.stdin)
        self._process.stdin.flush()
        result: T
        try:
            failure, result = pickle.load(self._process.stdout)
        except EOFError:
            failure = "It ended."
        if failure:
            raise AssertionError(f"In the client:\n{failure}\nIt printed:\n{self.output()[-3000:]}")
        return result

    def output(self) -> str:
        """All that it has printed."""
        return self._log.read_text(errors="replace")

    def kill(self, number: int = signal.SIGKILL) -> None:
        for pid, argv in self._host.processes().items():
            if argv == self._argv:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def close(self) -> int:
        """Lets it exit, and returns its status."""
        try:
            if self._process.returncode is None:
                self._process.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            self.kill()
            raise
        return self._process.returncode

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek(1):
        try:
            function, args, kwargs = pickle.loads(pickle.load(requests))
            reply = pickle.dumps(("", function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
