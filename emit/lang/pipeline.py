"""A ring of shared-memory stages between a TMA producer and its consumers."""

from __future__ import annotations

from emit.lang.sync import MBarrier, mbarriers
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
