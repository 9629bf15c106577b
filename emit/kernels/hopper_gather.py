"""Adds up a tile whose K was divided among the blocks of a cluster, through their shared memory."""

from __future__ import annotations

from math import prod

from emit import lang
from emit.kernels.hopper_config import HopperConfig
from emit.lang import Tensor
from pycute import Layout
from pycute.expr import Int, Predicate


def gather(acc: Tensor, stages: Tensor, config: HopperConfig, warp: Int) -> Predicate | bool:
    """Each warp's sums go to one of the blocks, which adds them in a fixed order. Gives whether that is this block.

    They pass through the stages, so a block takes only one tile. Every thread of the cluster meets twice.
    """
    blocks, plane = config.cluster_k, prod(config.cluster)
    rank_k, rank_in_plane = divmod(lang.cluster_rank(), plane)
    owner = warp % blocks
    # Lanes lie side by side, 16 bytes each: ((value, vector), lane, sender, warp).
    shape = ((4, acc.numel // 4), 32, blocks - 1, 4 * config.warpgroups // blocks)
    inbox = lang.shared(
        acc.dtype, Layout(shape, ((1, 128), 4, 32 * acc.numel, 32 * acc.numel * shape[2])), reuse=stages
    )
    lang.cluster_sync()
    with lang.when(owner != rank_k):
        sender = lang.let((rank_k + blocks - 1 - owner) % blocks, hi=blocks - 2) if blocks > 2 else 0
        lang.cluster_store(acc, inbox[None, lang.lane_idx(), sender, warp // blocks], rank_in_plane + plane * owner)
    lang.cluster_sync()
    with lang.when(owner == rank_k):
        for other in lang.loop(blocks - 1, unroll=1):
            received = lang.fragment_like(acc)
            lang.copy(inbox[None, lang.lane_idx(), other, warp // blocks], received)
            acc += received
    return owner == rank_k


def attend() -> None:
    """What the threads with no sums do meanwhile."""
    lang.syncwarp()
    lang.cluster_sync()
    lang.cluster_arrive(relaxed=True)
