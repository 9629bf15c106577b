"""Atomic updates, and flags that order work between blocks.

Each takes a tensor and a coordinate, since `tensor[coord]` would already be a load. A coordinate with `None` in it
picks several elements, and so does one with fragments of indices, as in `gather`. Each element is updated by itself.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

import pycute
from emit import dtypes
from emit.isa import atomics, memory
from emit.isa.instruction import Instruction
from emit.lang.addresses import Mask, as_mask, contiguous_first, repeats, split_mask, widest
from emit.lang.arithmetic import as_operand, full
from emit.lang.broadcasting import Operand, broadcast, check_shapes
from emit.lang.control import loop, loop_while, when
from emit.lang.copying import copy, in_order_of, note_narrowing
from emit.lang.gathering import Coordinate, Picks, has_indices, place_of
from emit.lang.integers import current_target
from emit.lang.maths import bitcast, maximum, minimum
from emit.lang.rows import stretched
from emit.lang.tensor import Tensor, Value, Where, fragment_like, sized, temporary
from emit.lang.trace import TraceError, tracer
from pycute.integers.expr import Int
from pycute.integers.predicate import TRUE

# Updates a place under a mask, with a value for each operand, and leaves what it held in the first fragment.
_Update = Callable[[Tensor, Tensor, Sequence[Operand], Mask | None], None]
_Combine = Callable[[Tensor, Value], Tensor]


def _checked(tensor: Tensor, *spaces: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.space not in spaces:
        raise TraceError(f"expected a tensor in {' or '.join(spaces)} memory, and then a coordinate, not {tensor!r}")
    return tensor


def _apply(update: _Update, tensor: Tensor, coord: Coordinate, values: Sequence[Value], where: Where | None) -> Tensor:
    """Run an update wherever the coordinate and `where` say, and give what those places held."""
    for value in values:
        if isinstance(value, Tensor) and value.dtype in dtypes.FLOATS and tensor.dtype not in dtypes.FLOATS:
            raise TraceError(f"{value} would lose its fractions in {tensor}; convert it with .astype")
    if has_indices(coord):
        picks = Picks(tensor, coord, where)
        old, held = temporary(tensor.dtype, picks.shape), [picks.values(value) for value in values]
        picks.each(lambda at, i: update(picks.part(old, i), at, [picks.part(x, i) for x in held], None))
        return old
    place = sized(place_of(tensor, coord), where is None)
    old, operands = fragment_like(place), [broadcast(as_operand(value, place.dtype), place) for value in values]
    check_shapes(place, *(x for x in operands if isinstance(x, Tensor) and x.numel > 1))
    if not isinstance(where, Tensor):
        update(old, place, operands, as_mask(where, place))
        return old
    if where.dtype != dtypes.bool_:
        raise TraceError(f"a condition is a comparison, not {where}")
    chosen = stretched(sized(where), place)
    for i in loop(place.numel, unroll=True):
        with when(chosen[i]):
            update(
                _element(old, i),
                _element(place, i),
                [_element(x, i) if isinstance(x, Tensor) else x for x in operands],
                None,
            )
    return old


def _element(x: Tensor, i: Int) -> Tensor:
    return x.view(pycute.Layout(1), x.offset + x.layout(i if x.numel > 1 else 0))


def _issue(
    instruction: Instruction, old: Tensor | None, place: Tensor, values: Sequence[Operand], where: Mask | None
) -> None:
    """The instruction, once for each element of `place`."""
    repeat, i = repeats(place.numel)
    operands = [x for x in (old, place, *values) if x is not None]
    arguments = [x.ref(i if x.numel > 1 else 0) if isinstance(x, Tensor) else x for x in operands]
    tracer().issue(instruction, *arguments, repeat=repeat, guard=where(i) if where else True)


def _add(old: Tensor, place: Tensor, values: Sequence[Operand], where: Mask | None) -> None:
    """Add in the widest vectors that the card and the layout allow. One that a mask cuts goes element by element."""
    if place.dtype == dtypes.bfloat16 and current_target().sm < 90:
        return _each_by_swapping(operator.add, old, place, values[0], where)
    scalar = atomics.atomic("add", place.space, place.dtype)
    order = contiguous_first(place)
    limit = atomics.widest_sum(place.space, place.dtype, current_target().sm) * place.dtype.itemsize
    width = widest(order, limit, place)
    repeat, i = repeats(place.numel // width)
    masked = split_mask(where, order, width, i)
    note_narrowing(place, "write", order, width if masked else 1, limit)
    if width == 1 or masked is None:
        return _issue(scalar, old, place, values, where)
    seen, held = in_order_of(place), in_order_of(place)
    copy(full(place.shape, values[0], place.dtype), held)
    first = order(width * i)
    vector = atomics.atomic_add_vector(place.space, place.dtype, width)
    guard = masked.shared & masked.complete
    tracer().issue(vector, seen.ref(first), place.ref(first), held.ref(first), repeat=repeat, guard=guard)
    if where and masked.complete is not TRUE:
        repeat, j = repeats(place.numel)
        around = split_mask(where, order, width, j // width)
        assert around is not None
        guard = TRUE & where(order(j)) & ~around.complete
        tracer().issue(scalar, *(x.ref(order(j)) for x in (seen, place, held)), repeat=repeat, guard=guard)
    copy(seen, old, where=where)


def _extreme(op: str, old: Tensor, place: Tensor, values: Sequence[Operand], where: Mask | None) -> None:
    if place.dtype in (dtypes.float32, dtypes.float64):
        _issue(atomics.atomic_extreme(op, place.space, place.dtype), old, place, values, where)
        _issue(atomics.restore_nan(op, place.space, place.dtype), None, place, [old], where)
    elif place.dtype in (dtypes.float16, dtypes.bfloat16):
        _each_by_swapping(minimum if op == "min" else maximum, old, place, values[0], where)
    elif place.dtype in atomics.WORDS:
        _issue(atomics.atomic(op, place.space, place.dtype), old, place, values, where)
    else:
        raise TraceError(f"atomic {op} takes integers of 32 or 64 bits and floats of 16 to 64, not {place.dtype}")


def _each_by_swapping(combine: _Combine, old: Tensor, place: Tensor, value: Operand, where: Mask | None) -> None:
    """Update each element by compare-and-swap, where the card has no instruction for it."""
    for i in loop(place.numel, unroll=True):
        with when(where(i) if where else True):
            operand = _element(value, i) if isinstance(value, Tensor) else value
            _by_swapping(combine, _element(old, i), _element(place, i), operand)


def _by_swapping(combine: _Combine, old: Tensor, place: Tensor, value: Operand) -> None:
    """Guess what one element holds, and swap in the result, until the guess was right."""
    guess = fragment_like(old)
    old.fill(0)

    def missed() -> Tensor:
        guess[:] = old
        _issue(atomics.compare_and_swap(place.space, place.dtype), old, place, [guess, combine(guess, value)], None)
        return bitcast(old, dtypes.uint16) != bitcast(guess, dtypes.uint16)

    for _ in loop_while(missed):
        pass


def atomic_add(
    tensor: Tensor, coord: Coordinate, value: Value, *, where: Where | None = None, ordered: bool = False
) -> Tensor:
    """Add to `tensor[coord]` in one step, and give what it held. `where` picks among several, as in `copy`.

    Neighbouring floats are added in vectors where the card can. In global memory, float32 sums take subnormal numbers
    as zeros. If `ordered`, it is also a `store_release` and a `load_acquire`: the last block counted sees the others'
    work.
    """
    if not ordered:
        return _apply(_add, _checked(tensor, "global", "shared"), coord, [value], where)
    instruction = atomics.atomic_add_acq_rel(_checked(tensor, "global").dtype)
    return _apply(functools.partial(_issue, instruction), tensor, coord, [value], where)


class _Atomic(Protocol):
    def __call__(self, tensor: Tensor, coord: Coordinate, value: Value, *, where: Where | None = None) -> Tensor: ...


def _atomic(name: str, op: str, doc: str) -> _Atomic:
    def function(tensor: Tensor, coord: Coordinate, value: Value, *, where: Where | None = None) -> Tensor:
        _checked(tensor, "global", "shared")
        if op in ("min", "max"):
            return _apply(functools.partial(_extreme, op), tensor, coord, [value], where)
        instruction = atomics.atomic(op, tensor.space, tensor.dtype)
        return _apply(functools.partial(_issue, instruction), tensor, coord, [value], where)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{doc} in one step, and give what `tensor[coord]` held."
    return function


atomic_min = _atomic("atomic_min", "min", "Keep the smaller number, or a NaN,")
atomic_max = _atomic("atomic_max", "max", "Keep the larger number, or a NaN,")
atomic_and = _atomic("atomic_and", "and", "Clear the bits that `value` lacks")
atomic_or = _atomic("atomic_or", "or", "Set the bits of `value`")
atomic_xor = _atomic("atomic_xor", "xor", "Flip the bits of `value`")
atomic_exchange = _atomic("atomic_exchange", "exch", "Store `value`")


def atomic_cas(tensor: Tensor, coord: Coordinate, expected: Value, value: Value) -> Tensor:
    """Store `value` if `tensor[coord]` holds the bits of `expected`, in one step, and give what it held."""
    instruction = atomics.compare_and_swap(_checked(tensor, "global", "shared").space, tensor.dtype)
    return _apply(functools.partial(_issue, instruction), tensor, coord, [expected, value], None)


def load_acquire(tensor: Tensor, coord: Coordinate) -> Tensor:
    """Read a flag in global memory, and see whatever came before the `store_release` that wrote it."""
    instruction = memory.load_acquire(_checked(tensor, "global").dtype)
    return _apply(functools.partial(_issue, instruction), tensor, coord, [], None)


def store_release(tensor: Tensor, coord: Coordinate, value: Value) -> None:
    """Write a flag in global memory, after all that this thread has written or has seen written."""
    instruction = memory.store_release(_checked(tensor, "global").dtype)
    _apply(
        lambda _, place, values, where: _issue(instruction, None, place, values, where), tensor, coord, [value], None
    )
