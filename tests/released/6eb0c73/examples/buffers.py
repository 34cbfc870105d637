"""A reader pulls a column shard out of another process's matrix, and writes back a result.

The owner's code takes no part in either. Run it with `python examples/buffers.py`; it needs numpy.
"""

import multiprocessing

import numpy as np

from ferrule.buffer import RDMAAction, RDMABuffer

ROWS, COLUMNS = 1024, 4096


def reader(weights: RDMABuffer, sums: RDMABuffer, rank: int) -> None:
    shard = np.empty((ROWS, COLUMNS // 2), np.float32)
    size = shard.itemsize
    RDMAAction().read_remote(
        shard,
        weights,
        offset=rank * shard.shape[1] * size,
        shape=shard.shape,
        strides=(COLUMNS * size, size),
        itemsize=size,
    ).submit().get()
    total = np.array([shard.sum(dtype=np.float64)])
    sums.write_from(total, offset=rank * total.itemsize).get()
    if rank == 0:
        print(weights.explain())


def main() -> None:
    matrix = np.random.default_rng(0).random((ROWS, COLUMNS), np.float32)
    totals = np.zeros(2)
    with RDMABuffer(matrix, readonly=True) as weights, RDMABuffer(totals) as sums:
        # Handles travel by pickle, which is how the spawn start method passes arguments.
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.starmap(reader, [(weights, sums, rank) for rank in range(2)])
        assert np.allclose(totals, [half.sum(dtype=np.float64) for half in np.hsplit(matrix, 2)])
    print(f"the two shards sum to {totals[0]:.0f} and {totals[1]:.0f}")


if __name__ == "__main__":
    main()
