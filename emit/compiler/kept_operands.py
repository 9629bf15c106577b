"""Warns of a loop that the ptxas of CUDA 13.0 may get wrong.

`emit.tile.kept_operands` describes the fault. Most such loops come out right, and nothing before ptxas can tell which,
so this is a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import NamedTuple

from emit import ir
from emit.isa import wgmma
from pycute.integers.expr import Var, variables

LAST_AFFECTED = 13, 0


class _Product(NamedTuple):
    """A wgmma whose left operand is in registers."""

    line: ir.Line
    left: ir.Buffer
    columns: int


def warn_of_kept_operands(program: ir.Program, release: tuple[int, int]) -> None:
    """`release` is that of the NVRTC which compiles the program."""
    if release > LAST_AFFECTED or not program.target.supports("sm_90a"):
        return
    for kept, rival in dict(_endangered(program)).items():
        warnings.warn_explicit(
            f"NVRTC {release[0]}.{release[1]} may compile this loop wrongly, and only a GPU would show it: the "
            f"wgmma's A, {kept.left.name or 'a fragment'}, stays in registers from pass to pass, and ptxas may put "
            f"the A of the wgmma at {rival.line} in the same ones. Keep it in shared memory, or use a newer NVRTC",
            RuntimeWarning,
            *kept.line,
        )


def _endangered(program: ir.Program) -> Iterator[tuple[_Product, _Product]]:
    for loop in ir.walk(program.body):
        if isinstance(loop, ir.While) or (isinstance(loop, ir.Loop) and loop.unroll is not True):
            body = list(ir.walk([loop]))
            products = list(filter(None, map(_as_product, body)))
            if len(products) > 1:
                changing, together = _changing(body), _together(body)
                for kept in (x for x in products if x.left not in changing):
                    for rival in products:
                        if rival.columns == kept.columns and (kept.left, rival.left) not in together:
                            yield kept, rival


def _as_product(statement: ir.Statement) -> _Product | None:
    match statement:
        case ir.Op(arguments=(ir.Ref(), ir.Ref(buffer=left), ir.Matrix(), _)) if left.space == ir.REGISTERS:
            return _Product(statement.line, left, 2 * statement.instruction.operands["d"].count)
    return None


def _together(body: list[ir.Statement]) -> set[tuple[ir.Buffer, ir.Buffer]]:
    """The pairs of left operands whose products run at the same time, each with itself too."""
    pairs: set[tuple[ir.Buffer, ir.Buffer]] = set()
    groups: list[set[ir.Buffer]] = [set()]  # those in flight, and last the one that is not yet committed
    for statement in body * 2:  # The second pass meets what the first left running.
        if product := _as_product(statement):
            groups[-1].add(product.left)
            running = set.union(*groups)
            pairs.update((a, b) for a in running for b in running)
        elif isinstance(statement, ir.Op):
            if statement.instruction is wgmma.wgmma_commit():
                groups.append(set())
            for pending in range(len(groups) - 1):
                if statement.instruction is wgmma.wgmma_wait(pending):
                    del groups[: -1 - pending]
    return pairs


def _changing(body: list[ir.Statement]) -> set[ir.Buffer | Var]:
    """What may differ from pass to pass. The compiler may work out anything else before the loop."""
    found: set[ir.Buffer | Var] = {x.var for x in body if isinstance(x, ir.Loop) and x.unroll is not True}
    found.update(x.var for x in body if isinstance(x, ir.Let))
    declared = {x.buffer for x in body if isinstance(x, ir.Declare)}
    ops = [x for x in body if isinstance(x, ir.Op) and not wgmma.is_pin(x.instruction)]
    count = -1
    while count < len(found):
        count = len(found)
        for op in ops:
            places = [(ref.buffer, operand.access) for operand, ref in ir.references(op)]
            inputs = {buffer for buffer, access in places if "r" in access}.union(*map(variables, ir.integers(op)))
            outputs = {buffer for buffer, access in places if "w" in access}
            found |= outputs if op.instruction.effect or inputs & found else outputs - declared
    return found
