"""Checks what a run-time loop's body puts in Python's caches.

Python would fill a cache on the first pass alone, but the GPU runs the code that fills it on every pass. The two agree
only if that code does the same each time, and nothing else in the loop changes what it made.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from typing import NamedTuple

import pycute
from emit import ir
from emit.lang.masks import Inside
from emit.lang.trace import Named, TraceError
from emit.lang.watch.snapshot import Entry
from pycute.integers.expr import var, variables


class Flow(NamedTuple):
    """The buffers, variables and tiles that one statement reads and writes."""

    reads: set[object]
    writes: set[object]
    replaces: frozenset[object] = frozenset()  # those of which nothing old is left
    fills: bool = False  # It comes from code that runs only while a cache lacks its entry.


class Foreign(ir.Comment):
    """Another language's statement, which all else takes for a comment."""

    @property
    def flow(self) -> Flow:
        raise NotImplementedError


_OUTSIDE = object()  # what an instruction reads if its result depends on no operand, as a clock's does


def check_cached(loop: ir.Loop | ir.While, entries: list[Entry], filling: Container[ir.Statement]) -> None:
    """`entries` are what dicts and attributes gained in the loop, and `filling` has the statements that made them."""
    body = _Body(loop, filling)
    for entry in entries:
        keys = {part for key in entry.keys for part in _makings(key)}
        if body.varies(keys) and not all(isinstance(key, pycute.Expr) and key is not body.index for key in entry.keys):
            continue  # No other pass has this key.
        repeats = not body.varies(keys)  # Otherwise passes may share the key, but then they agree on what it gives.
        wrong = repeats and entry.is_consulted and body.refills_memory
        for parts in map(_makings, entry.values):
            if entry.is_consulted or body.is_filled(parts):
                wrong = wrong or (repeats and body.starts_differently(parts)) or body.is_carried(parts)
        if wrong:
            raise TraceError(
                f"{entry.name!r} first gets a value inside a run-time loop, whose body is traced only once, so every "
                "pass would make that value afresh; make it before the loop",
                loop.line,
            )


def _makings(value: object) -> set[object]:
    """The variables and the storage that a value is made of."""
    if isinstance(value, Inside):
        return {*variables(value(var("i", 0, max(0, int(pycute.bounds(pycute.size(value.shape))[1]) - 1))))}
    if isinstance(value, pycute.ComposedLayout):
        return _makings(value.layout) | variables(value.offset)
    if isinstance(value, pycute.Layout):
        return {x for leaf in pycute.flatten((value.shape, value.stride)) for x in variables(leaf)}
    own: set[object] = {*value._makings()} if isinstance(value, Named) else {*variables(value)}
    return own | _makings(value.layout) if isinstance(value, pycute.Tensor) else own


class _Body:
    """What varies from one pass of a loop to the next."""

    def __init__(self, loop: ir.Loop | ir.While, filling: Container[ir.Statement]) -> None:
        self.index = loop.var if isinstance(loop, ir.Loop) else _OUTSIDE
        self._flows = [flow for block in ir.blocks(loop) for flow in _flows(block, None, filling)]
        self._places: dict[object, list[int]] = defaultdict(list)
        inherited: set[object] = set()
        written: set[object] = set()
        for place, flow in enumerate(self._flows):
            inherited |= flow.reads - written
            written |= flow.writes
            for part in flow.reads | flow.writes:
                self._places[part].append(place)
        self._varying = inherited & written | {_OUTSIDE, self.index}
        pending = list(self._varying)
        for part in pending:
            for flow in (flow for flow in self._touching([part]) if part in flow.reads):
                pending += flow.writes - self._varying
                self._varying |= flow.writes

        own = {x.buffer for x in ir.walk([loop]) if isinstance(x, ir.Declare)}
        elsewhere = {part for flow in self._flows if not flow.fills for part in flow.writes}
        # Whether filling writes what outlasts a pass, and doing so again would show.
        self.refills_memory = any(
            isinstance(part, ir.Buffer) and part not in own and (part in elsewhere or self.varies(flow.reads))
            for flow in self._flows
            if flow.fills
            for part in flow.writes
        )

    def varies(self, parts: Iterable[object]) -> bool:
        return not self._varying.isdisjoint(parts)

    def is_filled(self, parts: Collection[object]) -> bool:
        return any(flow.fills and not flow.writes.isdisjoint(parts) for flow in self._touching(parts))

    def starts_differently(self, parts: Collection[object]) -> bool:
        making, _ = self._split(parts)
        return self.index in parts or any(self.varies(flow.reads) for flow in making if flow.writes & {*parts})

    def is_carried(self, parts: Collection[object]) -> bool:
        """Whether the loop both reads a value as it was made and changes it, as it does an accumulator."""
        making, using = self._split(parts)
        fresh, is_read = {part for flow in making for part in flow.writes if part in parts}, False
        for flow in using:
            is_read |= not fresh.isdisjoint(flow.reads)
            fresh -= flow.replaces
        return is_read and any(not flow.writes.isdisjoint(parts) for flow in using)

    def _split(self, parts: Collection[object]) -> tuple[list[Flow], list[Flow]]:
        """The statements that make a value, and those that use it. Failing a mark, it is made by its first use."""
        flows = self._touching(parts)
        marked = [place + 1 for place, flow in enumerate(flows) if flow.fills and not flow.writes.isdisjoint(parts)]
        unread = next((place for place, flow in enumerate(flows) if not flow.reads.isdisjoint(parts)), len(flows))
        count = max(marked, default=unread)
        return flows[:count], flows[count:]

    def _touching(self, parts: Iterable[object]) -> list[Flow]:
        return [
            self._flows[place] for place in sorted({place for part in parts for place in self._places.get(part, ())})
        ]


def _flows(body: list[ir.Statement], control: set[object] | None, filling: Container[ir.Statement]) -> Iterator[Flow]:
    """`control` is what decides whether the body runs, or None if it always does."""
    for statement in body:
        reads: set[object] = {*(control or ()), *(x for each in ir.integers(statement) for x in variables(each))}
        own = _flow_of(statement)
        yield Flow(
            reads | own.reads, own.writes, own.replaces if control is None else frozenset(), statement in filling
        )
        for block in ir.blocks(statement):
            yield from _flows(block, reads, filling)


def _flow_of(statement: ir.Statement) -> Flow:
    """Apart from its integers."""
    match statement:
        case Foreign(flow=flow):
            return flow
        case ir.Op(instruction=instruction, repeat=repeat, guard=guard):
            places = [(ref.buffer, operand) for operand, ref in ir.references(statement)]
            reads: set[object] = {buffer for buffer, operand in places if "r" in operand.access}
            written = [(buffer, operand) for buffer, operand in places if "w" in operand.access]
            count = 0 if guard is not None else 1 if repeat is None else int(repeat.hi) + 1
            replaces = frozenset(buffer for buffer, operand in written if 0 < buffer.size == count * operand.count)
            if instruction.effect and instruction.lanes == 1 and not reads:
                reads = {_OUTSIDE} if not any(buffer.space.addressed for buffer, _ in written) else reads
            return Flow(reads, {buffer for buffer, _ in written}, replaces)
        case ir.Let(var=name, value=value):
            return Flow({value.buffer} if isinstance(value, ir.Ref) else set(), {name})
        case ir.Loop(var=index):
            return Flow(set(), {index})
        case ir.Declare(buffer=buffer):
            return Flow(set(), {buffer})
    return Flow(set(), set())
