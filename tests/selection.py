"""Which `make` target runs which test. conftest.py installs these hooks."""

import functools
import os
import re
import zlib
from collections import defaultdict

import pytest

# The costliest sweeps. `make test` runs a fixed third of the cases of each, and `make test-variants` runs them all.
# Cases that need a GPU are never left out.
SAMPLED = {
    "tests/attention/test_attention.py": [
        "test_compiles_without_spills_or_serialisation",
        "test_ragged_lengths_and_grouped_heads",
    ],
    "tests/attention/test_attention_options.py": ["test_random_combinations"],
    "tests/contractions/test_convolutions.py": ["test_random_convolutions_agree_with_a_direct_sum"],
    "tests/contractions/test_einsum.py": [
        "test_boxes_that_span_two_modes_in_arrays_of_seven",
        "test_random_nested_products_agree_with_numpy",
    ],
    "tests/generated/test_tile_generated.py": ["test_random_programs_agree_in_the_simulator"],
    "tests/kernels/test_blackwell.py": ["test_exact_on_ragged_sizes_of_every_majorness"],
    "tests/kernels/test_complex.py": ["test_a_long_k_is_split_and_c_is_added_once"],
    "tests/kernels/test_cost_models.py": [
        "test_a_constant_ten_times_too_large_would_be_seen",
        "test_the_choices_are_near_the_best",
    ],
    "tests/kernels/test_differential.py": ["test_random_calls_agree_with_numpy"],
    "tests/kernels/test_direct.py": ["test_products_are_exact"],
    "tests/kernels/test_gemm.py": [
        "test_a_long_k_is_split_on_every_architecture",
        "test_a_long_sum_for_few_tiles_is_split",
    ],
    "tests/kernels/test_hopper.py": [
        "test_a_cluster_that_divides_k_applies_the_epilogue_once",
        "test_benchmarked_kernels_compile_cleanly",
        "test_results_leave_in_either_orientation",
        "test_rows_that_tma_cannot_store",
        "test_split_k_adds_c_once",
        "test_variant",
    ],
    "tests/kernels/test_mma_core.py": [
        "test_default_tensor_core_mainloops_have_no_bank_conflicts",
        "test_defaults_are_exact",
        "test_defaults_compile_without_spills",
    ],
    "tests/kernels/test_reference_cases.py": [
        "test_random_values_are_within_the_bound",
        "test_small_integers_are_exact",
    ],
    "tests/lang/test_copying.py": ["test_masked_copies_between_any_layouts"],
    "tests/lang/test_examples.py": ["test_example"],
    "tests/lang/test_misuse.py": ["test_any_arguments"],
    "tests/lang/test_printed_code.py": ["test_integer_expressions", "test_nesting_temporaries_changes_no_result"],
    "tests/lang/test_rows.py": ["test_reductions_and_scans", "test_sorts_and_gathers"],
    "tests/products/test_int4_matrix.py": ["test_exact_on_ragged_shapes"],
    "tests/sim/test_mutations.py": ["test_every_deletion_is_caught"],
    "tests/tile/test_row_programs.py": ["test_nothing_spills_at_a_models_sizes"],
    "tests/tile/test_tile_blackwell.py": ["test_exact_on_ragged_sizes_of_every_majorness"],
    "tests/tile/test_tile_examples.py": ["test_example"],
    "tests/tile/test_tile_expressions.py": ["test_with_products", "test_without_products"],
    "tests/tile/test_tile_memory.py": [
        "test_a_large_awkward_operand_is_repacked_for_tma",
        "test_arrays_may_lie_in_any_way",
    ],
    "tests/tile/test_tile_programs.py": ["test_each_gets_tensor_cores_with_no_spill"],
}


def pytest_configure(config):
    config.addinivalue_line("markers", "torch: needs PyTorch; `make test-torch` runs these")
    config.addinivalue_line("markers", "variants: `make test-variants` runs these, with ALL_VARIANTS set")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    sweeps = defaultdict(list)
    for item in (item for item in items if isinstance(item, pytest.Function)):
        sampled = item.originalname in SAMPLED.get(item.nodeid.partition("::")[0], ())
        if "torch" in item.nodeid or "torch" in (*vars(item.module), *item.function.__code__.co_consts):
            item.add_marker("torch")
        if sampled or reads_all_variants(item.path) or re.search("compiles?(_|$)|spill", item.originalname):
            item.add_marker("variants")
        if sampled and not item.get_closest_marker("gpu"):
            sweeps[item.path, item.originalname].append(item)
    if not os.environ.get("ALL_VARIANTS"):
        left_out = {item for cases in sweeps.values() for item in shuffled(cases)[(len(cases) + 2) // 3 :]}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@functools.cache
def reads_all_variants(path):
    return b"ALL_VARIANTS" in path.read_bytes()


def shuffled(cases):
    """In the same order in every process."""
    return sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))
