"""Arguments that are wrong, or are spelt another way; and objects that are copied or stored."""

import copy
import functools
import pickle

import pytest

import pycute
from pycute import Layout, LayoutError, Swizzle, TiledMMA, composition, copy_atom, symbol

F16 = "SM80_16x8x16_F32F16F16F32_TN"
LDSM = copy_atom("SM75_U32x4_LDSM_N", 16)
A = Layout((4, 8))


def nested(levels):
    return functools.reduce(lambda inner, _: (inner,), range(levels), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TiledMMA(F16, (2**20, 2**20, 1)), "limit of 16384"),
        (lambda: pycute.make_tiled_copy(LDSM, (2**20, 1), (1, 8)), "limit of 16384"),
        (lambda: pycute.make_tiled_copy_A(TiledMMA(F16), LDSM), "an atom and then a TiledMMA"),
        (lambda: pycute.make_tiled_copy_S(LDSM, A), "an atom and then a TiledCopy"),
        (lambda: TiledMMA(F16).get_slice(0).partition_fragment_A((16, 16)), "a tensor or a layout"),
        (lambda: pycute.make_tensor(A), "needs an array"),
        (lambda: pycute.mma_atom(3), "the int 3"),
        (lambda: pycute.size(A, 0.0), "the float 0.0"),
        (lambda: pycute.logical_divide(A, nested(40)), "limit of 32"),
        (lambda: A(nested(3000)), "limit of 32"),
        (lambda: pycute.size(nested(3000)), "limit of 32"),
        (lambda: pycute.coalesce(nested(3000)), "needs a layout"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(LayoutError, match=message):
        call()


def test_a_list_is_read_as_a_tuple():
    assert A([None, 2]) == A(None, 2) and pycute.slice_and_offset([None, 2], A) == (Layout((4,), (1,)), 8)
    assert pycute.ceil_div([10, 9], [4]) == (3, 9) and pycute.rank([2, [3, 4]]) == 2
    assert pycute.flatten([2, [3, 4]]) == (2, 3, 4) and pycute.idx2crd([1, 5], [4, [2, 4]]) == (1, (1, 2))
    assert pycute.local_tile(A, [2, 2, 4], [1, 0, 1], [1, None, 1]).offset == 18


def test_a_star_import_leaves_the_standard_copy_module_alone():
    names = {"copy": copy}
    exec("from pycute import *", names)
    assert names["copy"] is copy and callable(pycute.copy)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_objects_survive_copying_and_pickling(clone):
    rows = Layout(symbol("M", divisor=8)).shape
    swizzled, mma = composition(Swizzle(1, 1, 1), A), TiledMMA(F16, (2, 2, 1))
    tiled = [mma, mma.atom, LDSM, pycute.make_tiled_copy_A(LDSM, mma)]
    for x in (A, swizzled, pycute.right_inverse(swizzled), pycute.make_identity_layout((rows, 2)), *tiled):
        assert clone(x) == x and hash(clone(x)) == hash(x)
    condition = rows // 3 < 9
    assert clone(condition) is condition
    assert clone(pycute.parse("4:N")).stride > 0
