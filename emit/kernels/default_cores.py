"""The MmaCore that serves a call which names none, where the Hopper kernel does not."""

from __future__ import annotations

from contextlib import suppress

from emit.kernels.derivation import FMA, derive, usual_instruction, usual_sum_type
from emit.kernels.mma_core import MmaCore
from emit.kernels.staging import Source
from emit.target import Target
from pycute.expr import ceil_div

RESIDENT_THREADS = 256  # An SM with fewer cannot hide its waits.

# By whether tensor cores work, the bytes of a sum, and the planes: block tiles, the largest first. Each has its warp
# tile, and its choices of (bytes of K, stages), from the fastest to the one that needs least shared memory.
TILES = {
    (False, 4, 1): [((128, 128), (64, 64), [(32, 2)]), ((64, 64), (32, 32), [(32, 4)])],
    (False, 4, 2): [((128, 64), (32, 32), [(32, 4)]), ((32, 32), (16, 16), [(32, 4)])],
    (False, 8, 1): [((128, 64), (32, 32), [(64, 4)]), ((32, 32), (16, 16), [(64, 4)])],
    (False, 8, 2): [((64, 64), (16, 32), [(64, 3)]), ((32, 32), (16, 16), [(64, 3)])],
    (True, 4, 1): [((128, 128), (64, 64), [(64, 4), (64, 3)]), ((64, 64), (32, 32), [(64, 4)])],
    (True, 4, 2): [((128, 64), (32, 32), [(64, 4), (64, 3)]), ((64, 32), (32, 16), [(64, 3)])],
    (True, 8, 1): [((128, 128), (64, 32), [(128, 4), (64, 3)]), ((64, 64), (32, 32), [(128, 3), (64, 3)])],
    (True, 8, 2): [((64, 64), (32, 16), [(128, 3), (64, 3)]), ((32, 32), (16, 16), [(64, 3)])],
}
# Tried first on sm_80 and sm_90. They leave hardly a register free, and on other architectures may spill.
WIDEST_TILES = {
    (False, 4, 1): [((128, 256), (64, 64), [(32, 4)])],
    (False, 4, 2): [((128, 128), (32, 64), [(32, 4)])],
    (True, 4, 1): [((128, 256), (64, 64), [(128, 4), (128, 3)])],
}


def default_core(
    a: Source, b: Source, planes: int, sizes: tuple[int, int, int], target: Target, sms: int, math: str | None
) -> MmaCore:
    """The largest tile that keeps the SMs busy and fits them. `sizes` are M, N and the number of batches."""
    sums, (m, n, batches) = usual_sum_type(a.dtype), sizes
    instruction = usual_instruction(a.dtype, target, math, sums)
    kind = instruction != FMA, sums.itemsize, planes
    asynchronous = target.sm >= 80 and all(x.vector * x.dtype.itemsize >= 4 for x in (a, b))
    options = (WIDEST_TILES.get(kind, []) if asynchronous and target.sm in (80, 90) else []) + TILES[kind]
    cores = []
    for tile, warp, pipelines in options:
        blocks = ceil_div(m, tile[0]) * ceil_div(n, tile[1]) * batches
        if tile != options[-1][0] and (4 * blocks < 3 * sms or 2 * m <= tile[0] or 2 * n <= tile[1]):
            continue
        if not asynchronous and instruction != FMA and warp == (64, 64):
            warp = 64, 32  # The next tile needs registers too.
        for nbytes, stages in pipelines if asynchronous else pipelines[-1:]:
            depth = min(nbytes // a.dtype.itemsize, 8 * instruction[2])
            cores.append(MmaCore((*tile, depth), (*warp, depth), instruction, stages=stages if asynchronous else 2))
    for core in cores[:-1]:
        with suppress(ValueError):  # It is too large for this architecture.
            design = derive(core, a, b, planes, target, math)
            if design.shared_bytes * RESIDENT_THREADS <= target.shared_bytes * design.mma.threads:
                return core
    return cores[-1]
