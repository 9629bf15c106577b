"""The composition of two plain layouts, decided exactly.

Let A's merged leaves have sizes a0, a1, ..., and call a0, a0*a1, ... its boundaries. A is additive, so that
A(x + y) == A(x) + A(y), unless the sum carries across a boundary. Each leaf of B is therefore cut into pieces that do
not carry on their own, and the result is right if the pieces cannot carry together either. If they can, the carries
may still cancel, and a walk over the reachable remainders decides.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from operator import mul
from typing import Any

from pycute.basis import Basis, scales_of, terms_of
from pycute.coordinates import crd2idx, digits, merged, merged_open
from pycute.errors import LayoutError
from pycute.int_tuple import leaves, product, text, unflatten
from pycute.integers.expr import Int
from pycute.integers.proofs import HOW_TO_DECLARE, Facts, ceil_quotient, divisibility, quotient, same
from pycute.layout import Layout, assemble, has_basis
from pycute.typing import IntTuple, Mode

MAX_STEPS = 1 << 20


class Refusal(Exception):
    """Why there is no result. The public operation adds its name and operands."""

    def of(self, name: str, a: object, b: object) -> LayoutError:
        return LayoutError(f"{name}(A, B) has no result for A = {a}, B = {text(b)}.\n  {self}")


def compose(a: Layout, b: Layout) -> Layout:
    """The layout R, with a shape that refines b's, such that R(i) == a(b(i)). Raises `Refusal` if there is none."""
    if not b._static and has_basis(b):
        parts = _by_basis(a, b)
    elif len(a._modes) == 1:
        step = a._modes[0][1]
        if type(b._shape) is not tuple:
            step *= b._stride
            return assemble(b._shape, step, ((b._shape, step),), a._static and b._static)
        parts = [[(size, step * stride)] for size, stride in b._modes]
    else:
        outer, static = merged_open(a._modes, a._static), a._static and b._static
        parts = (static and _split_evenly(outer, b._modes)) or _split(outer, b._modes, static, b)
    modes: list[Mode] = []
    shape, stride = _nest((b._shape,), iter(parts), modes)
    return assemble(shape[0], stride[0], modes, a._static and b._static)


def _nest(profile: IntTuple, parts: Iterator[list[Mode]], modes: list[Mode]) -> tuple[IntTuple, IntTuple]:
    shape, stride = [], []
    for mode in profile:
        if type(mode) is tuple:
            s, d = _nest(mode, parts, modes)
        else:
            part = next(parts)
            modes += part
            s, d = part[0] if len(part) == 1 else zip(*part)  # noqa: B905
        shape.append(s)
        stride.append(d)
    return tuple(shape), tuple(stride)


def _by_basis(a: Layout, b: Layout) -> list[list[Mode]]:
    """Each term of a stride of b picks a mode of a. The modes are independent, so what they give adds up."""
    parts: dict[int, list[Mode]] = {}
    for path in dict.fromkeys(term.path for _, d in b._modes for term in terms_of(d)):
        target = a
        for i in path:
            if i >= len(target):
                raise Refusal(f"B has a stride along mode {text(path)}, which A lacks.")
            target = target[i]
        along = {i: (s, term.scale) for i, (s, d) in enumerate(b._modes) for term in terms_of(d) if term.path == path}
        for i, part in zip(along, _split(merged_open(target._modes), [*along.values()], False, None), strict=True):
            parts[i] = _added(parts[i], part, b._modes[i]) if i in parts else part
    return [parts.get(i, [mode]) for i, mode in enumerate(b._modes)]


def _added(first: list[Mode], second: list[Mode], leaf: Mode) -> list[Mode]:
    """The leaves of the sum of two layouts of one size, each cut wherever the other is."""
    if len(first) == len(second) == 1:
        return [(first[0][0], first[0][1] + second[0][1])]
    first, second, total = merged(first), merged(second), []
    while first:
        if quotient(second[0][0], first[0][0]) is None:
            first, second = second, first
        (size, stride), (other_size, other_stride) = first.pop(0), second.pop(0)
        times = quotient(other_size, size)
        if times is None:
            raise Refusal(
                f"Divisibility: along B's leaf {leaf[0]}:{leaf[1]}, one mode of A changes step after {size} steps "
                f"and another after {other_size}, and neither number divides the other."
            )
        total.append((size, stride + other_stride))
        if not same(times, 1):
            second.insert(0, (times, other_stride * size))
    return total


def _split_evenly(outer: list[Mode], inner: Sequence[Mode]) -> list[list[Mode]] | None:
    """`_split` in one pass, for the everyday case in which every step of `inner` lies along one leaf of `outer`."""
    last = len(outer) - 1
    room = [extent for extent, _ in outer]  # how many more places along each leaf can be reached without a carry
    parts = []
    for size, stride in inner:
        if stride <= 0 or size == 1:
            return None
        part = []
        k = 0
        for extent, step in outer:
            if k == last:
                part.append((size, step * stride))
            elif stride % extent == 0:
                stride //= extent
            elif (size - 1) * stride < room[k]:
                room[k] -= (size - 1) * stride
                part.append((size, step * stride))
                break
            else:
                length = extent // stride
                if extent % stride or size % length or room[k] <= extent - stride:
                    return None
                room[k] -= extent - stride
                part.append((length, step * stride))
                size //= length
                stride = 1
            k += 1
        parts.append(part)
    return parts


def _split(outer: list[Mode], inner: Sequence[Mode], static: bool, b: Layout | None) -> list[list[Mode]]:
    """For each leaf of `inner`, the leaves of the result."""
    last = outer.pop()[1]
    if not outer:
        return [[(size, last * stride)] for size, stride in inner]
    if not static and not all(type(x) is int for x in (*leaves(tuple(inner)), *(size for size, _ in outer))):
        return _split_symbolic(outer, last, inner)
    period = 1
    for size, _ in outer:
        period *= size
    loads = [0] * len(outer)  # the most that the pieces can add up to below each boundary
    parts = []
    for size, stride in inner:
        if stride == 0 or size == 1:
            parts.append([(size, last * (-(-stride // period) if stride > 0 else stride // period))])
            continue
        if stride < 0:
            return _split_exactly(outer, last, inner, b)
        part = []
        while size > 1:
            length, value, boundary = size, 0, 1
            for extent, step in outer:
                value += step * (stride // boundary % extent)
                boundary *= extent
                rest = stride % boundary
                if rest * (length - 1) >= boundary:
                    length = -(-boundary // rest)
            if size % length:
                return _split_exactly(outer, last, inner, b)
            boundary = 1
            for k, (extent, _) in enumerate(outer):
                boundary *= extent
                loads[k] += (length - 1) * (stride % boundary)
                if loads[k] >= boundary:
                    return _split_exactly(outer, last, inner, b)
            value += last * (stride // period)
            part.append((length, value))
            size //= length
            stride *= length
        parts.append(part)
    return parts


def _split_exactly(outer: list[Mode], last: Int | Basis, inner: Sequence[Mode], b: Layout | None) -> list[list[Mode]]:
    """The slow and complete form of `_split`, for carries and negative strides."""
    walk = _Walk(outer, last)
    pieces = [walk.pieces(size, stride) for size, stride in inner]
    flat = [piece for part in pieces for piece in part]
    wrong = walk.counterexample(flat)
    if wrong is not None:
        index = crd2idx(tuple(wrong), tuple(size for size, _ in flat))
        at = index if b is None else unflatten(digits(index, leaves(b.shape)), b.shape)
        needed = walk.at(sum(c * stride for c, (_, stride) in zip(wrong, flat, strict=True)))
        given = sum(walk.at(stride) * c for c, (_, stride) in zip(wrong, flat, strict=True))
        raise Refusal(
            "Carry between leaves: B's steps add up to cross from one mode of A into the next.\n"
            f"  Counterexample: at {text(at)}, A(B(c)) = {needed}, but the steps taken one by one give {given}."
            + walk.hint
        )
    return [
        [(size, walk.at(step)) for size, step in part]
        or [(1, last * (-(-stride // walk.period) if stride > 0 else stride // walk.period))]
        for part, (_, stride) in zip(pieces, inner, strict=True)
    ]


class _Walk:
    """Evaluates A at a bounded number of points. For x >= 0, A(x + period) - A(x) is the same everywhere."""

    def __init__(self, outer: list[Mode], last: Int | Basis) -> None:
        self.outer: list[tuple[int, Int | Basis]] = outer
        self.last = last
        self.boundaries: list[int] = list(accumulate((size for size, _ in outer), mul))
        self.period = self.boundaries[-1]
        self.steps = count(step=len(outer))
        known = all(type(scale) is int for d in (last, *(d for _, d in outer)) for scale in scales_of(d))
        self.hint = "" if known else "\n  A result with symbols must be right for every value that they can take."

    def at(self, x: int) -> Any:
        if next(self.steps) > MAX_STEPS:
            raise Refusal(f"B carries between A's modes, and checking that passes the limit of {MAX_STEPS} steps.")
        sign, x = (-1, -x) if x < 0 else (1, x)
        total: Any = 0
        for size, stride in self.outer:
            total += stride * (x % size * sign)
            x //= size
        return total + self.last * (x * sign)

    def pieces(self, size: int, stride: int) -> list[Mode]:
        """Cut one leaf of B wherever A stops being linear along it."""
        found = []
        leaf, taken = f"{size}:{stride}", 1
        while size > 1:
            length = self._linear_run(size, stride)
            if size % length:
                raise Refusal(
                    f"Divisibility: along B's leaf {leaf}, A changes step after {taken * length} elements, "
                    f"which does not divide {taken * size}.\n"
                    f"  Counterexample: at {taken * length} along that leaf A(B(c)) = {self.at(length * stride)}, "
                    f"but the same step again gives {self.at(stride) * length}." + self.hint
                )
            found.append((length, stride))
            size, stride, taken = size // length, stride * length, taken * length
        return found

    def _linear_run(self, size: int, stride: int) -> int:
        step, stride = self.at(abs(stride)), abs(stride)
        rests = [(boundary, stride % boundary) for boundary in self.boundaries if stride % boundary]
        i = 0
        while rests and i < min(size, self.period):
            i += min(-((i * rest % boundary - boundary) // rest) for boundary, rest in rests)  # on to the next carry
            if i < size and not same(self.at(i * stride), step * i):
                return i
        return size

    def counterexample(self, pieces: list[Mode]) -> list[int] | None:
        """A coordinate of the pieces at which A is not the sum of its steps, if there is one."""
        if all(stride <= 0 for _, stride in pieces):
            pieces = [(size, -stride) for size, stride in pieces]
        one_sign = all(stride >= 0 for _, stride in pieces)
        steps = [self.at(stride) for _, stride in pieces]
        corner = [size - 1 for size, _ in pieces]
        end = sum(c * stride for c, (_, stride) in zip(corner, pieces, strict=True))
        if not same(self.at(end), sum(step * c for c, step in zip(corner, steps, strict=True))):
            return corner
        if one_sign and not self._can_carry(pieces):
            return None
        if not one_sign and self._signs_apart(pieces):
            return None
        reached: dict[int, list[int]] = {0: []}
        for j, ((size, stride), step) in enumerate(zip(pieces, steps, strict=True)):
            frontier = reached = {x: [*coord, 0] for x, coord in reached.items()}
            for c in range(1, size):
                following = {}
                for x, coord in frontier.items():
                    if not same(self.at(x + stride), self.at(x) + step):
                        return [*coord[:j], c] + [0] * (len(pieces) - j - 1)
                    y = (x + stride) % self.period if one_sign else x + stride
                    if y not in reached:
                        following[y] = [*coord[:j], c]
                if not following:
                    break
                reached.update(following)
                frontier = following
        return None

    def _can_carry(self, pieces: list[Mode]) -> bool:
        return any(sum((s - 1) * (d % boundary) for s, d in pieces) >= boundary for boundary in self.boundaries)

    def _signs_apart(self, pieces: list[Mode]) -> bool:
        """Whether strides of both signs all stay inside one leaf of A, where it is linear."""
        reaches: list[int] = [(size - 1) * stride for size, stride in pieces]
        for boundary in self.boundaries:
            if any(stride % boundary for _, stride in pieces):
                return max(sum(r for r in reaches if r > 0), -sum(r for r in reaches if r < 0)) < boundary
        return True


def _split_symbolic(outer: list[Mode], last: Int | Basis, inner: Sequence[Mode]) -> list[list[Mode]]:
    """`_split` where sizes, or B's strides, are symbolic: every cut and every absence of a carry needs a proof."""
    facts = Facts(size for size, _ in (*outer, *inner))
    period = product([size for size, _ in outer])
    whole = [times for _, stride in inner if (times := quotient(stride, period)) is not None]
    if len(whole) == len(inner):
        return [[(size, last * times)] for (size, _), times in zip(inner, whole, strict=True)]
    moving = [stride for size, stride in inner if not same(size, 1)]
    if not all(facts.at_least(stride, 0) for stride in moving):
        if not all(facts.at_least(0, stride) for stride in moving):
            raise Refusal(f"B's strides {text(tuple(moving))} must be known to have one sign. {HOW_TO_DECLARE}")
        outer, last = [(size, -stride) for size, stride in outer], -last
        inner = [(size, -stride) for size, stride in inner]
    loads: list[Int] = [0] * len(outer)
    parts = []
    for size, stride in inner:
        if same(size, 1):
            parts.append([(1, last * ceil_quotient(stride, period))])
            continue
        part: list[Mode] = []
        value: Any = 0  # what the leaves of A that are already passed add to each step
        for k, (extent, step) in enumerate(outer):
            times = quotient(stride, extent)
            if times is not None:
                stride = times
                continue
            times, digit = divmod(stride, extent) if type(stride) is type(extent) is int else (0, stride)
            if facts.at_least(extent - 1, (size - 1) * digit):
                loads[k] += (size - 1) * digit
                value, stride = value + step * digit, times
                continue
            length = quotient(extent, stride)
            rest = None if length is None else quotient(size, length)
            if rest is None or not same(value, 0):
                if length is not None and type(size) is not int:
                    need = divisibility(size, length)
                else:
                    need = divisibility(extent, stride if length is None else size * stride)
                raise Refusal(
                    f"Divisibility: B's leaf {size}:{stride} meets A's leaf {extent}:{step}, which needs {need} "
                    f"or {(size - 1) * stride} < {extent}, and neither is known.\n  {HOW_TO_DECLARE}"
                )
            part.append((length, step * stride))
            loads[k] += extent - stride
            size, stride = rest, 0 if same(rest, 1) else 1
        if not same(size, 1):
            part.append((size, value + last * stride))
        parts.append(part)
    for load, (extent, step) in zip(loads, outer, strict=True):
        if not facts.at_least(extent - 1, load):
            raise Refusal(
                f"Carry between leaves: together B's leaves reach {load} in A's leaf {extent}:{step}, "
                f"and {load} < {extent} is not known.\n  {HOW_TO_DECLARE}"
            )
    return parts
