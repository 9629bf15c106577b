"""Finding atoms: by their C++ name, or by architecture, type and shape."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain

from pycute.atoms.copy_families import copy_atoms
from pycute.atoms.element_types import ELEMENT_TYPES, SPELLINGS, type_name
from pycute.atoms.mma_families import fma_atom, warp_atoms, warpgroup_atoms
from pycute.atoms.records import CopyAtom, MmaAtom
from pycute.errors import LayoutError, LayoutTypeError, described

LONGEST_NAME = 256
ELEMENT_WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128)


@cache
def _warp_atoms() -> dict[str, MmaAtom]:
    return {atom.name.upper(): atom for atom in warp_atoms()}


@cache
def _warpgroup_atoms() -> dict[str, MmaAtom]:
    return {atom.name.upper(): atom for atom in warpgroup_atoms()}


@cache
def _copy_atoms() -> dict[str, CopyAtom]:
    return {atom.name.upper(): atom for atom in copy_atoms()}


def _key(name: str) -> str:
    """A name as the tables spell it, however it was written in C++."""
    if not isinstance(name, str):
        raise LayoutTypeError(f"An atom's name is text, such as 'SM80_16x8x16_F32F16F16F32_TN', not {described(name)}.")
    if len(name) > LONGEST_NAME:
        raise LayoutError(f"No atom is named {name[:40]!r}...: names have at most {LONGEST_NAME} characters.")
    key = re.sub(r"\s|\b(CUTE|CUTLASS|STD)::|\{\}", "", name.upper()).rstrip(";")
    key = re.sub(r"^MMA_(?:ATOM|TRAITS)<(.*)>$", r"\1", key)
    key = re.sub(r"^SM90::(GMMA::)?MMA_", "SM90_", key)
    # wgmma's majorness and signs are template arguments, but change none of its layouts.
    return re.sub(r"^(SM90_64X\w+)<.*>$", r"\1", key)


def _unknown(name: str, kind: str, names: Iterable[str]) -> LayoutError:
    from difflib import get_close_matches

    by_key = {name.upper(): name for name in names}
    key = _key(name)
    nearest = [k for k in by_key if key and key in k][:3] or get_close_matches(key, by_key, n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(by_key[k] for k in nearest)}?" if nearest else "find_atoms() lists them all."
    return LayoutError(f"No {kind} atom is named {name!r}. {hint}")


def mma_atom(name: str | MmaAtom) -> MmaAtom:
    """The MMA atom with this C++ name.

    >>> print(mma_atom("SM80_16x8x16_F32F16F16F32_TN").c_layout)
    ((4,8),(2,2)):((32,1),(16,8))
    """
    if isinstance(name, MmaAtom):
        return name
    key = _key(name)
    if match := re.fullmatch(r"UNIVERSALFMA<([^,]+)(?:,([^,]+))?(?:,([^,]+))?(?:,([^,]+))?>", key):
        d, a, b, c = (argument and type_name(argument.lower()) for argument in match.groups())
        return fma_atom(d, a or d, b or a or d, c or d)
    if atom := (_warpgroup_atoms() if key.startswith("SM90_64X") else _warp_atoms()).get(key):
        return atom
    if key in _copy_atoms():
        raise LayoutError(f"{name} is a copy atom, not an MMA atom: use copy_atom({name!r}).")
    raise _unknown(name, "MMA", (atom.name for atom in find_atoms(kind="mma")))


def copy_atom(name: str | CopyAtom, bits: int | None = None) -> CopyAtom:
    """The copy atom with this C++ name, for elements `bits` wide.

    >>> print(copy_atom("SM75_U32x4_LDSM_N", 16).layout_tv("D"))
    (32,(2,4)):(2,(1,64))
    """
    if isinstance(name, str) and (match := re.fullmatch(r"COPY_ATOM<(.+),([^,]+)>", _key(name))):
        name, named_bits = match[1], ELEMENT_TYPES[type_name(match[2].lower())].bits
        if bits not in (None, named_bits):
            raise LayoutError(f"{match[2].lower()} is {named_bits} bits wide, not {bits!r}.")
        bits = named_bits
    atom = name if isinstance(name, CopyAtom) else _copy_atom_named(name)
    if bits is None:
        return atom
    if isinstance(bits, bool) or bits not in ELEMENT_WIDTHS:
        raise LayoutError(f"An element's width is a power of two from 1 to 128 bits, not {bits!r}.")
    return _with_width(atom, int(bits))


def _copy_atom_named(name: str) -> CopyAtom:
    key = _key(name)
    # Only the width of the template argument matters: <float> is <uint32_t>.
    if match := re.fullmatch(r"(\w+)<UINT_(BIT|BYTE)_T<(\d+)>>", key):
        key = f"{match[1]}<UINT{int(match[3]) * (8 if match[2] == 'BYTE' else 1)}_T>"
    elif (match := re.fullmatch(r"(\w+)<(.+)>", key)) and match[2].lower() in SPELLINGS:
        key = f"{match[1]}<UINT{ELEMENT_TYPES[type_name(match[2])].bits}_T>"
    if atom := _copy_atoms().get(key):
        return atom
    if key.startswith(("DEFAULTCOPY", "AUTOVECTORIZINGCOPY", "AUTOCOPYASYNC")):
        raise LayoutError(
            f"{name} is no instruction: C++ picks one later. Name a width, as in 'UniversalCopy<uint128_t>'; "
            "widest_vector tells which are legal."
        )
    if key in _warp_atoms() or key in _warpgroup_atoms():
        raise LayoutError(f"{name} is an MMA atom, not a copy atom: use mma_atom({name!r}).")
    raise _unknown(name, "copy", (atom.name for atom in _copy_atoms().values()))


@lru_cache(maxsize=256)
def _with_width(atom: CopyAtom, bits: int) -> CopyAtom:
    widest = atom.unit_bits or (32 if atom.matrices else 8 * atom.nbytes)
    if bits > widest:
        raise LayoutError(f"{atom.name} would tear {bits}-bit elements apart: it moves only {widest} bits as one.")
    return replace(atom, bits=bits)


def _arch_number(arch: int | str) -> int:
    match = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2}\.?\d)[af]?", str(arch).strip().lower())
    if match is None:
        raise LayoutError(f"An architecture is written 80 or 'sm_90a', not {arch!r}.")
    return int(match[1].replace(".", ""))


def _shape_pattern(shape: str | Sequence[int | None]) -> Sequence[int | None]:
    if isinstance(shape, str):
        if match := re.fullmatch(
            r"\(?m?(\d+|[*?_])[xn,](\d+|[*?_])[xk,](\d+|[*?_])\)?", "".join(shape.lower().split())
        ):
            return [int(extent) if extent.isdigit() else None for extent in match.groups()]
    elif isinstance(shape, tuple | list) and len(shape) == 3:
        return shape
    raise LayoutError(f"An MMA's shape is (M, N, K) or '16x8x16', with None or * for any extent, not {shape!r}.")


def find_atoms(
    text: str = "",
    *,
    arch: int | str | None = None,
    dtype: object = None,
    accumulator: object = None,
    shape: str | Sequence[int | None] | None = None,
    family: str | None = None,
    kind: str | None = None,
) -> list[MmaAtom | CopyAtom]:
    """The atoms that meet every condition given, oldest architecture first.

    Their name contains `text`, in either case; a GPU of `arch` has them; A and B are both of `dtype`; the sum
    is of type `accumulator`; the shape is `shape`, where None stands for any extent; `family` is theirs; `kind`
    is "mma" or "copy". Copy atoms have no type or shape, so asking for one leaves them out.

    >>> find_atoms(arch=80, dtype="bfloat16", shape=(16, 8, None))
    [mma_atom('SM80_16x8x8_F32BF16BF16F32_TN'), mma_atom('SM80_16x8x16_F32BF16BF16F32_TN')]
    """
    if kind not in (None, "mma", "copy"):
        raise LayoutError(f"An atom's kind is 'mma' or 'copy', not {kind!r}.")
    mmas = [*_warp_atoms().values(), *_warpgroup_atoms().values()]
    copies = list(_copy_atoms().values())
    families = dict.fromkeys([*(atom.family for atom in mmas), *(atom.family for atom in copies)])
    if family is not None and family not in families:
        raise LayoutError(f"No family of atoms is named {family!r}. The families are {', '.join(families)}.")
    if dtype is not None:
        inputs = (type_name(dtype),) * 2
        mmas = [atom for atom in mmas if (atom.formats or (atom.a_type, atom.b_type)) == inputs]
    if accumulator is not None:
        sum_type = type_name(accumulator)
        mmas = [atom for atom in mmas if atom.d_type == sum_type]
    if shape is not None:
        pattern = _shape_pattern(shape)
        mmas = [a for a in mmas if all(want in (None, n) for want, n in zip(pattern, a.shape_mnk, strict=True))]
    typed = any(condition is not None for condition in (dtype, accumulator, shape))
    candidates: Iterable[MmaAtom | CopyAtom] = chain(
        mmas if kind != "copy" else (), copies if kind != "mma" and not typed else ()
    )
    number, key = None if arch is None else _arch_number(arch), _key(text)
    found = [
        atom
        for atom in candidates
        if key in atom.name.upper() and family in (None, atom.family) and (number is None or atom.runs_on(number))
    ]
    return sorted(found, key=lambda atom: atom.arch)
