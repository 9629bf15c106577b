"""A float32 GEMM on the CUDA cores, for any sizes: tiles pass through shared memory, and each thread sums 8 x 8."""

import numpy as np

import emit
from emit import lang
from pycute import Layout, TiledMMA, ceil_div, local_partition, local_tile, make_identity_tensor

TILE_M, TILE_N, TILE_K = 128, 128, 8
MMA = TiledMMA("UniversalFMA<float, float, float, float>", (16, 16, 1))
LOADERS = Layout((32, 8), (8, 1))  # Neighbouring threads read along K, which is contiguous.
STAGING = Layout((128, TILE_K), (1, 128 + 4))  # The padding spreads their writes over the banks.


@emit.kernel
def simt_gemm(A, B, C):
    """C[m, n] = sum over k of A[m, k] * B[n, k]."""
    thread, m, n = emit.thread_idx.x, emit.block_idx.x, emit.block_idx.y
    sA, sB = emit.shared(A.dtype, STAGING), emit.shared(B.dtype, STAGING)
    mine = MMA.get_slice(thread)

    def load(X, sX, at):
        gX, coords = (local_tile(t, sX.shape, at) for t in (X, make_identity_tensor(X.shape)))
        src, dst, coords = (local_partition(t, LOADERS, thread) for t in (gX, sX, coords))
        lang.copy(src, dst, where=emit.inside(coords, X.shape))  # What overhangs becomes 0.

    sums = emit.mma_fragment(MMA, "C", (TILE_M, TILE_N))
    sums.fill(0)
    for k in emit.loop(ceil_div(A.shape[1], TILE_K)):
        load(A, sA, (m, k))
        load(B, sB, (n, k))
        emit.syncthreads()
        emit.mma(MMA, sums, mine.partition_A(sA), mine.partition_B(sB))
        emit.syncthreads()  # Without this a fast warp would refill what a slow one still reads: try it.

    gC, coords = (mine.partition_C(local_tile(t, (TILE_M, TILE_N), (m, n))) for t in (C, make_identity_tensor(C.shape)))
    lang.copy(sums, gC, where=emit.inside(coords, C.shape))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 45), dtype=np.float32) for rows in (200, 150))
    c = np.zeros((len(a), len(b)), np.float32)
    simt_gemm.launch(a, b, c, grid=tuple(map(ceil_div, c.shape, (TILE_M, TILE_N))), block=MMA.threads)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.T, atol=1e-4)
    print(f"The {c.shape} product is right.")
