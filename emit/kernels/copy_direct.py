"""The copy that goes through registers alone, in the destination's order."""

from __future__ import annotations

import pycute
from emit import lang
from emit.jit import kernel
from emit.kernels.copy_modes import vector_width
from emit.lang import Tensor
from emit.plan import Builder
from emit.view import VECTOR_BYTES, View
from pycute import Layout, ceil_div
from pycute.expr import Int, bounds

THREADS = 256


def plan_direct(builder: Builder, src: View, dst: View, passes: int = 2) -> None:
    """The views come from `simplified`."""
    width = min(vector_width(dst), 2 * VECTOR_BYTES // src.itemsize)
    # Finding a place costs a division for each mode, so a thread with narrow vectors takes several from there.
    vectors, lanes = min(8, VECTOR_BYTES // (width * max(src.itemsize, dst.itemsize))), 32
    while vectors > 1 and vectors * lanes * width > 2 * dst.shape[0]:
        vectors, lanes = (vectors, lanes // 2) if lanes > 8 else (vectors // 2, lanes)
    piece = (
        Layout((lanes, (width, vectors)), (width, (1, width * lanes))) if vectors > 1 else Layout((1, width), (0, 1))
    )
    pieces = ceil_div(dst.shape[0], pycute.size(piece)) * (dst.size // dst.shape[0])
    grid = ceil_div(pieces * piece.shape[0], THREADS * passes)
    builder.launch(copy_direct, src, dst, pieces, piece=piece, passes=passes, grid=grid, block=THREADS, min_blocks=4)


@kernel
def copy_direct(src: Tensor, dst: Tensor, pieces: Int, *, piece: Layout, passes: int) -> None:
    """The first mode is cut into pieces. `piece` maps (lane, value) to a place in one, and a thread has `passes`."""
    lanes, length = piece.shape[0], pycute.size(piece)
    numbers = Layout(
        (lanes, THREADS // lanes, passes, lang.grid_dim.x), (0, 1, THREADS // lanes, THREADS // lanes * passes)
    )
    columns, *outer = dst.shape
    lang.release_later_grids()
    lang.wait_for_earlier_grids()
    loaded = []
    for turn in range(passes):  # All the loads come first, to keep enough bytes in flight.
        lane = lang.thread_idx.x % lanes
        number = lang.let(numbers(lane, lang.thread_idx.x // lanes, turn, lang.block_idx.x))
        # Spare threads load the last piece again, which saves a branch.
        clamped = lang.let(lang.minimum(number, pieces - 1), 0, int(bounds(pieces)[1]))
        column, *row = map(lang.let, pycute.idx2crd(clamped, (ceil_div(columns, length), *outer)))
        first = lang.let(column * length, 0, int(bounds(columns)[1])) + piece(lane, 0)
        gS, gD = (_part(whole, (first, *row), piece[1]) for whole in (src, dst))
        values = lang.fragment_like(gS)
        lang.copy(gS, values, where=lambda i, first=first: first + piece[1](i) < columns)  # type: ignore[misc]
        loaded.append((values, gD, first, number))
    for values, gD, first, number in loaded:
        with lang.when(number < pieces):
            converted = values if values.dtype == dst.dtype else values.astype(dst.dtype)
            lang.copy(converted, gD, where=lambda i, first=first: first + piece[1](i) < columns)  # type: ignore[misc]


def _part(whole: Tensor, start: tuple[Int, ...], values: Layout) -> Tensor:
    """The elements that lie `values` along the first mode from the coordinate `start`."""
    return whole.view(pycute.composition(whole.layout[0], values), whole.layout(start))
