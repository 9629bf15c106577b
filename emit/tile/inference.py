"""Gives every tile a distribution: instructions and pins anchor some, and the rest follow their neighbours."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from emit.tile import graph, products
from emit.tile.access import Access
from emit.tile.design import Design
from emit.tile.distribution import WHOLE, Digit, Distribution, coalesced, digits_of, twos
from emit.tile.graph import Cell, Load, Map, Opened, Rearrange, Reduce, Step, Store, walk
from emit.tile.sizing import AxisOf, Classes
from pycute import Layout
from pycute.analysis.hardware import SECTOR_BYTES
from pycute.integers.expr import evaluate

Suggestion = tuple[Cell, Distribution]


class Inference:
    def __init__(self, design: Design, classes: Classes) -> None:
        self.design, self.classes = design, classes
        self.steps = list(walk(design.body))
        self.loads = {step.result: step for step in self.steps if isinstance(step, Load)}
        self.reduced: Counter[AxisOf] = Counter()
        opened = (step for step in self.steps if isinstance(step, Opened) and step.axis is not None)
        self.scanned = {classes.of(step.result, step.axis) for step in opened}
        for step in self.steps:
            if isinstance(step, Reduce | Opened):
                axes = step.axes if isinstance(step, Reduce) else [] if step.axis is None else [step.axis]
                self.reduced.update(classes.of(step.operands[0].cell, axis) for axis in axes)

    def run(self) -> None:
        design = self.design
        depths = {self.classes.of(step.operands[0].cell, step.operands[0].axes[1]) for step in design.families}
        for step, family in design.families.items():
            columns, (b, axes) = self.classes.of(step.result, step.axes[1]), step.operands[1]
            by_rows = columns in depths or columns in self.reduced
            along_columns = b not in self.loads or self.loads[b].access.contiguous == axes[0]
            design.multipliers[step] = products.multiplier(step, family, design.threads, by_rows, along_columns)
        self.spread([(step.result, design.multipliers[step].sums.along(step.axes)) for step in design.families])
        for step in design.families:
            a, left = step.operands[0], design.multipliers[step].left
            if a.cell not in self.loads and design.families[step] != "fma" and not left.replicated:
                self.spread([(a.cell, left.needs(a.axes))])
        accesses = [
            (step.value.cell if isinstance(step, Store) else step.result, step.access, len(graph.loops_among(around)))
            for step, around in graph.nests(design.body)
            if isinstance(step, Load | Store)
        ]
        seeds: list[tuple[Cell, Access | None, int]] = [*accesses, *((x, None, 0) for x in graph.cells_of(design.body))]

        def weight(seed: tuple[Cell, Access | None, int]) -> tuple[int, ...]:
            cell, access, depth = seed
            return prod(cell.extent), bool(access and access.contiguous is not None), depth, cell.nbytes

        linked = _linked(self.steps)
        for cell, access, _ in sorted(seeds, key=weight, reverse=True):
            if cell.distribution is None and cell.formula is None:
                self.spread([(cell, self.default(cell, access))], linked.get(cell, []))

    def default(self, cell: Cell, access: Access | None = None, all_threads: bool = True) -> Distribution:
        """What moves a tile to or from its array quickest. Warps keep clear of the axes that are reduced."""
        rank, threads = len(cell.extent), self.design.threads
        axes = list(reversed(range(rank))) if access is None else access.axes_by_stride(rank)
        vector = max(1, 16 // cell.dtype.itemsize) if access is None else access.vector
        if all_threads:
            vector = max(1, min(vector, twos(prod(cell.extent)) // twos(threads)))
        warp_axes = sorted(axes, key=lambda axis: self.reduced[self.classes.of(cell, axis)])
        if all_threads and (scanned := [axis for axis in axes[1:] if self.classes.of(cell, axis) in self.scanned]):
            # Lanes keep to the contiguous axis if they can, and each thread scans a run of its own.
            vector = min(vector, max(1, 4 // cell.dtype.itemsize, twos(cell.extent[axes[0]]) // 32))
            return coalesced(cell.extent, threads, axes, vector, warp_axes).in_runs(scanned[0], axes)
        usual = coalesced(cell.extent, threads, axes, vector, warp_axes)
        if not all_threads or not axes or not (cuts := self._cuts(cell)):
            return usual
        # Slices stay in registers if the threads cover only a part of a row, such as a half, and then repeat.
        choices, extent = [usual], list(cell.extent)
        while extent[axes[0]] % 2 == 0 and extent[axes[0]] * cell.dtype.itemsize >= 2 * SECTOR_BYTES:
            extent[axes[0]] //= 2
            part = coalesced(extent, threads, axes, vector, warp_axes)
            if not part.replicated:
                choices.append(Distribution.of(cell.extent, part.threads, [(axis, WHOLE) for axis in axes]))
        return max(choices, key=lambda choice: sum(_following(step, choice) is not None for step in cuts))

    def _cuts(self, cell: Cell) -> list[Rearrange]:
        """The slices and reshapings of the tiles that line up with this one."""

        def axes(x: Cell) -> list[AxisOf]:
            return [self.classes.of(x, axis) for axis in range(len(x.shape))]

        return [x for x in self.steps if isinstance(x, Rearrange) and axes(x.operands[0].cell) == axes(cell)]

    def spread(self, seeds: list[Suggestion], steps: list[Step] | None = None) -> None:
        """Results follow their operands for as long as they can, and then one operand follows its result.

        `steps` are those that the seeds can reach, if that is not all.
        """
        pending: Iterator[Suggestion] = iter(seeds)
        steps = self.steps if steps is None else steps
        while True:
            for cell, distribution in pending:
                cell.distribution = cell.distribution or distribution
            for step in steps:
                if step.out is not None and step.out.distribution is None:
                    step.out.distribution = _from_operands(step)
            found = [each for step in reversed(steps) for each in _from_result(step)]
            if not found and not any(x.out and not x.out.distribution and _from_operands(x) for x in steps):
                return
            pending = iter(found)


def _linked(steps: list[Step]) -> dict[Cell, list[Step]]:
    """For each tile, the steps to which a chain of tiles leads from it, in their order."""
    cells = {
        step: [*filter(None, [step.out]), *(x.cell for x in step.operands if not x.cell.formula)] for step in steps
    }
    neighbours: dict[Cell, list[Cell]] = defaultdict(list)
    for own in cells.values():
        for cell in own:
            neighbours[cell] += own
    linked: dict[Cell, list[Step]] = {}
    for step in (step for step in steps if cells[step]):
        group, pending = linked.get(cells[step][0], []), cells[step][:1]
        group.append(step)
        for cell in pending:
            if cell not in linked:
                linked[cell] = group
                pending += neighbours[cell]
    return linked


def _from_operands(step: Step) -> Distribution | None:
    known = [x for x in step.operands if x.cell.distribution is not None and x.cell.formula is None]
    for cell, axes in known:
        assert cell.distribution is not None
        if isinstance(step, Reduce):
            return cell.distribution.along(step.kept)
        if isinstance(step, Rearrange):
            return _following(step, cell.distribution)
        if isinstance(step, Map | Opened) and None not in axes:
            return cell.distribution.along([axis or 0 for axis in axes])
    return None


def _from_result(step: Step) -> Iterator[Suggestion]:
    if isinstance(step, Rearrange) and step.result.distribution is not None:
        cell = step.operands[0].cell
        if cell.distribution is None and cell.formula is None and (found := _preceding(step, step.result.distribution)):
            yield cell, found
    if isinstance(step, Map | Opened | Load | Store):
        whole = (step.value.cell if isinstance(step, Store) else step.result).distribution
        for cell, axes in step.operands if whole is not None else ():
            if cell.distribution is None and cell.formula is None and whole is not None:
                yield cell, whole.needs(axes)


def _sources(step: Rearrange, places: tuple[NDArray[np.int64], ...]) -> NDArray[np.int64]:
    """The column-major index in the source of the elements at these places."""
    values = dict(zip(step.coordinates, places, strict=True))
    extent, shape = step.operands[0].cell.extent, np.shape(places[0]) if places else ()
    total = sum(evaluate(at, values) * prod(extent[:axis]) for axis, at in enumerate(step.source))
    return np.broadcast_to(total, shape)


def _following(step: Rearrange, source: Distribution) -> Distribution | None:
    """The distribution in which a slice or a reshaping leaves every element with its thread, if there is one."""
    shape, extent = step.result.shape, step.result.extent
    if len(step.reads()) > 1:
        return None
    moves: dict[int, tuple[int, int]] = {}
    for axis, length in enumerate(shape):
        line = _sources(step, tuple(np.arange(length) * (other == axis) for other in range(len(shape))))
        for distance in range(length - 1, 0, -1):
            moves[int(line[distance] - line[0])] = axis, distance
    try:
        digits = [
            digit if digit.axis is None else Digit(digit.size, *moves[digit.step * prod(source.extent[: digit.axis])])
            for digit in source.threads
        ]
        result = Distribution.of(extent, digits, [(axis, WHOLE) for axis in reversed(range(len(extent)))])
    except (KeyError, ValueError):
        return None
    return result if own_registers(step, source, result) else None


def _preceding(step: Rearrange, result: Distribution) -> Distribution | None:
    """The distribution of the source in which every thread already has its part of the result, if there is one."""
    extent, digits = step.operands[0].cell.extent, list[Digit]()
    if len(step.reads()) > 1 or result.replicated:
        return None
    for digit in result.threads:
        ends = tuple(np.array([0, digit.step * (axis == digit.axis)]) for axis in range(len(result.extent)))
        first, second = _sources(step, ends).tolist()
        if second <= first:
            return None
        try:
            digits += digits_of(Layout(digit.size, second - first), extent)
        except ValueError:
            return None
    try:
        source = Distribution.of(extent, digits, [(axis, WHOLE) for axis in reversed(range(len(extent)))])
    except ValueError:
        return None
    return source if own_registers(step, source, result) else None


@functools.lru_cache(maxsize=64)
def own_registers(step: Rearrange, source: Distribution, result: Distribution) -> tuple[int, ...] | None:
    """For each value of a rearranged tile, the source's value that it is in every thread, if there is one."""
    if len(step.reads()) > 1 or not result.extent:
        return None
    places = np.unravel_index(result.layout.offsets().reshape(result.count, -1), result.extent, order="F")
    real = np.all([place < length for place, length in zip(places, step.result.shape, strict=True)], axis=0)
    wanted = _sources(step, tuple(place * real for place in places))
    held = source.layout.offsets().reshape(source.count, -1)
    registers = []
    for row, counts in zip(wanted, real, strict=True):
        thread = int(counts.argmax())
        register = int((held[:, thread] == row[thread]).argmax())
        if (counts & (held[register] != row)).any():
            return None
        registers.append(register)
    return tuple(registers)
