"""What users write: a subclass of `Actor` with endpoints."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from ferrule._errors import FerruleTypeError
from ferrule._public import LazyModule
from ferrule._runtime._endpoint import Endpoint
from ferrule._runtime._ports import Port

if TYPE_CHECKING:
    import logging

    # So that type checkers accept `procs.spawn("a", A).stop()`.
    from ferrule._runtime._actor_mesh import ActorMesh as _SeenAsMesh
else:
    logging = LazyModule("logging")
    _SeenAsMesh = object

P = ParamSpec("P")
R = TypeVar("R")

#: `inspect.CO_COROUTINE`.
_COROUTINE = 0x80


def is_async(function: Any) -> bool:
    """Whether this is an `async def`, or wraps one at any depth of decorators."""
    while function is not None:
        code = getattr(function, "__code__", None)
        if code is not None and code.co_flags & _COROUTINE:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


class Actor(_SeenAsMesh):
    """The base of actors. Type checkers take an actor class for the mesh that `spawn` returns.

    A subclass may define these hooks, with `def` or `async def`:

    - `__supervise__(self, failure)` is given each `MeshFailure` of a mesh that this actor spawned.
      It returns true if it has dealt with it; otherwise the failure goes to this actor's owner.
    - `__cleanup__(self, exc)` runs when the actor stops. `exc` is `None` unless it aborted.

    Each actor has a thread of its own. A subclass that sets `run_on_main_thread = True` gets its
    proc's main thread instead, for libraries that install signal handlers. A proc has room for
    one such actor at a time.

    Example:
        class Counter(Actor):
            def __init__(self):
                self.total = 0

            @endpoint
            def add(self, amount):
                self.total += amount
                return self.total
    """

    run_on_main_thread: bool = False

    if TYPE_CHECKING:

        def __init__(self) -> None: ...

    @property
    def logger(self) -> logging.Logger:
        """A logger named after the class, unless the actor assigns its own."""
        return self.__dict__.get("logger") or logging.getLogger(type(self).__name__)

    @logger.setter
    def logger(self, logger: logging.Logger) -> None:
        self.__dict__["logger"] = logger


class EndpointMethod(Generic[P, R]):
    """A method that messages may call. On the actor itself it stays a plain method."""

    def __init__(self, function: Any, explicit_port: bool, concurrent: bool) -> None:
        if not callable(function):
            raise FerruleTypeError(f"An endpoint must be a function, not {function!r}.")
        if concurrent and not is_async(function):
            raise FerruleTypeError(f"@concurrent_endpoint needs an `async def`, not {function!r}.")
        self.function, self.explicit_port, self.concurrent = function, explicit_port, concurrent
        self.__doc__ = function.__doc__
        self.__isabstractmethod__ = getattr(function, "__isabstractmethod__", False)

    def __get__(self, instance: object, owner: type | None = None) -> Endpoint[P, R]:
        bound: Endpoint[P, R] = self if instance is None else self.function.__get__(instance, owner)  # type: ignore[assignment]
        return bound


def endpoints_of(cls: type) -> dict[str, EndpointMethod[..., Any]]:
    members: dict[str, object] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    return {name: value for name, value in members.items() if isinstance(value, EndpointMethod)}


class _Returning(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> EndpointMethod[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointMethod[P, R]: ...


class _WithPort(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], object], /
    ) -> EndpointMethod[P, R]: ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> EndpointMethod[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointMethod[P, R]: ...
    @overload
    def __call__(self, *, explicit_response_port: Literal[True]) -> _WithPort: ...
    @overload
    def __call__(self, *, explicit_response_port: Literal[False] = False) -> _Returning: ...


def _decorator(name: str, concurrent: bool, doc: str) -> _Decorator:
    def decorate(method: Any = None, *, explicit_response_port: bool = False) -> Any:
        if method is None:
            return lambda method: EndpointMethod(method, explicit_response_port, concurrent)
        return EndpointMethod(method, explicit_response_port, concurrent)

    decorate.__name__ = decorate.__qualname__ = name
    decorate.__doc__ = doc
    return decorate


endpoint = _decorator(
    "endpoint",
    False,
    """Lets messages call a method of an actor, one at a time.

    Args:
        method: A `def` or an `async def`.
        explicit_response_port: Gives the method a `Port` as its first argument, through which it
            answers at any time and from any thread.

    Returns:
        The endpoint, or with no `method` a decorator.

    Raises:
        TypeError: `method` is not callable.

    Example:
        @endpoint
        def step(self, batch): ...

        @endpoint(explicit_response_port=True)
        def when_ready(self, port): ...
    """,
)
concurrent_endpoint = _decorator(
    "concurrent_endpoint",
    True,
    """Like `endpoint`, for an `async def` that lets other messages in while it awaits.

    Args:
        method: An `async def`.
        explicit_response_port: As for `endpoint`.

    Returns:
        The endpoint, or with no `method` a decorator.

    Raises:
        TypeError: `method` is not an `async def`.
    """,
)
