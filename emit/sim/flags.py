"""Release and acquire through memory, which is how one cluster learns what another has done.

Clocks have no entries for other clusters, or they would grow with the grid. A release instead leaves a record at its
address, and the records that a thread has acquired are searched only when an access would otherwise be a race.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from emit.sim.clocks import FLUSHED, THREAD
from emit.sim.formulas import Array
from emit.sim.threads import by_value

if TYPE_CHECKING:
    from emit.sim.clocks import Clocks
    from emit.sim.memory import Memory
    from emit.sim.operands import Step


@dataclass(eq=False, slots=True)
class Release:
    """A cluster's clock, as runs of equal times, and the releases that came before it."""

    cluster: int
    starts: Array
    times: Array
    before: list[Release]

    def covers(self, agents: Array, times: Array) -> Array:
        return np.asarray(self.times[self.starts.searchsorted(agents, side="right") - 1] >= times)


class _Acquired:
    """A release that some threads took up. Those before it are indexed only as far back as anyone has to look."""

    def __init__(self, release: Release, threads: Array, time: int) -> None:
        self.release, self.threads, self.time = release, threads, time
        self._pending, self._visited = [release], {release}
        self._by_cluster: dict[int, list[Release]] = {}

    def releases(self, clusters: set[int]) -> Iterator[Release]:
        for cluster in clusters:
            yield from self._by_cluster.get(cluster, ())
        while self._pending:
            release = self._pending.pop()
            self._pending += [before for before in release.before if before not in self._visited]
            self._visited.update(release.before)
            self._by_cluster.setdefault(release.cluster, []).append(release)
            if release.cluster in clusters:
                yield release


class Flags:
    """What the threads of one cluster have acquired."""

    def __init__(self, clocks: Clocks) -> None:
        self.clocks = clocks
        self.fenced = False
        self._acquired: list[_Acquired] = []
        self._seen: dict[Release, Array] = {}  # read by relaxed atomics, for a fence to acquire
        self._held: dict[Release, Array] = {}  # the threads that have acquired each, to keep spinning cheap

    def publish(self, step: Step, memory: Memory, addresses: Array, ordered: bool, replace: bool) -> None:
        """Leave a release at each address. A relaxed atomic passes on only what a fence has flushed."""
        if not ordered and not self.fenced:
            return
        agents, clock = self.clocks.agents, self.clocks.release(step.issuers, step.now)
        if not ordered:
            flushed, clock = clock[agents.span(FLUSHED)], np.zeros_like(clock)
            clock[agents.span(THREAD)] = flushed
        before = [known.release for known in self._acquired if (clock[known.threads] >= known.time).any()]
        starts = np.concatenate(([0], np.flatnonzero(np.diff(clock)) + 1))
        times = np.concatenate(([0], clock[starts], [0]))
        starts = np.concatenate(([-1], step.cluster.first_agent + np.append(starts, agents.count)))
        for address in np.unique(addresses).tolist():
            previous = None if replace else memory.releases.get(address)
            earlier = [previous, *before] if previous else before
            memory.releases[address] = Release(step.cluster.serial, starts, times, earlier)

    def observe(self, step: Step, memory: Memory, addresses: Array, ordered: bool) -> None:
        """Take up the release at each address: now, or if the read is relaxed at the thread's next fence."""
        if not memory.releases:
            return
        for (address,), lanes in by_value(addresses):
            if release := memory.releases.get(address):
                threads = step.threads[lanes] + step.block.first
                if ordered:
                    self._acquire(release, np.unique(threads), step.now)
                else:
                    self._seen[release] = np.union1d(self._seen.get(release, threads), threads)

    def fence(self, step: Step) -> None:
        self.fenced = True
        for release, threads in list(self._seen.items()):
            fencing = np.isin(threads, step.issuers)
            self._acquire(release, threads[fencing], step.now)
            self._seen[release] = threads[~fencing]
            if fencing.all():
                del self._seen[release]
        self.clocks.fence(step.issuers, step.now, (THREAD, FLUSHED))

    def _acquire(self, release: Release, threads: Array, now: int) -> None:
        held = self._held.get(release, threads[:0])
        threads = np.setdiff1d(threads, held)
        if len(threads):
            self._held[release] = np.concatenate((held, threads))
            self._acquired.append(_Acquired(release, threads, now))

    def excuse(self, unordered: Array, threads: Any, agents: Array, times: Array) -> None:
        """Clear `unordered` wherever the thread knows of a release that covers the earlier access."""
        lanes = np.flatnonzero(unordered)
        threads, agents, times = np.broadcast_to(threads, unordered.shape)[lanes], agents[lanes], times[lanes]
        distinct, which = np.unique(threads, return_inverse=True)
        left, clusters = np.ones(len(lanes), bool), set(np.unique(agents // self.clocks.agents.count).tolist())
        for known in reversed(self._acquired):
            aware = self.clocks.knows(distinct[:, None], known.threads, known.time).any(axis=1)[which]
            for release in known.releases(clusters) if (left & aware).any() else ():
                left &= ~(aware & release.covers(agents, times))
                if not (left & aware).any():
                    break
            if not left.any():
                break
        unordered[lanes] = left
