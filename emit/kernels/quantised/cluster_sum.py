"""Adds up the sums of blocks that split K within a cluster, which saves scratch memory and a second launch.

Here a few warps hold a small tile, so each warp's sums go whole to one block, with no round of barriers first. The
dense GEMM's `Shares` divides a large accumulator by columns instead, and must wait for room in the idle stages.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from math import gcd

from emit import dtypes, lang
from emit.lang import Index, Tensor
from pycute import Layout, ceil_div, composition, make_ordered_layout, round_up


class ClusterSum:
    """For one tile, of which each thread of `warps` has `values` sums. Make it before `emit.publish_mbarriers`.

    Each warp's sums go to the block whose rank is the warp's number, modulo the blocks.
    """

    def __init__(self, values: int, warps: int) -> None:
        blocks, vector = lang.cluster_blocks(), gcd(4, values)
        slots = ceil_div(warps, blocks)
        layout = make_ordered_layout(((vector, values // vector), 32, blocks, slots), ((0, 2), 1, 3, 4))
        self._inbox = lang.shared(dtypes.float32, layout, name="inbox")
        self._arrived = lang.mbarriers(slots, name="arrived")

    @staticmethod
    def nbytes(tile: tuple[int, int], blocks: int) -> int:
        """The most shared memory that it takes, if at least four warps hold the tile."""
        return max(tile[0] * tile[1] * int(round_up(warps, blocks)) * 4 // warps for warps in (4, 8, 12, 16))

    @contextlib.contextmanager
    def gathering(self, sums: Tensor, warp: Index) -> Iterator[None]:
        """The body runs in one block for each warp, with `sums` added up in the order of the blocks' ranks."""
        blocks, rank = lang.cluster_blocks(), lang.cluster_rank()
        slot, owner = divmod(warp, blocks)
        mine, arrived = self._inbox[None, lang.lane_idx(), None, slot], self._arrived[slot]
        with lang.when(owner != rank):
            lang.cluster_store_async(sums, mine[None, rank], owner, arrived)
        with lang.otherwise():
            lang.copy(sums, mine[None, rank])
            with lang.when(lang.elect()):
                arrived.expect(4 * 32 * sums.numel * (blocks - 1))
            arrived.wait(0)
            first, *others = (composition(mine[None, block].load(), Layout(sums.shape)) for block in range(blocks))
            sums[:] = sum(others, first)
            yield
