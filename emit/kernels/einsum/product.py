"""A product of matrices whose modes are nested, in the form that the kernels take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

import pycute
from emit import lang
from emit.dtypes import DType
from emit.kernels.einsum.direct import plan_direct
from emit.kernels.einsum.modes import box_for
from emit.kernels.gemm.operands import checked_sum_type
from emit.kernels.gemm.portable.plan import planes
from emit.kernels.gemm.problem import Problem, Term
from emit.lang import Index, Tensor
from emit.ops import MAX_INDEX32, Builder, View
from emit.parts import CrossedStore, Epilogue, Nest, NestedLoader
from pycute import round_up

Mask = tuple[pycute.Tensor, Sequence[Index]]  # coordinates, and the shape that they must lie within


def check_types(operands: dict[str, View]) -> None:
    """Refuse what `gemm` would, under the caller's names for one or two operands."""
    views = list(operands.values())
    try:
        checked_sum_type(views[0], views[-1])
    except TypeError:
        given = " and ".join(f"{name} is {x.dtype}" for name, x in operands.items())
        raise TypeError(
            f"{given}, but operands must have one type: float16, bfloat16, float32, float64, int8, uint8, complex64, "
            "complex128 or 8-bit floats"
        ) from None


@dataclass(frozen=True)
class Operand:
    """A or B as a kernel gets it: one plane, or two if it is complex, and how its modes make a matrix."""

    planes: tuple[View | Tensor, ...]
    nest: Nest

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self.planes if isinstance(x, Tensor)]

    @property
    def shape(self) -> Sequence[Index]:
        """Of the flat modes that the nest groups."""
        return self.planes[0].shape

    def sizes(self) -> tuple[Index, Index]:
        """Of its matrix, in whole tiles. Their numbers are said to fit 32 bits, so that dividing them is quick."""
        rows, depth = (
            extent * lang.let(prod(counts), 1, min(int(pycute.bounds(prod(counts))[1]), MAX_INDEX32), name="tiles")
            for extent, counts in zip(self.nest.tile, self.nest.counts(self.shape), strict=False)
        )
        return rows, depth

    def loader(self, cluster: tuple[int, int], shared_along: int) -> NestedLoader:
        return NestedLoader(self.tensors[0], self.nest, cluster, shared_along)

    def matrices(self) -> list[Tensor]:
        """For threads to load: each plane as (row, k, batch)."""
        return [self.nest.matrix(x) for x in self.tensors]

    def masks(self) -> list[Mask]:
        """Which of their elements exist."""
        return [(self.nest.matrix(pycute.make_identity_tensor(tuple(self.shape))), self.shape)]


def read_plainly(view: View, nest: Nest) -> Operand:
    return Operand(planes(view), nest)


class Mode(NamedTuple):
    """M, N or K: the sizes that it is made of, and the narrowest type that is contiguous along the first, if any."""

    sizes: tuple[int, ...]
    itemsize: int
    exact: bool = False
    crossed: bool = False  # whether the result is contiguous along the second, and a `CrossedStore` is to write it

    def box(self, extent: int) -> tuple[int, ...]:
        if self.crossed:
            return extent // CrossedStore.SIDE, CrossedStore.SIDE, *[1] * (len(self.sizes) - 2)
        return box_for(self.sizes, extent, self.itemsize, self.exact)


@dataclass(frozen=True)
class NestedProduct:
    """A GEMM's `Problem`, but each of its views has modes in a `Nest`'s order. `ranks` counts those of M, N and K.

    `readers` make the kernel's operand of A's view and of B's. Another reader may see other data through a view.
    """

    problem: Problem
    ranks: tuple[int, int, int]
    readers: tuple[Callable[[View, Nest], Operand], ...] = (read_plainly, read_plainly)
    crossed: bool = False  # whether `Mode.crossed` holds of M or N
    exact: bool = False  # whether A's tiles may overhang K only along its first mode

    def _groups(self, items: Sequence[int], rows: int, columns: int) -> tuple[tuple[int, ...], ...]:
        return Nest((1,) * self.ranks[rows], (1,) * self.ranks[columns]).groups(items)

    @property
    def modes(self) -> tuple[Mode, Mode, Mode]:
        a, b, d = self.problem.a, self.problem.b, self.problem.d
        (m, n, _), k = self._groups(d.shape, 0, 1), self._groups(a.shape, 0, 2)[1]

        def mode(sizes: tuple[int, ...], *sides: tuple[View, int]) -> Mode:
            return Mode(sizes, min((x.itemsize for x, at in sides if x.strides[at] == 1), default=0))

        rows, columns = (self.crossed and strides[1:2] == (1,) for strides in self._groups(d.strides, 0, 1)[:2])
        return (
            mode(m, (a, 0), (d, 0))._replace(crossed=rows),
            mode(n, (b, 0), (d, 1))._replace(crossed=columns),
            mode(k, (a, 1), (b, 1))._replace(exact=self.exact),
        )

    @property
    def batches(self) -> int:
        return prod(self._groups(self.problem.d.shape, 0, 1)[2])

    def plain(self) -> Problem:
        """A product of plain matrices of these sizes, whose rows lie as these do. It is only for the cost models."""
        m, n, k = (prod(mode.sizes) for mode in self.modes)

        def matrix(x: View, *shape: int) -> View:
            return replace(x, shape=(*shape, self.batches), strides=(*x.strides[:2], 16 * prod(shape)))

        a, b, d = matrix(self.problem.a, m, k), matrix(self.problem.b, n, k), matrix(self.problem.d, m, n)
        return self.problem._replace(
            terms=(Term(a, b),), d=d, epilogue=self.problem.epilogue.map(lambda x: matrix(x, m, n))
        )

    def transposed(self) -> Self:
        """The same work with M and N exchanged."""
        rows, columns, batches = self._groups(range(self.problem.d.ndim), 0, 1)
        order, (m, n, k), old = Nest.flat(columns, rows, batches), self.ranks, self.problem
        epilogue = old.epilogue.map(lambda x: x.permute(order))
        problem = old._replace(terms=(Term(old.b, old.a),), d=old.d.permute(order), epilogue=epilogue)
        return replace(self, problem=problem, ranks=(n, m, k), readers=self.readers[::-1])

    def tiled(self, tile: Sequence[int]) -> tuple[Operand, Operand, Nest]:
        """For tiles of (M, N, K): the kernel's operands, and the nest of its result."""
        m, n, k = (mode.box(extent) for mode, extent in zip(self.modes, tile, strict=True))
        return self.readers[0](self.problem.a, Nest(m, k)), self.readers[1](self.problem.b, Nest(n, k)), Nest(m, n)

    def in_splits(self, builder: Builder, splits: int, dtype: DType, launch: Callable[[Self], None]) -> None:
        """Launch it. If K is split, the splits are the first of the result's batches, and another launch adds them."""
        if splits == 1:
            return launch(self)
        d, at = self.problem.d, self.ranks[0] + self.ranks[1]
        order = sorted(range(d.ndim), key=lambda mode: mode != int(d.strides[0] != 1))[::-1]
        shape = [d.shape[mode] for mode in order]
        room = builder.scratch((splits, *shape[:-1], round_up(shape[-1], 4)), dtype)[..., : shape[-1]]
        places = [1 + order.index(mode) for mode in range(d.ndim)]
        partials = room.permute(*places[:at], 0, *places[at:])
        launch(replace(self, problem=self.problem._replace(d=partials, epilogue=Epilogue(), factors=(None, None))))
        return plan_direct(builder, [room.permute(*places, 0)], d, self.problem.epilogue, dtype, self.problem.factors)
