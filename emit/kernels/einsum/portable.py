"""Nested products for every architecture and type, on the portable GEMM's mainloops. Each block makes one tile."""

from __future__ import annotations

import functools
from dataclasses import replace

from emit import lang
from emit.kernels.einsum.direct import kernel_epilogue
from emit.kernels.einsum.product import NestedProduct, Operand
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.portable import choice, plan
from emit.kernels.gemm.portable.complex_epilogue import ComplexEpilogue
from emit.kernels.gemm.portable.derivation import Derivation
from emit.kernels.gemm.portable.kernel import multiply_and_store
from emit.kernels.gemm.portable.mainloops import Planes, Product
from emit.ops import Builder, kernel
from emit.parts import Epilogue, Nest, TileSchedule


@kernel
def contraction(
    A: Operand,
    B: Operand,
    D: Planes,
    epilogue: Epilogue | ComplexEpilogue,
    schedule: TileSchedule,
    *,
    design: Derivation,
) -> None:
    """D[m..., n..., l...] = epilogue(sum over k... of A[m..., k..., l...] * B[n..., k..., l...])."""
    core, nest = design.core, Nest(A.nest.rows, B.nest.rows)
    job = schedule.job(lang.block_idx.x, A.sizes()[1] // core.tile[2], core.block_order)
    m, n, result, batch = (lang.let(index, 0, 2**30) for index in job[:4])
    product = Product(design, A.matrices(), B.matrices(), job._replace(m=m, n=n, batch=batch), near=False)
    for stream, operand in zip(product.streams, (A, B), strict=True):
        stream.mask_by(operand.masks())
    multiply_and_store(product, D, epilogue, functools.partial(nest.tile_at, nest.place(D[0].shape, (m, n, result))))


def plan_portable(builder: Builder, product: NestedProduct) -> MmaCore:
    plain = product.plain()
    work = choice.Work(plan.planes(plain.a), plan.planes(plain.b), plan.planes(plain.d), plain.math)
    # Threads cut a box evenly only if they come in powers of two.
    core = builder.choose(lambda: (x for x in choice.candidates(work, builder) if not any(n & (n - 1) for n in x.tile)))
    a, b, nest = product.tiled(core.tile)
    core = replace(core, splits=min(core.splits, int(b.nest.sizes(product.problem.b.shape)[1]) // core.tile[2]))
    design = plan.design_for(builder, product.problem, core)

    def launch(part: NestedProduct) -> None:
        d = part.problem.d
        schedule = TileSchedule.of(tuple(map(int, nest.sizes(d.shape))), core.tile[:2], splits=core.splits)
        builder.launch(
            contraction,
            a,
            b,
            plan.planes(d),
            kernel_epilogue(part.problem.epilogue, part.problem.factors, d),
            schedule,
            grid=int(schedule.job_count),
            block=design.mma.threads,
            design=replace(design, core=replace(core, splits=1)),
        )

    product.in_splits(builder, core.splits, plan.partial_type(product.problem, design), launch)
    return core
