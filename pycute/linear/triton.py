"""Triton's linear layouts as text: as its compiler prints them, and as its IR and Gluon spell them.

Triton maps (register, lane, warp, block), or an offset in shared memory, to a coordinate of a tile. Here the first is
a (thread, value) layout into the tile's column-major indices. The second is turned round, to give offsets.
"""

from __future__ import annotations

import re
from math import prod

from pycute.algebra import composition
from pycute.errors import LayoutError, described
from pycute.int_tuple import as_size, checked, product_each, text
from pycute.layout import Layout, LayoutBase, has_basis
from pycute.linear.maps import from_linear, preimages, to_linear
from pycute.swizzle import ComposedLayout
from pycute.text.typography import plain
from pycute.typing import IntTupleLike, as_constant

MAX_CHARACTERS = 1 << 14
LANE_BITS = 5

Bases = dict[str, list[tuple[int, ...]]]  # for each input, the coordinate that each of its bits gives

_PRINTED = re.compile(r"\b(\w+) *= *(\d+) *-> *\(([^()]*)\)|\b(\w+) is a size 1 dimension")
_LISTED = re.compile(r"\b(\w+)\s*=\s*\[((?:\s*\[[^\[\]]*\]\s*,?)*)\s*\]")
_AS_LISTS = str.maketrans("()", "[]")
# Where an entry of either form begins. One that begins and is not read has been cut short, or is malformed.
_ENTRY = re.compile(r"\b(?:register|lane|warp|block|offset|\w+_bases)\s*=|\b\w+ *= *\d+ *->")
_GLUON_NAMES = {
    "reg_bases": "register",
    "lane_bases": "lane",
    "warp_bases": "warp",
    "block_bases": "block",
    "offset_bases": "offset",
}


def from_triton(printed: str) -> Layout | ComposedLayout:
    """The layout that Triton printed."""
    if len(printed) > MAX_CHARACTERS:
        raise LayoutError(f"the text of a linear layout is longer than the limit of {MAX_CHARACTERS} characters")
    printed = plain(printed).replace("\u2192", "->")
    inputs = _read_inputs(printed)
    tile = _read_tile(printed, [point for points in inputs.values() for point in points])
    bases = {name: [Layout(tile)(point) for point in points] for name, points in inputs.items()}
    used = {name for name in bases if bases[name]}
    if "offset" in bases and used <= {"offset"}:
        return from_linear(_inverted(bases["offset"], prod(tile), "The offsets do not"), tile)
    modes = list(bases.values())
    if "register" in bases and used <= {"register", "lane", "warp", "block"}:
        modes = [bases.get("lane", []) + bases.get("warp", []), bases["register"]]
        modes += [bases["block"]] if "block" in used else []
    return from_linear([base for mode in modes for base in mode], tuple(1 << len(mode) for mode in modes))


def _integers(listed: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d{1,18}(\s*,\s*\d{1,18})*\s*,?\s*", listed):
        raise LayoutError(f"a linear layout lists integers from 0 up, but has {described(listed)}")
    return tuple(map(int, re.findall(r"\d+", listed)))


def _read_inputs(printed: str) -> Bases:
    inputs: Bases = {}
    for name, value, point, empty in _PRINTED.findall(printed):
        points = inputs.setdefault(name or empty, [])
        if name:
            if value != str(1 << len(points)):
                raise LayoutError(
                    f"the linear layout has {name}={value[:20]} where {name}={1 << len(points)} should come"
                )
            points.append(_integers(point))
    if not inputs:
        for name, listed in _LISTED.findall(printed.translate(_AS_LISTS)):
            if (name := _GLUON_NAMES.get(name, name)) in inputs:
                raise LayoutError(f"the text gives {name} twice; give one linear layout at a time")
            inputs[name] = [_integers(point) for point in re.findall(r"\[([^\]]*)\]", listed)]
    if not inputs:
        raise LayoutError(
            f"no linear layout is in {described(printed)}. Triton prints lines such as '- register=1 -> (0, 1)', "
            "and its IR has '#ttg.linear<{register = [[0, 1]], ...}>'"
        )
    for entry in _ENTRY.finditer(printed):
        if not (_PRINTED.match(printed, entry.start()) or _LISTED.match(printed.translate(_AS_LISTS), entry.start())):
            raise LayoutError(f"cannot read the linear layout from {printed[entry.start() :][:40]!r} on")
    if printed.count("{") > printed.count("}"):
        raise LayoutError("the linear layout ends before its closing brace")
    return inputs


def _read_tile(printed: str, points: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The tile's shape: as the text states it, or else the smallest that holds every basis."""
    if len({len(point) for point in points}) > 1:
        raise LayoutError("the bases of the linear layout do not all have the same number of dimensions")
    needed = tuple(1 << max(along).bit_length() for along in zip(*points, strict=True))
    stated = re.search(r"\bshape\s*=\s*[\[(]([^\])]*)|\btensor<((?:\d+x)+)", printed)
    sizes = ",".join(re.findall(r"\(size (\d+)\)", printed)) or (
        stated and (stated[1] or stated[2] or "").replace("x", ",")
    )
    tile = _integers(sizes) if sizes else needed or (1,)
    if points and (
        len(tile) != len(needed) or any(n < least or n & n - 1 for n, least in zip(tile, needed, strict=False))
    ):
        raise LayoutError(f"the bases need a tile of powers of two of at least {text(needed)}, not {text(tile)}")
    return tile


def _inverted(bases: list[int], size: int, subject: str) -> list[int]:
    found = preimages(bases)
    if len(found) != len(bases) or 1 << len(bases) != size or not all(alone for _, alone in found):
        raise LayoutError(f"{subject} pair off with the {size} elements of the tile, as Triton's shared layouts must.")
    return [index for index, _ in found]


def to_triton(layout: LayoutBase, tile: IntTupleLike | None = None, *, attribute: bool = False) -> str:
    """A layout as Triton prints a linear one, or as an `attribute` of its IR. `from_linear` reads both.

    With `tile`, the layout maps (thread, value), and perhaps a block, to a column-major index of that shape. Without,
    it is a layout of shared memory.

    >>> print(to_triton(Layout((4, 2), (2, 1)), (2, 4), attribute=True))
    #ttg.linear<{register = [[1, 0]], lane = [[0, 1], [0, 2]], warp = [], block = []}>
    """
    if tile is not None:
        tile = tuple(as_constant(n, "a size of the tile") for n in product_each(checked(tile, as_size)))
        if isinstance(layout, Layout) and has_basis(layout):
            layout = composition(Layout(tile), layout)
    bases = to_linear(layout)
    if tile is None:
        tile = product_each(layout)
        inputs = {"offset": _inverted(bases, prod(tile), f"The offsets of {layout} do not"), "block": []}
    else:
        if len(layout) not in (2, 3) or any(n & n - 1 for n in tile) or max(bases, default=0) >= prod(tile):
            raise LayoutError(f"{layout} does not map (thread, value) into {text(tile)}, a tile of powers of two.")
        threads, values = (n.bit_length() - 1 for n in product_each(layout)[:2])
        lanes = min(threads, LANE_BITS)
        inputs = {"register": bases[threads : threads + values], "lane": bases[:lanes], "warp": bases[lanes:threads]}
        inputs["block"] = bases[threads + values :]
    points = {
        name: [[i // prod(tile[:k]) % n for k, n in enumerate(tile)] for i in own] for name, own in inputs.items()
    }
    if attribute:
        fields = ", ".join(f"{name} = {own}" for name, own in points.items())
        return (
            f"#ttg.shared_linear<{{{fields}}}, alignment = 16>" if "offset" in points else f"#ttg.linear<{{{fields}}}>"
        )
    lines = []
    for name, own in points.items():
        entries = [f"{name}={1 << bit} -> ({', '.join(map(str, point))})" for bit, point in enumerate(own)]
        lines.append(" - " + ("\n   ".join(entries) or f"{name} is a size 1 dimension"))
    outputs = ", ".join(f"dim{k} (size {n})" for k, n in enumerate(tile))
    return "\n".join([*lines, f"where out dims are: [{outputs}]"])
