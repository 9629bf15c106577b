"""A run-time value that a loop's first pass puts in a cache: either all passes agree on it, or it is refused."""

import functools
import types

import numpy as np
import pytest

import emit
from emit import tile
from pycute import Layout, local_tile


def by_test():
    table = {}

    def cached(make):
        if "it" not in table:
            table["it"] = make()
        return table["it"]

    return cached


def by_get():
    table = {}

    def cached(make):
        found = table.get("it")
        if found is None:
            found = table["it"] = make()
        return found

    return cached


def by_default():
    table = {}
    return lambda make: table.setdefault("it", make())


def by_attempt():
    table = {}

    def cached(make):
        try:
            return table["it"]
        except KeyError:
            table["it"] = make()
        return table["it"]

    return cached


def by_a_helper():
    def look_up(given, make):
        if 0 not in given:
            given[0] = {"nested": [make()]}
        return given[0]["nested"][0]

    return functools.partial(look_up, {})


def by_attribute():
    owner = types.SimpleNamespace()

    def cached(make):
        if not hasattr(owner, "it"):
            owner.it = make()
        return owner.it

    return cached


def by_none():
    owner = types.SimpleNamespace(pair=None)

    def cached(make):
        if owner.pair is None:
            owner.pair = make(), 0
        return owner.pair[0]

    return cached


def by_property():
    class Lazy:
        def __call__(self, make):
            self.make = make
            return self.it

        @functools.cached_property
        def it(self):
            return self.make()

    return Lazy()


def by_an_alias():
    owner = types.SimpleNamespace(tables=[{}])

    def cached(make):
        table = owner.tables[0]
        if "it" not in table:
            table["it"] = make()
        return table["it"]

    return cached


def by_an_item():
    tables = {"inner": {}}
    return lambda make: tables["inner"].setdefault("it", make())


def by_a_name_that_is_worked_out():
    owner = types.SimpleNamespace()

    def cached(make, name="it"):
        if not hasattr(owner, name):
            setattr(owner, name, make())
        return getattr(owner, name)

    return cached


def by_decorator(size):
    makers = types.SimpleNamespace()
    it = functools.lru_cache(size)(lambda: makers.last())

    def cached(make):
        makers.last = make
        return it()

    return cached


CACHES = [by_test, by_get, by_default, by_attempt, by_a_helper, by_attribute, by_none, by_property]
CACHES += [by_an_alias, by_an_item, by_a_name_that_is_worked_out]
CACHES += [pytest.param(functools.partial(by_decorator, size), id=f"lru_cache_{size}") for size in (None, 8)]


def sums(cached, X, Y, k):
    total = cached(lambda: emit.full(1, 0.0))
    total += X[k]
    Y[k] = total


def counts(cached, X, Y, k):
    count = cached(emit.variable)
    count += 1
    Y[k] = count.get()


def first_element(cached, X, Y, k):
    Y[k] = X[k] - cached(lambda: X[k])


def first_index(cached, X, Y, k):
    Y[k] = cached(lambda: 2 * k)


def first_view(cached, X, Y, k):
    cached(lambda: local_tile(Y, 1, k))[0] = 1


def element_that_is_overwritten(cached, X, Y, k):
    Y[0] = cached(lambda: Y[0]) + 1


def set_in_a_branch(cached, X, Y, k):
    flag = cached(lambda: emit.full(1, 0.0))
    with emit.when(k == 0):
        flag.fill(1)
    Y[k] = flag


def first_mask(cached, X, Y, k):
    Y[k] = emit.reduce(emit.where(cached(lambda: emit.inside(local_tile(X, 3, k))), 1.0, 0.0))


def first_layout(cached, X, Y, k):
    Y[k] = cached(lambda: Layout(4, k + 1))(1)


def output_that_is_cleared_on_first_use(cached, X, Y, k):
    cached(lambda: Y.__setitem__(0, 0) or Y)[0] += X[k]


def done_once(cached, X, Y, k):
    cached(lambda: (emit.atomic_add(Y, 0, 1), "done")[1])


def counting_tile(cached, X, Y, k):
    count = cached(lambda: tile.zeros((1,), np.float32))
    count += 1
    tile.store(Y, (k,), count)


def first_tile(cached, X, Y, k):
    tile.store(Y, (k,), cached(lambda: tile.load(X, (1,), (k,)) * 2))


def constant(cached, X, Y, k):
    Y[k] = X[k] * cached(lambda: emit.full(1, 1.0) + 1)


def steady_element(cached, X, Y, k):
    Y[k] = X[k] * cached(lambda: X[1])


def steady_view(cached, X, Y, k):
    cached(lambda: local_tile(Y, 4, 0))[k] = 2 * X[k]


def built_in_place(cached, X, Y, k):
    def two():
        total = emit.full(1, -1.0)
        for j in emit.loop(2):
            total += X[j]
        return total

    Y[k] = X[k] * cached(two)


def scratch(cached, X, Y, k):
    held = cached(lambda: emit.full(1, 0.0))
    held[:] = X[k]
    Y[k] = 2 * held


def steady_tile(cached, X, Y, k):
    tile.store(Y, (k,), tile.load(X, (1,), (k,)) * cached(lambda: tile.load(X, (1,), (1,))))


def run(body, cache=by_test):
    def function(X, Y, n):
        cached = cache()
        for k in emit.loop(n):
            body(cached, X, Y, k)

    x, y = np.arange(1, 5, dtype=np.float32), np.zeros(4, np.float32)
    if body.__name__.endswith("tile"):
        tile.kernel(function).launch(x, y, 3, grid=1, backend="sim")
    else:
        emit.kernel(function).launch(x, y, 3, grid=1, block=1, backend="sim")
    return y.tolist()


AFRESH = r"test_cached_values.py:\d+: '.*' first gets a value inside a run-time loop"


@pytest.mark.parametrize("cache", CACHES)
def test_each_kind_of_cache(cache):
    assert run(constant, cache) == [2, 4, 6, 0]
    with pytest.raises(emit.TraceError, match=AFRESH):
        run(sums, cache)


@pytest.mark.parametrize(
    "body",
    [
        counts,
        first_element,
        first_index,
        first_view,
        element_that_is_overwritten,
        set_in_a_branch,
        first_mask,
        first_layout,
        output_that_is_cleared_on_first_use,
        done_once,
        counting_tile,
        first_tile,
    ],
)
def test_a_value_that_differs_between_passes_is_refused(body):
    with pytest.raises(emit.TraceError, match=AFRESH):
        run(body)


@pytest.mark.parametrize("body", [steady_element, steady_view, built_in_place, scratch, steady_tile])
def test_a_value_that_all_passes_agree_on_is_not(body):
    assert run(body) == [2, 4, 6, 0]


def test_an_entry_may_vary_if_it_cannot_outlast_its_pass():
    @emit.kernel
    def doubled(X, Y, n):
        emptied, by_index, element = {}, {}, functools.cache(lambda k: X[k])
        for k in emit.loop(n):
            emptied.clear()
            if 0 not in emptied:
                emptied[0] = X[k]
            Y[k] = emptied[0] + by_index.setdefault(k, X[k]) + element(k)

    y = np.zeros(4, np.float32)
    doubled.launch(np.arange(1, 5, dtype=np.float32), y, 3, grid=1, block=1, backend="sim")
    assert y.tolist() == [3, 6, 9, 0]


def test_passes_that_share_a_key_cannot_share_an_accumulator():
    @emit.kernel
    def by_pairs(X, Y, n):
        total = functools.cache(lambda pair: emit.full(1, 0.0))
        for k in emit.loop(n):
            mine = total(k // 2)
            mine += X[k]
            Y[k] = mine

    with pytest.raises(emit.TraceError, match=AFRESH):
        by_pairs.compile(np.zeros(4, np.float32), np.zeros(4, np.float32), 4, block=1, arch="sm_90a")


def test_emptying_a_cache_after_the_loop_is_too_late():
    @emit.kernel
    def first(X, n):
        table = {}
        for k in emit.loop(n):
            if 0 not in table:
                table[0] = X[k]
            X[k] = table[0]
        table.clear()

    with pytest.raises(emit.TraceError, match=AFRESH):
        first.compile(np.zeros(4, np.float32), 4, block=1, arch="sm_90a")


def flipped(table):
    alias = [table][0]
    if "n" not in alias:
        alias["n"] = 0
    alias["n"] = alias["n"] ^ 1


def popped(table):
    table["n"] = table.pop("n", 0) + 1


def added_to(table):
    if "n" not in table:
        table["n"] = 0
    table["n"] = table["n"] + 1


def started_or_added_to(table):
    if "n" not in table:
        table["n"] = 1
    else:
        table["n"] += 1


def given_a_default(table):
    table.setdefault("n", 0)
    table["n"] += 1


@pytest.mark.parametrize("count", [flipped, popped, added_to, started_or_added_to, given_a_default])
def test_a_tally_is_no_cache(count):
    @emit.kernel
    def numbered(Y, n):
        tally = {}
        for k in emit.loop(n):
            count(tally)
            Y[k] = tally["n"]

    with pytest.raises(emit.TraceError, match="'tally' changes inside a run-time loop"):
        numbered.compile(np.zeros(4, np.float32), 3, block=1, arch="sm_90a")
