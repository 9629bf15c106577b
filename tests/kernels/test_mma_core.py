import os
import random
import re
import types

import numpy as np
import pytest

import emit
from emit import BlockSwizzle, MmaCore
from emit.compiler import nvrtc
from emit.dtypes import as_dtype
from emit.runtime import parameters

FMA = (1, 1, 1)
SHAPES = {
    "float16": [FMA, (8, 8, 4), (8, 8, 4), (16, 8, 8), (16, 8, 16)],
    "bfloat16": [FMA, (16, 8, 8), (16, 8, 16)],
    "float32": [FMA, FMA, (16, 8, 4), (16, 8, 8)],
    "float64": [FMA, (8, 8, 4), (16, 8, 4), (16, 8, 8), (16, 8, 16)],
    "int8": [FMA, (1, 1, 4), (8, 8, 16), (16, 8, 16), (16, 8, 32)],
    "uint8": [FMA, (8, 8, 16), (16, 8, 16), (16, 8, 32)],
    "float8_e4m3fn": [FMA, (16, 8, 8), (16, 8, 16), (16, 8, 32)],
    "float8_e5m2": [(8, 8, 4), (16, 8, 16), (16, 8, 32)],
    "complex64": [FMA, (16, 8, 8)],
    "complex128": [FMA, (8, 8, 4), (16, 8, 8)],
}
REASONS = "does not divide|needs sm_|no instruction|shared memory|registers in each|32 warps|cp.async|shared evenly"
REASONS += "|saturate|cannot hold"


def integers(shape, dtype, seed=0, order="C", padding=0, skip=0):
    """Small integers, so that every order of summing is exact, as a view of a matrix with room to spare."""
    dtype, generator = as_dtype(dtype), np.random.default_rng(seed)
    whole = (*shape[:-2], *((shape[-2], shape[-1] + padding) if order == "C" else (shape[-1], shape[-2] + padding)))
    values = generator.integers(0 if dtype.kind == "u" else -2, 3, (2, *whole))
    x = (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)
    x = x[..., skip : skip + whole[-1] - padding]
    return x if order == "C" else x.swapaxes(-1, -2)


def wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def exact_type(dtype):
    return dtype if dtype in ("float64", "complex64", "complex128") else "int32" if "int" in dtype else "float32"


def draw_choices(draw, dtype):
    instruction = draw.choice(SHAPES[dtype])
    least = (4, 8) if instruction[:2] == (1, 1) else (16, 16) if instruction[:2] == (8, 8) else instruction[:2]
    warp = [side * draw.choice((1, 1, 2, 2, 3, 4)) for side in least]
    warp.append(instruction[2] * draw.choice((1, 2, 2, 3, 4, 8)[: 6 if instruction[2] < 8 else 5]))
    tile = [side * count for side, count in zip(warp, draw.choices((1, 1, 2, 2, 3), k=2), strict=False)]
    tile.append(warp[2] * draw.choice((1, 1, 1, 1, 2, 3)))
    if draw.random() < 0.1:
        draw.choice((tile, warp))[draw.randrange(3)] += draw.choice((1, 4, 8, 16))
    mainloop, stages = draw.choice(
        [("single_stage", 1), ("pipelined", 2), ("multistage", draw.randint(3, 5)), ("preload", draw.randint(1, 3))]
    )
    return {
        "tile": tile,
        "warp": draw.choice([warp] * 5 + [None]),
        "instruction": draw.choice([instruction] * 9 + [None]),
        "mainloop": mainloop,
        "stages": stages,
        "operator": "saturate" if draw.random() < (0.3 if "int" in dtype else 0.02) else "multiply_add",
        "accumulator": draw.choice([None] * 9 + ["float16"] * (4 if dtype == "float16" else 1) + ["float64"]),
        "accumulator_order": draw.choice(("row", "column")),
        **{f"cache_{x}": draw.choice(("global", "always")) for x in "ab"},
        **{f"transform_{x}": draw.choice(("none", "conjugate")) for x in "ab"},
        "block_order": BlockSwizzle(draw.choice(("row", "column")), draw.randint(1, 3), draw.random() < 0.5),
    }


def run_drawn(seed, backend):
    """Whether the choices that this seed draws make a kernel. If so it is exact; if not, the reason is given."""
    draw = random.Random(seed)
    dtype = draw.choice(list(SHAPES))
    choices = draw_choices(draw, dtype)
    step = draw.choice((1, 1, 16))  # Multiples of 16 allow the widest vectors.
    m, n, k = (
        draw.randint(1, max(1, side * tiles // step)) * step
        for side, tiles in zip(choices["tile"], (2, 2, 6), strict=True)
    )
    batch = draw.choice(((), (), (), (2,)))

    def operand(shape, dtype):
        padding = draw.choice((0, 0, 0, 3, 16))
        return integers(shape, dtype, draw.randrange(99), draw.choice("CF"), padding, draw.choice((0, padding)))

    a, b = operand((*batch, m, k), dtype), operand((*batch, k, n), dtype)
    c, out = (operand((*batch, m, n), exact_type(dtype)) for _ in "cd")
    if exact_type(dtype) == "float32" and k < 100 and draw.random() < 0.6:  # 16-bit results take a path of their own.
        out = operand(out.shape, "float16")
    options = {"alpha": 2 - 1j if "complex" in dtype else 2, "beta": -3, "out": out}
    options["arch"] = draw.choice(["sm_90a"] * 6 + ["sm_89", "sm_80", "sm_75"])
    options["math"] = "tf32" if dtype in ("float32", "complex64") else None
    try:
        options["config"] = MmaCore(**choices)
        emit.plan_gemm(a, b, c, **options)
    except (ValueError, TypeError) as refusal:
        if type(refusal) not in (ValueError, TypeError):  # A TraceError or LayoutError means it was let through.
            raise
        assert re.search(REASONS, str(refusal)), refusal
        return False
    left, right = (
        wide(x).conj() if choices[f"transform_{name}"] == "conjugate" else wide(x) for name, x in (("a", a), ("b", b))
    )
    emit.gemm(a, b, c, backend=backend, **options)
    np.testing.assert_array_equal(out, options["alpha"] * (left @ right) - 3 * wide(c), f"seed {seed}: {choices}")
    return True


def test_drawn_choices_are_exact_or_refused_with_a_reason(backend):
    draws = int(os.environ.get("EMIT_TEST_DRAWS", 30))
    ran = sum(run_drawn(seed, backend) for seed in range(draws))
    assert draws // 2 <= ran < draws


@pytest.mark.parametrize(
    "choices, reason",
    [
        ({"tile": (64, 64, 32), "warp": (48, 32, 32)}, "a 48-row warp tile does not divide a 64-row block tile"),
        ({"warp": (32, 4, 32), "instruction": (16, 8, 8)}, "an 8-column instruction does not divide a 4-column warp"),
        ({"tile": (64, 64, 8)}, "a 16-deep instruction does not divide an 8-deep block tile"),
        ({"tile": (64, 64)}, r"tile is \(M, N, K\)"),
        ({"tile": (64, 64, 0)}, "each from 1"),
        ({"tile": (64.0, 64, 32)}, "whole numbers"),
        ({"stages": 0}, "stages, not 0"),
        ({"stages": 2, "mainloop": "multistage"}, "3 to 64 stages, not 2"),
        ({"mainloop": "fast"}, "mainloop is 'single_stage' or"),
        ({"instruction": (16, 16, 16)}, r"no instruction for float16 inputs .* \(16, 8, 16\)"),
        ({"instruction": "SM80_16x8x16_F32BF16BF16F32_TN"}, "no instruction for float16 inputs"),
        ({"instruction": "SM80_16x8x16_F32F16F16F32_TN", "accumulator": "float16"}, "no instruction .* float16 sums"),
        ({"instruction": (64, 64, 16), "mainloop": "pipelined"}, "go together"),
        ({"accumulator": "int32"}, "int32 cannot hold the sums of float16"),
        ({"operator": "saturate"}, "8-bit integers saturate"),
        ({"complex": "planar"}, "for planar complex numbers"),
        ({"cluster": (2, 1)}, "a cluster needs"),
        ({"block_order": "row"}, "is an emit.BlockSwizzle"),
        ({"tile": (256, 256, 32), "warp": (32, 32, 32)}, "64 warp tiles"),
        ({"tile": (128, 128, 32), "warp": (128, 128, 32)}, "512 for sums"),
        ({"tile": (128, 128, 64), "stages": 8}, "262144 bytes of shared memory"),
        ({"tile": (8, 8, 4), "instruction": (8, 8, 4)}, "cannot be shared evenly"),
    ],
)
def test_refusals_name_the_cause(choices, reason):
    a = np.zeros((64, 64), np.float16)
    with pytest.raises((ValueError, TypeError), match=reason):
        emit.plan_gemm(a, a, config=MmaCore(**{"tile": (64, 64, 32), **choices}), arch="sm_90a")


def test_an_instruction_must_exist_on_the_architecture():
    a = np.zeros((64, 64), np.float16)
    with pytest.raises(ValueError, match="needs sm_80, but the architecture is sm_75"):
        emit.plan_gemm(a, a, config=MmaCore((64, 64, 32), instruction=(16, 8, 16)), arch="sm_75")


def test_float32_is_rounded_to_tf32_only_on_request(backend):
    a, core = np.full((16, 8), 1 + 2**-11 + 2**-12, np.float32), MmaCore((16, 8, 8), instruction=(16, 8, 8))
    with pytest.raises(ValueError, match='math="tf32"'):
        emit.plan_gemm(a, a.T, config=core)
    assert emit.gemm(a, np.eye(8, dtype=np.float32), config=core, math="tf32", backend=backend)[0, 0] == 1 + 2**-10


def test_saturating_sums_stop_at_the_limit_where_plain_ones_wrap(backend):
    a = np.full((1, 33280), 255, np.uint8)
    for operator, expected in (("saturate", 2**31 - 1), ("multiply_add", a.size * 255**2 - 2**32)):
        core = MmaCore((16, 8, 256), instruction=(16, 8, 32), operator=operator)
        assert emit.gemm(a, a.T, config=core, backend=backend)[0, 0] == expected


@pytest.mark.parametrize(
    "choices, present, absent",
    [
        ({"stages": 1}, "ld.global.cg", "cp.async"),
        ({"cache_a": "always", "cache_b": "always"}, "ld.global.ca", "ld.global.cg"),
        ({"stages": 3}, "cp.async.cg", "cp.async.ca"),
        ({"stages": 3, "cache_a": "always", "cache_b": "always"}, "cp.async.ca", "cp.async.cg"),
        ({"accumulator": "float16"}, "f16.f16.f16.f16", "f32.f16.f16.f32"),
        ({"accumulator_order": "column"}, "((2,2),2,4):((1,2),4,8)", "((2,2),2,4):((1,2),16,4)"),
        ({"accumulator_order": "row"}, "((2,2),2,4):((1,2),16,4)", "((2,2),2,4):((1,2),4,8)"),
    ],
)
def test_choices_show_in_the_source(choices, present, absent):
    a = np.zeros((64, 64), np.float16)
    source = emit.plan_gemm(a, a, config=MmaCore((64, 64, 32), **choices), arch="sm_80").kernels[0].source
    assert present in source and absent not in source


def test_preload_reads_a_whole_tile_before_its_first_mma():
    a = np.zeros((64, 64), np.float16)
    source = emit.plan_gemm(a, a, config=MmaCore((64, 64, 64), mainloop="preload")).kernels[0].source
    body = source[source.index("for (int k") :]
    assert body.rindex("ldmatrix") < body.index("cp_async_cg") < body.index("mma_m16n8k16")


def test_spellings_of_one_choice_are_equal_and_repr_round_trips():
    core = MmaCore([64, np.int64(64), 32], stages=1, accumulator=np.float64, instruction="SM80_8x8x4_F64F64F64F64_TN")
    other = MmaCore((64, 64, 32), None, core.instruction, mainloop="Single-Stage", accumulator="float64")
    assert core == other == eval(repr(core)) and hash(core) == hash(other)


def test_explain_shows_what_is_derived():
    text = MmaCore((128, 128, 32), (64, 64, 32), (16, 8, 16), stages=3).explain("float16", "row", "row")
    for part in ("Sw<2,3,3>", "128-bit cp.async", "SM75_U32x4_LDSM_N", "SM75_U16x8_LDSM_T", "no conflicts"):
        assert part in text


ARCHITECTURES = ["sm_50", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize("dtype", SHAPES)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
def test_defaults_are_exact(arch, dtype, backend):
    if backend == "cuda" and arch == "sm_120":
        arch = "sm_90"  # Source for a later architecture than the device's need not run.
    a, b = integers((40, 48), dtype, 1), integers((48, 24), dtype, 2, "F" if arch == "sm_80" else "C")
    result = emit.gemm(a, b, out_dtype=exact_type(dtype), arch=arch, backend=backend)
    np.testing.assert_array_equal(result, wide(a) @ wide(b))


def test_a_large_default_call_first_repacks_what_cp_async_cannot_load(backend):
    a, b = integers((9, 21), "float16", 1), integers((21, 512), "float16", 2)
    *packing, product = emit.plan_gemm(a, b, arch="sm_80").kernels
    assert len(packing) == 1 and "cp.async" in product.source and "ld.global" not in product.source
    np.testing.assert_array_equal(emit.gemm(a, b, arch="sm_80", backend=backend), a @ b)


def default_plan(dtype, arch, form="CF", size=4096):
    a, b = (np.empty((size, size), as_dtype(dtype), order) for order in form)
    return emit.plan_gemm(a, b, arch=arch)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float64", "float8_e4m3fn"])
@pytest.mark.parametrize("form", ["CF", "FC"])
def test_default_tensor_core_mainloops_have_no_bank_conflicts(dtype, form):
    core = default_plan(dtype, "sm_80", form).config
    a, b = (np.zeros((32, 32), as_dtype(dtype), order) for order in form)
    kernel = emit.plan_gemm(a, b, config=core, arch="sm_80").kernels[0]
    shared = [line for line in kernel.report().lines if line.space == "shared"]
    assert "mma.sync" in kernel.source and shared and all(line.cost == line.ideal for line in shared)


# Every type meets some architecture, and every architecture some type. `make test-nvrtc12` compiles all the pairs.
@pytest.mark.parametrize("dtype", SHAPES)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_defaults_compile_without_spills(arch, dtype):
    if nvrtc.version()[0] > 12 and list(SHAPES).index(dtype) % 7 != ARCHITECTURES.index(arch) - 2:
        pytest.skip("left to make test-nvrtc12")
    assert default_plan(dtype, arch).kernels[-1].resources.spill_bytes == 0


@pytest.mark.parametrize("pitch", [-40, 2**19 + 8])
def test_strides_beyond_32_bit_addressing(pitch, backend):
    a = np.zeros((3, abs(pitch)), np.float32)[:: 1 if pitch > 0 else -1, :40]
    a[:], b = integers((3, 40), "float32", 1), integers((40, 5), "float32", 2)
    np.testing.assert_array_equal(emit.gemm(a, b, backend=backend), a @ b)


def test_the_operator_class_follows_from_the_instruction():
    shapes = None, (1, 1, 1), (8, 8, 4), (64, 64, 16)
    classes = [emit.MmaCore(tile=(64, 64, 64), instruction=shape).operator_class for shape in shapes]
    assert classes == [None, "simt", "tensor_cores", "tensor_cores"]


@pytest.mark.parametrize(("tiles", "held"), [(1, 1), (132, 1), (133, 2), (396, 3), (397, 8)])
def test_no_sm_can_take_more_than_its_share_of_a_small_grid(tiles, held):
    a, b = np.empty((32 * tiles, 64), np.float32), np.empty((64, 32), np.float32)
    core = emit.MmaCore((32, 32, 32), stages=3)
    (kernel,) = emit.plan_gemm(a, b, config=core, arch="sm_90a", backend="sim").kernels
    program, h100 = kernel.program, types.SimpleNamespace(sms=132, shared_bytes=227 * 1024)
    assert program.target.blocks_per_sm(program.threads, parameters._shared_bytes(kernel, h100), 32) == held
