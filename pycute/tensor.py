"""A tensor: storage, seen through a layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar, overload

from pycute.algebra import coalesce, composition
from pycute.basis import ArithmeticTuple
from pycute.compact import make_identity_layout
from pycute.coordinates import crd2crd, idx2crd, shifted
from pycute.errors import MAX_DEPTH, LayoutError, LayoutTypeError, described
from pycute.int_tuple import (
    Shaped,
    as_int_tuple,
    checked,
    dice,
    has_none,
    product,
    product_each,
    rank,
    shallow,
    text,
    wrap,
)
from pycute.integers.expr import Int, bounds, ceil_div, maximum, minimum, provable
from pycute.integers.proofs import quotient, same
from pycute.layout import Layout, LayoutBase, make_layout, not_a_layout, slice_and_offset
from pycute.swizzle import ComposedLayout, Swizzle
from pycute.tiling import zipped_divide
from pycute.typing import Coord, IntTuple, IntTupleLike, Tiler, as_constant, as_integer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike, NDArray


class Span(NamedTuple):
    """The part of a mode that a slice with limits keeps."""

    start: Int
    size: Int
    step: int


Window: TypeAlias = "Span | tuple[Window, ...] | None"  # nested as a coordinate is; None is all of a mode


class Host:
    """What limits and coordinates mean outside a kernel. The kernel language puts its own in `Tensor._language`."""

    def index(self, x: Coord) -> Coord:
        """One leaf of a coordinate, as a layout takes it."""
        return x

    def span(self, limits: slice, size: Int) -> Span:
        """As in numpy, limits are cut back to the mode's end."""
        given = (0 if limits.start is None else limits.start, size if limits.stop is None else limits.stop)
        start, stop = (as_integer(x, "the limit of a slice") for x in given)
        step = 1 if limits.step is None else as_constant(limits.step, "the step of a slice")
        if step < 1:
            raise LayoutError(f"the step of a slice must be positive, but got {step}")
        if min(bounds(start)[1], bounds(stop)[1]) < 0:
            raise LayoutError(f"the limits {start}:{stop} are negative, and do not count from the end")
        length = maximum(minimum(stop - start, size - start), 0)
        if same(length, 0):
            raise LayoutError(f"the slice {start}:{stop} of a mode of size {size} is empty, which no layout can be")
        return Span(start, ceil_div(length, step), step)

    def operate(self, name: str, *operands: object) -> Any:
        """Arithmetic on a tensor of coordinates."""
        return NotImplemented


def _operator(name: str, swap: bool = False) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: object) -> Any:
        return self._language.operate(name, *((other, self) if swap else (self, other)))

    return method


class Tensor(Shaped):
    """An element lies at `offset + layout(coord)` in `data`. With no data, that address is the element.

    Indexing with None or `:` keeps a mode, and `start:stop` a part of it; either gives a view. A subclass keeps
    its type through slicing and the algebra, and says what an access means by overriding `_load`, `_store` and
    `_assign`.

    >>> import numpy as np
    >>> t = make_tensor(np.arange(12), Layout((3, 4), (4, 1)))
    >>> t[:, 1] = 0
    >>> int(t[2, 3]), t[1, :].numpy()
    (11, array([4, 0, 6, 7]))
    >>> t[1:, 2:9]
    Tensor(int64 at 6 o (2,2):(4,1))
    """

    _language: ClassVar[Host] = Host()

    def __init__(self, data: Any, layout: Layout | ComposedLayout, offset: IntTuple = 0) -> None:
        if not isinstance(layout, LayoutBase):
            raise not_a_layout("Tensor", layout)
        self.data = data
        self.layout: Any = layout
        self.offset: IntTuple = offset if type(offset) is int else as_int_tuple(offset, "a tensor's offset")

    @property
    def shape(self) -> IntTuple:
        return self.layout.shape

    @property
    def dtype(self) -> Any:
        return getattr(self.data, "dtype", None)

    def size(self) -> Any:
        return self.layout.size()

    def cosize(self) -> Any:
        return self.layout.cosize()

    def view(self, layout: Layout | ComposedLayout, offset: IntTuple) -> Self:
        """The same data under another layout and offset."""
        return type(self)(self.data, layout, offset)

    def _with_layout(self, change: Callable[[Layout], Layout]) -> Self:
        return self.view(self.layout._with_layout(change), self.offset)

    def _through(self, swizzled: ComposedLayout | Swizzle) -> Self:
        return self.view(composition(self.layout, swizzled), self.offset)

    def _address(self, offset: IntTuple) -> IntTuple:
        if isinstance(self.offset, tuple):
            return checked(ArithmeticTuple(self.offset) + offset, lambda leaf: leaf)
        address = shifted(offset, self.offset)
        return checked(address, lambda leaf: leaf) if isinstance(address, tuple) else address

    def _moved(self, coord: Coord) -> Self:
        """The same layout, starting at `coord`."""
        if isinstance(self.layout, ComposedLayout):
            swizzle, offset, layout = self.layout.swizzle, self.layout.offset, self.layout.layout
            return self.view(ComposedLayout(swizzle, offset + layout._offset(coord), layout), self.offset)
        return self.view(self.layout, self._address(self.layout._offset(coord)))

    def _windowed(self, window: Window) -> Self:
        """The part that slices with limits keep. It has all of this tensor's modes."""
        return self._moved(_starts(window))._with_layout(lambda layout: _resized(layout, window))

    def _recast(self, dtype: Any) -> Tensor:
        from pycute.host import recast_array

        return recast_array(self, dtype)

    def _limited(self, coord: Coord) -> tuple[Self, Coord]:
        """The view that the limits in a coordinate select, and the coordinate with None in their place."""
        if _is_plain(coord):
            return self, coord
        shallow(coord)
        if isinstance(coord, slice) and _has_limits(coord) and isinstance(self.shape, tuple):
            coord = (coord, *[None] * (len(self.shape) - 1))  # As in numpy, one slice cuts the first mode.
        if not _has_limits(coord):
            return self, _indices(coord)
        return self._windowed(_window(coord, self.shape)), _indices(_without_limits(coord))

    def __getitem__(self, coord: Coord) -> Any:
        if type(coord) is not int:
            self, coord = self._limited(coord)
        self._check(coord)
        return self._sliced(coord) if has_none(coord) else self._load(self._address(self.layout(coord)))

    def _sliced(self, coord: Coord) -> Self:
        layout, offset = slice_and_offset(coord, self.layout)
        return self.view(layout, self._address(offset))

    def _check(self, coord: Coord) -> None:
        """In an array, a coordinate outside its mode, such as numpy's -1, would quietly reach some other element."""
        if hasattr(self.data, "__array_interface__") and _outside(coord, self.shape):
            raise IndexError(f"the coordinate {text(coord)} is outside the shape {text(self.shape)}")

    def __call__(self, *coord: Coord) -> Any:
        return self[coord[0] if len(coord) == 1 else coord]

    def __setitem__(self, coord: Coord, value: Any) -> None:
        if type(coord) is not int:
            self, coord = self._limited(coord)
        self._check(coord)
        if has_none(coord):
            self._sliced(coord)._assign(value)
        else:
            self._store(self._address(self.layout(coord)), value)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(as_constant(self.size(), "the size of a tensor that is iterated over")))

    def _load(self, address: Any) -> Any:
        return address if self.data is None else self.data[self._inside(address)]

    def _store(self, address: Any, value: Any) -> None:
        self.data[self._inside(address)] = value

    def _assign(self, value: Any) -> None:
        from pycute.host import assign

        assign(self, value)

    def _inside(self, address: Any) -> Any:
        """Python would wrap a negative address round to the end of the data."""
        if self.data is None:
            raise LayoutTypeError(f"{self!r} has no data to write to")
        if getattr(self.data, "ndim", 1) != 1:
            raise LayoutError(f"a tensor's data is flat, but this has the shape {self.data.shape}; use make_tensor")
        for end in (address.min(), address.max()) if getattr(address, "ndim", 0) else (address,):
            if not 0 <= as_constant(end, "an address in an array") < len(self.data):
                raise IndexError(f"{self.layout} reaches address {end}, outside the {len(self.data)} elements of data")
        return address

    def offsets(self) -> NDArray[np.int64]:
        """The address of each element in index order, as a numpy array."""
        table: NDArray[np.int64] = shifted(self.layout.offsets(), as_constant(self.offset, "the offset of a table"))
        return table

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements, with one axis for each top-level mode."""
        from pycute.host import gathered

        return gathered(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor's elements are gathered into an array, which is always a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __repr__(self) -> str:
        data = "" if self.dtype is None else f"{self.dtype} at "
        return f"{type(self).__name__}({data}{text(self.offset)} o {self.layout})"

    # In a kernel, a tensor of coordinates computes as a fragment does. Outside one, these are not defined.
    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")


def _is_plain(coord: Coord, depth: int = 0) -> bool:
    """Whether a coordinate is tuples of ints and None, which mean the same in every language."""
    if type(coord) is not tuple or depth > MAX_DEPTH:
        return False
    for mode in coord:
        if type(mode) is not int and mode is not None and not _is_plain(mode, depth + 1):
            return False
    return True


def _has_limits(coord: Coord) -> bool:
    if isinstance(coord, tuple | list):
        return any(map(_has_limits, coord))
    return isinstance(coord, slice) and not (coord.start is coord.stop is coord.step is None)


def _indices(coord: Coord) -> Coord:
    return tuple(map(_indices, coord)) if isinstance(coord, tuple | list) else Tensor._language.index(coord)


def _without_limits(coord: Coord) -> Coord:
    if isinstance(coord, tuple | list):
        return tuple(map(_without_limits, coord))
    return None if isinstance(coord, slice) else coord


def _window(coord: Coord, shape: IntTuple) -> Window:
    if not _has_limits(coord):
        return None
    if isinstance(coord, slice):
        return Tensor._language.span(coord, product(shape))
    assert isinstance(coord, tuple | list)
    if len(coord) != rank(shape):
        raise LayoutError(f"a slice with {len(coord)} modes does not fit the shape {text(shape)}")
    return tuple(map(_window, coord, wrap(shape)))


def _starts(window: Window) -> Coord:
    if isinstance(window, Span):
        return window.start
    return 0 if window is None else tuple(map(_starts, window))


def _resized(layout: Layout, window: Window) -> Layout:
    if window is None:
        return layout
    if not isinstance(window, Span):
        return make_layout(map(_resized, layout, window))
    return Layout(window.size, _one_stride(layout) * window.step)


def _one_stride(mode: Layout) -> IntTuple:
    """The stride of a mode that is evenly spaced. In any other, what follows a coordinate is not a layout."""
    joined = coalesce(mode) if isinstance(mode.shape, tuple) else mode
    if isinstance(joined.shape, tuple):
        raise LayoutError(f"the mode {mode} has several strides, so give limits to its own modes, one by one")
    return joined.stride


def _outside(coord: Coord, shape: IntTuple) -> bool:
    if isinstance(coord, tuple | list):
        return any(map(_outside, coord, wrap(shape)))
    if type(coord) is type(shape) is int:
        return not 0 <= coord < shape
    return isinstance(coord, Integral) and (int(coord) < 0 or provable(int(coord) >= product(shape)))


TensorLike = TypeVar("TensorLike", bound=Tensor)


def as_tensor(x: object) -> Tensor:
    """A tensor as it is; a layout as a tensor at offset 0 with no data."""
    if isinstance(x, Tensor):
        return x
    if not isinstance(x, Layout | ComposedLayout):
        hint = "pycute.parse reads one from text" if isinstance(x, str) else "see make_tensor"
        raise LayoutTypeError(f"a tensor or a layout is needed, but got {described(x)}; {hint}")
    return Tensor(None, x)


def make_tensor(data: object, layout: Layout | ComposedLayout | IntTupleLike | None = None) -> Tensor:
    """A view of a numpy array, with the array's own shape and strides; or of its memory, under a layout or shape.

    An array on a device is kept as it is, for a kernel to read.

    >>> import numpy as np
    >>> make_tensor(np.zeros((4, 8), np.float32)[:, ::2])
    Tensor(float32 at 0 o (4,4):(8,2))
    """
    from pycute.host import viewed

    return viewed(data, layout if layout is None or isinstance(layout, Layout | ComposedLayout) else Layout(layout))


def make_identity_tensor(shape: IntTupleLike) -> Tensor:
    """The tensor whose elements are their own coordinates. Partition it like the data to see what overhangs.

    >>> local_tile(make_identity_tensor((5, 6)), (4, 4), (1, 1))[3, 0]
    (7, 4)
    """
    layout = make_identity_layout(shape)
    return Tensor(None, layout, checked(layout.shape, lambda _: 0))


def domain_offset(coord: Coord, tensor: TensorLike) -> TensorLike:
    """The tensor that starts at `coord`, and has the same layout. So it overhangs, and `coord` may be negative.

    Law: where each mode has one stride, result[c] == tensor[c + coord].

    >>> domain_offset((2, -1), make_identity_tensor((5, 6)))[1, 3]
    (3, 2)
    """
    if not isinstance(tensor, Tensor):
        raise LayoutTypeError(f"domain_offset needs a coordinate and then a tensor, but got {described(tensor)}")
    shallow(coord)
    return tensor._moved(_indices(coord))


def all_modes(shape: IntTuple) -> Coord:
    """The slice that lists the modes of a shape one by one. As in C++, one of rank 1 stays as it is."""
    return None if rank(shape) == 1 else (None,) * rank(shape)


def _completed(coord: Coord, shape: IntTuple) -> Coord:
    return (*coord, *[None] * (rank(shape) - len(coord))) if isinstance(coord, tuple | list) else coord


@overload
def local_tile(
    tensor: TensorLike, tiler: Tiler, coord: Coord, projection: Coord = None, *, proj: Coord = None
) -> TensorLike: ...
@overload
def local_tile(
    tensor: LayoutBase, tiler: Tiler, coord: Coord, projection: Coord = None, *, proj: Coord = None
) -> Tensor: ...
def local_tile(
    tensor: Tensor | LayoutBase, tiler: Tiler, coord: Coord, projection: Coord = None, *, proj: Coord = None
) -> Tensor:
    """Cut into tiles and take the one at `coord`; a None there keeps all the tiles along its mode.

    In `projection`, None drops that mode from both `tiler` and `coord`, and 1 keeps it. `proj` is the DSL's name.

    >>> local_tile(Layout((8, 6)), (4, 2), (1, None))
    Tensor(4 o (4,2,3):(1,8,16))
    """
    projection = proj if projection is None else projection
    shallow(coord)
    if projection is not None:
        tiler, coord = dice(projection, tiler), dice(projection, coord)
    tiles = zipped_divide(as_tensor(tensor), tiler)
    return tiles._sliced((all_modes(tiles.shape[0]), _completed(_indices(coord), tiles.shape[1])))


@overload
def local_partition(
    tensor: TensorLike, threads: Layout | IntTupleLike, thread: Int, projection: Coord = None, *, proj: Coord = None
) -> TensorLike: ...
@overload
def local_partition(
    tensor: LayoutBase, threads: Layout | IntTupleLike, thread: Int, projection: Coord = None, *, proj: Coord = None
) -> Tensor: ...
def local_partition(
    tensor: Tensor | LayoutBase,
    threads: Layout | IntTupleLike,
    thread: Int,
    projection: Coord = None,
    *,
    proj: Coord = None,
) -> Tensor:
    """Cut into tiles shaped like `threads`, and take from each the element where `threads` gives `thread`.

    In `projection`, None drops that mode of `threads`, and 1 keeps it. `proj` is the DSL's name.

    >>> local_partition(Layout((8, 6)), Layout((4, 2), (2, 1)), 3)
    Tensor(9 o (2,3):(4,16))
    """
    if not isinstance(threads, Layout):
        if isinstance(threads, Shaped | str):
            raise not_a_layout("local_partition, for its threads,", threads)
        threads = Layout(threads)
    tiler = product_each(threads)
    coord = crd2crd(wrap(_position(threads, as_integer(thread, "a thread"))), tiler, wrap(threads.shape))
    projection = proj if projection is None else projection
    if projection is not None:
        tiler, coord = dice(projection, tiler), dice(projection, coord)
    tiles = zipped_divide(as_tensor(tensor), tiler)
    part: Tensor = tiles[coord, all_modes(tiles.shape[1])]
    return part


def _position(threads: Layout, thread: Int) -> IntTuple:
    """The coordinate at which `threads` gives `thread`."""
    coord = idx2crd(thread, threads.shape, threads.stride)
    modes = [(size, stride) for size, stride in threads._modes if not same(size, 1) and not same(stride, 0)]
    for i, (size, stride) in enumerate(modes):
        nested = (quotient(d, size * stride) is not None or quotient(stride, s * d) is not None for s, d in modes[:i])
        if not all(nested) or (type(stride) is int and stride < 0):
            raise LayoutError(f"the strides of the threads {threads} must be positive, and each divide the next")
    if threads._static and type(thread) is int and threads(coord) != thread:
        raise LayoutError(f"{threads} has no thread {thread}")
    return coord
