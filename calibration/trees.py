"""Grows the decision trees that correct a model's errors, by gradient boosting."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from emit.kernels.gemm.fitted import Column

Tree = tuple[list[str], list[float], list[int]]  # a row of `emit.kernels.gemm.hopper.corrections.Trees`

TREES, QUESTIONS = 400, 6
_BINS = 24  # of each trait
_STEP = 0.25  # how much of what is left each tree corrects
_OUTLIER = 0.04  # No error counts as larger, since one timing in a few hundred is disturbed, and far too long.
_DOUBT = 8  # the weight of imagined timings with no error in each leaf, so that a few real ones cannot sway it


def grow(traits: Mapping[str, Column], errors: Column, weights: Column) -> list[Tree]:
    """Trees whose sum comes near `errors`, which are logarithms."""
    quantiles = np.arange(_BINS) / _BINS
    cuts = {
        name: np.unique([float(f"{x:.3g}") for x in np.quantile(values, quantiles)]) for name, values in traits.items()
    }
    bins = {name: np.searchsorted(cuts[name], values) for name, values in traits.items()}

    def best_cut(name: str) -> tuple[float, str, int]:
        """How much squared error the best question about this trait removes."""
        shape = (2**QUESTIONS, len(cuts[name]) + 1)
        cells = leaf * shape[1] + bins[name]
        total, weight = (np.bincount(cells, x, np.prod(shape)).reshape(shape).cumsum(1) for x in (left, weights))
        gain = total**2 / (weight + _DOUBT) + (total[:, -1:] - total) ** 2 / (weight[:, -1:] - weight + _DOUBT)
        gains = gain.sum(0)[:-1]
        return float(gains.max()), name, int(gains.argmax())

    trees = []
    for _ in range(TREES):
        left = weights * np.clip(errors, -_OUTLIER, _OUTLIER)
        leaf, names, thresholds = np.zeros(len(errors), np.intp), [], []
        for bit in range(QUESTIONS):
            _, name, cut = max(map(best_cut, traits))
            leaf |= (bins[name] > cut) << bit
            names.append(name)
            thresholds.append(float(cuts[name][cut]))
        means = np.bincount(leaf, left, 2**QUESTIONS) / (np.bincount(leaf, weights, 2**QUESTIONS) + _DOUBT)
        values = np.rint(1000 * _STEP * means).astype(int)
        errors = errors - values[leaf] / 1000
        trees.append((names, thresholds, values.tolist()))
    return trees
