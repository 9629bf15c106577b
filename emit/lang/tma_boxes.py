"""The tensor map and the boxes that move a tile, derived from its layout and from that of its stage."""

from __future__ import annotations

import functools
import operator
from math import prod
from typing import NamedTuple

import pycute
from emit import dtypes, ir
from emit.isa import tma
from emit.lang.addresses import leaves, repeats, swizzle_span, unswizzled
from emit.lang.integers import require
from emit.lang.tensor import Tensor, sized
from emit.lang.tma_tensors import Source, TmaTensor, Windows
from emit.lang.trace import TraceError, tracer
from pycute import Layout, LayoutError
from pycute.analysis.boxes import MAX_RANK, TmaBox
from pycute.basis import ScaledBasis
from pycute.integers.expr import Int, Var, bounds, divisor_of, maximum, minimum, provable, where
from pycute.integers.predicate import TRUE, Predicate

# A map that clips at a run-time row has this many rows, and a box is placed so that the slice ends where they do. Two
# more dimensions then make up the address: one steps forward by whole rows, and the other steps back by _RAGGED_ROWS
# of them. It can, because that many pitches of _WRAP bytes make 2^64.
_RAGGED_ROWS, _WRAP = 2**30, 2**34


class Boxes(NamedTuple):
    """The instructions that move a tile: for each value of `repeat`, a box's place in shared memory and in its map."""

    map: ir.TensorMap
    repeat: Var | None
    place: ir.Ref
    corner: list[Int]
    offsets: list[Int]  # of an im2col box's tap


def boxes_of(tile: pycute.Tensor, staged: Tensor) -> Boxes:
    """Cover a tile with the largest box that lands as `staged` is laid out."""
    if not isinstance(tile, TmaTensor) or not isinstance(staged, Tensor) or staged.space != "shared":
        raise TraceError(f"TMA copies between a tile of a tma_tensor and shared memory, not {tile!r} and {staged!r}")
    tile, staged, source = sized(tile, checked=False), sized(staged), tile.data
    if staged.dtype != source.dtype or not provable(pycute.size(tile) == staged.numel):
        raise TraceError(f"a {source.dtype} tile of shape {tile.shape} does not match {staged}")
    span, layout = swizzle_span(staged), unswizzled(staged)
    whole, coordinates = (source.layout, tile.layout) if source.windows is None else _as_matrix(tile)
    try:
        swizzled = pycute.composition(staged.layout.swizzle, layout) if span else layout
        found = pycute.tma_box(swizzled, dtypes.bits(staged.dtype), whole, coordinates=coordinates)
    except LayoutError as error:
        raise TraceError(f"TMA needs another layout to copy between {staged} and {source.tensor}. {error}") from None
    repeat, i = repeats(found.count)
    index = found.corners(i)
    start = staged.offset + getattr(staged.layout, "offset", 0) + layout(index)
    if staged.data.align < 128 or divisor_of(start) * staged.dtype.itemsize % found.alignment:
        raise TraceError(f"each TMA box must start at a multiple of {found.alignment} bytes, unlike those of {staged}")
    point, left = (
        tile._address(tile.layout(index)),
        _remaining(tile, index, dict(zip(found.modes, found.box, strict=True))),
    )
    if source.windows is not None:
        if left:
            raise TraceError(f"TMA cannot clip at the end of a slice of im2col's matrix, which {tile} may overhang")
        first, last = (tile._address(tile.layout(at)) for at in (0, staged.numel - 1))
        if provable(first[0] < 0) or provable(first[2] < 0) or provable(last[2] >= prod(source.windows.taps)):
            raise TraceError(f"{tile} lies before the first pixel or outside the filter's taps, where TMA cannot go")
        _promise(first[0], "pixel", "a tile of im2col begins at pixel {}, where TMA cannot go")
        _promise(first[2], "tap", "a tile of im2col begins at tap {}, outside the filter")
        _promise(prod(source.windows.taps) - 1 - last[2], "taps_to_spare", "a tile of im2col passes the last tap")
        described, corner, offsets = _im2col_box(source, source.windows, found, point)
    else:
        dimensions = _tiled_box(source, found, point, left)
        shape, strides, box, corners = zip(*dimensions, strict=True)
        described, corner, offsets = _described(source, shape, strides, box, found.span), list(corners), []
    key = found.modes, found.box, found.span, *left
    return Boxes(_registered(source, key, described), repeat, staged._place(start), corner, offsets)


def _remaining(tile: TmaTensor, index: Int, box: dict[int, int]) -> dict[int, Int]:
    """For each dimension along which a box may pass the end of a slice, how far from the box's corner that end is."""
    left: dict[int, Int] = {}
    for edge, leaf, dimension, reach in tile._limits:
        coordinates = edge.coordinates()
        first, at = (pycute.flatten((coordinates[i],))[leaf] for i in (0, index))
        # TMA would read what lies before the slice, and not zeros, so no tile may begin there.
        if provable(first < 0):
            raise TraceError(f"TMA clips only at the end of a slice, and {tile} begins before its start")
        _promise(first, "place_in_slice", "a tile begins at {} in its slice, but TMA clips only at the end")
        if not provable(at + box[dimension] <= reach):
            room = pycute.flatten((edge.shape,))[leaf] - at
            left[dimension] = minimum(left[dimension], room) if dimension in left else room
    return left


def _promise(x: Int, name: str, rule: str) -> None:
    """Have the simulator check that `x` is not negative."""
    if bounds(x)[0] < 0:
        require(rule, x, lo=0, name=name)


def _described(
    source: Source, shape: tuple[Int, ...], strides: tuple[Int, ...], box: tuple[int, ...], span: int
) -> ir.TensorMap:
    name = f"{source.tensor.data.name}_map"
    return ir.TensorMap(name, source.tensor.ref(), shape, strides, box, span, source.tf32)


class _Dimension(NamedTuple):
    """One dimension of a map, and a box's extent and place along it."""

    size: Int
    stride: Int
    box: int
    corner: Int

    @property
    def holds_corner(self) -> Predicate:
        return TRUE & (self.corner >= 0) & (self.corner < self.size)


def _tiled_box(source: Source, found: TmaBox, point: tuple[Int, ...], left: dict[int, Int]) -> list[_Dimension]:
    dimensions: list[_Dimension] = []
    ragged: list[tuple[int, Int]] = []
    for mode, box in zip(found.modes, found.box, strict=True):
        size, corner = source.layout.shape[mode], point[mode]
        if mode in left and box == 1:  # Such a box is either inside the slice, or can be put outside the tensor.
            corner = where(left[mode] > 0, corner, size)
        elif mode in left:
            ragged.append((len(dimensions), left[mode]))
        dimensions.append(_Dimension(size, source.layout.stride[mode], box, corner))
    if not ragged:
        return dimensions
    too_many = len(dimensions) + 2 > MAX_RANK and sum(box > 1 for box in found.box) > 2
    if ragged[0][0] == 0 or len(ragged) > 1 or too_many:
        raise TraceError(
            f"TMA can clip a tile of {source.tensor} at the end of a slice along only one mode, which is not the "
            "contiguous one; and if the tensor has over three modes, the tile must span just two. Limits that the host "
            "knows can be applied before tma_tensor"
        )
    return _clipped(dimensions, *ragged[0], source.dtype.itemsize)


def _clipped(dimensions: list[_Dimension], m: int, room: Int, itemsize: int) -> list[_Dimension]:
    """Dimensions that give the same box, but which end `room` past its corner along dimension `m`."""
    rows, wrap = dimensions[m], _WRAP // itemsize
    present = maximum(minimum(minimum(room, rows.size - rows.corner), rows.box), 0)
    back = _Dimension(_RAGGED_ROWS + 1, wrap - rows.stride, 1, _RAGGED_ROWS)
    if len(dimensions) + 2 <= MAX_RANK:
        kept, forward = dimensions, [_Dimension(2**31 - 1, rows.stride, 1, rows.corner + present)]
    else:  # The dimensions that the box does not span give way to two that count 16 bytes, and then 2^30 times that.
        kept, others, unit = dimensions[:2], dimensions[2:], 16 // itemsize
        inside = functools.reduce(operator.and_, (other.holds_corner for other in others))
        present = where(inside, present, 0)
        ahead = (rows.corner + present) * (rows.stride // unit) + sum(d.corner * (d.stride // unit) for d in others)
        ahead = where(inside, ahead, 0)
        forward = [_Dimension(2**30, unit, 1, ahead % 2**30), _Dimension(2**30, wrap, 1, ahead // 2**30)]
    window = rows._replace(size=_RAGGED_ROWS, corner=_RAGGED_ROWS - present)
    return [*kept[:m], window, *kept[m + 1 :], back, *forward]


def _as_matrix(tile: TmaTensor) -> tuple[Layout, Layout]:
    """A tensor that stands for im2col's matrix, and a tile's place in it. Taps lie apart, so that no box joins two."""
    strides = [2 * d if isinstance(d, ScaledBasis) and d.path == (2,) else d for _, d in leaves(tile)]
    return Layout((2**31, 2**31, 2**31), (256, 1, 256)), Layout(tile.shape, pycute.unflatten(strides, tile.shape))


def _im2col_box(
    source: Source, windows: Windows, found: TmaBox, point: tuple[Int, ...]
) -> tuple[ir.TensorMap, list[Int], list[Int]]:
    pixel, channel, tap = point
    offsets = []
    for taps, gap in zip(windows.taps, windows.dilation, strict=True):
        offsets.append(tap % taps * gap)
        tap = tap // taps
    box = found.box[0], found.box[found.modes.index(0)]
    described = _described(source, source.layout.shape[::-1], source.layout.stride[::-1], box, found.span)
    described.im2col = windows.described
    return described, [channel, *windows.corner(pixel)], offsets


def _registered(source: Source, key: object, described: ir.TensorMap) -> ir.TensorMap:
    """The kernel's parameter for this map, which is made and prefetched when it is first needed."""
    if key not in source.maps:
        state = tracer()
        source.maps[key], state.inputs[described] = described, True
        source.prefetches.append(ir.Op(state.line(), tma.prefetch_tensor_map(), (described,)))
    return source.maps[key]
