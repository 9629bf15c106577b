"""Turns a problem and a configuration into a launch of the Hopper GEMM."""

from __future__ import annotations

from dataclasses import replace
from typing import TypedDict

from emit import dtypes
from emit.kernels.gemm.hopper import tf32x3
from emit.kernels.gemm.hopper.config import BAND, TILE_K_BYTES, HopperConfig
from emit.kernels.gemm.hopper.kernel import hopper_gemm
from emit.kernels.gemm.problem import Problem
from emit.ops import MAX_CLUSTER, MAX_INDEX32, Builder, Target
from emit.parts import BlockSwizzle, Multiply, PromotedMultiply, TileSchedule, for_tma
from pycute import ceil_div

# The multiply step for each type of input, and each `math`, that wgmma serves.
MULTIPLIES: dict[tuple[dtypes.DType, str | None], type[Multiply]] = {
    **{(dtype, None): Multiply for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.int8, dtypes.uint8)},
    **{(dtype, None): PromotedMultiply for dtype in dtypes.FLOAT8S},
    (dtypes.float32, "tf32"): Multiply,
    (dtypes.float32, "tf32x3"): tf32x3.ThreeProducts,
}
_MOST_SHARED_JOBS = 2**12  # where clusters divide K, and so each can take only one


class Keywords(TypedDict):
    grid: int
    block: int
    cluster: int
    config: HopperConfig
    multiply: type[Multiply]
    holding: int


def serves(problem: Problem, target: Target) -> bool:
    """Whether wgmma can multiply these types, and TMA's 32-bit coordinates reach every element."""
    return (
        (problem.a.dtype, problem.math) in MULTIPLIES
        and target.supports("sm_90a")
        and max(problem.sizes) <= MAX_INDEX32
    )


def require(problem: Problem, target: Target) -> None:
    if not serves(problem, target):
        raise ValueError(
            f'the TMA mainloop needs sm_90a and 8- or 16-bit inputs, or float32 with math="tf32"; '
            f"this is {problem.a.dtype} on {target}"
        )


def prepare(builder: Builder, problem: Problem) -> Problem:
    """The same product, on operands that TMA can read."""
    repack = tf32x3.split if problem.math == "tf32x3" else for_tma
    return problem.map_operands(lambda operand: repack(builder, operand))


def fitted_to(problem: Problem, config: HopperConfig) -> HopperConfig:
    """With K in no more parts than it has steps, and divided within clusters only if those are few."""
    m, n, k, batches = (problem.transposed() if config.swap else problem).sizes
    steps = int(ceil_div(k * problem.a.itemsize, config.depth * TILE_K_BYTES))
    jobs = TileSchedule.of((m, n, batches), config.tile, config.cluster).job_count * min(config.splits, steps)
    cluster_k = config.cluster_k if config.cluster_k <= steps and jobs <= _MOST_SHARED_JOBS else 1
    return replace(config, splits=min(config.splits, steps // cluster_k), cluster_k=cluster_k)


def check(config: HopperConfig, problem: Problem, builder: Builder) -> None:
    """Refuse a configuration that cannot be built, with the reason."""
    (rows, columns), groups, multiply = config.tile, config.warpgroups, MULTIPLIES[problem.a.dtype, problem.math]
    if groups not in (1, 2, 3) or rows < 1 or rows % (64 * groups):
        raise ValueError(f"{groups} warpgroups (1 to 3) of 64 rows each do not divide a {rows}-row block tile")
    if columns not in range(8, 257, 8) or (problem.a.dtype.kind in "iu" and columns > 24 and columns % 16):
        raise ValueError(f"wgmma has no {problem.a.dtype} instruction with {columns} columns")
    if config.free_registers < multiply.registers(columns, config.depth) - 16:
        raise ValueError(f"the {config.sums} sums of each thread of a {rows}x{columns} tile do not fit its registers")
    if config.blocks > MAX_CLUSTER or any(size not in (1, 2, 4) for size in config.cluster):
        given = f"{config.cluster} with cluster_k={config.cluster_k}" if config.cluster_k > 1 else config.cluster
        raise ValueError(f"a cluster is 1, 2 or 4 blocks along each mode and at most 8 in all, not {given}")
    if config.cluster_k < 1 or columns % (8 * config.cluster_k):
        raise ValueError(f"cluster_k={config.cluster_k} must divide the tile's {columns} columns into multiples of 8")
    if config.splits < 1 or config.slots < 0:
        raise ValueError(f"splits must be positive and slots at least 0, not {config.splits} and {config.slots}")
    if config.depth not in depths(multiply):
        allowed = " or ".join(map(str, depths(multiply)))
        raise ValueError(f"a stage's depth is {allowed} for this product of {problem.a.dtype}, not {config.depth}")
    most = config.most_stages(builder.target.shared_bytes)
    if not 2 <= (most if config.stages is None else config.stages) <= most:
        raise ValueError(f"a {rows}x{columns} tile can have 2 or more stages, and {most} fit; not {config.stages}")
    sent, room = 4 * rows * (columns - columns // config.cluster_k), (config.stages or most) * config.stage_bytes
    if sent > room:
        raise ValueError(
            f"with cluster_k={config.cluster_k}, {sent} bytes of sums land in stages that have only {room}"
        )


def depths(multiply: type[Multiply]) -> tuple[int, ...]:
    """Split floats need a row of 128 bytes for each half."""
    return (2,) if multiply is tf32x3.ThreeProducts else (1, 2)


def launch(builder: Builder, problem: Problem, config: HopperConfig) -> None:
    """If K is split, the problem's result has a batch for each split."""
    problem = problem.transposed() if config.swap else problem
    a, b, signs = zip(*problem.terms, strict=True)
    schedule, keywords = launch_of(builder, problem.d.shape, config, MULTIPLIES[problem.a.dtype, problem.math])
    builder.launch(hopper_gemm, a, b, problem.d, problem.epilogue, schedule, signs=signs, **keywords)


def launch_of(
    builder: Builder, shape: tuple[int, ...], config: HopperConfig, multiply: type[Multiply]
) -> tuple[TileSchedule, Keywords]:
    """The schedule for a result of this shape, and the keywords that launch a kernel around `mainloop`."""
    schedule = TileSchedule.of(shape, config.tile, config.cluster, config.splits)
    stages = config.stages or config.most_stages(builder.target.shared_bytes)
    clusters = min(int(schedule.job_count), max(1, builder.resident_clusters(config.blocks)))
    one_wave = int(schedule.job_count) <= clusters
    clusters = int(schedule.job_count) if config.cluster_k > 1 else clusters
    order = config.block_order or _order(config.cluster, one_wave)
    return schedule, Keywords(
        grid=clusters * config.blocks,
        block=config.threads,
        cluster=config.blocks,
        # What the kernel does not depend on is left out, so that it is compiled once.
        config=replace(config, stages=stages, splits=1, swap=False, block_order=order),
        multiply=multiply,
        holding=0 if clusters == schedule.job_count or multiply.registers(config.tile[1]) else config.free_registers,
    )


def _order(cluster: tuple[int, int], one_wave: bool) -> BlockSwizzle:
    """Consecutive clusters read the same tile of the operand that they do not multicast.

    They tend to land in the same group of SMs, and L2 merges a group's reads of one line. With several waves, they
    keep to bands, so that the tiles of a wave have few operands to fetch from memory.
    """
    along, across = ("column", "row") if cluster[0] >= cluster[1] else ("row", "column")
    if not one_wave:
        return BlockSwizzle(along, BAND)
    return BlockSwizzle(along, BAND // 2) if cluster == (1, 1) else BlockSwizzle(across)
