"""A record of Python state, to any depth, from which to tell afterwards what has changed in it."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Container, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np

import pycute
from emit.lang.watch.caches import Caching, remembered
from emit.lang.watch.contents import MISSING, rule_for
from emit.lang.watch.origins import OURS, library_of, library_of_class
from pycute import Expr

Scope: TypeAlias = dict[str, object]

_SCALARS = (int, float, complex, str, bytes, np.generic)
_NOTEBOOKS = (int, float, str, list, dict, set, collections.deque, collections.Counter, collections.defaultdict)
_RUN_TIME_VALUES = ("emit.lang", "emit.tile", "pycute.integers")


class Change(NamedTuple):
    name: str  # of the variable through which it is reached
    old: object
    assigned: bool = True  # It is the variable itself that has changed, and not something that it holds.


class Entry(NamedTuple):
    """Something that has been put in a cache."""

    name: str
    key: object
    value: object


class _Held(NamedTuple):
    """What an object held. A module's or a class's attributes are a namespace, in which only what is named counts."""

    value: object
    attributes: Mapping[str, object]
    items: Mapping[object, object] | tuple[object, ...]
    is_namespace: bool = False


class Snapshot:
    def __init__(self, named: Container[str], caching: Caching) -> None:
        self._named = named  # every name in the code that has run, which goes on growing
        self._caching = caching
        self._roots: list[tuple[str, object]] = []
        self._globals: dict[tuple[int, str], tuple[Scope, object]] = {}
        self._direct: set[tuple[int, str]] = set()
        self._held: dict[int, _Held] = {}
        self._namespaces: list[_Held] = []
        self._differences: dict[int, list[tuple[object, object]]] = {}  # for each object: each label and its old value
        # The dicts that have changed only as a cache does, by new entries or in order, and those entries.
        self._filled: dict[int, dict[object, object]] = {}
        self._rebound: list[Change] = []
        self._made: list[Entry] = []  # the attributes and globals that were None or missing
        self._results: dict[object, dict[object, object]] = {}  # of each function under `lru_cache`

    def add(self, name: str, value: object) -> None:
        self._roots.append((name, value))
        self._hold([value])

    def remove(self, name: str, value: object) -> None:
        """Take back one `add`. The value still counts if something else holds it."""
        del self._roots[next(i for i, root in enumerate(self._roots) if root[0] == name and root[1] is value)]

    def add_globals(self, scope: Scope, names: frozenset[str], *, direct: bool = False) -> None:
        """Add what a function names, before it has run. `direct` is for one that is running already."""
        for name in sorted(names):
            if (id(scope), name) not in self._globals and name in scope:
                self._globals[id(scope), name] = scope, scope[name]
                self.add(name, scope[name])
            if direct:
                self._direct.add((id(scope), name))

    def add_members(self, names: frozenset[str]) -> None:
        """Look into these members of the modules and classes met so far."""
        self._hold([held.attributes[name] for held in self._namespaces for name in held.attributes.keys() & names])

    def _hold(self, pending: list[object]) -> None:
        for value in pending:
            # The library never moves a tensor in place, so its own kernels are spared the cost of looking.
            if id(value) not in self._held and (held := _contents(value, views=bool(self._named))):
                self._held[id(value)] = held
                if held.is_namespace:
                    self._namespaces.append(held)
                elif (
                    type(value) is functools._lru_cache_wrapper
                    and library_of(getattr(value.__wrapped__, "__globals__", {})) is None
                ):
                    self._results[value] = remembered(value)
                pending += [part for _, part in self._parts(held)]

    def _parts(self, held: _Held) -> Iterator[tuple[object, object]]:
        for name, part in held.attributes.items():
            if not held.is_namespace or name in self._named:
                yield name, part
        if library_of_class(type(held.value)) is None:
            yield None, type(held.value)
        items = held.items
        # A long table of numbers is passed over at the speed of C.
        if any(map(_has_contents, set(map(type, items.values() if isinstance(items, Mapping) else items)))):
            yield from items.items() if isinstance(items, Mapping) else ((None, item) for item in items)

    def compare(self) -> bool:
        """Note how things differ now, and say whether they do."""
        for key, held in self._held.items():
            now = _contents(held.value, views=True)
            assert now is not None
            self._made += self._made_on_demand(held, now)
            if found := [*self._changed_attributes(held, now), *self._changed_items(held, now)]:
                self._differences[key] = found
            elif isinstance(now.items, Mapping) and not same(tuple(held.items), tuple(now.items)):
                self._filled[key] = {name: x for name, x in now.items.items() if name not in held.items}
        for key_, (scope, old) in self._globals.items():
            new = scope.get(key_[1], MISSING)
            made_on_demand = self._caching.tests and old is None and key_ not in self._direct and _is_worth_caching(new)
            if made_on_demand:
                self._made.append(Entry(key_[1], None, new))
            elif not same(old, new):
                self._rebound.append(Change(key_[1], old))
        return bool(self._differences or self._filled or self._rebound)

    def _changed_items(self, held: _Held, now: _Held) -> Iterator[tuple[object, object]]:
        if not isinstance(held.items, Mapping) or not isinstance(now.items, Mapping):
            if len(held.items) != len(now.items):
                yield None, MISSING
            elif not same(held.items, now.items):
                yield from ((None, old) for old, new in zip(held.items, now.items, strict=True) if not same(old, new))
            return
        for key, old in held.items.items():
            if not same(old, now.items.get(key, MISSING)):
                yield None, old
        for key in now.items.keys() - held.items.keys():
            # A dict may gain entries as a cache does, but not as a tally or a set of flags does.
            new = now.items[key]
            is_cached = _is_worth_caching(new) or (self._caching.tests and not isinstance(new, bool))
            if not (is_cached or _is_run_time(new)) or hasattr(held.value, "__missing__"):
                yield None, MISSING

    def _changed_attributes(self, held: _Held, now: _Held) -> Iterator[tuple[object, object]]:
        for name, old in held.attributes.items():
            if self._differs(name, old, now) and (not held.is_namespace or name in self._named):
                yield name, old
        kind = held.value if isinstance(held.value, type) else type(held.value)
        for name in now.attributes.keys() - held.attributes.keys():
            # A new attribute is like a new variable, unless code could have seen that it was missing.
            bases = (vars(base) for base in kind.__mro__ if base is not held.value)
            default = next((members[name] for members in bases if name in members), MISSING)
            if default is MISSING or hasattr(default, "__get__"):
                probed = "getattr" in self._named or "hasattr" in self._named
                is_flag = probed and name in self._named and isinstance(now.attributes[name], _SCALARS)
                is_tried = f".{name}" in self._caching.tried and not _is_worth_caching(now.attributes[name])
                if is_flag or is_tried or (probed and name in self._caching.stateful):
                    yield name, MISSING
            elif self._differs(name, default, now):
                yield name, default

    def _differs(self, name: str, old: object, now: _Held) -> bool:
        """Whether an attribute has changed, other than from None to something that is made on demand."""
        new = now.attributes.get(name, MISSING)
        is_cache = name in self._caching.filled and name not in self._caching.optional
        return not same(old, new) and not (old is None and is_cache and _is_worth_caching(new))

    def changes(self, unread: Container[str]) -> Iterator[Change]:
        """What `compare` found, apart from counts and logs under names that are `unread`."""
        yield from (change for change in self._rebound if change.name not in unread)
        pending = [(name, value) for name, value in self._roots if not is_note(name, value, unread)]
        seen: set[int] = set()
        uncached = set(self._not_caches()) if self._filled else ()
        for root, value in pending:
            held = self._held.get(id(value))
            if held is None or id(value) in seen:
                continue
            seen.add(id(value))
            captured = value.__code__.co_freevars if isinstance(value, FunctionType) else ()
            if id(value) in uncached:
                yield Change(root, MISSING, assigned=False)
            for label, old in self._differences.get(id(value), ()):
                if label not in unread:
                    yield Change(str(label), old) if label in captured else Change(root, old, assigned=False)
            for label, part in self._parts(held):
                if not is_note(label, part, unread):
                    pending.append((str(label) if label in captured else root, part))

    def _not_caches(self) -> Iterator[int]:
        """Those of the filled dicts that, under any of their names, are used as no cache is."""
        for table, labels in self._names_of_filled().items():
            entries, names, caching = self._filled[table], set(labels), self._caching
            # Tracing refuses a run-time value outside its block, so a table of those needs no more watching.
            temporaries = entries and all(_is_run_time(x) and not _is_run_time(key) for key, x in entries.items())
            is_toured = not temporaries and caching.toured & names
            has_numbers = any(isinstance(x, (*_SCALARS, Expr)) for x in entries.values())
            is_tally = has_numbers and caching.added & names and caching.consulted & names
            if is_toured or is_tally or caching.tried & names or caching.stateful & names:
                yield table

    def _names_of_filled(self) -> dict[int, list[str]]:
        parts = (part for held in self._held.values() for part in held.attributes.items())
        passed = ((name, table) for table, names in self._caching.passed.values() for name in sorted(names))
        found = collections.defaultdict(list)
        for name, value in itertools.chain(self._roots, parts, passed):
            if id(value) in self._filled:
                found[id(value)].append(name)
        return found

    def entries(self) -> Iterator[Entry]:
        """What caches have gained, and would give back if the same code ran again."""
        consulted = self._caching.consulted
        for table, names in self._names_of_filled().items() if self._filled else ():
            if not consulted.isdisjoint(names) and self._caching.emptied.isdisjoint(names):
                yield from (Entry(names[0], *entry) for entry in self._filled[table].items())
        yield from self._made
        for function, before in self._results.items():
            name = getattr(function, "__name__", "a function")
            yield from (Entry(name, *entry) for entry in remembered(function).items() if entry[0] not in before)

    def _made_on_demand(self, held: _Held, now: _Held) -> Iterator[Entry]:
        for name, value in now.attributes.items():
            if held.attributes.get(name) is None and value is not None:
                is_lazy = isinstance(getattr(type(held.value), name, None), functools.cached_property)
                if is_lazy or not self._caching.consulted.isdisjoint((name, f".{name}")):
                    yield Entry(name, None, value)


def run_time_values(value: object) -> Iterator[object]:
    """Those that a value holds, to any depth."""
    pending, seen = [value], set()
    for part in pending:
        if id(part) in seen or isinstance(part, type | ModuleType):
            continue
        seen.add(id(part))
        if _is_run_time(part) and not isinstance(part, tuple):
            yield part
        elif held := _contents(part, views=False):
            pending += (*held.attributes.values(), *(held.items.values() if type(held.items) is dict else held.items))


def is_note(label: object, value: object, unread: Container[str]) -> bool:
    """Whether this is a count or a log that the code adds to and never reads, so that nothing can depend on it."""
    return type(value) in _NOTEBOOKS and isinstance(label, str) and label in unread


def same(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, int) and isinstance(b, int):  # A folded index is as good as the plain number.
        return int(a) == int(b) and isinstance(a, bool) == isinstance(b, bool)
    if type(a) is not type(b):
        return False
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, float):  # repr tells 0.0 from -0.0, and makes NaN equal to itself
        return repr(a) == repr(b)
    return isinstance(a, (*_SCALARS, np.dtype)) and bool(a == b)


def _has_contents(kind: type) -> bool:
    rule = rule_for(kind)
    if rule.library in OURS:  # whose objects fill caches as they go, and keep their run-time state in registers
        return kind is pycute.Tensor or issubclass(kind, tuple)
    return bool(rule.attributes or rule.items) or issubclass(kind, type | ModuleType) or rule.library is None


def _contents(value: object, views: bool) -> _Held | None:
    """With `views`, a kernel's tensor holds its place in memory, which `x.offset += 1` would change."""
    kind = type(value)
    if not _has_contents(kind):
        is_view = views and issubclass(kind, pycute.Tensor) and isinstance(value, pycute.Tensor)
        return _Held(value, {}, (vars(value)["layout"], vars(value)["offset"])) if is_view else None
    if isinstance(value, FunctionType) and library_of(value.__globals__):
        return _Held(value, dict(vars(value)), ())  # Its closure is its own business, but not what it wraps.
    if issubclass(kind, ModuleType):
        return None if library_of(vars(value)) else _Held(value, dict(vars(value)), (), True)
    if issubclass(kind, type) and isinstance(value, type):
        return None if library_of_class(value) else _Held(value, dict(vars(value)), value.__bases__, True)
    rule = rule_for(kind)
    items = rule.items(value) if rule.items else ()
    attributes = dict(rule.attributes(value)) if rule.attributes else {}
    return _Held(value, attributes, items if isinstance(items, dict) else tuple(items))


def _is_worth_caching(value: object) -> bool:
    return not isinstance(value, _SCALARS) and not _is_run_time(value)


def _is_run_time(value: object) -> bool:
    return type(value).__module__.startswith(_RUN_TIME_VALUES)
