"""A Python call, sorted into the arrays and numbers that change from call to call, and a key for all the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emit import dtypes
from emit.arrays import array
from emit.arrays.view import Scalar, View
from emit.compiler.keys import fingerprint
from emit.compiler.specialise import is_number, map_arguments, map_leaves, number_type
from pycute.layout import LayoutBase


class Bound(NamedTuple):
    """A call with a `View` for each array and a `Scalar` for each run-time number."""

    function: Callable[..., Any]
    args: tuple[object, ...]
    keywords: dict[str, object]
    extra: Any  # whatever the maker of the call hands to its own planner


class Arguments:
    """Arrays count wherever they stand, and floats and numpy scalars where they are positional.

    `function` gives the arguments their names. It and `extra` are part of the key, and otherwise just handed on.
    """

    __slots__ = ("_call", "arrays", "key", "rest", "scalars")

    def __init__(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        keywords: dict[str, object],
        extra: object = None,
    ) -> None:
        self._call = function, args, keywords, extra
        self.arrays: list[object] = []
        self.scalars: list[Any] = []
        rest: list[object] = [function, extra, len(args)]
        for value in args:  # The commonest kinds are settled here, at a tenth of the cost.
            kind: type = type(value)
            if kind is int:
                rest.append(value)
            elif kind is float:
                self.scalars.append(value)
                rest.append(float)
            elif array.is_array_type(kind):
                self.arrays.append(value)
                rest.append(View)
            else:
                rest.append((map_leaves("", value, True, self._take),))
        for name in sorted(keywords):
            value = keywords[name]
            rest += name, value if type(value) is int else map_leaves("", value, False, self._take)
        self.rest = tuple(rest)
        self.key = fingerprint(self.rest)

    def _take(self, name: str, value: object, positional: bool) -> object:
        if positional and is_number(value):
            self.scalars.append(value)
            return Scalar, type(value)
        if found := _split(value):
            self.arrays.append(found[0])
            return View, *found[1:]
        return value

    def names(self) -> list[str]:
        """What errors call the arrays."""
        found: list[str] = []

        def note(name: str, value: object, positional: bool) -> object:
            if _split(value):
                found.append(name)
            return value

        map_arguments(*self._call[:3], note)
        return found

    def with_constants(self) -> Bound:
        """For a call that a planner makes, whose arrays are views already and whose numbers are known."""
        function, args, keywords, extra = self._call
        views = [x for x in self.arrays if isinstance(x, View)]

        def put(name: str, value: object, positional: bool) -> object:
            return np.float64(value) if positional and type(value) is float and _has_doubles(views) else value

        return Bound(function, *map_arguments(function, args, keywords, put), extra)

    def bind(self, views: Sequence[View]) -> Bound:
        unused, slots = iter(views), itertools.count()
        doubles = _has_doubles(views)

        def put(name: str, value: object, positional: bool) -> object:
            if positional and is_number(value):
                return Scalar(next(slots), dtypes.float64 if doubles and type(value) is float else number_type(value))
            if found := _split(value):
                _, layout, offset = found
                return next(unused) if layout is None else next(unused).with_layout(layout, offset)
            return value

        function, args, keywords, extra = self._call
        return Bound(function, *map_arguments(function, args, keywords, put), extra)


def _has_doubles(views: Sequence[View]) -> bool:
    """Beside these, a float is a float64, since a float32 would silently cost them 29 bits."""
    return any(view.dtype in (dtypes.float64, dtypes.complex128) for view in views)


def _split(value: object) -> tuple[object, LayoutBase | None, int] | None:
    """As `array.split_layout`, but a view, which stands for an array in `plan` and in a planner, counts as one."""
    return (value, None, 0) if isinstance(value, View) else array.split_layout(value)
