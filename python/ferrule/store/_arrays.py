"""Tensors, DTensors, numpy arrays and bytes, seen alike."""

from __future__ import annotations

import sys
from _pickle import dumps, loads
from math import prod

from ferrule._errors import FerruleValueError, UnavailableError
from ferrule._native import segment
from ferrule._native import tensor as bridge
from ferrule._torch import dtensor, tensors
from ferrule.store._plan import box
from ferrule.store._slices import LocalShard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

    from ferrule.store._plan import Region, Shape

    #: What a plain get makes, the dtype's name, the size of an element, and a detail: for a tensor
    #: the dtype that it had before `transfer_dtype`, and for an array its pickled dtype if the
    #: name does not say all.
    Form: TypeAlias = tuple[str, str, int, Any]

TENSOR, ARRAY = "tensor", "array"
BYTES: dict[type, str] = {bytes: "bytes", bytearray: "bytearray", memoryview: "bytes"}

_HUGE_PAGES_FROM = 4 << 20
_tensor_forms: dict[Any, Form] = {}
_array_forms: dict[Any, Form] = {}


def is_array(value: Any) -> bool:
    """Whether the value is a block of elements. Anything else is pickled."""
    if bridge.is_tensor(value):
        return tensors.is_dense(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(value) in (numpy.ndarray, numpy.memmap):
        return not value.dtype.hasobject and value.itemsize > 0
    return type(value) is LocalShard


def _form(view: bridge.View) -> Form:
    data = view.obj
    dtype = getattr(data, "dtype", None)
    if dtype is None:
        name = "uint8" if view.dtype == "B" else view.dtype
        return BYTES.get(type(data), "bytes"), name, view.itemsize, None
    forms = _tensor_forms if view.is_tensor else _array_forms
    form = forms.get(dtype)
    if form is None:
        detail = None if view.is_tensor or dtype.isbuiltin == 1 else dumps(dtype, 5)
        form = TENSOR if view.is_tensor else ARRAY, view.dtype, view.itemsize, detail
        if detail is None:
            forms[dtype] = form
    return form


class Local:
    """Memory of the caller's, and the part of the whole value that it is."""

    __slots__ = ("data", "direct", "form", "region", "shape", "shard", "view")

    def __init__(self, value: Any, writable: bool = False, meshes: Any = None) -> None:
        """`meshes` is a cache for the length of one call."""
        #: `None` for the whole.
        self.region: Region | None = None
        self.shard: dtensor.Shard | None = None
        spec = None
        if type(value) is LocalShard:
            value, spec = value.data, value.spec
        elif dtensor.is_dtensor(value):
            self.shard = dtensor.shard_of(value, {} if meshes is None else meshes)
            value, self.region = self.shard.local, self.shard.region
        view = self.view = bridge.describe(value, writable=writable, lazy=True)
        self.data, self.form = value, _form(view)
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
        return *place, self.form, self.region, self.direct or (view.conj, view.neg)


def _numpy() -> Any:
    try:
        import numpy
    except ImportError as error:
        raise UnavailableError(f"Making an array needs numpy ({error}). Install it.") from None
    return numpy


def _dtype(form: Form) -> Any:
    return form[1] if form[3] is None else loads(form[3])


def empty(form: Form, shape: Shape) -> Local:
    if form[0] == TENSOR:
        data = bridge.empty(shape, form[1])
    elif form[0] == ARRAY:
        data = _numpy().empty(shape, _dtype(form))
    else:
        data = bytearray(prod(shape))
    local = Local(data)
    if local.view.nbytes >= _HUGE_PAGES_FROM:
        segment.prefer_huge_pages(local.view)
    return local


def over(memory: Any, offset: int, form: Form, shape: Shape) -> Any:
    """A tensor or array that is this memory."""
    if form[0] == TENSOR:
        return bridge.from_buffer(memory, form[1], shape, offset)
    return _numpy().ndarray(shape, _dtype(form), memory, offset)


def cut(data: Any, start: Shape, shape: Shape) -> Any:
    """A block of a tensor, an array or bytes, in the same memory."""
    if not hasattr(data, "dtype"):
        return memoryview(data)[start[0] : start[0] + shape[0]]
    if tuple(data.shape) == shape:
        return data
    if bridge.is_tensor(data):
        data = data.detach()
    return data[tuple(slice(at, at + count) for at, count in zip(start, shape, strict=True))]
