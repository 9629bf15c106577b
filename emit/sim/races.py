"""The history of memory, against which every access is checked.

Each cell remembers its last write. Reads and atomics do not conflict among themselves, so many may stand at once:
shared memory keeps them all, and global memory two for each cell, which keeps its history the size of the arrays.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from emit.sim import conflicts
from emit.sim.formulas import Array
from emit.sim.memory import Footprint

if TYPE_CHECKING:
    from emit.sim.operands import Step

Mode = Literal["read", "write", "atomic", "acquire"]


@dataclass(eq=False, slots=True)
class Access:
    """One instruction's use of some cells. Threads and agents are numbered across the cluster."""

    step: Step
    footprint: Footprint
    mode: Mode
    issuers: Array  # the distinct threads behind it
    threads: Any  # the one behind each cell, or behind all; None if the issuers act as one
    agents: Any
    proxy: bool = False  # made by TMA or wgmma, which see ordinary writes only after a fence


class Earlier(NamedTuple):
    """Earlier accesses to the cells at `lanes` of the present one."""

    lanes: Any
    agents: Array
    times: Array


class Shadow:
    """The history of one block's shared memory, or of one array in global memory."""

    def __init__(self, cells: int, shared: bool) -> None:
        self.shared = shared
        # In global memory an agent's number also says which cluster it is in. Time 0 is never.
        self.writer, self.written = np.zeros(cells, np.int64), np.zeros(cells, np.int64)
        self.others: dict[Mode, Log | Slots] = {}

    def record(self, access: Access) -> None:
        """Check an access against the history, and add it."""
        step, mode, cells = access.step, access.mode, access.footprint.cells
        self._check_writes(access)
        for other, history in self.others.items():
            if other != mode and mode != "acquire" and (other != "acquire" or mode == "write"):
                for earlier in history.overlapping(access):
                    self._check(access, other, earlier)
        agents = access.agents if self.shared else access.agents + step.cluster.first_agent
        if mode == "write":
            self.writer[cells], self.written[cells] = agents, step.now
        else:
            if mode not in self.others:
                self.others[mode] = Log(self) if self.shared else Slots(self)
            self.others[mode].add(access, agents)

    def _check_writes(self, access: Access) -> None:
        step, footprint = access.step, access.footprint
        cells = footprint.distinct if self.shared else footprint.cells
        times = self.written[cells]
        if self.shared and access.mode != "write" and not times.all():
            conflicts.suspect_unwritten(access, self.written[footprint.cells] == 0)
        if not times.any():
            return
        if self.shared:
            agents = self.writer[cells]
            agents = step.launch.agents.proxied[agents] if access.proxy else agents
            if (step.cluster.clocks.common(access.issuers)[agents] >= times).all():
                return
            cells = footprint.cells
            times = self.written[cells]
        earlier = Earlier(slice(None), self.writer[cells], times)
        self._check(access, "write", earlier)
        if access.proxy and self.shared:
            unfenced = ~_known(access, earlier.lanes, step.launch.agents.proxied[earlier.agents], times)
            if unfenced.any():
                raise conflicts.unfenced(access, earlier, unfenced)

    def _check(self, access: Access, mode: Mode, earlier: Earlier) -> None:
        """Fault unless the earlier accesses are sure to be over."""
        cluster = access.step.cluster
        lanes, agents, times = earlier
        if self.shared:
            unordered = ~_known(access, lanes, agents, times)
            agents = agents + cluster.first_agent
        else:
            local = agents - cluster.first_agent
            near = (local >= 0) & (local < cluster.clocks.agents.count)
            unordered = ~(near & _known(access, lanes, local * near, times)) & (times > 0)
        if unordered.any():
            threads = access.threads[lanes] if type(access.threads) is np.ndarray else access.issuers[0]
            cluster.flags.excuse(unordered, threads, agents, times)
            if unordered.any():
                raise conflicts.unordered(access, mode, Earlier(lanes, agents, times), unordered)

    def settle(self) -> None:
        """All threads have met at a barrier: none of their own reads can conflict with anything to come."""
        for history in self.others.values():
            assert isinstance(history, Log)
            history.entries = {key: entry for key, entry in history.entries.items() if not entry.by_threads}


def _known(access: Access, lanes: Any, agents: Array, times: Array) -> Array:
    clocks, threads = access.step.cluster.clocks, access.threads
    if threads is None:
        return np.asarray(clocks.common(access.issuers)[agents] >= times)
    return np.asarray(clocks.knows(threads[lanes] if type(threads) is np.ndarray else threads, agents, times))


class Entry(NamedTuple):
    cells: Array
    agents: Any
    times: Any
    bounds: tuple[int, int]
    issuers: Any  # `agents`, without repetition if `times` is one number
    by_threads: bool


class Log:
    """Every read, or every atomic, that a later access to shared memory could still conflict with."""

    _LONGEST = 512

    def __init__(self, shadow: Shadow) -> None:
        self.written = shadow.written
        self.entries: dict[Any, Entry] = {}

    def add(self, access: Access, agents: Any) -> None:
        footprint, by_threads = access.footprint, not access.proxy
        issuers = access.issuers if by_threads else agents
        # The same agents touching the same cells again stand in for their earlier selves.
        key = footprint, access.step.block.rank if by_threads else agents
        self.entries[key] = Entry(footprint.cells, agents, access.step.now, footprint.bounds, issuers, by_threads)
        if len(self.entries) > self._LONGEST:
            self._fold()

    def _fold(self) -> None:
        """Merge the entries, keeping the latest time for each cell and agent."""
        parts = [np.broadcast_arrays(entry.cells, entry.agents, entry.times) for entry in self.entries.values()]
        cells, agents, times = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.flatnonzero(times > self.written[cells])
        order = order[np.argsort(-times[order], kind="stable")]
        kept = order[np.unique(cells[order] << 32 | agents[order], return_index=True)[1]]
        self.entries = {
            None: Entry(cells[kept], agents[kept], times[kept], (0, len(self.written)), agents[kept], False)
        }

    def overlapping(self, access: Access) -> Iterator[Earlier]:
        lo, hi = access.footprint.bounds
        near = [entry for entry in self.entries.values() if entry.bounds[0] <= hi and lo <= entry.bounds[1]]
        if not near:
            return
        common = access.step.cluster.clocks.common(access.issuers)
        doubtful = [entry for entry in near if not (common[entry.issuers] >= entry.times).all()]
        if not doubtful:
            return
        cells = access.footprint.cells
        # If several lanes touch a cell, its first and last are checked.
        for order in (np.arange(len(cells)), np.arange(len(cells))[::-1]):
            lane_of = np.full(len(self.written), -1)
            lane_of[cells[order]] = order
            for entry in doubtful:
                lanes = lane_of[entry.cells]
                # What came before the last write was checked against it then.
                hit = np.flatnonzero((lanes >= 0) & (entry.times > self.written[entry.cells]))
                if len(hit):
                    agents, times = (x[hit] if np.ndim(x) else np.full(len(hit), x) for x in entry[1:3])
                    yield Earlier(lanes[hit], agents, times)
            if len(access.footprint.distinct) == len(cells):
                return


class Slots:
    """For each cell of global memory, the latest read or atomic, and one by another agent: far off, if possible."""

    def __init__(self, shadow: Shadow) -> None:
        self.written = shadow.written
        self.agents, self.times = (np.zeros((2, len(shadow.written)), np.int64) for _ in range(2))

    def add(self, access: Access, agents: Any) -> None:
        cells, step = access.footprint.cells, access.step
        latest, times = self.agents[0][cells], self.times[0][cells]
        if times.any():
            first, written = step.cluster.first_agent, self.written[cells]
            spare = self.agents[1][cells] - first
            spare_is_far = ((spare < 0) | (spare >= step.launch.agents.count)) & (self.times[1][cells] > written)
            moved = np.flatnonzero((times > written) & (latest != agents) & ~spare_is_far)
            self.agents[1][cells[moved]], self.times[1][cells[moved]] = latest[moved], times[moved]
        self.agents[0][cells], self.times[0][cells] = agents, step.now
        if type(agents) is np.ndarray:
            lost = np.flatnonzero(self.agents[0][cells] != agents)
            lost = lost[self.times[1][cells[lost]] <= self.written[cells[lost]]]
            self.agents[1][cells[lost]], self.times[1][cells[lost]] = agents[lost], step.now

    def overlapping(self, access: Access) -> Iterator[Earlier]:
        cells = access.footprint.cells
        written = self.written[cells]
        for agents, times in zip(self.agents, self.times, strict=True):
            lanes = np.flatnonzero(times[cells] > written)
            if len(lanes):
                yield Earlier(lanes, agents[cells[lanes]], times[cells[lanes]])
