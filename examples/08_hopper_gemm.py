"""A bfloat16 GEMM for Hopper. One thread loads by TMA, two warpgroups multiply by wgmma, and TMA stores the result.

TMA fills what overhangs with zeros and clips its stores, so there are no masks; rows must be multiples of 16 bytes.
`python examples/benchmarks/hopper_example.py` times it against cuBLAS.
"""

import numpy as np

import emit
import pycute
from emit import lang
from pycute import TiledMMA, ceil_div, copy_atom, gmma_atom, local_tile, tile_to_shape, wgmma_atom

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4
MMA = TiledMMA(wgmma_atom(TILE_N, "bfloat16"), (2, 1, 1))  # two warpgroups, 64 rows each
STMATRIX = pycute.make_tiled_copy_C(copy_atom("SM90_U32x4_STSM_N", 16), MMA)
SWIZZLED = gmma_atom("K_SW128", 16)
ORDER = emit.BlockSwizzle("column", 8)  # Blocks that run together then share operands in L2.


@emit.kernel
def hopper_gemm(A, B, C):
    """C[m, n] = sum over k of A[m, k] * B[n, k]."""
    sA = emit.shared(A.dtype, tile_to_shape(SWIZZLED, (TILE_M, TILE_K, STAGES)))
    sB = emit.shared(B.dtype, tile_to_shape(SWIZZLED, (TILE_N, TILE_K, STAGES)))
    sC = emit.shared(C.dtype, tile_to_shape(SWIZZLED, (TILE_M, TILE_N)), reuse=sA)
    pipeline = emit.TmaPipeline(STAGES, consumers=2)
    mA, mB, mC = map(emit.tma_tensor, (A, B, C))
    emit.publish_mbarriers()

    tiles = ceil_div(C.shape[0], TILE_M), ceil_div(C.shape[1], TILE_N)
    m, n = map(emit.let, ORDER.tile(emit.block_idx.x, *tiles))
    steps = ceil_div(A.shape[1], TILE_K)
    thread, warpgroup = emit.thread_idx.x, emit.warp_idx() // 4

    with emit.when(warpgroup == 2):
        emit.set_max_registers(40)  # The producer hands its registers to the consumers.
        with emit.when(thread == MMA.threads):
            for k in emit.loop(steps):
                stage, full = pipeline.acquire(k, nbytes=2 * (TILE_M + TILE_N) * TILE_K)
                emit.tma_load(local_tile(mA, (TILE_M, TILE_K), (m, k)), sA[:, :, stage], full)
                emit.tma_load(local_tile(mB, (TILE_N, TILE_K), (n, k)), sB[:, :, stage], full)

    with emit.otherwise():
        emit.set_max_registers(232)
        mine = MMA.get_slice(128 * warpgroup)
        sums = emit.mma_fragment(MMA, "C", (TILE_M, TILE_N))
        for k in emit.loop(steps, unroll=1):
            stage = pipeline.wait(k)
            emit.wgmma_fence()
            emit.mma(MMA, sums, mine.partition_A(sA[:, :, stage]), mine.partition_B(sB[:, :, stage]), accumulate=k > 0)
            emit.wgmma_commit()
            emit.wgmma_wait(1)  # This step's product runs on, but the last step's stage is free.
            with emit.when((thread % 128 == 0) & (k > 0)):
                pipeline.release(k - 1)
        emit.wgmma_wait(0)

        emit.barrier_sync(1, MMA.threads)  # With another tile, sC could cover rows that a warpgroup still reads.
        writer = STMATRIX.get_slice(thread % MMA.threads)
        lang.copy(writer.retile_S(sums.astype(C.dtype)), writer.partition_D(sC), atom=STMATRIX)
        emit.fence_proxy_async()
        emit.barrier_sync(1, MMA.threads)
        with emit.when(thread == 0):
            emit.tma_store(sC, local_tile(mC, (TILE_M, TILE_N), (m, n)))
            emit.tma_commit()
            emit.tma_wait()


def multiply(a, b, c, **options):
    grid = ceil_div(len(a), TILE_M) * ceil_div(len(b), TILE_N)
    hopper_gemm.launch(a, b, c, grid=grid, block=MMA.threads + 128, arch="sm_90a", **options)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, 392)).astype(emit.bfloat16) for rows in (200, 328))  # so that sums are exact
    c = np.zeros((len(a), len(b)), emit.bfloat16)
    on_hopper = emit.plan_gemm(a, b.T).target.supports("sm_90a")
    multiply(a, b, c, backend="auto" if on_hopper else "sim")
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.T.astype(np.float32)).astype(c.dtype))
    print(f"The {c.shape} product is right.")
