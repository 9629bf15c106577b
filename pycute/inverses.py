"""Inverses, the null space, and the run of elements that two layouts have in common."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any, overload

from pycute.compact import plain_layout
from pycute.compose import Refusal, compose
from pycute.coordinates import merged
from pycute.errors import LayoutError
from pycute.int_tuple import Shaped, is_int, leaves
from pycute.integers.expr import Int, bounds, divisor_of
from pycute.integers.proofs import HOW_TO_DECLARE, Facts, quotient, same
from pycute.layout import (
    Layout,
    LayoutBase,
    compact_strides,
    from_modes,
    from_unknown,
    has_basis,
    layout_in,
    not_a_layout,
)
from pycute.properties import keeps_its_offsets
from pycute.swizzle import ComposedLayout, Swizzle
from pycute.typing import Mode

MAX_SEARCH = 1 << 22
Leaf = tuple[Any, Any, Any]  # a stride, its size, and the step of the index along it


def _refusal(name: str, layout: object, why: str) -> LayoutError:
    return LayoutError(f"{name}(A) has no result for A = {layout}.\n  {why}")


def _indexed(layout: Layout) -> list[Leaf]:
    """The coalesced leaves; in rising order of stride, if the strides are known."""
    found = []
    step = 1
    strides = set()
    for size, stride in merged(layout._modes, layout._static):
        found.append((stride, size, step))
        strides.add(stride)
        step *= size
    if not layout._static and any(type(stride) is not int for stride in strides):
        return found
    if len(strides) == len(found):
        return sorted(found)
    # Which of two equal strides comes first shows in the result, so this is the exchange sort that C++ uses.
    for i in range(len(found)):
        for j in range(i + 1, len(found)):
            if found[j][0] < found[i][0]:
                found[i], found[j] = found[j], found[i]
    return found


def _chain(pending: list[Leaf]) -> tuple[list[Mode], Int]:
    """Take from `pending` the leaves that count 0, 1, 2, ... without a gap. Gives their inverse and its size."""
    modes = []
    end = 1
    i = 0
    while i < len(pending):
        stride, size, step = pending[i]
        if stride == end if type(stride) is type(end) is int else stride is end:
            modes.append((size, step))
            end *= size
            del pending[i]
            i = 0
        else:
            i += 1
    return modes, end


def _other_inverse(inverse: Callable[[Layout], Layout], layout: object) -> Layout | ComposedLayout | Swizzle | None:
    if layout is None:
        return None
    if is_int(layout):
        return from_unknown(layout)
    if isinstance(layout, Swizzle):
        return layout
    if not isinstance(layout, ComposedLayout):
        raise not_a_layout(inverse.__name__, layout)
    if not isinstance(layout.swizzle, Swizzle):
        from pycute.linear.maps import linear_inverse

        return linear_inverse(layout, left=inverse is left_inverse)
    if inverse is right_inverse:
        return _swizzled_right_inverse(layout)
    inner = inverse(layout.layout)
    return ComposedLayout(inner, -layout.offset, ComposedLayout(layout.swizzle, 0, Layout(layout.cosize(), 1)))


def _swizzled_right_inverse(layout: ComposedLayout) -> Layout | ComposedLayout:
    inner, swizzle = right_inverse(layout.layout), layout.swizzle
    whole_blocks = same(layout.offset, 0) and quotient(inner.size(), 1 << swizzle.zzz_msk.bit_length()) is not None
    if whole_blocks and (keeps_its_offsets(layout) or not layout.layout._static):
        return ComposedLayout(inner, 0, ComposedLayout(swizzle, 0, Layout(inner.size())))
    # The swizzle moves some offsets out of the layout's reach, and may bring others into it.
    from pycute.tables import counting_indices, longest_layout

    indices = counting_indices(layout.offsets())
    if not len(indices):
        raise _refusal("right_inverse", layout, "No index gives the offset 0.")
    unswizzled = (swizzle(i) - layout.offset for i in range(len(indices) + 1))
    count = next(i for i, x in enumerate(unswizzled) if not 0 <= x < inner.size())
    direct = longest_layout(indices - indices[0])
    if direct.size() > count:
        return ComposedLayout(Swizzle(0, 0, 0), int(indices[0]), direct) if indices[0] else direct
    return ComposedLayout(inner, -layout.offset, ComposedLayout(swizzle, 0, Layout(count)))


@overload
def right_inverse(layout: Layout | Int) -> Layout: ...
@overload
def right_inverse(layout: LayoutBase) -> Layout | ComposedLayout: ...
@overload
def right_inverse(layout: Swizzle) -> Swizzle: ...
@overload
def right_inverse(layout: None) -> None: ...
def right_inverse(layout: LayoutBase | Swizzle | Int | None) -> Layout | ComposedLayout | Swizzle | None:
    """The indices at which `layout` gives 0, 1, 2, ..., for as long as it does.

    Law: layout(result(i)) == i for every i below size(result), which is as large as can be if `layout` is injective.
    If `layout` gives coordinates, the result takes them, and the law holds for each coordinate of its shape.

    >>> print(right_inverse(Layout((4, 8), (8, 1))))
    (8,4):(4,1)
    """
    if not isinstance(layout, Layout):
        return _other_inverse(right_inverse, layout)
    if not layout._static and has_basis(layout):
        from pycute.axes import right_inverse_by_axis

        return right_inverse_by_axis(layout)
    pending = _indexed(layout)
    end: Int
    if layout._static and pending and pending[0][0] >= 0:
        # The strides rise, so one pass finds the chain.
        modes, end = [], 1
        for stride, size, step in pending:
            if stride == end:
                modes.append((size, step))
                end *= size
        return from_modes(merged(modes, True), True)
    modes, end = _chain(pending)
    if not layout._static:
        facts = Facts(size for size, _ in layout._modes)
        for stride, _, _ in () if all(facts.at_least(0, leaf[0]) for leaf in pending) else pending:
            if not (facts.at_least(stride, end + 1) or (facts.at_least(stride, 0) and facts.at_least(end, stride + 1))):
                why = f"Its length depends on whether the stride {stride} is above {end}. {HOW_TO_DECLARE}"
                raise _refusal("right_inverse", layout, why)
    elif pending and pending[0][0] < 0 and (modes or pending[-1][0] > 0):
        longer = _searched_right_inverse(layout, [stride for stride, _, _ in pending], end)
        if longer is not None:
            return longer
    return from_modes(merged(modes), layout._static)


def _searched_right_inverse(layout: Layout, strides: list[int], end: Int) -> Layout | None:
    """Strides of both signs can combine to reach offsets that none reaches alone."""
    if max(strides) <= 0 or gcd(*strides) >= 2 * end:
        return None
    if layout.size() > MAX_SEARCH:
        raise _refusal("right_inverse", layout, f"Strides of both signs need a search, whose limit is {MAX_SEARCH}.")
    from pycute.tables import counting_indices, longest_layout

    found = longest_layout(counting_indices(layout.offsets()))
    return found if found.size() > end else None


@overload
def left_inverse(layout: Layout | Int) -> Layout: ...
@overload
def left_inverse(layout: LayoutBase) -> Layout | ComposedLayout: ...
@overload
def left_inverse(layout: Swizzle) -> Swizzle: ...
@overload
def left_inverse(layout: None) -> None: ...
def left_inverse(layout: LayoutBase | Swizzle | Int | None) -> Layout | ComposedLayout | Swizzle | None:
    """The layout that takes each offset back to its index.

    Law: result(layout(i)) == i if `layout` is injective, and otherwise result(layout(i)) is some index of
    `layout` that has the same offset.

    >>> print(left_inverse(Layout((2, 3), (8, 1))))
    (8,2):(2,1)
    """
    if not isinstance(layout, Layout):
        return _other_inverse(left_inverse, layout)
    if has_basis(layout):
        from pycute.axes import left_inverse_by_axis

        return left_inverse_by_axis(layout)
    return plain_left_inverse(layout)


def plain_left_inverse(layout: Layout, *, only_moving: bool = False) -> Layout:
    """The left inverse of a layout of offsets. With `only_moving`, its indices are 0 along the leaves of stride 0."""
    found = _indexed(layout)
    moving = [leaf for leaf in found if not same(leaf[0], 0)]
    if not moving:
        return from_modes([(found[-1][1], 0)] if found else [])
    if all(bounds(stride)[1] < 0 for stride, _, _ in moving):
        mirrored = plain_left_inverse(from_modes([(s, -d) for s, d in layout._modes]), only_moving=only_moving)
        return from_modes([(size, -stride) for size, stride in mirrored._modes])
    if not layout._static:
        return _symbolic_left_inverse(layout, moving)
    inverse = _nested_left_inverse(layout, moving, only_moving)
    return _fitted_left_inverse(layout, moving) if inverse is None else inverse


def _nested_left_inverse(layout: Layout, moving: list[Leaf], only_moving: bool) -> Layout | None:
    """C++'s recipe, where it is right: if each stride divides the next, an offset's digits are its coordinate."""
    modes = []
    below, size_below, step_below = 1, 1, 0
    overlaps = False
    for stride, size, step in moving:
        if stride < 0 or stride % below:
            return None
        overlaps = overlaps or stride // below < size_below
        modes.append((stride // below, step_below))
        below, size_below, step_below = stride, size, step
    inverse = from_modes(merged([*modes, (size_below, step_below)]), True)
    if not overlaps:
        return inverse
    # Overlapping leaves carry into one another, so the law is checked at every offset.
    import numpy as np

    offsets, indices = (x.offsets() for x in _searched(layout, moving, MAX_SEARCH))
    found = inverse(offsets)
    inside = np.isin(found, indices) if only_moving else found < layout.size()
    return inverse if inside.all() and (layout(found) == offsets).all() else None


def _searched(layout: Layout, moving: list[Leaf], limit: int) -> tuple[Layout, Layout]:
    """The offsets and the indices at which a left inverse has to be right."""
    offsets = from_modes([(size, stride) for stride, size, _ in moving])
    if offsets.size() > limit:
        why = f"Its leaves do not nest, and the limit of a search is {limit} elements."
        raise _refusal("left_inverse", layout, why)
    return offsets, from_modes([(size, step) for _, size, step in moving])


def _fitted_left_inverse(layout: Layout, moving: list[Leaf]) -> Layout:
    from pycute.fitting import MAX_STEPS, layout_through

    offsets, indices = (x.offsets().tolist() for x in _searched(layout, moving, MAX_STEPS))
    try:
        modes = layout_through(dict(sorted(zip(offsets, indices, strict=True), reverse=True)))
    except Refusal as refusal:
        raise _refusal("left_inverse", layout, f"Its leaves do not nest. {refusal}") from None
    if modes is None:
        why = "Its leaves do not nest, and no layout takes each offset back to the first index that gives it."
        raise _refusal("left_inverse", layout, why)
    return from_modes(merged(modes), True)


def _symbolic_left_inverse(layout: Layout, pending: list[Leaf]) -> Layout:
    facts = Facts(size for size, _ in layout._modes)
    modes = []
    below, size_below, step_below = 1, 1, 0
    while pending:
        lowest = [i for i, (d, _, _) in enumerate(pending) if all(quotient(e, d) is not None for e, _, _ in pending)]
        stride, size, step = pending.pop(lowest[0] if lowest else 0)
        radix = quotient(stride, below)
        if not lowest or radix is None or not facts.at_least(radix, size_below):
            why = f"Each stride must be known to divide the next, and to step over the leaf before. {HOW_TO_DECLARE}"
            raise _refusal("left_inverse", layout, why)
        modes.append((radix, step_below))
        below, size_below, step_below = stride, size, step
    return from_modes(merged([*modes, (size_below, step_below)]))


def nullspace(layout: Layout) -> Layout:
    """The indices that differ from 0 only along leaves of stride 0.

    Law: layout(result(i)) == 0 for every i below size(result).

    >>> print(nullspace(Layout((3, 4, 7), (1, 0, 0))))
    (4,7):(3,12)
    """
    if not isinstance(layout, Layout):
        raise not_a_layout("nullspace", layout)
    steps = leaves(compact_strides(layout.shape))
    return from_modes(
        [(size, step) for (size, stride), step in zip(layout._modes, steps, strict=True) if same(stride, 0)]
    )


def _counts_up(layout: Layout, modes: list[Mode]) -> bool:
    """Whether the layout gives 0, 1, 2, ... at the indices that `modes` lists."""
    try:
        run = merged(compose(layout, from_modes(modes))._modes)
    except Refusal:
        return False
    return not run or (len(run) == 1 and same(run[0][1], 1))


def _common_modes(a: Layout, b: Layout, limit: int | None) -> list[Mode]:
    common: list[Mode] = []
    for size, step in merged(_chain(_indexed(b))[0]):
        if limit is None or (type(size) is int and size <= limit):
            if _counts_up(a, [*common, (size, step)]):
                common.append((size, step))
                limit = limit and limit // size
                continue
        good, bad = 1, size if type(size) is int else divisor_of(size) + 1
        bad = bad if limit is None else min(bad, limit + 1)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if _counts_up(a, [*common, (middle, step)]) else (good, middle)
        return merged([*common, (good, step)])
    return common


def max_common_layout(a: Shaped, b: Shaped) -> Layout:
    """The longest run of indices at which both layouts give 0, 1, 2, ... A swizzle cuts it to the bits that it keeps.

    Law: a(result(i)) == b(result(i)) == i, counting from where each starts. With symbols, the run is what is provable.

    >>> print(max_common_layout(Layout((2, 8), (16, 1)), Layout((2, 8), (8, 1))))
    8:2
    """
    plain = []
    limit = None
    for x in (a, b):
        layout = layout_in("max_common_layout", x)
        if isinstance(layout, ComposedLayout):
            if not isinstance(layout.swizzle, Swizzle):
                raise not_a_layout("max_common_layout", x)
            if layout.swizzle.bits:
                limit = gcd(limit or 0, 1 << layout.swizzle.base, divisor_of(layout.offset))
        plain.append(plain_layout("max_common_layout", layout))
    return from_modes(_common_modes(plain[0], plain[1], limit))


def max_common_vector(a: Shaped, b: Shaped) -> Any:
    """The size of `max_common_layout`: how many elements one access can move between the two."""
    return max_common_layout(a, b).size()
