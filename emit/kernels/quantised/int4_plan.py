"""Picks the kernel and its configuration for a product with int4 weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from emit import dtypes
from emit.kernels.gemm.problem import Problem
from emit.kernels.quantised import int4_portable
from emit.kernels.quantised.cluster_sum import ClusterSum
from emit.kernels.quantised.int4_config import Int4Config
from emit.kernels.quantised.int4_hopper import STORE_SLOTS, int4_few_rows, int4_many_rows
from emit.kernels.quantised.packing import DEPTH, Packed
from emit.kernels.quantised.scattered_groups import sorted_columns
from emit.ops import MAX_CLUSTER, Builder, View
from emit.parts import Epilogue, TileSchedule, TileStore, for_tma, split_sums
from pycute import ceil_div, round_up

# Roughly what an H100's SM takes, in nanoseconds; calibration/int4.py sets them beside timings.
# For a step of 128 along K:
_CONVERTING = {"few": 2.2, "some": 3.0, "many": 3.0}  # a column
_MULTIPLYING = 0.037  # a column by a row
_LOADING = 0.9  # a row
_ISSUING = 105  # the step's loads, which bounds a narrow tile
# For a tile:
_ENDING = 2500
_STORING, _SENDING = 0.1, 0.12  # a sum, in a block that is not persistent; and to another block of a cluster

# Bytes of weights that an SM asks for at a time. Asking for all that fits is up to a tenth slower. The wait that
# keeps to this would hold back the many small loads of a tile with fewer columns.
_IN_FLIGHT, _LEAST_PACED = 42 * 1024, 96
_MOST_SUMS = 128 * 128  # in a tile that is added up in the idle stages


def plan_int4(builder: Builder, problem: Problem, weights: Packed, order: View | None) -> None:
    """`problem.b` has the shape of the weights, and nothing else of them. `order` is that of their sorted rows."""
    if builder.target.sm < 80:
        raise ValueError(f"products with an Int4Matrix need sm_80 or later, but the target is {builder.target}")
    x = for_tma(builder, problem.a, transposed=False) if order is None else sorted_columns(builder, problem.a, order)
    transposed = problem.transposed()
    d, epilogue = transposed.d, transposed.epilogue
    if not builder.target.supports("sm_90a"):
        return _plan_portable(builder, x, weights, d, epilogue)
    # Three warpgroups have few registers each, and a function of a tall tile's sums would spill.
    most_rows = 48 if epilogue.function else 256
    config = builder.choose(
        lambda: (x for x in configs(problem.sizes, weights, builder) if x.warpgroups < 3 or x.tile[1] <= most_rows)
    )
    config, sizes = replace(config, stages=_stages(config, weights, builder)), {"block": config.roles.threads}
    if config.kernel == "many":
        schedule = TileSchedule.of(d.shape, config.tile)
        sizes["grid"] = min(builder.sms, int(schedule.job_count))
        return builder.launch(int4_many_rows, x, weights, d, epilogue, schedule, **sizes, config=config)
    sizes |= {"grid": prod(map(ceil_div, d.shape, (*config.tile, 1))) * config.splits, "cluster": config.splits}
    return builder.launch(int4_few_rows, x, weights, d, epilogue, **sizes, config=config)


def _stages(config: Int4Config, weights: Packed, builder: Builder) -> int:
    """As many as fit. That also keeps two blocks from taking one SM while another has none."""
    room, barriers = builder.target.shared_bytes - 1024, 16
    if config.kernel == "many":
        room -= TileStore.nbytes(config.warpgroups, STORE_SLOTS)
    elif config.splits > 1:
        room -= ClusterSum.nbytes(config.tile, config.splits)
    each = weights.stage_bytes(config.tile[0], config.depth) + 2 * config.tile[1] * config.depth + barriers
    return min(config.stages or 32, room // each) // config.slices * config.slices


def configs(sizes: tuple[int, int, int, int], weights: Packed, builder: Builder) -> list[Int4Config]:
    """The configurations for M, N, K and a number of batches, from the one whose busiest SM should end soonest."""
    m, _, k, batches = sizes
    steps = int(ceil_div(k, DEPTH))

    def suits(config: Int4Config) -> bool:
        fits = config.splits <= builder.sms and builder.resident_clusters(config.splits) > 0
        turns = config.slices if config.kernel == "some" else 1  # wgmma's first step is what clears its sums.
        return fits and config.splits * turns <= steps and _stages(config, weights, builder) >= max(2, config.slices)

    def refined(config: Int4Config) -> Int4Config:
        (columns, rows), deep = config.tile, replace(config, depth=2 * DEPTH)
        is_long = steps >= 16 * config.splits * config.slices
        if config.kernel == "some" and is_long and _stages(deep, weights, builder) >= 4:
            config = deep  # wgmma's pipeline drains a little at each stage.
        if config.kernel == "few" and columns == 64 and steps >= 32 * config.splits:
            config = replace(deep, slices=4)  # Half as many loads leave the producer time to pace them.
        if config.kernel == "few" and columns * config.depth >= _LEAST_PACED * DEPTH:
            config = replace(config, in_flight=round(_IN_FLIGHT / (columns * config.depth // 2)))
        return replace(config, policy="evict_first") if m <= rows and batches == 1 else config  # Each is read once.

    ranked = sorted(filter(suits, _family(m)), key=lambda config: nanoseconds(config, sizes, builder))
    return list(map(refined, ranked))


def nanoseconds(config: Int4Config, sizes: tuple[int, int, int, int], builder: Builder) -> float:
    """How long the busiest SM should take, if memory kept up with it."""
    (m, n, k, batches), (columns, rows) = sizes, config.tile
    waves = ceil_div(ceil_div(n, columns) * ceil_div(m, rows) * batches, builder.resident_clusters(config.splits))
    step = max(_ISSUING, columns * max(_CONVERTING[config.kernel], _MULTIPLYING * rows) + _LOADING * rows)
    ending = _ENDING + columns * rows * (_STORING * (config.kernel != "many") + _SENDING * (config.splits > 1))
    return float(waves * (round_up(ceil_div(k, DEPTH * config.splits), config.slices) * step + ending))


def _family(m: int) -> Iterator[Int4Config]:
    if m > 64:
        yield from (Int4Config("many", tile) for tile in ((256, 128), (128, 256), (128, 192), (128, 128), (256, 96)))
    for splits in (1, 2, 3, 4, MAX_CLUSTER):
        if m <= 16:
            for columns in (*range(32, 129, 16), *range(160, 257, 32)):
                yield Int4Config("few", (columns, int(round_up(m, 8))), 2, 8 if columns <= 128 else 4, splits)
            continue
        for rows in {int(round_up(ceil_div(m, ceil_div(m, most)), 16)) for most in (64, 128)}:
            for columns, warpgroups, slices in ((64, 2, 2), (128, 2, 1), (192, 3, 1), (256, 2, 1)):
                if columns * rows <= _MOST_SUMS:
                    yield Int4Config("some", (columns, rows), warpgroups, slices, splits)


def _plan_portable(builder: Builder, x: View, weights: Packed, d: View, epilogue: Epilogue) -> None:
    n, m, batches = d.shape
    tile = (64 if m <= 16 else 128), next((rows for rows in (8, 16) if m <= rows), 32)
    tiles = ceil_div(n, tile[0]) * ceil_div(m, tile[1]) * batches
    splits = max(1, min(4 * builder.sms // tiles, x.shape[1] // (4 * DEPTH)))
    builder.config = tile, splits

    def launch(d: View, epilogue: Epilogue) -> None:
        schedule = TileSchedule.of(d.shape, tile, splits=splits)
        sizes = {"grid": int(schedule.job_count), "block": int4_portable.THREADS}
        builder.launch(int4_portable.int4_gemm, x, weights, d, epilogue, schedule, **sizes, tile=tile)

    if splits == 1:
        return launch(d, epilogue)
    upright = d.permute(1, 0, 2), epilogue.map(lambda operand: operand.permute(1, 0, 2))
    with split_sums(builder, *upright, splits, dtypes.float32) as partials:
        launch(partials.permute(1, 0, 2), Epilogue())
