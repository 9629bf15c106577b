"""Sum a vector: each thread sums its share, the block combines its threads, and an atomic combines the blocks."""

import numpy as np

import emit
from pycute import ceil_div, local_tile, make_identity_tensor

THREADS, VALUES = 256, 4


@emit.kernel
def total(X, result):
    sums = emit.full(VALUES, 0, X.dtype)
    first = emit.block_idx.x * THREADS + emit.thread_idx.x
    for vector in emit.loop(first, ceil_div(X.shape[0], VALUES), emit.grid_dim.x * THREADS):
        gX, coords = (local_tile(t, VALUES, vector) for t in (X, make_identity_tensor(X.shape)))
        sums += gX.load(where=emit.inside(coords, X.shape))  # What does not exist is loaded as 0.
    of_block = emit.block_reduce(emit.reduce(sums))
    with emit.when(emit.thread_idx.x == 0):
        emit.atomic_add(result, 0, of_block)


if __name__ == "__main__":
    x = np.random.default_rng(0).integers(-1000, 1000, 50_001, dtype=np.int32)
    result = np.zeros(1, np.int32)
    total.launch(x, result, grid=8, block=THREADS)
    assert result[0] == x.sum()
    print(f"The sum of {len(x)} integers is {result[0]}.")
