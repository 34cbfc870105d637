"""A driver thread runs one seeded scenario after another, and checks each outcome."""

import random
import time
from collections import Counter
from collections.abc import Callable
from itertools import count, product
from typing import Any

from ci.soak import stored
from ci.soak.cluster import Cluster, Proc, Store
from ci.soak.values import HANG_TIMEOUT, WrongValueError
from ci.soak.workers import exchange
from ferrule import Future, store
from ferrule.actor import ActorError, SupervisionError
from ferrule.buffer import OwnerLostError

#: In words. tcp takes a second connection at this size, where there are cores for it.
_LARGEST = 4 << 20


def _wait(future: "Future[Any]") -> Any:
    """An actor's own waits run out first, and give a more exact error."""
    return future.get(2 * HANG_TIMEOUT)


class Driver:
    def __init__(self, cluster: Cluster, number: int, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._cluster, self._number = cluster, number
        self._rng = random.Random(f"{seed} driver {number}")
        self._tags = count(1 + (number << 28), 32)
        #: The versions that a get may give: the last whose put succeeded, and all tried since.
        self._versions: dict[stored.Place, list[int]] = {}
        self._participants: list[Proc | Store] = []

    def warm_up(self) -> None:
        """Opens every link and starts every pool that long-lived procs will have."""
        long_lived = self._cluster.long_lived
        for first, second in product(long_lived, repeat=2):
            self._talk(first, second, _LARGEST)
            for backend in (None, "tcp"):
                self._move(first, second, second, _LARGEST, backend, HANG_TIMEOUT)
        for kind, reader, step in product(stored.WRITERS, long_lived, (1, -1)):
            for _ in stored.ARRAY_SIZES if kind == "array" else [0]:
                self._publish(self._cluster.long_lived_store, kind, long_lived[::step], reader)

    def forget_keys(self) -> None:
        self._versions.clear()

    def step(self) -> float:
        """Gives the seconds to rest, which keep all drivers together well under one core."""
        rng, workers, started = self._rng, self._cluster.workers(), time.monotonic()
        first, second, third = (rng.choice(workers) for _ in range(3))
        size = _LARGEST if rng.random() < 0.03 else int(2 ** rng.uniform(0, 20))
        backend = rng.choice([None, None, "tcp"])
        timeout = rng.uniform(0, 0.004) if rng.random() < 0.15 else HANG_TIMEOUT
        where, kind = rng.choice(self._cluster.stores()), rng.choice(list(stored.WRITERS))
        writers = rng.sample(workers, 2)
        scenarios: dict[str, Callable[[], None]] = {
            "calls": lambda: self._talk(first, second, size),
            "buffers": lambda: self._move(first, second, third, size, backend, timeout),
            "store": lambda: self._publish(where, kind, writers, first),
        }
        name = rng.choices(list(scenarios), (1, 2, 2))[0]
        try:
            scenarios[name]()
            self.counts[f"scenarios of {name}"] += 1
        except Exception as error:
            if not self._is_expected(error):
                participants = ", ".join(
                    f"{p.name}{' (dead)' * p.dead}" for p in self._participants
                )
                raise AssertionError(
                    f"A scenario of {name} failed, with {participants}."
                ) from error
            self.counts["scenarios ended by a death"] += 1
        return 0.03 + min(6 * (time.monotonic() - started), 0.4)

    def _is_expected(self, error: BaseException) -> bool:
        """Whether a death explains the error. Pauses and short cuts must cause none."""
        while isinstance(error, ActorError) and not isinstance(error, SupervisionError):
            error = error.exception
        expected = {
            Proc: (SupervisionError, OwnerLostError),
            Store: (store.VolumeLostError, store.NoStoreError),
        }
        return any(p.dead and isinstance(error, expected[type(p)]) for p in self._participants)

    def _begin(self, *participants: Proc | Store) -> int:
        self._participants = list(participants)
        for participant in participants:
            participant.busy.set()
        return next(self._tags)

    def _talk(self, caller: Proc, callee: Proc, size: int) -> None:
        exchange(callee.echo, self._number, self._begin(callee), size)
        tag = self._begin(caller, callee)
        _wait(caller.worker.exchange.call_one(callee.echo, self._number, tag, size))

    def _move(
        self, owner: Proc, reader: Proc, writer: Proc, size: int, way: str | None, timeout: float
    ) -> None:
        tag, driver = self._begin(owner, reader, writer), self._number
        handle = _wait(owner.worker.offer.call_one(driver, tag, size, way))
        self.counts[f"reads: {_wait(reader.worker.pull.call_one(handle, tag, timeout))}"] += 1
        racing = self._rng.random() < 0.25
        push = writer.worker.push.call_one(handle, tag + 1, timeout, racing)
        written = not racing and _wait(push)
        if self._rng.random() < 0.3:
            _wait(reader.worker.drop.call_one(handle))
        _wait(owner.worker.retire.call_one(driver, tag + 1 if written else None))
        _wait(push)

    def _publish(self, where: Store, kind: str, writers: list[Proc], reader: Proc) -> None:
        writers = writers[: stored.WRITERS[kind]]
        version = self._begin(where, reader, *writers)
        place = stored.Place(where.name, f"{kind}-{self._number}", kind)
        allowed = self._versions.get(place, [])
        settled = len(allowed) == 1
        if allowed:
            allowed.append(version)
        puts = [w.worker.publish.call_one(place, version, n) for n, w in enumerate(writers)]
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
        version = _wait(reader.worker.fetch.call_one(place, self._rng.getrandbits(32)))
        if version not in allowed:
            raise WrongValueError(f"{place.key} gave version {version}, not one of {allowed}")
