"""The GEMM's cost models, against the timings in calibration/ that they were fitted to."""

import functools
import statistics

import numpy as np
import pytest

from calibration import trees
from calibration.regret import load_table
from emit.kernels.gemm import fitted
from emit.kernels.gemm.hopper import corrections

# The chosen configuration's time over the fastest one's, as a geometric mean and at the 95th centile; and the mean
# error in the logarithm of a predicted time.
BOUNDS = {"hopper": (1.010, 1.045, 0.028), "portable": (1.025, 1.14, 0.075)}

table = functools.cache(load_table)


def holds(model, constants):
    predicted = table(model).corrected(constants, corrections.stored())
    regrets, errors = table(model).regrets(predicted), abs(np.log(predicted / table(model).us))
    found = statistics.geometric_mean(regrets), np.quantile(regrets, 0.95), errors.mean()
    return all(np.less_equal(found, BOUNDS[model]))


@pytest.mark.parametrize("model", BOUNDS)
def test_the_choices_are_near_the_best(model):
    assert holds(model, fitted.constants(model))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", fitted.constants("hopper"))
def test_a_constant_ten_times_too_large_would_be_seen(name):
    constants = fitted.constants("hopper")
    assert not holds("hopper", {**constants, name: 10 * constants[name]})


def test_trees_learn_what_depends_on_two_traits_at_once(monkeypatch):
    monkeypatch.setattr(trees, "TREES", 40)
    seen, unseen = ({name: rng.integers(0, 4, 2000) for name in "xyz"} for rng in map(np.random.default_rng, (0, 1)))
    errors = [0.3 * ((traits["x"] > 1) & (traits["y"] == 2)) for traits in (seen, unseen)]
    grown = corrections.Trees.of(trees.grow(seen, errors[0], np.ones(2000)))
    np.testing.assert_allclose(np.log(grown.factors(unseen)), errors[1], atol=0.005)
