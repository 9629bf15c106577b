"""The MmaCore that serves a call which names none, where the Hopper kernel does not."""

from __future__ import annotations

from emit.kernels.derivation import FMA, derive, usual_instruction, usual_sum_type
from emit.kernels.mma_core import MmaCore
from emit.kernels.staging import Source
from emit.target import Target
from pycute.expr import ceil_div

# By whether tensor cores work, and the bytes of one sum (twice as many if complex): block tiles with their warp tiles,
# largest first, and the bytes of K in a tile.
TILES = {
    (False, 4): [((128, 128), (32, 64), 32), ((64, 64), (32, 32), 64)],
    (False, 8): [((128, 64), (32, 32), 64), ((32, 32), (16, 16), 64)],
    (False, 16): [((64, 64), (16, 32), 64), ((32, 32), (16, 16), 64)],
    (True, 4): [((128, 128), (64, 64), 64), ((64, 64), (32, 32), 64)],
    (True, 8): [((128, 64), (64, 32), 128), ((64, 32), (32, 16), 128)],
    (True, 16): [((64, 64), (32, 16), 64), ((32, 32), (16, 16), 64)],
}


def default_core(
    a: Source, b: Source, planes: int, sizes: tuple[int, int, int], target: Target, sms: int, math: str | None
) -> MmaCore:
    """The largest tile that keeps the SMs busy and fits them. `sizes` are M, N and the number of batches."""
    sums, (m, n, batches) = usual_sum_type(a.dtype), sizes
    instruction = usual_instruction(a.dtype, target, math, sums)
    options = TILES[instruction != FMA, planes * sums.itemsize]
    direct = target.sm >= 80 and all(x.vector * x.dtype.itemsize >= 4 for x in (a, b))
    refusal = None
    for tile, warp, nbytes in options:
        blocks = ceil_div(m, tile[0]) * ceil_div(n, tile[1]) * batches
        wasteful = 4 * blocks < 3 * sms or 2 * m <= tile[0] or 2 * n <= tile[1]
        if wasteful and tile != options[-1][0]:
            continue
        depth = min(nbytes // a.dtype.itemsize, 16 if instruction == FMA else 8 * instruction[2])
        for stages in (4, 3) if direct else (2,):
            core = MmaCore((*tile, depth), (*warp, depth), instruction, stages=stages)
            try:
                return derive(core, a, b, planes, target, math).core
            except ValueError as error:
                refusal = error
    raise AssertionError(f"the smallest default should fit any GPU, but {refusal}")
