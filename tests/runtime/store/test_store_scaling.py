"""The controller's work grows in step with its load. Work is counted in calls, not timed."""

import itertools
import sys
from functools import partial

import pytest

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.versions import Session
from ferrule.store._controller.waitlist import NotYet, Waitlist
from ferrule.store._protocol import Claim, Offer, PutItem, Sharding


class State:
    """A controller without its actor, whose volumes make memory at once."""

    def __init__(self, volumes=1):
        self.directory = Directory([("host", "volume")] * volumes, 1 << 60, 10**6)
        self.intake, self.waitlist = Intake(self.directory), Waitlist()
        self.ids, self.answered = itertools.count(1), 0

    def join(self):
        session = Session(next(self.ids), 0.0, True)
        self.directory.sessions[session.id] = session
        return session

    def leave(self, session):
        self.directory.leave(session)
        self.intake.abandon_writes(session)

    def ask(self, session, work):
        try:
            work()
            self.answered += 1
        except NotYet as wait:
            self.waitlist.add(session.id, wait, partial(self.ask, session, wait.retry))

    def get(self, session, keys, version):
        self.ask(session, partial(self.directory.open, session, next(self.ids), keys, version, 600))

    def put(self, session, key, label=None, sharding=None, claim=None, volume=0):
        ticket, item = next(self.ids), PutItem(key, label, sharding, [Offer(64, b"", claim)])
        try:
            self.intake.reserve(session, ticket, volume, [item], 600)
        except NotYet as wait:
            self.directory.ledger.segments[wait.topic].ready = True
        self.intake.commit(session, ticket, volume)
        self.directory.trim_pools()
        self.directory.ledger.changed.clear()
        while self.directory.changed:
            self.waitlist.wake(*self.directory.changed.pop())


def writers(count, explicit):
    state = State(count)
    sessions = [state.join() for _ in range(count)]
    for rank, session in enumerate(sessions):
        sharding = Sharding(b"", {1: count}, None if explicit else rank, count)
        claim = Claim(1, (((rank, 1),), ((0, 4),)) if explicit else (rank,), 1)
        state.put(session, "k", 1 if explicit else None, sharding, claim, rank)
    assert state.directory.exists(sessions[0], "k")
    for session in sessions:
        state.leave(session)


def waiting_gets(count):
    state = State()
    session = state.join()
    for version in range(1, count + 1):
        state.get(session, ["k"], version)
    for _ in range(count):
        state.put(session, "k")
    assert state.answered == count


def a_waiting_batch(count):
    state, keys = State(), [str(number) for number in range(count)]
    session = state.join()
    state.get(session, keys, None)
    for key in keys:
        state.put(session, key)
    assert state.answered == 1


def calls_made_by(work):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    ("work", "count"),
    [
        (partial(writers, explicit=True), 100),
        (partial(writers, explicit=False), 100),
        (waiting_gets, 1000),
        (a_waiting_batch, 100),
    ],
    ids=["slices", "ranks", "waiting gets", "a waiting batch"],
)
def test_ten_times_the_load_is_ten_times_the_work(work, count):
    assert calls_made_by(partial(work, 10 * count)) < 11 * calls_made_by(partial(work, count))
