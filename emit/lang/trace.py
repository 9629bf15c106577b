"""Runs a kernel's Python function once, on symbolic values, and records the program that it describes."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

import numpy as np

import pycute
from emit import ir
from emit.isa.instruction import Access, Instruction
from emit.lang.explaining import explain
from emit.lang.watch.origins import is_kernels, is_parts
from emit.lang.watch.run import Run, current_run
from emit.target import MAX_CLUSTER, MAX_THREADS, Target
from pycute.integers.expr import Expr, Int, Predicate, Undecided, Var, variables

MAX_STATEMENTS = 10**6

_active: contextvars.ContextVar[Tracer] = contextvars.ContextVar("tracer")


class TraceError(ValueError, TypeError):
    """A kernel asks for something that cannot be compiled. The message starts with the line that asked."""

    def __init__(self, message: str, line: ir.Line | None = None) -> None:
        super().__init__(message)
        self.line = line  # if it is not where the error was raised


def _located(kind: type, message: str, line: ir.Line | None) -> TraceError:
    """A `TraceError` that is also caught as the error which it explains, such as a `LayoutError`."""
    both = TraceError if issubclass(TraceError, kind) or kind is Undecided else _also(kind)
    error = both.__new__(both)  # The other class's constructor may want other arguments.
    error.args, error.line = (message,), line
    return error


@functools.cache
def _also(kind: type) -> type[TraceError]:
    members = {
        "__module__": __name__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (_located, (kind, str(error), error.line)),
    }
    try:
        return kind if issubclass(kind, TraceError) else type("TraceError", (TraceError, kind), members)
    except TypeError:  # Python cannot derive one class from these two.
        return TraceError


class Named:
    """Something that takes the name of the first Python variable to hold it, for the emitted CUDA."""

    __slots__ = ()

    def _adopt(self, name: str) -> None:
        raise AssertionError("each subclass says what the name is for")

    def _makings(self) -> list[object]:
        """What would be worked out again if it were made again: where it points, and storage whose block has ended."""
        raise AssertionError("each subclass says what it is made of")


class Tracer:
    """The program so far, and which values are in scope at its end."""

    def __init__(self, program: ir.Program, root: FrameType) -> None:
        self.program = program
        self.root: FrameType | None = root
        self.run = current_run() or Run()
        self.blocks = [program.body]
        self.scopes: list[list[object]] = [[]]
        self.live: set[object] = set()
        self.born: dict[object, ir.Line] = {}
        self.inputs: dict[ir.Parameter, bool] = {}  # every parameter, and whether the kernel uses it
        self.builtins: dict[str, Var] = {}  # among the inputs too, though the hardware passes them
        self.static: set[Var] = set()  # constant once loops are unrolled, and so fit to index registers
        self.finishers: list[Callable[[ir.Program], None]] = []
        self.memo: dict[object, Any] = {}  # what each part of a language keeps for the trace, under a key of its own
        self.unfinished: dict[object, TraceError] = {}  # what is wrong, unless later code puts it right
        self.elements: set[ir.Buffer] = set()  # the copies that `X[i]` has made
        self.unread: set[ir.Buffer] = set()  # those of them that nothing has read yet
        self.definitions: dict[Var, Int] = {}  # of the variables that merely name an integer
        self.filling: set[ir.Statement] = set()  # from Python that runs only while a cache lacks its entry
        self.statements = 0
        self.translated: ir.Line | None = None  # the line, in another language's kernel, that is being written out

    def stack(self) -> Iterator[FrameType]:
        """The frames that are open in the kernel, from the caller's outwards."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.root:
            yield frame
            frame = frame.f_back

    def line(self) -> ir.Line:
        """Where the kernel's code stands. This is also when its variables lend their names."""
        own = list(filter(is_kernels, self.stack()))
        frames = own or list(filter(is_parts, self.stack()))
        for frame in reversed(frames):
            for name, value in frame.f_locals.items():
                if isinstance(value, Var):
                    value.name = value.name or name
                elif isinstance(value, Expr):
                    self.program.names.setdefault(value, name)
                elif isinstance(value, Named):
                    value._adopt(name)
        if self.translated and not own:
            return self.translated
        innermost = frames[0] if frames else self.root
        assert innermost is not None
        return ir.Line(innermost.f_code.co_filename, innermost.f_lineno)

    def add(self, statement: ir.Statement) -> None:
        self.statements += 1
        if self.statements > MAX_STATEMENTS:
            raise TraceError(
                f"the kernel passes the limit of {MAX_STATEMENTS} statements; use emit.loop for long loops"
            )
        self.blocks[-1].append(statement)
        if len(self.blocks) > 1 and self.run.ran and any(map(self.run.caching.is_filling, self.stack())):
            self.filling.add(statement)

    def define(self, value: Hashable, line: ir.Line) -> None:
        self.live.add(value)
        self.scopes[-1].append(value)
        self.born[value] = line

    def enter(self, block: list[ir.Statement]) -> None:
        self.blocks.append(block)
        self.scopes.append([])

    def leave(self) -> None:
        self.blocks.pop()
        self.live.difference_update(self.scopes.pop())

    def in_loop(self) -> bool:
        """Whether the statement being traced may run more than once."""
        return any(isinstance(block[-1], ir.Loop | ir.While) for block in self.blocks[:-1])

    def use(self, argument: ir.Argument, repeat: Var | None = None, access: Access = "r") -> None:
        """Check that everything in an argument is in scope, and note the parameters among it."""
        if isinstance(argument, ir.Matrix):
            argument = argument.start
        used: list[ir.Buffer | ir.TensorMap] = []
        if isinstance(argument, ir.Ref):
            buffer, argument = argument.buffer, argument.offset
            used.append(buffer)
            if buffer in self.unread:
                self._use_element(buffer, access)
            if not buffer.space.addressed and not variables(argument) - {repeat} <= self.static:
                raise TraceError(
                    f"{buffer.name or 'a fragment'} is in registers, but its index {argument} is known only at run "
                    "time; index it with Python integers, or keep it in emit.shared"
                )
        elif isinstance(argument, ir.TensorMap):
            used.append(argument)
        for value in (*used, *variables(argument) - self.live):
            if value in self.inputs:
                self.inputs[value] = True
            elif value not in self.live and value is not repeat:
                name = value.name or "a value"
                if value not in self.born:
                    raise TraceError(f"{name} is not a value of this kernel; pass it as an argument")
                raise TraceError(
                    f"{name}, made at {self.born[value]}, is used outside its emit.loop or emit.when; "
                    "carry it out in an emit.variable or a fragment made beforehand"
                )

    def stored_in(self, fragment: ir.Buffer) -> None:
        """`X[i][0] += 1` reads the copy before it stores in it, so only a later read can show that it was meant."""
        if fragment in self.elements and not fragment.name and self.born[fragment] == self.line():
            self.unread.add(fragment)
            self._use_element(fragment, "w")

    def _use_element(self, copy: ir.Buffer, access: Access) -> None:
        """A write to an element's copy that nothing ever reads was meant for the element itself."""
        if "r" in access:
            self.unread.remove(copy)
            self.unfinished.pop(copy, None)
        else:
            self.unfinished[copy] = TraceError(
                "this changes only a copy, since X[i] loads one element whatever the rank of X; "
                "write X[i, j] = value, or take a view such as X[i, :] or X[i : i + 1]",
                self.line(),
            )

    def issue(
        self,
        instruction: Instruction,
        *arguments: ir.Argument,
        repeat: Var | None = None,
        guard: Predicate | bool = True,
    ) -> None:
        """Add an instruction to the program."""
        if not self.program.target.supports(instruction.since):
            raise TraceError(f"{instruction.name} needs {instruction.since}, but the target is {self.program.target}")
        guard = as_guard(guard)
        known = guard.known if isinstance(guard, Predicate) else guard
        if known is False:
            return
        line = self.line()
        for operand, argument in zip(instruction.operands.values(), arguments, strict=True):
            self.use(argument, repeat, operand.access)
            if instruction.effect and isinstance(argument, int) and argument.bit_length() > 8 * operand.dtype.itemsize:
                if operand.dtype.kind in "iu":
                    raise TraceError(f"{argument} does not fit the {operand.dtype} that {instruction.name} takes")
            written = argument.buffer if "w" in operand.access and isinstance(argument, ir.Ref) else None
            if written and operand.kind == "registers" and written in self.inputs:
                raise TraceError(f"the parameter {written.name} cannot change; write x = x + y, not x += y")
        self.use(guard, repeat)
        self.add(
            ir.Op(line, instruction, arguments, repeat, guard if isinstance(guard, Predicate) and not known else None)
        )


def as_guard(condition: object) -> Predicate | bool:
    """What an author's `where` function gave for one element."""
    if not isinstance(condition, Predicate | bool | np.bool_):
        raise TraceError(f"`where` must give a comparison of indices for each element, not {condition!r}")
    return condition if isinstance(condition, Predicate) else bool(condition)


def tracer() -> Tracer:
    """The trace in progress."""
    try:
        return _active.get()
    except LookupError:
        raise TraceError("this belongs inside a function decorated with @emit.kernel") from None


def trace(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    *,
    name: str,
    target: Target,
    block: tuple[int, int, int],
    cluster: tuple[int, int, int] = (1, 1, 1),
    min_blocks: int = 1,
) -> ir.Program:
    """Call `function`, with tensors in place of the buffers among its arguments."""
    # The suffix keeps the C name clear of keywords and of CUDA's own functions.
    symbol = re.sub(r"[^A-Za-z0-9]+", "_", name).lstrip("_0123456789").removesuffix("kernel").rstrip("_")
    program = ir.Program(f"{symbol or 'user'}_kernel", target, block, cluster, min_blocks)
    program.doc = inspect.getdoc(function) or ""
    _check_shape(program)
    state = Tracer(program, sys._getframe())
    token = _active.set(state)
    try:
        result = function(*[_bind(state, x) for x in args], **_bind_each(state, kwargs))
        for unfinished in state.unfinished.values():
            raise unfinished
        if len(state.blocks) > 1:
            raise TraceError("the kernel returned from inside an emit.loop", state.blocks[-2][-1].line)
        if inspect.isgenerator(result) or inspect.iscoroutine(result):
            result.close()
            raise TraceError(f"{name} yields or awaits, so calling it runs none of it; a kernel is a plain function")
        if result is not None:
            raise TraceError(f"{name} returned a value; a kernel writes its results to its arguments")
        for finish in state.finishers:
            finish(program)
    except Exception as error:
        explanation = explain(error)
        if explanation is None:
            raise
        line = (isinstance(error, TraceError) and error.line) or explanation.line
        message = f"{line}: {explanation.message}" if line else explanation.message
        raise _located(type(error), message, line).with_traceback(error.__traceback__) from None
    finally:
        _active.reset(token)
        state.root = None  # It would keep the caller's arrays and graphs until the next garbage collection.
    program.builtins = {name: builtin for name, builtin in state.builtins.items() if state.inputs.pop(builtin)}
    program.parameters = [parameter for parameter, used in state.inputs.items() if used]
    return program


def _check_shape(program: ir.Program) -> None:
    if program.threads > MAX_THREADS or program.block[2] > 64:
        raise TraceError(f"a block has at most {MAX_THREADS} threads, 64 of them along z, not {program.block}")
    blocks = program.cluster[0] * program.cluster[1] * program.cluster[2]
    if blocks > MAX_CLUSTER:
        raise TraceError(f"a cluster has at most {MAX_CLUSTER} blocks, not {program.cluster}")
    if blocks > 1 and program.target.sm < 90:
        raise TraceError(f"clusters need sm_90, but the target is {program.target}")


def _bind_each(state: Tracer, values: dict[str, object]) -> dict[str, object]:
    return {key: _bind(state, value) for key, value in values.items()}


def _bind(state: Tracer, value: object) -> object:
    from emit.lang.tensor import Tensor

    if isinstance(value, ir.Buffer):
        state.inputs.setdefault(value, False)
        if value.space == ir.REGISTERS:
            return Tensor(value, pycute.Layout(1))
        _bind(state, pycute.flatten((value.plain.shape, value.plain.stride)))
        return Tensor(value, value.layout)
    if isinstance(value, Expr):
        for unknown in sorted(value.variables, key=lambda v: v.order):
            state.inputs.setdefault(unknown, False)
    elif isinstance(value, dict):
        return _bind_each(state, value)
    elif isinstance(value, tuple | list):
        items = [_bind(state, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if bound := {key: new for key, new in _bind_each(state, fields).items() if new is not fields[key]}:
            return dataclasses.replace(value, **bound)
    return value
