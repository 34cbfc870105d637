"""Four workers estimate pi together, report their progress, and outlive the loss of one.

Run it with `python examples/actors.py`.
"""

import operator
import os
import random

from ferrule.actor import (
    Accumulator,
    Actor,
    Channel,
    Port,
    SupervisionError,
    context,
    endpoint,
    this_host,
)

DARTS = 50_000


class Thrower(Actor):
    def __init__(self, progress: Port[str]) -> None:
        self.rank = context().actor_instance.rank.rank
        self.random = random.Random(self.rank)
        self.progress = progress

    @endpoint
    def throw(self, darts: int) -> int:
        draw = self.random.random
        hits = sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(darts))
        self.progress.send(f"rank {self.rank} hit {hits} times")
        return hits

    @endpoint
    def crash(self) -> None:
        print("about to crash")
        os._exit(1)


def estimate(throwers: Thrower) -> float:
    hits = Accumulator(throwers.throw, 0, operator.add).accumulate(DARTS).get()
    return 4 * hits / (DARTS * len(throwers))


port, progress = Channel[str].open()
with this_host().spawn_procs(per_host={"teams": 2, "members": 2}, name="darts") as procs:
    throwers = procs.spawn("throwers", Thrower, port)
    print(f"pi is about {estimate(throwers):.2f}")
    for _ in range(len(throwers)):
        print(progress.recv().get())

    try:
        throwers.slice(teams=1, members=0).crash.call_one().get()
    except SupervisionError as error:
        print(f"rank {error.rank} exited with status {error.exit_code} after {error.output}")
    print(procs.status().get())
    print(f"the first team alone makes it {estimate(throwers.slice(teams=0)):.2f}")
