"""A value that changes between two launches is never stale, and one that does not change costs no second trace."""

import argparse
import array
import builtins
import collections
import configparser
import contextvars
import dataclasses
import enum
import functools
import importlib
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import textwrap
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import emit
from emit import ops
from emit.lang.watch import hooks

# Each case is a module's source. `read()` gives the value in a kernel, and `change(n)` makes it n.
GLOBAL = "N = 0\ndef change(n):\n    global N\n    N = n\n"
CONF = "import conf\ndef change(n): conf.N = n\n"
MISSING_MEMBER = "import conf\ndef change(n): vars(conf).update(M=n) if n != 2 else vars(conf).pop('M', 0)\n"
CASES = {
    "global": GLOBAL + "read = lambda: N",
    "__init__": GLOBAL + "class C:\n    def __init__(self): self.n = N\nread = lambda: C().n",
    "__post_init__": GLOBAL
    + "@dataclasses.dataclass\nclass C:\n    n: int = 0\n    def __post_init__(self): self.n = N\nread = lambda: C().n",
    "default_factory": GLOBAL
    + "@dataclasses.dataclass\nclass C:\n    n: int = dataclasses.field(default_factory=lambda: N)"
    + "\nread = lambda: C().n",
    "operator": GLOBAL + "class C:\n    def __add__(self, x): return N\nc = C()\nread = lambda: c + 1",
    "__getattr__": GLOBAL + "class C:\n    def __getattr__(self, x): return N\nc = C()\nread = lambda: c.any",
    "metaclass": GLOBAL + "class M(type):\n    def __call__(cls): return N\nclass C(metaclass=M): pass\nread = C",
    "enum method": GLOBAL + "class E(enum.Enum):\n    A = 1\n    def n(self): return N\nread = lambda: E.A.n()",
    "singledispatch": GLOBAL
    + "@functools.singledispatch\ndef f(x): pass\nf.register(int)(lambda x: N)\nread = lambda: f(1)",
    "generator": GLOBAL + "def g(): yield N\nread = lambda: next(g())",
    "class body": GLOBAL + "def read():\n    class C: n = N\n    return C.n",
    "eval": GLOBAL + "read = lambda: eval('N')",
    "globals()": GLOBAL + "read = lambda: globals()['n'.upper()]",
    "global that hides a builtin": "def change(n): globals()['abs'] = lambda x: n\nread = lambda: abs(1)",
    "builtin": "def change(n): builtins.user_n = n\nread = lambda: user_n",
    "helper replaced": "def change(n): globals()['f'] = eval(f'lambda: {n}')\nread = lambda: f()",
    "code replaced": "f = lambda: 0\ndef change(n): f.__code__ = eval(f'lambda: {n}').__code__\nread = lambda: f()",
    "method replaced": "class C: pass\ndef change(n): C.__int__ = lambda self: n\nread = lambda: int(C())",
    "base class": "class B: n = 0\nclass C(B): pass\ndef change(n): B.n = n\nread = lambda: C().n",
    "attribute that hides a base's": "class B: n = 2\nclass C(B): pass\nread = lambda: C.n\n"
    "def change(n):\n    if n != 2: C.n = n\n    elif 'n' in vars(C): del C.n",
    "slots": "class C: __slots__ = ('__n',)\nc = C()\ndef change(n): c._C__n = n\nread = lambda: c._C__n",
    "method called update": "class C:\n    def update(self): return self.n\nc = C()\n"
    "def change(n): globals()['c'] = C(); c.n = n\nread = lambda: c.update()",
    "deep": "d = end = []\nfor _ in range(3000): end.append([]); end = end[0]\ndel _\n"
    "def change(n): functools.reduce(operator.getitem, [0] * 3000, d)[:] = [n]\n"
    "read = lambda: functools.reduce(operator.getitem, [0] * 3001, d)",
    "module": CONF + "read = lambda: conf.N",
    "module passed to a helper": CONF + "def f(m): return m.N\nread = lambda: f(conf)",
    "module in a list": CONF + "held = [{'m': conf}]\nread = lambda: held[0]['m'].N",
    "module by getattr": CONF + "read = lambda: getattr(conf, 'n'.upper())",
    "module by an attrgetter": CONF + "get = operator.attrgetter('N')\nread = lambda: get(conf)",
    "module by getattr renamed": CONF + "zap, name = getattr, 'N'\nread = lambda: zap(conf, name)",
    "module by a partial": CONF + "get = functools.partial(getattr, conf, 'N')\nread = lambda: get()",
    "module by a format": CONF + "text = '{0.N}'\nread = lambda: int(text.format(conf))",
    "module by a bound format": CONF + "show = '{.N}'.format\nread = lambda: int(show(conf))",
    "settings that a cached function gave": "get = functools.cache(lambda: types.SimpleNamespace(n=0))\n"
    "def change(n): get().n = n\nread = lambda: get().n",
    "module imported inside": CONF + "def read():\n    import conf as c\n    return c.N",
    "member imported inside": CONF + "def read():\n    from conf import N\n    return N",
    "submodule imported inside": "import pack.inner\ndef change(n): pack.inner.N = n\n"
    "def read():\n    import pack.inner\n    return pack.inner.N",
    "submodule imported as": "import pack.inner\ndef change(n): pack.inner.N = n\n"
    "def read():\n    import pack.inner as i\n    return i.N",
    "relative import": "import pack.inner\ndef change(n): pack.inner.N = n\nread = pack.read",
    "named like a standard module": "import wave\ndef change(n): wave.N = n\nread = lambda: wave.read()",
    "os.environ": "def change(n): os.environ['USER_N'] = str(n)\nread = lambda: int(os.environ['USER_N'])",
    "os.getenv": "def change(n): os.environ['USER_N'] = str(n)\nread = lambda: int(os.getenv('USER_N'))",
    "sys.argv": "def change(n): sys.argv[:] = [str(n)]\nread = lambda: int(sys.argv[0])",
    "bound method": "d = {}\nget = d.get\ndef change(n): d['n'] = n\nread = lambda: get('n')",
    "bound slot": "d = [0]\nget = d.__getitem__\ndef change(n): d[0] = n\nread = lambda: get(0)",
    "partial": "d = [0]\ndef change(n): d[0] = n\nread = functools.partial(operator.getitem, d, 0)",
    "mapping proxy": "d = {}\nv = types.MappingProxyType(d)\ndef change(n): d[0] = n\nread = lambda: v[0]",
    "dict view": "d = {}\nv = d.values()\ndef change(n): d[0] = n\nread = lambda: sum(v)",
    "chain map": "d = {}\nv = collections.ChainMap(d)\ndef change(n): d[0] = n\nread = lambda: v[0]",
    "order": "d = collections.OrderedDict({2: 0, 3: 0})\ndef change(n): d.move_to_end(n)\nread = lambda: [*d][-1]",
    "namespace": "v = argparse.Namespace(n=[0])\ndef change(n): v.n[0] = n\nread = lambda: v.n[0]",
    "ini": "v = configparser.ConfigParser()\ndef change(n): v['a'] = {'n': n}\nread = lambda: v.getint('a', 'n')",
    "array": "v = array.array('i', [0])\ndef change(n): v[0] = n\nread = lambda: v[0]",
    "numpy view": "a = np.zeros(4000)\nv = a[::2]\ndef change(n): a[-2] = n\nread = lambda: float(v[-1])",
    "strides": "def change(n): globals()['a'] = np.zeros((2, 3), 'u1', 'C' if n == 3 else 'F')\n"
    "read = lambda: max(a.strides)",
    "equal ranges": "def change(n): globals()['v'] = range(0, 1, n)\nread = lambda: v.step",
    "ctypes": "import ctypes\nv = (ctypes.c_int * 1)()\ndef change(n): v[0] = n\nread = lambda: v[0]",
    "__globals__": GLOBAL + "read = lambda: change.__globals__['N']",
    "context variable": "v = contextvars.ContextVar('v')\nchange = v.set\nread = lambda: v.get()",
    "thread local": "v = threading.local()\ndef change(n): v.n = n\nread = lambda: v.n",
    "weak reference": "class C: pass\nc = C()\nv = weakref.ref(c)\ndef change(n): c.n = n\nread = lambda: v().n",
    "weak proxy": "class C: pass\nc = C()\nv = weakref.proxy(c)\ndef change(n): c.n = n\nread = lambda: v.n",
    "mock": "v = mock.Mock()\ndef change(n): v.n = n\nread = lambda: (v(), v.n)[1]",
    "sentinel": "class C: pass\na, b = C(), C()\ndef change(n): globals()['v'] = a if n == 2 else b\n"
    "read = lambda: 2 if v is a else 3",
    "format": CONF + "read = lambda: int('{0.N}'.format(conf))",
    "library function replaced": "def change(n): random.user_f = lambda: n\nread = lambda: random.user_f()",
    "logger": "v = logging.getLogger('case')\nchange = v.setLevel\nread = lambda: v.level",
    "log level": "change = logging.getLogger('case').setLevel\n"
    "read = lambda: 2 if logging.getLogger('case.child').isEnabledFor(2) else 3",
    "polynomial": "v = np.polynomial.Polynomial([0.0])\ndef change(n): v.coef[0] = n\nread = lambda: float(v(1))",
    "sympy": "import sympy\nv = sympy.Matrix([1])\ndef change(n): v[0] = n\nread = lambda: int(v[0])",
    "subclasses": "class B: pass\nkept = []\ndef change(n): kept.append(type('C', (B,), {'n': n}))\n"
    "read = lambda: B.__subclasses__()[-1].n",
    "enum value": "class E(enum.Enum): A = [0]\ndef change(n): E.A.value[0] = n\nread = lambda: E.A.value[0]",
    "exception": "v = KeyError()\ndef change(n): v.args = (n,)\nread = lambda: v.args[0]",
    "seeded generator": GLOBAL
    + "read = lambda: N + 0 * int(np.random.default_rng(0).random() + random.Random(1).random())",
    "member that was missing": MISSING_MEMBER + "def read():\n    try: return conf.M\n    except Exception: return 2",
    "member that a helper missed": MISSING_MEMBER
    + "def f(m):\n    try: return m[0].M\n    except Exception: return 2\nread = lambda: f([conf])",
    "member that a library lacked": "def change(n):\n    operator.user_n = n\n    if n == 2: del operator.user_n\n"
    "read = lambda: getattr(operator, 'user_n', 2)",
    "function's name": "def f(): pass\ndef change(n): f.__name__ = 'f' * n\nread = lambda: len(f.__name__)",
    "class's name": "class C: pass\nc = C()\ndef change(n): C.__name__ = 'C' * n\nread = lambda: len(type(c).__name__)",
    "namesakes": "def change(n): globals()['f'] = lambda: 0; f.__name__ = 'f' * n\nread = lambda: len(f.__name__)",
    "annotation": "def f(x: 0): pass\ndef change(n): f.__annotations__['x'] = n\nread = lambda: f.__annotations__['x']",
    "deque's limit": "def change(n): globals()['v'] = collections.deque(maxlen=n)\nread = lambda: v.maxlen",
    "reports": GLOBAL + "def read():\n    print(N, file=sys.stderr); logging.getLogger('a').warning('b')\n    return N",
}
# These cannot be compared, so each launch traces again, with a warning that says why.
UNKNOWABLE = {
    "file": (
        "open",
        "name = str(path)\ndef change(n): path.write_text(str(n))\n"
        "def read():\n    with open(name) as f: return int(f.read())",
    ),
    "path": ("path, a .*Path", "def change(n): path.write_text(str(n))\nread = lambda: int(path.read_text())"),
    "numpy file": (
        "loadtxt",
        "name = str(path)\ndef change(n): np.savetxt(name, [n])\nread = lambda: int(np.loadtxt(name))",
    ),
    "stream": ("StringIO", "f = io.StringIO()\ndef change(n): f.write(str(n))\nread = lambda: int(f.getvalue()[-1])"),
    "import_module": ("import_module", CONF + "read = lambda: importlib.import_module('conf').N"),
    "sys.modules": ("sys.modules", CONF + "read = lambda: sys.modules['conf'].N"),
    "random": (
        "Random",
        "def change(n): random.seed(1 if n == 2 else 0)\nread = lambda: 2 + round(random.random())",
    ),
    "numpy random": (
        "[Rr]andom",
        "def change(n): np.random.seed(1 if n == 2 else 0)\nread = lambda: 2 + round(np.random.rand())",
    ),
    "another thread": (
        "ThreadPoolExecutor",
        GLOBAL + "def read():\n    with ThreadPoolExecutor() as pool: return pool.submit(lambda: N).result()",
    ),
    "iterator": ("changes it", "it = itertools.cycle([2, 3, 3, 2])\nchange = abs\nread = lambda: next(it)"),
    "list popped": ("changes todo", "todo = [2, 3, 3, 2]\nchange = abs\nread = lambda: todo.pop()"),
}
plans = []
MODULES = (argparse, array, builtins, collections, configparser, contextvars, dataclasses, enum, functools, importlib)
MODULES += (io, itertools, logging, operator, os, random, sys, threading, types, weakref)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs a case as a module, beside a few small modules on disk."""
    (tmp_path / "pack").mkdir()
    files = {
        "conf.py": "N = 0",
        "wave.py": "N = 0\ndef read(): return N",
        "pack/__init__.py": "def read():\n    from .inner import N\n    return N",
        "pack/inner.py": "N = 0",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(builtins, "user_n", 0, raising=False)
    monkeypatch.setattr(random, "user_f", None, raising=False)
    monkeypatch.setenv("USER_N", "0")
    for name in ("conf", "wave", "pack", "pack.inner", "case"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]

    def load(source):
        case = sys.modules["case"] = types.ModuleType("case")
        vars(case).update({module.__name__: module for module in MODULES}, np=np, mock=mock, emit=emit)
        vars(case).update(ThreadPoolExecutor=ThreadPoolExecutor, path=tmp_path / "n.txt")
        exec(compile(textwrap.dedent(source), str(tmp_path / "case.py"), "exec"), vars(case))
        return case

    return load


def stored(kernel, **constants):
    x = np.zeros(1, np.float32)
    kernel.launch(x, grid=1, block=1, backend="sim", **constants)
    return x[0]


def storing(read, traces):
    @emit.kernel
    def store(X):
        traces.append(1)
        X[0] = read()

    return store


def history(change, launch, values=(2, 3, 3, 2)):
    return [(change(n), launch())[1] for n in values]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_a_kernel_follows_what_it_reads(load, source):
    case, traces = load(source), []
    kernel = storing(case.read, traces)
    assert history(case.change, lambda: stored(kernel)) == [2, 3, 3, 2]
    before = len(traces)
    assert [stored(kernel), stored(kernel)] == [2, 2]
    assert len(traces) == before


@pytest.mark.parametrize(("reason", "source"), UNKNOWABLE.values(), ids=UNKNOWABLE)
def test_what_cannot_be_compared_is_traced_again(load, reason, source):
    case = load(source)
    kernel = storing(lambda: case.read(), [])
    with pytest.warns(RuntimeWarning, match=f"{reason}.* again on every call"):
        assert history(case.change, lambda: stored(kernel)) == [2, 3, 3, 2]


@pytest.mark.parametrize("name", ["__init__", "module imported inside", "os.environ"])
def test_an_epilogue_follows_what_it_reads(load, name):
    case, a = load(CASES[name]), np.eye(8, dtype=np.float32)
    product = lambda: emit.gemm(a, a, epilogue=lambda x: x * case.read(), backend="sim", arch="sm_80")[0, 0]  # noqa: E731
    assert history(case.change, product, (2, 3)) == [2, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reader", ["planner", "kernel"])
@pytest.mark.parametrize("name", ["global", "__post_init__", "module passed to a helper", "bound method"])
def test_a_plan_follows_what_it_and_its_kernels_read(load, name, reader):
    case = load(CASES[name])

    @emit.kernel
    def store(X, *, n):
        X[0] = n or case.read()

    @ops.operator
    def constant(builder, x):
        plans.append(1)
        out = builder.output(x.shape, x.dtype)
        builder.launch(store, out, grid=1, block=1, n=reader == "planner" and case.read())
        return out

    call = lambda size=1: constant(np.zeros(size, np.float32), backend="sim")[0]  # noqa: E731
    assert history(case.change, call) == [2, 3, 3, 2]
    before = len(plans)
    assert (call(), len(plans)) == (2, before)
    # This plan finds its kernel traced already, and must take over the trace's guard.
    assert history(case.change, lambda: call(7)) == [2, 3, 3, 2]


def test_a_module_as_a_keyword(load):
    case = load(CONF)

    @emit.kernel
    def store(X, *, settings):
        X[0] = settings.N

    assert history(case.change, lambda: stored(store, settings=case.conf)) == [2, 3, 3, 2]


def test_a_cached_function_that_did_not_run(load):
    case = load(GLOBAL + "read = functools.cache(lambda: N)")
    kernel = storing(case.read, [])
    case.change(2)
    assert (case.read(), stored(kernel)) == (2, 2)
    case.change(3)
    assert stored(kernel) == 2  # as Python has it
    case.read.cache_clear()
    assert stored(kernel) == 3


def test_what_is_not_read_may_change(load):
    case = load("""
        import conf
        calls, log, unused, table = 0, [], 0, {}
        def never(): return unused
        def square(i):
            if i not in table: table[i] = i * i
            return table[i]
        def read():
            global calls
            calls += 1
            log.append(conf.N)
            return square(2) if conf.N == 0 else never()
    """)
    kernel = storing(case.read, [])
    for case.unused in range(3):
        case.conf.OTHER = case.unused
        assert stored(kernel) == 4
    assert (case.calls, case.log) == (1, [0])


def test_an_earlier_value_finds_its_trace_again(load):
    case = load(CASES["global"] + "\ntraces = []\n@emit.kernel\ndef store(X): traces.append(1); X[0] = N")
    assert history(case.change, lambda: stored(case.store), (2, 3, 2, 3, 2.0, -0.0, 0.0)) == [2, 3, 2, 3, 2, 0, 0]
    assert len(case.traces) == 5


def test_a_notebooks_print_is_not_the_kernels(load, monkeypatch):
    case = load("""
        import time
        class Console:
            def write(self, text): self.last = time.time()
            def flush(self): pass
        def read():
            with emit.when(emit.thread_idx.x == 0):
                print("tracing")
            return 2
    """)
    monkeypatch.setattr(sys, "stdout", case.Console())
    traces = []
    kernel = storing(case.read, traces)
    assert (stored(kernel), stored(kernel), len(traces)) == (2, 2, 1)


def test_threads_trace_at_once(load):
    cases = [load(CASES["__init__"]) for _ in range(4)]
    meeting = threading.Barrier(4, timeout=20)
    wait = mock.Mock(side_effect=meeting.wait)  # whose state is not looked into

    def work(case):
        kernel = storing(lambda: (wait(), case.read(), wait())[1], [])
        return history(case.change, lambda: stored(kernel), (2, 3))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, cases)) == [[2, 3]] * 4


def test_a_value_that_changes_in_mid_trace_is_not_trusted(load):
    case = load(CASES["global"])
    other = threading.Thread(target=case.change, args=(3,))
    interfere = mock.Mock(side_effect=lambda: other.ident or (other.start(), other.join()))
    kernel = storing(lambda: (case.read(), interfere())[0], [])
    case.change(2)
    assert [stored(kernel), stored(kernel)] == [2, 3]


@pytest.mark.parametrize("tools", [["trace"], ["profile"], ["trace", "profile"], ["cProfile"], ["cProfile", "trace"]])
def test_debuggers_and_profilers_keep_working(load, tools):
    import cProfile

    case, traces, seen, profiler = load(CASES["__init__"]), [], collections.defaultdict(set), cProfile.Profile()
    kernel, before = storing(case.read, traces), (sys.gettrace(), sys.getprofile())
    listeners = {tool: lambda frame, event, _, tool=tool: seen[tool].add(frame.f_code.co_name) for tool in tools}
    try:
        sys.settrace(listeners.get("trace"))
        sys.setprofile(listeners.get("profile"))
        if "cProfile" in tools:
            profiler.enable()
        during = sys.gettrace(), sys.getprofile()
        results = history(case.change, lambda: stored(kernel), (2, 3, 3))
        assert (sys.gettrace(), sys.getprofile()) == during
    finally:
        profiler.disable()
        sys.settrace(before[0])
        sys.setprofile(before[1])
    seen["cProfile"] = {getattr(entry.code, "co_name", "") for entry in profiler.getstats()}
    assert results == [2, 3, 3]
    assert all("store" in seen[tool] for tool in tools)
    no_room = sys.version_info < (3, 12) and tools == ["cProfile", "trace"]
    assert len(traces) == (3 if no_room else 2)


def test_a_launch_from_a_debuggers_prompt(load):
    case, results, before = load(CASES["__init__"]), [], sys.gettrace()
    kernel = storing(case.read, [])

    def prompt(frame, event, argument):
        assert not hooks.is_reporting()
        results.extend(history(case.change, lambda: stored(kernel)))

    sys.settrace(prompt)
    try:
        (lambda: None)()
    finally:
        sys.settrace(before)
    assert results == [2, 3, 3, 2]


def test_the_librarys_own_calls_need_no_guard():
    from emit.compiler.keys import Memo

    assert Memo(1).get("key", lambda: sys.getprofile() or math.pi, code=emit.gemm, given=[emit.gelu]) == (math.pi, None)


def test_what_pytorch_holds(load):
    torch = pytest.importorskip("torch")
    weights, layer = torch.zeros(4), torch.nn.Linear(1, 1)
    readers = {
        lambda n: weights.data.fill_(n): lambda: weights[1].item(),
        lambda n: torch.nn.init.constant_(layer.bias, n): lambda: float(layer.bias.detach()),
        lambda n: torch.set_default_dtype(torch.float32 if n == 2 else torch.float64): (
            lambda: 2 if torch.get_default_dtype() == torch.float32 else 3
        ),
        lambda n: setattr(torch.backends.cuda.matmul, "allow_tf32", n == 3): (
            lambda: 2 + torch.backends.cuda.matmul.allow_tf32
        ),
    }
    for change, read in readers.items():
        traces = []
        kernel = storing(read, traces)
        assert history(change, lambda kernel=kernel: stored(kernel)) == [2, 3, 3, 2]
        assert len(traces) <= 3


# What a kernel reads of an object that it is given, and how that becomes n.
READ_FROM_PYTORCH = {
    "a learning rate": (lambda x: x.sgd.param_groups[0]["lr"], lambda x, n: x.sgd.param_groups[0].update(lr=n)),
    "a child's weight": (lambda x: x.conv.weight.item(), lambda x, n: x.conv.weight.data.fill_(n)),
    "a tuple": (lambda x: x.conv.stride[0], lambda x, n: setattr(x.conv, "stride", (n,))),
    "a type": (lambda x: 2 + (x.conv.weight.dtype.itemsize > 4), lambda x, n: (x.float if n == 2 else x.double)()),
    "an entry": (lambda x: x.table["a"].item(), lambda x, n: x.table["a"].data.fill_(n)),
    "a gradient": (lambda x: x.conv.bias.grad.item(), lambda x, n: x.conv.bias.grad.fill_(n)),
    "a tensor's attribute": (lambda x: x.conv.bias.scale, lambda x, n: setattr(x.conv.bias, "scale", n)),
}


@pytest.mark.parametrize("what", READ_FROM_PYTORCH)
def test_what_is_read_of_a_pytorch_object_that_is_passed_in(what):
    torch = pytest.importorskip("torch")
    (read, change), model, traces = READ_FROM_PYTORCH[what], torch.nn.Module(), []
    model.conv, model.table = torch.nn.Conv1d(1, 1, 1), torch.nn.ParameterDict({"a": torch.ones(1)})
    model.sgd, model.conv.bias.grad = torch.optim.SGD(model.parameters(), lr=1), torch.ones(1)

    @emit.kernel
    def kernel(Y, *, given):
        traces.append(None)
        Y[0] = read(given)

    def launched():
        return stored(kernel, given=model)

    assert history(functools.partial(change, model), launched) == [2, 3, 3, 2]
    assert len(traces) <= 3


@pytest.mark.parametrize("holder", ["object", "method", "partial", "module", "inner module"])
def test_an_epilogue_that_holds_a_pytorch_tensor(holder):
    torch = pytest.importorskip("torch")
    gain, a = torch.nn.Parameter(torch.zeros(()), requires_grad=False), np.eye(8, dtype=np.float32)

    class Plain:
        def __init__(self, by):
            self.by = by

        def __call__(self, x):
            return x * self.by.item()

    class Layer(torch.nn.Module):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def forward(self, x):
            return x * self.by.item()

    epilogue = {
        "object": Plain(gain),
        "method": Plain(gain).__call__,
        "partial": functools.partial(lambda x, by: x * by.item(), by=gain),
        "module": Layer(gain),
        "inner module": torch.nn.Sequential(Layer(gain)),
    }[holder]
    product = lambda: emit.gemm(a, a, epilogue=epilogue, backend="sim", arch="sm_80")[0, 0]  # noqa: E731
    assert history(gain.fill_, product, (2, 3)) == [2, 3]
