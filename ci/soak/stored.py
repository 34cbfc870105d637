"""What goes into the store. Every word of a value is made from its version."""

import random
from typing import Any, NamedTuple

import numpy as np

from ci.soak.values import HANG_TIMEOUT, Words, WrongValueError, check, words
from ferrule import store
from ferrule.store import TensorSlice

#: Each kind of value, and the number of writers that put a part of it.
WRITERS = {"array": 1, "state": 1, "shards": 2}
_ROWS, _COLUMNS = 601, 1000
#: A writer keeps a slot for each small size that it has put, so the warm-up must meet them all.
ARRAY_SIZES = (1, 1000, 16_000, 100_000, 1 << 20)
_LAYERS = (1, 7, 1000, 20_000, 300_000)


class Place(NamedTuple):
    store: str
    key: str
    kind: str


def _array(version: int) -> Words:
    """Its size changes with each version."""
    return words(version, ARRAY_SIZES[version % len(ARRAY_SIZES)])


def _state(version: int) -> dict[str, Any]:
    return {"step": version, "layers": {size: words(version, size) for size in _LAYERS}}


def _matrix(version: int) -> Words:
    return words(version, _ROWS * _COLUMNS).reshape(_ROWS, _COLUMNS)


def publish(place: Place, version: int, part: int) -> None:
    name, key, kind = place
    if kind == "array":
        put = store.put(key, _array(version), version, store_name=name)
    elif kind == "state":
        put = store.put_state_dict(_state(version), key, version=version, store_name=name)
    else:
        first, end = (_ROWS * edge // WRITERS[kind] for edge in (part, part + 1))
        rows = _matrix(version)[first:end]
        spec = TensorSlice((first, 0), rows.shape, (_ROWS, _COLUMNS))
        put = store.put(key, rows, version, tensor_slice_spec=spec, store_name=name)
    put.get(HANG_TIMEOUT)


def fetch(place: Place, rng: random.Random) -> int:
    """Gets the newest value, checks that it is one whole version, and says which."""
    name, key, kind = place
    if kind == "array":
        array = store.get(key, copy=rng.random() < 0.7, store_name=name).get(HANG_TIMEOUT)
        check(key, array, _array(int(array[0])))
        return int(array[0])
    if kind == "state":
        target = rng.choice([None, _state(0)])
        state = store.get_state_dict(key, target, store_name=name).get(HANG_TIMEOUT)
        if tuple(state["layers"]) != _LAYERS:
            raise WrongValueError(f"{key} has the layers {list(state['layers'])}")
        for size, layer in state["layers"].items():
            check(f"layer {size} of {key}", layer, words(state["step"], size))
        return int(state["step"])
    first = rng.randrange(_COLUMNS)
    columns = np.zeros((_ROWS, rng.randint(1, _COLUMNS - first)), np.uint32)
    spec = TensorSlice((0, first), columns.shape, (_ROWS, _COLUMNS))
    store.get(key, columns, spec, store_name=name).get(HANG_TIMEOUT)
    version = (int(columns[0, 0]) - int(words(0, _COLUMNS)[first])) % 2**32
    check(key, columns, _matrix(version)[:, first : first + columns.shape[1]])
    return version
