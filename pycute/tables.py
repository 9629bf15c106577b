"""Between a layout and the table of its offsets."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycute.coordinates import merged
from pycute.errors import LayoutError, LayoutTypeError
from pycute.layout import Layout, from_modes, has_basis

MAX_ENTRIES = 1 << 28


def table_of(layout: Layout, start: Any = 0) -> NDArray[np.int64]:
    """`start + layout(i)` for each index i."""
    if not layout._static or type(start) is not int:
        why = "gives coordinates" if has_basis(layout) or isinstance(start, tuple) else "is symbolic"
        raise LayoutError(f"{layout} at offset {start} has no table of offsets: it {why}")
    if layout.size() > MAX_ENTRIES:
        raise LayoutError(f"the table of {layout} would have {layout.size()} entries, more than the limit of 2^28")
    if abs(start) + layout.cosize() > 1 << 63:
        raise LayoutError(f"the offsets of {layout} at offset {start} do not fit in 64 bits")
    table = np.empty(layout.size(), np.int64)
    table[0] = start
    filled = 1
    for size, stride in merged(layout._modes):
        # Doubling what is there keeps every step one long contiguous addition.
        block, end = filled, filled * size
        while filled < end:
            count = min(filled, end - filled)
            np.add(table[:count], filled // block * stride, out=table[filled : filled + count])
            filled += count
    return table


def longest_layout(table: NDArray[np.int64]) -> Layout:
    """The layout of the longest start of a table that has one. The table begins with 0."""
    modes = []
    block = 1
    while 2 * block <= len(table):
        rows = table[: len(table) // block * block].reshape(-1, block)
        follows = (np.diff(rows, axis=0) == table[block]).all(axis=1)
        count = len(rows) if follows.all() else int(follows.argmin()) + 1
        if count == 1:
            break
        modes.append((count, int(table[block])))
        block *= count
    return from_modes(modes)


def layout_of(offsets: ArrayLike) -> Layout:
    """The coalesced layout of a whole table."""
    table = np.asarray(offsets)
    if table.ndim != 1 or not len(table) or table.dtype.kind not in "iu":
        raise LayoutTypeError(f"a table of offsets is a flat sequence of one or more integers, but got {table!r}")
    if len(table) > MAX_ENTRIES:
        raise LayoutError(f"the table has {len(table)} entries, more than the limit of 2^28")
    if max(-int(table.min()), int(table.max())) >= 1 << 62:
        raise LayoutError(f"offsets must be below the limit of 2^62 in size, but got {table}")
    if table[0] != 0:
        raise LayoutError(f"no layout has the table {table}: every layout begins at 0")
    layout = longest_layout(table.astype(np.int64))
    if layout.size() < len(table):
        raise LayoutError(
            f"no layout has the table {table}: its first {layout.size()} offsets are {layout}, "
            f"and the other {len(table) - layout.size()} are not shifted copies of those"
        )
    return layout
