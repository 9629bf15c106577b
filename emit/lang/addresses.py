"""What can be proved of a tensor's addresses: which elements form vectors, and when one test covers a vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

import pycute
from emit import dtypes
from emit.lang.masks import Inside
from emit.lang.tensor import Tensor, Where
from emit.lang.trace import TraceError, as_guard
from emit.target import VECTOR_BYTES
from pycute import ComposedLayout, Layout
from pycute.integers.expr import Int, Predicate, Var, divisor_of, evaluate, provable, var, variables
from pycute.integers.predicate import FALSE, TRUE
from pycute.layout import flat_modes
from pycute.typing import Mode

Mask: TypeAlias = Callable[[Int], "Predicate | bool"]


def as_mask(where: Where | None, masked: Tensor) -> Mask | None:
    """A function of an element's index as it is, and a condition as one that treats all elements alike."""
    if isinstance(where, np.bool_):
        where = bool(where)
    if isinstance(where, Predicate | bool):
        return lambda _: where
    if isinstance(where, pycute.Tensor) or not (where is None or callable(where)):
        raise TraceError(f"`where` here is a condition on indices, or a function that gives one, not {where!r}")
    if not isinstance(where, Inside):
        return where
    # The mask of an identity tensor is a plain function of an index, which may serve tiles of any size.
    if not where.is_function and not provable(pycute.size(where.shape) == pycute.size(masked)):
        if not provable(pycute.size(where.shape) == 1):
            raise TraceError(f"{where} does not fit {masked}")
        return lambda _: where(0)
    return where.test


def repeats(count: int) -> tuple[Var | None, Int]:
    """The variable that an instruction repeats over (None for once), and its value."""
    if count == 1:
        return None, 0
    repeat = var("i", 0, count - 1)
    return repeat, repeat


def unswizzled(tensor: pycute.Tensor) -> Layout:
    return tensor.layout.layout if isinstance(tensor.layout, ComposedLayout) else tensor.layout


def leaves(tensor: pycute.Tensor) -> list[Mode]:
    """The size and stride of each flat mode, before any swizzle."""
    return list(flat_modes(unswizzled(tensor)))


def contiguous_first(tensor: pycute.Tensor) -> Layout:
    """An order of the tensor's indices that begins with its longest contiguous run, and otherwise changes nothing."""
    rest, step = [], 1
    for size, stride in leaves(tensor):
        if size > 1:
            rest.append((size, stride if isinstance(stride, int) else None, step))
        step *= size
    run, length = [], 1
    while mode := next((mode for mode in rest if mode[1] == length), None):
        rest.remove(mode)
        run.append(mode)
        length *= mode[0]
    modes = run + rest or [(1, 0, 0)]
    return pycute.coalesce(Layout(tuple(mode[0] for mode in modes), tuple(mode[2] for mode in modes)))


def alignment(tensor: Tensor) -> tuple[Int, int]:
    """An offset whose address is known to be a multiple of so many bytes."""
    return (0, tensor.data.align) if tensor._boundary is None else (tensor._boundary, VECTOR_BYTES)


def is_vector(tensor: Tensor, order: Layout, width: int, align: int | None = None) -> bool:
    """Whether each `width` indices of `order` lie side by side, from a multiple of `align` elements (or `width`)."""
    count, align = pycute.size(order), align or width
    if width == 1:
        return True
    boundary, known = alignment(tensor)
    if count % width or known % min(VECTOR_BYTES, dtypes.nbytes(tensor.dtype, align)):
        return False
    _, i = repeats(count // width)
    v = var("v", 0, width - 1)
    first = tensor.layout(order(width * i + v)) - v
    return v not in variables(first) and divisor_of(tensor.offset - boundary + first) % align == 0


def widest(order: Layout, limit: int, *tensors: Tensor) -> int:
    """The most elements, up to `limit` bytes, that form a vector in all of these tensors."""
    width = max(1, 8 * limit // dtypes.bits(tensors[0].dtype))
    while not all(is_vector(tensor, order, width) for tensor in tensors):
        width //= 2
    return width


class Masked(NamedTuple):
    """What a mask says of one vector."""

    shared: Predicate  # the part of the test that is the same for all its elements
    complete: Predicate = TRUE  # whether all of them pass the rest
    touched: Predicate = TRUE  # false only if none does


def split_mask(mask: Mask | None, order: Layout, width: int, i: Int) -> Masked | None:
    """The mask of the `i`-th vector, or None if it cannot be told from the vector's two ends."""
    if mask is None:
        return Masked(TRUE)
    v: Int = var("v", 0, width - 1) if width > 1 else 0
    condition = as_guard(mask(order(width * i + v)))
    if not isinstance(condition, Predicate):
        return Masked(TRUE if condition else FALSE)
    if not isinstance(v, Var):
        return Masked(condition)
    whole = complete = touched = TRUE
    for part in condition.args if condition.op == "and" else (condition,):
        if v not in part.variables:
            whole &= part
            continue
        if part.op not in ("<", ">="):
            return None
        gap = part.args[0] - part.args[1]
        first = evaluate(gap, {v: 0})
        slope = evaluate(gap, {v: 1}) - first
        if not isinstance(slope, int) or v in variables(gap - slope * v):
            return None
        # The test changes where the gap passes from -1 to 0, which may be known to fall between vectors.
        if abs(slope) == 1 and divisor_of(first + (slope < 0)) % width == 0:
            whole &= evaluate(part, {v: 0})
            continue
        hardest, easiest = (width - 1, 0) if (slope > 0) == (part.op == "<") else (0, width - 1)
        complete &= evaluate(part, {v: hardest})
        touched &= evaluate(part, {v: easiest})
    return Masked(whole, complete, touched)


def swizzle_span(tensor: Tensor) -> int:
    """The bytes in a row of the hardware's swizzle that a shared tensor has: 32, 64 or 128, or 0 for none."""
    if not isinstance(tensor.layout, ComposedLayout) or not tensor.layout.swizzle.bits:
        return 0
    swizzle = tensor.layout.swizzle
    if swizzle.bits > 3 or dtypes.bits(tensor.dtype) << swizzle.base != 128 or swizzle.shift != 3:
        raise TraceError(f"TMA and wgmma know only the swizzles of pycute.gmma_atom, and {tensor} has another")
    return int(16 << swizzle.bits)
