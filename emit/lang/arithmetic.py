"""Arithmetic on whole fragments, and the conversions and assignments that bring values to one type for it."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Self, TypeGuard, TypeVar, overload

import numpy as np

import pycute
from emit import dtypes
from emit.dtypes import DType, TypeLike
from emit.isa.arithmetic import COMPARISONS, MEANINGS, elementwise
from emit.isa.convert import NARROW_FLOATS, bitcast, convert, convert_pair, round_e5m2
from emit.isa.instruction import Instruction
from emit.isa.packed import convert_bytes, encode_e2m1, pairwise
from emit.lang import packed, precision
from emit.lang.addresses import is_vector, repeats
from emit.lang.broadcasting import Operand, broadcast, check_shapes, compute, in_runs
from emit.lang.control import loop
from emit.lang.copying import copy, in_order_of
from emit.lang.integers import Variable, require
from emit.lang.masks import Inside
from emit.lang.operators import Operators
from emit.lang.promotion import common_type, constant, fits, is_float, is_number, operand_constant, operation_type
from emit.lang.tensor import Tensor, Value, element_type, sized, temporary
from emit.lang.trace import TraceError, tracer
from pycute import Layout
from pycute.integers.expr import Expr, Int, Predicate
from pycute.integers.folded import Folded
from pycute.typing import IntTupleLike

_Arguments = ParamSpec("_Arguments")
_Other = TypeVar("_Other")
_Result = TypeVar("_Result")

# Between coordinates and indices these are exact, as they are between indices.
_ON_INDICES: dict[str, Callable[[Int, Int], Int | Predicate]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


class Elementwise(Operators[_Other, _Result]):
    """A value of another language, such as a tile, which carries out elementwise functions in its own way."""

    _not_a_fragment = "a tile is not one thread's value; use emit.tile's functions on it, such as tile.store"

    def _elementwise(self, name: str, function: Callable[..., Tensor], operands: tuple[object, ...]) -> _Result:
        """The operation `name` on these operands, one of which is this. `function` does it to fragments."""
        raise NotImplementedError

    def _operate(self, name: str, *operands: _Other | Self) -> _Result:
        return self._elementwise(name, functools.partial(apply, name), operands)


def deferring(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Hand a call of an elementwise function to the first `Elementwise` among its arguments, if there is one."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for x in (*args, *kwargs.values()):
            if isinstance(x, Elementwise):
                operands = signature.bind(*args, **kwargs).args
                return x._elementwise(function.__name__, function, operands)  # type: ignore[no-any-return, arg-type]
        return function(*args, **kwargs)

    return call


def as_value(x: Value | Elementwise[Any, Any]) -> Operand | np.generic:
    """What an operand stands for: a variable's value, or a tensor of coordinates as a fragment."""
    if isinstance(x, Variable):
        return x.get()
    if isinstance(x, tuple) and len(x) == 1:  # an element of the identity tensor of a vector
        return as_value(x[0])
    if isinstance(x, pycute.Tensor) and x.data is None:
        coords = sized(x, checked=False)
        return tabulate(coords.shape, functools.partial(_coordinate, coords))
    if isinstance(x, Tensor):
        return sized(x)
    if isinstance(x, Inside):
        return tabulate(x.shape, x)
    if isinstance(x, Elementwise):
        raise TraceError(x._not_a_fragment)
    if isinstance(x, Folded):
        return int(x)
    if not isinstance(x, Expr | Predicate | int | float | np.generic):
        raise TraceError(f"expected a number or a tensor of this kernel, not {x!r}")
    return x


def _is_coordinates(x: object) -> TypeGuard[pycute.Tensor]:
    return isinstance(x, pycute.Tensor) and x.data is None


def _coordinate(coords: pycute.Tensor, i: Int) -> Int:
    point = pycute.flatten((coords[i],))
    if len(point) > 1:
        raise TraceError(
            f"each element of {coords} has {len(point)} coordinates; emit.coordinates gives them one by one"
        )
    return point[0]  # type: ignore[no-any-return]


def apply(name: str, *operands: Value | Elementwise[Any, Any]) -> Tensor:
    """The elementwise operation `name`, in the type that `emit.lang.promotion` gives it."""
    for x in operands:
        if isinstance(x, Elementwise):
            return x._elementwise(name, functools.partial(apply, name), operands)  # type: ignore[no-any-return]
    if (exact := _of_coordinates(name, operands)) is not None:
        return exact
    values = [as_value(x) for x in operands]
    result = _apply_in(name, operation_type(name, values), *values)
    return precision.remember(result, functools.partial(_apply_in, name, dtypes.float64), values)


def _of_coordinates(name: str, operands: Sequence[Value | Elementwise[Any, Any]]) -> Tensor | None:
    sides = [sized(x, checked=False) if _is_coordinates(x) else x for x in operands]
    exact = [x for x in sides if _is_coordinates(x) or isinstance(x, int | Expr)]
    shapes = [x.shape for x in sides if _is_coordinates(x)]
    if name not in _ON_INDICES or not shapes or len(exact) < len(sides) or any(x != shapes[0] for x in shapes):
        return None

    def element(i: Int) -> Int | Predicate:
        return _ON_INDICES[name](*(_coordinate(x, i) if isinstance(x, pycute.Tensor) else x for x in exact))

    return tabulate(shapes[0], element)


def _apply_in(name: str, dtype: DType, *operands: Operand | np.generic) -> Tensor:
    """Floats narrower than 32 bits are widened for the operation, and its result is rounded once."""
    if (
        name in COMPARISONS
        and dtype in dtypes.INTEGERS
        and (answer := _beyond_range(name, dtype, operands)) is not None
    ):
        return answer
    wide = dtypes.float32 if dtype in NARROW_FLOATS else dtype
    operands = tuple(_rounded_first(x, dtype) for x in operands)
    if name in ("add", "subtract") and isinstance(constant_term := operands[1], int | float):
        plus = constant_term if name == "add" else -constant_term
        if (shifted := packed.decode_plus(operands[0], plus, dtype)) is not None:
            return shifted
    pairs = pairwise(name, dtype, tracer().program.target.sm)
    if pairs is not None and all(_is_exact_in(x, dtype) for x in operands):
        operands = narrow = tuple(as_operand(x, dtype) for x in operands)
        if (result := in_runs(pairs, *narrow)) is not None:
            return result
    arguments = [as_operand(x, wide) for x in operands]
    if name == "pow":
        result = _power(*arguments, dtype=wide)
    else:
        result = compute(_instruction("fma_to_odd" if name == "fma" and wide != dtype else name, wide), *arguments)
    return rounded(result, dtype) if result.dtype == wide != dtype else result


def _instruction(name: str, dtype: DType) -> Instruction:
    try:
        return elementwise(name, dtype)
    except TypeError as error:
        raise TraceError(str(error)) from None


def _beyond_range(name: str, dtype: DType, operands: Sequence[Operand | np.generic]) -> Tensor | None:
    """A comparison with a number that no value of the type reaches, which is alike for all of them, and so for 0."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors or all(not isinstance(x, int) or fits(x, dtype) for x in operands):
        return None
    signs = [max(-1, min(1, int(x))) if isinstance(x, int) else 0 for x in operands]
    return full(tensors[0].shape, bool(MEANINGS[name][1](*signs)))


def _rounded_first(x: Operand | np.generic, dtype: DType) -> Operand | np.generic:
    """A number takes a narrow float's type before it is widened, and so does an index whose range fits that."""
    if dtype not in NARROW_FLOATS:
        return x
    if isinstance(x, Expr) and fits(x, dtype):
        return tabulate(1, lambda _: x, dtype)
    return operand_constant(x, dtype) if is_number(x) else x


def _is_exact_in(x: Operand | np.generic, dtype: DType) -> bool:
    """Whether a 16-bit float holds every value that an operand might have."""
    if not isinstance(x, Tensor | np.generic):
        return not isinstance(x, Expr)
    if x.dtype == dtypes.float8_e8m0fnu:
        return bool(dtype == dtypes.bfloat16)
    return x.dtype == dtype or dtypes.bits(x.dtype) <= 8


def _power(base: Operand, exponent: Operand, *, dtype: DType) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        factor = compute(elementwise("move", dtype), base)
        multiply = functools.partial(compute, elementwise("multiply", dtype))
        return functools.reduce(multiply, [factor] * int(exponent))
    if dtype.kind == "i":  # numpy refuses a negative power of an integer, and the simulator does too.
        rule = "an integer is raised to the negative power {}; convert it to a float first"
        if isinstance(exponent, Tensor):
            for k in loop(exponent.numel, unroll=True):
                require(rule, exponent[k], lo=0, name="exponent")
        elif isinstance(exponent, Expr):
            require(rule, exponent, lo=0, name="exponent")
    return compute(elementwise("pow", dtype), base, exponent)


def rounded(x: Tensor, dtype: DType) -> Tensor:
    """The float32 result of a calculation on narrower floats, in their type. An infinity stays one."""
    if (x.dtype, dtype) == (dtypes.float32, dtypes.float8_e5m2):
        return compute(round_e5m2(tracer().program.target.sm), x)
    return cast(x, dtype)


@overload
def as_operand(x: Tensor, dtype: DType) -> Tensor: ...
@overload
def as_operand(x: Value, dtype: DType) -> Operand: ...
def as_operand(x: Value, dtype: DType) -> Operand:
    """A fragment of this type, or a constant or index that an instruction can take as one."""
    value = as_value(x)
    if isinstance(value, Tensor):
        value = value if value.space == "registers" else value.load()
        return value if value.dtype == dtype else cast(value, dtype)
    if isinstance(value, Expr | Predicate):
        converts = dtypes.bits(dtype) < 32 and is_float(dtype)
        return tabulate(1, lambda _: value, dtype) if converts else value
    number = constant(value.item() if isinstance(value, np.generic) else value, dtype)
    if dtype == dtypes.float8_e8m0fnu:  # No C literal rounds to it.
        return compute(bitcast(dtype, dtypes.uint8), int(np.array(number, dtype).view(np.uint8)))
    return number


def in_registers(x: Value) -> Tensor:
    """A tensor's elements, a number or an index, in registers."""
    value = as_value(x)
    if isinstance(value, Tensor):
        return value if value.space == "registers" else value.load()
    return full(1, value)


def as_fragment(x: Value) -> Tensor:
    """As `in_registers`, and in a type that can be computed with, if its own only stores."""
    fragment = in_registers(x)
    return _as(fragment, common_type([fragment]))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """A new fragment with the elements converted, by the widest instructions that give the same values."""
    x = in_registers(x)
    if dtype in dtypes.PACKED:
        result = temporary(dtype, x.shape)
        assign(result, x, lossy=True)
        return result
    if x.dtype in dtypes.PACKED:
        return _as(packed.decode(x, dtype), dtype)
    if x.dtype == dtype:
        return compute(elementwise("move", dtype), x)
    if dtype == dtypes.float64 and (precise := precision.as_float64(x)) is not None:
        return precise
    sm = tracer().program.target.sm
    if x.dtype in dtypes.FLOAT8S and dtype == dtypes.bfloat16 and convert_pair(dtypes.float16, x.dtype, sm):
        return cast(cast(cast(x, dtypes.float16), dtypes.float32), dtype)
    for instruction in (convert_bytes(dtype, x.dtype, sm), convert_pair(dtype, x.dtype, sm)):
        # Two float32s that are not neighbours would only be parted again by whatever uses them.
        if instruction and (x.dtype != dtypes.float32 or is_vector(x, Layout(x.numel), 2)):
            if (converted := in_runs(instruction, x)) is not None:
                return converted
    return compute(convert(dtype, x.dtype, sm), x)


def _as(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else cast(x, dtype)


def assign(dst: Tensor, value: Value | list[Value] | np.ndarray, lossy: bool = False) -> None:
    """`dst[:] = value`, converting the type unless that would drop a fraction and is not asked to be `lossy`."""
    dst = sized(dst)
    if isinstance(pycute.size(dst), Expr):
        raise TraceError(f"the size of {dst} is known only at run time; assign to its tiles, in an emit.loop")
    given = _listed(value, dst.dtype) if isinstance(value, list | np.ndarray) else as_value(value)
    if not lossy and not is_float(dst.dtype) and isinstance(given, Tensor) and is_float(given.dtype):
        raise TraceError(f"{given} would lose its fractions in {dst}; convert it with .astype")
    if dst.dtype in dtypes.PACKED:
        return _assign_packed(dst, given)
    source = _fitted(as_operand(given, dst.dtype), dst)
    if dst.space != "registers":
        if not isinstance(source, Tensor) or source.numel < dst.numel:
            source = compute(elementwise("move", dst.dtype), source, into=temporary(dst.dtype, dst.shape))
        return copy(source, dst)
    if isinstance(source, Tensor) and source.data is dst.data:
        source = cast(source, dst.dtype)  # the two views may overlap
    compute(elementwise("move", dst.dtype), source, into=dst)


def _fitted(x: Operand, dst: Tensor) -> Operand:
    x = broadcast(x, dst)
    if isinstance(x, Tensor) and x.numel > 1:
        check_shapes(dst, x)
        if dst.numel == 1:
            raise TraceError(f"{x} does not fit in one element")
    return x


def _assign_packed(dst: Tensor, value: Operand | np.generic) -> None:
    if isinstance(value, Tensor) and value.dtype == dst.dtype and value.numel == dst.numel:
        check_shapes(dst, value)
        return copy(value, dst)
    codes = _fitted(_codes(value, dst.dtype), dst)
    if not isinstance(codes, Tensor) or codes.numel < dst.numel:
        codes = compute(elementwise("move", dtypes.uint8), codes, into=temporary(dtypes.uint8, dst.shape))
    held = dst if dst.space == "registers" else in_order_of(dst)
    packed.write_codes(codes, held)
    if held is not dst:
        copy(held, dst)


def _codes(x: Operand | np.generic, dtype: DType) -> Operand:
    """A byte for each element, whose low bits are its value in a 4-bit type. Floats saturate, and integers wrap."""
    if dtype == dtypes.float4_e2m1fn:
        wide = isinstance(x, float) or (isinstance(x, Tensor) and x.dtype == dtypes.float64)
        source = dtypes.float64 if wide else dtypes.float32
        if is_number(x):
            return int(encode_e2m1(source).of(np.array([as_operand(x, source)], source))[0])
        return compute(encode_e2m1(source), as_operand(x, source))
    if isinstance(x, int | float | np.generic):
        return int(constant(x.item() if isinstance(x, np.generic) else x, dtype)) % 16
    if isinstance(x, Tensor) and is_float(x.dtype):
        least = -8 if dtype == dtypes.int4 else 0
        x = apply("minimum", apply("maximum", cast(x, dtypes.int8), least), least + 15)
    return as_operand(x, dtypes.uint8)


def _listed(values: list[Value] | np.ndarray, dtype: DType) -> Tensor:
    """A list of numbers, indices and single elements, or an array of constants, as a fragment."""
    fragment = temporary(dtype, len(values) if isinstance(values, list) else values.shape or 1)
    for i, value in enumerate(values if isinstance(values, list) else values.ravel(order="F")):
        fragment[i] = value
    return fragment


def full(
    shape: Layout | IntTupleLike, value: Value | list[Value] | np.ndarray, dtype: TypeLike | None = None
) -> Tensor:
    """A fragment with every element set to `value`: a number or an index; or a fragment, list or array of them."""
    if dtype is not None and element_type(dtype) == dtypes.tfloat32:
        return full(shape, value, dtypes.float32).astype(dtype)
    if isinstance(value, list):
        values = [as_value(x) for x in value]
        value = [*values]
    elif isinstance(value, np.ndarray):
        values = [as_value(x) for x in value.flat[:1]]
    else:
        values = [value := as_value(value)]
    fragment = temporary(common_type(values) if dtype is None else dtype, shape)
    assign(fragment, value)
    if dtype is None and isinstance(value, float) and constant(value, dtypes.float32) != value:
        precision.remember(fragment, lambda number: full(shape, number, dtypes.float64), values)
    return fragment


def tabulate(
    shape: Layout | IntTupleLike, element: Callable[[Int], Int | Predicate | bool], dtype: TypeLike | None = None
) -> Tensor:
    """The fragment whose `i`-th element is `element(i)`, an integer or a comparison: a mask, say."""
    if isinstance(pycute.size(shape), Expr):
        raise TraceError(f"the size of the shape {shape} is known only at run time; take a tile with local_tile first")
    repeat, i = repeats(pycute.size(shape))
    value = as_value(element(i))
    if not isinstance(value, int | Expr | Predicate):
        raise TraceError(f"emit.tabulate needs integers or comparisons of them, not {value!r}")
    fragment = temporary(common_type([value]), shape)
    tracer().issue(elementwise("move", fragment.dtype), fragment.ref(i), value, repeat=repeat)
    return fragment if dtype is None or element_type(dtype) == fragment.dtype else fragment.astype(dtype)
