"""How TiledMMA and TiledCopy take their arguments: what must be constant, and what may be known at run time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from pycute.errors import LayoutError, LayoutTypeError
from pycute.int_tuple import Shaped
from pycute.integers.expr import Int
from pycute.inverses import right_inverse
from pycute.layout import Layout, LayoutBase, from_unknown, lifted
from pycute.tensor import Tensor, as_tensor
from pycute.typing import as_integer

MAX_THREADS = 1 << 14  # those of the largest cluster


def check_thread_count(count: int, what: str) -> None:
    if count > MAX_THREADS:
        raise LayoutError(f"{what} has {count} threads, more than the limit of {MAX_THREADS}.")


@lru_cache(maxsize=1024)
def _remembered(regroup: Callable[..., Layout], layout: Layout, *args: Hashable) -> Layout:
    return regroup(layout, *args)


def regrouped(tensor: Tensor | LayoutBase, regroup: Callable[..., Layout], *args: Hashable) -> Tensor:
    """A tensor or layout as a tensor whose plain layout is now `regroup(layout, *args)`."""

    def change(layout: Layout) -> Layout:
        # Symbols are equal by name, whatever has been declared of them, so results that hold any are not reused.
        return _remembered(regroup, layout, *args) if layout._static else regroup(layout, *args)

    return lifted(change, as_tensor(tensor))


def static_layout(given: object, what: str) -> Layout:
    """A plain layout of constants, from one or from a shape."""
    if isinstance(given, Shaped | str) and not isinstance(given, Layout):
        raise LayoutTypeError(f"{what} must be a plain layout or a shape, not {given!r}.")
    layout = given if isinstance(given, Layout) else from_unknown(given)
    if not layout._static:
        raise LayoutError(f"{what} must be made of constant integers, but is {layout}.")
    return layout


def numbering(given: object, what: str) -> Layout:
    """A layout that gives each number below its size exactly once, from one or from a shape."""
    layout = static_layout(given, what)
    if right_inverse(layout).size() != layout.size():
        raise LayoutError(f"{what} must give each of 0..{layout.size() - 1} exactly once, which {layout} does not.")
    return layout


def checked_thread(thread: Int, threads: Sequence[int]) -> Int:
    """A run-time thread index as it is; a constant one if it is among `threads`."""
    index: Int = as_integer(thread, "a thread")
    if isinstance(index, int) and index not in threads:
        listed = f"0..{threads[-1]}" if len(threads) == threads[-1] + 1 else ", ".join(map(str, threads))
        raise LayoutError(f"Thread {index} takes no part: the threads are {listed}.")
    return index
