"""Memory by address: numpy's view of it, and whether two arrays share any."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from emit.arrays.view import View, reach
from emit.dtypes import DType
from emit.target import VECTOR_BYTES

NDArray: TypeAlias = "np.ndarray[Any, Any]"


def alias(address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], owner: object = None) -> NDArray:
    """A numpy array at `address` that keeps `owner` alive. Making one does not touch the memory."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def extent(view: View) -> tuple[int, int]:
    """The bytes from a non-empty view's pointer to where it starts, and to where it ends."""
    lo, hi = reach(view.shape, view.strides)
    return lo * view.itemsize, (hi + 1) * view.itemsize


def span(address: int, view: View) -> tuple[int, int]:
    """The start and size of the bytes that hold a view. The start is rounded down, so a copy can be aligned alike."""
    lo, hi = extent(view)
    start = (address + lo) // VECTOR_BYTES * VECTOR_BYTES
    return start, address + hi - start


def overlap(first_address: int, first: View, second_address: int, second: View) -> bool:
    """Whether two views share a byte. Where that is too hard to tell, they are taken to."""
    one = alias(first_address, first.dtype, first.shape, first.strides)
    other = alias(second_address, second.dtype, second.shape, second.strides)
    try:
        return bool(np.shares_memory(one, other, max_work=10**5))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    """Whether two coordinates name one element. A large view that interleaves its modes is taken to."""
    modes = sorted((abs(stride), size) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1)
    end, nested = 0, True
    for stride, size in modes:
        nested, end = nested and stride > end, end + (size - 1) * stride
    if nested or view.size > min(end + 1, 2**22):
        return not nested
    offsets = sum(np.ix_(*(np.arange(size) * stride for stride, size in modes)))
    return len(np.unique(offsets)) < view.size


class Overlaps:
    """Refuses a call in which an array that is written shares memory with another."""

    def __init__(
        self, views: list[View], written: frozenset[int], aliases: set[frozenset[int]], names: list[str]
    ) -> None:
        self._names, self._aliases = names, aliases
        self._views = {view.slot: view for view in views}
        # The two can touch only while the second's pointer, less the first's, lies strictly between these bounds.
        self.pairs: list[tuple[int, int, int, int]] = []
        for first in views:
            if first.slot in written:
                if overlaps_itself(first):
                    raise ValueError(
                        f"{names[first.slot]} is written, but its elements overlap one another"
                        f" (shape {first.shape}, strides {first.strides})"
                    )
                lo, hi = extent(first)
                for second in views:
                    if second.slot > first.slot or second.slot not in written:
                        start, end = extent(second)
                        self.pairs.append((first.slot, second.slot, lo - end, hi - start))

    def check(self, pointers: Sequence[int]) -> None:
        for i, j, lo, hi in self.pairs:
            if lo < pointers[j] - pointers[i] < hi:
                first, second = self._views[i], self._views[j]
                same = (first.itemsize, first.shape, first.strides) == (second.itemsize, second.shape, second.strides)
                if same and pointers[i] == pointers[j] and frozenset((i, j)) in self._aliases:
                    continue
                if overlap(pointers[i], first, pointers[j], second):
                    raise ValueError(f"{self._names[i]} is written, but it overlaps {self._names[j]}: pass a copy")


def refuse_shared(
    arguments: Sequence[View | None], names: Sequence[str], written: Sequence[View], aliases: set[frozenset[View]]
) -> None:
    """The check of `Overlaps`, for a call that a planner makes on views, several of which may be of one array."""

    def share(first: View, second: View) -> bool:
        if first.slot != second.slot or not first.size or not second.size:
            return False
        base = 2**56  # Any address will do, since no memory is touched.
        return overlap(base + first.offset * first.itemsize, first, base + second.offset * second.itemsize, second)

    given = [(name, view) for name, view in zip(names, arguments, strict=True) if view]
    # Of two that overlap what is written, the smaller, or else the later, is likelier to be the result.
    given.sort(key=lambda each: -each[1].size)
    for (other_name, other), (name, view) in itertools.combinations(given[::-1], 2):
        allowed = view == other and frozenset((view, other)) in aliases
        if not allowed and share(view, other) and any(share(x, view) and share(x, other) for x in written):
            raise ValueError(f"{other_name} overlaps {name}, and one of them is written: use scratch")


def merge(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the (start, size) pairs that overlap."""
    joined: list[tuple[int, int]] = []
    for start, size in sorted(spans):
        if joined and start < sum(joined[-1]):
            joined[-1] = joined[-1][0], max(joined[-1][1], start + size - joined[-1][0])
        else:
            joined.append((start, size))
    return joined
