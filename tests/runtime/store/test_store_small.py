"""Gets of one small array, which take a short cut once their segment is mapped."""

import numpy as np
import pytest
from store_kit import Worker, on, until

from ferrule.store import MismatchError, MissingKeyError, TensorSlice

VALUES = [
    np.arange(12, dtype="f4"),
    np.arange(12, dtype="f4").reshape(3, 4),
    np.arange(12, dtype="i4"),
    np.arange(12, dtype=">i4"),
    np.array([(1, 2.5)] * 4, [("a", "i4"), ("b", "f8")]),
    np.array(0.0),
    np.zeros((0, 3)),
    bytes(range(48)),
    bytearray(range(48)),
    b"",
    None,
    [np.arange(12, dtype="f4")],
]


def test_each_get_has_the_type_and_shape_of_the_newest_version(store, workers):
    writer = workers.slice(ranks=0)
    for value in VALUES * 2:
        on(writer, store.put, "k", value)
        for _ in range(2):
            got = store.get("k")
            assert type(got) is type(value) and repr(got) == repr(value)
    on(writer, store.delete, "k")
    with pytest.raises(MissingKeyError):
        store.get("k")


def test_a_result_has_memory_of_its_own_and_holds_no_version(store):
    store.put("k", np.ones(8))
    before = store.stats()["bytes_read"]
    first, second, third = (store.get("k") for _ in range(3))
    second[:] = 2
    for number in range(3, 9):
        store.put("k", np.full(8, float(number)))
    assert (first == 1).all() and (third == 1).all()
    stats = store.stats()
    assert (stats["readers"], stats["bytes_read"] - before) == (0, 3 * first.nbytes)


def test_a_slice_or_a_destination_is_still_checked(store):
    whole = np.arange(12.0).reshape(3, 4)
    store.put("k", whole)
    store.get("k")
    into = np.zeros((4, 3)).T
    assert store.get("k", into) is into and (into == whole).all()
    assert (store.get("k", None, TensorSlice((1, 0), (2, 4), (3, 4))) == whole[1:]).all()
    for wrong in np.zeros(12), np.zeros((3, 4), "i8"), {"w": np.zeros((3, 4))}:
        with pytest.raises(MismatchError):
            store.get("k", wrong)
        assert not (wrong["w"] if isinstance(wrong, dict) else wrong).any()
    with pytest.raises(MismatchError):
        store.get("k", into, TensorSlice((0, 0), (3, 4), (6, 4)))
    with pytest.raises(MismatchError, match="not a state dict"):
        store.get_state_dict("k")
    assert store.stats()["readers"] == 0


def test_no_get_is_torn_or_goes_back_while_another_process_overwrites(store, new_procs):
    def overwrite(last):
        for number in range(1, last + 1):
            store.put("k", np.full(512, number))

    last, seen = 500, 0
    store.put("k", np.zeros(512, int))
    writing = new_procs().spawn("writer", Worker).run.call_one(overwrite, last)
    while seen < last:
        if writing.done():
            writing.get()
        got = store.get("k")
        assert seen <= got.min() == got.max()
        seen = got[0]
    until(lambda: store.stored() == got.nbytes)
