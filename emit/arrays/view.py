"""Arrays and numbers as a planner sees them: everything about them but the pointer and the value."""

from __future__ import annotations

import itertools
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import gcd, prod
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

import numpy as np

from emit.dtypes import DType, as_dtype
from emit.target import VECTOR_BYTES
from pycute import ComposedLayout, cosize, flatten
from pycute.layout import LayoutBase

MAX_INDEX32 = 2**30  # sizes, strides and integers up to this are 32-bit parameters

Number: TypeAlias = float | np.generic
Modes: TypeAlias = int | Sequence[int]  # given one by one, or all at once
_Item: TypeAlias = int | slice | EllipsisType | None


@dataclass(frozen=True, slots=True)
class View:
    """A strided view of the array in `slot`, whose pointer is a multiple of `align` bytes. The rest is in elements.

    The stride of a mode of size 1 addresses nothing, so it is normalised: to 1 if no longer mode is contiguous and
    this one is, or comes last; and otherwise to a multiple of 16. `strides` are thus exactly what a kernel is given.

    >>> x = View(0, as_dtype("float16"), (4, 24), (24, 1))
    >>> x.alignment, x[:, 2:].alignment, x.T.strides, x[None].strides, x[:, :1].strides
    (16, 4, (1, 24), (96, 24, 1), (24, 1))
    """

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    align: int = VECTOR_BYTES
    _element: bool = field(default=False, init=False, repr=False, compare=False)  # made as `x[0]` is, from integers

    def __post_init__(self) -> None:
        if not (isinstance(self.dtype, np.dtype) and type(self.shape) is type(self.strides) is tuple):
            object.__setattr__(self, "dtype", as_dtype(self.dtype))
            object.__setattr__(self, "shape", _integers((self.shape,)))
            object.__setattr__(self, "strides", _integers((self.strides,)))
        if len(self.shape) != len(self.strides) or min(self.shape, default=0) < 0:
            raise ValueError(f"no array has the shape {self.shape} and the strides {self.strides}")
        if 1 in self.shape or 0 in self.shape:
            object.__setattr__(self, "strides", _normalise(self.shape, self.strides))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, View):
            return self.slot == other.slot and self.key == other.key
        if isinstance(other, numbers.Number):
            raise TypeError("a planner sees no data, so it cannot compare a View with a number: do that in a kernel")
        return False

    def __bool__(self) -> bool:
        """True, so that `out or ...` tests for None. But whoever tests `x[0]` is asking for its value."""
        if self._element:
            raise TypeError("a planner sees no data, so it cannot test an element of a View: do that in a kernel")
        return True

    @property
    def key(self) -> tuple[DType, tuple[int, ...], tuple[int, ...], int, int]:
        """The fields after the slot."""
        return self.dtype, self.shape, self.strides, self.offset, self.align

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16 bytes, that divides the address and every stride but `unit_mode`'s."""
        unit = self.unit_mode
        pitches = (stride for mode, stride in enumerate(self.strides) if mode != unit)
        return gcd(self.align, self.itemsize * gcd(self.offset, *pitches))

    @property
    def unit_mode(self) -> int | None:
        """The last mode whose stride is 1."""
        return max((mode for mode, stride in enumerate(self.strides) if stride == 1), default=None)

    @property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest offset of an element from the first, or (0, -1) if there is none."""
        return reach(self.shape, self.strides) if self.size else (0, -1)

    @property
    def T(self) -> View:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> View:
        """With the last two modes exchanged."""
        return self.permute(*range(self.ndim - 2), -1, -2)

    def permute(self, *modes: Modes) -> View:
        order = _integers(modes)
        if sorted(mode + self.ndim * (mode < 0) for mode in order) != list(range(self.ndim)):
            raise ValueError(f"{order} is not a permutation of the modes of shape {self.shape}")
        return self._with([(self.shape[mode], self.strides[mode]) for mode in order])

    def broadcast_to(self, *shape: Modes) -> View:
        sizes = _integers(shape)
        modes = [(1, 0)] * (len(sizes) - self.ndim) + list(zip(self.shape, self.strides, strict=True))
        if len(modes) != len(sizes) or any(old not in (1, new) for (old, _), new in zip(modes, sizes, strict=True)):
            raise ValueError(f"shape {self.shape} does not broadcast to {sizes}")
        return self._with([(new, stride * (old == new)) for (old, stride), new in zip(modes, sizes, strict=True)])

    def reshape(self, *shape: Modes) -> View:
        """The same elements in row-major order. Raises `ValueError` where numpy would have to copy."""
        result = self.try_reshape(*shape)
        if result is None:
            raise ValueError(f"shape {self.shape} with strides {self.strides} has no view of shape {_integers(shape)}")
        return result

    def try_reshape(self, *shape: Modes) -> View | None:
        """As `reshape`, but None where the strides do not allow it."""
        sizes = _integers(shape)
        if sizes.count(-1) == 1:
            sizes = tuple(self.size // max(-prod(sizes), 1) if size == -1 else size for size in sizes)
        if prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} to {_integers(shape)}")
        if not self.size:
            return replace(self, shape=sizes, strides=row_major(sizes))
        old = [mode for mode in zip(self.shape, self.strides, strict=True) if mode[0] != 1]
        left, stride, modes = 1, 0, []
        for size in reversed(sizes):
            while left % size:
                more, step = old.pop()
                if left == 1:
                    stride = step
                elif step != left * stride:
                    return None
                left *= more
            modes.append((size, stride if size > 1 else 0))
            left, stride = left // size, stride * size
        return self._with(modes[::-1])

    def __getitem__(self, index: _Item | tuple[object, ...]) -> View:
        """Basic slicing: integers, slices, None and one `...`."""
        items = [_item(item) for item in (index if isinstance(index, tuple) else [index])]
        element = 0 < len(items) == self.ndim and all(isinstance(item, int) for item in items)
        if items.count(...) > 1:
            raise IndexError("an index can have only one ...")
        rest = self.ndim - sum(item is not None and item is not ... for item in items)
        if rest < 0:
            raise IndexError(f"too many indices for shape {self.shape}")
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * rest
        old, modes, offset = zip(self.shape, self.strides, strict=True), [], self.offset
        for item in items:
            size, stride = (1, 0) if item is None else next(old)
            if not isinstance(item, int):
                taken = range(size)[item if isinstance(item, slice) else slice(None)]
                modes.append((len(taken), stride * taken.step))
                offset += taken[0] * stride if taken else 0
            elif -size <= item < size:
                offset += item % size * stride
            else:
                raise IndexError(f"index {item} is out of range for a mode of size {size}, in shape {self.shape}")
        result = self._with(modes, offset=offset)
        object.__setattr__(result, "_element", element)
        return result

    def as_real(self) -> View:
        """A complex view as reals, with a last mode of size 2."""
        if self.dtype.kind != "c":
            raise TypeError(f"as_real needs a complex view, but this one is {self.dtype}")
        modes = [(size, 2 * stride) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._with([*modes, (2, 1)], offset=2 * self.offset, dtype=np.finfo(self.dtype).dtype)

    @property
    def real(self) -> View:
        return self.as_real()[..., 0] if self.dtype.kind == "c" else self

    @property
    def imag(self) -> View:
        return self.as_real()[..., 1]

    def view(self, dtype: object) -> View:
        """The same bytes as another type. If the sizes differ, the contiguous mode grows or shrinks."""
        dtype = as_dtype(dtype)
        old, new, unit = self.itemsize, dtype.itemsize, self.unit_mode
        if old == new:
            return replace(self, dtype=dtype)
        if unit is None or self.shape[unit] * old % new or self.alignment % min(new, VECTOR_BYTES):
            raise ValueError(f"{self.dtype} of shape {self.shape} and strides {self.strides} has no view as {dtype}")
        modes = [(size, stride * old // new) for size, stride in zip(self.shape, self.strides, strict=True)]
        modes[unit] = (self.shape[unit] * old // new, 1)
        return self._with(modes, offset=self.offset * old // new, dtype=dtype)

    def with_layout(self, layout: LayoutBase, offset: int = 0) -> LaidOut:
        """These contiguous elements, from `offset` on, as a kernel sees them through a compile-time layout."""
        flat = self.try_reshape(-1)
        if flat is None or flat.strides != (1,):
            raise ValueError(f"an array under a layout must be contiguous, but its strides are {self.strides}")
        plain: Any = layout.layout if isinstance(layout, ComposedLayout) else layout
        shape, strides = flatten((plain.shape,)), flatten((plain.stride,))
        if any(type(leaf) is not int for leaf in (*shape, *strides, offset)):
            raise TypeError(f"the layout of a kernel's argument must hold plain integers, but it is {layout}")
        lo, hi = reach(shape, strides) if plain is layout else (0, cosize(layout) - 1)
        if 0 not in shape and not 0 <= offset + lo <= offset + hi < self.size:
            raise ValueError(f"{layout} reaches elements {offset + lo} to {offset + hi} of an array of {self.size}")
        return LaidOut(flat._with([(1 - min(lo, 0), -1), (1 + max(hi, 0), 1)], offset=flat.offset + offset), layout)

    def _with(self, modes: list[tuple[int, int]], offset: int | None = None, dtype: DType | None = None) -> View:
        shape, strides = zip(*modes, strict=True) if modes else ((), ())
        offset, dtype = self.offset if offset is None else offset, self.dtype if dtype is None else dtype
        return View(self.slot, dtype, shape, strides, offset, self.align)


@dataclass(frozen=True, slots=True)
class LaidOut:
    """A kernel's argument whose layout, plain or swizzled, is known at compile time."""

    view: View  # starts at the layout's offset 0, and reaches as far as it does
    layout: LayoutBase


@dataclass(frozen=True, slots=True)
class Scalar:
    """The number in `slot` of a call's scalars, which a kernel receives as `dtype`."""

    slot: int
    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))

    def _unknown(self, *others: object) -> NoReturn:
        raise TypeError(
            "this number is passed at run time, so a planner cannot test it or compute with it. Do that in a kernel;"
            " or put its parameter after a *, and the planner runs again for each value"
        )

    # Left to Python, `if beta:` would always hold and `beta == 0` never would.
    __bool__ = __float__ = __int__ = __round__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = _unknown
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _unknown

    def __eq__(self, other: object) -> bool:
        if isinstance(other, numbers.Number):
            self._unknown()
        return isinstance(other, Scalar) and (self.slot, self.dtype) == (other.slot, other.dtype)

    def convert(self, value: Any) -> np.generic:
        """`value` as a numpy scalar of this type. An integer type takes only what it holds exactly."""
        if isinstance(value, str | bytes | complex | np.complexfloating) or not hasattr(value, "__float__"):
            raise TypeError(f"expected a real number, but got {value!r}")
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"an integer of {value.bit_length()} bits is past the range of every type")
        kind: Callable[[float], np.generic] = self.dtype.type
        if self.dtype.kind not in "iu":
            with np.errstate(over="ignore"):
                return kind(float(value))
        limits = np.iinfo(self.dtype)
        if not limits.min <= value <= limits.max or value != int(value):
            raise ValueError(f"{value!r} is not a value of {self.dtype}")
        return kind(int(value))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest offset of a non-empty array."""
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def _normalise(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    if 0 in shape:
        strides = row_major([max(size, 2) for size in shape])
    real = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    unit = None
    if all(stride != 1 for _, stride in real):
        ones = [mode for mode, size in enumerate(shape) if size <= 1]
        last = len(shape) - 1 if shape[-1] <= 1 else None
        unit = next((mode for mode in reversed(ones) if strides[mode] == 1), last)
    beyond = -(-max((size * abs(stride) for size, stride in real), default=0) // VECTOR_BYTES) * VECTOR_BYTES
    filler = beyond if 0 < beyond <= MAX_INDEX32 else VECTOR_BYTES
    return tuple(strides[mode] if size > 1 else 1 if mode == unit else filler for mode, size in enumerate(shape))


def _item(item: object) -> _Item:
    if item is None or isinstance(item, slice | EllipsisType):
        return item
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise TypeError(f"a View takes integers, slices, None and ... as indices, since it never copies; not {item!r}")
    return int(item)


def _integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    spread = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return tuple(map(operator.index, arguments[0] if spread else arguments))
