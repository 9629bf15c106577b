"""Holds the public names, signatures and command-line flags. Run as a script (`make api`), it records new ones.

It also writes docs/api.md. Signatures leave out annotations, whose spelling depends on Python's version.
"""

import argparse
import ast
import contextlib
import inspect
import textwrap
import typing
from pathlib import Path
from types import FunctionType
from unittest import mock

import emit
import pycute
from emit import __main__ as emit_command
from emit import bench
from emit.compiler.nvrtc import Resources
from emit.lang.integers import Variable
from emit.runtime.plan import Launch, Plan
from emit.tile.explanation import Multiplied, Placed
from emit.tile.launching import Compiled
from pycute import __main__ as pycute_command
from pycute import strategies

ROOT = Path(__file__).parent.parent
HELD, PAGE = ROOT / "tests/data/public_api.txt", ROOT / "docs/api.md"

MODULES = (pycute, strategies, emit, emit.lang, emit.dtypes, emit.ops, emit.parts, emit.tile)

# Calls return these, and nobody constructs one. Their other members serve the runtime.
RETURNED = {
    Plan: ["config", "kernels"],
    Launch: ["name", "source", "ptx", "cubin", "log", "resources", "report", "export", "program", "sass"],
    Compiled: ["explain"],
    Resources: list(Resources._fields),
    Placed: list(Placed._fields),
    Multiplied: ["shape", "mma"],
    Variable: ["get", "set", "advance"],
}
# These are named for annotations and `isinstance`, and their constructors are ours.
UNMADE = {emit.Kernel, emit.Tensor, pycute.Picture, pycute.Predicate, pycute.ThrCopy, pycute.ThrMMA}
UNMADE |= {emit.tile.Tile, emit.tile.Kernel, emit.tile.Explanation}
UNMADE |= {emit.ops.Builder, emit.ops.Operator, emit.ops.Target, emit.MBarrier}
# Members that one of our modules offers another.
INTERNAL = {"Tensor.ref", "Expr.constant", "Expr.order", "Expr.terms", "Predicate.op", "Predicate.args"}
INTERNAL |= {"Builder.add", "MBarrier.ref"}

INTRODUCTION = """# API reference

Every public name, with its signature and the first line of its docstring; `help(NAME)` has the rest. These names keep
working in later releases, and anything else may change. `make api` writes this page.

[The kernel language](language.md) has a page of its own. For the command lines, run `python -m pycute --help` and
`python -m emit --help`.
"""


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("pycute", "emit")


class Spelt(str):
    __repr__ = str.__str__


def signature(function, skip=0):
    def bare(parameter):
        plain = parameter.default is parameter.empty or isinstance(parameter.default, int | float | str | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=parameter.default if plain else Spelt("..."))

    return str(inspect.Signature(list(map(bare, inspect.signature(function).parameters.values()))[skip:]))


def summary(value):
    """The first line of a docstring; or None for a method that only overrides another, or forwards to sympy."""
    first = " ".join((value.__doc__ or "").strip().partition("\n\n")[0].split())
    return None if first.startswith("`sympy.") else first or None


def members(name, cls, only=None):
    """(spelling, summary) for each method, property and field."""
    ours = [base for base in reversed(cls.__mro__) if is_ours(base)]
    found = {key: None for base in ours for key in inspect.get_annotations(base)}
    found |= {key: value for base in ours for key, value in vars(base).items()}
    for key in only or sorted(found):
        function = getattr(found[key], "__func__", found[key])
        if key[0] == "_" or f"{name}.{key}" in INTERNAL:
            continue
        if isinstance(function, FunctionType):
            yield f"{name}.{key}{signature(function, not isinstance(found[key], staticmethod))}", summary(function)
        else:
            yield f"{name}.{key}", None


def entries(name, value):
    """(spelling, summary) for a public name, and then for its members."""
    if typing.get_origin(value):  # an alias for annotations
        yield name, None
        return
    if not inspect.isclass(value):
        yield (name + signature(value), summary(value)) if callable(value) else (name, None)
        return
    if issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}", summary(value)
    else:
        makers = [maker for maker in (value.__init__, value.__new__) if isinstance(maker, FunctionType)]
        yield name + (signature(makers[0], 1) if makers and value not in UNMADE else ""), summary(value)
    yield from members(name, value)


def functions_of(package):
    """Defined one by one, since importing the package needs PyTorch."""
    modules = {path.stem: ast.parse(path.read_text()).body for path in (ROOT / package.replace(".", "/")).glob("*.py")}
    names = ast.literal_eval(modules["__init__"][-1].value)
    found = [node for body in modules.values() for node in body if getattr(node, "name", None) in names]
    exec("\n".join(["from __future__ import annotations", *map(ast.unparse, found)]), scope := {})
    return {name: scope[name] for name in names}


def namespaces():
    found = {m.__name__: {name: getattr(m, name) for name in m.__all__} for m in MODULES}
    found["pycute"]["copy"] = pycute.copy  # public, but kept out of star imports
    found |= {package: functions_of(package) for package in ("emit.torch", "emit.transformers")}
    return found | {"emit.bench": {"compare": bench.compare}}


def flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield f"{command} {name}"
                yield from flags(f"{command} {name}", child)
        elif not isinstance(action, argparse._HelpAction):
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"{command} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def parser_of(main, *arguments):
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main(list(arguments))
    return parse.call_args.args[0]


def repeats(module, name, value):
    """Whether a module only offers again what `emit` does, or what is listed as returned."""
    if module in ("emit.lang", "emit.dtypes", "emit.ops", "emit.parts"):
        return value is getattr(emit, name, None) or any(value is returned for returned in RETURNED)
    return False


def surface():
    """A line for each thing that users may rely on."""
    lines = {spelling for cls, only in RETURNED.items() for spelling, _ in members(cls.__name__, cls, only)}
    for module, values in namespaces().items():
        for name, value in values.items():
            if not repeats(module, name, value):
                lines |= {f"{module}.{spelling}" for spelling, _ in entries(name, value)}
    lines |= {*flags("$ pycute", parser_of(pycute_command.main, "--help"))}
    lines |= {*flags("$ emit", parser_of(emit_command.main, "gemm"))}
    return lines | {*flags("$ emit bench", parser_of(emit_command.main, "bench"))}


def table(groups):
    """A row for each function, class and method. Fields join their class's row, and constants follow the table."""
    rows, constants = ["| Name | Meaning |", "|---|---|"], []
    for (spelling, meaning), *rest in groups:
        if meaning is None:
            constants.append(f"`{spelling}`")
            continue
        fields = ", ".join(f"`.{field.partition('.')[2].partition('(')[0]}`" for field, text in rest if text is None)
        listed = [(spelling, f"{meaning} Has {fields}." if fields else meaning), *(x for x in rest if x[1] is not None)]
        rows += ["| " + " | ".join(x.replace("|", r"\|") for x in (f"`{name}`", text)) + " |" for name, text in listed]
    return "\n".join(rows) + "\n" + (f"\n{textwrap.fill('Also ' + ', '.join(constants), 120)}.\n" if constants else "")


def described(name, values):
    """A name's entries for the page. A class names its public base, in place of the members that it inherits."""
    (spelling, meaning), *rest = entries(name, values[name])
    bases = getattr(values[name], "__bases__", ())
    for base, value in values.items():
        if any(value is parent for parent in bases):
            inherited = set(members(name, value))
            meaning, rest = f"{meaning} Extends `{base}`.", [member for member in rest if member not in inherited]
    return [(spelling, meaning), *rest]


def page():
    parts = [INTRODUCTION]
    for module, values in namespaces().items():
        own = [name for name in values if module != "emit" or values[name] is not getattr(emit.lang, name, None)]
        own = [name for name in own if not repeats(module, name, values[name])]
        if module != "emit.lang":
            parts += [f"## `{module}`\n", table(described(name, values) for name in sorted(own, key=str.lower))]
    returned = ([(cls.__name__, summary(cls)), *members(cls.__name__, cls, RETURNED[cls])] for cls in (Plan, Launch))
    return "\n".join([*parts, "## What `plan_gemm` and `Kernel.compile` return\n", table(returned)])


def held():
    return set(HELD.read_text(encoding="utf-8").splitlines())


def test_nothing_public_has_changed_or_gone():
    assert sorted(held() - surface()) == [], f"users rely on these; if their code still works, edit {HELD.name} by hand"


def test_all_that_is_public_is_recorded():
    assert sorted(surface() - held()) == [], "if these are here to stay, run `make api`"
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make api`"


def test_emit_offers_the_whole_language():
    assert [name for name in emit.lang.__all__ if getattr(emit, name) is not getattr(emit.lang, name)] == ["copy"]
    assert set(emit.lang.__all__) <= set(emit.__all__)


if __name__ == "__main__":
    HELD.write_text("\n".join(sorted(held() | surface())) + "\n", encoding="utf-8")  # It never takes a line away.
    PAGE.write_text(page(), encoding="utf-8")
