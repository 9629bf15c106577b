"""A float16 GEMM for sm_80 and later, for any sizes: a cp.async pipeline, ldmatrix and mma.sync."""

import numpy as np

import emit
import pycute
from emit import lang
from pycute import Layout, Swizzle, TiledMMA, ceil_div, composition, copy_atom, local_tile, make_identity_tensor

TILE, TILE_K, STAGES = 128, 64, 3
MMA = TiledMMA("SM80_16x8x16_F32F16F16F32_TN", (2, 2, 1), (32, 32, 16))
LOAD = pycute.make_tiled_copy(copy_atom("SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>", 16), Layout((16, 8), (8, 1)), (1, 8))
LDMATRIX = copy_atom("SM75_U32x4_LDSM_N", 16)
STAGING = composition(Swizzle(3, 3, 3), Layout((TILE, TILE_K, STAGES), (TILE_K, 1, TILE * TILE_K)))


@emit.kernel
def tensor_core_gemm(A, B, C):
    """C[m, n] = sum over k of A[m, k] * B[n, k]."""
    thread, m, n = emit.thread_idx.x, emit.block_idx.x, emit.block_idx.y
    sA, sB = emit.shared(A.dtype, STAGING), emit.shared(B.dtype, STAGING)
    loader = LOAD.get_slice(thread)

    def load(k, stage):
        for X, sX, row in ((A, sA, m), (B, sB, n)):
            tiles = (local_tile(t, (TILE, TILE_K), (row, k)) for t in (X, make_identity_tensor(X.shape)))
            gX, coords = map(loader.partition_S, tiles)
            emit.copy_async(gX, loader.partition_D(sX[:, :, stage]), where=emit.inside(coords, X.shape))

    def operand(name, make_copy, staged):
        reader, fragment = make_copy(LDMATRIX, MMA).get_slice(thread), emit.mma_fragment(MMA, name, staged.shape)
        lang.copy(reader.partition_S(staged), reader.retile_D(fragment), atom=LDMATRIX)
        return fragment

    sums = emit.mma_fragment(MMA, "C", (TILE, TILE))
    sums.fill(0)
    for _, stage in emit.cp_async_pipeline(ceil_div(A.shape[1], TILE_K), STAGES, load):
        for k in range(TILE_K // 16):  # Python's own loop, so it is unrolled while tracing.
            a = operand("A", pycute.make_tiled_copy_A, local_tile(sA[:, :, stage], (TILE, 16), (0, k)))
            b = operand("B", pycute.make_tiled_copy_B, local_tile(sB[:, :, stage], (TILE, 16), (0, k)))
            emit.mma(MMA, sums, a, b)

    tiles = (local_tile(t, (TILE, TILE), (m, n)) for t in (C, make_identity_tensor(C.shape)))
    gC, coords = map(MMA.get_slice(thread).partition_C, tiles)
    lang.copy(sums.astype(C.dtype), gC, where=emit.inside(coords, C.shape))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, 328)).astype(np.float16) for rows in (200, 150))  # so that the sums are exact
    c = np.zeros((len(a), len(b)), np.float16)
    tensor_core_gemm.launch(a, b, c, grid=(ceil_div(len(a), TILE), ceil_div(len(b), TILE)), block=MMA.threads)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T.astype(np.float32))
    print(f"The {c.shape} product is right.")
