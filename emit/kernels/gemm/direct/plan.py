"""Says which products the direct mainloop serves, picks its tile, and launches it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from math import prod

from emit import dtypes
from emit.kernels.gemm.direct import derivation
from emit.kernels.gemm.direct.kernel import Dealing, times_vectors
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.portable.staging import Source
from emit.kernels.gemm.problem import Problem
from emit.ops import REGISTER_FILE, Builder
from emit.parts import BlockSwizzle, TileSchedule
from pycute import ceil_div

# calibration/direct.py times this file's choices beside others.
_MOST_VECTORS = {"K": derivation.MOST_ROWS, "MN": 1}  # by the matrix's contiguous mode; with more, staging is faster
_LEAST_K = 64
_NARROWING = ((32, 256), (16, 512), (8, 1024))  # the columns and depths of such tiles
_FEW_STEPS, _QUICK_SPLITS = 5, 36


def serves(problem: Problem) -> bool:
    matrix_last = _matrix_last(problem)
    rows, columns, k, batches = matrix_last.sizes
    is_plain = problem.a.dtype == dtypes.float32 and problem.math != "tf32" and len(problem.terms) == 1
    return is_plain and rows <= _MOST_VECTORS[_major(matrix_last)] and k >= _LEAST_K and columns * batches <= 2**29


def choose(problem: Problem, sms: int) -> MmaCore:
    """K is split only if the SMs would otherwise lack blocks, since the second kernel takes as long as a few steps."""
    matrix_last = _matrix_last(problem)
    m, n, k, batches = matrix_last.sizes
    by_k = _major(matrix_last) == "K"
    columns, depth, splits = _along_k(m, n, k, batches, sms) if by_k else _along_n(n, k, batches, sms)
    tile = (m, columns, depth) if matrix_last is problem else (columns, m, depth)
    return MmaCore(tile, instruction=(1, 1, 1), mainloop="direct", block_order=BlockSwizzle("row"), splits=splits)


def neighbours(problem: Problem, sms: int) -> Iterator[MmaCore]:
    """Other splits and tiles than the chosen ones, for tuning."""
    core = choose(problem, sms)
    yield from (replace(core, splits=n) for n in sorted({1, 2 * core.splits, -(-core.splits // 2)} - {core.splits}))
    rows, columns = sorted(core.tile[:2])
    for wider, deeper in ((2, 1), (2, 0.5), (0.5, 2), (1, 0.5), (1, 2)):
        sides = (int(wider * columns), rows)[:: 1 if derivation.is_swapped(core) else -1]
        with contextlib.suppress(ValueError):  # Not every one makes whole warps.
            other = replace(core, tile=(sides[0], sides[1], int(deeper * core.tile[2])))
            prepare(problem, other)
            yield other


def _along_k(m: int, n: int, k: int, batches: int, sms: int) -> tuple[int, int, int]:
    """Columns, depth and splits. The fewer the columns, the more threads share each, as far as K has work for them."""
    values = derivation.values_for(m, "K", True)
    most = 256 if n * batches <= 6 * sms * ceil_div(m, 2) else 128 if m <= 2 else 64
    threads = next((count for count in (8, 16, 32, 64, 128) if count * values[1] * ceil_div(m, 2) >= k), 256)
    threads = min(threads, most)
    columns, depth = values[0] * max(1, 128 // threads), values[1] * threads
    blocks, steps = int(ceil_div(n, columns)) * batches, int(ceil_div(k, depth))
    lacks_blocks = blocks < sms and steps > _FEW_STEPS * ceil_div(2 * blocks, sms)
    return columns, depth, _splits(blocks, steps, sms) if lacks_blocks else 1


def _along_n(n: int, k: int, batches: int, sms: int) -> tuple[int, int, int]:
    """Columns, depth and splits. Narrow tiles can spare a split, but only wide ones are read at full speed."""
    if (blocks := int(ceil_div(n, 32)) * batches) >= 1.5 * sms or k <= derivation.SHALLOW:
        return 32, derivation.SHALLOW, 2 if blocks < 4 * sms and k >= 2048 else 1  # A single long wave ends unevenly.
    for columns, depth in _NARROWING:
        most_steps = 16 if ceil_div(n, columns) * batches >= 0.6 * sms else _FEW_STEPS if columns == 8 else 1
        if k <= most_steps * depth:
            return columns, depth, 1
    columns, depth = (32, derivation.SHALLOW) if n >= 192 else _NARROWING[1 if n >= 64 else 2]
    return columns, depth, _splits(int(ceil_div(n, columns)) * batches, int(ceil_div(k, depth)), sms)


def _splits(blocks: int, steps: int, sms: int) -> int:
    """Enough for four blocks on each SM, unless the second kernel would then take longer than they do."""
    return max(1, min(steps, 4 * sms // blocks, max(_QUICK_SPLITS, steps // 8)))


def prepare(problem: Problem, core: MmaCore) -> tuple[Problem, Dealing]:
    """The same product with the vectors along M, and how the threads share its tiles."""
    problem = problem.transposed() if derivation.is_swapped(core) else problem
    return problem, derivation.derive(core, problem.a.dtype, _major(problem))


def launch(builder: Builder, problem: Problem, core: MmaCore, dealing: Dealing) -> None:
    """If K is split, the problem's result has a batch for each split, and may have columns of padding."""
    d, threads = problem.d[:, : problem.b.shape[0]], prod(dealing.threads)
    schedule = TileSchedule.of(d.shape, dealing.tile[:2], splits=core.splits)
    whole_vectors = Source(problem.a.dtype, "K", derivation.VECTOR)
    is_simple = Source.of([problem.a]) == Source.of([problem.b]) == whole_vectors and not problem.epilogue.function
    # Left alone, the compiler takes more registers than it needs, and fewer loads are in flight.
    registers = 64 if is_simple and dealing.rows <= 2 else 128
    builder.launch(
        times_vectors,
        *(problem.a, problem.b, d, problem.epilogue, schedule),
        grid=int(schedule.job_count),
        block=threads,
        min_blocks=REGISTER_FILE // registers // threads,
        dealing=dealing,
        order=core.block_order,
    )


def _matrix_last(problem: Problem) -> Problem:
    return problem.transposed() if problem.sizes[1] < problem.sizes[0] else problem


def _major(problem: Problem) -> str:
    return Source.of([problem.b]).major if problem.sizes[1] >= derivation.LEAST_COLUMNS else "K"
