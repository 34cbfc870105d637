"""A handle to actors. It holds addresses and the names of endpoints, so it pickles small."""

from __future__ import annotations

from ferrule._shape import Mesh
from ferrule.actor._endpoint import Endpoint
from ferrule.actor._job import in_thread
from ferrule.actor._link import link_to
from ferrule.actor._replies import gather
from ferrule.actor._stopping import PING, stop_actors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from typing_extensions import Self

    from ferrule._future import Future
    from ferrule._shape import Extent
    from ferrule.actor._job import Address
    from ferrule.actor._link import Link


def inbox_of(mesh_id: str, rank: int) -> str:
    return f"{mesh_id}.{rank}"


class ActorMesh(Mesh):
    """A mesh of actors, whose endpoints are its attributes.

    An endpoint named like a method of meshes hides that method.
    """

    #: Each actor's proc, and its rank at spawn.
    _members: Sequence[tuple[Address, int]]

    def __init__(
        self,
        name: str,
        mesh_id: str,
        endpoints: Sequence[str],
        extent: Extent,
        members: Sequence[tuple[Address, int]],
    ) -> None:
        self._name, self._id, self._endpoints = name, mesh_id, endpoints
        self._extent, self._members = extent, members
        if not _METHODS.isdisjoint(endpoints):
            self.__class__ = _Shadowed

    def _view(self, extent: Extent, members: Sequence[tuple[Address, int]]) -> Self:
        return type(self)(self._name, self._id, self._endpoints, extent, members)

    def _links(self) -> list[Link]:
        name, mesh_id = self._name, self._id
        return [link_to(proc, inbox_of(mesh_id, rank), name, rank) for proc, rank in self._members]

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._name, self._id, self._endpoints, self._extent, self._members)

    def __repr__(self) -> str:
        return f"ActorMesh({self._name!r}, {self._extent})"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in self.__dict__.get("_endpoints", ()):
                raise AttributeError(
                    f"The actor {self.__dict__.get('_name')} has no endpoint {name!r}. A method "
                    f"needs @endpoint; these have it: {', '.join(self._endpoints) or 'none'}."
                )
            return self.__dict__.setdefault(name, Endpoint(self, name))

        def __dir__(self):
            return [*super().__dir__(), *self._endpoints]

    @property
    def initialized(self) -> Future[None]:
        """Done when every actor's `__init__` has returned."""
        return gather([link.ask(PING) for link in self._links()], lambda _: None)

    def stop(self, reason: str = "") -> Future[None]:
        """Stops these actors after the messages already sent to them. Their procs go on."""
        wait = stop_actors(self._links())
        return in_thread("stop", lambda: wait(None))


_METHODS = frozenset(name for name in dir(ActorMesh) if not name.startswith("_"))


class _Shadowed(ActorMesh):
    """Apart from `ActorMesh`, since this lookup is slower."""

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name in state["_endpoints"]:
            return state.get(name) or state.setdefault(name, Endpoint(self, name))
        return object.__getattribute__(self, name)
