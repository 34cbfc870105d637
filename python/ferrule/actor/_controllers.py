"""Named actors, one of each name in a job. They live in the client's process."""

from __future__ import annotations

from typing import Any, TypeVar

from ferrule._future import Future
from ferrule._messaging import control_of, job
from ferrule._runtime import Actor, pack_recipe

A = TypeVar("A", bound=Actor)


def _ask(*args: object) -> Future[Any]:
    return control_of(job().root, "The client").ask("controller", *args)


def get_or_spawn_controller(name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """The job's actor of this name, spawned with these arguments if there is none yet.

    A controller that was stopped, or that failed to start, gives up its name.

    Args:
        name: The same in every proc that wants this actor.
        cls: A subclass of `Actor`.
        *args: For its `__init__`.
        **kwargs: For its `__init__`.

    Returns:
        A future of a mesh of that one actor.

    Raises:
        TypeError: `name` is no string, or `cls` is no actor class.
        SerializationError: The class or an argument cannot be pickled.
    """
    return _ask(name, *pack_recipe(name, cls, args, kwargs))


def find_controller(name: str) -> Future[Any]:
    """Looks for the job's actor of this name, without spawning it.

    Args:
        name: As given to `get_or_spawn_controller`.

    Returns:
        A future of a mesh of that one actor, or of `None`.
    """
    return _ask(name, (), None)
