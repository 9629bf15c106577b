"""`emit.planar_complex_gemm`: complex matrices kept as a real and an imaginary plane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from emit import dtypes, ops
from emit.kernels.gemm.extras import as_factor
from emit.kernels.gemm.families import plan_problem
from emit.kernels.gemm.hopper import plan as hopper
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.operands import (
    arrange,
    broadcast_to_result,
    checked_math,
    checked_sum_type,
    result_shape,
    result_type,
)
from emit.kernels.gemm.portable import plan as portable
from emit.kernels.gemm.portable.choice import Work, choose
from emit.kernels.gemm.portable.complex_epilogue import ComplexEpilogue
from emit.kernels.gemm.portable.derivation import derive
from emit.kernels.gemm.portable.staging import Source
from emit.kernels.gemm.problem import Problem, Term
from emit.ops import Builder, Plan, Scalar, View
from emit.parts import Epilogue, for_tma, plan_copy
from pycute import ceil_div

_Choices: TypeAlias = tuple[object, str | None, MmaCore | None]  # out_dtype, math and config


def planar_complex_gemm(
    a: object,
    b: object,
    c: object = None,
    *,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    alpha: object = 1,
    beta: object = 1,
    out: object = None,
    out_dtype: object = None,
    math: str | None = None,
    config: MmaCore | None = None,
    arch: str | None = None,
    stream: object = None,
    backend: str = "auto",
) -> Any:
    """`alpha * (a @ b) + beta * c` as `(real, imag)`, where `a`, `b`, `c` and `out` are each such a pair of arrays.

    `alpha` and `beta` may be complex. Conjugation does not transpose. All else is as in `gemm`.

    >>> import numpy as np
    >>> z = np.float16([[1]]), np.float16([[2]])
    >>> planar_complex_gemm(z, z, conjugate_b=True, alpha=1j, backend="sim")
    (array([[0.]], dtype=float16), array([[5.]], dtype=float16))
    """
    alpha, beta = as_factor("alpha", alpha), as_factor("beta", beta)
    if conjugate_a not in (True, False) or conjugate_b not in (True, False):
        raise TypeError(f"conjugate_a and conjugate_b are True or False, not {conjugate_a!r} and {conjugate_b!r}")
    arrays = [*_planes("a", a), *_planes("b", b)]
    arrays += (None, None) if c is None or beta == 0 else _planes("c", c)
    arrays += (None, None) if out is None else _planes("out", out)
    options = {
        "conjugate": (bool(conjugate_a), bool(conjugate_b)),
        "choices": (out_dtype, math, config),
        "real_factors": not alpha.imag and not beta.imag,
    }
    return ops.run(_plan, arrays, (alpha.real, alpha.imag, beta.real, beta.imag), options, stream, backend, arch)


def plan_planar_complex_gemm(
    a: object,
    b: object,
    c: object = None,
    *,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    alpha: object = 1,
    beta: object = 1,
    out: object = None,
    out_dtype: object = None,
    math: str | None = None,
    config: MmaCore | None = None,
    arch: str | None = None,
    stream: object = None,
    backend: str = "auto",
) -> Plan:
    """What `planar_complex_gemm` would run for these arguments."""
    return ops.plan(planar_complex_gemm, **locals())


def _planes(name: str, pair: object) -> Sequence[object]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or pair[0] is None or pair[1] is None:
        raise TypeError(f"{name} must be a pair of arrays, (real, imag); emit.gemm takes complex arrays")
    return pair


def _plan(
    builder: Builder,
    a_real: View,
    a_imag: View,
    b_real: View,
    b_imag: View,
    c_real: View | None,
    c_imag: View | None,
    out_real: View | None,
    out_imag: View | None,
    *,
    conjugate: tuple[bool, bool],
    choices: _Choices,
    real_factors: bool,
) -> tuple[View, ...]:
    out_dtype, math, config = choices
    a, b = [a_real, a_imag], [b_real, b_imag]
    c, out = ([x for x in pair if x is not None] for pair in ((c_real, c_imag), (out_real, out_imag)))
    dtype = result_type(a_real, out_real, out_dtype)
    _check(a, b, c, out, dtype, config)
    sum_type, math = checked_sum_type(a_real, b_real), checked_math(a_real, math)
    shape, restore = result_shape(a_real, b_real, out_real)
    addends = [broadcast_to_result("c", x, shape)[restore] for x in c]
    for source, plane in zip(c, out, strict=False):
        builder.allow_alias(source, plane)
    result = out or [builder.output(shape, dtype) for _ in range(2)]
    d = [x[restore] for x in result]
    if not d[0].size:
        return tuple(result)

    def operand(x: View, rows: int) -> View:
        if not x.shape[-1]:  # An empty sum is a sum of one zero.
            x = builder.scratch((1,), x.dtype, zero=True)
        return arrange(builder, x.broadcast_to(*d[0].shape[:-2], rows, x.shape[-1]))

    a = [operand(x, d[0].shape[-2]) for x in a]
    b = [operand(x.mT if x.ndim > 1 else x, d[0].shape[-1]) for x in b]
    staged = [x if x.try_reshape(-1, *x.shape[-2:]) else builder.scratch(x.shape, dtype) for x in d]
    alpha, beta = (tuple(Scalar(slot + part, sum_type) for part in (0, 1)) for slot in (0, 2))
    addends, planes = ([arrange(builder, x) for x in pair] for pair in (addends, staged))
    # The planes of an operand share a ring of stages, so they must lie alike.
    alike = all(real.strides == imag.strides for real, imag in (a, b))
    one_product = Problem((Term(a[0], b[0]),), planes[0], Epilogue(), math)
    if config is None and real_factors and alike and hopper.serves(one_product, builder.target):
        epilogues = [Epilogue(alpha=alpha[0], beta=x and beta[0], c=x) for x in addends or (None, None)]
        _plan_plane_by_plane(builder, a, b, planes, epilogues, math, conjugate)
    else:
        _plan_together(builder, a, b, planes, ComplexEpilogue(alpha, beta, addends), math, conjugate, config)
    for source, plane in zip(staged, d, strict=True):
        if source is not plane:
            plan_copy(builder, source, plane)
    return tuple(result)


def _plan_plane_by_plane(
    builder: Builder,
    a: list[View],
    b: list[View],
    d: list[View],
    epilogues: list[Epilogue],
    math: str | None,
    conjugate: tuple[bool, bool],
) -> None:
    """With real factors the result's planes stay apart, and each is a real product of two terms."""
    (a_real, a_imag), (b_real, b_imag) = ([for_tma(builder, plane) for plane in planes] for planes in (a, b))
    sign_a, sign_b = (-1 if conjugated else 1 for conjugated in conjugate)
    real = Term(a_real, b_real), Term(a_imag, b_imag, -sign_a * sign_b)
    imaginary = Term(a_real, b_imag, sign_b), Term(a_imag, b_real, sign_a)
    for terms, plane, epilogue in zip((real, imaginary), d, epilogues, strict=True):
        plan_problem(builder, Problem(terms, plane, epilogue, math))


def _plan_together(
    builder: Builder,
    a: list[View],
    b: list[View],
    d: list[View],
    epilogue: ComplexEpilogue,
    math: str | None,
    conjugate: tuple[bool, bool],
    core: MmaCore | None,
) -> None:
    """One block sums both planes of a tile. An operand is conjugated if the call or the config says so."""
    m, n, _ = d[0].shape
    if core is None:
        a, b = ([portable.repacked(builder, plane, uses) for plane in planes] for planes, uses in ((a, n), (b, m)))
        core = choose(Work(a, b, d, math), builder)
    if conjugate[0]:
        core = replace(core, transform_a="conjugate")
    if conjugate[1]:
        core = replace(core, transform_b="conjugate")
    core = replace(core, splits=min(core.splits, ceil_div(a[0].shape[1], core.tile[2])))
    design = derive(core, Source.of(a), Source.of(b), 2, builder.target, math)
    builder.config = design.core
    portable.launch_complex(builder, a, b, d, epilogue, design)


def _check(a: list[View], b: list[View], c: list[View], out: list[View], dtype: dtypes.DType, config: object) -> None:
    for name, planes in (("a", a), ("b", b), ("out", out)):
        if len({(x.shape, x.dtype) for x in planes}) > 1:
            found = " and ".join(f"{x.dtype} {x.shape}" for x in planes)
            raise ValueError(f"the planes of {name} must have one type and shape, but they are {found}")
    if a[0].dtype not in dtypes.FLOATS or dtype not in dtypes.FLOATS or any(x.dtype.kind == "c" for x in c):
        found = ", ".join(f"{name} {x[0].dtype}" for name, x in (("a", a), ("b", b), ("c", c)) if x)
        raise TypeError(f"planes must be of real floating-point types, unlike these: {found}, result {dtype}")
    if config is not None and not isinstance(config, MmaCore):
        raise TypeError(f"config must be an emit.MmaCore, not {config!r}")
    if config is not None and config.complex == "interleaved":
        raise ValueError("the config is for interleaved complex numbers, but the inputs are planar")
