"""Maps over F2, in which offsets combine by XOR. Triton's linear layouts are such maps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import combinations, islice
from operator import or_
from typing import Any, TypeVar

from pycute.algebra import coalesce, composition
from pycute.errors import LayoutError, LayoutTypeError, described
from pycute.int_tuple import as_index, as_size, checked, product, text
from pycute.layout import Layout, LayoutBase, from_modes, not_a_layout
from pycute.swizzle import MAX_BITS, ComposedLayout, OffsetMap, Swizzle, swizzles_within
from pycute.typing import IntTupleLike, as_constant

Index = TypeVar("Index", bound=Any)


def xor_of(bases: Sequence[int], index: Index) -> Index:
    """The XOR of `bases[b]` over the bits `b` of an index: an int, an array or a run-time integer.

    Neighbouring bits that move by the same distance are taken as one field, so that a kernel's formula is short.
    """
    fields: list[list[int]] = []  # each is its lowest bit in the index, its lowest in the result, and its width
    for bit, base in enumerate(bases):
        for place in (place for place in range(base.bit_length()) if base >> place & 1):
            for field in fields:
                if (field[0] + field[2], field[1] + field[2]) == (bit, place):
                    field[2] += 1
                    break
            else:
                fields.append([bit, place, 1])
    total: Index = index * 0
    used = 0
    for bit, place, width in fields:
        term, mask = index // (1 << bit) % (1 << width) * (1 << place), (1 << width) - 1 << place
        # A sum simplifies further than an XOR does.
        total = total ^ term if used & mask else total + term
        used |= mask
    return total


class LinearMap(OffsetMap):
    """`xor_of(bases, x)`, for the maps that no single swizzle gives. Past its end it repeats, above all its offsets."""

    __slots__ = ("bases",)

    def __init__(self, *bases: int) -> None:
        self.bases = tuple(_checked_bases(bases))

    def __call__(self, x: Any) -> Any:
        x, span = as_index(x), 1 << reduce(or_, self.bases, 0).bit_length()
        return xor_of(self.bases, x) + Layout(1, span)(x // (1 << len(self.bases)))

    def __eq__(self, other: object) -> bool:
        return self.bases == other.bases if isinstance(other, LinearMap) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.bases)

    def __reduce__(self) -> tuple[type[LinearMap], tuple[int, ...]]:
        return LinearMap, self.bases

    def __str__(self) -> str:
        return f"LinearMap<{','.join(map(str, self.bases))}>"

    def __repr__(self) -> str:
        return f"LinearMap({', '.join(map(str, self.bases))})"


def _checked_bases(bases: Iterable[int]) -> list[int]:
    if not isinstance(bases, Iterable):
        raise LayoutTypeError(f"the bases of a map over F2 are a sequence of integers, but got {described(bases)}")
    found = [as_constant(base, "a basis of a map over F2") for base in islice(bases, MAX_BITS + 1)]
    if len(found) > MAX_BITS or not all(0 <= base < 1 << MAX_BITS for base in found):
        raise LayoutError(f"a map over F2 has at most {MAX_BITS} bases, from 0 up to the limit of 2^{MAX_BITS}")
    return found


def _shared_bits(bases: Iterable[int]) -> int:
    """The bits that two or more bases have. Without any, a sum of bases is their XOR."""
    seen = shared = 0
    for base in bases:
        seen, shared = seen | base, shared | seen & base
    return shared


def from_linear(bases: Iterable[int] | str, shape: IntTupleLike | None = None) -> Layout | ComposedLayout:
    """The layout whose offset at index `2**b` is `bases[b]`, with offsets that combine by XOR.

    It is plain if it can be, or else under one swizzle if it can be. `shape` groups its indices into modes. `bases`
    may also be a linear layout as Triton prints it; see `to_triton`.

    Law: result(i) is the XOR of bases[b] over the bits b of i.

    >>> print(from_linear([1, 2, 8, 4]), from_linear([1, 2, 5, 10], (4, 4)))
    (4,2,2):(1,8,4) Sw<2,0,2> o 0 o (4,4):(1,4)
    """
    layout: Layout | ComposedLayout
    if isinstance(bases, str):
        from pycute.linear.triton import from_triton

        layout = from_triton(bases)
    else:
        layout = _simplest(_checked_bases(bases))
    if shape is None:
        return layout
    shape = checked(shape, as_size)
    if as_constant(product(shape), "the size of a map over F2") != layout.size():
        raise LayoutError(f"the map has {layout.size()} indices, but the shape {text(shape)} has {product(shape)}")
    return composition(layout, Layout(shape))


def _simplest(bases: list[int]) -> Layout | ComposedLayout:
    def plain(strides: Iterable[int]) -> Layout:
        return coalesce(from_modes([(2, stride) for stride in strides]))

    shared = _shared_bits(bases)
    if not shared:
        return plain(bases)
    for swizzle in swizzles_within(max(bases).bit_length()):
        if not shared & ~swizzle.zzz_msk and not _shared_bits(map(swizzle, bases)):
            return ComposedLayout(swizzle, 0, plain(map(swizzle, bases)))
    return ComposedLayout(LinearMap(*bases), 0, Layout(1 << len(bases)))


def to_linear(layout: LayoutBase | Swizzle) -> list[int]:
    """The bases of a layout that is a map over F2: its offsets at the indices 1, 2, 4 and so on.

    Law: layout(i) is the XOR of result[b] over the bits b of i, for every i below its size.

    >>> to_linear(ComposedLayout(Swizzle(2, 0, 2), 0, Layout((4, 4), (4, 1))))
    [5, 10, 1, 2]
    """
    if isinstance(layout, Swizzle):
        layout = ComposedLayout(layout, 0, Layout(layout.size()))
    if not isinstance(layout, Layout | ComposedLayout):
        raise not_a_layout("to_linear", layout)

    def refusal(why: str) -> LayoutError:
        return LayoutError(f"to_linear(A) has no result for A = {layout}.\n  {why}")

    inner = layout if isinstance(layout, Layout) else layout.layout
    if not inner._static or type(layout(0)) is not int:
        raise refusal("It must give known offsets, not symbols or coordinates.")
    size = layout.size()
    if size & size - 1:
        raise refusal(f"Its size, {size}, is not a power of two.")
    if size > 1 << MAX_BITS:
        raise refusal(f"Its size is past the limit of 2^{MAX_BITS}.")
    indices = [1 << bit for bit in range(size.bit_length() - 1)]
    bases = [layout(i) for i in indices]
    if min(bases, default=0) < 0:
        raise refusal(f"It has the negative offset {min(bases)}.")
    # A plain layout shows any fault at a pair of bits, and a swizzle of a linear one has none.
    pairs = combinations(zip(indices, bases, strict=True), 2)
    suspects = [0, *(i | j for (i, x), (j, y) in pairs if layout(i | j) != x ^ y)]
    strides = [inner(i) for i in indices]
    follows_inner = layout is inner or (isinstance(layout, ComposedLayout) and _is_linear(layout, strides))
    if not follows_inner:
        import numpy as np

        suspects = np.flatnonzero(layout.offsets() != xor_of(bases, np.arange(size)))[:1].tolist()
    for i in suspects:
        if layout(i) != xor_of(bases, i):
            raise refusal(
                f"Counterexample: A({i}) = {layout(i)}, but the XOR of A at that index's bits is {xor_of(bases, i)}."
            )
    return bases


def _is_linear(layout: ComposedLayout, strides: list[int]) -> bool:
    """Whether both parts of a composed layout are known to be maps over F2."""
    outer_is = isinstance(layout.swizzle, Swizzle | LinearMap) and layout.offset == 0
    return outer_is and min(strides, default=0) >= 0 and not _shared_bits(strides)


def preimages(bases: Sequence[int]) -> list[tuple[int, bool]]:
    """For each bit of an offset, its base in an inverse map, and whether the map reaches that bit alone.

    The inverse takes every offset that the map reaches to an index that gives it.
    """
    rows: dict[int, tuple[int, int]] = {}  # by a bit that no other row has: an offset, and an index that gives it
    for bit, offset in enumerate(bases):
        index = 1 << bit
        for pivot, (other, other_index) in rows.items():
            if offset & pivot:
                offset, index = offset ^ other, index ^ other_index
        if offset:
            pivot = 1 << offset.bit_length() - 1
            rows = {p: (x ^ offset, i ^ index) if x & pivot else (x, i) for p, (x, i) in rows.items()}
            rows[pivot] = offset, index
    found = [rows.get(1 << bit, (0, 0)) for bit in range(max(bases, default=0).bit_length())]
    return [(index, offset == 1 << bit) for bit, (offset, index) in enumerate(found)]


def linear_inverse(layout: ComposedLayout, *, left: bool) -> Layout | ComposedLayout:
    """The left or the right inverse of a composed layout that is a map over F2."""
    try:
        found = preimages(to_linear(layout))
    except LayoutError as error:
        name = "left_inverse" if left else "right_inverse"
        raise LayoutError(f"{name} needs a plain layout, one swizzle, or a map over F2.\n{error}") from None
    reached = next((bit for bit, (_, alone) in enumerate(found) if not alone), len(found))
    return _simplest([index for index, _ in (found if left else found[:reached])])
