"""Explains two accesses that nothing orders: what kind of fault it is, and what would mend it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from emit.errors import KernelFault
from emit.sim import clocks
from emit.sim.faults import quote
from emit.sim.formulas import Array

if TYPE_CHECKING:
    from emit.sim.races import Access, Earlier, Mode

_DOES = {"read": "reads", "write": "writes", "atomic": "atomically updates", "acquire": "reads"}
_DID = {"read": "read", "write": "wrote", "atomic": "atomically updated", "acquire": "read"}
_QUEUES = {clocks.COPIES: "a cp.async", clocks.STORE_READS: "a TMA store", clocks.STORE_WRITES: "a TMA store"}
_CURES = {
    "a cp.async": "Commit the copy and wait for its group; if another thread started it, a barrier must follow.",
    "a TMA store": "The thread that started the store must commit it and wait; other threads then need a barrier.",
    "a TMA load": "Wait on the load's mbarrier, for the phase that the load completes.",
    "a wgmma": "Commit the wgmma and wait for its group, and only then let the writer go on.",
}


class Suspicion(NamedTuple):
    """A read of shared memory that nothing has written. It is held back a while, in case a write is racing it."""

    fault: KernelFault
    time: int


class _Party(NamedTuple):
    name: str
    engine: str  # empty for a thread itself
    block: tuple[int, ...] | None


def _party(access: Access, agent: int) -> _Party:
    """Who an agent is. Its number includes its cluster's."""
    launch = access.step.launch
    agents = launch.agents
    serial, agent = divmod(agent, agents.count)
    if agent >= agents.first_mbarrier:
        name, engine, rank = "a TMA load", "a TMA load", None
    elif agent >= agents.first_warpgroup:
        rank, warpgroup = divmod(agent - agents.first_warpgroup, agents.per_block // 128)
        name, engine = f"a wgmma of warpgroup {warpgroup}", "a wgmma"
    else:
        kind, thread = divmod(agent, agents.threads)
        rank, thread = divmod(thread, agents.per_block)
        engine = _QUEUES.get(kind, "")
        name = f"{engine}{engine and ' of '}thread {thread}"
    if rank is None and serial == access.step.cluster.serial:
        return _Party(name, engine, None)
    block = launch.block_index(serial, rank or 0)
    return (
        _Party(name, engine, None)
        if block == access.step.block.index
        else _Party(f"{name} of block {block}", engine, block)
    )


def _present(access: Access, lanes: Any, bad: Array) -> tuple[str, Array, tuple[int, ...]]:
    """What the first bad lane does, the threads of all the bad lanes, and the coordinate."""
    step, cells = access.step, access.footprint.cells
    chosen = np.arange(len(cells))[lanes][bad]
    threads = access.threads[chosen] if type(access.threads) is np.ndarray else access.issuers
    name, coordinate = access.footprint.element(cells[chosen[0]])
    party = _party(access, int(np.broadcast_to(access.agents, cells.shape)[chosen[0]]) + step.cluster.first_agent)
    return f"{party.name} {_DOES[access.mode]} {name}", threads - step.block.first, coordinate


def _other(access: Access, time: int) -> str:
    return f"The other access:\n{quote(access.step.launch.line_at(time))}"


def suspect_unwritten(access: Access, bad: Array) -> None:
    step = access.step
    if step.cluster.suspicion is None:
        action, threads, coordinate = _present(access, slice(None), bad)
        fault = step.fault("uninitialised", f"{action}, which nothing has written", threads, coordinate)
        step.cluster.suspicion = Suspicion(fault, step.now)


def unordered(access: Access, mode: Mode, earlier: Earlier, bad: Array) -> KernelFault:
    step, cluster = access.step, access.step.cluster
    action, threads, coordinate = _present(access, earlier.lanes, bad)
    agent, time = int(earlier.agents[bad][0]), int(earlier.times[bad][0])
    other = _party(access, agent)
    present = _party(access, int(np.ravel(access.agents)[0]) + cluster.first_agent)
    kind, problem = "race", f"{action}, which {other.name} {_DID[mode]}, and nothing orders the two"
    cure = "Put a barrier between them."
    local = agent - cluster.first_agent
    if not 0 <= local < step.launch.agents.count:
        cure = "Use atomics for both, or have one block release a flag that the other acquires."
    elif other.engine:
        owner = int(step.launch.agents.owner[local])
        if owner >= 0 and cluster.clocks.knows(owner, local, time):
            cure = "Only the thread that waited for it knows that it is over: put a barrier after that wait."
        elif mode == "read":
            kind, problem, cure = (
                "still in use",
                f"{action}, which {other.name} may still be reading",
                _CURES[other.engine],
            )
        else:
            kind, problem, cure = (
                "missing wait",
                f"{action}, which {other.name} may still be writing",
                _CURES[other.engine],
            )
    if cluster.suspicion and step.launch.pc_at(cluster.suspicion.time) == step.launch.pc_at(time) and mode != "write":
        cluster.suspicion = None  # the reader came too early, which says more than that it found nothing
        if present.engine in ("a TMA load", "a cp.async"):
            problem = f"{action}, which {other.name} reads without waiting for it"
            kind, cure = "missing wait", _CURES[present.engine]
    return step.fault(kind, problem, threads, coordinate, [_other(access, time), cure])


def unfenced(access: Access, earlier: Earlier, bad: Array) -> KernelFault:
    action, threads, coordinate = _present(access, earlier.lanes, bad)
    other = _party(access, int(earlier.agents[bad][0]) + access.step.cluster.first_agent)
    notes = [_other(access, int(earlier.times[bad][0]))]
    notes.append("Each writer needs a proxy fence after its writes and before the barrier.")
    problem = f"{action}, which {other.name} wrote, with no proxy fence between"
    return access.step.fault("missing fence", problem, threads, coordinate, notes)
