"""What the names and operators in a printed layout mean, whichever CuTe printed it."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import cast

from pycute.algebra import composition
from pycute.basis import Basis, E, ScaledBasis
from pycute.errors import LayoutError
from pycute.int_tuple import Shaped, ceil_div, leaves, text
from pycute.integers import expr
from pycute.integers.expr import Int
from pycute.integers.proofs import quotient
from pycute.layout import Layout, LayoutBase, from_unknown, make_layout, not_a_layout
from pycute.linear.maps import LinearMap
from pycute.swizzle import ComposedLayout, Swizzle
from pycute.text.pointers import Pointer, in_elements
from pycute.typing import IntTuple, Tiler, as_constant, as_integer

MAX_INTEGER_BITS = 4096
MAX_POWER = 8


@dataclass(frozen=True)
class Ratio:
    """A division that may leave a remainder, which only `ceil` and `floor` can make an integer."""

    top: Int
    bottom: Int

    def __repr__(self) -> str:
        return f"({self.top})/({self.bottom}), which needs ceil() or floor() around it"


def ungrouped(x: object) -> object:
    """CuTe's `(8)` is a tuple, but where no tuple can stand the brackets only group."""
    while type(x) is tuple and len(x) == 1:
        x = x[0]
    return x


def unbracketed(x: object) -> object:
    """Drop the brackets around a layout or a swizzle, and keep those of a shape."""
    inner = ungrouped(x)
    return inner if isinstance(inner, Shaped | Swizzle) else x


def as_layout(x: object) -> Layout | ComposedLayout | Swizzle:
    """A layout or swizzle as it is; a shape with its default strides."""
    x = unbracketed(x)
    return x if isinstance(x, Layout | ComposedLayout | Swizzle) else from_unknown(x)


def composed(swizzle: object, offset: object, layout: object) -> ComposedLayout:
    """`swizzle o offset o layout`, where a pointer may stand for the offset."""
    swizzle, offset = unbracketed(swizzle), ungrouped(offset)
    if isinstance(offset, Pointer):
        if not isinstance(swizzle, Swizzle):
            raise LayoutError(f"only a swizzle can stand before a pointer, but got {text(swizzle)}")
        swizzle, offset = in_elements(swizzle, offset)
    if not isinstance(swizzle, Swizzle | LayoutBase | LinearMap):
        raise not_a_layout("ComposedLayout, in place of a swizzle,", swizzle)
    return ComposedLayout(swizzle, as_integer(offset, "the offset of a composed layout"), as_layout(layout))


def _make_composed_layout(inner: object, offset: object, outer: object) -> ComposedLayout:
    """The DSL's names: its `inner` is the function that is applied last."""
    return composed(inner, offset, outer)


def after(outer: object, inner: object) -> object:
    """`outer o inner`. A tensor prints as its pointer, `o` and its layout, of which only the layout is kept."""
    outer, inner = unbracketed(outer), unbracketed(inner)
    if isinstance(outer, Pointer):
        return composed(outer.swizzle, outer, inner) if outer.swizzle else as_layout(inner)
    if isinstance(outer, Swizzle | LinearMap):
        return ComposedLayout(outer, 0, as_layout(inner))
    return composition(outer if isinstance(outer, Shaped) else from_unknown(outer), cast(Tiler, inner))


def _layout(shape: object, stride: object = None) -> Layout:
    if isinstance(shape, Layout) and stride is None:
        return shape
    order = next((order for order in ORDERS.values() if order is stride), None)
    return order(shape) if order else from_unknown(shape, stride)


def _make_layout(*modes: IntTuple, **named: IntTuple) -> Layout:
    joins = any(isinstance(leaf, Shaped) for leaf in leaves(modes))
    return make_layout(*modes, **named) if joins else _layout(*modes, **named)


def _swizzle(bits: int, base: int, shift: int | None = None) -> Swizzle:
    return Swizzle(bits, base, bits if shift is None else shift)


def _integer(x: object) -> Int:
    value: Int = as_integer(ungrouped(x), "an operand")
    return value


def _rounded(divide: Callable[[Int, Int], Int]) -> Callable[[object], object]:
    return lambda x: divide(x.top, x.bottom) if isinstance(x, Ratio) else _integer(x)


def _divide(a: object, b: object) -> object:
    a, b = _integer(a), _integer(b)
    if expr.bounds(b) == (0, 0):
        raise LayoutError("division by zero")
    exact = quotient(a, b)
    return Ratio(a, b) if exact is None else exact


def _multiply(a: object, b: object) -> object:
    return _stride(a) * _stride(b)


def _stride(x: object) -> IntTuple:
    return x if isinstance(x, Basis) else _integer(x)


def _along(scale: object, given: object) -> ScaledBasis:
    mode = as_constant(given, "the mode of a basis stride")
    if isinstance(scale, Ratio):
        raise LayoutError(
            f"the stride {scale.top}/{scale.bottom}@{mode} is a fraction, and pycute's strides are integers"
        )
    if isinstance(scale, ScaledBasis):
        return ScaledBasis(scale.scale, (mode, *scale.path))
    return ScaledBasis(as_integer(scale, "the scale of a basis stride"), (mode,))


def _power(base: object, exponent: object) -> object:
    base, exponent = _integer(base), as_constant(exponent, "an exponent")
    most = MAX_INTEGER_BITS if isinstance(base, int) else MAX_POWER if len(base.terms) == 1 else 2
    if not 0 <= exponent <= most:
        raise LayoutError(f"the exponent must be in 0..{most} here, but got {exponent}")
    return base**exponent


def _shift(value: object, by: object) -> object:
    if expr.bounds(_integer(by))[1] > MAX_INTEGER_BITS:
        raise LayoutError(f"a shift must be known to be at most {MAX_INTEGER_BITS}, but got {by}")
    return _integer(value) << _integer(by)


def _on_integers(operation: Callable[[Int, Int], Int]) -> Callable[[object, object], object]:
    return lambda a, b: operation(_integer(a), _integer(b))


# Each operator's precedence, which is Python's, and its meaning.
OPERATORS: dict[str, tuple[int, Callable[[object, object], object]]] = {
    "|": (1, _on_integers(operator.or_)),
    "^": (2, _on_integers(operator.xor)),
    "&": (3, _on_integers(operator.and_)),
    "<<": (4, _shift),
    "+": (5, lambda a, b: _stride(a) + _stride(b)),
    "-": (5, lambda a, b: _stride(a) - _stride(b)),
    "*": (6, _multiply),
    "/": (6, _divide),
    "//": (6, _on_integers(operator.floordiv)),
    "%": (6, _on_integers(operator.mod)),
    "@": (6, _along),
    "**": (8, _power),
}
NEGATION = 7

ORDERS: dict[str, Callable[[IntTuple], Layout]] = {
    **dict.fromkeys(("LayoutLeft", "GenColMajor"), Layout.column_major),
    **dict.fromkeys(("LayoutRight", "GenRowMajor"), Layout.row_major),
}

# Each takes its arguments in round brackets, or in C++'s angle brackets.
CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "Layout": _layout,
    "make_layout": _make_layout,
    **dict.fromkeys(("Shape", "Stride", "Step", "Tile", "Coord", "tuple"), lambda *x: x),
    **dict.fromkeys(("make_shape", "make_stride", "make_step", "make_tile", "make_coord"), lambda *x: x),
    **dict.fromkeys(("Swizzle", "Sw", "S", "make_swizzle"), _swizzle),
    "ComposedLayout": composed,
    "make_composed_layout": _make_composed_layout,
    "LinearMap": LinearMap,
    "composition": after,
    **dict.fromkeys(("Int", "C", "decltype", "layout", "composed_layout"), lambda x: x),
    "R": _divide,
    "E": E,
    "ScaledBasis": lambda scale, *path: reduce(_along, reversed(path), scale),
    **dict.fromkeys(("ceil", "ceiling"), _rounded(ceil_div)),
    "floor": _rounded(operator.floordiv),
    "ceil_div": ceil_div,
    "Mod": OPERATORS["%"][1],
    **dict.fromkeys(("min", "Min"), _on_integers(expr.minimum)),
    **dict.fromkeys(("max", "Max"), _on_integers(expr.maximum)),
}

# The functions of pycute with which C++ and the DSL declare layouts and instructions, under the same names.
FUNCTIONS = frozenset(
    (
        *("tile_to_shape", "make_ordered_layout", "make_identity_layout", "coalesce", "complement"),
        *("right_inverse", "left_inverse", "blocked_product", "raked_product", "make_tiled_mma", "make_tiled_copy"),
        *(f"{form}_{kind}" for form in ("logical", "zipped", "tiled", "flat") for kind in ("divide", "product")),
        *(f"make_tiled_copy_{operand}" for operand in "ABC"),
    )
)
ATOM_NAME = re.compile(r"(?:SM\d+|MMA_64x\d+x\d+)_\w+|Universal(?:FMA|Copy)|(?:Default|AutoVectorizing)Copy\w*")
GMMA_LAYOUT = re.compile(r"Layout_(?:K|MN)_\w+_Atom")

# MLIR's types that only wrap some text, as in !cute.shape<"(4,8)">. Some are also functions of the algebra.
WRAPPERS = frozenset(("shape", "stride", "tile", "swizzle", "int_tuple"))
# Types whose last argument is a layout, and whose others describe a pointer or an iterator.
TENSOR_TYPES = frozenset(("memref", "coord_tensor", "counting_tensor", "smem_desc_view"))
ATOM_TYPES = frozenset(("MMA_Atom", "Copy_Atom"))
TILED_TYPES = frozenset(("TiledMMA", "TiledCopy", "tiled_mma", "tiled_copy"))
# In a C++ type, these stand where a run-time integer will be.
RUN_TIME_TYPES = frozenset(
    ("int", "long", "short", "signed", "unsigned", "int32_t", "int64_t", "uint32_t", "uint64_t", "size_t", "ptrdiff_t")
)
QUALIFIERS = ("!", "const", "volatile", "struct", "class", "typename", "return")
NAMESPACES = frozenset(("cute", "cutlass", "pycute", "std"))
