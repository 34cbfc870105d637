"""Modules with every kind of entry that a state dict can have."""

import warnings

import torch
from torch.utils._pytree import tree_map


class Wrapped(torch.Tensor):
    """A wrapper subclass, as quantisation libraries use for weights."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        plain = tree_map(lambda item: item.inner if isinstance(item, Wrapped) else item, args)
        result = operation(*plain, **kwargs or {})
        if operation is torch.ops.aten.copy_.default:
            return args[0]
        return cls(result) if isinstance(result, torch.Tensor) else result


class Frozen(Wrapped):
    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise NotImplementedError("it cannot be written")


class Extra(torch.nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def _holding(**buffers):
    module = torch.nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def _tied():
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    layers[1].weight = layers[0].weight
    return layers


def _wrapped():
    layer = torch.nn.Linear(3, 2)
    layer.weight = torch.nn.Parameter(Wrapped(torch.randn(2, 3)), requires_grad=False)
    return layer


def _norm():
    norm = torch.nn.BatchNorm1d(3)
    norm(torch.randn(4, 3))
    return norm


def _pattern(seed):
    """One random value, whose column depends on whether the seed is a trainer's."""
    return torch.eye(2)[[seed // 1000]] * (1 + torch.rand(1))


_MAKERS = {
    "linear": lambda seed: torch.nn.Linear(3, 2).to(torch.bfloat16),
    "norm": lambda seed: _norm(),
    "tied": lambda seed: _tied(),
    "strided": lambda seed: _holding(t=torch.randn(3, 4).T, empty=torch.zeros(0, 2)),
    "wrapped": lambda seed: _wrapped(),
    "sparse": lambda seed: _holding(s=torch.diag(1 + torch.rand(3)).to_sparse()),
    "compressed": lambda seed: _holding(s=_pattern(seed).to_sparse_csr()),
    "other pattern": lambda seed: _holding(s=_pattern(seed).to_sparse()),
    "extra tensor": lambda seed: Extra(torch.randn(1 + seed % 7)),
    "extra dict": lambda seed: Extra({"step": seed, f"scale {seed}": [torch.randn(2)]}),
}
if hasattr(torch, "quantize_per_tensor"):
    _MAKERS["quantised"] = lambda seed: _holding(
        q=torch.quantize_per_tensor(torch.randn(8), 1 / (10 + seed), 0, torch.qint8)
    )
KINDS = list(_MAKERS)
#: No write to a module's state dict can reach these.
NEED_THE_MODULE = {"other pattern", "extra tensor", "extra dict", "quantised"}


def model(kinds, seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nn.Sequential(*(_MAKERS[kind](seed) for kind in kinds))


def contents(module):
    """Its state as plain lists, which can be compared."""

    def plain(value):
        if isinstance(value, Wrapped):
            return value.inner.tolist()
        if not isinstance(value, torch.Tensor):
            return value
        return (value.dequantize() if value.is_quantized else value.to_dense()).tolist()

    return tree_map(plain, dict(module.state_dict()))
