"""Shapley values of many games at once, as a linear map of their values on a list of removals."""

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.special import comb

from knot.attribution.shapley import enumerate_subsets
from knot.records import Floats, Mask

_MAX_REMOVAL_COUNT, _MAX_PERMUTATION_COUNT = 8192, 128


def build_exact_operator(unit_count: int) -> tuple[Mask, csr_array]:
    """Return all removals, and the matrix [subsets, units] of their weights in Shapley values."""
    removed = enumerate_subsets(unit_count)
    other_counts = removed.sum(1, keepdims=True) - removed
    weights = np.where(removed, 1, -1) / (unit_count * comb(unit_count - 1, other_counts))
    return removed, csr_array(weights)


def build_sampled_operator(unit_count: int) -> tuple[Mask, csr_array]:
    """Return the prefixes of seeded permutations, and their weights [subsets, units].

    Each permutation takes `unit_count + 1` consecutive rows, and is also used in reverse.
    """
    pair_count = max(min(_MAX_REMOVAL_COUNT // unit_count, _MAX_PERMUTATION_COUNT) // 2, 1)
    identity = np.tile(np.arange(unit_count), (pair_count, 1))
    orders = np.random.default_rng(0).permuted(identity, axis=1)
    positions = np.vstack([orders, unit_count - 1 - orders])[:, None]
    sizes = np.arange(unit_count + 1)[:, None]
    signs = (positions + 1 == sizes).astype(np.int8) - (positions == sizes)
    removed = (positions < sizes).reshape(-1, unit_count)
    return removed, csr_array(signs.reshape(-1, unit_count)) / len(positions)


def fit_marginal_slopes(values: Floats, control_values: Floats, unit_count: int) -> Floats:
    """Return [games]: the least-squares slope of marginal contributions on those of a control.

    Args:
        values: [subsets, games], at the removals of `build_sampled_operator`.
        control_values: [subsets, games], the control variates at the same removals.
        unit_count: The number of units.
    """
    tables = np.stack([values, control_values]).reshape(2, -1, unit_count + 1, values.shape[1])
    marginals = np.diff(tables, axis=2)
    products, squares = (marginals * marginals[1]).sum((1, 2))
    slopes: Floats = products / (squares + 1e-12)
    return slopes
