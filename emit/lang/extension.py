"""Instructions that a kernel's author adds: PTX for the GPU, and a numpy function for the simulator."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import pycute
from emit import dtypes
from emit.isa.instruction import C_TYPES, In, Instruction, Operand, Out
from emit.lang.addresses import repeats
from emit.lang.arithmetic import as_operand, broadcast, check_shapes, full
from emit.lang.tensor import Tensor, temporary
from emit.lang.trace import TraceError, tracer
from emit.target import as_target


def instruction(
    ptx: str, *, outputs: Mapping[str, Any], inputs: Mapping[str, Any], since: str = "sm_50", warp: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates the numpy meaning of some PTX, and gives a function of fragments that runs either.

    `outputs` and `inputs` give each operand's type, or (type, count) for several neighbouring elements; those narrower
    than 32 bits are packed. In `ptx`, `$a` is the registers of operand `a`, and `$a_0` the first. The meaning takes an
    array for each input and returns one for each output. Axis 0 is a batch, the next is the 32 lanes if they act
    together (`warp`), and the last is the count, unless that is 1. The PTX must depend on its inputs alone.
    """
    as_target(since)
    operands = {name: _operand(Out, name, kind) for name, kind in outputs.items()}
    operands |= {name: _operand(In, name, kind) for name, kind in inputs.items()}
    if not outputs or not inputs or len(operands) < len(outputs) + len(inputs):
        raise ValueError(f"an instruction needs inputs and outputs, all named differently, not {inputs} and {outputs}")
    # The user's names stay out of the C, where they could be keywords.
    aliases = {name: f"x{i}" for i, name in enumerate(operands)}

    def rename(match: re.Match[str]) -> str:
        name, _, register = match[1].rpartition("_")
        if match[1] in aliases:
            return f"${aliases[match[1]]}"
        if name in aliases and register.isdigit() and int(register) < _registers(operands[name]):
            return f"${aliases[name]}_{register}"
        raise ValueError(f"{match[0]} in {ptx!r} is no register of the operands {', '.join(operands)}")

    text = re.sub(r"\$(\w*)", rename, re.sub("%+", "%%", ptx))
    mark = hashlib.sha256(repr((text, *operands.values())).encode()).hexdigest()[:6]

    def decorate(meaning: Callable[..., Any]) -> Callable[..., Any]:
        name = re.sub(r"[^A-Za-z0-9]+", "_", getattr(meaning, "__name__", "")).strip("_0123456789") or "user"
        made = Instruction(
            f"{name}_{mark}",
            {aliases[key]: operand for key, operand in operands.items()},
            text,
            since=since,
            lanes=32 if warp else 1,
            meaning=_typed(meaning, name, [operands[key] for key in outputs], 2 if warp else 1),
        )
        return functools.update_wrapper(lambda *values: _call(made, name, values), meaning)

    return decorate


def _operand(make: Callable[..., Operand], name: str, kind: Any) -> Operand:
    operand = make(*kind) if isinstance(kind, tuple) else make(kind)
    total = operand.dtype.itemsize * operand.count
    if operand.dtype not in C_TYPES or operand.dtype == dtypes.bool_ or total < 2 or (total > 2 and total % 4):
        raise ValueError(f"operand {name} must fill a 16-bit register or whole 32-bit ones, unlike {kind}")
    return operand


def _registers(operand: Operand) -> int:
    return min(operand.count, max(1, operand.count * operand.dtype.itemsize // 4))


def _typed(meaning: Callable[..., Any], name: str, outputs: list[Operand], batch: int) -> Callable[..., Any]:
    def run(*arrays: Any) -> Any:
        given = meaning(*(np.array(x) for x in arrays))
        results = given if isinstance(given, tuple) else (given,)
        shapes = [arrays[0].shape[:batch] + (operand.count,) * (operand.count > 1) for operand in outputs]
        if [np.shape(x) for x in results] != shapes:
            raise ValueError(f"{name} must return arrays of shapes {shapes}, not {[np.shape(x) for x in results]}")
        typed = tuple(np.asarray(x).astype(operand.dtype) for x, operand in zip(results, outputs, strict=True))
        return typed if len(typed) > 1 else typed[0]

    return run


def _call(made: Instruction, name: str, values: tuple[Any, ...]) -> Any:
    inputs = [operand for operand in made.operands.values() if operand.access == "r"]
    if len(values) != len(inputs):
        raise TraceError(f"{name} takes {len(inputs)} values, not {len(values)}")
    held = []
    for x, operand in zip(values, inputs, strict=True):
        if isinstance(x, Tensor) and x.dtype != operand.dtype:
            raise TraceError(f"{name} takes {operand.dtype}, not {x}; convert it with .astype")
        x = as_operand(x, operand.dtype)
        x = broadcast(x, *values) if all(each.count == 1 for each in inputs) else x
        shape = x.shape if isinstance(x, Tensor) and x.numel > 1 else operand.count
        held.append(full(shape, x, operand.dtype))  # compact, so that neighbours share registers
    groups = [divmod(x.numel, operand.count) for x, operand in zip(held, inputs, strict=True)]
    count = max(groups)[0]
    if any(group not in ((count, 0), (1, 0)) for group in groups):
        raise TraceError(f"{name} takes {[operand.count for operand in inputs]} elements at a time, unlike {held}")
    results = []
    for operand in made.operands.values():
        if operand.access == "w":
            alike = [x for x in held if x.numel == count * operand.count]
            check_shapes(*alike)
            results.append(temporary(operand.dtype, alike[0].shape if alike else count * operand.count))
    repeat, i = repeats(count)
    pairs = zip((*results, *held), made.operands.values(), strict=True)
    tracer().issue(made, *(x.ref(o.count * i % pycute.size(x)) for x, o in pairs), repeat=repeat)
    return results[0] if len(results) == 1 else tuple(results)
