"""Tensors inside a kernel: `pycute` tensors whose storage is global memory, shared memory or registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Self, TypeAlias, TypeVar

import numpy as np

import pycute
from emit import dtypes, ir
from emit.dtypes import DType, TypeLike
from emit.lang.operators import Operators
from emit.lang.trace import Named, TraceError, tracer
from emit.lang.watch.origins import warn_user
from emit.target import MAX_REGISTERS
from pycute import ComposedLayout, Layout, LayoutError
from pycute.int_tuple import checked as map_leaves
from pycute.int_tuple import keeps
from pycute.integers.evaluation import OPERATIONS
from pycute.integers.expr import Call, Expr, Int, Predicate, Sum, Undecided, bounds, provable, variables
from pycute.integers.graph import Node, parts, postorder
from pycute.layout import flat_modes
from pycute.tensor import Window
from pycute.typing import Coord, IntTuple, IntTupleLike

if TYPE_CHECKING:
    from emit.lang.integers import Variable
    from emit.lang.masks import Inside

# What arithmetic takes. A `pycute.Tensor` that is not a kernel's is one of coordinates.
Value: TypeAlias = "pycute.Tensor | Inside | Variable | Expr | Predicate | int | float | np.generic"
# Which elements to copy: a function from an element's index to a condition, one condition for all, or a fragment.
Where: TypeAlias = "Callable[[Int], Predicate | bool] | Predicate | bool | Tensor"
Cut: TypeAlias = Callable[[pycute.Tensor], pycute.Tensor]
_AnyTensor = TypeVar("_AnyTensor", bound=pycute.Tensor)


class Edge(NamedTuple):
    """A shape that a view must stay within, and the cuts that lead from a tensor of that shape to the view."""

    shape: IntTuple
    cuts: tuple[Cut, ...] = ()

    def then(self, cut: Cut) -> Edge:
        return Edge(self.shape, (*self.cuts, cut))

    def coordinates(self) -> pycute.Tensor:
        coords = pycute.make_identity_tensor(self.shape)
        for cut in self.cuts:
            coords = cut(coords)
        return coords


class Tensor(Operators[Value, "Tensor"], pycute.Tensor, Named):
    """Slices, tiles and partitions as any `pycute` tensor does, and emits code when its elements are used.

    One in registers is a *fragment*. Arithmetic acts on all elements and gives a new fragment; `t[:] = x` and
    `t += x` update in place, as in numpy. An element is read as a fragment of size 1, which broadcasts.
    """

    data: ir.Buffer
    __array_ufunc__ = None

    def __init__(
        self, data: ir.Buffer, layout: Layout | ComposedLayout, offset: Int = 0, dtype: DType | None = None
    ) -> None:
        super().__init__(data, layout, offset)
        self._dtype = data.dtype if dtype is None else dtype
        self._boundary: Int | None = None  # an offset whose address is a multiple of 16 bytes, if offset 0's is not
        # The cuts are only noted. They are made again, on an identity tensor, if someone asks for a mask.
        self._edges: tuple[Edge, ...] = (Edge(layout.shape),)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._dtype

    @property
    def space(self) -> ir.MemorySpace:
        """Where the elements are: "global", "shared" or "registers"."""
        return self.data.space

    @property
    def numel(self) -> int:
        """The number of elements, which must be known while tracing. `X[i : i + 4]` has 4."""
        count: Int = pycute.size(self.layout)
        if isinstance(count, Expr) and isinstance(count := pycute.size(sized(self, checked=False)), Expr):
            raise TraceError(f"the size of {self} is known only at run time; take a tile of it with local_tile first")
        return count

    def ref(self, index: Coord = 0) -> ir.Ref:
        """The place of an element, as instructions take it."""
        return self._place(self.offset + self.layout(index))

    def _place(self, offset: Int) -> ir.Ref:
        """The place at an offset from the start of the storage, in this tensor's elements."""
        if self.dtype in dtypes.PACKED:
            raise TraceError(f"{self} lies two to a byte; for this, convert it with .astype or recast it to uint8")
        return ir.Ref(self.data, offset, None if self.dtype == self.data.dtype else self.dtype)

    def load(self, *, where: Where | None = None, fill: Value | None = 0) -> Tensor:
        """A copy in new registers, with `fill` for the elements outside `where`: see `copy`."""
        from emit.lang.copying import load

        return load(self, where, fill)

    def astype(self, dtype: TypeLike | None) -> Tensor:
        """A new fragment with the elements converted. tfloat32 is held as float32.

        A float result is rounded to nearest. A float that becomes an integer drops its fraction, and saturates.
        """
        from emit.lang.arithmetic import cast
        from emit.lang.maths import round_tf32

        kind = element_type(dtype)
        return round_tf32(self) if isinstance(kind, dtypes.Format) else cast(self, kind)

    def fill(self, value: Value) -> None:
        """Set every element."""
        self._assign(value)

    def view(self, layout: Layout | ComposedLayout, offset: Int) -> Self:
        """The same storage under another layout and offset."""
        other = type(self)(self.data, layout, offset, self.dtype)
        other._boundary, other._edges = self._boundary, ()
        return other

    def _cut(self, view: Self, cut: Cut) -> Self:
        view._edges = tuple(edge.then(cut) for edge in self._edges)
        return view

    def _with_layout(self, change: Callable[[Layout], Layout]) -> Self:
        return self._cut(super()._with_layout(change), lambda x: x._with_layout(change))

    def _through(self, swizzled: ComposedLayout | pycute.Swizzle) -> Self:
        return self._cut(super()._through(swizzled), lambda x: x._through(swizzled))

    def _sliced(self, coord: Coord) -> Self:
        view = super()._sliced(coord)
        if keeps(coord):
            view._edges = self._edges
            return view
        return self._cut(view, lambda x: x._sliced(coord))

    def _moved(self, coord: Coord) -> Self:
        return self._cut(super()._moved(coord), lambda x: x._moved(coord))

    def _windowed(self, window: Window) -> Self:
        try:
            view = super()._windowed(window)
        except LayoutError as error:
            raise TraceError(str(error)) from None
        if self._edges:
            # A slice stays within what it slices, so only the edges that this tensor may overhang still matter.
            outer = (after for before, after in zip(self._edges, view._edges, strict=True) if before.cuts)
            view._edges = (*outer, Edge(view.shape))
        return view

    def _recast(self, dtype: TypeLike) -> Tensor:
        from emit.lang.recasting import recast

        return recast(self, dtype)

    def __getitem__(self, coord: Coord) -> Tensor:
        return super().__getitem__(self._coordinate(coord, self.shape))  # type: ignore[no-any-return]

    def __setitem__(self, coord: Coord, value: Value | list[Value] | np.ndarray) -> None:
        super().__setitem__(self._coordinate(coord, self.shape), value)
        if self.space == ir.REGISTERS:
            tracer().stored_in(self.data)

    def __iter__(self) -> Iterator[Tensor]:
        whole = sized(self)
        return (whole[i] for i in range(whole.numel))

    def _coordinate(self, coord: Coord, shape: IntTuple) -> Coord:
        if coord is ...:
            return None
        if isinstance(coord, list):
            warn_user(
                f"the list {coord} is one coordinate of {self}, and does not pick several rows as numpy's would; "
                "write a tuple, or use emit.gather"
            )
            coord = tuple(coord)
        if isinstance(coord, tuple):
            shapes = shape if isinstance(shape, tuple) and len(shape) == len(coord) else [None] * len(coord)
            return tuple(map(self._coordinate, coord, shapes))
        coord = int(coord) if isinstance(coord, np.integer) else coord
        if isinstance(coord, int) and shape is not None and (coord < 0 or provable(coord >= pycute.size(shape))):
            why = "; a negative one does not count from the end" * (coord < 0)
            raise TraceError(f"the coordinate {coord} is outside the mode of shape {shape} in {self}{why}")
        return self._language.index(coord)

    def _element(self, address: Int) -> Tensor:
        lo, hi = bounds(address)
        held = max(self.data.size, 1) * dtypes.bits(self.data.dtype) // dtypes.bits(self.dtype)
        if self.space.reserved and (hi < 0 or lo >= held):
            raise TraceError(f"offset {address} is outside {self}, which holds {held} elements")
        return self.view(Layout(1), address)

    def _load(self, address: Int) -> Tensor:
        element = self._element(address).load()
        tracer().unread.add(element.data)
        tracer().elements.add(element.data)
        return element

    def _store(self, address: Int, value: Value | list[Value] | np.ndarray) -> None:
        self._element(address)._assign(value)

    def _assign(self, value: Value | list[Value] | np.ndarray) -> None:
        from emit.lang.arithmetic import assign

        # Python ends `X[i, :] += y` by assigning the updated view to itself, which would load and store it again.
        if self.space == ir.REGISTERS or not self._is_same_view(value):
            assign(self, value)

    def _is_same_view(self, other: object) -> bool:
        if not isinstance(other, Tensor) or (other.data, other.dtype) != (self.data, self.dtype):
            return False
        return provable(other.offset == self.offset) and bool(other.layout == self.layout)

    def _operate(self, name: str, *operands: Value | Self) -> Tensor:
        from emit.lang.arithmetic import apply

        return apply(name, *operands)

    def _update(self, result: Tensor) -> Tensor:
        self._assign(result)
        return self

    def _as_size(self) -> Int:
        """`ceil_div(lengths[b], 64)` means the value that was loaded, and not how many there are."""
        from emit.lang.integers import let

        count: Int = pycute.size(self.layout)
        if self.space == ir.REGISTERS and self.numel > 1:
            raise TraceError(f"a size is one integer, not {self}; use .numel, or the operators on its elements")
        is_value = self.space == ir.REGISTERS or (self.dtype.kind in "iu" and provable(full_length(count) == 1))
        return let(self) if is_value else count

    def _adopt(self, name: str) -> None:
        self.data.name = self.data.name or name

    def _makings(self) -> list[object]:
        is_gone = not self.data.space.addressed and self.data in tracer().born and self.data not in tracer().live
        return [*variables(self.offset), *variables(self.data.address), *[self.data] * is_gone]

    def __bool__(self) -> bool:
        raise Undecided(f"the value of {self} is known only at run time")

    def __float__(self) -> float:
        raise Undecided(f"the value of {self} is known only at run time, so use emit's maths functions on it")

    def __int__(self) -> int:
        raise Undecided(f"the value of {self} is known only at run time; convert it with .astype or emit.let")

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        raise TraceError(f"{self} has no values while tracing; use emit's functions on it, not numpy's")

    def __copy__(self) -> Tensor:
        """A fragment is copied, as an array would be. A view of memory stays one."""
        return self.load() if self.space == ir.REGISTERS else self

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __pos__(self) -> Tensor:
        return self.load()

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.data.name or 'tensor'} in {self.space}: {self.layout}>"

    __str__ = __repr__


def note_length(size: Expr, length: int) -> None:
    """Remember that this size is that of a slice of a fixed length, cut short only if it passes its tensor's end."""
    tracer().memo.setdefault(note_length, {})[size] = length


def full_length(size: Int) -> Int:
    """The length that a slice of this size was given, if that is fixed, and otherwise the size itself."""
    lengths: dict[Int, int] = tracer().memo.get(note_length, {})
    return lengths.get(size, size)


def sized(tensor: _AnyTensor, checked: bool = True) -> _AnyTensor:
    """The tensor with each slice such as `X[i : i + 4]` at its full length, as registers need it.

    That holds for a partition of such a slice too. If it is `checked`, the simulator reports a slice that was cut
    short. Otherwise a mask must cover that.
    """
    from emit.lang.integers import require

    if not isinstance(pycute.size(tensor), Expr):
        return tensor
    lengths: dict[Node, int] = tracer().memo.get(note_length, {})
    sizes = pycute.flatten((tensor.shape,))
    constants = _constants_among(sizes, lengths)
    fixed = [size for size in sizes if size in constants]
    if not fixed:
        return tensor
    # A slice of a slice may be whole though the outer one is not, so the search stops at the first that it meets.
    for size in (*fixed, *(part for node in postorder(fixed, lengths) for part in parts(node))) if checked else ():
        if isinstance(size, Expr) and size in lengths:
            rule = f"a slice of {lengths[size]} elements is cut to {{}} by its tensor's end; mask it by emit.inside"
            require(rule, size, lo=lengths[size], name="slice_length")

    def at_full_length(layout: Layout) -> Layout:
        return Layout(map_leaves(layout.shape, lambda size: constants.get(size, size)), layout.stride)

    return tensor._with_layout(at_full_length)


def _constants_among(sizes: tuple[Int, ...], lengths: dict[Node, int]) -> dict[object, int]:
    """The value of each size, and of each part of one, that depends on nothing but these lengths."""
    known: dict[object, int] = {}
    for node in postorder(sizes) if lengths else ():
        if node in lengths:
            known[node] = lengths[node]
        elif isinstance(node, Sum) and all(atom in known for atoms, _ in node.terms for atom in atoms):
            terms = (factor * prod(known[atom] for atom in atoms) for atoms, factor in node.terms)
            known[node] = node.constant + sum(terms)
        elif isinstance(node, Call) and all(isinstance(x, int) or x in known for x in node.args):
            known[node] = OPERATIONS[node.op](*(known.get(x, x) for x in node.args))
    return known


def element_type(spelling: object) -> dtypes.ElementType:
    """A type that a kernel can hold."""
    try:
        kind = dtypes.element_type(spelling)
    except TypeError as error:
        raise TraceError(str(error)) from None
    if kind in dtypes.COMPLEXES:
        raise TraceError(f"a kernel holds {kind} as two real tensors")
    return kind


def as_layout(layout: Layout | ComposedLayout | IntTuple) -> Layout | ComposedLayout:
    """A layout as it is, and a shape as its compact layout."""
    if isinstance(layout, Layout | ComposedLayout):
        return layout
    return Layout(map_leaves(layout, pycute.Tensor._language.index))


def registers(dtype: TypeLike, layout: Layout | ComposedLayout | IntTupleLike, *, name: str = "") -> Tensor:
    """A fragment: this thread's own registers, holding nothing yet. `layout` may be just a shape."""
    return _declare(_reserve(name, ir.REGISTERS, dtype, layout), MAX_REGISTERS)


def temporary(dtype: TypeLike, layout: Layout | IntTuple) -> Tensor:
    """Registers for a step of a calculation. They may pass a thread's limit, since not all need be live at once."""
    return _declare(_reserve("", ir.REGISTERS, dtype, layout), 4 * MAX_REGISTERS)


def _declare(fragment: Tensor, limit: int) -> Tensor:
    state, buffer = tracer(), fragment.data
    words = dtypes.nbytes(buffer.dtype, buffer.size) // 4
    if words > limit:
        raise TraceError(f"a fragment of {fragment.layout} needs {words} registers, and a thread has {MAX_REGISTERS}")
    statement = ir.Declare(state.line(), buffer)
    state.add(statement)
    state.define(buffer, statement.line)
    return fragment


def fragment_like(tensor: pycute.Tensor, dtype: TypeLike | None = None) -> Tensor:
    """A fragment with a tensor's shape, and by default its type. The first mode is contiguous."""
    tensor = sized(tensor, checked=False)
    if isinstance(pycute.size(tensor), Expr):
        raise TraceError(f"the size of {tensor} is known only at run time; take a tile of it with local_tile first")
    return temporary(tensor.dtype if dtype is None else dtype, tensor.shape)


def shared(
    dtype: TypeLike, layout: Layout | ComposedLayout | IntTupleLike, *, reuse: Tensor | None = None, name: str = ""
) -> Tensor:
    """Shared memory, which lasts as long as the block. `layout` may be swizzled, or just a shape.

    With `reuse`, it takes the place of that tensor and of those allocated after it, rather than new space.
    """
    if reuse is not None and not (isinstance(reuse, Tensor) and reuse.space == ir.SHARED):
        raise TraceError(f"reuse is a tensor made by emit.shared, not {reuse!r}")
    if reuse is not None and not provable(reuse.offset + reuse.layout(0) == 0):
        raise TraceError(f"reuse takes a tensor's bytes from its start, so it cannot take only the part {reuse}")
    state = tracer()
    program = state.program
    tensor = _reserve(name, ir.SHARED, dtype, layout)
    buffer = tensor.data
    nbytes = dtypes.nbytes(buffer.dtype, buffer.size)
    if isinstance(buffer.layout, ComposedLayout):
        # TMA and wgmma swizzle addresses, not offsets; the two agree from a multiple of the pattern's length.
        swizzle = buffer.layout.swizzle
        pattern = dtypes.nbytes(buffer.dtype, 1 << swizzle.base + abs(swizzle.shift) + swizzle.bits)
        buffer.align = max(128, min(1024, pattern))
    elif dtype is not dtypes.uint64 or nbytes >= 128:  # TMA needs 128 bytes; barriers, which are many, do not
        buffer.align = 128
    start = program.shared_bytes if reuse is None else reuse.data.start
    buffer.start = start + -start % buffer.align
    program.shared.append(buffer)
    if program.shared_bytes > program.target.shared_bytes:
        raise TraceError(
            f"{nbytes} more bytes of shared memory make {program.shared_bytes}, "
            f"and a block on {program.target} can have {program.target.shared_bytes}"
        )
    state.live.add(buffer)
    return tensor


def _reserve(
    name: str, space: ir.MemorySpace, spelling: TypeLike, layout: Layout | ComposedLayout | IntTuple
) -> Tensor:
    if not isinstance(name, str | None):
        raise TraceError(f"a name is a string, not {name!r}")
    dtype = dtypes.storage(element_type(spelling))
    layout = as_layout(layout)
    modes = flat_modes(layout.layout if isinstance(layout, ComposedLayout) else layout)
    if not all(isinstance(size, int) and isinstance(stride, int) and stride >= 0 for size, stride in modes):
        raise TraceError(f"a layout in {space} needs constant sizes and constant strides from 0 up, not {layout}")
    size = pycute.cosize(layout)
    if dtype not in dtypes.PACKED:
        return Tensor(ir.Buffer(name, space, dtype, layout, 16, size=size), layout)
    # No instruction takes half a byte, so the program sees only the bytes.
    size = dtypes.nbytes(dtype, size)
    held = pycute.upcast(layout, 2) if isinstance(layout, ComposedLayout) else Layout(size)
    return Tensor(ir.Buffer(name, space, dtypes.uint8, held, 16, size=size), layout, 0, dtype)
