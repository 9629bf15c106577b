"""sympy values in, and sympy values out. Inside, the algebra works on `Expr`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from math import inf
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

import sympy

from pycute.basis import ScaledBasis
from pycute.errors import LayoutError, LayoutTypeError
from pycute.integers import expr
from pycute.integers.declaring import symbol as symbol  # It was released here.
from pycute.integers.expr import Call, Predicate, Sum, Var
from pycute.integers.proofs import HOW_TO_DECLARE, ceil_quotient, quotient
from pycute.typing import IntTuple, Substitutions

_variables: WeakValueDictionary[sympy.Symbol, Var] = WeakValueDictionary()


class Declared(sympy.Symbol):  # type: ignore[misc]
    """A symbol that carries a range and a divisor, for which sympy has no assumptions."""

    __slots__ = ("facts",)

    def __new__(cls, name: str, facts: tuple[expr.Bound, ...]) -> sympy.Symbol:
        lo = facts[0]
        sign = {"positive": True} if lo > 0 else {"nonnegative": True} if lo == 0 else {}
        made = sympy.Symbol.__xnew__(cls, name, integer=True, **sign)
        made.facts = facts
        return made

    def _hashable_content(self) -> tuple[object, ...]:
        return (*super()._hashable_content(), self.facts)

    def __getnewargs_ex__(self) -> tuple[tuple[object, ...], dict[str, object]]:
        return (self.name, self.facts), {}


def _variable(given: sympy.Symbol) -> Var:
    if given == sympy.Symbol(given.name):
        return expr.named(given.name)
    found = _variables.get(given)
    if found is None:
        if isinstance(given, Declared):
            lo, hi, divisor = given.facts[:3]
        else:
            lo = 1 if given.is_positive else 0 if given.is_nonnegative else -inf
            hi = -1 if given.is_negative else 0 if given.is_nonpositive else inf
            divisor = 2 if given.is_even else 1
        # Symbols compare by name, and dummies of one name must not.
        name = f"{given.name}_{given.dummy_index}" if given.is_Dummy else given.name
        found = _variables[given] = expr.var(name, lo, hi, divisor, given)
    return found


def _bit_function(name: str, operation: Callable[[int, int], int]) -> type:
    def evaluated(cls: type, a: sympy.Expr, b: sympy.Expr) -> sympy.Integer | None:
        return sympy.Integer(operation(int(a), int(b))) if a.is_Integer and b.is_Integer else None

    def computed(a: Any, b: Any) -> object:
        """For `lambdify`, whose `floor` gives floats."""
        return operation(*(x.astype("int64") if hasattr(x, "astype") else int(x) for x in (a, b)))

    members = {"eval": classmethod(evaluated), "_imp_": staticmethod(computed), "is_integer": True}
    return type(name, (sympy.Function,), {**members, "__module__": __name__})


bit_xor = _bit_function("bit_xor", operator.xor)
bit_and = _bit_function("bit_and", operator.and_)
bit_or = _bit_function("bit_or", operator.or_)
shift_left = _bit_function("shift_left", operator.lshift)
shift_right = _bit_function("shift_right", operator.rshift)

_SPELLINGS: dict[str, Callable[..., sympy.Basic]] = {
    "^": bit_xor,
    "&": bit_and,
    "|": bit_or,
    "<<": shift_left,
    ">>": shift_right,
    expr.HELD: lambda x: x,
    "min": sympy.Min,
    "max": sympy.Max,
    "<": sympy.Lt,
    ">=": sympy.Ge,
    "==": sympy.Eq,
    "!=": sympy.Ne,
    "and": sympy.And,
    "or": sympy.Or,
}
_MEANINGS: dict[type, Callable[..., object]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Mod: operator.mod,
    sympy.Min: expr.minimum,
    sympy.Max: expr.maximum,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.And: operator.and_,
    sympy.Or: operator.or_,
    bit_xor: operator.xor,
    bit_and: operator.and_,
    bit_or: operator.or_,
    shift_left: operator.lshift,
    shift_right: operator.rshift,
}


def from_sympy(value: sympy.Basic) -> Any:
    """An `int` or an `Expr` for a sympy value. A symbol stands for an integer, with the sign that it declares."""
    if value.is_Integer:
        return int(value)
    if value.is_Symbol and value.is_integer is not False:
        return _variable(value)
    if isinstance(value, sympy.floor | sympy.ceiling):
        top, bottom = map(from_sympy, value.args[0].as_numer_denom())
        if isinstance(value, sympy.floor):
            return top // bottom
        return ceil_quotient(top, bottom) if expr.bounds(bottom)[0] > 0 else -(-top // bottom)
    if value.is_Add or value.is_Mul or value.is_Pow:
        top, bottom = value.as_numer_denom()
        if bottom != 1:
            exact = quotient(from_sympy(top), from_sympy(bottom))
            if exact is None:
                raise LayoutError(f"{value} is not known to be an integer. {HOW_TO_DECLARE}")
            return exact
    if value.is_Pow and value.exp.is_Integer:
        return from_sympy(value.base) ** int(value.exp)
    if isinstance(value, sympy.Abs):
        return abs(from_sympy(value.args[0]))
    if isinstance(value, sympy.Piecewise) and value.args[-1].cond is sympy.true:
        result = from_sympy(value.args[-1].expr)
        for piece in value.args[-2::-1]:
            result = expr.where(from_sympy(piece.cond), from_sympy(piece.expr), result)
        return result
    if value.func in _MEANINGS:
        return functools.reduce(_MEANINGS[value.func], map(from_sympy, value.args))
    raise LayoutTypeError(f"{value} is not an integer, nor built from integers with + - * // % ceiling Min and Max")


def restored(value: sympy.Basic, floors: dict[str, expr.Bound]) -> object:
    """A pickled `Expr`, from its sympy form and the least value of each plain symbol."""
    return expr.evaluate(from_sympy(value), {expr.named(name): expr.named(name, lo) for name, lo in floors.items()})


def substituted(x: IntTuple, values: Substitutions) -> IntTuple:
    """Each leaf of a tuple, with the values of a mapping in place of its symbols, which go by name."""
    if isinstance(x, tuple):
        return tuple(substituted(mode, values) for mode in x)
    if isinstance(x, ScaledBasis):
        return ScaledBasis(1, x.path) * substituted(x.scale, values)
    value, by_name = to_sympy(x), {str(key): new for key, new in values.items()}
    found = {old: values.get(old, by_name.get(str(old), old)) for old in value.free_symbols}
    for old, new in found.items():
        known = _variable(old)
        if isinstance(new, Integral) and not (known.lo <= int(new) <= known.hi and new % known.divisor == 0):
            multiple = f" and a multiple of {known.divisor}" * (known.divisor > 1)
            raise LayoutError(f"{old} was declared to be in {known.lo}..{known.hi}{multiple}, so it cannot be {new}")
    return from_sympy(value.subs(found, simultaneous=True))


def to_sympy(value: object) -> sympy.Basic:
    """The sympy form of an integer, a predicate or a basis stride, in the symbols that the user gave."""
    if isinstance(value, Var):
        if value.origin is not None:
            return sympy.Symbol(value.origin) if isinstance(value.origin, str) else value.origin
        # The serial number keeps apart variables that share a name.
        stand_in = Declared(value.name, (value.lo, value.hi, value.divisor, value.order[0]))
        _variables[stand_in] = value
        return stand_in
    if isinstance(value, ScaledBasis):
        return to_sympy(value.scale) * sympy.Function("E")(*value.path)
    if isinstance(value, Sum):
        return sympy.Add(value.constant, *(sympy.Mul(factor, *map(to_sympy, atoms)) for atoms, factor in value.terms))
    if not isinstance(value, Call | Predicate):
        return sympy.Integer(value)
    args = [to_sympy(arg) for arg in value.args]
    if value.op == "//":
        a, d = value.args
        if isinstance(d, int) and d > 0 and a.constant == d - 1:
            return sympy.ceiling(to_sympy(a - a.constant) / d)
        if not isinstance(d, int) and d.lo > 0 and getattr(a, "constant", 0) == -1:
            return sympy.ceiling((args[0] + 1) / args[1]) - 1
        return sympy.floor(args[0] / args[1])
    if value.op == "%":
        # sympy's own rules for Mod give wrong answers on nested remainders.
        return sympy.Mod(*args, evaluate=False)
    if value.op == "where":
        return sympy.Piecewise((args[1], args[0]), (args[2], True))
    return _SPELLINGS[value.op](*args)
