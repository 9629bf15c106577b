"""Rings of shared-memory stages, filled by TMA or by cp.async while earlier stages are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from emit.lang.control import RunTimeLoop, loop, when
from emit.lang.copying import cp_async_commit, cp_async_wait
from emit.lang.integers import as_integer
from emit.lang.sync import MBarrier, mbarriers, syncthreads
from emit.lang.trace import TraceError
from pycute.expr import Int


class TmaPipeline:
    """The barriers of a ring of `stages` buffers, each released by `consumers` arrivals.

    Both sides number the loads 0, 1, 2 and so on, across tiles too, and pass that `step`. Call `publish_mbarriers`
    once all pipelines are made.
    """

    def __init__(self, stages: int, consumers: int, *, name: str = "") -> None:
        self.stages = stages
        self.full = mbarriers(stages, name=f"{name}_full".lstrip("_"))
        self.empty = mbarriers(stages, arrivals=consumers, name=f"{name}_empty".lstrip("_"))

    def acquire(self, step: Int, nbytes: Int) -> tuple[Int, MBarrier]:
        """For the producer's one thread: wait for a free stage. Gives it, and the barrier for loads of `nbytes`."""
        stage = self.wait_released(step - self.stages)
        self.full[stage].expect(nbytes)
        return stage, self.full[stage]

    def wait(self, step: Int) -> Int:
        """For consumers: wait until the step's loads have landed, and give their stage."""
        self.full[step % self.stages].wait(step // self.stages % 2)
        return step % self.stages

    def release(self, step: Int, rank: Int | None = None) -> None:
        """For one thread of each consumer: it has finished reading. `rank` tells another block of the cluster."""
        self.empty[step % self.stages].arrive(rank)

    def wait_released(self, step: Int) -> Int:
        """Wait until every consumer has released the step; negative steps count as released. Gives its stage."""
        self.empty[step % self.stages].wait(step // self.stages % 2)
        return step % self.stages


def cp_async_pipeline(steps: Any, stages: int, load: Callable[[Int, Int], None]) -> RunTimeLoop[tuple[Int, Int]]:
    """`for step, stage in cp_async_pipeline(...)`: a run-time loop whose body finds its step's data in that stage.

    `load(step, stage)` starts a step's `copy_async`s, and is called `stages - 1` steps ahead. The waits and barriers
    are the pipeline's, so every thread of the block must take part. Afterwards the stages are free for other uses.
    """
    if not isinstance(stages, int) or stages < 2:
        raise TraceError(f"a pipeline needs a constant number of stages, at least 2, not {stages!r}")
    count = as_integer(steps)
    return RunTimeLoop(lambda: _pipelined(count, stages, load))


def _pipelined(steps: Int, stages: int, load: Callable[[Int, Int], None]) -> Iterator[tuple[Int, Int]]:
    def start(step: Int) -> None:
        if (step < steps) is not False:
            with when(step < steps):
                load(step, step % stages)
        cp_async_commit()  # Even an empty group counts, which keeps the wait below the same to the end.

    for early in range(stages - 1):
        start(early)
    for step in loop(steps):
        cp_async_wait(stages - 2)
        syncthreads()  # This step's data is everyone's, and nobody still reads the stage about to be refilled.
        start(step + stages - 1)
        yield step, step % stages
    syncthreads()
