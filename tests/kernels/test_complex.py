import numpy as np
import pytest

import emit
from emit.dtypes import as_dtype

ALPHA, BETA = 1.25 - 0.5j, -2.25 + 1.5j


def gaussian(shape, seed):
    real, imag = np.random.default_rng(seed).integers(-4, 5, (2, *shape))
    return real + 1j * imag


def planes(z, dtype="float16"):
    return z.real.astype(as_dtype(dtype)), z.imag.astype(as_dtype(dtype))


def joined(pair):
    return pair[0].astype(np.float64) + 1j * pair[1].astype(np.float64)


@pytest.mark.parametrize(
    "conjugate, dtype",
    [
        ((False, False), "float16"),
        ((False, True), "bfloat16"),
        ((True, False), "float32"),
        ((True, True), "float8_e4m3fn"),
    ],
)
def test_planar_conjugates_and_scales(conjugate, dtype, backend):
    a, b, c = gaussian((72, 40), 1), gaussian((24, 40), 2).T, gaussian((72, 24), 3)
    options = {"conjugate_a": conjugate[0], "conjugate_b": conjugate[1], "alpha": ALPHA, "beta": BETA}
    d = emit.planar_complex_gemm(
        planes(a, dtype), planes(b, dtype), planes(c), out_dtype="float32", arch="sm_89", backend=backend, **options
    )
    left, right = (x.conj() if flip else x for x, flip in zip((a, b), conjugate, strict=True))
    np.testing.assert_array_equal(joined(d), ALPHA * left @ right + BETA * c)


@pytest.mark.parametrize(
    "a_shape, b_shape, c_shape",
    [
        ((2, 1, 5, 7), (3, 7, 4), (4,)),
        ((7,), (2, 7, 3), (2, 3)),
        ((5, 7), (7,), ()),
        ((3, 0), (0, 2), (3, 1)),
        ((0, 3), (3, 2), (2,)),
    ],
)
def test_planar_shapes_follow_matmul(a_shape, b_shape, c_shape, backend):
    a, b, c = gaussian(a_shape, 1), gaussian(b_shape, 2), np.array(gaussian(c_shape, 3))
    d = emit.planar_complex_gemm(planes(a), planes(b), planes(c), backend=backend)
    assert d[0].dtype == np.float16
    np.testing.assert_array_equal(joined(d), a @ b + c, strict=True)


def test_each_plane_has_its_own_strides_and_c_may_be_out(backend):
    a, b, c = gaussian((20, 16), 1), gaussian((16, 24), 2), gaussian((20, 24), 3)
    mixed = [(real, np.asfortranarray(imag)) for real, imag in (planes(a), planes(b), planes(c, "float32"))]
    d = emit.planar_complex_gemm(*mixed, out=mixed[2], beta=1j, backend=backend)
    assert d[0] is mixed[2][0] and d[1] is mixed[2][1]
    np.testing.assert_array_equal(joined(d), a @ b + 1j * c)


def test_planar_c_is_not_read_when_beta_is_zero(backend):
    a = gaussian((4, 4), 1)
    d = emit.planar_complex_gemm(planes(a), planes(a), planes(a * np.nan), beta=0j, backend=backend)
    np.testing.assert_array_equal(joined(d), a @ a)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_interleaved_with_a_real_bias(dtype, backend):
    a, b, bias = gaussian((33, 19), 1).astype(dtype), gaussian((19, 70), 2).astype(dtype), np.arange(70, dtype="f4")
    d = emit.gemm(a, b, bias, alpha=ALPHA, beta=BETA, backend=backend)
    assert d.dtype == dtype
    np.testing.assert_array_equal(d, ALPHA * a @ b + BETA * bias)


Z = planes(gaussian((4, 4), 0))


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"a": np.zeros((2, 4), np.complex64)}, r"pair of arrays, \(real, imag\)"),
        ({"a": (Z[0], Z[1][:2])}, "planes of a must have one type and shape"),
        ({"a": planes(gaussian((4, 3), 0))}, "do not multiply"),
        ({"b": planes(gaussian((4, 4), 0), "float32")}, "same type"),
        ({"a": planes(gaussian((4, 4), 0), "int8")}, "floating-point"),
        ({"c": planes(gaussian((3, 4), 0))}, "does not broadcast"),
        ({"out": planes(gaussian((3, 4), 0))}, "out has shape"),
        ({"alpha": "2"}, "alpha must be"),
        ({"config": emit.MmaCore((64, 64, 32), complex="interleaved")}, "inputs are planar"),
    ],
)
def test_planar_refusals(changes, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        emit.planar_complex_gemm(**{"a": Z, "b": Z, "backend": "sim", **changes})


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("how", ["gemm", "planar"])
def test_a_long_k_is_split_and_c_is_added_once(how, dtype, backend):
    a, b, c = (gaussian(shape, 1).astype(dtype) for shape in ((2, 5, 1500), (2, 1500, 7), (2, 5, 7)))
    expected, factors = ALPHA * a @ b + BETA * c, {"alpha": ALPHA, "beta": BETA, "arch": "sm_80", "backend": backend}
    if how == "planar":
        function, args, keywords = (
            emit.planar_complex_gemm,
            [(x.real, x.imag) for x in (a, b, c)],
            {"out": (c.real, c.imag)},
        )
    else:
        function, args, keywords = emit.gemm, (a, b, c), {"out": c}
    assert len(emit.ops.plan(function, *args, **keywords, **factors).kernels) == 2
    function(*args, **keywords, **factors)
    np.testing.assert_array_equal(c, expected)


def test_a_nested_complex_sum_is_split_too(backend):
    a, b, c = (gaussian(shape, 1).astype("complex64") for shape in ((3, 40, 5, 24), (24, 2, 40, 7), (3, 7, 5, 2)))
    call = {"c": c, "alpha": ALPHA, "beta": BETA, "backend": backend}
    kernels = emit.ops.plan(emit.einsum, "akil,lbkj->ajib", a, b, **call).kernels
    assert [kernel.name for kernel in kernels[-2:]] == ["contraction_kernel", "sum_products_kernel"]
    d = emit.einsum("akil,lbkj->ajib", a, b, **call)
    np.testing.assert_array_equal(d, ALPHA * np.einsum("akil,lbkj->ajib", a, b) + BETA * c)


def test_a_complex_k_has_no_more_splits_than_steps(backend):
    a, config = gaussian((9, 20), 1), emit.MmaCore((32, 32, 8), (16, 16, 8), splits=9)
    d = emit.planar_complex_gemm(planes(a, "float32"), planes(a.T, "float32"), config=config, backend=backend)
    np.testing.assert_array_equal(joined(d), a @ a.T)
