"""What each kind of vLLM's layers needs from a state dict.

Their loaders take a rank's slice out of a tensor of any larger size, and report a fused parameter
as loaded after any one of its parts. So the shapes and the parts are worked out here, from the
layers' own sizes. A loader that a model brings for itself may do anything, and is not judged.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_world_size

Shape = tuple[int, ...]


class Needs:
    """One parameter's, and what it has been given. This class is for an unknown loader."""

    def __init__(self, name: str, parameter: Any, model: Any) -> None:
        self.name, self.parameter, self.model = name, parameter, model
        self.loader: Callable[..., Any] = parameter.weight_loader
        self.layer: Any = getattr(self.loader, "__self__", None)
        #: Whether its loader has been called.
        self.reached = False

    def give(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Shape] | None:
        """Notes a call of the loader. If the tensor does not fit, returns it and its due shape."""
        self.reached = True
        return None

    def succeeds(self, *args: Any, **kwargs: Any) -> bool:
        """What the loader of experts would return: whether this rank holds the expert."""
        return True

    def missing(self) -> list[str]:
        """The entries for the parts that no call has given."""
        return []

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.loader)

    def _arguments(self, args: Any, kwargs: Any) -> list[Any]:
        """In the order of the loader's signature."""
        return list(self._signature.bind(*args, **kwargs).arguments.values())


class _Whole(Needs):
    """Every rank holds all of it. Subclasses say how it is shared out."""

    def give(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Shape] | None:
        self.reached = True
        _, tensor, part, *_ = *self._arguments(args, kwargs), None
        due = self._note(part)
        if due is None or tensor.shape == due or self._tolerates(tensor, due, args, kwargs):
            return None
        return tensor, due

    def _note(self, part: Any) -> Shape | None:
        """Notes that the part has come, and returns its due shape, if that is known."""
        return tuple(self.parameter.shape)

    def _tolerates(self, tensor: torch.Tensor, due: Shape, args: Any, kwargs: Any) -> bool:
        """Nothing can be cut from a tensor that is no larger, so there the loader decides."""
        if tensor.numel() > prod(due):
            return False
        try:
            self.loader(*args, **kwargs)
        except (AssertionError, RuntimeError, IndexError):
            return False
        return True

    def _resized(self, dimension: int | None, size: Callable[[int], int]) -> Shape | None:
        """The parameter's shape with another size in one dimension, if its numbers are plain."""
        parameter = self.parameter
        packed = getattr(parameter, "packed_dim", None) is not None
        if packed or not f".{self.name}".endswith((".weight", ".bias")):
            return None
        if getattr(parameter, "is_sharded_weight", False):
            return None
        return tuple(size(n) if d == dimension else n for d, n in enumerate(parameter.shape))


class _Split(Needs):
    """A state-space layer's. Ranks may share some rows, so only the largest size is known."""

    def give(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Shape] | None:
        self.reached = True
        _, tensor = self._arguments(args, kwargs)
        axis = inspect.getclosurevars(self.loader).nonlocals.get("shard_axis", 0)
        ranks = get_tensor_model_parallel_world_size()
        due = tuple(n * ranks if d == axis else n for d, n in enumerate(self.parameter.shape))
        return (tensor, due) if tensor.numel() > prod(due) else None


class _Column(_Whole):
    dimension = "output_dim"

    def _note(self, part: Any) -> Shape | None:
        dimension = getattr(self.parameter, self.dimension, None)
        return self._resized(dimension, lambda size: size * int(self.layer.tp_size))


class _Row(_Column):
    dimension = "input_dim"


class _Vocabulary(_Whole):
    """Its padding is not in the checkpoint."""

    def _note(self, part: Any) -> Shape | None:
        dimension = getattr(self.parameter, "output_dim", None)
        return self._resized(dimension, lambda size: int(self.layer.org_vocab_size))

    def _tolerates(self, tensor: torch.Tensor, due: Shape, args: Any, kwargs: Any) -> bool:
        return False  # The loader would broadcast.


class _Merged(_Whole):
    """Several entries, one below another."""

    def __init__(self, name: str, parameter: Any, model: Any) -> None:
        super().__init__(name, parameter, model)
        self._rows, self._given = self._rows_by_part(), set[Any]()
        self._dimension = getattr(parameter, "output_dim", None)

    def _rows_by_part(self) -> dict[Any, int]:
        sizes = self.layer.output_sizes
        return dict(enumerate(sizes[:-1] if getattr(self.layer, "padding_size", 0) else sizes))

    def _note(self, part: Any) -> Shape | None:
        parts = self._rows if part is None else part if isinstance(part, tuple) else [part]
        self._given.update(parts)
        if self._dimension is None or not all(each in self._rows for each in parts):
            return None
        return self._resized(self._dimension, lambda size: sum(self._rows[p] for p in parts))

    def missing(self) -> list[str]:
        if self._dimension is None or not self._given:
            return []  # Such as one scale for all parts.
        *path, fused, leaf = self.name.split(".")
        names = getattr(self.model, "packed_modules_mapping", {}).get(fused, ())
        named = len(names) == len(self._rows)
        return [
            ".".join([*path, names[number], leaf]) if named else f"part {part!r} of {self.name}"
            for number, (part, rows) in enumerate(self._rows.items())
            if rows and part not in self._given
        ]


class _QKV(_Merged):
    def _rows_by_part(self) -> dict[Any, int]:
        """Not `output_sizes`, which counts a replicated head once for each rank."""
        layer = self.layer
        return {
            "q": layer.total_num_heads * layer.head_size,
            "k": layer.total_num_kv_heads * layer.head_size,
            "v": layer.total_num_kv_heads * layer.v_head_size,
        }


class Experts(Needs):
    """The stacked weights of this rank's experts."""

    def __init__(self, name: str, parameter: Any, model: Any) -> None:
        super().__init__(name, parameter, model)
        layer, config = self.layer, self.layer.moe_config
        self._given: set[tuple[int, str]] = set()
        self._is_down = name.endswith(".w2_weight")
        self._parts = {"w2": layer.ckpt_down_proj_name}
        if not self._is_down:
            self._parts = {"w1": layer.ckpt_gate_proj_name}
            if config.is_act_and_mul:
                self._parts["w3"] = layer.ckpt_up_proj_name
        #: Whether it is a weight, and each call has been for one matrix of one expert.
        self._is_plain = name.endswith((".w13_weight", ".w2_weight"))
        self._is_plain &= getattr(layer, "expert_substitution", None) is None

    def give(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Shape] | None:
        self.reached = True
        _, tensor, _, part, expert, *_ = self._arguments(args, kwargs)
        self._is_plain &= tensor.ndim == 2 and part in self._parts
        if not self._is_plain:
            return None
        self._given.add((expert, part))
        shapes = self._shapes()
        return (tensor, shapes[0]) if shapes and tensor.shape not in shapes else None

    def _shapes(self) -> list[Shape]:
        """Those that are right, or none for a packed weight. The loader pads a smaller tensor."""
        config, order = self.layer.moe_config, -1 if self._is_down else 1
        held = len(self._parts) * config.intermediate_size_per_partition, config.hidden_dim
        if self.parameter.shape[1:] != held[::order]:
            return []
        sizes = [config.intermediate_size_per_partition_unpadded * config.tp_size]
        # A model may have rounded its configuration's size up, so that the ranks divide it.
        stated = getattr(getattr(self.model, "config", None), "moe_intermediate_size", None)
        sizes += [n for n in (config.intermediate_size, stated) if isinstance(n, int)]
        return [(size, config.hidden_dim_unpadded)[::order] for size in sizes]

    def succeeds(self, *args: Any, **kwargs: Any) -> bool:
        return not self._is_plain or self._holds(self._arguments(args, kwargs)[4])

    def _holds(self, expert: int) -> bool:
        return bool(self.layer._map_global_expert_id_to_local_expert_id(expert) != -1)

    def missing(self) -> list[str]:
        experts = range(self.layer.moe_config.num_logical_experts if self._is_plain else 0)
        return [
            f"{self.layer.layer_name}.{expert}.{projection}.weight"
            for expert in filter(self._holds, experts)
            for part, projection in self._parts.items()
            if (expert, part) not in self._given
        ]


#: By the class or function that defines the loader. A subclass that has its own is not here.
_KINDS: dict[str, type[Needs]] = {
    "default_weight_loader": _Whole,
    "ReplicatedLinear": _Whole,
    "ColumnParallelLinear": _Column,
    "RowParallelLinear": _Row,
    "MergedColumnParallelLinear": _Merged,
    "QKVParallelLinear": _QKV,
    "VocabParallelEmbedding": _Vocabulary,
    "RoutedExperts": Experts,
    "sharded_weight_loader": _Split,
    "mamba_v2_sharded_weight_loader": _Split,
}


def needs_of(name: str, parameter: Any, model: Any) -> Needs:
    owner = getattr(parameter.weight_loader, "__qualname__", "").partition(".")[0]
    return _KINDS.get(owner, Needs)(name, parameter, model)
