"""A layout: the function from coordinates to offsets that a shape and a stride define."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, overload

from pycute.basis import Basis, ScaledBasis, terms_of
from pycute.coordinates import offset_at
from pycute.errors import LayoutError, LayoutTypeError, described
from pycute.int_tuple import (
    MAX_DEPTH,
    MAX_LEAVES,
    Shaped,
    as_size,
    as_stride,
    checked,
    congruent,
    has_none,
    keeps,
    leaves,
    mode_at,
    mode_path,
    product,
    rearranged,
    slice_,
    text,
    unflatten,
    wrap,
)
from pycute.int_tuple import LayoutLike as LayoutLike
from pycute.integers.expr import Int, structure
from pycute.integers.proofs import Facts, same
from pycute.nvidia_names import forwarder
from pycute.typing import Coord, IntTuple, IntTupleLike, Mode, ModePath, Substitutions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from pycute.swizzle import ComposedLayout


class Operation(Protocol):
    """A public function of the algebra, as it acts on a plain layout."""

    __name__: str

    def __call__(self, layout: Layout, /, *args: Any, **named: Any) -> Layout: ...


class LayoutBase(Shaped):
    """What plain and swizzled layouts share."""

    __slots__ = ()

    def __call__(self, *coord: Coord) -> Any:
        raise NotImplementedError

    def __getitem__(self, mode: int | slice) -> Self:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(wrap(self.shape))

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def _sliced(self, coord: Coord) -> Self:
        """The modes that a slice keeps, for a layout that can hold the offset of the rest itself."""
        raise NotImplementedError

    def offsets(self) -> NDArray[np.int64]:
        """The offset of each index in order, as a numpy array."""
        raise NotImplementedError

    def subs(self, values: Substitutions) -> Self:
        """The layout with these values in place of its symbols."""
        raise NotImplementedError


class Layout(LayoutBase):
    """Maps a coordinate of `shape` to its inner product with `stride`, which is column-major by default.

    Call it with an index, a coordinate, or a slice in which None keeps a mode:

    >>> L = Layout((4, (2, 3)), (6, (3, 1)))
    >>> L(9), L(1, 2), L(1, (0, 1)), L(None, 2), L[1]
    (7, 7, 7, Layout((4,), (6,)), Layout((2, 3), (3, 1)))
    """

    __slots__ = ("_modes", "_shape", "_static", "_stride")
    _shape: IntTuple
    _stride: IntTuple
    _modes: Sequence[Mode]  # the leaves, in order; never changed
    _static: bool  # whether every size and stride is a plain int, which the fast paths need

    def __init__(self, shape: IntTupleLike, stride: IntTupleLike | None = None) -> None:
        modes: list[Mode] = []
        if stride is None and type(shape) is int:
            stride = 1 if shape > 1 else 0
        if _gather_ints(shape, stride, modes, 0):
            self._shape, self._stride, self._modes, self._static = shape, stride, modes, True
            return
        shape = checked(shape, as_size)
        stride = compact_strides(shape) if stride is None else checked(stride, as_stride)
        if not congruent(shape, stride):
            raise LayoutError(f"the shape {shape} and the stride {stride} are not nested alike")
        modes = list(zip(leaves(shape), leaves(stride), strict=True))
        self._shape, self._stride, self._modes, self._static = shape, stride, modes, _all_ints(modes)
        if has_basis(self):
            _check_bases(self)

    @staticmethod
    def column_major(shape: IntTupleLike) -> Layout:
        """The compact layout whose leftmost leaf is the fastest."""
        return Layout(shape)

    @staticmethod
    def row_major(shape: IntTupleLike) -> Layout:
        """The compact layout whose rightmost leaf is the fastest.

        >>> print(Layout.row_major((2, (3, 4))))
        (2,(3,4)):(12,(4,1))
        """
        shape = checked(shape, as_size)
        return Layout(shape, unflatten(compact_strides(leaves(shape)[::-1])[::-1], shape))

    @staticmethod
    def from_offsets(table: ArrayLike) -> Layout | ComposedLayout:
        """The coalesced layout that has these offsets at the indices 0, 1, 2 and so on: under a swizzle, if it must be.

        >>> print(Layout.from_offsets([0, 3, 1, 4, 2, 5]), Layout.from_offsets([0, 1, 2, 3, 5, 4, 7, 6]))
        (2,3):(3,1) Sw<1,0,2> o 0 o 8:1
        """
        from pycute.tables import layout_of

        return layout_of(table)

    @property
    def shape(self) -> IntTuple:
        return self._shape

    @property
    def stride(self) -> IntTuple:
        return self._stride

    def __call__(self, *coord: Coord) -> Any:
        at: Coord = coord[0] if len(coord) == 1 else coord
        if self._static:
            if type(at) is int and at >= 0:
                total = s = d = 0
                for s, d in self._modes:
                    total += at % s * d
                    at //= s
                return total + at * s * d
            offset = _int_offset(at, self._shape, self._stride)
            if offset is not None:
                return offset
        if has_none(at):
            return slice_and_offset(at, self)[0]
        return self._offset(at)

    def _offset(self, coord: Coord) -> Any:
        offset = offset_at(coord, self._shape, self._stride)
        if not self._static:
            for _, stride in self._modes:
                if isinstance(stride, Basis):
                    offset = stride.coordinate(0) + offset
        return offset

    def __getitem__(self, mode: int | slice) -> Layout:
        shape, stride = (self._shape, self._stride) if type(self._shape) is tuple else ((self._shape,), (self._stride,))
        try:
            return from_trees(shape[mode], stride[mode])
        except IndexError:
            raise IndexError(f"{self} has no mode {mode}: its rank is {len(self)}") from None
        except TypeError:
            hint = "call the layout to evaluate it, or see get for a nested mode"
            raise LayoutTypeError(f"a layout's index is one mode or a slice, not {described(mode)}; {hint}") from None

    def __len__(self) -> int:
        return len(self._shape) if type(self._shape) is tuple else 1

    def size(self) -> Any:
        total = 1
        for size, _ in self._modes:
            total *= size
        return total

    def cosize(self) -> Any:
        if self._static:
            total = 1
            for size, stride in self._modes:
                total += (size - 1) * abs(stride)
            return total
        return product(self._coshape())

    def _coshape(self) -> IntTuple:
        facts = Facts(size for size, _ in self._modes)

        def reach(size: Int, scale: Int) -> Int:
            return (size - 1) * (scale if facts.at_least(scale, 0) else abs(scale))

        last: IntTuple = 0
        for size, stride in self._modes:
            for term in terms_of(stride):
                last = last + ScaledBasis(reach(size, term.scale), term.path).coordinate()
            last = last if isinstance(stride, Basis) else last + reach(size, stride)
        return checked(last, lambda leaf: leaf + 1)

    def offsets(self) -> NDArray[np.int64]:
        from pycute.tables import table_of

        return table_of(self)

    def subs(self, values: Substitutions) -> Layout:
        from pycute.integers.symbolic import substituted

        stride = checked(self._stride, lambda d: sum(substituted(terms_of(d) or (d,), values)))
        return Layout(substituted(self._shape, values), stride)

    def _with_layout(self, change: Callable[[Layout], Layout]) -> Layout:
        return change(self)

    def _key(self) -> object:
        if self._static:
            return self._shape, self._stride
        return checked(self._shape, lambda _: None), tuple((structure(s), _stride_key(d)) for s, d in self._modes)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _sympy_(self) -> object:
        from sympy import sympify

        from pycute.integers.symbolic import to_sympy

        return sympify((self._shape, checked(self._stride, lambda d: sum(map(to_sympy, terms_of(d) or (d,))))))

    def __reduce__(self) -> tuple[type[Layout], tuple[IntTuple, IntTuple]]:
        return Layout, (self._shape, self._stride)

    def __str__(self) -> str:
        return f"{text(self._shape)}:{text(self._stride)}"

    def __repr__(self) -> str:
        return f"Layout({self._shape!r}, {self._stride!r})"


def _stride_key(leaf: Int | Basis) -> object:
    return (
        tuple((structure(term.scale), term.path) for term in leaf.terms) if isinstance(leaf, Basis) else structure(leaf)
    )


def _gather_ints(shape: object, stride: object, modes: list[Mode], depth: int) -> bool:
    """Collect the leaves of a well-formed layout of plain ints. Anything else gives False."""
    if type(shape) is int:
        modes.append((shape, stride))
        return type(stride) is int and shape > 0
    if type(shape) is not tuple or type(stride) is not tuple or not 0 < len(shape) == len(stride) or depth >= MAX_DEPTH:
        return False
    for mode in zip(shape, stride):  # noqa: B905
        s, d = mode
        if type(s) is int and type(d) is int and s > 0:
            modes.append(mode)
        elif not _gather_ints(s, d, modes, depth + 1):
            return False
    return len(modes) <= MAX_LEAVES


def _int_offset(coord: Coord, shape: IntTuple, stride: IntTuple) -> int | None:
    """The offset of a well-formed coordinate of plain ints. Anything else gives None."""
    if type(coord) is not tuple or type(shape) is not tuple or len(coord) != len(shape):
        return None
    total = 0
    i = 0
    for c in coord:
        s, d = shape[i], stride[i]
        i += 1
        if type(c) is not int:
            inner = _int_offset(c, s, d)
            if inner is None:
                return None
            total += inner
        elif type(s) is int:
            total += c * d
        elif c < 0:
            return None
        else:
            for size in s:
                if type(size) is not int:
                    s, d = leaves(s), leaves(d)
                    break
            size = step = k = 0
            for size in s:
                step = d[k]
                k += 1
                total += c % size * step
                c //= size
            total += c * size * step
    return total


def _int_slice(
    coord: Coord, shape: IntTuple, stride: IntTuple, kept_shape: list[IntTuple], kept_stride: list[IntTuple]
) -> int | None:
    """`_int_offset` of a coordinate that may hold None, whose modes it collects."""
    if type(coord) is not tuple or type(shape) is not tuple or len(coord) != len(shape):
        return None
    total = 0
    for c, s, d in zip(coord, shape, stride, strict=True):
        if c is None:
            kept_shape.append(s)
            kept_stride.append(d)
            continue
        inner = _int_offset((c,), (s,), (d,)) if type(c) is int else _int_slice(c, s, d, kept_shape, kept_stride)
        if inner is None:
            return None
        total += inner
    return total


def _all_ints(modes: Iterable[Mode]) -> bool:
    for size, stride in modes:
        if type(size) is not int or type(stride) is not int:
            return False
    return True


def _check_bases(layout: Layout) -> None:
    moving = [d for _, d in layout._modes if not same(d, 0)]
    paths = sorted({path for d in moving for path in [term.path for term in terms_of(d)] or [()]})
    for outer, inner in zip(paths, paths[1:], strict=False):  # noqa: RUF007
        if inner[: len(outer)] == outer:
            raise LayoutError(f"the strides of {layout} would add a number to a coordinate")


_blank = object.__new__


def assemble(shape: IntTuple, stride: IntTuple, modes: Sequence[Mode], static: bool) -> Layout:
    """A layout from parts that the algebra made, unchecked. `static` may be False when it is not known."""
    if len(modes) > MAX_DEPTH:  # the algebra nests more deeply only by adding leaves
        checked(shape, as_size)
    layout = _blank(Layout)
    layout._shape = shape
    layout._stride = stride
    layout._modes = modes
    layout._static = static or _all_ints(modes)
    return layout


def from_trees(shape: IntTuple, stride: IntTuple) -> Layout:
    """A layout from some of the modes of another, whose shape and stride were checked."""
    if type(shape) is not tuple:
        return assemble(shape, stride, ((shape, stride),), type(shape) is type(stride) is int)
    modes: list[Mode] = []
    if _gather_ints(shape, stride, modes, 0):
        return assemble(shape, stride, modes, True)
    return assemble(shape, stride, list(zip(leaves(shape), leaves(stride), strict=True)), False)


def from_modes(modes: Sequence[Mode], static: bool = False) -> Layout:
    """The flat layout of these leaves: bare if there is one, and `1:0` if there is none."""
    # Every operation ends here, so this does `assemble`'s work without the call.
    layout = _blank(Layout)
    count = len(modes)
    if count == 2:  # far quicker than zip
        (s, d), (t, e) = modes
        layout._shape, layout._stride = (s, t), (d, e)
    elif count > 2:
        layout._shape, layout._stride = zip(*modes)  # noqa: B905
        if count > MAX_LEAVES:
            checked(layout._shape, as_size)
    else:
        modes = (modes[0] if count else (1, 0),)
        layout._shape, layout._stride = modes[0]
    layout._modes = modes
    layout._static = static or _all_ints(modes)
    return layout


def joined(layouts: Iterable[Layout]) -> Layout:
    """The layout that has these as its modes."""
    shape, stride = [], []
    modes: list[Mode] = []
    static = True
    for layout in layouts:
        shape.append(layout._shape)
        stride.append(layout._stride)
        modes += layout._modes
        static = static and layout._static
    return assemble(tuple(shape), tuple(stride), modes, static)


def from_unknown(shape: object, stride: object = None) -> Layout:
    """The layout of values that may be anything, as those read from text are. It refuses what is not a shape."""
    return Layout(shape, stride)  # type: ignore[arg-type]


def flat_modes(layout: Layout) -> list[Mode]:
    """The (size, stride) of each leaf, in order."""
    return list(layout._modes)


def has_basis(layout: Layout) -> bool:
    """Whether the layout gives coordinates in place of offsets."""
    return not layout._static and any(isinstance(stride, Basis) for _, stride in layout._modes)


def compact_strides(shape: IntTuple) -> IntTuple:
    """Column-major strides. As in C++, a leaf of size 1 gets stride 0."""
    strides = []
    step = 1
    for size in leaves(shape):
        strides.append(0 if same(size, 1) else step)
        step *= size
    return unflatten(strides, shape)


def is_layout(x: object) -> bool:
    """Whether `x` is a layout, plain or swizzled."""
    return isinstance(x, LayoutBase)


def lifted(operation: Operation, x: LayoutLike, *args: object) -> LayoutLike:
    """Apply an operation on plain layouts inside a swizzled layout or a tensor."""
    if not isinstance(x, Shaped):
        raise not_a_layout(operation.__name__, x)
    return x._with_layout(lambda layout: operation(layout, *args))


def layout_in(name: str, x: object) -> LayoutBase:
    """A layout as it is, or a tensor's layout. `name` is the operation that needs it."""
    layout = x if isinstance(x, LayoutBase) or not isinstance(x, Shaped) else getattr(x, "layout", None)
    if not isinstance(layout, LayoutBase):
        raise not_a_layout(name, x)
    return layout


def not_a_layout(name: str, x: object) -> LayoutError:
    hint = "; pycute.parse reads one from text" if isinstance(x, str) else ""
    kind = "plain layout" if isinstance(x, Shaped) else "layout"
    return LayoutTypeError(f"{name} needs a {kind}, but got {described(x)}{hint}")


def make_layout(*args: Layout | Iterable[Layout] | IntTuple, shape: IntTuple = None, stride: IntTuple = None) -> Layout:
    """Join layouts, given one by one or as an iterable, as the modes of a new one; or take a shape and a stride.

    >>> print(make_layout(Layout(4, 1), Layout((2, 3), (8, 16))), make_layout((4, 8), (8, 1)))
    (4,(2,3)):(1,(8,16)) (4,8):(8,1)
    """
    if shape is not None or stride is not None:
        if len(args) != (shape is None):
            raise LayoutTypeError("make_layout takes one shape with stride=, either by position or as shape=")
        return Layout(args[0] if args else shape, stride)  # type: ignore[arg-type]
    if len(args) == 1 and isinstance(args[0], Iterable) and not isinstance(args[0], Shaped | str):
        parts = tuple(args[0])
        args = parts if any(isinstance(part, Shaped) for part in parts) else (parts,)
    if len(args) in (1, 2) and not any(isinstance(arg, Shaped) for arg in args):
        return Layout(*args)  # type: ignore[arg-type]
    shapes, strides = [], []
    for arg in args:
        if not isinstance(arg, Layout):
            raise not_a_layout("make_layout", arg)
        shapes.append(arg._shape)
        strides.append(arg._stride)
    return Layout(tuple(shapes), tuple(strides))


def cosize(layout: Shaped, *path: ModePath, mode: ModePath | None = None) -> Any:
    """A number above every offset. For a plain layout it is `1 + sum((size - 1) * abs(stride))`.

    >>> cosize(Layout((2, 3), (1, 8)))
    18
    """
    if not isinstance(layout, Shaped):
        raise not_a_layout("cosize", layout)
    return (get(layout, *path, mode=mode) if path or mode is not None else layout).cosize()


def coshape(layout: Shaped, *path: ModePath, mode: ModePath | None = None) -> IntTuple:
    """A shape that holds all that a layout gives. For offsets it is the cosize; for coordinates, a bound on each mode.

    >>> from pycute import E
    >>> coshape(Layout((2, 3), (1, 8))), coshape(Layout((2, 3), (E(1), 4 * E(0))))
    (18, (9, 2))
    """
    if not isinstance(layout, Shaped):
        raise not_a_layout("coshape", layout)
    part = layout_in("coshape", get(layout, *path, mode=mode))
    return part._coshape() if isinstance(part, Layout) else part.cosize()


@overload
def get(x: LayoutLike, *path: ModePath, mode: ModePath | None = None) -> LayoutLike: ...
@overload
def get(x: IntTuple, *path: ModePath, mode: ModePath | None = None) -> IntTuple: ...
def get(x: Shaped | IntTuple, *path: ModePath, mode: ModePath | None = None) -> Shaped | IntTuple:
    """The mode of a tuple, a layout or a tensor that the indices lead to.

    >>> get((4, (2, 3)), 1, 0), get(Layout((4, (2, 3))), mode=[1])
    (2, Layout((2, 3), (4, 8)))
    """
    indices = mode_path(path, mode)
    return rearranged(x, lambda tree: mode_at(tree, indices))


def stride(x: Shaped, *path: ModePath, mode: ModePath | None = None) -> IntTuple:
    """The stride of a plain layout or a tensor, or of the mode that the indices lead to."""
    layout = layout_in("stride", x)
    if not isinstance(layout, Layout):
        raise not_a_layout("stride", x)
    return mode_at(layout.stride, mode_path(path, mode))


@overload
def slice_and_offset(crd: Coord, layout: Layout) -> tuple[Layout, IntTuple]: ...
@overload
def slice_and_offset(crd: Coord, layout: ComposedLayout) -> tuple[ComposedLayout, int]: ...
@overload
def slice_and_offset(crd: Coord, layout: LayoutBase) -> tuple[LayoutBase, IntTuple]: ...
def slice_and_offset(crd: Coord, layout: LayoutBase) -> tuple[LayoutBase, IntTuple]:
    """The modes that `crd` keeps, and the offset of the rest of it. A swizzled layout keeps that inside itself.

    >>> slice_and_offset((None, 2), Layout((4, 8)))
    (Layout((4,), (1,)), 8)
    """
    if not isinstance(layout, LayoutBase):
        raise not_a_layout("slice_and_offset", layout)
    if not isinstance(layout, Layout):
        return layout._sliced(crd), 0
    if keeps(crd):
        return layout, 0
    if layout._static:
        shape: list[IntTuple] = []
        stride: list[IntTuple] = []
        offset = _int_slice(crd, layout._shape, layout._stride, shape, stride)
        if offset is not None:
            return from_trees(tuple(shape), tuple(stride)), offset
    offset = layout._offset(crd)
    return from_trees(slice_(crd, layout._shape), slice_(crd, layout._stride)), offset


if not TYPE_CHECKING:
    __getattr__ = forwarder(__name__)
