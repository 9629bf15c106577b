"""Python state in run-time blocks: what tracing cannot honour is refused at the line marked `# here`, and no more."""

import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
import logging
import re
import types

import numpy as np
import pytest

import emit
from emit import lang
from pycute import Expr, Layout, local_tile, make_identity_tensor

REFUSED, LEGAL = [], []
settings = types.ModuleType("settings")
settings.turn = 0
turn = calls = 0
log, history, squares, made = [], [], {}, None


def refused(reason):
    return lambda function: REFUSED.append(pytest.param(function, reason, id=function.__name__))


def legal(*expected):
    return lambda function: LEGAL.append(pytest.param(function, list(expected), id=function.__name__))


@dataclasses.dataclass(slots=True)
class Slotted:
    phase: int = 0


class Ring:
    phase = 0
    count = 0

    @functools.cached_property
    def stages(self):
        return 2


def rows(n):
    yield from emit.loop(n)


@contextlib.contextmanager
def only(condition):
    with emit.when(condition):
        yield


@refused("'s' changes")
def slots(X, n):
    s = Slotted()
    for k in emit.loop(3):  # here
        X[k] = s.phase
        s.phase ^= 1


@refused("'ring' changes")
def attribute_over_a_default(X, n):
    ring = Ring()
    for k in emit.loop(3):  # here
        X[k] = ring.phase
        ring.phase ^= 1


@refused("'Ring' changes")
def class_attribute(X, n):
    for k in emit.loop(3):  # here
        X[k] = Ring.count
        Ring.count += 1


@refused("'settings' changes")
def module_attribute(X, n):
    for k in emit.loop(3):  # here
        X[k] = settings.turn
        settings.turn += 1


def next_turn():
    global turn
    turn += 1
    return turn


@refused("'turn' changes")
def global_that_only_a_helper_names(X, n):
    for k in emit.loop(3):  # here
        X[k] = next_turn()


def remember():
    history.append(1)


@refused("'history' changes")
def log_that_a_later_helper_reads(X, n):
    with emit.when(n > 0):  # here
        remember()
    X[0] = (lambda: len(history))()


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


@refused("'count' changes")
def closure_of_a_finished_function(X, n):
    steps = [counter()]
    for k in emit.loop(3):  # here
        X[k] = steps[0]()


@refused("'held' changes")
def deep_and_wide(X, n):
    held = inner = [0] * 5000
    for _ in range(10):
        held = [held]
    del inner
    for _ in emit.loop(3):  # here
        held[0][0][0][0][0][0][0][0][0][0][-1] ^= 1


@refused("'tally' changes")
def tally(X, n):
    tally = collections.Counter()
    for k in emit.loop(3):  # here
        X[k] = tally["passes"]
        tally["passes"] += 1


@refused("'flags' changes")
def new_flag(X, n):
    flags = {}
    with emit.when(n > 0):  # here
        flags["seen"] = True
    X[0] = "seen" in flags


@refused("'values' changes")
def generator_advanced(X, n):
    values = (i * i for i in range(9))
    for k in emit.loop(3):  # here
        X[k] = next(values)


@refused("'phases' changes")
def cycle_advanced(X, n):
    phases = itertools.cycle([0, 1])
    next(phases), next(phases), next(phases)
    for k in emit.loop(3):  # here
        X[k] = next(phases)


@refused("'take' changes")
def bound_method(X, n):
    take = [1, 2, 3].pop
    for k in emit.loop(3):  # here
        X[k] = take()


@refused("'count' changes")
def callback_of_a_pipeline(X, n):
    def loader():
        step = counter()
        return lambda *_: X.__setitem__(0, step())

    for _ in emit.cp_async_pipeline(n, 2, loader()):  # here
        pass


@refused("enumerate would carry")
def enumerated_generator(X, n):
    for i, k in enumerate(rows(n)):  # here
        X[k] = i


@refused("zip would carry")
def zipped_generator_made_elsewhere(X, n):
    def weighted():
        return zip(itertools.chain(rows(n)), [1, 2, 3], strict=False)

    for k, weight in weighted():  # here
        X[k] = weight


@refused("islice would carry")
def sliced_generator_expression(X, n):
    for k in itertools.islice((j for j in emit.loop(n)), 2):  # here
        X[k] = 1


@refused("sum or list would carry")
def passes_counted_by_a_call(X, n):
    X[0] = sum(1 for _ in emit.loop(n))  # here


@refused("sum or list would carry")
def passes_counted_beside_a_call_of_next(X, n):
    X[1] = next(iter([1]))
    X[0] = sum(1 for _ in emit.loop(n))  # here


@refused("'zero' changes")
def sign_of_a_zero(X, n):
    zero = 0.0
    with emit.when(n > 5):
        zero = -0.0  # here
    X[0] = zero


@refused("comprehension would carry")
def passes_collected(X, n):
    X[0] = len([0 for _ in emit.loop(n)])  # here


@refused("'m' changes")
def comprehension_borrows_the_name(X, n):
    m = 0
    with emit.when(n < 2):
        m = 1  # here
    [-m for m in range(2)]
    X[0] = m


@refused("'m' changes")
def nested_comprehensions_borrow_the_name(X, n):
    m = 0
    with emit.when(n < 2):
        m = 1  # here
    X[1] = len({m: [-m for m in range(2)] for m in range(2) if m})
    X[0] = m


@refused("'m' changes")
def read_only_when_handling(X, n):
    m = 0
    with emit.when(n < 2):
        m = 1  # here
    try:
        m = {}["absent"]
    except KeyError:
        X[0] = m


@refused("'m' changes")
def read_after_a_suppressed_error(X, n):
    m = 0
    with emit.when(n < 2):
        m = 1  # here
    with contextlib.suppress(KeyError):
        m = {}["absent"]
    X[0] = m


@refused("'m' changes")
def read_through_locals(X, n):
    m = 0
    with emit.when(n < 2):
        m = 1  # here
    X[0] = locals()["m"]


@refused("cannot leave an emit.when")
def break_from_the_inner_of_two_loops(X, n):
    for i in range(2):
        for j in range(2):
            X[i + j] = 1
            with emit.when(X[j] > 0):  # here
                break


@refused("cannot leave an emit.when")
def return_through_a_context_manager(X, n):
    with only(n == 0):  # here
        return
    X[0] = 1


@refused("cannot leave an emit.when")
def return_through_an_exit_stack(X, n):
    with contextlib.ExitStack() as stack:  # here
        stack.enter_context(emit.when(n == 0))
        return
    X[0] = 1


@refused("'seen' changes")
def key_left_for_the_next_pass(X, n):
    seen = {}
    for k in emit.loop(n):  # here
        if "previous" in seen:
            X[k] = seen["previous"]
        seen["previous"] = k


@refused("'seen' changes")
def key_set_in_a_branch(X, n):
    seen = {}
    with emit.when(n > 5):  # here
        seen["scale"] = 2
    X[0] = 2 if "scale" in seen else 1


@refused("'ring' changes")
def attribute_left_for_the_next_pass(X, n):
    ring = Ring()
    for k in emit.loop(n):  # here
        if hasattr(ring, "previous"):
            X[k] = ring.previous
        ring.previous = k


@refused("'m' changes")
def variable_that_may_be_unset(X, n):
    with emit.when(n > 5):
        m = 1  # here
    try:
        X[0] = m
    except NameError:
        X[0] = 0


@refused("'seen' changes")
def dict_that_is_only_counted(X, n):
    seen = {}
    for k in emit.loop(n):  # here
        seen[len(seen)] = k
    X[0] = len(seen)


@refused("'seen' changes")
def dict_tested_for_being_empty(X, n):
    seen = {}
    for k in emit.loop(n):  # here
        X[k] = 1 if seen else 0
        seen["last"] = k


@refused("'layouts' changes")
def dict_gone_through_afterwards(X, n):
    layouts = {}
    with emit.when(n > 5):  # here
        layouts["wide"] = Layout(4, 2)
    for layout in layouts.values():
        X[layout(1)] = 1


@refused("'options' changes")
def dict_counted_by_a_later_helper(X, n):
    options = {}
    with emit.when(n > 5):  # here
        options.update(shape=(2, 2))
    X[0] = (lambda table: len(table))(options)


@refused("'options' changes")
def dict_read_with_a_default(X, n):
    options = {}
    with emit.when(n > 5):  # here
        options.update(shape=(2, 2))
    X[0] = options.get("shape", (1, 1))[0]


@refused("'places' changes")
def cache_that_numbers_its_entries(X, n):
    places = {}

    def place(name):
        if name not in places:
            places[name] = len(places)
        return places[name]

    with emit.when(n > 5):  # here
        X[place("a")] = 1
    X[place("b")] = 2


@refused("'turns' changes")
def dict_put_in_another_order(X, n):
    turns = collections.OrderedDict(a=1, b=2)
    for k in emit.loop(n):  # here
        X[k] = turns[name := next(iter(turns))]
        turns.move_to_end(name)


@refused("'state' changes")
def attribute_that_may_stay_none(X, n):
    state = types.SimpleNamespace(layout=None)
    with emit.when(n > 5):  # here
        if state.layout is None:
            state.layout = Layout(4, 2)
    X[0] = 1 if state.layout is None else 2


@refused("'seen' changes")
def key_that_is_missed_in_a_try(X, n):
    seen = {}
    for k in emit.loop(3):  # here
        try:
            X[k] = seen["last"]
        except KeyError:
            X[k] = 7
        seen["last"] = k


@refused("'chosen' changes")
def key_that_is_set_in_a_branch_and_then_tried(X, n):
    chosen = {}
    with emit.when(n > 5):  # here
        chosen["scale"] = 2
    with contextlib.suppress(KeyError):
        X[0] *= chosen["scale"]


@refused("'state' changes")
def attribute_that_is_missed_in_a_try(X, n):
    state = types.SimpleNamespace()
    for k in emit.loop(3):  # here
        try:
            X[k] = state.bias
        except AttributeError:
            X[k] = 7
        state.bias = 1


@refused("'x' changes")
def view_that_is_moved_in_place(X, n):
    x = local_tile(X, 1, 0)
    for _ in emit.loop(3):  # here
        x[0] = 1
        x.offset += 1


@refused("'state' changes")
def attribute_in_a_loops_condition(X, n):
    state, count = types.SimpleNamespace(phase=0), emit.variable()

    def more():
        state.phase ^= 1
        return count.get() < n

    for _ in emit.loop_while(more):  # here
        X[count.advance()] = state.phase


@refused("changes")
def iterator_in_a_loops_condition(X, n):
    numbers = itertools.count()
    for _ in emit.loop_while(lambda: X[0] > next(numbers)):  # here
        X[0] -= 1


@refused("'state' changes")
def object_that_a_cached_function_gave(X, n):
    state = functools.cache(lambda: types.SimpleNamespace(phase=0))
    state()
    for k in emit.loop(n):  # here
        state().phase ^= 1
        X[k] = state().phase


LOOKUP, SCALES = "cannot look it up", {0: 1.0, 1: 0.5}


@refused(LOOKUP)
def index_in_a_set(X, n):
    X[0] = 1 if n % 4 in {0, 1} else 2  # here


@refused(LOOKUP)
def index_in_a_set_of_indices(X, n):
    X[0] = 1 if emit.thread_idx.x not in {n, n + 1} else 2  # here


@refused(LOOKUP)
def element_in_a_set(X, n):
    X[0] = 1 if X[1] in frozenset(range(2)) else 2  # here


@refused(LOOKUP)
def pair_in_an_attribute(X, n):
    plan = types.SimpleNamespace(corners={"upper": {(0, 1)}})
    X[0] = sum(1 for j in range(2) if (n, j) in plan.corners["upper"])  # here


@refused(LOOKUP)
def index_with_a_default(X, n):
    X[0] = SCALES.get(n, 0.0)  # here


@refused(LOOKUP)
def index_as_a_key(X, n):
    for k in emit.loop(2, unroll=True):
        X[k] = SCALES[k]  # here


@refused(LOOKUP)
def condition_as_a_key(X, n):
    X[0] = {True: 1, False: 2}[n > 0]  # here


@refused(LOOKUP)
def index_as_a_key_that_is_tried(X, n):
    try:
        X[0] = SCALES[n]  # here
    except KeyError:
        X[0] = 0


@refused(LOOKUP)
def index_as_a_key_that_cannot_be_missing(X, n):
    X[0] = collections.Counter([0, 0, 1]).get(n, 0)  # here


@refused(LOOKUP)
def index_in_a_table_with_a_default(X, n):
    counts = collections.defaultdict(int, SCALES)
    X[0] = counts[n]  # here


@pytest.mark.parametrize(("function", "reason"), REFUSED)
def test_it_is_refused_at_its_line(function, reason):
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    with pytest.raises(emit.TraceError, match=f"^{re.escape(__file__)}:{line}: .*{reason}"):
        emit.kernel(function).compile(np.zeros(8, np.float32), 3, block=32, arch="sm_90a")


def square(i):
    global calls
    calls += 1
    log.append(i)
    if i not in squares:
        squares[i] = i * i
    return squares[i]


def layout():
    global made
    if made is None:
        made = Layout(4)
    return made


@legal(4, 4, 4, 0)
def caches_and_notes(X, n):
    ring, cached = Ring(), functools.cache(lambda: 0)
    for k in emit.loop(n):
        logging.getLogger("kernel").debug("tracing")
        X[layout()(k)] = square(ring.stages) + cached()


@legal(0, 2, 4, 0)
def caches_of_run_time_values(X, n):
    first, second = {}, {}

    def by_test(k, key):
        if key in first:
            return first[key]
        first[key] = k
        return k

    def by_get(k, key):
        value = second.get(key)
        if value is None:
            value = second[key] = k
        return value

    for k in emit.loop(n):
        X[k] = by_test(k, k) + by_get(k, ("a", k))


class Layouts:
    """Caches of three styles."""

    def __init__(self):
        self.plain, self.recent, self.by_size = None, {}, {}

    def on_demand(self):
        if self.plain is None:
            self.plain = Layout(4)
        return self.plain

    def bounded(self, size, stride):
        if (size, stride) not in self.recent:
            if len(self.recent) > 100:
                self.recent.clear()
            self.recent[size, stride] = Layout(size, stride)
        return self.recent[size, stride]

    def get(self, size):
        return self.by_size.get(size)

    def put(self, size):
        self.by_size[size] = Layout(size)


@legal(0, 3, 6, 0)
def caches_in_an_object(X, n):
    layouts = Layouts()
    for k in emit.loop(n):
        if layouts.get(4) is None:
            layouts.put(4)
        X[k] = layouts.on_demand()(k) + layouts.bounded(4, 1)(k) + layouts.get(4)(k)


@legal(2, 4, 6, 0)
def a_table_of_temporaries(X, n):
    terms = {}
    for k in emit.loop(n):
        for name in "ab":
            terms[name] = k + 1
        X[k] = sum(terms.values())


@legal(1, 2, 3, 0)
def a_helper_that_reads_the_loops_own_variables(X, n):
    def store():
        X[k] = following

    for k in emit.loop(n):
        following = k + 1
        store()


@legal(0, 2, 4, 0)
def temporaries_beside_options_and_defaults(X, n):
    values, layouts = {}, collections.defaultdict(lambda: Layout(4, 2))
    for k in emit.loop(n):
        values["x"] = layouts["x"](k)
        X[k] = values["x"] + values["bias"] if "bias" in values else values["x"]


@legal(1, 1, 1, 0)
def an_attribute_first_set_inside(X, n):
    state = types.SimpleNamespace()
    for k in emit.loop(n):
        state.step = 1
        X[k] = state.step


@legal(5, 6, 0, 0)
def an_iterator_used_up_inside(X, n):
    pairs = enumerate([5, 6])
    with emit.when(n > 0):
        for i, value in pairs:
            X[i] = value


@legal(1, 0, 1, 0)
def a_loop_in_a_generator_expression(X, n):
    for i in (2 * j for j in emit.loop(2)):
        X[i] = 1


@legal(2, 2, 1, 0)
def generators_chained_and_mapped(X, n):
    for i in map(lambda k: k + 0, itertools.chain(rows(n), rows(2))):  # noqa: C417
        X[i] += 1


@legal(3, 6, 0, 0)
def enumerate_of_a_generator_that_yields_between_its_loops(X, n):
    def totals():
        for step in (1, 2):
            total = emit.full(1, 0.0)
            for _ in emit.loop(n):
                total += step
            yield total

    for i, total in enumerate(totals()):
        X[i] = total


@legal(1, 1, 1, 0)
def enumerate_inside_a_generators_loop(X, n):
    for k in rows(n):
        for i, weight in enumerate([0, 1]):
            X[k] += i * weight


@legal(1, 1, 1, 0)
def a_comprehension_for_its_effects(X, n):
    [X.__setitem__(k, 1) for k in emit.loop(n)]


@legal(1, 1, 1, 0)
def a_loop_as_a_context_manager(X, n):
    with contextlib.contextmanager(rows)(n) as k:
        X[k] = 1


@legal(1, 1, 1, 0)
def a_loop_opened_and_closed_by_next(X, n):
    passes = rows(n)
    for _ in range(2):
        k = next(passes, None if n is None else ())
        if not isinstance(k, tuple):
            X[k] = 1


@legal(1, 2, 3, 0)
def context_managers_that_branch(X, n):
    with only(n > 0):
        X[0] = 1
    with contextlib.ExitStack() as stack:
        stack.enter_context(emit.when(n > 0))
        stack.enter_context(only(n > 1))
        X[1] = 2
    with contextlib.nullcontext(), only(n > 0), emit.when(n > 2):
        X[2] = 3


@legal(2, 5, 0, 0)
def a_temporary_assigned_again_before_it_is_read(X, n):
    with emit.when(n > 0):
        m = 1
        with emit.when(n > 1):
            m = 2
            X[0] = m
        X[1] = len([m for m in range(5)])  # noqa: C416
        m = 3
    X[2] = 0 * m


@legal(2, 2, 0, 0)
def branches_that_end_pythons_loops(X, n):
    i = 0
    while i < 2:
        i += 1
        for j in range(2):
            with emit.when(n > 0):
                X[j] += 1


@legal(1, 0, 0, 2)
def cache_of_indices_and_numbers(X, n):
    views = {}
    for i in (0, n, n):
        if i not in views:
            views[i] = local_tile(X, 1, i)
        views[i] += 1


@legal(5, 6, 1, 0)
def table_with_an_index_among_its_keys(X, n):
    values, names = {0: 5, n: 6}, {"n": n}
    X[0], X[1], X[2] = values[0], values.get(n), n not in names.keys()


@legal(4, 4, 4, 0)
def caches_that_are_tried(X, n):
    table, owner = {}, types.SimpleNamespace()
    for k in emit.loop(n):
        try:
            side = owner.side
        except AttributeError:
            side = owner.side = 2
        try:
            X[k] = table[side]
        except KeyError:
            X[k] = table[side] = side * side


@legal(2, 1, 0, 1)
def caches_in_a_table_and_arrays_in_a_set(X, n):
    caches = collections.defaultdict(dict)
    for i in (0, n):
        if i not in caches[X]:
            caches[X][i] = local_tile(X, 1, i)
        caches[X][i] += 1
    X[0] += 1
    X[1] = X in {X, caches[X][0]}


@legal(9, 9, 9, 0)
def temporaries_under_a_broad_try(X, n):
    temporaries, table = {}, {}

    def squared(side):
        try:
            return table[side]
        except KeyError:
            return table.setdefault(side, side * side)

    try:
        for k in emit.loop(n):
            temporaries["square"] = emit.full(1, squared(3))
            X[k] = temporaries["square"]
    except Exception as error:
        raise RuntimeError("tracing failed") from error


def test_a_lookup_leaves_the_hash_of_an_index_in_c():
    with pytest.raises(emit.TraceError, match=LOOKUP):
        emit.kernel(lambda X, n: SCALES.get(n)).compile(np.zeros(1), 3, block=1)
    assert Expr.__hash__ is object.__hash__


@pytest.mark.parametrize(("function", "expected"), LEGAL)
def test_it_runs(function, expected):
    x = np.zeros(4, np.float32)
    emit.kernel(function).launch(x, 3, grid=1, block=1, backend="sim")
    assert x.tolist() == expected


def reduced(X):
    X[8] = emit.block_reduce(emit.full(1, 1.0), "sum")


def ragged(X):
    stage = emit.shared(X.dtype, 8)
    where = emit.inside(local_tile(make_identity_tensor(X.shape), 8, 1), X.shape)
    emit.copy_async(local_tile(X, 8, 1), stage, where=where)


def masked(X):
    lang.copy(emit.full(4, 1.0), local_tile(X, 4, 0), where=local_tile(X, 4, 1).load() > 0)


CALLS = {"block_reduce": reduced, "copy_async": ragged, "mbarriers": lambda X: emit.mbarriers(2), "copy": masked}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("context", [contextlib.nullcontext, emit.when, only])
def test_a_library_call_may_stand_in_any_with(call, context):
    # The call's own branch must have this frame as the innermost one that is not the language's.
    scope = dict(globals(), context=context)
    body = inspect.getsource(call).split("\n", 1)[1] if call.__name__ != "<lambda>" else "    emit.mbarriers(2)\n"
    exec(f"def kernel(X, n):\n  with context(n > 0):\n{body}    X[0] = 1\n  X[1] = 2", scope)
    assert "if (" in emit.kernel(scope["kernel"]).compile(np.zeros(12, np.float32), 3, block=64, arch="sm_90a").source


def test_the_collectors_callbacks_are_not_the_kernels():
    def collected(phase, info):
        global turn
        turn = turn + 1

    @emit.kernel
    def collecting(X, n):
        with emit.when(n > 0):
            gc.collect(0)

    gc.callbacks.append(collected)
    try:
        assert "collecting" in collecting.compile(np.zeros(1), 1, block=1).source
    finally:
        gc.callbacks.remove(collected)


def test_an_epilogue_with_state():
    step, a = counter(), np.eye(64, dtype=np.float16)
    with pytest.raises(emit.TraceError, match="'count' changes"):
        emit.gemm(a, a, epilogue=lambda x: x * step(), backend="sim", arch="sm_90a")
