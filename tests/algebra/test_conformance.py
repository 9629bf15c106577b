"""Results printed by the C++ headers: see tests/data/README.md. Rows about atoms are in the atoms' own tests."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

import pycute
from pycute import ComposedLayout, Layout, LayoutError, Swizzle, product_each, size, slice_and_offset

DATA = Path(__file__).parents[1] / "data"


def decoded(value):
    if isinstance(value, list):
        return tuple(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if "swizzle" in value:
        return ComposedLayout(Swizzle(*value["swizzle"]), value["offset"], decoded(value["layout"]))
    if "stride" in value:
        return Layout(decoded(value["shape"]), decoded(value["stride"]))
    return decoded(value["layout"]), value["offset"]


def by_operation(name, wanted=lambda op: True):
    rows = {}
    for line in (DATA / name).read_text().splitlines():
        row = json.loads(line)
        if wanted(row["op"]):
            rows.setdefault(row["op"], []).append(row)
    return pytest.mark.parametrize(("op", "rows"), rows.items(), ids=rows)


@by_operation("algebra.jsonl")
def test_algebra(op, rows):
    for row in rows:
        args = decoded(row["args"])
        assert getattr(pycute, op)(*args) == decoded(row["want"]), args


@by_operation("swizzle.jsonl", lambda op: not op.startswith("gmma"))
def test_swizzle(op, rows):
    for row in rows:
        args = decoded(row["args"])
        if op == "swizzle":
            assert list(map(Swizzle(*args[0]), args[1])) == row["want"], args
            continue
        if op == "slice":
            result, start = slice_and_offset(*args)
        else:
            result, start = args[0] if op == "offsets" else getattr(pycute, op)(*args), 0
        assert (result.offsets() + start).tolist() == row["want"], args
        assert list(product_each(result)) == row["sizes"], args
        assert result.cosize() == max(row["want"]) + 1 - start, args


@by_operation("partition.jsonl", lambda op: op.startswith("local"))
def test_partition(op, rows):
    for row in rows:
        args, want = decoded(row["args"]), row["want"]
        result = getattr(pycute, op)(*args)
        assert result.offsets().tolist() == want["offsets"], args
        assert list(product_each(result)) == want["sizes"], args
        if isinstance(args[0], Layout):
            assert result.shape == decoded(want["shape"]), args


def image(layout):
    return set(layout.offsets().tolist())


# The operations whose awkward rows have a right answer, and what makes it right. All the others must be refused.
ANSWERS = {
    "complement": lambda r, a, n: pycute.cosize(pycute.make_layout(a, r)) >= size(n) and image(a) & image(r) == {0},
    "downcast": lambda r, a, n: image(r) == {n * x + k for x in image(a) for k in range(n)},
    "make_layout_like": lambda r, a: r.shape == a.shape and sorted(r.offsets()) == list(range(size(a))),
}


@by_operation("cpp_wrong.jsonl", lambda op: op != "mma_atom")
def test_what_cpp_gets_wrong(op, rows):
    for row in rows:
        args = decoded(row["args"])
        if op == "left_inverse":
            with suppress(LayoutError):  # Overlapping leaves may have an inverse, but not C++'s.
                inverse = pycute.left_inverse(*args)
                assert all(args[0](inverse(x)) == x for x in image(args[0])), args
        elif op in ANSWERS:
            assert ANSWERS[op](getattr(pycute, op)(*args), *args), args
        else:
            with pytest.raises(LayoutError):
                getattr(pycute, op)(*args)
