"""Keeps a user's function as it is now, since thread-level code is written only once the whole kernel is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import TypeVar, cast

from emit import ir
from emit.lang.trace import TraceError, tracer
from emit.lang.watch.bytecode import bytecode
from emit.lang.watch.contents import fingerprint
from emit.lang.watch.run import owner_of

_Function = TypeVar("_Function", bound=Callable[..., object])


def as_it_stands(function: _Function, line: ir.Line) -> _Function:
    """A copy that later assignments to the variables which it captures do not reach. Any other change is refused."""
    kept = _copy(function, {})
    before = fingerprint(kept)

    def check(program: ir.Program) -> None:
        if fingerprint(kept) != before:
            raise TraceError(
                "this function runs only once the whole kernel is traced, and something that it holds changes before "
                "then; pass that value as an argument",
                line,
            )

    tracer().finishers.append(check)
    return cast(_Function, kept)


def _copy(value: object, copies: dict[int, object]) -> object:
    if type(value) is functools.partial:
        return functools.partial(cast(FunctionType, _copy(value.func, copies)), *value.args, **value.keywords)
    if not isinstance(value, FunctionType) or not value.__closure__ or owner_of(value):
        return value
    if id(value) not in copies:
        code = value.__code__
        # A variable that the function itself assigns, or that has no value yet, stays shared.
        cells = [
            cell if name in bytecode(code).names.written or cell == CellType() else CellType()
            for name, cell in zip(code.co_freevars, value.__closure__, strict=True)
        ]
        copies[id(value)] = copy = FunctionType(code, value.__globals__, None, value.__defaults__, tuple(cells))
        copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
        for new, old in zip(cells, value.__closure__, strict=True):
            if new is not old:
                new.cell_contents = _copy(old.cell_contents, copies)
    return copies[id(value)]
