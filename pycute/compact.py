"""Compact layouts whose leaves run in a chosen order."""

from __future__ import annotations

from collections.abc import Sequence

from pycute.basis import make_basis_like
from pycute.errors import LayoutError
from pycute.int_tuple import Shaped, as_int_tuple, as_size, checked, leaves, text, unflatten, weakly_congruent
from pycute.integers.expr import Int
from pycute.integers.proofs import same
from pycute.layout import Layout, compact_strides, joined, not_a_layout
from pycute.typing import IntTuple, IntTupleLike


def _ordered_strides(sizes: Sequence[Int], ranks: Sequence[Int]) -> list[Int]:
    """Ties go left to right, and as in C++ symbolic ranks come after all the known ones."""
    order = sorted(range(len(sizes)), key=lambda i: (0, ranks[i]) if type(ranks[i]) is int else (1, 0))
    strides = dict(zip(order, compact_strides(tuple(sizes[i] for i in order)), strict=True))
    return [strides[i] for i in range(len(sizes))]


def _spread(order: IntTuple, shape: IntTuple) -> list[Int]:
    if isinstance(order, tuple):
        return [rank for o, s in zip(order, shape, strict=True) for rank in _spread(o, s)]
    return [order] * len(leaves(shape))


def _magnitudes(layout: Layout) -> list[Int]:
    return [abs(stride) if type(stride) is int else stride for _, stride in layout._modes]


def plain_layout(name: str, x: object) -> Layout:
    """The plain layout inside a swizzled layout or a tensor."""
    while not isinstance(x, Layout):
        if not isinstance(x, Shaped) or not hasattr(x, "layout"):
            raise not_a_layout(name, x)
        x = x.layout
    return x


def make_ordered_layout(shape: IntTupleLike, order: IntTupleLike) -> Layout:
    """The compact layout whose modes run from the lowest `order`, the fastest, to the highest.

    >>> print(make_ordered_layout((2, 3, 4), (2, 0, 1)))
    (2,3,4):(12,1,3)
    """
    shape, order = checked(shape, as_size), as_int_tuple(order, "an order")
    if not weakly_congruent(order, shape):
        raise LayoutError(f"the order {text(order)} does not fit the shape {text(shape)}")
    return Layout(shape, unflatten(_ordered_strides(leaves(shape), _spread(order, shape)), shape))


def make_layout_like(layout: Shaped) -> Layout:
    """A compact layout of the same shape, with its strides in the same order. A stride of 0 stays 0.

    >>> print(make_layout_like(Layout((2, 3, 4), (100, 0, 7))))
    (2,3,4):(4,0,1)
    """
    plain = plain_layout("make_layout_like", layout)
    sizes = [1 if same(stride, 0) else size for size, stride in plain._modes]
    return Layout(plain.shape, unflatten(_ordered_strides(sizes, _magnitudes(plain)), plain.shape))


def make_fragment_like(layout: Shaped) -> Layout:
    """A compact layout for registers: mode 0 is column-major and fastest, and the others keep their order.

    >>> print(make_fragment_like(Layout((2, 3, 4), (100, 20, 1))))
    (2,3,4):(1,8,2)
    """
    plain = plain_layout("make_fragment_like", layout)
    if len(plain) < 2 or type(plain.size()) is not int:
        return Layout(plain.shape)
    head, tail = plain[0], plain[1:]
    sizes = tuple(1 if same(stride, 0) else size for size, stride in head._modes)
    first = Layout(head.shape, unflatten(compact_strides(sizes), head.shape))
    strides = [first.cosize() * stride for stride in _ordered_strides(leaves(tail.shape), _magnitudes(tail))]
    rest = Layout(tail.shape, unflatten(strides, tail.shape))
    return joined([first, *(rest if len(rest) > 1 else [rest])])


def make_identity_layout(shape: IntTupleLike) -> Layout:
    """The layout that maps each coordinate to itself.

    >>> make_identity_layout((4, 8))(13)
    (1, 3)
    """
    shape = checked(shape, as_size)
    return Layout(shape, make_basis_like(shape))
