"""Barriers and fences, and the other instructions that order work."""

from __future__ import annotations

from typing import get_args

from emit import dtypes
from emit.isa import barriers, memory
from emit.isa.machine import ProxySpace, Scope
from emit.lang.control import when
from emit.lang.integers import as_integer, block_threads, cluster_blocks, is_reached_by, let, thread_rank
from emit.lang.tensor import Tensor, registers, shared
from emit.lang.trace import Named, TraceError, tracer
from emit.target import MAX_REGISTERS, REGISTER_FILE
from pycute.integers.expr import Int, Predicate, bounds, variables


def syncthreads() -> None:
    """Wait for every thread of the block."""
    tracer().issue(barriers.syncthreads())


def syncwarp() -> None:
    """Wait for every lane of the warp."""
    tracer().issue(barriers.syncwarp())


def barrier_sync(barrier: Int, threads: int) -> None:
    """Wait at named barrier 1 to 15 until `threads` threads, whole warps, have come to it."""
    tracer().issue(barriers.barrier_sync(), *_named(barrier, threads))


def barrier_arrive(barrier: Int, threads: int) -> None:
    """Count towards a named barrier without waiting."""
    tracer().issue(barriers.barrier_arrive(), *_named(barrier, threads))


def _named(barrier: Int, threads: int) -> tuple[Int, int]:
    lo, hi = bounds(barrier)
    if hi < 1 or lo > 15 or threads % 32 or not 0 < threads <= block_threads():
        raise TraceError(f"a named barrier is 1 to 15 and counts whole warps of the block, not {barrier} and {threads}")
    return barrier, threads


def cluster_arrive(*, relaxed: bool = False) -> None:
    """The first half of `cluster_sync`. A relaxed arrival does not publish this thread's writes, and is cheaper."""
    tracer().issue(barriers.cluster_arrive(relaxed))


def cluster_wait() -> None:
    """The second half of `cluster_sync`."""
    tracer().issue(barriers.cluster_wait())


def cluster_sync() -> None:
    """Wait for every thread of the cluster."""
    cluster_arrive()
    cluster_wait()


def fence_proxy_async(space: ProxySpace = "shared") -> None:
    """Show TMA and wgmma the ordinary writes that this thread has made, or has waited for.

    It covers this block's shared memory, or with "global" that memory instead. If another thread goes on to start
    the TMA or wgmma, a barrier or a flag must follow.
    """
    if space not in get_args(ProxySpace):
        raise TraceError(f'a proxy fence covers "shared" or "global" memory, not {space!r}')
    tracer().issue(barriers.fence_proxy_async(space))


def threadfence() -> None:
    """Order this thread's accesses to global memory, as the whole GPU sees them."""
    tracer().issue(memory.threadfence())


def elect() -> Predicate | bool:
    """True in one lane of the warp, always the same. The compiler then knows that no other lane follows."""
    chosen = registers(dtypes.int32, 1, name="election")
    tracer().issue(barriers.elect(), chosen.ref())
    return let(chosen, 0, 1, name="elected") != 0


def set_max_registers(count: int) -> None:
    """Give back registers, or wait for more, so that each thread of this warpgroup has `count`."""
    state = tracer()
    program = state.program
    if count % 8 or not 24 <= count <= 256 or program.threads % 128:
        raise TraceError(f"whole warpgroups may ask for a multiple of 8 registers from 24 to 256, not {count}")
    at_launch = min(MAX_REGISTERS, REGISTER_FILE // (program.threads * program.min_blocks)) // 8 * 8
    state.issue(barriers.setmaxnreg(count, count >= at_launch))
    # ptxas accepts a budget that can never be met, and the GPU then hangs.
    groups, requests = range(program.threads // 128), state.memo.setdefault(set_max_registers, [])
    requests.append((count, [group for group in groups if is_reached_by(128 * group)]))
    if all(who for _, who in requests) and sorted(group for _, who in requests for group in who) == list(groups):
        if (total := sum(each * len(who) for each, who in requests)) > at_launch * len(groups):
            raise TraceError(
                f"the warpgroups ask for {total} registers for each lane between them, "
                f"and the launch gives them {at_launch * len(groups)}"
            )


def wait_for_earlier_grids(*, spread: bool = False) -> None:
    """Wait until the kernels before this one on the stream have ended, which lets it be launched while they run.

    It must come before the first access to global memory. Before sm_90 kernels never overlap, and it does nothing.

    Blocks that start early crowd onto the SMs that are free first, so a grid of few blocks may take twice as long.
    With `spread`, such a grid is launched with so much shared memory that no SM can take more than its share.
    """
    state = tracer()
    if state.program.target.sm >= 90:
        state.program.dependent = True
        state.program.spread |= spread
        state.issue(barriers.grid_dependency_wait())


def release_later_grids() -> None:
    """Let the next kernel on the stream start, as far as its `wait_for_earlier_grids`."""
    if tracer().program.target.sm >= 90:
        tracer().issue(barriers.grid_launch_dependents())


def as_rank(rank: Int | Tensor) -> Int:
    """The number of a block in this cluster."""
    rank = as_integer(rank)
    if bounds(rank)[1] < 0 or bounds(rank)[0] >= cluster_blocks():
        raise TraceError(f"the cluster has {cluster_blocks()} blocks, so none has rank {rank}")
    return rank


def _scope(scope: Scope) -> Scope:
    if scope not in get_args(Scope):
        raise TraceError(f'the scope of an mbarrier\'s arrival or wait is "block" or "cluster", not {scope!r}')
    return scope if cluster_blocks() > 1 else "block"


class MBarrier(Named):
    """Barriers in shared memory that count arrivals and bytes. Made by `mbarriers`; index it to pick one."""

    def __init__(self, words: Tensor, index: Int = 0) -> None:
        self._words, self.ref = words, words.ref(index)

    def __getitem__(self, index: Int | Tensor) -> MBarrier:
        index = as_integer(index)
        if isinstance(index, int) and not 0 <= index < self._words.numel:
            raise IndexError(f"there are {self._words.numel} barriers, so none is number {index}")
        return type(self)(self._words, index)

    def arrive(self, rank: Int | None = None, *, scope: Scope = "block") -> None:
        """Arrive, here or at the same barrier in another block of the cluster.

        Another block learns only that this thread has finished with shared memory, which is enough to free a stage.
        For it to read what this thread wrote, both this arrival and its wait need the scope "cluster".
        """
        scope = _scope(scope)
        if rank is None or cluster_blocks() == 1:
            tracer().issue(barriers.mbarrier_arrive(), self.ref)
        else:
            tracer().issue(barriers.mbarrier_arrive_cluster(scope), self.ref, as_integer(rank))

    def expect(self, nbytes: Int) -> None:
        """Arrive, and hold the phase open until TMA or `cluster_store_async` has delivered this many bytes."""
        tracer().issue(barriers.mbarrier_expect(), self.ref, as_integer(nbytes))

    def wait(self, parity: Int, *, scope: Scope = "block") -> None:
        """Wait for the end of the phase with this parity. The first phase has parity 0, so 1 passes at first.

        With the scope "cluster", also see what other blocks wrote before they arrived with that scope.
        """
        state = tracer()
        state.issue(barriers.mbarrier_wait(_scope(scope), state.program.target.sm >= 90), self.ref, as_integer(parity))

    def _adopt(self, name: str) -> None:
        self._words._adopt(name)

    def _makings(self) -> list[object]:
        return [*variables(self.ref.offset)]


def mbarriers(count: int = 1, *, arrivals: int = 1, name: str = "") -> MBarrier:
    """New barriers, each of whose phases ends after `arrivals` arrivals. Call `publish_mbarriers` before using them."""
    if not 0 < arrivals < 2**20 or count < 1:
        raise TraceError(f"cannot make {count} barriers of {arrivals} arrivals")
    made = MBarrier(shared(dtypes.uint64, count, name=name))
    for first in range(0, count, block_threads()):
        with when(thread_rank() < count - first):
            tracer().issue(barriers.mbarrier_init(), made[first + thread_rank() if count > 1 else 0].ref, arrivals)
    return made


def publish_mbarriers() -> None:
    """Wait until every block of the cluster has set up its barriers. All threads call it."""
    if tracer().program.target.sm >= 90:
        tracer().issue(barriers.fence_mbarrier_init())
    if cluster_blocks() > 1:
        cluster_arrive(relaxed=True)
        cluster_wait()
    else:
        syncthreads()
