"""Running a model's `load_weights` on tensors with no data, which leaves the model as it was."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.weight_utils import default_weight_loader


def created(module: Any) -> dict[str, torch.Tensor]:
    """What vLLM has recorded of a module's tensors, from before it packed or quantised them."""
    parameters, buffers = get_layerwise_info(module).restore_metadata
    return dict(parameters | buffers)


@contextmanager
def stand_ins(model: Any) -> Iterator[dict[str, Any]]:
    """Meanwhile the model's tensors are on the meta device, in the checkpoint's layout.

    Yields each by its first name. What a loader notes on a module is forgotten afterwards.
    """
    states = {module: vars(module) for module in model.modules()}
    by_identity: dict[int, Any] = {}
    by_name: dict[str, Any] = {}
    try:
        for prefix, module in model.named_modules():
            module.__dict__ = {
                name: copy.copy(value) if isinstance(value, (dict, list, set)) else value
                for name, value in states[module].items()
            }
            info = get_layerwise_info(module)
            # A layerwise reload that failed has put the real tensors aside, and untied the others.
            real = info.kernel_tensors or (module._parameters, module._buffers)
            tables = module._parameters, module._buffers
            for table, live, recorded in zip(tables, real, info.restore_metadata, strict=True):
                for name, tensor in (live | recorded).items():
                    if tensor is None or (table is module._buffers and _is_derived(module, name)):
                        continue
                    identity = id(tensor if live.get(name) is None else live[name])
                    if identity not in by_identity:
                        by_identity[identity] = _stand_in(tensor, module)
                        by_name[f"{prefix}.{name}".lstrip(".")] = by_identity[identity]
                    table[name] = by_identity[identity]
        yield by_name
    finally:
        for module, state in states.items():
            module.__dict__ = state


def _is_derived(module: Any, buffer: str) -> bool:
    """No checkpoint has these, and loaders read the maps of experts."""
    return buffer in module._non_persistent_buffers_set or buffer.lstrip("_").startswith("expert_")


def _stand_in(tensor: torch.Tensor, module: Any) -> Any:
    made = restore_layer_refs(to_meta_tensor(tensor), module)
    loader: Callable[..., Any] = getattr(made, "weight_loader", default_weight_loader)
    while getattr(loader, "__name__", "") == "online_process_loader":
        loader = loader.__wrapped__  # type: ignore[attr-defined]
    made.weight_loader = loader
    return made
