"""What is known of one instruction: its types, and which thread holds which element."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pycute.casting import upcast
from pycute.errors import LayoutError
from pycute.layout import Layout
from pycute.notebook import Pictured

Major = Literal["K", "MN"]

# The modes of (M, N, K) that index each operand.
OPERAND_MODES = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}


def operand_modes(operand: str) -> tuple[int, int]:
    """The two of M, N and K, as 0, 1 and 2, that index an MMA's operand."""
    if not isinstance(operand, str) or operand not in OPERAND_MODES:
        raise LayoutError(f"An MMA's operand is 'A', 'B' or 'C', not {operand!r}.")
    return OPERAND_MODES[operand]


def check_side(side: str) -> None:
    """Refuse anything but the name of a copy's source or destination."""
    if side not in ("S", "D"):
        raise LayoutError(f"A copy's side is 'S' (source) or 'D' (destination), not {side!r}.")


@dataclass(frozen=True, repr=False)
class MmaAtom(Pictured):
    """One multiply-add instruction, D = A * B + C.

    `thr_id` maps a logical thread to a thread index. The other layouts map (logical thread, value) to a
    column-major index into A (M, K), B (N, K) and C (M, N); an operand in shared memory has thread stride 0.
    """

    name: str
    family: Literal["fma", "dot", "mma", "wgmma"]
    arch: int
    shape_mnk: tuple[int, int, int]
    d_type: str
    a_type: str
    b_type: str
    c_type: str
    thr_id: Layout
    a_layout: Layout
    b_layout: Layout
    c_layout: Layout
    # Volta's four forms differ in these. wgmma's layouts serve either majorness, which its descriptors choose.
    a_major: Major = "K"
    b_major: Major = "K"
    a_in_registers: bool = True
    b_in_registers: bool = True
    saturate: bool = False
    # What stands for multiplication between 1-bit values.
    bit_operation: Literal["xor", "and"] | None = None
    # What the bytes of A and B mean, where `a_type` and `b_type` only name their container.
    formats: tuple[str, str] | None = None

    @property
    def threads(self) -> int:
        """How many threads run the instruction together."""
        return int(self.thr_id.size())

    def layout_tv(self, operand: str) -> Layout:
        """The (logical thread, value) layout of operand "A", "B" or "C"."""
        operand_modes(operand)
        return {"A": self.a_layout, "B": self.b_layout, "C": self.c_layout}[operand]

    def runs_on(self, arch: int) -> bool:
        """Whether a GPU of this architecture (80 for sm_80) has the instruction."""
        if self.family == "wgmma" or self.formats:  # Later generations dropped these.
            return arch // 10 == self.arch // 10
        return arch >= self.arch

    def summary(self) -> str:
        """One line for a list of atoms."""
        a, b = self.formats or (self.a_type, self.b_type)
        shape = "x".join(map(str, self.shape_mnk))
        return f"{self.name:<52} {shape:<10} {self.threads:>3} threads  {self.d_type} += {a} * {b}"

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"mma_atom({self.name!r})"

    def __str__(self) -> str:
        m, n, k = self.shape_mnk
        shared = " in shared memory"
        return (
            f"{self.name}\n"
            f"  shape    {m}x{n}x{k}\n"
            f"  threads  {self.thr_id}\n"
            f"  A        {self.a_layout}  {self.a_type}{'' if self.a_in_registers else shared}\n"
            f"  B        {self.b_layout}  {self.b_type}{'' if self.b_in_registers else shared}\n"
            f"  C        {self.c_layout}  {self.c_type}"
        )


@dataclass(frozen=True, repr=False)
class CopyAtom(Pictured):
    """One copy instruction, applied to elements `bits` wide.

    `src_layout`, `dst_layout` and `ref_layout` map (logical thread, bit) to a bit, whatever `bits` is;
    `layout_tv` gives them in elements. The reference is the side by which a TiledCopy numbers its values.
    """

    name: str
    family: Literal["universal", "cp_async", "ldmatrix", "stmatrix"]
    arch: int
    thr_id: Layout
    src_layout: Layout
    dst_layout: Layout
    ref_layout: Layout
    # The bytes at each address that a thread supplies: a vector, or one row of a matrix.
    nbytes: int
    bits: int | None = None
    # ldmatrix and stmatrix: how many groups of 8 lanes supply a row's address, and the width of the
    # units that move whole when transposed.
    matrices: int = 0
    transposed: bool = False
    unit_bits: int | None = None
    # cp.async: "always" goes through L1 and "global" around it; `zero_fill` zeroes what is masked off.
    cache: Literal["always", "global"] | None = None
    zero_fill: bool = False

    @property
    def threads(self) -> int:
        """How many threads run the instruction together."""
        return int(self.thr_id.size())

    def layout_tv(self, side: str) -> Layout:
        """The (logical thread, value) layout of the source "S" or the destination "D", in elements."""
        check_side(side)
        return self.in_elements(self.src_layout if side == "S" else self.dst_layout)

    def in_elements(self, bit_layout: Layout) -> Layout:
        """One of this atom's layouts, counted in elements instead of bits."""
        if self.bits is None:
            raise LayoutError(f"{self.name} needs an element width here: write copy_atom({self.name!r}, bits=16), say.")
        return upcast(bit_layout, self.bits)

    def runs_on(self, arch: int) -> bool:
        """Whether a GPU of this architecture (80 for sm_80) has the instruction."""
        return arch >= self.arch

    def summary(self) -> str:
        """One line for a list of atoms."""
        moved = self.ref_layout[1].size() // 8
        return f"{self.name:<52} {self.family:<10} {self.threads:>3} threads  {moved} bytes each"

    def __hash__(self) -> int:
        return hash((self.name, self.bits))

    def __repr__(self) -> str:
        return f"copy_atom({self.name!r})" if self.bits is None else f"copy_atom({self.name!r}, {self.bits})"

    def __str__(self) -> str:
        if self.bits is None:
            unit, source, destination = "bits", self.src_layout, self.dst_layout
        else:
            unit, source, destination = f"{self.bits}-bit elements", self.layout_tv("S"), self.layout_tv("D")
        return (
            f"{self.name}, in {unit}\n"
            f"  threads      {self.thr_id}\n"
            f"  source       {source}\n"
            f"  destination  {destination}"
        )
