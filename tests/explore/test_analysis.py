import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from pycute import (
    Access,
    Layout,
    LayoutError,
    Swizzle,
    TiledMMA,
    bank_conflicts,
    composition,
    copy_atom,
    find_swizzle,
    gmma_atom,
    make_tensor,
    make_tiled_copy,
    make_tiled_copy_A,
    make_tiled_copy_B,
    make_tiled_copy_C,
    make_tiled_copy_C_atom,
    owners,
    sectors,
    thread_elements,
    tile_to_shape,
    wavefronts,
    wgmma_atom,
    widest_vector,
)
from pycute.analysis import count_sectors, count_wavefronts

READINGS = list(map(json.loads, (Path(__file__).parents[1] / "data" / "banks.jsonl").read_text().splitlines()))
F16 = "SM80_16x8x16_F32F16F16F32_TN"
MMA = TiledMMA(F16, (2, 2, 1))
LDSM = copy_atom("SM75_U32x4_LDSM_N", 16)
LOAD = make_tiled_copy_A(LDSM, TiledMMA(F16))


def row_major(rows, columns, pitch=None):
    return Layout((rows, columns), (pitch or columns, 1))


def async_copy(columns):
    """128 threads, each with 8 of a row's 16-bit elements."""
    threads = row_major(128 // (columns // 8), columns // 8)
    return make_tiled_copy(copy_atom("SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>", 16), threads, (1, 8))


@pytest.mark.parametrize("reading", READINGS, ids=lambda reading: reading["access"])
def test_wavefronts_equal_the_hardware_counters(reading):
    assert wavefronts(reading["addresses"], reading["access"]) == reading["wavefronts"]


def test_many_instructions_at_once_cost_what_each_does_alone():
    for access, nbytes, kind in ("ld64", 8, "load"), ("ld128", 16, "load"), ("st128", 16, "store"):
        readings = [reading for reading in READINGS if reading["access"] == access]
        cost, ideal = count_wavefronts([[reading["addresses"] for reading in readings]] * 2, nbytes, kind)
        assert cost.tolist() == [[reading["wavefronts"] for reading in readings]] * 2
        assert (ideal <= cost).all() and (ideal < cost).any()


def test_lanes_that_are_off_cost_nothing():
    assert wavefronts([128 * lane if lane < 3 else None for lane in range(32)], "st32") == 3
    assert wavefronts([16 * lane if lane < 8 else None for lane in range(32)], "st128") == 1
    assert wavefronts([None] * 32, "ld32") == 0
    assert [wavefronts(range(0, 4096, 128), f"stmatrix_x{count}") for count in (1, 2, 4)] == [8, 16, 32]


def test_narrow_accesses_share_words():
    assert wavefronts(range(0, 64, 2), "ld16") == 1
    assert wavefronts([lane % 2 + 128 * (lane // 16) for lane in range(32)], "st8") == 2


def test_sectors_of_single_instructions():
    lanes = np.arange(32)
    touched, ideal = count_sectors([4 * lanes, 4 * lanes + 4, 64 * lanes, 0 * lanes], 4)
    assert (touched.tolist(), ideal.tolist()) == ([4, 5, 32, 1], [4, 4, 4, 1])
    assert count_sectors(64 * lanes, 16, lanes < 5) == (5, 3)


def test_who_holds_an_element():
    assert owners(MMA, "C", (17, 5)) == [(38, 1)]
    assert [thread for thread, _ in owners(MMA, "A", (17, 5))] == [38, 102]
    assert owners(MMA, "C", (49, 21), shape=(64, 32)) == [(38, 13)]
    assert owners(Layout((4, 2), (2, 1)), (2, 4), (1, 3)) == [(3, 1)]


def test_idle_lanes_own_nothing_and_warps_along_k_share_c():
    assert owners("SM70_8x8x4_F16F16F16F16_TN", "C", (5, 2)) == [(17, 2)]
    assert owners(TiledMMA(F16, (1, 1, 2)), "C", (0, 0)) == [(0, 0), (32, 0)]


@pytest.mark.parametrize(
    ("tiled", "operand"),
    [
        *product([TiledMMA(F16, (1, 2, 1), (32, Layout((2, 4, 2), (1, 4, 2)), None))], "ABC"),
        *product([LOAD, make_tiled_copy_C_atom(copy_atom("SM90_U32x1_STSM_N", 16), TiledMMA(F16, (2, 1)))], "SD"),
    ],
)
def test_thread_elements_reverses_owners(tiled, operand):
    for thread in 0, 13, 31:
        for value, coord in enumerate(thread_elements(tiled, operand, thread)):
            assert (thread, value) in owners(tiled, operand, coord)


@pytest.mark.parametrize("access", [LOAD, "ldmatrix"])
@pytest.mark.parametrize(("pitch", "plain", "swizzle"), [(64, 32, Swizzle(3, 3, 3)), (32, 16, Swizzle(2, 3, 3))])
def test_ldmatrix_of_a_16x16_block(access, pitch, plain, swizzle):
    block = row_major(16, 16, pitch)
    before, after = (bank_conflicts(access, layout, 16) for layout in (block, composition(swizzle, block)))
    assert (before.wavefronts, before.ideal, before.conflict_free) == (plain, 4, False)
    assert (after.wavefronts, after.conflict_free, after.collisions) == (4, True, ())


def test_report_says_which_lanes_collide_in_which_banks():
    report = bank_conflicts(LOAD, row_major(16, 16, 32))
    assert report.collisions[:2] == ((range(4), (0, 2, 4, 6), 4), (range(16, 20), (1, 3, 5, 7), 4))
    assert "banks 16-19: lanes 1, 3, 5, 7" in str(report)


@pytest.mark.parametrize(
    ("copy", "side", "access"),
    [
        (make_tiled_copy_B(copy_atom("SM75_U32x2_LDSM_N", 16), MMA), "S", "ldmatrix_x2"),
        (make_tiled_copy_C(copy_atom("SM90_U32x1_STSM_N", 16), MMA), "D", "stmatrix_x1"),
        (make_tiled_copy_A(copy_atom("UniversalCopy<uint32_t>", 16), MMA), "S", "ld32"),
        (async_copy(32), "D", "st128"),
    ],
)
def test_report_sums_the_instructions_that_the_partitions_make(copy, side, access):
    for layout in Layout((32, 32, 2), (48, 1, 1536)), composition(Swizzle(1, 3, 4), row_major(64, 32)):
        parts = [copy.get_slice(thread).partition(side, layout) for thread in range(copy.threads)]
        addresses = np.array([2 * part.offsets()[:: copy.atom.nbytes // 2] for part in parts])
        by_hand = sum(wavefronts(step, access) for warp in np.split(addresses, 4) for step in warp.T)
        assert bank_conflicts((copy, side), layout).wavefronts == by_hand


def test_thread_value_layouts_use_the_widest_vector_unless_told():
    by_row, tile = Layout((32, 4), (1, 32)), row_major(32, 4)
    wide, scalar = bank_conflicts(by_row, tile, 32), bank_conflicts(Access(by_row, vector=1), tile, 32)
    assert (wide.vector_bits, wide.instructions, wide.wavefronts, wide.ideal) == (128, 1, 4, 4)
    assert (scalar.vector_bits, scalar.instructions, scalar.wavefronts, scalar.ideal) == (32, 4, 16, 4)
    assert bank_conflicts((by_row, (32, 4)), make_tensor(np.zeros((96, 4), np.float32))).wavefronts == 12


def test_accumulators_stored_straight_to_shared_memory():
    # Each phase has 4 rows of 8 floats: the same 8 banks at a pitch of 32, all 32 at a pitch of 40.
    assert [bank_conflicts((TiledMMA(F16), "C"), row_major(16, 8, pitch)).wavefronts for pitch in (32, 40)] == [16, 4]


def test_threads_past_a_ragged_edge_are_off():
    report = bank_conflicts(async_copy(64), row_major(5, 64))
    assert (report.instructions, report.wavefronts, report.ideal) == (2, 5, 5)


def test_sectors_of_a_tile():
    whole_rows, slivers = (
        sectors(async_copy(64), row_major(16, 64, 4096)),
        sectors(async_copy(8), row_major(128, 8, 4096)),
    )
    assert (whole_rows.sectors, whole_rows.coalesced) == (64, True)
    assert (slivers.sectors, slivers.ideal, slivers.coalesced) == (128, 64, False)
    assert sectors("columns", Layout(32, -1), 32).sectors == 5


@pytest.mark.parametrize(
    ("access", "layout", "options", "elements", "limit"),
    [
        (async_copy(64), row_major(16, 64), {}, 8, "hardware"),
        ((async_copy(64), "S"), row_major(16, 64, 66), {}, 2, "alignment"),
        (async_copy(64), row_major(16, 64), {"alignment": 8}, 4, "alignment"),
        (async_copy(64), Layout((16, 64)), {}, 1, "contiguity"),
        (async_copy(64), composition(Swizzle(3, 2, 4), row_major(16, 64)), {}, 4, "contiguity"),
        (async_copy(64), row_major(16, 60, 64), {}, 4, "edge"),
        ((MMA, "C"), row_major(32, 16), {}, 2, "contiguity"),
        (Layout((4, 6), (6, 1)), Layout(24), {"bits": 8}, 2, "values"),
        ("rows", row_major(4, 12, 16), {"bits": 8}, 4, "contiguity"),
    ],
)
def test_widest_vector_and_its_limit(access, layout, options, elements, limit):
    report = widest_vector(access, layout, **options)
    assert (report.elements, report.limit) == (elements, limit)


@pytest.mark.parametrize("row_bytes", [32, 64, 128])
def test_swizzle_for_an_ldmatrix_tile(row_bytes):
    columns = row_bytes // 2
    accesses = async_copy(columns), make_tiled_copy_A(LDSM, MMA)
    found = find_swizzle(row_major(128, columns), *accesses)
    assert found.perfect and found.swizzle == gmma_atom(f"K_SW{row_bytes}", 16).swizzle
    assert all(bank_conflicts(access, found.layout).conflict_free for access in accesses)
    assert not found.before[1].conflict_free


@pytest.mark.parametrize(("row_bytes", "major", "bits"), list(product((32, 64, 128), ("K", "MN"), (8, 16, 32))))
def test_swizzle_for_a_wgmma_tile_is_the_one_the_hardware_has(row_bytes, major, bits):
    tile = tile_to_shape(gmma_atom(f"{major}_SW{row_bytes}", bits), (128, 128))
    for access in "wgmma", "ldmatrix", (TiledMMA(wgmma_atom(128, "float16")), "B"):
        found = find_swizzle(tile.layout, access, bits=bits)
        assert found.perfect and found.layout == tile


def test_wgmma_is_offered_no_swizzle_that_it_cannot_read():
    assert find_swizzle(row_major(64, 128), "ldmatrix", bits=16).swizzle == Swizzle(3, 3, 4)
    found = find_swizzle(row_major(64, 128), "wgmma", bits=16)
    assert not found.perfect and found.layout == row_major(64, 128)


def test_swizzle_for_a_transpose():
    found = find_swizzle(row_major(32, 32), "rows", "columns", bits=32)
    assert found.perfect and found.swizzle == Swizzle(5, 0, 5)


def test_vectors_stay_whole_even_when_that_leaves_conflicts():
    store = Access("rows", vector=4, kind="store")
    found = find_swizzle(row_major(32, 32), store, "columns", bits=32)
    assert not found.perfect and "not perfect" in str(found)
    assert found.swizzle.base >= 2 and [report.wavefronts for report in found.after] == [32, 128]


def test_a_layout_without_conflicts_is_left_alone():
    found = find_swizzle(row_major(16, 64, 72), LOAD)
    assert found.perfect and found.layout == row_major(16, 64, 72)


@pytest.mark.parametrize("seed", range(8))
def test_no_swizzle_beats_the_one_found(seed):
    rng = np.random.default_rng(seed)
    rows, columns, bits = int(rng.choice([8, 12, 32])), int(rng.choice([8, 24, 32])), int(rng.choice([16, 32, 64]))
    layout, accesses = row_major(rows, columns), (Access("rows", vector=int(rng.choice([1, 2]))), "columns")

    def cost(swizzle):
        return sum(bank_conflicts(access, composition(swizzle, layout), bits).wavefronts for access in accesses)

    lowest = accesses[0].vector // 2
    others = [Swizzle(b, m, s) for b in range(6) for m in range(lowest, 6) for s in range(b, 10 - m)]
    found = find_swizzle(layout, *accesses, bits=bits).swizzle
    assert (cost(found), found.bits) == min((cost(swizzle), swizzle.bits) for swizzle in others)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wavefronts(range(0, 124, 4), "ld32"), "but got 31"),
        (lambda: wavefronts(range(0, 128, 4), "ld64"), "Lane 1's address is 4"),
        (lambda: wavefronts([0.0] * 32, "ld32"), "address is 0.0"),
        (lambda: wavefronts([0] * 32, "ld24"), "ld24"),
        (lambda: owners(MMA, "C", (32, 0)), r"\(32, 16\).* shape="),
        (lambda: owners(MMA, "C", (0, 0), shape=(40, 16)), "whole number"),
        (lambda: owners(MMA, "D", (0, 0)), "not 'D'"),
        (lambda: thread_elements(MMA, "C", 128), "0..127"),
        (lambda: bank_conflicts(LOAD, Layout((16, 16))), "values 0 and 1 lie at offsets 0 and 16"),
        (lambda: bank_conflicts(LOAD, row_major(16, 16, 20)), "no multiple of 8"),
        (lambda: bank_conflicts((LOAD, "D"), row_major(16, 16)), "does not touch shared"),
        (lambda: bank_conflicts(LOAD, row_major(16, 16), 32), "32 bits wide"),
        (lambda: bank_conflicts("rows", row_major(16, 16)), "bits="),
        (lambda: bank_conflicts("diagonals", row_major(16, 16), 32), "diagonals"),
        (lambda: bank_conflicts(Layout((32, 9)), row_major(16, 16), 32), "256 elements"),
        (lambda: bank_conflicts(Access("rows", vector=8), row_major(16, 16), 32), "128 bits"),
        (lambda: sectors(LOAD, row_major(16, 16)), "does not touch global"),
        (lambda: sectors("rows", row_major(2**15, 2**15), 32), r"2\^22"),
        (lambda: find_swizzle(row_major(16, 16), bits=16), "needs the accesses"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(LayoutError, match=message):
        call()
