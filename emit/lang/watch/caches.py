"""Tells a cache, which a run-time block may fill, from other state, by how the bytecode uses its name."""

from __future__ import annotations

import functools
import gc
import itertools
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType

from emit.lang.watch.bytecode import Bytecode, Step, bytecode
from emit.lang.watch.origins import is_users, library_of

# The methods, functions and instructions that take in a whole dict, and so notice a new entry under any key.
_COUNTS = re.compile(r"len|bool|TO_BOOL|UNARY_NOT|.*JUMP.*_IF_(TRUE|FALSE).*")
_TOURS = re.compile(
    r"items|keys|values|copy|iter|list|tuple|set|dict|sorted|reversed|enumerate|sum|min|max|any|all"
    r"|GET_ITER|DICT_MERGE|DICT_UPDATE|LIST_EXTEND"
)
_EVICTS = {"clear": "cleared", "cache_clear": "cleared", "pop": "popped", "popitem": "popped"}
NAMELESS = "[]"  # stands for any dict that is an item of something else, or a result
_LAZY = functools.cached_property.__get__.__code__
_FALLBACKS = ("__getattr__", "__get__", "__missing__")  # What these store is found next time without them.


@dataclass
class Caching:
    """What some code shows of its dicts and attributes, by their names."""

    tests: bool = False  # It tests whether something is there yet.
    filled: set[str] = field(default_factory=set)  # tested, and set only as the test turns out, as a cache is
    optional: set[str] = field(default_factory=set)  # compared with None for some other purpose
    stateful: set[str] = field(default_factory=set)  # counted, or tested for some other purpose
    toured: set[str] = field(default_factory=set)  # gone through once they are written, as a table of temporaries is
    tried: set[str] = field(default_factory=set)  # read in a `try` for some other purpose, and so seen to be missing
    consulted: set[str] = field(default_factory=set)  # An entry that is there already is used, and none is replaced.
    added: set[str] = field(default_factory=set)  # tested, and an entry is made from its old value, as a tally's is
    stored: set[str] = field(default_factory=set)  # given entries
    sought: set[tuple[str, object]] = field(default_factory=set)  # tested for this constant key, but not filled
    memoised: set[CodeType] = field(default_factory=set)  # the functions under `functools.lru_cache`
    # Of one function alone: the offsets between which it fills a cache, and those at which it empties each.
    fillings: list[tuple[int, int]] = field(default_factory=list)
    resets: list[tuple[int, str]] = field(default_factory=list)
    # By id, the dicts that were given to a function that tests or empties them, with its names for them.
    passed: dict[int, tuple[object, set[str]]] = field(default_factory=dict)

    def add(self, other: Caching) -> None:
        self.tests |= other.tests
        self.filled |= other.filled
        self.optional |= other.optional
        self.stateful |= other.stateful
        self.toured |= other.toured
        self.tried |= other.tried
        self.consulted |= other.consulted
        self.added |= other.added
        self.stored |= other.stored
        self.sought |= other.sought

    def is_filling(self, frame: FrameType) -> bool:
        """Whether a frame is at code that runs only while a cache lacks its entry."""
        code = frame.f_code
        if code is _LAZY or not is_users(frame):
            return code is _LAZY
        return code in self.memoised or any(lo <= frame.f_lasti < hi for lo, hi in caching_in(code).fillings)

    def add_call(self, frame: FrameType) -> None:
        """A function that is starting has its own names for the dicts that it is given."""
        code, own = frame.f_code, caching_in(frame.f_code)
        used = own.stateful | own.consulted | {name for name, _ in own.sought} | {name for _, name in own.resets}
        for name in used.intersection(code.co_varnames[: code.co_argcount]):
            if issubclass(type(value := frame.f_locals.get(name)), dict):
                self.passed.setdefault(id(value), (value, set()))[1].add(name)


@functools.lru_cache(maxsize=1024)
def caching_in(code: CodeType) -> Caching:
    steps, read = bytecode(code).steps, bytecode(code).names.read
    uses = _uses(bytecode(code), probes=not read.isdisjoint({"hasattr", "getattr"}))
    found = Caching(
        any(step.op in ("CONTAINS_OP", "IS_OP") or step.op.endswith("_NONE") for step in steps)
        or not read.isdisjoint({"setdefault", "KeyError", "hasattr"})
    )
    is_straight = all(step.target is None for step in steps)
    sets_by_name = "setattr" in read and found.tests and not read.isdisjoint({"hasattr", "getattr"})
    if code.co_name in _FALLBACKS or sets_by_name:
        found.fillings.append((0, len(code.co_code)))
    for name, at in uses.items():
        tests, stores = at["keyed"] or at["probed"] or at["compared"], at["stored"]
        keys = [steps[i + 2 if steps[i + 1].op == "ATTR" else i - 1] for i in at["keyed"]]
        is_sought = all(key.op == "CONST" and isinstance(key.argument, str) for key in keys)
        others = all(steps[i - 1].op == "CONST" and all(key[:2] != steps[i - 1][:2] for key in keys) for i in stores)
        fills = bool(tests and stores) and _may_skip(steps, tests[0], stores[0]) and not (keys and is_sought and others)
        if at["tried"] and not fills:
            _note_attempt(found, bytecode(code), name, at["tried"][0], stores)
        if fills:
            found.filled.add(name)
            found.fillings.append(_filling(steps, tests[0], stores[0]))
        if (tests or at["defaulted"]) and (at["added"] or _rewrites(bytecode(code), at["fetched"], stores)):
            found.added.add(name)
        if any(steps[i].op == "STORE_SUBSCR" for i in stores) or at["added"] or at["defaulted"]:
            found.stored.add(name)
        if not at["counted"]:
            found.resets += [(steps[i].offset, name) for i in at["cleared"]]
        if len(at["compared"]) > fills:
            found.optional.add(name)
        # A cache may be an object of its own, which tests in one method and stores in another.
        is_accessor = is_straight and not stores and all(steps[i].op == "ATTR" for i in at["keyed"])
        if name in found.filled or (at["keyed"] and is_accessor) or (at["defaulted"] and not stores):
            found.consulted.add(name)
        if not fills and is_sought:
            found.sought |= {(name, key.argument) for key in keys if not is_accessor}
        if not fills and ((keys and not is_accessor and not is_sought) or ((at["probed"] or at["popped"]) and stores)):
            found.stateful.add(name)
        # A cache that is kept small is counted, and searched for its oldest entry.
        if not (fills and (at["cleared"] or at["popped"])):
            if at["counted"] or (at["toured"] and not (stores and stores[0] < at["toured"][0])):
                found.stateful.add(name)
            elif at["toured"]:
                found.toured.add(name)
    return found


def _filling(steps: list[Step], test: int, store: int) -> tuple[int, int]:
    """From a test to the end of the branch that stores."""
    skips = (step.target for step in steps[test:store] if step.target and step.target > steps[store].offset)
    return steps[test].offset, min(skips, default=steps[store].offset)


def _rewrites(code: Bytecode, fetches: list[int], stores: list[int]) -> bool:
    """Whether an entry is read and then stored again under the same key."""
    steps = code.steps
    return any(steps[i - 1][:2] == steps[j - 1][:2] and code.leads_to(i, j) for i in fetches for j in stores)


def remembered(function: functools._lru_cache_wrapper[object]) -> dict[object, object]:
    """The results that `functools.lru_cache` holds for a function. It tells them only to the garbage collector.

    A library's own are left out, since they are many and do not change.
    """
    module = sys.modules.get(function.__module__)
    if module and library_of(vars(module)) and getattr(module, getattr(function, "__name__", ""), None) is function:
        return {}
    held = gc.get_referents(function)
    table = [x for x in held if type(x) is dict and x is not vars(function)][-1]
    if function.cache_info().maxsize is None:
        return table.copy()
    linked = {id(key): result for key, result in itertools.pairwise(held)}  # A bounded one keeps them in order.
    return {key: linked.get(id(key), result) for key, result in table.items()}


def _note_attempt(found: Caching, code: Bytecode, name: str, attempt: int, stores: list[int]) -> None:
    """Say what it means that a key or an attribute is read in a `try`. A cache stores only once that has failed."""
    read = code.names.read
    if not stores:
        (found.tried if read.isdisjoint({"setdefault", "setattr"}) else found.consulted).add(name)
    elif stores[0] > attempt:
        (found.tried if any(code.leads_to(attempt, store) for store in stores) else found.filled).add(name)
    elif not read.isdisjoint({"KeyError", "LookupError", "AttributeError"}):  # A broader `try` is for something else.
        found.tried.add(name)


def _uses(code: Bytecode, probes: bool) -> dict[str, dict[str, list[int]]]:
    """For each name, the steps that use it in each of the ways that matter here.

    An attribute that may be missing has a dot before its name, to tell it from a dict that may lack a key.
    """
    steps = code.steps
    uses: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for i, (step, after) in enumerate(itertools.pairwise(steps)):
        name, way = step.argument, None
        if code.is_subscript(i) and code.catches(i, "KeyError"):
            uses[str(code.below(i, 1).argument)]["tried"].append(i)
        elif step.op == "ATTR" and code.catches(i, "AttributeError"):
            uses[f".{name}"]["tried"].append(i)
        if step.op == "STORE_ATTR":
            way = "stored"
            uses[f".{name}"]["stored"].append(i)
            if steps[i - 2][:2] == ("CONST", None):
                uses[str(name)]["cleared"].append(i)
        elif step.op == "DELETE_ATTR" or (step.op == "CONST" and steps[i - 1][:2] == ("ATTR", "pop")):
            way = "cleared"
        elif code.is_subscript(i):
            name, way = _subject(code, i), "fetched"
            if after.op in ("ATTR", "CONTAINS_OP") and (
                inner := _way(str(after.argument if after.op == "ATTR" else after.op))
            ):
                uses[NAMELESS][inner].append(i)
        elif step[:2] == after[:2] == ("COPY", 2):  # `table[key] += 1`
            name, way = _subject(code, i), "added"
        elif step.op in ("STORE_SUBSCR", "DELETE_SUBSCR") and steps[i - 1].op != "SWAP":
            name, way = _subject(code, i), "stored" if step.op == "STORE_SUBSCR" else "popped"
        elif step.op == "CONST" and probes and any(later.op == "CALL" for later in steps[i + 1 : i + 3]):
            way = "probed"
        elif step.op == "CALL" and after[:2] == ("ATTR", "setdefault"):
            name, way = NAMELESS, "defaulted"
        elif step.op in ("LOAD", "ATTR"):
            called = code.below(i + 1, 1) if after[:2] == ("CALL", 1) else None
            taker = str(called.argument if called else after.argument if after.op == "ATTR" else after.op)
            way = _way(taker)
        if way:
            uses[str(name)][way].append(i)
    return uses


def _subject(code: Bytecode, i: int) -> object:
    """The name of what step `i` subscripts."""
    step = code.below(i, 1)
    return step.argument if step.op in ("LOAD", "ATTR") else NAMELESS


def _way(taker: str) -> str | None:
    """How a value is used by the function, method or instruction that takes it."""
    if taker in ("CONTAINS_OP", "get"):
        return "keyed"
    if taker == "setdefault":
        return "defaulted"
    if taker.endswith("_NONE"):
        return "compared"
    if taker in _EVICTS:
        return _EVICTS[taker]
    return "counted" if _COUNTS.fullmatch(taker) else "toured" if _TOURS.fullmatch(taker) else None


def _may_skip(steps: list[Step], test: int, store: int) -> bool:
    """Whether control can leave the way from one step to another."""
    start, end = steps[test].offset, steps[store].offset
    return any(step.ends or (step.target is not None and not start < step.target <= end) for step in steps[test:store])
