"""Recasting across widths, 4-bit types, packed arithmetic, and pointers from a table."""

import itertools
import operator
import re

import numpy as np
import pytest

import emit
import pycute
from emit import dtypes, lang
from emit.isa.convert import converted
from emit.lang import tensor_at
from pycute import Layout, Swizzle, composition, local_tile, make_tensor, recast

HALVES = (emit.float16, emit.bfloat16)
BYTES = np.random.default_rng(0).permutation(256).astype(np.uint8)
# How a thread's 16 elements lie among its nibbles: in order, with neighbours 16 bits apart, and anyhow.
ORDERS = {"natural": Layout(16), "apart": Layout((2, 4, 2), (4, 1, 8)), "scattered": Layout((2, 8), (8, 1))}


def run(function, backend, *arrays, block=1, grid=1, **options):
    emit.kernel(function).launch(*arrays, grid=grid, block=block, backend=backend, **options)


def mine(tensor, count):
    return local_tile(tensor, count, emit.thread_idx.x)


def unpacked(data, dtype):
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1).view(dtype)


def assert_same_bits(actual, expected):
    actual, expected = (np.where(x != x, 0.5, x.astype(np.float64)) for x in (actual, expected))
    np.testing.assert_array_equal(actual.view(np.uint64), expected.view(np.uint64))


@pytest.mark.parametrize("space", ["global", "shared", "swizzled", "registers"])
@pytest.mark.parametrize(
    "old, new", [("uint8", "float32"), ("int64", "int8"), ("float16", "uint32"), ("int32", "uint32")]
)
def test_recast_reads_and_writes_the_same_bytes(backend, space, old, new):
    def swap(X, Y):
        held = X
        if space != "global":
            layout = composition(Swizzle(1, 4, 1), X.layout) if space == "swizzled" else X.layout
            held = (emit.registers if space == "registers" else emit.shared)(X.dtype, layout)
            held[:] = X
        seen = recast(held, new)
        Y[:] = seen
        seen[1, 1] = seen[0, 0]
        X[:] = held.load()

    x = (BYTES % 100).view(old).reshape(4, -1)
    expected, y = x.view(new).copy(), np.zeros_like(x.view(new))
    run(swap, backend, make_tensor(x), make_tensor(y))
    np.testing.assert_array_equal(y, expected)
    expected[1, 1] = expected[0, 0]
    np.testing.assert_array_equal(x.view(new), expected)


def test_a_recast_tile_still_masks_itself(backend):
    def both(X, Narrow, Wide):
        tile = local_tile(X, (2, 16), (1, 0))
        for Y in (Narrow, Wide):
            seen = recast(tile, Y.dtype)
            Y[:] = seen.load(where=emit.inside(seen))

    x, padded = BYTES[:48].view(np.uint16).reshape(3, 8)[:, :6], np.zeros((2, 16), np.uint16)
    padded[0, :6] = x[2]
    results = np.ones((2, 32), np.uint8), np.ones((2, 8), np.uint32)
    run(both, backend, x, *map(make_tensor, results))
    assert [y.tobytes() for y in results] == [padded.tobytes()] * 2


def test_a_whole_argument_is_recast(backend):
    def first_columns(X, Y):
        Y[:] = recast(X, emit.uint16)[0:4, 0:2]

    x, y = BYTES.reshape(8, 32), np.zeros((4, 2), np.uint16)
    run(first_columns, backend, x, make_tensor(y))
    np.testing.assert_array_equal(y, x.view(np.uint16)[:4, :2])


def test_a_length_that_a_wider_type_does_not_divide_is_a_broken_promise():
    with pytest.raises(emit.KernelFault, match=r"7 of .* are no whole number of"):
        run(lambda X: recast(X, emit.int32).__setitem__(0, 1), "sim", np.zeros(7, np.int16))


def test_a_race_is_seen_through_a_recast():
    def clash(X):
        staged = emit.shared(emit.uint32, 2)
        staged[emit.thread_idx.x] = 1
        X[emit.thread_idx.x] = recast(staged, emit.uint8)[7]

    with pytest.raises(emit.KernelFault, match="race"):
        run(clash, "sim", np.zeros(2, np.uint8), block=2)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", dtypes.PACKED, ids=str)
def test_4_bit_values_convert_exactly(backend, kind, order):
    def widen(X, outs):
        x = composition(mine(recast(X, kind), 16), ORDERS[order]).load()
        for Y in outs:
            mine(Y, 16)[:] = x.astype(Y.dtype)

    outs = [np.zeros(512, t) for t in (*HALVES, emit.float32, emit.int32, emit.float8_e4m3fn, emit.float64)]
    run(widen, backend, BYTES.view(np.int32), outs, block=32)
    values = unpacked(BYTES, kind).astype(np.float32).reshape(32, 16)[:, ORDERS[order].offsets()].ravel()
    for y in outs:
        assert_same_bits(y, values.astype(y.dtype))
    np.testing.assert_array_equal(recast(make_tensor(BYTES), kind).numpy(), unpacked(BYTES, kind))


@pytest.mark.parametrize("kind", dtypes.PACKED, ids=str)
@pytest.mark.parametrize("source", [emit.float32, emit.float64, emit.int32], ids=str)
def test_values_are_packed_to_4_bits(backend, kind, source):
    x = np.append(np.arange(-80, 80) / 8, [1e9, -1e9, 0.25 + 2**-40, -0.0] * 8).astype(source)
    y = np.zeros(len(x) // 2, np.uint8)
    run(lambda X, Y: lang.copy(mine(X, 6).astype(kind), mine(recast(Y, kind), 6)), backend, x, y, block=32)
    if kind == dtypes.float4_e2m1fn:
        sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        nearest = [min(range(8), key=lambda code: (abs(sizes[code] - abs(value)), code % 2)) for value in x.tolist()]
        expected = np.copysign(sizes[nearest], x)
    else:
        least = -8 if kind == dtypes.int4 else 0
        expected = (x - least) % 16 + least if source == emit.int32 else np.clip(x.astype(int), least, least + 15)
    assert_same_bits(unpacked(y, kind), expected)


def test_single_nibbles_are_read_anywhere_and_written_in_registers(backend):
    def nibbles(X, Y, Z):
        W, t = recast(X, emit.int4), emit.thread_idx.x
        ragged = local_tile(W[1:10], 3, t)
        held = emit.registers(emit.int4, (2, 3))
        held[0, :] = ragged.load(where=emit.inside(ragged), fill=-8)
        held[1, :] = [7, t, W[t]]
        mine(Y, 6)[:] = held - 1
        mine(recast(Z, emit.int4), 6)[:] = held

    y, z, w = np.zeros(24, np.int32), np.zeros(12, np.uint8), unpacked(BYTES, emit.int4).astype(int)
    run(nibbles, backend, BYTES, y, z, block=4)
    expected = np.stack([[*w[1:10], -8, -8, -8], np.ravel([[7, t, w[t]] for t in range(4)])], axis=-1).ravel()
    assert (y + 1).tolist() == unpacked(z, emit.int4).astype(int).tolist() == expected.tolist()


@pytest.mark.parametrize("mover", [lang.copy, emit.copy_async])
def test_4_bit_tiles_pass_through_swizzled_shared_memory(backend, mover):
    def staged(X, Y):
        held = emit.shared(emit.uint4, composition(Swizzle(1, 5, 1), Layout((4, 64), (64, 1))))
        row = local_tile(recast(X, emit.uint4), (4, 64), (0, 0))[emit.thread_idx.x, :]
        mover(row, held[emit.thread_idx.x, :], where=emit.inside(row))
        emit.cp_async_commit()
        emit.cp_async_wait()
        emit.syncthreads()
        Y[:, emit.thread_idx.x] = local_tile(held, (4, 16), (0, emit.thread_idx.x))[:, 1]

    x, y = BYTES[:96].reshape(3, 32)[:, :19], np.ones((4, 4), np.float32)
    run(staged, backend, x, make_tensor(y), block=4)
    np.testing.assert_array_equal(y, np.pad(unpacked(x, np.uint8), ((0, 1), (0, 26)))[:, 1::16])


def test_fp4_is_scaled_by_e8m0(backend):
    def dequantise(X, Scales, Y):
        scale = recast(Scales, emit.float8_e8m0fnu)[emit.thread_idx.x]
        mine(Y, 16)[:] = mine(recast(X, emit.float4_e2m1fn), 16).astype(Y.dtype) * scale

    scales, y = np.uint8([0, 1, 254, 255, *range(113, 141)]), np.zeros(512, emit.bfloat16)
    run(dequantise, backend, BYTES, scales, y, block=32)
    factors = np.where(scales == 255, np.nan, 2.0 ** (scales - 127.0)).repeat(16)
    assert_same_bits(y, converted(emit.bfloat16, unpacked(BYTES, emit.float4_e2m1fn).astype(float) * factors))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_pairs_give_what_single_elements_do(backend, dtype):
    operations = [
        operator.add,
        operator.sub,
        operator.mul,
        emit.minimum,
        emit.maximum,
        lambda a, b: emit.fma(a, b, -abs(a)),
    ]

    def both(A, B, Pairs, Singles):
        a, b = (local_tile(X, (2, 2), (emit.thread_idx.x, 0)).load() for X in (A, B))
        for k, op in enumerate(operations):
            pairs, singles = (local_tile(Y[k, :, :], (2, 2), (emit.thread_idx.x, 0)) for Y in (Pairs, Singles))
            pairs[:] = op(a, b[0:1, :])
            for m, n in itertools.product(range(2), repeat=2):
                singles[m, n] = op(a[m, n], b[0, n])

    a, b = np.random.default_rng(0).integers(0, 2**16, (2, 512, 2), np.uint16).view(dtype)
    b[::4] = a[::4]
    pairs, singles = np.zeros((2, len(operations), 512, 2), dtype)
    run(both, backend, a, b, pairs, singles, block=256)
    with np.errstate(invalid="ignore"):
        assert_same_bits(pairs, singles)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "kind, order", [("uint4", "apart"), ("int4", "natural"), ("float4_e2m1fn", "apart"), ("int8", "natural")]
)
def test_dequantising_needs_no_conversion_instruction(dtype, kind, order):
    @emit.kernel
    def dequantise(X, Scales, Y):
        x = composition(mine(recast(X, kind), 16), ORDERS[order])
        mine(Y, 16)[:] = (x.astype(dtype) - 8) * Scales[emit.thread_idx.x]

    ptx = dequantise.compile(BYTES, np.zeros(32, dtype), np.zeros(512, dtype), block=32, arch="sm_90").ptx
    assert not re.search(r"cvt\S*\.b?f(16|32)", ptx) and ptx.count("mul.rn.") == 8
    assert ("prmt" in ptx) == (order == "natural")
    assert ("sub.rn." in ptx) == (kind not in ("uint4", "int4"))  # A zero point is part of the conversion.


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("kind, order", [("uint4", "apart"), ("int4", "natural")])
def test_a_zero_point_gives_what_subtracting_it_would(backend, dtype, kind, order):
    points = 8, -64, 64, 65, 1000, 7.5, 0

    def subtract(X, Folded, Apart):
        x = composition(mine(recast(X, kind), 16), ORDERS[order]).load()
        for row, point in enumerate(points):
            mine(Folded[row, :], 16)[:] = x.astype(dtype) - point
            mine(Apart[row, :], 16)[:] = x.astype(dtype) - emit.full(1, point, dtype)
        changed = x.astype(dtype)
        changed[3] = 100
        mine(Folded[len(points), :], 16)[:] = changed + 1
        mine(Apart[len(points), :], 16)[:] = changed + emit.full(1, 1, dtype)

    folded, apart = np.zeros((2, len(points) + 1, 512), dtype)
    run(subtract, backend, BYTES, folded, apart, block=32)
    assert_same_bits(folded, apart)
    assert folded[-1, 3] == 101 and len(np.unique(folded[0].astype(np.float32))) == 16


def test_pointers_from_a_table(backend):
    def gather(table, sizes, Y, arrays):
        g = emit.block_idx.x
        X = tensor_at(table[g], emit.float32, sizes[g], align=16, within=arrays)
        tile = mine(X, 4)
        mine(Y[g, :], 4)[:] = tile.load(where=emit.inside(tile))
        lang.copy(emit.full(4, -1.0), tile, where=emit.inside(tile))

    sizes = np.int32([5, 16, 1])
    arrays = [np.arange(1, 1 + n, dtype=np.float32) for n in sizes]
    expected = [np.pad(x, (0, 16 - len(x))) for x in arrays]
    if backend == "cuda":
        arrays = [emit.to_device(x) for x in arrays]
    table = np.array([x.__cuda_array_interface__["data"][0] if backend == "cuda" else x.ctypes.data for x in arrays])
    y = np.ones((3, 16), np.float32)
    if backend == "cuda":
        table, sizes, y = map(emit.to_device, (table, sizes, y))
    run(gather, backend, table, sizes, y, arrays, grid=3, block=4)
    result, *overwritten = (x.numpy() if backend == "cuda" else x for x in (y, *arrays))
    np.testing.assert_array_equal(result, expected)
    assert all((x == -1).all() for x in overwritten)
    if backend == "sim":
        with pytest.raises(emit.KernelFault, match="out of bounds"):
            run(gather, backend, table, sizes, y, arrays[:2], grid=3, block=4)
        source = emit.kernel(gather).compile(table, sizes, y, arrays, block=4, arch="sm_90")
        assert "ld.global.v4" in source.ptx and "st.global.v4" in source.ptx


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda W: W.__setitem__(3, 1), "written in whole bytes"),
        (lambda W: lang.copy(emit.full(4, 1, W.dtype), W[0:4], where=lambda i: i < 3), "written in whole bytes"),
        (lambda W: emit.atomic_add(W, 0, 1), "int4"),
        (lambda W: recast(W[1:3], emit.uint8), "multiple of 2"),
        (lambda W: recast(emit.full(2, 1, emit.uint8), emit.bool_), "no bool"),
        (lambda W: W[0:2].fill(W[0:2] * 0.5), "lose its fractions"),
    ],
)
def test_misuse_names_the_line(mistake, message):
    def kernel(X):
        mistake(recast(X, emit.int4))

    with pytest.raises(emit.TraceError, match=f"test_narrow_types.py:{mistake.__code__.co_firstlineno}: .*{message}"):
        emit.kernel(kernel).compile(BYTES, block=32)


def test_4_bit_values_can_be_printed_shuffled_and_summed(capfd):
    def show(X):
        x = mine(recast(X, emit.int4), 2)
        swapped, total = emit.shuffle_xor(x, 1), emit.reduce(x, "sum")
        with emit.when(emit.thread_idx.x == 0):
            emit.printf("{} {} {} {}", x, swapped, total, recast(X, emit.float8_e8m0fnu)[2])

    run(show, "sim", np.uint8([0x87, 0x21, 128, *[0] * 29]), block=32)
    assert capfd.readouterr().out == "[7, -8] [1, 2] -1 2\n"


def test_an_array_of_4_bit_values_is_refused():
    with pytest.raises(TypeError, match=r"pycute\.recast"):
        run(lambda X: None, "sim", np.zeros(4, emit.int4))


def test_the_host_packs_as_kernels_do():
    packed = np.zeros((2, 4), np.uint8)
    values = recast(make_tensor(packed), emit.uint4)
    values[:] = np.arange(16).reshape(2, 8)
    values[1, 3] = 0
    assert packed.tobytes().hex() == "10325476" + "980adcfe"
    assert recast(values[1, 4:], np.uint16)[0] == 0xFEDC
    with pytest.raises(pycute.LayoutError, match="middle of a byte"):
        recast(values[0, 1:3], np.uint8)
