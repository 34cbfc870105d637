"""Makes `dcp.async_save` save the state of the moment of the call, on every torch.

Before 2.7, DCP copies only the tensors that are on a device, and reads the others while training
changes them. A writer that is an `AsyncStager` makes the copy in its place.
"""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING or not torch.__version__.startswith(("2.4.", "2.5.", "2.6.")):

    class Staging:
        """DCP's own staging copies everything."""

else:
    from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
    from torch.utils._pytree import tree_map_only

    def _copy_if_on_host(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone() if tensor.device.type == "cpu" else tensor

    class Staging(AsyncStager):
        def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
            copied = tree_map_only(torch.Tensor, _copy_if_on_host, state_dict)
            return BlockingAsyncStager().stage(copied)
