"""Memory seen as another type: a tensor's own, or whatever lies at a pointer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import prod

import pycute
from emit import dtypes, ir
from emit.dtypes import DType, TypeLike
from emit.lang.addresses import leaves, unswizzled
from emit.lang.integers import require
from emit.lang.tensor import Edge, Tensor, as_layout, element_type, sized
from emit.lang.trace import TraceError, tracer
from emit.lang.views import leaf_steps
from emit.target import VECTOR_BYTES
from pycute import ComposedLayout, Layout, LayoutError
from pycute.integers.expr import Expr, Int, divisor_of, provable
from pycute.layout import flat_modes
from pycute.tensor import domain_offset
from pycute.typing import IntTuple, IntTupleLike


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
    steps = leaf_steps(tuple(sizes))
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
