"""Watches the Python frames of a kernel for what tracing cannot honour.

The body of a run-time loop or branch runs once while tracing, whatever happens on the GPU. Python state that it
changes, and a `return` or `continue` that skips later code, would give a wrong kernel with no sign of trouble. Both
show in the frame's variables and bytecode, so no source is needed.
"""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_TIDYING = ("POP_TOP", "POP_EXCEPT", "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST(?!_AND_CLEAR)|DEREF|CLOSURE)")


class Snapshot:
    """A frame's variables, and what its lists, dicts and plain objects hold, on entry to a run-time block."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.entry = frame, frame.f_lasti
        self.values = dict(frame.f_locals)
        self.contents = {name: _contents(value) for name, value in self.values.items()}

    def changed(self) -> Iterator[tuple[str, Any]]:
        """Each variable, with its old value, whose change inside the block the code that follows would see."""
        now = self.frame.f_locals
        for name, old in self.values.items():
            new = now.get(name, old)
            if not _same(old, new):
                if _is_read_next(self.frame, name):
                    yield name, old
            elif before := self.contents[name]:
                after = _contents(new)
                if any(key not in after or not _same(value, after[key]) for key, value in before.items()):
                    yield name, old

    def left_early(self) -> bool:
        """Whether the `with` block that this frame is leaving ends in `return`, `break` or `continue`.

        The handler of a `with` leads to the statement after it, in case the exception is swallowed. A normal exit
        leads to the same place.
        """
        code = self.frame.f_code
        steps, index = _bytecode(code)
        inside = steps[index[self.entry] + 1].offset
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        handler = next((index[entry.target] for entry in entries if entry.start <= inside < entry.end), None)
        if handler is None or steps[handler + 1].opname != "WITH_EXCEPT_START":
            return False  # entered by hand or through an ExitStack
        swallowed = next(step for step in steps[handler:] if step.opcode in dis.hasjrel)
        return _continuation(code, index[swallowed.argval]) != _continuation(code, index[self.frame.f_lasti] + 1)


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | set):
        return {"length": len(value), **dict(enumerate(value))}
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, type | ModuleType | FunctionType) or type(value).__module__.startswith(("pycute", "emit.")):
        return {}
    return dict(getattr(value, "__dict__", ()))


def _same(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


@functools.lru_cache(maxsize=256)
def _bytecode(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """The instructions, and for each offset the index of the one that covers it."""
    steps = list(dis.get_instructions(code))
    ends = [step.offset for step in steps[1:]] + [len(code.co_code)]
    return steps, {offset: i for i, step in enumerate(steps) for offset in range(step.offset, ends[i], 2)}


def _accesses(step: dis.Instruction, name: str) -> list[str]:
    kinds = _ACCESS.findall(step.opname)
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return [kind for kind, touched in zip(kinds, names, strict=False) if touched == name]


def _is_read_next(frame: FrameType, name: str) -> bool:
    """Whether some path from where the frame stands reads the variable before assigning it."""
    code = frame.f_code
    steps, index = _bytecode(code)
    if name in code.co_cellvars and sum(_accesses(step, name).count("STORE") for step in steps) <= 1:
        if name in code.co_varnames or not any("STORE" in _accesses(s, name) for s in _ahead(frame, None)):
            return True  # changed by a `nonlocal` elsewhere, which may as well read it
    return any(_accesses(step, name)[:1] == ["LOAD"] for step in _ahead(frame, name)) if index else False


def _ahead(frame: FrameType, until_assigned: str | None) -> Iterator[dis.Instruction]:
    steps, index = _bytecode(frame.f_code)
    pending, seen = [index[frame.f_lasti]], set()
    while pending:
        i = pending.pop()
        if i in seen or i == len(steps):
            continue
        seen.add(i)
        yield (step := steps[i])
        if step.opname in _ENDS or (until_assigned and "STORE" in _accesses(step, until_assigned)):
            continue
        if step.opcode in dis.hasjrel:
            pending.append(index[step.argval])
        if step.opname not in _ALWAYS_JUMPS:
            pending.append(i + 1)


def _continuation(code: CodeType, i: int) -> list[tuple[str, Any]]:
    """What runs from instruction `i` on, spelt so that the compiler's copies of one stretch of code compare equal."""
    steps, index = _bytecode(code)
    run: list[tuple[str, Any]] = []
    for _ in range(64):
        step = steps[i]
        i = index[step.argval] if step.opname in _ALWAYS_JUMPS else i + 1
        if step.opname not in _TIDYING + _ALWAYS_JUMPS:
            run.append((step.opname, None if step.opcode in dis.hasjrel else step.arg))
            if step.opname in _ENDS or step.opcode in dis.hasjrel or len(run) == 16:
                break
    return run
