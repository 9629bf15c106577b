"""How many threads compute, and how far each axis is padded so that they and the instructions divide it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import lcm, prod

from emit import dtypes
from emit.lang import where
from emit.parts import Roles
from emit.parts.roles import WARPGROUP
from emit.target import MAX_REGISTERS, MAX_THREADS, REGISTER_FILE
from emit.tile import graph, products
from emit.tile.design import Design
from emit.tile.distribution import twos
from emit.tile.functions import extreme
from emit.tile.graph import Cell, Formula, Load, Map, Operand, Product, Step, Store, blocks_of, walk
from emit.tile.lifetimes import Lifetimes
from emit.tile.recording import refusal
from pycute import round_up
from pycute.analysis.hardware import SECTOR_BYTES
from pycute.integers.expr import provable
from pycute.integers.predicate import TRUE

WORKING_REGISTERS = 40  # what a thread needs beside its tiles
TIGHT_REGISTERS = 32  # the least with which it gets by
VALUES = 32  # of the largest tile, for each thread of a kernel without products
HELD_REGISTERS, LOADED_REGISTERS = (
    128,
    192,
)  # the most of each such thread's that hold tiles, and that loads are filling
MOST_REDUCED = 2**17  # elements of a tile that is reduced as it is made; each takes instructions of its own
SMALL_BLOCK = 64  # threads; the least with which as many blocks as an SM takes can fill it
SUMS = 64  # for each thread, where mma.sync or FMA works them out

AxisOf = tuple[Cell, int]
_OperandAxis = tuple[Cell, int | None]


class Classes:
    """Axes that some step lines up with each other. All of a class are padded alike."""

    def __init__(self, body: list[Step]) -> None:
        self._parents: dict[AxisOf, AxisOf] = {}
        for step in walk(body):
            for first, second in _lined_up(step):
                self._parents[self.of(*first)] = self.of(*second)

    def of(self, cell: Cell, axis: int | None) -> AxisOf:
        assert axis is not None
        found = cell, axis
        while (parent := self._parents.get(found, found)) != found:
            found = parent
        return found


def _lined_up(step: Step) -> Iterator[tuple[_OperandAxis, _OperandAxis]]:
    if isinstance(step, Product):
        ((a, (m, a_k)), (b, (n, b_k))), (rows, columns) = step.operands, step.axes
        yield from (((step.result, rows), (a, m)), ((step.result, columns), (b, n)), ((a, a_k), (b, b_k)))
    elif isinstance(step, graph.Reduce):
        yield from (((step.result, i), (step.operands[0].cell, axis)) for i, axis in enumerate(step.kept))
    elif isinstance(step, Map | Load | Store | graph.Opened):
        whole = step.value.cell if isinstance(step, Store) else step.result
        for cell, axes in step.operands:
            yield from (((whole, axis), (cell, own)) for axis, own in enumerate(axes) if own is not None)


def size(design: Design) -> Classes:
    body = design.body
    products.swap_operands(body, design)
    design.families = {step: products.family(step, design) for step in walk(body) if isinstance(step, Product)}
    _widen_fp8(design)
    classes = Classes(body)
    fixed = _pad_for_products(design, classes)
    design.threads = _count_threads(design)
    design.registers = min(MAX_REGISTERS, REGISTER_FILE // design.threads // 8 * 8)
    _pad_for_threads(design, classes, fixed)
    _hide_padding(design)
    return Classes(body)


def _widen_fp8(design: Design) -> None:
    """Before sm_89, tensor cores take no fp8. float16 holds all of its values."""
    for block in blocks_of(design.body):
        for step in [step for step in block if isinstance(step, Product) and design.target.sm < 89]:
            for i, (cell, axes) in enumerate(step.operands):
                if cell.dtype in dtypes.FLOAT8S:
                    step.inputs[i] = Operand(wide := cell.like(dtypes.float16), axes)
                    block.insert(block.index(step), Map(step.line, "copy", out=wide, inputs=[cell.whole]))


def _pad(body: list[Step], classes: Classes, lengths: dict[AxisOf, int]) -> None:
    for cell in graph.cells_of(body):
        cell.extent = tuple(lengths.get(classes.of(cell, axis), length) for axis, length in enumerate(cell.extent))


def _pad_for_products(design: Design, classes: Classes) -> set[AxisOf]:
    """Gives the classes whose length is now settled."""
    multiples: dict[AxisOf, int] = {}
    fixed: set[AxisOf] = set()
    for step, family in design.families.items():
        a = step.operands[0]
        axes = *(classes.of(step.result, axis) for axis in step.axes), classes.of(a.cell, a.axes[1])
        for axis, multiple in zip(axes, products.multiples(family, a.cell.dtype), strict=True):
            multiples[axis] = lcm(multiples.get(axis, 1), multiple)
        fixed.update(axes[2:] if family == "fma" else axes)
    _pad(design.body, classes, {axis: round_up(axis[0].shape[axis[1]], by) for axis, by in multiples.items()})
    for cell in graph.cells_of(design.body):
        if cell.pinned and cell.extent != cell.shape:
            message = f"a product pads this tile from {cell.shape} to {cell.extent}, so it cannot be pinned"
            raise refusal(cell.line, f"{message}; give it that shape, or pin another tile")
        fixed.update(classes.of(cell, axis) for axis in range(len(cell.shape)) if cell.pinned)
    return fixed


def _count_threads(design: Design) -> int:
    readers = graph.readers(design.body)
    loaded = {step.out for step in walk(design.body) if isinstance(step, Load)}
    factors = {cell for cell in loaded if cell and any(isinstance(step, Product) for step in readers[cell])}
    rights = {step.operands[1].cell for step in design.families}
    held = [cell for cell in readers if cell.formula is None and cell not in factors]
    fleeting = set() if design.families else _only_reduced(design.body, readers)
    need, crowd = Lifetimes(design.body).crowd(lambda cell: cell.nbytes // 4 * (cell in held and cell not in rights))
    # A formula takes no registers until it is stored, reduced or the like.
    worked_out = [x for x in readers if x.formula is not None and not all(isinstance(y, Map) for y in readers[x])]
    _check_room(need, crowd, [cell for cell in held + worked_out if cell not in fleeting])

    asked = {cell.distribution.thread_count: cell.line for cell in held if cell.distribution is not None}
    if design.hints.warps and design.body:
        asked.setdefault(32 * design.hints.warps, design.body[0].line)
    if len(asked) > 1:
        counts = " and ".join(map(str, asked))
        raise refusal(
            next(iter(asked.values())), f"pinned layouts and tile.hint must agree, but ask for {counts} threads"
        )
    wide = [step for step, family in design.families.items() if family == "wgmma"]
    if asked:
        (threads,) = asked
        _check_share([cell for cell in held if cell not in loaded], threads)  # A load may stay in shared memory.
        if threads % WARPGROUP or threads > 4 * WARPGROUP:
            design.families |= dict.fromkeys(wide, "mma")
        return threads
    if wide:
        largest_product = max(wide, key=lambda step: prod(step.result.extent))
        rows = largest_product.result.extent[largest_product.axes[0]] // products.WGMMA_ROWS
        choices = (1, 2, 4) if rows == 1 else (3, 2, 4) if rows % 3 == 0 else (2, 4) if rows % 2 == 0 else (1, 2, 4)

        def shortfall(groups: int) -> int:
            """Warpgroups that share rows must trade the sums' parts, so those that do not may be a little tighter."""
            working = WORKING_REGISTERS if rows % groups else TIGHT_REGISTERS
            return max(0, need // (groups * WARPGROUP) + working - Roles(groups).registers)

        return WARPGROUP * min(choices, key=shortfall)
    if design.families:
        return min(2 * WARPGROUP, max(WARPGROUP, _power_of_two(need // SUMS)))
    largest = max((prod(cell.extent) for cell in held + worked_out), default=1)
    threads = max(32, _power_of_two(largest // VALUES), min(SMALL_BLOCK, _power_of_two(largest // 8)))
    if twos(largest) == 4 * threads > WARPGROUP:  # Half as many divide it into whole vectors, with no padding.
        threads //= 2
    if any(cell.nbytes // 4 >= REGISTER_FILE for cell in fleeting):  # More would have no room for its operands.
        threads = min(threads, MAX_THREADS // 2)
    for_loads = min(_loaded_at_once(design.body) // LOADED_REGISTERS, largest)
    least = max(need // HELD_REGISTERS, for_loads, _largest_sort(design.body) // VALUES)
    return min(MAX_THREADS, max(threads, _power_of_two(least)))


def _only_reduced(body: list[Step], readers: dict[Cell, list[Step]]) -> set[Cell]:
    """The tiles whose elements are reduced as they are made, such as the terms of a distance, and never all held."""
    found: set[Cell] = set()
    for step in reversed(list(walk(body))):
        if isinstance(step, Map) and not (step.result.mutable or step.result.pinned):
            users = readers[step.result]
            reduced = all(isinstance(x, graph.Reduce) or (isinstance(x, Map) and x.out in found) for x in users)
            if reduced and prod(step.result.shape) <= MOST_REDUCED:
                found.add(step.result)
    return found


def _loaded_at_once(body: list[Step]) -> int:
    """The registers that a run of loads fills, as a stencil's does. ptxas starts them all before it uses the first."""
    most = 0
    for block in blocks_of(body):
        for _, run in itertools.groupby(block, lambda step: isinstance(step, Store) or bool(step.blocks)):
            most = max(most, sum(step.result.nbytes for step in run if isinstance(step, Load)) // 4)
    return most


def _largest_sort(body: list[Step]) -> int:
    """In elements. A sort first pads its axis to a power of two."""
    sorts = [(x.result.shape, x.axis or 0) for x in walk(body) if isinstance(x, graph.Opened) and x.neutral is not None]
    return max((prod(shape) // shape[axis] * _power_of_two(shape[axis]) for shape, axis in sorts), default=0)


def _check_room(need: int, crowd: list[Cell], held: list[Cell]) -> None:
    largest = max(held, key=lambda cell: cell.nbytes, default=None)
    if largest is not None and largest.nbytes // 4 > need:
        need, crowd = largest.nbytes // 4, [largest]
    if need >= REGISTER_FILE:
        names = ", ".join(f"{cell.name or 'a tile'} {cell.shape} of {cell.dtype}" for cell in crowd[:4])
        raise refusal(
            crowd[0].line,
            f"this tile is too large: {names} would take {need:,} registers, and a block has {REGISTER_FILE:,} for "
            "everything. Use smaller tiles, with more blocks or an emit.loop",
        )


def _check_share(held: list[Cell], threads: int) -> None:
    for cell in held:
        if (share := cell.nbytes // 4 // threads) > MAX_REGISTERS:
            raise refusal(
                cell.line,
                f"this tile is too large for the {threads} threads that tile.hint or tile.pin asks for: each would "
                f"hold {share} registers of it, and has {MAX_REGISTERS}. Ask for more warps, or use smaller tiles",
            )


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _pad_for_threads(design: Design, classes: Classes, fixed: set[AxisOf]) -> None:
    """Threads divide only the powers of two in a side, so sides with too few of those grow until they have enough."""
    vectors: dict[Cell, int] = {}
    lengths: dict[AxisOf, int] = {}

    def length(cell: Cell, axis: int) -> int:
        return lengths.get(classes.of(cell, axis), cell.extent[axis])

    def grown(n: int) -> int:
        return n + twos(n)

    for step in walk(design.body):
        if isinstance(step, Load | Store) and (axis := step.access.contiguous) is not None:
            cell = step.value.cell if isinstance(step, Store) else step.result
            vectors[cell] = step.access.vector
            if classes.of(cell, axis) not in fixed:
                run = min(SECTOR_BYTES // cell.dtype.itemsize, _power_of_two(cell.shape[axis]))
                lengths[classes.of(cell, axis)] = round_up(length(cell, axis), run)
    cells = [cell for cell in graph.cells_of(design.body) if cell.formula is None or cell in vectors]
    for cell in sorted(cells, key=lambda cell: (-prod(cell.shape), -vectors.get(cell, 1))):
        axes = range(len(cell.shape))
        wanted = min(twos(design.threads) * vectors.get(cell, 1), _power_of_two(prod(cell.shape)) // 2)
        while prod(twos(length(cell, axis)) for axis in axes) < wanted:
            free = [a for a in axes if classes.of(cell, a) not in fixed and twos(length(cell, a)) < length(cell, a)]
            if not free:
                break
            axis = min(free, key=lambda axis: grown(length(cell, axis)) / length(cell, axis))
            lengths[classes.of(cell, axis)] = grown(length(cell, axis))
    _pad(design.body, classes, lengths)


def _hide_padding(design: Design) -> None:
    """Padding holds anything. Where a step works along a padded axis, give it what changes nothing there."""
    loads = {step.out: step for step in walk(design.body) if isinstance(step, Load)}
    for block in blocks_of(design.body):
        for step in list(block):
            for i, operand in enumerate(step.operands):
                cell = operand.cell
                axes, neutral = _worked_along(step, operand, design)
                padded = [axis for axis in axes if axis is not None and cell.extent[axis] > cell.shape[axis]]
                if not padded:
                    continue
                load = loads.get(cell)
                if load and not cell.mutable and isinstance(load.fill, int | float) and load.fill == neutral:
                    load.filled_axes |= set(padded)
                    continue
                mask, blank, masked = cell.like(dtypes.bool_), cell.like(), cell.like()
                coordinates, inside = graph.coordinates_of(cell.extent), TRUE
                for axis in padded:
                    inside &= coordinates[axis] < cell.shape[axis]
                assert not provable(inside)
                mask.formula, blank.formula = Formula(coordinates, inside), Formula(coordinates, neutral)
                hiding = Map(step.line, "where", where, out=masked, inputs=[mask.whole, cell.whole, blank.whole])
                block.insert(block.index(step), hiding)
                step.inputs[i] = operand._replace(cell=masked)


def _worked_along(step: Step, operand: Operand, design: Design) -> tuple[tuple[int | None, ...], float]:
    if isinstance(step, Product):
        overruns = products.summed(step, design.families[step]) > operand.cell.shape[operand.axes[1] or 0]
        return operand.axes[1:] if overruns else (), 0
    if isinstance(step, graph.Reduce):
        dtype = operand.cell.dtype
        neutrals = {"sum": 0, "prod": 1, "max": extreme(dtype, False), "min": extreme(dtype, True)}
        return step.axes, bool(neutrals[step.op]) if dtype == dtypes.bool_ else neutrals[step.op]
    if isinstance(step, graph.Opened) and step.neutral is not None:
        return (step.axis,), step.neutral
    return (), 0
