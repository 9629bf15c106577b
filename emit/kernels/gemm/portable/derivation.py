"""All that follows from an MmaCore and a call's operands: the instruction, the warps' shares and the staging."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from math import gcd, prod

from emit import dtypes
from emit.dtypes import DType
from emit.kernels.gemm.core_choices import CoreChoices, Shape, check_divides
from emit.kernels.gemm.portable.staging import Source, Staging, derive_staging
from emit.kernels.gemm.problem import usual_sum_type
from emit.lang import mma_forms
from emit.ops import MAX_REGISTERS, MAX_THREADS, REGISTER_FILE, VECTOR_BYTES, Target, as_target
from pycute import Layout, MmaAtom, TiledMMA, coalesce, find_atoms, mma_atom, size

FMA = (1, 1, 1)
_REGISTER_TYPES = {str(x): dtypes.storage(x) for x in (*dtypes.INTEGERS, *dtypes.FLOATS, dtypes.tfloat32)}
SPARE_REGISTERS = 16  # what a thread needs at the very least, beside its sums and fragments


@dataclass(frozen=True)
class Derivation:
    """One kernel of the family. `planes` is 2 for complex numbers, and `core` leaves no choice open."""

    core: CoreChoices
    mma: TiledMMA
    a: Staging
    b: Staging
    planes: int

    @property
    def sum_type(self) -> DType:
        return dtypes.as_dtype(self.mma.atom.d_type)

    @property
    def slices(self) -> int:
        """How many warps share each part of the result, splitting K between them."""
        return int(size(self.mma.atom_layout[2]))

    @property
    def steps(self) -> int:
        """How many instructions deep a warp's share of one K tile is."""
        return self.core.tile[2] // self.mma.tile_shape[2]

    @property
    def sum_registers(self) -> int:
        values = self.planes * self.slices * prod(self.core.tile[:2]) // self.mma.threads
        return values * self.sum_type.itemsize // 4

    @property
    def registers(self) -> int:
        """About how many a thread needs to do without spills."""
        a, b = self.a, self.b
        held = self.steps if self.core.mainloop == "preload" else 2
        moving = held * (a.fragment_registers + b.fragment_registers) + a.fill_registers + b.fill_registers
        return self.sum_registers + self.planes * moving + (24 if self.mma.atom.family == "fma" else 48)

    @property
    def shared_bytes(self) -> int:
        partial_sums = (self.slices - 1) * prod(self.core.tile[:2]) * self.sum_type.itemsize
        return self.planes * max(partial_sums, self.core.stages * (self.a.tile_bytes + self.b.tile_bytes))

    def __str__(self) -> str:
        core = self.core
        warps = "x".join(str(whole // part) for whole, part in zip(core.tile, core.warp or (), strict=True))
        return "\n".join(
            [
                f"{core.mainloop} mainloop, {core.stages} x {self.steps} steps, {self.shared_bytes} bytes shared",
                f"{warps} warps, with {self.sum_registers} registers of {self.sum_type} sums in each thread",
                *map(str, (self.mma, self.a, self.b)),
            ]
        )


def input_type(atom: MmaAtom) -> tuple[DType | None, DType | None]:
    """The types in which registers hold the atom's A and B, if kernels have them."""
    a, b = (_REGISTER_TYPES.get(name) for name in (atom.a_type, atom.b_type))
    return a, b


def usual_instruction(dtype: DType, target: Target, math: str | None, sums: DType) -> Shape:
    """The fastest shape that the architecture has for these inputs."""
    sm = target.sm
    if dtype == dtypes.float64 or sums == dtypes.float64:
        return (16, 8, 8) if sm == 90 else (8, 8, 4) if sm >= 80 else FMA
    if dtype == dtypes.float32:
        return (16, 8, 8) if math == "tf32" and sm >= 80 else FMA
    if dtype.kind in "iu":
        return (16, 8, 32) if sm >= 80 else (8, 8, 16) if sm >= 75 else FMA
    if dtype == dtypes.bfloat16:
        return (16, 8, 16) if sm >= 80 else FMA
    # Before sm_120 the fp8 instruction may be emulated, or keep fewer bits of its sums, so fp8 goes through float16.
    if dtype in dtypes.FLOAT8S and sm >= 120:
        return 16, 8, 32
    return (16, 8, 16) if sm >= 80 else (16, 8, 8) if sm >= 75 else (8, 8, 4) if sm >= 70 else FMA


@functools.cache
def _real_atoms() -> list[MmaAtom]:
    found = (atom for family in ("mma", "dot") for atom in find_atoms(family=family) if isinstance(atom, MmaAtom))
    usable = (atom for atom in found if not atom.formats and atom.name != "SM61_DP2A")
    return [atom for atom in usable if all(t is not None and t.kind != "c" for t in input_type(atom))]


def _holds(wide: DType | None, narrow: DType) -> bool:
    """Whether an instruction on `wide` may serve inputs of `narrow`, which are then converted, exactly."""
    widenings = {dtypes.float16: dtypes.FLOAT8S, dtypes.float64: dtypes.FLOATS}
    return wide is not None and (wide == narrow or narrow in widenings.get(wide, ()))


def _find_atom(core: CoreChoices, a: Source, b: Source, target: Target, math: str | None) -> MmaAtom:
    named = core.instruction if isinstance(core.instruction, MmaAtom) else None
    sums = dtypes.as_dtype(core.accumulator or (named.d_type if named else usual_sum_type(a.dtype)))
    saturate = core.operator == "saturate" or (named is not None and named.saturate)
    shape = core.shape or usual_instruction(a.dtype, target, math, sums)
    wanted = f"{a.dtype} inputs and {'saturating ' * saturate}{sums} sums"
    if sums != usual_sum_type(a.dtype) and not _holds(sums, a.dtype):
        raise TypeError(f"{sums} cannot hold the sums of {a.dtype} inputs")
    if saturate and (sums != dtypes.int32 or shape[:2] == (1, 1)):
        raise ValueError(f"only tensor cores' sums of 8-bit integers saturate, not those of {shape} on {a.dtype}")
    if shape == FMA and (named is None or named.d_type == sums.name):
        return mma_atom(f"UniversalFMA<{sums.name}>")
    fitting = [
        atom
        for atom in _real_atoms()
        if (atom.d_type, atom.saturate) == (sums.name, saturate)
        and all(map(_holds, input_type(atom), (a.dtype, b.dtype)))
    ]
    stem = named.name.removesuffix("_SATURATE") if named else ""
    found = [atom for atom in fitting if atom.shape_mnk == shape and atom.name.startswith(stem)]
    if not found:
        shapes = ", ".join(map(str, dict.fromkeys([*[FMA] * (not saturate), *(atom.shape_mnk for atom in fitting)])))
        raise ValueError(f"{named.name if named else shape} is no instruction for {wanted}; their shapes are {shapes}")
    # Of Volta's four forms, the one that reads each operand as it lies.
    atom = min(found, key=lambda atom: (atom.arch, atom.a_major != a.major, atom.b_major != b.major))
    if not target.supports(since := _since(atom)):
        raise ValueError(f"{atom.name} needs {since}, but the architecture is {target}")
    if dtypes.element_type(atom.a_type) == dtypes.tfloat32 and math != "tf32" and named is None:
        raise ValueError(f'the instruction {shape} rounds float32 inputs to tf32; allow that with math="tf32"')
    return atom


def _since(atom: MmaAtom) -> str:
    """The first architecture that has the atom's instruction, which for a few is not the one in its name."""
    types = tuple(map(dtypes.element_type, (atom.a_type, atom.b_type, atom.d_type)))
    forms = (form for form in mma_forms("sm_120") if (form.shape, form[1:4]) == (atom.shape_mnk, types))
    return next((form.since for form in forms), f"sm_{atom.arch}")


def _atom_grid(atom: MmaAtom, warp: Shape) -> tuple[int, int] | None:
    """How a warp's atoms, if it holds several, lie along M and N so that its threads have the least to read."""
    count, (m, n, _) = 32 // atom.threads, atom.shape_mnk
    grids = [(rows, count // rows) for rows in (1, 2, 4, 8, 16, 32) if rows <= count]
    grids = [(rows, columns) for rows, columns in grids if warp[0] % (m * rows) == warp[1] % (n * columns) == 0]
    return min(grids, key=lambda grid: (warp[0] // grid[0] + warp[1] // grid[1], max(grid)), default=None)


def _usual_warp(tile: Shape, atom: MmaAtom, planes: int) -> Shape:
    """Halve the longer side until there are four warps, and their sums leave room for fragments."""
    (m, n, k), words = tile, planes * dtypes.as_dtype(atom.d_type).itemsize / 4
    while m * n * 4 > tile[0] * tile[1] or m * n * words > 32 * (128 if atom.threads == 32 else 64):
        halves = [(m // 2, n, k)] * (m % 2 == 0) + [(m, n // 2, k)] * (n % 2 == 0)
        halves = [half for half in halves if _atom_grid(atom, half)]
        if not halves:
            break
        m, n, k = min(halves, key=lambda half: half[0] + half[1])
    return m, n, k


def _tile_mma(atom: MmaAtom, tile: Shape, warp: Shape, dtype: DType) -> TiledMMA:
    """Repeat the atom so that each warp owns one unbroken warp tile."""
    grid = _atom_grid(atom, warp)
    if grid is None:
        count = 32 // atom.threads
        raise ValueError(f"a {warp[0]}x{warp[1]} warp tile cannot be shared evenly by a warp's {count} {atom.name}s")
    warps = [whole // part for whole, part in zip(tile, warp, strict=True)]
    if 32 * prod(warps) > MAX_THREADS:
        raise ValueError(f"a block tile {tile} holds {prod(warps)} warp tiles {warp}, past the limit of 32 warps")
    # Neighbouring atoms form 2x2 squares: lanes that pair up on an address halve the cost of a wide load.
    pairs = [min(2, count) for count in grid]
    rest = [count // pair for count, pair in zip(grid, pairs, strict=True)]
    shape = (pairs[0], rest[0], warps[0]), (pairs[1], rest[1], warps[1]), warps[2]
    square, each = prod(pairs), prod(grid)
    stride = (1, square, each), (pairs[0], square * rest[0], each * warps[0]), each * warps[0] * warps[1]

    def along(mode: int) -> Layout:
        """(Place in an atom, atom, warp, repeat) to a row or column of the block tile."""
        extent, atoms = atom.shape_mnk[mode], grid[mode]
        repeats = warp[mode] // (extent * atoms)
        # An FMA's thread takes neighbouring rows, as many as one load holds. Volta's two quads are served apart.
        vector = gcd(repeats, VECTOR_BYTES // dtype.itemsize, 4) if atom.shape_mnk == FMA else 1
        run = 4 if atom.threads == 8 else extent
        band = run * vector * atoms
        sizes = run, extent // run, atoms, warps[mode], vector, repeats // vector
        return coalesce(Layout(sizes, (1, band, run * vector, warp[mode], run, band * extent // run)))

    depth = None
    if atom.threads == 32 and dtype.itemsize == 1 and atom.a_type == "float16":
        # Any order of K serves if A and B share it. In this one, the bytes that a thread widens lie side by side.
        k = atom.shape_mnk[2]
        depth = coalesce(Layout((2, 4, k // 8), (1, k // 4, 2)))
    return TiledMMA(atom, Layout(shape, stride), (along(0), along(1), depth))


@functools.lru_cache(maxsize=256)
def derive(core: CoreChoices, a: Source, b: Source, planes: int, target: Target, math: str | None) -> Derivation:
    """Work out a kernel, or say why these choices make none."""
    if core.mainloop == "tma":
        raise ValueError(f'mainloop="tma" needs sm_90a and real inputs that wgmma reads, not {a.dtype} on {target}')
    if core.mainloop == "direct":
        raise ValueError("the direct mainloop is for real float32, not planar complex numbers")
    if core.mainloop == "multistage" and target.sm < 80:
        raise ValueError(f"the multistage mainloop needs the cp.async of sm_80, but the architecture is {target}")
    atom = _find_atom(core, a, b, target, math)
    check_divides(
        "instruction", atom.shape_mnk, "block tile" if core.warp is None else "warp tile", core.warp or core.tile
    )
    warp = core.warp or _usual_warp(core.tile, atom, planes)
    if atom.saturate and warp[2] != core.tile[2]:
        raise ValueError("warps cannot split K when sums saturate, since saturation depends on their order")
    mma = _tile_mma(atom, core.tile, warp, a.dtype)
    asynchronous = core.mainloop in ("multistage", "preload") and target.sm >= 80
    stagings = (derive_staging(name, mma, core.tile, x, asynchronous, target) for name, x in (("A", a), ("B", b)))
    chosen = replace(core, warp=warp, instruction=core.instruction or atom.shape_mnk)
    derivation = Derivation(chosen, mma, next(stagings), next(stagings), planes)
    _check_room(derivation, target)
    return derivation


def _check_room(derivation: Derivation, target: Target) -> None:
    core, mma = derivation.core, derivation.mma
    if derivation.shared_bytes > target.shared_bytes:
        raise ValueError(
            f"{core.stages} stages of a {core.tile} tile take {derivation.shared_bytes} bytes of shared memory, "
            f"and a block on {target} can have {target.shared_bytes}"
        )
    held = derivation.steps if core.mainloop == "preload" else 1
    fragments = held * derivation.planes * (derivation.a.fragment_registers + derivation.b.fragment_registers)
    in_flight = derivation.planes * (derivation.a.fill_registers + derivation.b.fill_registers)
    needed = derivation.sum_registers + fragments + in_flight + SPARE_REGISTERS
    available = min(MAX_REGISTERS, REGISTER_FILE // mma.threads)
    if needed > available:
        raise ValueError(
            f"a {core.warp} warp tile needs {needed} registers in each thread ({derivation.sum_registers} for sums, "
            f"{fragments} for fragments, {in_flight} for loads), and each of {mma.threads} threads has {available}"
        )


def explain(core: CoreChoices, dtype: DType, a: str, b: str, arch: str, math: str | None) -> str:
    interleaved = dtype.kind == "c"
    real = dtypes.as_dtype(f"float{4 * dtype.itemsize}") if interleaved else dtype
    vector = 1 if interleaved else VECTOR_BYTES // real.itemsize
    sources = Source(real, "K" if a == "row" else "MN", vector), Source(real, "MN" if b == "row" else "K", vector)
    return str(derive(core, *sources, 1 + (interleaved or core.complex is not None), as_target(arch), math))
