"""Which volumes hold the copies of a part.

The choice for one writer is always the same, so that its next put finds the memory that its last
but one has freed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ferrule.store._controller.pool import Pool
from ferrule.store._errors import VolumeLostError, listing


class Placement:
    def __init__(self, pools: list[Pool], replicas: int) -> None:
        self._pools, self.replicas = pools, replicas
        #: Whether a put may go to another volume than its writer's, when that one is full.
        self.may_spill = replicas > 1
        #: By the volume that a writer asks for.
        self._chosen: dict[int, list[Pool]] = {}
        #: By the indices of the volumes that have a copy already.
        self._next: dict[tuple[int, ...], Pool | None] = {}

    def forget_choices(self) -> None:
        """Call it when a volume has come or gone."""
        self._chosen.clear()
        self._next.clear()

    def pools_for(self, volume: int, avoid: Collection[int] = ()) -> list[Pool]:
        """A pool for each copy, or fewer if too few volumes live. `avoid` has indices."""
        chosen = None if avoid else self._chosen.get(volume)
        if chosen is None:
            chosen = [self._first(volume, avoid)]
            while len(chosen) < self.replicas and (pool := self.beside(chosen, avoid)):
                chosen.append(pool)
            if not avoid:
                self._chosen[volume] = chosen
        return chosen

    def _first(self, volume: int, avoid: Collection[int]) -> Pool:
        """That volume's pool or, if it has died, a living one's, on the same host if possible."""
        pools = self._pools
        if not pools[volume].lost and volume not in avoid:
            return pools[volume]
        living = self._ring(volume, avoid)
        if not living:
            raise VolumeLostError(
                f"Every volume of the store is gone{', or cannot be reached' if avoid else ''}: "
                f"{listing(pool.name for pool in pools)}. Call add_volumes(), or shutdown() and "
                "initialize() again."
            )
        return min(living, key=lambda pool: pool.host != pools[volume].host)

    def _ring(self, start: int, avoid: Collection[int]) -> list[Pool]:
        pools = self._pools[start:] + self._pools[:start]
        return [pool for pool in pools if not pool.lost and pool.index not in avoid]

    def beside(self, holders: Sequence[Pool], avoid: Collection[int] = ()) -> Pool | None:
        """The pool for one more copy: on the next host that has none, or else on any."""
        taken = tuple(pool.index for pool in holders)
        if not avoid and taken in self._next:
            return self._next[taken]
        others = self._ring(taken[-1], {*taken, *avoid})
        hosts = {pool.host for pool in holders}
        chosen = others[0] if others else None
        if far := [pool for pool in others if pool.host not in hosts]:
            # The volumes of one host each get a partner of their own on the next.
            partners = [pool for pool in far if pool.host == far[0].host]
            chosen = partners[taken[0] % len(partners)]
        if not avoid:
            self._next[taken] = chosen
        return chosen

    def is_short(self, holders: Sequence[Pool]) -> bool:
        """Whether copies in these pools are too few, or share a host while another has none."""
        hosts = {pool.host for pool in holders}
        if len(holders) < self.replicas:
            return True
        if len(hosts) >= self.replicas:
            return False
        pool = self.beside(holders)
        return pool is not None and pool.host not in hosts
