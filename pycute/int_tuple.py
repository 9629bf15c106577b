"""Nested tuples of integers: shapes, strides and coordinates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from pycute.basis import Basis, ScaledBasis
from pycute.errors import MAX_DEPTH as MAX_DEPTH
from pycute.errors import LayoutError, LayoutTypeError, too_deep
from pycute.integers import expr
from pycute.integers.proofs import HOW_TO_DECLARE, ceil_quotient, quotient, same
from pycute.notebook import Pictured
from pycute.nvidia_names import forwarder
from pycute.typing import Coord, Integer, IntTuple, IntTupleLike, ModePath, as_constant, as_integer, is_sympy

if TYPE_CHECKING:
    from pycute.layout import Layout
    from pycute.swizzle import ComposedLayout, Swizzle

MAX_LEAVES = 1024
NESTED = (tuple, list)  # a list is read as a tuple, and never returned


class Shaped(Pictured):
    """A layout or a tensor: functions of tuples see its shape, and rearrange its modes."""

    __slots__ = ()

    @property
    def shape(self) -> IntTuple:
        raise NotImplementedError

    def size(self) -> Any:
        """The number of coordinates."""
        return product(self.shape)

    def _as_size(self) -> Any:
        """What this stands for where a size is expected, as in `ceil_div`. A kernel's integer gives its value."""
        return self.size()

    def cosize(self) -> Any:
        """A number above every offset: the length of a buffer that holds them all."""
        raise NotImplementedError

    def _through(self, swizzled: ComposedLayout | Swizzle) -> Shaped:
        """The composition with a swizzled layout, for whatever is not a plain layout."""
        raise NotImplementedError

    def _with_layout(self, change: Callable[[Layout], Layout]) -> Self:
        """The same thing, with `change` applied to the plain `Layout` at its heart."""
        raise NotImplementedError


LayoutLike = TypeVar("LayoutLike", bound=Shaped)


@overload
def rearranged(x: LayoutLike, change: Callable[[IntTuple], IntTuple]) -> LayoutLike: ...
@overload
def rearranged(x: IntTuple, change: Callable[[IntTuple], IntTuple]) -> IntTuple: ...
def rearranged(x: Shaped | IntTuple, change: Callable[[IntTuple], IntTuple]) -> Shaped | IntTuple:
    """Apply `change` to a tuple, or to both the shape and the stride of a layout or tensor."""
    if isinstance(x, Shaped):
        return x._with_layout(lambda layout: type(layout)(change(layout.shape), change(layout.stride)))
    return change(x)


def is_tuple(x: object) -> bool:
    """Whether `x` is a tuple of modes, and not one leaf."""
    return isinstance(x, tuple)


def is_int(x: object) -> bool:
    """Whether `x` is one integer, known or symbolic."""
    return isinstance(x, Integer) or (is_sympy(x) and x.is_integer is not False and not x.is_Float)  # type: ignore[attr-defined]


def text(x: object, depth: int = 0) -> str:
    """As CuTe prints it: `(4,(2,3))`. Errors show what they were given, so this refuses what is far too deep."""
    if isinstance(x, NESTED):
        if depth > 2 * MAX_DEPTH:
            raise too_deep()
        return f"({','.join([str(mode) if type(mode) is int else text(mode, depth + 1) for mode in x])})"
    return "_" if x is None else str(x)


def checked(x: object, leaf: Callable[[Any], object], depth: int = 0) -> IntTuple:
    """`x` with tuples for lists and `leaf` applied to each leaf, within the limits."""
    if not isinstance(x, NESTED):
        return leaf(x)
    if depth >= MAX_DEPTH:
        raise too_deep()
    modes = []
    count = 0
    for mode in x:
        mode = checked(mode, leaf, depth + 1) if type(mode) is not int and isinstance(mode, NESTED) else leaf(mode)
        modes.append(mode)
        count += (len(leaves(mode)) or 1) if type(mode) is not int and isinstance(mode, NESTED) else 1
        if count > MAX_LEAVES:
            raise LayoutError(f"a tuple has more leaves than the limit of {MAX_LEAVES}")
    return tuple(modes)


def as_size(x: object) -> expr.Int:
    if type(x) is int and x > 0:
        return x
    value: expr.Int = as_integer(x, "a size")
    if expr.bounds(value)[1] < 1:
        raise LayoutError(f"a size must be at least 1, but got {x!r}")
    return value


def as_stride(x: object) -> expr.Int | Basis:
    if isinstance(x, ScaledBasis):
        return 0 if same(x.scale, 0) else x
    stride: expr.Int | Basis = x if isinstance(x, Basis) else as_integer(x, "a stride")
    return stride


def as_int_tuple(x: object, role: str) -> IntTuple:
    return checked(x, lambda leaf: as_integer(leaf, role))


def make_shape(*modes: IntTupleLike) -> IntTuple:
    """A checked tuple of sizes, each at least 1."""
    return checked(modes, as_size)


def make_stride(*modes: IntTupleLike) -> IntTuple:
    """A checked tuple of strides."""
    return checked(modes, as_stride)


Shape, Stride = make_shape, make_stride


def shape_of(x: Shaped | IntTuple) -> IntTuple:
    return x.shape if isinstance(x, Shaped) else x


def wrap(x: IntTuple) -> tuple[IntTuple, ...]:
    """The modes of `x`: a bare leaf is one mode."""
    return x if type(x) is tuple else tuple(x) if isinstance(x, NESTED) else (x,)


def leaves(x: IntTuple, depth: int = 0) -> tuple[Any, ...]:
    if not isinstance(x, NESTED):
        return (x,)
    if depth > MAX_DEPTH + 2:  # the algebra pairs up trees that are at the limit
        raise too_deep()
    found: list[object] = []
    for mode in x:
        if type(mode) is not int and isinstance(mode, NESTED):
            found += leaves(mode, depth + 1)
        else:
            found.append(mode)
    return tuple(found)


@overload
def flatten(x: LayoutLike) -> LayoutLike: ...
@overload
def flatten(x: IntTuple) -> tuple[IntTuple, ...]: ...
def flatten(x: Shaped | IntTuple) -> Shaped | tuple[IntTuple, ...]:
    """The leaves of a tuple, or a layout or tensor without its nesting.

    >>> flatten((2, (3, (4,))))
    (2, 3, 4)
    """
    if isinstance(x, Shaped):
        return rearranged(x, leaves) if isinstance(x.shape, tuple) else x
    return leaves(x)


def unflatten(values: Iterable[object], profile: IntTuple) -> IntTuple:
    """Nest `values` as `profile` is nested.

    >>> unflatten((1, 2, 3), (0, (0, 0)))
    (1, (2, 3))
    """
    values = tuple(values)
    if len(values) != len(leaves(profile)):
        raise LayoutError(f"{text(values)} does not have one value for each leaf of {text(profile)}")
    return _nest(iter(values), profile)


def _nest(values: Iterator[object], profile: IntTuple) -> IntTuple:
    if not isinstance(profile, NESTED):
        return next(values)
    return tuple([next(values) if type(mode) is int else _nest(values, mode) for mode in profile])


def shallow(x: IntTuple) -> IntTuple:
    """`x`, once it is known to be within the limit on nesting, so that a walk over it ends."""
    if isinstance(x, NESTED):
        for mode in x:
            if type(mode) is not int:
                leaves(mode, 1)
    return x


def paired(a: IntTuple, b: IntTuple) -> Iterable[tuple[IntTuple, IntTuple]]:
    """The modes of two tuples side by side."""
    if not (isinstance(a, NESTED) and isinstance(b, NESTED) and len(a) == len(b)):
        raise LayoutError(f"{text(a)} and {text(b)} do not have matching modes")
    return zip(shallow(a), b, strict=True)


def mode_path(path: tuple[ModePath, ...], mode: ModePath | None) -> tuple[int, ...]:
    """The indices that lead to a mode, given one by one, or as a list as in the DSL's `mode=[0, 1]`."""
    if path and mode is not None:
        raise LayoutError(f"a mode is given twice, as {text(path)} and as mode={text(mode)}")
    if len(path) == 1 and type(path[0]) is int:
        return (path[0],)
    return tuple(as_constant(i, "a mode") for i in leaves(path if mode is None else mode))


def mode_at(x: IntTuple, path: tuple[int, ...]) -> IntTuple:
    """The mode of a tuple that the indices lead to."""
    for i in path:
        modes = wrap(x)
        if not -len(modes) <= i < len(modes):
            raise LayoutError(f"{text(x)} has no mode {i}")
        x = modes[i]
    return x


def shape(x: Shaped | IntTuple, *path: ModePath, mode: ModePath | None = None) -> IntTuple:
    """The shape of a layout or tensor, or of the mode that the indices lead to. A tuple is its own shape.

    >>> shape((4, (2, 3)), 1), shape((4, (2, 3)), mode=[1, 0])
    ((2, 3), 2)
    """
    return mode_at(shape_of(x), mode_path(path, mode)) if path or mode is not None else shape_of(x)


def product(x: IntTuple) -> Any:
    """The product of all the leaves."""
    if type(x) is int:
        return x
    if not isinstance(x, NESTED):
        return x._as_size() if isinstance(x, Shaped) else as_integer(x, "a size")
    total = 1
    for mode in leaves(x):
        total *= mode if type(mode) is int else product(mode)
    return total


def product_each(x: IntTuple) -> tuple[Any, ...]:
    """The size of each top-level mode."""
    return tuple(map(product, wrap(shape_of(x))))


def size(x: Shaped | IntTuple, *path: ModePath, mode: ModePath | None = None) -> Any:
    """The number of coordinates of a shape, layout or tensor, or of the mode that the indices lead to.

    >>> size((4, (2, 3))), size((4, (2, 3)), 1)
    (24, 6)
    """
    if path or mode is not None:
        x = shape(x, *path, mode=mode)
    return x.size() if isinstance(x, Shaped) else product(x)


def rank(x: Shaped | IntTuple, *path: ModePath, mode: ModePath | None = None) -> int:
    """The number of top-level modes."""
    return len(wrap(shape(x, *path, mode=mode) if path or mode is not None else shape_of(x)))


def depth(x: Shaped | IntTuple, *path: ModePath, mode: ModePath | None = None) -> int:
    """How deeply the modes nest: 0 for a bare integer."""
    return _depth(shallow(shape(x, *path, mode=mode)))


def _depth(x: IntTuple) -> int:
    return 1 + max(map(_depth, x), default=0) if isinstance(x, NESTED) else 0


def congruent(a: Shaped | IntTuple, b: Shaped | IntTuple) -> bool:
    """Whether two tuples nest in the same way."""
    return _nests_alike(shallow(shape_of(a)), shape_of(b))


def _nests_alike(a: IntTuple, b: IntTuple) -> bool:
    a, b = shape_of(a), shape_of(b)
    if isinstance(a, NESTED) and isinstance(b, NESTED):
        return len(a) == len(b) and all(map(_nests_alike, a, b))
    return not isinstance(a, NESTED) and not isinstance(b, NESTED)


def weakly_congruent(a: Shaped | IntTuple, b: Shaped | IntTuple) -> bool:
    """Whether `b` nests as `a` does, and perhaps further."""
    return _nests_within(shallow(shape_of(a)), shape_of(b))


def _nests_within(a: IntTuple, b: IntTuple) -> bool:
    a, b = shape_of(a), shape_of(b)
    return not isinstance(a, NESTED) or (isinstance(b, NESTED) and len(a) == len(b) and all(map(_nests_within, a, b)))


def compatible(a: Shaped | IntTuple, b: Shaped | IntTuple) -> bool:
    """Whether the sizes agree and every coordinate of shape `a` is one of shape `b`.

    >>> compatible((4, 6), (4, (2, 3))), compatible((4, (2, 3)), (4, 6))
    (True, False)
    """
    return _coarsens(shallow(shape_of(a)), b)


def _coarsens(a: IntTuple, b: IntTuple) -> bool:
    if type(a) is type(b) is int:
        return a == b
    a, b = shape_of(a), shape_of(b)
    if isinstance(a, NESTED):
        return isinstance(b, NESTED) and len(a) == len(b) and all(map(_coarsens, a, b))
    return same(product(a), product(b))


def signum(x: expr.Int) -> expr.Int:
    """-1, 0 or 1."""
    return expr.maximum(-1, expr.minimum(1, as_integer(x, "signum's argument")))


def tuple_max(x: IntTuple) -> Any:
    """The largest leaf."""
    largest, *others = leaves(as_int_tuple(x, "a leaf"))
    for leaf in others:
        largest = expr.maximum(largest, leaf)
    return largest


def inner_product(a: IntTuple, b: IntTuple) -> Any:
    """The sum of the products of matching leaves."""
    total = _inner_product(a, b)
    if getattr(getattr(total, "dtype", None), "kind", "") in ("i", "u"):  # An array's integers would wrap round.
        exact = _inner_product(_unbounded(a), _unbounded(b))
        if (total != exact).any():
            raise LayoutError(f"the inner product does not fit an array of {total.dtype}; give Python integers")
    return total


def _unbounded(x: IntTuple) -> IntTuple:
    if isinstance(x, NESTED):
        return tuple(map(_unbounded, x))
    return x.astype(object) if hasattr(x, "astype") and not isinstance(x, Integral) else x


def _inner_product(a: IntTuple, b: IntTuple) -> IntTuple:
    if not isinstance(a, NESTED) and not isinstance(b, NESTED):
        return _exact(a) * _exact(b)
    total = 0
    for x, y in paired(a, b):
        total = total + (x * y if type(x) is type(y) is int else _inner_product(x, y))
    return total


def elem_scale(a: IntTuple, b: IntTuple) -> IntTuple:
    """Each leaf of `a` times the size of the matching mode of `b`."""
    return tuple(elem_scale(x, y) for x, y in paired(a, b)) if isinstance(a, NESTED) else _exact(a) * product(b)


def _exact(leaf: IntTuple) -> IntTuple:
    """numpy's integers wrap round, so they become Python's."""
    return int(leaf) if isinstance(leaf, Integral) else leaf


def prefix_product(a: IntTuple, init: IntTuple = 1) -> IntTuple:
    """For each leaf, `init` times the leaves before it.

    >>> prefix_product((2, (3, 4)))
    (1, (2, 6))
    """
    if isinstance(init, NESTED):
        return tuple(prefix_product(x, start) for x, start in paired(a, init))
    starts = []
    init = init if type(init) is int else _exact(init)
    for leaf in leaves(a):
        starts.append(init)
        init = init * (leaf if type(leaf) is int else product(leaf))
    return _nest(iter(starts), a)


def _divide(a: IntTuple, b: IntTuple, leaf: Callable[[expr.Int, expr.Int], expr.Int]) -> IntTuple:
    if type(a) is type(b) is int and b > 0:
        return leaf(a, b)
    if not isinstance(a, NESTED):
        divisor = product(b)
        if expr.bounds(divisor)[1] < 1:
            raise LayoutError(f"cannot divide {a} by {text(b)}: the divisor must be at least 1")
        return leaf(product(a), divisor)
    if isinstance(b, NESTED):
        return tuple(_divide(x, y, leaf) for x, y in paired(a, wrap(b) + (1,) * (len(a) - len(b))))
    modes = []
    for mode in shallow(a):
        modes.append(_divide(mode, b, leaf))
        b = _divide(b, mode, leaf)
    return tuple(modes)


def ceil_div(a: IntTuple, b: IntTuple) -> IntTuple:
    """Divide, rounding up. A tuple divides mode by mode; an integer is used up by the modes from the left.

    >>> ceil_div(10, 4), ceil_div((10, 9), (4, 3)), ceil_div((4, 6), 8)
    (3, (3, 3), (1, 3))
    """
    return -(-a // b) if type(a) is type(b) is int and b > 0 else _divide(a, b, ceil_quotient)


def round_up(a: IntTuple, b: IntTuple) -> IntTuple:
    """The least multiple of `b` that is at least `a`, mode by mode."""
    if isinstance(a, NESTED):
        return tuple(round_up(x, y) for x, y in paired(a, wrap(b) + (1,) * (len(a) - rank(b))))
    return ceil_div(a, b) * product(b)


def shape_div(a: IntTuple, b: IntTuple) -> IntTuple:
    """Divide a shape as `ceil_div` does, but refuse unless at each step one number divides the other."""

    def leaf(x: expr.Int, y: expr.Int) -> expr.Int:
        exact = quotient(x, y)
        if exact is None and quotient(y, x) is None:
            hint = "" if type(x) is type(y) is int else f" {HOW_TO_DECLARE}"
            raise LayoutError(f"shape_div({text(a)}, {text(b)}): neither of {x} and {y} divides the other.{hint}")
        return 1 if exact is None else exact

    return _divide(a, b, leaf)


def shape_mod(a: IntTuple, b: IntTuple) -> IntTuple:
    """The part of a shape that its first `b` indices reach. It refuses where `shape_div` does.

    Law: each leaf of the result, times that of shape_div(a, b), is that of `a`.

    >>> shape_mod((3, 6, 2, 8), 9)
    (3, 3, 1, 1)
    """
    rest = shape_div(a, b)
    return unflatten(map(quotient, map(product, leaves(a)), leaves(rest)), rest)


def elem_less(a: IntTuple, b: IntTuple) -> Any:
    """Whether each leaf of `a` is below the matching leaf of `b`: a `Predicate` if any of them is symbolic.

    >>> elem_less((3, 7), (4, 8)), elem_less((3, 8), (4, 8))
    (True, False)
    """
    if type(a) is type(b) is int:
        return a < b
    if not isinstance(a, NESTED) and not isinstance(b, NESTED):
        return as_index(a) < as_index(b)
    inside: expr.Predicate | bool = True
    for x, y in paired(a, b[: len(a)] if isinstance(a, NESTED) and isinstance(b, NESTED) else b):
        inside = inside & elem_less(x, y)
    return inside


def as_index(x: Any) -> Any:
    """One leaf of a coordinate: an integer, or a numpy array of them."""
    if type(x) is int:
        return x
    if getattr(x, "ndim", 0) and getattr(getattr(x, "dtype", None), "kind", None) in ("i", "u"):
        if x.dtype == "uint64" and x.size and x.max() >= 1 << 63:
            raise LayoutError(f"the coordinate {x.max()} does not fit in 64 bits; give it as a Python integer")
        return x.astype("int64", copy=False)
    return as_integer(x, "a coordinate")


def keeps(x: object) -> bool:
    """Whether a leaf of a coordinate keeps its mode, as None and `:` do."""
    if type(x) is not slice:
        return x is None
    if x.start is not None or x.stop is not None or x.step is not None:
        raise LayoutTypeError(
            f"only a whole mode can be kept, with None or ':', but got {x}; use local_tile for a part"
        )
    return True


def has_none(coord: Coord) -> bool:
    """Whether a coordinate is a slice."""
    if type(coord) is not int:
        for leaf in leaves(coord):
            if type(leaf) is not int and keeps(leaf):
                return True
    return False


@overload
def slice_(coord: Coord, target: LayoutLike) -> LayoutLike: ...
@overload
def slice_(coord: Coord, target: IntTuple) -> IntTuple: ...
def slice_(coord: Coord, target: Shaped | IntTuple) -> Shaped | IntTuple:
    """The modes of `target` that `coord` keeps, as one tuple.

    >>> slice_((None, (0, None)), (4, (2, 3)))
    (4, 3)
    """
    return rearranged(target, lambda modes: _chosen(coord, modes, True))


@overload
def dice(coord: Coord, target: LayoutLike) -> LayoutLike: ...
@overload
def dice(coord: Coord, target: IntTuple) -> IntTuple: ...
def dice(coord: Coord, target: Shaped | IntTuple) -> Shaped | IntTuple:
    """The modes of `target` that `slice_` leaves out."""
    if not isinstance(coord, NESTED) and not keeps(coord):
        return target
    return rearranged(target, lambda modes: _chosen(coord, modes, False))


def _chosen(coord: Coord, target: IntTuple, kept: bool) -> tuple[IntTuple, ...]:
    if isinstance(coord, NESTED):
        return tuple(mode for c, t in paired(coord, wrap(target)) for mode in _chosen(c, t, kept))
    return (target,) if keeps(coord) == kept else ()


if not TYPE_CHECKING:
    __getattr__ = forwarder(__name__)
