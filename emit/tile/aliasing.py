"""Whether one array may be passed as two of a kernel's arguments, of which it stores to one and loads from the other.

The passes take two arguments for two arrays, so they start the loads of one ahead of the stores to the other. That is
harmless if no load can follow a store to the same element, in its own block or in another. This module proves that from
the places of the tiles. Where it cannot, the call is refused like any other whose arrays overlap.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import pycute
from emit import ir
from emit.lang import Index
from emit.tile import graph
from emit.tile.graph import Load, Loop, Operand, Step, Store
from emit.tile.recording import Recording
from pycute import Layout
from pycute.integers.expr import Call, Var, evaluate, exact_div, provable, structure, var, variables

Values: TypeAlias = Mapping[Var, Index]


class _Span(NamedTuple):
    """What a tile takes of one mode: `length` elements from `start`, or those `listed`, within a slice's `limits`."""

    start: Index
    length: int = 1
    limits: tuple[Index, ...] = ()
    listed: Operand | None = None

    def is_same(self, other: _Span) -> bool:
        mine, theirs = (_key(x.start, x.length, *x.limits) for x in (self, other))
        return mine == theirs and self.listed == other.listed and not (self.listed and self.listed.cell.mutable)

    def is_apart(self, other: _Span) -> bool:
        gap = other.start - self.start
        return not (self.listed or other.listed) and (provable(gap >= self.length) or provable(-gap >= other.length))


# By the array's modes. A view that is no plain slice has modes of its own, which only the same view shares.
_Region: TypeAlias = dict[Hashable, _Span]


class Aliasing:
    """Keeps a program as it was traced, to answer for the pairs of arrays that calls bring."""

    def __init__(self, recording: Recording) -> None:
        self.body, self.blocks = _copied(recording.body), recording.blocks
        self.around = dict(graph.nests(self.body))
        self._answers: dict[Hashable, bool] = {}

    def allows(self, first: ir.Buffer, second: ir.Buffer, grid: Sequence[int]) -> bool:
        zeros = {block: 0 for block, count in zip(self.blocks, grid, strict=True) if count == 1}
        if (question := (first, second, frozenset(zeros))) not in self._answers:
            self._answers[question] = self._is_harmless(first, second, zeros)
        return self._answers[question]

    def _is_harmless(self, first: ir.Buffer, second: ir.Buffer, zeros: Values) -> bool:
        written = graph.arrays_written(self.body)
        source, target = (second, first) if first in written else (first, second)
        loads, stores = self._touching(source), self._touching(target)
        if target not in written or not loads:
            return True
        renamed = _renamed(source, target)
        stores = [step for step in stores if target in step.writes()]
        if source in written or renamed is None or not all(isinstance(x, Load | Store) for x in (*loads, *stores)):
            return False
        known = {**renamed, **zeros}
        known |= {name: evaluate(value, known) for name, value in graph.definitions(self.body).items()}
        if not self._never_follows(loads, stores, known):
            return False
        blocks = [block for block in self.blocks if block not in known]
        if not blocks:
            return True
        varying = graph.reached(self.body, [*blocks, *written], through_control=True)
        merged = self._with_like_loops_as_one(known)
        stored = {store: _region(store, merged) for store in stores}
        return all(self._is_private(load, stored, merged, varying) for load in loads)

    def _touching(self, array: ir.Buffer) -> list[Step]:
        return [step for step in self.around if array in step.reads() | step.writes()]

    def _never_follows(self, loads: list[Step], stores: list[Step], known: Values) -> bool:
        """Whether, within a block, no load reads anything that a store has written."""
        order = {step: place for place, step in enumerate(self.around)}
        stored = {store: _numbered(_region(store, known)) for store in stores}
        for load in loads:
            loaded = _numbered(_region(load, known))
            if not all(_are_apart(loaded, stored[store]) for store in stores if order[store] < order[load]):
                return False
            for loop in graph.loops_among(self.around[load]):
                if inside := [stored[store] for store in stores if loop in self.around[store]]:
                    later = _numbered(_region(load, known, _later_pass(loop, known)))
                    if not all(_are_apart(later, region) for region in inside):
                        return False
        return True

    def _is_private(self, load: Step, stores: dict[Step, _Region], known: Values, varying: set[object]) -> bool:
        """Whether no other block stores what a load reads, given that no two blocks store to one element.

        That is so if this block stores the same tile itself, or if only the modes in which the load and the stores
        agree tell one block's stores from another's.
        """
        loaded, conditions = _region(load, known), set(self._conditions(self.around[load], known))

        def is_same_tile(store: Step) -> bool:
            stored = stores[store]
            same = loaded.keys() == stored.keys() and all(span.is_same(loaded[mode]) for mode, span in stored.items())
            return same and conditions.issuperset(self._conditions(self.around[store], known))

        def is_same_band(store: Step) -> bool:
            stored = stores[store]
            if loaded.keys() != stored.keys() or not all(isinstance(mode, int) for mode in stored):
                return False
            others = [span for mode, span in stored.items() if not span.is_same(loaded[mode])]
            moves = any(x.listed or any(variables(at) & varying for at in (x.start, *x.limits)) for x in others)
            deciding = [step for step in self.around[store] if step.reads() & varying]
            return not moves and conditions.issuperset(self._conditions(deciding, known))

        atomic = any(isinstance(store, Store) and store.combine for store in stores)
        return not atomic and (any(map(is_same_tile, stores)) or all(map(is_same_band, stores)))

    def _conditions(self, around: Sequence[Step], known: Values) -> Iterator[Hashable]:
        """Two steps that have the same of these run equally often."""
        for step in around:
            if isinstance(step, Loop):
                yield known[step.index]
            elif isinstance(step, graph.Branch):
                yield object() if step.otherwise else structure(evaluate(step.condition, known))
            else:
                yield step

    def _with_like_loops_as_one(self, known: Values) -> Values:
        """Loops of one depth and the same limits get one index, as when a row is first summed and then scaled."""
        values, indices = dict(known), dict[Hashable, Var]()
        for step, around in self.around.items():
            if isinstance(step, Loop):
                limits = _key(*(evaluate(limit, values) for limit in step.limits))
                index = indices.setdefault((len(graph.loops_among(around)), limits), step.index)
                values = {name: evaluate(x, {step.index: index}) for name, x in values.items()} | {step.index: index}
        return values


def are_alike(first: ir.Buffer, second: ir.Buffer) -> bool:
    """Whether two arguments might be one array. If so, a store to one waits for the earlier loads from the other."""
    return first.dtype == second.dtype and pycute.rank(first.layout) == pycute.rank(second.layout)


def _key(*indices: Index) -> Hashable:
    return tuple(map(structure, indices))


def _copied(body: list[Step]) -> list[Step]:
    steps = [step.with_blocks(_copied) for step in body]
    for step in steps:
        step.inputs = list(step.inputs)
    return steps


def _renamed(source: ir.Buffer, target: ir.Buffer) -> dict[Var, Index] | None:
    """The target's sizes and strides for the source's, if the two are arrays of one kind."""
    layouts = [x.layout for x in (source, target) if isinstance(x.layout, Layout)]
    if not are_alike(source, target) or len(layouts) < 2:
        return None
    old, new = (pycute.flatten((x.shape, x.stride)) for x in layouts)
    renamed = {a: b for a, b in zip(old, new, strict=False) if isinstance(a, Var)}
    return renamed if _key(*(evaluate(x, renamed) for x in old)) == _key(*new) else None


def _later_pass(loop: Step, known: Values) -> Values:
    """What the variables that a loop sets might be in any of its later passes."""
    later: dict[Var, Index] = {x: var(x.name, x.lo, x.hi) for x in graph.writes_of([loop]) if isinstance(x, Var)}
    if isinstance(loop, Loop):
        later[loop.index] = loop.index + evaluate(loop.limits[2], known) * var("passes", 1)
    return later


def _region(step: Step, *substitutions: Values) -> _Region:
    assert isinstance(step, Load | Store)
    access, origin = step.access, step.access.origin

    def value(x: Index) -> Index:
        for values in substitutions:
            x = evaluate(x, values)
        return x

    region: _Region = {}
    if origin is not None:
        region |= {mode: _Span(value(corner)) for mode, corner in enumerate(origin.corner)}
    view = access.strides and (access.view.dtype, _key(*map(value, (access.view.offset, *access.strides))))
    for number, mode in enumerate(access.modes):
        key = (view or step, number) if origin is None else origin.modes[number]
        first = region[key].start if key in region else 0
        listed = None if mode.listed is None else step.operands[mode.listed]
        limits = (first, first + value(mode.size)) if origin is None or listed or origin.clipped[number] else ()
        region[key] = _Span(first + value(mode.start), mode.length, limits, listed)
    return region


def _are_apart(first: _Region, second: _Region) -> bool:
    return any(span.is_apart(second[mode]) for mode, span in first.items() if mode in second)


def _numbered(region: _Region) -> _Region:
    """The tile at `divmod(number, count)` meets no other, so its number serves as one more mode."""
    found: _Region = {}
    for (i, outer), (j, inner) in itertools.permutations(region.items(), 2):
        remainder = exact_div(inner.start, inner.length)
        if isinstance(remainder, Call) and remainder.op == "%" and not (outer.listed or inner.listed):
            number, count = remainder.args
            if provable(outer.start == number // count * outer.length):
                found[i, j, outer.length, inner.length, structure(count)] = _Span(number)
    return region | found
