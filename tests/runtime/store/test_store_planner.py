"""The pure parts, against plain slicing and simple models."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._host_memory import headroom
from ferrule._torch.dtensor import region_of
from ferrule.store._controller.pool import Ledger, Pool
from ferrule.store._controller.tiling import Tiling
from ferrule.store._regions import plan, shape_of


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
def test_slots_never_overlap_and_all_memory_comes_back(steps):
    pool, live = Pool(0, "host", "volume", Ledger()), []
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
        assert pool.stored == sum(slot.nbytes for slot in live)
        assert all(slot.segment in pool.segments for slot in live)
    for slot in live:
        pool.give_back(slot)
    pool.expire(float("inf"))
    assert (pool.segments, pool.stored, pool.idle_bytes) == (set(), 0, 0)


def test_many_values_take_few_segments():
    pool = Pool(0, "host", "volume", Ledger())
    for _ in range(30_000):
        pool.take(16_000)
    assert len(pool.segments) < 50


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


@settings(max_examples=300)
@given(st.lists(st.tuples(*[st.tuples(st.integers(0, 5), st.integers(0, 3))] * 2), max_size=12))
def test_a_tiling_finds_exactly_the_overlaps(boxes):
    tiling, kept = Tiling(2), set()
    for runs in boxes:
        region = tuple((run,) for run in runs)
        overlaps = {other for other in kept if other != region and plan(other, region)}
        assert tiling.overlapping(region) in (overlaps or {None})
        if not overlaps:
            tiling.add(region)
            kept.add(region)
