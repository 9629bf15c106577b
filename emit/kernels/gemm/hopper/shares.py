"""Adds up the sums of blocks that divide K within a cluster, through each other's shared memory."""

from __future__ import annotations

import contextlib

from emit import dtypes, lang
from emit.kernels.gemm.hopper.config import HopperConfig
from emit.lang import Index, Tensor
from emit.parts import Consumer, Ring
from pycute import Layout, composition, idx2crd, make_ordered_layout, size


class Shares:
    """Each of a tile's `cluster_k` blocks finishes a share of its columns. Make it before `emit.publish_mbarriers`.

    The other blocks' sums land in the ring's stages, so a block may have only one job. It then needs no more
    shared memory, however large its tile.
    """

    def __init__(self, ring: Ring, config: HopperConfig) -> None:
        self._ring, self._count = ring, config.cluster_k
        self._ranks = Layout((config.blocks // self._count, self._count))  # (tile, share)
        self.tile = config.tile[0], config.tile[1] // self._count
        if self._count > 1:
            self._idle = lang.mbarriers(arrivals=config.warpgroups * (self._count - 1), name="idle")
            self._landed = lang.mbarriers(4 * config.warpgroups, name="landed")

    def column(self, n: Index) -> Index:
        """The place along N of this block's share of the `n`th tile."""
        return n * self._count + self._place()[1] if self._count > 1 else n

    def add_up(self, sums: Tensor, me: Consumer) -> Tensor:
        """This block's share of the whole sums. All add in the order of K, so equal rows give equal results."""
        if self._count == 1:
            return sums
        (tile, mine), others = self._place(), self._count - 1
        values, repeats = size(sums, 0) // self._count, size(sums, 1)
        shape = (((4, values // 4), repeats), 128 * me.warpgroups, others)
        layout = make_ordered_layout(shape, (((0, 2), 3), 1, 4))
        inbox = lang.shared(sums.dtype, layout, reuse=self._ring.tiles[0], name="inbox")[None, me.thread, None]
        total = lang.registers(sums.dtype, ((2, 2, values // 4), repeats, 1), name="total")
        shares = composition(sums, Layout((values, repeats, self._count), (1, size(sums, 0), values)))
        landed = self._landed[me.warp]

        def exchange(share: int) -> None:
            """As the block that keeps this share. Each starts with its neighbour, so none receives from all at once."""
            for turn in range(others):
                owner = (share + 1 + turn) % self._count
                lang.cluster_store_async(shares[:, :, owner], inbox[:, turn], self._ranks(tile, owner), landed)
            landed.wait(0)
            for sender in range(self._count):
                turn = (share - 1 - sender) % self._count
                part = composition(
                    shares[:, :, share] if sender == share else inbox[:, turn].load(), Layout(total.shape)
                )
                total[:] = total + part if sender else part

        with lang.when((other := me.thread % 128) < others):
            self._idle.arrive(self._ranks(tile, (mine + 1 + other) % self._count))
        with lang.when(lang.elect()):
            landed.expect(32 * others * dtypes.nbytes(total.dtype, total.numel))
        self._idle.wait(0)
        with contextlib.ExitStack() as branches:  # Unless they exclude each other, all the sums stay live, and spill.
            for share in range(others):
                with lang.when(mine == share):
                    exchange(share)
                branches.enter_context(lang.otherwise())
            exchange(others)
        return total

    def _place(self) -> tuple[Index, Index]:
        tile, share = idx2crd(lang.cluster_rank(), self._ranks.shape)
        return tile, share
