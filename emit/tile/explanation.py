"""What the compiler chose for a kernel, told by the author's own names and lines."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emit import ir
from emit.dtypes import DType
from emit.parts.roles import WARPGROUP
from emit.tile import graph
from emit.tile.design import Design
from emit.tile.graph import Cell, Load, Product, Store, walk
from emit.tile.lowering.tensor_cores import atom_for
from emit.tile.mechanics import Issue, Move, Prefetch
from emit.tile.placing import held
from emit.tile.products import why_not_tensor_cores
from pycute import ComposedLayout, Layout, MmaAtom, Picture, TiledMMA, draw
from pycute.conversions import Conversion


class Placed(NamedTuple):
    """One tile. Axes of length 1 are left out of its `shape`, and `padded` is the shape that `layout` covers.

    In "registers" the layout takes (thread, value) to a column-major index in the tile, and in "shared" memory it takes
    a coordinate to an offset. A "formula" of constants and positions is worked out where it is used, and has none.
    """

    name: str
    line: ir.Line
    shape: tuple[int, ...]
    padded: tuple[int, ...]
    dtype: DType
    place: str
    layout: Layout | ComposedLayout | None
    stages: int

    def __str__(self) -> str:
        padding = f" padded to {self.padded}" if self.padded != self.shape else ""
        stages = f", {self.stages} stages" if self.stages > 1 else ""
        where = "worked out where it is used" if self.layout is None else f"{self.place}{stages}: {self.layout}"
        return f"{_at(self.line)} {self.name} {self.shape}{padding} {self.dtype}, {where}"


class Converted(NamedTuple):
    """A tile that changes threads or goes to shared memory. Only between two layouts in registers is there a `plan`."""

    name: str
    made: ir.Line
    needed: ir.Line
    kind: str
    cost: str
    plan: Conversion | None

    def __str__(self) -> str:
        return f"{_at(self.needed)} {self.name}, made at line {self.made.number}: {self.kind}, {self.cost}"


class Multiplied(NamedTuple):
    """A product, and the instructions that work it out. With no `mma`, those are FMAs."""

    line: ir.Line
    shape: tuple[int, int, int]
    mma: TiledMMA | None
    left: str  # where the instructions read their left operand
    swapped: bool  # they work out B.T @ A.T
    stand_in: MmaAtom | None = None  # on Blackwell, what each warpgroup runs in the place of the atom of `mma`
    why_not_tensor_cores: str | None = None

    def __str__(self) -> str:
        by = "FMA" if self.mma is None else f"{(self.stand_in or self.mma.atom).name} on {self.mma.threads} threads"
        shape = "x".join(map(str, self.shape)) + ", as B.T @ A.T," * self.swapped
        reason = f"; not by tensor cores, since {self.why_not_tensor_cores}" if self.why_not_tensor_cores else ""
        return f"{_at(self.line)} {shape} by {by}, the left operand in {self.left}{reason}"


class Transfer(NamedTuple):
    """A load or a store, the `way` that it goes, and if a load could have been TMA's, the reason that it is not."""

    line: ir.Line
    array: str
    loads: bool
    way: str
    why_not_tma: str | None

    def __str__(self) -> str:
        reason = f"; not by TMA, since {self.why_not_tma}" if self.why_not_tma else ""
        return f"{_at(self.line)} {'from' if self.loads else 'to'} {self.array} by {self.way}{reason}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """A compiled kernel's layouts, conversions, stages and roles. Print it, or index it by a tile's name."""

    name: str
    threads: int
    roles: str
    schedule: str
    tiles: tuple[Placed, ...]
    transfers: tuple[Transfer, ...]
    products: tuple[Multiplied, ...]
    conversions: tuple[Converted, ...]

    def __getitem__(self, name: str) -> Placed:
        """The first tile of this name. `tiles` has the others, such as its copies in other layouts."""
        for tile in self.tiles:
            if tile.name == name:
                return tile
        names = ", ".join(dict.fromkeys(tile.name for tile in self.tiles))
        raise KeyError(f"{self.name} keeps no tile named {name!r}; it has {names or 'none'}")

    def draw(self, *names: str) -> Picture:
        """The layouts of the tiles with these names, or of all the matrices and vectors, in one picture."""
        missing = [self[name] for name in names if self[name].layout is None]
        if missing:
            raise ValueError(f"{missing[0].name} is worked out where it is used, so it has no layout to draw")
        pictures: dict[str, Picture] = {}
        for tile in self.tiles:
            if tile.layout is not None and (tile.name in names if names else len(tile.shape) in (1, 2)):
                label = f"{tile.name}, line {tile.line.number}, {tile.dtype} in {tile.place}"
                label += " again" * (label in pictures)
                if tile.place == "shared":
                    pictures[label] = draw(tile.layout, bits=8 * tile.dtype.itemsize, color_by="bank")
                else:
                    pictures[label] = draw(tile.layout, over=tile.padded)
        return draw(pictures, title=self.name)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.roles}.", self.schedule]
        sections = {
            "Tiles": self.tiles,
            "Loads and stores": self.transfers,
            "Products": self.products,
            "Conversions": self.conversions,
        }
        for title, items in sections.items():
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines if self.conversions else [*lines, "No tile changes its layout."])


def _at(line: ir.Line) -> str:
    return f"{os.path.basename(line.file)}:{line.number}"


def explain(design: Design, name: str, copied: dict[str, str]) -> Explanation:
    steps = list(dict.fromkeys(_expanded(design.body)))
    products = dict.fromkeys(step for step in steps if isinstance(step, Product))
    return Explanation(
        name,
        design.threads,
        _roles(design),
        _schedule(design),
        tuple(dict.fromkeys(_tiles(design, steps))),
        tuple(_transfer(design, step, copied) for step in steps if isinstance(step, Load | Store)),
        tuple(_multiplied(design, step) for step in products),
        tuple(_conversions(steps)),
    )


def _expanded(body: list[graph.Step]) -> Iterator[graph.Step]:
    """The steps, with the loads that are started early back among them."""
    for step in walk(body):
        if isinstance(step, Issue):
            yield from step.batch.loads
        elif isinstance(step, Prefetch):
            yield from step.lookahead.loads
        else:
            yield step


def _roles(design: Design) -> str:
    if design.roles is None:
        return f"{design.threads} threads load, compute and store"
    groups = design.threads // WARPGROUP
    consumers = "one warpgroup computes" if groups == 1 else f"{groups} warpgroups compute"
    turns = ", taking turns at the tensor cores" if design.takes_turns else ""
    return f"one thread loads by TMA, and {consumers} with {design.registers} registers a thread{turns}"


def _schedule(design: Design) -> str:
    plan = design.schedule
    if plan is None:
        return "Each block of the grid is a block on the GPU."
    persistent = design.roles is not None and not design.launching.one_wave
    taking = "draw the grid's blocks from a counter" if plan.dynamic else "take the grid's blocks in turn"
    if design.briefing and design.briefing.condition is not None:
        taking = "take turns at those of the grid's blocks that have work"
    text = f"Persistent blocks {taking}" if persistent else "The grid's blocks are run"
    text += f", {'backwards ' * plan.backwards}along {'xyz'[plan.along]}"
    text += f" in bands of {plan.band}." if plan.band > 1 else "."
    if plan.pairs is not None:
        text += f" Neighbours along {'xyz'[plan.pairs]} form a cluster, and share the loads that both need."
    return text


def _stages(design: Design, cell: Cell) -> int:
    counts = [ring.stages for ring in design.rings for batch in ring.batches if cell in batch.cells]
    return max([1, *counts, *(each.stages for each in design.lookaheads if cell in each.cells)])


def _tiles(design: Design, steps: list[graph.Step]) -> Iterator[Placed]:
    named = [cell for step in steps for cell in (*(x.cell for x in step.operands), step.out) if cell and cell.name]
    for cell in sorted(dict.fromkeys(named), key=lambda cell: cell.line.number):
        layout: Layout | ComposedLayout | None
        if cell.formula is not None:
            place, layout = "formula", None
        elif cell.staging is not None:
            place, layout = "shared", cell.staging.layout(cell.extent, cell.dtype.itemsize)
        else:
            place, layout = "registers", held(cell).layout
        yield Placed(cell.name, cell.line, cell.shape, cell.extent, cell.dtype, place, layout, _stages(design, cell))


def _transfer(design: Design, step: Load | Store, copied: dict[str, str]) -> Transfer:
    access, reason = step.access, None
    if isinstance(step, Load):
        cell, reason = step.result, design.not_tma.get(step)
        own = design.copiers.get(step) or cell.distribution
    else:
        cell = step.value.cell
        own = cell.distribution
    if step in design.by_tma:
        way = "TMA, multicast" if design.schedule and step in design.schedule.multicast else "TMA"
    elif step in design.slots:
        way = "each warp, through shared memory"
        way += ", in part during the next block's products" if step in design.spare else ""
    else:
        assert own is not None
        nbytes = min(access.vector, own.vector(access.contiguous)) * cell.dtype.itemsize
        asynchronous = step in design.copiers and nbytes >= 4 and design.target.sm >= 80
        way = f"{'cp.async' if asynchronous else 'threads'}, {nbytes} bytes at a time"
        way = f"atomic {step.combine}" if isinstance(step, Store) and step.combine else way
    if access.array.name in copied:
        way += f", out of a copy that an earlier launch makes, since {copied[access.array.name]}"
    return Transfer(step.line, access.array.name, isinstance(step, Load), way, reason)


def _multiplied(design: Design, step: Product) -> Multiplied:
    (m, n), (a, axes) = (step.result.shape[axis] for axis in step.axes), step.operands[0]
    left = "registers" if a.staging is None else "shared memory"
    stand_in = atom_for(design, step) if design.tcgen05 and design.is_wgmma(step) else None
    mma, reason = design.multipliers[step].mma, why_not_tensor_cores(step, design.target)
    return Multiplied(step.line, (m, n, a.shape[axes[1] or 0]), mma, left, step.swapped, stand_in, reason)


def _conversions(steps: list[graph.Step]) -> Iterator[Converted]:
    for step in (step for step in steps if isinstance(step, Move)):
        source, plan = step.operands[0].cell, step.conversion
        name = source.name or "a tile"
        if plan is not None:
            yield Converted(name, source.line, step.line, plan.kind, str(plan.cost), plan)
        elif step.result.staging is not None:
            cost = f"{step.result.nbytes} bytes written to shared memory, and a barrier"
            yield Converted(name, source.line, step.line, "shared", cost, None)
