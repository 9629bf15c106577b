"""Keeps a user's function as it is now, since thread-level code is written only once the whole kernel is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Set
from types import CellType, FunctionType, ModuleType
from typing import TypeVar, cast

from emit import ir
from emit.lang.trace import TraceError, tracer
from emit.lang.watch.bytecode import bytecode
from emit.lang.watch.contents import MISSING, rule_for
from emit.lang.watch.origins import OURS
from emit.lang.watch.run import owner_of
from emit.lang.watch.snapshot import same

_Function = TypeVar("_Function", bound=Callable[..., object])
_Place = tuple[str, Callable[[], object]]  # a name, and what gives the value there now


def as_it_stands(function: _Function, line: ir.Line) -> _Function:
    """A copy that later assignments to the variables which it captures do not reach.

    A change to anything else that it names is refused.
    """
    kept = cast(_Function, _Copier(function).copy(function))
    before = [(name, getter, getter()) for name, getter in _Reach(kept).places]

    def check(program: ir.Program) -> None:
        for name, getter, old in before:
            if not same(old, getter()):
                raise TraceError(
                    f"this function runs only once the whole kernel is traced, and {name!r} changes before then; "
                    "pass its value as an argument",
                    line,
                )

    tracer().finishers.append(check)
    return kept


class _Reach:
    """The user's functions that a value leads to, and the places that their code names."""

    def __init__(self, value: object) -> None:
        self._names: set[str] = set()
        count = -1
        while count < len(self._names):
            count, pending, seen = len(self._names), [("the function", value)], set()
            self.functions: list[FunctionType] = []
            self.places: list[_Place] = []
            for label, part in pending:
                if id(part) not in seen:
                    seen.add(id(part))
                    found = list(self._places_in(part, label))
                    self.places += found
                    pending += [(name, getter()) for name, getter in found]
                    pending += [(label, item) for item in part] if type(part) is tuple else []

    def _places_in(self, value: object, label: str) -> Iterator[_Place]:
        rule, owner = rule_for(type(value)), owner_of(value)
        if type(value) is str:
            self._names.add(value)
        elif isinstance(value, FunctionType) and owner is None:
            self.functions.append(value)
            names = bytecode(value.__code__).names
            self._names |= names.read
            yield from _members(value.__globals__, names.globals & names.read)
            yield from _attributes(value, names.read | {"__defaults__"})
        elif isinstance(value, dict):
            whole = not self._names.isdisjoint({"items", "values"})
            yield from _members(value, {key for key in value if whole or type(key) is not str or key in self._names})
        elif isinstance(value, type | ModuleType):
            for holder in getattr(value, "__mro__", (value,)):
                yield from _members(vars(holder) if owner_of(holder) is None else {}, self._names | {"__call__"})
        elif owner not in OURS and type(value) is not tuple:
            yield from _attributes(value, self._names)
            if (items := rule.items) is not None:
                yield label, lambda: tuple(items(value))
            if owner is None:
                yield label, functools.partial(type, value)


def _attributes(value: object, names: Set[str]) -> Iterator[_Place]:
    if (read := rule_for(type(value)).attributes) is not None:
        for name in sorted(names & read(value).keys()):
            yield name, functools.partial(lambda name: read(value).get(name, MISSING), name)


def _members(holder: Mapping[str, object], names: Set[str]) -> Iterator[_Place]:
    return ((str(name), functools.partial(holder.get, name, MISSING)) for name in holder if name in names)


class _Copier:
    def __init__(self, function: object) -> None:
        self._functions: dict[int, FunctionType] = {}
        # A variable that these functions assign themselves stays shared.
        self._cells = {
            id(cell): cell
            for each in _Reach(function).functions
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
            if name in bytecode(each.__code__).names.written
        }

    def copy(self, value: object) -> object:
        if type(value) is functools.partial:
            return functools.partial(
                cast(FunctionType, self.copy(value.func)), *map(self.copy, value.args), **value.keywords
            )
        if not isinstance(value, FunctionType) or not value.__closure__ or owner_of(value):
            return value
        if id(value) not in self._functions:
            fresh = [cell for cell in value.__closure__ if id(cell) not in self._cells and cell != CellType()]
            self._cells |= {id(cell): CellType() for cell in fresh}
            cells = tuple(self._cells.get(id(cell), cell) for cell in value.__closure__)
            copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
            copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
            self._functions[id(value)] = copy
            for cell in fresh:
                self._cells[id(cell)].cell_contents = self.copy(cell.cell_contents)
        return self._functions[id(value)]
