"""Works out from an MmaCore with the direct mainloop how the threads share its tile."""

from __future__ import annotations

from math import prod

from emit import dtypes
from emit.dtypes import DType
from emit.kernels.gemm.core_choices import CoreChoices
from emit.kernels.gemm.direct.kernel import Dealing
from emit.ops import VECTOR_BYTES

VECTOR = VECTOR_BYTES // dtypes.float32.itemsize
SHALLOW = 128  # the depth up to which a thread has four loads, where they lie along N
LEAST_COLUMNS = 16  # for threads to lie along them
MOST_ROWS = 4
MOST_THREADS = 512


def values_for(rows: int, major: str, is_deep: bool) -> tuple[int, int]:
    """A thread's share of the matrix along N and K: four loads, or eight. Its columns share its loads of vectors."""
    if major == "MN":
        return VECTOR, 8 if is_deep else 4
    columns = rows + (rows == 3)
    return columns, 4 // columns * VECTOR


def is_swapped(core: CoreChoices) -> bool:
    """Whether the vectors are the columns of B, and not the rows of A."""
    return core.tile[1] < core.tile[0]


def derive(core: CoreChoices, dtype: DType, major: str) -> Dealing:
    """`major` is the matrix's contiguous mode, along which the threads lie if the tile lets them."""
    if dtype != dtypes.float32 or core.complex:
        raise ValueError(f"the direct mainloop is for real float32, not {core.complex or dtype}")
    if core.warp or core.shape not in (None, (1, 1, 1)) or core.accumulator not in (None, dtype.name):
        raise ValueError(f"the direct mainloop takes no warp tile, and sums {dtype} by FMA in that type, unlike {core}")
    if core.operator != "multiply_add":
        raise ValueError(f"only integers can saturate, not {dtype}")
    rows, columns = sorted(core.tile[:2])
    if rows > MOST_ROWS:
        raise ValueError(f"the direct mainloop's tile has at most {MOST_ROWS} rows or columns, unlike {core.tile}")
    for each in (major, "K"):
        values = values_for(rows, each, core.tile[2] > SHALLOW)
        dealing = Dealing(rows, (columns // values[0], core.tile[2] // values[1]), values, each)
        if dealing.tile == (rows, columns, core.tile[2]) and prod(dealing.threads) in range(32, MOST_THREADS + 1, 32):
            return dealing
    raise ValueError(
        f"each thread takes {values[0]}x{values[1]} of the tile's {columns}x{core.tile[2]} elements of the matrix, "
        f"which must make whole warps and at most {MOST_THREADS} threads"
    )


def explain(core: CoreChoices, dtype: DType, a: str, b: str, arch: str, math: str | None) -> str:
    name, is_k_major = ("A", a == "row") if is_swapped(core) else ("B", b == "column")
    dealing = derive(core, dtype, "K" if is_k_major else "MN")
    return (
        f"{core}\n{'x'.join(map(str, dealing.threads))} threads load {'x'.join(map(str, dealing.values))} elements "
        f"of {name} each, in vectors along {dealing.major}, and multiply them in registers by FMA"
        + f"; with under {LEAST_COLUMNS} results for each vector, they lie along K"
        * (dealing.major == "MN")
    )
