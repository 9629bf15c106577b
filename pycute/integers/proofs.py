"""Questions about leaves that may be symbolic. Each answers yes only if that holds for every value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

from pycute.integers import expr
from pycute.integers.expr import Expr, Int, Var

HOW_TO_DECLARE = "Declare it with pycute.symbol(name, divisor=..., lo=...), or write the value as a multiple, like 8*n."


def same(a: object, b: object) -> bool:
    """Whether two leaves have one structure. On an `Expr`, `==` would give a predicate instead."""
    return a is b or (not isinstance(a, Expr) and not isinstance(b, Expr) and bool(a == b))


def quotient(a: Int, b: Int) -> Int | None:
    """A `q` with `a == q * b`, or None if there is not provably one."""
    if type(a) is int and type(b) is int:
        return None if b == 0 or a % b else a // b
    if not isinstance(b, Expr):
        return expr.exact_div(a, b)
    if not isinstance(a, Expr):
        return 0 if a == 0 else None
    found = _polynomial_quotient(a, b)
    units = {v: expr.var(v.name, v.lo // v.divisor if v.lo > -inf else -inf) for v in a.variables if v.divisor > 1}
    if found is None and units:
        # Written as 8*n, a multiple of 8 is plainly divisible by its eighth.
        spelled = {v: v.divisor * unit for v, unit in units.items()}
        found = quotient(expr.evaluate(a, spelled), expr.evaluate(b, spelled))
        found = expr.evaluate(found, {unit: v // v.divisor for v, unit in units.items()})
    return found


def _polynomial_quotient(a: Expr, b: Expr) -> Int | None:
    """Unlike a division, an identity between polynomials needs no proof that b is not 0."""
    divisor, scale = max(b.terms, key=lambda term: len(term[0]))
    guess: Int = 0
    for monomial, factor in a.terms:
        term: Int = factor
        wanted = list(map(id, divisor))
        for atom in monomial:
            if id(atom) in wanted:
                wanted.remove(id(atom))
            else:
                term = term * atom
        if not wanted:
            guess = guess + term
    found = expr.exact_div(guess, scale)
    return found if found is not None and found * b is a else None


def ceil_quotient(a: Int, b: Int) -> Int:
    """`a / b` rounded up, for a positive `b`."""
    if type(a) is int and type(b) is int:
        return -(-a // b)
    exact = quotient(a, b)
    return expr.ceil_div(a, b) if exact is None else exact


def divisibility(a: Int, b: Int) -> str:
    """The condition that `b` divides `a`, as text."""
    return " % ".join(str(x) if isinstance(x, int | Var) else f"({x})" for x in (a, b)) + " == 0"


_outer_sizes: ContextVar[tuple[Int, ...]] = ContextVar("outer_sizes", default=())


@contextmanager
def given_sizes(sizes: Iterable[Int]) -> Iterator[None]:
    """Let every proof within know that these are at least 1: in `(M,N):(N,1)`, mode 1 vouches for mode 0's stride."""
    token = _outer_sizes.set((*_outer_sizes.get(), *sizes))
    try:
        yield
    finally:
        _outer_sizes.reset(token)


class Facts:
    """Proves inequalities, given that each of `sizes` is at least 1."""

    def __init__(self, sizes: Iterable[Int]) -> None:
        self._sizes = [size for size in dict.fromkeys((*sizes, *_outer_sizes.get())) if isinstance(size, Expr)]
        self._floors: dict[Var, int] = {}
        for size in self._sizes:
            (monomial, factor), *others = size.terms
            if not others and len(monomial) == 1 and isinstance(monomial[0], Var) and factor > 0:
                least = -((size.constant - 1) // factor)
                self._floors[monomial[0]] = max(least, self._floors.get(monomial[0], least))

    def at_least(self, a: Int, b: Int) -> bool:
        gap = a - b
        if not isinstance(gap, Expr) or gap.lo >= 0:
            return expr.bounds(gap)[0] >= 0
        # Counting each variable from its least value turns M*N - N into a sum with no negative term.
        shifted = {v: self._from_floor(v) for v in gap.variables}
        candidates = [gap, *(gap - (size - 1) for size in self._sizes)]
        return any(expr.bounds(expr.evaluate(x, shifted))[0] >= 0 for x in candidates)

    def _from_floor(self, v: Var) -> Int:
        lo = max(v.lo, self._floors.get(v, -inf))
        if lo == -inf:
            return v
        lo += -lo % v.divisor
        return int(lo) + expr.var(v.name, 0, max(v.hi - lo, 0), v.divisor)
