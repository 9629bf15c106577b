"""The places that a run may have read: globals, members of modules and classes, the environment.

The search starts from the names in the code that really ran. It errs towards listing too much, which costs at most a
needless trace.
"""

from __future__ import annotations

import enum
import io
import operator
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import _lru_cache_wrapper, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypeAlias

from emit.lang.watch.bytecode import CALLED_BARE, ESCAPES, bytecode
from emit.lang.watch.caches import remembered
from emit.lang.watch.contents import MISSING, Identity, fingerprint, rule_for
from emit.lang.watch.origins import ARRAY_LIBRARIES, OURS, is_opaque, library_of_class
from emit.lang.watch.run import Run, owner_of
from emit.lang.watch.snapshot import Scope, is_note

Places: TypeAlias = dict[Hashable, Callable[[], object]]  # for each place, a function that gives what is there now

# With one of these, code can reach a member of a module without naming it, or notice that it is missing.
_REFLECTION = frozenset(
    "getattr hasattr vars dir __dict__ attrgetter getmembers format_map AttributeError ImportError".split()
)
_FIELD = re.compile(r"\{[\w\[\]]*\.([^\W\d][\w.]*)")  # the members that a format takes, as "{0.size}" does
# Functions of otherwise harmless modules that read files, or run code where it is not watched.
_OPAQUE = frozenset("input __import__ Thread ConfigParser load loadtxt genfromtxt fromfile from_file memmap".split())
_CHANCE = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson")
_SEEDED = frozenset("Random RandomState default_rng Generator PCG64 Philox MT19937 SFC64 SeedSequence".split())
_SETTING = re.compile(r"get_default_\w+|get_\w+_precision|(is|are)_\w+_enabled")  # as PyTorch's getters are named
_METADATA = frozenset("shape dtype ndim device size numel stride strides itemsize element_size dim is_cuda".split())
_MODULE_TABLES = ("_parameters", "_buffers")  # from which a PyTorch module serves attributes
_DESCRIPTIONS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")  # of a function or a class
_LOG_LEVELS = frozenset({"isEnabledFor", "getEffectiveLevel"})
_LARGEST_COMPARED = 4096  # elements of a PyTorch tensor on the host; a larger one is taken at its version's word


class Doubt(NamedTuple):
    """Why a run cannot stand for later ones."""

    reason: str
    code: CodeType | None


class Reads:
    """A list of places. A result is kept together with their `state`."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self._getters = tuple(places.values())

    def state(self) -> Hashable:
        return fingerprint(*map(operator.call, self._getters))

    def guard(self, state: Hashable) -> Callable[[], bool]:
        """A test of whether the places are in this state, for every warm call.

        Most hold something that cannot change, such as a number or a module, and then it is enough to see the same one.
        """
        values = [getter() for getter in self._getters]
        fixed = [(getter, value) for getter, value in zip(self._getters, values, strict=True) if _is_fixed(value)]
        others = [getter for getter, value in zip(self._getters, values, strict=True) if not _is_fixed(value)]
        rest = fingerprint(*(value for value in values if not _is_fixed(value)))

        def holds() -> bool:
            for getter, value in fixed:
                if getter() is not value:
                    return self.state() == state
            return not others or fingerprint(*map(operator.call, others)) == rest

        # Another thread may have changed something since `state` was read.
        return holds if fingerprint(*values) == state else lambda: self.state() == state


def _is_fixed(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    rule = rule_for(type(value))
    return not (rule.attributes or rule.items) or (
        type(value) is FunctionType and owner_of(value) in OURS and not value.__closure__
    )


class Search:
    """Finds the `places` that a finished run may have read, and a `doubt` if it may have read what cannot be listed."""

    def __init__(self, run: Run) -> None:
        self.places: Places = {}
        self.doubt: Doubt | None = None
        self._run, self._unread = run, run.unread
        self._codes = {id(code) for code, _ in run.ran.values()}
        self._reflective = not _REFLECTION.isdisjoint(run.read)
        # Each value to look into, what the code calls it, and whether the code names every step of the way to it.
        self._pending: list[tuple[object, str | None, bool]] = []
        self._seen: dict[tuple[int, str | None, bool], object] = {}
        self._code: CodeType | None = None
        for self._code, scope in run.ran.values():
            self._add_globals(self._code, scope)
            self._follow()
        self._code = next((code for code, _ in run.ran.values()), None)
        self._pending += [(value, None, bool(run.ran)) for value in run.handed]
        if not _LOG_LEVELS.isdisjoint(run.read) and "logging" in sys.modules:
            self.places["log levels"] = _log_levels
        self._follow()

    def _add_globals(self, code: CodeType, scope: Scope) -> None:
        names = bytecode(code).names
        for name in sorted(names.globals):
            if name in self._unread and (name not in names.uses or is_note(name, scope.get(name), self._unread)):
                continue
            self._add(scope, scope, name, True)
            if name not in scope:
                self._add(sys.modules["builtins"], vars(sys.modules["builtins"]), name, True)
        if "globals" in names.globals or not names.read.isdisjoint({"__globals__", "f_globals"}):
            self._add_members(scope, scope, set(), whole=True)
        for each in names.imports:
            module = each.absolute(scope)
            if each.member is None:
                self._add(sys.modules, sys.modules, module, True, each.alias)
            elif module in sys.modules:
                self._add(sys.modules, sys.modules, module, False)
                self._add(vars(sys.modules[module]), vars(sys.modules[module]), each.member, True, each.alias)

    def _add(
        self, owner: object, members: Mapping[str, object], name: str, named: bool, label: str | None = ""
    ) -> None:
        self.places[Identity(owner), name] = partial(members.get, name, MISSING)
        self._pending.append((members.get(name), name if label == "" else label, named))

    def _add_members(self, owner: object, members: Mapping[str, object], named: set[str], whole: bool) -> None:
        if whole:
            self.places[Identity(owner), len] = partial(len, members)
        for name, value in list(members.items()):
            function = getattr(value, "__func__", None) if type(value) in (staticmethod, classmethod) else value
            code = function.__code__ if type(function) is FunctionType and owner_of(function) is None else None
            is_code = code is not None
            if is_note(name, value, self._unread):
                continue
            if name in self._run.named or id(code) in self._codes:
                self._add(owner, members, name, name in named or is_code)
            elif whole and not is_code and not isinstance(value, ModuleType) and not name[0] == name[-1] == "_":
                self._add(owner, members, name, False)

    def _follow(self) -> None:
        while self._pending:
            value, label, named = self._pending.pop()
            if named and not self._reflective:
                self._heed(value)
            if type(value) in (int, float, str, bool, type(None)) or (id(value), label, named) in self._seen:
                continue
            self._seen[id(value), label, named] = value
            owner, kind = owner_of(value), type(value)
            if owner is None and issubclass(kind, FunctionType | type):
                for name in filter(self._run.read.__contains__, _DESCRIPTIONS):
                    self.places[Identity(value), name] = partial(getattr, value, name, MISSING)
            if value is os.environ or value is os.getenv:
                self._add_environment()
            elif named and self._is_opaque(value, label):
                self._doubt(f"uses {_describe(value, label)}")
            elif issubclass(kind, ModuleType):
                self._into_module(value, owner, label, named)
            elif issubclass(kind, type) and isinstance(value, type):
                if "__subclasses__" in self._run.read:
                    self._add_subclasses(value)
                for base in (*value.__mro__, *kind.__mro__):
                    if library_of_class(base) is None:
                        self._add_members(base, vars(base), self._run.named if named else set(), whole=True)
            elif not isinstance(value, FunctionType) or owner:
                self._into_object(value, owner, label, named)
            elif id(value.__code__) in self._codes:  # It ran, though a library's code may have led to it.
                self._into_object(value, owner, label, True)

    def _heed(self, value: object) -> None:
        """A getter or a format names members as code does, so the modules seen so far must be looked into again."""
        names: set[str] = set()
        if type(value) is str:
            names = {name for field in _FIELD.findall(value) for name in field.split(".")}
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            names = set(re.findall(r"\w+", repr(value).partition("(")[2]))
        elif type(value) is BuiltinFunctionType:
            self._reflective = value.__name__ in _REFLECTION
        if self._reflective or not names <= self._run.named:
            self._run.named |= names
            modules = [key for key, seen in self._seen.items() if issubclass(type(seen), ModuleType)]
            self._pending += [(self._seen.pop(key), *key[1:]) for key in modules]

    def _taken(self, label: str | None) -> set[str]:
        """The attributes that the code may take of a value that it calls this."""
        uses = self._run.uses.get(label or "")
        return self._run.named if not uses or ESCAPES in uses else uses - {CALLED_BARE}

    def _into_module(self, module: object, owner: str | None, label: str | None, named: bool) -> None:
        members, taken = vars(module), self._taken(label)
        # Code can tell that a member is missing, by catching the error. So a new one matters too.
        if taken is self._run.named and (owner is None or (self._reflective and named and owner not in OURS)):
            self.places[Identity(members), len] = partial(len, members)
        if owner is None:
            self._add_members(members, members, taken if named else set(), self._reflective)
            for name in sorted(taken - members.keys()) if taken is not self._run.named else ():
                self._add(members, members, name, False)
        elif owner not in OURS and named:
            for name in sorted(taken):
                if name not in members and taken is not self._run.named:
                    self._add_attribute(module, name)  # It is a property, or is imported on demand.
                elif isinstance(members.get(name), ModuleType):
                    self._pending.append((members[name], name, True))
                elif name in members and (callable(members[name]) or not name.startswith("__")):
                    self._add(members, members, name, True)

    def _into_object(self, value: object, owner: str | None, label: str | None, named: bool) -> None:
        kind = type(value)
        rule = rule_for(kind)
        if owner is None and kind is not FunctionType:
            self._pending.append((kind, None, named))
        elif named and isinstance(value, _lru_cache_wrapper):
            self._add_cache(value)
        if named and hasattr(kind, "__dlpack__") and not rule.items and self._taken(label) - _METADATA:
            self._add_elements(value, label)
        elif named and (owner in ARRAY_LIBRARIES or kind is BuiltinFunctionType):
            self._into_library(value, label)
        if named and owner not in (None, *OURS) and owner not in sys.stdlib_module_names and kind is not FunctionType:
            self._add_stored(value, label)
        if rule.attributes:
            is_record = owner in OURS and kind is not FunctionType  # Our own code names its fields, and is not watched.
            for name, part in rule.attributes(value).items():
                if not is_note(name, part, self._unread):
                    is_named = is_record or name in self._run.named or name.startswith(("__", "_modules"))
                    self._pending.append((part, None if name.startswith("__") else name, named and is_named))
        if rule.items:
            items = rule.items(value)
            parts: Iterable[object] = (*items, *items.values()) if isinstance(items, dict) else items
            self._pending += [(part, None, named) for part in parts]
            if isinstance(items, dict) and not named:  # A `__getattr__` may serve these, as a PyTorch module's does.
                self._pending += [(items[name], name, True) for name in sorted(self._run.named & items.keys())]

    def _into_library(self, value: object, label: str | None) -> None:
        """Add the settings that are read from PyTorch, say, by a getter or as an attribute."""
        uses = self._run.uses.get(label or "", set())
        if isinstance(value, FunctionType | BuiltinFunctionType):
            if CALLED_BARE in uses and _SETTING.fullmatch(value.__name__):
                self.places[Identity(value), CALLED_BARE] = value
        elif rule_for(type(value)).attributes and not rule_for(type(value)).items:
            for name in sorted(uses - {ESCAPES, CALLED_BARE}):
                self._add_attribute(value, name)

    def _add_stored(self, value: object, label: str | None) -> None:
        """Add whatever a library's object stores under a name that the code reads, however the object was reached."""
        stored = getattr(value, "__dict__", {})
        weights = [name for table in _MODULE_TABLES for name in stored.get(table) or ()]
        names = self._run.read.intersection((*stored, *weights))
        if hasattr(type(value), "__getitem__"):  # as a `ParameterDict` has, whose keys the code need not name
            names.update(weights)
        if hasattr(type(value), "is_leaf"):  # A tensor stays the same object through `.half()` and the like.
            facts = {"shape", "dtype", "device", "requires_grad", *["grad"] * (_attribute(value, "is_leaf") is True)}
            names |= facts & self._taken(label)
        for name in sorted(names):
            self._add_attribute(value, name)

    def _add_attribute(self, owner: object, name: str) -> None:
        getter = partial(_attribute, owner, name)
        value = getter()
        if not callable(value) and not isinstance(value, ModuleType) and fingerprint(value) == fingerprint(getter()):
            self.places[Identity(owner), name] = getter
        self._pending.append((value, name, True))

    def _add_elements(self, array: object, label: str | None) -> None:
        """A key holds another library's array by identity, which is not enough if its elements are read."""
        torch = sys.modules.get("torch")
        if type(array).__module__.startswith("jax"):  # whose arrays never change
            return
        if not torch or not isinstance(array, torch.Tensor):
            self._doubt(f"reads the array {label or 'that it holds'}")
        elif array.is_cpu and array.numel() <= _LARGEST_COMPARED:
            self.places[Identity(array), "elements"] = array.tolist
        elif array.is_inference():
            self._doubt(f"reads the inference tensor {label or 'that it holds'}")
        else:
            self.places[Identity(array), "elements"] = lambda: (array._version, array.data_ptr())

    def _add_cache(self, cached: _lru_cache_wrapper[object]) -> None:
        """A function under `functools.cache` need not have run. Its answers stand until the cache is cleared."""
        function = cached.__wrapped__
        if isinstance(function, FunctionType) and owner_of(function) is None:
            calls = sum(cached.cache_info()[:2])
            self.places[Identity(cached), calls] = lambda: sum(cached.cache_info()[:2]) >= calls
            for result in self._named_results(cached):
                if isinstance(result, dict):
                    for key in sorted(self._run.read & result.keys()):
                        self._add(result, result, key, True)
                elif owner_of(result) is None or isinstance(result, SimpleNamespace):
                    self._add_stored(result, None)
            scope = function.__globals__
            for name in sorted(bytecode(function.__code__).names.globals & bytecode(function.__code__).names.read):
                self._add(scope, scope, name, False)

    def _named_results(self, cached: _lru_cache_wrapper[object]) -> list[object]:
        """Those that the code may have asked for with no arguments or with names, as it does for settings."""
        keys = ((key if isinstance(key, tuple) else (key,), result) for key, result in remembered(cached).items())
        return [result for key, result in keys if all(type(x) is str and x in self._run.read for x in key)]

    def _add_subclasses(self, kind: type) -> None:
        if library_of_class(kind) is None:
            subclasses: Callable[[], list[type]] = partial(type.__subclasses__, kind)
            self.places[Identity(kind), "__subclasses__"] = subclasses
            self._pending += [(each, None, True) for each in subclasses()]

    def _add_environment(self) -> None:
        now = os.environ._data  # type: ignore[attr-defined]
        self.places["environment", frozenset(now.items())] = partial(operator.eq, now, dict(now))

    def _is_opaque(self, value: object, label: str | None) -> bool:
        """Whether this may give another answer next time, though nothing that can be compared has changed."""
        if value is sys.modules:
            return True
        if isinstance(value, ModuleType | enum.Enum) or value is sys.stdout or value is sys.stderr:
            return False
        if isinstance(value, io.IOBase):
            return value.closed or value.readable()
        if not callable(value) or (owner_of(value) is None and not isinstance(value, type)):
            return is_opaque(str(type(value).__module__))
        name, module = getattr(value, "__name__", ""), str(getattr(value, "__module__", ""))
        if isinstance(value, FunctionType):
            module = str(value.__globals__.get("__name__"))
        if name in _SEEDED and is_opaque(module):
            return CALLED_BARE in self._run.uses.get(label or "", ())
        if owner_of(value) not in (None, *OURS) and not module.startswith(tuple(OURS)) and isinstance(name, str):
            if name in _OPAQUE or _CHANCE.fullmatch(name):
                return True
        return is_opaque(module)

    def _doubt(self, reason: str) -> None:
        self.doubt = self.doubt or Doubt(reason, self._code)


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except Exception:  # The code may name it in a branch that was not taken.
        return MISSING


def _log_levels() -> object:
    """For a kernel that prints, say, only when logging is turned up."""
    root = sys.modules["logging"].root
    loggers = list(root.manager.loggerDict.items())
    return root.level, root.manager.disable, *((name, x.level) for name, x in loggers if getattr(x, "level", 0))


def _describe(value: object, label: str | None) -> str:
    if value is sys.modules:
        return "sys.modules"
    if callable(value) and hasattr(value, "__name__"):
        module = getattr(value, "__module__", None)
        return f"{module}.{value.__name__}" if module else value.__name__
    return f"{label + ', ' if label else ''}a {type(value).__name__}"
