"""Basis strides, which make a layout return coordinates in place of offsets."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise, zip_longest
from typing import Any, overload

from pycute.errors import MAX_DEPTH, LayoutError, too_deep
from pycute.integers.expr import Int
from pycute.integers.proofs import same
from pycute.typing import IntTuple, as_constant, as_integer

MAX_RANK = 1024


class ArithmeticTuple(tuple[IntTuple, ...]):
    """A coordinate that adds mode by mode, and is 0 in any modes that it lacks. It equals the plain tuple."""

    __slots__ = ()

    def __add__(self, other: IntTuple | Basis) -> ArithmeticTuple:
        if isinstance(other, Basis):
            other = other.coordinate()
        if not isinstance(other, tuple):
            if same(other, 0):
                return self
            raise LayoutError(f"cannot add the number {other!r} to the coordinate {self}")
        pairs = zip_longest(self, other, fillvalue=0)
        return ArithmeticTuple(_arithmetic(a) + _arithmetic(b) for a, b in pairs)

    __radd__ = __add__


def _arithmetic(x: IntTuple) -> IntTuple:
    return ArithmeticTuple(x) if type(x) is tuple else x


class Basis:
    """A stride that moves a coordinate: along one mode, or along several at once."""

    __slots__ = ()
    __array_ufunc__ = None

    @property
    def terms(self) -> tuple[ScaledBasis, ...]:
        """The step along each mode that moves."""
        raise NotImplementedError

    def coordinate(self, steps: Int = 1) -> ArithmeticTuple:
        """Where that many of these strides lead."""
        return sum((term.coordinate(steps) for term in self.terms), ArithmeticTuple())

    def __mul__(self, factor: Int) -> Basis | int:
        factor = as_integer(factor, "the factor of a basis stride")
        return _sum(ScaledBasis(term.scale * factor, term.path) for term in self.terms)

    def __rmul__(self, factor: Int) -> Basis | int:
        return self * factor

    def __neg__(self) -> Basis | int:
        return self * -1

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Basis):
            return _sum((*self.terms, *other.terms))
        return self if same(other, 0) else self.coordinate() + other

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other


class ScaledBasis(Basis):
    """A stride that moves a coordinate: `scale` steps along the mode that `path` leads to, outermost first."""

    __slots__ = ("_path", "_scale")

    def __init__(self, scale: Int, path: Iterable[int]) -> None:
        self._scale = as_integer(scale, "the scale of a basis stride")
        self._path = tuple(as_constant(i, "the mode of a basis stride") for i in path)
        if not self._path or not all(0 <= i < MAX_RANK for i in self._path):
            raise LayoutError(f"a basis stride needs one or more modes in 0..{MAX_RANK - 1}, but got {self._path}")

    @property
    def scale(self) -> Any:
        return self._scale

    @property
    def path(self) -> tuple[int, ...]:
        return self._path

    @property
    def terms(self) -> tuple[ScaledBasis, ...]:
        return (self,)

    def coordinate(self, steps: Int = 1) -> ArithmeticTuple:
        """Where that many of these strides lead."""
        value: IntTuple = self._scale * steps
        for i in reversed(self._path):
            value = ArithmeticTuple((*[0] * i, value))
        return value  # type: ignore[no-any-return]

    def __mul__(self, factor: Int) -> Basis | int:
        scale = self._scale * as_integer(factor, "the factor of a basis stride")
        return 0 if same(scale, 0) else ScaledBasis(scale, self._path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScaledBasis) and self._path == other._path and same(self._scale, other._scale)

    def __hash__(self) -> int:
        return hash((self._scale, self._path))

    def __reduce__(self) -> tuple[type[ScaledBasis], tuple[Int, tuple[int, ...]]]:
        return ScaledBasis, (self._scale, self._path)

    def _scale_text(self) -> str:
        text = str(self._scale)
        return f"({text})" if " " in text else text

    def __str__(self) -> str:
        return "@".join([self._scale_text(), *map(str, reversed(self._path))])

    def __repr__(self) -> str:
        unit = f"E({', '.join(map(str, self._path))})"
        return unit if same(self._scale, 1) else f"{self._scale_text()}*{unit}"


class BasisSum(Basis):
    """A stride along several modes at once, such as `E(0) + E(1)` for a diagonal. It reads as its coordinate does."""

    __slots__ = ("_terms",)

    def __init__(self, terms: tuple[ScaledBasis, ...]) -> None:
        self._terms = terms

    @property
    def terms(self) -> tuple[ScaledBasis, ...]:
        return self._terms

    def __len__(self) -> int:
        return len(self.coordinate())

    def __getitem__(self, mode: int) -> IntTuple:
        return self.coordinate()[mode]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, tuple):
            return self.coordinate() == other
        return isinstance(other, BasisSum) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(self.coordinate())

    def __reduce__(self) -> tuple[type[BasisSum], tuple[tuple[ScaledBasis, ...]]]:
        return BasisSum, (self._terms,)

    def __str__(self) -> str:
        return "+".join(map(str, self._terms)).replace("+-", "-")

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._terms))


def _sum(terms: Iterable[ScaledBasis]) -> Basis | int:
    """The one way to write a sum: in order of mode, without zeros, and bare if one term or none is left."""
    scales: dict[tuple[int, ...], Int] = {}
    for term in terms:
        scales[term.path] = scales.get(term.path, 0) + term.scale
    left = tuple(ScaledBasis(scales[path], path) for path in sorted(scales) if not same(scales[path], 0))
    for outer, inner in pairwise(left):
        if inner.path[: len(outer.path)] == outer.path:
            raise LayoutError(f"cannot add {outer} to {inner}: one is a number where the other is a coordinate")
    return BasisSum(left) if len(left) > 1 else left[0] if left else 0


def terms_of(stride: Basis | Int) -> tuple[ScaledBasis, ...]:
    """The steps that a stride takes along each mode of a coordinate. A number takes none."""
    return stride.terms if isinstance(stride, Basis) else ()


def scales_of(stride: Basis | Int) -> list[Int]:
    """The integers in a stride."""
    return [term.scale for term in stride.terms] if isinstance(stride, Basis) else [stride]


@overload
def E() -> int: ...
@overload
def E(mode: int, /, *path: int) -> ScaledBasis: ...
def E(*path: int) -> ScaledBasis | int:
    """The unit stride along one mode of a coordinate. With no mode it is the integer 1.

    >>> print(E(0), 4 * E(1), E(1, 0))
    1@0 4@1 1@0@1
    """
    return ScaledBasis(1, path) if path else 1


def make_basis_like(shape: IntTuple, *path: int) -> IntTuple:
    """The unit stride of each leaf of `shape`.

    >>> make_basis_like((4, (2, 3)))
    (E(0), (E(1, 0), E(1, 1)))
    """
    if isinstance(shape, tuple):
        if len(path) > MAX_DEPTH:
            raise too_deep()
        return tuple(make_basis_like(mode, *path, i) for i, mode in enumerate(shape))
    return E(*path)
