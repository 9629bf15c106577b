"""Products with int4 weights on Hopper. Each computes the transpose, D[n, m, l], from activations X[m, k, l]."""

from __future__ import annotations

from math import gcd
from typing import TypeVar

import pycute
from emit import dtypes, lang
from emit.kernels.gemm.hopper.kernel import FUNCTION_REGISTERS, ORDER
from emit.kernels.quantised.cluster_sum import ClusterSum
from emit.kernels.quantised.int4_config import Int4Config
from emit.kernels.quantised.int4_steps import Int4Ring, WarpgroupMultiply, WarpMultiply
from emit.kernels.quantised.packing import COLUMNS, Packed
from emit.lang import Tensor
from emit.ops import kernel
from emit.parts import Epilogue, TileSchedule, TileStore
from pycute import Layout, TiledCopy, ceil_div, copy_atom, idx2crd, local_tile

STORE_SLOTS = 2
_BUSY_REGISTERS = 88  # of a consumer in `int4_many_rows`, beside its sums: two chunks of weights, and addresses

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)


@kernel
def int4_many_rows(
    X: Tensor, weights: Packed, D: Tensor, epilogue: Epilogue, schedule: TileSchedule, *, config: Int4Config
) -> None:
    """Persistent blocks, as in the plain product."""
    ring, steps = Int4Ring(X, weights, config), ceil_div(X.shape[1], config.depth)
    lang.publish_mbarriers()

    with ring.producer():
        lang.wait_for_earlier_grids()
        lang.release_later_grids()
        for job in schedule.jobs(steps, ORDER):
            column, m, batch = lang.let(job.m, 0), lang.let(job.n, 0), lang.let(job.batch)
            for k in lang.loop(steps, unroll=1):
                ring.load_step(column, m, k, batch)

    with config.roles.consumer() as me:
        product, spare = WarpgroupMultiply(ring, me), config.roles.registers - config.sums - _BUSY_REGISTERS
        spare -= FUNCTION_REGISTERS * (epilogue.function is not None)
        store = TileStore(D, config.tile, me, slots=STORE_SLOTS, spare=spare)
        for job in schedule.jobs(steps, ORDER):
            sums = product.start()
            for k in store.catching_up(steps):
                product.add(sums, ring.wait(), k > 0)
            place = store.locate((job.m, job.n, job.result))
            for _ in lang.loop(store.early_steps, steps, unroll=1):
                product.add(sums, ring.wait(), True)
            product.finish()
            store.write(sums, place, epilogue)
        store.finish()


@kernel
def int4_few_rows(X: Tensor, weights: Packed, D: Tensor, epilogue: Epilogue, *, config: Int4Config) -> None:
    """A cluster makes one tile. Its blocks split K, so that every SM has weights to read, and so do their slices."""
    ring, splits, rank = Int4Ring(X, weights, config), lang.cluster_blocks(), lang.cluster_rank()
    (columns, rows), threads = config.tile, 128 * config.warpgroups
    storers = _storers(config)
    cluster_sum = ClusterSum(columns * rows // storers.threads, storers.threads // 32) if splits > 1 else None
    tiles = ceil_div(D.shape[1], rows), ceil_div(D.shape[0], columns), D.shape[2]
    m, column, batch = (lang.let(x) for x in idx2crd(lang.block_idx.x // splits, tiles))
    whole = lang.let(ceil_div(X.shape[1], config.depth), hi=2**23)
    first = lang.let(whole * rank // splits)
    steps = lang.let(whole * (rank + 1) // splits - first, 1, 2**23)
    lang.release_later_grids()
    lang.publish_mbarriers()

    with ring.producer():
        lang.comment("The kernel before may still be running, but L2 is coherent, so it can be warmed already.")
        for k in lang.loop(lang.minimum(steps, config.warmed // config.depth), unroll=1):
            ring.prefetch(column, first + k)
        lang.wait_for_earlier_grids()
        for k in lang.loop(steps, unroll=1):
            if config.in_flight:
                with lang.when(k >= config.in_flight):
                    ring.wait(lang.maximum(k - config.in_flight, 0))
            ring.load_step(column, m, first + k, batch)

    with config.roles.consumer() as me:
        warps = 4 * config.warpgroups // config.slices
        mine, thread = me.warp // warps, me.thread % (32 * warps)
        if config.kernel == "few":
            by_warps = WarpMultiply(weights, ring.packed_tiles, ring.tiles[1], warps, thread)
            mma, sums = by_warps.mma, by_warps.start()
            for k in lang.loop(mine, steps, config.slices, unroll=1):
                by_warps.add(sums, stage := ring.wait(k))
                ring.release_stage(stage)
        else:
            product = WarpgroupMultiply(ring, me)
            mma, sums = product.mma, product.start()
            for k in lang.loop(mine, steps, config.slices, unroll=1):
                product.add(sums, ring.wait(k), k > mine)
            product.finish()

        lang.comment("The slices' sums meet in the idle stages, from where whole runs of a row can be stored.")
        partial = lang.shared(dtypes.float32, slice_sums(config), reuse=ring.tiles[0], name="partial")
        lang.barrier_sync(1, threads)
        lang.copy(sums, mma.get_slice(thread).partition_C(partial[None, None, mine]))
        lang.barrier_sync(1, threads)

        part = storers.get_slice(me.thread % storers.threads).partition_S

        def partition(x: _Tensor) -> _Tensor:
            found: _Tensor = part(local_tile(x[None, None, batch], config.tile, (column, m)))
            return found

        with lang.when(me.thread < storers.threads):
            earliest, *others = (part(partial[None, None, i]).load() for i in range(config.slices))
            total = sum(others, earliest)
            if cluster_sum is None:
                epilogue.store(total, D, partition)
            else:
                with cluster_sum.gathering(total, me.warp % (storers.threads // 32)):
                    epilogue.store(total, D, partition)


def slice_sums(config: Int4Config) -> Layout:
    """(column, row, slice). The padding spreads an MMA's fragment over all the banks."""
    (columns, rows), pitch = config.tile, config.tile[0] + 4
    return Layout((columns, rows, config.slices), (1, pitch, pitch * rows))


def _storers(config: Int4Config) -> TiledCopy:
    """16 threads side by side along each row, each with as many neighbours as the tile's width allows."""
    threads = Layout((COLUMNS, gcd(config.tile[1], 128 * config.warpgroups // COLUMNS)))
    atom, vector = copy_atom("UniversalCopy<uint32_t>", 32), gcd(4, config.tile[0] // COLUMNS)
    return pycute.make_tiled_copy(atom, threads, Layout((vector, 1)))
