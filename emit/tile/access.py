"""Where in an array a tile lies, and what that allows: vectors, and TMA."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import pycute
from emit import ir
from emit.lang import Index, Tensor
from emit.lang.tensor import full_length
from emit.tile.staging import CHUNK_BYTES
from pycute import Layout
from pycute.analysis.boxes import MAX_RANK as TMA_RANK
from pycute.integers.expr import Expr, Var, bounds, divisor_of, evaluate, minimum, provable, variables

TMA_BOX = 256  # elements along each side
TMA_COORDINATES = 2**31


class Mode(NamedTuple):
    """One mode of a view, and the `length` elements from `start` that a tile takes of it along the tile's `axis`.

    A mode that is gathered takes instead the positions that the step's input number `listed` holds.
    """

    size: Index
    start: Index = 0
    length: int = 1
    axis: int | None = None
    listed: int | None = None


class Origin(NamedTuple):
    """A view in the terms of its whole array."""

    corner: tuple[Index, ...]  # the array's coordinate of the view's first element
    modes: tuple[int, ...]  # the array's mode for each of the view's
    clipped: tuple[bool, ...]  # for each of the view's modes: whether a tile can pass its end before the array's


@dataclass(frozen=True, eq=False)
class Access:
    view: Tensor
    modes: tuple[Mode, ...]
    origin: Origin | None

    @staticmethod
    def of(view: Tensor, modes: Sequence[Mode]) -> Access:
        origin = _origin(view, modes)
        if origin is not None:  # A view of constant size may be a tile that overhangs its array.
            sizes = (pycute.size(view.data.layout[mode]) - origin.corner[mode] for mode in origin.modes)
            modes = [
                mode._replace(size=minimum(mode.size, left)) if isinstance(mode.size, int) else mode
                for mode, left in zip(modes, sizes, strict=True)
            ]
        return Access(view, tuple(modes), origin)

    @property
    def array(self) -> ir.Buffer:
        return self.view.data

    @functools.cached_property
    def strides(self) -> tuple[Index, ...] | None:
        """Of the view's modes, unless some are nested or swizzled."""
        return _strides(self.view.layout)

    @functools.cached_property
    def variables(self) -> frozenset[Var]:
        layout = getattr(self.view.layout, "layout", self.view.layout)
        numbers = pycute.flatten(
            (layout.shape, layout.stride, self.view.offset, getattr(self.view.layout, "offset", 0))
        )
        return frozenset().union(*map(variables, (*numbers, *(x for mode in self.modes for x in mode[:2]))))

    @property
    def gathers(self) -> bool:
        return any(mode.listed is not None for mode in self.modes)

    def axes_by_stride(self, rank: int) -> list[int]:
        """The tile's axes, the contiguous one first and then from the last to the first."""
        return sorted(range(rank), key=lambda axis: (axis != self.contiguous, -axis))

    @functools.cached_property
    def contiguous(self) -> int | None:
        """The tile's axis along which neighbours in memory lie."""
        pairs = zip(self.modes, self.strides or (), strict=False)
        return next((mode.axis for mode, stride in pairs if mode.axis is not None and provable(stride == 1)), None)

    @functools.cached_property
    def vector(self) -> int:
        """How many of those neighbours one instruction can move."""
        if self.contiguous is None or self.strides is None:
            return 1
        steps = [self.view.offset]
        for mode, stride in zip(self.modes, self.strides, strict=True):
            steps.append(mode.start if mode.axis == self.contiguous else stride)
        return gcd(max(1, min(self.array.align, CHUNK_BYTES) // self.view.dtype.itemsize), *map(divisor_of, steps))

    def with_mode(self, number: int, mode: Mode) -> Access:
        """Another tile of the same view. Along this mode it may pass the view's end, unless that is the array's."""
        origin = self.origin
        if origin is not None:
            own = origin.modes[number]
            whole = provable(origin.corner[own] == 0) and provable(mode.size == pycute.size(self.array.layout[own]))
            origin = origin._replace(clipped=(*origin.clipped[:number], not whole, *origin.clipped[number + 1 :]))
        return Access(self.view, (*self.modes[:number], mode, *self.modes[number + 1 :]), origin)

    def unclipped(self, axis: int) -> Access:
        """For a tile in which what lies past a slice's end along this axis does not matter."""
        assert self.origin is not None
        clipped = (cut and mode.axis != axis for mode, cut in zip(self.modes, self.origin.clipped, strict=True))
        return Access(self.view, self.modes, self.origin._replace(clipped=tuple(clipped)))

    def why_not_tma(self) -> str | None:
        """What keeps TMA from moving this tile, if anything."""
        name, itemsize = self.array.name, self.view.dtype.itemsize
        if self.gathers:
            return "it gathers"
        if self.origin is None or self.view.dtype != self.array.dtype:
            return f"it is not a plain slice of {name}"
        if self.contiguous is None:
            return f"{name} is contiguous along neither of its axes"
        modes = self.tma_modes()
        steps = [self.array.plain[mode].stride for mode in modes if mode != self.tma_mode(self.contiguous)]
        if self.array.align < CHUNK_BYTES or any(divisor_of(step) * itemsize % CHUNK_BYTES for step in steps):
            return f"the address or a stride of {name} is not a multiple of {CHUNK_BYTES} bytes"
        if self.vector * itemsize < CHUNK_BYTES:
            return f"its rows may not start at a multiple of {CHUNK_BYTES} bytes"
        if len(modes) + 2 * any(self.origin.clipped) > TMA_RANK:
            cut = ", and a slice's end takes 2 more" * any(self.origin.clipped)
            return f"TMA takes {TMA_RANK} modes, but {name} has {len(modes)}{cut}"
        if any(bounds(step)[0] < 1 for step in steps):
            return f"{name} is reversed or broadcast"
        lengths = [bounds(self.array.layout[mode].shape) for mode in modes]
        if not all(1 <= lo and hi < TMA_COORDINATES for lo, hi in lengths):
            return f"{name} is empty, or too long for 32-bit coordinates"
        clipped = [mode for mode, cut in zip(self.modes, self.origin.clipped, strict=True) if cut]
        if any(mode.axis in (None, self.contiguous) for mode in clipped) or len(clipped) > 1:
            return "it may overhang its slice along the contiguous axis, or along two axes"
        return None

    def fixed_end(self, axis: int) -> int | None:
        """The array's coordinate just past the tile along an axis, if that is a constant and no slice ends sooner.

        A tensor map that stops there makes TMA fill the tile's padding with zeros.
        """
        assert self.origin is not None
        number = next(number for number, mode in enumerate(self.modes) if mode.axis == axis)
        mode = self.modes[number]
        end = self.origin.corner[self.origin.modes[number]] + mode.start + mode.length
        return end if isinstance(end, int) and 0 < end < TMA_COORDINATES and not self.origin.clipped[number] else None

    def tma_modes(self) -> list[int]:
        """The array's modes that a tensor map needs: all but those that are broadcast and not part of the tile."""
        assert self.origin is not None
        used = [own for mode, own in zip(self.modes, self.origin.modes, strict=True) if mode.axis is not None]
        return [m for m, mode in enumerate(self.array.plain) if m in used or not provable(mode.stride == 0)]

    def tma_mode(self, axis: int) -> int:
        """The array's mode along an axis of the tile."""
        assert self.origin is not None
        return next(own for mode, own in zip(self.modes, self.origin.modes, strict=True) if mode.axis == axis)


def _strides(layout: object) -> tuple[Index, ...] | None:
    if not isinstance(layout, Layout) or pycute.depth(layout) > 1:
        return None
    return tuple(mode.stride for mode in layout)


def _origin(view: Tensor, modes: Sequence[Mode]) -> Origin | None:
    """Take a view's offset apart by its array's strides, which are variables, 0 or 1."""
    strides, own = _strides(view.data.layout), _strides(view.layout)
    if not strides or own is None or view.dtype != view.data.dtype:
        return None
    constants = [stride for stride in strides if not isinstance(stride, Var)]
    if any(stride not in (0, 1) for stride in constants) or constants.count(1) > 1:
        return None
    places = [next((m for m, stride in enumerate(strides) if provable(stride == step)), -1) for step in own]
    if -1 in places or len(set(places)) < len(places):
        return None
    zeros: dict[Var, int] = {stride: 0 for stride in strides if isinstance(stride, Var)}
    along_unit = evaluate(view.offset, zeros)
    corner = tuple(
        evaluate(view.offset, zeros | {stride: 1}) - along_unit if isinstance(stride, Var) else along_unit * stride
        for stride in strides
    )
    if not provable(view.data.layout(corner if len(corner) > 1 else corner[0]) == view.offset):
        return None
    lengths = [full_length(pycute.size(mode)) for mode in view.layout]
    clipped = (
        _is_clipped(mode, length, corner[place], pycute.size(view.data.layout[place]))
        for mode, length, place in zip(modes, lengths, places, strict=True)
    )
    return Origin(corner, tuple(places), tuple(clipped))


def _is_clipped(mode: Mode, length: Index, shift: Index, whole: Index) -> bool:
    """Whether a tile may reach elements of the array that are outside a view, which was meant to be `length` long."""
    if bounds(shift) != (0, 0) and (bounds(mode.start)[0] < 0 or bounds(shift)[0] < 0):
        return True
    if provable(mode.start + mode.length <= mode.size) or provable(shift + mode.size == whole):
        return False
    coordinates = pycute.make_identity_tensor(whole)
    if pycute.size(coordinates[shift:]) is mode.size:
        return False
    if isinstance(length, Expr) or not provable(mode.start + mode.length <= length):
        return True
    return pycute.size(coordinates[shift : shift + length]) is not mode.size
