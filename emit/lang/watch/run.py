"""One run of a kernel's or a planner's Python: which of the user's functions ran in it, and what they name."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType

from emit.lang.watch import hooks, lookups
from emit.lang.watch.bytecode import bytecode
from emit.lang.watch.caches import Caching, caching_in
from emit.lang.watch.contents import rule_for
from emit.lang.watch.origins import library_of, library_of_class
from emit.lang.watch.snapshot import Scope, Snapshot

# Code that these modules call is not the kernel's, though it runs in its midst: imports, log handlers, finalisers.
_BYSTANDERS = frozenset({"importlib", "logging", "warnings", "_py_warnings", "weakref", "bdb", "pdb"})

_current: ContextVar[Run | None] = ContextVar("run", default=None)


class Run:
    """`handed` is what the code starts from: the function, and its arguments."""

    def __init__(self, *handed: object) -> None:
        self.handed = handed
        self.users = users_among(*handed)
        self.ran: dict[tuple[int, int], tuple[CodeType, Scope]] = {}
        self.named: set[str] = set()
        self.read: set[str] = set()
        self.uses: dict[str, set[str]] = defaultdict(set)
        self.caching = Caching()
        self.snapshots: list[Snapshot] = []  # those that are open, and grow as more code is seen
        self.on_next_start: list[Callable[[], None]] = []
        self.heard_all = True
        self._root: FrameType | None = None
        self._until_end = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self, root: FrameType) -> Iterator[None]:
        """Note what runs on this thread, under the frame `root`."""
        self._root, token = root, _current.set(self)
        try:
            with self._until_end, self.listening() if self.users else hooks.reporting(None):
                yield
        finally:
            self._root = None
            _current.reset(token)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with hooks.reporting(self._started):
            self.heard_all &= hooks.is_reporting()
            yield
            self.heard_all &= hooks.is_reporting()

    @property
    def unread(self) -> set[str]:
        """The names that are only ever assigned or added to."""
        return self.named - self.read

    def snapshot(self) -> Snapshot:
        """Open a record of the user's state so far. What is first named later joins it just before that code runs."""
        snapshot = Snapshot(self.named, self.caching)
        for value in self.users:
            snapshot.add(getattr(value, "__name__", type(value).__name__) if callable(value) else "an argument", value)
        for code, scope in self.ran.values():
            snapshot.add_globals(scope, bytecode(code).names.globals)
        self.snapshots.append(snapshot)
        return snapshot

    def note(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if (id(code), id(scope)) in self.ran:
            return
        self.ran[id(code), id(scope)] = code, scope
        names = bytecode(code).names
        new = (names.read | names.written) - self.named
        self.named |= new
        self.read |= names.read
        self.caching.add(caching_in(code))
        if self._root is not None and lookups.looks_up(frame):
            self._until_end.enter_context(lookups.checking(code))
        for name, uses in names.uses.items():
            self.uses[name] |= uses
        for snapshot in self.snapshots:
            snapshot.add_members(new)
            snapshot.add_globals(scope, names.globals)
            for module in imported(code, scope):
                snapshot.add(module, sys.modules[module])

    def _started(self, frame: FrameType) -> None:
        if (id(frame.f_code), id(frame.f_globals)) not in self.ran and self._is_bystander(frame):
            return
        while self.on_next_start:
            self.on_next_start.pop()()
        self.note(frame)
        self.caching.add_call(frame)
        for snapshot in self.snapshots:
            snapshot.started.add(frame.f_code)

    def _is_bystander(self, started: FrameType) -> bool:
        collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]
        frame: FrameType | None = started
        while frame is not None and frame is not self._root:
            code = frame.f_code
            if library_of(frame.f_globals) in _BYSTANDERS or code.co_name == "__del__" or code in collectors:
                return True
            if code.co_name in ("write", "flush") and any(_is_console(x) for x in frame.f_locals.values()):
                return True  # A notebook's `print` goes through a good deal of Python.
            frame = frame.f_back
        return False


class Callback:
    """A user's function, in the hands of a library kernel that is traced with nobody listening.

    Listening only while the function runs keeps an epilogue from slowing a whole GEMM's trace on Python 3.11.
    """

    def __init__(self, function: FunctionType, run: Run, rest_of_trace: contextlib.ExitStack) -> None:
        self.function, self._run, self._rest = function, run, rest_of_trace
        functools.update_wrapper(self, function)

    def __call__(self, *args: object, **keywords: object) -> object:
        with self._run.listening():
            result = self.function(*args, **keywords)
        if users_among(result) or inspect.isgenerator(result):  # More of the user's code may now run at any time.
            self._rest.enter_context(self._run.listening())
        return result


def current_run() -> Run | None:
    return _current.get()


def imported(code: CodeType, scope: Scope) -> list[str]:
    """The modules that a function imports for itself, as far as they are loaded."""
    names = (each.absolute(scope) for each in bytecode(code).names.imports)
    return [name for name in names if name in sys.modules]


def _is_console(value: object) -> bool:
    return value is sys.stdout or value is sys.stderr


def users_among(*values: object) -> list[object]:
    """The outermost of the user's functions, classes, modules and objects that these values hold."""
    found, pending, seen = [], list(values), set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        rule = rule_for(type(value))
        if owner_of(value) is None:
            found.append(value)
            continue
        if rule.attributes:
            pending += rule.attributes(value).values()
        if rule.items:
            items = rule.items(value)
            pending += (*items, *items.values()) if isinstance(items, dict) else items
    return found


def owner_of(value: object) -> str | None:
    """The library that a function, module, class or object belongs to, or None if it is a user's."""
    kind = type(value)
    if isinstance(value, FunctionType) and kind is FunctionType:
        return library_of(value.__globals__)
    if issubclass(kind, ModuleType):
        return library_of(vars(value))
    return library_of_class(value) if issubclass(kind, type) and isinstance(value, type) else rule_for(kind).library
