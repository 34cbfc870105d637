"""What an engine must do: reserve hosts, and start a Python on each with a line to the client."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from ferrule._errors import AllocationError, FerruleTypeError, FerruleValueError
from ferrule._text import printable
from ferrule.alloc._allocator import state_actor_beside
from ferrule.alloc._child import Child

if TYPE_CHECKING:
    from ferrule.actor._job import Address, Route
    from ferrule.actor._link import Link

T = TypeVar("T")

#: Runs the program that arrives on standard input. Every Python since 2.7 parses it, and every
#: shell leaves it alone inside single quotes. sys.path[0] is the working folder.
_LOADER = (
    'import sys;sys.path=[p for p in sys.path if p];r=getattr(sys.stdin,"buffer",sys.stdin);'
    "exec(r.read(int(r.readline())))"
)


def python_command(python: str) -> list[str]:
    # -S: an agent needs no site-packages, whose .pth files can take longer than the rest.
    return [python, "-S", "-c", _LOADER]


class Line(Protocol):
    """The standard input and output of `python_command` on one host, as `Child` gives them."""

    def exchange(self, message: bytes) -> str: ...

    def output(self) -> list[str]: ...

    def hang_up(self) -> None: ...

    def finish(self, timeout: float) -> None: ...


class Entry:
    """The way into one host."""

    def __init__(self, line: Line, installed: str = "", route: Route = (), own: Route = ()) -> None:
        self.line = line
        #: Where the host has a Ferrule of its own, if that is to be used.
        self.installed = installed
        #: If something there already listens for its procs: as the client reached it, and as it
        #: knows itself.
        self.route, self.own = route, own


class Reservation:
    """The hosts of one allocation. `release` may come from another thread at any time."""

    def __init__(self) -> None:
        self.released = threading.Event()
        #: What it is waiting for.
        self.why = "its hosts are being reserved"
        self._lock = threading.RLock()
        self._undo: list[Callable[[], object]] = []

    def acquire(self) -> Sequence[str]:
        """Blocks until the hosts are ours, and names them."""
        raise NotImplementedError

    def enter(self, index: int) -> Entry:
        """Runs `python_command` on one host. The caller ends its line."""
        raise NotImplementedError

    def take(self, get: Callable[[], T], undo: Callable[[T], object]) -> T:
        """Gets something that `release` must give back."""
        with self._lock:
            self.pause(0)
            taken = get()
            self._undo.append(lambda: undo(taken))
            return taken

    def pause(self, seconds: float) -> None:
        if self.released.wait(seconds):
            raise AllocationError("The hosts were shut down before they were ready.")

    def announce(self, why: str) -> None:
        """Tells the user of a wait that may be long, once for each reason."""
        if why != self.why:
            self.why = why
            print(f"ferrule: {printable(why)}", file=sys.stderr, flush=True)

    def release(self) -> None:
        self.released.set()
        with self._lock:
            while self._undo:
                self._undo.pop()()


class Initializer:
    """A way to get `size` hosts. One initializer can serve any number of allocations."""

    size: int
    #: Whether the hosts get the client's Ferrule.
    injects = True

    def reserve(self) -> Reservation:
        """Returns the reservation of one allocation, without waiting for its hosts."""
        raise NotImplementedError

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        """Starts the state actor on the first of these hosts."""
        return state_actor_beside(agents[0])


def run_launcher(argv: Sequence[str], environ: dict[str, str]) -> Entry:
    try:
        return Entry(Child(argv, environ))
    except OSError as error:
        raise AllocationError(f"cannot run {argv[0]}: {error.strerror}") from None


def words(what: str, values: Iterable[str]) -> list[str]:
    """A list of strings from the user. One string would be taken letter by letter."""
    if not isinstance(values, (str, bytes)) and isinstance(values, Iterable):
        values = list(values)
        if all(isinstance(value, str) and "\0" not in value for value in values):
            return values
    raise FerruleTypeError(f"{what} is a list of strings, not {values!r}.")


def node_count(nodes: object) -> int:
    if isinstance(nodes, bool) or not isinstance(nodes, int) or nodes < 1:
        raise FerruleValueError(f"nodes is a whole number from 1 up, not {nodes!r}.")
    return nodes


def program(python: object) -> str:
    if not isinstance(python, str) and hasattr(python, "__fspath__"):
        python = python.__fspath__()
    if not isinstance(python, str) or python[:1] in ("", "-") or not python.isprintable():
        raise FerruleValueError(f"python is the name or path of a program, not {python!r}.")
    return python
