"""Add two vectors of any length, four elements to a thread."""

import numpy as np

import emit
from emit import lang
from pycute import ceil_div, local_tile, make_identity_tensor

THREADS, VALUES = 256, 4


@emit.kernel
def add(X, Y, Z):
    thread = emit.block_idx.x * THREADS + emit.thread_idx.x
    # An identity tensor holds coordinates. Cut like the data, it tells which of a thread's elements exist.
    gX, gY, gZ, coords = (local_tile(t, VALUES, thread) for t in (X, Y, Z, make_identity_tensor(Z.shape)))
    exists = emit.inside(coords, Z.shape)
    lang.copy(gX.load(where=exists) + gY.load(where=exists), gZ, where=exists)


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 10_004), dtype=np.float32)[:, :10_001]
    z = np.zeros_like(x)
    add.launch(x, y, z, grid=ceil_div(len(z), THREADS * VALUES), block=THREADS)
    np.testing.assert_array_equal(z, x + y)
    print(add.compile(x, y, z, block=THREADS).source)
