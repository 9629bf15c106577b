"""What a function's bytecode says: which names it reads, and where control can go. No source is needed."""

from __future__ import annotations

import bisect
import dis
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

ESCAPES, CALLED_BARE = "", "()"  # among a name's uses: it is used as a whole; it is called with no arguments

_PADDING = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "PUSH_NULL"})
_ALWAYS_JUMPS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_ENDS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_TIDYING = frozenset({"POP_TOP", "POP_ITER", "POP_EXCEPT", "END_FOR"})
_ITERATING = frozenset({"FOR_ITER", "SEND"})
_COLLECTING = frozenset({"LIST_APPEND", "SET_ADD", "MAP_ADD"})
_CONSTANTS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"})
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"})
# Newer Pythons join two accesses into one instruction, such as STORE_FAST_LOAD_FAST.
_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FROM_DICT_OR_)?(FAST(?!_AND_CLEAR)|DEREF|CLASSDEREF|CLOSURE|GLOBAL|NAME)")
_NOTING = frozenset({"append", "appendleft", "extend", "add", "update", "write"})


class Step(NamedTuple):
    """An instruction, spelt alike in every version: any variable's access is LOAD or STORE, and any constant CONST."""

    op: str
    argument: object
    offset: int
    line: int | None
    pushes: int  # how much higher it leaves the stack
    target: int | None = None  # the offset that it may jump to

    @property
    def ends(self) -> bool:
        return self.op in _ENDS


class Import(NamedTuple):
    module: str
    level: int
    member: str | None
    alias: str | None

    def absolute(self, scope: Mapping[str, object]) -> str:
        """The module's full name, for a function with these globals."""
        package = str(scope.get("__package__")).rsplit(".", self.level - 1)[0] if self.level else ""
        return f"{package}.{self.module}".strip(".")


class Names(NamedTuple):
    """What one function names. The functions inside it speak for themselves, if they run."""

    globals: frozenset[str]
    read: frozenset[str]  # variables, attributes, and the strings that might be either
    written: frozenset[str]  # A count that is only added to, or a list only appended to, is here and not in `read`.
    uses: dict[str, set[str]]  # for each name, the attributes that are taken of it
    imports: tuple[Import, ...]


class Bytecode:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.steps: list[Step] = []
        self._globals: set[str] = set()
        pushes = 0
        for step in dis.get_instructions(code):
            place = step.offset, step.positions.lineno if step.positions else None
            pushes += dis.stack_effect(step.opcode, step.arg, jump=False)
            if accesses := _ACCESS.findall(step.opname):
                names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                own = [1 if verb == "LOAD" else -1 for verb, _ in accesses]
                own[0] += pushes - sum(own)
                for (verb, scope), name, height in zip(accesses, names, own, strict=True):
                    self.steps.append(Step("LOAD" if verb == "LOAD" else "STORE", name, *place, height))
                    self._globals.update([name] * (scope in ("GLOBAL", "NAME")))
            elif step.opname == "PUSH_NULL" and sys.version_info >= (3, 13):
                # It follows the function, and is no operand.
                self.steps[-1] = self.steps[-1]._replace(pushes=self.steps[-1].pushes + pushes)
            elif step.opname in _PADDING:
                continue  # What it pushes counts with the next step.
            else:
                op = "CONST" if step.opname in _CONSTANTS else "ATTR" if step.opname in _ATTRIBUTES else step.opname
                argument = step.argrepr if op == "BINARY_OP" else step.argval
                target = step.argval if step.opcode in dis.hasjrel else None
                self.steps.append(Step(op, argument, *place, pushes, target))
            pushes = 0
        self._offsets = [step.offset for step in self.steps]
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def _at(self, offset: int) -> int:
        """The index of the step that a jump to this offset leads to."""
        return bisect.bisect_left(self._offsets, offset)

    def running(self, offset: int) -> int:
        """The index of the step that a frame with this `f_lasti` is in. Python 3.11 may make a call from PRECALL."""
        i = bisect.bisect_right(self._offsets, offset) - 1
        return i + 1 if dis.opname[self.code.co_code[offset]] == "PRECALL" else i

    def _handler(self, i: int) -> int | None:
        offset = self.steps[i].offset
        return next((self._at(entry.target) for entry in self._handlers if entry.start <= offset < entry.end), None)

    def op(self, offset: int) -> str:
        return self.steps[self.running(offset)].op

    def below(self, i: int, depth: int) -> Step:
        """The step that gave the value under the top `depth` as step `i` begins: what is subscripted, or called."""
        return self.steps[self.giver(i, depth)]

    def giver(self, i: int, depth: int) -> int:
        """The index of the step that `below` finds."""
        height, start = 0, i
        while i > 1 and (height < depth or i > start):
            i -= 1
            step = self.steps[i]
            height += step.pushes - (step.op == "JUMP_FORWARD")  # Only one side of `a if c else b` runs.
            start = min(start, i, self._jumps_to.get(i + 1, i))
        return i - 1

    def is_subscript(self, i: int) -> bool:
        return self.steps[i].op == "BINARY_SUBSCR" or self.steps[i][:2] == ("BINARY_OP", "[]")

    def catches(self, i: int, error: str) -> bool:
        """Whether this function may carry on after step `i` raises an error of this name."""
        kinds = {error, "Exception", "BaseException", *["LookupError"] * (error == "KeyError")}
        is_named = not kinds.isdisjoint(self.code.co_names)
        handler = self._handler(i)
        while handler is not None:
            first, second = (step.op for step in self.steps[handler : handler + 2])
            is_bare, is_with = second == "POP_TOP", second == "WITH_EXCEPT_START"
            if first == "PUSH_EXC_INFO" and (is_bare or (is_named and (not is_with or "suppress" in self.names.read))):
                return True
            handler = self._handler(handler)
        return False

    def leads_to(self, start: int, end: int) -> bool:
        """Whether one step can be followed by another, with no exception and no further pass of a loop between."""
        reached = {start}
        for i in range(start, end):
            step = self.steps[i]
            if i in reached and step.target is not None:
                reached.add(self._at(step.target))
            if i in reached and not step.ends and step.op not in _ALWAYS_JUMPS:
                reached.add(i + 1)
        return start < end and end in reached

    @functools.cached_property
    def _jumps_to(self) -> dict[int, int]:
        """For each step that is jumped to, the first step that does so."""
        jumps = ((self._at(step.target), i) for i, step in enumerate(self.steps) if step.target is not None)
        return dict(reversed(list(jumps)))

    def callee(self, offset: int) -> object:
        """The name of the function or method that is called at this offset, if it is a plain call."""
        i = self.running(offset)
        op, count = self.steps[i][:2]
        return self.below(i, count).argument if op == "CALL" and isinstance(count, int) else None

    @functools.cached_property
    def names(self) -> Names:
        read: set[str] = set()
        written: set[str] = set()
        uses: dict[str, set[str]] = defaultdict(set)
        for i, step in enumerate(self.steps):
            if step.op in ("LOAD", "ATTR", "IMPORT_FROM"):
                (written if self._only_notes(i) else read).add(str(step.argument))
                following = self.steps[i + 1]
                bare = following.op == "CALL" and following.argument == 0
                use = str(following.argument) if following.op == "ATTR" else CALLED_BARE if bare else ESCAPES
                uses[str(step.argument)].add(use)
            elif step.op in ("STORE", "STORE_ATTR"):
                written.add(str(step.argument))
        for constant in self.code.co_consts:
            read.update(x for x in (constant if isinstance(constant, tuple) else (constant,)) if isinstance(x, str))
        if "format" in read:
            read.update(re.findall(r"\.(\w+)(?=[^{}]*\})", " ".join(read)))
        return Names(frozenset(self._globals), frozenset(read), frozenset(written), uses, tuple(self._imports()))

    def _only_notes(self, i: int) -> bool:
        """Whether the name that step `i` loads is there to be added to: `x.append(y)`, `x += 1`, `x[key] += 1`."""
        first, *rest = self.steps[i + 1 : i + 5]
        if first.op == "ATTR":
            return first.argument in _NOTING
        if first.op not in ("CONST", "LOAD") or not rest:
            return False
        if rest[0].op == "STORE_SUBSCR" or rest[0][:2] == ("COPY", 2):
            return True
        stores = (step.argument for step in rest[1:] if step.op in ("STORE", "STORE_ATTR"))
        return rest[0][:2] == ("BINARY_OP", "+=") and next(stores, None) == self.steps[i].argument

    def _imports(self) -> Iterator[Import]:
        module, level = "", 0
        for i, step in enumerate(self.steps):
            if step.op not in ("IMPORT_NAME", "IMPORT_FROM"):
                continue
            following = self.steps[i + 1]
            alias = str(following.argument) if following.op == "STORE" else None
            if step.op == "IMPORT_NAME":
                module, level = str(step.argument), int(str(self.steps[i - 2].argument))
                if alias:  # `import a.b` binds `a`.
                    yield Import(module.partition(".")[0], 0, None, alias)
                elif self.steps[i - 1].argument is None:  # `import a.b as c`
                    yield Import(module, 0, None, None)
            else:
                yield Import(module, level, str(step.argument), alias)

    def is_read_next(self, offset: int, name: str) -> bool:
        """Whether some path from this offset, an exception's too, reads the variable before assigning it."""
        if not {"locals", "vars", "eval", "exec"}.isdisjoint(self.code.co_names):
            return True
        pending, seen = [self.running(offset)], set()
        while pending:
            i = pending.pop()
            if i in seen or i >= len(self.steps):
                continue
            seen.add(i)
            step = self.steps[i]
            if step.argument == name and step.op in ("LOAD", "STORE") and i not in self._in_comprehensions:
                if step.op == "LOAD":
                    return True
                continue
            if (handler := self._handler(i)) is not None:
                pending.append(handler)
            if step.target is not None and i not in self._never_swallowed:
                pending.append(self._at(step.target))
            if not step.ends and step.op not in _ALWAYS_JUMPS:
                pending.append(i + 1)
        return False

    @functools.cached_property
    def _in_comprehensions(self) -> set[int]:
        """The accesses to comprehensions' own variables, which borrow the function's from Python 3.12 on."""
        found: set[int] = set()
        for i, step in enumerate(self.steps):
            if step.op == "LOAD_FAST_AND_CLEAR":
                named = [j for j in range(i, len(self.steps)) if self.steps[j].argument == step.argument]
                loop = next(j for j in range(i, len(self.steps)) if self.steps[j].op in ("FOR_ITER", "GET_ANEXT"))
                end = self._at(self.steps[loop].target or 0)
                found.update(j for j in named if j < end)
                for restored in (end, self._handler(loop) or end):
                    found.update([j for j in named if j >= restored and self.steps[j].op == "STORE"][:1])
        return found

    @functools.cached_property
    def _never_swallowed(self) -> set[int]:
        """The jumps that `with when(...)` would take if it swallowed an exception."""
        branches = {s.line for s in self.steps if s.op in ("LOAD", "ATTR") and s.argument in ("when", "otherwise")}
        handlers = (i for i, s in enumerate(self.steps) if s.op == "WITH_EXCEPT_START" and s.line in branches)
        return {self._swallowing(i) for i in handlers}

    def _swallowing(self, handler: int) -> int:
        return next(i for i in range(handler, len(self.steps)) if self.steps[i].target is not None)

    def assignment_after(self, offset: int, name: str) -> int | None:
        """The line that next assigns a variable."""
        later = range(self.running(offset), len(self.steps))
        stores = (i for i in later if self.steps[i][:2] == ("STORE", name) and i not in self._in_comprehensions)
        return next((self.steps[i].line for i in stores), None)

    def left_early(self, entry: int, leaving: int) -> bool:
        """Whether a `with`, entered at one offset and being left at the other, ends in `return`, `break` or `continue`.

        The handler of a `with` leads to the statement after it, in case the exception is swallowed. A normal exit
        leads to the same place.
        """
        first, last = self.running(entry), self.running(leaving)
        handler = None if first == last else self._handler(first + 1)
        if handler is None or self.steps[handler + 1].op != "WITH_EXCEPT_START":
            return False
        if self.steps[handler + 1].line != self.steps[last].line or self.steps[last - 1][:2] != ("CONST", None):
            return False  # The frame is inside some other `with`, which it is not leaving.
        swallowed = self._at(self.steps[self._swallowing(handler)].target or 0)
        return self._continuation(swallowed) != self._continuation(last + 1)

    def _continuation(self, i: int) -> list[object]:
        """What runs from step `i` to the next decision, spelt so that the compiler's copies of it compare equal."""
        run: list[object] = []
        seen: set[int] = set()
        while i not in seen:
            seen.add(i)
            step = self.steps[i]
            if step.target is not None and step.op not in _ALWAYS_JUMPS:
                return [*run, step.offset if step.op in _ITERATING else step.line]
            if step.op not in _TIDYING and step.op not in _ALWAYS_JUMPS:
                run.append((step.op, repr(step.argument)))
            if step.ends:
                break
            i = i + 1 if step.target is None else self._at(step.target)
        return run

    def opens_for(self, offset: int) -> bool:
        """Whether this offset opens a `for` or a `yield from`, rather than calling something that iterates."""
        i = self.running(offset)
        if "_ITER" in self.steps[i].op:
            return True
        # Python 3.15 calls a generator expression first, which then asks for the iterator before it has a frame.
        made = (s.argument for s in self.steps[:i] if isinstance(s.argument, CodeType))
        return self.steps[i][:2] == ("CALL", 0) and any(code.co_name == "<genexpr>" for code in made)

    def is_iterating(self, offset: int) -> bool:
        return self.op(offset) in _ITERATING

    def block(self, entry: int, leaving: int) -> list[Step]:
        first = self.running(entry)
        end = self.steps[first].target
        return self.steps[first : self.running(leaving) if end is None else self._at(end)]

    def yields_within(self, entry: int, leaving: int) -> bool:
        """Whether the loop or `with` that was entered at one offset, and ends at the other, has a `yield` in it."""
        return any(step.op == "YIELD_VALUE" for step in self.block(entry, leaving))

    def collects(self, offset: int) -> bool:
        """Whether the loop at this offset is a comprehension's."""
        body = [step.op for step in self.block(offset, offset) if step.op not in _TIDYING | _ALWAYS_JUMPS]
        return self.is_iterating(offset) and not _COLLECTING.isdisjoint(body) and body[-1] in _COLLECTING

    def discards(self, offset: int) -> bool:
        """Whether the result of the call or comprehension at this offset is thrown away."""
        i = self.running(offset)
        end = self.steps[i].target
        if end is None:
            return self.steps[i + 1].op == "POP_TOP"
        # A comprehension drops its iterator and gives back the variables that it borrowed before its result is used.
        closing = 0 if sys.version_info < (3, 12) else 1 if sys.version_info < (3, 13) else 2
        after = self.steps[self._at(end) + closing :]
        return next(step.op for step in after if step.op not in ("SWAP", "STORE")) == "POP_TOP"


@functools.lru_cache(maxsize=1024)
def bytecode(code: CodeType) -> Bytecode:
    return Bytecode(code)
