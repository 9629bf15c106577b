"""The pool from which a block's warpgroups draw registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from emit.isa.machine import Array
from emit.target import MAX_REGISTERS, REGISTER_FILE

if TYPE_CHECKING:
    from emit.sim.operands import Step


class RegisterPool:
    """What `setmaxnreg` moves between the warpgroups of a block."""

    def __init__(self, threads: int, min_blocks: int) -> None:
        self._at_launch = min(MAX_REGISTERS + 1, REGISTER_FILE // (threads * min_blocks)) // 8 * 8
        self._held: dict[int, int] = {}
        self._free = 0

    def resize(self, step: Step, count: int, increase: bool) -> None:
        for members in step.members.reshape(-1, 128):
            self._resize(step, members, count, increase)

    def _resize(self, step: Step, members: Array, count: int, increase: bool) -> None:
        warpgroup = int(members[0]) // 128
        more = count - self._held.get(warpgroup, self._at_launch)
        if more and (more > 0) != increase and (warpgroup in self._held or not increase):
            problem = (
                f"a warpgroup with {count - more} registers cannot {'raise' if increase else 'lower'} them to {count}"
            )
            raise step.fault("invalid operand", problem, members)

        def poll() -> bool:
            if more > self._free:
                return False
            self._free, self._held[warpgroup] = self._free - more, count
            return True

        step.wait(members, poll, lambda: ("deadlock", f"{more} more registers each, when {self._free} are free"))
