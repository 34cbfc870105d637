"""What users write: a subclass of `Actor` with endpoints."""

from __future__ import annotations

from ferrule._errors import FerruleTypeError
from ferrule._hints import Generic, ParamSpec, TypeVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from logging import Logger
    from typing import Any, Concatenate, Literal, Protocol, overload

    from ferrule.actor._actor_mesh import ActorMesh as _SeenAsMesh
    from ferrule.actor._endpoint import Endpoint
    from ferrule.actor._ports import Port
else:
    _SeenAsMesh = object

P = ParamSpec("P")
R = TypeVar("R")

_COROUTINE = 0x80


def is_async(function: Any) -> bool:
    """Sees through decorators. `inspect` would do, but takes 10 ms to import."""
    while function is not None:
        code = getattr(function, "__code__", None)
        if code is not None and code.co_flags & _COROUTINE:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


class Actor(_SeenAsMesh):
    """The base of actors. Type checkers take an actor class for the mesh that `spawn` returns.

    A subclass may define, with `def` or `async def`:
    `__supervise__(self, failure)`, which returns true if it has dealt with a failure in a mesh
    that this actor spawned, and `__cleanup__(self, exc)`, which runs when the actor stops.
    """

    if TYPE_CHECKING:

        def __init__(self) -> None: ...

    @property
    def logger(self) -> Logger:
        """A logger named after the class, unless the actor assigns its own."""
        import logging

        return self.__dict__.get("logger") or logging.getLogger(type(self).__name__)

    @logger.setter
    def logger(self, logger: Logger) -> None:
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


if TYPE_CHECKING:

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
    """Lets messages call a method, one at a time.

    With `explicit_response_port=True` its first argument is a `Port`, through which it answers,
    at any time and from any thread.
    """,
)
concurrent_endpoint = _decorator(
    "concurrent_endpoint",
    True,
    "Like `endpoint`, for an `async def` that lets other messages in while it awaits.",
)
