"""Functions of fragments, element by element. Each also takes numbers, and broadcasts fragments of size 1."""

from __future__ import annotations

import functools
import math
from typing import Any, Protocol, TypeVar, cast, overload

import numpy as np

from emit import dtypes
from emit.dtypes import DType, TypeLike
from emit.isa import convert
from emit.isa.arithmetic import elementwise
from emit.lang import precision
from emit.lang.arithmetic import (
    Elementwise,
    apply,
    as_operand,
    as_value,
    deferring,
    full,
    in_registers,
    rounded,
    tabulate,
)
from emit.lang.broadcasting import compute
from emit.lang.integers import as_condition, require
from emit.lang.masks import Inside
from emit.lang.promotion import common_type, fits
from emit.lang.recasting import recast
from emit.lang.tensor import Tensor, Value, element_type
from emit.lang.trace import TraceError
from pycute.integers import expr
from pycute.integers.expr import Int, Predicate
from pycute.integers.folded import for_caller

_Other = TypeVar("_Other", bound=Elementwise[Any, Any])  # such as a tile, whose functions are tiles too


class _Function(Protocol):
    @overload
    def __call__(self, x: _Other) -> _Other: ...
    @overload
    def __call__(self, x: Value) -> Tensor: ...


def _function(name: str, doc: str) -> _Function:
    def function(x: Value) -> Tensor:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return cast(_Function, function)


sqrt = _function("sqrt", "The square root.")
rsqrt = _function("rsqrt", "One over the square root.")
exp = _function("exp", "e to the power `x`.")
exp2 = _function("exp2", "2 to the power `x`.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
tanh = _function("tanh", "The hyperbolic tangent.")
erf = _function("erf", "The error function.")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
floor = _function("floor", "Round down.")
ceil = _function("ceil", "Round up.")
round = _function("round", "Round to the nearest whole number, and to the even one on a tie.")
fast_exp2 = _function("fast_exp2", "`exp2` in one float32 instruction, which flushes subnormal results to zero.")
fast_log2 = _function("fast_log2", "`log2` in one float32 instruction.")
fast_tanh = _function("fast_tanh", "`tanh` in one float32 instruction, good to about 11 bits.")
fast_reciprocal = _function("fast_reciprocal", "`1 / x` in one float32 instruction.")


def _for_author(index: Int, *operands: object) -> Int:
    """An index that folded to a constant still compares as an index does. Plain integers give a plain integer."""
    plain = all(type(x) in (int, bool) for x in operands)
    return index if plain else for_caller(int(index) if isinstance(index, int) else index, depth=3)


def _extreme(name: str, a: Value | _Other, b: Value | _Other) -> Tensor | Int | _Other:
    if isinstance(a, int | expr.Expr) and isinstance(b, int | expr.Expr):
        return _for_author((expr.minimum if name == "minimum" else expr.maximum)(a, b), a, b)
    return apply(name, a, b)


@overload
def minimum(a: Int, b: Int) -> Int: ...
@overload
def minimum(a: Tensor, b: Value) -> Tensor: ...
@overload
def minimum(a: Value, b: Tensor) -> Tensor: ...
@overload
def minimum(a: Value, b: Value) -> Tensor | Int: ...
@overload
def minimum(a: _Other, b: _Other | Value) -> _Other: ...
@overload
def minimum(a: Value, b: _Other) -> _Other: ...
def minimum(a: Value | _Other, b: Value | _Other) -> Tensor | Int | _Other:
    """The smaller: an index if both are indices, and otherwise a fragment."""
    return _extreme("minimum", a, b)


@overload
def maximum(a: Int, b: Int) -> Int: ...
@overload
def maximum(a: Tensor, b: Value) -> Tensor: ...
@overload
def maximum(a: Value, b: Tensor) -> Tensor: ...
@overload
def maximum(a: Value, b: Value) -> Tensor | Int: ...
@overload
def maximum(a: _Other, b: _Other | Value) -> _Other: ...
@overload
def maximum(a: Value, b: _Other) -> _Other: ...
def maximum(a: Value | _Other, b: Value | _Other) -> Tensor | Int | _Other:
    """The larger: an index if both are indices, and otherwise a fragment."""
    return _extreme("maximum", a, b)


def mulhi(a: Value, b: Value) -> Tensor:
    """The upper half of the full product of two integers, in their type.

    An index takes the type of the other factor, and must fit it. Its own width depends on its range, which would
    then decide which half this is.
    """
    factors = [x if isinstance(x, Elementwise) else as_value(x) for x in (a, b)]
    dtype = next((x.dtype for x in factors if hasattr(x, "dtype")), None)
    if dtype is None:
        raise TraceError("mulhi needs a fragment to say how wide a half is; make one by emit.full(1, index, dtype)")
    if dtype in dtypes.INTEGERS:
        factors = [_within(x, dtype) if isinstance(x, expr.Expr) else x for x in factors]
    return apply("mulhi", *factors)


def _within(index: expr.Expr, dtype: DType) -> Int:
    limits = np.iinfo(dtype)
    rule = f"mulhi is given the index {{}}, which is no value of {dtype}"
    return index if fits(index, dtype) else require(rule, index, limits.min, limits.max, name="factor")


def fma(a: Value, b: Value, c: Value) -> Tensor:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c)


@overload
def where(condition: Predicate | bool, a: Int, b: Int) -> Int: ...
@overload
def where(condition: Tensor | Inside, a: Value, b: Value) -> Tensor: ...
@overload
def where(condition: Predicate | bool, a: Tensor, b: Value) -> Tensor: ...
@overload
def where(condition: Predicate | bool, a: Value, b: Tensor) -> Tensor: ...
@overload
def where(condition: Predicate | bool, a: Value, b: Value) -> Tensor | Int: ...
@overload
def where(condition: _Other, a: _Other | Value, b: _Other | Value) -> _Other: ...
@overload
def where(condition: Tensor | Predicate | bool, a: _Other, b: _Other | Value) -> _Other: ...
@overload
def where(condition: Tensor | Predicate | bool, a: Value, b: _Other) -> _Other: ...
@deferring  # type: ignore[misc]  # It takes the calls with another language's values.
def where(condition: Tensor | Inside | Predicate | bool, a: Value, b: Value) -> Tensor | Int:
    """`a` where the condition holds and `b` elsewhere: an index if all three are made of indices, or a fragment."""
    sides = as_value(a), as_value(b)
    if isinstance(condition, Inside):
        condition = tabulate(condition.shape, condition)
    if not isinstance(condition, Tensor):
        test = as_condition(condition)
        if isinstance(sides[0], int | expr.Expr) and isinstance(sides[1], int | expr.Expr):
            return _for_author(expr.where(test, sides[0], sides[1]), condition, *sides)
        condition = test
    elif condition.dtype != dtypes.bool_:
        raise TraceError(f"a condition is a comparison, not {condition}")
    dtype = common_type(sides)
    if dtype == dtypes.float32 and precision.untyped(sides):
        # The choice may be made again in float64, by when the author may have changed the condition.
        kept = condition.astype(dtypes.bool_) if isinstance(condition, Tensor) else condition
        return precision.remember(_choose(dtype, kept, *sides), functools.partial(_choose, dtypes.float64, kept), sides)
    return _choose(dtype, condition, *sides)


def _choose(dtype: DType, condition: Tensor | Predicate, a: Value, b: Value) -> Tensor:
    def side(x: Value) -> Value:
        """As an operand, an infinity stays one in a type that has it."""
        keeps_infinity = dtype == dtypes.float8_e5m2 and isinstance(x, float) and math.isinf(x)
        return rounded(full(1, x, dtypes.float32), dtype) if keeps_infinity else x

    operands = as_operand(condition, dtypes.bool_), as_operand(side(a), dtype), as_operand(side(b), dtype)
    return compute(elementwise("where", dtype), *operands)


@overload
def logical_not(condition: Tensor) -> Tensor: ...
@overload
def logical_not(condition: Predicate | bool) -> Predicate: ...
@overload
def logical_not(condition: Inside) -> Inside: ...
@deferring
def logical_not(condition: Tensor | Inside | Predicate | bool) -> Tensor | Inside | Predicate:
    """`~condition`, also when tracing has already reduced it to a Python bool. Of numbers, whether each is zero."""
    if isinstance(condition, Tensor):
        return ~condition if condition.dtype == dtypes.bool_ else condition == 0
    return ~(condition if isinstance(condition, Inside) else as_condition(condition))


def bitcast(x: Value, dtype: TypeLike) -> Tensor:
    """The same bits as another type of the same width, in a new fragment. `pycute.recast` can change the width."""
    if isinstance(x, Elementwise):
        return x._elementwise("bitcast", functools.partial(bitcast, dtype=dtype), (x,))  # type: ignore[no-any-return]
    source, kind = in_registers(x), dtypes.storage(element_type(dtype))
    if dtypes.bits(kind) != dtypes.bits(source.dtype):
        raise TraceError(f"{source.dtype} and {kind} differ in width; pycute.recast can change it")
    if kind in dtypes.PACKED:
        return recast(source.load(), kind)
    return compute(convert.bitcast(kind, source.dtype), source)


@deferring
def round_tf32(x: Value) -> Tensor:
    """float32 rounded to the 10 fraction bits that tensor cores read, which would otherwise truncate."""
    return compute(convert.round_tf32(), as_operand(x, dtypes.float32))
