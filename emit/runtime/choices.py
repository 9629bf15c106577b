"""The choices that a planner leaves open, and the stored results of tuning them.

A result is a small JSON file in a folder for its model of GPU, so processes that tune at once lose none of each
other's. One that is damaged, or that the planner no longer lists or accepts, leaves the planner its first choice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from emit.arrays.view import LaidOut, Scalar, View
from emit.compiler.export import replacing
from emit.runtime.card import Card

FORMAT = 1
Json: TypeAlias = "int | float | str | Sequence[Json] | Mapping[str, Json] | None"


@dataclass(eq=False)
class Choice:
    """One call of `Builder.choose`."""

    problem: Json
    configs: Callable[[], Iterable[object]]
    taken: object
    stored: bool  # whether `taken` came from a file


def recall(card: Card, problem: Json, restore: Callable[[Json], object]) -> list[object]:
    """The stored winner, if there is one that `restore` accepts and it is not just the first choice."""
    if card.gpu is not None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            entry = json.loads(_path(card, problem).read_bytes())
            if entry["format"] == FORMAT and entry["config"] is not None:
                return [restore(entry["config"])]
    return []


def remember(card: Card, problem: Json, config: object, microseconds: float) -> None:
    """A `config` of None stands for the planner's first choice, whatever that is later."""
    path = _path(card, problem)
    entry = {"format": FORMAT, "problem": problem, "config": plain(config), "us": microseconds}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(entry, indent=1).encode())


def plain(x: object) -> Json:
    """A configuration, or a part of a problem, spelt as JSON in the same way in every process.

    >>> plain({"tile": (64, 32), "x": View(0, np.dtype("int8"), (4, 1), (1, 1)), "f": plain})
    {'tile': [64, 32], 'x': 'int8 (4, 1):(1, 0) aligned to 16', 'f': 'plain'}
    """
    if isinstance(x, enum.Enum | np.dtype):
        return str(x)
    if x is None or isinstance(x, int | str):
        return x
    if isinstance(x, float):
        return float(x) if np.isfinite(x) else repr(float(x))
    if isinstance(x, np.generic | np.ndarray):
        return plain(x.tolist())
    if isinstance(x, View):
        strides = tuple(stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True))
        return f"{x.dtype} {x.shape}:{strides} aligned to {x.alignment}"
    if isinstance(x, LaidOut):
        return f"{x.view.dtype} {x.layout}"
    if isinstance(x, Scalar):
        return "a number"
    if isinstance(x, tuple | list):
        return [plain(item) for item in x]
    if isinstance(x, set | frozenset):
        return sorted(map(plain, x), key=json.dumps)
    if isinstance(x, Mapping):
        return {str(plain(key)): plain(item) for key, item in x.items()}
    if isinstance(name := getattr(x, "__qualname__", None), str):
        return name
    if dataclasses.is_dataclass(x) and not type(x).__module__.startswith("pycute."):
        fields = {field.name: plain(getattr(x, field.name)) for field in dataclasses.fields(x)}
        return {"kind": type(x).__name__} | fields
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(x))


def spells(stored: Json, config: object) -> bool:
    """Whether this is the configuration that was stored. A field that its class has gained since has its default.

    >>> Config = dataclasses.make_dataclass("Config", ["rows", ("stages", int, 2)])
    >>> [spells({"kind": "Config", "rows": 64}, Config(64, stages)) for stages in (2, 3)]
    [True, False]
    """
    spelt = plain(config)
    if not (dataclasses.is_dataclass(config) and isinstance(stored, dict) and isinstance(spelt, dict)):
        return bool(spelt == stored)

    def agrees(field: dataclasses.Field[object]) -> bool:
        if field.name in stored:
            return spells(stored[field.name], getattr(config, field.name))
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        return bool(spelt[field.name] == plain(default))

    same_kind = stored.get("kind") == spelt["kind"] and stored.keys() <= spelt.keys()
    return same_kind and all(map(agrees, dataclasses.fields(config)))


def _path(card: Card, problem: Json) -> Path:
    assert card.gpu is not None
    # Format 1 names only Hopper with its suffix.
    target = card.target if card.target.sm == 90 else f"sm_{card.target.sm}"
    device = re.sub(r"\W+", "-", f"{card.gpu.name} {target} {card.sms}")
    name = hashlib.sha256(json.dumps(problem, sort_keys=True).encode()).hexdigest()[:32]
    default = os.path.join(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "pycute-emit", "tuned")
    return Path(os.path.expanduser(os.environ.get("EMIT_TUNED_DIR") or default), device, f"{name}.json")
