"""Keeps the C compiler from moving code that uses a wgmma's registers across the fence before it or the wait after it.

The compiler takes a wgmma's results as ready at once. An empty volatile statement that names the registers holds such
code in place, but is slow to compile, so one goes only where ordinary code can be the next or the last to touch them.
"""

from __future__ import annotations

from emit import ir
from emit.isa import wgmma
from emit.lang.addresses import repeats

_WRITTEN = "by ordinary code, since the last fence"


def pin_registers(program: ir.Program) -> None:
    ops = [statement for statement in ir.walk(program.body) if isinstance(statement, ir.Op)]
    used = dict.fromkeys(ref.buffer for op in ops if _is_wgmma(op) for ref, _ in _registers(op))
    pinned: dict[ir.Statement, list[ir.Buffer]] = {}
    for buffer in used:
        for statement in _Flow(buffer).needing(program.body):
            pinned.setdefault(statement, []).append(buffer)

    def insert(body: list[ir.Statement]) -> None:
        for statement in body[:]:
            for block in ir.blocks(statement):
                insert(block)
            if statement in pinned:
                place = body.index(statement) + (getattr(statement, "instruction", None) is not wgmma.wgmma_fence())
                body[place:place] = [_pin(buffer, statement.line) for buffer in pinned[statement]]

    insert(program.body)


def _pin(buffer: ir.Buffer, line: ir.Line) -> ir.Op:
    """NVRTC takes 25 ms over one statement that names 128 registers, so that many are pinned one by one."""
    width = 1 if buffer.dtype.itemsize == 4 and buffer.size >= 128 else buffer.size
    repeat, i = repeats(buffer.size // width)
    return ir.Op(line, wgmma.pin_register(buffer.dtype, width), (ir.Ref(buffer, i),), repeat)


class _Flow:
    """Follows one buffer. A state may hold `_WRITTEN`, and the waits or the declaration that may have come last."""

    def __init__(self, buffer: ir.Buffer) -> None:
        self.buffer = buffer
        self.needed: set[object] = set()

    def needing(self, body: list[ir.Statement]) -> list[ir.Statement]:
        self.run(body, frozenset(), False)
        return [statement for statement in ir.walk(body) if statement in self.needed]

    def run(self, body: list[ir.Statement], state: frozenset[object], in_scope: bool) -> frozenset[object]:
        for statement in body:
            if isinstance(statement, ir.Declare) and statement.buffer is self.buffer:
                state, in_scope = frozenset([statement]), True
            elif isinstance(statement, ir.If):
                state = self.run(statement.body, state, in_scope) | self.run(statement.otherwise, state, in_scope)
            elif isinstance(statement, ir.Loop | ir.While):
                for _ in range(2):  # the second pass sees what the first left
                    for block in ir.blocks(statement):
                        state |= self.run(block, state, in_scope)
            elif in_scope:
                state = self.step(statement, state)
        return state

    def step(self, statement: ir.Statement, state: frozenset[object]) -> frozenset[object]:
        accesses = [access for ref, access in _registers(statement) if ref.buffer is self.buffer]
        if isinstance(statement, ir.Op):
            if statement.instruction.name.startswith("wgmma_wait"):
                return frozenset(x for x in state if not isinstance(x, ir.Op)) | {statement}
            if statement.instruction is wgmma.wgmma_fence():
                self.needed.update([statement] * (_WRITTEN in state))
                return state - {_WRITTEN}
            if _is_wgmma(statement):
                if accesses:
                    # Left undefined, they may be given the last pass's values, which then cannot be kept elsewhere.
                    self.needed.update(x for x in state if isinstance(x, ir.Declare))
                return state & {_WRITTEN} if accesses else state
        if not accesses:
            return state
        state = frozenset(x for x in state if not isinstance(x, ir.Declare))
        self.needed.update(state)
        return state | {_WRITTEN} if any("w" in access for access in accesses) else state


def _is_wgmma(op: ir.Op) -> bool:
    return any(isinstance(argument, ir.Matrix) for argument in op.arguments)


def _registers(statement: ir.Statement) -> list[tuple[ir.Ref, str]]:
    if isinstance(statement, ir.Let) and isinstance(statement.value, ir.Ref):
        return [(statement.value, "r")]
    if not isinstance(statement, ir.Op):
        return []
    return [(ref, operand.access) for operand, ref in ir.references(statement) if operand.kind == "registers"]
