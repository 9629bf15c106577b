"""Every configuration that the model may pick is exact, passes the simulator's checks, and compiles cleanly.

`make test` takes a seeded sample; `make test-variants` sets ALL_VARIANTS and takes them all.
"""

import itertools
import math
import os
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import emit
from emit import HopperConfig
from emit.arrays.view import View
from emit.kernels.gemm.hopper.choice import CLUSTER_KS, family
from emit.runtime import dispatch

TYPES = {"bfloat16": "bfloat16", "int8": "int32", "float8_e4m3fn": "bfloat16", "float32": "float32"}


def variants():
    """Each tile, depth, pair and size of larger cluster in the family.

    The type, majorness, swap, division of K and a larger cluster's shape are drawn.
    """
    draw, forms = random.Random(0), defaultdict(list)
    for dtype in TYPES:
        for config in family(emit.dtypes.as_dtype(dtype), "tf32" if dtype == "float32" else None):
            # Promoted sums take other registers, so they are a form of their own.
            cluster = config.cluster if config.blocks <= 2 else config.blocks
            forms[config.tile, cluster, config.depth, dtype.startswith("float8")].append((dtype, config))
    found = []
    for choices in forms.values():
        dtype, config = draw.choice(choices)
        majors = draw.choice(["KK", "KK", "KN", "MK", "MN"]) if dtype == "bfloat16" else "KK"
        swap = draw.random() < 0.4
        if config.tile[1] > 8 * math.gcd(config.tile[1], 32):  # never picked where that side is contiguous
            majors = "K" + majors[1] if swap else majors[0] + "K"
        along_k = [x for x in CLUSTER_KS if config.tile[1] % (8 * x) == 0 and config.blocks * x <= 8]
        along_k = along_k if config.stages * config.stage_bytes >= 4 * math.prod(config.tile) else []
        parts = {"splits": draw.choice([1, 1, 1, 2]), "cluster_k": draw.choice([1, 1, 1, *along_k])}
        found.append((dtype, majors, replace(config, swap=swap, **parts)))
    return found if os.environ.get("ALL_VARIANTS") else draw.sample(found, 10)


def label(value):
    if isinstance(value, HopperConfig):
        sizes = *value.tile, value.depth, *value.cluster, value.cluster_k, value.stages, value.splits
        return "{}x{}x{}-cluster{}{}{}-stages{}-splits{}".format(*sizes) + "-swap" * value.swap


def slow_paths(plan):
    lines = [line for kernel in plan.kernels for line in kernel.log.splitlines()]
    return [line for line in lines if "(C75" in line or ("spill" in line and " 0 bytes spill stores" not in line)]


def operands(dtype, majors, m, n, k):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(emit.dtypes.as_dtype(dtype)) for shape in ((m, k), (k, n)))
    return np.asarray(a, order="C" if majors[0] == "K" else "F"), np.asarray(b, order="F" if majors[1] == "K" else "C")


def check_exact(a, b, backend, **options):
    d = emit.gemm(a, b, backend=backend, **options)
    np.testing.assert_array_equal(d, (a.astype(np.float32) @ b.astype(np.float32)).astype(d.dtype))


@pytest.mark.parametrize(("dtype", "majors", "config"), variants(), ids=label)
def test_variant(dtype, majors, config, backend):
    # One cluster takes two ragged tiles, so the second is multiplied while the first is stored.
    rows, columns = (config.tile[mode] * config.cluster[mode] for mode in (0, 1))
    sizes = (rows + 8, columns)[:: -1 if config.swap else 1]
    a, b = operands(
        dtype,
        majors,
        *sizes,
        (512 * max(config.splits, config.cluster_k // 2) * config.depth + 144) // emit.dtypes.as_dtype(dtype).itemsize,
    )
    options = {"config": config, "math": "tf32" if dtype == "float32" else None}
    with emit.simulated_gpu(sms=config.blocks):
        check_exact(a, b, backend, **options)
        assert not slow_paths(emit.plan_gemm(a, b, **options))


def matrix(dtype, *shape):
    return View(0, emit.dtypes.as_dtype(dtype), shape, (shape[-1], 1)[-len(shape) :])


HEADLINE = {
    "plain": ("bfloat16", (4096, 4096, 4096), {}),
    "one wave": ("float16", (2048, 2048, 2048), {}),
    "skinny": ("bfloat16", (16, 14336, 4096), {}),
    "split": ("bfloat16", (512, 512, 32768), {}),
    "unaligned": ("bfloat16", (4097, 4097, 4097), {}),
    "int8": ("int8", (4096, 4096, 4096), {}),
    "fp8": ("float8_e4m3fn", (4096, 4096, 4096), {"scale_a": 0.5}),
    "tf32": ("float32", (4096, 4096, 4096), {"math": "tf32"}),
    "bias and GELU": ("bfloat16", (4096, 4096, 4096), {"c": matrix("bfloat16", 4096), "epilogue": "gelu_tanh"}),
    "gated": (
        "bfloat16",
        (4096, 4096, 4096),
        {"epilogue": lambda x, g: emit.silu(x) * g, "epilogue_args": (matrix("bfloat16", 4096, 4096),)},
    ),
}


@pytest.mark.parametrize("name", HEADLINE)
def test_benchmarked_kernels_compile_cleanly(name):
    dtype, (m, n, k), options = HEADLINE[name]
    assert not slow_paths(emit.plan_gemm(matrix(dtype, m, k), matrix(dtype, n, k).T, arch="sm_90a", **options))


def wide_tiles():
    """The tuner's choices for a product with that epilogue: one for each wide tile, transposed or not."""
    a, bias = matrix("bfloat16", 8192, 4096), matrix("float32", 8192)
    with emit.simulated_gpu(sms=132):
        (choice,) = emit.plan_gemm(a, a.T, bias, epilogue="gelu", arch="sm_90a", backend="sim").choices
        offered = [x for x in choice.configs() if x and x.sums >= 64 and x.tile[1] % 32 == 0]
    found = {(x.tile, x.swap): x for x in reversed(offered)}
    return list(found.values()) if os.environ.get("ALL_VARIANTS") else [found[(128, 256), False]]


@pytest.mark.parametrize("config", wide_tiles(), ids=label)
def test_the_dearest_epilogue_does_not_spill(config):
    a, bias = matrix("bfloat16", 8192, 4096), matrix("float32", 8192)
    assert not slow_paths(emit.plan_gemm(a, a.T, bias, epilogue="gelu", config=config, arch="sm_90a"))


@pytest.mark.skipif(not os.environ.get("ALL_VARIANTS"), reason="set ALL_VARIANTS to compile")
@pytest.mark.parametrize(("kind", "rows"), [("int4", 128), ("int4", 2048), ("tf32x3", 512), ("tf32x3", 4096)])
def test_nor_does_it_in_the_fuller_kernels(kind, rows):
    options = {"epilogue": "gelu", "arch": "sm_90a", "backend": "sim"}
    if kind == "int4":
        weights = emit.Int4Matrix(np.zeros((1024, 4096), np.uint8), np.ones((8, 4096), emit.bfloat16), backend="sim")
        a, b = matrix("bfloat16", rows, 1024), weights
    else:
        a, b, options["math"] = matrix("float32", rows, 4096), matrix("float32", 4096, 4096).T, kind
    with emit.simulated_gpu(sms=132):
        call = dispatch.catch(emit.gemm, (a, b, matrix("float32", 4096)), options)
        for config in itertools.islice(call.plan.choices[0].configs(), 8):
            assert not slow_paths(call.make_plan({0: config})), config


def test_the_check_for_slow_paths_can_fail():
    def chatty(x):
        emit.printf("{}", x[0])
        return x

    a = matrix("bfloat16", 4096, 4096)
    assert "(C7510" in slow_paths(emit.plan_gemm(a, a.T, epilogue=chatty, arch="sm_90a"))[0]


@pytest.mark.parametrize("columns", [300, 301, 302], ids=["8-byte rows", "2-byte rows", "4-byte rows"])
@pytest.mark.parametrize("slots", [0, 1, 3])
def test_rows_that_tma_cannot_store(columns, slots, backend):
    a, b = operands("bfloat16", "KK", 150, columns, 264)
    with emit.simulated_gpu(sms=2):
        check_exact(a, b, backend, config=HopperConfig((128, 208), slots=slots))


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("columns", [152, 151], ids=["by TMA", "by threads"])
@pytest.mark.parametrize("swap", [False, True])
def test_results_leave_in_either_orientation(out_dtype, columns, swap, backend):
    # 88 columns are pieces of 64, 16 and 8, and the two blocks of the cluster cannot halve them in whole swizzles.
    a, b = operands("bfloat16", "KK", 150, columns, 136)
    with emit.simulated_gpu(sms=2):
        check_exact(a, b, backend, out_dtype=out_dtype, config=HopperConfig((64, 88), 1, (2, 1), swap=swap))


def test_held_results_leave_when_k_is_short(backend):
    with emit.simulated_gpu(sms=1):
        check_exact(*operands("bfloat16", "KK", 300, 256, 8), backend, config=HopperConfig((128, 256)))


@pytest.mark.parametrize("majors", ["KK", "MN"])
def test_three_tf32_products_are_as_accurate_as_float32(majors, backend):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(x.shape).astype(np.float32, order="K") for x in operands("float32", "KK", 70, 90, 301))
    a, b = (a, np.asfortranarray(b)) if majors == "KK" else (np.asfortranarray(a), b)
    exact = a.astype(np.float64) @ b
    error = emit.gemm(a, b, math="tf32x3", arch="sm_90a", backend=backend) - exact
    assert np.linalg.norm(error) < 3e-7 * np.linalg.norm(exact)


def test_three_tf32_products_keep_infinities(backend):
    largest = 3.4025e38  # which would round to infinity in tf32
    a = np.float32([[np.inf, 0], [-np.inf, 1], [largest, 0], [np.nan, 0]])
    b = np.float32([[1, -0.3, np.inf, 0], [1, 1, 1, 1]])
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    np.testing.assert_allclose(emit.gemm(a, b, math="tf32x3", arch="sm_90a", backend=backend), expected, rtol=1e-6)


@pytest.mark.parametrize("step", [(-1, 1), (1, -1), (2, 1), (1, 2)], ids=str)
def test_reversed_and_stepped_results(step, backend):
    out = np.zeros((256, 256), np.float32)[:: step[0], :: step[1]]
    check_exact(*operands("float16", "KK", *out.shape, 64), backend, out=out)


@pytest.mark.parametrize("splits", [2, 5, 16, 99])
def test_split_k_adds_c_once(splits, backend):
    a, b = operands("float16", "KK", 200, 72, 1000)
    c = np.ones((2, 200, 72), np.float32)
    config = HopperConfig((128, 48), cluster=(2, 1), splits=splits)
    emit.gemm(a, np.stack([b, -b]), c, out=c, config=config, backend=backend)
    np.testing.assert_array_equal(c, 1 + np.float32([[[1]], [[-1]]]) * (a.astype(np.float32) @ b))


@pytest.mark.parametrize(
    ("config", "k"),
    [
        (HopperConfig((128, 48), cluster_k=2), 1000),
        (HopperConfig((128, 48), cluster=(2, 1), cluster_k=3, splits=99), 1000),
        (HopperConfig((256, 32), cluster=(1, 2), cluster_k=4, swap=True), 264),
        (HopperConfig((64, 64), 1, cluster_k=8, slots=0), 512),
        (HopperConfig((64, 64), 1, cluster_k=8), 100),  # fewer steps than blocks
    ],
    ids=label,
)
def test_a_cluster_that_divides_k_applies_the_epilogue_once(config, k, backend):
    a, b = operands("float16", "KK", 136, 72, k)
    c = np.arange(2 * 136 * 72, dtype=np.float32).reshape(2, 136, 72) % 7 - 3
    expected = np.maximum(0, c + np.float32([[[1]], [[-1]]]) * (a.astype(np.float32) @ b))
    emit.gemm(a, np.stack([b, -b]), c, out=c, epilogue="relu", config=config, backend=backend)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (HopperConfig((128, 48), cluster_k=4), "must divide the tile's 48 columns into multiples of 8"),
        (HopperConfig((128, 48), cluster_k=0), "cluster_k=0 must divide"),
        (HopperConfig((128, 64), cluster=(4, 1), cluster_k=4), r"at most 8 in all, not \(4, 1\) with cluster_k=4"),
        (HopperConfig((128, 256), stages=2, cluster_k=8), "114688 bytes of sums land in stages that have only"),
    ],
    ids=lambda x: label(x) or "",
)
def test_a_cluster_that_cannot_divide_k_is_refused_with_the_reason(config, message):
    with pytest.raises(ValueError, match=message):
        emit.plan_gemm(matrix("float16", 256, 1024), matrix("float16", 1024, 256), config=config, arch="sm_90a")


def test_a_config_for_few_tiles_serves_many():
    a, config = matrix("float16", 8192, 1024), HopperConfig((64, 16), 1, cluster_k=2)
    assert emit.plan_gemm(a, a.T, config=config, arch="sm_90a").config == replace(config, cluster_k=1)


@pytest.mark.parametrize("blocks", [3, 4, 8])
def test_equal_columns_get_equal_sums_whichever_block_finishes_them(blocks, backend):
    b = np.zeros((64 * blocks, 8 * blocks), np.float16)
    b[[0, 64, -1]] = [[4096], [2**-14], [-4096]]
    config = HopperConfig((64, 8 * blocks), 1, cluster_k=blocks)
    d = emit.gemm(np.ones((64, len(b)), np.float16), b, out_dtype="float32", config=config, backend=backend)
    assert not d.any()  # In the order of K, the small term is lost.


@pytest.mark.parametrize("cluster", [(2, 2), (4, 1), (1, 4)], ids=str)
@pytest.mark.parametrize("majors", ["KK", "MN"])
def test_mma_core_names_the_same_kernel(cluster, majors, backend):
    core = emit.MmaCore(
        (64, 64, 64), mainloop="tma", stages=3, cluster=cluster, block_order=emit.BlockSwizzle("row", 2)
    )
    a, b = operands("float16", majors, 136, 200, 264)
    with emit.simulated_gpu(sms=4):
        check_exact(a, b, backend, config=core)
        assert emit.plan_gemm(a, b, config=core).config == core


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"tile": (96, 64, 64)}, "do not divide a 96-row block tile"),
        ({"tile": (64, 64, 32)}, "64 or 128 float16 deep, not 32"),
        ({"tile": (64, 60, 64)}, "no float16 instruction with 60 columns"),
        ({"tile": (256, 256, 64)}, "do not fit its registers"),
        ({"tile": (128, 256, 64), "stages": 5}, "4 fit; not 5"),
        ({"tile": (64, 64, 64), "instruction": "SM90_64x64x16_F32BF16BF16_SS"}, "by SM90_64x64x16_F32F16F16_SS"),
        ({"tile": (64, 64, 64), "accumulator": "float16"}, "adds in float32"),
    ],
)
def test_impossible_configurations_are_refused_with_the_reason(choices, message):
    a = matrix("float16", 256, 256)
    with pytest.raises(ValueError, match=message):
        emit.plan_gemm(a, a, config=emit.MmaCore(**choices, mainloop="tma"), arch="sm_90a")


def test_explain_shows_what_was_derived():
    text = emit.MmaCore((128, 96, 64), mainloop="tma", cluster=(1, 2)).explain("bfloat16", "row", "row")
    assert "A_map: boxes of 64 x 64 under a 128-byte swizzle" in text
    assert "B_map: boxes of 32 x 64 under a 64-byte swizzle" in text
    assert "SM90_64x96x16_F32BF16BF16_SS" in text


def test_a_pitch_past_tma_is_stored_by_threads():
    a, out = matrix("float16", 64, 64), View(0, emit.float16, (64, 64), (2**39, 1))
    assert "D_map" not in emit.plan_gemm(a, a, out=out, arch="sm_90a").kernels[0].source


def test_a_new_size_does_not_recompile():
    options = {"config": HopperConfig((128, 128)), "arch": "sm_90a", "backend": "sim"}
    with emit.simulated_gpu(sms=132):
        sizes = [(128, 64), (777, 4008), (5, 8)]
        plans = [emit.plan_gemm(matrix("float16", m, k), matrix("float16", k, 256), **options) for m, k in sizes]
    assert len({plan.kernels[0].source for plan in plans}) == 1


def test_the_model_always_offers_something_that_can_be_built():
    draw = random.Random(1)
    for _ in range(25):
        m, n, k = (draw.choice([1, 7, 33, 65, 129, 200, 255, 257, 5000]) for _ in range(3))
        with emit.simulated_gpu(sms=draw.choice([1, 2, 114, 132])):
            dtype = draw.choice(["float16", "int8", "float8_e5m2"])
            assert emit.plan_gemm(matrix(dtype, m, k), matrix(dtype, k, n), arch="sm_90a").config.tile


def test_a_config_takes_any_integers_and_nothing_else():
    a = np.empty((64, 64), np.float16)
    plan = emit.plan_gemm(a, a, config=HopperConfig(np.array([128, 64]), np.int64(2), [2, 1]), arch="sm_90a")
    assert plan.config == HopperConfig((128, 64), 2, (2, 1))
    for wrong in (
        {"tile": 128},
        {"tile": (128.0, 64)},
        {"cluster": (2, 1, 1)},
        {"splits": 1.5},
        {"cluster_k": "2"},
        {"block_order": "row"},
    ):
        with pytest.raises(TypeError, match=f"a config's {next(iter(wrong))}"):
            emit.plan_gemm(a, a, config=HopperConfig(**{"tile": (128, 64)} | wrong), arch="sm_90a")
