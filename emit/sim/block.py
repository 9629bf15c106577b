"""One block: its memory, and the scheduling of its threads.

The group furthest back in the code runs first, so threads that part at a branch meet again after it. A group that must
wait steps aside, so no order of execution is forced on the kernel that the hardware would not force.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from emit import ir
from emit.errors import KernelFault
from emit.isa.machine import Array
from emit.sim.barriers import BlockBarriers
from emit.sim.faults import make_fault, name_threads
from emit.sim.memory import Memory
from emit.sim.races import BlockShadow
from emit.sim.register_pool import RegisterPool
from emit.sim.registers import Fragment
from emit.sim.spins import Pass
from emit.sim.threads import Group, Team, Wait
from emit.sim.warpgroups import Warpgroups

if TYPE_CHECKING:
    from emit.sim.cluster import Cluster


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        launch = cluster.launch
        program, size = launch.program, launch.program.threads
        self.cluster, self.launch, self.rank, self.first = cluster, launch, rank, rank * size
        self.index = launch.block_index(cluster.serial, rank)
        self.alive = cluster.alive[self.first : self.first + size]
        self.shadows = {space: BlockShadow(cells, rank) for space, (_, cells) in launch.reserved.items()}
        self.memories: dict[ir.MemorySpace, Memory] = {
            space: Memory(np.zeros(size, np.uint8), self.shadows[space]) for space, (size, _) in launch.reserved.items()
        }
        self.shared = self.memories[ir.SHARED]
        self.registers: dict[ir.Buffer, Fragment] = {}
        for buffer, value in launch.scalars.items():
            fragment = self.registers[buffer] = Fragment(buffer, size, launch.survey.register_unit(buffer))
            fragment.values[:] = np.full((1, 1), value, buffer.dtype).view(fragment.values.dtype).T
            fragment.written = None
        self.barriers, self.warpgroups = BlockBarriers(size), Warpgroups(size)
        self.pool = RegisterPool(size, program.min_blocks)
        self.queues: dict[str, tuple[Array, Array]] = {}  # when each thread committed its groups, and how many
        self.last_store: dict[int, int] = {}  # when each thread last started a TMA store
        # For each mbarrier of another block: when, and by which thread, a bulk copy from this one was last sent to it.
        self.last_send: dict[int, tuple[int, int]] = {}
        self.last_visit: Array | None = None  # when each thread of another block last used this one's shared memory
        self.spins: dict[tuple[int, bytes], Pass] = {}  # an earlier pass of each `While`, by statement and team
        names = (f"blockIdx.{axis}" for axis in "xyz")
        values: dict[object, int] = {
            program.builtins[name]: i for name, i in zip(names, self.index, strict=True) if name in program.builtins
        }
        self.groups = [Group(launch.everyone, 0, values)]

    def declare(self, buffer: ir.Buffer, team: Team) -> None:
        """These threads' registers come into being, and hold nothing."""
        if buffer in self.registers:
            self.registers[buffer].clear(team)
        else:
            self.registers[buffer] = Fragment(buffer, len(self.alive), self.launch.survey.register_unit(buffer))

    def fault(
        self,
        kind: str,
        problem: str,
        pc: int,
        threads: ArrayLike,
        coordinate: tuple[int, ...] | None = None,
        notes: Iterable[str] = (),
    ) -> KernelFault:
        line = self.launch.sites[pc].line
        return make_fault(kind, problem, self.launch.program.name, line, self.index, threads, coordinate, notes)

    def run(self) -> bool:
        """Run until every thread has exited or waits. Says whether any moved."""
        sites, groups, moved = self.launch.sites, self.groups, False
        while group := self._next():
            moved = True
            while True:
                site = sites[group.pc]
                if site.action is None:
                    site.action = site.build()
                if site.action(self, group) or (sites[group.pc].joins and len(groups) > 1):
                    break
                if self.launch.ticks >= self.launch.next_pause:
                    self.cluster.pause()
        return moved

    def _next(self) -> Group | None:
        ready: dict[tuple[int, tuple[int, ...]], list[Group]] = {}
        for group in list(self.groups):
            if group.waits:
                group.waits = [wait for wait in group.waits if not wait.is_over()]
            if not group.waits:
                alike = ready.setdefault((group.pc, group.passes), [])
                for twin in [twin for twin in alike if twin.may_join(group)]:
                    group.absorb(twin, self.launch.sites[group.pc].scope, self.launch.teams)
                    self.groups.remove(twin)
                    alike.remove(twin)
                alike.append(group)
        free = (group for alike in ready.values() for group in alike if not group.gathering)
        return min(free, key=lambda group: group.pc, default=None)

    def split(self, group: Group, leaving: Array) -> Group:
        self.groups.append(group.split(leaving, self.launch.teams))
        return self.groups[-1]

    def hold(self, group: Group, waits: list[Wait]) -> None:
        """Stop those threads of a group that have something to wait for."""
        parts = [group]
        for wait in waits:
            waiting = np.zeros(len(self.alive), bool)
            waiting[wait.threads] = True
            for part in list(parts):
                mask = waiting[part.team.index]
                if mask.any():
                    if not mask.all():
                        parts.append(part := self.split(part, mask))
                    part.waits.append(wait)

    def _absent(self, group: Group, lanes: int, needs_all: bool) -> Array:
        """For each warp or warpgroup, which of its threads an instruction still waits for."""
        absent = np.full(-(-len(self.alive) // lanes) * lanes, needs_all)
        if not needs_all:
            absent[: len(self.alive)] = self.alive
        absent[group.team.index] = False
        return absent.reshape(-1, lanes)

    def gather(self, group: Group, lanes: int, needs_all: bool) -> bool:
        """Hold back the warps or warpgroups that are not all here. Says whether there are any."""
        short = np.asarray(self._absent(group, lanes, needs_all).any(axis=1))[group.team.ids // lanes]
        if short.any():
            held = group if short.all() else self.split(group, short)
            held.gathering = lanes, needs_all
        return bool(short.any())

    def retire(self, group: Group, early: bool = False) -> None:
        """These threads end. If the kernel said so, which is `early`, the block's barrier goes on without them."""
        self.groups.remove(group)
        self.alive[group.team.index] = False
        if early:
            self.barriers.leave(group.team.ids)
        for other in self.groups:
            other.gathering = None
        if not self.groups:
            self.cluster.check_exit(self)

    def stalls(self) -> list[tuple[str, str, int, Array]]:
        """For each group that cannot move: the kind of fault, what it waits for, where, and its threads."""
        stalls = []
        for group in self.groups:
            if group.waits:
                stalls.append((*group.waits[0].reason(), group.waits[0].pc, group.team.ids))
            elif group.gathering:
                lanes, needs_all = group.gathering
                units = np.unique(group.team.ids // lanes)
                rows, columns = self._absent(group, lanes, needs_all)[units].nonzero()
                absent = units[rows] * lanes + columns
                gone = not np.isin(absent, np.flatnonzero(self.alive)).all()
                what = f"{name_threads(absent)}, since the whole {'warp' if lanes == 32 else 'warpgroup'} must run this"
                stalls.append(("divergent barrier" if gone else "deadlock", what, group.pc, group.team.ids))
        return stalls
