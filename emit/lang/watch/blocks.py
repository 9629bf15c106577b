"""Checks the body of a run-time loop or branch for Python that tracing cannot honour.

The body runs once while tracing, whatever happens on the GPU. Python state that it changes, and a `return` or
`continue` that skips later code, would give a wrong kernel with no sign of trouble.
"""

from __future__ import annotations

import gc
import inspect
import itertools
from collections.abc import Iterator
from types import FrameType, FunctionType, GeneratorType

from emit import ir
from emit.lang.watch.bytecode import bytecode
from emit.lang.watch.caches import caching_in
from emit.lang.watch.contents import MISSING
from emit.lang.watch.origins import is_kernels, is_users
from emit.lang.watch.run import Run, owner_of
from emit.lang.watch.snapshot import Change, Entry, Snapshot, same

# The iterators of C that count or remember. Others, such as `chain` and `filter`, only hand items on.
_COUNTING = {
    kind.__name__: kind
    for kind in (enumerate, zip, map, *vars(itertools).values())
    if isinstance(kind, type) and hasattr(kind, "__next__")
    if kind.__name__ not in ("chain", "filterfalse", "starmap")
}


class Block:
    """`frames` are all those that are open in the kernel, from the one that opens the block outwards.

    `condition` is the function that a `loop_while` calls on every pass.
    """

    def __init__(self, run: Run, frames: list[FrameType], condition: object = None) -> None:
        self._run, self._frames, self._condition = run, frames, condition
        self._entries = {frame: frame.f_lasti for frame in frames if is_kernels(frame)}
        self._variables: dict[FrameType, dict[str, object]] = {}
        self._snapshot: Snapshot | None = None
        self.changed_anything = False
        if _is_sealed(frames[0]):
            run.on_next_start.append(self._look)
        else:
            self._look()

    def _look(self) -> None:
        self._snapshot = snapshot = self._run.snapshot()
        if owner_of(self._condition) is None:
            snapshot.add("the condition", self._condition)
        for frame in self._entries:
            self._variables[frame] = variables = dict(frame.f_locals)
            if is_users(frame):
                self._run.note(frame)
                snapshot.open.add(frame.f_code)
                snapshot.add_globals(frame.f_globals, bytecode(frame.f_code).names.globals, direct=True)
            for name, value in variables.items():
                snapshot.add(name, value)
        for frame in self._frames if self._run.users else ():
            if frame not in self._entries:  # Only the language may hold a callback, such as a pipeline's `load`.
                for name, value in frame.f_locals.items():
                    if callable(value) and owner_of(getattr(value, "__func__", value)) is None:
                        snapshot.add(name, value)

    def close(self) -> None:
        if self._snapshot is None:
            self._run.on_next_start.remove(self._look)
            return
        self._run.snapshots.remove(self._snapshot)
        self.changed_anything = self._snapshot.compare()
        for frame, variables in self._variables.items() if self.changed_anything else ():
            for name, value in variables.items():
                # A function or an iterator that is not used again may be left in any state.
                if (isinstance(value, FunctionType) or hasattr(type(value), "__next__")) and not self._is_live(
                    frame, name
                ):
                    self._snapshot.remove(name, value)

    def rebound(self) -> Iterator[Change]:
        """Each variable of an open frame that the block has assigned, and whose new value later code would see."""
        for frame, variables in self._variables.items():
            now = frame.f_locals
            if not {"NameError", "UnboundLocalError"}.isdisjoint(frame.f_code.co_names):  # It can tell what is unset.
                variables = dict.fromkeys(now, MISSING) | variables
            for name, old in variables.items():
                if not same(old, now.get(name, old)) and self._is_live(frame, name):
                    yield Change(name, old)

    def mutated(self) -> Iterator[Change]:
        """Each other change that code which has run so far could see. More may show as more code runs."""
        if self._snapshot and self.changed_anything:
            yield from self._snapshot.changes(self._run.unread)

    def entries(self) -> Iterator[Entry]:
        """What the user's code in the block has put in caches."""
        if self._snapshot and self._run.ran:
            emptied = {name for code in self._snapshot.started for _, name in caching_in(code).resets}
            for frame, entry in self._entries.items():
                inside = {step.offset for step in bytecode(frame.f_code).block(entry, frame.f_lasti)}
                emptied |= {name for offset, name in caching_in(frame.f_code).resets if offset in inside}
            yield from self._snapshot.entries(emptied)

    def assignment(self, name: str) -> ir.Line | None:
        """Where an open frame assigns this variable in the block."""
        for frame, entry in self._entries.items():
            if number := bytecode(frame.f_code).assignment_after(entry, name):
                return ir.Line(frame.f_code.co_filename, number)
        return None

    def _is_live(self, frame: FrameType, name: str) -> bool:
        if name in frame.f_code.co_freevars:
            return name not in self._run.unread
        return bytecode(frame.f_code).is_read_next(frame.f_lasti, name)

    def left_early(self) -> ir.Line | None:
        """The `with`, the block's own or one that wraps it, that is being left by `return`, `break` or `continue`."""
        for frame, entry in self._entries.items():
            if frame.f_lasti != entry and bytecode(frame.f_code).left_early(entry, frame.f_lasti):
                return _line(frame)
        return None

    def consumer(self) -> tuple[str, ir.Line] | None:
        """What would count or collect the block's passes, and where, if it is in a comprehension or it yields."""
        generators: list[FrameType] = []
        for frame, caller in zip(self._frames, [*self._frames[1:], None], strict=True):
            entry = self._entries.get(frame)
            if entry is not None and is_users(frame):
                code = bytecode(frame.f_code)
                if code.collects(entry):
                    # Python 3.11 gives a comprehension a frame of its own.
                    user = caller if caller and frame.f_code.co_name.endswith("comp>") else frame
                    if not bytecode(user.f_code).discards(user.f_lasti):
                        return "a comprehension", _line(frame)
                whole = generators and entry == frame.f_lasti and not code.is_iterating(entry)
                if whole and not code.discards(entry) and code.callee(entry) != "next":
                    return "a call such as sum or list", _line(frame)
                if not code.yields_within(entry, frame.f_lasti):
                    break
            elif not frame.f_code.co_flags & inspect.CO_GENERATOR:
                break
            generators.append(frame)
        # Searching the heap takes milliseconds, so it is done only where such an iterator has been named, and a
        # user's code is under way. None is while the tile compiler opens its loops.
        named = generators and not self._run.read.isdisjoint(_COUNTING) and any(map(is_users, self._frames))
        counter = named and _counter_of(generators)
        return (counter, _line(frame)) if counter else None


def _line(frame: FrameType) -> ir.Line:
    return ir.Line(frame.f_code.co_filename, frame.f_lineno)


def _is_sealed(opener: FrameType) -> bool:
    """Whether the language opens and closes this block within one call, so that only a callback can run inside it."""
    code = opener.f_code
    by_hand = "__enter__" in code.co_names or "next" in code.co_names
    return not (by_hand or code.co_flags & inspect.CO_GENERATOR or is_kernels(opener))


def _counter_of(frames: list[FrameType]) -> str | None:
    """The `enumerate`, or the like, around one of these generators. It may be on a stack, which Python hides."""
    kinds = set(_COUNTING.values())
    heap = gc.get_objects()
    for iterator in itertools.compress(heap, map(kinds.__contains__, map(type, heap))):
        held = gc.get_referents(iterator)
        if isinstance(iterator, map) and all(len(x) == 1 for x in held if type(x) is tuple):
            continue
        seen = set(map(id, held))
        for value in held:
            if isinstance(value, GeneratorType):
                if value.gi_frame in frames:
                    return type(iterator).__name__
            elif type(value) is tuple or hasattr(type(value), "__next__"):
                held += [x for x in gc.get_referents(value) if id(x) not in seen]
                seen.update(map(id, held))
    return None
