"""Puts each operand where its step needs it, by moves, or by loading or computing it again where that is cheaper."""

from __future__ import annotations

import dataclasses

import pycute
from emit import dtypes
from emit.parts import Roles
from emit.parts.roles import WARPGROUP
from emit.tile import graph
from emit.tile.access import TMA_BOX
from emit.tile.design import Design, NoRoom, Thrift
from emit.tile.distribution import LANE_DIGITS, Distribution, coalesced
from emit.tile.graph import Cell, Load, Map, Operand, Product, Rearrange, Reduce, Step, Store, blocks_of, walk
from emit.tile.inference import Inference, own_registers
from emit.tile.lifetimes import Lifetimes, words
from emit.tile.mechanics import Declare, Move
from emit.tile.simplifying import remove_unused
from emit.tile.sizing import WORKING_REGISTERS
from emit.tile.staging import BOX_ALIGNMENT, Staging
from emit.tile.storing import choose_tile_stores
from pycute.analysis.hardware import SECTOR_BYTES
from pycute.integers.expr import variables

LEAST_STAGED = 2048  # bytes; a smaller tile is not worth a stage, or a conversion that only makes its access wider
SCRATCH_BYTES = dict(zip(Thrift, (65536, 65536, 32768, 8192, 2048), strict=True))  # for a conversion, in passes


def place(design: Design, inference: Inference) -> None:
    _Placer(design, inference).run()
    remove_unused(design.body)
    _declare(design.body)
    _fit_stagings(design)
    design.pressure = Lifetimes(design.body).crowd(words)[0]


class _Placer:
    def __init__(self, design: Design, inference: Inference) -> None:
        self.design, self.inference, self.written = design, inference, design.written
        self.around = dict(graph.nests(design.body))
        self.homes = {step: block for block in blocks_of(design.body) for step in block}
        self.makers: dict[Cell, Step] = {}
        for step in walk(design.body):
            if step.out is not None:
                self.makers.setdefault(step.out, step)
        self.made: dict[tuple[Cell, object], Cell] = {}

    def run(self) -> None:
        design, steps = self.design, list(walk(self.design.body))
        factors = {x.cell for step in design.families for x in step.operands}
        loads = [step for step in steps if isinstance(step, Load) and not step.result.mutable]
        for load in sorted(loads, key=lambda load: (load.result not in factors, len(load.result.shape) < 2)):
            self._stage(load)
        if any(load.result.tf32 and load not in design.by_tma for load in loads):
            raise NoRoom(None)
        if design.by_tma:
            design.registers = Roles(design.threads // WARPGROUP).registers
            choose_tile_stores(design)
        self.room = design.registers - WORKING_REGISTERS - Lifetimes(design.body).crowd(self._lasting_words)[0]
        passing = (
            x for x in loads if x.result.staging and x.result not in factors and graph.loops_among(self.around[x])
        )
        self.room -= sum(
            held(x.result).count * x.result.dtype.itemsize // 4 for x in passing if len(x.result.shape) > 1
        )
        for step in steps:
            if isinstance(step, Product):
                self._product(step)
            elif isinstance(step, Reduce):
                source = self._somewhere(step, 0)
                self._made_as(step, source.along(step.kept))
            elif isinstance(step, Rearrange):
                self._rearrange(step)
            elif isinstance(step, graph.Extract):
                self._somewhere(step, 0)
            elif isinstance(step, Load | Store):
                self._access(step)
            elif isinstance(step, graph.Opened) and step.axis is not None and step.neutral is None:
                self._scan(step, step.axis)
            elif isinstance(step, Map | graph.Opened):
                self._line_up(step, held(step.result))

    def _lasting_words(self, cell: Cell) -> int:
        """Not counting the left operands that a loop's products only read, which may yet go to shared memory."""
        invariant = any(step.operands[0].cell is cell and self._outside(cell, step) for step in self.design.families)
        right = any(step.operands[1].cell is cell for step in self.design.families)
        return 0 if invariant or right else words(cell)

    def _outside(self, cell: Cell, step: Step) -> bool:
        """Whether a step reads the same tile in every pass of its loop."""
        if cell.mutable or cell not in self.makers:
            return False
        return len(graph.loops_among(self.around[self.makers[cell]])) < len(graph.loops_among(self.around[step]))

    def _stage(self, step: Load) -> None:
        """Send a load to shared memory if a product reads it there, or if it can then be started passes ahead."""
        design, cell, access = self.design, step.result, step.access
        uses = [(each, x) for each in design.families for x in each.operands if x.cell is cell]
        loops = graph.loops_among(self.around[step])
        early = bool(loops) and access.array not in self.written and design.thrift < Thrift.BUFFERS
        worthwhile = early and cell.nbytes >= LEAST_STAGED and design.target.sm >= 80 and design.hints.stages != 1
        zero_filled = isinstance(step.fill, int | float) and step.fill == 0 and str(step.fill) != "-0.0"
        reason = self._why_not_tma(step) if zero_filled else "TMA fills only with zeros"
        if not (uses or worthwhile or (not reason and self._rides_along(step))):
            return
        if design.families and design.hopper and reason:
            design.not_tma[step] = reason
        pipelined = bool(loops) and isinstance(self.around[step][-1], graph.Loop)
        if not reason:
            design.by_tma.append(step)
            if len(cell.shape) == 2 and self._overhang_is_dropped(step):
                step.access = access.unclipped(1 - (access.contiguous or 0))
        elif not zero_filled or access.strides is None:
            return
        elif uses or (pipelined and access.vector * cell.dtype.itemsize >= 4 and not access.gathers):
            own = held(cell)
            private = not design.families and not own.replicated and self._wide_enough(step, own, SECTOR_BYTES)
            design.copiers[step] = own if private else self.inference.default(cell, access, all_threads=False)
        else:
            return
        contiguous = access.contiguous if access.contiguous is not None else uses[0][1].axes[1] if uses else 0
        cell.staging = Staging(contiguous or 0)

    def _rides_along(self, step: Load) -> bool:
        """Whether a producer that the products need anyway should also bring this, which they would else wait for."""
        design, steps = self.design, list(self.around)
        if not design.by_tma or design.thrift >= Thrift.BUFFERS or design.hints.stages == 1:
            return False
        if any(isinstance(x, Load) and step.result in x.reads() for x in steps):
            return False
        if graph.loops_among(self.around[step]):
            return True
        small = step.result.nbytes < LEAST_STAGED
        late = any(isinstance(x, Product) and graph.loops_among(self.around[x]) for x in steps[: steps.index(step)])
        if late and (small or design.thrift < Thrift.LATE_LOADS):
            design.late_loads.append(step)
        return step in design.late_loads

    def _why_not_tma(self, step: Load) -> str | None:
        design, cell = self.design, step.result
        if not (design.hopper and design.families):
            return "only Hopper's products are fed by TMA"
        if design.thrift == Thrift.TMA:
            return "shared memory has no room for a ring"
        if design.threads % WARPGROUP or design.threads > 4 * WARPGROUP:
            return "a producer serves one to four whole warpgroups"
        steps, loops = list(self.around), graph.loops_among(self.around[step])
        before = [*loops, *(x for x in steps[: steps.index(step)] if not x.blocks)]
        if step.access.array in graph.writes_of(before):
            return f"the kernel may have just written {step.access.array.name}"
        if len(cell.shape) not in (1, 2):
            return "the tile is neither a vector nor a matrix"
        if reason := step.access.why_not_tma():
            return reason
        if any(step.access.fixed_end(axis) is None for axis in step.filled_axes):
            return f"it is padded with zeros from {cell.shape} to {cell.extent}"
        along = step.access.contiguous or 0
        if len(cell.shape) == 1:
            boxes = cell.nbytes % 16 == 0 if cell.extent[0] <= TMA_BOX else cell.nbytes % BOX_ALIGNMENT == 0
            return None if boxes else "it does not divide into TMA's boxes"
        whole = cell.extent[along] * cell.dtype.itemsize % 16 == 0 and cell.extent[1 - along] % 8 == 0
        return None if whole else "its sides are not multiples of 8 rows and 16 bytes"

    def _overhang_is_dropped(self, load: Load) -> bool:
        """Whether rows past a slice's end reach only rows that stores skip. TMA loads rows quicker than it fills."""
        classes, axis = self.inference.classes, 1 - (load.access.contiguous or 0)
        rows, mode = classes.of(load.result, axis), next(x for x in load.access.modes if x.axis == axis)
        left = mode.size - mode.start
        scope = [step for step in self.around[load] if variables(left) & graph.writes_of([step])]

        def along(cell: Cell) -> list[int]:
            return [own for own in range(len(cell.shape)) if classes.of(cell, own) == rows]

        for step, around in self.around.items():
            cells = [cell for cell in (step.out, *(x.cell for x in step.operands)) if cell and along(cell)]
            if not cells:
                continue
            if isinstance(step, Store):
                ends = [x.size - x.start for x in step.access.modes if x.axis in along(step.value.cell)]
                harmless = len(ends) == 1 and ends[0] is left
            elif isinstance(step, Product):
                harmless = step.operands[0].axes[1] not in along(step.operands[0].cell)
            elif isinstance(step, Reduce):
                harmless = not set(step.axes) & set(along(step.operands[0].cell))
            else:
                harmless = isinstance(step, Map | Load)
            if not harmless or any(len(along(cell)) > 1 for cell in cells) or not set(scope) <= set(around):
                return False
        return True

    def _wide_enough(self, step: Load | Store, distribution: Distribution, least_bytes: int) -> bool:
        cell, axis = step.value.cell if isinstance(step, Store) else step.result, step.access.contiguous
        if axis is None or cell.nbytes < LEAST_STAGED:
            return True
        best = self.inference.default(cell, step.access).run(axis)
        return distribution.run(axis) >= min(best, least_bytes // cell.dtype.itemsize)

    def _access(self, step: Load | Store) -> None:
        if isinstance(step, Store):
            cell = self._before_rounding(step) if step in self.design.slots else step.value.cell
            distribution = cell.distribution if cell.staging is None and cell.formula is None else None
            if distribution is None or not (
                step in self.design.slots or self._wide_enough(step, distribution, SECTOR_BYTES)
            ):
                distribution = self._for_storing(step, distribution)
            step.inputs[-1] = self._in_registers(cell, distribution, step, materialise=True).whole
            return self._line_up(step, held(step.value.cell))
        if step.result.staging is not None:
            return self._line_up(step, self.design.copiers[step]) if step.operands else None
        # L1 serves the second half of a sector, so a load can be narrower than a store.
        if not self._wide_enough(step, held(step.result), SECTOR_BYTES // 2):
            self._made_as(step, self.inference.default(step.result, step.access))
        return self._line_up(step, held(step.result))

    def _before_rounding(self, step: Store) -> Cell:
        """A tile store converts float32 by itself, piece by piece."""
        cell, block = step.value.cell, self.homes[step]
        last = block[max(0, block.index(step) - 1)]
        if not isinstance(last, Map) or last.name != "copy" or last.out is not cell or not last.operands:
            return cell
        source = last.operands[0].cell
        alike = last.operands[0] == source.whole and source.formula is None and held(source).holds_as(held(cell))
        return source if alike and source.dtype == dtypes.float32 and cell.dtype in dtypes.FLOATS else cell

    def _for_storing(self, step: Store, own: Distribution | None) -> Distribution:
        """Shuffles within each warp need no barrier, so they are the better way to whole sectors."""
        cell, axis = step.value.cell, step.access.contiguous
        if own is not None and axis is not None and own.vector(axis) * cell.dtype.itemsize >= 4:
            wide = own.widened(axis, step.access.vector)
            if wide is not None and self._wide_enough(step, wide, SECTOR_BYTES):
                return wide
        return self.inference.default(cell, step.access)

    def _product(self, step: Product) -> None:
        multiplier = self.design.multipliers[step]
        for i, (cell, axes) in enumerate(step.operands):
            left = multiplier.left.needs(axes)
            if i == 0 and self._left_in_registers(step, cell, left):
                step.inputs[i] = Operand(self._in_registers(cell, left, step, materialise=True), axes)
                continue
            # wgmma transposes only 16-bit elements.
            along_k = multiplier.family == "wgmma" and cell.dtype.itemsize != 2
            step.inputs[i] = Operand(self._in_shared(cell, axes[1] if along_k else None, step), axes)
        self._made_as(step, multiplier.sums.along(step.axes))

    def _left_in_registers(self, step: Product, cell: Cell, wanted: Distribution) -> bool:
        family = self.design.families[step]
        if family == "fma" or wanted.replicated or list(self.design.families).index(step) in self.design.in_shared:
            return False
        if cell.formula is not None:
            return True
        if cell.staging is None and not held(cell).holds_as(wanted):
            return False
        if not self._outside(cell, step):
            return cell.staging is None
        # It stays all through the loop, which spares shared memory and its bandwidth, if there are registers for it.
        needed = 0 if (cell, wanted.threads) in self.made else wanted.count * cell.dtype.itemsize // 4
        if needed > self.room or (family == "mma" and needed > self.room // 2):
            return False
        self.room -= needed
        return True

    def _scan(self, step: graph.Opened, axis: int) -> None:
        """A product's sums have neighbouring rows in different threads, so a scan down them may need another layout."""
        design, own = self.design, held(step.result)
        if design.families and _scan_registers(own, axis) > design.registers and not step.result.pinned:
            others = [other for other in range(len(own.extent)) if other != axis]
            runs = coalesced(own.extent, design.threads, [*others, axis], 1).in_runs(axis, [axis, *others])
            if 2 * _scan_registers(runs, axis) <= _scan_registers(own, axis):
                self._made_as(step, runs)
        self._line_up(step, held(step.result))

    def _rearrange(self, step: Rearrange) -> None:
        cell = step.operands[0].cell
        in_registers = cell.staging is None and cell.formula is None
        if not (in_registers and own_registers(step, held(cell), held(step.result))):
            step.inputs[0] = self._in_shared(cell, None, step).whole

    def _line_up(self, step: Step, distribution: Distribution) -> None:
        for i, x in enumerate(step.inputs):
            if isinstance(x, Operand):
                step.inputs[i] = x._replace(cell=self._in_registers(x.cell, distribution.needs(x.axes), step))

    def _somewhere(self, step: Step, i: int) -> Distribution:
        """Have an operand in registers, under whatever distribution it has."""
        cell, axes = step.operands[i]
        wanted = cell.distribution or self.inference.default(cell)
        step.inputs[i] = Operand(self._in_registers(cell, wanted, step, materialise=True), axes)
        return held(step.operands[i].cell)

    def _made_as(self, step: Step, distribution: Distribution) -> None:
        """Let a step give its result in the only distribution that it can, and convert that if need be."""
        out = step.result
        if held(out) == distribution or (held(out).holds_as(distribution) and not out.pinned):
            out.distribution = distribution
            return
        step.out = out.like()
        step.out.distribution, block = distribution, self.homes[step]
        if isinstance(step, Product) and step.accumulate:
            step.out.mutable = True
            block.insert(block.index(step), self._move(out, step.out, step))
        self._add(self._move(step.out, out, step), step, after=True)
        if self.makers[out] is step:
            self.makers[out], self.makers[step.out] = block[block.index(step) + 1], step

    def _in_registers(self, cell: Cell, wanted: Distribution, user: Step, materialise: bool = False) -> Cell:
        if cell.formula is not None and not materialise:
            return cell
        if cell.formula is None and cell.staging is None and held(cell).holds_as(wanted):
            return cell
        if found := self.made.get((cell, wanted.threads)):
            return found
        copy = cell.like()
        copy.distribution = wanted
        if cell.formula is not None:
            self._add(Map(user.line, "copy", out=copy, inputs=[cell.whole]), user)
            return copy
        if self._is_cheap(cell):
            maker = self.makers[cell]
            again = dataclasses.replace(maker, out=copy, inputs=list(maker.inputs))
            self._add(again, maker, after=True)
            self._line_up(again, wanted)
        else:
            self._add(self._move(cell, copy, user), self._outermost(cell, user))
        if not cell.mutable:
            self.made[cell, wanted.threads] = copy
        return copy

    def _is_cheap(self, cell: Cell) -> bool:
        """Whether a tile comes from positions and loaded vectors alone, so that making it again beats moving it."""
        if cell.formula is not None:
            return True
        maker = self.makers.get(cell)
        if cell.mutable or cell.pinned or cell.staging is not None:
            return False
        if isinstance(maker, Load):
            return len(cell.shape) < 2 and not maker.operands
        return isinstance(maker, Map) and all(self._is_cheap(x.cell) for x in maker.operands)

    def _in_shared(self, cell: Cell, contiguous: int | None, user: Step) -> Cell:
        if cell.staging is not None and contiguous in (None, cell.staging.contiguous):
            return cell
        distribution = cell.distribution or self.inference.default(cell)
        if contiguous is None:  # along each thread's own vectors
            own = [digit.axis for digit in (*distribution.values, *distribution.threads) if digit.step == 1]
            contiguous = own[0] or 0
        if found := self.made.get((cell, contiguous)):
            return found
        anchor = self._outermost(cell, user)
        source, copy = self._in_registers(cell, distribution, anchor, materialise=True), cell.like()
        copy.staging = Staging(contiguous)
        self._add(Move(user.line, out=copy, inputs=[source.whole]), anchor)
        if not cell.mutable and cell.formula is None:
            self.made[cell, contiguous] = copy
        return copy

    def _outermost(self, cell: Cell, user: Step) -> Step:
        """The step to make another copy of a tile before: outside every loop and branch in which it cannot change."""
        if cell.mutable or cell.formula is not None:
            return user
        home = self.homes[self.makers[cell]]
        return next((step for step in (*self.around[user], user) if self.homes[step] is home), user)

    def _move(self, source: Cell, out: Cell, user: Step) -> Move:
        move = Move(user.line, out=out, inputs=[source.whole])
        if source.staging is None:
            layouts, limit = (held(source).layout, held(out).layout), SCRATCH_BYTES[self.design.thrift]
            try:
                move.conversion = pycute.conversion(*layouts, dtypes.bits(out.dtype), max_bytes=limit)
            except pycute.LayoutError:  # It cannot be cut into such small passes.
                move.conversion = pycute.conversion(*layouts, dtypes.bits(out.dtype))
            if nbytes := move.conversion.cost.shared_bytes:
                move.scratch = Cell((nbytes,), dtypes.uint8, user.line, "scratch", staging=Staging(0, nbytes))
        return move

    def _add(self, step: Step, beside: Step, after: bool = False) -> None:
        block = self.homes[step] = self.homes[beside]
        self.around[step] = self.around[beside]
        self.makers.setdefault(step.result, step)
        block.insert(block.index(beside) + after, step)


def held(cell: Cell) -> Distribution:
    assert cell.distribution is not None
    return cell.distribution


def _scan_registers(own: Distribution, axis: int) -> int:
    """A thread keeps its values, and a total of each of its runs for every level of threads along the axis."""
    steps = [digit.step for digit in own.threads if digit.axis == axis]
    lanes = sum(digit.axis == axis for digit in own.threads[:LANE_DIGITS])
    return own.count + own.count // min(steps, default=1) * (lanes + (len(steps) > lanes))


def _declare(body: list[Step]) -> None:
    """Tiles that are written in place get their registers before their first step."""
    homes = {step: block for block in blocks_of(body) for step in block}
    seen = set()
    for step in list(walk(body)):
        if step.out is not None and step.out not in seen and (step.out.mutable or isinstance(step, Product)):
            seen.add(step.out)
            homes[step].insert(homes[step].index(step), Declare(step.line, step.out))


def _fit_stagings(design: Design) -> None:
    """Now that all who use a shared tile are known, give it the widest panels that suit them all."""
    users: dict[Cell, list[Distribution]] = {}
    edges: dict[Cell, list[int]] = {}
    for step in walk(design.body):
        if isinstance(step, Load) and step in design.copiers:
            users.setdefault(step.result, []).append(design.copiers[step])
        elif isinstance(step, Move):
            for cell, other in ((step.result, step.operands[0].cell), (step.operands[0].cell, step.result)):
                if cell.staging is not None:
                    users.setdefault(cell, []).append(held(other))
        elif isinstance(step, Product):
            multiplier = design.multipliers[step]
            for i, (cell, axes) in enumerate(step.operands):
                users.setdefault(cell, []).append((multiplier.left, multiplier.right)[i].needs(axes))
                if multiplier.mma and cell.staging is not None and cell.staging.contiguous == axes[0]:
                    edges.setdefault(cell, []).append(multiplier.instruction[i])
    for cell in graph.cells_of(design.body):
        if cell.staging is not None:
            axis = cell.staging.contiguous
            digits = [digit for each in users.get(cell, ()) for digit in each.threads if digit.axis == axis]
            boundaries = [*edges.get(cell, ()), *(d.step for d in digits), *(d.step * d.size for d in digits)]
            cell.staging = cell.staging.fitted(cell.extent, cell.dtype.itemsize, boundaries)
    for cell in (load.result for load in design.by_tma if design.thrift < Thrift.BUFFERS and not design.tcgen05):
        assert cell.staging is not None
        cell.staging = cell.staging.roomy(cell.extent, cell.dtype.itemsize)
