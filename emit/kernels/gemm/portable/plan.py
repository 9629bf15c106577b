"""Turns a problem and an MmaCore into a launch of the portable GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emit import dtypes
from emit.dtypes import DType
from emit.kernels.gemm.core_choices import CoreChoices
from emit.kernels.gemm.portable.complex_epilogue import ComplexEpilogue
from emit.kernels.gemm.portable.derivation import Derivation, derive
from emit.kernels.gemm.portable.kernel import gemm
from emit.kernels.gemm.portable.mainloops import is_near
from emit.kernels.gemm.portable.staging import Source
from emit.kernels.gemm.problem import Problem
from emit.ops import REGISTER_FILE, Builder, View
from emit.parts import Epilogue, TileSchedule, for_tma, split_sums

WORTH_REPACKING = 512  # how many products each element of an operand must enter


def planes(x: View) -> tuple[View, ...]:
    """Interleaved complex numbers are two planes with a stride of 2."""
    return (x.real, x.imag) if x.dtype.kind == "c" else (x,)


def repacked(builder: Builder, operand: View, uses: int) -> View:
    """cp.async and ldmatrix want of narrow operands what TMA and wgmma want."""
    return for_tma(builder, operand) if operand.itemsize <= 2 and uses >= WORTH_REPACKING else operand


def design_for(builder: Builder, problem: Problem, core: CoreChoices) -> Derivation:
    if core.complex not in (None, "interleaved" if problem.a.dtype.kind == "c" else None):
        raise ValueError(f"the config is for {core.complex} complex numbers, but the inputs are {problem.a.dtype}")
    a, b = planes(problem.a), planes(problem.b)
    return derive(core, Source.of(a), Source.of(b), len(a), builder.target, problem.math)


def partial_type(problem: Problem, design: Derivation) -> DType:
    """The type of the sums that leave the kernel when K is split: the usual one, unless the result is wider."""
    exact = problem.d.dtype == design.sum_type == dtypes.float64 and problem.epilogue.function is None
    return dtypes.float64 if exact else problem.sum_type


def launch(builder: Builder, problem: Problem, design: Derivation) -> None:
    """A product of real or of interleaved complex numbers."""
    a, b, d = map(planes, (problem.a, problem.b, problem.d))
    if design.planes == 1:
        return _launch_planes(builder, a, b, d, problem.epilogue, design)
    epilogue = ComplexEpilogue(*problem.factors, [x for c in problem.epilogue.views for x in planes(c)])
    return launch_complex(builder, a, b, d, epilogue, design)


def launch_complex(
    builder: Builder,
    a: Sequence[View],
    b: Sequence[View],
    d: Sequence[View],
    epilogue: ComplexEpilogue,
    design: Derivation,
) -> None:
    """A product of two planes each. If K is split, this adds the sums up too, since the epilogue needs both planes."""
    if design.core.splits == 1:
        return _launch_planes(builder, a, b, d, epilogue, design)
    wide = dtypes.float64 if design.sum_type == dtypes.float64 else dtypes.float32
    with split_sums(builder, tuple(d), epilogue, design.core.splits, wide) as partials:
        return _launch_planes(builder, a, b, partials, ComplexEpilogue(None, None, []), design)


def _launch_planes(
    builder: Builder,
    a: Sequence[View],
    b: Sequence[View],
    d: Sequence[View],
    epilogue: Epilogue | ComplexEpilogue,
    design: Derivation,
) -> None:
    """A product of one plane each, or of two. If K is split, the result has a batch for each split."""
    core, threads = design.core, design.mma.threads
    schedule = TileSchedule.of(d[0].shape, core.tile[:2], splits=core.splits)
    # Left alone, the compiler takes more registers than it needs, and a second block no longer fits.
    two_fit = 2 * threads * design.registers <= REGISTER_FILE and 2 * design.shared_bytes < builder.target.shared_bytes
    builder.launch(
        gemm,
        *(tuple(x) for x in (a, b, d)),
        epilogue,
        schedule,
        grid=int(schedule.job_count),
        block=threads,
        min_blocks=1 + two_fit,
        design=replace(design, core=replace(core, splits=1)),  # so that it is compiled once
        near=all(is_near(x, core) for x in (*a, *b)),
    )
