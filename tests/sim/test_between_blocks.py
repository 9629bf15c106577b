"""Global memory that several blocks use: atomics, flags and fences."""

import numpy as np
import pytest

import emit
from emit import block_idx, syncthreads, thread_idx, when


def test_two_blocks_write_one_address(fault_of):
    @emit.kernel
    def overlap(x):
        x[60 * block_idx.x + thread_idx.x] = 1

    fault = fault_of("race", "x[60", overlap, np.zeros(124, np.float32), grid=2)
    assert (fault.block, fault.threads, fault.coordinate) == ((1, 0, 0), (0, 1, 2, 3), (60,))
    assert "thread 60 of block (0, 0, 0)" in str(fault)


@pytest.mark.parametrize("writer", range(3))
def test_one_block_writes_what_others_read(fault_of, writer):
    @emit.kernel
    def spoil(x, y):
        y[block_idx.x, thread_idx.x] = x[0]
        syncthreads()
        with when((block_idx.x == writer) & (thread_idx.x == 0)):
            x[0] = 1

    fault_of("race", "x[0]", spoil, np.zeros(1, np.float32), np.zeros((3, 64), np.float32), grid=3)


@pytest.mark.parametrize("bins", [1, 5, 200])
def test_atomics_give_each_lane_its_turn(backend, bins):
    @emit.kernel
    def histogram(keys, counts, tickets):
        i = 64 * block_idx.x + thread_idx.x
        tickets[i] = emit.atomic_add(counts, keys[i], 1)

    keys = np.random.default_rng(0).integers(0, bins, 192, np.int32)
    counts, tickets = np.zeros(bins, np.int32), np.zeros(192, np.int32)
    histogram.launch(keys, counts, tickets, grid=3, block=64, backend=backend)
    np.testing.assert_array_equal(counts, np.bincount(keys, minlength=bins))
    assert all(sorted(tickets[keys == key]) == list(range(counts[key])) for key in range(bins))


def test_an_ordinary_read_races_with_atomics(fault_of):
    @emit.kernel
    def peek(total, y):
        emit.atomic_add(total, 0, 1)
        syncthreads()
        with when(block_idx.x == 1):
            y[thread_idx.x] = total[0]

    fault_of("race", "= total[0]", peek, np.zeros(1, np.int32), np.zeros(64, np.int32), grid=2)


@emit.kernel
def relay(x, flags, *, bug=""):
    """Each block adds one to x after the next block has: the first to start must wait for all the rest."""
    b, t = block_idx.x, thread_idx.x
    with when((t == 0) & (b + 1 < emit.grid_dim.x)):
        read = {
            "relaxed": lambda: emit.atomic_add(flags, b + 1, 0),
            "ordinary": lambda: flags[b + 1],
        }.get(bug, lambda: emit.load_acquire(flags, b + 1))
        for _ in emit.loop_while(lambda: read() == 0):
            pass
    if bug != "no barrier after":
        syncthreads()
    x[t] += 1
    if bug != "no barrier before":
        syncthreads()
    with when((t == 0) & (bug != "no release")):
        emit.store_release(flags, b, 1)


def test_blocks_take_turns_by_release_and_acquire(backend):
    x = np.zeros(64, np.int32)
    relay.launch(x, np.zeros(5, np.int32), grid=5, block=64, backend=backend)
    assert (x == 5).all()


@pytest.mark.parametrize(
    ("bug", "kind", "at"),
    [
        ("relaxed", "race", "x[t] += 1"),
        ("ordinary", "race", "store_release"),
        ("no barrier after", "race", "x[t] += 1"),
        ("no barrier before", "race", "x[t] += 1"),
        ("no release", "deadlock", "loop_while"),
    ],
)
def test_relay_faults(fault_of, bug, kind, at):
    fault_of(kind, at, relay, np.zeros(64, np.int32), np.zeros(3, np.int32), grid=3, bug=bug)


def test_waiting_for_a_block_that_cannot_start(fault_of):
    with emit.simulated_gpu(sms=1):
        fault = fault_of(
            "deadlock", "loop_while", relay, np.zeros(256, np.int32), np.zeros(3, np.int32), grid=3, block=256
        )
    assert "2 more cannot start" in str(fault)


@emit.kernel
def last_block_sums(parts, counter, total, *, how):
    t, last = thread_idx.x, emit.shared(emit.int32, 1)
    parts[block_idx.x, t] = block_idx.x
    if how in ("fences", "no second fence"):
        emit.threadfence()
    syncthreads()
    with when(t == 0):
        last[0] = emit.atomic_add(counter, 0, 1, ordered=how == "acq_rel")
        if how in ("fences", "no first fence"):
            emit.threadfence()
    syncthreads()
    with when(last[0] == emit.grid_dim.x - 1):
        for b in emit.loop(emit.grid_dim.x):
            total[t] += parts[b, t]


def sum_arrays():
    return np.zeros((6, 64), np.int32), np.zeros(1, np.int32), np.zeros(64, np.int32)


@pytest.mark.parametrize("how", ["acq_rel", "fences"])
def test_the_last_block_sees_every_other(backend, how):
    arrays = sum_arrays()
    last_block_sums.launch(*arrays, grid=6, block=64, backend=backend, how=how)
    assert (arrays[2] == 15).all()


@pytest.mark.parametrize("how", ["no first fence", "no second fence"])
def test_relaxed_atomics_need_both_fences(fault_of, how):
    fault_of("race", "+= parts[", last_block_sums, *sum_arrays(), grid=6, how=how)


def test_a_lock_protects_ordinary_accesses(backend):
    @emit.kernel
    def locked(lock, x):
        with when(thread_idx.x % 32 == 0):
            for _ in emit.loop_while(lambda: emit.atomic_cas(lock, 0, 0, 1) != 0):
                pass
            emit.threadfence()
            x[0] += 1
            emit.threadfence()
            emit.atomic_exchange(lock, 0, 0)

    x = np.zeros(1, np.int32)
    locked.launch(np.zeros(1, np.int32), x, grid=3, block=96, backend=backend)
    assert x[0] == 9


def test_a_sparse_view_of_a_vast_array(fault_of):
    @emit.kernel
    def mark(x, overlap):
        x[block_idx.x % (3 - overlap), thread_idx.x] = 1

    x = np.zeros((3, 2**30 + 64), np.uint8)[:, :64]  # untouched pages take no memory
    mark.launch(x, 0, grid=3, block=64, backend="sim")
    assert x.all()
    assert fault_of("race", "x[block_idx.x", mark, x[::-1], 1, grid=3).coordinate == (0, 0)


def test_arguments_that_alias_share_a_history(fault_of):
    @emit.kernel
    def reverse(x, y):
        y[thread_idx.x] = x[63 - thread_idx.x]

    x = np.zeros(64, np.float32)
    fault_of("race", "y[thread_idx.x]", reverse, x, x)
    pairs = np.zeros((64, 2), np.float32)
    reverse.launch(pairs[:, 0], pairs[:, 1], grid=1, block=64, backend="sim")


def test_atomics_in_shared_memory_need_a_barrier_before_the_read(backend, fault_of):
    @emit.kernel
    def count(out, *, synced):
        total = emit.shared(emit.int32, 1)
        total[0] = 0
        syncthreads()
        emit.atomic_add(total, 0, thread_idx.x)
        if synced:
            syncthreads()
        with when(thread_idx.x == 63):
            out[0] = total[0]

    out = np.zeros(1, np.int32)
    count.launch(out, grid=1, block=64, backend=backend, synced=True)
    assert out[0] == sum(range(64))
    fault_of("race", "= total[0]", count, out, synced=False)
