"""Traces a tile kernel, as a kernel whose threads all do the same, and whose statements include steps on tiles.

So `emit.loop`, `emit.when`, variables and single elements are the thread-level language's own, with all its checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from emit import ir
from emit.lang import Tensor, TraceError
from emit.lang.cached import Flow, Foreign
from emit.lang.trace import trace, tracer
from emit.target import Target
from emit.tile import graph
from emit.tile.graph import Step
from emit.tile.habits import advised
from pycute import LayoutError
from pycute.integers.expr import Var, var

_FOR_THREADS = (
    "{} is for threads, and a tile kernel's threads, shared memory and barriers are the compiler's; "
    "leave it out, or use it inside tile.per_thread"
)


@dataclass
class Hints:
    """What the kernel's author asked for with `tile.hint`."""

    warps: int | None = None
    stages: int | None = None
    exact_maths: bool | None = None


class Recording(NamedTuple):
    body: list[Step]
    blocks: tuple[Var, ...]  # `emit.block_idx`
    grid: tuple[Var, ...]  # `emit.grid_dim`
    hints: Hints


@dataclass(eq=False)
class _Recorded(Foreign):
    """Carries a step among the tracer's statements."""

    step: Step = field(kw_only=True)

    @property
    def flow(self) -> Flow:
        return Flow(self.step.reads(), self.step.writes())


def hints() -> Hints:
    """Those of the tile kernel that is being traced. It raises if none is."""
    try:
        found: Hints = tracer().memo[Hints]
    except (KeyError, TraceError):
        raise TraceError("tiles belong inside a function decorated with @tile.kernel") from None
    return found


def here() -> ir.Line:
    """The line of the tile kernel that is being traced."""
    hints()
    return tracer().line()


def add(step: Step) -> None:
    state = tracer()
    for x in step.reads() | step.writes():
        if isinstance(x, Var | ir.Buffer):
            state.use(ir.Ref(x) if isinstance(x, ir.Buffer) else x)
    state.add(_Recorded(step.line, "", step=step))


def tried(function: Callable[..., Tensor], *arguments: Callable[[], object]) -> Tensor:
    """What a thread-level function gives for arguments made now. None of it is kept, so only the type counts."""
    state = tracer()
    state.enter([])
    try:
        return function(*(make() for make in arguments))
    finally:
        state.leave()


def record(
    function: Callable[..., object],
    symbols: tuple[object, ...],
    keywords: dict[str, object],
    name: str,
    target: Target,
    limits: Sequence[int],
) -> Recording:
    """Trace a kernel for grids of up to these sizes."""
    asked = Hints()
    blocks = tuple(var(f"block_{axis}", 0, limit - 1) for axis, limit in zip("xyz", limits, strict=True))
    grid = tuple(var(f"blocks_{axis}", 1, limit) for axis, limit in zip("xyz", limits, strict=True))

    @functools.wraps(function)
    def one_block(*args: object, **kwargs: object) -> object:
        state = tracer()
        state.memo[Hints] = asked
        for axis, block, count in zip("xyz", blocks, grid, strict=True):
            state.builtins |= {f"blockIdx.{axis}": block, f"gridDim.{axis}": count}
            state.inputs |= {block: False, count: False}
        try:
            return function(*args, **kwargs)
        except (AttributeError, TypeError, LayoutError, TraceError) as error:
            if (message := advised(error)) is None:
                raise
            line = error.line if isinstance(error, TraceError) else None
            raise TraceError(message, line).with_traceback(error.__traceback__) from None

    program = trace(one_block, symbols, keywords, name=name, target=target, block=(64, 1, 1))
    body = list(_steps(program.body))
    threads = set(program.builtins.values()) - {*blocks, *grid}
    for step in graph.walk(body):
        if step.reads() & threads or any(x in program.shared for x in step.reads() | step.writes()):
            raise refusal(step.line, _FOR_THREADS.format("a thread's number, or shared memory,"))
    return Recording(body, blocks, grid, asked)


def _steps(statements: list[ir.Statement]) -> Iterator[Step]:
    for statement in statements:
        line = statement.line
        match statement:
            case _Recorded(step=step):
                yield step
            case ir.Loop(var=index, start=start, stop=stop, step=by):
                yield graph.Loop(line, index, statement.unroll, list(_steps(statement.body)), inputs=[start, stop, by])
            case ir.While(condition=condition, head=head, body=body):
                yield graph.While(line, list(_steps(head)), list(_steps(body)), inputs=[condition])
            case ir.If(condition=condition, body=body, otherwise=otherwise):
                yield graph.Branch(line, list(_steps(body)), list(_steps(otherwise)), inputs=[condition])
            case ir.Op() | ir.Let() | ir.Declare() | ir.Comment():
                _check_plain(statement)
                yield graph.Plain(line, statement)
            case _:
                raise refusal(line, "a block of a tile kernel cannot leave early; put what follows under emit.when")


def _check_plain(statement: ir.Statement) -> None:
    if isinstance(statement, ir.Declare) and statement.buffer.space != "registers":
        raise refusal(statement.line, "a tile kernel reaches memory only through its arguments, and not by pointers")
    if isinstance(statement, ir.Op):
        instruction = statement.instruction
        kinds = {operand.kind for operand in instruction.operands.values()}
        synchronises = instruction.effect is not None and not kinds and instruction.name.startswith(("sync", "cluster"))
        if instruction.lanes > 1 or synchronises or kinds & {"shared", "tensor_map"} or "barrier" in instruction.name:
            raise refusal(statement.line, _FOR_THREADS.format(instruction.name))


def refusal(line: ir.Line, message: str) -> TraceError:
    """An error about a line of a kernel that has already been traced."""
    return TraceError(f"{line}: {message}", line)
