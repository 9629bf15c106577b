import numpy as np
import pytest

import emit
from emit import thread_idx
from pycute import Layout, Swizzle, TiledMMA, composition, make_tensor, size

HALF = "SM80_16x8x16_F32F16F16F32_TN"
FMA = TiledMMA("UniversalFMA<float>", (16, 8, 1))


def filled(layout, dtype, seed=0):
    return make_tensor(np.random.default_rng(seed).integers(-3, 4, layout.cosize()).astype(dtype), layout)


def rows(*shape):
    return Layout(shape, (shape[1], 1))


@emit.kernel
def through_shared(x, y, *, layout, **options):
    staged = emit.shared(x.dtype, layout)
    emit.cooperative_copy(thread_idx.x, x, staged, **options)
    emit.cp_async_commit()
    emit.cp_async_wait()
    emit.syncthreads()
    emit.cooperative_copy(thread_idx.x, staged, y, **options)


@pytest.mark.parametrize(
    "source, staged, options",
    [
        (rows(32, 64), composition(Swizzle(3, 3, 3), rows(32, 64)), {"asynchronous": True}),
        (rows(31, 27), Layout((31, 27)), {"threads": 20}),
        (Layout((3, (5, 8)), (8, (24, 1))), Layout(((3, 5), 8), ((8, 32), 1)), {"max_bits": 32}),
        (Layout((100, 96)), Layout((100, 96), (1, 104)), {}),
        (Layout(1), Layout(1), {}),
    ],
)
def test_cooperative_copy_between_any_layouts(source, staged, options, backend):
    x, y = filled(source, "float16"), filled(source, "float16", 1)
    through_shared.launch(x, y, grid=1, block=64, backend=backend, layout=staged, **options)
    np.testing.assert_array_equal(y.numpy(), x.numpy())


@pytest.mark.parametrize("max_bits, vector", [(128, "uint4"), (64, "uint2"), (16, None)])
def test_cooperative_copy_takes_the_widest_vector_under_the_cap(max_bits, vector):
    x = filled(rows(32, 64), "float16")
    source = through_shared.compile(x, x, block=64, layout=x.layout, max_bits=max_bits).source
    assert [name for name in ("uint4", "uint2") if name in source] == [vector] * bool(vector)


def test_cooperative_copy_of_run_time_sizes(backend):
    @emit.kernel
    def direct(x, y):
        emit.cooperative_copy(thread_idx.x, x, y)

    x, y = np.arange(35.0).reshape(5, 7), np.zeros((7, 5)).T
    direct.launch(x, y, grid=1, block=8, backend=backend)
    np.testing.assert_array_equal(y, x)


@emit.kernel
def block_gemm(A, B, C, alpha, beta, *, mma, **options):
    t, (sA, sB, sC) = thread_idx.x, (emit.shared(x.dtype, x.layout) for x in (A, B, C))
    for source, staged in ((A, sA), (B, sB), (C, sC)):
        emit.cooperative_copy(t, source, staged)
    emit.syncthreads()
    emit.cooperative_gemm(t, mma, alpha, sA, sB, beta, sC, **options)
    emit.syncthreads()
    emit.cooperative_copy(t, sC, C)


def multiply(mma, layouts, types, backend, alpha=2.0, beta=-3.0, **options):
    """The result, and A, B and C as they were."""
    tensors = [filled(layout, dtype, seed) for seed, (layout, dtype) in enumerate(zip(layouts, types, strict=True))]
    before = [x.numpy().astype(np.float64) for x in tensors]
    block_gemm.launch(*tensors, alpha, beta, grid=1, block=128, backend=backend, mma=mma, **options)
    return tensors[2].numpy(), *before


@pytest.mark.parametrize(
    "mma, shape, inputs, sums",
    [
        (FMA, (88, 20, 12), "float32", "float32"),
        (TiledMMA("SM80_8x8x4_F64F64F64F64_TN", (2, 2, 1)), (88, 36, 24), "float64", "float64"),
        (TiledMMA("SM80_16x8x8_F32TF32TF32F32_TN", (2, 1, 1)), (67, 13, 11), "float32", "float32"),
        (TiledMMA("SM80_16x8x16_F16F16F16F16_TN", (2, 2, 1)), (31, 27, 17), "float16", "float16"),
        (TiledMMA("SM70_8x8x4_F32F16F16F32_NT", (2, 2, 1)), (31, 27, 17), "float16", "float32"),
        (TiledMMA(HALF, (2, 2, 1), (Layout((2, 16), (16, 1)), 32, 16)), (64, 32, 48), "float16", "float16"),
        (FMA, (1, 1, 1), "float16", "float32"),
    ],
)
def test_cooperative_gemm_on_any_shape(mma, shape, inputs, sums, backend):
    m, n, k = shape
    d, a, b, c = multiply(mma, (Layout((m, k)), rows(n, k), Layout((m, n))), (inputs, inputs, sums), backend)
    np.testing.assert_array_equal(d, 2 * a @ b.T - 3 * c)


def test_cooperative_gemm_on_nested_and_swizzled_modes_that_the_tile_does_not_divide(backend):
    layouts = Layout(((3, 7), 10), ((70, 1), 7)), composition(Swizzle(2, 1, 3), rows(12, 10)), rows(21, 12)
    d, a, b, c = multiply(TiledMMA(HALF), layouts, ("float16", "float16", "float32"), backend)
    np.testing.assert_array_equal(d, 2 * a @ b.T - 3 * c)


def test_transforms_never_see_the_padding(backend):
    # Adding to a padded zero would add to the sums.
    transforms = {"a_load": lambda x: x + 1, "b_load": lambda x: x - 2, "c_load": lambda x: x * x, "c_store": abs}
    layouts = Layout((31, 17)), rows(27, 17), Layout((31, 27))
    d, a, b, c = multiply(TiledMMA(HALF, (2, 2, 1)), layouts, ("float16", "int8", "float32"), backend, **transforms)
    np.testing.assert_array_equal(d, abs(2 * (a + 1) @ (b - 2).T - 3 * c * c))


def test_c_is_not_read_when_beta_is_zero(backend):
    layouts = [Layout((16, 8))] * 3
    d, a, b, _ = multiply(
        FMA, (layouts[0], Layout((8, 8)), layouts[2]), ["float32"] * 3, backend, beta=0.0, c_load=lambda x: x * np.inf
    )
    np.testing.assert_array_equal(d, 2 * a @ b.T)


def test_copy_atoms_are_used_when_the_tile_divides(backend):
    mma, layouts = TiledMMA(HALF, (2, 2, 1), (32, 32, 16)), (rows(64, 32), Layout((32, 32)), rows(64, 32))
    atoms = {"a_copy": "SM75_U32x4_LDSM_N", "b_copy": "SM75_U16x8_LDSM_T"}
    atoms |= {"c_load_copy": "SM75_U32x2_LDSM_N", "c_store_copy": "SM90_U32x4_STSM_N"}
    d, a, b, c = multiply(mma, layouts, ["float16"] * 3, backend, **atoms)
    np.testing.assert_array_equal(d, 2 * a @ b.T - 3 * c)
    tensors = [filled(layout, "float16") for layout in layouts]
    source = block_gemm.compile(*tensors, 1.0, 1.0, block=128, mma=mma, **atoms).source
    assert all(name in source for name in ("m8n8.x4.trans", "m8n8.x2.shared", "stmatrix"))


def test_register_form_adds_to_the_fragment_over_a_run_time_depth(backend):
    mma = TiledMMA(HALF, (2, 1, 1))

    @emit.kernel
    def twice(A, B, C, depth):
        t, (sA, sB) = thread_idx.x, (emit.shared(x.dtype, x.layout) for x in (A, B))
        emit.cooperative_copy(t, A, sA)
        emit.cooperative_copy(t, B, sB)
        emit.syncthreads()
        sums = emit.mma_fragment(mma, "C", (32, 16))
        sums.fill(1)
        emit.cooperative_gemm(t, mma, sA, sB, sums)
        parts = (x.view(Layout((x.shape[0], emit.minimum(depth, 32)), (32, 1)), 0) for x in (sA, sB))
        emit.cooperative_gemm(t, mma, *parts, sums, lambda x: -x)
        emit.lang.copy(sums, mma.get_slice(t).partition_C(C))

    a, b, c = filled(rows(32, 32), "float16"), filled(rows(16, 32), "float16", 1), filled(rows(32, 16), "float32")
    twice.launch(a, b, c, 21, grid=1, block=64, backend=backend)
    np.testing.assert_array_equal(c.numpy(), 1 + a.numpy()[:, 21:] @ b.numpy()[:, 21:].T)


def test_unsigned_bytes_are_negative_to_a_signed_instruction(backend):
    a, b = (make_tensor(np.full(size(x), v, np.uint8), x) for x, v in ((rows(16, 32), 200), (rows(8, 32), 1)))
    c = make_tensor(np.zeros(128, np.uint32), rows(16, 8))
    block_gemm.launch(a, b, c, 1, 0, grid=1, block=32, backend=backend, mma=TiledMMA("SM80_16x8x32_S32S8S8S32_TN"))
    assert np.all(c.data == 2**32 - 56 * 32)


@pytest.mark.parametrize(
    "mma, shapes, reason",
    [
        (FMA, ((16, 8), (8, 4), (16, 8)), "K differs"),
        (FMA, ((16, 8), (8, 8), (8, 16)), "is 16x8, unlike"),
        (TiledMMA(HALF, (1, 1, 2)), ((16, 32), (8, 32), (16, 8)), "split K"),
        (TiledMMA(HALF, (4, 2, 1)), ((64, 16), (16, 16), (64, 16)), "needs the threads"),
    ],
)
def test_cooperative_gemm_refuses_what_it_cannot_do(mma, shapes, reason):
    with pytest.raises(emit.TraceError, match=reason):
        multiply(mma, map(Layout, shapes), ["float32"] * 3, "sim")


@pytest.mark.parametrize("shape, orders", [((1, 1, 1), "CFC"), ((5, 1, 7), "FCF"), ((2, 9, 3), "CFC")])
def test_thread_gemm_on_any_small_shape(shape, orders, backend):
    @emit.kernel
    def alone(A, B, C):
        C[:] = emit.thread_gemm(A, B.load(), C)

    m, n, k = shape
    layouts = [
        rows(*s) if order == "C" else Layout(s) for s, order in zip(((m, k), (k, n), (m, n)), orders, strict=True)
    ]
    a, b, c = (filled(layout, "float64", seed) for seed, layout in enumerate(layouts))
    expected = a.numpy() @ b.numpy() + c.numpy()
    alone.launch(a, b, c, grid=1, block=1, backend=backend)
    np.testing.assert_array_equal(c.numpy(), expected)
