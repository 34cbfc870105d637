"""What the labs' procs do with the store. It reaches the hosts only through workspace=."""

import numpy

from ferrule import store
from ferrule.actor import current_rank

SIDE = 1024
BYTES = bytes(range(256)) * 4096


def whole():
    return numpy.arange(SIDE * SIDE, dtype="float64").reshape(SIDE, SIDE)


def _quarter():
    return current_rank().rank * SIDE // 4, SIDE // 4


def put_rows(key):
    start, count = _quarter()
    spec = store.TensorSlice((start, 0), (count, SIDE), (SIDE, SIDE))
    store.put(key, whole()[start : start + count], version=1, tensor_slice_spec=spec).get(60)


def get_columns(key):
    """Returns the bytes that it took."""
    start, count = _quarter()
    spec = store.TensorSlice((0, start), (SIDE, count), (SIDE, SIDE))
    before = store.stats().get(60)["bytes_read"]
    got = store.get(key, tensor_slice_spec=spec, version=1, wait=60).get(90)
    assert (got == whole()[:, start : start + count]).all()
    return store.stats().get(60)["bytes_read"] - before


def step_and_sum(key):
    state = store.get_state_dict(key).get(60)
    return state["step"], state["bias"].sum()


def put_bytes(key):
    store.put(key, BYTES).get(60)


def get(key, store_name=None):
    return store.get(key, **({"store_name": store_name} if store_name else {})).get(60)


def put_tensor(key):
    """Returns where this proc's torch is."""
    import torch

    store.put(f"{key}.{current_rank().rank}", torch.arange(6.0).bfloat16()).get(60)
    return torch.__file__


def get_tensor(key):
    import torch

    return store.get(key, torch.empty(6, dtype=torch.bfloat16)).get(60)
