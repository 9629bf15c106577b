"""Transpose through shared memory: see the bank conflicts, and then remove them by changing one layout."""

import numpy as np

import emit
from emit import lang
from pycute import Layout, bank_conflicts, ceil_div, find_swizzle, local_partition, local_tile, make_identity_tensor

TILE = (32, 32)
ALONG_ROWS, ALONG_COLUMNS = Layout((8, 32), (32, 1)), Layout((32, 8), (1, 32))


@emit.kernel
def transpose(A, B, *, staging):
    """B = A, where A's rows are contiguous and B's columns are."""
    sA = emit.shared(A.dtype, staging)
    block = emit.block_idx.x, emit.block_idx.y
    gA, gB, coords = (local_tile(t, TILE, block) for t in (A, B, make_identity_tensor(A.shape)))

    def move(src, dst, threads):
        tS, tD, tC = (local_partition(t, threads, emit.thread_idx.x) for t in (src, dst, coords))
        lang.copy(tS, tD, where=emit.inside(tC, A.shape))

    move(gA, sA, ALONG_ROWS)
    emit.syncthreads()
    move(sA, gB, ALONG_COLUMNS)


if __name__ == "__main__":
    a = np.random.default_rng(0).standard_normal((70, 100), dtype=np.float32)
    plain = Layout(TILE, (32, 1))
    swizzled = find_swizzle(plain, "rows", "columns", bits=32).layout
    sizes = {"grid": tuple(map(ceil_div, a.shape, TILE)), "block": 256}
    for staging, worst in ((plain, 32), (swizzled, 1)):
        b = np.zeros(a.shape[::-1], np.float32)
        transpose.launch(a, b.T, **sizes, staging=staging)
        np.testing.assert_array_equal(b, a.T)
        cost = bank_conflicts("columns", staging, bits=32)
        assert cost.wavefronts == worst * cost.ideal
        print(f"Staged as {staging}:\n{transpose.compile(a, b.T, **sizes, staging=staging).report()}\n")
