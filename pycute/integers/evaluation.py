"""Giving values to the variables of a run-time integer or a predicate."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from math import inf, prod
from typing import Any

from pycute.integers.expr import HELD, Call, Expr, Sum, Var, held, maximum, minimum, where
from pycute.integers.graph import Node, postorder
from pycute.integers.predicate import RELATIONS, Predicate


def evaluate(x: object, values: Mapping[Var, object]) -> Any:
    """Put integers, numpy arrays or other expressions in place of variables. Those not named stay.

    >>> from pycute.integers.expr import ceil_div, var
    >>> n = var("n")
    >>> evaluate(ceil_div(n, 8), {n: 17}), evaluate(n < 3, {n: 17})
    (3, False)
    """
    if not isinstance(x, Node):
        return x
    if isinstance(x, Var):
        return values.get(x, x)
    known: dict[Node, Any] = {}
    for node in postorder((x,), _Older(values) if x._large else ()):
        if isinstance(node, Var):
            known[node] = values.get(node, node)
        elif node._parts and not sum(known.setdefault(part, part) is not part for part in node._parts):
            known[node] = node
        elif isinstance(node, Sum):
            total = node.constant
            for monomial, factor in node.terms:
                total = total + prod([known[atom] for atom in monomial], start=factor)
            known[node] = total
        else:
            assert isinstance(node, Call | Predicate)
            operation = (OPERATIONS if isinstance(node, Call) else RELATIONS)[node.op]
            known[node] = operation(*[known[arg] if isinstance(arg, Node) else arg for arg in node.args])
    return known.get(x, x)


class _Older:
    """The nodes that cannot depend on any of some variables, since they were made of earlier ones."""

    def __init__(self, unknowns: Iterable[Var]) -> None:
        self._oldest = min((unknown._newest for unknown in unknowns if isinstance(unknown, Var)), default=inf)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node._newest < self._oldest


def _or_numpy(name: str, rule: Callable[..., object]) -> Callable[..., object]:
    def operation(*args: object) -> object:
        if all(isinstance(arg, int | Expr | Predicate) for arg in args):
            return rule(*args)
        import numpy

        return getattr(numpy, name)(*args)

    return operation


OPERATIONS: dict[str, Callable[..., Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.xor,
    "&": operator.and_,
    "|": operator.or_,
    "<<": operator.lshift,
    ">>": operator.rshift,
    HELD: lambda x: held(x) if isinstance(x, Expr) else x,
    "min": _or_numpy("minimum", minimum),
    "max": _or_numpy("maximum", maximum),
    "where": _or_numpy("where", where),
}
