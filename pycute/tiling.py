"""Dividing a layout into tiles, and repeating one as a tile."""

from __future__ import annotations

from collections.abc import Callable

from pycute.algebra import by_mode, complement_modes, tile_size
from pycute.compact import make_ordered_layout
from pycute.compose import Refusal, compose
from pycute.coordinates import merged
from pycute.errors import LayoutError
from pycute.int_tuple import NESTED, Shaped, as_size, checked, product_each, text
from pycute.integers.expr import Int
from pycute.integers.proofs import HOW_TO_DECLARE, ceil_quotient, quotient
from pycute.layout import (
    Layout,
    LayoutLike,
    Operation,
    assemble,
    from_modes,
    from_trees,
    has_basis,
    joined,
    lifted,
    not_a_layout,
)
from pycute.properties import first_missing
from pycute.swizzle import ComposedLayout, Swizzle
from pycute.typing import IntTuple, IntTupleLike, Mode, Tiler

Split = Callable[[Layout, Tiler], Layout]  # a divide or a product of one mode
_UNIT = Layout(1, 0)


def _tile(name: str, layout: Layout, tiler: Tiler) -> Layout:
    if isinstance(tiler, Layout):
        return tiler
    size = tile_size(name, tiler)
    # Coordinates must keep counting where a later tile overhangs a mode of size 1.
    stride = 0 if type(size) is int and size == 1 and not has_basis(layout) else 1
    return assemble(size, stride, ((size, stride),), False)


def _divide_evenly(modes: list[Mode], tile: int) -> Layout | None:
    """The division, if the tile is some whole leaves and a factor of the next."""
    for i, (size, stride) in enumerate(modes):
        if size % tile == 0:
            first, second = modes[:i], modes[i + 1 :]
            first.append((tile, stride))
            if size > tile:
                second.insert(0, (size // tile, stride * tile))
            return _pair(from_modes(first, True), from_modes(second, True))
        if tile % size:
            break
        tile //= size
    return None


def _pair(a: Layout, b: Layout) -> Layout:
    return assemble((a._shape, b._shape), (a._stride, b._stride), [*a._modes, *b._modes], a._static and b._static)


def _divide(a: Layout, tiler: Tiler) -> Layout:
    if type(tiler) is int and tiler > 1 and a._static:
        # The everyday cases, in which nothing can go wrong.
        if len(a._modes) == 1:
            size, stride = a._modes[0]
            rest = (-(-size // tiler), stride * tiler) if size > tiler else (1, 0)
            return assemble((tiler, rest[0]), (stride, rest[1]), ((tiler, stride), rest), True)
        even = _divide_evenly(merged(a._modes, True), tiler)
        if even is not None:
            return even
    b = _tile("a divide", a, tiler)
    if not b._static and has_basis(b):
        from pycute.axes import divide_by_axis

        return divide_by_axis(a, b)
    extents = [size for size, _ in (a._modes if len(a._modes) == 1 else merged(a._modes, a._static))] or [1]
    try:
        try:
            return _divide_within(a, b, extents)
        except Refusal:
            if len(extents) == 1:
                raise
            # C++ counts tiles leaf by leaf, which can overshoot to where no layout follows.
            return _divide_within(a, b, [a.size()])
    except Refusal as refusal:
        raise refusal.of("logical_divide", a, b) from None


def _divide_within(a: Layout, b: Layout, extents: list[Int]) -> Layout:
    modes, exact = complement_modes(b, extents)
    if not modes and not a._static and has_basis(a):
        modes = [(1, b.cosize())]
    both = _pair(b, from_modes(modes, a._static and b._static))
    missing = None if exact else first_missing(both, a.size())
    if missing is not None:
        raise Refusal(f"Coverage: the tiles of B, placed at {both[1]}, miss index {missing} of A.")
    try:
        return compose(a, both)
    except Refusal as refusal:
        raise Refusal(f"With its complement, B is {both}.\n  {refusal}") from None


def _multiply(a: Layout, tiler: Tiler) -> Layout:
    b = _tile("a product", a, tiler)
    try:
        if not b._static and has_basis(b):
            from pycute.axes import places_by_axis

            return _pair(a, compose(places_by_axis(a, b), b))
        places = from_modes(complement_modes(a, (a.size() * b.cosize(),))[0], a._static and b._static)
        try:
            return _pair(a, compose(places, b))
        except Refusal as refusal:
            raise Refusal(
                f"B cannot be composed with A's complement; below, A is that, {places}.\n  {refusal}"
            ) from None
    except Refusal as refusal:
        raise refusal.of("logical_product", a, b) from None


def _logical(layout: Layout, tiler: Tiler, split: Split) -> Layout:
    if tiler is None:
        return layout
    if not isinstance(tiler, NESTED):
        return split(layout, tiler)
    modes = by_mode(_logical, layout, tiler, split)
    return joined(modes + [layout[i] for i in range(len(tiler), len(layout))])


def _halves(layout: Layout, tiler: Tiler, split: Split) -> tuple[IntTuple, IntTuple, IntTuple, IntTuple]:
    """The shape and stride of all the first halves, and then of all the second halves."""
    if tiler is None:
        # As in C++, a mode of rank 2 counts as split already.
        pair = layout if len(layout) == 2 else _pair(_UNIT, layout)
    elif isinstance(tiler, NESTED):
        parts = by_mode(_halves, layout, tiler, split)
        s0, d0, s1, d1 = zip(*parts) if parts else ((), (), (), ())  # noqa: B905
        if len(tiler) < len(layout):
            rest = layout[len(tiler) :]
            s1, d1 = s1 + rest._shape, d1 + rest._stride
        return s0, d0, s1, d1
    else:
        pair = split(layout, tiler)
    return pair._shape[0], pair._stride[0], pair._shape[1], pair._stride[1]


def _gathered(operation: Operation, split: Split, layout: LayoutLike, tiler: Tiler, unpack: int) -> LayoutLike:
    """The result of `operation`: two halves, of which the last `unpack` have their modes listed one by one."""
    if not isinstance(layout, Layout):
        return lifted(operation, layout, tiler)
    s0, d0, s1, d1 = _halves(layout, tiler, split)
    if unpack < 2 or type(s0) is not tuple or len(s0) == 1:
        s0, d0 = (s0,), (d0,)
    if unpack < 1 or type(s1) is not tuple or len(s1) == 1:
        s1, d1 = (s1,), (d1,)
    return from_trees(s0 + s1, d0 + d1)  # type: ignore[return-value]


def hier_unzip(splitter: Split, layoutA: Layout, layoutB: Tiler) -> Layout:
    """Split each mode in two with `splitter`, and gather the first halves and the second halves."""
    if not isinstance(layoutA, Layout):
        raise not_a_layout("hier_unzip", layoutA)
    return _gathered(splitter, splitter, layoutA, layoutB, 0)


def logical_divide(layout: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Split into (within a tile, which tile). A tuple splits mode by mode. A ragged last tile overhangs.

    Law: the result is composition(layout, (tiler, complement(tiler, size(layout)))), and the tiles miss no index.

    >>> print(logical_divide(Layout((8, 6)), (4, 3)))
    ((4,2),(3,2)):((1,4),(8,24))
    """
    result = _logical(layout, tiler, _divide) if isinstance(layout, Layout) else lifted(logical_divide, layout, tiler)
    return result  # type: ignore[return-value]


def zipped_divide(layout: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Cut a layout into tiles, with the modes gathered as ((tile modes), (rest modes)).

    >>> print(zipped_divide(Layout((8, 6)), (4, 3)))
    ((4,3),(2,2)):((1,8),(4,24))
    """
    return _gathered(zipped_divide, _divide, layout, tiler, 0)


def tiled_divide(layout: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Cut a layout into tiles, with the modes gathered as ((tile modes), rest modes...)."""
    return _gathered(tiled_divide, _divide, layout, tiler, 1)


def flat_divide(layout: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Cut a layout into tiles, with the modes gathered as (tile modes..., rest modes...)."""
    return _gathered(flat_divide, _divide, layout, tiler, 2)


def logical_product(block: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Repeat a block as `tiler` says, giving (within the block, which copy). A tuple works mode by mode.

    Law: the result is (block, composition(complement(block, size(block) * cosize(tiler)), tiler)).

    >>> print(logical_product(Layout((2, 2), (4, 1)), Layout(6)))
    ((2,2),(2,3)):((4,1),(2,8))
    """
    if not isinstance(block, Layout):
        return lifted(logical_product, block, tiler)
    result = (
        _multiply_swizzled(block, tiler) if isinstance(tiler, ComposedLayout) else _logical(block, tiler, _multiply)
    )
    return result  # type: ignore[return-value]


def _multiply_swizzled(block: Layout, tiler: ComposedLayout) -> ComposedLayout:
    """The copies of a compact block of 2^k elements are swizzled by the same swizzle, k bits higher."""
    size, swizzle = block.size(), tiler.swizzle
    if not (type(size) is int and isinstance(swizzle, Swizzle)) or size & (size - 1) or not _is_compact(block):
        raise Refusal("A swizzled B needs an A that is compact, with a power of two for its size.").of(
            "logical_product", block, tiler
        )
    raised = Swizzle(swizzle.bits, swizzle.base + size.bit_length() - 1, swizzle.shift)
    return ComposedLayout(raised, tiler.offset * size, _multiply(block, tiler.layout))


def _is_compact(block: Layout) -> bool:
    return block._static and block.cosize() == block.size() and first_missing(block, block.size()) is None


def zipped_product(block: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Repeat a block, with the modes gathered as ((block modes), (copy modes))."""
    return _gathered(zipped_product, _multiply, block, tiler, 0)


def tiled_product(block: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Repeat a block, with the modes gathered as ((block modes), copy modes...)."""
    return _gathered(tiled_product, _multiply, block, tiler, 1)


def flat_product(block: LayoutLike, tiler: Tiler) -> LayoutLike:
    """Repeat a block, with the modes gathered as (block modes..., copy modes...)."""
    return _gathered(flat_product, _multiply, block, tiler, 2)


def _padded(layout: Layout, rank: int) -> Layout:
    return layout if len(layout) == rank else joined([*layout, *[_UNIT] * (rank - len(layout))])


def _interleaved(name: str, block: Layout, tiler: Layout | IntTuple, block_first: bool) -> Layout:
    if not isinstance(tiler, Layout):
        if isinstance(tiler, Shaped | str):
            raise not_a_layout(name, tiler)
        tiler = Layout(tiler)
    rank = max(len(block), len(tiler))
    block, tiler = _padded(block, rank), _padded(tiler, rank)
    copies = _multiply(block, tiler)[1]
    sides = [(block, block), (copies, tiler)]
    if not block_first:
        sides.reverse()
    if not isinstance(sides[0][1].shape, tuple):
        return joined([joined([side for side, _ in sides])])
    first, second = (list(side) if isinstance(source.shape, tuple) else [side] for side, source in sides)
    return joined(joined(pair) for pair in zip(first, second, strict=True))


def blocked_product(block: LayoutLike, tiler: Layout) -> LayoutLike:
    """Copies of `block` side by side, arranged as `tiler` says: each mode is (within the block, which copy).

    >>> print(blocked_product(Layout((2, 2)), Layout((3, 4))))
    ((2,3),(2,4)):((1,4),(2,12))
    """
    if not isinstance(block, Layout):
        return lifted(blocked_product, block, tiler)
    return _interleaved("blocked_product", block, tiler, True)  # type: ignore[return-value]


def raked_product(block: LayoutLike, tiler: Layout) -> LayoutLike:
    """Copies of `block` interleaved: each mode is (which copy, within the block).

    >>> print(raked_product(Layout((2, 2)), Layout((3, 4))))
    ((3,2),(4,2)):((4,1),(12,2))
    """
    if not isinstance(block, Layout):
        return lifted(raked_product, block, tiler)
    return _interleaved("raked_product", block, tiler, False)  # type: ignore[return-value]


def tile_to_shape(block: LayoutLike, shape: IntTupleLike, order: IntTupleLike | None = None) -> LayoutLike:
    """Repeat `block` until it fills `shape`. `order` ranks the modes: the lowest is repeated first.

    As in C++, the block must divide a known shape, and a shape with symbols is rounded up to whole blocks.

    >>> print(tile_to_shape(Layout((2, 4), (4, 1)), (4, 8)))
    ((2,2),(4,2)):((4,8),(1,16))
    """
    if not isinstance(block, Layout):
        return lifted(tile_to_shape, block, shape, order)
    target = product_each(checked(shape, as_size))
    if len(block) > len(target):
        raise LayoutError(f"tile_to_shape: the block {block} has more modes than the shape {text(shape)}")
    padded = _padded(block, len(target))
    parts = product_each(padded)
    if all(type(whole) is int for whole in target):
        for whole, part in zip(target, parts, strict=True):
            if quotient(whole, part) is None:
                hint = "" if type(part) is int else f" {HOW_TO_DECLARE}"
                raise LayoutError(
                    f"tile_to_shape: {block} does not fill {text(shape)}: {part} must divide {whole}.{hint}"
                )
    counts = tuple(map(ceil_quotient, target, parts))
    copies = Layout(counts) if order is None else make_ordered_layout(counts, order)
    return blocked_product(padded, copies)  # type: ignore[return-value]
