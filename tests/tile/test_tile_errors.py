"""A program that cannot be compiled gets the line, and what to change. Each of these marks the line to be blamed."""

import inspect
import math
import types

import numpy as np
import pytest

import emit
import pycute
from emit import tile
from pycute import Layout

MISTAKES = {}


def says(*words):
    return lambda function: MISTAKES.setdefault(function, words) and function


@says("(64, 64) and (32, 64) do not broadcast", "keepdims")
def unlike_shapes(A):
    tile.zeros((64, 64)) + tile.zeros((32, 64))  # here


@says("is a .T missing?")
def unlike_depths(A):
    tile.zeros((64, 32)) @ tile.zeros((64, 32))  # here


@says("too large", "sums (512, 512)", "registers", "smaller tiles")
def too_many_sums(A):
    sums = tile.load(A, (512, 64), (0, 0)) @ tile.load(A, (64, 512), (0, 0))  # here
    tile.store(A, (0, 0), sums)


@says("too large", "shared memory", "emit.loop")
def too_deep(A):
    a = tile.load(A, (128, 1024), (0, 0))  # here
    tile.store(A, (0, 0), a @ a.T)


@says("'total'", "tile.zeros(shape)", "total[:] = ...")
def rebound(A):
    total = tile.zeros((8, 8))
    for k in emit.loop(3):
        total = total + tile.load(A, (8, 8), (k, 0))  # here
    tile.store(A, (0, 0), total)


@says("outside its emit.loop", "x[:] = ...")
def escaped(A):
    for k in emit.loop(3):
        last = tile.load(A, (8, 8), (k, 0))
    tile.store(A, (0, 0), last)  # here


@says("sides are constants", "keyword")
def run_time_side(A):
    tile.load(A, (1, A.shape[1]), (0, 0))  # here


@says("2 entries, not 1")
def short_place(A):
    tile.load(A, (8, 8), 0)  # here


@says("emit.where")
def python_if(A):
    if tile.load(A, (8, 8), (0, 0)) > 0:  # here
        pass


@says("tile.gather")
def indexed_by_a_tile(A):
    A[tile.arange(8), 0]  # here


@says("tile.per_thread")
def thread_number(A):
    A[emit.thread_idx.x, 0] = 1  # here


@says("tile.per_thread")
def barrier(A):
    emit.syncthreads()  # here


@says("fractions", "astype")
def truncated(A):
    counts = tile.zeros(8, emit.int32)
    counts += 0.5  # here


@says("cannot be pinned")
def half_pinned(A):
    tile.pin(tile.zeros((32, 4)), Layout((32, 2), (1, 32)))  # here


@says("too large for the 32 threads", "more warps")
def too_few_warps(A):
    tile.hint(warps=1)
    sums = tile.load(A, (128, 64), (0, 0)) @ tile.load(A, (64, 256), (0, 0))  # here
    tile.store(A, (0, 0), sums)


@says("single element", "X[i, :, :]")
def numpy_row(A):
    tile.load(A[0], 8, 0)  # here


@says("the place and then one tile")
def value_before_place(A):
    tile.store(A, tile.zeros((8, 8)), (0, 0))  # here


@says("no attribute 'to'", "x.astype(dtype)")
def tritons_method(A):
    tile.zeros(8).to(emit.float16)  # here


@says("no attribute 'where'", "emit.where")
def wrong_module(A):
    tile.where(tile.arange(8) < 3, 1, 0)  # here


@says("'mask'", "X[:stop]")
def tritons_keyword(A):
    tile.load(A, (8, 8), (0, 0), mask=tile.arange(8) < 3)  # here


@says(".T on a tile from tile.load")
def transposed_array(A):
    tile.load(A.T, (8, 8), (0, 0))  # here


@says("emit.where", ".any()")
def branch_on_a_tile(A):
    with emit.when(tile.arange(8) < 3):  # here
        pass


@says("does not fit the shape (8,)", "reduce it")
def grown(A):
    total = tile.zeros(8)
    total += tile.load(A, (8, 8), (0, 0))  # here


@says("atomic max takes", "not int8")
def no_such_atomic(A):
    tile.store(pycute.recast(A, np.int8), (0, 0), tile.zeros((8, 8)), combine="max")  # here


@says("one value", "tile.broadcast_to")
def full_of_a_tile(A):
    tile.full((8, 8), tile.arange(8))  # here


@says("takes a tile", "tile.full")
def broadcast_number(A):
    tile.broadcast_to(1.0, (8, 8))  # here


@says("a list of one or more tiles")
def unlisted_tiles(A):
    tile.concatenate(tile.zeros((8, 8)), tile.zeros((8, 8)))  # here


@says("integers and slices", "tile.concatenate")
def indexed_by_a_list(A):
    tile.zeros((8, 8))[[0, 2]]  # here


@says("leaves nothing")
def no_step(A):
    tile.zeros(8)[::0]  # here


@says("no attribute 'var'", "x.mean(axis, keepdims=True)")
def variance(A):
    tile.zeros((8, 8)).var(1)  # here


@says("@ multiplies tiles", "tile.load")
def multiplied_arrays(A):
    A @ A  # here


@says("known only at run time", "tile.load")
def added_arrays(A):
    A + A  # here


@says("X[i, :, :]")
def too_many_modes(A):
    A[0, :, :]  # here


@says("broadcasts with no new axes")
def single_value_with_an_axis(A):
    tile.zeros(8).sum()[:, None]  # here


@says("emit.exp")
def pythons_maths(A):
    math.exp(tile.zeros(8))  # here


@says("X.size()")
def numpys_size(A):
    tile.zeros(8) / A.size  # here


@says("Pass a table to the kernel")
def constant_table(A):
    tile.zeros(8) + np.arange(8)  # here


@says("(x + n - 1) // n")
def algebra_on_a_tile(A):
    pycute.ceil_div(tile.arange(8), 3)  # here


@pytest.mark.parametrize("function", MISTAKES, ids=lambda function: function.__name__)
def test_the_error_names_the_line_and_the_cure(function):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + i for i, line in enumerate(lines) if "# here" in line)
    with pytest.raises(emit.TraceError) as caught:
        tile.kernel(function).compile(np.zeros((64, 64), np.float16), arch="sm_90a")
    assert str(caught.value).startswith(f"{__file__}:{number}: ")
    assert all(word in str(caught.value) for word in MISTAKES[function]), caught.value


def test_tiles_belong_in_tile_kernels():
    with pytest.raises(emit.TraceError, match=r"@tile\.kernel"):
        emit.kernel(lambda A: tile.zeros(8)).compile(np.zeros(8), block=32)


def test_thread_level_code_sees_variables_as_they_were_at_the_call(backend):
    @tile.kernel
    def multiples(Y):
        def scaled(v):
            return v * factor

        for i in range(3):
            factor = i + 1
            tile.store(Y, i, tile.per_thread(lambda v: scaled(v) + 10 * i, tile.full(1, 1.0)))  # noqa: B023

    y = np.zeros(3, np.float32)
    multiples.launch(y, grid=1, backend=backend)
    assert y.tolist() == [1, 12, 23]


def test_thread_level_code_that_holds_something_which_then_changes_is_refused():
    @tile.kernel
    def doubled(Y):
        factors = [2]
        tile.store(Y, 0, tile.per_thread(lambda v: v * factors[0], tile.full(1, 1.0)))
        factors[0] = 3

    with pytest.raises(emit.TraceError, match=r"\.py:\d+: this function runs only once the whole kernel is traced"):
        doubled.compile(np.zeros(1, np.float32), arch="sm_90a")


def test_so_is_code_that_holds_a_function_whose_variables_change():
    @tile.kernel
    def multiples(Y):
        steps = [lambda v: v * i]
        for i in range(2):
            tile.store(Y, i, tile.per_thread(lambda v: steps[0](v), tile.full(1, 1.0)))

    with pytest.raises(emit.TraceError, match="'i' changes before then"):
        multiples.compile(np.zeros(2, np.float32), arch="sm_90a")


def test_thread_level_code_may_hold_an_object_whose_other_parts_change(backend):
    @tile.kernel
    def doubled(Y):
        state = types.SimpleNamespace(scale=2, total=tile.full(1, 1.0))
        for _ in range(2):
            state.total = tile.per_thread(lambda v: v * state.scale, state.total)
        tile.store(Y, 0, state.total)

    y = np.zeros(1, np.float32)
    doubled.launch(y, grid=1, backend=backend)
    assert y == 4
