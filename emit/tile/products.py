"""Which instruction works out each product, and how the warps share it."""

from __future__ import annotations

import functools
from math import gcd, prod

from emit import dtypes
from emit.dtypes import DType
from emit.parts.roles import WARPGROUP, Roles
from emit.target import Target
from emit.tile.design import Design, Family, Multiplier
from emit.tile.distribution import WHOLE, Digit, Distribution, digits_of, primes, split, twos
from emit.tile.graph import Load, Product, Step, walk
from pycute import MmaAtom, TiledMMA, mma_atom, round_up, wgmma_atom

WGMMA_ROWS, WGMMA_COLUMNS = 64, 256
DEPTH_BYTES = 32  # of each row, that one instruction of the tensor cores sums over
WGMMA_REGISTERS = 32  # that ptxas wants beside the sums of one
FMA_VECTOR = 4

_SPELLINGS = {
    dtypes.float16: "F16",
    dtypes.bfloat16: "BF16",
    dtypes.float32: "TF32",
    dtypes.float64: "F64",
    dtypes.int8: "S8",
    dtypes.uint8: "U8",
    dtypes.float8_e4m3fn: "E4M3",
    dtypes.float8_e5m2: "E5M2",
}


def swap_operands(body: list[Step], design: Design) -> None:
    """wgmma takes only its left operand from registers, and 64 rows of it. So B.T @ A.T may suit it better than A @ B.

    Products hand their sums to each other in registers, so all of them are swapped or none.
    """
    loaded = {step.out for step in walk(body) if isinstance(step, Load) and not step.result.mutable}
    steps = [step for step in walk(body) if isinstance(step, Product)]
    if not design.hopper or any(family(step, design) == "fma" for step in steps):
        return
    possible = all(x.operands[0].cell in loaded and x.result.shape[1] % WGMMA_ROWS == 0 for x in steps)
    better = any(x.operands[1].cell not in loaded or x.result.shape[0] % WGMMA_ROWS for x in steps)
    for step in steps if possible and better and all(x.result.dtype.itemsize == 4 for x in steps) else ():
        step.swapped, step.inputs = True, step.inputs[::-1]


def why_not_tensor_cores(step: Product, target: Target) -> str | None:
    a, b = (x.cell for x in step.operands)
    if target.sm < 80:
        return "they are used only from sm_80 on"
    if a.dtype not in _SPELLINGS:
        return f"they take no {a.dtype}"
    if a.dtype == dtypes.float32 and not (a.tf32 and b.tf32):
        return "an operand is float32: convert both to a 16-bit float, or to emit.tfloat32"
    return None


def family(step: Product, design: Design) -> Family:
    a, target = step.operands[0].cell, design.target
    if why_not_tensor_cores(step, target):
        return "fma"
    # With half of its rows empty, wgmma is no quicker than mma.sync.
    tall = step.result.shape[step.axes[0]] > WGMMA_ROWS // 2
    if design.tcgen05 and a.dtype.kind in "iu" and not target.supports("sm_100a or sm_110a"):
        return "mma"
    return "wgmma" if design.hopper and tall and a.dtype != dtypes.float64 else "mma"


def multiples(kind: Family, dtype: DType) -> tuple[int, int, int]:
    """What M, N and K must be padded to multiples of."""
    if kind == "fma":
        return 1, 1, FMA_VECTOR
    depth = DEPTH_BYTES // dtype.itemsize
    if kind == "wgmma":
        return WGMMA_ROWS, 16 if dtype.itemsize == 1 else 8, depth
    return 8 if dtype == dtypes.float64 else 16, 8, depth


def summed(step: Product, kind: Family) -> int:
    """How far along K the instructions go. The operands are padded further if that axis is another product's M."""
    cell, axes = step.operands[0]
    return int(round_up(cell.shape[axes[1] or 0], multiples(kind, cell.dtype)[2]))


def widest_wgmma(registers: int) -> int:
    """How many columns one instruction may have, in a kernel whose threads start with this many registers.

    ptxas refuses a wgmma that does not fit those, however many more the producer then hands over.
    """
    return min(WGMMA_COLUMNS, 2 * (registers - WGMMA_REGISTERS))


def multiplier(step: Product, kind: Family, threads: int, by_rows: bool, column_vectors: bool) -> Multiplier:
    """`by_rows` keeps each row of the sums within a warp if it can. `column_vectors` says that B lies along N."""
    (m, n), (a, b) = (step.result.extent[axis] for axis in step.axes), step.operands
    shape = m, n, a.cell.extent[a.axes[1] or 0]
    if kind == "fma":
        return _by_threads(shape, threads, FMA_VECTOR if column_vectors else 1)
    least_m, least_n, _ = multiples(kind, a.cell.dtype)
    if kind == "wgmma":
        down = gcd(threads // WARPGROUP, m // least_m)
        across = gcd(threads // WARPGROUP // down, n // least_n)
        widths = range(least_n, widest_wgmma(Roles(threads // WARPGROUP, producers=1).registers) + 1, least_n)
        if n // across > WGMMA_COLUMNS:
            across = 1
        width = max(w for w in widths if n // across % w == 0)
        return _on_tensor_cores(kind, _warpgroup_atom(width, a.cell.dtype, b.cell.dtype), down, across, shape, threads)
    down = across = 1
    for _ in primes(twos(threads // 32)):
        rows_left, columns_left = m // down % (2 * least_m) == 0, n // across % (2 * least_n) == 0
        if rows_left and (by_rows or m // down >= n // across or not columns_left):
            down *= 2
        elif columns_left:
            across *= 2
    return _on_tensor_cores(kind, _warp_atom(a.cell.dtype, b.cell.dtype), down, across, shape, threads)


def _warpgroup_atom(width: int, a: DType, b: DType) -> MmaAtom:
    a_type, b_type = ("tfloat32" if dtype == dtypes.float32 else dtype.name for dtype in (a, b))
    return wgmma_atom(width, a_type, b_type)


def _warp_atom(a: DType, b: DType) -> MmaAtom:
    rows, columns, depth = multiples("mma", a)
    total = "F64" if a == dtypes.float64 else "F32" if a in dtypes.FLOATS else "S32"
    generation = 89 if a in dtypes.FLOAT8S else 80
    return mma_atom(f"SM{generation}_{rows}x{columns}x{depth}_{total}{_SPELLINGS[a]}{_SPELLINGS[b]}{total}_TN")


@functools.lru_cache(maxsize=256)
def _on_tensor_cores(
    kind: Family, atom: MmaAtom, down: int, across: int, shape: tuple[int, int, int], threads: int
) -> Multiplier:
    """Each operand's threads are the TiledMMA's. Its values start with one instruction's, and then go along rows."""
    mma, (m, n, k), (rows, _, depth) = TiledMMA(atom, (down, across, 1)), shape, atom.shape_mnk
    idle = tuple(split(threads // mma.threads))
    register = max(1, 4 * depth // DEPTH_BYTES)  # elements

    def held(by: TiledMMA, operand: str, extent: tuple[int, int], order: list[tuple[int, int]]) -> Distribution:
        digits = digits_of(by.layout_tv(operand)[0], by.operand_shape(operand))
        return Distribution.of(extent, digits + idle, [*order, (1, WHOLE)])

    first_rows = (0, min(rows, 16))
    sums = held(mma, "C", (m, n), [(1, 2), first_rows])
    if kind == "wgmma":  # B stays in shared memory.
        loaded = wgmma_atom(atom.shape_mnk[1], atom.a_type, atom.b_type, a_in_registers=True)
        left = held(TiledMMA(loaded, (down, across, 1)), "A", (m, k), [(1, register), first_rows])
        return Multiplier(kind, mma, depth, sums, left, Distribution.of((n, k), split(threads)))
    return Multiplier(
        kind, mma, depth, sums, held(mma, "A", (m, k), [(1, register), first_rows]), held(mma, "B", (n, k), [])
    )


def _by_threads(shape: tuple[int, int, int], threads: int, vector: int) -> Multiplier:
    """Each thread takes a patch that is as square as can be, which reads the least from shared memory."""
    m, n, k = shape
    extent, steps = (m, n), [1, min(vector, twos(n), max(1, twos(m * n) // twos(threads)))]
    digits: list[Digit] = []
    for size in primes(threads):
        shares = [length // prod(d.size for d in digits if d.axis == axis) for axis, length in enumerate(extent)]
        fitting = [axis for axis in (1, 0) if size == 2 and extent[axis] % (2 * steps[axis]) == 0]
        axis = max(fitting, key=shares.__getitem__, default=None)
        digits.append(Digit(size) if axis is None else Digit(size, axis, steps[axis]))
        if axis is not None:
            steps[axis] *= size
    sums = Distribution.of(extent, digits, [(1, WHOLE)])
    left, right = (Distribution.of((extent[axis], k), sums.along([axis]).threads, [(1, WHOLE)]) for axis in (0, 1))
    return Multiplier("fma", None, FMA_VECTOR, sums, left, right)
