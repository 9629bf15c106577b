"""Says which products the direct mainloop serves, picks its tile, and launches it."""

from __future__ import annotations

from math import prod

from emit import dtypes
from emit.kernels.gemm.direct import derivation
from emit.kernels.gemm.direct.kernel import Dealing, times_vectors
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.portable.staging import Source
from emit.kernels.gemm.problem import Problem
from emit.ops import Builder
from emit.parts import BlockSwizzle, TileSchedule
from pycute import ceil_div

# calibration/direct.py times this file's choices beside others.
_MOST_VECTORS = {"K": derivation.MOST_ROWS, "MN": 1}  # by the matrix's contiguous mode; with more, staging is faster
_LEAST_K = 64
_LEAST_COLUMNS = 16  # for threads to lie along them
_NARROWING = ((32, 256), (16, 512), (8, 1024))  # the columns and depths of such tiles
_FEW_STEPS, _MOST_SPLITS = 5, 36


def serves(problem: Problem) -> bool:
    upright = _upright(problem, problem.sizes[1] < problem.sizes[0])
    rows, _, k, _ = upright.sizes
    is_plain = problem.a.dtype == dtypes.float32 and problem.math is None and len(problem.terms) == 1
    return is_plain and rows <= _MOST_VECTORS[_major(upright)] and k >= _LEAST_K


def choose(problem: Problem, sms: int) -> MmaCore:
    """K is split only if the SMs would otherwise lack blocks, since the second kernel takes as long as a few steps."""
    swap = problem.sizes[1] < problem.sizes[0]
    upright = _upright(problem, swap)
    m, n, k, batches = upright.sizes
    columns, depth, splits = (_along_k if _major(upright) == "K" else _along_n)(m, n, k, batches, sms)
    tile = (columns, m, depth) if swap else (m, columns, depth)
    return MmaCore(tile, instruction=(1, 1, 1), mainloop="direct", block_order=BlockSwizzle("row"), splits=splits)


def _along_k(m: int, n: int, k: int, batches: int, sms: int) -> tuple[int, int, int]:
    """Columns, depth and splits. The fewer the columns, the more threads share each, as far as K has work for them."""
    values = derivation.values_for(m, "K", True)
    most = 256 if n * batches <= 6 * sms * ceil_div(m, 2) else 128 if m <= 2 else 64
    threads = next((count for count in (8, 16, 32, 64, 128) if count * values[1] * ceil_div(m, 2) >= k), 256)
    threads = min(threads, most)
    columns, depth = values[0] * max(1, 128 // threads), values[1] * threads
    blocks, steps = int(ceil_div(n, columns)) * batches, int(ceil_div(k, depth))
    lacks_blocks = blocks < sms and steps > _FEW_STEPS * ceil_div(2 * blocks, sms)
    return columns, depth, min(steps, 4 * sms // blocks, _MOST_SPLITS) if lacks_blocks else 1


def _along_n(m: int, n: int, k: int, batches: int, sms: int) -> tuple[int, int, int]:
    """Columns, depth and splits. Narrow tiles can spare a split, but only wide ones are read at full speed."""
    if (blocks := int(ceil_div(n, 32)) * batches) >= 1.5 * sms or k <= derivation.SHALLOW:
        return 32, derivation.SHALLOW, 2 if blocks < 4 * sms and k >= 2048 else 1  # A single long wave ends unevenly.
    for columns, depth in _NARROWING:
        is_busy = ceil_div(n, columns) * batches >= 0.6 * sms
        if k <= depth or k <= 16 * depth * is_busy or (columns == 8 and k <= _FEW_STEPS * depth):
            return columns, depth, 1
    columns, depth = (32, derivation.SHALLOW) if n >= 192 else _NARROWING[1 if n >= 64 else 2]
    blocks = int(ceil_div(n, columns)) * batches
    return columns, depth, max(1, min(int(ceil_div(k, depth)), 4 * sms // blocks, _MOST_SPLITS))


def dealing_for(problem: Problem, core: MmaCore) -> Dealing:
    return derivation.derive(core, problem.a.dtype, _major(_upright(problem, derivation.is_swapped(core))))


def launch(builder: Builder, problem: Problem, core: MmaCore, dealing: Dealing) -> None:
    """If K is split, the problem's result has a batch for each split."""
    problem, threads = _upright(problem, derivation.is_swapped(core)), prod(dealing.threads)
    schedule = TileSchedule.of(problem.d.shape, dealing.tile[:2], splits=core.splits)
    # Left alone, the compiler takes more registers than it needs, and fewer loads are in flight.
    whole_vectors = Source(problem.a.dtype, "K", derivation.VECTOR)
    is_simple = Source.of([problem.a]) == Source.of([problem.b]) == whole_vectors and not problem.epilogue.function
    builder.launch(
        times_vectors,
        *(problem.a, problem.b, problem.d, problem.epilogue, schedule),
        grid=int(schedule.job_count),
        block=threads,
        min_blocks=(1024 if is_simple and dealing.rows <= 2 else derivation.MOST_THREADS) // threads,
        dealing=dealing,
        order=core.block_order,
    )


def _upright(problem: Problem, swap: bool) -> Problem:
    return problem.transposed() if swap else problem


def _major(upright: Problem) -> str:
    return Source.of([upright.b]).major if upright.sizes[1] >= _LEAST_COLUMNS else "K"
