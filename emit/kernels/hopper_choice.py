"""Picks the Hopper GEMM's configuration: the one that a model of the card expects to be fastest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import prod

from emit import dtypes
from emit.kernels.hopper_config import TILE_K_BYTES, HopperConfig
from emit.kernels.problem import Problem
from pycute import ceil_div

# (rows, warpgroups, columns)
_TILES = [
    *((64, 1, columns) for columns in (8, 16, 32, 48, 64, 96, 112, 128, 192, 256)),
    *((128, 2, columns) for columns in (8, 16, 32, *range(48, 257, 16))),
    *((192, 3, columns) for columns in range(96, 193, 16)),
    *((256, 2, columns) for columns in range(64, 129, 16)),
]
_CLUSTERS = ((1, 1), (2, 1), (1, 2))


def choose(problem: Problem, sms: int) -> HopperConfig:
    return candidates(problem, sms)[0]


def candidates(problem: Problem, sms: int) -> list[HopperConfig]:
    """The configurations worth trying, the likeliest first."""
    return sorted(_configs(problem, sms), key=lambda config: predict(problem, config, sms))


def _configs(problem: Problem, sms: int) -> Iterator[HopperConfig]:
    m, n, k, batches = problem.sizes
    k_tiles = ceil_div(k * problem.a.itemsize, TILE_K_BYTES)
    natural = problem.d.strides[0] == 1 and problem.d.strides[1] != 1
    for swap in (natural, not natural):
        rows, columns = (n, m) if swap else (m, n)
        if swap != natural and columns > 128:
            continue
        for (tile_m, warpgroups, tile_n), cluster in itertools.product(_TILES, _CLUSTERS):
            if tile_m - 64 >= rows or tile_n >= max(2 * columns, 9) or tile_n % (8 * cluster[0]):
                continue
            tiles = ceil_div(rows, tile_m), ceil_div(columns, tile_n)
            if tiles[0] < cluster[0] or tiles[1] < cluster[1] or prod(cluster) > sms:
                continue
            config = HopperConfig((tile_m, tile_n), warpgroups, cluster, swap=swap)
            if problem.a.dtype in dtypes.FLOAT8S and config.free_registers < tile_n // 2:
                continue
            yield config
            blocks = prod(ceil_div(t, c) * c for t, c in zip(tiles, cluster, strict=True)) * batches
            splits = min(sms // blocks, k_tiles // 4)
            if splits > 1:
                yield HopperConfig(config.tile, warpgroups, cluster, splits=splits, swap=swap)


def predict(problem: Problem, config: HopperConfig, sms: int) -> float:
    """Microseconds."""
    m, n, k, batches = problem.sizes
    rows, columns = (n, m) if config.swap else (m, n)
    (tile_m, tile_n), (cm, cn) = config.tile, config.cluster
    blocks = ceil_div(rows, tile_m * cm) * cm * ceil_div(columns, tile_n * cn) * cn * batches * config.splits
    waves = ceil_div(blocks, sms)
    steps = ceil_div(ceil_div(k * problem.a.itemsize, TILE_K_BYTES), config.splits)
    tensor = tile_m * tile_n / 32
    shared = tile_m / 16 * (16 + tile_n / 4) * 0.8
    loaded = (min(tile_m, rows) / cn + min(tile_n, columns) / cm) * 128
    l2 = loaded / min(56, 4500 / min(blocks, sms))
    outside = 7 * (max(0, tile_m - rows) + max(0, tile_n - columns))
    step = (tensor**4 + shared**4 + (l2 + outside) ** 4 + 100**4) ** 0.25
    compute = waves * (steps * step + 300) / 1700
    memory = (m + n) * k * batches * problem.a.itemsize / 2.9e6
    out = min(blocks, sms) * min(tile_m, rows) * min(tile_n, columns) * (4 if config.splits > 1 else 2) / 3e6
    return 2 + (compute**6 + memory**6) ** (1 / 6) + out + (1.5 + out if config.splits > 1 else 0)
