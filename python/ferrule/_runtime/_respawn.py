"""What the spawner of a mesh of actors keeps, to construct one again when its proc restarts.

The proc's keeper (`_hosts/_keeper.py`) knows only which actors there are and who spawned them. It
asks that process to `respawn` one, and tells it to `drop` one that can no longer come back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

from ferrule._future import Future, error_of, set_result, when_all
from ferrule._messaging import (
    UNLIMITED,
    Address,
    JobLocal,
    Link,
    control_of,
    job,
    keeper_of,
    make_head,
)
from ferrule._runtime._actor_mesh import inbox_of
from ferrule._runtime._proc import SpawnRequest
from ferrule._runtime._supervision import Supervisor, supervise_actor
from ferrule._serialize import Packed, RaisedException, UserValue, pack_internal, to_error
from ferrule._shape import Extent


class SpawnedMesh:
    """Supervises a mesh of actors whose spawn requests have gone out over `controls`."""

    def __init__(
        self,
        request: SpawnRequest,
        extent: Extent,
        procs: Sequence[Address],
        controls: Sequence[Link],
        owner: Supervisor | None,
    ) -> None:
        self.extent, self.procs = extent, procs
        #: Done when no actor of the mesh runs or can be restarted.
        self.ended: Future[None] = Future()
        self._id, self.name, self._owner = request.mesh_id, request.name, owner
        self._proc_names = [(control.name, control.rank) for control in controls]
        self._ranks, self._lock = set(range(len(controls))), Lock()
        self._request: SpawnRequest | None = None
        if request.keeper is not None:
            assert isinstance(request.recipe, Packed)
            # The recipe's buffers are the user's own tensors, which may change before a restart.
            self._request = request._replace(recipe=request.recipe.copy())

    def start(self, controls: Sequence[Link]) -> None:
        if self._request is not None:
            located = when_all([control.located for control in controls])
            located.add_done_callback(lambda _: self._register(controls))
        for rank, control in enumerate(controls):
            self._supervise(rank, control)

    def _register(self, controls: Sequence[Link]) -> None:
        """The keeper learns which process each request went to, in case it has a later one."""
        homes = [(control.address.place_id, control.address.restarts) for control in controls]
        keeper_of(self.procs[0]).tell("add_actors", job().address, self._id, homes)

    def _supervise(self, rank: int, control: Link) -> None:
        place, inbox = self.procs[rank], inbox_of(self._id, rank)

        def ended(stopped: Future[bool]) -> None:
            if place.keeper is None:
                self.drop(rank)
            elif stopped.get():
                self.drop(rank)
                keeper_of(place).tell("remove_actors", [(place.place_id, inbox)])

        supervise_actor(self._owner, control, inbox, self.name, rank).add_done_callback(ended)

    def respawn(self, rank: int, process: Address, answer: Callable[[object], None]) -> None:
        """Constructs the actor in its place's new process, unless it was stopped."""
        if rank not in self._ranks:
            return answer(False)
        payload, buffers = pack_internal(((self._request,), {}), "an actor")
        # The link to the place is the one on which the keeper looks for supervised actors.
        usual = control_of(self.procs[rank], *self._proc_names[rank])

        def send(_: Future[Any]) -> None:
            is_right = usual.address.id == process.id
            control = usual if is_right else control_of(process, *self._proc_names[rank])
            control.conn.post(make_head("spawn", self.extent), rank, payload, buffers, UNLIMITED)
            self._supervise(rank, control)
            control.ask("constructed", inbox_of(self._id, rank)).add_done_callback(constructed)

        def constructed(reply: Future[RaisedException | None]) -> None:
            error = error_of(reply)
            if error is None and (raised := reply.get()) is not None:
                error = failure = to_error(raised, self.name, rank, "__init__")
                failure.proc_id = process.id
            answer(True if error is None else UserValue(error))

        usual.located.add_done_callback(send)

    def drop(self, rank: int) -> None:
        with self._lock:
            was_last = len(self._ranks) == 1 and rank in self._ranks
            self._ranks.discard(rank)
        if was_last:
            spawned_meshes().pop(self._id, None)
            set_result(self.ended, None)


_spawned: JobLocal[dict[str, SpawnedMesh]] = JobLocal(lambda _: {})
#: By id: the meshes that this process has spawned, until they have ended.
spawned_meshes = _spawned.get
