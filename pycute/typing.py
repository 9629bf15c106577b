"""What counts as an integer."""

from __future__ import annotations

import sys
from abc import ABC
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

from pycute.errors import LayoutError, LayoutTypeError, described
from pycute.integers.expr import Expr

if TYPE_CHECKING:
    from types import EllipsisType

    from pycute.basis import Basis
    from pycute.layout import LayoutBase
    from pycute.swizzle import Swizzle
    from pycute.tensor import Tensor


class SympyValue(Protocol):
    """A sympy expression, told by an attribute so that a checker needs no types for sympy."""

    @property
    def is_Symbol(self) -> bool: ...


class Changing(Protocol):
    """A kernel's variable, which stands for its present value."""

    def get(self) -> int | Expr: ...


# How a shape nests is known only at run time, where it is checked. As a union, it would need a cast at each use.
# So would a size or an offset, which is an int, an `Expr`, an array or a coordinate as the operands decide.
IntTuple: TypeAlias = Any  # an integer, or a tuple of IntTuples
Mode: TypeAlias = tuple[Any, Any]  # the size and stride of one leaf

IntLike: TypeAlias = SupportsIndex | SympyValue  # Python's or numpy's integer, an `Expr`, or sympy's
IntTupleLike: TypeAlias = "IntLike | Basis | Sequence[IntTupleLike]"  # a shape or a stride, as a caller gives it
# In a slice, None or `:` keeps a mode. A kernel's tensor also takes `...`, an integer that was loaded, and a variable.
Coord: TypeAlias = "IntLike | Basis | slice | EllipsisType | Tensor | Changing | Sequence[Coord] | None"
Tiler: TypeAlias = "IntLike | LayoutBase | Swizzle | Sequence[Tiler] | None"
ModePath: TypeAlias = "int | tuple[int, ...] | list[int]"  # a mode, or the indices that lead to a nested one
# The type of the keys is invariant, so a union there would refuse a `dict[str, int]`.
Substitutions: TypeAlias = Mapping[Any, object]  # from a symbol, in any of its forms or by name, to its value


class Integer(ABC):  # noqa: B024
    """Python's and numpy's integers (not `bool`), `Expr`s, and whatever is added with `Integer.register`."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        if other is bool:
            return False
        return True if issubclass(other, Integral | Expr) else NotImplemented


def is_sympy(x: object) -> bool:
    # Whoever holds a sympy value has imported sympy already.
    return "sympy" in sys.modules and isinstance(x, sys.modules["sympy"].Expr)


def as_integer(x: object, role: str) -> int | Expr:
    """`x` as an `int` or an `Expr`. `role` says what it is for, should it be neither."""
    if type(x) is int or isinstance(x, Expr):
        return x
    if is_sympy(x):
        from pycute.integers.symbolic import from_sympy

        value: int | Expr = from_sympy(x)
        return value
    if isinstance(x, Integer):
        return int(x)  # type: ignore[call-overload, no-any-return]
    raise LayoutTypeError(f"{role} must be an integer, but got {described(x)}")


def as_constant(x: object, role: str) -> int:
    """`x` as an `int`, where a symbol will not do."""
    value = as_integer(x, role)
    if type(value) is not int:
        raise LayoutTypeError(f"{role} must be a known integer, but got {x!r}")
    return value


def as_width(bits: object) -> int:
    """The width of an element that the hardware can address."""
    if isinstance(bits, Real) and not isinstance(bits, bool):
        for width in (1, 2, 4, 8, 16, 32, 64, 128):
            if bits == width:
                return width
    given = bits if isinstance(bits, Real) else described(bits)
    raise LayoutError(f"An element's width is a power of two from 1 to 128 bits, not {given}.")
