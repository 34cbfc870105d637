"""Tensors that only torch can copy: on a device, conj or neg, or in need of a cast."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ferrule._errors import FerruleTypeError
from ferrule._torch.dtensor import is_dtensor


def is_dense(tensor: Any) -> bool:
    """Whether it is meant to be a block of elements, unlike a sparse or a quantized tensor."""
    torch, kind = sys.modules["torch"], type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return is_dtensor(tensor) or kind.__name__ == "FakeTensor"
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def check_floating(dtype: Any) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise FerruleTypeError(
            f"transfer_dtype is a floating dtype of torch, such as torch.bfloat16, not {dtype!r}."
        )


def name_and_size(dtype: Any) -> tuple[str, int]:
    # A dtype knows its size only from torch 2.1.
    size = getattr(dtype, "itemsize", None) or sys.modules["torch"].finfo(dtype).bits // 8
    return str(dtype).removeprefix("torch."), size


def converted(tensor: Any, dtype: str) -> Any:
    return tensor.detach().to(getattr(sys.modules["torch"], dtype))


class Streams:
    """The calling thread's current stream on each tensor's device, for use on any thread."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._streams = []
        for device in {tensor.device for tensor in tensors}:
            backend = getattr(sys.modules["torch"], device.type, None)
            if device.type != "cpu" and backend is not None and hasattr(backend, "current_stream"):
                self._streams.append((backend, backend.current_stream(device)))

    @contextmanager
    def current(self) -> Iterator[None]:
        with ExitStack() as stack:
            for backend, stream in self._streams:
                stack.enter_context(backend.stream(stream))
            yield

    def assign(self, pairs: list[tuple[Any, Any]]) -> None:
        """Copies the second of each pair into the first, and waits until that is done."""
        if pairs:
            # Only inference mode may write to a tensor that was made in it.
            with self.current(), sys.modules["torch"].inference_mode():
                for destination, source in pairs:
                    destination.detach().copy_(source.detach())
            for _, stream in self._streams:
                stream.synchronize()
