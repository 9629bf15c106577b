"""Picks the Hopper GEMM's configuration: the one that a model of the card expects to be fastest.

The model's form follows the hardware. Its constants are a least-squares fit to timings on an H100 SXM, which
`examples/benchmarks/choice.py` checks on any shape.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from math import gcd, sqrt
from typing import NamedTuple

from emit import dtypes
from emit.kernels.hopper_config import TILE_K_BYTES, HopperConfig
from emit.kernels.problem import Problem
from emit.target import as_target

# The tiles' columns, by rows and consumer warpgroups.
_TILES = {
    (64, 1): (8, *range(16, 129, 16), 256),
    (128, 2): (8, *range(16, 257, 16)),
    (192, 3): (96, 128, 144, 160, 192),
    (256, 2): (96, 112, 128),
}
_SHARED_BYTES = as_target("sm_90a").shared_bytes
_HALF_SHARED_BYTES = 113 * 1024  # leaves room on the SM for a block of the next kernel, and the 1 KiB that each costs


class _Side(NamedTuple):
    """An operand, as the kernel will load it."""

    extent: int
    k_major: bool
    pitch: int  # bytes


class _Work(NamedTuple):
    sides: tuple[_Side, _Side]
    k_tiles: int
    batches: int
    input_bytes: int
    result_itemsize: int


def choose(problem: Problem, sms: int) -> HopperConfig:
    _, config, splits = min(_scored(problem, sms), key=lambda scored: scored[0])
    return replace(config, splits=splits)


def candidates(problem: Problem, sms: int) -> list[HopperConfig]:
    """The configurations worth trying, the likeliest first."""
    ranked = sorted(_scored(problem, sms), key=lambda scored: scored[0])
    return [replace(config, splits=splits) for _, config, splits in ranked]


def _scored(problem: Problem, sms: int) -> Iterator[tuple[float, HopperConfig, int]]:
    m, n, k, batches = problem.sizes
    itemsize, terms = problem.a.itemsize, len(problem.negated)
    k_tiles = -(-k * itemsize // TILE_K_BYTES)
    a, b = (_Side(x.shape[0], x.strides[1] == 1, max(x.strides[:2]) * itemsize) for x in (problem.a, problem.b))
    upright = problem.d.strides[0] == 1 and problem.d.strides[1] != 1  # the swap that keeps results' rows contiguous
    for swap in (upright, not upright):
        sides = (b, a) if swap else (a, b)
        rows, columns = sides[0].extent, sides[1].extent
        # wgmma has 64 rows but as few as 8 columns, so a short side belongs along N, and only that is worth a swap.
        if (swap != upright and columns > 128) or (rows <= 32 and columns >= 64):
            continue
        work = _Work(sides, terms * k_tiles, batches, terms * (m + n) * k * batches * itemsize, problem.d.itemsize)
        for config in family(problem.a.dtype, swap, swap == upright):
            (tile_m, tile_n), (cm, cn) = config.tile, config.cluster
            # Blocks that overhang a short side run slower than their neighbours, and then share less in L2.
            if (rows <= 256 and -rows % tile_m > -rows % 64) or (
                columns <= 256 and -columns % tile_n >= 16 << (columns > 128)
            ):
                continue
            if tile_n < min(32, columns) or (not sides[1].k_major and tile_n % 32 and tile_n < columns):
                continue
            if tile_m * (cm - 1) >= rows or tile_n * (cn - 1) >= columns or cm * cn > sms:
                continue
            blocks = -(-rows // (tile_m * cm)) * cm * -(-columns // (tile_n * cn)) * cn * batches
            yield _microseconds(work, config, 1, blocks, sms), config, 1
            if (most := min(sms // blocks, k_tiles // 4)) > 1:
                splits = -(-k_tiles // -(-k_tiles // most))
                yield _microseconds(work, config, splits, blocks * splits, sms), config, splits


@functools.cache
def family(dtype: dtypes.DType, swap: bool, staged: bool) -> list[HopperConfig]:
    """Every configuration that the model chooses among, splits aside. `staged`: results pass through shared memory."""
    found = []
    promoted = dtype in dtypes.FLOAT8S
    shapes = [(rows, columns, warpgroups) for (rows, warpgroups), widths in _TILES.items() for columns in widths]
    for (rows, columns, warpgroups), cluster, depth in itertools.product(shapes, ((1, 1), (2, 1), (1, 2)), (1, 2)):
        slots = 2 if staged and columns > 8 else 0
        config = HopperConfig((rows, columns), warpgroups, cluster, depth=depth, swap=swap, slots=slots)
        if columns % (8 * cluster[0]) or (promoted and (config.free_registers < columns // 2 or depth > 1)):
            continue
        lean = replace(config, slots=min(1, slots))
        stages, lean_stages = config.most_stages(_SHARED_BYTES), lean.most_stages(_SHARED_BYTES)
        if depth == 1 or (rows + columns <= 192 and stages >= 4):
            found.append(replace(config, stages=stages))
        if depth == 1 and stages < lean_stages <= 6:
            found.append(replace(lean, stages=lean_stages))
        if not config.shares_registers and (stages := lean.most_stages(_HALF_SHARED_BYTES)) >= 4:
            found.append(replace(lean, stages=stages))
    return found


def _microseconds(work: _Work, config: HopperConfig, splits: int, blocks: int, sms: int) -> float:
    (tile_m, tile_n), (cm, cn), stages = config.tile, config.cluster, config.stages or 2
    waves, busy, clustered = -(-blocks // sms), min(1, blocks / sms), cm * cn > 1
    rows, columns = work.sides[0].extent, work.sides[1].extent

    # TMA's cost is in rows of a box. Those that straddle a cache line, or lie outside the tensor, cost more.
    loading, outside, rereads = 0.49 * (tile_m + tile_n), 0.0, 0.0
    for side, tile, sharers, others in (
        (work.sides[0], tile_m, cn, -(-columns // (tile_n * cn))),
        (work.sides[1], tile_n, cm, -(-rows // (tile_m * cm))),
    ):
        width = 128 if side.k_major else gcd(128, 2 * tile)
        aligned, overhang = gcd(side.pitch, width), -side.extent % tile
        straddling = 0 if aligned == width else 0.77 if aligned >= 32 else 1.15
        loading += tile * 128 / width / sharers * (0.42 + (0.41 + straddling) * busy)
        loading += 0.67 * min(overhang, tile / sharers) / waves
        outside += 3.5 * busy * overhang / -(-side.extent // tile) / sharers
        rereads += side.extent / (rows + columns) * (min(others, 4) - 1)

    # Nanoseconds for a step along K: whichever unit is slowest, and a little more when another is close behind.
    tensor_cores = (
        tile_m * tile_n / 32 * (0.49 + 0.013 * busy) * (1 + 0.2 / config.depth**1.5 if config.warpgroups == 1 else 1)
    )
    shared_memory = 0.43 * (tile_m / 16 * (16 + tile_n / 4) + tile_m + tile_n)
    steps = -(-work.k_tiles // (splits * config.depth)) * config.depth
    from_dram = min(1, work.input_bytes / (blocks * steps * (tile_m / cn + tile_n / cm) * TILE_K_BYTES))
    latency, issue = (
        (600.0 + 400.0 * from_dram * busy) / (stages - 1.9) / config.depth,
        (148.0 if clustered else 114.0) / config.depth**0.7,
    )
    step = _norm(7.6, tensor_cores, shared_memory, loading, outside, latency, issue) * (1.03 if cn > 1 else 1)

    itemsize = work.result_itemsize if splits == 1 else 4
    result_bytes = rows * columns * work.batches * itemsize * splits
    passes = waves - 0.13 * (waves - max(1, blocks / sms))  # A thin last wave runs at a higher clock.
    computing = (
        passes * steps * step / 1000 + (0.4 + 0.1 * (config.slots == 1)) * (waves - 1) + 0.1 * (config.depth - 1)
    )
    streaming = (work.input_bytes + 0.75 * result_bytes * (waves - 1) / waves) / 3.04e6 * (1 + 0.09 * rereads)
    last_store = min(tile_m, rows) * min(tile_n, columns) * itemsize / 32700.0 * (2.4, 1.2, 1.0)[config.slots]
    total = 1.5 + 0.06 * clustered + _norm(3.8, computing, streaming) + last_store + result_bytes / waves / 9.4e6
    if stages * config.stage_bytes > _HALF_SHARED_BYTES:  # Its blocks cannot start until those before them have gone.
        total += 0.53 * max(0, 2 * busy - 1) + 0.78 * min(1, streaming / 10) * sqrt(busy)
    return total + (1.04 + result_bytes / 2.5e6 if splits > 1 else 0)


def _norm(power: float, *times: float) -> float:
    return float(sum([time**power for time in times]) ** (1 / power))
