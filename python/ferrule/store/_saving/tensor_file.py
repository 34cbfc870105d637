"""The header of a safetensors file, with what the store needs beyond it in the metadata."""

from __future__ import annotations

import json
import struct
from base64 import b64decode, b64encode
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from ferrule.store._client.arrays import Format
from ferrule.store._regions import Shape

LENGTH = struct.Struct("<Q")
_METADATA, _ARRAYS = "__metadata__", "ferrule.arrays"
#: The dtypes that safetensors has had since 0.4.1, by torch's and numpy's name. A library refuses a
#: whole file for one that it does not know, so any other is saved as its bytes.
_DTYPES = {
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class SavedTensor(NamedTuple):
    """Bytes of the file, and the arrays of the value that they are. Tied arrays share them."""

    #: Each array's format, by its number.
    formats: dict[int, Format]
    shape: Shape

    @property
    def format(self) -> Format:
        return next(iter(self.formats.values()))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.format.itemsize


def _dtype_of(format: Format) -> str | None:
    return None if format.pickled_dtype else _DTYPES.get(format.dtype)


def in_file_order(tensors: list[SavedTensor]) -> list[SavedTensor]:
    """The format allows no padding, so wide elements come first, which aligns them all."""
    return sorted(tensors, key=lambda it: -it.format.itemsize if _dtype_of(it.format) else 0)


def encode_header(tensors: list[SavedTensor], names: Mapping[int, str]) -> bytes:
    """All that comes before the first tensor's bytes. `names` has each array's, by number."""
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    arrays: dict[int, dict[str, Any]] = {}
    offset = 0
    for tensor in tensors:
        first = min(tensor.formats)
        # The library takes only valid Unicode. Paths such as (1,) and ("1",) give one name.
        name = names[first].encode(errors="backslashreplace").decode()
        while name in header:
            name += f"#{first}"
        dtype, shape = _dtype_of(tensor.format), list(tensor.shape)
        header[name] = {
            "dtype": dtype or "U8",
            "shape": shape if dtype else [*shape, tensor.format.itemsize],
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
        for number, format in tensor.formats.items():
            arrays[number] = _describe(name, names[number], format, tensor.shape)
    listed = [arrays[number] for number in range(len(arrays))]
    header[_METADATA][_ARRAYS] = json.dumps(listed, separators=(",", ":"))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return LENGTH.pack(len(text)) + text


def _describe(tensor: str, name: str, format: Format, shape: Shape) -> dict[str, Any]:
    array = {"tensor": tensor, "kind": format.kind, "dtype": format.dtype}
    optional = {
        "name": name if name != tensor else None,
        "other_dtype": format.other_dtype,
        "pickled_dtype": format.pickled_dtype and b64encode(format.pickled_dtype).decode(),
    }
    given = {field: value for field, value in optional.items() if value is not None}
    return {**array, "itemsize": format.itemsize, "shape": list(shape), **given}


def decode_header(text: bytes) -> tuple[list[SavedTensor], dict[int, str]]:
    """The tensors in the order of their bytes, and each array's name.

    Raises:
        ValueError: It is no header that `encode_header` makes.
    """
    try:
        header = json.loads(text)
        tensors: dict[str, SavedTensor] = {}
        names = {}
        for number, array in enumerate(json.loads(header[_METADATA][_ARRAYS])):
            pickled = b64decode(array["pickled_dtype"]) if "pickled_dtype" in array else None
            fields = array["kind"], array["dtype"], array["itemsize"], array.get("other_dtype")
            tensor = tensors.setdefault(array["tensor"], SavedTensor({}, tuple(array["shape"])))
            tensor.formats[number] = Format(*fields, pickled)
            names[number] = array.get("name", array["tensor"])
            if not all(type(n) is int and n >= 0 for n in (*tensor.shape, array["itemsize"])):
                raise ValueError(f"the shape {tensor.shape}")
        return [tensors[n] for n in sorted(tensors, key=lambda n: header[n]["data_offsets"])], names
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(repr(error)) from None
