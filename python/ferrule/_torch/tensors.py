"""Tensors that only torch can copy: on a device, conj or neg, wrapped, or in need of a cast."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from ferrule._errors import FerruleTypeError
from ferrule._torch import staging
from ferrule._torch.dtensor import is_dtensor

#: What a functional collective returns. Its memory is not filled until `wait()`.
_ASYNC = "AsyncCollectiveTensor"


def waited(tensor: Any) -> Any:
    """The plain result of a collective, once it has ended. Any other value is returned as it is."""
    if type(tensor).__name__ != _ASYNC:
        return tensor
    # Only from torch 2.2 does this return the result.
    tensor.trigger_wait()
    return tensor.elem


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that computes its own values, as torchao's weights are."""
    torch, kind = sys.modules["torch"], type(tensor)
    return kind is not torch.Tensor and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def plain_like(tensor: Any) -> Any:
    """An ordinary tensor of this shape, dtype and device, with any values."""
    return sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def load(destination: Any, source: Any) -> None:
    """Copies as `load_state_dict` does, through the `copy_` of whichever is a subclass."""
    torch = sys.modules["torch"]
    # Only inference mode may write to a tensor that was made in it.
    with torch.inference_mode(destination.is_inference()), torch.no_grad():
        destination.copy_(source)


def load_module(module: Any, state: dict[str, Any]) -> None:
    """`load_state_dict`, also for a module that was made in inference mode."""
    in_inference = any(parameter.is_inference() for parameter in module.parameters())
    with sys.modules["torch"].inference_mode(in_inference):
        module.load_state_dict(state, strict=False)


def mark_written(tensors: Sequence[Any]) -> None:
    """Tells autograd that these tensors change, as any in-place operation of torch does.

    A backward pass that needs their old values then raises, and does not give a wrong gradient.
    """
    _version_bumper()(tensors)


@cache
def _version_bumper() -> Callable[[Sequence[Any]], object]:
    torch = sys.modules["torch"]
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release >= (2, 6):
        bump_all: Callable[[Sequence[Any]], object] = torch.autograd.graph.increment_version
        return bump_all

    def write_nothing(tensor: Any) -> None:
        # torch itself writes to the other kinds, and counts that.
        if not is_wrapper(tensor) and is_dense(tensor):
            tensor.detach().as_strided((0,), (1,)).zero_()

    # Older releases take one tensor, and none from inference mode. 2.0 has no such function.
    bump = torch.autograd.graph.increment_version if release >= (2, 1) else write_nothing
    return lambda tensors: [bump(tensor) for tensor in tensors if not tensor.is_inference()]


def is_dense(tensor: Any) -> bool:
    """Whether it is meant to be a block of elements, unlike a sparse or a quantized tensor."""
    torch, kind = sys.modules["torch"], type(tensor)
    if kind is not torch.Tensor and is_wrapper(tensor):
        return is_dtensor(tensor) or kind.__name__ in ("FakeTensor", _ASYNC)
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
    """A copy in another dtype. That of a GPU's tensor is on the host, which has more room."""
    torch = sys.modules["torch"]
    if tensor.device.type != "cuda":
        return tensor.detach().to(getattr(torch, dtype))
    result = torch.empty(tensor.shape, dtype=getattr(torch, dtype), device="cpu")
    staging.copy([(result, tensor.detach())])
    return result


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
                # Leaving a stream sets the thread's earlier device, by default GPU 0, and so makes
                # a context there. Leaving a device does not.
                if hasattr(backend, "device"):
                    stack.enter_context(backend.device(stream.device))
                stack.enter_context(backend.stream(stream))
            yield

    def assign(self, pairs: list[tuple[Any, Any]]) -> None:
        """Copies the second of each pair into the first, and waits until that is done."""
        if pairs:
            # Only inference mode may write to a tensor that was made in it.
            with self.current(), sys.modules["torch"].inference_mode():
                staged = []
                for destination, source in pairs:
                    if staging.crosses(destination, source):
                        staged.append((destination.detach(), source.detach()))
                    else:
                        destination.detach().copy_(source.detach())
                staging.copy(staged)
            self.synchronize()

    def synchronize(self) -> None:
        for _, stream in self._streams:
            stream.synchronize()
