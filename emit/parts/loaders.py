"""Loaders bring tiles of an operand into a ring's stages."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from math import gcd, prod
from typing import Protocol

import pycute
from emit import dtypes, lang
from emit.dtypes import DType
from emit.lang import Index, MBarrier, Tensor
from pycute import ComposedLayout, Layout, gmma_atom, idx2crd, local_tile, provable, size, tile_to_shape

Place = tuple[Index, ...]  # a tile's number along the operand's first two modes, and then a coordinate in each other
Cluster = tuple[int, int] | tuple[int, int, int]  # blocks along M and N, and perhaps along K


class Loader(Protocol):
    """What a `Ring` asks of whatever fills one operand's stages."""

    @property
    def dtype(self) -> DType: ...

    @property
    def sharers(self) -> int:
        """How many blocks of the cluster, this one included, load each tile together."""

    def receivers(self) -> Index:
        """A mask with a bit for each of those blocks."""

    def layout(self, stages: int) -> Layout | ComposedLayout:
        """Of all the stages in shared memory: a tile's two modes, and then the stage."""

    def load(self, place: Place, stage: Tensor, full: MBarrier) -> None:
        """Start to fill a stage. Between them, the sharers must credit `full` with all of its bytes."""


def check_places(places: Sequence[Place], loaders: int) -> None:
    if len(places) != loaders or not all(isinstance(place, tuple | list) for place in places):
        raise lang.TraceError(f"load takes a place, such as (m, k), for each of {loaders} loaders; not {places}")


def check_cluster(cluster: Cluster) -> None:
    if (blocks := prod(cluster)) not in (1, lang.cluster_blocks()):
        raise lang.TraceError(
            f"a cluster of {cluster} needs a launch with cluster={blocks}, not {lang.cluster_blocks()}"
        )


def tile_bytes(tile: Tensor) -> int:
    return int(size(tile)) * dtypes.bits(tile.dtype) // 8


class TmaLoader:
    """Loads tiles of the first two modes of a global tensor by TMA, swizzled as wgmma reads them.

    What overhangs the tensor arrives as zeros, and float32 is rounded to tf32. In a `cluster` of blocks along (M, N),
    the blocks that differ only along the mode `shared_along` need the same tile, and each loads a part of it for all.
    A third mode of `cluster` counts blocks that divide K, and so share nothing.
    """

    def __init__(
        self, operand: Tensor, tile: tuple[int, int], cluster: Cluster = (1, 1), shared_along: int = 0
    ) -> None:
        check_cluster(cluster)
        self.dtype, self.sharers = operand.dtype, cluster[shared_along]
        self._tile, self._cluster, self._mode = tile, Layout(cluster), shared_along
        self._source = lang.tma_tensor(operand, tf32=operand.dtype == dtypes.float32)
        self._contiguous = 1 if provable(operand.layout.stride[1] == 1) else 0
        # A part must be whole swizzles. Where it cannot be, the sharers take turns to load whole tiles.
        self._turns = self.sharers > 1 and tile[1 - self._contiguous] % (8 * self.sharers) > 0

    def layout(self, stages: int) -> Layout | ComposedLayout:
        """Contiguous along the same mode as the operand, under the widest swizzle that fits."""
        bits = dtypes.bits(self.dtype)
        span = gcd(128, self._tile[self._contiguous] * bits // 8)
        atom = gmma_atom(("MN", "K")[self._contiguous] + (f"_SW{span}" if span > 16 else "_INTER"), bits)
        return tile_to_shape(atom, (*self._tile, stages), (0, 1, 2) if self._contiguous else (1, 0, 2))

    def receivers(self) -> Index:
        """A mask with a bit for each block that shares this one's tiles."""
        along, modes = self._cluster[self._mode], range(pycute.rank(self._cluster))
        first: Index = sum(self._cluster[mode](self._rank(mode)) for mode in modes if mode != self._mode)
        return sum(1 << int(along(i)) for i in range(self.sharers)) << first

    def load(self, place: Place, stage: Tensor, full: MBarrier) -> None:
        """Start to load this block's part of a tile."""
        with self._turn(place):
            lang.tma_load(*self._part(place, stage), full, multicast=self.receivers() if self.sharers > 1 else None)

    def prefetch(self, place: Place, stage: Tensor) -> None:
        """Bring into L2 what `load` would read."""
        with self._turn(place):
            lang.tma_prefetch(*self._part(place, stage))

    def _turn(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return lang.when(place[1] % self.sharers == self._rank(self._mode)) if self._turns else contextlib.nullcontext()

    def _rank(self, mode: int) -> Index:
        rank: Index = idx2crd(lang.cluster_rank(), self._cluster.shape)[mode]
        return rank

    def _part(self, place: Place, stage: Tensor) -> tuple[pycute.Tensor, Tensor]:
        """The sharers cut a tile across its strided mode, which keeps each row of a box whole."""
        tile = local_tile(self._source[None, None, *place[2:]], self._tile, place[:2])
        if self._turns:
            return tile, stage
        rows, depth, rank = size(stage, 0), size(stage, 1), self._rank(self._mode)
        cut = (
            ((rows // self.sharers, depth), (rank, 0))
            if self._contiguous
            else ((rows, depth // self.sharers), (0, rank))
        )
        return local_tile(tile, *cut), local_tile(stage, *cut)
