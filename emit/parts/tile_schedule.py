"""Which tiles of a result each persistent block takes."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from emit import lang
from emit.lang import Condition, Index
from emit.parts.block_order import BlockSwizzle
from emit.parts.loaders import Cluster, check_cluster
from pycute import ceil_div, idx2crd

MOST_JOBS = 2**30
MOST_STEPS = 2**27  # of a sum that is split


class Job(NamedTuple):
    """One block's tile, and the steps along K that it sums."""

    m: Index
    n: Index
    result: Index  # the batch of the result, which counts splits too
    batch: Index
    first: Index  # step
    steps: Index
    is_first: Condition = True  # of this block's jobs


class TileSchedule(NamedTuple):
    """Deals a result's tiles to clusters in turn. Make one with `TileSchedule.of`, and pass it to the kernel.

    Its numbers are passed at run time, so one kernel serves every size.
    """

    tiles_m: Index  # a whole cluster's
    tiles_n: Index
    total: Index | None  # of jobs in all batches and splits; None for one batch and one split, which spares a division
    splits: Index | None

    @staticmethod
    def of(shape: tuple[int, ...], tile: tuple[int, int], cluster: Cluster = (1, 1), splits: int = 1) -> TileSchedule:
        """For a result of shape (M, N) or (M, N, batches).

        If K is split, each split is a batch of that result, as in `split_sums`, and must get at least one step.
        """
        if splits < 1 or (shape[2] if len(shape) > 2 else 1) % splits:
            raise ValueError(f"each split is a batch of the result, so {splits} splits do not suit a shape of {shape}")
        tiles_m, tiles_n = (ceil_div(shape[mode], tile[mode] * cluster[mode]) for mode in (0, 1))
        batches = shape[2] if len(shape) > 2 else 1
        if (total := tiles_m * tiles_n * batches) > MOST_JOBS:
            raise ValueError(f"{total} tiles are past the limit of {MOST_JOBS}")
        return TileSchedule(tiles_m, tiles_n, total if batches > 1 else None, splits if splits > 1 else None)

    @property
    def job_count(self) -> Index:
        """How many jobs there are for clusters to take."""
        return self.tiles_m * self.tiles_n if self.total is None else self.total

    def jobs(self, steps: Index, order: BlockSwizzle, cluster: Cluster = (1, 1)) -> Iterator[Job]:
        """A run-time loop over this block's jobs, where a whole sum takes `steps` steps.

        Every block of a cluster makes the same number of passes, so a tile may lie wholly outside the result. If
        `cluster` has a third mode, the blocks along it divide each job's steps, and each must get at least one.
        They are given the same tile, so the kernel must add up their sums before it stores them.
        """
        blocks = prod(cluster)
        clusters = lang.let(lang.grid_dim.x // blocks, hi=2**16)
        for number in lang.loop(lang.block_idx.x // blocks, lang.let(self.job_count, hi=MOST_JOBS), clusters):
            yield self.job(number, steps, order, cluster)._replace(is_first=number < clusters)

    def job(self, number: Index, steps: Index, order: BlockSwizzle, cluster: Cluster = (1, 1)) -> Job:
        """This block's part of one job, as for a kernel that launches a cluster for each."""
        check_cluster(cluster)
        shares = prod(cluster[2:])
        rank_m, rank_n, rank_k = idx2crd(lang.cluster_rank(), (*cluster[:2], shares))
        tiles_m, tiles_n = lang.let(self.tiles_m, 1), lang.let(self.tiles_n, 1)
        tiles = lang.let(tiles_m * tiles_n, hi=MOST_JOBS)
        result, index = (0, number) if self.total is None else (number // tiles, number % tiles)
        m, n = order.tile(index, tiles_m, tiles_n)
        m, n = m * cluster[0] + rank_m, n * cluster[1] + rank_n
        if self.splits is None and shares == 1:
            return Job(m, n, result, result, 0, steps)
        splits = 1 if self.splits is None else lang.let(self.splits, 1, 2**25)
        batch, split = result // splits, result % splits
        if shares > 1:
            splits, split = splits * shares, split * shares + rank_k
        share, longer = steps // splits, steps % splits
        first = lang.let(split * share + lang.minimum(split, longer), 0, MOST_STEPS)
        return Job(m, n, result, batch, first, lang.let(share + lang.where(split < longer, 1, 0), 1, MOST_STEPS))
