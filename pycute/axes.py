"""The algebra of layouts that give coordinates. Each mode of the coordinate, an axis, is a problem of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from pycute.algebra import complement, composition
from pycute.basis import E, scales_of, terms_of
from pycute.compose import Refusal
from pycute.errors import LayoutError
from pycute.fitting import weights_for
from pycute.int_tuple import as_size, checked, mode_at, prefix_product, shape_of, text, wrap
from pycute.integers.proofs import Facts, same
from pycute.inverses import plain_left_inverse, right_inverse
from pycute.layout import Layout, from_modes, get, has_basis, joined
from pycute.tiling import logical_divide
from pycute.typing import IntTuple

Path = tuple[int, ...]  # the indices that lead to an axis


def _axes(layout: Layout) -> set[Path]:
    return {term.path for _, stride in layout._modes for term in terms_of(stride)}


def _along(layout: Layout, axis: Path) -> Layout:
    """The offsets that the layout's leaves give along one axis. A leaf that moves along another has stride 0."""
    modes = []
    for size, stride in layout._modes:
        terms = terms_of(stride)
        modes.append((size, terms[0].scale if len(terms) == 1 and terms[0].path == axis else 0))
    return from_modes(modes)


def _by_axis(axes: Iterable[Path], answer: Callable[[Path], Layout], profile: IntTuple = (), at: Path = ()) -> Layout:
    """The answer for each axis, nested as the coordinate is. `profile` may add axes along which nothing moves."""
    below = [axis for axis in axes if len(axis) > len(at) and axis[: len(at)] == at]
    if not below:
        return answer(at)
    modes = wrap(profile)
    count = max(len(modes), *(axis[len(at)] + 1 for axis in below))
    return joined(_by_axis(below, answer, modes[i] if i < len(modes) else (), (*at, i)) for i in range(count))


def _refused(name: str, layout: Layout, why: object) -> LayoutError:
    return LayoutError(f"{name} has no result for the coordinates of {layout}.\n  {why}")


def _require_single_axes(name: str, layout: Layout) -> None:
    for size, stride in layout._modes:
        if len(terms_of(stride)) > 1 and not same(size, 1):
            raise _refused(name, layout, f"The stride {stride} is a diagonal, and copies of that fill no box.")


def _part(name: str, layout: Layout, shape: IntTuple, axis: Path) -> IntTuple:
    try:
        return mode_at(shape, axis)
    except LayoutError:
        raise _refused(name, layout, f"It has a mode {text(axis)}, which the shape {text(shape)} lacks.") from None


def _on_axis(offsets: Layout, axis: Path) -> Layout:
    return composition(Layout(1, E(*axis)), offsets)


def complement_by_axis(layout: Layout, cotarget: IntTuple) -> Layout:
    """Along each axis, the complement in that mode of `cotarget`."""
    _require_single_axes("complement", layout)
    shape = () if cotarget is None else checked(shape_of(cotarget), as_size)

    def answer(axis: Path) -> Layout:
        extent = None if cotarget is None else _part("complement", layout, shape, axis)
        return _on_axis(complement(_along(layout, axis), extent), axis)

    return _by_axis(_axes(layout), answer, shape)


def divide_by_axis(layout: Layout, tiler: Layout) -> Layout:
    """(Within a tile, which tile), where the tiler gives coordinates of the layout."""
    _require_single_axes("logical_divide", tiler)

    def tiles(axis: Path) -> Layout:
        _part("logical_divide", tiler, layout.shape, axis)
        return logical_divide(get(layout, axis), _along(tiler, axis))[1]

    return joined([composition(layout, tiler), _by_axis(_axes(tiler), tiles, layout.shape)])


def places_by_axis(block: Layout, tiler: Layout) -> Layout:
    """Where copies of a block of coordinates go: its complement, long enough for the tiler along each axis."""
    if not has_basis(block):
        raise Refusal("A gives offsets, so B must too, but it has basis strides.")
    for layout in (block, tiler):
        _require_single_axes("logical_product", layout)

    def places(axis: Path) -> Layout:
        own = from_modes([mode for mode in _along(block, axis)._modes if not same(mode[1], 0)])
        return _on_axis(complement(own, own.size() * _along(tiler, axis).cosize()), axis)

    axes = _axes(block) | _axes(tiler)
    if any(a != b and a == b[: len(a)] for a in axes for b in axes):
        raise Refusal("The coordinates of A and B are not nested alike.")
    return _by_axis(axes, places)


def right_inverse_by_axis(layout: Layout) -> Layout:
    """Diagonals take no part: unless some stride steps back, nothing could undo their steps along the other axes."""
    facts = Facts(size for size, _ in layout._modes)
    has_diagonal = any(len(terms_of(stride)) > 1 and not same(size, 1) for size, stride in layout._modes)
    if has_diagonal and not all(facts.at_least(x, 0) for _, stride in layout._modes for x in scales_of(stride)):
        raise _refused("right_inverse", layout, "With a stride along several modes, none may step backwards.")
    return _by_axis(_axes(layout), lambda axis: right_inverse(_along(layout, axis)))


def left_inverse_by_axis(layout: Layout) -> Layout:
    """Each axis gives back its own leaves' part of the index. Axes that a diagonal joins are solved together."""
    steps = prefix_product(tuple(size for size, _ in layout._modes))
    moving = [(d, step) for (s, d), step in zip(layout._modes, steps, strict=True) if not same(s, 1)]
    joint = sorted({term.path for stride, _ in moving if len(terms_of(stride)) > 1 for term in stride.terms})
    equations = []
    for stride, step in moving:
        scales = {term.path: term.scale for term in terms_of(stride)}
        if scales.keys() & joint:
            equations.append(([scales.get(axis, 0) for axis in joint], step))
    known = all(type(x) is int for factors, step in equations for x in (*factors, step))
    weights = (weights_for(equations) if known else None) if joint else []
    if weights is None:
        why = "Where a stride moves along several modes, the index must be a known multiple of each, summed."
        raise _refused("left_inverse", layout, why)

    def answer(axis: Path) -> Layout:
        if axis in joint:
            return Layout(mode_at(layout._coshape(), axis), weights[joint.index(axis)])
        along = _along(layout, axis)
        moves = any(not same(stride, 0) for _, stride in along._modes)
        return plain_left_inverse(along, only_moving=True) if moves else Layout(1, 0)

    return _by_axis(_axes(layout), answer)
