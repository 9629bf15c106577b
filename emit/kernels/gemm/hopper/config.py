"""The choices that make one Hopper GEMM, and the resources that follow from them."""

from __future__ import annotations

from dataclasses import dataclass

from emit.parts import BlockSwizzle, Roles, TileStore

TILE_K_BYTES = 128  # one row of the widest swizzle
HALF_SHARED_BYTES = 113 * 1024  # leaves an SM room for a block of the next kernel, and the 1 KiB that each costs
BAND = 8  # clusters across the bands that several waves keep to
SPARE_REGISTERS = 48  # what a consumer needs beside its sums and the results that it holds

# By the number of consumer warpgroups: the most sums that a thread can have without the producer's registers.
_MODEST_SUMS = {1: 256, 2: 48, 3: 32}


@dataclass(frozen=True)
class HopperConfig:
    """A `config` for `emit.gemm`: one form of its Hopper kernel. Pairs are along M and N, after any `swap`."""

    tile: tuple[int, int]
    warpgroups: int = 2  # consumers, which divide the tile's rows
    cluster: tuple[int, int] = (1, 1)  # blocks that share their loads by multicast
    stages: int | None = None  # None for as many as fit
    depth: int = 1  # rows of 128 bytes along K in a stage; with 2, a small tile spends less on barriers
    splits: int = 1  # of K, among blocks whose sums a second kernel adds in order
    swap: bool = False  # compute the transpose, since a tile's rows come in 64s and its columns in 8s
    slots: int = 2  # a warp's staging buffers for results; with none it stores straight from registers
    block_order: BlockSwizzle | None = None
    cluster_k: int = 1  # blocks of a cluster that divide K, and add their sums through shared memory

    @property
    def blocks(self) -> int:
        """In a cluster."""
        return self.cluster[0] * self.cluster[1] * self.cluster_k

    @property
    def roles(self) -> Roles:
        """The consumers, and a producer: a whole warpgroup where they need its registers, and otherwise a warp."""
        return Roles(self.warpgroups, 4 if self.sums > _MODEST_SUMS.get(self.warpgroups, 0) else 1)

    @property
    def threads(self) -> int:
        """In a block."""
        return self.roles.threads

    @property
    def sums(self) -> int:
        """How many each consumer thread has."""
        return self.tile[0] * self.tile[1] // (128 * self.warpgroups)

    @property
    def free_registers(self) -> int:
        """Those of a consumer's thread that are left for promoted sums, held results and the epilogue's operands."""
        return self.roles.registers - SPARE_REGISTERS - self.sums

    @property
    def stage_bytes(self) -> int:
        """The shared memory that each stage takes."""
        return sum(self.tile) * self.depth * TILE_K_BYTES

    def most_stages(self, shared_bytes: int) -> int:
        """How many stages fit in so much shared memory."""
        barriers = 16
        return min(32, (shared_bytes - TileStore.nbytes(self.warpgroups, self.slots)) // (self.stage_bytes + barriers))
