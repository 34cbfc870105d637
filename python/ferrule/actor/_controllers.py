"""Named actors, one of each name in a job. They live in the client's process."""

from __future__ import annotations

from ferrule._hints import TypeVar
from ferrule.actor._actor import Actor
from ferrule.actor._job import job
from ferrule.actor._link import link_to
from ferrule.actor._proc_mesh import pack_recipe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ferrule._future import Future

A = TypeVar("A", bound=Actor)


def _ask(*args: object) -> Future[Any]:
    root = job().root
    return link_to(root, root.id, "The client").ask("controller", *args)


def get_or_spawn_controller(name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """The job's actor of this name, spawned with these arguments if there is none yet.

    A controller that was stopped, or that failed to start, gives up its name.
    """
    return _ask(name, *pack_recipe(name, cls, args, kwargs))


def find_controller(name: str) -> Future[Any]:
    """The job's actor of this name, or `None`."""
    return _ask(name, (), None)
