"""Arithmetic on fragments, and kernels whose source is nowhere to be read."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import emit
from emit import lang
from pycute import Layout, TiledMMA, make_tensor, wgmma_atom


def apply(function, backend, *arrays, result):
    out = np.zeros_like(result)

    @emit.kernel
    def whole(out, *tensors):
        out[None] = function(*tensors)

    whole.launch(*map(make_tensor, (out, *arrays)), grid=1, block=1, backend=backend)
    np.testing.assert_array_equal(out, result)


def test_modes_of_size_one_broadcast(backend):
    x, column, row = (np.arange(np.prod(s), dtype=np.int32).reshape(s) for s in ((3, 4), (3, 1), (1, 4)))
    apply(lambda x, c, r: x * c - r, backend, x, column, row, result=x * column - row)
    apply(lambda c, r: c * r, backend, column, row, result=column * row)
    apply(lambda r: r, backend, row, result=row + 0 * x)
    apply(lambda x: emit.where(x > emit.reduce(x, "min", 0), x, -1), backend, x, result=np.where(x > x[0], x, -1))


def test_a_reduction_by_the_authors_function(backend):
    x = np.array([[3, -7, 5], [-1, 0, 2]], np.int32)
    furthest = lambda a, b: emit.where(abs(a) > abs(b), a, b)  # noqa: E731
    apply(lambda x: emit.reduce(x, furthest, -1), backend, x, result=np.array([[-7], [2]], np.int32))


def test_types_follow_the_tensors(backend):
    small, half = np.array([100, -100], np.int8), np.array([0.1, 2048], np.float16)
    apply(lambda x: x + 100, backend, small, result=(small + np.int8(100)).astype(np.int32))
    apply(lambda x: x / 8, backend, small, result=small / np.float32(8))
    apply(lambda x: x + 1, backend, half, result=(half + np.float16(1)).astype(np.float32))
    apply(lambda x, y: x * y, backend, small[:1], half[:1], result=small[:1] * half[:1])


def test_an_accumulator_feeds_the_next_product(backend):
    mma = TiledMMA("SM80_16x8x16_F32F16F16F32_TN", (2, 1, 1))

    @emit.kernel
    def chain(A, B, C, D):
        mine = mma.get_slice(emit.thread_idx.x)
        first, second = (emit.full(mma.fragment_layout("C", (64, n)), 0.0) for n in (48, 8))
        emit.mma(mma, first, mine.partition_A(A), mine.partition_B(B))
        emit.mma(mma, second, emit.accumulator_as_A(first.astype(emit.float16), mma), mine.partition_B(C))
        lang.copy(second, mine.partition_C(D))

    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64, 16), (48, 16), (8, 48)))
    d = np.zeros((64, 8), np.float32)
    chain.launch(*map(make_tensor, (a, b, c, d)), grid=1, block=64, backend=backend)
    np.testing.assert_array_equal(d, (a @ b.T).astype(np.float32) @ c.T)


@pytest.mark.parametrize(
    "mma",
    [
        TiledMMA("SM80_16x8x16_F32F16F16F32_TN", (2, 2, 1)),
        TiledMMA("SM80_16x8x8_F32TF32TF32F32_TN"),
        TiledMMA(wgmma_atom(64, "e4m3", a_in_registers=True)),
    ],
    ids=["warps along N", "tf32", "fp8"],
)
def test_an_accumulator_that_other_threads_need_is_refused(mma):
    kernel = emit.kernel(lambda: emit.accumulator_as_A(emit.mma_fragment(mma, "C", (64, 64)), mma))
    with pytest.raises(emit.TraceError, match="through shared memory"):
        kernel.compile(block=128)


def test_closures_are_kernels_of_their_own(backend):
    def scaler(layout, factor):
        @emit.kernel
        def scale(X):
            X[layout(emit.thread_idx.x)] *= factor

        return scale

    x = np.ones(4, np.int32)
    for layout, factor in ((Layout(2), 3), (Layout(2, 2), 5)):
        scaler(layout, factor).launch(x, grid=1, block=2, backend=backend)
    assert x.tolist() == [15, 3, 5, 1]


SESSION = """
import emit, numpy
@emit.kernel
def count(X, n):
    for k in emit.loop(n):
        with emit.when(k % 2 == 1):
            X[0] += k

x = numpy.zeros(1, int)
count.launch(x, 6, grid=1, block=1, backend="sim")
print("sum", x[0])
@emit.kernel
def wrong(X, n):
    with emit.when(n == 0):
        return
    X[0] = 1

wrong.compile(x, 6, block=1)
"""


def test_kernels_typed_at_the_prompt():
    root = Path(emit.__file__).parents[1]
    done = subprocess.run([sys.executable, "-i"], input=SESSION, capture_output=True, text=True, cwd=root, check=True)
    assert "sum 9" in done.stdout
    assert ":3: return, break and continue cannot leave" in done.stderr


def test_the_reference_lists_every_name():
    text = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]*`", text))))
    assert set(lang.__all__) - words == set()
    assert set(lang.__all__) - set(emit.__all__) <= {"copy"}


def test_an_index_takes_a_type_that_holds_it(backend):
    top = np.array([2**32 - 1, 5], np.uint32)
    apply(lambda x: (x + emit.block_idx.x + 1) >> 1, backend, top, result=np.array([0, 3]))
    apply(lambda x: x + (emit.block_idx.x - 9), backend, top, result=np.array([2**32 - 10, -4]))


def test_constants_as_lists_and_arrays(backend):
    x, taps = np.ones((2, 3), np.float32), np.arange(6, dtype=np.float32).reshape(2, 3)
    apply(lambda x: x * emit.full((2, 3), taps), backend, x, result=taps)
    apply(lambda x: [x[0], 0.5, emit.block_idx.x], backend, x, result=np.array([1, 0.5, 0], np.float32))


def test_a_variable_serves_as_an_index(backend):
    @emit.kernel
    def compact(X, Y):
        kept = emit.variable()
        for i in emit.loop(X.shape[0]):
            with emit.when(X[i] > 0):
                Y[kept] = X[i] * kept
                kept += 1

    y = np.full(4, -1)
    compact.launch(np.array([4, -1, 5, 0, 6]), y, grid=1, block=1, backend=backend)
    assert y.tolist() == [0, 5, 12, -1]
