"""Bounds, alignment, unwritten data and races within a block. Each kernel is right until it is given a `bug`."""

import numpy as np
import pytest

import emit
from emit import syncthreads, syncwarp, thread_idx, when
from emit.isa import memory
from emit.lang.trace import tracer
from pycute import Layout, Swizzle, composition, local_tile


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@emit.kernel
def fill_row(x, row, extra):
    with when(thread_idx.x < x.shape[1] + extra):
        x[row, thread_idx.x] = 1


def test_a_guard_keeps_lanes_in_bounds(backend):
    x = np.zeros((4, 50), np.float32)
    fill_row.launch(x, 3, 0, grid=1, block=64, backend=backend)
    assert x[3].all() and not x[:3].any()


def test_past_the_end(fault_of):
    fault = fault_of("out of bounds", "x[row,", fill_row, np.zeros((4, 50), np.float32), 3, 2)
    assert (fault.threads, fault.coordinate, fault.block) == ((50, 51), (4, 0), (0, 0, 0))


def test_before_the_start(fault_of):
    assert fault_of("out of bounds", "x[row,", fill_row, np.zeros((4, 50), np.float32), -1, 0).coordinate == (-1, 0)


def test_the_gap_in_a_view_is_out_of_bounds_and_stays_untouched(fault_of):
    whole = np.zeros((4, 64), np.float32)
    fault = fault_of("out of bounds", "x[row,", fill_row, whole[:, :50], 1, 1)
    assert fault.coordinate == (1, 50) and "x[1, 50]" in str(fault)
    assert not whole[:, 50:].any()


def test_the_padding_of_shared_memory_is_out_of_bounds(fault_of):
    @emit.kernel
    def padded(n):
        tile = emit.shared(emit.float32, Layout((4, 32), (33, 1)))
        tile[0, thread_idx.x + n] = 0

    assert fault_of("out of bounds", "tile[0,", padded, 1, block=32).coordinate == (0, 32)


def test_misaligned_vector(fault_of):
    @emit.kernel
    def vector(x, start):
        four = emit.registers(emit.float32, 4)
        tracer().issue(memory.load("global", emit.float32, 4), four.ref(), x.ref(4 * thread_idx.x + start))

    vector.launch(ramp(512), 4, grid=1, block=64, backend="sim")
    fault = fault_of("misaligned", "memory.load", vector, ramp(512), 2)
    assert fault.coordinate == (2,) and "8 bytes past a multiple of 16" in str(fault)


def test_broken_promise(fault_of):
    @emit.kernel
    def gather(index, x):
        i = emit.let(index[thread_idx.x], 0, 63)
        x[i] = 0

    fault = fault_of("broken promise", "emit.let", gather, np.arange(1, 65, dtype=np.int32), ramp(100))
    assert fault.threads == (63,)


def test_unwritten_register(fault_of):
    @emit.kernel
    def partial(x):
        pair = emit.registers(emit.float32, 2)
        pair[0] = 1
        with when(thread_idx.x != 5):
            pair[1] = 2
        x[thread_idx.x] = pair[0] + pair[1]

    fault = fault_of("uninitialised", "pair[0] + pair[1]", partial, ramp(64))
    assert (fault.threads, fault.coordinate) == ((5,), (1,))


def test_a_register_declared_in_a_loop_is_new_on_each_pass(fault_of):
    @emit.kernel
    def stale(x):
        for i in emit.loop(2):
            held = emit.registers(emit.float32, 1)
            with when(i == 0):
                held[0] = 1
            x[thread_idx.x] = held[0]

    fault_of("uninitialised", "= held[0]", stale, ramp(64))


def test_unwritten_shared_memory(fault_of):
    @emit.kernel
    def half(x):
        tile = emit.shared(emit.float32, composition(Swizzle(3, 0, 3), Layout((8, 8), (8, 1))))
        with when(thread_idx.x < 60):
            tile[thread_idx.x // 8, thread_idx.x % 8] = 1
        syncthreads()
        x[thread_idx.x] = tile[thread_idx.x // 8, thread_idx.x % 8]

    fault = fault_of("uninitialised", "= tile[", half, ramp(64))
    assert (fault.threads, fault.coordinate) == ((60, 61, 62, 63), (7, 4))


@emit.kernel
def reverse_rows(x, *, bug=""):
    row, t = emit.shared(x.dtype, 64), thread_idx.x
    for i in emit.loop(x.shape[0]):
        row[t] = x[i, t]
        {"first": lambda: None, "warp": syncwarp}.get(bug, syncthreads)()
        x[i, t] = row[63 - t]
        if bug != "second":
            syncthreads()


def test_barriers_order_shared_memory(backend):
    x = ramp(3, 64)
    reverse_rows.launch(x, grid=1, block=64, backend=backend)
    np.testing.assert_array_equal(x, ramp(3, 64)[:, ::-1])


@pytest.mark.parametrize(("bug", "at"), [("first", "= row[63"), ("warp", "= row[63"), ("second", "row[t] =")])
def test_races_that_lockstep_would_hide(fault_of, bug, at):
    assert "The other access" in str(fault_of("race", at, reverse_rows, ramp(3, 64), bug=bug))


@pytest.mark.parametrize("writer", [0, 1])
def test_a_race_is_found_whichever_warp_runs_first(fault_of, writer):
    @emit.kernel
    def handoff(x):
        box = emit.shared(x.dtype, 32)
        for warp in range(2):
            with when(thread_idx.x // 32 == warp):
                if warp == writer:
                    box[thread_idx.x % 32] = 1
                else:
                    x[thread_idx.x] = box[thread_idx.x % 32]

    fault_of("race", "box[", handoff, ramp(64))


@emit.kernel
def swap_neighbours(x, *, synced):
    row, t = emit.shared(x.dtype, 64), thread_idx.x
    row[t] = x[t]
    if synced:
        syncwarp()
    x[t] = row[t ^ 1]


def test_lanes_of_a_warp_race_without_syncwarp(fault_of):
    x = ramp(64)
    swap_neighbours.launch(x, grid=1, block=64, backend="sim", synced=True)
    np.testing.assert_array_equal(x, np.arange(64) ^ 1)
    fault_of("race", "row[t ^ 1]", swap_neighbours, x, synced=False)


def test_lanes_may_write_one_place_only_with_one_value(fault_of):
    @emit.kernel
    def collide(x, out):
        out[0] = x[thread_idx.x]

    collide.launch(np.ones(64, np.float32), ramp(1), grid=1, block=64, backend="sim")
    fault_of("race", "out[0]", collide, ramp(64), ramp(1))


@pytest.mark.parametrize("late", range(3))
def test_every_reader_is_remembered(fault_of, late):
    """Three warps read one value, and all but one tell the writer so."""

    @emit.kernel
    def broadcast(x):
        box, warp = emit.shared(x.dtype, 1), thread_idx.x // 32
        with when(thread_idx.x == 96):
            box[0] = 1
        syncthreads()
        with when(warp < 3):
            x[thread_idx.x] = box[0]
        with when(warp != late):
            emit.barrier_sync(1, 96)
        with when(thread_idx.x == 96):
            box[0] = 2

    assert f"thread {32 * late} read" in str(fault_of("race", "box[0] = 2", broadcast, ramp(128), block=128))


def test_a_read_is_remembered_after_hundreds_of_others(fault_of):
    @emit.kernel
    def long_scan(x):
        table, t = emit.shared(x.dtype, (32, 600)), thread_idx.x
        total = emit.full(1, 0, x.dtype)
        for i in emit.loop(600):
            table[t, i] = 1
        for i in emit.loop(600):
            total += table[t, i]
        syncwarp()
        total += table[t ^ 1, 0]
        for i in emit.loop(1, 600):
            total += table[t, i]
        table[t, 0] = total

    fault_of("race", "table[t, 0] =", long_scan, ramp(1), block=32)


def test_buffers_that_share_memory_race_with_each_other(fault_of):
    @emit.kernel
    def reuse(x):
        words = emit.shared(emit.float32, 64)
        halves = emit.shared(emit.float16, 128, reuse=words)
        words[thread_idx.x] = 0
        halves[thread_idx.x] = 0

    fault_of("race", "halves[", reuse, ramp(1))


@emit.kernel
def staged(x, y, *, bug=""):
    """Reverses each row, through two stages that cp.async fills."""
    tile, t = emit.shared(x.dtype, (64, 2)), thread_idx.x

    def fetch(i):
        with when(i < x.shape[0]):
            emit.copy_async(local_tile(x[i, None], (1,), (t,)), local_tile(tile[None, i % 2], (1,), (t,)))
        if bug != "commit":
            emit.cp_async_commit()

    fetch(0)
    for i in emit.loop(x.shape[0]):
        fetch(i + 1)
        emit.cp_async_wait(2 if bug == "count" else 1)
        if bug != "barrier":
            syncthreads()
        y[i, t] = tile[63 - t, i % 2]
        if bug != "refill":
            syncthreads()


def test_cp_async_pipeline(backend):
    x, y = ramp(5, 64), np.zeros((5, 64), np.float32)
    staged.launch(x, y, grid=1, block=64, backend=backend)
    np.testing.assert_array_equal(y, x[:, ::-1])


@pytest.mark.parametrize(
    ("bug", "kind", "at"),
    [
        ("commit", "missing wait", "= tile["),
        ("count", "missing wait", "= tile["),
        ("barrier", "race", "= tile["),
        ("refill", "race", "copy_async"),
    ],
)
def test_cp_async_faults(fault_of, bug, kind, at):
    assert "cp.async" in str(fault_of(kind, at, staged, ramp(5, 64), ramp(5, 64), bug=bug))
