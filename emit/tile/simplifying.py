"""Rewrites of the traced program that need no knowledge of threads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from emit import dtypes
from emit.lang import Condition, Index, Tensor
from emit.tile import graph
from emit.tile.graph import Cell, Formula, Input, Load, Map, Operand, Product, Rearrange, Step, blocks_of, walk
from emit.tile.retiling import load_slices_apart, tile_gathers
from pycute.integers import expr
from pycute.integers.expr import Expr, Predicate, Var, bounds, evaluate, variables
from pycute.integers.predicate import TRUE

_Known: TypeAlias = Index | Condition | float  # the value of a formula

_ON_INDICES: dict[str, Callable[..., _Known | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": expr.minimum,
    "maximum": expr.maximum,
    "floor_divide": lambda a, b: a // b if bounds(b)[0] > 0 else None,
    "remainder": lambda a, b: a % b if bounds(b)[0] > 0 else None,
    "less": lambda a, b: TRUE & (a < b),
    "less_equal": lambda a, b: TRUE & (a <= b),
    "equal": lambda a, b: TRUE & (a == b),
    "not_equal": lambda a, b: TRUE & (a != b),
    "abs": abs,
    "where": expr.where,
}
_ON_CONDITIONS: dict[str, Callable[..., Condition]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "logical_not": operator.invert,
}


def simplify(body: list[Step]) -> None:
    _forward_copies(body)
    for load in (step for step in walk(body) if isinstance(step, Load)):
        load.result.name = load.result.name or f"{load.access.array.name}_tile"
    _share_rearrangements(body)
    fold_formulas(body)
    tile_gathers(body)
    remove_unused(body)
    load_slices_apart(body)
    _keep_rounding(body)
    for block in blocks_of(body):
        _accumulate(block, body)


def remove_unused(body: list[Step]) -> None:
    """Drop the steps whose results nothing needs, and those that formulas have replaced."""
    writers: dict[Cell, list[Step]] = {}
    for step in walk(body):
        if step.out is not None:
            writers.setdefault(step.out, []).append(step)
    needed = [step for step in walk(body) if step.out is None or isinstance(step, graph.Opened)]
    kept = set(needed)
    for step in needed:
        for cell, _ in step.operands:
            new = [] if cell.formula else [writer for writer in writers[cell] if writer not in kept]
            kept.update(new)
            needed += new
    for block in blocks_of(body):
        block[:] = [step for step in block if step in kept]


def through(outer: Operand, inner: Operand) -> Operand:
    """`outer`, with the operand that its cell is a copy of in place of that cell."""
    return Operand(inner.cell, tuple(None if axis is None else inner.axes[axis] for axis in outer.axes))


def _forward_copies(body: list[Step]) -> None:
    """Read the original in place of a copy, where neither ever changes."""
    originals: dict[Cell, Operand] = {}
    for step in walk(body):
        for i, x in enumerate(step.inputs):
            if isinstance(x, Operand) and (original := originals.get(x.cell)):
                any_order = isinstance(step, Map) or (isinstance(step, Product) and original.full)
                if any_order or original == original.cell.whole:
                    step.inputs[i] = through(x, original)
        if _is_copy(step) and not (step.result.mutable or step.result.pinned or step.operands[0].cell.mutable):
            originals[step.result] = step.operands[0]
            step.operands[0].cell.name = step.result.name or step.operands[0].cell.name


def _is_copy(step: Step) -> bool:
    copies = isinstance(step, Map) and step.name == "copy" and bool(step.operands)
    return copies and step.operands[0].cell.dtype == step.result.dtype


def _share_rearrangements(body: list[Step]) -> None:
    """Each use of a slice records it anew. Of a tile that never changes one will do, made outside any further loop."""
    homes = {step.out: block for block in blocks_of(body) for step in block}
    made: dict[object, Cell] = {}
    for step, around in list(graph.nests(body)):
        step.inputs = [x._replace(cell=made.get(x.cell, x.cell)) if isinstance(x, Operand) else x for x in step.inputs]
        if not isinstance(step, Rearrange) or (source := step.operands[0].cell).mutable or len(step.reads()) > 1:
            continue
        places = np.indices(step.result.shape)
        table = [np.asarray(evaluate(at, dict(zip(step.coordinates, places, strict=True)))) for at in step.source]
        key = source, step.result.shape, tuple(column.tobytes() for column in table)
        made[step.result] = made.setdefault(key, step.result)
        home = homes[source]
        if outer := next((each for each in around if each in home), None):
            homes[step.result].remove(step)
            home.insert(home.index(outer), step)
            homes[step.result] = home


def _keep_rounding(body: list[Step]) -> None:
    """What is only cut or copied from a tile that was rounded to tf32 is as fit for tensor cores."""
    for step in walk(body):
        if isinstance(step, Rearrange) or _is_copy(step):
            step.result.tf32 = step.operands[0].cell.tf32 and not step.result.mutable


def fold_formulas(body: list[Step]) -> None:
    """Find the tiles of constants and indices. They take no registers, and have whatever layout their reader has."""
    for step in walk(body):
        if not isinstance(step, Map | Rearrange) or step.result.mutable or step.result.pinned:
            continue
        if any(x.cell.formula is None for x in step.operands) or any(isinstance(x, Tensor) for x in step.inputs):
            continue
        if isinstance(step, Rearrange):
            step.result.formula = Formula(step.coordinates, _value(step.operands[0], step.source))
        elif step.name == "arange":
            coordinates = graph.coordinates_of(step.result.shape)
            step.result.formula = Formula(coordinates, coordinates[0] if coordinates else 0)
        elif (value := _folded(step, coordinates := graph.coordinates_of(step.result.shape))) is not None:
            step.result.formula = Formula(coordinates, value)


def _value(x: Input, at: Sequence[Index]) -> _Known:
    if not isinstance(x, Operand):
        assert not isinstance(x, Tensor)
        return x
    assert x.cell.formula is not None
    return x.cell.formula.at(x.axes, at)


def _folded(step: Map, coordinates: tuple[Var, ...]) -> _Known | None:
    values, dtype = [_value(x, coordinates) for x in step.inputs], step.result.dtype
    conditions = [isinstance(x, bool | Predicate) for x in values]
    floats = any(isinstance(x, float) for x in values) or any(x.cell.dtype in dtypes.FLOATS for x in step.operands)
    result: _Known | None = None
    if step.name == "copy" and isinstance(values[0], int | float) and all(x.cell.dtype == dtype for x in step.operands):
        return bool(values[0]) if dtype == dtypes.bool_ else values[0]
    if floats or dtype in dtypes.FLOATS:
        pass
    elif step.name == "copy" and conditions[0] == (dtype == dtypes.bool_):
        result = values[0]
    elif step.name == "where" and conditions == [True, False, False]:
        result = _ON_INDICES["where"](*values)
    elif step.name in _ON_INDICES and not any(conditions):
        result = _ON_INDICES[step.name](*values)
    elif step.name in _ON_CONDITIONS and all(conditions):
        result = _ON_CONDITIONS[step.name](*(TRUE & x for x in values if isinstance(x, bool | Predicate)))
    if isinstance(result, int | Expr) and dtype != dtypes.bool_:
        # numpy's integers wrap and formulas do not. Positions offset by run-time values are taken not to overflow.
        limits, (lo, hi) = np.iinfo(dtype), bounds(result)
        offset = step.name in ("add", "subtract") and bool(variables(result) - set(coordinates))
        offset = offset and dtype in (dtypes.int32, dtypes.int64) and -(2**40) < lo and hi < 2**40
        if not (limits.min <= lo and hi <= min(limits.max, 2**63 - 1)) and not offset:
            result = None
    return result


def _accumulate(block: list[Step], body: list[Step]) -> None:
    """Let tensor cores add products to what they are added to, and to do so in the tile that the sum is assigned to."""
    products = {step.out for step in block if isinstance(step, Product)}
    for step in list(block):
        if (
            isinstance(step, Map)
            and step.name in ("add", "subtract")
            and any(x.cell in products for x in step.operands)
        ):
            _join_sum(step, block, body)
            products = {each.out for each in block if isinstance(each, Product)}
    for step in list(block):
        if _is_copy(step) and step.result.mutable:
            _sum_in_place(step, block, body)


def _own_writers(x: Input, block: list[Step], body: list[Step]) -> list[Step]:
    """The steps that make a tile, if all are in this block and only one other reads it."""
    if not isinstance(x, Operand) or x != x.cell.whole or x.cell.pinned:
        return []
    writers = [step for step in walk(body) if step.out is x.cell]
    alone = sum(other.cell is x.cell for step in walk(body) for other in step.operands) == 1
    return writers if alone and all(step in block for step in writers) else []


def _join_sum(step: Map, block: list[Step], body: list[Step]) -> None:
    total, place = step.result, block.index(step)
    for other, term in [step.inputs, step.inputs[::-1]][: 2 if step.name == "add" else 1]:
        products = [each for each in _own_writers(term, block, body) if isinstance(each, Product)]
        if not products or products[0].accumulate or products[0].result.dtype != total.dtype:
            continue
        between = [each for each in block[block.index(products[0]) : place] if each not in products]
        # The tensor cores' running sums of fp8 keep too few bits.
        narrow = any(x.cell.dtype in dtypes.FLOAT8S for each in products for x in each.operands)
        if narrow or products[0].result.shape != total.shape or not graph.independent(products, between):
            continue
        earlier = _own_writers(other, block, body)
        chained = step.name == "add" and earlier and isinstance(earlier[-1], Product) and not total.mutable
        for each in products:
            block.remove(each)
            each.out, each.accumulate = total, True
        if chained and earlier[-1].result.dtype == total.dtype and earlier[-1].result.shape == total.shape:
            for writer in earlier:
                writer.out = total
            steps: list[Step] = [*products]
        elif step.name == "add":
            steps = [Map(step.line, "copy", out=total, inputs=[other]), *products]
        else:  # x - p is -(-x + p).
            start = Map(step.line, "copy", out=total, inputs=[other])
            first, last = (Map(step.line, "negative", operator.neg, out=total, inputs=[total.whole]) for _ in range(2))
            steps = [start, first, *products, last]
        total.mutable = True
        block[block.index(step) : block.index(step) + 1] = steps
        return


def _sum_in_place(assignment: Step, block: list[Step], body: list[Step]) -> None:
    state, (total, axes) = assignment.result, assignment.operands[0]
    users = [step for step in walk(body) if total in step.reads() | step.writes() and step is not assignment]
    if axes != state.whole.axes or total is state or not any(isinstance(step, Product) for step in users):
        return
    if not all(step.out is total and step in block[: block.index(assignment)] for step in users):
        return
    later = block[block.index(users[0]) + isinstance(users[0], Map) : block.index(assignment)]
    if state in graph.reads_of(later) | graph.writes_of(later):
        return
    for step in users:
        step.out = state
        step.inputs = [state.whole if isinstance(x, Operand) and x.cell is total else x for x in step.inputs]
    block.remove(assignment)
    if _is_copy(users[0]) and users[0].inputs == [state.whole]:
        block.remove(users[0])


def round_while_loading(body: list[Step]) -> None:
    """Let TMA round to tf32, so that a product's operand need not pass through registers."""
    readers = graph.readers(body)
    for load in (step for step in walk(body) if isinstance(step, Load) and step.result.dtype == dtypes.float32):
        cell, (rounding, *others) = load.result, readers[load.result]
        if others or cell.mutable or not isinstance(rounding, Map) or rounding.name != "round_tf32":
            continue
        if rounding.result.tf32 and all(isinstance(step, Product) for step in readers[rounding.result]):
            cell.tf32, rounding.name, rounding.function = True, "copy", None
    _forward_copies(body)
    remove_unused(body)
