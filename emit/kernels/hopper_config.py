"""The choices that make one Hopper GEMM, and the resources that follow from them."""

from __future__ import annotations

from dataclasses import dataclass

from emit.kernels.block_order import BlockSwizzle

TILE_K_BYTES = 128  # one row of the widest swizzle
SLOT_BYTES = 2048  # a warp stages its results 16 rows of 128 bytes at a time
SPARE_REGISTERS = 40  # what a consumer needs beside its sums and the results that it holds

# By the number of consumer warpgroups: registers for each thread of the producer, and of a consumer.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class HopperConfig:
    """A configuration of the warp-specialised kernel. Pairs are along M and N."""

    tile: tuple[int, int]
    warpgroups: int = 2  # consumers, which divide the tile's rows
    cluster: tuple[int, int] = (1, 1)  # blocks that share their loads by multicast
    stages: int | None = None  # None for as many as fit
    splits: int = 1  # of K, among blocks whose sums a second kernel adds in order
    swap: bool = False  # compute the transpose, so that the tile's narrow side lies along M
    slots: int = 2  # a warp's staging buffers for results; with none it stores straight from registers
    overlap: bool = True  # hold a tile's results in registers, and store them while multiplying the next
    block_order: BlockSwizzle | None = None

    @property
    def threads(self) -> int:
        # Registers pass only between whole warpgroups, and a lone consumer needs none of the producer's.
        return 128 * self.warpgroups + (128 if self.warpgroups > 1 else 32)

    @property
    def sums(self) -> int:
        """How many each consumer thread has."""
        return self.tile[0] * self.tile[1] // (128 * self.warpgroups)

    @property
    def free_registers(self) -> int:
        return REGISTERS[self.warpgroups][1] - SPARE_REGISTERS - self.sums

    @property
    def stage_bytes(self) -> int:
        return sum(self.tile) * TILE_K_BYTES

    def most_stages(self, shared_bytes: int) -> int:
        barriers = 16
        return (shared_bytes - 4 * self.warpgroups * self.slots * SLOT_BYTES) // (self.stage_bytes + barriers)
