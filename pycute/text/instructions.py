"""Atoms, TiledMMAs and TiledCopies: from what C++ and the DSL print for them, and from their C++ and MLIR types."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import isqrt
from typing import cast

from pycute.algebra import coalesce, complement, composition
from pycute.atoms import CopyAtom, MmaAtom, copy_atom, find_atoms, mma_atom
from pycute.atoms.catalog import is_copy_name
from pycute.casting import downcast
from pycute.errors import LayoutError
from pycute.int_tuple import product_each
from pycute.inverses import left_inverse
from pycute.layout import Layout, make_layout
from pycute.text.mlir import atom_of_mlir
from pycute.text.pointers import element_width
from pycute.tiled.checks import static_layout
from pycute.tiled.copy import TiledCopy
from pycute.tiled.mma import TiledMMA
from pycute.typing import Tiler

Note = Callable[[str], None]
Instruction = MmaAtom | CopyAtom | TiledMMA | TiledCopy

_PICKED_LATER = re.compile(r"DefaultCopy|AutoVectorizingCopy|AutoCopyAsync")


def atom_named(name: str) -> MmaAtom | CopyAtom:
    """The MMA or copy atom of this name."""
    return copy_atom(name) if is_copy_name(name) else mma_atom(name)


def atom_of_type(text: str, note: Note) -> MmaAtom | CopyAtom:
    """The atom whose type in C++ or MLIR is `text`."""
    text = re.sub(r"\b(?:const|struct|class) ", "", " ".join(text.split()))
    if "cute_nvgpu." in text:
        return atom_of_mlir(text)
    parts = re.fullmatch(r"(?:cute::)?Copy_Atom ?< ?(.+), ?((?:[^,<]|<[^<>]*>)+)>", text)
    if parts is None:
        return mma_atom(re.sub(r"(?:cute::)?MMA_Traits<(.+)>(?= ?>)", r"\1", text))
    operation, bits = re.sub(r"^(?:cute::)?Copy_Traits<(.+)>$", r"\1", parts[1].strip()), element_width(parts[2])
    if picked := _PICKED_LATER.search(operation):
        note(f"C++ picks the width of {picked[0]} when it copies, so it is taken to move one element at a time.")
        operation = f"UniversalCopy<uint{max(bits, 8)}_t>"
    elif tma := re.match(r"(?:cute::)?(SM\d+_TMA\w+), ?(?:cute::)?(?:C<|Int<|_)(?:\(\w+\))?(\d{1,9})", operation):
        note(f"Only the layouts of {tma[1]} are kept, and it is taken to move one element at a time.")
        return _plain_copy(tma[1], Layout(1), [Layout((1, int(tma[2])))] * 3, bits)
    elif vector := re.fullmatch(r"(.*(?:UniversalCopy|CP_ASYNC\w+))<(.+?)(?:, ?\2)? ?>", operation):
        with suppress(LayoutError):
            operation = f"{vector[1]}<uint{element_width(vector[2])}_t>"
    return copy_atom(operation, bits)


def tiled(atom: MmaAtom | CopyAtom, *rest: Tiler, **named: Tiler) -> TiledMMA | TiledCopy:
    """A tiled instruction from the arguments of its type, which MLIR gives by name."""
    arguments = (*rest, *named.values())
    if isinstance(atom, MmaAtom):
        return TiledMMA(atom, *arguments)  # type: ignore[arg-type]
    if len(arguments) != 2:
        raise LayoutError("a TiledCopy's type has an atom, a thread-value layout and a tiler")
    return TiledCopy(atom, static_layout(arguments[0], "A TiledCopy's thread-value layout"), arguments[1])


def from_report(fields: Mapping[str, object], note: Note) -> Instruction:
    """What was printed as these fields, which go by their names in C++."""

    def field(name: str) -> object:
        if name not in fields:
            raise LayoutError(f"the line for {name} is missing")
        return fields[name]

    def layout(name: str) -> Layout:
        return static_layout(field(name), name)

    if {"ValLayoutSrc", "ValLayoutDst", "Tiler_MN", "TiledLayout_TV"} & fields.keys():
        sides = [layout(name) for name in ("ValLayoutSrc", "ValLayoutDst")]
        sides += [layout("ValLayoutRef")] if "ValLayoutRef" in fields else []
        copy = _printed_copy(
            layout("ThrID"), sides, element_width(re.sub(r"^(\d+)b$", r"i\1", str(field("ValueType")))), note
        )
        is_tiled = {"Tiler_MN", "TiledLayout_TV"} & fields.keys()
        return TiledCopy(copy, layout("TiledLayout_TV"), cast(Tiler, field("Tiler_MN"))) if is_tiled else copy
    operands = [layout(f"Layout{operand}_TV") for operand in "ABC"]
    mk, nk, mn = (operand.cosize() for operand in operands)
    m = isqrt(mk * mn // nk) or 1  # Older versions do not print the shape.
    shape = product_each(layout("Shape_MNK")) if "Shape_MNK" in fields else (m, mn // m, mk // m)
    if len(shape) != 3 or (mk, nk, mn) != (shape[0] * shape[2], shape[1] * shape[2], shape[0] * shape[1]):
        raise LayoutError(f"the layouts of A, B and C do not cover an MMA of shape {shape}")
    atom = _printed_mma(layout("ThrID"), shape, operands, note)
    if not {"ThrLayoutVMNK", "PermutationMNK"} & fields.keys():
        return atom
    vmnk = layout("ThrLayoutVMNK")
    numbers = left_inverse(complement(atom.thr_id, vmnk.cosize()))
    repeats = make_layout(*(coalesce(composition(numbers, mode)) for mode in vmnk[1:]))
    mma = TiledMMA(atom, repeats, cast(Tiler, field("PermutationMNK")))
    if not _alike(mma.thr_layout_vmnk, vmnk):
        raise LayoutError(f"{vmnk} does not repeat the atom's threads, {atom.thr_id}")
    return mma


def _alike(a: Layout, b: Layout) -> bool:
    return coalesce(a) == coalesce(b) and a[0].size() == b[0].size()


def _mma_candidates(shape: tuple[int, int, int]) -> Iterator[MmaAtom]:
    yield from (atom for atom in find_atoms(shape=shape) if isinstance(atom, MmaAtom))
    if shape == (1, 1, 1):
        yield mma_atom("UniversalFMA<float>")


def _rarity(atom: MmaAtom) -> tuple[bool, ...]:
    is_special = atom.sparse or atom.sf_type is not None or atom.a_in_tmem
    return is_special, atom.d_type != "float32", atom.c_type != "float32", atom.a_type != "float16"


def _printed_mma(thr_id: Layout, shape: tuple[int, int, int], operands: list[Layout], note: Note) -> MmaAtom:
    matches = [
        atom
        for atom in _mma_candidates(shape)
        if coalesce(atom.thr_id) == coalesce(thr_id) and all(map(_alike, map(atom.layout_tv, "ABC"), operands))
    ]
    if not matches:
        note("No known MMA atom has these layouts, and the text gives no types, so they are taken to be float32.")
        in_registers = [thr_id.size() > 2 and layout[0].cosize() > 1 for layout in operands]
        plain = replace(mma_atom("UniversalFMA<float>"), name="printed MMA", family="mma", shape_mnk=shape)
        plain = replace(plain, thr_id=thr_id, a_layout=operands[0], b_layout=operands[1], c_layout=operands[2])
        return replace(plain, a_in_registers=in_registers[0], b_in_registers=in_registers[1])
    atom = min(matches, key=_rarity)
    if len(matches) > 1 or atom.family == "fma":
        note(f"A printed MMA gives no types. Of the atoms with these layouts, {atom.name} is taken.")
    return atom


def _printed_copy(thr_id: Layout, sides: list[Layout], bits: int, note: Note) -> CopyAtom:
    matches = []
    for known in find_atoms(kind="copy"):
        if isinstance(known, CopyAtom) and coalesce(known.thr_id) == coalesce(thr_id):
            with suppress(LayoutError):
                atom = copy_atom(known, bits)
                if all(map(_alike, map(atom.in_elements, (atom.src_layout, atom.dst_layout, atom.ref_layout)), sides)):
                    matches.append(atom)
    if matches:
        atom = min(matches, key=lambda atom: atom.transposed and atom.unit_bits != bits)
        if any(other.family != atom.family for other in matches):
            note(f"A printed copy names no instruction. Of the atoms with these layouts, {atom.name} is taken.")
        return atom
    note("No known copy atom has these layouts, so it is taken to move one element at a time.")
    source, destination, *reference = (downcast(layout, bits) for layout in sides)
    # The DSL does not print the reference. The side that repeats nothing can number the values.
    reference.append(destination if destination.size() == destination.cosize() else source)
    return _plain_copy("printed copy", thr_id, [source, destination, reference[0]], bits)


def _plain_copy(name: str, thr_id: Layout, sides: list[Layout], bits: int) -> CopyAtom:
    """An atom with these layouts of bits, for the source, the destination and the reference."""
    plain = replace(copy_atom(f"UniversalCopy<uint{max(bits, 8)}_t>", bits), name=name, thr_id=thr_id)
    return replace(plain, src_layout=sides[0], dst_layout=sides[1], ref_layout=sides[2])
