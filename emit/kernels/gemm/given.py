"""Checks the kinds of value in a configuration that a caller made. Each family checks their sizes."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import SupportsIndex

from emit.kernels.gemm.blackwell.plan import BlackwellConfig
from emit.kernels.gemm.hopper.config import HopperConfig
from emit.kernels.gemm.mma_core import MmaCore
from emit.parts import BlockSwizzle


def checked_config(config: object) -> BlackwellConfig | HopperConfig | MmaCore:
    """With Python's own integers, and tuples for pairs. An `MmaCore` has checked itself."""
    if isinstance(config, MmaCore):
        return config
    if not isinstance(config, BlackwellConfig | HopperConfig):
        raise TypeError(f"config must be an emit.MmaCore, or the config of a plan, not {config!r}")
    stages = None if config.stages is None else _integer("stages", config.stages)
    config = replace(config, tile=_pair("tile", config.tile), stages=stages, splits=_integer("splits", config.splits))
    if isinstance(config, BlackwellConfig):
        return config
    if not isinstance(config.block_order, BlockSwizzle | None):
        raise TypeError(f"a config's block_order is an emit.BlockSwizzle or None, not {config.block_order!r}")
    return replace(
        config,
        warpgroups=_integer("warpgroups", config.warpgroups),
        cluster=_pair("cluster", config.cluster),
        depth=_integer("depth", config.depth),
        slots=_integer("slots", config.slots),
        cluster_k=_integer("cluster_k", config.cluster_k),
    )


def _integer(name: str, value: object) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"a config's {name} takes integers, not {value!r}")
    return operator.index(value)


def _pair(name: str, value: object) -> tuple[int, int]:
    if not isinstance(value, Iterable) or len(sides := list(value)) != 2:
        raise TypeError(f"a config's {name} is a pair, along M and along N, not {value!r}")
    return _integer(name, sides[0]), _integer(name, sides[1])
