"""Small inputs of the kinds that go wrong in CuTe and its ports, and what malformed input is told."""

import copy
import functools
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

import pycute
from pycute import ComposedLayout, E, Layout, LayoutError, Shape, Stride, Swizzle, composition, make_layout, strategies
from pycute.int_tuple import checked

M, N, ld = sympy.symbols("M N ld")


def test_a_stride_that_does_not_divide_is_refused_with_a_counterexample():
    with pytest.raises(LayoutError, match=r"(?s)A = \(3,4\):\(1,10\), B = 4:2.*at 3, A\(B\(c\)\) = 20, .* give 13"):
        composition(Layout((3, 4), (1, 10)), Layout(4, 2))


def test_a_carry_between_leaves_is_refused_with_a_counterexample():
    with pytest.raises(LayoutError, match=r"at \(2,1\), A\(B\(c\)\) = 22, .* give 14"):
        composition(Layout((12, 2), (1, 20)), Layout((3, 2), (4, 6)))


@pytest.mark.parametrize(
    ("operation", "args", "result"),
    [
        (composition, (Layout((8, 2), (3, 50)), Layout((3, 4), (1, 4))), Layout((3, (2, 2)), (3, (12, 50)))),
        (composition, (Layout((3, 2), (1, 3)), Layout((3, 2), (2, 1))), Layout((3, 2), (2, 1))),
        (composition, (Layout((N, 2), (1, N)), Layout((3, 2), (2, 1))), Layout((3, 2), (2, 1))),
        (pycute.left_inverse, (Layout((2, 3), (8, 1)),), Layout((8, 2), (2, 1))),
        (pycute.left_inverse, (Layout(3, 4),), Layout((4, 3), (0, 1))),
        (pycute.cosize, (composition(Swizzle(1, 0, 1), Layout(3, 1)),), 4),
        (Swizzle(0, 2, 0), (13,), 13),
        (pycute.coalesce, (Layout((4, N), (1, 4)),), Layout(4 * N, 1)),
        (pycute.right_inverse, (Layout((4, N), (1, 4)),), Layout(4 * N, 1)),
        (composition, (Layout((64, 32)), Layout((8, N, 4), (E(0), 4 * E(1), E(1)))), Layout((8, N, 4), (1, 256, 64))),
        (
            pycute.zipped_divide,
            (Layout((M, N), (ld, 1)), (128, 64)),
            Layout(((128, 64), (sympy.ceiling(M / 128), sympy.ceiling(N / 64))), ((ld, 1), (128 * ld, 64))),
        ),
    ],
)
def test_known_answers(operation, args, result):
    assert operation(*args) == result


def test_a_slice_of_a_swizzled_layout_of_odd_size():
    assert composition(Swizzle(1, 1, 1), Layout((3, 2), (2, 1)))(None, 0).offsets().tolist() == [0, 2, 6]


def test_a_swizzle_of_bytes_over_a_layout_of_elements():
    assert pycute.parse("Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)")(3, 2) == 218
    assert composition(pycute.recast_layout(Swizzle(3, 4, 3), 8, 16), Layout((8, 64), (64, 1)))(3, 2) == 218


def nested(depth):
    return functools.reduce(lambda inner, _: (inner,), range(depth), 2)


SQUARE = Layout((4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pycute.right_inverse("4:1"), "'4:1'"),
        (lambda: Layout((2, 3), (1,)), "(2, 3) and the stride (1,)"),
        (lambda: Layout(2.5), "2.5"),
        (lambda: Layout(-4), "-4"),
        (lambda: Layout((4, 0)), "got 0"),
        (lambda: Layout(True), "True"),
        (lambda: Layout(4, 2.0), "2.0"),
        (lambda: Layout(N / 2), "N/2"),
        (lambda: Layout(sympy.sqrt(N)), "sqrt(N)"),
        (lambda: Layout((2, 2), (1, E(0))), "(1,1@0)"),
        (lambda: Layout(nested(33), nested(33)), "limit of 32"),
        (lambda: Layout(nested(100_000)), "limit of 32"),
        (lambda: Layout((1,) * 1025, (0,) * 1025), "limit of 1024"),
        (lambda: Layout(functools.reduce(lambda x, _: (x, x), range(30), 1)), "limit of 1024"),
        (lambda: functools.reduce(pycute.logical_product, [Layout(2)] * 40), "limit of 32"),
        (lambda: pycute.logical_product(Layout((1,) * 1024), Layout(2)), "limit of 1024"),
        (lambda: Layout(2**28 + 1).offsets(), "limit of 2^28"),
        (lambda: Layout(4, 2**62).offsets(), "64 bits"),
        (lambda: Layout(N).offsets(), "symbolic"),
        (lambda: Layout.from_offsets([0, 2, 11, 20]), "no layout"),
        (lambda: Layout.from_offsets([0.0, 1.0]), "integers"),
        (lambda: Shape(2, "3"), "'3'"),
        (lambda: Swizzle(3, 0, 2), "Swizzle(3, 0, 2)"),
        (lambda: Swizzle(1, 10**9, 1), "limit of 62"),
        (lambda: SQUARE(1, 2, 3), "(1,2,3)"),
        (lambda: SQUARE(1.5), "1.5"),
        (lambda: SQUARE(slice(0, 2), 1), "slice(0, 2"),
        (lambda: composition(SQUARE, (2, 2, 2)), "(2,2,2)"),
        (lambda: composition(SQUARE, 2.0), "2.0"),
        (lambda: pycute.logical_divide(SQUARE, -2), "-2"),
        (lambda: pycute.logical_divide(SQUARE, Layout((2, 2), (1, 3))), "miss index 2"),
        (lambda: pycute.complement(SQUARE, 0), "got 0"),
        (lambda: pycute.tile_to_shape(SQUARE, (8, 6)), "4 must divide 6"),
        (lambda: pycute.select(SQUARE, (2,)), "no mode 2"),
        (lambda: pycute.group(SQUARE, 1, 3), "1 to 3"),
        (lambda: pycute.shape_div(6, 4), "6 and 4"),
        (lambda: pycute.upcast(Layout((2, 2), (1, 1)), 2), "cross"),
        (lambda: pycute.upcast(Swizzle(2, 1, 3), 4), "only 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(LayoutError, match=re.escape(message)):
        call()


def test_the_limits_themselves_are_allowed():
    assert pycute.depth(Layout(nested(32))) == 32 and pycute.rank(Layout((1,) * 1024)) == 1024


def test_spellings_of_one_layout():
    spellings = [
        Layout(Shape(2, 3), Stride(1, 2)),
        Layout([2, 3], [1, 2]),
        Layout((np.int32(2), sympy.Integer(3))),
        Layout.column_major((2, 3)),
        make_layout((2, 3), (1, 2)),
        make_layout(Layout(2, 1), Layout(3, 2)),
        make_layout(mode for mode in Layout((2, 3))),
    ]
    assert set(spellings) == {Layout((2, 3), (1, 2))}
    assert {repr(layout) for layout in spellings} == {"Layout((2, 3), (1, 2))"}


def test_layouts_are_values():
    swizzled = ComposedLayout(Swizzle(1, 1, 1), 2, Layout((pycute.symbol("n", divisor=4), M * N), (ld, 1)))
    for layout in (SQUARE, swizzled, Layout((N, 2), (N * E(1), E(0)))):
        assert pickle.loads(pickle.dumps(layout)) == copy.deepcopy(layout) == layout
        with pytest.raises(AttributeError):
            layout.shape = 3


def test_evaluation_runs_on_past_the_end_and_truncates():
    layout = Layout((4, 1), (1, 7))
    assert (layout(5), layout(-5), layout(np.int8(5))) == (8, -8, 8)
    assert layout(np.array([5, -5, 3])).tolist() == [8, -8, 3]


def test_a_swizzled_tiler_swizzles_whole_blocks():
    block, tiler = Layout((2, 2), (2, 1)), ComposedLayout(Swizzle(1, 0, 2), 1, Layout((4, 2), (2, 1)))
    result = pycute.logical_product(block, tiler)
    assert result.offsets().tolist() == [block(i) + 4 * tiler(j) for j in range(8) for i in range(4)]


def test_a_layout_after_a_swizzled_one():
    outer, inner = Layout((4, 4), (10, 1)), composition(Swizzle(2, 0, 2), Layout((4, 4), (4, 1)))
    result = composition(Swizzle(1, 0, 1), composition(outer, inner))
    assert result.offsets().tolist() == [Swizzle(1, 0, 1)(outer(inner(i))) for i in range(16)]
    assert result(None, 2).offsets().tolist() == result.offsets()[8:12].tolist()


def test_import_loads_only_the_standard_library():
    code = "import sys, pycute; pycute.local_tile(pycute.Layout((8, 8)), (4, 4), 1); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "pycute.tensor" in loaded and not {"numpy", "sympy", "rich", "emit"} & set(loaded)


@pytest.mark.parametrize("name", ["coalesce", "composition", "logical_divide", "zipped_product"])
def test_a_tiler_too_deep_to_print_names_the_limit(name):
    tiler = 2
    for _ in range(3000):
        tiler = (tiler,)
    with pytest.raises(pycute.LayoutError, match="limit of 32"):
        getattr(pycute, name)(pycute.Layout(4), tiler)


def test_importing_every_name_leaves_sympy_unloaded():
    code = "from pycute import *; import sys; assert 'sympy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@given(st.data(), strategies.layouts())
def test_plain_ints_slice_as_numpys_integers_do(data, layout):
    """Only the first take the quick path."""
    coord = data.draw(strategies.coordinates(layout.shape, slices=True))
    slow = checked(coord, lambda leaf: leaf if leaf is None else np.int64(leaf))
    assert pycute.slice_and_offset(coord, layout) == pycute.slice_and_offset(slow, layout)


def test_upcast_under_a_swizzle_refuses_to_run_backwards_out_of_a_wide_element():
    with pytest.raises(LayoutError, match="runs backwards"):
        pycute.upcast(ComposedLayout(Swizzle(2, 1, 2), 8, Layout(8, -1)), 2)
    whole = ComposedLayout(Swizzle(2, 1, 2), 8, Layout((2, 4), (1, -2)))
    assert set(pycute.upcast(whole, 2).offsets()) == set(whole.offsets() // 2)


def test_numpys_integers_do_not_wrap_round_in_tuple_functions():
    large = np.int32(2**30)
    assert pycute.inner_product((large, 1), (large, 5)) == 2**60 + 5
    assert pycute.inner_product((np.array([3]), 1), (2**61, 1)).tolist() == [3 * 2**61 + 1]
    with pytest.raises(pycute.LayoutError, match="does not fit an array of int64"):
        pycute.inner_product((np.array([7]),), (2**61,))
    assert pycute.elem_scale((large,), (8,)) == (2**33,)
    assert pycute.prefix_product((4, 2), large) == (2**30, 2**32)
