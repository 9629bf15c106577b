"""The GEMM's direct mainloop: a float32 matrix times one vector or a few."""

import itertools
import os

import numpy as np
import pytest

import emit
from emit import MmaCore

F32, F64 = np.float32, np.float64
# N and K that take each arrangement of threads, split and not, with rows that are aligned and rows that are not.
SIZES = [(40, 64), (19, 403), (24, 2500), (3, 22000), (70, 9000), (100, 130)]


def integers(*shape, order="C"):
    return np.array(np.random.default_rng(sum(shape)).integers(-4, 5, shape), F32, order=order)


def mainloop(a, b, **options):
    return emit.plan_gemm(a, b, **options).config.mainloop


@pytest.mark.parametrize(("n", "k"), SIZES)
@pytest.mark.parametrize(("m", "order"), [(1, "F"), (2, "F"), (3, "F"), (1, "C")])
def test_products_are_exact(backend, m, n, k, order):
    a, b = integers(m, k), integers(k, n, order=order)
    assert mainloop(a, b) == "direct"
    np.testing.assert_array_equal(emit.gemm(a, b, backend=backend), a @ b)


@pytest.mark.parametrize("order", "CF")
def test_vectors_on_the_right_with_batches_strides_and_an_epilogue(backend, order):
    a, b = (
        np.stack([integers(37 + i, 2600, order=order)[:37] for i in range(2)]),
        integers(2, 5200, 2 if order == "C" else 1)[:, ::-2],
    )
    a = a if order == "C" else np.ascontiguousarray(a.swapaxes(1, 2)).swapaxes(1, 2)
    options = {"c": integers(37, 1), "alpha": 2, "beta": 3, "epilogue": "relu", "out_dtype": F64}
    assert mainloop(a, b, **options) == "direct"
    expected = np.maximum(2 * (a @ b) + 3 * options["c"], 0)
    np.testing.assert_array_equal(emit.gemm(a, b, backend=backend, **options), expected)


@pytest.mark.parametrize(("n", "k", "blocks"), [(16, 32768, 128), (1, 2**26, 528), (2048, 16384, 2048)])
def test_a_vector_on_either_side_gets_the_same_blocks(n, k, blocks):
    matrix, vector = np.empty((n, k), F32), np.empty(k, F32)
    with emit.simulated_gpu(sms=132):
        left, right = (emit.plan_gemm(*x, backend="sim").kernels[0] for x in ((vector, matrix.T), (matrix, vector)))
    assert left.grid == right.grid == (blocks, 1, 1)


def test_what_lies_past_the_edges_is_not_summed(backend):
    a, b = np.full((2, 512), np.nan, F32), np.full((512, 32), np.inf, F32, order="F")
    a[:1, :301], b[:301, :21] = 1, 2
    assert emit.gemm(a[0, :301], b[:301, :21], backend=backend).tolist() == [602] * 21


def test_a_long_sum_rounds_little(backend):
    a, b = (np.random.default_rng(0).standard_normal(shape, F32) for shape in ((1, 40000), (16, 40000)))
    core = MmaCore((1, 1, 2048), mainloop="direct")
    exact = a.astype(F64) @ b.T
    error = emit.gemm(a, b.T, config=core, backend=backend) - exact
    assert np.linalg.norm(error) < 2.5e-7 * np.linalg.norm(exact)


def test_a_plans_config_serves_other_products(backend):
    a, b = integers(6, 300), integers(300, 50)
    for planned in ("C", "F"):
        core = emit.plan_gemm(a[:1], np.array(b, order=planned)).config
        assert "threads load" in core.explain("float32")
        for order in ("C", "F"):
            np.testing.assert_array_equal(emit.gemm(a, np.array(b, order=order), config=core, backend=backend), a @ b)


def test_other_products_keep_their_tiles_in_shared_memory():
    assert mainloop(integers(5, 256), integers(256, 64, order="F")) != "direct"
    assert mainloop(integers(2, 256), integers(256, 64)) != "direct"
    assert mainloop(integers(1, 8), integers(8, 64)) != "direct"
    assert mainloop(integers(1, 256), integers(256, 64), math="tf32", arch="sm_80") != "direct"


@pytest.mark.parametrize(
    ("choices", "dtype", "message"),
    [
        ({}, np.float16, "for real float32, not float16"),
        ({}, np.complex64, "not complex64"),
        ({"tile": (8, 8, 512)}, F32, "at most 4 rows or columns"),
        ({"tile": (1, 3, 100)}, F32, "whole warps"),
        ({"tile": (1, 64, 4096)}, F32, "at most 512 threads"),
        ({"warp": (1, 1, 512)}, F32, "no warp tile"),
        ({"accumulator": "float64"}, F32, "sums float32 by FMA"),
    ],
)
def test_choices_that_make_no_kernel(choices, dtype, message):
    a = np.ones((2, 64), dtype)
    with pytest.raises(ValueError, match=message):
        emit.plan_gemm(a, a.T, config=MmaCore(**{"tile": (1, 1, 2048), "mainloop": "direct"} | choices))


FORMS = list(itertools.product(((1, "F"), (2, "F"), (3, "F"), (4, "F"), (1, "C")), (63, 4096), (128, 1023, 32768)))


@pytest.mark.parametrize(("form", "n", "k"), FORMS if os.environ.get("ALL_VARIANTS") else FORMS[::7])
@pytest.mark.parametrize("epilogue", [None, "gelu"])
def test_defaults_compile_without_spills(form, n, k, epilogue):
    a, b = np.empty((form[0], k), F32), np.empty((k, n), F32, order=form[1])
    options = {"c": np.empty(n, F32), "epilogue": epilogue} if epilogue else {}
    with emit.simulated_gpu(sms=132):
        kernel, *_ = emit.plan_gemm(a, b, arch="sm_90a", backend="sim", **options).kernels
    assert kernel.name == "times_vectors_kernel" and not kernel.resources.spill_bytes
