"""What a launcher must do: reserve hosts, and run a Python on each. See docs/launchers.md."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ferrule._errors import AllocationError, FerruleTypeError, FerruleValueError
from ferrule._hosts import child_environ, state_actor_beside
from ferrule._messaging import Address, Link, Route
from ferrule._text import printable
from ferrule.alloc._remote._subprocess import Subprocess

T = TypeVar("T")

#: Runs the program that arrives on standard input. Every Python since 2.7 parses it, and every
#: shell leaves it alone inside single quotes. sys.path[0] is the working folder.
_LOADER = (
    'import sys;sys.path=[p for p in sys.path if p];r=getattr(sys.stdin,"buffer",sys.stdin);'
    "exec(r.read(int(r.readline())))"
)


#: -S: an agent needs no site-packages, whose .pth files can take longer than the rest of its start.
PYTHON_ARGS = ("-S", "-c", _LOADER)


class HostPipe(Protocol):
    """The standard input and output of the Python on one host, as `Subprocess` gives them."""

    def exchange(self, message: bytes) -> str: ...

    def output(self) -> list[str]: ...

    def hang_up(self) -> None: ...

    def finish(self, timeout: float) -> None: ...


class HostEntry(NamedTuple):
    """The way into one host."""

    pipe: HostPipe
    #: Where the host has a Ferrule of its own, if that is to be used.
    installed: str = ""
    #: If something there already listens for its procs: as the client reached it, and as it knows
    #: itself.
    route: Route = ()
    own_route: Route = ()


class Reservation:
    """The hosts of one allocation. A subclass defines `acquire` and `command`.

    Both run on Ferrule's own threads, and `release` may come from another at any time.

    Attributes:
        environ: The variables that `command` runs with, at first this process's.
        released: Set once the hosts are no longer wanted.
        why: What the reservation is waiting for, as `status()` shows it.
    """

    def __init__(self) -> None:
        self.environ = child_environ()
        self.released = threading.Event()
        self.why = "its hosts are being reserved"
        self._lock = threading.RLock()
        self._undo: list[Callable[[], object]] = []

    def acquire(self) -> Sequence[str]:
        """Blocks until the hosts are reserved. It waits through `pause`, so that it can be ended.

        Returns:
            A name for each host, for messages. There must be `Launcher.size` of them.

        Raises:
            AllocationError: The hosts cannot be had. The user sees this message.
        """
        raise NotImplementedError

    def command(self, index: int, python_args: Sequence[str]) -> Sequence[str]:
        """The command, run on the client, that starts a Python on one host.

        It must connect that Python's standard input and output to its own, unchanged and with no
        terminal, and last as long as the Python does.

        Args:
            index: The host's place in the result of `acquire`.
            python_args: What to pass to that Python. Quote them if a shell comes between.

        Returns:
            The python_program and its arguments.
        """
        raise NotImplementedError

    def _enter(self, index: int) -> HostEntry:
        """Starts the Python on one host. Ray and `ferrule worker` do so without a command."""
        argv = string_list("The result of command()", self.command(index, PYTHON_ARGS))
        try:
            return HostEntry(Subprocess(argv, self.environ))
        except OSError as error:
            raise AllocationError(f"cannot run {argv[0]}: {error.strerror}") from None

    def take(self, get: Callable[[], T], undo: Callable[[T], object]) -> T:
        """Gets something that `release` must give back, such as a scheduler's job.

        Args:
            get: Gets it. `release` waits for this, so it should be quick.
            undo: Gives it back.

        Returns:
            What `get` returned.

        Raises:
            AllocationError: The reservation has been released.
        """
        with self._lock:
            self.pause(0)
            taken = get()
            self._undo.append(lambda: undo(taken))
            return taken

    def pause(self, seconds: float) -> None:
        """Sleeps, unless the reservation is released.

        Args:
            seconds: For how long.

        Raises:
            AllocationError: The reservation has been released.
        """
        if self.released.wait(seconds):
            raise AllocationError("The hosts were shut down before they were ready.")

    def announce(self, why: str) -> None:
        """Tells the user of a wait that may be long, once for each reason.

        Args:
            why: The reason, which `status()` shows too.
        """
        if why != self.why:
            self.why = why
            print(f"ferrule: {printable(why)}", file=sys.stderr, flush=True)

    def release(self) -> None:
        """Gives back all that was taken, last first. Ferrule calls it, perhaps more than once."""
        self.released.set()
        with self._lock:
            while self._undo:
                self._undo.pop()()


class Launcher:
    """A way to get hosts for `RemoteAllocator`. A subclass sets `size` and defines `reserve`.

    One launcher can serve any number of allocations.

    Attributes:
        size: The number of hosts.
        injects: Whether the hosts are sent the client's Ferrule.
    """

    size: int
    injects = True

    def reserve(self) -> Reservation:
        """Begins one allocation. It runs in `allocate()`, and must not wait for the hosts.

        Returns:
            A new reservation.

        Raises:
            AllocationError: The request cannot even be made.
        """
        raise NotImplementedError

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        """Starts the actor that keeps the procs' logs and exit statuses, on the first host.

        Args:
            agents: The links to the hosts' agents.

        Returns:
            The state actor's process and inbox.
        """
        return state_actor_beside(agents[0])


def string_list(what: str, values: Iterable[str]) -> list[str]:
    """A list of strings from the user. One string would be taken letter by letter."""
    if not isinstance(values, (str, bytes)) and isinstance(values, Iterable):
        values = list(values)
        if all(isinstance(value, str) and "\0" not in value for value in values):
            return values
    raise FerruleTypeError(f"{what} must be a list of strings, not {values!r}.")


def node_count(nodes: object, what: str = "nodes") -> int:
    if isinstance(nodes, bool) or not isinstance(nodes, int) or nodes < 1:
        raise FerruleValueError(f"{what} must be a whole number from 1 up, not {nodes!r}.")
    return nodes


def python_program(python: object) -> str:
    if not isinstance(python, str) and hasattr(python, "__fspath__"):
        python = python.__fspath__()
    if not isinstance(python, str) or python[:1] in ("", "-") or not python.isprintable():
        raise FerruleValueError(f"python must be the name or path of a program, not {python!r}.")
    return python
