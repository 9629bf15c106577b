"""Rearranging the top-level modes of a tuple, a layout or a tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import overload

from pycute.errors import LayoutError, LayoutTypeError
from pycute.int_tuple import (
    MAX_LEAVES,
    NESTED,
    Shaped,
    mode_at,
    mode_path,
    rank,
    rearranged,
    shallow,
    shape_of,
    text,
    wrap,
)
from pycute.layout import Layout, LayoutLike, make_layout, not_a_layout
from pycute.typing import IntTuple, ModePath, as_constant


def _span(name: str, x: Shaped | IntTuple, begin: int, end: int | None) -> slice:
    count = rank(x)
    first, last = (as_constant(i, "a mode") for i in (begin, count if end is None else end))
    first, last = (i + count if i < 0 else i for i in (first, last))
    if not 0 <= first <= last <= count:
        raise LayoutError(f"{name}: {text(shape_of(x))} has {count} modes, so it has no modes {begin} to {end}")
    return slice(first, last)


@overload
def select(
    x: LayoutLike, modes: Iterable[int] | int | None = None, *, mode: Iterable[int] | int | None = None
) -> LayoutLike: ...
@overload
def select(
    x: IntTuple, modes: Iterable[int] | int | None = None, *, mode: Iterable[int] | int | None = None
) -> IntTuple: ...
def select(
    x: Shaped | IntTuple, modes: Iterable[int] | int | None = None, *, mode: Iterable[int] | int | None = None
) -> Shaped | IntTuple:
    """These modes, in this order. `mode` is the DSL's name for `modes`.

    >>> print(select(Layout((2, 3, 4)), (2, 0)))
    (4,2):(6,1)
    """
    if (modes is None) == (mode is None):
        raise LayoutTypeError("select needs the modes to take, once")
    modes = mode if modes is None else modes
    chosen = [as_constant(i, "a mode") for i in (modes if isinstance(modes, Iterable) else (modes,))]
    for i in chosen:
        if not -rank(x) <= i < rank(x):
            raise LayoutError(f"select: {text(shape_of(x))} has no mode {i}")
    return rearranged(x, lambda tree: tuple(wrap(tree)[i] for i in chosen))


@overload
def take(x: LayoutLike, begin: int, end: int | None = None) -> LayoutLike: ...
@overload
def take(x: IntTuple, begin: int, end: int | None = None) -> IntTuple: ...
def take(x: Shaped | IntTuple, begin: int, end: int | None = None) -> Shaped | IntTuple:
    """The modes from `begin` up to, but not including, `end`."""
    span = _span("take", x, begin, end)
    return rearranged(x, lambda tree: wrap(tree)[span])


@overload
def group(x: LayoutLike, begin: int, end: int | None = None) -> LayoutLike: ...
@overload
def group(x: IntTuple, begin: int, end: int | None = None) -> IntTuple: ...
def group(x: Shaped | IntTuple, begin: int, end: int | None = None) -> Shaped | IntTuple:
    """Make one mode of those from `begin` up to, but not including, `end`.

    >>> print(group(Layout((2, 3, 4)), 0, 2))
    ((2,3),4):((1,2),6)
    """
    span = _span("group", x, begin, end)
    return rearranged(x, lambda tree: (*wrap(tree)[: span.start], wrap(tree)[span], *wrap(tree)[span.stop :]))


@overload
def group_modes(x: LayoutLike, begin: int, end: int | None = None) -> LayoutLike: ...
@overload
def group_modes(x: IntTuple, begin: int, end: int | None = None) -> IntTuple: ...
def group_modes(x: Shaped | IntTuple, begin: int, end: int | None = None) -> Shaped | IntTuple:
    """`group`, by its name for tensors in C++ and for everything in the DSL."""
    return group(x, begin, end)


@overload
def replace(x: LayoutLike, mode: ModePath, new: Layout | IntTuple) -> LayoutLike: ...
@overload
def replace(x: IntTuple, mode: ModePath, new: Layout | IntTuple) -> IntTuple: ...
def replace(x: Shaped | IntTuple, mode: ModePath, new: Layout | IntTuple) -> Shaped | IntTuple:
    """Put `new` in place of one mode, or of the nested one that a list of indices leads to. C++'s `replace<mode>`.

    >>> print(replace(Layout((2, 3, 4)), 1, Layout(5, 100)))
    (2,5,4):(1,100,6)
    """
    path = mode_path((), mode)

    def replaced(tree: IntTuple, path: tuple[int, ...], leaf: IntTuple) -> IntTuple:
        if not path or not isinstance(tree, NESTED):
            return leaf
        modes = list(tree)
        modes[path[0]] = replaced(modes[path[0]], path[1:], leaf)
        return tuple(modes)

    mode_at(shallow(shape_of(x)), path)
    if not isinstance(x, Shaped):
        return replaced(x, path, new)
    if not isinstance(new, Layout):
        raise not_a_layout("replace, for the new mode,", new)
    return x._with_layout(
        lambda old: Layout(replaced(old.shape, path, new.shape), replaced(old.stride, path, new.stride))
    )


def _extended(x: Shaped | IntTuple, mode: Layout | IntTuple, to_rank: int | None, at_end: bool) -> Shaped | IntTuple:
    copies = 1 if to_rank is None else as_constant(to_rank, "a rank") - rank(x)
    if copies > MAX_LEAVES:
        raise LayoutError(f"a rank of {to_rank} is past the limit of {MAX_LEAVES} leaves")
    if copies < 0:
        raise LayoutError(f"{text(shape_of(x))} already has more than {to_rank} modes")
    if copies == 0:
        return x
    if not isinstance(x, Shaped):
        return (*wrap(x), *[mode] * copies) if at_end else (*[mode] * copies, *wrap(x))
    extra = [Layout(1, 0) if mode is None else mode] * copies
    return x._with_layout(lambda layout: make_layout([*layout, *extra] if at_end else [*extra, *layout]))


@overload
def append(
    x: LayoutLike, mode: Layout | IntTuple = None, *, rank: int | None = None, up_to_rank: int | None = None
) -> LayoutLike: ...
@overload
def append(
    x: IntTuple, mode: Layout | IntTuple = None, *, rank: int | None = None, up_to_rank: int | None = None
) -> IntTuple: ...
def append(
    x: Shaped | IntTuple, mode: Layout | IntTuple = None, *, rank: int | None = None, up_to_rank: int | None = None
) -> Shaped | IntTuple:
    """Add a mode at the end, or as many copies of it as make up `rank`. For a layout it is `1:0` by default."""
    return _extended(x, mode, up_to_rank if rank is None else rank, True)


@overload
def prepend(
    x: LayoutLike, mode: Layout | IntTuple = None, *, rank: int | None = None, up_to_rank: int | None = None
) -> LayoutLike: ...
@overload
def prepend(
    x: IntTuple, mode: Layout | IntTuple = None, *, rank: int | None = None, up_to_rank: int | None = None
) -> IntTuple: ...
def prepend(
    x: Shaped | IntTuple, mode: Layout | IntTuple = None, *, rank: int | None = None, up_to_rank: int | None = None
) -> Shaped | IntTuple:
    """Add a mode at the front, or as many copies of it as make up `rank`. For a layout it is `1:0` by default."""
    return _extended(x, mode, up_to_rank if rank is None else rank, False)
