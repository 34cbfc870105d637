"""Finding and applying changes, with no network."""

import ctypes
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row, interleaved
from ferrule._native import delta
from ferrule._native.tensor import describe
from ferrule.store._sync.mirror import CHUNK


def rows(mebibytes: int) -> Iterator[Row]:
    random, nbytes = np.random.default_rng(0), mebibytes << 20
    old = random.integers(0, 1 << 16, nbytes // 2, np.uint16)
    new, mine, spare = old.copy(), old.copy(), old.copy()
    chosen = np.unique(random.integers(0, old.size, old.size // 50))
    new[chosen] += random.choice(np.array([1, 0xFFFF], np.uint16), chosen.size)
    offsets, views = range(0, nbytes, CHUNK), [describe(old), describe(new)]

    def find(before: int) -> list[tuple[int, bytes | None]]:
        a, b = views[before], views[1 - before]
        return delta.find([((a, at, CHUNK, ()), (b, at, CHUNK, ()), 2) for at in offsets])

    # There and back, so that each application starts from its own base.
    found, into = [find(0), find(1)], describe(mine, writable=True)

    def apply() -> None:
        found.append(changes := found.pop(0))
        patches = [
            (into, at, CHUNK, 2, d or b"") for at, (_, d) in zip(offsets, changes, strict=True)
        ]
        assert delta.apply(patches) == [checksum for checksum, _ in changes]

    def memcpy() -> None:
        ctypes.memmove(spare.ctypes.data, old.ctypes.data, nbytes)

    works = {"Finding": lambda: find(0), "Applying": apply, "memcpy": memcpy}
    seconds = interleaved(works, repeat=9)
    floor = 1e3 * seconds.pop("memcpy")
    for name, took in seconds.items():
        case, met = f"{name} changes in {mebibytes} MiB, 2% changed", 1e3 * took <= 2 * floor
        yield Row(case, "ms", 1e3 * took, {"memcpy": floor}, "2 times memcpy", met)
