"""Where a tile's elements are kept, and numpy's views of them: transposes, reshapings and slices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Self, TypeAlias

import numpy as np

from emit.lang import Index, TraceError
from emit.lang.trace import Named, tracer
from emit.tile import graph, recording
from emit.tile.graph import Cell, Operand
from emit.tile.shapes import Axis, Key, Part, Shape, as_shape, listed, long_sides, nth, numbered, parts_of
from pycute import Layout, idx2crd
from pycute.integers.expr import Expr, variables

Source: TypeAlias = Callable[[Sequence[Index]], Sequence[Index]]  # from a coordinate in one tile to one in another


class Storage:
    """What a tile and its views share.

    An update in the loop or branch that made the tile just gives it a new cell. One from further in must write the old
    cell, which is then mutable.
    """

    def __init__(self, cell: Cell) -> None:
        state = tracer()
        self.cells, self.block = [cell], state.blocks[-1]  # all that it has had
        state.define(self, cell.line)

    @property
    def cell(self) -> Cell:
        return self.cells[-1]

    def read(self) -> Cell:
        if self not in tracer().live:
            raise TraceError(
                f"{self.cell.name or 'a tile'}, made at {self.cell.line}, is used outside its emit.loop or emit.when; "
                "carry it out in a tile made beforehand, as in x = tile.zeros(...) and then x[:] = ..."
            )
        return self.cell

    def write(self, value: Operand) -> None:
        line, cell = recording.here(), self.read()
        if self.block is tracer().blocks[-1]:
            self.cells.append(Cell(cell.shape, cell.dtype, line, cell.name))
        else:
            cell.mutable, cell.tf32 = True, False
        recording.add(graph.Map(line, "copy", out=self.cell, inputs=[value]))


class Viewable(Named):
    """A shape over a `Storage`. `read` gives the operand that a step takes, and `write` updates the storage.

    A view wraps the two functions of the tile that it views. One that repeats elements has no `write`.
    """

    _write: Callable[[Self], None] | None

    def __init__(
        self, shape: Shape, data: Storage, read: Callable[[], Operand], write: Callable[..., None] | None
    ) -> None:
        self.shape, self.dtype = shape, data.cell.dtype
        self.data, self._read, self._write = data, read, write

    def _makings(self) -> list[object]:
        if self.data in tracer().live:
            return []
        formulas = (cell.formula.value for cell in self.data.cells if cell.formula)
        return [*self.data.cells, *(x for formula in formulas for x in variables(formula))]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> Self:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """A view with its axes in this order, or reversed."""
        given = listed(axes) or tuple(reversed(range(self.ndim)))
        order = [self._axis(axis) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise TraceError(f"{given} is not an order of the {self.ndim} axes of {self}")
        back = [order.index(axis) for axis in range(self.ndim)]
        return self._view([self.shape[axis] for axis in order], order, lambda x: self._assign(x.transpose(back)))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """A view with the same elements in row-major order. One side may be -1."""
        given = listed(shape)
        known = prod(length for length in given if length != -1)
        wanted = as_shape([self.size // max(known, 1) if n == -1 and given.count(-1) == 1 else n for n in given])
        if prod(wanted) != self.size:
            raise TraceError(f"{self} has {self.size} elements, so it cannot take the shape {given}")

        def write(x: Self) -> None:
            self._assign(x.reshape(self.shape))

        long = [axis for axis, length in enumerate(self.shape) if length > 1]
        if [self.shape[axis] for axis in long] == [length for length in wanted if length > 1]:
            axes = iter(long)
            return self._view(wanted, [next(axes) if length > 1 else None for length in wanted], write)
        number = Layout.row_major(wanted)
        return self._rearranged(wanted, lambda at: idx2crd(number(tuple(at)), self.shape[::-1])[::-1], write)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.data.cell.name or 'tile'} of shape {self.shape}>"

    def _adopt(self, name: str) -> None:
        self.data.cell.name = self.data.cell.name or name

    def _picked(self, key: Key) -> Self:
        parts = parts_of(key, self.shape)
        own = [part for part in parts if part is not None]
        shape = tuple(1 if part is None else len(part) for part in parts if not isinstance(part, int | Expr))
        if all(
            (isinstance(part, range) and part == range(n)) or n == 1 for part, n in zip(own, self.shape, strict=True)
        ):
            return self.reshape(shape)

        def source(at: Sequence[Index]) -> list[Index]:
            kept = iter(at)
            places = [part if isinstance(part, int | Expr) else nth(part, next(kept)) for part in parts]
            return [place for place, part in zip(places, parts, strict=True) if part is not None]

        return self._rearranged(shape, source, functools.partial(self._assign_part, own))

    def _axis(self, axis: int) -> int:
        if not isinstance(axis, int | np.integer) or not -self.ndim <= axis < self.ndim:
            raise TraceError(f"{self} has {self.ndim} axes, so it has no axis {axis!r}")
        return int(axis) % self.ndim

    def _axes(self, axis: Axis) -> list[int]:
        if axis is None:
            return list(range(self.ndim))
        axes = [self._axis(each) for each in (axis if isinstance(axis, tuple | list) else (axis,))]
        if len(set(axes)) < len(axes):
            raise TraceError(f"{axis} names an axis twice")
        return axes

    def _view(self, shape: Sequence[int], axes: Sequence[int | None], write: Callable[[Self], None] | None) -> Self:
        """A view whose axes are these of this tile's, or new ones along which it repeats."""

        def read() -> Operand:
            cell, own = self._read()
            return Operand(cell, tuple(None if axis is None else own[axis] for axis in axes))

        return type(self)(tuple(shape), self.data, read, write)

    def _rearranged(self, shape: Shape, source: Source, write: Callable[[Self], None] | None = None) -> Self:
        """A view whose element at a coordinate is this tile's at `source` of it. Each use reads this tile anew."""

        def read() -> Operand:
            line, (cell, axes) = recording.here(), self._read()
            out = Cell(long_sides(shape), self.dtype, line)
            coordinates = graph.coordinates_of(out.shape)
            long = iter(coordinates)
            places = source([next(long) if length > 1 else 0 for length in shape])
            own = tuple(places[axes.index(axis)] for axis in range(len(cell.shape)))
            step = graph.Rearrange(line, coordinates, own, out=out, inputs=[cell.whole])
            recording.add(step)
            return Operand(out, numbered(shape))

        return type(self)(shape, self.data, read, write)

    def _assign(self, value: Self) -> None:
        raise NotImplementedError

    def _assign_part(self, parts: Sequence[Part], value: Self) -> None:
        raise NotImplementedError
