"""How long the Hopper GEMM takes. The form follows the hardware, and the constants are fitted to an H100 SXM."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emit.kernels.gemm.fitted import Column, slowest
from emit.kernels.gemm.hopper.config import BAND, TILE_K_BYTES


class Launches(NamedTuple):
    """Candidate launches, one in each place of the columns. A and B, and rows and columns, are those after any swap."""

    tile_m: Column
    tile_n: Column
    warpgroups: Column
    cluster_m: Column
    cluster_n: Column
    depth: Column
    stages: Column
    spare_registers: Column  # of a consumer's thread, to hold results in
    splits: Column
    cluster_k: Column
    transposed: Column  # whether the result is contiguous along its rows
    rows: Column
    columns: Column
    a_line: Column  # bytes in each row of A's box
    b_line: Column
    a_alignment: Column  # of those rows, up to their length
    b_alignment: Column
    k_rows: Column  # of 128 bytes
    batches: Column
    terms: Column
    products: Column  # for each row of 128 bytes, in units of one plain product's
    promoted: Column
    input_bytes: Column
    result_itemsize: Column
    resident: Column  # blocks
    sms: Column

    def take(self, places: np.ndarray) -> Launches:
        return Launches(*(column[places] for column in self))

    @property
    def blocks(self) -> Column:
        """How many tiles of work there are, counting those that only complete a cluster."""
        along_m = np.ceil(self.rows / (self.tile_m * self.cluster_m)) * self.cluster_m
        along_n = np.ceil(self.columns / (self.tile_n * self.cluster_n)) * self.cluster_n
        return along_m * along_n * self.batches * self.splits * self.cluster_k

    @property
    def cluster(self) -> Column:
        """How many blocks each has."""
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def sent_bytes(self) -> Column:
        """Of sums, that each block sends to the others of its cluster, and receives in its stages."""
        return 4 * self.tile_m * self.tile_n * (1 - 1 / self.cluster_k)


class Constants(NamedTuple):
    """What is fitted. A step is one row of 128 bytes along K, and a line is one row of a box."""

    launch_us: float
    cluster_us: float  # more, to launch clusters
    tile_us: float  # between one tile of a block and its next
    unheld_bytes_per_us: float  # of results that find no spare registers, and so keep the next tile waiting
    thin_wave_relief: float  # how much of its idle share a last wave gains in speed

    product_ns: float  # for 32 sums in a step
    promotion_ns: float  # for 32 sums that are added outside the tensor cores
    shared_ns: float  # for 128 bytes read from shared memory, or written to it
    barrier_ns: float  # for a stage
    step_sharpness: float

    arrival_ns: float  # for 128 bytes that reach an SM
    line_ns: float  # for a line that an SM asks for, when all are asking
    merged: float  # L2 divides a line's cost by this power of the number of neighbours that read it, in a single wave
    merged_later: float  # and in several, where blocks drift apart
    straddling_ns: float  # more, when lines straddle others of the cache
    part_sector_ns: float  # or even sectors
    overhang_ns: float  # for a line past the end, to the block that asks for it
    busy_overhang_ns: float  # and to the whole card
    l2_latency_ns: float
    dram_latency_ns: float  # more
    cluster_latency_ns: float  # more, for each doubling of the cluster
    held_stages: float  # which consumers are reading, so that no load is in flight to them

    dram_bytes_per_us: float
    refetched_bytes_per_us: float  # of inputs that a later wave fetches again
    written_share: float  # of the results, that compete with loads for DRAM
    dram_sharpness: float

    last_wave_bytes_per_us: float  # of results, which no product hides

    summing_us: float  # for the second kernel, when K is split
    summing_bytes_per_us: float
    sent_bytes_per_us: float  # from a block to the others, when a cluster divides K


def microseconds(x: Launches, c: Constants) -> Column:
    blocks = x.blocks
    waves, busy = np.ceil(blocks / x.resident), np.minimum(blocks, x.resident) / x.sms
    steps = np.ceil(x.k_rows / (x.splits * x.cluster_k * x.depth)) * x.depth * x.terms
    passes = waves - c.thin_wave_relief * (waves - np.maximum(1, blocks / x.resident))
    computing = passes * steps * _step_ns(x, c, waves, busy, steps) / 1000

    itemsize = np.where(x.splits == 1, x.result_itemsize, 4)
    tile_bytes = np.minimum(x.tile_m, x.rows) * np.minimum(x.tile_n, x.columns) * itemsize
    unheld_bytes = np.maximum(0, tile_bytes - 4 * 128 * x.warpgroups * x.spare_registers)
    computing += (waves - 1) * (c.tile_us + unheld_bytes / c.unheld_bytes_per_us)
    computing += _refetched_bytes(x, steps) / c.refetched_bytes_per_us

    result_bytes = x.rows * x.columns * x.batches * itemsize * x.splits
    streaming = (x.input_bytes + c.written_share * result_bytes * (waves - 1) / waves) / c.dram_bytes_per_us

    ending = result_bytes / waves / c.last_wave_bytes_per_us
    ending += (x.splits > 1) * (c.summing_us + result_bytes / c.summing_bytes_per_us)
    ending += x.sent_bytes / c.sent_bytes_per_us

    starting = c.launch_us + c.cluster_us * (x.cluster > 1)
    total: Column = starting + slowest(c.dram_sharpness, computing, streaming) + ending
    return total


def traits(x: Launches, us: Column) -> dict[str, Column]:
    """What the corrections to `microseconds` may depend on."""
    tiles_m, tiles_n, waves = np.ceil(x.rows / x.tile_m), np.ceil(x.columns / x.tile_n), x.blocks / x.resident
    k_rows, asked = x.k_rows / x.splits / x.cluster_k, x.tile_m / x.cluster_n + x.tile_n / x.cluster_m
    own = ("tile_m", "tile_n", "warpgroups", "cluster_m", "cluster_n", "depth", "stages", "splits", "transposed")
    return {name: getattr(x, name) for name in (*own, "cluster_k", "cluster", "promoted", "b_line", "input_bytes")} | {
        "us": us,
        "tiles_m": tiles_m,
        "tiles_n": tiles_n,
        "readers": np.where(x.cluster_m >= x.cluster_n, tiles_n, tiles_m),
        "waves": waves,
        "waves filled": waves / np.ceil(waves),
        "k_rows": k_rows,
        "rows over": -x.rows % x.tile_m,
        "columns over": -x.columns % x.tile_n,
        "rows over, a tile": -x.rows % x.tile_m / tiles_m,
        "columns over, a tile": -x.columns % x.tile_n / tiles_n,
        "idle tiles": -tiles_m % x.cluster_m + -tiles_n % x.cluster_n,
        "loads in turns": np.sign(x.tile_n % (8 * x.cluster_m)),
        "shared rows": x.stages * x.depth * (x.tile_m + x.tile_n),
        "alignment": np.minimum(x.a_alignment, x.b_alignment),
        "memory's pace": x.input_bytes / us,
        "L2's pace": x.blocks * k_rows * asked / us,
        "tensor cores' pace": x.rows * x.columns * x.k_rows * x.batches / us,
    }


def _refetched_bytes(x: Launches, steps: Column) -> Column:
    """What the waves read beyond the inputs themselves. Each covers a stretch of a band of clusters."""
    rows, columns = x.tile_m * x.cluster_m, x.tile_n * x.cluster_n
    by_columns = x.cluster_m >= x.cluster_n
    across, along = np.where(by_columns, columns, rows), np.where(by_columns, rows, columns)
    wide, long = np.where(by_columns, x.columns, x.rows), np.where(by_columns, x.rows, x.columns)
    area = x.resident * x.tile_m * x.tile_n
    length = np.clip(area / np.minimum(BAND * across, wide), np.minimum(along, long), long)
    read = x.blocks / x.resident * (length + np.minimum(area / length, wide)) * steps * TILE_K_BYTES
    extra: Column = np.maximum(0, read - x.input_bytes) * (x.blocks > x.resident)
    return extra


def _step_ns(x: Launches, c: Constants, waves: Column, busy: Column, steps: Column) -> Column:
    """The slowest of the things that overlap in a step."""
    loading, overhanging = np.zeros_like(waves), np.zeros_like(waves)
    # How many neighbouring clusters read the same tile of an operand that is not multicast.
    most = np.where(x.cluster_m * x.cluster_n == 1, BAND / 2, BAND)
    a_readers = np.where(x.cluster_n == 1, np.minimum(most, np.ceil(x.columns / x.tile_n)), 1)
    b_readers = np.where(x.cluster_m == 1, np.minimum(most, np.ceil(x.rows / x.tile_m)), 1)
    for extent, tile, sharers, readers, line, alignment in (
        (x.rows, x.tile_m, x.cluster_n, a_readers, x.a_line, x.a_alignment),
        (x.columns, x.tile_n, x.cluster_m, b_readers, x.b_line, x.b_alignment),
    ):
        lines, overhang = tile * TILE_K_BYTES / line / sharers, -extent % tile
        straddling = np.where(alignment == line, 0, np.where(alignment >= 32, c.straddling_ns, c.part_sector_ns))
        unmerged = readers ** -np.where(waves == 1, c.merged, c.merged_later)
        loading = loading + lines * (c.line_ns * unmerged + straddling) * busy
        loading = loading + c.overhang_ns * np.minimum(overhang, tile / sharers) / waves
        overhanging = overhanging + c.busy_overhang_ns * busy * overhang / np.ceil(extent / tile) / sharers

    sums, doublings = x.tile_m * x.tile_n / 32, np.log2(x.cluster_m * x.cluster_n)
    tensor_cores = x.products * sums * c.product_ns
    tensor_cores += x.promoted * sums * c.promotion_ns / x.warpgroups / x.depth
    shared_memory = c.shared_ns * (x.products * x.tile_m * (1 + x.tile_n / 64) + x.tile_m + x.tile_n)

    asked_bytes = x.blocks * steps * (x.tile_m / x.cluster_n + x.tile_n / x.cluster_m) * TILE_K_BYTES
    latency = c.l2_latency_ns + c.dram_latency_ns * np.minimum(1, x.input_bytes / asked_bytes) * busy
    waiting = (latency + c.cluster_latency_ns * doublings) / np.maximum(0.5, x.stages - c.held_stages) / x.depth
    arriving = loading + c.arrival_ns * (x.tile_m + x.tile_n)
    return slowest(
        c.step_sharpness, tensor_cores, shared_memory, arriving, overhanging, waiting, c.barrier_ns / x.depth
    )
