"""The products that are timed, the configurations that are tried on each, and the files that hold the timings."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import emit
from emit import ops
from emit.bench import shapes
from emit.kernels.gemm.hopper import choice as hopper_choice
from emit.kernels.gemm.hopper import plan as hopper
from emit.kernels.gemm.portable import choice as portable_choice
from emit.kernels.gemm.portable import plan as portable
from emit.kernels.gemm.portable.tiles import TILES, Tile
from emit.kernels.gemm.problem import Problem, Term
from emit.parts import Epilogue

Config: TypeAlias = emit.HopperConfig | emit.MmaCore
_T = TypeVar("_T")

SMS = 132  # of the card that the models describe
_MOST_WORK = 2**39  # multiply-adds; larger products only repeat what these show
# A type and an architecture for each of the portable GEMM's other kinds of tile.
_OTHER_KINDS = (
    ("float32", "sm_80"),
    ("float16", "sm_80"),
    ("float64", "sm_90a"),
    ("float64", "sm_75"),
    ("complex64", "sm_90a"),
    ("complex128", "sm_90a"),
    ("complex128", "sm_75"),
)


class Case(NamedTuple):
    shape: tuple[int, int, int]
    dtype: str
    majors: str = "KK"  # the contiguous modes of A and B
    math: str | None = None
    arch: str = "sm_90a"

    @property
    def result_dtype(self) -> str:
        return "bfloat16" if self.dtype.startswith("float8") else self.dtype

    def problem(self, builder: ops.Builder) -> Problem:
        """As the family that serves it sees it."""
        (m, n, k), sides = self.shape, zip(self.shape, self.majors, strict=False)
        a, b = (builder.scratch((rows, k), self.dtype, (k, 1) if x == "K" else (1, rows)) for rows, x in sides)
        d = builder.scratch((m, n), self.result_dtype)
        problem = Problem((Term(a[..., None], b[..., None]),), d[..., None], Epilogue(), self.math)
        return hopper.prepare(builder, problem) if hopper.serves(problem, builder.target) else problem


def on_card(arch: str, question: Callable[[ops.Builder], _T]) -> _T:
    """What a function of a builder says, for a simulated card like the one that was timed."""
    answers = []
    with emit.simulated_gpu(sms=SMS):
        ops.plan(ops.run, lambda builder: answers.append(question(builder)), (), backend="sim", arch=arch)
    return answers[0]


def planes(problem: Problem) -> portable_choice.Work:
    a, b, d = map(portable.planes, (problem.a, problem.b, problem.d))
    return portable_choice.Work(a, b, d, problem.math)


def cases(model: str, draw: int = 0) -> list[Case]:
    """None of these is in the benchmark's sweeps, which therefore try the models on shapes that they have not seen."""
    seed = 10 * draw
    if model == "hopper":
        found = [
            *(Case(shape, "bfloat16") for shape in shapes.layers(330, seed + 1) + shapes.assorted(30, seed + 2)),
            *(Case(shape, "bfloat16", "MN") for shape in shapes.weight_gradients(70, seed + 3)),
            *(Case(shape, "float8_e4m3fn") for shape in shapes.layers(80, seed + 5)),
            *(Case((side, side, side), "float32", math="tf32x3") for side in (512, 1024, 2048, 3072)),
        ]
    else:
        few = [*((side, side, side) for side in (256, 512, 1024, 1536, 2560, 3840)), *shapes.assorted(18, seed + 6)]
        brief = [(m, n, k) for m, n, k in few if k <= 8192 and m * n * k <= 2**34]
        found = [Case(shape, "float32") for shape in few + shapes.assorted(110, seed + 7)]
        found += [Case(shape, dtype, arch=arch) for dtype, arch in _OTHER_KINDS for shape in brief]
        found += [Case(shape, "complex64", math="tf32") for shape in brief]
    swept = {*shapes.layers(120, 0), *shapes.weight_gradients(120, 0), *shapes.assorted(120, 0)}
    small = (x for x in dict.fromkeys(found) if x.shape[0] * x.shape[1] * x.shape[2] <= _MOST_WORK)
    return [x for x in small if x.shape not in swept and _nbytes(x) < 2**30]


def _nbytes(case: Case) -> int:
    m, n, k = case.shape
    return max(m * k, n * k, m * n) * emit.dtypes.as_dtype(case.result_dtype).itemsize


def configs(model: str, case: Case) -> list[Config]:
    """The likeliest by the present model, and fewer of them for a large product, where they differ little."""
    large = case.shape[0] * case.shape[1] * case.shape[2] > _MOST_WORK / 16
    usual = case == Case(case.shape, "bfloat16")
    if model == "hopper":
        offered = on_card(case.arch, lambda builder: [*hopper_choice.candidates(case.problem(builder), builder)])
        return [*offered[: 12 if large else 36 if usual else 20]]
    cores = on_card(case.arch, lambda builder: [*portable_choice.candidates(planes(case.problem(builder)), builder)])
    return [*cores[:16]]


def spelt(config: Config) -> str:
    """Short enough for many thousands to be stored: see `hopper_config` and `portable_option`."""
    if isinstance(config, emit.MmaCore):
        assert config.warp
        return " ".join(map(str, (*config.tile[:2], *config.warp[:2], config.splits)))
    fields = (config.stages, config.depth, config.splits, int(config.swap), config.slots, config.cluster_k)
    return " ".join(map(str, (*config.tile, config.warpgroups, *config.cluster, *fields)))


def hopper_config(text: str) -> emit.HopperConfig:
    rows, columns, warpgroups, along_m, along_n, stages, depth, splits, swap, slots, along_k = map(int, text.split())
    choices = warpgroups, (along_m, along_n), stages, depth, splits, bool(swap), slots
    return emit.HopperConfig((rows, columns), *choices, cluster_k=along_k)


def portable_option(kind: str, text: str) -> tuple[Tile, int] | None:
    """The tile and the number of splits, unless that tile has since been dropped."""
    *sides, splits = map(int, text.split())
    return next(((tile, splits) for tile in TILES[kind] if [*tile.block, *tile.warp] == sides), None)


class Timed(NamedTuple):
    case: Case
    peer_us: float  # cuBLAS's
    us: dict[str, float]  # by the configuration's spelling


def path(model: str) -> Path:
    return Path(__file__).with_name(f"{model}.jsonl")


def load(model: str) -> list[Timed]:
    """The first line of a file names the card, and each other has a case."""
    _, *rows = map(json.loads, path(model).read_bytes().splitlines())
    return [Timed(Case(tuple(shape), *rest), peer_us, us) for (shape, *rest), peer_us, us in rows]
