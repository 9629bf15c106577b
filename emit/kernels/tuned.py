"""The configurations that `emit.autotune` tries, and its memory of the winners.

A winner is a small JSON file in a folder for its device, so processes that tune at once lose none of each other's. It
only ever picks among today's candidates: one that is damaged, or names no candidate, leaves the choice to the model.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from emit import cache, driver
from emit.errors import DriverError
from emit.export import replacing
from emit.kernels import hopper_choice, hopper_plan
from emit.kernels.mma_core import MmaCore
from emit.kernels.problem import Problem
from emit.plan import Builder
from emit.target import Target
from emit.view import Scalar, View

FORMAT = 1
_TILES = ((128, 128), (64, 64), (128, 64), (64, 128), (256, 128), (128, 256), (32, 32))


class Probe:
    """As a `config`, this asks for the model's choice, and is told what is being planned."""

    problem: Problem | None = None


def config_for(builder: Builder, problem: Problem, config: Any) -> Any:
    """The caller's configuration, or else the one remembered for this problem, or else None."""
    if isinstance(config, Probe):
        config.problem = problem
        return None
    if config is None and os.environ.get("EMIT_TUNED") != "0":
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, DriverError):
            stored = json.loads(_path(problem, builder.target, builder.sms).read_bytes())
            if stored["format"] == FORMAT and stored["config"] is not None:
                offered = candidates(problem, builder.target, builder.sms)
                return next((each for each in offered if _spelt(each) == stored["config"]), None)
    return config


def candidates(problem: Problem, target: Target, sms: int) -> list[Any]:
    """The likeliest come first. A planner may still refuse some."""
    if hopper_plan.serves(problem, target):
        return hopper_choice.candidates(problem, sms)
    return [
        MmaCore((*tile, depth // problem.a.itemsize), stages=stages)
        for tile, depth, stages in itertools.product(_TILES, (64, 128), (3, 4) if target.sm >= 80 else (2,))
    ]


def remember(problem: Problem, target: Target, sms: int, config: Any, microseconds: float) -> None:
    """A `config` of None stands for the model's choice."""
    path = _path(problem, target, sms)
    entry = {"format": FORMAT, "problem": _described(problem), "config": config and _spelt(config), "us": microseconds}
    cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(entry, indent=1).encode())


def _path(problem: Problem, target: Target, sms: int) -> Path:
    device = re.sub(r"\W+", "-", f"{driver.device().name} {target} {sms}")
    return cache.folder() / "tuned" / device / f"{cache.key(FORMAT, _described(problem))[:32]}.json"


def _described(problem: Problem) -> dict[str, Any]:
    """All that the best configuration depends on, spelt the same way in every process."""

    def text(x: Any) -> str:
        if isinstance(x, View):
            return f"{x.dtype} {x.shape}:{x.strides} aligned to {x.alignment}"
        if isinstance(x, tuple):
            return ", ".join(map(text, x))
        return "a number" if isinstance(x, Scalar) else getattr(x, "__qualname__", type(x).__name__)

    epilogue = {field.name: getattr(problem.epilogue, field.name) for field in dataclasses.fields(problem.epilogue)}
    parts = {"a": problem.a, "b": problem.b, "d": problem.d, **epilogue}
    return {name: text(x) for name, x in parts.items() if x not in (None, ())} | {"math": problem.math}


def _spelt(config: Any) -> dict[str, str]:
    """Defaults are left out, so that a field added in a later release does not spoil what is stored."""
    changed = (field.name for field in dataclasses.fields(config) if getattr(config, field.name) != field.default)
    return {"kind": type(config).__name__} | {name: repr(getattr(config, name)) for name in changed}
