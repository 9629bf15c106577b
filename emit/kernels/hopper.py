"""The Hopper GEMM: a producer warp feeds a ring of shared-memory stages by TMA, and warpgroups multiply by wgmma."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod
from typing import Any, NamedTuple

from emit import dtypes, lang
from emit.jit import kernel
from emit.kernels.epilogue import Epilogue
from emit.kernels.hopper_config import REGISTERS, TILE_K_BYTES, HopperConfig
from emit.kernels.hopper_store import ResultWriter
from emit.lang import Tensor
from pycute import Layout, TiledMMA, ceil_div, gmma_atom, idx2crd, local_tile, size, tile_to_shape, wgmma_atom
from pycute.expr import Int, provable


class Schedule(NamedTuple):
    """The work of a launch. Tiles here are a whole cluster's."""

    tiles_m: Any
    tiles_n: Any
    count: Any | None  # of tiles in all batches and splits; None for one batch and one split
    splits: Any | None


class Work(NamedTuple):
    m: Int
    n: Int
    result: Int  # the batch of the result, which counts splits too
    batch: Int
    first: Int  # K tile
    steps: Int


@kernel
def hopper_gemm(
    A: Tensor, B: Tensor, D: Tensor, epilogue: Epilogue, schedule: Schedule, *, config: HopperConfig, delay: int
) -> None:
    """D[m, n, l] = epilogue(sum over k of A[m, k, l] * B[n, k, l]).

    Blocks are persistent. The last warpgroup loads, and the others multiply and store.
    """
    assert config.stages is not None
    tile_k = TILE_K_BYTES // A.dtype.itemsize
    sA = lang.shared(A.dtype, stage_layout(A, config.tile[0], tile_k, config.stages))
    sB = lang.shared(B.dtype, stage_layout(B, config.tile[1], tile_k, config.stages))
    writer = ResultWriter(D, config, delay)
    pipeline = lang.TmaPipeline(config.stages, consumers=config.warpgroups * prod(config.cluster))
    mA, mB = (lang.tma_tensor(X, tf32=X.dtype == dtypes.float32) for X in (A, B))
    lang.publish_mbarriers()

    def tiles() -> Iterator[Work]:
        return _work(schedule, config, ceil_div(A.shape[1], tile_k))

    warp = lang.warp_idx()
    producer_registers, consumer_registers = REGISTERS[config.warpgroups]
    with lang.when(warp >= 4 * config.warpgroups):
        lang.comment("The producer: one thread issues every load.")
        if config.warpgroups > 1:
            lang.set_max_registers(producer_registers)
        with lang.when(warp == 4 * config.warpgroups), lang.when(lang.elect()):
            _produce(mA, mB, sA, sB, pipeline, tiles(), config)
    with lang.otherwise():
        lang.comment("The consumers.")
        if config.warpgroups > 1:
            lang.set_max_registers(consumer_registers)
        consumer_warp = lang.let(warp, hi=4 * config.warpgroups - 1)
        _consume(sA, sB, pipeline, tiles(), config, consumer_warp, writer, epilogue)


def stage_layout(operand: Tensor, rows: int, tile_k: int, stages: int) -> Any:
    """(rows, K, stage), contiguous along the same mode as the operand, under the widest swizzle that fits."""
    bits = 8 * operand.dtype.itemsize
    if provable(operand.layout.stride[1] == 1):
        return tile_to_shape(gmma_atom("K_SW128", bits), (rows, tile_k, stages))
    span = gcd(128, rows * operand.dtype.itemsize)
    atom = gmma_atom(f"MN_SW{span}" if span > 16 else "MN_INTER", bits)
    return tile_to_shape(atom, (rows, tile_k, stages), (1, 0, 2))


def _work(schedule: Schedule, config: HopperConfig, k_tiles: Int) -> Iterator[Work]:
    """A run-time loop over this block's tiles. Every block of a cluster makes the same number of passes."""
    assert config.block_order is not None
    blocks = prod(config.cluster)
    rank_m, rank_n = idx2crd(lang.cluster_rank(), config.cluster)
    tiles = lang.let(schedule.tiles_m * schedule.tiles_n, 1, 2**30)
    count = tiles if schedule.count is None else schedule.count
    clusters = lang.let(lang.grid_dim.x // blocks, hi=2**16)
    for job in lang.loop(lang.block_idx.x // blocks, count, clusters, unroll=1):
        result, index = (0, job) if schedule.count is None else (job // tiles, job % tiles)
        m, n = config.block_order.tile(index, schedule.tiles_m, schedule.tiles_n)
        m = lang.let(m * config.cluster[0] + rank_m, 0, (2**31 - 1) // config.tile[0] - 1, name="tile_m")
        n = lang.let(n * config.cluster[1] + rank_n, 0, (2**31 - 1) // config.tile[1] - 1, name="tile_n")
        if schedule.splits is None:
            yield Work(m, n, result, result, 0, k_tiles)
        else:
            share = ceil_div(k_tiles, schedule.splits)
            first = lang.let(result % schedule.splits * share, 0, 2**23)
            steps = lang.let(lang.minimum(share, k_tiles - first), 1, 2**23)
            yield Work(m, n, result, result // schedule.splits, first, steps)


def _produce(
    mA: Any, mB: Any, sA: Tensor, sB: Tensor, pipeline: lang.TmaPipeline, tiles: Iterator[Work], config: HopperConfig
) -> None:
    cluster = Layout(config.cluster)
    rank_m, rank_n = idx2crd(lang.cluster_rank(), config.cluster)

    def load(operand: Any, staged: Tensor, coord: Any, barrier: Any, part: Int, peers: Layout, first_peer: Int) -> None:
        """The blocks that need the same tile each load one part of it for all."""
        rows, depth = (size(staged, mode) for mode in (0, 1))
        tile = local_tile(operand[None, None, coord[2]], (rows, depth), coord[:2])
        if size(peers) == 1:
            return lang.tma_load(tile, staged, barrier)
        along_rows = getattr(staged.layout, "layout", staged.layout)(0, 1) == 1
        shape, at = (
            ((rows // size(peers), depth), (part, 0)) if along_rows else ((rows, depth // size(peers)), (0, part))
        )
        mask = sum(1 << peers(i) for i in range(size(peers))) << first_peer
        lang.tma_load(local_tile(tile, shape, at), local_tile(staged, shape, at), barrier, multicast=mask)

    loaded = lang.variable()
    for work in tiles:
        lang.wait_for_earlier_grids()
        lang.release_later_grids()
        start = loaded.advance(work.steps)
        for k in lang.loop(work.steps, unroll=1):
            stage, full = pipeline.acquire(start + k, config.stage_bytes)
            a_at, b_at = ((row, work.first + k, work.batch) for row in (work.m, work.n))
            load(mA, sA[None, None, stage], a_at, full, rank_n, cluster[1], cluster(rank_m, 0))
            load(mB, sB[None, None, stage], b_at, full, rank_m, cluster[0], cluster(0, rank_n))
    if size(cluster) > 1:
        lang.comment("The other blocks' consumers arrive on this block's barriers, so it must outlast them.")
        end = loaded.get()
        for back in lang.loop(pipeline.stages, unroll=1):
            pipeline.wait_released(end - pipeline.stages + back)


def _consume(
    sA: Tensor,
    sB: Tensor,
    pipeline: lang.TmaPipeline,
    tiles: Iterator[Work],
    config: HopperConfig,
    warp: Int,
    writer: ResultWriter,
    epilogue: Epilogue,
) -> None:
    a_type, b_type = ("tfloat32" if X.dtype == dtypes.float32 else X.dtype.name for X in (sA, sB))
    mma = TiledMMA(wgmma_atom(config.tile[1], a_type, b_type), (config.warpgroups, 1, 1))
    warpgroup = mma.get_slice(warp // 4 * 128)
    tA, tB = warpgroup.partition_A(sA), warpgroup.partition_B(sB)
    promote = sA.dtype in dtypes.FLOAT8S
    peer = lang.thread_idx.x % 128

    def release(step: Int, condition: Any = True) -> None:
        with lang.when((peer < prod(config.cluster)) & condition):
            pipeline.release(step, peer)

    def multiply(acc: Tensor, step: Int, k: Int) -> None:
        stage = pipeline.wait(step)
        lang.wgmma_fence()
        lang.mma(mma, acc, tA[None, None, None, stage], tB[None, None, None, stage], accumulate=k > 0)
        lang.wgmma_commit()
        lang.wgmma_wait(1)
        release(step - 1, k > 0)

    def multiply_and_promote(acc: Tensor, step: Int, k: Int) -> None:
        """fp8 tensor cores keep about 14 bits of a sum, so each stage's sum is added in float32 outside them."""
        stage = pipeline.wait(step)
        partial = lang.mma_fragment(mma, "C", (64 * config.warpgroups, config.tile[1]))
        for m in range(size(acc, 1)):
            rows = local_tile(tA[None, None, None, stage], (size(tA, 0), 1, size(tA, 2)), (0, m, 0))
            lang.wgmma_fence()
            lang.mma(mma, partial, rows, tB[None, None, None, stage], accumulate=False)
            lang.wgmma_commit()
            lang.wgmma_wait(0)
            if m == size(acc, 1) - 1:
                release(step)
            acc[None, m, 0] = acc[None, m, 0] + partial[None, 0, 0]

    advance = multiply_and_promote if promote else multiply
    writer.start(warp)
    lang.wait_for_earlier_grids()
    used = lang.variable()
    for work in tiles:
        acc = lang.mma_fragment(mma, "C", config.tile)
        if promote:
            acc.fill(0)
        start = used.advance(work.steps)
        # The last tile's results leave first; their registers then take the operands of this tile's epilogue.
        early = writer.delay if epilogue.operands else work.steps
        for k in lang.loop(early, unroll=1):
            advance(acc, start + k, k)
            writer.catch_up(k, start > 0)
        fetched = writer.prefetch(epilogue, (work.m, work.n, work.result), 0 if promote else config.free_registers)
        if epilogue.operands:
            for k in lang.loop(early, work.steps, unroll=1):
                advance(acc, start + k, k)
        if not promote:
            lang.wgmma_wait(0)
            release(start + work.steps - 1)
        writer.write(acc, fetched, (work.m, work.n, work.result))
    writer.finish()
