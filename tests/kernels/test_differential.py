"""Random GEMM and copy calls against numpy, with NaN around the inputs and guard bytes around the output.

pytest runs a few. For more: `python tests/kernels/test_differential.py --count 2000`.

Calls come in families, which share types, options and kinds of strides, and so most of their kernels. Within a family
the sizes, pitches, offsets, factors and data change.
"""

import argparse
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import emit
from emit import driver, dtypes

FAMILY = 10  # calls
GUARD = 0xFF  # NaN in every floating-point type
GEMM_TYPES = [dtypes.bfloat16, dtypes.float16] * 3 + [dtypes.float32] * 2 + [dtypes.float64, dtypes.int8, dtypes.uint8]
GEMM_TYPES += [*dtypes.FLOAT8S, *dtypes.COMPLEXES]


class Draw:
    """`kind` makes the choices that a whole family shares, `size` those that a few calls share, and `own` the rest."""

    def __init__(self, seed, number, backend, large, margin):
        family, call = divmod(number, FAMILY)
        self.kind = np.random.default_rng([seed, family])
        self.size = np.random.default_rng([seed, family, 1, call // 4])
        self.own = np.random.default_rng([seed, family, 2, call])
        self.backend, self.large, self.margin, self.text = backend, large, margin, []

    def pick(self, *choices):
        return choices[self.kind.integers(len(choices))]

    def sizes(self, count, most):
        """Each is a multiple of a unit, since alignment picks the kernel. One in 30 is 0, and one in 15 is 1."""
        units = [self.pick(1, 1, 4, 16, 16) for _ in range(count)]
        sizes = [unit * math.ceil(most ** (self.size.random() ** 0.5) / unit) for unit in units]
        return [int(self.size.choice([size, 0, 1], p=[0.9, 1 / 30, 1 / 15])) for size in sizes]

    def array(self, name, values, *, written=False):
        """The values in a buffer of guard bytes, under drawn strides. A source may be broadcast."""
        order = self.kind.permutation(values.ndim) if self.pick(0, 0, 1) else np.arange(values.ndim)
        if values.ndim > 1 and self.pick(0, 1):
            order[-2:] = order[-2:][::-1].copy()
        padding = self.pick("none", "none", "aligned", "aligned", "odd")
        strides, span = [0] * values.ndim, 1
        for position, mode in enumerate(order[::-1]):
            step = self.pick(*[1] * 14, -1, 2, -3, 1 if written else 0)
            if position and padding != "none":
                span += 16 * int(self.own.integers(3)) + (-span % 16 if padding == "aligned" else 1)
            strides[mode], span = step * span, span * max(1, abs(step) * values.shape[mode])
        ends = [max(size - 1, 0) * stride for size, stride in zip(values.shape, strides, strict=True)]
        before = self.pick(0, 0, 0, 0, 1, 2, 4) + self.margin * int(self.own.integers(1, 4))
        start = before - sum(end for end in ends if end < 0)
        length = start + sum(end for end in ends if end > 0) + 1 + self.margin
        self.text.append(f"{name}={values.dtype}{values.shape}:{tuple(strides)}+{start}")
        return Placed(values, strides, start, length, self.backend)


class Placed:
    """A view into a buffer. On a GPU the whole buffer goes to the device, so that a stray write lands on a guard."""

    def __init__(self, values, strides, start, length, backend):
        self.dtype, self.shape, size = values.dtype, values.shape, values.itemsize
        self.strides, self.start, self.backend = tuple(size * stride for stride in strides), size * start, backend
        self.initial = np.full(size * length, GUARD, np.uint8)
        self.values = self.view(self.initial)
        self.values[...] = values

    def view(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.start, self.strides)

    def argument(self):
        """A fresh copy, to pass to a call."""
        if self.backend == "sim":
            self.buffer = self.initial.copy()
            return self.view(self.buffer)
        self.buffer = emit.to_device(self.initial)
        place = {"data": (self.buffer.pointer + self.start, False), "shape": self.shape, "strides": self.strides}
        kind = self.dtype.str if self.dtype.isbuiltin == 1 else f"|V{self.dtype.itemsize}"
        self.__cuda_array_interface__ = self.buffer.__cuda_array_interface__ | place | {"typestr": kind}
        return self

    def result(self):
        """The elements after a call, once the guards around and between them are seen to be whole."""
        after = np.array(self.buffer)
        result = self.view(after).copy()
        self.view(after)[...] = self.values
        assert np.array_equal(after, self.initial), "a guard was overwritten"
        return result


def numbers(draw, shape, dtype, exact):
    def part():
        return draw.own.integers(-3, 4, shape) if exact else draw.own.standard_normal(shape)

    if dtype.kind in "iu":
        return draw.own.integers(-128, 128, shape).astype(dtype)
    return np.asarray(part() + 1j * part() if dtype.kind == "c" else part()).astype(dtype)


def gemm_call(draw):
    """With small integers the result must be exact. With normal values, rounding would show a changing order."""
    dtype, exact = draw.pick(*GEMM_TYPES), draw.pick(True, False)
    whole, wide = dtype.kind in "iu", np.complex128 if dtype.kind == "c" else np.float64
    usual = dtypes.int32 if whole else dtypes.bfloat16 if dtype in dtypes.FLOAT8S else dtype
    out_type = draw.pick(usual, usual, usual if whole or dtype.kind == "c" else dtypes.float32)
    batch = draw.pick((), (), (), (3,), (2, 2))
    m, n, k = draw.sizes(3, (700 if draw.large else 100) // (1 + len(batch)))
    if draw.pick(0, 0, 0, 0, 0, 1):
        m, n, k = m % 80, n % 160, k * 6  # which calls for splitting K
    a, b = (
        draw.array(name, numbers(draw, (*draw.pick(batch, batch, batch[1:], (1,) * len(batch)), *shape), dtype, exact))
        for name, shape in (("a", (m, k)), ("b", (k, n)))
    )
    x, y = a.values.astype(wide), b.values.astype(wide)
    factors = [2, -1, -3] if whole else [2, -1.5, 0.25] if dtype.kind != "c" else [1.25 - 0.5j, -2 + 1.5j]
    options = {
        "alpha": draw.pick(1, factors[draw.own.integers(len(factors))]),
        "beta": draw.pick(0, 1, *[factors[draw.own.integers(len(factors))]] * 2),
        "math": draw.pick(None, "tf32") if dtype == dtypes.float32 else None,
        "epilogue": None if dtype.kind == "c" else draw.pick(None, None, None, "relu"),
        "arch": draw.pick(None, None, None, None, None, "sm_80", "sm_75"),
    }
    if options["arch"] == "sm_75":
        options["math"] = None
    want, magnitude = options["alpha"] * (x @ y), abs(options["alpha"]) * (abs(x) @ abs(y))
    out = draw.array("out", numbers(draw, want.shape, out_type, exact), written=True)
    operands, added = {"a": a, "b": b, "out": out}, draw.pick(None, None, "full", "bias", "out")
    if added == "out":
        operands["c"] = out
    elif added:
        operands["c"] = draw.array("c", numbers(draw, want.shape if added == "full" else (n,), out_type, exact))
    if added and options["beta"]:
        term = options["beta"] * operands["c"].values.astype(wide)
        want, magnitude = want + term, magnitude + abs(term)
    elif added and not whole:
        operands["c"].values[...] = np.nan
    if added != "out" and not whole:
        out.values[...] = np.nan
    want = np.maximum(want, 0) if options["epilogue"] else want
    draw.text.append(f"c={added} {options}")
    if exact or whole:
        return emit.gemm, operands, options, out, want.astype(out_type), 0
    summing = (k + 8) * np.finfo(np.float32 if dtype.itemsize < 4 else dtype).eps
    summing += 2**-9 * (options["math"] == "tf32") + 2**-10 * (dtype in dtypes.FLOAT8S)  # tensor cores drop bits
    storing = ml_dtypes.finfo(out_type)
    allowed = summing * magnitude + float(storing.eps) * abs(want) + float(storing.smallest_subnormal)
    return emit.gemm, operands, options, out, want, allowed


def copy_call(draw):
    old = draw.pick(*dtypes.BY_NAME.values())
    new = draw.pick(old, old, draw.pick(*(dtypes.COMPLEXES if old.kind == "c" else dtypes.BY_NAME.values())))
    rank, short = draw.pick(0, 1, 2, 2, 2, 3, 3, 4, 5), draw.pick((), (), (2,), (3,), (8,))
    shape = draw.sizes(rank, (2**21 if draw.large else 2**13) ** (1 / max(rank, 1)))
    while math.prod(shape) > (2**21 if draw.large else 2**13):
        shape[int(np.argmax(shape))] //= 2
    shape = draw.pick((*shape, *short), (*short, *shape))
    # Within every type's range, where all agree on what converting means.
    values = np.asarray(draw.own.uniform(0 if "u" in (old.kind, new.kind) else -100, 100, shape), np.float32)
    values = values * (2 + 1j) if old.kind == "c" else values > 10 if old.kind == "b" else values
    src = draw.array("src", np.asarray(values).astype(old))
    dst = draw.array("dst", np.ones(shape, new), written=True)
    want = src.values.astype(np.complex128 if old.kind == "c" else np.float64).astype(new)
    return emit.copy, {"src": src, "dst": dst}, {}, dst, want, 0


def check_call(seed, number, backend, large=False, margin=64):
    """None, or what is wrong with this call."""
    draw = Draw(seed, number, backend, large, margin)
    function, operands, options, out, want, allowed = draw.pick(gemm_call, gemm_call, copy_call)(draw)
    try:
        results = []
        for _ in range(2):
            arguments = {placed: placed.argument() for placed in set(operands.values())}
            function(**{name: arguments[placed] for name, placed in operands.items()}, **options, backend=backend)
            results.append(out.result())
        got, want = (x.astype(np.complex128) for x in (results[0], want))
        wrong = np.argwhere(~(abs(got - want) <= allowed))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(f"{len(wrong)} wrong values; at {at} is {got[at]}, not {want[at]}")
        assert results[0].tobytes() == results[1].tobytes(), "a repeat gave other bits"
    except Exception as error:
        return f"call {number}: {function.__name__} {' '.join(draw.text)}\n    {type(error).__name__}: {error}"
    return None


@pytest.mark.parametrize("family", range(24))
def test_random_calls_agree_with_numpy(family, backend):
    failure = check_call(0, FAMILY * family + family % FAMILY, backend)
    assert failure is None, failure


@pytest.mark.parametrize(("stray", "message"), [(0, "1 wrong values"), (-1, "a guard was overwritten")])
def test_a_stray_write_is_noticed(stray, message, monkeypatch):
    def faulty(src, dst, backend):
        dst[...] = src
        dst.base[(dst.ctypes.data - dst.base.ctypes.data + dst.itemsize - 1) if stray == 0 else stray] ^= 0x40

    def plain(draw):
        src, dst = (draw.array(name, np.ones((5, 7), np.float32), written=True) for name in ("src", "dst"))
        return faulty, {"src": src, "dst": dst}, {}, dst, src.values, 0

    monkeypatch.setitem(globals(), "gemm_call", plain)
    monkeypatch.setitem(globals(), "copy_call", plain)
    assert message in check_call(0, 0, "sim")


def _check_calls(options, calls):
    backend = options.backend or ("cuda" if driver.available() else "sim")
    large = backend == "cuda" or options.large
    return [check_call(options.seed, number, backend, large, 0 if options.tight else 64) for number in calls]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first call, to repeat a failure")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=("cuda", "sim"), help="by default the GPU, if there is one")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count()), help="processes; 1 uses only this one")
    parser.add_argument("--large", action="store_true", help="draw the GPU's sizes for the simulator too")
    parser.add_argument("--tight", action="store_true", help="end each buffer with its array, for compute-sanitizer")
    options = parser.parse_args()
    start, calls, failed = time.perf_counter(), range(options.first, options.first + options.count), 0
    families = [calls[i : i + FAMILY] for i in range(0, len(calls), FAMILY)]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the children, of which there is one for each core
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for results in (pool.map if options.jobs > 1 else map)(_check_calls, [options] * len(families), families):
            if failures := list(filter(None, results)):
                failed += len(failures)
                print(failures[0], f"(and {len(failures) - 1} more in its family)" * (len(failures) > 1), flush=True)
    print(f"{len(calls)} calls, {failed} failed, in {time.perf_counter() - start:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
