"""Loads and stores: edges, views, awkward arrays, gathers and atomics."""

import numpy as np
import pytest

import emit
from emit import tile
from pycute import ceil_div

f16, f32 = np.float16, np.float32


def integers(*shape, dtype=f16, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@tile.kernel
def affine(A, B, Bias, C, *, shape=(64, 64, 32)):
    """C += A @ B + Bias"""
    m, n, (rows, columns, depth) = emit.block_idx.x, emit.block_idx.y, shape
    sums = tile.zeros((rows, columns))
    for k in emit.loop(ceil_div(A.shape[1], depth)):
        sums += tile.load(A, (rows, depth), (m, k)) @ tile.load(B, (depth, columns), (k, n))
    tile.store(C, (m, n), sums + tile.load(Bias, columns, n) + tile.load(C, (rows, columns), (m, n)))


AWKWARD = {
    "plain": lambda x: x.copy(),
    "column-major": np.asfortranarray,
    "offset": lambda x: np.pad(x, ((0, 0), (1, 2)))[:, 1:-2],
    "every other": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}


@pytest.mark.parametrize(("lying", "arch"), [*((lying, "sm_90a") for lying in AWKWARD), ("offset", "sm_80")])
def test_arrays_may_lie_in_any_way(lying, arch, backend):
    a, b, bias, c = integers(72, 40), integers(40, 88, seed=1), integers(88), integers(72, 88, dtype=f32)
    out = AWKWARD[lying](c)
    affine.launch(AWKWARD[lying](a), AWKWARD[lying](b), bias, out, grid=(2, 2), arch=arch, backend=backend)
    assert np.array_equal(out, c + a.astype(f32) @ b + bias)


@pytest.mark.parametrize("dtype", [f16, np.int8])
def test_a_large_awkward_operand_is_repacked_for_tma(dtype, backend, monkeypatch):
    monkeypatch.setattr(tile.repacking, "LEAST_BYTES", 2048)
    a, b = integers(16, 48, dtype=dtype), integers(48, 67, dtype=dtype, seed=1)
    arguments = a, b, np.zeros(67, f32), np.zeros((16, 67), f32)
    options = {"grid": (1, 2), "shape": (16, 64, 32), "backend": backend}
    affine.launch(*arguments, **options)
    assert np.array_equal(arguments[3], a.astype(f32) @ b)
    (way,) = (x.way for x in affine.compile(*arguments, **options).explain().transfers if x.array == "B")
    assert way.startswith("TMA") and "copy" in way


def test_an_empty_sum_and_more_jobs_than_blocks(backend):
    for depth in (0, 8):
        a, b, c = integers(64 * 5, depth), integers(depth, 64), np.ones((64 * 5, 64), f32)
        with emit.simulated_gpu(sms=2):
            affine.launch(a, b, np.zeros(64, f32), c, grid=5, backend=backend)
        assert np.array_equal(c, 1 + a.astype(f32) @ b)


def test_a_product_may_be_stored_to_an_empty_array(backend):
    @tile.kernel
    def squared(A, *results):
        a = tile.load(A, (64, 64), (0, 0))
        for C in results:
            tile.store(C, (0, 0), a @ a)

    a, c = integers(64, 64), np.zeros((64, 64), f32)
    squared.launch(a, c[:0].copy(), c, grid=1, backend=backend)
    assert np.array_equal(c, a.astype(f32) @ a)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_slices_clip_what_is_summed_and_what_is_stored(arch, backend):
    @tile.kernel
    def gram(X, Limits, Out):
        x = X[emit.let(Limits[0]) : emit.let(Limits[1])]
        sums = tile.zeros((64, 64))
        for k in emit.loop(ceil_div(x.shape[0], 32)):
            part = tile.load(x, (32, 64), (k, 0))
            sums += part.T @ part
        tile.store(Out[3:50], (0, 0), sums)

    x, out = integers(100, 64), np.zeros((64, 64), f32)
    gram.launch(x, np.array([7, 77], np.int32), out, grid=1, arch=arch, backend=backend)
    assert np.array_equal(out[3:50], (x[7:77].T.astype(f32) @ x[7:77])[:47])
    assert not out[:3].any() and not out[50:].any()


def test_a_tile_of_a_slice_may_be_anywhere(backend):
    @tile.kernel
    def listed(X, W, Places, Out):
        m, rows = emit.let(Places[emit.block_idx.x]), slice(emit.let(Places[4]), emit.let(Places[5]))
        sums = tile.load(X[rows], (64, 32), (m, 0)) @ tile.load(W, (32, 32), (0, 0))
        tile.store(Out[rows], (m, 0), sums + sums.sum(0))

    x, w, places = integers(200, 32), integers(32, 32), np.array([-1, 1, 2**30, -(2**31), 70, 170], np.int32)
    out, expected = np.zeros((2, 200, 32), f32)
    listed.launch(x, w, places, out, grid=4, backend=backend)
    expected[134:170] = (sums := x[134:170].astype(f32) @ w) + sums.sum(0)
    assert np.array_equal(out, expected)
    assert not any(each.why_not_tma for each in listed.compile(x, w, places, out).explain().transfers)


@pytest.mark.parametrize("depth", [32, 31])
def test_tf32_is_rounded_with_tma_or_without(depth, backend):
    @tile.kernel
    def rounded(A, B, C):
        a, b = (tile.load(X, (64, 32), (0, 0)).astype(emit.tfloat32) for X in (A, B))
        tile.store(C, (0, 0), a @ b.T)

    a, c = np.full((64, depth), 1 - 2.0**-13, f32), np.zeros((64, 64), f32)
    rounded.launch(a, a.copy(), c, grid=1, backend=backend)
    assert (c == depth).all()


def test_what_lies_outside_reads_as_the_fill(backend):
    @tile.kernel
    def shifted(X, Out):
        tile.store(Out, (0, 0), tile.load(X, (8, 12), (0, 0), fill=9) + tile.load(X, (8, 12), (-1, 0), fill=100))

    x, out = integers(5, 7, dtype=f32), np.zeros((8, 12), f32)
    shifted.launch(x, out, grid=1, backend=backend)
    assert np.array_equal(out, np.pad(x, ((0, 3), (0, 5)), constant_values=9) + 100)


def test_gathered_rows_feed_a_product_and_are_scattered_back(backend):
    @tile.kernel
    def routed(X, Rows, W, Out):
        rows, sums = tile.load(Rows, 64, 0, fill=-1), tile.zeros((64, 32))
        for k in emit.loop(ceil_div(X.shape[1], 32)):
            sums += tile.load(X, (64, 32), (rows, k)) @ tile.load(W, (32, 32), (k, 0))
        tile.store(Out, (rows, 0), sums, combine="add")

    x, w, out = integers(20, 72), integers(72, 32), np.zeros((20, 32), f32)
    rows = np.random.default_rng(0).integers(0, 20, 50).astype(np.int32)
    routed.launch(x, rows, w, out, grid=1, backend=backend)
    assert np.array_equal(out, np.bincount(rows, minlength=20)[:, None] * (x.astype(f32) @ w))


@pytest.mark.parametrize("combine", ["add", "max", "min"])
def test_gather_and_scatter(combine, backend):
    @tile.kernel
    def binned(Table, Keys, Out):
        keys = tile.load(Keys, (6, 20), (emit.block_idx.x, 0))
        tile.scatter(Out, keys % 5, tile.gather(Table, keys, fill=2), combine)

    table, keys, out = integers(9, dtype=f32), integers(12, 20, dtype=np.int32) * 4, np.zeros(5, f32)
    binned.launch(table, keys, out, grid=2, backend=backend)
    expected = np.zeros(5, f32)
    values = np.where((keys >= 0) & (keys < 9), table[keys % 9], 2)
    {"add": np.add, "max": np.maximum, "min": np.minimum}[combine].at(expected, keys % 5, values)
    assert np.array_equal(out, expected)


def test_unsigned_indices_of_64_bits_may_lie_far_outside(backend):
    @tile.kernel
    def moved(X, Places, Gathered, Scattered):
        places = tile.load(Places, 4, 0)
        tile.store(Gathered, 0, tile.gather(X, places, fill=9))
        tile.scatter(Scattered, places, tile.load(X, 4, 0))

    gathered, scattered = np.zeros((2, 4), f32)
    places = np.uint64([1, 2**64 - 1, 2**63, 2**63 + 2])
    moved.launch(f32([5, 6, 7, 8]), places, gathered, scattered, grid=1, backend=backend)
    assert (gathered.tolist(), scattered.tolist()) == ([6, 9, 9, 9], [0, 5, 0, 0])


def test_a_block_sees_its_own_stores(backend):
    @tile.kernel
    def turned(X):
        for _ in emit.loop(3):
            tile.store(X, (0, 0), tile.load(X, (48, 48), (0, 0)).T + tile.arange(48))

    x = expected = integers(48, 48, dtype=f32)
    for _ in range(3):
        expected = expected.T + np.arange(48)
    turned.launch(x, grid=1, backend=backend)
    assert np.array_equal(x, expected)


def test_a_load_after_a_loop_does_not_hold_up_one_before_it(backend):
    @tile.kernel
    def framed(A, B, C):
        tile.hint(stages=2)
        before, sums = tile.load(B, (16, 16), (0, 0)), tile.zeros((64, 16))
        for k in emit.loop(4):
            sums += tile.load(A, (64, 16), (0, k)) @ before
        after = tile.load(B, (16, 16), (1, 0))
        with emit.when(A.shape[0] > 1):
            sums += tile.load(A, (64, 16), (0, 0)) @ after
        tile.store(C, (0, 0), sums)

    a, b, c = integers(64, 64), integers(32, 16), np.zeros((64, 16), f32)
    framed.launch(a, b, c, grid=1, backend=backend)
    assert np.array_equal(c, a.astype(f32).reshape(64, 4, 16).sum(1) @ b[:16] + a[:, :16] @ b[16:])
