"""Reductions, shuffles, atomics, printing and user instructions, against numpy."""

import numpy as np
import pytest

import emit
from emit import lang
from pycute import Layout, TiledMMA, copy_atom, local_partition, local_tile, make_tiled_copy, wgmma_atom

NUMPY = {"sum": np.sum, "max": np.max, "min": np.min, "xor": np.bitwise_xor.reduce}
MMA = "SM80_16x8x16_F32F16F16F32_TN"
WORDS = copy_atom("UniversalCopy<uint32_t>", 32)


def integers(*shape):
    return np.random.default_rng(0).integers(-1000, 1000, shape).astype(np.int32)


def part(over, tensor):
    if isinstance(over, Layout):
        return local_partition(tensor, over, emit.thread_idx.x)
    view = over.get_slice(emit.thread_idx.x)
    return view.partition_C(tensor) if isinstance(over, TiledMMA) else view.partition_D(tensor)


# Rows that lie in one thread, in one warp, across warps, and across thread counts that are no power of two.
OWNERS = [
    (TiledMMA(MMA), 32, (32, 24)),
    (TiledMMA(MMA, (2, 2, 1)), 128, (64, 32)),
    (TiledMMA(MMA, (1, 3, 1), (16, Layout((2, 4, 3, 2), (1, 4, 16, 2)), 16)), 96, (16, 48)),
    (TiledMMA(wgmma_atom(24, "float16"), (2, 1, 1)), 256, (128, 24)),
    (make_tiled_copy(WORDS, Layout((4, 16), (16, 1)), (2, 4)), 64, (16, 128)),
    (make_tiled_copy(WORDS, Layout((1, 512)), (1, 3)), 512, (2, 1536)),
    (Layout((5, 6), (6, 1)), 30, (10, 18)),
    (Layout((32, 3)), 96, (32, 6)),
]


@pytest.mark.parametrize("mode", [0, 1, None])
@pytest.mark.parametrize(("over", "threads", "tile"), OWNERS)
def test_every_owner_gets_its_row(backend, over, threads, tile, mode):
    @emit.kernel
    def centre(X, Y):
        x, y = (part(over, local_tile(t, tile, (0, 0))) for t in (X, Y))
        y[:] = x - emit.reduce(x, "sum", mode, over=over) + emit.reduce(x, "max", mode, over=over)

    x = integers(*tile)
    y = np.zeros_like(x)
    centre.launch(x, y, grid=1, block=threads, backend=backend)
    np.testing.assert_array_equal(y, x - x.sum(mode, keepdims=True) + x.max(mode, keepdims=True))


@pytest.mark.parametrize("threads", [1, 20, 32, 96, 1024])
@pytest.mark.parametrize("op", ["sum", "xor"])
def test_block_reduce_in_a_loop(backend, threads, op):
    @emit.kernel
    def totals(X, Y):
        for row in emit.loop(X.shape[0]):
            Y[row, emit.thread_idx.x] = emit.block_reduce(X[row, emit.thread_idx.x], op)

    x = integers(3, threads)
    y = np.zeros_like(x)
    totals.launch(x, y, grid=1, block=threads, backend=backend)
    np.testing.assert_array_equal(y, np.broadcast_to(NUMPY[op](x, axis=1, keepdims=True), x.shape))


def test_narrow_types_are_summed_wide(backend):
    @emit.kernel
    def total(X, Y):
        x = local_tile(X, (64,), (emit.thread_idx.x,))
        Y[emit.thread_idx.x, 0] = emit.warp_reduce(emit.reduce(x > 0), lanes=8)
        Y[emit.thread_idx.x, 1] = emit.reduce(x)

    x = np.ones(32 * 64, np.float16)
    x[::64], x[1::64] = 2048, 2  # in float16, 2048 + 1 is 2048
    y = np.zeros((32, 2), np.float32)
    total.launch(x, y, grid=1, block=32, backend=backend)
    assert (y == [512, 2112]).all()


def test_shuffles_and_votes(backend):
    @emit.kernel
    def exchange(X, Y):
        t = emit.thread_idx.x
        x = X[t]
        results = [emit.shuffle(x, 31 - t), emit.shuffle_xor(x, 5), emit.shuffle_up(x, 2), emit.shuffle_down(t, 3)]
        results += [emit.vote_any(x > 900), emit.vote_all(t < 31), emit.ballot(t % 3 == 0)]
        for i, result in enumerate(results):
            Y[i, t] = result

    x, y, t = integers(32), np.zeros((7, 32), np.int64), np.arange(32)
    exchange.launch(x, y, grid=1, block=32, backend=backend)
    expected = [x[::-1], x[t ^ 5], x[np.where(t < 2, t, t - 2)], np.where(t > 28, t, t + 3)]
    np.testing.assert_array_equal(y[:4], expected)
    assert (y[4:].T == [(x > 900).any(), 0, (1 << t[::3]).sum()]).all()


def test_histogram_by_atomics(backend):
    @emit.kernel
    def histogram(X, counts, extremes):
        t = emit.thread_idx.x
        local = emit.shared(emit.int32, 64)
        local[t] = 0
        emit.syncthreads()
        x = X[emit.block_idx.x, t]
        emit.atomic_add(local, x % 64, 1)
        emit.atomic_min(extremes, 0, x)
        emit.atomic_max(extremes, 1, x)
        emit.syncthreads()
        emit.atomic_add(counts, t, local[t])

    x, counts, extremes = integers(5, 64), np.zeros(64, np.int32), np.zeros(2, np.int32)
    histogram.launch(x, counts, extremes, grid=5, block=64, backend=backend)
    np.testing.assert_array_equal(counts, np.bincount(x.ravel() % 64, minlength=64))
    assert list(extremes) == [x.min(), x.max()]


def test_blocks_take_turns_by_a_flag(backend):
    @emit.kernel
    def digits(flag, number):
        me = emit.block_idx.x
        for _ in emit.loop_while(lambda: emit.load_acquire(flag, 0) != me):
            pass
        number[0] = number[0] * 10 + me + 1
        emit.store_release(flag, 0, me + 1)

    number = np.zeros(1, np.int32)
    digits.launch(np.zeros(1, np.int32), number, grid=4, block=1, backend=backend)
    assert number[0] == 1234


def test_blocks_of_a_cluster_share_memory(backend):
    @emit.kernel
    def rotate(X, Y):
        t, me = emit.thread_idx.x, emit.cluster_rank()
        inbox = emit.shared(X.dtype, (4, 32))[None, t]
        emit.cluster_sync()
        emit.cluster_store(local_tile(X[me, None], (4,), (t,)), inbox, (me + 1) % 4)
        emit.cluster_sync()
        local_tile(Y[me, None], (4,), (t,))[:] = emit.cluster_load(inbox, (me + 2) % 4)
        emit.cluster_sync()

    x, y = integers(4, 128), np.zeros((4, 128), np.int32)
    rotate.launch(x, y, grid=4, block=32, cluster=4, backend=backend)
    np.testing.assert_array_equal(y, np.roll(x, -1, 0))


@pytest.mark.parametrize("steps", [0, 1, 2, 7])
def test_cp_async_pipeline(backend, steps):
    @emit.kernel
    def reversed_sum(X, Y, steps):
        t = emit.thread_idx.x
        staged, total = emit.shared(X.dtype, (4, 64, 3)), emit.full(4, 0)

        def load(step, stage):
            emit.copy_async(local_tile(X[step, None], (4,), (t,)), staged[None, t, stage])

        for step, stage in emit.cp_async_pipeline(steps, 3, load):
            total += staged[None, 63 - t, stage] * step
        lang.copy(total, local_tile(Y, (4,), (63 - t,)))

    x, y = integers(7, 256), np.ones(256, np.int32)
    reversed_sum.launch(x, y, steps, grid=1, block=64, backend=backend)
    np.testing.assert_array_equal(y, np.arange(steps) @ x[:steps])


def test_printf(capsys):
    @emit.kernel
    def show(X):
        t = emit.thread_idx.x
        pair = local_tile(X, (2,), (t,))
        emit.printf("{}: {:.1f} of {} is 100%", t, pair, Layout(2))
        with emit.when(t == 1):
            emit.printf("%d%% %5.2f\n", emit.block_idx.x * 2**33 + 7, X[0])
            emit.printf("{} */ $x \\ é")
            emit.printf(emit.tabulate(40, lambda i: i), (t, t > 0))

    arguments = {"grid": 1, "block": 2}
    show.launch(np.arange(4, dtype=np.float16), backend="sim", **arguments)
    assert capsys.readouterr().out.splitlines() == [
        "0: [0.0, 1.0] of 2:1 is 100%",
        "1: [2.0, 3.0] of 2:1 is 100%",
        "7%  0.00",
        "{} */ $x \\ é",
        f"{list(range(40))} (1, 1)",
    ]
    assert show.compile(np.arange(4, dtype=np.float16), **arguments).cubin


@emit.instruction("brev.b32 $int, $x;", outputs={"int": emit.uint32}, inputs={"x": emit.uint32})
def reverse_bits(x):
    return sum((x >> i & 1) << 31 - i for i in range(32))


HALF2 = (emit.float16, 2)


@emit.instruction("add.f16x2 $d, $a, $b;", outputs={"d": HALF2}, inputs={"a": HALF2, "b": HALF2}, since="sm_53")
def add_pairs(a, b):
    return a + b


@emit.instruction(
    "redux.sync.max.s32 $d, $a, -1;", outputs={"d": "int32"}, inputs={"a": "int32"}, since="sm_80", warp=True
)
def warp_max(a):
    return np.broadcast_to(a.max(axis=1, keepdims=True), a.shape)


def test_user_instructions(backend):
    @emit.kernel
    def use(U, H, M):
        u, h, m = (local_tile(x, (4,), (emit.thread_idx.x,)) for x in (U, H, M))
        u[:], h[:], m[:] = reverse_bits(u), add_pairs(h, 0.5), warp_max(m)

    u, h, m = np.arange(128, dtype=np.uint32), np.arange(128, dtype=np.float16), integers(128)
    assert b"\x7fELF" in use.compile(u, h, m, block=32).cubin
    use.launch(u, h, m, grid=1, block=32, backend=backend)
    assert list(u) == [int(f"{i:032b}"[::-1], 2) for i in range(128)]
    np.testing.assert_array_equal(h, np.arange(128) + 0.5)
    np.testing.assert_array_equal(m, np.tile(integers(32, 4).max(0), 32))


def test_an_instruction_names_only_its_operands():
    with pytest.raises(ValueError, match=r"\$b .* is no register"):
        emit.instruction("add.s32 $d, $a, $b;", outputs={"d": "int32"}, inputs={"a": "int32"})


def test_bitwise_atomics_from_the_odd_lanes(backend):
    @emit.kernel
    def marks(bits):
        bit = emit.full(1, 1, emit.uint32) << emit.lane_idx()
        with emit.when(emit.logical_not(emit.thread_idx.x % 2 == 0) & (emit.thread_idx.y < emit.block_dim.y - 1)):
            emit.atomic_or(bits, 0, bit)
            emit.atomic_and(bits, 1, ~bit)
            emit.atomic_xor(bits, 2, bit)

    bits = np.array([1, 0xFFFF, 0xF], np.uint32)
    marks.launch(bits, grid=1, block=(32, 4), backend=backend)
    assert bits.tolist() == [0xAAAAAAAB, 0x5555, 0xAAAAAAA5]
