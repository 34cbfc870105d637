"""The pure parts, against plain slicing and simple models."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._torch.dtensor import region_of
from ferrule.store import StoreError, VersionError
from ferrule.store._directory import Directory, NotYet
from ferrule.store._host_memory import headroom
from ferrule.store._intake import Intake
from ferrule.store._plan import plan, shape_of
from ferrule.store._pool import Pool
from ferrule.store._versions import Session


def take(whole, region):
    for dim, runs in enumerate(region):
        whole = whole.take([i for first, n in runs for i in range(first, first + n)], dim)
    return whole


def layouts(ndim):
    split = st.none() | st.tuples(st.integers(0, ndim - 1), st.integers(1, 3))
    return st.lists(st.tuples(st.integers(1, 4), split), min_size=1, max_size=2)


def regions(shape, layout):
    """Each distinct shard of a layout."""
    mesh, splits = zip(*layout, strict=True)
    places = itertools.product(*(range(size if split else 1) for size, split in layout))
    return [region_of(shape, mesh, splits, place) for place in places]


@settings(max_examples=150)
@given(st.data(), st.lists(st.integers(0, 9), min_size=1, max_size=3).map(tuple))
def test_any_layout_to_any_other_copies_each_element_once(data, shape):
    whole = np.arange(np.prod(shape)).reshape(shape)
    written = regions(shape, data.draw(layouts(len(shape))))
    for wanted in regions(shape, data.draw(layouts(len(shape)))):
        result, times = np.full(shape_of(wanted), -1), np.zeros(shape_of(wanted), int)
        for held in written:
            for source, target, size in plan(held, wanted):
                here, there = (
                    tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))
                    for start in (source, target)
                )
                result[there] = take(whole, held)[here]
                times[there] += 1
        assert np.array_equal(result, take(whole, wanted))
        assert (times == 1).all()


def test_a_scalar_is_one_copy():
    assert plan((), ()) == [((), (), ())]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 5000) | st.integers(0, 1 << 28) | st.none(), max_size=60))
def test_extents_never_overlap_and_all_memory_comes_back(steps):
    pool, live = Pool(0, "host", "volume", itertools.count()), []
    for nbytes in steps:
        if nbytes is not None:
            live.append(pool.take(nbytes))
            live[-1].segment.ready = True
        elif live:
            pool.give_back(live.pop(len(live) // 2))
        pool.trim()
        spans = sorted((e.segment.id, e.offset, e.offset + e.nbytes, e.segment.size) for e in live)
        assert all(start % 64 == 0 and end <= size for _, start, end, size in spans)
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
        assert pool.stored == sum(extent.nbytes for extent in live)
        assert all(extent.segment in pool.segments for extent in live)
    for extent in live:
        pool.give_back(extent)
    pool.expire(float("inf"))
    assert (pool.segments, pool.stored, pool.idle_bytes) == (set(), 0, 0)


def test_many_values_take_few_segments():
    pool = Pool(0, "host", "volume", itertools.count())
    for _ in range(30_000):
        pool.take(16_000)
    assert len(pool.segments) < 50


class Job:
    """Three ranks that put unlabelled shards. A shard's table says which step it is from."""

    def __init__(self):
        self.directory = Directory([("host", "volume")], None, 1)
        self.intake, self.ids = Intake(self.directory), itertools.count(1)
        self.ranks = [Session(next(self.ids), 0.0, True) for _ in range(3)]
        self.steps = [0, 0, 0]

    def restart(self, rank):
        old, self.ranks[rank] = self.ranks[rank], Session(next(self.ids), float("inf"), True)
        old.alive = False
        self.intake.abandon_writes(old)

    def put(self, rank, layout=b"rows", fault=None):
        session, ticket = self.ranks[rank], next(self.ids)
        offer = 64, b"%d %s" % (self.steps[rank], layout), (1, (rank,), 1)
        self.directory.capacity = 1 if fault == "refused" else None
        try:
            self.intake.reserve(
                session, ticket, 0, [("k", None, (layout, {1: 3}, rank, 3), [offer])]
            )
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
                if any(job.steps) and any(
                    session.born == 0 for session in job.ranks[:rank] + job.ranks[rank + 1 :]
                ):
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


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/a/b", "a", {"memory.max": 1 << 30, "memory.current": 600 << 20}),
        (
            "4:memory:/a",
            "memory",
            {"memory.limit_in_bytes": 1 << 30, "memory.usage_in_bytes": 600 << 20},
        ),
    ],
)
def test_headroom_heeds_a_cgroup_above(tmp_path, line, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text(
        "MemTotal: 8388608 kB\nMemFree: 1 kB\nMemAvailable: 4194304 kB\n"
    )
    assert headroom(str(tmp_path)) == ((4096 - 256) << 20, "the host")
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    group = tmp_path / "sys/fs/cgroup" / folder
    group.mkdir(parents=True)
    caches = "inactive_file", "active_file", "total_inactive_file", "total_active_file"
    files["memory.stat"] = "".join(f"{name} {50 << 20}\n" for name in caches)
    for name, text in files.items():
        (group / name).write_text(str(text))
    assert headroom(str(tmp_path)) == ((1024 - 500 - 32) << 20, "its cgroup")
