"""Bank conflicts and global sectors, by source line."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from emit import ir
from emit.isa.machine import Array
from pycute.analysis import count_sectors, count_wavefronts
from pycute.analysis.hardware import SECTOR_BYTES

if TYPE_CHECKING:
    from emit.sim.accesses import Mode
    from emit.sim.addresses import Addresses
    from emit.sim.launch import Launch
    from emit.sim.memory import Placement
    from emit.sim.operands import Step


class LineTraffic(NamedTuple):
    """What one source line asks of one buffer, over the whole launch."""

    line: ir.Line
    buffer: str
    space: str  # "shared" or "global"
    access: str  # "read", "write" or "atomic"
    requests: int  # instructions, each run by one warp or by TMA
    cost: int  # wavefronts of shared memory, or 32-byte sectors of global memory
    ideal: int  # the least that the same requests could cost

    @property
    def ratio(self) -> float:
        """1 if there are no bank conflicts, or no wasted sectors."""
        return self.cost / self.ideal


@dataclass(frozen=True)
class Report:
    """What a simulated launch did. `lines` is filled only when it was profiled."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    lines: tuple[LineTraffic, ...] = ()
    resources: object = None  # the compiler's figures, if it is installed
    note: str = ""  # what the reader must know of how it was run
    narrowings: tuple[ir.Narrowing, ...] = ()  # the copies that fell short of whole vectors

    def __str__(self) -> str:
        text = [f"{self.name}: grid {self.grid}, block {self.block}"]
        text.append(str(self.resources or f"{self.shared_bytes} bytes of shared memory"))
        text += [self.note] if self.note else []
        for space, unit in (("shared", "wavefronts"), ("global", "sectors")):
            rows = [_row(entry) for entry in self.lines if entry.space == space]
            if rows:
                rows.insert(0, (f"{space} memory", "", "requests", unit, "ideal", "ratio", ""))
                widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
                template = "  ".join(f"{{:{align}{width}}}" for align, width in zip("<<>>>><", widths, strict=True))
                text += ["", *(template.format(*row).rstrip() for row in rows)]
        if self.narrowings:
            text += ["", "narrower than they could be"]
        for line, buffer, access, bits, reason in self.narrowings:
            text += [
                f"{_place(line)}  {_source(line)}".rstrip(),
                f"  {access}s {buffer.label} {bits} bits at a time: {reason}",
            ]
        return "\n".join(text)

    __repr__ = __str__


def _place(line: ir.Line) -> str:
    return f"{os.path.basename(line.file)}:{line.number}"


def _source(line: ir.Line) -> str:
    source = linecache.getline(*line).strip()
    return source if len(source) <= 60 else source[:57] + "..."


def _row(entry: LineTraffic) -> tuple[str, ...]:
    figures = *(f"{n:,}" for n in (entry.requests, entry.cost, entry.ideal)), f"{entry.ratio:.1f}x"
    return _place(entry.line), f"{entry.access} {entry.buffer}", *figures, _source(entry.line)


class Traffic:
    """The running totals of a launch."""

    def __init__(self, launch: Launch) -> None:
        self.program, self.grid = launch.program, launch.grid
        self._totals: dict[tuple[ir.Line, str, str, str], Array] = {}

    def _add(self, step: Step, placement: Placement, mode: Mode, *figures: int) -> None:
        buffer = placement.buffer
        key = step.launch.line_at(step.now), buffer.label, buffer.space, "read" if mode == "acquire" else mode
        self._totals[key] = self._totals.get(key, 0) + np.array(figures)

    def count(self, operand: Addresses, addresses: Array, mode: Mode) -> None:
        if operand.pattern == "mbarrier" or operand.placement.buffer.space not in (ir.SHARED, ir.GLOBAL):
            return
        step, warps = operand.step, -(-self.program.threads // 32)
        lanes = np.arange(len(step.threads)) if step.chosen is None else step.chosen
        repeats = lanes[operand.lanes] // len(step.group.team.ids)
        requests, rows = np.unique(repeats * warps + operand.threads // 32, return_inverse=True)
        table, active = np.zeros((len(requests), 32), np.int64), np.zeros((len(requests), 32), bool)
        table[rows, operand.threads % 32], active[rows, operand.threads % 32] = addresses, True
        if operand.placement.memory is None:
            kind = operand.pattern or ("load" if mode == "read" else "store")
            cost, ideal = count_wavefronts(table, operand.size, kind, active)
        else:
            cost, ideal = count_sectors(table, operand.size, active)
        self._add(step, operand.placement, mode, len(requests), cost.sum(), ideal.sum())

    def count_rows(self, step: Step, placement: Placement, starts: Array, width: int, mode: Mode) -> None:
        """A TMA box: `width` bytes of global memory at each start."""
        starts = np.unique(starts)
        first, last = starts // SECTOR_BYTES, (starts + width - 1) // SECTOR_BYTES
        first[1:] = np.maximum(first[1:], last[:-1] + 1)
        cost = int((last - first + 1).sum())
        self._add(step, placement, mode, 1, cost, min(cost, -(-len(starts) * width // SECTOR_BYTES)))

    def report(self) -> Report:
        lines = tuple(LineTraffic(*key, *totals.tolist()) for key, totals in sorted(self._totals.items()))
        program = self.program
        # A line in a Python loop is traced many times, and is named once.
        narrowings = tuple({(n.line, n.buffer.label, *n[2:]): n for n in program.narrowings}.values())
        return Report(program.name, self.grid, program.block, program.shared_bytes, lines, narrowings=narrowings)
