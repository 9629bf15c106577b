"""An MMA atom repeated over threads and values, and each thread's share of its operands."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import lcm
from typing import overload

from pycute.algebra import complement, composition
from pycute.atoms import MmaAtom, mma_atom
from pycute.atoms.element_types import host_zeros
from pycute.atoms.records import operand_modes
from pycute.atoms.tensor_memory import tmem_layout
from pycute.errors import LayoutError
from pycute.int_tuple import Shaped, rank, size
from pycute.integers.expr import Int
from pycute.inverses import right_inverse
from pycute.layout import Layout, LayoutBase, flat_modes, make_layout
from pycute.notebook import Pictured
from pycute.tensor import Tensor, TensorLike, as_tensor, make_tensor
from pycute.tiled.checks import check_thread_count, checked_thread, numbering, regrouped, static_layout
from pycute.tiling import logical_divide, tiled_product, zipped_divide
from pycute.typing import IntTuple, IntTupleLike, Tiler

Permutation = int | Layout | None
ONCE = Layout(1, 0)


def _three_modes(given: Tiler, what: str) -> tuple[Tiler, ...]:
    modes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(modes) > 3:
        raise LayoutError(f"A TiledMMA's {what} has a mode for each of M, N and K, but {given} has {len(modes)}.")
    return modes + (None,) * (3 - len(modes))


def _permutation_mode(mode: Tiler) -> Permutation:
    if mode is None:
        return None
    layout = numbering(mode, "A TiledMMA's permutation")
    return int(size(layout)) if layout == Layout(size(layout)) else layout


@dataclass(frozen=True, init=False, repr=False)
class TiledMMA(Pictured):
    """An MMA atom repeated over threads.

    `atom_layout` numbers the repeats along (M, N, K). `permutation` has an entry for each of M, N and K: None,
    an integer that widens the tile by giving each thread more values, or a layout that also reorders them.

    >>> mma = TiledMMA("SM80_16x8x16_F32F16F16F32_TN", (2, 2, 1))
    >>> mma.threads, mma.tile_shape
    (128, (32, 16, 16))
    >>> mma.get_slice(5).partition_C(Layout((64, 32))).shape
    ((2, 2), 2, 2)
    """

    atom: MmaAtom
    atom_layout: Layout
    permutation: tuple[Permutation, ...]

    def __init__(
        self, atom: MmaAtom | str, atom_layout: Layout | IntTupleLike = (1, 1, 1), permutation: Tiler = None
    ) -> None:
        repeats = _three_modes(list(numbering(atom_layout, "A TiledMMA's atom layout")), "atom layout")
        object.__setattr__(self, "atom", mma_atom(atom))
        object.__setattr__(
            self, "atom_layout", make_layout(*(ONCE if r is None or size(r) == 1 else r for r in repeats))
        )
        object.__setattr__(self, "permutation", tuple(map(_permutation_mode, _three_modes(permutation, "permutation"))))
        check_thread_count(self.threads, "A TiledMMA")
        # Volta's atoms interleave, several to a warp. No layout numbers threads that split that group unevenly.
        group, reached = complement(self.atom.thr_id).size(), 1
        for extent, _ in sorted(flat_modes(self.atom_layout), key=lambda mode: mode[1]):
            reached *= extent
            if reached % group and group % reached:
                raise LayoutError(
                    f"A warp holds {group} of {self.atom.name}, which the layout {self.atom_layout} splits unevenly."
                )

    @cached_property
    def thr_layout_vmnk(self) -> Layout:
        """(Thread within the atom, repeat along M, N, K) to thread index."""
        return tiled_product(self.atom.thr_id, self.atom_layout)

    @cached_property
    def threads(self) -> int:
        """How many threads take part."""
        return self.atom.threads * int(size(self.atom_layout))

    @cached_property
    def thread_ids(self) -> tuple[int, ...]:
        """The threads that take part: `range(threads)`, unless too few Volta atoms leave lanes idle."""
        return tuple(sorted(map(self.thr_layout_vmnk, range(self.threads))))

    @cached_property
    def _repeats(self) -> tuple[int, ...]:
        return tuple(int(size(mode)) for mode in self.atom_layout)

    @cached_property
    def _tilers(self) -> tuple[int | Layout, ...]:
        modes = zip(self.permutation, self.atom.shape_mnk, self._repeats, strict=True)
        return tuple(extent * repeats if tiler is None else tiler for tiler, extent, repeats in modes)

    @cached_property
    def tile_shape(self) -> tuple[int, int, int]:
        """The (M, N, K) after which the assignment of elements to threads repeats."""
        modes = zip(self._tilers, self.atom.shape_mnk, self._repeats, strict=True)
        m, n, k = (lcm(int(size(tiler)), extent * repeats) for tiler, extent, repeats in modes)
        return m, n, k

    def operand_shape(self, operand: str) -> tuple[int, int]:
        """The tile of "A" (M, K), "B" (N, K) or "C" (M, N)."""
        i, j = operand_modes(operand)
        return self.tile_shape[i], self.tile_shape[j]

    def layout_tv(self, operand: str) -> Layout:
        """(Thread index, value) to the column-major index in the tile of "A", "B" or "C"."""
        operand_modes(operand)
        return _layout_tv(self, operand)

    def fragment_layout(self, operand: str, shape: Layout | IntTupleLike) -> Layout:
        """The registers in which a thread holds its share of an operand of this shape: (values, rest, rest, ...).

        For tcgen05 it is the place of a block's share in tensor memory.

        >>> print(TiledMMA("SM80_16x8x16_F32F16F16F32_TN").fragment_layout("C", (32, 32)))
        ((2,2),2,4):((1,2),4,8)
        """
        return self._holder(operand, self._partition_shape(operand, shape))

    def _partition_shape(self, operand: str, shape: IntTuple | Layout) -> IntTuple:
        whole = static_layout(shape, f"The shape of a fragment of {operand}")
        values, rest = regrouped(Layout(whole.shape), _by_thread, self, operand).layout[1]
        return values.shape, *(mode.shape for mode in rest)

    def _holder(self, operand: str, partition_shape: IntTuple) -> Layout:
        if not {"A": self.atom.a_in_registers or self.atom.a_in_tmem, "B": self.atom.b_in_registers}.get(operand, True):
            raise LayoutError(f"{self.atom.name} reads {operand} from shared memory, so no fragment holds it.")
        compact, values = static_layout(partition_shape, "A fragment's shape"), self.atom.layout_tv(operand)[1].size()
        if len(compact) < 2 or compact[0].size() != values:
            raise LayoutError(f"A partition of {operand} has {values} values in mode 0, unlike {partition_shape}.")
        if self.atom.family == "tcgen05":
            return tmem_layout(self.atom, operand, tuple(int(size(mode)) for mode in compact)[1:])
        return compact

    def _fragment(self, operand: str, partition: Shaped | IntTuple) -> Tensor:
        layout = self._holder(operand, partition.shape if isinstance(partition, Shaped) else partition)
        if self.atom.family == "tcgen05":
            return Tensor(None, layout)
        dtype = {"A": self.atom.a_type, "B": self.atom.b_type, "C": self.atom.c_type}[operand]
        return make_tensor(host_zeros(int(size(layout)), dtype), layout)

    def partition_shape_A(self, shape: IntTupleLike) -> IntTuple:
        """The shape of a thread's share of an (M, K, ...) tensor."""
        return self._partition_shape("A", shape)

    def partition_shape_B(self, shape: IntTupleLike) -> IntTuple:
        """The shape of a thread's share of an (N, K, ...) tensor."""
        return self._partition_shape("B", shape)

    def partition_shape_C(self, shape: IntTupleLike) -> IntTuple:
        """The shape of a thread's share of an (M, N, ...) tensor."""
        return self._partition_shape("C", shape)

    def make_fragment_A(self, partition: Shaped | IntTupleLike) -> Tensor:
        """Zeros on the host for a partition of A, or for its shape; in tensor memory, only their places."""
        return self._fragment("A", partition)

    def make_fragment_B(self, partition: Shaped | IntTupleLike) -> Tensor:
        """Zeros on the host for a partition of B, or for its shape."""
        return self._fragment("B", partition)

    def make_fragment_C(self, partition: Shaped | IntTupleLike) -> Tensor:
        """Zeros on the host for a partition of C, or for its shape; in tensor memory, only their places."""
        return self._fragment("C", partition)

    def get_slice(self, thread: Int) -> ThrMMA:
        """One thread's view. `thread` may be known only at run time."""
        thread = checked_thread(thread, self.thread_ids)
        return ThrMMA(self, tuple(_coordinate(mode, thread) for mode in self.thr_layout_vmnk))

    get_thread_slice = get_slice

    def __repr__(self) -> str:
        return f"TiledMMA({self.atom!r}, {self.atom_layout!r}, {self.permutation!r})"

    def __str__(self) -> str:
        permutation = ",".join("_" if mode is None else str(mode) for mode in self.permutation)
        return "\n".join(
            [
                f"TiledMMA of {self.atom.name}",
                f"  tile         {'x'.join(map(str, self.tile_shape))}",
                f"  threads      {self.threads}, as {self.thr_layout_vmnk}",
                f"  permutation  ({permutation})",
                *(f"  {operand}            {self.layout_tv(operand)}" for operand in "ABC"),
            ]
        )


def make_tiled_mma(
    atom: MmaAtom | str, atom_layout: Layout | IntTupleLike = (1, 1, 1), permutation: Tiler = None
) -> TiledMMA:
    """Repeat an MMA atom over threads: C++'s spelling of `TiledMMA(...)`."""
    return TiledMMA(atom, atom_layout, permutation)


def _coordinate(mode: Layout, thread: Int) -> Int:
    """The index into one mode of a thread layout at which `thread` is found."""
    index: Int = 0
    weight: Int = 1
    for extent, stride in flat_modes(mode):
        if extent > 1:
            index, weight = index + thread // stride % extent * weight, weight * extent
    return index


def _by_thread(layout: Layout, mma: TiledMMA, operand: str, held: Layout | None = None) -> Layout:
    """Regroup (rows, columns, ...) as ((thread in atom, (repeat, repeat)), (value, (rest, rest, ...))).

    `held` stands in for the atom's layout of the operand, for what goes with it, such as its scales.
    """
    i, j = operand_modes(operand)
    if len(layout) < 2:
        raise LayoutError(f"{operand} needs the modes ({'MNK'[i]}, {'MNK'[j]}), but {layout} has only one.")
    permuted = logical_divide(layout, (mma._tilers[i], mma._tilers[j]))
    atoms = zipped_divide(permuted, (mma.atom.shape_mnk[i], mma.atom.shape_mnk[j]))
    values = composition(atoms, (mma.atom.layout_tv(operand) if held is None else held, None))
    return zipped_divide(values, (None, (mma._repeats[i], mma._repeats[j])))


@lru_cache(maxsize=256)
def _layout_tv(mma: TiledMMA, operand: str) -> Layout:
    (in_atom, repeats), values = _by_thread(Layout(mma.operand_shape(operand)), mma, operand)
    # Threads that differ only along the third mode hold the same elements, and idle lanes mirror working ones.
    along = dict(zip(operand_modes(operand), repeats, strict=True))
    by_vmnk = make_layout(in_atom, *(along.get(k, Layout(mma._repeats[k], 0)) for k in range(3)))
    idle = complement(mma.thr_layout_vmnk)
    to_vmnk = right_inverse(make_layout(mma.thr_layout_vmnk, idle))
    return make_layout(composition(make_layout(by_vmnk, Layout(size(idle), 0)), to_vmnk), values)


@dataclass(frozen=True, eq=False)
class ThrMMA:
    """One thread of a TiledMMA. Each partition has the modes (values of one atom, rest, rest, ...)."""

    mma: TiledMMA
    vmnk: tuple[Int, ...]

    @overload
    def partition(self, operand: str, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition(self, operand: str, tensor: LayoutBase) -> Tensor: ...
    def partition(self, operand: str, tensor: Tensor | LayoutBase) -> Tensor:
        """This thread's elements of `tensor`, taken as operand "A", "B" or "C"."""
        operand_modes(operand)
        return self._share(operand, tensor, None)

    def _share(self, operand: str, tensor: Tensor | LayoutBase, held: Layout | None) -> Tensor:
        i, j = operand_modes(operand)
        thread = self.vmnk[0], (self.vmnk[1 + i], self.vmnk[1 + j])
        share: Tensor = regrouped(tensor, _by_thread, self.mma, operand, held)[thread, (None, (None,) * rank(tensor))]
        return share

    def _scales(self, operand: str, tensor: Tensor | LayoutBase, held: Layout | None) -> Tensor:
        if held is None:
            raise LayoutError(f"{self.mma.atom.name} keeps no scales in registers.")
        return self._share(operand, tensor, held)

    @overload
    def partition_SFA(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_SFA(self, tensor: LayoutBase) -> Tensor: ...
    def partition_SFA(self, tensor: Tensor | LayoutBase) -> Tensor:
        """The scales that this thread supplies, from an (M, K, ...) tensor that gives each element's."""
        return self._scales("A", tensor, self.mma.atom.sfa_layout)

    @overload
    def partition_SFB(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_SFB(self, tensor: LayoutBase) -> Tensor: ...
    def partition_SFB(self, tensor: Tensor | LayoutBase) -> Tensor:
        """The scales that this thread supplies, from an (N, K, ...) tensor that gives each element's."""
        return self._scales("B", tensor, self.mma.atom.sfb_layout)

    @overload
    def partition_A(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_A(self, tensor: LayoutBase) -> Tensor: ...
    def partition_A(self, tensor: Tensor | LayoutBase) -> Tensor:
        """This thread's elements of an (M, K, ...) tensor."""
        return self.partition("A", tensor)

    @overload
    def partition_B(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_B(self, tensor: LayoutBase) -> Tensor: ...
    def partition_B(self, tensor: Tensor | LayoutBase) -> Tensor:
        """This thread's elements of an (N, K, ...) tensor."""
        return self.partition("B", tensor)

    @overload
    def partition_C(self, tensor: TensorLike) -> TensorLike: ...
    @overload
    def partition_C(self, tensor: LayoutBase) -> Tensor: ...
    def partition_C(self, tensor: Tensor | LayoutBase) -> Tensor:
        """This thread's elements of an (M, N, ...) tensor."""
        return self.partition("C", tensor)

    def partition_fragment_A(self, tensor: Tensor | LayoutBase) -> Tensor:
        """Zeros on the host, shaped like `partition_A(tensor)`."""
        return self.make_fragment_A(self.mma.partition_shape_A(as_tensor(tensor).shape))

    def partition_fragment_B(self, tensor: Tensor | LayoutBase) -> Tensor:
        """Zeros on the host, shaped like `partition_B(tensor)`."""
        return self.make_fragment_B(self.mma.partition_shape_B(as_tensor(tensor).shape))

    def partition_fragment_C(self, tensor: Tensor | LayoutBase) -> Tensor:
        """Zeros on the host, shaped like `partition_C(tensor)`."""
        return self.make_fragment_C(self.mma.partition_shape_C(as_tensor(tensor).shape))

    def make_fragment_A(self, partition: Shaped | IntTupleLike) -> Tensor:
        """The same as the TiledMMA's."""
        return self.mma.make_fragment_A(partition)

    def make_fragment_B(self, partition: Shaped | IntTupleLike) -> Tensor:
        """The same as the TiledMMA's."""
        return self.mma.make_fragment_B(partition)

    def make_fragment_C(self, partition: Shaped | IntTupleLike) -> Tensor:
        """The same as the TiledMMA's."""
        return self.mma.make_fragment_C(partition)
