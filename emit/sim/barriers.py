"""The barriers of a block and of a cluster."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from emit.isa.machine import Array
from emit.sim.clocks import EXECUTED
from emit.sim.faults import name_threads, quote
from emit.sim.threads import by_value

if TYPE_CHECKING:
    from emit.sim.operands import Step

NAMED_BARRIERS = 16


@dataclass(eq=False)
class _Meeting:
    """One use of a barrier, from the first arrival to the last."""

    expected: int
    time: int
    whole_block: bool = False
    arrived: int = 0
    clock: Array | None = None
    members: list[Array] = field(default_factory=list)

    def join(self, members: Array, count: int, clock: Array) -> None:
        self.arrived += count
        self.members.append(members)
        self.clock = clock if self.clock is None else np.maximum(self.clock, clock)


class BlockBarriers:
    """The 16 barriers of a block. `syncthreads` is barrier 0."""

    def __init__(self, threads: int) -> None:
        self._open: dict[int, _Meeting] = {}
        self._present = np.ones(threads, bool)  # all but those that have left the kernel early
        self._count = threads

    def state(self) -> Hashable:
        return frozenset((barrier, meeting.arrived) for barrier, meeting in self._open.items())

    def leave(self, threads: Array) -> None:
        """From now on `syncthreads` does not wait for these threads, and passes on nothing that they did."""
        self._present[threads], self._count = False, self._count - len(threads)
        meeting = self._open.get(0)
        if meeting and meeting.whole_block:
            meeting.expected = self._count
            if meeting.arrived == meeting.expected:
                del self._open[0]

    def sync_all(self, step: Step) -> None:
        size, launch = self._count, step.launch
        meeting = self._open.setdefault(0, _Meeting(size, step.now, whole_block=True))
        if not meeting.whole_block or launch.pc_at(meeting.time) != launch.pc_at(step.now):
            others = name_threads(np.concatenate(meeting.members))
            notes = [f"The other barrier, with {others}:", quote(launch.line_at(meeting.time))]
            notes.append("All threads must reach the same syncthreads. For some of them, use a named barrier.")
            raise step.fault("divergent barrier", "the threads of a block wait at different barriers", notes=notes)
        self._join(step, 0, meeting, step.members, len(step.members), wait=True)

    def arrive(self, step: Step, ids: Array, counts: Array, wait: bool) -> None:
        size = -(-step.launch.program.threads // 32) * 32
        for (barrier, expected), lanes in by_value(ids, counts):
            members = step.threads[lanes]
            if barrier not in range(NAMED_BARRIERS) or expected not in range(32, size + 1, 32):
                problem = f"barrier {barrier} for {expected} threads: a barrier is numbered 0 to {NAMED_BARRIERS - 1}, "
                raise step.fault("invalid operand", problem + f"and counts whole warps of the block's {size}", members)
            warps = np.bincount(members // 32).nonzero()[0]
            if np.isin(step.members // 32, warps).sum() != len(members):
                raise step.fault("divergent barrier", "the lanes of a warp name different barriers", members)
            meeting = self._open.setdefault(barrier, _Meeting(expected, step.now))
            if meeting.whole_block or meeting.expected != expected or meeting.arrived + 32 * len(warps) > expected:
                problem = f"barrier {barrier} is set for {meeting.expected} threads and has {meeting.arrived}, "
                problem += f"when {32 * len(warps)} more come that set it for {expected}"
                notes = ["It was set here:", quote(step.launch.line_at(meeting.time))] if meeting.arrived else []
                raise step.fault("divergent barrier", problem, members, notes=notes)
            if any(np.isin(members[::32], earlier).any() for earlier in meeting.members):
                problem = f"a warp comes to barrier {barrier} again, before its last arrival there has been met"
                raise step.fault("divergent barrier", problem, members)
            self._join(step, barrier, meeting, members, 32 * len(warps), wait)

    def _join(self, step: Step, barrier: int, meeting: _Meeting, members: Array, count: int, wait: bool) -> None:
        block, clocks, threads = step.block, step.cluster.clocks, members + step.block.first
        meeting.join(members, count, clocks.release(threads, step.now))
        step.launch.changes += 1
        if meeting.arrived == meeting.expected:
            del self._open[barrier]
            if meeting.whole_block and len(step.cluster.blocks) == 1 and self._count == len(self._present):
                for shadow in block.shadows.values():
                    shadow.settle(step.launch.survey.asynchronous)

        def poll() -> bool:
            if meeting.arrived == meeting.expected and meeting.clock is not None:
                clocks.assign(threads, meeting.clock)
            return meeting.arrived == meeting.expected

        def reason() -> tuple[str, str]:
            if not meeting.whole_block:
                return "deadlock", f"barrier {barrier}, which {meeting.arrived} of {meeting.expected} threads reached"
            absent = np.setdiff1d(self._present.nonzero()[0], np.concatenate(meeting.members))
            gone = absent[~block.alive[absent]]
            if len(gone):
                return "divergent barrier", f"a barrier that {name_threads(gone)} exited without reaching"
            return "deadlock", f"{name_threads(absent)} at a barrier"

        if wait:
            step.wait(members, poll, reason)


class ClusterBarrier:
    """The barrier of a cluster. Threads that have exited count as having arrived."""

    def __init__(self, alive: Array) -> None:
        self._alive = alive
        self._arrivals, self._waits = np.zeros(len(alive), np.int64), np.zeros(len(alive), np.int64)
        self._clocks: dict[int, Array] = {}

    def state(self) -> Hashable:
        counts: Array = np.stack((self._arrivals, self._waits))[:, self._alive] - self._waits.max()
        return counts.tobytes()

    def _phases(self, step: Step, arriving: bool) -> list[tuple[int, Array]]:
        wrong = (self._arrivals[step.issuers] > self._waits[step.issuers]) == arriving
        if wrong.any():
            problem = "arrives at the cluster barrier again without having waited for it"
            problem = problem if arriving else "waits for the cluster barrier without having arrived at it"
            raise step.fault("divergent barrier", f"thread {step.members[wrong][0]} {problem}", step.members[wrong])
        return [(phase, step.issuers[lanes]) for (phase,), lanes in by_value(self._waits[step.issuers])]

    def arrive(self, step: Step, relaxed: bool) -> None:
        agents = step.launch.agents
        for phase, threads in self._phases(step, arriving=True):
            clock = step.cluster.clocks.release(threads, step.now)
            if relaxed:  # it shows how far threads have come, but not what they wrote
                executed = agents.executed(clock)
                clock[:] = 0
                clock[agents.span(EXECUTED)] = executed
            self._clocks[phase] = np.maximum(self._clocks.get(phase, clock), clock)
            self._clocks.pop(phase - 2, None)
        self._arrivals[step.issuers] += 1
        step.launch.changes += 1

    def wait(self, step: Step) -> None:
        for phase, threads in self._phases(step, arriving=False):
            self._wait(step, phase, threads)
        self._waits[step.issuers] += 1

    def _wait(self, step: Step, phase: int, threads: Array) -> None:
        def absent() -> Array:
            return np.flatnonzero((self._arrivals <= phase) & self._alive)

        def poll() -> bool:
            if len(absent()):
                return False
            step.cluster.clocks.acquire(threads, self._clocks[phase])
            return True

        def reason() -> tuple[str, str]:
            ranks, members = np.divmod(absent(), step.launch.program.threads)
            block = step.cluster.blocks[ranks[0]].index
            return "deadlock", f"{name_threads(members[ranks == ranks[0]])} of block {block} at the cluster barrier"

        step.wait(threads - step.block.first, poll, reason)
