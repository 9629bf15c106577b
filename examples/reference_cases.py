"""Runs 37 configurations from CUTLASS's unit tests, which between them use every level of the GEMM hierarchy.

    python examples/reference_cases.py [--backend sim] [part of a name]

Each case runs on small integers, where it must equal numpy exactly, and on random values, where it must stay within a
bound that follows from its types and K. Without a GPU they run in the simulator, which also counts the bank conflicts.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import emit
from emit.ops import Launch
from pycute import Layout, Swizzle, TiledMMA, composition, make_tensor

Draw = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
ORDER = {"row": "C", "column": "F"}


class Trial(NamedTuple):
    """A case with its data. `kernel(arch)` compiles it; `run(backend)` gives what should come to `expected`."""

    kernel: Callable[[str | None], Launch]
    run: Callable[[str], np.ndarray]
    expected: np.ndarray
    bound: np.ndarray | float


class Case(NamedTuple):
    name: str
    instruction: str  # as the emitted source must spell it
    arch: str  # the oldest that has the instruction
    prepare: Callable[[Draw], Trial]


def reference(a, b, c, sums, result, alpha=1, beta=1):
    """`alpha * a @ b + beta * c` in double precision, and how far off sums and a result of these types may be.

    Each of the K additions loses at most one unit in the last place, not half, since tensor cores may truncate.
    """
    a, b, c = (x.astype(np.result_type(x, np.float64)) for x in (a, b, c))
    expected, magnitude = alpha * (a @ b) + beta * c, abs(alpha) * (abs(a) @ abs(b)) + abs(beta * c)
    additions = (a.shape[1] + 3) * (4 if a.dtype.kind == "c" else 1)
    return expected, additions * np.finfo(sums).eps * magnitude + np.finfo(result).eps * abs(expected)


@emit.kernel
def one_thread(A, B, C, D):
    """D = A B + C, in the registers of one thread."""
    a, b, c = (emit.full(x.layout, x) for x in (A, B, C))
    D[:] = emit.thread_gemm(a, b, c)


def thread_case(dtype, shape, a_major, b_major) -> Case:
    m, n, k = shape

    def prepare(draw: Draw) -> Trial:
        majors = [((m, k), a_major), ((k, n), b_major), ((m, n), "column"), ((m, n), "column")]
        layouts = [Layout(s, (1, s[0]) if major == "column" else (s[1], 1)) for s, major in majors]
        tensors = [make_tensor(draw((layout.size(),), dtype), layout) for layout in layouts]

        def run(backend: str) -> np.ndarray:
            one_thread.launch(*tensors, grid=1, block=1, backend=backend)
            return tensors[3].numpy()

        expected = reference(*(x.numpy() for x in tensors[:3]), dtype, dtype)
        return Trial(lambda arch: one_thread.compile(*tensors, block=1, arch=arch), run, *expected)

    name = f"thread {dtype} {m}x{n}x{k} {a_major},{b_major}"
    return Case(name, "fmaf(" if dtype == "float32" else "fma(", "sm_50", prepare)


@emit.kernel
def one_block(A, B, C, D, *, mma, alpha, beta):
    """D = alpha A B^T + beta C, through shared memory laid out as the arguments are, 16 bits at a time."""
    thread = emit.thread_idx.x
    sA, sB, sC = (emit.shared(x.dtype, x.layout) for x in (A, B, C))
    for source, staged in ((A, sA), (B, sB), (C, sC)):
        emit.cooperative_copy(thread, source, staged, max_bits=16)
    emit.syncthreads()
    emit.cooperative_gemm(thread, mma, alpha, sA, sB, beta, sC, max_bits=16)
    emit.syncthreads()
    emit.cooperative_copy(thread, sC, D, max_bits=16)


def cooperative_case(atom, instruction, atom_layout, swizzle, inputs, sums) -> Case:
    mma = TiledMMA(atom, atom_layout, (32, 32, 32))
    operands = [composition(swizzle, Layout((64, 64), stride)) for stride in ((64, 1), (1, 64))]

    def prepare(draw: Draw) -> Trial:
        tensors = [make_tensor(draw((4096,), inputs), layout) for layout in operands]
        tensors += [make_tensor(draw((4096,), sums), Layout((64, 64))) for _ in "CD"]
        a, b, c = (x.numpy() for x in tensors[:3])
        options = {"block": mma.threads, "mma": mma, "alpha": 2, "beta": 3}

        def run(backend: str) -> np.ndarray:
            one_block.launch(*tensors, grid=1, backend=backend, **options)
            return tensors[3].numpy()

        if inputs == "uint8":
            # The instruction is signed, so bytes from 128 up count as negative, and the sums wrap into uint32.
            a, b = (x.view(np.int8).astype(np.int64) for x in (a, b))
            expected = (2 * a @ b.T + 3 * c.astype(np.int64)) % 2**32, 0
        else:
            expected = reference(a, b.T, c, sums, sums, 2, 3)
        return Trial(lambda arch: one_block.compile(*tensors, arch=arch, **options), run, *expected)

    return Case(f"cooperative_gemm {atom}", instruction, "sm_80", prepare)


def planar_case() -> Case:
    core = emit.MmaCore(tile=(64, 64, 32), warp=(32, 32, 32), instruction=(16, 8, 16), stages=3, complex="planar")
    options = {"alpha": 1.25 - 0.5j, "beta": -2.25 + 1.5j, "out_dtype": "float32", "config": core}

    def prepare(draw: Draw) -> Trial:
        a = [np.asfortranarray(draw((64, 8), "float16")) for _ in "ri"]
        b, c = [draw((8, 64), "float16") for _ in "ri"], [draw((64, 64), "float32") for _ in "ri"]

        def joined(planes) -> np.ndarray:
            return planes[0].astype(np.float64) + 1j * planes[1].astype(np.float64)

        return Trial(
            lambda arch: emit.plan_planar_complex_gemm(a, b, c, arch=arch, **options).kernels[0],
            lambda backend: joined(emit.planar_complex_gemm(a, b, c, backend=backend, **options)),
            *reference(*map(joined, (a, b, c)), "float32", "float32", options["alpha"], options["beta"]),
        )

    return Case("planar complex 64x64x8 multistage", "m16n8k16.row.col.f32.f16.f16.f32", "sm_80", prepare)


def volta_case(major, side, result, order) -> Case:
    core = emit.MmaCore((side, side, 32), (side // 2, side // 2, 32), (8, 8, 4), stages=2, block_order=order)

    def prepare(draw: Draw) -> Trial:
        a, b = (np.asarray(draw(shape, "float16"), order=ORDER[major]) for shape in ((480, 224), (224, 280)))
        c, d = (np.asfortranarray(draw((480, 280), result)) for _ in "CD")
        options = {"alpha": 2.0, "beta": -3.0, "out": d, "config": core}
        return Trial(
            lambda arch: emit.plan_gemm(a, b, c, arch=arch, **options).kernels[0],
            lambda backend: emit.gemm(a, b, c, backend=backend, **options),
            *reference(a, b, c, "float32", result, 2, -3),
        )

    walk = f"{order.major}/{order.group}{' boustrophedon' * order.boustrophedon}"
    name = f"volta {major},{major} {side}x{side}x32 {result} {walk}"
    return Case(name, f"m8n8k4.{major[:3]}.{major[:3]}.f32.f16.f16.f32", "sm_70", prepare)


def cases() -> Iterator[Case]:
    crossed = [("column", "row"), ("row", "column")]
    for dtype, shape, majors in (
        ("float32", (3, 4, 2), crossed[:1]),
        ("float32", (4, 4, 2), crossed),
        ("float32", (4, 5, 3), crossed[:1]),
        ("float32", (8, 8, 1), itertools.product(ORDER, ORDER)),
        ("float64", (8, 8, 1), crossed),
    ):
        yield from (thread_case(dtype, shape, *pair) for pair in majors)
    yield cooperative_case(
        "SM80_16x8x32_S32S8S8S32_TN",
        "m16n8k32.row.col.s32.s8.s8.s32",
        Layout((2, 2, 1), (1, 2, 0)),
        Swizzle(2, 4, 3),
        "uint8",
        "uint32",
    )
    yield cooperative_case(
        "SM80_16x8x16_F16F16F16F16_TN",
        "m16n8k16.row.col.f16.f16.f16.f16",
        Layout((2, 1, 1), (1, 0, 0)),
        Swizzle(3, 3, 3),
        "float16",
        "float16",
    )
    yield planar_case()
    for row in (("column", 64, "float32"), ("row", 64, "float32"), ("column", 128, "float16")):
        for order in itertools.product(ORDER, (1, 2), (False, True)):
            yield volta_case(*row, emit.BlockSwizzle(*order))


def small_integers(seed: int = 0) -> Draw:
    generator = np.random.default_rng(seed)
    return lambda shape, dtype: generator.integers(-2, 3, shape).astype(dtype)


def random_values(seed: int = 0) -> Draw:
    generator = np.random.default_rng(seed)

    def draw(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        if np.dtype(dtype).kind == "u":
            return generator.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return generator.standard_normal(shape).astype(dtype)

    return draw


def check(case: Case, backend: str) -> tuple[bool, float]:
    """Whether the case is right, and its largest error."""
    exact, rough = case.prepare(small_integers()), case.prepare(random_values())
    errors = [abs(trial.run(backend) - trial.expected) for trial in (exact, rough)]
    right = case.instruction in exact.kernel(None).source and not errors[0].any() and (errors[1] <= rough.bound).all()
    return bool(right), max(float(error.max()) for error in errors)


def bank_conflicts(case: Case) -> int:
    """The passes over shared memory that the whole launch takes beyond the least possible."""
    report = case.prepare(small_integers()).kernel(None).report()
    return sum(line.cost - line.ideal for line in report.lines if line.space == "shared")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="", help="run only the cases whose name contains this")
    parser.add_argument("--backend", choices=("auto", "cuda", "sim"), default="auto")
    parser.add_argument("--no-conflicts", action="store_true", help="skip the simulation that counts bank conflicts")
    arguments = parser.parse_args()
    chosen = [case for case in cases() if arguments.name in case.name]
    if not chosen:
        parser.error(f"no case's name contains {arguments.name!r}")
    warnings.formatwarning = lambda message, *_: f"{message}\n"
    passed = 0
    for case in chosen:
        right, error = check(case, arguments.backend)
        conflicts = "-" if arguments.no_conflicts else bank_conflicts(case)
        passed += right
        verdict = f"error {error:7.1e}  bank conflicts {conflicts:<4} {'ok' if right else 'WRONG'}"
        print(f"{case.name:<63} {case.instruction.rstrip('('):<33} {verdict}", flush=True)
    print(f"{passed} of {len(chosen)} cases passed")
    return int(passed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
