"""Which shards the controller takes to belong together."""

import itertools
from time import monotonic

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.store import StoreError, StoreFullError, VersionError
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.rounds import _REMEMBERED
from ferrule.store._controller.versions import Session
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._protocol import Claim, Offer, PutItem, Sharding


class Job:
    """Three ranks that put shards. A shard's table says which step it is from."""

    def __init__(self):
        self.directory = Directory([("host", "volume")], None, 1)
        self.intake, self.ids = Intake(self.directory), itertools.count(1)
        self.ranks = [Session(next(self.ids), 0.0, True) for _ in range(3)]
        self.steps = [0, 0, 0]

    def restart(self, rank):
        old, self.ranks[rank] = self.ranks[rank], Session(next(self.ids), float("inf"), True)
        old.alive = False
        self.intake.abandon_writes(old)

    def crash_and_resume(self, step):
        for rank in range(3):
            self.restart(rank)
        self.steps = [step] * 3
        for session in self.ranks:
            session.born = monotonic()

    def put(self, rank, layout=b"rows", fault=None, label=None, shards=3):
        session, ticket = self.ranks[rank], next(self.ids)
        offer = Offer(64, b"%d %s" % (self.steps[rank], layout), Claim(1, (rank % shards,), 1))
        item = PutItem("k", label, Sharding(layout, {1: shards}, rank, 3), [offer])
        self.directory.capacity = 1 if fault == "refused" else None
        try:
            self.intake.reserve(session, ticket, 0, [item], 60)
        except NotYet:
            for segment in self.directory.pools[0].segments:
                segment.ready = True
        if fault == "aborted":
            self.intake.abort(session, ticket)
            raise StoreError
        self.intake.commit(session, ticket, 0)
        self.steps[rank] += 1

    def visible(self):
        history = self.directory.histories.get("k")
        return {
            part.table for version in (history.kept if history else ()) for part in version.parts
        }


EVENTS = ["put"] * 8 + ["refused", "aborted", "restart", "other layout", "delete"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(EVENTS), st.booleans()), max_size=25))
def test_unlabelled_shards_of_different_rounds_never_join(events):
    job, refusals = Job(), [0, 0, 0]
    for rank, event, moves_on in events:
        try:
            if event == "restart":
                # With no writer left that the store has heard from, this would be a new job.
                rounds = job.directory.rounds.get("k")
                if rounds and any(s.alive and s is not job.ranks[rank] for s in rounds._counts):
                    job.restart(rank)
                    job.steps[rank] = max(job.steps) + moves_on
            elif event == "delete":
                job.directory.delete(job.ranks[0], ["k"], False)
            else:
                job.put(rank, b"columns" if event == "other layout" else b"rows", event)
        except StoreError:
            # Whether to retry is the program's choice, the same on each rank.
            refusals[rank] += 1
            job.steps[rank] += refusals[rank] % 2
        assert len(job.visible()) <= 1


def test_ranks_may_run_ahead_of_each_other():
    job = Job()
    for rank in 0, 0, 0, 1, 1, 2:
        job.put(rank)
    assert job.visible() == {b"0 rows"}
    job.put(2)
    assert job.visible() == {b"1 rows"}


def test_a_rank_that_restarts_before_its_first_put_is_noticed():
    job = Job()
    job.put(0)
    job.restart(1)
    with pytest.raises(VersionError, match=r"rank 1 was started after.*version="):
        job.put(1)


def test_a_key_is_forgotten_though_a_replica_comes_after_its_deletion():
    job = Job()
    for rank in 0, 1:
        job.put(rank, shards=2)
    job.directory.delete(job.ranks[0], ["k"], True)
    job.put(2, shards=2)
    assert (job.directory.rounds, job.directory.histories) == ({}, {})


def test_a_key_that_was_refused_on_every_rank_is_forgotten():
    job = Job()
    for rank in range(3):
        with pytest.raises(StoreFullError):
            job.put(rank, fault="refused")
    assert job.directory.rounds == {}


@pytest.mark.parametrize("event", ["refusal", "layout"])
def test_only_so_many_refusals_and_layouts_are_kept_for_a_rank_that_lags(event):
    job = Job()
    for step, rank in itertools.product(range(3 * _REMEMBERED), (0, 1)):
        if event == "refusal":
            with pytest.raises(StoreFullError):
                job.put(rank, fault="refused", shards=2)
        job.put(rank, b"%d" % step if event == "layout" else b"0", shards=2)
    rounds = job.directory.rounds["k"]
    assert max(len(rounds._refused), len(rounds._layouts)) == _REMEMBERED
    with pytest.raises(VersionError, match="rank 2 is too many puts behind"):
        job.put(2, b"0", shards=2)


def test_a_rank_that_keeps_restarting_is_remembered_once():
    job = Job()
    for rank in range(3):
        job.put(rank)
    for _ in range(20):
        job.restart(0)
        with pytest.raises(VersionError, match="restarted"):
            job.put(0)
    assert set(job.directory.rounds["k"]._counts) == set(job.ranks)


@pytest.mark.parametrize("layout", [b"rows", b"columns"])
def test_a_resumed_job_does_not_complete_the_label_of_a_crashed_one(layout):
    job = Job()
    for rank, label in (0, 1), (1, 1), (2, 1), (1, 2), (2, 2), (2, 3):
        job.put(rank, label=label)
    job.crash_and_resume(100)
    for rank in range(3):
        assert job.visible() == {b"0 rows"}
        job.put(rank, layout, label=2)
    assert job.visible() == {b"100 " + layout}
    assert job.directory.ledger.stored == 3 * 64


def test_a_resumed_jobs_replica_may_be_late_for_a_label_that_its_rank_put_before():
    job = Job()
    for rank, label in (0, 1), (1, 1), (2, 1), (2, 2):
        job.put(rank, label=label, shards=2)
    job.crash_and_resume(100)
    for rank in range(3):
        with pytest.raises(VersionError, match="only go up"):
            job.put(rank, label=1, shards=2)
    for rank in range(3):
        job.put(rank, label=2, shards=2)
    assert job.visible() == {b"100 rows"}


def test_the_shards_of_ranks_that_put_and_then_exit_count():
    job = Job()
    for rank in range(3):
        job.put(rank, label=1)
        job.restart(rank)
    assert job.visible() == {b"0 rows"}
