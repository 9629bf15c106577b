"""Rearranging the top-level modes of a tuple, a layout or a tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pycute.errors import LayoutError
from pycute.int_tuple import Shaped, rank, rearranged, shape_of, text, wrap
from pycute.layout import Layout, make_layout
from pycute.typing import as_constant


def _span(name: str, x: Any, begin: int, end: int | None) -> slice:
    count = rank(x)
    first, last = (as_constant(i, "a mode") for i in (begin, count if end is None else end))
    first, last = (i + count if i < 0 else i for i in (first, last))
    if not 0 <= first <= last <= count:
        raise LayoutError(f"{name}: {text(shape_of(x))} has {count} modes, so it has no modes {begin} to {end}")
    return slice(first, last)


def select(x: Any, modes: Iterable[int] | int) -> Any:
    """These modes, in this order.

    >>> print(select(Layout((2, 3, 4)), (2, 0)))
    (4,2):(6,1)
    """
    chosen = [as_constant(i, "a mode") for i in (modes if isinstance(modes, Iterable) else (modes,))]
    for i in chosen:
        if not -rank(x) <= i < rank(x):
            raise LayoutError(f"select: {text(shape_of(x))} has no mode {i}")
    return rearranged(x, lambda tree: tuple(wrap(tree)[i] for i in chosen))


def take(x: Any, begin: int, end: int | None = None) -> Any:
    """The modes from `begin` up to, but not including, `end`."""
    span = _span("take", x, begin, end)
    return rearranged(x, lambda tree: wrap(tree)[span])


def group(x: Any, begin: int, end: int | None = None) -> Any:
    """Make one mode of those from `begin` up to, but not including, `end`.

    >>> print(group(Layout((2, 3, 4)), 0, 2))
    ((2,3),4):((1,2),6)
    """
    span = _span("group", x, begin, end)
    return rearranged(x, lambda tree: (*wrap(tree)[: span.start], wrap(tree)[span], *wrap(tree)[span.stop :]))


def _extended(x: Any, mode: Any, to_rank: int | None, at_end: bool) -> Any:
    copies = 1 if to_rank is None else to_rank - rank(x)
    if copies < 0:
        raise LayoutError(f"{text(shape_of(x))} already has more than {to_rank} modes")
    if copies == 0:
        return x
    if not isinstance(x, Shaped):
        return (*wrap(x), *[mode] * copies) if at_end else (*[mode] * copies, *wrap(x))
    extra = [Layout(1, 0) if mode is None else mode] * copies
    return x._with_layout(lambda layout: make_layout([*layout, *extra] if at_end else [*extra, *layout]))


def append(x: Any, mode: Any = None, *, rank: int | None = None) -> Any:
    """Add a mode at the end, or as many copies of it as make up `rank`. For a layout it is `1:0` by default."""
    return _extended(x, mode, rank, True)


def prepend(x: Any, mode: Any = None, *, rank: int | None = None) -> Any:
    """Add a mode at the front, or as many copies of it as make up `rank`. For a layout it is `1:0` by default."""
    return _extended(x, mode, rank, False)
