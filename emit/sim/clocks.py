"""Vector clocks: what each thread of a cluster is sure has happened, in whatever order the warps ran.

An *agent* is anything that touches memory. Each thread is several: itself, and the queues of asynchronous work that it
starts. Each warpgroup's tensor core is one, and so are the TMA loads that signal one mbarrier. A clock holds, for each
agent, the time up to which its work is known to be over. Threads share clocks, and keep apart only what they know of
their own agents, so a barrier costs one vector, not one for each thread.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from emit.sim.formulas import Array

# The agents of a thread. The later ones touch nothing: they record how far an earlier one's work has been fenced.
THREAD, COPIES, FLUSHED, STORE_READS, STORE_WRITES, PROXIED, PROXIED_COPIES, EXECUTED = range(8)
KINDS_BEFORE_HOPPER, KINDS = 3, 8
PC_BITS = 24  # a time's low bits name the statement, so every record of an access can point at its line
FOREVER = 2**62


class Agents:
    """The numbering of a cluster's agents."""

    def __init__(self, threads: int, blocks: int, kinds: int, mbarriers: int) -> None:
        self.per_block, self.threads, self.kinds = threads, threads * blocks, kinds
        self.earlier_grids = kinds * self.threads
        self.first_warpgroup = self.earlier_grids + 1
        self.first_mbarrier = self.first_warpgroup + blocks * (threads // 128)
        self.count = self.first_mbarrier + blocks * mbarriers
        self.owner = np.full(self.count, -1)
        self.owner[: self.earlier_grids] = np.tile(np.arange(self.threads), kinds)

    def of(self, kind: int, threads: Any) -> Any:
        return threads + kind * self.threads if kind else threads

    def span(self, kind: int) -> slice:
        return slice(kind * self.threads, (kind + 1) * self.threads)

    @functools.cached_property
    def proxied(self) -> Array:
        """For each agent, the one that says whether TMA and wgmma can see its writes."""
        table = np.arange(self.count)
        table[self.span(THREAD)], table[self.span(COPIES)] = table[self.span(PROXIED)], table[self.span(PROXIED_COPIES)]
        return table


class Clocks:
    """The clocks of one cluster. Threads are numbered across it."""

    def __init__(self, agents: Agents) -> None:
        self.agents = agents
        self._table = np.empty((8, agents.count), np.int64)
        self._table[0], self._used = 0, 1
        self._row = np.zeros(agents.threads, np.intp)
        self._own = np.zeros(agents.count, np.int64)
        self.own = self._own[: agents.earlier_grids].reshape(agents.kinds, -1)  # by kind and thread
        self.own[THREAD] = FOREVER

    def _rows(self, threads: Array) -> Array:
        rows = self._row[threads]
        return rows[:1] if len(rows) == 1 or self._used == 1 else np.bincount(rows).nonzero()[0]

    def common(self, threads: Array) -> Array:
        """What all these threads know, leaving aside their own agents. Do not change or keep the result."""
        rows = self._rows(threads)
        return np.asarray(self._table[rows[0]] if len(rows) == 1 else self._table[rows].min(axis=0))

    def knows(self, threads: Any, agents: Any, times: Any) -> Any:
        """Whether each thread is sure that the agent's work up to that time is over."""
        heard = self._table[self._row[threads], agents] >= times
        return heard | ((self.agents.owner[agents] == threads) & (self._own[agents] >= times))

    def release(self, threads: Array, now: int) -> Array:
        """A new clock with all that any of these threads knows or has done."""
        rows = self._rows(threads)
        clock: Array = self._table[rows[0]].copy() if len(rows) == 1 else self._table[rows].max(axis=0)
        kinds = clock[: self.agents.earlier_grids].reshape(self.own.shape)
        index = _index(threads)
        kinds[1:, index] = np.maximum(kinds[1:, index], self.own[1:, index])
        kinds[THREAD, index] = now
        return clock

    def acquire(self, threads: Array, clock: Array) -> None:
        """These threads learn what the clock holds."""
        rows = self._rows(threads)
        self._replace(threads, rows, np.maximum(self._table[rows], clock))

    def assign(self, threads: Array, clock: Array) -> None:
        """`acquire`, for a clock that these threads have themselves just released into."""
        self._replace(threads, self._row[:1], clock[None])

    def learn(self, threads: Array, agent: int, time: int) -> None:
        rows = self._rows(threads)
        clocks = self._table[rows]
        clocks[:, agent] = np.maximum(clocks[:, agent], time)
        self._replace(threads, rows, clocks)

    def fence(self, threads: Array, now: int, *pairs: tuple[int, int]) -> None:
        """For each pair of kinds, record in the second all that these threads know of the first."""
        rows = self._rows(threads)
        clocks = self._table[rows]
        for source, target in pairs:
            clocks[:, self.agents.span(target)] = clocks[:, self.agents.span(source)]
            self.own[target, threads] = np.minimum(self.own[source, threads], now)
        self._replace(threads, rows, clocks)

    def _replace(self, threads: Array, rows: Array, clocks: Array) -> None:
        """Give the threads that had `rows` the matching new clocks."""
        which = 0 if len(rows) == 1 else rows.searchsorted(self._row[threads])
        if self._used + len(clocks) > len(self._table):
            live = np.bincount(self._row).nonzero()[0]
            table = np.empty((max(len(self._table), 4 * (len(live) + len(clocks))), self.agents.count), np.int64)
            table[: len(live)] = self._table[live]
            self._table, self._row, self._used = table, live.searchsorted(self._row), len(live)
        self._table[self._used : self._used + len(clocks)] = clocks
        self._row[threads] = self._used + which
        self._used += len(clocks)


def _index(threads: Array) -> Any:
    first, last = int(threads[0]), int(threads[-1])
    if last - first + 1 == len(threads) and (len(threads) < 3 or (threads[1:] > threads[:-1]).all()):
        return slice(first, last + 1)
    return threads
