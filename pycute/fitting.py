"""The search for a layout that passes through given points: how `left_inverse` answers where no recipe does.

Every layout is `R(x) = sum(w[k] * (x // p[k]))` for boundaries 1 = p[0], p[1], ..., each a multiple of the one before.
Splitting a leaf changes nothing, so each ratio can be taken to be prime. Once the boundaries are chosen, a pair of
neighbouring points is one linear equation in the integers `w`. A pair that lies between two multiples of a boundary
says nothing about later weights, so its equation is imposed as soon as that boundary is tried, which prunes the search.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate, count, pairwise
from math import isqrt
from operator import mul

from pycute.compose import Refusal
from pycute.typing import Mode

MAX_STEPS = 1 << 18

Pair = tuple[int, int, int]  # two neighbouring points, and how much R rises from one to the other
# The weights that are still possible: the first vector, plus any integer combination of the others.
Solutions = list[list[int]]


def layout_through(points: Mapping[int, int]) -> list[Mode] | None:
    """The leaves of a layout R with `R(x) == points[x]`, or None if there is none. Raises `Refusal` past the limit."""
    folded = {0: 0}
    for x, y in points.items():
        x, y = (x, y) if x >= 0 else (-x, -y)
        if folded.setdefault(x, y) != y:
            return None
    pairs = [(x, y, folded[y] - folded[x]) for x, y in pairwise(sorted(folded))]
    found = _Search().extend([1], [[0], [1]], pairs)
    if found is None:
        return None
    boundaries, weights = found
    sizes = [high // low for low, high in pairwise(boundaries)] + [max(folded) // boundaries[-1] + 1]
    strides = accumulate(range(1, len(sizes)), lambda d, k: d * sizes[k - 1] + weights[k], initial=weights[0])
    return list(zip(sizes, strides, strict=True))


class _Search:
    def __init__(self) -> None:
        self._steps = count()

    def _step(self) -> None:
        if next(self._steps) > MAX_STEPS:
            raise Refusal(f"The search for a layout passes the limit of {MAX_STEPS} steps.")

    def extend(
        self, boundaries: list[int], solutions: Solutions, pairs: list[Pair]
    ) -> tuple[list[int], list[int]] | None:
        """Boundaries that begin with these, and weights, that satisfy `pairs` too."""
        solutions_if_last, broken = self._imposed(boundaries, solutions, iter(pairs))
        if broken is None:
            return boundaries, solutions_if_last[0]
        last = boundaries[-1]
        for ratio in range(2, broken // last + 1):
            self._step()
            if any(ratio % factor == 0 for factor in range(2, isqrt(ratio) + 1)):
                continue
            boundary = last * ratio
            within = (pair for pair in pairs if pair[0] // boundary == pair[1] // boundary)
            narrowed, contradiction = self._imposed(boundaries, solutions, within)
            if contradiction is None:
                across = [pair for pair in pairs if pair[0] // boundary != pair[1] // boundary]
                widened = [*([*vector, 0] for vector in narrowed), [0] * len(boundaries) + [1]]
                found = self.extend([*boundaries, boundary], widened, across)
                if found is not None:
                    return found
        return None

    def _imposed(
        self, boundaries: list[int], solutions: Solutions, pairs: Iterator[Pair]
    ) -> tuple[Solutions, int | None]:
        """The solutions that satisfy the pairs; and, if none does, the point at which that became so."""
        for x, y, rise in pairs:
            self._step()
            crossings = [y // boundary - x // boundary for boundary in boundaries]
            narrowed = _solved(solutions, crossings, rise)
            if narrowed is None:
                return solutions, y
            solutions = narrowed
        return solutions, None


def _solved(solutions: Solutions, factors: list[int], total: int) -> Solutions | None:
    """The solutions whose inner product with `factors` is `total`, by Euclid's algorithm on the free vectors."""
    start, *free = solutions
    missing = total - sum(map(mul, start, factors))
    pivot, gain = [0] * len(start), 0
    idle = []
    for vector in free:
        value = sum(map(mul, vector, factors))
        while value:
            times = gain // value
            pivot, vector = vector, [p - times * v for p, v in zip(pivot, vector, strict=True)]
            gain, value = value, gain - times * value
        if any(vector):
            idle.append(vector)
    if not gain:
        return None if missing else solutions
    if missing % gain:
        return None
    return [[s + missing // gain * p for s, p in zip(start, pivot, strict=True)], *idle]
