"""A copy atom repeated over threads and values, and each thread's share of the source and the destination."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import overload

from pycute.algebra import coalesce, composition, filter
from pycute.atoms import CopyAtom, copy_atom
from pycute.atoms.records import check_side
from pycute.errors import LayoutError, LayoutTypeError, described
from pycute.int_tuple import rank, size
from pycute.integers.expr import Int
from pycute.inverses import left_inverse, right_inverse
from pycute.layout import Layout, LayoutBase, cosize, flat_modes, make_layout
from pycute.notebook import Pictured
from pycute.tensor import Tensor, TensorLike, all_modes
from pycute.tiled.checks import check_thread_count, checked_thread, numbering, regrouped, static_layout
from pycute.tiled.mma import TiledMMA
from pycute.tiling import logical_divide, raked_product, zipped_divide
from pycute.typing import IntTupleLike, Tiler


@dataclass(frozen=True, init=False, repr=False)
class TiledCopy(Pictured):
    """A copy atom repeated over a tile. The `make_tiled_copy` functions build the usual ones.

    `ref_layout_tv` maps (thread, value) to a column-major index in the tile, on the atom's reference side (the
    registers, for ldmatrix and stmatrix). `tiler` cuts that tile from a tensor: an integer or a layout a mode.
    """

    atom: CopyAtom
    ref_layout_tv: Layout
    tiler: tuple[int | Layout, ...]
    # Whether values are numbered as an MMA's fragments are, which its permutation may put out of position.
    follows_mma: bool

    def __init__(self, atom: CopyAtom, ref_layout_tv: Layout, tiler: Tiler, follows_mma: bool = False) -> None:
        atom, layout = copy_atom(atom), static_layout(ref_layout_tv, "A TiledCopy's thread-value layout")
        modes = tuple(tiler) if isinstance(tiler, tuple | list) else (tiler,)
        tiles = [static_layout(mode, "A TiledCopy's tiler") for mode in modes]
        object.__setattr__(self, "atom", atom)
        object.__setattr__(self, "ref_layout_tv", layout)
        object.__setattr__(self, "tiler", tuple(int(size(t)) if t == Layout(size(t)) else t for t in tiles))
        object.__setattr__(self, "follows_mma", follows_mma)
        if len(layout) != 2 or cosize(layout) > prod(self.tile_shape):
            raise LayoutError(f"{layout} does not map (thread, value) into a tile of shape {self.tile_shape}.")
        check_thread_count(self.threads, "A TiledCopy")
        if self.threads % atom.threads:
            raise LayoutError(f"{atom.name} takes threads {atom.threads} at a time, but there are {self.threads}.")
        if self.values % self._atom_values:
            cure = "Widen the TiledMMA's tile with its permutation" if follows_mma else "Give each thread more values"
            raise LayoutError(
                f"{atom.name} moves {self._atom_values} {atom.bits}-bit values a thread, but each thread has "
                f"{self.values} in a tile of shape {self.tile_shape}. {cure}, or take a narrower atom."
            )

    @cached_property
    def threads(self) -> int:
        """How many threads take part."""
        return int(size(self.ref_layout_tv[0]))

    @cached_property
    def values(self) -> int:
        """How many elements of a tile each thread holds on the reference side."""
        return int(size(self.ref_layout_tv[1]))

    @cached_property
    def tile_shape(self) -> tuple[int, ...]:
        """The extent of the tile along each mode."""
        return tuple(int(size(mode)) for mode in self.tiler)

    @cached_property
    def _atom_values(self) -> int:
        return int(size(self.atom.in_elements(self.atom.ref_layout)[1]))

    def layout_tv(self, side: str) -> Layout:
        """(Thread, (value in one atom, repeat)) to the column-major index in the tile of side "S" or "D"."""
        check_side(side)
        return _layout_tv(self, side)

    def get_slice(self, thread: Int) -> ThrCopy:
        """One thread's view. `thread` may be known only at run time."""
        return ThrCopy(self, checked_thread(thread, range(self.threads)))

    get_thread_slice = get_slice

    def __repr__(self) -> str:
        flag = ", follows_mma=True" if self.follows_mma else ""
        return f"TiledCopy({self.atom!r}, {self.ref_layout_tv!r}, {self.tiler!r}{flag})"

    def __str__(self) -> str:
        return (
            f"TiledCopy of {self.atom.name} on {self.atom.bits}-bit elements\n"
            f"  tile         ({','.join(map(str, self.tiler))})\n"
            f"  threads      {self.threads}\n"
            f"  source       {self.layout_tv('S')}\n"
            f"  destination  {self.layout_tv('D')}"
        )


@lru_cache(maxsize=256)
def _layout_tv(copy: TiledCopy, side: str) -> Layout:
    atom = copy.atom
    to_reference = composition(right_inverse(atom.in_elements(atom.ref_layout)), atom.layout_tv(side))
    one_atom, (more_threads, more_values) = zipped_divide(copy.ref_layout_tv, (atom.threads, copy._atom_values))
    threads, values = composition(one_atom, to_reference)
    return make_layout(
        coalesce(make_layout(threads, more_threads)), make_layout(coalesce(values), coalesce(more_values))
    )


def _by_thread(layout: Layout, copy: TiledCopy, side: str) -> Layout:
    """Regroup a tensor's modes as ((thread, value), (rest, rest, ...))."""
    if len(layout) < len(copy.tiler):
        raise LayoutError(f"{layout} has too few modes for a TiledCopy whose tile has shape {copy.tile_shape}.")
    return composition(zipped_divide(layout, copy.tiler), (copy.layout_tv(side), None))


def _steps_between_fragments(copy: TiledCopy, run: int) -> list[tuple[int, int, int]]:
    """How a thread's successive runs of `run` values move through the tile, as (count, mode, distance) leaves."""
    if run % copy.values == 0:
        return []
    if copy.values % run:
        raise LayoutError(f"A fragment with {run} values in mode 0 cannot be regrouped in the copy's {copy.values}.")
    runs = logical_divide(copy.ref_layout_tv[1], run)[1]
    # A gap after each mode keeps the composition from joining a step along one to a step along the next.
    units = [prod(2 * extent for extent in copy.tile_shape[:k]) for k in range(len(copy.tile_shape))]
    spread = coalesce(composition(Layout(copy.tile_shape, tuple(units)), runs))
    steps = []
    for count, distance in flat_modes(spread):
        mode = sum(unit <= distance for unit in units) - 1
        if mode < 0 or distance % units[mode]:
            raise LayoutError(f"The values {copy.ref_layout_tv[1]} do not follow the modes of {copy.tile_shape}.")
        steps.append((count, mode, distance))
    return steps


def _retiled(layout: Layout, copy: TiledCopy) -> Layout:
    """Regroup a fragment (values, rest, rest, ...) as ((value in one atom, repeat), (1, rest, rest, ...))."""
    if len(layout) <= len(copy.tiler):
        raise LayoutError(f"A fragment needs a mode of values and {len(copy.tiler)} more, but {layout} has fewer.")
    sizes = [size(layout[k]) for k in range(1 + len(copy.tiler))]
    run = int(sizes[0])
    steps = _steps_between_fragments(copy, run)
    tile = (run, *(prod(count for count, mode, _ in steps if mode == k) for k in range(len(copy.tiler))))
    if any(have % need != 0 for have, need in zip(sizes, tile, strict=True)):
        raise LayoutError(f"The fragment {layout} is not a whole number of the copy's tiles, each {tile} of it.")
    # The fragment lists each mode's runs in turn: in the MMA's order of values, or else by position.
    strides, reached = {}, run
    for k in sorted(range(len(steps)), key=lambda k: steps[k][1 : 2 if copy.follows_mma else 3]):
        strides[k], reached = reached, reached * steps[k][0]
    order = Layout((run, *(count for count, _, _ in steps)), (1, *(strides[k] for k in range(len(steps)))))
    return composition(zipped_divide(layout, tile), (zipped_divide(order, copy._atom_values), None))


@dataclass(frozen=True, eq=False)
class ThrCopy:
    """One thread of a TiledCopy. Each result has the modes ((value in one atom, repeat), rest, rest, ...)."""

    copy: TiledCopy
    thread: Int

    @overload
    def partition(self, side: str, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition(self, side: str, tensor: LayoutBase) -> Tensor: ...
    def partition(self, side: str, tensor: Tensor | LayoutBase) -> Tensor:
        """This thread's elements of `tensor`, taken as the source "S" or the destination "D"."""
        check_side(side)
        share: Tensor = regrouped(tensor, _by_thread, self.copy, side)[(self.thread, None), all_modes(tensor)]
        return share

    @overload
    def partition_S(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_S(self, tensor: LayoutBase) -> Tensor: ...
    def partition_S(self, tensor: Tensor | LayoutBase) -> Tensor:
        """The elements that this thread reads."""
        return self.partition("S", tensor)

    @overload
    def partition_D(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_D(self, tensor: LayoutBase) -> Tensor: ...
    def partition_D(self, tensor: Tensor | LayoutBase) -> Tensor:
        """The elements that this thread writes."""
        return self.partition("D", tensor)

    @overload
    def retile_S(self, fragment: TensorLike) -> TensorLike: ...
    @overload
    def retile_S(self, fragment: LayoutBase) -> Tensor: ...
    def retile_S(self, fragment: Tensor | LayoutBase) -> Tensor:
        """The registers of an MMA's fragment, regrouped to line up with this copy's partition of the other side."""
        retiled: Tensor = regrouped(fragment, _retiled, self.copy)[None, (0, *[None] * (rank(fragment) - 1))]
        return retiled

    retile_D = retile_S


def make_tiled_copy(
    atom: CopyAtom, thr_layout: Layout | IntTupleLike, val_layout: Layout | IntTupleLike = 1
) -> TiledCopy:
    """A copy whose threads are arranged as `thr_layout`, each with a block of values arranged as `val_layout`.

    >>> copy = make_tiled_copy(copy_atom("UniversalCopy<uint128_t>", 16), Layout((16, 8), (8, 1)), (1, 8))
    >>> copy.tile_shape, copy.get_slice(9).partition_S(Layout((16, 64), (64, 1))).offsets().tolist()
    ((16, 64), [72, 73, 74, 75, 76, 77, 78, 79])
    """
    tiler, layout_tv = make_layout_tv(thr_layout, val_layout)
    return TiledCopy(atom, layout_tv, tiler)


def make_layout_tv(
    thr_layout: Layout | IntTupleLike, val_layout: Layout | IntTupleLike
) -> tuple[tuple[int, ...], Layout]:
    """The tile that these threads cover, each with this block of values, and (thread, value) to an index into it.

    >>> print(*make_layout_tv(Layout((4, 32), (32, 1)), Layout((4, 8), (8, 1))))
    (16, 256) ((32,4),(8,4)):((128,4),(16,1))
    """
    threads, values = numbering(thr_layout, "A thread layout"), numbering(val_layout, "A value layout")
    by_position = raked_product(threads, values)
    layout_tv = composition(right_inverse(by_position), Layout((size(threads), size(values))))
    return tuple(int(size(mode)) for mode in by_position), layout_tv


def _operand_copy(atom: CopyAtom, mma: TiledMMA, operand: str) -> TiledCopy:
    if not isinstance(mma, TiledMMA):
        raise LayoutTypeError(f"make_tiled_copy_{operand} needs an atom and then a TiledMMA, but got {described(mma)}.")
    return TiledCopy(atom, mma.layout_tv(operand), mma.operand_shape(operand), follows_mma=True)


def make_tiled_copy_A(atom: CopyAtom, mma: TiledMMA) -> TiledCopy:
    """A copy whose registers are those of the MMA's A."""
    return _operand_copy(atom, mma, "A")


def make_tiled_copy_B(atom: CopyAtom, mma: TiledMMA) -> TiledCopy:
    """A copy whose registers are those of the MMA's B."""
    return _operand_copy(atom, mma, "B")


def make_tiled_copy_C(atom: CopyAtom, mma: TiledMMA) -> TiledCopy:
    """A copy whose registers are the MMA's accumulators."""
    return _operand_copy(atom, mma, "C")


def make_tiled_copy_C_atom(atom: CopyAtom, mma: TiledMMA) -> TiledCopy:
    """The smallest copy of the MMA's accumulators, one atom a thread, for epilogues that store piece by piece."""
    whole = make_tiled_copy_C(atom, mma)
    first = composition(whole.ref_layout_tv, Layout((whole.threads, whole._atom_values)))
    tiler = tuple(filter(composition(Layout(whole.tile_shape, axis), first)) for axis in ((1, 0), (0, 1)))
    in_tile = left_inverse(composition(Layout(whole.tile_shape), tiler))
    return TiledCopy(atom, composition(in_tile, first), tiler, follows_mma=True)


def _side_copy(atom: CopyAtom, copy: TiledCopy, side: str) -> TiledCopy:
    if not isinstance(copy, TiledCopy):
        raise LayoutTypeError(f"make_tiled_copy_{side} needs an atom and then a TiledCopy, but got {described(copy)}.")
    return TiledCopy(atom, copy.layout_tv(side), copy.tiler, copy.follows_mma)


def make_tiled_copy_S(atom: CopyAtom, copy: TiledCopy) -> TiledCopy:
    """A copy with another atom, whose threads hold what those of `copy` read."""
    return _side_copy(atom, copy, "S")


def make_tiled_copy_D(atom: CopyAtom, copy: TiledCopy) -> TiledCopy:
    """A copy with another atom, whose threads hold what those of `copy` write."""
    return _side_copy(atom, copy, "D")
