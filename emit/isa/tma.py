"""The tensor memory accelerator: one thread copies a whole box. Coordinates count elements, innermost first."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from emit import dtypes
from emit.dtypes import DType
from emit.isa.barriers import MBARRIER
from emit.isa.instruction import In, Instruction, Operand
from emit.isa.memory import choose

if TYPE_CHECKING:
    from emit.sim.operands import Addresses, Registers, Step
    from emit.sim.tensor_maps import EncodedMap

_MAP = Operand("tensor_map")
# What `createpolicy.fractional` gives for a fraction of 1.
_POLICIES = {"evict_first": 0x12F0000000000000, "evict_last": 0x14F0000000000000}
_SUMMABLE = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.int32, dtypes.uint32, dtypes.uint64)


def _corner(rank: int) -> tuple[dict[str, Operand], str]:
    """The operands that place a box, and the PTX that names it."""
    if not 1 <= rank <= 5:
        raise ValueError(f"a tensor map has 1 to 5 dimensions, not {rank}")
    operands = {f"c{i}": In(dtypes.int32) for i in range(rank)}
    return operands, f"[$map, {{{', '.join('$' + name for name in operands)}}}]"


def _with_policy(opcode: str, operands: str, policy: str | None) -> str:
    if policy is None:
        return f"{opcode} {operands};"
    return f"{opcode}.L2::cache_hint {operands}, {choose(_POLICIES, policy, 'policy'):#x};"


def _name(*parts: object) -> str:
    return "_".join(str(part) for part in parts if part)


@functools.cache
def tma_load(dtype: DType, rank: int, multicast: bool = False, policy: str | None = None) -> Instruction:
    """Start loading a box, zero outside the tensor. `bar` is credited with all its bytes, in each block of `mask`."""
    corner, box = _corner(rank)
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = {"dst": Operand("shared", dtype, 1, "w"), "map": _MAP, "bar": MBARRIER, **corner}
    text = f"[$dst], {box}, [$bar]"
    if multicast:
        opcode, text, operands["mask"] = f"{opcode}.multicast::cluster", f"{text}, $mask", In(dtypes.uint16)

    def effect(step: Step, dst: Addresses, map: EncodedMap, bar: Addresses, *rest: Registers) -> None:
        map.load(step, [c.read() for c in rest[:rank]], dst, bar, rest[rank].read() if multicast else None)

    name = _name(f"tma_load_{rank}d", dtype, multicast and "multicast", policy)
    return Instruction(name, operands, ptx=_with_policy(opcode, text, policy), since="sm_90", effect=effect)


@functools.cache
def tma_store(dtype: DType, rank: int, add: bool = False, policy: str | None = None) -> Instruction:
    """Start storing a box, or adding it to what is there. Rows are clipped only at a multiple of 16 bytes."""
    if add and dtype not in _SUMMABLE:
        raise TypeError(f"TMA adds {', '.join(map(str, _SUMMABLE))}, not {dtype}")
    corner, box = _corner(rank)
    opcode = f"cp{'.reduce' if add else ''}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' if add else ''}"
    return Instruction(
        _name(f"tma_{'add' if add else 'store'}_{rank}d", dtype, policy),
        {"map": Operand("tensor_map", access="w"), "src": Operand("shared", dtype), **corner},
        ptx=_with_policy(f"{opcode}.bulk_group", f"{box}, [$src]", policy),
        since="sm_90",
        effect=lambda step, map, src, *corner: map.store(step, [c.read() for c in corner], src, add),
    )


@functools.cache
def tma_prefetch(rank: int) -> Instruction:
    """Bring a box into L2. The kernel sees nothing of it, so it may precede the wait for earlier grids."""
    corner, box = _corner(rank)
    return Instruction(
        f"tma_prefetch_{rank}d",
        {"map": _MAP, **corner},
        ptx=f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global {box};",
        since="sm_90",
        effect=lambda step, map, *corner: map.corners(step, [c.read() for c in corner]),
        orders_memory=False,
    )


@functools.cache
def tma_commit() -> Instruction:
    """Close a group of this thread's TMA stores."""
    return Instruction(
        "tma_commit", {}, ptx="cp.async.bulk.commit_group;", since="sm_90", effect=lambda step: step.commit("tma")
    )


@functools.cache
def tma_wait(n: int, read: bool = True) -> Instruction:
    """Wait for all but this thread's `n` newest groups of stores: if `read`, only until they have read their source."""
    return Instruction(
        _name("tma_wait", read and "read", str(n)),
        {},
        ptx=f"cp.async.bulk.wait_group{'.read' if read else ''} {n};",
        since="sm_90",
        effect=lambda step: step.wait_groups("tma", n, written=not read),
    )


@functools.cache
def prefetch_tensor_map() -> Instruction:
    """Fetch a tensor map ahead of its first use."""
    return Instruction(
        "prefetch_tensor_map",
        {"map": _MAP},
        ptx="prefetch.tensormap [$map];",
        since="sm_90",
        effect=lambda step, map: None,
        orders_memory=False,
    )
