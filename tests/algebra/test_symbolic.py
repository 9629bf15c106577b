"""A result with symbols must keep its promise for every value: put integers in, and compare the tables."""

import math
import os
import random

import pytest
import sympy

import pycute
from pycute import Layout, LayoutError, Swizzle, composition, flatten, symbol, unflatten
from pycute.integers.expr import evaluate, structure, var, where
from pycute.integers.symbolic import from_sympy

CASES = int(os.environ.get("SOAK_CASES", "2500")) // 10
m, n, k, ld = var("m", -math.inf), var("n", 1), var("k", 1, divisor=4), var("ld", -math.inf)


def concrete(x, values):
    if not isinstance(x, Layout):
        return evaluate(x, values)
    return Layout(*(unflatten([evaluate(leaf, values) for leaf in flatten(t)], t) for t in (x.shape, x.stride)))


def random_layout(rng):
    sizes = [rng.choice([1, 2, 2, 3, 4, 4, m, n, k, 2 * n]) for _ in range(rng.randint(1, 3))]
    strides, end = [0] * len(sizes), 1
    for i in rng.sample(range(len(sizes)), len(sizes)):
        strides[i] = rng.choice([end] * 8 + [2 * end, end + 1, 0, ld, n, 4, -end])
        end = strides[i] * sizes[i]
    return Layout(tuple(sizes), tuple(strides))


def samples(rng):
    for _ in range(4):
        yield {m: rng.randint(1, 4), n: rng.randint(1, 3), k: rng.choice([4, 8]), ld: rng.randint(-4, 9)}


def table(layout):
    return layout.offsets().tolist()


def agrees(name):
    return lambda result, *args: table(result) == table(getattr(pycute, name)(*args))


def divides(result, a, b):
    """With symbols a ragged division may overhang further than with numbers, where more leaves coalesce."""
    known = table(pycute.logical_divide(a, b))
    return table(result)[: len(known)] == known[: result.size()] and result.size() >= a.size()


def complements(result, a, b):
    places, reached = table(result), set(table(a))
    whole = [x + y for x in reached for y in places]
    covered = {x + y for x in reached for y in table(pycute.complement(a, b.size()))} & set(range(b.size()))
    return places == sorted(set(places)) and len(whole) == len(set(whole)) and set(whole) >= covered


def inverts(result, a, _):
    longest = result.size() == pycute.right_inverse(a).size() or not pycute.is_injective(a)
    return longest and a.offsets()[result.offsets()].tolist() == list(range(result.size()))


def answers(name):
    return lambda result, *args: result == getattr(pycute, name)(*args)


LAWS = {
    "coalesce": (lambda a, b: (a,), lambda r, a, b: agrees("coalesce")(r, a)),
    "composition": (lambda a, b: (a, b), agrees("composition")),
    "logical_divide": (lambda a, b: (a, b), divides),
    "logical_product": (lambda a, b: (a, b), agrees("logical_product")),
    "complement": (lambda a, b: (a, b.size()), complements),
    "right_inverse": (lambda a, b: (a,), inverts),
    "left_inverse": (lambda a, b: (a,), lambda r, a, b: (a(r(a.offsets())) == a.offsets()).all()),
    "max_common_layout": (lambda a, b: (a, b), lambda r, a, b: all(a(x) == b(x) == i for i, x in enumerate(table(r)))),
    "cosize": (lambda a, b: (a,), lambda r, a, b: r == a.cosize()),
    "is_injective": (lambda a, b: (a,), lambda r, a, b: r == pycute.is_injective(a)),
    "is_contiguous": (lambda a, b: (a,), lambda r, a, b: r == pycute.is_contiguous(a)),
    "same_function": (lambda a, b: (a, b), answers("same_function")),
}


@pytest.mark.parametrize("name", LAWS)
def test_soak_symbolic_results_hold_for_every_value(name):
    rng, (arguments, law) = random.Random(name), LAWS[name]
    answered = 0
    for _ in range(CASES):
        a, b = random_layout(rng), random_layout(rng)
        try:
            result = getattr(pycute, name)(*arguments(a, b))
        except LayoutError:
            continue
        answered += 1
        for values in samples(rng):
            assert law(*(concrete(x, values) for x in (result, a, b))), (a, b, result, values)
    assert answered > CASES / 10


def test_an_index_formula_gives_every_offset():
    rng, i = random.Random(0), var("i")
    for _ in range(100):
        layout = composition(Swizzle(rng.randint(0, 2), rng.randint(0, 2), rng.choice([2, 3, -2])), random_layout(rng))
        formula = layout(i)
        for values in samples(rng):
            known = composition(layout.swizzle, concrete(layout.layout, values))
            assert all(evaluate(formula, {**values, i: x}) == known(x) for x in rng.sample(range(80), 6))


def test_sympy_gets_its_own_symbols_back():
    rows, pitch = sympy.symbols("M ld", positive=True, integer=True)
    i, j = sympy.symbols("i j")
    layout = Layout((rows, 64), (pitch, 1))
    assert sympy.sympify(layout(i, j)) == i * pitch + j
    assert layout(i, j) == i * pitch + j and layout(i, j).subs({i: 2, j: 3}) == 2 * pitch + 3
    assert sympy.sympify(pycute.zipped_divide(layout, (128, 16)).shape) == ((128, 16), (sympy.ceiling(rows / 128), 4))
    assert sympy.sympify(layout)[1] == (pitch, 1)


def test_every_operation_survives_a_trip_through_sympy():
    t = var("t", hi=99)
    for value in (
        t % 8 * 4 // 3,
        t ^ 5,
        t | 9,
        t & 21,
        1 << t % 4,
        abs(t - 7),
        where((t < 9) | (t == 20), t, 3),
        -t // n,
    ):
        spelled = sympy.sympify(value)
        assert structure(from_sympy(spelled)) == structure(value)
        for x in (0, 8, 20, 77):
            assert spelled.subs({sympy.sympify(t): x, sympy.sympify(n): 3}) == evaluate(value, {t: x, n: 3})


def test_divisibility_is_written_or_declared_and_never_assumed():
    plain, declared = sympy.Symbol("N"), symbol("N", divisor=8)
    with pytest.raises(LayoutError, match=r"(?s)N % 8 == 0.*pycute\.symbol"):
        pycute.logical_divide(Layout((plain, 4), (1, 1000)), 8)
    for rows in (8 * plain, declared):
        assert pycute.logical_divide(Layout((rows, 4), (1, 1000)), 8) == Layout((8, (rows / 8, 4)), (1, (8, 1000)))
        assert pycute.upcast(Layout((4, 3), (1, rows)), 4) == Layout((1, 3), (1, rows / 4))


def test_results_behave_as_sympy_values():
    rows, pitch, i, j = sympy.symbols("M ld i j")
    offset = Layout((rows, 64), (pitch, 1))(i, j)
    tiles = pycute.ceil_div(rows, 128)
    assert (offset.diff(i), offset.coeff(j), offset.free_symbols) == (pitch, 1, {i, j, pitch})
    assert offset / 2 == (i * pitch + j) / 2 and tiles - rows / 128 == sympy.ceiling(rows / 128) - rows / 128
    assert sympy.latex(offset) == sympy.latex(i * pitch + j) and sympy.sympify(offset < 3) == (i * pitch + j < 3)
    swizzled = composition(Swizzle(3, 3, 3), Layout((rows, 64), (64, 1)))
    assert sympy.lambdify((i, j), sympy.sympify(swizzled(i, j)))(3, 2) == 218
    assert swizzled(i, None).subs({i: 3, rows: 8}) == composition(Swizzle(3, 3, 3), Layout((8, 64), (64, 1)))(3, None)
    where = pycute.zipped_divide(pycute.make_identity_layout((rows, 64)), (pitch, 8))
    assert where.subs({rows: 9, pitch: 4}) == pycute.zipped_divide(pycute.make_identity_layout((9, 64)), (4, 8))
    assert sympy.sympify(where).free_symbols == {rows, pitch} and sympy.sympify(swizzled).free_symbols == {rows}
    with pytest.raises(TypeError):
        var("t") / 2


def test_names_in_text_are_plain_sympy_symbols():
    rows, columns = sympy.symbols("M N")
    layout = pycute.parse("(M,N):(N,1)")
    assert layout.shape == sympy.sympify(layout.shape) == (rows, columns)
    assert layout.subs({symbol("M"): 2, "N": 3}) == Layout((2, 3), (3, 1))
    assert sympy.sympify(pycute.ceil_div(*layout.shape)) == sympy.ceiling(rows / columns)
    assert Layout(sympy.Dummy("d")) != Layout(sympy.Dummy("d"))


def test_a_size_vouches_for_a_stride_elsewhere():
    rows, columns = sympy.symbols("M N")
    product = pycute.zipped_product(Layout((rows, columns), (columns, 1)), (columns, 2))
    assert product.subs({rows: 3, columns: 4}) == pycute.zipped_product(Layout((3, 4), (4, 1)), (4, 2))
    assert pycute.complement(Layout(4, columns), 8 * columns) == Layout((columns, 2), (1, 4 * columns))


@pytest.mark.parametrize(("facts", "wrong"), [({"lo": 8}, 4), ({"divisor": 8}, 12), ({"lo": 8, "hi": 16}, 17)])
def test_a_symbol_takes_only_values_that_it_was_declared_to_have(facts, wrong):
    # The result rests on the declaration, so for another value it would be wrong.
    layout = Layout((symbol("M", **facts), 4), (1, 1000))
    assert layout.subs({"M": 16}) == Layout((16, 4), (1, 1000))
    with pytest.raises(LayoutError, match=f"M was declared to be in .* cannot be {wrong}"):
        layout.subs({"M": wrong})
