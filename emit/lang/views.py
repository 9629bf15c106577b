"""Other ways to see a tensor: slices with limits, its coordinates and edges, other types, and pointers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import overload

import pycute
from emit import dtypes, ir
from emit.dtypes import DType, TypeLike
from emit.isa.addresses import misalignment
from emit.lang.addresses import VECTOR_BYTES, leaves, unswizzled
from emit.lang.arithmetic import Elementwise, apply
from emit.lang.integers import Variable, as_integer, let, require
from emit.lang.masks import Inside
from emit.lang.tensor import Edge, Tensor, as_layout, element_type, note_length, sized, temporary
from emit.lang.trace import TraceError, tracer
from emit.lang.watch.origins import warn_user
from pycute import ComposedLayout, Layout, LayoutError
from pycute.basis import ScaledBasis
from pycute.integers.expr import Expr, Int, Predicate, bounds, divisor_of, minimum, provable
from pycute.integers.predicate import TRUE
from pycute.layout import flat_modes
from pycute.tensor import Host, Span, domain_offset
from pycute.typing import Coord, IntTuple, IntTupleLike

_MOST_ELEMENTS = 2**48  # along any mode, since no address space has more bytes


class _Kernel(Host):
    """Lets every `pycute` tensor, identity and TMA tensors among them, take a kernel's values while one is traced."""

    def index(self, x: Coord) -> Coord:
        if isinstance(x, Elementwise):
            raise TraceError("a tile is not one index; reach an array by tile.load, tile.gather or tile.scatter")
        return as_integer(x) if isinstance(x, Tensor | Variable) else x

    def span(self, limits: slice, size: Int) -> Span:
        if not _tracing():
            return super().span(limits, size)
        start, stop = (
            default if x is None else as_integer(x) for x, default in ((limits.start, 0), (limits.stop, size))
        )
        length = stop - start
        start = _limit(start, "start")
        stop = start + length if isinstance(length, int) and length >= 0 else _limit(stop, "stop")
        try:
            span = super().span(slice(start, stop, limits.step), size)
        except LayoutError as error:
            raise TraceError(str(error)) from None
        if isinstance(length, int) and isinstance(span.size, Expr):
            note_length(span.size, -(-length // span.step))
        if bounds(start)[1] > _MOST_ELEMENTS:  # Such a slice is empty, and its address must not overflow.
            return span._replace(start=minimum(start, _MOST_ELEMENTS * divisor_of(start)))
        return span

    def operate(self, name: str, *operands: object) -> object:
        known = all(
            isinstance(x, pycute.Tensor | Expr | Variable) or pycute.is_int(x) or isinstance(x, float) for x in operands
        )
        if not _tracing() or not known or any(isinstance(x, pycute.Tensor) and not _computes(x) for x in operands):
            return NotImplemented
        return apply(name, *operands)  # type: ignore[arg-type]


def _computes(x: pycute.Tensor) -> bool:
    return x.data is None or isinstance(x, Tensor)


def _tracing() -> bool:
    try:
        tracer()
    except TraceError:
        return False
    return True


def _limit(x: Int, name: str) -> Int:
    """numpy would count a negative limit from the end. Here it is a broken promise, which the simulator reports."""
    lo, hi = bounds(x)
    rule = f"a slice's {name} is {{}}, but limits do not count from the end; for a halo, use pycute.domain_offset"
    return require(rule, x, lo=0, name=name) if lo < 0 <= hi else x


pycute.Tensor._language = _Kernel()


def _within(edges: tuple[tuple[pycute.Tensor, IntTuple], ...], i: Int) -> Predicate:
    """Whether a tile's `i`-th element lies within each of some shapes, given the tile's coordinates in each."""
    tests = []
    for coords, shape in edges:
        point = coords[i]
        tests += [pycute.elem_less(point, shape), *(x >= 0 for x in pycute.flatten((point,)))]
    return functools.reduce(operator.and_, tests, TRUE)


def inside(coords: pycute.Tensor, shape: IntTuple = None) -> Inside:
    """The `where` of a ragged copy: which elements of a tile lie within the tensor that it was cut from.

    Give it the tile. Or give it an identity tensor that was cut just as the data was, and the data's shape.
    """
    if shape is None:
        edges = _edges(coords, "inside")
        return Inside(edges[0][0].shape, functools.partial(_within, edges))
    if not isinstance(coords, pycute.Tensor) or coords.data is not None:
        raise TraceError(f"with a shape, inside takes a tile of an identity tensor, not {coords!r}; or leave it out")
    coords = sized(coords, checked=False)
    first = coords[0]
    pycute.elem_less(first, shape)  # It raises here, at the call, if this is not a shape for these coordinates.
    if isinstance(first, tuple) and len(first) < len(shape):
        warn_user(
            f"these coordinates have {len(first)} modes, so only the first {len(first)} of the shape {shape} are "
            "checked; pass the modes that you mean"
        )
    return Inside(coords.shape, functools.partial(_within, ((coords, shape),)), is_function=True)


def coordinates(tile: pycute.Tensor) -> tuple[pycute.Tensor, ...]:
    """Where each element of a tile lies in the tensor that it was cut from: a tensor of integers for each mode of that.

    `tile` is cut from a kernel's tensor or from an identity tensor. After `X[start:stop]` they count from `start`. The
    results compute as fragments do, and an element of one is an index.
    """
    if isinstance(tile, pycute.Tensor) and tile.data is None:
        return tuple(_along(tile, {path: 1}) for path in _paths(tile[0]))
    coords, shape = _edges(tile, "coordinates")[-1]
    if not isinstance(shape, tuple):
        return (coords,)
    return tuple(_along(coords, dict(zip(_paths(mode, m), _steps(mode), strict=True))) for m, mode in enumerate(shape))


def _paths(tree: IntTuple, *path: int) -> list[tuple[int, ...]]:
    """The way to each leaf of a nested tuple."""
    return (
        [found for i, part in enumerate(tree) for found in _paths(part, *path, i)]
        if isinstance(tree, tuple)
        else [path]
    )


def _steps(shape: IntTuple) -> list[Int]:
    """How far the index moves with each leaf of a shape."""
    sizes = pycute.flatten((shape,))
    return [pycute.product(sizes[:i]) if i else 1 for i in range(len(sizes))]


def _along(coords: pycute.Tensor, weights: dict[tuple[int, ...], Int]) -> pycute.Tensor:
    """A weighted sum of some leaves of each coordinate."""
    if () in weights:
        return coords
    if isinstance(coords.layout, ComposedLayout):
        raise TraceError(f"{coords} was cut by a swizzle, so its coordinates are not layouts; read them one by one")
    strides = [d.scale * weights.get(d.path, 0) if isinstance(d, ScaledBasis) else 0 for _, d in leaves(coords)]
    origin = coords[0]
    start = sum(functools.reduce(operator.getitem, path, origin) * weight for path, weight in weights.items())
    return pycute.Tensor(None, Layout(coords.shape, pycute.unflatten(strides, coords.shape)), start)


def _edges(tile: pycute.Tensor, caller: str) -> tuple[tuple[pycute.Tensor, IntTuple], ...]:
    """Cut an identity tensor as the tile was cut, for each shape that the tile must lie within."""
    if not isinstance(tile, Tensor):
        raise TraceError(
            f"{caller} takes a tile of one of the kernel's tensors, or coordinates and a shape: not {tile!r}"
        )
    tile = sized(tile, checked=False)
    try:
        found = tuple((edge.coordinates(), edge.shape) for edge in tile._edges)
    except LayoutError:
        found = ()
    if not found or not all(provable(pycute.size(coords) == pycute.size(tile)) for coords, _ in found):
        raise TraceError(
            f"{tile} was made in a way that coordinates cannot follow, such as .view, filter or coalesce; cut an "
            "identity tensor beside it, and pass that"
        )
    return found


@overload
def aligned(row: Tensor, /) -> Tensor: ...
@overload
def aligned(row: Tensor, other: Tensor, /, *others: Tensor) -> tuple[Tensor, ...]: ...
def aligned(row: Tensor, /, *others: Tensor) -> Tensor | tuple[Tensor, ...]:
    """A contiguous row, extended backwards to the 16-byte boundary before it, so that its tiles are whole vectors.

    `inside` masks the added elements, and `coordinates` still counts from the row's own start. Other rows are moved by
    as much as the first, and given back with it. That promises that they are misaligned alike, as are the rows of two
    fresh arrays of one shape and type; if not, the launch fails.
    """
    for x in (row, *others):
        if not isinstance(x, Tensor) or x.space == "registers" or isinstance(x.layout, ComposedLayout):
            raise TraceError(f"aligned takes unswizzled rows in global or shared memory, not {x!r}")
        if len(leaves(x)) != 1 or not provable((leaves(x)[0][1] == 1) | (pycute.size(x) == 1)):
            raise TraceError(f"aligned takes one contiguous row, such as X[row, :], not {x}")
        if dtypes.bits(x.dtype) != dtypes.bits(row.dtype):
            raise TraceError(f"{row} and {x} differ in width, so they cannot be misaligned alike")
    bits = dtypes.bits(row.dtype)
    base: Int = 0
    if row.data.align < VECTOR_BYTES:
        held = temporary(dtypes.int32, 1)
        tracer().issue(misalignment(row.data.dtype), held.ref(), ir.Ref(row.data))
        base = let(held, 0, VECTOR_BYTES - 1, divisor=row.data.align, name="misalignment") * 8 // bits
    skew = let((base + row.offset) % (8 * VECTOR_BYTES // bits), name="skew")
    moved = tuple(_extended(x, skew) for x in (row, *others))
    return moved if others else moved[0]


def _extended(row: Tensor, skew: Int) -> Tensor:
    def nested(x: Int | ScaledBasis) -> IntTuple:
        return pycute.unflatten([x], row.shape)

    shape = nested(pycute.size(row) + skew)

    def extend(x: pycute.Tensor) -> pycute.Tensor:
        step = leaves(x)[0][1]
        return domain_offset(nested(-skew), x.view(Layout(shape, nested(step)), x.offset))

    longer = row.view(Layout(shape, nested(1)), row.offset - skew)
    longer._boundary = longer.offset
    longer._edges = tuple(edge.then(extend) for edge in (Edge(pycute.size(row)), *row._edges))
    return longer


def recast(tensor: Tensor, dtype: TypeLike) -> Tensor:
    """What `pycute.recast` does with a kernel's tensor."""
    new = dtypes.storage(element_type(dtype))
    old_bits, new_bits = dtypes.bits(tensor.dtype), dtypes.bits(new)
    if new == dtypes.bool_ != tensor.dtype and tensor.space == "registers":
        raise TraceError(f"most bytes are no bool, so {tensor} cannot be recast to one; compare it with 0")
    if tensor.space == "registers" and tensor.data in tracer().inputs:  # A parameter has no address.
        tensor = tensor.load()
    if new_bits == old_bits:
        same = tensor._with_layout(lambda layout: layout)
        same._dtype = new
        return same
    tensor = sized(tensor)
    change = _widened if new_bits > old_bits else _narrowed
    try:
        layout, leaf = change(tensor, new)
    except LayoutError as error:
        raise TraceError(f"{tensor} cannot be recast to {new}: {error}") from None
    result = Tensor(tensor.data, layout, tensor.offset * old_bits // new_bits, new)
    if tensor._boundary is not None and divisor_of(tensor._boundary) * old_bits % new_bits == 0:
        result._boundary = tensor._boundary * old_bits // new_bits
    if not tensor._edges or any(edge.cuts for edge in tensor._edges):
        result._edges = _recast_edges(tensor, result, leaf, old_bits, new_bits)
    return result


def _unit_leaf(tensor: Tensor) -> tuple[Layout | ComposedLayout, int]:
    """The layout, and its leaf that holds neighbouring elements. One of size 1 will do, whatever its stride."""
    modes = leaves(tensor)
    units = [m for m, (_, stride) in enumerate(modes) if provable(stride == 1)]
    if units:
        return tensor.layout, min(units, key=lambda m: provable(modes[m][0] == 1))
    for m, (size, _) in enumerate(modes):
        if provable(size == 1):
            return tensor.layout._with_layout(functools.partial(_with_leaf, position=m, leaf=(1, 1))), m
    raise LayoutError("it has no mode of stride 1")


def _with_leaf(layout: Layout, position: int, leaf: tuple[Int, Int]) -> Layout:
    modes = flat_modes(layout)
    modes[position] = leaf
    return Layout(*(pycute.unflatten(part, layout.shape) for part in zip(*modes, strict=True)))


def _narrowed(tensor: Tensor, new: DType) -> tuple[Layout | ComposedLayout, int]:
    layout, leaf = _unit_leaf(tensor)
    return pycute.downcast(layout, dtypes.bits(tensor.dtype) // dtypes.bits(new)), leaf  # type: ignore[type-var]


def _widened(tensor: Tensor, new: DType) -> tuple[Layout | ComposedLayout, int]:
    factor = dtypes.bits(new) // dtypes.bits(tensor.dtype)
    layout, leaf = _unit_leaf(tensor)
    if tensor.data.align < dtypes.nbytes(new):
        raise LayoutError(f"the array is aligned only to {tensor.data.align} bytes")
    if divisor_of(tensor.offset) % factor:
        hint = f"; promise that with emit.let(..., divisor={factor})" * isinstance(tensor.offset, Expr)
        raise LayoutError(f"its start, {tensor.offset}, is not known to be a multiple of {factor}{hint}")
    size = leaves(tensor)[leaf][0]
    if isinstance(size, Expr) and size.divisor % factor:
        size = require(f"{{}} of {tensor.dtype} are no whole number of {new}", size, divisor=factor, name="length")
        layout = layout._with_layout(functools.partial(_with_leaf, position=leaf, leaf=(size, 1)))
    wide = pycute.upcast(layout, factor)  # type: ignore[type-var]
    backward = any(isinstance(step, int) and -factor < step < 0 for _, step in leaves(tensor))
    shrunk = zip(*(pycute.flatten((x.shape,)) for x in (layout, wide)), strict=True)
    changed = [(before, after) for before, after in shrunk if not provable(before == after)]
    if backward or not provable(prod(a for _, a in changed) * factor == prod(b for b, _ in changed)):
        raise LayoutError(f"its elements do not lie in whole rising runs of {factor}")
    return wide, leaf


def _recast_edges(old: Tensor, new: Tensor, leaf: int, old_bits: int, new_bits: int) -> tuple[Edge, ...]:
    """A new element exists if the old ones that it lies over do. Coordinates stay those of the old elements."""
    sizes, new_sizes = ([size for size, _ in leaves(x)] for x in (old, new))
    steps = _steps(tuple(sizes))
    if new_bits < old_bits:
        modes: list[tuple[IntTuple, IntTuple]] = list(zip(sizes, steps, strict=True))
        modes[leaf] = (old_bits // new_bits, sizes[leaf]), (0, steps[leaf])
        lasts: Sequence[Int] = (0,)
    else:
        shrunk = [a // b for a, b in zip(sizes, new_sizes, strict=True)]
        modes = [(size, step * by) for size, step, by in zip(new_sizes, steps, shrunk, strict=True)]
        lasts = (sum(step * (by - 1) for step, by in zip(steps, shrunk, strict=True)), 0)
    order = Layout(*(pycute.unflatten(part, unswizzled(old).shape) for part in zip(*modes, strict=True)))

    def cut(coords: pycute.Tensor, start: Int) -> pycute.Tensor:
        return pycute.composition(domain_offset(start, coords), order)

    return tuple(edge.then(functools.partial(cut, start=start)) for edge in old._edges for start in lasts)


def tensor_at(
    address: Tensor | Int,
    dtype: TypeLike,
    layout: Layout | IntTupleLike,
    *,
    align: int | None = None,
    within: Sequence[Tensor] = (),
) -> Tensor:
    """The global tensor at an address, such as one loaded from a table of pointers. `layout` may be just a shape.

    `align` promises that the address is a multiple of so many bytes; 16 allows whole vectors. `within` lists the
    kernel's arrays that it may point into. The GPU does not need them, but the simulator follows no other pointer.
    """
    kind = dtypes.storage(element_type(dtype))
    if kind in dtypes.PACKED:
        raise TraceError(f"point at the bytes of {kind}, as uint8, and then use pycute.recast")
    if isinstance(address, Tensor) and dtypes.bits(address.dtype) != 64:
        raise TraceError(f"an address is a 64-bit integer, not {address}")
    least = dtypes.nbytes(kind)
    align = least if align is None else align
    if not isinstance(align, int) or align < least or align & (align - 1):
        raise TraceError(f"align is a power of two, and at least the {least} bytes of {kind}, not {align!r}")
    arrays = [within] if isinstance(within, Tensor) else list(within)
    state = tracer()
    for x in arrays:
        if not isinstance(x, Tensor) or x.space != "global" or x.data not in state.inputs:
            raise TraceError(f"within lists arrays that were passed to the kernel, not {x!r}")
        state.use(ir.Ref(x.data))
    rule = f"the address {{}} is negative, or no multiple of {align}"
    pointer = require(rule, address, lo=0, divisor=align, name="address")
    buffer = ir.Buffer("", ir.GLOBAL, kind, as_layout(layout), min(align, VECTOR_BYTES))
    buffer.address, buffer.within = pointer, tuple(x.data for x in arrays)
    statement = ir.Declare(state.line(), buffer)
    state.add(statement)
    state.define(buffer, statement.line)
    return Tensor(buffer, buffer.layout)
