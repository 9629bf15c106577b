"""A loader and a store for matrices whose rows, columns and batches are each made of several modes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import TypeVar

import pycute
from emit import dtypes, lang
from emit.lang import Index, MBarrier, Tensor
from emit.ops import VECTOR_BYTES
from emit.parts.epilogue import Epilogue
from emit.parts.loaders import Place, TmaLoader
from emit.parts.roles import Consumer
from emit.parts.tile_store import TileStore, _for_tma
from pycute import ComposedLayout, E, Layout, ceil_div, gmma_atom, idx2crd, make_layout, provable, tile_to_shape
from pycute.analysis.boxes import MAX_RANK as TMA_RANK

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Nest:
    """Says which modes of a flat tensor make a matrix's rows and its columns, and how far a tile reaches along each.

    The tensor's modes are the first of the rows, the first of the columns, the other rows, the other columns, and then
    the batches. Only the first two may be contiguous. A tile is a box, which spans at most two modes of each kind.

    >>> tensor = pycute.Tensor(None, Layout((48, 64, 10, 3), (64, 1, 3072, 30720)))
    >>> print(Nest(rows=(16, 2), columns=(64,)).matrix(tensor).layout)
    (((16,2),(3,5)),(64,1),3):(((64,3072),(1024,6144)),(1,64),30720)
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def tile(self) -> tuple[int, int]:
        return prod(self.rows), prod(self.columns)

    @staticmethod
    def flat(rows: Sequence[_Item], columns: Sequence[_Item], batches: Sequence[_Item] = ()) -> tuple[_Item, ...]:
        """Something for each mode, in the tensor's order."""
        return rows[0], columns[0], *rows[1:], *columns[1:], *batches

    def groups(self, items: Sequence[_Item]) -> tuple[tuple[_Item, ...], ...]:
        """The reverse of `flat`."""
        middle, end = len(self.rows) + 1, len(self.rows) + len(self.columns)
        return (items[0], *items[2:middle]), (items[1], *items[middle:end]), tuple(items[end:])

    def box(self, rank: int) -> tuple[int, ...]:
        """A tile's extent along each mode of the tensor."""
        return (*self.flat(self.rows, self.columns), *[1] * rank)[:rank]

    def counts(self, shape: Sequence[Index]) -> tuple[tuple[Index, ...], ...]:
        """How many tiles there are along each mode of the rows, of the columns and of the batches."""
        return self.groups(list(map(ceil_div, shape, self.box(len(shape)))))

    def sizes(self, shape: Sequence[Index]) -> tuple[Index, ...]:
        """The shape of `matrix`."""
        return tuple(extent * prod(n) for extent, n in zip((*self.tile, 1), self.counts(shape), strict=True))

    def matrix(self, tensor: _Tensor) -> _Tensor:
        """The tensor as (row, column, batch). Rows and columns go through one box after another, overhangs included."""
        counts, strides, modes = self.counts(tensor.shape), self.groups(tensor.layout.stride), []
        for box, count, stride in zip((self.rows, self.columns), counts, strides, strict=False):
            steps = [step * extent for step, extent in zip(stride, box, strict=True)]
            modes.append(make_layout(_spanned(box, stride), _layout(count, steps)))
        return tensor.view(make_layout(*modes, _layout(counts[2], strides[2])), tensor.offset)

    def tma_tensor(self, tensor: Tensor, *, tf32: bool = False) -> lang.TmaTensor:
        """As `emit.tma_tensor`, but with any number of modes, if those past five lie within 16 GiB."""
        whole, coordinates = _folded(tensor, self)
        source = lang.tma_tensor(whole, tf32=tf32)
        return source.view(coordinates, source.offset)

    def place(self, shape: Sequence[Index], place: Place) -> Place:
        """From a tile's numbers in the matrix, its number along each mode of the tensor."""
        numbers = (idx2crd(at, n) if n else () for at, n in zip(place, self.counts(shape), strict=True))
        return self.flat(*numbers)

    def tile_at(self, place: Place, tensor: _Tensor) -> _Tensor:
        """The tile that has these numbers along the modes of the tensor."""
        corner = tuple(at * extent for at, extent in zip(place, self.box(len(place)), strict=True))
        rows, columns, _ = self.groups(tensor.layout.stride)
        layout = make_layout(_spanned(self.rows, rows), _spanned(self.columns, columns))
        return tensor.view(layout, pycute.domain_offset(corner, tensor).offset)


def _layout(sizes: Sequence[Index], strides: Sequence[Index]) -> Layout:
    if len(sizes) > 1:
        return Layout(tuple(sizes), tuple(strides))
    return Layout(*sizes, *strides) if sizes else Layout(1, 0)


def _spanned(box: Sequence[int], strides: Sequence[Index]) -> Layout:
    kept = [mode for mode, extent in enumerate(box) if extent > 1]
    return _layout([box[mode] for mode in kept], [strides[mode] for mode in kept])


def _folded(tensor: Tensor, nest: Nest) -> tuple[Tensor, Layout]:
    """The same memory in the five modes that TMA allows, and the layout from the tensor's coordinates to those.

    A box does not span the modes that are left over, so they only move its corner. One mode that counts 16 bytes at a
    time can do that for them all.
    """
    shape, strides, rank = tensor.shape, tensor.layout.stride, pycute.rank(tensor)
    if rank <= TMA_RANK:
        return tensor, Layout(shape, tuple(map(E, range(rank))))
    order = sorted(range(rank), key=lambda mode: mode > 1 and nest.box(rank)[mode] == 1)
    kept, unit = order[: TMA_RANK - 1], VECTOR_BYTES // tensor.dtype.itemsize
    steps = {mode: strides[mode] // unit for mode in order[TMA_RANK - 1 :]}
    length = 1 + sum((shape[mode] - 1) * step for mode, step in steps.items())
    layout = Layout((*(shape[mode] for mode in kept), length), (*(strides[mode] for mode in kept), unit))
    moves = (E(kept.index(mode)) if mode in kept else steps[mode] * E(TMA_RANK - 1) for mode in range(rank))
    return tensor.view(layout, tensor.offset), Layout(shape, tuple(moves))


class NestedLoader(TmaLoader):
    """Loads tiles of `nest.matrix(operand)`. The operand has any number of modes, within 16 GiB if they are over five.

    `source` is what TMA is to read, if that is not the operand itself but, say, its `tma_im2col`.
    """

    def __init__(
        self,
        operand: Tensor,
        nest: Nest,
        cluster: tuple[int, int] = (1, 1),
        shared_along: int = 0,
        source: lang.TmaTensor | None = None,
    ) -> None:
        super().__init__(operand[None, None, *[0] * (pycute.rank(operand) - 2)], nest.tile, cluster, shared_along)
        source = nest.tma_tensor(operand, tf32=operand.dtype == dtypes.float32) if source is None else source
        along, across = (nest.columns, nest.rows) if self._contiguous else (nest.rows, nest.columns)
        self._source, self._run = nest.matrix(source), along[0]
        inner, part = next(n for n in across if n > 1), prod(across) // self.sharers
        self._turns |= self.sharers > 1 and part % inner > 0 and inner % part > 0

    def starting(self, place: Place) -> TmaLoader:
        """One to stand in for this while it loads a tile's steps in order, from `place` on, with no division."""
        return _Walk(self, place)

    def layout(self, stages: int) -> Layout | ComposedLayout:
        """Under the widest swizzle that the box's contiguous mode fills."""
        bits = dtypes.bits(self.dtype)
        span = gcd(128, self._run * bits // 8)
        atom = gmma_atom(("MN", "K")[self._contiguous] + (f"_SW{span}" if span > 16 else "_INTER"), bits)
        return tile_to_shape(atom, (*self._tile, stages), (0, 1, 2) if self._contiguous else (1, 0, 2))


class _Walk(NestedLoader):
    """Loads one step after another. The steps count along K's modes as an odometer does, which needs no division."""

    def __init__(self, loader: NestedLoader, place: Place) -> None:
        vars(self).update(vars(loader))
        first, _ = loader._part((place[0], 0, place[2]), pycute.make_identity_tensor(self._tile))  # type: ignore[arg-type]
        assert isinstance(first, lang.TmaTensor)
        self._first, steps = first.located(), self._source.layout[1][1]
        self._steps = Layout(pycute.flatten((steps.shape,)), pycute.flatten((steps.stride,)))
        self._digits = [lang.variable(digit, name="step") for digit in idx2crd(place[1], self._steps.shape)]

    def load(self, place: Place, stage: Tensor, full: MBarrier) -> None:
        super().load(place, stage, full)
        carry: Index = 1
        for digit, count in zip(self._digits[:-1], self._steps.shape, strict=False):
            following = digit.get() + carry
            carry = lang.let(lang.where(following == count, 1, 0))
            digit.set(lang.where(following == count, 0, following))
        self._digits[-1].advance(carry)

    def _part(self, place: Place, stage: Tensor) -> tuple[pycute.Tensor, Tensor]:
        corner = pycute.Tensor(None, self._steps, self._first.offset)[tuple(digit.get() for digit in self._digits)]
        return self._first.view(self._first.layout, corner), super()._part(place, stage)[1]


class NestedStore(TileStore):
    """Stores tiles of `nest.matrix(D)`. `locate` takes a tile's place in that matrix, and gives the one for `write`."""

    def __init__(
        self, D: Tensor, nest: Nest, tile: tuple[int, int], me: Consumer, *, slots: int = 2, spare: int = 0
    ) -> None:
        self._nest, rank = nest, pycute.rank(D)
        runs = (extent for extent, stride in zip(nest.box(2), D.layout.stride, strict=False) if provable(stride == 1))
        slots *= min(runs, default=0) * D.dtype.itemsize >= VECTOR_BYTES
        super().__init__(D, tile, me, slots=slots, spare=spare - 2 * max(0, rank - 3))  # Two places are kept.
        if self._slots and rank > TMA_RANK:
            whole, coordinates = _folded(D, nest)
            mD = _for_tma(whole, int(not self._transposed))
            if mD is not None and all(provable(x >= 0) for x in D.layout.stride):
                self._mD = mD.view(coordinates, mD.offset)
                self._leader = lang.elect() & (me.warp % self._warps == 0)

    def locate(self, place: Place) -> Place:
        first, *others = self._nest.place(self._D.shape, place)
        if len(others) >= TMA_RANK:  # A tile that only completes a cluster must lie where TMA will clip it.
            rows, columns, _ = self._nest.counts(self._D.shape)
            first = lang.where((place[0] < prod(rows)) & (place[1] < prod(columns)), first, rows[0])
        return super().locate((first, *others))

    def prefetch(self, epilogue: Epilogue, place: Place, spare: int) -> Sequence[Epilogue]:
        plain = self._nest.box(2) == self._tile  # Only then is the count of registers right.
        return super().prefetch(epilogue, place, (spare - max(0, len(place) - 3)) * plain)

    def _last_place(self) -> list[int]:
        return [2**31 // extent - 2 for extent in self._nest.box(pycute.rank(self._D))]

    def _tile_at(self, place: Place, tensor: _Tensor) -> _Tensor:
        return self._nest.tile_at(place, tensor)

    def _run(self, width: int) -> int:
        return min(super()._run(width), (self._nest.rows if self._transposed else self._nest.columns)[0])
