"""New tiles, orderings, and the ways to tell the compiler more: hints, pinned layouts and thread-level code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np

from emit import dtypes, lang
from emit.dtypes import DType, TypeLike
from emit.lang import Tensor, TraceError
from emit.target import MAX_THREADS
from emit.tile import graph, recording
from emit.tile.callbacks import as_it_stands
from emit.tile.distribution import Distribution
from emit.tile.graph import Cell
from emit.tile.shapes import as_shape, broadcast_shape, long_sides
from emit.tile.tiles import (
    Tile,
    Value,
    along,
    as_scalar,
    broadcast_to,
    filled,
    operand_of,
    positions,
    tile_of,
    unwrapped,
)
from pycute import Layout

MOST_STAGES = 16


@overload
def zeros(shape: tuple[()], dtype: TypeLike = dtypes.float32) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def zeros(shape: int | Sequence[int], dtype: TypeLike = dtypes.float32) -> Tile: ...
def zeros(shape: int | Sequence[int], dtype: TypeLike = dtypes.float32) -> Tile | Tensor:
    """A tile of zeros."""
    return full(shape, 0, dtype)


@overload
def full(shape: tuple[()], value: Value, dtype: TypeLike | None = None) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def full(shape: int | Sequence[int], value: Value, dtype: TypeLike | None = None) -> Tile: ...
def full(shape: int | Sequence[int], value: Value, dtype: TypeLike | None = None) -> Tile | Tensor:
    """A tile of one value: a number, an index or a single element. By default it has that value's type."""
    recording.here()
    if isinstance(value, Tile):
        raise TraceError(f"tile.full takes one value, not {value}; repeat a tile with tile.broadcast_to")
    scalar, sides = as_scalar(value), as_shape(shape)
    kind = recording.tried(lang.full, lambda: 1, lambda: scalar).dtype if dtype is None else dtypes.as_dtype(dtype)
    return unwrapped(filled(sides, scalar, kind))


def arange(n: int) -> Tile:
    """The int32 vector 0, 1, ..., n - 1."""
    if isinstance(n, tuple | list):
        raise TraceError(f"tile.arange takes a length, not {n}")
    return positions(as_shape(n), 0)


def sort(x: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """The elements in order along an axis. NaN counts as the largest."""
    return _ordered(lang.sort, x, axis, descending, None)


def argsort(x: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """Where each element of `sort`'s result came from, as int32. Equal elements keep their order."""
    return _ordered(lang.argsort, x, axis, descending, dtypes.int32)


def _ordered(order: Callable[..., Tensor], x: Tile, axis: int, descending: bool, dtype: DType | None) -> Tile:
    def function(context: graph.Context, part: Tensor, own: int) -> Tensor:
        return order(part, own, over=context.over, descending=descending, barrier=context.barrier)

    last = extreme(_tile(x).dtype, not descending)
    return along(x, x._axis(axis), function, dtype, math.nan if last == math.inf else last)


def top_k(x: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` largest elements along an axis, from the largest on, and their places as int32.

    Of equal elements the first comes first, and NaN counts as the largest. It takes `k` passes over the tile.
    """
    axis = _tile(x)._axis(axis)
    if not isinstance(k, int) or not 1 <= k <= x.shape[axis]:
        raise TraceError(f"k is a constant from 1 to the {x.shape[axis]} elements along the axis, not {k!r}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values, places, left = zeros(shape, x.dtype), zeros(shape, dtypes.int32), full(x.shape, True)
    for rank in lang.loop(k):
        best = lang.where(left, x, full(1, extreme(x.dtype, False), x.dtype)).max(axis, keepdims=True)
        place = lang.where(left & ((x == best) | (x != x)), positions(x.shape, axis), x.size).min(axis, keepdims=True)
        left &= positions(x.shape, axis) != place
        values[:] = lang.where(positions(shape, axis) == rank, best, values)
        places[:] = lang.where(positions(shape, axis) == rank, place, places)
    return values, places


def extreme(dtype: DType, largest: bool) -> float:
    """The largest or the least value of a type."""
    if dtype in dtypes.INTEGERS:
        return int(np.iinfo(dtype).max if largest else np.iinfo(dtype).min)
    if dtype == dtypes.float8_e4m3fn:  # which has no infinity
        return 448.0 if largest else -448.0
    return largest if dtype == dtypes.bool_ else math.inf if largest else -math.inf


def hint(*, warps: int | None = None, stages: int | None = None, exact_maths: bool | None = None) -> None:
    """Overrule the compiler, for the whole kernel.

    `warps` is how many warps compute. `stages` is how many passes of a loop have their loads in shared memory at once.
    `exact_maths` says whether `exp`, `exp2` and `/` must be CUDA's accurate ones: by default they are, unless the
    kernel loads floats of 16 bits or fewer.
    """
    asked = recording.hints()
    if warps is not None and (warps not in (1, 2, 4, 8, 12, 16, 32) or isinstance(warps, bool)):
        raise TraceError(f"warps is 12 or a power of two up to {MAX_THREADS // 32}, not {warps!r}")
    if stages is not None and (type(stages) is not int or not 1 <= stages <= MOST_STAGES):
        raise TraceError(f"stages is a constant from 1 to {MOST_STAGES}, not {stages!r}")
    asked.warps, asked.stages = warps or asked.warps, stages or asked.stages
    asked.exact_maths = asked.exact_maths if exact_maths is None else bool(exact_maths)


def pin(x: Tile, layout: Layout) -> Tile:
    """A copy of a tile that is held as `layout` says: from (thread, value) to a column-major index in the tile.

    What it was computed from, and what is computed from it, take the same layout where they can.
    """
    line, operand = recording.here(), operand_of(_tile(x), x.shape)
    out = Cell(long_sides(x.shape), x.dtype, line, pinned=True)
    if not isinstance(layout, Layout) or len(layout) != 2:
        raise TraceError(f"a tile is pinned to a layout of two modes, (thread, value), not to {layout!r}")
    try:
        out.distribution = Distribution.from_layout(layout, out.shape)
    except ValueError as error:
        raise TraceError(f"{x} cannot be pinned to {layout}: {error}") from None
    if (threads := out.distribution.thread_count) % 32 or threads > MAX_THREADS:
        raise TraceError(f"{layout} has {threads} threads, but a block has whole warps, and at most {MAX_THREADS}")
    recording.add(graph.Map(line, "copy", out=out, inputs=[operand]))
    return tile_of(out, x.shape)


def per_thread(function: Callable[..., Tensor], *arguments: Value, dtype: TypeLike | None = None) -> Tile:
    """Open tiles as fragments, run thread-level code on them, and close its result as a tile.

    `function` gets a thread's part of each tile, broadcast to one shape, and all other arguments as they are. It gives
    a fragment of the same size. That has the first tile's type unless `dtype` says otherwise. To know which thread has
    which element, `pin` the first tile, or pass positions from `arange`.
    """
    line, tiles = recording.here(), [x for x in arguments if isinstance(x, Tile)]
    if not callable(function) or not tiles:
        raise TraceError("tile.per_thread takes a function, and then its arguments, of which at least one is a tile")
    shape = broadcast_shape([x.shape for x in tiles])
    out = Cell(long_sides(shape), tiles[0].dtype if dtype is None else dtypes.as_dtype(dtype), line)

    def taken(x: Value) -> graph.Input:
        if isinstance(x, Tile):
            return operand_of(broadcast_to(x, shape), shape)
        return x if isinstance(x, Tensor) and x.space == "global" else as_scalar(x)

    function = as_it_stands(function, line)
    step = graph.Opened(line, lambda _, *parts: function(*parts), out=out, inputs=[taken(x) for x in arguments])
    recording.add(step)
    return tile_of(out, shape)


def _tile(x: Tile) -> Tile:
    if not isinstance(x, Tile):
        raise TraceError(f"expected a tile, not {x!r}")
    return x
