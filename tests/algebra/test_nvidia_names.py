"""What programs written for the `pycute` in NVIDIA's wheel rely on."""

import numpy as np
import pytest

import pycute
from pycute import Layout


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("pycute.typing", "Integer"),
        ("pycute.int_tuple", "Integer crd2idx idx2crd crd2crd slice_ shape_div"),
        ("pycute.layout", "Layout size flatten composition right_inverse tiled_product hier_unzip filter"),
        ("pycute.swizzle", "Swizzle ComposedLayout shiftl Layout coalesce product"),
        ("pycute", "LayoutBase is_layout is_tuple tuple_max signum elem_scale has_none shiftr"),
    ],
)
def test_star_imports(module, names):
    found = {}
    exec(f"from {module} import *", found)
    assert all(found[name] is getattr(pycute, name) for name in names.split())


def test_integers():
    assert all(isinstance(x, pycute.Integer) and pycute.is_int(x) for x in (3, np.int16(3)))
    assert not any(isinstance(x, pycute.Integer) or pycute.is_int(x) for x in (True, 3.0, "3", (3,)))


def test_tuple_functions():
    assert pycute.flatten(5) == (5,) and pycute.flatten(()) == ()
    assert pycute.inner_product((2, (3, 4)), (5, (6, 7))) == 56
    assert pycute.elem_scale((2, 3), (4, (5, 6))) == (8, 90)
    assert pycute.shape_div((4, (5, 6)), 40) == (1, (1, 3))
    assert pycute.prefix_product(((2, 3), 4), (5, 7)) == ((5, 10), 7)
    assert pycute.tuple_max((2, (9, -1))) == 9
    assert [pycute.signum(x) for x in (-5, 0, 5)] == [-1, 0, 1]
    assert pycute.crd2idx((None, 2), (4, 8)) == 8
    assert (pycute.shiftl(12, -2), pycute.shiftr(12, -2), pycute.shiftl(12, 0)) == (3, 48, 12)


def test_shorthands():
    assert pycute.complement(4, max_idx=24) == Layout(6, 4)
    assert pycute.right_inverse(None) is None and pycute.left_inverse(6) == Layout(6)
    assert pycute.zipped_divide(Layout((8, 6)), (4, None)) == Layout(((4, 1), (2, 6)), ((1, 0), (4, 8)))
    assert pycute.hier_unzip(pycute.logical_divide, Layout((8, 6)), (4, 3)) == pycute.zipped_divide(
        Layout((8, 6)), (4, 3)
    )


def test_composed_layouts():
    swizzle, layout = pycute.Swizzle(2, 1, 3), Layout((8, 8))
    composed = pycute.ComposedLayout(swizzle, 2, layout)
    assert (composed.layoutB, composed.layoutA, len(composed), composed.size()) == (swizzle, layout, 2, 64)
    assert (swizzle.yyy_msk, swizzle.zzz_msk, swizzle.size()) == (0b110000, 0b110, 64)
    assert composed[1](3) == swizzle(2 + 24)
