"""The MmaCore that serves a call which names none, where the Hopper kernel does not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emit import dtypes
from emit.kernels.gemm import fitted
from emit.kernels.gemm.core_choices import Shape
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.portable.derivation import FMA, derive, usual_instruction
from emit.kernels.gemm.portable.model import Constants, Launches, Pace, microseconds
from emit.kernels.gemm.portable.staging import Source
from emit.kernels.gemm.portable.tiles import TILES, Tile
from emit.kernels.gemm.problem import usual_sum_type
from emit.ops import VECTOR_BYTES, Builder, View

RESIDENT_THREADS = 256  # An SM with fewer cannot hide its waits.
_LEAST_SPLIT = 512  # bytes of K
_FEW_BLOCKS, _LATENCY_MARGIN = 4, 0.15
_MOST_BLOCKS = 4  # for each SM, that splitting K may make


class Work(NamedTuple):
    """A product of one plane each, or of two. The planes are (M, K, L), (N, K, L) and (M, N, L)."""

    a: Sequence[View]
    b: Sequence[View]
    d: Sequence[View]
    math: str | None


def choose(work: Work, builder: Builder) -> MmaCore:
    return next(candidates(work, builder))


def candidates(work: Work, builder: Builder) -> Iterator[MmaCore]:
    """The configurations that fit this architecture, from the one that should end soonest."""
    kind, _ = arithmetic(work, builder)
    options = [(tile, splits) for tile in _tiles(work, builder) for splits in _splits(work, tile, builder.sms)]
    constants = fitted.constants("portable")
    paces = Pace.of(constants, [f"{kind}: {tile.name}" for tile, _ in options])
    described = launches(work, builder, options)
    times = microseconds(described, paces, Constants.of(constants))
    # The time of so few blocks is all latency, which is longer on most cards than on the one that was timed.
    alone = (described.blocks <= _FEW_BLOCKS) & (described.splits == 1)
    for best in np.argsort(times * (1 + _LATENCY_MARGIN * alone), kind="stable"):
        if core := core_for(work, builder, *options[best]):
            yield core


def arithmetic(work: Work, builder: Builder) -> tuple[str, Shape]:
    """The kind of tile, and the instruction."""
    dtype, real = work.a[0].dtype, len(work.a) == 1
    sums = usual_sum_type(dtype)
    instruction = usual_instruction(dtype, builder.target, work.math, sums)
    # These tensor cores match the peak of float32 FMA and come much nearer to it. Some sm_90 cards lack them.
    if (
        dtype == dtypes.float32
        and instruction == FMA
        and real
        and (builder.target.sm, builder.float64_ratio) == (90, 2)
    ):
        return "widened", (16, 8, 4)
    return f"{'fma' if instruction == FMA else 'mma'}{dtypes.bits(sums)}{'' if real else ' complex'}", instruction


def launches(work: Work, builder: Builder, options: Sequence[tuple[Tile, int]]) -> Launches:
    """What the model needs to know of these tiles, each with its number of splits."""
    (m, n, batches), a, planes = work.d[0].shape, work.a[0], len(work.a)
    facts = (m, n, planes * a.shape[1] * a.itemsize, batches, planes * work.d[0].itemsize)
    sum_itemsize = planes * usual_sum_type(a.dtype).itemsize
    unaligned = any(Source.of(x).vector * a.itemsize < VECTOR_BYTES for x in (work.a, work.b))
    rest = (sum_itemsize, builder.sms, unaligned)
    rows = [(*tile.block, planes * tile.pipelines[0][0], splits, *facts, *rest) for tile, splits in options]
    return Launches(*np.array(rows, np.float64).T)


def core_for(work: Work, builder: Builder, tile: Tile, splits: int) -> MmaCore | None:
    """The tile with its deepest pipeline that leaves an SM enough threads, if any does."""
    (kind, instruction), target, asynchronous = arithmetic(work, builder), builder.target, _asynchronous(work, builder)
    # Without cp.async the next tile needs registers too, and so does widening bytes.
    cramped = not asynchronous and (instruction != FMA or work.a[0].itemsize == 1)
    warp = (64, 32) if tile.warp == (64, 64) and cramped else tile.warp
    # Every step of a stage is written out, which only a small tile can afford many times.
    most_steps = 8 if min(tile.block) >= 64 else 32
    for nbytes, stages in tile.pipelines if asynchronous else tile.pipelines[-1:]:
        depth = min(nbytes // work.a[0].itemsize, most_steps * instruction[2])
        core = MmaCore(
            (*tile.block, depth),
            (*warp, depth),
            instruction,
            stages=stages if asynchronous else 2,
            accumulator=dtypes.float64 if kind == "widened" else None,
            splits=splits,
        )
        if tile is TILES[kind][-1] and (nbytes, stages) == tile.pipelines[-1]:
            return core
        try:
            design = derive(core, Source.of(work.a), Source.of(work.b), len(work.a), target, work.math)
        except ValueError:  # It is too large for this architecture.
            continue
        if design.shared_bytes * RESIDENT_THREADS <= target.shared_bytes * design.mma.threads:
            return core
    return None


def _asynchronous(work: Work, builder: Builder) -> bool:
    """Whether cp.async can load both operands."""
    sources = map(Source.of, (work.a, work.b))
    return builder.target.sm >= 80 and all(source.vector * source.dtype.itemsize >= 4 for source in sources)


def _tiles(work: Work, builder: Builder) -> list[Tile]:
    tuned = builder.target.sm in (80, 90) and _asynchronous(work, builder)
    return [tile for tile in TILES[arithmetic(work, builder)[0]] if tile.everywhere or tuned]


def _splits(work: Work, tile: Tile, sms: int) -> list[int]:
    """No split, and for each small number of blocks on an SM, the most splits that keep to it."""
    (m, n, batches), a = work.d[0].shape, work.a[0]
    blocks, most = (
        -(-m // tile.block[0]) * -(-n // tile.block[1]) * batches,
        len(work.a) * a.shape[1] * a.itemsize // _LEAST_SPLIT,
    )
    wanted = (min(most, each * sms // blocks) for each in range(1, _MOST_BLOCKS + 1))
    return sorted({max(1, splits) for splits in itertools.chain([1], wanted)})
