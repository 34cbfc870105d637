"""Steps: each is shown with its time on standard error, and keeps its commands' output in a log."""

import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

from ferrule_tools.cache import cache_root, held_locks, use
from ferrule_tools.errors import DISK_FULL_FIX, ToolError
from ferrule_tools.overlap import POLL_INTERVAL, is_overlapped, raise_if_stopped
from ferrule_tools.text import plain

Command = Sequence[str | Path]

_TAIL_LINES = 30
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded|NoSpaceLeft")
_verbose = ContextVar("verbose", default=False)
_saying = threading.Lock()


class StepError(ToolError):
    """A command failed. `output` is all that it printed."""

    output = ""


def say(text: str) -> None:
    """Prints a line of progress on standard error, with control characters made harmless."""
    with _saying:
        print(plain(text, lines=True), file=sys.stderr, flush=True)


@contextmanager
def showing_output(verbose: bool) -> Iterator[None]:
    """Within it, if `verbose`, each command's output is shown as it is written.

    Otherwise the warnings that a backend passes on, which can fill a screen, are cut to a line.
    """

    def first_line(message: Warning | str, *_: object, **__: object) -> None:
        say("warning: " + str(message).strip().partition("\n")[0])

    token = _verbose.set(verbose or _verbose.get())
    try:
        with warnings.catch_warnings():
            if not _verbose.get():
                warnings.showwarning = first_line
            yield
    finally:
        _verbose.reset(token)


class Step:
    """A part of the work, whose commands share one log. `step` makes one."""

    def __init__(self, title: str) -> None:
        self.title = title
        self._log: Path | None = None

    @property
    def log(self) -> Path:
        """The file in the cache that holds the commands and their output."""
        if self._log is None:
            use(folder := cache_root() / "logs")
            folder.mkdir(parents=True, exist_ok=True)
            prefix = re.sub(r"[^\w.]+", "-", self.title)[:60] + "-"
            fd, name = tempfile.mkstemp(".log", prefix, folder)
            os.close(fd)
            self._log = Path(name)
            use(self._log)
        return self._log

    def run(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        fix: str = "",
        timeout: float | None = None,
    ) -> str:
        """Runs a command, with no shell and no input.

        Args:
            command: The program and its arguments.
            env: All of its variables. The default is this process's.
            cwd: Its working folder.
            fix: What the user should do if it fails.
            timeout: Seconds after which it is killed, with its children.

        Returns:
            Its standard output and error, together.

        Raises:
            StepError: It failed or timed out. The message has the end of its output.
            ToolError: The program cannot be started.
        """
        words = [str(word) for word in command]
        with self.log.open("ab+") as log:
            with _followed(self.log, self.title) if _verbose.get() else nullcontext():
                log.write(f"$ {shlex.join(words)}\n".encode(errors="replace"))
                log.flush()
                start = log.tell()
                problem = _call(words, env, cwd, log.fileno(), timeout)
            log.seek(start)
            output = log.read().decode(errors="replace")
        if problem is None:
            return output
        if _DISK_FULL.search(output) or _is_full(self.log.parent):
            problem, fix = "the disk is full", DISK_FULL_FIX
        tail = "".join(f"  | {line[:400]}\n" for line in output.splitlines()[-_TAIL_LINES:])
        error = StepError(
            f"Could not {self.title}: {problem}.", fix, detail=f"{tail}The whole log is {self.log}"
        )
        error.output = output
        raise error

    def discard_log(self) -> None:
        """Deletes the log, if there is one."""
        if self._log is not None:
            self._log.unlink(missing_ok=True)


@contextmanager
def step(title: str) -> Iterator[Step]:
    """Shows a step's start, and its end with its time. Only a failed step's log stays in `logs`.

    Args:
        title: A verb phrase, such as "install Rust".

    Yields:
        The step, to run commands in.
    """
    current = Step(title)
    say(f"> {title}")
    start = time.monotonic()
    outcome = "stopped after"
    try:
        yield current
        outcome = "done in"
        current.discard_log()
    finally:
        say(f"  {title}: {outcome} {time.monotonic() - start:.1f} s")


@contextmanager
def _followed(log: Path, title: str) -> Iterator[None]:
    """Shows the lines that are added to `log` until the block ends.

    Where other steps may be showing theirs too, each line starts with `title`.
    """
    margin = f"  {title} |" if is_overlapped() else "  |"
    ended = threading.Event()

    def follow() -> None:
        rest, last = b"", False
        while not last:
            last = ended.wait(0.1)
            *lines, rest = re.split(b"\r*\n", rest + file.read())
            for line in [*lines, rest] if last and rest else lines:
                say(f"{margin} {line.decode(errors='replace').expandtabs()}")

    with log.open("rb") as file:
        file.seek(0, os.SEEK_END)
        (follower := threading.Thread(target=follow)).start()
        try:
            yield
        finally:
            ended.set()
            follower.join()


def _is_full(folder: Path) -> bool:
    """On a full disk the log cannot hold the message that says so."""
    disk = os.statvfs(folder)
    return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < 1 << 16


def _call(
    words: list[str],
    env: Mapping[str, str] | None,
    cwd: Path | None,
    log: int,
    timeout: float | None,
) -> str | None:
    """What went wrong, or None."""
    name = Path(words[0]).name
    raise_if_stopped()
    try:
        process = subprocess.Popen(
            words,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=held_locks(),
            start_new_session=True,
        )
    except (FileNotFoundError, PermissionError) as error:
        raise ToolError(
            f"Cannot run {words[0]}: {error.strerror}.",
            f"Install {name}, or if it belongs in {cache_root()}, delete that folder: the next "
            "run fills it again.",
        ) from None
    try:
        status = _wait(process, timeout)
    except BaseException as error:
        _kill_session(process.pid)
        process.wait()
        if isinstance(error, subprocess.TimeoutExpired):
            return f"{name} did not finish in {timeout} s"
        raise
    if status < 0:
        return f"{name} was killed ({signal.strsignal(-status)})"
    return f"{name} ended with status {status}" if status else None


def _wait(process: subprocess.Popen[bytes], timeout: float | None) -> int:
    """As `process.wait`, but a task that is stopped meanwhile raises `Stopped`."""
    if not is_overlapped():
        return process.wait(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > POLL_INTERVAL:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(POLL_INTERVAL)
        raise_if_stopped()
    return process.wait(max(left, 0))


def _kill_session(leader: int) -> None:
    """Killing the leader's process group is not enough: ninja gives each command its own."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    killed: set[int] = set()
    while members := _members(leader) - killed:
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= members


def _members(session: int) -> set[int]:
    members = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == session:
                members.add(pid)
    return members
