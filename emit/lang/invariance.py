"""Which of the values that a loop's body makes are the same on every pass, so that Python may keep them in a cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from emit import ir
from pycute.integers.expr import variables


class Flow(NamedTuple):
    """The buffers, variables and tiles that one statement reads and writes."""

    reads: set[object]
    writes: set[object]


class Foreign(ir.Comment):
    """Another language's statement, which all else takes for a comment."""

    @property
    def flow(self) -> Flow:
        raise NotImplementedError


_OUTSIDE = object()  # what an instruction reads if its result depends on more than its operands, as a clock's does


class Invariance:
    def __init__(self, loop: ir.Loop | ir.While) -> None:
        self._flows = [flow for block in ir.blocks(loop) for flow in _flows(block, set())]
        written: set[object] = set()
        inherited: set[object] = set()
        for flow in self._flows:
            inherited |= flow.reads - written
            written |= flow.writes
        self._varying = inherited & written | {_OUTSIDE, *([loop.var] if isinstance(loop, ir.Loop) else [])}
        count = 0
        while count < (count := len(self._varying)):
            for flow in self._flows:
                if self.varies(flow.reads):
                    self._varying |= flow.writes

    def varies(self, parts: Collection[object]) -> bool:
        return not self._varying.isdisjoint(parts)

    def is_updated(self, parts: Collection[object]) -> bool:
        """Whether a value with these parts is written once it has been read, as an accumulator is."""
        was_read = False
        for flow in self._flows:
            was_read |= not flow.reads.isdisjoint(parts)
            if was_read and not flow.writes.isdisjoint(parts):
                return True
        return False


def _flows(body: list[ir.Statement], control: set[object]) -> Iterator[Flow]:
    """`control` is what decides whether the body runs."""
    for statement in body:
        reads: set[object] = control.union(*map(variables, ir.integers(statement)))
        match statement:
            case Foreign(flow=flow):
                yield Flow(reads | flow.reads, flow.writes)
            case ir.Op(instruction=instruction):
                places = [(ref.buffer, operand.access) for operand, ref in ir.references(statement)]
                inputs = {buffer for buffer, access in places if "r" in access}
                if instruction.effect and not any(buffer.space.addressed for buffer in inputs):
                    reads.add(_OUTSIDE)
                yield Flow(reads | inputs, {buffer for buffer, access in places if "w" in access})
            case ir.Let(var=name, value=value):
                yield Flow(reads | ({value.buffer} if isinstance(value, ir.Ref) else set()), {name})
            case ir.Loop(var=index):
                yield Flow(reads, {index})
        for block in ir.blocks(statement):
            yield from _flows(block, reads)
