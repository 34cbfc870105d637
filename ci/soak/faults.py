"""Seeded faults. Each waits for a play with its victim to begin, so as to land in mid-work."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress

from ci.labs.network import wait_until
from ci.soak.stage import Proc, Stage, Store
from ci.soak.values import PATIENCE, WrongValueError
from ferrule.actor import ActorError

#: Seconds of silence after which a host, or a buffer's peer, counts as lost.
SILENCE = 7
#: TCP doubles its wait between retransmissions, so a cut can silence a link for twice as long.
_SHORT = 1.5


class _Faults:
    def __init__(self, stage: Stage, seed: int) -> None:
        self.tally: Counter[str] = Counter()
        self._stage = stage
        self._rng = random.Random(f"{seed} {type(self).__name__}")

    def _aim_at(self, victim: Proc | Store) -> None:
        victim.busy.clear()
        victim.busy.wait(1)
        time.sleep(self._rng.uniform(0, 0.008))

    def _kill(self, proc: Proc) -> None:
        proc.dead = True
        proc.signal(signal.SIGKILL)
        proc.mesh.ended().get(PATIENCE)


class ProcFaults(_Faults):
    """Of the first two hosts. `play` gives the seconds to rest, as a lane's does."""

    def __init__(self, stage: Stage, seed: int) -> None:
        super().__init__(stage, seed)
        self._deck: list[str] = []

    def rehearse(self) -> None:
        """A proc that meets a dead one asks that host's agent why, and keeps the link."""
        stage = self._stage
        for host in range(2):
            stage.replace_player(host)
            self._kill(victim := stage.mortal[host])
            for witness in stage.steady:
                with suppress(ActorError):
                    witness.player.converse.call_one(victim.echo, 0, 0, 1).get(PATIENCE)
                    raise WrongValueError(f"{victim.name} answered after its death")

    def play(self) -> float:
        rng, stage = self._rng, self._stage
        if not self._deck:
            self._deck = ["player killed"] * 2 + ["volume killed", "player paused", "volume paused"]
            rng.shuffle(self._deck)
        fault, host, mortal_store = self._deck.pop(), rng.randrange(2), stage.mortal_store
        assert mortal_store is not None
        if fault == "player killed":
            self._aim_at(stage.mortal[host])
            self._kill(stage.mortal[host])
            stage.replace_player(host)
        elif fault == "volume killed":
            self._aim_at(mortal_store)
            mortal_store.dead = True
            self._kill(mortal_store.volumes[host])
            stage.replace_store()
        elif fault == "player paused":
            player = rng.choice([stage.steady[host], stage.mortal[host]])
            self._pause(player, player)
        else:
            store = rng.choice([stage.steady_store, mortal_store])
            self._pause(store, store.volumes[host])
        self.tally[fault] += 1
        return rng.uniform(0.5, 2)

    def _pause(self, party: Proc | Store, proc: Proc) -> None:
        self._aim_at(party)
        proc.signal(signal.SIGSTOP)
        time.sleep(self._rng.uniform(0.05, _SHORT))
        proc.signal(signal.SIGCONT)


class LinkFaults(_Faults):
    """Short cuts of any host, and in every third turn one that loses the third host."""

    def play(self) -> float:
        if self.tally.total() % 3 == 0:
            self._lose_host()
            self.tally["host lost"] += 1
        else:
            number = self._rng.randrange(3)
            host = self._stage.hosts[number]
            self._aim_at(self._stage.mortal.get(number, self._stage.steady_store))
            host.cut()
            time.sleep(self._rng.uniform(0.05, _SHORT))
            host.mend()
            self.tally["link cut briefly"] += 1
        # Two short cuts in a row must not add up to a long one.
        return self._rng.uniform(2 * _SHORT, 4 * _SHORT)

    def _lose_host(self) -> None:
        host, proc = self._stage.hosts[2], self._stage.mortal[2]
        self._aim_at(proc)
        host.cut()
        # No error can come of the cut before `SILENCE` has passed.
        proc.dead = True
        proc.mesh.ended().get(PATIENCE)
        wait_until(lambda: proc.pid not in host.processes(), f"{proc.name} to end", PATIENCE)
        host.mend()
        self._stage.replace_player(2)
