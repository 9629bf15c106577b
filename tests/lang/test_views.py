"""Slices with limits, masks that a tile makes for itself, coordinates as values, and misaligned rows."""

import itertools

import numpy as np
import pytest

import emit
import pycute
from emit import lang
from emit.lang import aligned, coordinates, inside, tensor_at
from emit.lang.arithmetic import Elementwise
from pycute import (
    Layout,
    ceil_div,
    copy_atom,
    local_partition,
    local_tile,
    make_identity_tensor,
    make_tensor,
    recast,
)
from pycute.tensor import domain_offset

COPY = pycute.make_tiled_copy(copy_atom("UniversalCopy<uint128_t>", 16), Layout((4, 2), (2, 1)), (1, 8))


def run(function, backend, *arrays, block=1, grid=1):
    emit.kernel(function).launch(*arrays, grid=grid, block=block, backend=backend)


def numbered(*shape, dtype=np.int16):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_ragged_groups_mask_themselves(backend, kind):
    def groups(X, ends, Y):
        g = emit.block_idx.x
        src, dst = (t[ends[g] : ends[g + 1]] for t in (X, Y))
        for m in emit.loop(ceil_div(src.shape[0], 4)):
            x, y = (COPY.get_slice(emit.thread_idx.x).partition_S(local_tile(t, (4, 16), (m, 0))) for t in (src, dst))
            rows, columns = coordinates(x)
            lang.copy((x.load(where=inside(x)) + 1000 * rows + columns).astype(Y.dtype), y, where=inside(y))

    x, ends = numbered(12, 16)[:, :13], np.array([1, 1, 6, 7, 40, 30], kind)
    y, expected = np.zeros((2, 12, 16), np.int16)
    run(groups, backend, x, ends, y[:, :13], block=8, grid=5)
    for start, stop in itertools.pairwise(ends):
        rows, columns = np.indices(x[start:stop].shape)
        expected[start:stop, :13] = x[start:stop] + 1000 * rows + columns
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("cut", [np.s_[2:], np.s_[:3, 1:], np.s_[1:99:2, ::3], np.s_[2, 1:4], np.s_[1:3, 4]], ids=str)
def test_slices_are_numpys(backend, cut):
    x = numbered(5, 7)
    np.testing.assert_array_equal(make_tensor(x)[cut].numpy(), x[cut])
    y = np.zeros_like(x[cut])
    run(lambda X, Y: lang.copy(X[cut], Y), backend, make_tensor(x), make_tensor(y))
    np.testing.assert_array_equal(y, x[cut])
    assert make_identity_tensor((5, 7))[cut][0] == tuple(i[cut].flat[0] for i in np.indices(x.shape))


def test_a_slice_of_fixed_length_fits_registers(backend):
    def shift(X, Y, i):
        Y[0:4] = X[i : i + 4] * 2
        Y[4:8] = X[i + 3 : i + 7].load(where=inside(X[i + 3 : i + 7]), fill=-1)

    x, y = numbered(7), np.zeros(8, np.int16)
    run(shift, backend, x, y, 2)
    assert y.tolist() == [6, 8, 10, 12, 6, 7, -1, -1]
    with pytest.raises(emit.KernelFault, match="4 elements is cut to 3"):
        run(shift, "sim", x, y, 4)


def test_a_negative_limit_is_a_broken_promise():
    with pytest.raises(emit.KernelFault, match="start is -2"):
        run(lambda X, n: X[n[0] :].__setitem__(0, 1), "sim", numbered(7), np.int32([-2]))


def test_a_slice_of_a_ragged_tile_keeps_both_edges(backend):
    def part(X, Y):
        tile = local_tile(local_tile(X, 8, emit.block_idx.x)[1:6], 8, 0)
        Y[emit.block_idx.x, 0:8] = tile.load(where=inside(tile))

    y = np.ones((2, 8), np.int16)
    run(part, backend, numbered(11), y, grid=2)
    assert y.tolist() == [[2, 3, 4, 5, 6, 0, 0, 0], [10, 11, 0, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("by", [-9, -8, -1, 0, 3])
@pytest.mark.parametrize("how", ["load", "identity", "cp.async"])
def test_an_offset_domain_is_masked_at_both_ends(backend, by, how):
    def halo(X, Y):
        def part(tensor):
            return COPY.get_slice(emit.thread_idx.x).partition_S(local_tile(tensor, (4, 32), (0, 0)))

        x, coords = (part(domain_offset((-1, by), t)) for t in (X, make_identity_tensor(X.shape)))
        if how == "cp.async":
            staged = part(emit.shared(X.dtype, Layout((4, 32), (32, 1))))
            emit.copy_async(x, staged, where=inside(x))
            emit.cp_async_commit()
            emit.cp_async_wait()
            lang.copy(staged, part(Y))
        else:
            lang.copy(x.load(where=inside(x) if how == "load" else inside(coords, X.shape)), part(Y))

    x, y = numbered(2, 24)[:, :19], np.ones((4, 32), np.int16)
    run(halo, backend, x, y, block=8)
    np.testing.assert_array_equal(y, np.pad(x, ((1, 1), (9, 32)))[:, 9 + by : 41 + by])


def test_an_identity_tensor_computes(backend):
    def values(Y, n):
        column = local_partition(make_identity_tensor((8,)), Layout(2), emit.thread_idx.x)
        results = [
            column,
            column * 0.5,
            10 - column,
            column == n,
            emit.where(column < n, column, -1),
            emit.exp2(column),
        ]
        for row, result in enumerate(results):
            local_partition(Y[row, 0:8], Layout(2), emit.thread_idx.x)[:] = result

    y, i = np.zeros((6, 8), np.float32), np.arange(8)
    run(values, backend, make_tensor(y), 3, block=2)
    np.testing.assert_allclose(y, [i, i * 0.5, 10 - i, i == 3, np.where(i < 3, i, -1), 2.0**i], rtol=1e-6)
    assert make_identity_tensor(4) != 3  # Outside a kernel, nothing has changed.


def test_coordinates_of_nested_modes_are_their_indices(backend):
    def where_am_i(X, Y):
        rows, columns = coordinates(local_tile(X, (2, 2), (1, 1)))
        Y[:] = 10 * rows + columns

    y = np.zeros((2, 2), np.int32)
    run(where_am_i, backend, make_tensor(numbered(24), Layout(((2, 3), 4), ((12, 1), 3))), make_tensor(y))
    assert y.tolist() == [[22, 23], [32, 33]]


@emit.kernel
def scale_rows(X, Y):
    x_row, y_row = aligned(X[emit.block_idx.x, :], Y[emit.block_idx.x, :])
    for k in emit.loop(ceil_div(x_row.shape[0], 8 * 32)):
        x, y = (local_tile(row, 8, 32 * k + emit.thread_idx.x) for row in (x_row, y_row))
        _, column = coordinates(x)
        lang.copy((x.load(where=inside(x)) + column % 5).astype(Y.dtype), y, where=inside(y))


@pytest.mark.parametrize("columns, start", [(2, 0), (7, 3), (257, 0), (601, 5), (512, 0)])
def test_misaligned_rows_move_in_whole_vectors(backend, columns, start):
    memory = np.zeros((2, 9 * 608), emit.bfloat16)
    x, y = (row[start : start + 9 * columns].reshape(9, columns) for row in memory)
    x[:] = np.random.default_rng(0).integers(0, 100, x.shape)
    scale_rows.launch(x, y, grid=9, block=32, backend=backend)
    np.testing.assert_array_equal(y, x + np.arange(columns) % 5)
    assert memory[1].astype(int).sum() == y.astype(int).sum()
    assert not scale_rows.compile(x, y, block=32).program.narrowings


MASKS = {
    "and a condition": (lambda m, t, n: (n > 0) & m & (n < 9), lambda m, x: m),
    "and a false one": (lambda m, t, n: m & (n < 0), lambda m, x: m & False),
    "or a condition": (lambda m, t, n: m | (n > 0), lambda m, x: m | True),
    "negated": (lambda m, t, n: ~m | emit.logical_not(m | True), lambda m, x: ~m),
    "and a fragment": (lambda m, t, n: m & (t.load(where=m) != 2), lambda m, x: m & (x != 2)),
    "a fragment or": (lambda m, t, n: (coordinates(t)[0] == 7) | m, lambda m, x: m | (x == 7)),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_combine(backend, name):
    @emit.kernel
    def mark(X, Y, n):
        tile = local_tile(X[0:n], 8, 0)
        lang.copy(emit.full(8, 1, Y.dtype), local_tile(Y, 8, 0), where=MASKS[name][0](inside(tile), tile, n))

    x, y = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    mark.launch(x, y, 5, grid=1, block=1, backend=backend)
    np.testing.assert_array_equal(y, MASKS[name][1](x < 5, x))


def test_the_mask_of_one_element_is_a_condition_but_not_pythons(backend):
    @emit.kernel
    def count(X, *, python):
        x = local_tile(X[0:3], 1, emit.thread_idx.x)
        assert inside(pycute.make_identity_tensor(4), 3)
        with emit.when(bool(inside(x)) if python else inside(x)):
            x[0] += 1

    x = np.zeros(8, np.int32)
    count.launch(x, grid=1, block=8, python=False, backend=backend)
    assert x.tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    with pytest.raises(emit.TraceError, match=r"test_views.py:\d+: <the mask .* known only at run time"):
        count.compile(x, block=8, python=True)


@pytest.mark.parametrize(
    "mistake, advice",
    [
        (lambda X, t: X[t, 0], "tile.gather"),
        (lambda X, t: emit.atomic_add(X, (t, 0), 1), "tile.gather"),
        (lambda X, t: X[0, 0:8].fill(t), "tile.store"),
    ],
)
def test_a_tile_is_neither_an_index_nor_a_fragment(mistake, advice):
    with pytest.raises(emit.TraceError, match=advice):
        emit.kernel(lambda X: mistake(X, Elementwise())).compile(np.zeros((8, 8), np.int32), block=32)


def test_rows_that_are_not_misaligned_alike_are_a_fault():
    x, y = numbered(2, 40)
    with pytest.raises(emit.KernelFault, match="misaligned"):
        scale_rows.launch(x[None, :33], y[None, 1:34], grid=1, block=32, backend="sim")


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda X: X[-3:], "do not count from the end"),
        (lambda X: X[::-1], "must be positive"),
        (lambda X: X[3:3], "empty"),
        (lambda X: X[0.5:], "expected an integer"),
        (lambda X: X[1:].load(), "known only at run time"),
        (lambda X: emit.registers(emit.int32, Layout(((2, 2),), ((2, 1),)))[1:3], "several strides"),
        (lambda X: inside(X.view(Layout(4), 0)), "cut an identity tensor"),
        (lambda X: inside(X, X.shape), "identity tensor"),
        (lambda X: make_identity_tensor((2, 2)) + 1, "emit.coordinates"),
        (lambda X: aligned(X), "one contiguous row"),
        (lambda X: aligned(X[:, 0]), "one contiguous row"),
        (lambda X: recast(X[:, 0], emit.int8), "no mode of stride 1"),
        (lambda X: recast(X[0, 1:5], emit.int32), "multiple of 2"),
        (lambda X: recast(X[0, 0:3], emit.int32), "whole rising runs"),
        (lambda X: recast(X, np.complex64), "two real tensors"),
        (lambda X: tensor_at(X[0, 0], emit.int8, 4), "64-bit"),
        (lambda X: tensor_at(64, emit.int32, 4, align=2), "at least the 4 bytes"),
        (lambda X: tensor_at(64, emit.int32, 4, within=[3]), "passed to the kernel"),
    ],
)
def test_misuse_names_the_line(mistake, message):
    def kernel(X):
        mistake(X)

    with pytest.raises(emit.TraceError, match=f"test_views.py:{mistake.__code__.co_firstlineno}: .*{message}"):
        emit.kernel(kernel).compile(numbered(4, 8), block=1)


def test_masks_compare_and_broadcast_and_coordinates_pick(backend):
    @emit.kernel
    def picked(X, Y):
        tile, first = local_tile(X, 4, 0), emit.inside(local_tile(X, 1, 0))
        exists = emit.inside(tile)
        Y[0, 0:4] = emit.where(exists == False, 1, 0)  # noqa: E712
        Y[1, 0:4] = emit.where(exists != emit.inside(local_tile(X[1:], 4, 0)), 1, 0)
        Y[2, 0:4] = emit.gather(X, emit.coordinates(tile)[0], where=exists, fill=9)
        lang.copy(emit.full(4, 1), Y[3, 0:4], where=first)

    y = np.zeros((4, 4), np.int32)
    picked.launch(np.int32([5, 6, 7]), y, grid=1, block=1, backend=backend)
    assert y.tolist() == [[0, 0, 0, 1], [0, 0, 1, 0], [5, 6, 7, 9], [1, 1, 1, 1]]
