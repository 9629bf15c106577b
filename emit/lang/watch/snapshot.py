"""A record of Python state, to any depth, from which to tell afterwards what has changed in it."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple, TypeAlias, cast

import numpy as np

import pycute
from emit.lang.watch.caches import NAMELESS, Caching, caching_in, remembered
from emit.lang.watch.contents import MISSING, rule_for
from emit.lang.watch.origins import OURS, library_of, library_of_class

Scope: TypeAlias = dict[str, object]

_Memoised = functools._lru_cache_wrapper
_SCALARS = (int, float, complex, str, bytes, np.generic)
_NOTEBOOKS = (int, float, str, list, dict, set, collections.deque, collections.Counter, collections.defaultdict)
_RUN_TIME_VALUES = ("emit.lang", "emit.tile", "pycute.integers")


class Change(NamedTuple):
    name: str  # of the variable through which it is reached
    old: object
    assigned: bool = True  # It is the variable itself that has changed, and not something that it holds.


class Entry(NamedTuple):
    """Something new in a dict or an attribute, with the run-time values in its key and in itself."""

    name: str
    keys: list[object]
    values: list[object]
    is_consulted: bool  # The code is spelt as a cache's is, and so would use it if it ran again.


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
        self._made: list[tuple[str, object, bool]] = []  # attributes and globals that were None or missing
        self.open: set[CodeType] = set()  # the user's functions that were under way when it was taken
        self.started: set[CodeType] = set()  # and those that have started since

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
                elif isinstance(value, _Memoised) and isinstance(value.__wrapped__, FunctionType):
                    self._caching.memoised.add(value.__wrapped__.__code__)
                pending += [part for _, part in self._parts(held)]

    def _parts(self, held: _Held) -> Iterator[tuple[object, object]]:
        for name, part in held.attributes.items():
            if not held.is_namespace or name in self._named:
                yield name, part
        if library_of_class(type(held.value)) is None:
            yield None, type(held.value)
        items = held.items
        # A long table of numbers, or of tuples of them, is passed over at the speed of C.
        values = items.values() if isinstance(items, Mapping) else items
        kinds = set(map(type, values))
        if kinds == {tuple}:
            kinds = set(map(type, itertools.chain.from_iterable(cast(Iterable[tuple[object, ...]], values))))
        if any(map(_has_contents, kinds)):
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
                self._made.append((key_[1], new, True))
            elif not same(old, new):
                self._rebound.append(Change(key_[1], old))
        return bool(self._differences or self._filled or self._rebound)

    def _changed_items(self, held: _Held, now: _Held) -> Iterator[tuple[object, object]]:
        if type(held.value) is _Memoised:
            return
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
            is_default = hasattr(held.value, "__missing__") and (_has_contents(type(new)) or not _is_worth_caching(new))
            if is_default or not (is_cached or _is_run_time(new)):
                yield None, MISSING

    def _changed_attributes(self, held: _Held, now: _Held) -> Iterator[tuple[object, object]]:
        # A variable that a closure has yet to see assigned is as new as any other, unless code can tell that it is not.
        sees_unset = not isinstance(held.value, FunctionType) or "NameError" in self._named
        for name, old in held.attributes.items():
            if (
                (sees_unset or old is not MISSING)
                and self._differs(name, old, now)
                and (not held.is_namespace or name in self._named)
            ):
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
        caching = self._caching
        for table, labels in self._names_of_filled().items():
            entries, names = self._filled[table], set(labels)
            # Tracing refuses a run-time value outside its block, so a table of those needs no more watching.
            temporaries = entries and all(_is_run_time(x) and not _is_run_time(key) for key, x in entries.items())
            is_toured = not temporaries and caching.toured & names
            # `+=` on a view of memory changes the memory, and not the entry.
            counts = (x for x in entries.values() if not _is_worth_caching(x))
            is_tally = caching.added & names and any(getattr(x, "space", "registers") == "registers" for x in counts)
            is_sought = any(name in names and key in entries for name, key in caching.sought)
            if is_toured or is_tally or is_sought or caching.tried & names or caching.stateful & names:
                yield table

    def _names_of_filled(self) -> dict[int, list[str]]:
        """A name that the block stores under, and that leads to no dict here, may be another name for any of them."""
        parts = (part for held in self._held.values() for part in held.attributes.items())
        passed = ((name, table) for table, names in self._caching.passed.values() for name in sorted(names))
        found: dict[int, list[str]] = {table: [] for table in self._filled}
        aliases = {name for code in self.open | self.started for name in caching_in(code).stored}
        for name, value in itertools.chain(self._roots, parts, passed):
            aliases.discard(name)
            if id(value) in found:
                found[id(value)].append(name)
        for table, names in found.items():
            if type(self._held[table].value) is _Memoised:
                names.append(getattr(self._held[table].value, "__name__", "a function"))
            elif self._caching.stored.isdisjoint(names):
                names += sorted(aliases)
        return found

    def entries(self, emptied: set[str]) -> Iterator[Entry]:
        """What dicts and attributes have gained, apart from those that the block also empties."""
        for table, names in self._names_of_filled().items() if self._filled else ():
            is_consulted = type(self._held[table].value) is _Memoised or not self._caching.consulted.isdisjoint(names)
            for key, value in self._filled[table].items() if emptied.isdisjoint(names) else ():
                if not ("id" in self._named and any(id(x) == key for x in self._within(value) if type(key) is int)):
                    yield Entry(next(iter(names), "a dict"), self._within(key), self._within(value), is_consulted)
        for name, value, is_consulted in self._made:
            if name not in emptied:
                yield Entry(name, [], self._within(value), is_consulted)

    def _made_on_demand(self, held: _Held, now: _Held) -> Iterator[tuple[str, object, bool]]:
        for name, value in now.attributes.items():
            if held.attributes.get(name) is None and value is not None:
                is_lazy = isinstance(getattr(type(held.value), name, None), functools.cached_property)
                is_opened = "vars" in self._named or "__dict__" in self._named
                names = {name, f".{name}", *[NAMELESS, "__dict__"] * is_opened}
                yield name, value, is_lazy or not self._caching.consulted.isdisjoint(names)

    def _within(self, value: object) -> list[object]:
        """The run-time values and layouts that something holds, to any depth, other than through what was there."""
        found, pending, seen = [], [value], set()
        for part in pending:
            if id(part) in seen or isinstance(part, type | ModuleType):
                continue
            seen.add(id(part))
            if isinstance(part, tuple):
                pending += part
            elif _is_run_time(part) or isinstance(part, pycute.Layout | pycute.ComposedLayout):
                found.append(part)
            elif id(part) not in self._held and (held := _contents(part, views=False)):
                pending += held.attributes.values()
                pending += held.items.values() if isinstance(held.items, Mapping) else held.items
        return found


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
    if isinstance(value, _Memoised) and rule.attributes:
        return _Held(value, rule.attributes(value), remembered(value))
    items = rule.items(value) if rule.items else ()
    attributes = dict(rule.attributes(value)) if rule.attributes else {}
    return _Held(value, attributes, items if isinstance(items, dict) else tuple(items))


def _is_worth_caching(value: object) -> bool:
    return not isinstance(value, _SCALARS) and not _is_run_time(value)


def _is_run_time(value: object) -> bool:
    return type(value).__module__.startswith(_RUN_TIME_VALUES)
