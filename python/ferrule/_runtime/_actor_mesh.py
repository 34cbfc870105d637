"""A handle to actors. It holds addresses and the names of endpoints, so it pickles small."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any

from ferrule._future import Future
from ferrule._messaging import PING, Address, Link, gather, keeper_of, link_to
from ferrule._runtime._endpoint import Endpoint
from ferrule._runtime._stopping import check_timeout, stop_actors
from ferrule._shape import Extent, Mesh
from ferrule._threads import in_thread


def inbox_of(mesh_id: str, rank: int) -> str:
    return f"{mesh_id}.{rank}"


class ActorMesh(Mesh):
    """A mesh of actors, whose endpoints are its attributes. `ProcMesh.spawn` makes one.

    It can be sent to any actor of the job. An endpoint named like a method of meshes hides that
    method.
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

    def __class_getitem__(cls, actor_class: Any) -> Any:
        """Allows the annotation `ActorMesh[Trainer]`."""
        return GenericAlias(cls, actor_class)

    def _view(self, extent: Extent, members: Sequence[tuple[Address, int]]) -> ActorMesh:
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

    def stop(self, reason: str = "", timeout: float | None = None) -> Future[None]:
        """Stops these actors after the messages already sent to them. Their procs go on.

        Args:
            reason: Accepted for programs written for Monarch, and not used.
            timeout: The most seconds to wait. By default it waits for running endpoints and
                `__cleanup__`, and gives up with a `StopWarning` on an `__init__` after 30 s.

        Returns:
            A future that is done when every `__cleanup__` has run. It fails with `ActorError` if
            one of them raised, and with `TimeoutError`, which shows what each actor is doing, if
            `timeout` ran out. Messages of other senders that were dropped give a `StopWarning`.

        Raises:
            ValueError: `timeout` is no number from 0 up.
        """
        check_timeout(timeout)
        if (first := self._members[0][0]).keeper is not None:
            # An actor whose proc is dead gets no message, and must not come back either.
            actors = [(proc.place_id, inbox_of(self._id, rank)) for proc, rank in self._members]
            keeper_of(first).tell("remove_actors", actors)
        return in_thread("stop", partial(stop_actors(self._links()), timeout))


_METHODS = frozenset(name for name in dir(ActorMesh) if not name.startswith("_"))


class _Shadowed(ActorMesh):
    """A mesh with an endpoint that hides a method. The others are spared this slower lookup."""

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name in state["_endpoints"]:
            return state.get(name) or state.setdefault(name, Endpoint(self, name))
        return object.__getattribute__(self, name)
