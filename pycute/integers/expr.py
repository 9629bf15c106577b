"""Integers known only at run time, simplified as they are built.

An `Expr` is a polynomial over atoms: variables, and calls such as `x // 8` that no rule could remove. Each knows its
range and a number that divides it. Division floors, as in Python. Expressions are interned, so `a is b` tests
structure, and one that turns out constant is a plain `int`.

A kernel's integers end up on a machine, so for them two more things hold. No rule needs wider arithmetic than what was
written did. And each operation takes a bounded time: a sum that would grow too long, or a product that would, is *held*
as one atom instead of being multiplied out.

>>> t = var("t", hi=127)
>>> (4 * (t % 8)) % 32, (64 * t + 5) // 8, t % 32 + 32 * (t // 32), t // 128
(4*(t % 8), 8*t, t, 0)
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from math import ceil, floor, gcd, inf
from typing import Any, SupportsIndex, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from pycute.errors import LayoutError
from pycute.integers.graph import Node

Int: TypeAlias = "int | Expr"
Bound: TypeAlias = "int | float"  # a float only when infinite
Monomial: TypeAlias = "tuple[Expr, ...]"
Term: TypeAlias = "tuple[Monomial, int]"

HELD = "()"  # the operation that makes an atom of a sum, as parentheses do
_INFIX = ("//", "%", "^", "&", "|", "<<", ">>")
_MOST_TERMS, _MOST_DEGREE = 64, 8
_HUGE = 2**256  # Past this a bound counts as infinite, or squaring again and again would fill the memory.
_BRIEF = 16  # the size of the parts that the text of a large node spells out

_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_serials = itertools.count()
_Result = TypeVar("_Result")


class Expr(Node):
    """A run-time integer in `lo..hi` (inclusive) that is a multiple of `divisor`."""

    __slots__ = ("divisor", "hi", "lo", "order")
    __hash__ = object.__hash__

    lo: Bound
    hi: Bound
    divisor: int
    order: tuple[int, str, tuple[object, ...]]  # sorts atoms the same way in every process

    @property
    def terms(self) -> tuple[Term, ...]:
        return (((self,), 1),)

    @property
    def constant(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        raise predicate.Undecided(f"{self} is known only at run time, but a Python integer is needed here")

    def __neg__(self) -> Int:
        return _scale(self, -1)

    def __pos__(self) -> Int:
        return self

    def __invert__(self) -> Int:
        return -1 - self

    def __abs__(self) -> Int:
        return maximum(self, -self)

    def __pow__(self, power: int) -> Int:
        if (power := operator.index(power)) < 0:
            raise ValueError(f"({self}) ** {power} is not an integer")
        result: Int = 1
        for bit in f"{power:b}":
            result = result * result * (self if bit == "1" else 1)
        return result

    def __divmod__(self, other: Int) -> tuple[Int, Int]:
        return _apply(rules.floor_divide, self, other), _apply(rules.remainder, self, other)

    def __rdivmod__(self, other: Int) -> tuple[Int, Int]:
        return _apply(rules.floor_divide, other, self), _apply(rules.remainder, other, self)

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        from pycute.integers.symbolic import restored

        # sympy's plain symbols cannot say that a name read from text is positive.
        return restored, (self._sympy_(), {v.name: v.lo for v in self.variables if isinstance(v.origin, str)})

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in self.terms:
            alone = len(monomial) == 1 and factor == 1
            infix = [isinstance(atom, Call) and atom.op in _INFIX and not alone for atom in monomial]
            names = [spelt(atom, self, enclosed) for atom, enclosed in zip(monomial, infix, strict=True)]
            text = "*".join(names if abs(factor) == 1 else [str(abs(factor)), *names])
            loose = alone and isinstance(monomial[0], Call) and monomial[0].op in ("^", "&", "|", "<<", ">>")
            parts.append(("- " if factor < 0 else "+ ") + (f"({text})" if loose else text))
        if self.constant:
            parts.append(f"{'-' if self.constant < 0 else '+'} {abs(self.constant)}")
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]

    def _is_sympys(self) -> bool:
        """Whether it holds only a user's symbols, which `/` divides as sympy does. In a kernel, `/` is an error."""
        return all(variable.origin is not None for variable in self.variables)

    def __truediv__(self, other: object) -> Any:
        return self._sympy_() / other if self._is_sympys() else NotImplemented

    def __rtruediv__(self, other: object) -> Any:
        return other / self._sympy_() if self._is_sympys() else NotImplemented

    def __add__(self, other: SupportsIndex) -> Int:
        return _apply(_add, self, other)

    __radd__ = __add__

    def __mul__(self, other: SupportsIndex) -> Int:
        return _apply(_multiply, self, other)

    __rmul__ = __mul__

    def __sub__(self, other: SupportsIndex) -> Int:
        return _apply(_subtract, self, other)

    def __rsub__(self, other: SupportsIndex) -> Int:
        return _apply(_subtract, other, self)

    def __floordiv__(self, other: SupportsIndex) -> Int:
        return _apply(rules.floor_divide, self, other)

    def __rfloordiv__(self, other: SupportsIndex) -> Int:
        return _apply(rules.floor_divide, other, self)

    def __mod__(self, other: SupportsIndex) -> Int:
        return _apply(rules.remainder, self, other)

    def __rmod__(self, other: SupportsIndex) -> Int:
        return _apply(rules.remainder, other, self)

    def __xor__(self, other: SupportsIndex) -> Int:
        return _apply(rules.bit_xor, self, other)

    __rxor__ = __xor__

    def __and__(self, other: SupportsIndex) -> Int:
        return _apply(rules.bit_and, self, other)

    __rand__ = __and__

    def __or__(self, other: SupportsIndex) -> Int:
        return _apply(rules.bit_or, self, other)

    __ror__ = __or__

    def __lshift__(self, other: SupportsIndex) -> Int:
        return _apply(rules.shift_left, self, other)

    def __rlshift__(self, other: SupportsIndex) -> Int:
        return _apply(rules.shift_left, other, self)

    def __rshift__(self, other: SupportsIndex) -> Int:
        return _apply(rules.shift_right, self, other)

    def __rrshift__(self, other: SupportsIndex) -> Int:
        return _apply(rules.shift_right, other, self)

    def __ge__(self, other: object) -> predicate.Predicate:
        return _apply(predicate.at_least, self, predicate.threshold(self, other, ceil))

    def __le__(self, other: object) -> predicate.Predicate:
        return _apply(predicate.at_least, predicate.threshold(self, other, floor), self)

    def __lt__(self, other: object) -> predicate.Predicate:
        return _apply(predicate.below, self, predicate.threshold(self, other, ceil))

    def __gt__(self, other: object) -> predicate.Predicate:
        return _apply(predicate.below, predicate.threshold(self, other, floor), self)

    def __eq__(self, other: object) -> predicate.Predicate:  # type: ignore[override]
        return _apply(predicate.equal, self, predicate.threshold(self, other, None))

    def __ne__(self, other: object) -> predicate.Predicate:  # type: ignore[override]
        return _apply(predicate.unequal, self, predicate.threshold(self, other, None))


class Var(Expr):
    """An unknown. Two variables are distinct even if they share a name."""

    __slots__ = ("name", "origin")

    def __init__(self, name: str, lo: Bound, hi: Bound, divisor: int, origin: object) -> None:
        self.name, self.origin, self.divisor = name, origin, divisor
        self.lo, self.hi = _tighten(lo, hi, divisor)
        self.order = (next(_serials), "", ())
        self._parts, self._depth, self._size, self._large = (), 0, 1, False
        self._ideal = origin is not None or lo == -inf or hi == inf
        self._overflows, self._newest, self._variables = width(self) > 64, self.order[0], frozenset((self,))

    def __repr__(self) -> str:
        return self.name or "index"  # A value that a kernel loads may have no name.


class Call(Expr):
    """An operation that could not be simplified away: `op` is a key of `evaluation.OPERATIONS`."""

    __slots__ = ("args", "op")
    op: str
    args: tuple[Any, ...]

    def __repr__(self) -> str:
        if self.op in _INFIX:
            return f" {self.op} ".join(spelt(arg, self, not isinstance(arg, int | Var)) for arg in self.args)
        return f"{'' if self.op == HELD else self.op}({', '.join(spelt(arg, self) for arg in self.args)})"


class Sum(Expr):
    """`constant` plus, for each term, its factor times the product of its atoms."""

    __slots__ = ("constant", "terms")
    terms: tuple[Term, ...]
    constant: int


def spelt(part: Int | Node, whole: Node, enclosed: bool = False) -> str:
    """The text of an operand. That of a large node, written out, could be longer than any memory."""
    if whole._large and part is not whole and isinstance(part, Node) and part._size > _BRIEF:
        return "..."
    return f"({part!r})" if enclosed else repr(part)


def var(name: str, lo: Bound = 0, hi: Bound = inf, divisor: int = 1, origin: object = None) -> Var:
    """A new variable in `lo..hi` (inclusive) that is a multiple of `divisor`."""
    if divisor < 1 or operator.gt(*_tighten(lo, hi, divisor)):
        raise ValueError(f"{name} can take no value: no multiple of {divisor} lies in {lo}..{hi}")
    return Var(name, lo, hi, divisor, origin)


def named(name: str, lo: Bound = -inf) -> Var:
    """A variable that sympy sees as `Symbol(name)`, made without importing sympy."""
    found: Var = _interned.setdefault((name, lo), Var(name, lo, inf, 1, name))
    return found


def bounds(x: Int) -> tuple[Bound, Bound]:
    """The least and greatest value that `x` might take."""
    return (x.lo, x.hi) if isinstance(x, Expr) else (x, x)


def width(x: Int) -> int:
    """The bits of the signed type that holds every value of `x`: 32, 64, or 128 for anything more."""
    return range_width(x.lo, x.hi) if isinstance(x, Expr) else range_width(x, x)


def range_width(lo: Bound, hi: Bound) -> int:
    return 32 if -(2**31) <= lo and hi < 2**31 else 64 if -(2**63) <= lo and hi < 2**63 else 128


def divisor_of(x: Int) -> int:
    """A number that divides every value of `x`; 0 for 0, which every number divides."""
    return x.divisor if isinstance(x, Expr) else abs(x)


def variables(x: object) -> frozenset[Var]:
    """The variables in an integer or a predicate."""
    return x.variables if isinstance(x, Node) else frozenset()


def minimum(a: Int, b: Int) -> Int:
    """The smaller of two integers, either of which may be known only at run time."""
    return _extreme("min", a, b)


def maximum(a: Int, b: Int) -> Int:
    """The larger of two integers, either of which may be known only at run time."""
    return _extreme("max", a, b)


def where(condition: predicate.Predicate | bool, a: Int, b: Int) -> Int:
    """`a` if the condition holds, and otherwise `b`."""
    known = condition.known if isinstance(condition, predicate.Predicate) else bool(condition)
    if known is not None:
        return a if known else b
    a, b = _plain(a), _plain(b)
    if bounds(a - b) == (0, 0):
        return a
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    return call("where", (condition, a, b), min(a_lo, b_lo), max(a_hi, b_hi), gcd(divisor_of(a), divisor_of(b)))


def ceil_div(a: Int, b: Int) -> Int:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def exact_div(a: Int, b: Int) -> Int | None:
    """`a / b` if it provably leaves no remainder, and otherwise None."""
    lo, hi = bounds(b)
    return a // b if not lo <= 0 <= hi and bounds(a % b) == (0, 0) else None


def call(op: str, args: tuple[Int | predicate.Predicate, ...], lo: Bound, hi: Bound, divisor: int = 1) -> Int:
    """The atom `op(*args)`, for a rule that has nothing left to simplify."""
    if divisor > _HUGE:
        divisor = gcd(divisor, _HUGE)
    lo, hi = _tighten(*_saturate(lo, hi), divisor)
    if lo == hi:
        return int(lo)
    atom: Call | None = _interned.get((op, args))
    if atom is None:
        atom = _interned[op, args] = Call()
        atom.op, atom.args, atom.lo, atom.hi, atom.divisor = op, args, lo, hi, divisor
        atom._inherit(tuple([arg for arg in args if isinstance(arg, Node)]))
        atom._overflows |= range_width(lo, hi) > 64 or any(type(arg) is int and width(arg) > 64 for arg in args)
        # Comparing the structures of large atoms would recurse, so they go by age.
        atom.order = atom._newest, op, (sort_key(next(_serials)),) if atom._large else tuple(map(sort_key, args))
    return atom


def held(x: Int) -> Int:
    """`x` as one atom, which no rule takes apart."""
    return call(HELD, (x,), x.lo, x.hi, x.divisor) if isinstance(x, Sum) else x


def sort_key(x: Int | predicate.Predicate) -> tuple[tuple[object, ...], int]:
    """Orders integers and predicates by their structure."""
    if isinstance(x, predicate.Predicate):
        return (((((-1, x.op, tuple(map(sort_key, x.args))),), 1),), 0)
    if isinstance(x, Expr):
        return (tuple([(tuple([a.order for a in monomial]), factor) for monomial, factor in x.terms]), x.constant)
    return ((), x)


def structure(x: object) -> object:
    """A key that is equal for integers of one structure. A user's symbol goes by its name, as it does in text."""
    if isinstance(x, Var):
        return x.order[:1] if x.origin is None else x.name
    if isinstance(x, Call) and x._large:
        return x.order
    if isinstance(x, Sum):
        terms = ((frozenset(Counter(map(structure, atoms)).items()), factor) for atoms, factor in x.terms)
        return frozenset(Counter(terms).items()), x.constant
    if isinstance(x, Call | predicate.Predicate):
        args = tuple(map(structure, x.args))
        return x.op, frozenset(args) if x.op in ("min", "max", "^", "|", "&", "and", "or") else args
    return x


def polynomial(terms: Iterable[Term], constant: int = 0) -> Int:
    """Add up terms."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if not kept:
        return constant
    if len(kept) > 1:
        kept.sort(key=lambda term: [atom.order for atom in term[0]])
    elif not constant and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    key = (tuple(kept), constant)
    total: Sum | None = _interned.get(key)
    if total is not None:
        return total
    joined = rules.rejoin(kept, constant)
    if joined is not None:
        return joined
    total = _interned[key] = Sum()
    total.terms, total.constant = key
    least, most = _saturate(constant, constant)
    divisor = abs(constant)
    for term in kept:
        lo, hi = term_bounds(term)
        least, most, divisor = least + lo, most + hi, gcd(divisor, term_divisor(term))
    total.lo, total.hi, total.divisor = least, most, divisor
    total._inherit(tuple([atom for monomial, _ in kept for atom in monomial]))
    total._overflows |= least < -(2**63) or most >= 2**63
    return total


def term_bounds(term: Term) -> tuple[Bound, Bound]:
    monomial, factor = term
    if len(monomial) == 1 and 0 < factor <= _HUGE:  # nearly every term
        return _saturate(factor * monomial[0].lo, factor * monomial[0].hi)
    lo, hi = _saturate(factor, factor)
    for atom in monomial:
        lo, hi = product_bounds(lo, hi, atom.lo, atom.hi)
    return lo, hi


def product_bounds(a_lo: Bound, a_hi: Bound, b_lo: Bound, b_hi: Bound) -> tuple[Bound, Bound]:
    if a_lo > 0 and b_lo >= 0 and b_hi:
        return _saturate(a_lo * b_lo, a_hi * b_hi)
    corners = [a * b if a and b else 0 for a in (a_lo, a_hi) for b in (b_lo, b_hi)]
    return _saturate(min(corners), max(corners))


def _saturate(lo: Bound, hi: Bound) -> tuple[Bound, Bound]:
    if -_HUGE <= lo and hi <= _HUGE:
        return lo, hi
    return -inf if lo < -_HUGE else min(lo, _HUGE), inf if hi > _HUGE else max(hi, -_HUGE)


def term_divisor(term: Term) -> int:
    divisor = abs(term[1])
    for atom in term[0]:
        divisor *= atom.divisor
    return divisor


def _plain(x: SupportsIndex) -> Int:
    """An operand as an `int` or an `Expr`. A condition counts as 0 or 1, as Python's does."""
    if isinstance(x, Expr):
        return x
    return where(x, 1, 0) if isinstance(x, predicate.Predicate) else operator.index(x)


def _apply(rule: Callable[[Int, Int], _Result], a: Any, b: Any) -> _Result:
    try:
        a, b = a if isinstance(a, Expr) else _plain(a), b if type(b) is int else _plain(b)
    except TypeError:
        if not any(hasattr(x, "is_Symbol") for x in (a, b)):
            return NotImplemented  # type: ignore[no-any-return]
        from pycute.integers.symbolic import from_sympy

        try:
            a, b = (x if isinstance(x, Expr) else from_sympy(x) for x in (a, b))
        except LayoutError:  # not an integer, so sympy's reflected operator takes over
            return NotImplemented  # type: ignore[no-any-return]
    result = rule(a, b)
    if type(result) is int and not (a if isinstance(a, Expr) else b)._ideal:
        return for_caller(result, depth=2)
    return result


def _parts(x: Int) -> tuple[tuple[Term, ...], int]:
    return (x.terms, x.constant) if isinstance(x, Expr) else ((), x)


def _add(a: Int, b: Int) -> Int:
    (a_terms, a_constant), (b_terms, b_constant) = _parts(a), _parts(b)
    if not b_terms and not b_constant:
        return a
    total = polynomial(a_terms + b_terms, a_constant + b_constant)
    if isinstance(total, Sum) and len(total.terms) > _MOST_TERMS and not total._ideal:
        return _add(held(a), b) if len(a_terms) >= len(b_terms) else _add(a, held(b))
    return total


def _subtract(a: Int, b: Int) -> Int:
    return _add(a, -b)


def _scale(a: Int, by: int) -> Int:
    if by == 1:
        return a
    terms, constant = _parts(a)
    return polynomial([(monomial, factor * by) for monomial, factor in terms], constant * by)


def _multiply(a: Int, b: Int) -> Int:
    if not isinstance(b, Expr):
        return _scale(a, b)
    if not isinstance(a, Expr):
        return _scale(b, a)
    if not (a._ideal or b._ideal):
        degree = sum(max(len(monomial) for monomial, _ in x.terms) for x in (a, b))
        if degree > _MOST_DEGREE or len(a.terms) * len(b.terms) > _MOST_TERMS:
            a, b = held(a), held(b)
    return _fitted(_expand(a, b), a, b)


def _fitted(product: Int, a: Int, b: Int) -> Int:
    """`product`, unless multiplying out has taken it past 64 bits, as it does `(n - 2**40) ** 2` near `n = 2**40`."""
    if not isinstance(product, Expr) or not product._overflows or product._ideal or width(product) <= 64:
        return product
    written = product_bounds(*_saturate(*bounds(a)), *_saturate(*bounds(b)))
    return _expand(held(a), held(b)) if range_width(*written) <= 64 else product


def _expand(a: Int, b: Int) -> Int:
    (a_terms, a_constant), (b_terms, b_constant) = _parts(a), _parts(b)
    products = [
        (tuple(sorted(m + n, key=lambda atom: atom.order)), f * g)
        for m, f in (*a_terms, ((), a_constant))
        for n, g in (*b_terms, ((), b_constant))
        if m or n
    ]
    return polynomial(products, a_constant * b_constant)


def _extreme(op: str, a: Int, b: Int) -> Int:
    a, b = (x if isinstance(x, Expr) or not isinstance(x, int) else int(x) for x in (a, b))
    for small, large in ((a, b), (b, a)):
        if predicate.provable(small <= large):
            return small if op == "min" else large
    pick = min if op == "min" else max
    lo, hi = map(pick, bounds(a), bounds(b))
    return call(op, tuple(sorted((a, b), key=sort_key, reverse=True)), lo, hi, gcd(divisor_of(a), divisor_of(b)))


def _tighten(lo: Bound, hi: Bound, divisor: int) -> tuple[Bound, Bound]:
    return (lo if lo == -inf else lo + -lo % divisor), (hi if hi == inf else hi - hi % divisor)


# These build on the classes above, and the operators above dispatch to them.
from pycute.integers import predicate  # noqa: E402
from pycute.integers import simplify as rules  # noqa: E402
from pycute.integers.evaluation import evaluate as evaluate  # noqa: E402
from pycute.integers.folded import for_caller  # noqa: E402
from pycute.integers.predicate import Predicate as Predicate  # noqa: E402
from pycute.integers.predicate import Undecided as Undecided  # noqa: E402
from pycute.integers.predicate import provable as provable  # noqa: E402
