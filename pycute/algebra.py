"""Coalescing, composition and complement: the operations from which the others are built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, overload

from pycute.compose import Refusal, compose
from pycute.coordinates import merged
from pycute.errors import LayoutError
from pycute.int_tuple import Shaped, as_size, checked, is_int, leaves, product, text, unflatten, wrap
from pycute.integers.expr import Int, maximum
from pycute.integers.proofs import HOW_TO_DECLARE, Facts, ceil_quotient, divisibility, given_sizes, quotient, same
from pycute.layout import (
    Layout,
    LayoutBase,
    LayoutLike,
    assemble,
    from_modes,
    from_trees,
    from_unknown,
    has_basis,
    joined,
    lifted,
    not_a_layout,
)
from pycute.swizzle import ComposedLayout, Swizzle
from pycute.typing import IntTuple, IntTupleLike, Mode, Tiler

_Result = TypeVar("_Result")


def by_mode(operation: Callable[..., _Result], layout: Layout, tiler: Sequence[Tiler], *args: object) -> list[_Result]:
    """Apply an operation to each leading mode of a layout, with the matching entry of a tuple, and then `args`."""
    shape, stride = wrap(layout._shape), wrap(layout._stride)
    if len(tiler) > len(shape):
        raise LayoutError(f"{text(tuple(tiler))} has {len(tiler)} modes, but {layout} has only {len(layout)}")
    try:
        results = []
        for i, entry in enumerate(tiler):
            if type(entry) is tuple:
                checked(tiler, lambda leaf: leaf)  # a tiler may nest more deeply than the layout
            if layout._static:
                results.append(operation(from_trees(shape[i], stride[i]), entry, *args))
            else:
                with given_sizes(size for size, _ in layout._modes):
                    results.append(operation(layout[i], entry, *args))
        return results
    except LayoutError as error:
        raise type(error)(f"{error}\n  That is one mode of {layout}, taken with {text(tuple(tiler))}.") from None


def _by_profile(operation: Callable[[Layout, IntTuple], Layout], layout: Layout, profile: Sequence[IntTuple]) -> Layout:
    return joined([*by_mode(operation, layout, profile), *layout[len(profile) :]])


def coalesce(layout: LayoutLike, profile: IntTuple = None, *, target_profile: IntTuple = None) -> LayoutLike:
    """Join each leaf to the one that it continues, and drop leaves of size 1; within each mode of `profile`, if given.

    Law: the size is unchanged, and result(i) == layout(i) for every i below it.

    >>> print(coalesce(Layout((3, 1, 4, 2), (2, 9, 6, 1))))
    (12,2):(2,1)
    """
    if target_profile is not None:  # the DSL's name
        profile = target_profile
    if not isinstance(layout, Layout):
        return lifted(coalesce, layout, profile)
    if profile is not None and isinstance(profile, tuple | list):
        result = _by_profile(coalesce, layout, profile)
    else:
        result = from_modes(merged(layout._modes, layout._static), layout._static)
    return result  # type: ignore[return-value]


def filter_zeros(layout: LayoutLike) -> LayoutLike:
    """Give size 1 to each leaf of stride 0."""

    def shrink(plain: Layout) -> Layout:
        return Layout(unflatten([1 if same(d, 0) else s for s, d in plain._modes], plain.shape), plain.stride)

    shrink.__name__ = "filter_zeros"
    return lifted(shrink, layout)


def filter(layout: LayoutLike, profile: IntTuple = None) -> LayoutLike:
    """Drop the leaves of stride 0, and coalesce.

    Law: the set of offsets is unchanged.

    >>> print(filter(Layout((2, 5, 3), (1, 0, 2))))
    6:1
    """
    if not isinstance(layout, Layout):
        return lifted(filter, layout, profile)
    if isinstance(profile, tuple | list):
        result = _by_profile(filter, layout, profile)
    else:
        result = from_modes(merged(mode for mode in layout._modes if not same(mode[1], 0)), layout._static)
    return result  # type: ignore[return-value]


def tile_size(name: str, tiler: object) -> Int:
    """A tiler that is neither a layout, a tuple nor None must be a size."""
    if type(tiler) is int and tiler > 0:
        return tiler
    if not is_int(tiler):
        raise not_a_layout(f"{name}, as a tiler,", tiler)
    return as_size(tiler)


@overload
def composition(a: Swizzle, b: LayoutBase) -> ComposedLayout: ...
@overload
def composition(a: LayoutLike, b: Tiler) -> LayoutLike: ...
def composition(a: Shaped | Swizzle, b: Tiler) -> Shaped:
    """The layout that applies `b` and then `a`.

    A tuple `b` applies mode by mode and drops the modes beyond it; an integer `n` means `n:1`.

    Law: b's shape is compatible with the result's, and result(i) == a(b(i)) for every i below size(b).

    >>> print(composition(Layout((8, 2), (3, 50)), Layout((3, 4), (1, 4))))
    (3,(2,2)):(3,(12,50))
    """
    if not isinstance(a, Layout):
        if isinstance(a, Swizzle):
            return ComposedLayout(a, 0, b)  # type: ignore[arg-type]  # It refuses any other tiler.
        if isinstance(b, ComposedLayout | Swizzle) and isinstance(a, Shaped):
            return a._through(b)
        return lifted(composition, a, b)
    if not isinstance(b, Layout):
        if b is None:
            return a
        if isinstance(b, tuple | list):
            return joined(by_mode(_plain_composition, a, b))
        if isinstance(b, ComposedLayout | Swizzle):
            return _after_swizzle(a, b)
        size = tile_size("composition", b)
        b = assemble(size, 1, ((size, 1),), False)
    try:
        return compose(a, b)
    except Refusal as refusal:
        raise refusal.of("composition", a, b) from None


def _plain_composition(a: Layout, b: Tiler) -> Layout:
    if isinstance(b, ComposedLayout | Swizzle):
        raise not_a_layout("composition, inside a tuple,", b)
    return composition(a, b)


def _after_swizzle(a: Layout, b: ComposedLayout | Swizzle) -> ComposedLayout:
    if isinstance(b, Swizzle):
        b = ComposedLayout(b, 0, Layout(a.shape))
    return ComposedLayout(a, 0, b)


def complement(
    layout: LayoutBase | Int, cotarget: IntTupleLike | None = None, *, max_idx: IntTupleLike | None = None
) -> Layout:
    """Where to put copies of `layout` so that they fill 0..cotarget-1. `max_idx` is NVIDIA's name for `cotarget`.

    By default the cotarget is the cosize. If `layout` gives coordinates, it is a shape, and the result gives them too.

    Law: the result is strictly increasing and meets `layout` only at 0. If the sorted leaves of `layout` each divide
    the next, then (filter(layout), result) covers each offset below `cotarget` exactly once.

    >>> print(complement(Layout(4, 2), 24))
    (2,3):(1,8)
    """
    if not isinstance(layout, Layout):
        if isinstance(layout, ComposedLayout):
            layout = _with_same_offsets(layout)
        elif is_int(layout):
            layout = from_unknown(layout)
        else:
            raise not_a_layout("complement", layout)
    if cotarget is None:
        cotarget = max_idx
    if not layout._static and has_basis(layout):
        from pycute.axes import complement_by_axis

        return complement_by_axis(layout, cotarget)
    if cotarget is None:
        extents: Sequence[Int] = (1,)
    elif type(cotarget) is int and cotarget > 0:
        extents = (cotarget,)
    else:
        extents = leaves(cotarget.shape if isinstance(cotarget, Shaped) else checked(cotarget, as_size))
    try:
        modes, exact = complement_modes(layout, extents)
        if cotarget is None and (not exact or _runs_backward(layout)):
            # Leaves that nest and run forward reach their cosize once their gaps are filled. Others may not.
            modes, _ = complement_modes(layout, (layout.cosize(),))
        return from_modes(modes, layout._static and (cotarget is None or type(cotarget) is int))
    except Refusal as refusal:
        raise refusal.of("complement", layout, cotarget) from None


def _runs_backward(layout: Layout) -> bool:
    for _, stride in layout._modes:
        if type(stride) is int and stride < 0:
            return True
    return False


def _with_same_offsets(layout: ComposedLayout) -> Layout:
    """A plain layout that reaches just the offsets that a swizzled one does."""
    from pycute.properties import keeps_its_offsets

    if keeps_its_offsets(layout):
        return layout.layout
    from pycute.tables import plain_with_offsets_of

    plain = plain_with_offsets_of(layout)
    if plain is None:
        raise LayoutError(
            f"complement(A) has no result for A = {layout}.\n"
            "  No plain layout reaches the same offsets, so copies of A are not known to fit together. "
            "Take the complement of A.layout, and apply the swizzle to both."
        )
    return plain


def complement_modes(layout: Layout, extents: Sequence[Int]) -> tuple[list[Mode], bool]:
    """The leaves of the complement in a shape of these extents, and whether the two are known to leave no gap."""
    modes, backward = _ascending(layout, extents)
    found: list[Mode] = []
    end: Int = 1
    gap: Int | None
    exact = True
    for size, stride in modes:
        if type(stride) is type(end) is int:
            gap = stride // end
            if gap * end != stride:
                exact = False
                _require_no_vanishing(modes)
            if gap == 0:
                return _beside_overlap(layout, modes, product(tuple(extents))), False
        else:
            gap = quotient(stride, end)
            if gap is None:
                raise Refusal(f"Divisibility: {divisibility(stride, end)} is not known. {HOW_TO_DECLARE}")
        if type(gap) is not int or gap > 1:
            found.append((gap, end))
        end = size * stride
    total = extents[0] if len(extents) == 1 else product(tuple(extents))
    copies = ceil_quotient(total + backward, end)
    if len(extents) > 1:
        # C++ divides a shape leaf by leaf, so that a ragged leaf rounds up on its own.
        by_leaf: Int = 1
        rest = end
        for extent in extents:
            by_leaf, rest = by_leaf * ceil_quotient(extent, rest), ceil_quotient(rest, extent)
        copies = maximum(copies, by_leaf)
    if not exact:
        filled = product([size for size, _ in found])
        reach = sum((size - 1) * stride for size, stride in (*modes, *found))
        copies = maximum(copies, ceil_quotient(total // product([size for size, _ in modes]), filled))
        copies = maximum(copies, ceil_quotient(total - 1 - reach, end) + 1)
    if type(copies) is not int or copies > 1:
        found.append((copies, end))
    return found, exact


def _ascending(layout: Layout, extents: Sequence[Int]) -> tuple[list[Mode], Int]:
    """The leaves that move, with positive strides in rising order; and how far below 0 the layout reaches."""
    backward = 0
    if layout._static:
        keyed = []
        for size, stride in layout._modes:
            if stride and size > 1:
                if stride < 0:
                    stride = -stride
                    backward += (size - 1) * stride
                keyed.append((stride, size))
        keyed.sort()
        return [(size, stride) for stride, size in keyed], backward
    if has_basis(layout):
        raise Refusal("A gives coordinates, so B must too: its basis strides say along which mode the copies go.")
    facts = Facts([*extents, *(size for size, _ in layout._modes)])
    pending = []
    for size, stride in merged(mode for mode in layout._modes if not same(mode[1], 0)):
        if facts.at_least(-1, stride):
            stride = -stride
            backward += (size - 1) * stride
        elif not facts.at_least(stride, 1):
            raise Refusal(f"The stride {stride} is not known to be positive. {HOW_TO_DECLARE}")
        pending.append((size, stride))
    ordered = []
    while pending:
        lowest = [i for i, (_, d) in enumerate(pending) if all(facts.at_least(other, d) for _, other in pending)]
        if not lowest:
            strides = text(tuple(stride for _, stride in pending))
            raise Refusal(f"The order of the strides {strides} is not known. {HOW_TO_DECLARE}")
        ordered.append(pending.pop(lowest[0]))
    return ordered, backward


def _require_no_vanishing(modes: list[Mode]) -> None:
    """Were a leaf's size 1, the other strides might divide one another, and the complement would have to be tighter."""
    for size, _ in modes:
        if type(size) is not int and not Facts([size]).at_least(size, 2):
            raise Refusal(f"Its strides do not nest, so the result depends on whether {size} is 1. {HOW_TO_DECLARE}")


def _beside_overlap(layout: Layout, modes: list[Mode], total: Int) -> list[Mode]:
    """Leaves that overlap or interleave leave no regular gaps, so the copies go beyond the layout's whole reach."""
    span = 1 + sum((size - 1) * stride for size, stride in modes)
    copies = maximum(ceil_quotient(total, span), total // product([size for size, _ in modes]))
    return [] if same(copies, 1) else [(copies, span)]
