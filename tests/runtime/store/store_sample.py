"""What the sample folders in `saved/` hold. `python store_sample.py FOLDER` makes a new one.

Every release must open the folders that are there, so never change one, or the values here.
"""

import sys
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np


def arrays():
    """By key and version. They need no torch."""
    tied = np.arange(6, dtype=np.float32).reshape(2, 3)
    return {
        "policy": {
            step: {
                "step": step,
                "layers": [{"weight": tied * step, "mask": np.array([True, False])}],
                "embedding": tied,
                "head": tied,
                7: np.array(2.5),
                "empty": np.zeros((0, 4), np.int16),
                "records": np.array([(1, 2.0)], dtype=[("id", ">i4"), ("reward", "<f8")]),
            }
            for step in (10, 20)
        },
        "runs/α β": {0: b"raw bytes"},  # noqa: RUF001
        "settings": {1: {"lr": 1e-5, "tags": ("a", None)}},
        "sharded": {3: np.arange(24, dtype=np.int64).reshape(4, 6)},
    }


def tensors(torch):
    """`model` is put with `transfer_dtype=torch.bfloat16`."""
    weight = torch.arange(12.0).reshape(3, 4)
    model = OrderedDict(weight=weight, steps=torch.tensor(5), phase=torch.tensor([1 + 2j]))
    return {"model": model, "object": SimpleNamespace(bias=torch.ones(2))}


def main(path):
    import torch

    from ferrule import store

    store.initialize(path=path, keep=2).get()
    for key, versions in arrays().items():
        for version, value in versions.items():
            if key != "sharded":
                store.put(key, value, version).get()
                continue
            for first in 0, 3:
                spec = store.TensorSlice((0, first), (4, 3), (4, 6))
                store.put(key, value[:, first : first + 3], version, tensor_slice_spec=spec).get()
    store.put_state_dict(tensors(torch)["model"], "model", torch.bfloat16).get()
    store.put("object", tensors(torch)["object"]).get()
    store.shutdown().get()


if __name__ == "__main__":
    main(sys.argv[1])
