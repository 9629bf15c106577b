"""What `emit.gemm` promises, whichever kernel serves it."""

import math

import numpy as np
import pytest

import emit

rng = np.random.default_rng(0)


def small(*shape, dtype=emit.float16):
    return rng.integers(-3, 4, shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize("sms", [132, 2])
@pytest.mark.parametrize("dtype", [emit.float16, emit.bfloat16], ids=str)
def test_ragged_product_is_exact(dtype, sms, backend):
    a, b = small(480, 224, dtype=dtype), small(280, 224, dtype=dtype).T
    with emit.simulated_gpu(sms=sms):
        d = emit.gemm(a, b, backend=backend)
        assert "wgmma.mma_async" in emit.plan_gemm(a, b).kernels[0].source
    np.testing.assert_array_equal(d, (wide(a) @ wide(b)).astype(dtype))


@pytest.mark.parametrize("orders", ["CCC", "CFF", "FCF", "FFC"])
@pytest.mark.parametrize("sizes", [(136, 72, 80), (100, 100, 100), (1, 1, 1), (33, 1, 17), (1, 70, 9)])
def test_any_majorness_and_pitch(sizes, orders, backend):
    m, n, k = sizes
    a, b, out = (np.asarray(small(*s), order=order) for s, order in zip([(m, k), (k, n), (m, n)], orders, strict=True))
    assert emit.gemm(a, b, out=out, backend=backend) is out
    np.testing.assert_array_equal(out, wide(a) @ wide(b))


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 20, 16), (3, 16, 24)],
        [(3, 20, 16), (16, 24)],
        [(20, 16), (3, 16, 24)],
        [(2, 1, 20, 16), (1, 3, 16, 24)],
        [(16,), (3, 16, 24)],
        [(3, 20, 16), (16,)],
        [(16,), (16,)],
        [(0, 20, 16), (16, 24)],
        [(2, 20, 0), (0, 24)],
        [(0, 16), (16, 24)],
    ],
    ids=str,
)
def test_batches_and_vectors_are_as_in_numpy(shapes, backend):
    a, b = (small(*shape) for shape in shapes)
    np.testing.assert_array_equal(emit.gemm(a, b, backend=backend), np.asarray(a @ b), strict=True)


@pytest.mark.parametrize("c_shape", [(40, 24), (24,), (40, 1), ()], ids=str)
@pytest.mark.parametrize("c_dtype", [emit.float16, emit.float32], ids=str)
def test_alpha_and_beta(c_shape, c_dtype, backend):
    a, b, c = small(40, 32), small(32, 24), np.asarray(small(*c_shape, dtype=c_dtype))
    d = emit.gemm(a, b, c, alpha=0.5, beta=-2, backend=backend)
    np.testing.assert_array_equal(d, 0.5 * wide(a) @ wide(b) - 2 * wide(c))


def test_c_may_be_the_output_and_is_unread_when_beta_is_zero(backend):
    a, b, c = small(200, 64), small(64, 136), small(200, 136)
    wanted = wide(a) @ wide(b) + c
    np.testing.assert_array_equal(emit.gemm(a, b, c, out=c, backend=backend), wanted)
    c[:] = np.nan
    np.testing.assert_array_equal(emit.gemm(a, b, c, beta=0, out=c, backend=backend), wide(a) @ wide(b))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "rtol", "atol"), [("float32", 1e-5, 1e-6), ("bfloat16", 2**-8, 1e-4)])
def test_named_epilogues(name, dtype, rtol, atol, backend):
    a, b = small(64, 16), small(16, 64)
    bias = np.float32([*np.linspace(-8, 8, 60), -1e4, 1e4, -200, 200])
    d = emit.gemm(a, b, bias, alpha=0.125, epilogue=name, out_dtype=dtype, backend=backend)
    np.testing.assert_allclose(wide(d), ACTIVATIONS[name](wide(a) @ wide(b) / 8 + bias), rtol=rtol, atol=atol)


def test_epilogue_arguments_are_passed_at_run_time(backend):
    a, b, gate, rows = small(70, 32), small(32, 40), small(70, 40), small(70, 1, dtype=emit.float32)

    def epilogue(x, gate, rows, shift):
        return emit.where(x > shift, x * gate, rows)

    kernels = set()
    for shift in (-1.5, 4):
        options = {"epilogue": epilogue, "epilogue_args": (gate, rows, shift), "backend": backend}
        product = wide(a) @ wide(b)
        np.testing.assert_array_equal(emit.gemm(a, b, **options), np.where(product > shift, product * gate, rows))
        kernels.add(emit.plan_gemm(a, b, **options).kernels[0].source)
    assert len(kernels) == 1


def test_an_epilogue_may_ignore_the_product(backend):
    a, bias = small(24, 16), small(24)
    d = emit.gemm(a, a.T, epilogue=lambda x, bias: bias + 1, epilogue_args=(bias,), backend=backend)
    np.testing.assert_array_equal(d, np.broadcast_to(bias + 1, (24, 24)))


@pytest.mark.parametrize("dtype", [emit.int8, emit.uint8], ids=str)
def test_integer_sums_stay_exact_past_float32(dtype, backend):
    limits = np.iinfo(dtype)
    a, b = (rng.integers(limits.max - 9, limits.max + 1, shape).astype(dtype) for shape in ((20, 1300), (1300, 24)))
    c = small(20, 24, dtype=emit.int32)
    d = emit.gemm(a, b, c, alpha=3, beta=-2.0, backend=backend)
    np.testing.assert_array_equal(d, (3 * a.astype(np.int64) @ b - 2 * c).astype(np.int32), strict=True)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_integer_sums_do_not_wrap_on_their_way_to_a_result_that_fits(arch, backend):
    a, b = (rng.integers(-128, 128, shape).astype(emit.int8) for shape in ((20, 32), (32, 24)))
    product, options = a.astype(np.int64) @ b, {"arch": arch, "backend": backend}
    c = np.full(24, 2**31 - 1, np.int32)
    d = emit.gemm(a, b, c, alpha=2**30 + 1, beta=3, out_dtype="int64", **options)
    np.testing.assert_array_equal(d, product * (2**30 + 1) + 3 * (2**31 - 1))
    np.testing.assert_array_equal(emit.gemm(a, b, alpha=0.1, out_dtype="float64", **options), product * 0.1)
    d = emit.gemm(a, b, scale_a=2**20, scale_b=np.full(24, 2.0**-20, np.float32), **options)
    np.testing.assert_array_equal(d, product)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("two", [np.float16(2), emit.bfloat16.type(2), np.uint8(2), np.array(2.0), 2 + 0j], ids=repr)
def test_a_factor_is_any_kind_of_number(two, backend):
    a, c = small(16, 16), small(16, 16)
    np.testing.assert_array_equal(emit.gemm(a, a, c, alpha=two, beta=two, backend=backend), 2 * (wide(a) @ a + c))
    real, _ = emit.planar_complex_gemm((a, 0 * a), (a, 0 * a), alpha=two, backend=backend)
    np.testing.assert_array_equal(real, 2 * wide(a) @ a)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_sliding_windows_have_two_unit_strides(arch, backend):
    a, b, c = (np.lib.stride_tricks.sliding_window_view(small(31), 16) for _ in range(3))
    np.testing.assert_array_equal(emit.gemm(a, b, c, arch=arch, backend=backend), wide(a) @ b + c)
    with pytest.raises(ValueError, match="its elements overlap one another"):
        emit.gemm(a, b, out=np.lib.stride_tricks.as_strided(small(31), (16, 16), (2, 2)), arch=arch, backend=backend)


def test_scales_of_mixed_8_bit_floats(backend):
    a, b = small(48, 300, dtype=emit.float8_e4m3fn), small(300, 48, dtype=emit.float8_e5m2)
    rows, columns = (2.0 ** rng.integers(-2, 3, 48).astype(np.float32) for _ in range(2))
    product = wide(a) @ wide(b)
    d = emit.gemm(a, b, scale_a=rows, scale_b=columns, out_dtype="float32", backend=backend)
    np.testing.assert_array_equal(d, rows[:, None] * product * columns)
    d = emit.gemm(a, b, scale_a=0.25, scale_b=np.float32([2]), backend=backend)
    np.testing.assert_array_equal(d, (product / 2).astype(emit.bfloat16), strict=True)


def test_tf32_rounds_its_inputs_and_only_when_asked(backend):
    a, b = np.full((8, 8), 1 + 3 * 2.0**-12, np.float32), np.eye(8, dtype=np.float32)
    assert (emit.gemm(a, b, backend=backend) == a).all()
    assert (emit.gemm(a, b, math="tf32", backend=backend) == 1 + 2.0**-10).all()


@pytest.mark.parametrize(
    ("dtype", "arch"), [("float32", None), ("float64", None), ("int8", "sm_80"), ("float16", "sm_75")]
)
@pytest.mark.parametrize("n", [1, 30])
def test_a_long_k_is_split_on_every_architecture(dtype, arch, n, backend):
    k = 24576 if (dtype, n) == ("float32", 1) else 2048  # For a vector, a block's threads share far more of K.
    a, b, c = small(21, k, dtype=dtype), small(k, n, dtype=dtype), small(n, dtype=dtype)
    assert emit.plan_gemm(a, b, c, arch=arch).kernels[-1].name == "sum_splits_kernel"
    d = emit.gemm(a, b, c, beta=2, epilogue="relu", arch=arch, backend=backend)
    np.testing.assert_array_equal(d, np.maximum(wide(a) @ wide(b) + 2 * c, 0))


A, B = np.ones((4, 8), np.float16), np.ones((8, 6), np.float16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": A}, ValueError, "a has 8 columns and b has 4 rows"),
        ({"b": B.astype(np.float32)}, TypeError, "a is float16 and b is float32"),
        ({"a": A.astype(np.int64)}, TypeError, "a is int64, which is not supported"),
        ({"a": np.ones((2, 4, 8), np.float16), "b": np.ones((3, 8, 6), np.float16)}, ValueError, "do not broadcast"),
        ({"a": None}, TypeError, "a must be an array"),
        ({"c": np.ones(4, np.float16)}, ValueError, r"c has shape \(4,\)"),
        ({"out": np.ones((6, 4), np.float16)}, ValueError, r"out has shape \(6, 4\)"),
        ({"out": np.ones((4, 6), np.float16), "out_dtype": "float32"}, TypeError, "out is float16"),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
        ({"alpha": 10**400}, ValueError, "past the range of every type"),
        ({"alpha": 1j}, TypeError, "alpha is complex"),
        ({"epilogue": "swish"}, ValueError, "one of relu, gelu, gelu_tanh, silu"),
        ({"epilogue": lambda x: None}, TypeError, "must return a value"),
        ({"epilogue_args": (A,)}, ValueError, "Python function"),
        ({"scale_a": 2.0}, ValueError, "8-bit inputs"),
        ({"math": "tf32"}, ValueError, "for float32 inputs"),
        ({"config": "fast"}, TypeError, "config must be"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        emit.gemm(**{"a": A, "b": B, **arguments}, backend="sim")


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (480, 280, 224), (3000, 5000, 2000), (3, 4096, 14336)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_full_sizes_are_as_accurate_as_cublas_and_repeat(sizes, dtype):
    torch = pytest.importorskip("torch")
    m, n, k = sizes
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in ((m, k), (k, n)))
    exact, d = a.double() @ b.double(), emit.gemm(a, b)
    assert (d - exact).norm() <= 1.02 * (a @ b - exact).norm()
    assert torch.equal(d, emit.gemm(a, b))


@pytest.mark.parametrize("alpha", [2**31 + 1, -(2**31) - 3, 2**40 + 5])
def test_a_whole_alpha_past_int32_wraps(alpha, backend):
    a = np.arange(-8, 8, dtype=np.int8).reshape(4, 4)
    expected = (alpha * (a.astype(np.int64) @ a)).astype(np.int32)
    np.testing.assert_array_equal(emit.gemm(a, a, alpha=alpha, backend=backend), expected)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [emit.float32, emit.bfloat16])
def test_activations_vanish_at_minus_infinity(name, dtype, backend):
    zeros, c = np.zeros((4, 4), np.float16), np.float32([-np.inf, np.inf, -1e30, 1e30])
    d = emit.gemm(zeros, zeros, c, epilogue=name, out_dtype=dtype, backend=backend)
    np.testing.assert_array_equal(d[0], np.maximum(c, 0).astype(dtype))


def test_gelu_tanh_in_bfloat16_has_the_error_that_the_manual_gives(backend):
    x, zeros = np.linspace(-9, 9, 512, dtype=np.float32), np.zeros((512, 8), np.float16)
    exact = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype(np.float64) ** 3)))
    d = emit.gemm(zeros[0], zeros.T, x, epilogue="gelu_tanh", out_dtype=emit.bfloat16, backend=backend)
    assert (abs(d.astype(np.float64) - exact) <= abs(x) / 4096 + abs(exact) / 256).all()


@pytest.mark.parametrize(("dtype", "arch"), [("float32", "sm_90a"), ("float32", "sm_75"), ("float16", "sm_80")])
def test_a_long_sum_for_few_tiles_is_split(dtype, arch, backend):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-1, 2, shape).astype(dtype) for shape in ((3, 9001), (9001, 20), (20,)))
    with emit.simulated_gpu(sms=8):
        assert emit.plan_gemm(a, b, c, arch=arch, backend="sim").config.splits > 1
        d = emit.gemm(a, b, c, epilogue="relu", arch=arch, backend=backend)
    np.testing.assert_array_equal(d, np.maximum(wide(a) @ b + c, 0))
