"""How a GEMM's problem, and the configuration that tuning found for it, are spelt in a stored file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from emit.kernels.gemm.hopper.config import HopperConfig
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.problem import Problem
from emit.ops import Builder, Scalar, View
from emit.parts import BlockSwizzle

_KINDS: dict[str, type] = {kind.__name__: kind for kind in (HopperConfig, MmaCore, BlockSwizzle)}


def remembered(
    builder: Builder, problem: Problem, candidates: Callable[[], Iterable[HopperConfig | MmaCore]]
) -> HopperConfig | MmaCore | None:
    """The configuration that tuning found, or else None, which leaves the choice to the model."""

    def configs() -> Iterator[HopperConfig | MmaCore | None]:
        yield None
        yield from candidates()

    return builder.choose(configs, problem=_described(problem), restore=_restored)


def _described(problem: Problem) -> dict[str, str | None]:
    """All that the best configuration depends on, spelt the same way in every process and release."""

    def text(x: object) -> str:
        if isinstance(x, View):
            strides = tuple(stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True))
            return f"{x.dtype} {x.shape}:{strides} aligned to {x.alignment}"
        if isinstance(x, tuple):
            return ", ".join(map(text, x))
        return "a number" if isinstance(x, Scalar) else getattr(x, "__qualname__", type(x).__name__)

    epilogue = {field.name: getattr(problem.epilogue, field.name) for field in dataclasses.fields(problem.epilogue)}
    epilogue |= {name: pair for name, pair in zip(("alpha", "beta"), problem.factors, strict=True) if pair}
    parts = {"a": problem.a, "b": problem.b, "d": problem.d, **epilogue}
    return {name: text(x) for name, x in parts.items() if x not in (None, ())} | {"math": problem.math}


def _restored(stored: object) -> HopperConfig | MmaCore | None:
    config = _rebuilt(stored)
    if not isinstance(config, HopperConfig | MmaCore | None):
        raise TypeError(f"{config!r} is no configuration of a GEMM")
    return config


def _rebuilt(x: object) -> object:
    """A value from its stored form. A field that is unknown is skipped."""
    if not isinstance(x, dict):
        return tuple(x) if isinstance(x, list) else x
    kind = _KINDS[x["kind"]]
    return kind(**{field.name: _rebuilt(x[field.name]) for field in dataclasses.fields(kind) if field.name in x})
