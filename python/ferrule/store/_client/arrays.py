"""Tensors, DTensors, numpy arrays and bytes, seen alike."""

from __future__ import annotations

import sys
from math import prod
from pickle import dumps, loads
from typing import Any, NamedTuple

from ferrule._errors import FerruleValueError, UnavailableError
from ferrule._native import segment
from ferrule._native import tensor as bridge
from ferrule._torch import dtensor, tensors
from ferrule.store._regions import Region, Shape, box
from ferrule.store._slices import LocalShard

TENSOR, ARRAY = "tensor", "array"
BYTES: dict[type, str] = {bytes: "bytes", bytearray: "bytearray", memoryview: "bytes"}

_HUGE_PAGES_FROM = 4 << 20


class Format(NamedTuple):
    """The type of an array and of its elements."""

    #: What a plain get makes: `TENSOR`, `ARRAY`, or a value of `BYTES`.
    kind: str
    dtype: str
    itemsize: int
    #: For a tensor put with `transfer_dtype`: the other dtype that a destination may have.
    other_dtype: str | None = None
    #: For a numpy array whose dtype's name does not say all: that dtype, pickled.
    pickled_dtype: bytes | None = None
    #: For the bytes of a pickle: their SHA-256. A format travels in the job's authenticated
    #: messages, so this authenticates the pickle, by whatever transport it comes.
    digest: bytes | None = None


_tensor_formats: dict[Any, Format] = {}
_array_formats: dict[Any, Format] = {}


def is_array(value: Any) -> bool:
    """Whether the value is a block of elements. Anything else is pickled."""
    if bridge.is_tensor(value):
        return tensors.is_dense(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(value) in (numpy.ndarray, numpy.memmap):
        return not value.dtype.hasobject and value.itemsize > 0
    return type(value) is LocalShard


def _format_of(view: bridge.View) -> Format:
    data = view.obj
    dtype = getattr(data, "dtype", None)
    if dtype is None:
        name = "uint8" if view.dtype == "B" else view.dtype
        return Format(BYTES.get(type(data), "bytes"), name, view.itemsize)
    formats = _tensor_formats if view.is_tensor else _array_formats
    format = formats.get(dtype)
    if format is None:
        pickled = None if view.is_tensor or dtype.isbuiltin == 1 else dumps(dtype, 5)
        format = Format(
            TENSOR if view.is_tensor else ARRAY, view.dtype, view.itemsize, None, pickled
        )
        if pickled is None:
            formats[dtype] = format
    return format


class LocalArray:
    """Memory of the caller's, and the part of the whole value that it is."""

    __slots__ = ("data", "direct", "format", "outer", "region", "shape", "shard", "view", "wrapper")

    def __init__(self, value: Any, writable: bool = False, meshes: Any = None) -> None:
        """`meshes` is a cache for the length of one call."""
        #: `None` for the whole.
        self.region: Region | None = None
        self.shard: dtensor.Shard | None = None
        #: A DTensor around `data`, which has a version counter of its own.
        self.outer: Any = None
        #: A shard of a tensor subclass, whose values pass through `data`, a plain stand-in.
        self.wrapper: Any = None
        spec = None
        if type(value) is LocalShard:
            value, spec = value.data, value.spec
        if bridge.is_tensor(value) and tensors.is_wrapper(value):
            if spec is None and dtensor.is_dtensor(value):
                self.shard = dtensor.shard_of(value, {} if meshes is None else meshes)
                self.outer, value, self.region = value, self.shard.local, self.shard.region
            value = tensors.waited(value)
            if tensors.is_wrapper(value) and not tensors.is_dense(value):
                self.wrapper, value = value, _stand_in(value, writable)
        view = self.view = bridge.describe(value, writable=writable, lazy=True)
        self.data, self.format = value, _format_of(view)
        #: Whether its bytes are its values and the CPU can reach them. If not, torch must copy.
        self.direct = not view.is_tensor or (view.device == "cpu" and not (view.conj or view.neg))
        self.shape: Shape = view.shape if self.shard is None else self.shard.shape
        if spec is not None:
            if spec.local_shape != view.shape:
                raise FerruleValueError(f"A shard of shape {view.shape} cannot be {spec}.")
            self.region, self.shape = box(spec.offsets, spec.local_shape), spec.global_shape

    def identity(self) -> tuple[Any, ...]:
        """Equal for tied weights."""
        view = self.view
        place = view.address, view.device_index, view.shape, view.strides
        # A plain tuple, which the garbage collector need not track.
        return *place, *self.format, self.region, self.direct or (view.conj, view.neg)


def _stand_in(wrapper: Any, is_destination: bool) -> Any:
    plain = tensors.plain_like(wrapper)
    if not is_destination:
        try:
            tensors.load(plain, wrapper)
        except Exception as error:
            raise FerruleValueError(
                f"The shard is a {type(wrapper).__name__}, which cannot be copied into a plain "
                f"tensor ({error!r}). Put its unquantised values."
            ) from error
    return plain


def _numpy() -> Any:
    try:
        import numpy
    except ImportError as error:
        raise UnavailableError(f"Making an array needs numpy ({error}). Install it.") from None
    return numpy


def _dtype(format: Format) -> Any:
    return format.dtype if format.pickled_dtype is None else loads(format.pickled_dtype)


def allocate(format: Format, shape: Shape) -> Any:
    """A new tensor, array or bytearray."""
    if format.kind == TENSOR:
        return bridge.empty(shape, format.dtype)
    if format.kind == ARRAY:
        return _numpy().empty(shape, _dtype(format))
    return bytearray(prod(shape))


def as_value(format: Format, allocated: Any) -> Any:
    """What a get gives for memory from `allocate`, once that is filled."""
    return bytes(allocated) if format.kind == "bytes" else allocated


def empty(format: Format, shape: Shape) -> LocalArray:
    local = LocalArray(allocate(format, shape))
    if local.view.nbytes >= _HUGE_PAGES_FROM:
        segment.prefer_huge_pages(local.view)
    return local


def over(memory: Any, offset: int, format: Format, shape: Shape) -> Any:
    """A tensor or array that is this memory."""
    if format.kind == TENSOR:
        return bridge.from_buffer(memory, format.dtype, shape, offset)
    return _numpy().ndarray(shape, _dtype(format), memory, offset)


def cut(data: Any, start: Shape, shape: Shape) -> Any:
    """A block of a tensor, an array or bytes, in the same memory."""
    if not hasattr(data, "dtype"):
        return memoryview(data)[start[0] : start[0] + shape[0]]
    if tuple(data.shape) == shape:
        return data
    if bridge.is_tensor(data):
        data = data.detach()
    return data[tuple(slice(at, at + count) for at, count in zip(start, shape, strict=True))]
