"""The bridge on numpy arrays and other objects of the buffer protocol."""

import array
import ctypes
import gc
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ferrule import FerruleError
from ferrule._native.tensor import describe, is_tensor


def gather(view):
    """The elements' bytes, found from the description alone."""
    return b"".join(
        ctypes.string_at(view.address + sum(map(int.__mul__, index, view.strides)), view.itemsize)
        for index in np.ndindex(view.shape)
    )


@given(st.data(), st.sampled_from(["uint8", "float32", "complex128", "datetime64[s]", ">i2"]))
def test_any_view_of_an_array_is_found_byte_for_byte(data, dtype):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=4))
    whole = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    part = whole[tuple(data.draw(st.slices(n)) for n in shape)]
    part = part.transpose(data.draw(st.permutations(range(len(shape)))))
    view = describe(part, writable=True)
    assert gather(view) == part.tobytes()
    assert (view.shape, view.nbytes, view.dtype) == (part.shape, part.nbytes, dtype)
    assert view.contiguous == part.flags.c_contiguous


@pytest.mark.parametrize(
    ("source", "readonly"),
    [
        (b"abcd", True),
        (b"", True),
        (bytearray(b"abcd"), False),
        (memoryview(b"abcdef")[::-2], True),
        (memoryview(np.arange(6).reshape(2, 3).T), False),
        (array.array("d", [1.5, 2.5]), False),
        (np.array(3.5), False),
        (np.zeros(2, [("Offset", "i4")]), False),
    ],
)
def test_buffers(source, readonly):
    view = describe(source)
    assert gather(view) == memoryview(source).tobytes()
    assert (view.readonly, view.device, view.is_tensor) == (readonly, "cpu", False)
    assert view.obj is source
    assert not is_tensor(source)


def test_a_view_pins_the_export_until_its_last_memoryview_goes():
    data = bytearray(b"abcd")
    before = sys.getrefcount(data)
    tail = describe(data).memory()[2:]
    gc.collect()
    with pytest.raises(BufferError):
        data.clear()
    tail[0] = ord("X")
    assert data == b"abXd"
    del tail
    data.clear()
    assert sys.getrefcount(data) == before


def test_releasing_the_callers_memoryview_does_not_unpin():
    mapping = mmap.mmap(-1, 4096)
    with memoryview(mapping) as window:
        view = describe(window)
    with pytest.raises(BufferError):
        mapping.close()
    del view
    mapping.close()


def test_read_only_memory_stays_read_only():
    with pytest.raises(TypeError):
        describe(b"abcd").memory()[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        describe(b"abcd", writable=True)


def closed_mapping():
    with mmap.mmap(-1, 1) as mapping:
        return mapping


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ([1, 2], TypeError, "got list"),
        ("text", TypeError, "got str"),
        (np.array([None]), TypeError, "Python objects"),
        (np.zeros(1, [("when", "M8[s]"), ("what", "O")]), TypeError, "Python objects"),
        (closed_mapping(), ValueError, "closed"),
        (np.lib.stride_tricks.as_strided(np.zeros(4), (3, 2), (8, 8)), ValueError, "share memory"),
    ],
    ids=range(6),
)
def test_refusals(source, kind, words):
    with pytest.raises(kind, match=words) as caught:
        describe(source, writable=True)
    assert isinstance(caught.value, FerruleError)


def test_strided_memory_has_no_flat_view():
    with pytest.raises(ValueError, match="contiguous"):
        describe(np.zeros(4)[::2]).memory()
