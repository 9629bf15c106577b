"""Where each buffer lies in simulated memory, and the checks of bounds and alignment."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from emit import ir
from emit.sim.extents import Extent
from emit.sim.faults import name_element
from emit.sim.formulas import Array

if TYPE_CHECKING:
    from emit.sim.flags import Release
    from emit.sim.operands import Step
    from emit.sim.races import Shadow

# Types that move 1 to 16 bytes unchanged.
UNITS = {size: np.dtype(name) for size, name in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.items()}


class Pages:
    """Numbers cells a page at a time as they are touched, so that a sparse view of a vast array has a small history."""

    CELLS = 256

    def __init__(self, cells: int, most_touched: int) -> None:
        self._numbers = np.zeros(cells // self.CELLS + 1, np.int32)  # from 1; 0 is untouched
        self._origins = np.zeros(most_touched + 1, np.int64)
        self._used, self.cells = 1, len(self._origins) * self.CELLS

    def compact(self, cells: Array) -> Array:
        pages = cells // self.CELLS
        new = np.unique(pages[self._numbers[pages] == 0])
        numbers = np.arange(self._used, self._used + len(new))
        self._numbers[new], self._origins[numbers], self._used = numbers, new, self._used + len(new)
        return np.asarray(cells + (self._numbers[pages] - pages) * self.CELLS)

    def original(self, cell: int) -> int:
        return int(self._origins[cell // self.CELLS] * self.CELLS + cell % self.CELLS)


class Memory:
    """Bytes, and their history if anything can write them."""

    def __init__(self, data: Array, shadow: Shadow | None, pages: Pages | None = None) -> None:
        self.data, self.shadow, self.pages = data, shadow, pages
        self.releases: dict[int, Release] = {}  # by address
        self._views: dict[int, Array] = {}

    def units(self, size: int) -> Array:
        """The bytes as aligned pieces of this size."""
        if size not in self._views:
            self._views[size] = self.data[: len(self.data) // size * size].view(UNITS[size])
        return self._views[size]


@dataclass(eq=False)
class Placement:
    """A buffer in memory. History is kept by *cell*: the smallest piece that the kernel touches there."""

    buffer: ir.Buffer
    extent: Extent
    origin: int  # the byte address of offset 0
    memory: Memory | None = None  # None for shared memory, of which each block has its own
    cell_bytes: int = 16
    first_cell: int = 0  # the cell that address 0 would have

    @property
    def pages(self) -> Pages | None:
        return self.memory.pages if self.memory else None

    def addresses(self, offsets: Any) -> Any:
        return offsets * self.buffer.dtype.itemsize + self.origin

    def offsets(self, addresses: Any) -> Any:
        return (addresses - self.origin) // self.buffer.dtype.itemsize

    def element(self, offset: int) -> tuple[str, tuple[int, ...]]:
        """The name and coordinate of the element at an offset."""
        coordinate = self.extent.coordinate(int(offset))
        return name_element(self.buffer.name, coordinate), coordinate

    def check(self, step: Step, verb: str, offsets: Array, threads: Any, size: Any, align: int) -> None:
        """Fault unless `size` bytes of the buffer lie at each offset, at a multiple of `align`."""
        itemsize = self.buffer.dtype.itemsize
        count = -(-size // itemsize)
        if not self.extent.covers(offsets, count):
            within = np.arange(np.max(count))
            outside = ~self.extent.holds(offsets[:, None] + within) & (within < np.reshape(count, (-1, 1)))
            if outside.any():
                lane, extra = np.argwhere(outside)[0]
                name, coordinate = self.element(offsets[lane] + extra)
                threads = np.broadcast_to(threads, offsets.shape)
                problem = f"thread {threads[lane]} {verb} {name}, at offset {offsets[lane] + extra}, "
                problem += f"but {self.buffer.name} has shape {self.extent.shape} and no element there"
                raise step.fault("out of bounds", problem, threads[outside.any(axis=1)], coordinate)
        if self.origin % align or (align > itemsize and np.bitwise_or.reduce(offsets) * itemsize % align):
            excess = self.addresses(offsets) % align
            if excess.any():
                lane, threads = excess.nonzero()[0][0], np.broadcast_to(threads, offsets.shape)
                name, coordinate = self.element(offsets[lane])
                problem = f"thread {threads[lane]} {verb} {name}, whose address is {excess[lane]} bytes past "
                problem += f"a multiple of {align}"
                raise step.fault("misaligned", problem, threads[excess > 0], coordinate)

    def footprint(self, addresses: Array, threads: Array | None, size: Any) -> Footprint:
        """The cells under `size` bytes at each address."""
        cells = addresses // self.cell_bytes + self.first_cell
        spans = -(-size // self.cell_bytes)
        if type(spans) is np.ndarray:
            kept = np.arange(spans.max()) < spans[:, None]
            cells = (cells[:, None] + np.arange(kept.shape[1]))[kept]
        elif spans > 1:
            cells = (cells[:, None] + np.arange(spans)).ravel()
        if threads is not None and len(threads) < len(cells):
            threads = threads.repeat(spans)
        return Footprint(self, addresses, self.pages.compact(cells) if self.pages else cells, threads)


@dataclass(eq=False)
class Footprint:
    """The cells of one access, with the thread of the block that touches each, unless one agent touches them all."""

    placement: Placement
    addresses: Array
    cells: Array
    threads: Array | None

    @functools.cached_property
    def distinct(self) -> Array:
        return np.flatnonzero(np.bincount(self.cells - self.bounds[0])) + self.bounds[0]

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        return int(self.cells.min()), int(self.cells.max())

    def element(self, cell: int) -> tuple[str, tuple[int, ...]]:
        placement = self.placement
        cell = placement.pages.original(cell) if placement.pages else cell
        return placement.element(placement.offsets((cell - placement.first_cell) * placement.cell_bytes))


class Footprints:
    """Remembers shared-memory accesses that have been checked: every pass and every block makes the same few."""

    _BUDGET = 2**21  # cells

    def __init__(self) -> None:
        self._known: dict[Any, Footprint] = {}
        self._cells = 0

    def get(self, key: Any) -> Footprint | None:
        return self._known.get(key)

    def keep(self, key: Any, footprint: Footprint) -> Footprint:
        self._cells += len(footprint.cells) + 64
        if self._cells > self._BUDGET:
            self._known.clear()
            self._cells = 0
        self._known[key] = footprint
        return footprint


def swizzled(addresses: Array, span: int) -> Array:
    """Where 16-byte pieces of shared memory go under the hardware's swizzle of 32, 64 or 128 bytes."""
    return addresses ^ (addresses >> 3 & (span - 16)) if span else addresses
