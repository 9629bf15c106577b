"""A composition, divide or product, worked out step by step. Every step is a call to the algebra itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from pycute import tiling
from pycute.algebra import coalesce, complement, composition
from pycute.errors import LayoutError, LayoutTypeError
from pycute.int_tuple import text
from pycute.integers.expr import Int
from pycute.integers.proofs import same
from pycute.layout import Layout, flat_modes, from_unknown, has_basis, make_layout
from pycute.swizzle import ComposedLayout, Swizzle
from pycute.tensor import Tensor
from pycute.text.parser import as_parsed
from pycute.typing import Tiler

Steps = Callable[[Layout, Tiler], Iterator[str]]
_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps as text, and the `result`: None if the algebra refuses, in which case the text ends with why."""

    text: str
    result: Any

    def __repr__(self) -> str:
        return self.text


def explain(operation: Callable[..., object] | str, a: object, b: object) -> Explanation:
    """Show how `composition`, or any of the divides and products, arrives at `operation(a, b)`.

    >>> explain("logical_divide", "24:1", "4:2")
    logical_divide(24:1, 4:2)
      The tiles start at complement(4:2, 24) = (2,3):(1,8)
      So (within a tile, which tile) picks the indices (4,(2,3)):(2,(1,8))
      Compose 24:1 with that:
        4:2 picks the indices 0 2 4 6, whose offsets 0 2 4 6 are 4:2
        2:1 picks the indices 0 1, whose offsets 0 1 are 2:1
        3:8 picks the indices 0 8 16, whose offsets 0 8 16 are 3:8
    = (4,(2,3)):(2,(1,8))
    """
    name = operation if isinstance(operation, str) else getattr(operation, "__name__", repr(operation))
    if name not in EXPLAINED:
        raise LayoutError(f"cannot explain {name!r}: the operations are {', '.join(EXPLAINED)}")
    function, steps = EXPLAINED[name]
    a, b = as_parsed(a), cast(Tiler, _tiler(b))  # The operation checks it.
    try:
        result = function(a, b)
        ending = f"= {result}"
    except LayoutTypeError:
        raise
    except LayoutError as refusal:
        result, ending = None, str(refusal)
    lines = [f"{name}({a}, {text(b)})"]
    try:
        for line in _indented(_unwrapped(steps, a, b)):
            lines.append(line)  # One by one, to keep the steps before one that is refused.
    except LayoutError:
        lines.append("  The next step has no result." if result is None else "  The rest is found as a whole.")
    return Explanation("\n".join([*lines, ending]), result)


def _tiler(given: object) -> object:
    return tuple(map(_tiler, given)) if isinstance(given, tuple | list) else as_parsed(given)


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _unwrapped(steps: Steps, a: object, b: Tiler) -> Iterator[str]:
    if isinstance(a, Swizzle):
        yield "No layout does what a swizzle does, so the two are kept side by side"
    elif isinstance(a, Tensor | ComposedLayout):
        outside = "The tensor's data" if isinstance(a, Tensor) else f"{a.swizzle} acts last, and"
        yield f"{outside} stays as it is: work on {a.layout}"
        yield from _unwrapped(steps, a.layout, b)
    elif isinstance(b, ComposedLayout | Swizzle):
        yield f"{b} is not a plain layout, so its swizzle stays in the result"
    elif isinstance(a, Layout):
        yield from steps(a, b)


def _by_mode(
    operation: Callable[[Layout, Tiler], Layout], steps: Callable[[Layout, Layout], Iterator[str]], leftover: str
) -> Steps:
    """Extend the steps for two layouts to any tiler."""

    def any_tiler(a: Layout, tiler: Tiler) -> Iterator[str]:
        if tiler is None:
            yield f"_ keeps {a} as it is"
        elif not isinstance(tiler, tuple):
            yield from steps(a, tiler if isinstance(tiler, Layout) else from_unknown(tiler))
        else:
            for k, (mode, entry) in enumerate(zip(a, tiler, strict=False)):
                yield f"Mode {k} is {mode}, taken with {text(entry)}:"
                yield from _indented(any_tiler(mode, entry))
                yield f"  = {operation(mode, entry)}"
            if len(tiler) < len(a):
                yield f"The tiler does not reach {a[len(tiler) :]}, which is {leftover}"

    return any_tiler


def _compose(a: Layout, b: Layout) -> Iterator[str]:
    # Past its end a layout runs on along its last leaf, which coalescing drops if its size is 1.
    if not has_basis(b) and not same(flat_modes(a)[-1][0], 1) and coalesce(a) != a:
        yield f"{a} coalesces to {coalesce(a)}"
    for size, stride in flat_modes(b):
        yield _compose_leaf(a, Layout(size, stride))


def _compose_leaf(a: Layout, leaf: Layout) -> str:
    try:
        outcome = str(composition(a, leaf))
    except LayoutError:
        outcome = "no layout"
    if has_basis(leaf):
        return f"{leaf} steps along mode {'.'.join(map(str, leaf.stride.path))}, where it gives {outcome}"
    indices, offsets = _start(leaf.shape, leaf), _start(leaf.shape, lambda i: a(leaf(i)))
    return f"{leaf} picks the indices {indices}, whose offsets {offsets} are {outcome}"


def _start(size: Int, function: Callable[[int], object]) -> str:
    """The first few values of a function."""
    shown = min(size, _SHOWN) if type(size) is int else 2
    values = [text(function(i)) for i in range(shown)]
    words = [f"({value})" if " " in value else value for value in values]
    return " ".join(words if type(size) is int and size <= _SHOWN else [*words, "..."])


def _divide(a: Layout, b: Layout) -> Iterator[str]:
    extents = coalesce(a).shape
    starts = complement(b, extents)
    yield f"The tiles start at complement({b}, {text(extents)}) = {starts}"
    both = make_layout(b, starts)
    yield f"So (within a tile, which tile) picks the indices {both}"
    if type(both.size()) is type(a.size()) is int and both.cosize() > a.size():
        yield f"The tiles overhang: they reach index {both.cosize() - 1}, and the last is {a.size() - 1}"
    yield f"Compose {a} with that:"
    yield from _indented(_compose(a, both))


def _multiply(a: Layout, b: Layout) -> Iterator[str]:
    room = a.size() * b.cosize()
    places = complement(a, room)
    yield f"Copies of {a} can start at complement({a}, {room}) = {places}"
    yield f"{b} arranges them. Compose {places} with it:"
    yield from _indented(_compose(places, b))
    yield f"So the copies start at {composition(places, b)}, which goes beside {a}"


def _regrouped(logical: Callable[[Layout, Tiler], Layout], steps: Steps, grouping: str) -> Steps:
    def then_regroup(a: Layout, tiler: Tiler) -> Iterator[str]:
        yield from steps(a, tiler)
        yield f"That is {logical.__name__}, {logical(a, tiler)}"
        yield f"Regroup it as {grouping}"

    return then_regroup


def _paired(order: str) -> Steps:
    def then_pair(a: Layout, b: object) -> Iterator[str]:
        yield from _multiply(a, b if isinstance(b, Layout) else from_unknown(b))
        yield f"Pair their modes, so that each is {order}"

    return then_pair


_divide_steps = _by_mode(tiling.logical_divide, _divide, "kept")
_product_steps = _by_mode(tiling.logical_product, _multiply, "kept")
_STEPS: dict[Callable[..., object], Steps] = {
    composition: _by_mode(composition, _compose, "dropped"),
    tiling.logical_divide: _divide_steps,
    tiling.zipped_divide: _regrouped(tiling.logical_divide, _divide_steps, "((tile modes), (rest modes))"),
    tiling.tiled_divide: _regrouped(tiling.logical_divide, _divide_steps, "((tile modes), rest modes...)"),
    tiling.flat_divide: _regrouped(tiling.logical_divide, _divide_steps, "(tile modes..., rest modes...)"),
    tiling.logical_product: _product_steps,
    tiling.zipped_product: _regrouped(tiling.logical_product, _product_steps, "((block modes), (copy modes))"),
    tiling.tiled_product: _regrouped(tiling.logical_product, _product_steps, "((block modes), copy modes...)"),
    tiling.flat_product: _regrouped(tiling.logical_product, _product_steps, "(block modes..., copy modes...)"),
    tiling.blocked_product: _paired("(within the block, which copy)"),
    tiling.raked_product: _paired("(which copy, within the block)"),
}
EXPLAINED = {function.__name__: (function, steps) for function, steps in _STEPS.items()}
