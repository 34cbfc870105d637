"""Tensors that are not in the host's memory."""

from __future__ import annotations

from ferrule._errors import UnavailableError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    from ferrule._native.transfer import Device, Transport


def prepare(
    tensor: Any, role: Literal["buffer", "src", "dst"]
) -> tuple[Any, Device | None, Callable[[], object] | None]:
    raise UnavailableError(f"This build cannot use a tensor on {tensor.device} as a {role}.")


def ipc_transport() -> Transport:
    raise UnavailableError("this build has no CUDA IPC")
