"""A kernel's integers: where a thread is, named values, and variables that carry state."""

from __future__ import annotations

import itertools
import operator
from math import lcm, prod
from typing import NoReturn, SupportsIndex, TypeAlias

import numpy as np

from emit import dtypes, ir
from emit.isa.arithmetic import elementwise
from emit.isa.warp import shuffle
from emit.lang.masks import Inside
from emit.lang.tensor import Tensor, registers
from emit.lang.trace import Named, TraceError, tracer
from emit.target import MAX_GRID, Target
from pycute import idx2crd, size
from pycute.integers import expr
from pycute.integers.expr import Bound, Expr, Int, Predicate, Var, bounds, divisor_of, evaluate, provable, var, width
from pycute.integers.folded import for_caller
from pycute.integers.predicate import FALSE, TRUE

Index: TypeAlias = int | Expr
"""An integer of a kernel, for annotations and `isinstance`: a plain `int` if tracing knows its value."""

Condition: TypeAlias = bool | Predicate
"""A comparison of indices: a plain `bool` if both are plain."""

IndexLike: TypeAlias = "Index | SupportsIndex | Tensor | Variable"  # what `as_integer` takes
_LEAST, _GREATEST = -(2**63), 2**63 - 1


class _Dim3:
    """One of CUDA's built-in triples, with `.x`, `.y` and `.z`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, axis: int) -> Int:
        return for_caller(self._along(axis))

    def __eq__(self, other: object) -> NoReturn:
        raise TraceError(f"{self._name} has three parts; pick .x, .y or .z to compare")

    __hash__ = object.__hash__

    def _along(self, axis: int) -> Int:
        state = tracer()
        program, name = state.program, f"{self._name}.{'xyz'[axis]}"
        lo, hi = {
            "threadIdx": (0, program.block[axis] - 1),
            "blockDim": (program.block[axis],) * 2,
            "blockIdx": (0, MAX_GRID[axis] - 1),
            "gridDim": (1, MAX_GRID[axis]),
        }[self._name]
        if lo == hi:
            return lo
        if name not in state.builtins:
            state.builtins[name] = var(name, lo, hi, program.cluster[axis] if self._name == "gridDim" else 1)
            state.inputs[state.builtins[name]] = False
        return state.builtins[name]

    @property
    def x(self) -> Int:
        return for_caller(self._along(0))

    @property
    def y(self) -> Int:
        return for_caller(self._along(1))

    @property
    def z(self) -> Int:
        return for_caller(self._along(2))


thread_idx, block_dim, block_idx, grid_dim = map(_Dim3, ("threadIdx", "blockDim", "blockIdx", "gridDim"))


def current_target() -> Target:
    """The architecture that the kernel is being traced for."""
    return tracer().program.target


def block_threads() -> int:
    """How many threads a block has."""
    return tracer().program.threads


def cluster_blocks() -> int:
    """How many blocks a cluster has."""
    return prod(tracer().program.cluster)


def thread_rank() -> Int:
    """The thread's number in its block, x fastest."""
    x, y, _ = tracer().program.block
    return for_caller(thread_idx.x + x * (thread_idx.y + y * thread_idx.z))


def cluster_rank() -> Int:
    """The block's number in its cluster, x fastest."""
    x, y, z = tracer().program.cluster
    return for_caller(block_idx.x % x + x * (block_idx.y % y + y * (block_idx.z % z)))


def lane_idx() -> Int:
    """The thread's number in its warp."""
    return for_caller(thread_rank() % 32)


def warp_idx() -> Int:
    """The warp's number in its block. Call it where the whole warp runs.

    It is read from lane 0, which tells the compiler that all lanes agree. Branches on it then never diverge, and what
    is derived from it stays in the uniform registers that TMA and wgmma take their operands from.
    """
    number = thread_rank() // 32
    if isinstance(number, int) or block_threads() % 32:
        return for_caller(number)
    held = registers(dtypes.int32, 1)
    tracer().issue(shuffle("idx", dtypes.int32), held.ref(), number, 0)
    warp = let(held, 0, int(number.hi), name="warp")
    assert isinstance(warp, Var)
    tracer().definitions[warp] = number
    return warp


def let(value: IndexLike, lo: int | None = None, hi: int | None = None, *, divisor: int = 1, name: str = "") -> Int:
    """Work out an integer once, here. `value` is an integer or one element of an integer tensor.

    `lo`, `hi` (both inclusive) and `divisor` promise what the algebra cannot see, which keeps arithmetic in 32 bits
    and vectors wide. The simulator checks them.
    """
    if not all(x is None or isinstance(x, int | float | np.integer) for x in (lo, hi, divisor)) or divisor < 1:
        raise TraceError(
            f"lo and hi are constants, and divisor a positive one, unlike {lo}, {hi} and {divisor}; "
            "for a run-time limit, use emit.minimum or emit.maximum"
        )
    state = tracer()
    source: Int | ir.Ref
    if isinstance(value, Tensor):
        value = value.astype(dtypes.int8) if value.dtype in (dtypes.int4, dtypes.uint4) else value
        if value.numel != 1 or value.dtype.kind not in "iub":
            cure = "; emit.gather and emit.scatter take several" * (value.numel > 1)
            raise TraceError(f"an index must be one integer, not {value}{cure}")
        source = value.load().ref() if value.space != "registers" else value.ref()
        known: tuple[Bound, Bound] = (0, 1)
        if value.dtype.kind != "b":
            known = np.iinfo(value.dtype).min, np.iinfo(value.dtype).max
    else:
        source = as_integer(value)
        if isinstance(source, int):
            return for_caller(source)
        known, divisor = bounds(source), lcm(divisor, divisor_of(source))
    state.use(source)
    lo = int(max(known[0], _LEAST, _LEAST if lo is None else lo))
    hi = int(min(known[1], _GREATEST, _GREATEST if hi is None else hi))
    if isinstance(source, Var) and (lo, hi, divisor) == (source.lo, source.hi, source.divisor):
        return source
    if lo + -lo % divisor > hi:
        multiple = f" and a multiple of {divisor}" * (divisor > 1)
        raise TraceError(
            f"{value} lies in {known[0]}..{known[1]}, so the promise of {lo}..{hi}{multiple} cannot be kept"
        )
    statement = ir.Let(state.line(), var(name, lo, hi, divisor), source)
    state.add(statement)
    state.define(statement.var, statement.line)
    if not isinstance(source, ir.Ref):
        state.definitions[statement.var] = source
    return statement.var


def require(
    rule: str, value: Int | Tensor, lo: int | None = None, hi: int | None = None, *, divisor: int = 1, name: str
) -> Int:
    """As `let`, for a promise that the language makes on the author's behalf. `rule` is that of `ir.Let`."""
    held, block = let(value, lo, hi, divisor=divisor, name=name), tracer().blocks[-1]
    if held is not value and block and isinstance(last := block[-1], ir.Let) and last.var is held:
        last.rule = rule
    return held


def is_reached_by(thread: int) -> bool:
    """Whether every branch around the statement being traced is known to let this thread of the block in."""
    state = tracer()
    place = zip("xyz", idx2crd(thread, state.program.block), strict=True)
    values = {state.builtins[name]: at for axis, at in place if (name := f"threadIdx.{axis}") in state.builtins}
    for unknown, definition in state.definitions.items():
        values[unknown] = evaluate(definition, values)
    for outer, inner in itertools.pairwise(state.blocks):
        branch = outer[-1]
        if not isinstance(branch, ir.If):
            return False
        if not provable(evaluate(branch.condition if inner is branch.body else ~branch.condition, values)):
            return False
    return True


def as_integer(value: IndexLike) -> Int:
    if isinstance(value, Expr):
        return value
    if isinstance(value, Tensor):
        return let(value)
    if isinstance(value, Variable):
        return value.get()
    if isinstance(value, Predicate):
        return expr.where(value, 1, 0)
    try:
        return operator.index(value)
    except TypeError:
        raise TraceError(f"expected an integer, not {value!r}") from None


def as_pending(count: object) -> int:
    """How many groups a wait leaves running, which is part of its instruction."""
    if not isinstance(count, int | np.integer) or count < 0:
        raise TraceError(f"how many groups may be pending is a constant from 0 up, not {count!r}")
    return int(count)


def as_condition(value: object) -> Predicate:
    if isinstance(value, Inside):
        if not provable(size(value.shape) == 1):
            raise TraceError(f"a branch takes one condition, not {value}; pass it as `where`, or use emit.where")
        return value(0)
    if isinstance(value, Tensor) and value.dtype == dtypes.bool_:
        if value.numel != 1:
            raise TraceError(f"a branch takes one condition, not {value}; use emit.where, or emit.reduce it")
        value = let(value) != 0
    if isinstance(value, bool | np.bool_):
        return TRUE if value else FALSE
    if not isinstance(value, Predicate):
        # An integer is refused because ~True is -2, which would count as true.
        raise TraceError(
            f"expected a comparison, not {value!r}; to negate one that may be a bool, use emit.logical_not"
        )
    return value


class Variable(Named):
    """An integer that can change inside run-time loops and branches. Made by `variable`."""

    def __init__(self, initial: IndexLike, lo: int, hi: int, name: str) -> None:
        self._lo, self._hi = lo, hi
        self._held = registers(dtypes.int32 if ir.fits_int32(lo) and ir.fits_int32(hi) else dtypes.int64, 1, name=name)
        self.set(initial)

    @property
    def _rule(self) -> str:
        return f"a variable is {{}}, but was said to be in {self._lo}..{self._hi}; give emit.variable another lo or hi"

    def get(self, name: str = "") -> Int:
        """Its value at this point of the kernel."""
        return require(self._rule, self._held, self._lo, self._hi, name=name)

    def set(self, value: IndexLike) -> None:
        value = as_integer(value)
        if bounds(value)[1] < self._lo or bounds(value)[0] > self._hi:
            raise TraceError(f"this variable stays in {self._lo}..{self._hi}, unlike {value}; give it another lo or hi")
        if width(value) > 8 * self._held.dtype.itemsize:
            # `get` checks the promise too, but by then the register would have dropped the bits that break it.
            require(self._rule, value, self._lo, self._hi, name=self._held.data.name or "a variable")
        tracer().issue(elementwise("move", self._held.dtype), self._held.ref(), value)

    def advance(self, by: IndexLike = 1) -> Int:
        """Add to it, and give the value that it had before."""
        before = self.get()
        self.set(before + as_integer(by))
        return before

    def __iadd__(self, by: IndexLike) -> Variable:
        self.advance(by)
        return self

    def __isub__(self, by: IndexLike) -> Variable:
        self.advance(-as_integer(by))
        return self

    def __copy__(self) -> Variable:
        return Variable(self, self._lo, self._hi, "")

    def __bool__(self) -> bool:
        raise TraceError("a variable has no value while tracing; use emit.when(v.get() != 0)")

    def __eq__(self, other: object) -> bool:
        raise TraceError("compare a variable's value, v.get(), not the variable")

    __hash__ = object.__hash__

    def _adopt(self, name: str) -> None:
        self._held._adopt(name)

    def _makings(self) -> list[object]:
        return self._held._makings()


def variable(initial: IndexLike = 0, lo: int = 0, hi: int = 2**30, *, name: str = "") -> Variable:
    """An integer with `get()`, `set(value)` and `advance(by)`, which promises to stay in `lo..hi`."""
    return Variable(initial, lo, hi, name)
