"""The program that tracing records, which the CUDA printer and the simulator both read.

There is one kind of work, `Op`, inside structured control flow. An `Op` applies one instruction to a whole fragment:
it repeats over a variable, and each of its addresses is a layout evaluated at that variable. The printer makes that
an unrolled loop, and the simulator one numpy operation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeAlias

from emit.dtypes import DType, int64
from emit.target import Target
from pycute import ComposedLayout, Layout
from pycute.integers.expr import Expr, Int, Predicate, Var, bounds, width

if TYPE_CHECKING:
    from emit.isa.instruction import Instruction, Operand


class MemorySpace(str):
    """Where a buffer lives, and what follows from that. It equals its name, which is how the language shows it.

    A new space is one more record, with instructions whose operands are of its kind.

    >>> SHARED == "shared", SHARED.owner
    (True, 'block')
    """

    owner: Literal["thread", "block", "grid"]  # who has one copy of it between them
    addressed: bool  # an offset into it may be known only at run time
    reserved: bool  # the kernel sets it aside, so its size is known while tracing

    def __new__(cls, name: str, owner: Literal["thread", "block", "grid"], addressed: bool, reserved: bool) -> Self:
        space = super().__new__(cls, name)
        space.owner, space.addressed, space.reserved = owner, addressed, reserved
        return space

    def __reduce__(self) -> str:
        return self.upper()  # the constant of this module, so that a copy is the same object


GLOBAL = MemorySpace("global", owner="grid", addressed=True, reserved=False)
SHARED = MemorySpace("shared", owner="block", addressed=True, reserved=True)
REGISTERS = MemorySpace("registers", owner="thread", addressed=False, reserved=True)
SPACES = {str(space): space for space in (GLOBAL, SHARED, REGISTERS)}
Space: TypeAlias = MemorySpace


class Line(NamedTuple):
    """Where in the kernel's Python source a statement was traced."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(eq=False)
class Buffer:
    """Memory with an element type. A floating-point or boolean parameter is a register buffer of one element."""

    name: str
    space: Space
    dtype: DType
    layout: Layout | ComposedLayout  # exactly the offsets that may be touched. Global ones hold parameters.
    align: int  # bytes; what the address of offset 0 is a multiple of
    size: int = 0  # elements reserved, in shared memory or registers
    start: int = 0  # bytes from the start of the block's shared memory. Shared buffers may overlap on purpose.
    address: Int | None = None  # of a global buffer that is no parameter: its pointer, as an integer
    within: tuple[Buffer, ...] = ()  # the parameters that such a pointer may point into

    def __post_init__(self) -> None:
        self.space = SPACES[self.space]  # Released programs give the space's name.

    @property
    def plain(self) -> Layout:
        """Its layout, without any swizzle."""
        return self.layout if isinstance(self.layout, Layout) else self.layout.layout

    @property
    def label(self) -> str:
        """What a message calls it. It has no name if no Python variable ever held it."""
        return self.name or f"<unnamed {self.dtype}>"


@dataclass(frozen=True, slots=True)
class Ref:
    """The place `offset` elements into a buffer. The instruction's operand says how many elements start there."""

    buffer: Buffer
    offset: Int = 0
    recast: DType | None = None  # the type of the elements that `offset` counts, if it is not the buffer's

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype if self.recast is None else self.recast

    # Released programs reach this through `Launch.program`, and take it for a named tuple of two fields.
    def __iter__(self) -> Iterator[Buffer | Int]:
        return iter((self.buffer, self.offset))

    def _replace(self, *, offset: Int) -> Ref:
        return Ref(self.buffer, offset, self.recast)


class Matrix(NamedTuple):
    """A wgmma descriptor: `bits`, with the shared-memory address of `start` encoded in the low 14."""

    start: Ref
    bits: int


class Im2col(NamedTuple):
    """The windows of a convolution, whose corners an im2col map walks. Each tuple has the innermost dimension first."""

    lower: tuple[int, ...]  # where the first corner lies
    upper: tuple[int, ...]  # corners stay below the image's size plus this
    steps: tuple[int, ...]


@dataclass(eq=False)
class TensorMap:
    """A parameter that the host encodes for TMA. Dimension 0 is contiguous; integers depend on parameters alone."""

    name: str
    start: Ref
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]  # in elements, one for each dimension; the first is 1
    box: tuple[int, ...]
    swizzle: int  # the span in bytes: 0, 32, 64 or 128
    tf32: bool = False  # round float32 to tf32 while loading
    # With this, the dimensions are channels, those of an image, and images; and the box is channels by pixels.
    im2col: Im2col | None = None


Argument: TypeAlias = "Ref | Matrix | TensorMap | Int | Predicate | float | bool"


@dataclass(eq=False)
class Op:
    """`instruction(*arguments)`, for each value of `repeat` (0 to `repeat.hi`), wherever `guard` holds.

    The repeats are independent: none reads what another writes. Register offsets depend only on `repeat` and on the
    variables of unrolled loops.
    """

    line: Line
    instruction: Instruction
    arguments: tuple[Argument, ...]
    repeat: Var | None = None
    guard: Predicate | None = None


@dataclass(eq=False)
class Declare:
    """A buffer comes into being: registers that hold nothing yet, or global memory at its `address`.

    In a loop this happens on every pass.
    """

    line: Line
    buffer: Buffer


@dataclass(eq=False)
class Let:
    """Give `var` a value: an integer, or what a register holds now. Its range and divisor are the author's promise."""

    line: Line
    var: Var
    value: Int | Ref
    rule: str = ""  # If the promise is the language's own: what to say when it is broken, with {} for the value.


@dataclass(eq=False)
class Comment:
    line: Line
    text: str


@dataclass(eq=False)
class Loop:
    """`for var in range(start, stop, step)`, with a step whose sign is known. Threads may differ in all three."""

    line: Line
    var: Var
    start: Int
    stop: Int
    step: Int
    unroll: int | bool | None = None  # True: fully, and then the bounds are constants. None: the compiler's choice.
    body: list[Statement] = field(default_factory=list)

    @property
    def descends(self) -> bool:
        return bounds(self.step)[1] <= 0


@dataclass(eq=False)
class If:
    line: Line
    condition: Predicate
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class While:
    """Run `head`; leave unless `condition` holds; run `body`; and again."""

    line: Line
    condition: Predicate
    head: list[Statement] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Exit:
    """The threads that come here end, from any depth of branches and loops."""

    line: Line


class Narrowing(NamedTuple):
    """A copy that fell short of whole vectors."""

    line: Line
    buffer: Buffer
    access: str  # "read" or "write"
    bits: int  # of each access
    reason: str


Statement: TypeAlias = Op | Declare | Let | Comment | Loop | If | While | Exit
Parameter: TypeAlias = Buffer | Var | TensorMap


@dataclass(eq=False)
class Program:
    """One kernel, specialised and traced."""

    name: str
    target: Target
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    min_blocks: int = 1  # that must fit on an SM; caps the registers
    doc: str = ""
    # In the order of the CUDA signature. A Var is an int if its range fits one, and otherwise a long long.
    parameters: list[Parameter] = field(default_factory=list)
    # The hardware's own variables, by CUDA name: threadIdx.x, blockIdx.y, gridDim.z and so on. Clusters and warps are
    # derived from these, x fastest.
    builtins: dict[str, Var] = field(default_factory=dict)
    shared: list[Buffer] = field(default_factory=list)  # all dynamic; its start is a multiple of 1024 bytes
    body: list[Statement] = field(default_factory=list)
    names: dict[Expr | Predicate, str] = field(default_factory=dict)  # what the author called each, for the printer
    dependent: bool = False  # it waits for earlier grids itself, so it may be launched before they end
    narrowings: list[Narrowing] = field(default_factory=list)  # for the report
    spread: bool = False  # no SM may take more than its share of a small grid

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def shared_bytes(self) -> int:
        return max((buffer.start + buffer.size * buffer.dtype.itemsize for buffer in self.shared), default=0)


def blocks(statement: Statement) -> tuple[list[Statement], ...]:
    """The lists of statements directly inside this one."""
    match statement:
        case Loop():
            return (statement.body,)
        case If():
            return statement.body, statement.otherwise
        case While():
            return statement.head, statement.body
    return ()


def walk(body: list[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too, in the order written."""
    stack = [iter(body)]
    while stack:
        for statement in stack[-1]:
            yield statement
            if inner := blocks(statement):
                stack += map(iter, reversed(inner))
                break
        else:
            stack.pop()


def references(op: Op) -> Iterator[tuple[Operand, Ref]]:
    """The operands that lie in a buffer, each with its place."""
    for operand, argument in zip(op.instruction.operands.values(), op.arguments, strict=True):
        place = argument.start if isinstance(argument, Matrix | TensorMap) else argument
        if isinstance(place, Ref):
            yield operand, place


def writes(body: list[Statement]) -> Iterator[tuple[Operand, Buffer]]:
    """Each operand that is written, with its buffer; and for a pointer, again with each array that it may lead into."""
    for op in walk(body):
        for operand, ref in references(op) if isinstance(op, Op) else ():
            if "w" in operand.access:
                yield from ((operand, buffer) for buffer in (ref.buffer, *ref.buffer.within))


def demands(statement: Statement) -> Iterator[tuple[Int | Predicate, int | None]]:
    """The integers and predicates that a statement takes, apart from a guard.

    Each comes with None if it must be exact, or else with how many of its low bits matter: an index wraps when it
    becomes an integer of another type.
    """
    values: Sequence[Argument | None] = ()
    match statement:
        case Op():
            for operand, x in zip(statement.instruction.operands.values(), statement.arguments, strict=True):
                if isinstance(x, Expr | Predicate):
                    yield x, low_bits(operand.dtype)
            values = [x for x in statement.arguments if isinstance(x, Ref | Matrix)]
        case Let():
            values = (statement.value,)
        case Declare():
            values = (statement.buffer.address,)
        case Loop():
            values = statement.start, statement.stop, statement.step
        case If() | While():
            values = (statement.condition,)
    for value in values:
        place = value.start if isinstance(value, Matrix) else value
        if isinstance(found := place.offset if isinstance(place, Ref) else place, Expr | Predicate):
            yield found, None


def low_bits(dtype: DType) -> int | None:
    """How many bits of an index an operand of this type keeps, or None if it takes the whole value."""
    return 8 * dtype.itemsize if dtype.kind in "iu" and dtype != int64 else None


def integers(statement: Statement) -> list[Int | Predicate]:
    """Every integer and predicate that a statement reads."""
    found = [x for x, _ in demands(statement)]
    return [statement.guard, *found] if isinstance(statement, Op) and statement.guard is not None else found


def fits_int32(x: Int) -> bool:
    return width(x) == 32
