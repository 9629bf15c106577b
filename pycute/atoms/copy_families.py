"""Every copy atom, each family generated from its parameters. All layouts here count bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Literal

from pycute.atoms.mma_families import OLDEST_ARCH
from pycute.atoms.records import CopyAtom
from pycute.layout import Layout

ROW_BITS, MATRIX_BITS = 128, 1024


def _vector_atom(width: int) -> CopyAtom:
    bits = Layout((1, width))
    return CopyAtom(f"UniversalCopy<uint{width}_t>", "universal", OLDEST_ARCH, Layout(1), bits, bits, bits, width // 8)


def _async_atom(width: int, cache: Literal["always", "global"], zero_fill: bool) -> CopyAtom:
    name = f"SM80_CP_ASYNC_CACHE{cache.upper()}{'_ZFILL' if zero_fill else ''}<uint{width}_t>"
    return replace(_vector_atom(width), name=name, family="cp_async", arch=80, cache=cache, zero_fill=zero_fill)


def _rows(matrices: int) -> Layout:
    """Each of the first `8 * matrices` lanes points at a row; the other lanes repeat them."""
    if matrices == 4:
        return Layout((32, ROW_BITS), (ROW_BITS, 1))
    return Layout(((8 * matrices, 4 // matrices), ROW_BITS), ((ROW_BITS, 0), 1))


def _registers(matrices: int, transposed_unit: int | None) -> Layout:
    """Each lane holds 32 bits of each matrix: a quarter of a row or, transposed, units from two rows."""
    if transposed_unit is None:
        return Layout((32, 32), (32, 1)) if matrices == 1 else Layout((32, (32, matrices)), (32, (1, MATRIX_BITS)))
    values = [(transposed_unit, 1), (2, ROW_BITS)]
    if transposed_unit == 8:
        values.append((2, ROW_BITS // 2))
    if matrices > 1:
        values.append((matrices, MATRIX_BITS))
    shape, stride = zip(*values, strict=True)
    return Layout(((4, 8), shape), ((2 * ROW_BITS, transposed_unit), stride))


def _matrix_atom(arch: int, load: bool, matrices: int, transposed_unit: int | None) -> CopyAtom:
    unit = transposed_unit or 32
    name = f"SM{arch}_U{unit}x{32 * matrices // unit}_{'LD' if load else 'ST'}SM_{'T' if transposed_unit else 'N'}"
    rows, registers = _rows(matrices), _registers(matrices, transposed_unit)
    if load and transposed_unit == 8:
        # This one loads 16x16 bytes, whose rows the lanes supply interleaved.
        rows = Layout(((2, 2, 4, 2), ROW_BITS), ((128, 1024, 256, 2048 if matrices == 4 else 0), 1))
    source, destination = (rows, registers) if load else (registers, rows)
    return CopyAtom(
        name,
        "ldmatrix" if load else "stmatrix",
        arch,
        Layout(32),
        source,
        destination,
        registers,
        nbytes=ROW_BITS // 8,
        matrices=matrices,
        transposed=transposed_unit is not None,
        unit_bits=transposed_unit,
    )


def copy_atoms() -> Iterator[CopyAtom]:
    """Every copy atom, with no element width."""
    for width in (8, 16, 32, 64, 128):
        yield _vector_atom(width)
    for transposed_unit, matrices in product((None, 16), (1, 2, 4)):
        yield _matrix_atom(75, True, matrices, transposed_unit)
    for zero_fill in (False, True):
        for width in (32, 64, 128):
            yield _async_atom(width, "always", zero_fill)
        yield _async_atom(128, "global", zero_fill)
    for transposed_unit, matrices in product((None, 16), (1, 2, 4)):
        yield _matrix_atom(90, False, matrices, transposed_unit)
    for matrices in (2, 4):
        yield _matrix_atom(100, True, matrices, 8)
    for matrices in (1, 2, 4):
        yield _matrix_atom(100, False, matrices, 8)
    # These widen 4- and 6-bit values to bytes, and place them as the plain ldmatrix would.
    for packed, matrices in product((4, 6), (1, 2, 4)):
        yield replace(_matrix_atom(100, True, matrices, None), name=f"SM100_SU{packed}_DU8x16_x{matrices}_LDSM_N")
