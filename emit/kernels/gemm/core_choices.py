"""The choices that make one GEMM kernel out of the family, before anything is derived from them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from math import prod
from typing import SupportsIndex

from emit import dtypes
from emit.ops import MAX_CLUSTER
from emit.parts import BlockSwizzle
from pycute import MmaAtom, mma_atom

Shape = tuple[int, int, int]

LARGEST_EXTENT = 1024
LARGEST_DIRECT_EXTENT = 4096
MOST_STAGES = 64
# The least and the most stages of each mainloop, and how many it has unless told.
STAGES = {
    "single_stage": (1, 1, 1),
    "pipelined": (2, 2, 2),
    "multistage": (3, MOST_STAGES, 3),
    "preload": (1, MOST_STAGES, 2),
    "tma": (2, MOST_STAGES, 4),
    "direct": (1, 1, 1),
}
WORDS = {
    "mainloop": tuple(STAGES),
    "operator": ("multiply_add", "saturate"),
    "accumulator_order": ("column", "row"),
    "cache_a": ("global", "always"),
    "cache_b": ("global", "always"),
    "transform_a": ("none", "conjugate"),
    "transform_b": ("none", "conjugate"),
    "complex": ("planar", "interleaved"),
}
ACCUMULATORS = ("float32", "float16", "float64", "int32")
_SYNONYMS = {"col": "column", "column_major": "column", "row_major": "row", "singlestage": "single_stage"}
_SYNONYMS |= {"single": "single_stage", "multiply_add_saturate": "saturate", "conj": "conjugate"}


@dataclass(frozen=True, repr=False)
class CoreChoices:
    """The fields of `MmaCore`, checked and each given its one spelling."""

    tile: Shape
    warp: Shape | None = None
    instruction: Shape | MmaAtom | str | None = None
    _: KW_ONLY
    stages: int = None  # type: ignore[assignment]
    mainloop: str = None  # type: ignore[assignment]
    operator: str = "multiply_add"
    accumulator: dtypes.TypeLike | None = None
    accumulator_order: str = "column"
    cache_a: str = "global"
    cache_b: str = "global"
    transform_a: str = "none"
    transform_b: str = "none"
    complex: str | None = None
    block_order: BlockSwizzle = BlockSwizzle("column", 8)  # noqa: RUF009 (it is immutable)
    cluster: tuple[int, int] = (1, 1)
    splits: int = 1

    def __post_init__(self) -> None:
        self._tidy()
        self._pick_mainloop()
        if self.splits > 1 and self.operator == "saturate":
            raise ValueError("K cannot be split when sums saturate, since saturation depends on their order")
        if self.warp is not None:
            check_divides("warp tile", self.warp, "block tile", self.tile)
        if self.shape is not None and (self.mainloop == "tma" or self.warp is None):
            check_divides("instruction", self.shape, "block tile", self.tile)
        elif self.shape is not None and self.warp is not None:
            check_divides("instruction", self.shape, "warp tile", self.warp)
        if prod(self.cluster) > (MAX_CLUSTER if self.mainloop == "tma" else 1):
            raise ValueError(f'a cluster needs mainloop="tma" and at most {MAX_CLUSTER} blocks, unlike {self.cluster}')

    def _tidy(self) -> None:
        """Check each choice by itself, and give it its one spelling, so that equal cores compare equal."""
        tidied: dict[str, object] = {"cluster": _extents("cluster", self.cluster, 2)}
        if self.warp is not None:
            tidied["warp"] = _extents("warp", self.warp)
        if isinstance(self.instruction, str | MmaAtom):
            tidied["instruction"] = mma_atom(self.instruction)
        elif self.instruction is not None:
            tidied["instruction"] = _extents("instruction", self.instruction)
        if self.stages is not None:
            if isinstance(self.stages, bool) or not hasattr(self.stages, "__index__"):
                raise TypeError(f"stages is a whole number, not {self.stages!r}")
            tidied["stages"] = operator.index(self.stages)
        if isinstance(self.splits, bool) or not hasattr(self.splits, "__index__") or self.splits < 1:
            raise ValueError(f"splits is a whole number of parts of K, at least 1, not {self.splits!r}")
        tidied["splits"] = operator.index(self.splits)
        if self.accumulator is not None:
            tidied["accumulator"] = dtypes.as_dtype(self.accumulator).name
            if tidied["accumulator"] not in ACCUMULATORS:
                raise TypeError(f"sums are kept in {', '.join(ACCUMULATORS)}, not {tidied['accumulator']}")
        for name, words in WORDS.items():
            given = getattr(self, name)
            word = str(given).strip().lower().replace("-", "_").replace(" ", "_")
            if given is not None or name not in ("mainloop", "complex"):
                tidied[name] = _SYNONYMS.get(word, word)
                if tidied[name] not in words:
                    raise ValueError(f"{name} is {' or '.join(map(repr, words))}, not {given!r}")
        largest = LARGEST_DIRECT_EXTENT if tidied.get("mainloop") == "direct" else LARGEST_EXTENT
        tidied["tile"] = _extents("tile", self.tile, largest=largest)
        if not isinstance(self.block_order, BlockSwizzle):
            raise TypeError(f"block_order is an emit.BlockSwizzle, not {self.block_order!r}")
        for name, value in tidied.items():
            object.__setattr__(self, name, value)

    def _pick_mainloop(self) -> None:
        warpgroup = self.shape is not None and self.shape[0] == 64
        if self.mainloop is None:
            by_stages = {None: "pipelined", 1: "single_stage", 2: "pipelined"}.get(self.stages, "multistage")
            object.__setattr__(self, "mainloop", "tma" if warpgroup else by_stages)
        least, most, usual = STAGES[self.mainloop]
        if self.stages is None:
            object.__setattr__(self, "stages", usual)
        if not least <= self.stages <= most:
            allowed = f"{least} to {most} stages" if least < most else f"{least} stage{'s' * (least > 1)}"
            raise ValueError(f"the {self.mainloop} mainloop has {allowed}, not {self.stages}")
        if self.shape is not None and warpgroup != (self.mainloop == "tma"):
            raise ValueError(
                f'wgmma, whose M is 64, and mainloop="tma" go together; {self.shape} and "{self.mainloop}" do not'
            )

    @property
    def shape(self) -> Shape | None:
        """The instruction's (M, N, K)."""
        return getattr(self.instruction, "shape_mnk", self.instruction)  # type: ignore[arg-type]

    @property
    def operator_class(self) -> str | None:
        """ "simt" or "tensor_cores", or None while the instruction is left open."""
        if self.shape is None:
            return "tensor_cores" if self.mainloop == "tma" else None
        return "simt" if self.shape[:2] == (1, 1) else "tensor_cores"

    def __repr__(self) -> str:
        chosen = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen["instruction"] = getattr(self.instruction, "name", self.instruction)
        shown = (
            f"{field.name}={chosen[field.name]!r}" for field in fields(self) if chosen[field.name] != field.default
        )
        return f"MmaCore({', '.join(shown)})"


def _extents(
    name: str, given: Iterable[SupportsIndex], count: int = 3, largest: int = LARGEST_EXTENT
) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} is {count} whole numbers, ({', '.join('MNK'[:count])}), not {given!r}") from None
    if len(extents) != count or not all(1 <= extent <= largest for extent in extents):
        raise ValueError(f"{name} is ({', '.join('MNK'[:count])}), each from 1 to {largest}, not {given!r}")
    return extents


def check_divides(part: str, inner: Shape, whole: str, outer: Shape) -> None:
    """Refuse a shape that does not tile the one around it."""
    for small, large, unit in zip(inner, outer, ("row", "column", "deep"), strict=True):
        if large % small:
            raise ValueError(f"{_a(small)}-{unit} {part} does not divide {_a(large)}-{unit} {whole}")


def _a(number: int) -> str:
    return f"an {number}" if str(number)[0] == "8" or number in (11, 18) else f"a {number}"
