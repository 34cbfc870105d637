"""A lane does one seeded play after another, and judges what comes of each."""

import random
import time
from collections import Counter
from collections.abc import Callable
from itertools import count, product
from typing import Any

from ci.soak import stored
from ci.soak.players import converse
from ci.soak.stage import Proc, Stage, Store
from ci.soak.values import PATIENCE, WrongValueError
from ferrule import Future, store
from ferrule.actor import ActorError, SupervisionError
from ferrule.buffer import OwnerLostError

#: In words. tcp takes a second connection at this size, where there are cores for it.
_LARGEST = 4 << 20


def _wait(future: "Future[Any]") -> Any:
    """An actor's own waits run out first, and say more."""
    return future.get(2 * PATIENCE)


class Lane:
    def __init__(self, stage: Stage, number: int, seed: int) -> None:
        self.tally: Counter[str] = Counter()
        self._stage, self._number = stage, number
        self._rng = random.Random(f"{seed} lane {number}")
        self._tags = count(1 + (number << 28), 32)
        #: The versions that a get may give: the last whose put succeeded, and all tried since.
        self._versions: dict[stored.Place, list[int]] = {}
        self._parties: list[Proc | Store] = []

    def rehearse(self) -> None:
        """Opens every link and starts every pool that steady procs will have."""
        steady = self._stage.steady
        for first, second in product(steady, repeat=2):
            self._talk(first, second, _LARGEST)
            for backend in (None, "tcp"):
                self._move(first, second, second, _LARGEST, backend, PATIENCE)
        for kind, reader, step in product(stored.WRITERS, steady, (1, -1)):
            for _ in stored.ARRAY_SIZES if kind == "array" else [0]:
                self._publish(self._stage.steady_store, kind, steady[::step], reader)

    def forget_keys(self) -> None:
        self._versions.clear()

    def play(self) -> float:
        """Gives the seconds to rest, which keep all lanes together well under one core."""
        rng, players, started = self._rng, self._stage.players(), time.monotonic()
        first, second, third = (rng.choice(players) for _ in range(3))
        size = _LARGEST if rng.random() < 0.03 else int(2 ** rng.uniform(0, 20))
        backend = rng.choice([None, None, "tcp"])
        timeout = rng.uniform(0, 0.004) if rng.random() < 0.15 else PATIENCE
        where, kind = rng.choice(self._stage.stores()), rng.choice(list(stored.WRITERS))
        writers = rng.sample(players, 2)
        plays: dict[str, Callable[[], None]] = {
            "calls": lambda: self._talk(first, second, size),
            "buffers": lambda: self._move(first, second, third, size, backend, timeout),
            "store": lambda: self._publish(where, kind, writers, first),
        }
        name = rng.choices(list(plays), (1, 2, 2))[0]
        try:
            plays[name]()
            self.tally[f"plays of {name}"] += 1
        except Exception as error:
            if not self._is_excused(error):
                parties = ", ".join(f"{p.name}{' (dead)' * p.dead}" for p in self._parties)
                raise AssertionError(f"A play of {name} failed, with {parties}.") from error
            self.tally["plays ended by a death"] += 1
        return 0.03 + min(6 * (time.monotonic() - started), 0.4)

    def _is_excused(self, error: BaseException) -> bool:
        """A pause or a short cut excuses nothing, and no fault excuses a timeout."""
        while isinstance(error, ActorError) and not isinstance(error, SupervisionError):
            error = error.exception
        excuses = {
            Proc: (SupervisionError, OwnerLostError),
            Store: (store.VolumeLostError, store.NoStoreError),
        }
        return any(p.dead and isinstance(error, excuses[type(p)]) for p in self._parties)

    def _begin(self, *parties: Proc | Store) -> int:
        self._parties = list(parties)
        for party in parties:
            party.busy.set()
        return next(self._tags)

    def _talk(self, caller: Proc, callee: Proc, size: int) -> None:
        converse(callee.echo, self._number, self._begin(callee), size)
        tag = self._begin(caller, callee)
        _wait(caller.player.converse.call_one(callee.echo, self._number, tag, size))

    def _move(
        self, owner: Proc, reader: Proc, writer: Proc, size: int, way: str | None, timeout: float
    ) -> None:
        tag, lane = self._begin(owner, reader, writer), self._number
        handle = _wait(owner.player.offer.call_one(lane, tag, size, way))
        self.tally[f"reads: {_wait(reader.player.pull.call_one(handle, tag, timeout))}"] += 1
        racing = self._rng.random() < 0.25
        push = writer.player.push.call_one(handle, tag + 1, timeout, racing)
        written = not racing and _wait(push)
        if self._rng.random() < 0.3:
            _wait(reader.player.drop.call_one(handle))
        _wait(owner.player.retire.call_one(lane, tag + 1 if written else None))
        _wait(push)

    def _publish(self, where: Store, kind: str, writers: list[Proc], reader: Proc) -> None:
        writers = writers[: stored.WRITERS[kind]]
        version = self._begin(where, reader, *writers)
        place = stored.Place(where.name, f"{kind}-{self._number}", kind)
        allowed = self._versions.get(place, [])
        settled = len(allowed) == 1
        if allowed:
            allowed.append(version)
        puts = [w.player.publish.call_one(place, version, n) for n, w in enumerate(writers)]
        if allowed:
            self._fetch(reader, place, allowed)
        for put in puts:
            _wait(put)
        self._versions[place] = [version]
        self._fetch(reader, place, [version])
        if settled and self._rng.random() < 0.1:
            del self._versions[place]
            _wait(store.delete(place.key, store_name=place.store))
            if _wait(store.exists(place.key, store_name=place.store)):
                raise WrongValueError(f"{place.key} is there after its delete")

    def _fetch(self, reader: Proc, place: stored.Place, allowed: list[int]) -> None:
        version = _wait(reader.player.fetch.call_one(place, self._rng.getrandbits(32)))
        if version not in allowed:
            raise WrongValueError(f"{place.key} gave version {version}, not one of {allowed}")
