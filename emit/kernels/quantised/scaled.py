"""Block-scaled fp8 in `emit.gemm`: its kernels, and the choice between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import TypeVar

import pycute
from emit import dtypes, lang
from emit.kernels.gemm.hopper import choice
from emit.kernels.gemm.hopper import plan as hopper
from emit.kernels.gemm.hopper.kernel import ORDER, warm
from emit.kernels.gemm.portable.derivation import Derivation
from emit.kernels.gemm.portable.mainloops import MAINLOOPS
from emit.kernels.gemm.problem import Problem
from emit.kernels.grouped.config import MixedConfig
from emit.kernels.quantised.block_scales import BLOCK, ScaledMultiply
from emit.kernels.quantised.portable import ScaledProduct, Scales, scaled_design, store_tile
from emit.kernels.quantised.scales import WORTH_REPACKING, scales_for_tma, tma_reads_scales
from emit.lang import Tensor
from emit.ops import Builder, kernel
from emit.parts import Epilogue, MixedRing, TileSchedule, TileStore, TmaLoader, for_tma, split_sums
from pycute import ceil_div, local_tile

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)


@kernel
def scaled_gemm(
    A: Tensor, B: Tensor, D: Tensor, scales: Scales, epilogue: Epilogue, schedule: TileSchedule, *, config: MixedConfig
) -> None:
    """D[m, n, l] = epilogue(sum over k of A[m, k, l] * B[n, k, l], each times its block's scale)."""
    roles, tile = config.roles, config.tile
    loaders = [TmaLoader(x, (tile[i], BLOCK), config.cluster, 1 - i) for i, x in enumerate((A, B))]
    extras = [config.scale_loader(x, mode) for mode, x in enumerate(scales) if x]
    assert config.stages is not None
    ring = MixedRing(loaders, config.stages, roles, extras=extras, team=32)
    lang.publish_mbarriers()
    plan = ceil_div(A.shape[1], BLOCK), config.block_order or ORDER, config.cluster

    with ring.producer():
        for job in schedule.jobs(*plan):
            # TMA fills rows past the end slowly, so a tile that only completes a cluster loads its neighbour's instead.
            at = [lang.let(lang.minimum(job[i], ceil_div(x.shape[0], tile[i]) - 1), 0) for i, x in enumerate((A, B))]
            batch = lang.let(job.batch)
            with lang.when(job.is_first):
                chosen = lang.thread_idx.x % 128 == 0 if config.copiers else True
                warm(loaders, ring, job._replace(m=at[0], n=at[1], batch=batch), chosen)
                lang.wait_for_earlier_grids()
                lang.release_later_grids()
            for k in lang.loop(job.first, job.first + job.steps, unroll=1):
                of_scales = ((tile[x.mode] * at[x.mode], k, batch) for x in extras)
                ring.load((at[0], k, batch), (at[1], k, batch), *of_scales)

    with roles.consumer() as me:
        product, store = ScaledMultiply(ring, me), TileStore(D, tile, me, slots=config.slots)
        for job in schedule.jobs(*plan):
            place = store.locate((job.m, job.n, job.result))
            store.write(product.sum(job.steps), place, epilogue)
        store.finish()


@kernel
def portable_scaled_gemm(
    A: Tensor, B: Tensor, D: Tensor, scales: Scales, epilogue: Epilogue, schedule: TileSchedule, *, design: Derivation
) -> None:
    """The same product by mma.sync. Each block makes one tile."""
    core = design.core
    job = schedule.job(lang.block_idx.x, ceil_div(A.shape[1], BLOCK), core.block_order)
    m, n, result = lang.let(job.m, 0), lang.let(job.n, 0), lang.let(job.result)

    def tile_of(x: _Tensor) -> _Tensor:
        tile: _Tensor = local_tile(x[None, None, result], core.tile[:2], (m, n))
        return tile

    job = job._replace(m=m, n=n, batch=lang.let(job.batch))
    product = ScaledProduct(design, A, B, job, scales, (core.tile[0] * m, core.tile[1] * n))
    lang.release_later_grids()
    lang.wait_for_earlier_grids()
    MAINLOOPS[core.mainloop](product)
    store_tile(design, product.totals, D, epilogue, tile_of)


def plan_scaled(builder: Builder, problem: Problem, scales: Scales) -> None:
    """The scales' arrays are (rows, steps, batches), for the rows of `problem.a` and of `problem.b`."""
    if not hopper.serves(problem, builder.target):
        design = scaled_design(problem.a, problem.b, builder.target)
        schedule, builder.config = TileSchedule.of(problem.d.shape, design.core.tile[:2]), design.core
        arguments = problem.a, problem.b, problem.d, scales, problem.epilogue, schedule
        sizes = {"grid": int(schedule.job_count), "block": design.mma.threads}
        builder.launch(portable_scaled_gemm, *arguments, **sizes, design=design)
        return
    problem = problem.map_operands(lambda operand: for_tma(builder, operand))
    config = builder.choose(lambda: choice.varied(configs(problem, builder, scales)))
    if config.splits == 1:
        _launch(builder, problem, scales, config)
    else:
        with split_sums(builder, problem.d, problem.epilogue, config.splits, dtypes.float32) as partials:
            _launch(builder, problem._replace(d=partials, epilogue=Epilogue()), scales, config)


def configs(problem: Problem, builder: Builder, scales: Scales) -> Iterator[MixedConfig]:
    """The plain fp8 product's, the likeliest first, apart from large clusters and those with no room for scales."""
    by_row = [each for each in scales if each and each.every == 1]
    worth_it = prod(problem.sizes) >= WORTH_REPACKING
    for _, plain in choice.ranked(problem, builder):
        of_columns = scales[not plain.swap]
        # A thread holds sums of a quarter of the columns, and may need a scale for each.
        needed = plain.tile[1] // 2 + (plain.tile[1] // 4 if of_columns and of_columns.every == 1 else 0)
        config = MixedConfig(
            plain.tile, plain.warpgroups, plain.cluster, splits=plain.splits, swap=plain.swap, slots=plain.slots
        )
        by_tma = plain.tile[0] * plain.tile[1] > 128 * 128 and all(worth_it or tma_reads_scales(x) for x in by_row)
        config = replace(config, stages=plain.stages, copiers=0 if by_tma else config.roles.producers)
        if plain.depth == 1 and plain.blocks <= 2 and config.free_registers + 8 >= needed:
            yield config


def _launch(builder: Builder, problem: Problem, scales: Scales, config: MixedConfig) -> None:
    if not config.copiers:
        scales = scales_for_tma(builder, scales[0]), scales_for_tma(builder, scales[1])
    if config.swap:
        problem, scales = problem.transposed(), scales[::-1]
    schedule = TileSchedule.of(problem.d.shape, config.tile, config.cluster, config.splits)
    config = replace(config, splits=1, swap=False).with_scales(scales).filling(builder.target.shared_bytes)
    arguments = problem.a, problem.b, problem.d, scales, problem.epilogue, schedule
    builder.launch(scaled_gemm, *arguments, **config.sizes(builder, int(schedule.job_count)), config=config)
