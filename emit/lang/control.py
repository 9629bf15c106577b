"""Control flow that happens on the GPU. Python's own `for` and `if` happen while tracing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from math import gcd
from types import TracebackType
from typing import Generic, TypeVar

import numpy as np

from emit import ir
from emit.lang.cached import check_cached
from emit.lang.integers import IndexLike, as_condition, as_integer
from emit.lang.tensor import Tensor
from emit.lang.trace import Named, TraceError, Tracer, tracer
from emit.lang.watch.blocks import Block
from emit.lang.watch.bytecode import bytecode
from emit.lang.watch.origins import is_users
from emit.lang.watch.snapshot import Change
from pycute.integers.expr import Expr, Int, Predicate, bounds, divisor_of, var, variables
from pycute.integers.predicate import TRUE

_T = TypeVar("_T")


class RunTimeLoop(Generic[_T]):
    """What `for` goes through, once, to trace the body of a loop."""

    def __init__(self, passes: Callable[[], Iterator[_T]]) -> None:
        self._passes = passes

    def __iter__(self) -> Iterator[_T]:
        caller = sys._getframe(1)
        if is_users(caller) and not bytecode(caller.f_code).opens_for(caller.f_lasti):
            raise TraceError(
                "a run-time loop must follow `for ... in` directly: its body is traced once, so enumerate, zip or "
                "list would see a single pass. Work out what they would give from the loop's index"
            )
        return self._passes()


def loop(*limits: IndexLike, unroll: int | bool | None = None) -> RunTimeLoop[Int]:
    """`for k in loop(stop)`, `loop(start, stop)` or `loop(start, stop, step)`: `range`, on the GPU.

    The step's sign must be known while tracing. `unroll` is how many passes the compiler should merge; with `True`
    it merges all, so the limits must be constants, and the index may then pick registers.
    """
    if not 1 <= len(limits) <= 3:
        raise TraceError(f"emit.loop takes a stop, and optionally a start and a step, not {len(limits)} values")
    if unroll is not None and not (isinstance(unroll, int | np.integer) and unroll >= 0):
        raise TraceError(f"unroll is True or a number of passes, not {unroll!r}")
    given = [as_integer(limit) for limit in limits]
    return RunTimeLoop(lambda: _counted(given, unroll))


def _counted(given: list[Int], unroll: int | bool | None) -> Iterator[Int]:
    state = tracer()
    start, stop, step = (0, given[0], 1) if len(given) == 1 else (*given, 1)[:3]
    least, most = bounds(step)
    if least == most == 0:
        raise TraceError("the step of an emit.loop cannot be 0")
    if least < 0 < most:
        raise TraceError(
            f"an emit.loop counts either up or down, but its step {step} may have either sign; "
            "promise one, as in emit.let(step, lo=1)"
        )
    if unroll is True and not all(isinstance(limit, int) for limit in given):
        raise TraceError(f"a loop can be unrolled fully only if its limits are constants, not {tuple(given)}")
    lo, hi = (bounds(start)[0], bounds(stop)[1] - 1) if most > 0 else (bounds(stop)[0] + 1, bounds(start)[1])
    if lo > hi:
        return
    index = var("", lo, hi, gcd(divisor_of(start), divisor_of(step)))
    for limit in given:
        state.use(limit)
    statement = ir.Loop(state.line(), index, start, stop, step, unroll)
    state.add(statement)
    state.enter(statement.body)
    state.define(index, statement.line)
    if unroll is True:
        state.static.add(index)
    yield from _once(state, _watch(state), statement, index)


def loop_while(condition: Callable[[], object]) -> RunTimeLoop[None]:
    """`for _ in loop_while(lambda: ...)`: repeat for as long as the condition, worked out anew each time, holds."""
    if not callable(condition):
        raise TraceError("emit.loop_while takes a function, so that it can test again: loop_while(lambda: ...)")
    return RunTimeLoop(lambda: _conditional(condition))


def _conditional(condition: Callable[[], object]) -> Iterator[None]:
    state = tracer()
    statement = ir.While(state.line(), TRUE)
    state.add(statement)
    state.enter(statement.head)
    block = _watch(state, condition)
    statement.condition = as_condition(condition())
    state.use(statement.condition)
    state.blocks[-1] = statement.body
    yield from _once(state, block, statement, None)


def _once(state: Tracer, block: Block, statement: ir.Loop | ir.While, value: _T) -> Iterator[_T]:
    try:
        yield value
    except GeneratorExit:
        # Python ignores whatever a closing generator raises, so the end of the trace raises this.
        message = "break and return cannot leave a run-time loop; use emit.loop_while or emit.when"
        state.unfinished[statement] = TraceError(message, statement.line)
        raise
    _close(state, block, "loop", statement.line)
    if entries := list(block.entries()):
        check_cached(statement, entries, state.filling)


def _watch(state: Tracer, condition: object = None) -> Block:
    return Block(state.run, [frame for frame in state.stack() if frame.f_globals is not globals()], condition)


def _close(state: Tracer, block: Block, kind: str, line: ir.Line) -> None:
    state.line()
    state.leave()
    block.close()
    if consumer := block.consumer():
        raise TraceError(
            f"{consumer[0]} would carry a count or a value outside its emit.loop or emit.when, whose body is traced "
            "only once; go through it directly with `for`, and keep that in an emit.variable or a fragment",
            consumer[1],
        )
    in_scope = frozenset(state.live) if block.changed_anything else state.live

    def refuse(changes: Iterable[Change]) -> None:
        for name, old, assigned in changes:
            # Once a value's own block has ended it cannot be used, so its name is free for another.
            if all(part in in_scope or part not in state.born for part in _parts(old)):
                raise TraceError(
                    f"the Python variable {name!r} changes inside a run-time {kind}, whose body is traced only once; "
                    + _cure(name, old if assigned else None),
                    (assigned and block.assignment(name)) or line,
                )

    refuse(block.rebound())
    refuse(block.mutated())
    if block.changed_anything:  # Nothing has read the change so far, but a function that is yet to run may.
        state.finishers.append(lambda program: refuse(block.mutated()))


def _cure(name: str, old: object) -> str:
    if isinstance(old, Named):
        return f"update it in place ({name}[:] = ... or {name} += ...)"
    if isinstance(old, int | Expr) and not isinstance(old, bool):
        return f"keep it in an emit.variable, as {name} = emit.variable(...), or in a fragment made by emit.full"
    return "keep it in an emit.variable, or in a fragment that is made beforehand and updated in place"


def _parts(value: object) -> Iterable[object]:
    """The buffers and variables that a kernel's value is made of."""
    if isinstance(value, Named) and hasattr(value, "data"):
        return [value.data]
    return variables(value) if isinstance(value, Expr | Predicate) else ()


class _Branch:
    def __init__(self, open_block: Callable[[Tracer], list[ir.Statement]]) -> None:
        self.open_block, self.state = open_block, tracer()
        self.line = self.state.line()
        self.state.unfinished[self] = TraceError("this has no effect; write `with emit.when(...):`", self.line)

    def __enter__(self) -> None:
        self.state.unfinished.pop(self, None)
        self.state.enter(self.open_block(self.state))
        self.block = _watch(self.state)

    def __exit__(self, kind: object, error: BaseException | None, path: TracebackType | None) -> None:
        if error is not None:
            if path and not path.tb_next and bytecode(path.tb_frame.f_code).op(path.tb_lasti) == "RAISE_VARARGS":
                error.add_note(
                    "The body of an emit.when is traced whatever its condition. On the GPU, use emit.trap()."
                )
            message = "an exception left this emit.when and was caught, which skips code for every thread"
            self.state.unfinished[self] = TraceError(message, self.line)
            return
        if line := self.block.left_early():
            raise TraceError(
                "return, break and continue cannot leave an emit.when, since they would skip the code that follows "
                "for every thread; put that code under emit.otherwise(), or end the kernel with emit.exit_thread()",
                line,
            )
        _close(self.state, self.block, "branch", self.line)

    def __bool__(self) -> bool:
        raise TraceError("write `with emit.when(...):`, not `if`")


def when(condition: Predicate | Tensor | bool) -> _Branch:
    """`with when(condition):` runs its body on the threads for which the condition holds."""
    caller = sys._getframe(1).f_code

    def open_block(state: Tracer) -> list[ir.Statement]:
        predicate = as_condition(condition)
        state.use(predicate)
        statement = ir.If(state.line(), predicate)
        state.add(statement)
        state.memo[statement] = caller
        return statement.body

    return _Branch(open_block)


def otherwise() -> _Branch:
    """`with otherwise():` is the else of the `when` just before it."""
    caller = sys._getframe(1).f_code

    def open_block(state: Tracer) -> list[ir.Statement]:
        last = state.blocks[-1][-1] if state.blocks[-1] else None
        if not isinstance(last, ir.If) or state.memo.pop(last, None) is not caller:
            raise TraceError("emit.otherwise() must come straight after a `with emit.when(...)` block")
        inner = last.body[-1] if last.body else None
        if isinstance(inner, ir.If) and inner.line == last.line and state.memo.get(inner) is caller:
            raise TraceError("this would be the else of only the first of two conditions; join them with &")
        return last.otherwise

    return _Branch(open_block)


def exit_thread() -> None:
    """End the kernel for the threads that get here, as `return` does in CUDA. It belongs inside a `when`."""
    state = tracer()
    state.add(ir.Exit(state.line()))


def comment(text: str) -> None:
    """Put a comment in the emitted CUDA."""
    state = tracer()
    state.add(ir.Comment(state.line(), str(text)))
