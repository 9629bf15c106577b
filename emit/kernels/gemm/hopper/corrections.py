"""Corrects the model by what its formulas miss, such as how blocks land on SMs. Its choices then lose a third as much.

The corrections are a sum of small decision trees, which calibration/fit.py grows on the model's errors.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from emit.kernels.gemm.fitted import Column

TREES = Path(__file__).with_name("corrections.json")


class Trees(NamedTuple):
    """Each tree asks a few questions of every launch. The answers are the bits of a leaf's number."""

    names: NDArray[np.str_]  # of the traits
    asked: NDArray[np.intp]  # (trees, questions): places in `names`
    thresholds: Column  # which the trait may exceed
    leaves: Column  # (trees, 2 ** questions), in thousandths of the logarithm of a time

    @staticmethod
    def of(rows: Sequence[Sequence[object]]) -> Trees:
        traits, thresholds, leaves = map(np.array, zip(*rows, strict=True))
        names, places = np.unique(traits, return_inverse=True)
        return Trees(names, places.reshape(traits.shape), thresholds, leaves)

    def factors(self, traits: Mapping[str, Column]) -> Column:
        """What to multiply each launch's time by."""
        values = np.array([traits[name] for name in self.names])
        numbers = np.zeros((len(self.asked), values.shape[1]), np.uint8)
        for bit, (asked, thresholds) in enumerate(zip(self.asked.T, self.thresholds.T, strict=True)):
            numbers |= (values[asked] > thresholds[:, None]).view(np.uint8) << bit
        factors: Column = np.exp(np.take_along_axis(self.leaves, numbers, 1).sum(0) / 1000)
        return factors


@functools.cache
def stored() -> Trees:
    return Trees.of(json.loads(TREES.read_bytes()))
