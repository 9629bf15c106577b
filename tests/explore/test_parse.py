import re

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from pycute import (
    ComposedLayout,
    E,
    Layout,
    LayoutError,
    Swizzle,
    ceil_div,
    gmma_atom,
    parse,
    strategies,
    zipped_divide,
)

M, N, LD = sympy.symbols("M N ld", positive=True, integer=True)
PLAIN = Layout((4, 8), (1, 4))
SWIZZLED = ComposedLayout(Swizzle(3, 3, 3), 0, Layout((8, 64), (64, 1)))
DYN0, DYN1 = sympy.symbols("dyn0 dyn1")

SPELLINGS = {
    "(_4,_8):(_1,_4)": PLAIN,
    "(4, 8) : (1, 4)": PLAIN,
    "(4,8)": PLAIN,
    "8:2": Layout(8, 2),
    "(8):(2)": Layout((8,), (2,)),
    "(_4,_2):(_-1,_m4)": Layout((4, 2), (-1, -4)),
    "(4,(2,2)):(1@0,(1@1,2@1))": Layout((4, (2, 2)), (E(0), (E(1), 2 * E(1)))),
    "(_4,_2):(_1@0@1,_-3@0)": Layout((4, 2), (E(1, 0), -3 * E(0))),
    "(M,N):(N,1)": Layout((M, N), (N, 1)),
    "(ceil(M/128),ceiling(N/64)):(128*ld,64)": Layout((ceil_div(M, 128), ceil_div(N, 64)), (128 * LD, 64)),
    "(2*(M+1),N**2):(1,2*M+2)": Layout((2 * M + 2, N * N), (1, 2 * M + 2)),
    "(128,?):(?{div=8},1)": Layout((128, DYN0), (8 * DYN1, 1)),
    "(128,?{i64}):(?{i64 div=8},1)": Layout((128, DYN0), (8 * DYN1, 1)),
    "(dyn0,?)": Layout((DYN0, DYN1)),
    '!cute.layout<"(4,8):(1,4)">': PLAIN,
    "Sw<3,3,3>": Swizzle(3, 3, 3),
    "SW_2_1_-3": Swizzle(2, 1, -3),
    "Sw<3,3,3> o _0 o (_8,_64):(_64,_1)": SWIZZLED,
    "S<3,3,3> o 0 o (8,64):(64,1)": SWIZZLED,
    "SW_3_3_3 o 0 o (8,64):(64,1)": SWIZZLED,
    "Swizzle(3,3,3) ∘ (8,64):(64,1)": SWIZZLED,
    "(Swizzle(3, 3, 3)) o {0} o ((8, 64) : (64, 1))": SWIZZLED,
    "Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)": SWIZZLED,
    "Sw<3,4,3>_smem_ptr[16b](0x7f2c00000400) o (_8,_64):(_64,_1)": SWIZZLED,
    "smem_ptr[16b](0x7f2c00000400) o Sw<3,3,3> o _0 o (_8,_64):(_64,_1)": SWIZZLED,
    "gmem_ptr[32b]((nil)) o (_4,_8):(_1,_4)": PLAIN,
    "Layout((4, 8), (1, 4))": PLAIN,
    "Layout((8), (2))": Layout(8, 2),
    "Layout(shape=[4, 8], stride=[1, 4])": PLAIN,
    "cute.make_layout((4, 8), stride=(1, 4))": PLAIN,
    "Layout<Shape<_4,_8>, Stride<_1,Int<4>>>": PLAIN,
    "cute::Layout<cute::Shape<cute::_4,cute::_8>, cute::Stride<cute::_1,cute::Int<4>>>": PLAIN,
    "Layout<Shape<_4,_8>>{}": PLAIN,
    "Layout<Shape<_8>, Stride<_2>>": Layout((8,), (2,)),
    "const cute::Layout<cute::tuple<cute::C<128>, int>, cute::tuple<long int, cute::C<1>>>": Layout(
        (128, DYN0), (DYN1, 1)
    ),
    "make_layout(make_shape(_4{}, Int<8>{}), LayoutRight{})": Layout((4, 8), (8, 1)),
    "decltype(composition(Swizzle<3,3,3>{}, Layout<Shape<_8,_64>, Stride<_64,_1>>{}))": SWIZZLED,
    "ComposedLayout<Swizzle<3,4,3>, smem_ptr_flag_bits<16>, Layout<Shape<_8,_64>, Stride<_64,_1>>>": SWIZZLED,
}
PASTED = {
    "as is": lambda text: text,
    "over lines": lambda text: "\n  " + text.replace(",", ",\r\n\t").replace(" o ", "\n o\n") + "\n",
    "double quotes": '"{}"'.format,
    "single quotes and semicolon": "'{}';".format,
    "semicolon in triple quotes": '"""{};"""'.format,
    "curly quotes": "\u201c{}\u201d".format,
    "backticks": "`{}`".format,
    "byte-order mark and hard spaces": lambda text: "\ufeff" + text.replace(" ", "\u00a0") + " ;",
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_spelling(text):
    for how, pasted in PASTED.items():
        assert parse(pasted(text)) == SPELLINGS[text], how


def test_swizzle_before_a_pointer_acts_on_bytes():
    assert parse("Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)")(3, 2) == 218
    for bits in (4, 8, 16, 32, 64):
        row = 1024 // bits
        assert parse(f"Sw<3,4,3> o smem_ptr[{bits}b](unset) o (8,{row}):({row},1)") == gmma_atom("K_SW128", bits)


def test_pointer_inside_the_swizzles_period_keeps_its_place():
    layout = parse("Sw<3,4,3>_smem_ptr[16b](0x1180) o 64:1")
    assert [0x1000 + 2 * layout(i) for i in range(64)] == [Swizzle(3, 4, 3)(0x1180 + 2 * i) for i in range(64)]


def assert_round_trip(x):
    assert parse(str(x)) == x
    assert parse(repr(x)) == x


@given(strategies.layouts() | strategies.swizzles() | strategies.swizzled_layouts())
def test_round_trip(x):
    assert_round_trip(x)


@settings(max_examples=30)
@given(strategies.swizzled_layouts() | strategies.layouts(), st.integers(0, 9), strategies.swizzled_layouts())
def test_round_trip_of_nested_compositions(outer, offset, inner):
    assert_round_trip(ComposedLayout(outer, offset, inner))


SYMBOLS = st.sampled_from(Layout((M, N, LD)).shape)
FORMULAS = st.recursive(
    SYMBOLS,
    lambda inner: st.builds(
        lambda combine, a, b: combine(a, b),
        st.sampled_from(
            [
                ceil_div,
                *(getattr(type(Layout(M).shape), f"__{op}__") for op in ("add", "mul", "floordiv", "mod", "xor")),
            ]
        ),
        SYMBOLS,
        st.integers(2, 9) | inner.map(lambda x: x + 1),
    ),
    max_leaves=4,
)


@given(FORMULAS, FORMULAS, FORMULAS, st.booleans())
def test_round_trip_with_symbols(size, first, second, coordinates):
    strides = (first * E(0), -second * E(1, 2)) if coordinates else (first, 3 - second)
    assert_round_trip(Layout((size + 1, (4,)), (strides[0], (strides[1],))))
    assert_round_trip(Layout(size + 1, strides[1]))
    assert_round_trip(ComposedLayout(Swizzle(1, 2, 3), first, Layout((size + 1,))))


def test_parsed_symbols_work_in_the_algebra():
    assert zipped_divide(parse("(M,N):(ld,1)"), (128, 64)) == parse(
        "((128,64),(ceil(M/128),ceil(N/64))):((ld,1),(128*ld,64))"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column 1: expected a number, a name or '(', found the end"),
        ("(4,8):(1,4", "column 11: expected ',' or ')'"),
        ("(4 8)", "column 4: expected ',' or ')', found '8'"),
        ("(4,8):(1,4) x", "column 13: expected the end of the text"),
        ("(4,8):(1,)", "column 7: the shape (4, 8) and the stride (1,) are not nested alike"),
        ("(4,-8):(1,4)", "column 1: a size must be at least 1, but got -8"),
        ("(4,8):\n (1,$)", "line 2, column 5: cannot read '$'"),
        ("2.5:1", "column 2: expected the end of the text, found '.'"),
        ("4x8", "column 1: cannot read '4x8'"),
        ("'4:1", "column 5: expected a closing quote"),
        ("hello", "column 1: expected a layout"),
        ("Sw<3,3,1> o 8:1", "column 1: Swizzle(3, 3, 1): the two fields overlap"),
        ("Sw<1,0,1> o smem_ptr[32b](unset) o 8:1", "would tear 32-bit elements"),
        ("N/2:1", "needs ceil() or floor()"),
        ("8:1//0", "column 4: integer division"),
        ("__import__('os')", "column 1: '__import__' is not a way to write a layout"),
        ("Layout(4).__class__", "column 10: expected the end of the text"),
        ("4:1" + " " * 65534, "the limit is 65536"),
        ("(" * 33 + "1" + ")" * 33, "limit of 32"),
        ("(" * 30000, "limit of 32"),
        ("-" * 30000, "limit of 32"),
        ("4:1 o " * 9000 + "4:1", "limit of 32"),
        ("(" + "1," * 1025 + ")", "limit of 1024"),
        ("9" * 60000, "limit of 4096 bits"),
        ("9**9**9**9", "the exponent must be in"),
        ("*".join(f"(a{i}+b{i})" for i in range(40)), "the formulas pass the limit"),
        ("a" + "".join(f"//b{i}" for i in range(5000)), "the formulas pass the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_error_says_where_and_why(text, message):
    with pytest.raises(LayoutError, match=re.escape(message)) as refusal:
        parse(text)
    assert "column" in str(refusal.value)


def test_caret_stands_under_the_fault():
    with pytest.raises(LayoutError) as refusal:
        parse("(" + "1," * 100 + "#)")
    *_, excerpt, caret = str(refusal.value).splitlines()
    assert excerpt[caret.index("^")] == "#"


def test_inputs_at_the_limits_are_read():
    deep = 2
    for _ in range(32):
        deep = (deep,)
    assert_round_trip(Layout(deep))
    assert_round_trip(Layout((2,) * 1024, (1,) * 1024))
    assert_round_trip(Layout((M,) * 1024, (4 * N * E(1),) * 1024))
    assert parse("4:1" + " " * 65533) == Layout(4)


PIECES = sorted(
    {piece for text in SPELLINGS for piece in re.findall(r"\w+|\S", text)} | {*"%^&|;'", "//", "<<", "None", "E"}
)


@st.composite
def damaged(draw):
    """Near misses reach far deeper into the grammar than random text does."""
    pieces = re.findall(r"\w+|\W", draw(st.sampled_from(list(SPELLINGS))))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.integers(0, 2))] = draw(st.lists(st.sampled_from(PIECES), max_size=2))
    return "".join(pieces)


@settings(max_examples=400)
@given(st.text() | st.lists(st.sampled_from(PIECES)).map(" ".join) | damaged())
def test_any_text_gives_a_layout_or_points_at_a_column(text):
    try:
        result = parse(text)
    except ValueError as error:
        column = re.match(r"(line \d+, )?column (\d+): ", str(error))
        assert 1 <= int(column[2]) <= len(text) + 1
    else:
        assert_round_trip(result)
