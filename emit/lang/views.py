"""Other ways to see a tensor: slices with limits, its coordinates and edges, and aligned rows."""

from __future__ import annotations

import functools
import operator
from typing import overload

import pycute
from emit import dtypes, ir
from emit.isa.addresses import misalignment
from emit.lang.addresses import leaves
from emit.lang.arithmetic import Elementwise, apply
from emit.lang.integers import Variable, as_integer, let, require
from emit.lang.masks import Inside
from emit.lang.tensor import Edge, Tensor, note_length, sized, temporary
from emit.lang.trace import TraceError, tracer
from emit.lang.watch.origins import warn_user
from emit.target import VECTOR_BYTES
from pycute import ComposedLayout, Layout, LayoutError
from pycute.basis import ScaledBasis
from pycute.integers.expr import Expr, Int, Predicate, bounds, divisor_of, minimum, provable
from pycute.integers.predicate import TRUE
from pycute.tensor import Host, Span, domain_offset
from pycute.typing import Coord, IntTuple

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
    return tuple(
        _along(coords, dict(zip(_paths(mode, m), leaf_steps(mode), strict=True))) for m, mode in enumerate(shape)
    )


def _paths(tree: IntTuple, *path: int) -> list[tuple[int, ...]]:
    """The way to each leaf of a nested tuple."""
    return (
        [found for i, part in enumerate(tree) for found in _paths(part, *path, i)]
        if isinstance(tree, tuple)
        else [path]
    )


def leaf_steps(shape: IntTuple) -> list[Int]:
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
