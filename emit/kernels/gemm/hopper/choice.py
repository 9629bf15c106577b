"""Picks the Hopper GEMM's configuration: the one of a bounded family that the model expects to be fastest."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from emit.dtypes import DType
from emit.kernels.gemm import fitted
from emit.kernels.gemm.hopper import corrections, tf32x3
from emit.kernels.gemm.hopper.config import HALF_SHARED_BYTES, TILE_K_BYTES, HopperConfig
from emit.kernels.gemm.hopper.kernel import FUNCTION_REGISTERS
from emit.kernels.gemm.hopper.model import Constants, Launches, microseconds, traits
from emit.kernels.gemm.hopper.plan import MULTIPLIES, depths
from emit.kernels.gemm.problem import Problem
from emit.ops import Builder, View, as_target
from emit.parts import Multiply

# The tiles' columns, by rows and consumer warpgroups.
_TILES = {
    (64, 1): (*range(8, 129, 8), *range(144, 193, 16)),
    (128, 2): (*range(8, 129, 8), *range(144, 257, 16)),
    (192, 3): (64, 96, 128, 160, 192),
    (256, 2): (96, 128, 160, 192),
}
_PAIRS = ((1, 1), (2, 1), (1, 2))
# Larger clusters cannot span the card's groups of SMs and leave some idle, so they serve only tiles that wait for L2.
_LARGE_CLUSTERS = ((2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
_SMALL_TILE, _MIDDLING_TILE = 208, 320  # rows and columns together
_SHARED_BYTES = as_target("sm_90a").shared_bytes
_TRUSTED = 8  # of the model's favourites, which tuning tries however alike they are
_CORRECTED, _NEAR = 160, 1.35  # Only so many, within this factor of the fastest, are like those that were timed.
_MARGIN = 0.01  # by which a launch must be faster to make up for each drawback
_LEAST_SPLIT = 4  # rows of 128 bytes along K
CLUSTER_KS = (2, 3, 4, 8)

_Config = TypeVar("_Config", bound=HopperConfig)


def choose(problem: Problem, builder: Builder) -> HopperConfig:
    return next(candidates(problem, builder))


def candidates(problem: Problem, builder: Builder) -> Iterator[HopperConfig]:
    """The configurations worth trying, the likeliest first."""
    return varied(config for _, config in ranked(problem, builder, cluster_ks=CLUSTER_KS))


def varied(configs: Iterable[_Config]) -> Iterator[_Config]:
    """Where the model is wrong, it is wrong about a whole kind, so each kind gets a turn before any has a second."""
    seen: Counter[object] = Counter()
    turns = {}
    for rank, config in enumerate(configs):
        kind = config.tile, config.swap, config.splits > 1, config.cluster_k, config.blocks
        if rank < _TRUSTED:
            yield config
        else:
            turns[config] = seen[kind]
        seen[kind] += 1
    yield from sorted(turns, key=turns.__getitem__)


def family(dtype: DType, math: str | None = None) -> list[HopperConfig]:
    """Every configuration that the model chooses among for these inputs, apart from swaps and splits."""
    return _family(MULTIPLIES[dtype, math], dtype.kind in "iu")  # type: ignore[arg-type]  # A class has a hash.


@functools.cache
def _family(multiply: type[Multiply], integers: bool) -> list[HopperConfig]:
    found: list[HopperConfig] = []
    for (rows, warpgroups), widths in _TILES.items():
        for columns in widths:
            if integers and columns > 24 and columns % 16:  # wgmma has no such instruction
                continue
            for cluster in _PAIRS + _LARGE_CLUSTERS * (columns >= 32 and rows + columns <= _MIDDLING_TILE):
                for depth in depths(multiply) if rows + columns <= _SMALL_TILE else depths(multiply)[:1]:
                    found += _forms(HopperConfig((rows, columns), warpgroups, cluster, depth=depth), multiply)
    return found


def _forms(config: HopperConfig, multiply: type[Multiply]) -> Iterator[HopperConfig]:
    """The ways to divide shared memory: a second slot for results where it costs no needed stage, or half of it all."""
    columns = config.tile[1]
    roomy, lean = replace(config, slots=2 * (columns > 8)), replace(config, slots=int(columns > 8))
    most = lean.most_stages(_SHARED_BYTES)
    if config.free_registers < multiply.registers(columns, config.depth) or most < 2:
        return
    chosen = lean if roomy.most_stages(_SHARED_BYTES) < most <= 6 else roomy
    yield replace(chosen, stages=chosen.most_stages(_SHARED_BYTES))
    half = lean.most_stages(HALF_SHARED_BYTES)
    if config.roles.producers == 1 and config.blocks == 1 and half * config.depth >= 5:
        yield replace(lean, stages=half)


def ranked(
    problem: Problem,
    builder: Builder,
    adjust: Callable[[Launches, np.ndarray], Launches] = lambda x, swaps: x,
    cluster_ks: Sequence[int] = (),
) -> Iterator[tuple[float, HopperConfig]]:
    """Configurations with their expected microseconds, the fastest first.

    Where other loaders or another store change the work, `adjust` says how. It is told which launches are swapped.
    `cluster_ks` are the values of `cluster_k` to try beside 1.
    """
    configs, table = family(problem.a.dtype, problem.math), _family_table(problem.a.dtype, problem.math)
    index = np.tile(np.arange(len(configs)), 2)
    swaps = np.repeat([False, True], len(configs))
    whole = adjust(_launches(problem, builder, table[:, index], swaps), swaps)
    suited = np.flatnonzero(_suits(whole, problem))
    suited, whole = _with_shares(whole, suited, cluster_ks, builder)

    # K is split only as far as it takes to give every SM a block, or half as far.
    most = np.minimum(whole.resident // whole.blocks, whole.k_rows // (_LEAST_SPLIT * whole.cluster_k))
    tried = [(np.flatnonzero(most > least), splits) for least, splits in ((1, most), (3, most // 2))]
    places = np.concatenate([np.arange(len(suited)), *(some for some, _ in tried)])
    splits = np.concatenate([whole.splits, *(splits[some] for some, splits in tried)])
    options = whole.take(places)._replace(splits=splits)
    times = microseconds(options, Constants(**fitted.constants("hopper")))
    near = np.argsort(times)[:_CORRECTED]
    near = near[times[near] <= _NEAR * times.min()]
    times[near] *= corrections.stored().factors(traits(options.take(near), times[near]))
    times *= 1 + _MARGIN * _drawbacks(options)
    for best in np.lexsort((times, ~np.isin(np.arange(len(times)), near))):
        place = suited[places[best]]
        parts = {"splits": int(options.splits[best]), "cluster_k": int(options.cluster_k[best])}
        yield float(times[best]), replace(configs[index[place]], swap=bool(swaps[place]), **parts)


def _with_shares(
    whole: Launches, suited: np.ndarray, cluster_ks: Sequence[int], builder: Builder
) -> tuple[np.ndarray, Launches]:
    """The suited launches, and those whose clusters divide K and yet all run at once, with their places in `whole`."""
    places = np.tile(suited, 1 + len(cluster_ks))
    x = whole.take(places)._replace(cluster_k=np.repeat([1.0, *cluster_ks], len(suited)))
    x = x._replace(resident=_resident(x.cluster, builder))
    room = x.sent_bytes <= x.stages * x.depth * (x.tile_m + x.tile_n) * TILE_K_BYTES
    divides = (x.tile_n % (8 * x.cluster_k) == 0) & (x.k_rows >= _LEAST_SPLIT * x.cluster_k)
    kept = np.flatnonzero((x.cluster_k == 1) | (room & divides & (x.blocks <= x.resident)))
    return places[kept], x.take(kept)


def _resident(cluster: fitted.Column, builder: Builder) -> fitted.Column:
    """How many blocks run at once, in clusters of each of these sizes."""
    sizes, places = np.unique(cluster, return_inverse=True)
    return np.array([size * builder.resident_clusters(int(size)) for size in sizes])[places]


def _drawbacks(x: Launches) -> fitted.Column:
    """How many things count against a launch that the timings, of plain products in short bursts, do not show.

    An epilogue costs more where the result is transposed. Long runs meet the power limit, and the widest wgmma with its
    B multicast draws the least.
    """
    waves = x.blocks / x.resident
    narrower = (waves > 3) & (x.tile_n < 256) & (x.promoted == 0)
    count: fitted.Column = x.transposed + (waves > 1) * (x.cluster_m * x.cluster_n == 1) + 2 * narrower
    return count


def launches(problem: Problem, builder: Builder, configs: Sequence[HopperConfig]) -> Launches:
    """What the model needs to know of these configurations on this problem."""
    swaps, splits, cluster_k = np.array([(x.swap, x.splits, x.cluster_k) for x in configs], np.float64).T
    whole = _launches(problem, builder, _table(configs), swaps > 0)._replace(splits=splits, cluster_k=cluster_k)
    return whole._replace(resident=_resident(whole.cluster, builder))


def _table(configs: Sequence[HopperConfig]) -> fitted.Column:
    rows = [(*x.tile, x.warpgroups, *x.cluster, x.depth, x.stages, x.free_registers) for x in configs]
    return np.array(rows, np.float64).T


@functools.cache
def _family_table(dtype: DType, math: str | None) -> fitted.Column:
    return _table(family(dtype, math))


def _launches(problem: Problem, builder: Builder, table: fitted.Column, swaps: np.ndarray) -> Launches:
    """With K undivided."""
    (m, n, k, batches), itemsize = problem.sizes, problem.a.itemsize
    tile_m, tile_n, warpgroups, cluster_m, cluster_n, depth, stages, spare = table
    multiply, ones = MULTIPLIES[problem.a.dtype, problem.math], np.ones(len(swaps))

    def boxes(tile: fitted.Column, usual: View, swapped: View) -> tuple[fitted.Column, fitted.Column]:
        """The bytes in a row of the box that loads one side, and their alignment."""
        k_major = np.where(swaps, swapped.strides[1] == 1, usual.strides[1] == 1)
        pitch = np.where(swaps, max(swapped.strides[:2]), max(usual.strides[:2])) * itemsize
        line = np.where(k_major, TILE_K_BYTES, np.gcd(TILE_K_BYTES, tile.astype(np.int64) * itemsize))
        return line * ones, np.gcd(pitch, line) * ones

    (a_line, a_alignment), (b_line, b_alignment) = (
        boxes(tile_m, problem.a, problem.b),
        boxes(tile_n, problem.b, problem.a),
    )
    column_major = problem.d.strides[0] == 1 and problem.d.strides[1] != 1
    return Launches(
        *(tile_m, tile_n, warpgroups, cluster_m, cluster_n, depth, stages, spare * (multiply is Multiply)),
        splits=ones,
        cluster_k=ones,
        transposed=(swaps != column_major) * ones,
        rows=np.where(swaps, n, m) * ones,
        columns=np.where(swaps, m, n) * ones,
        a_line=a_line,
        b_line=b_line,
        a_alignment=a_alignment,
        b_alignment=b_alignment,
        k_rows=-(-k * itemsize // TILE_K_BYTES) * ones,
        batches=batches * ones,
        terms=len(problem.terms) * ones,
        products=(1.5 if multiply is tf32x3.ThreeProducts else 1) * ones,
        promoted=(multiply is not Multiply) * ones,
        input_bytes=len(problem.terms) * (m + n) * k * batches * itemsize * ones,
        result_itemsize=problem.d.itemsize * ones,
        resident=_resident(cluster_m * cluster_n, builder),
        sms=builder.sms * ones,
    )


def _suits(x: Launches, problem: Problem) -> np.ndarray:
    """Leaves out what is plainly wasteful, where the model has no timings to go by."""
    # Blocks that overhang a short side run slower than their neighbours, and then share less with them in L2.
    fits_rows = (x.rows > 256) | (-x.rows % x.tile_m <= -x.rows % 64)
    fits_columns = (x.columns > 256) | (-x.columns % x.tile_n < np.where(x.columns <= 128, 16, 32))
    wide_enough = x.tile_n >= np.minimum(16, x.columns)
    # More than eight boxes to a stage would make the producer spill.
    narrow_boxes = (x.b_line < 64) & ((x.tile_n < x.columns) | (x.tile_n > 4 * x.b_line))
    idle_block = (x.tile_m * (x.cluster_m - 1) >= x.rows) | (x.tile_n * (x.cluster_n - 1) >= x.columns)
    # wgmma has 64 rows but as few as 8 columns, so a short side belongs along N.
    wrong_way = (x.rows <= 32) & (x.columns >= 64)
    # Transposed, a thread reads a whole matrix of the epilogue an element at a time, and may store it so.
    by_elements = problem.d.itemsize == 1 or any(0 not in view.strides[:2] for view in problem.epilogue.views)
    awkward = by_elements & (x.transposed > 0) & ((x.columns > 128) | (x.tile_m > 128))
    # A function's arithmetic would spill beside the addresses of a transposed store, or in the fullest tiles.
    cramped = (x.transposed > x.promoted) & (x.spare_registers <= FUNCTION_REGISTERS)
    cramped |= (x.tile_m == 256) & np.where(x.products > 1, x.tile_n >= 128, (x.tile_n >= 192) & (x.cluster > 1))
    cramped &= bool(problem.epilogue.function)
    usable = fits_rows & fits_columns & wide_enough & (x.resident >= np.where(x.cluster > 2, x.blocks, 1))
    return usable & ~(narrow_boxes | idle_block | wrong_way | awkward | cramped)
