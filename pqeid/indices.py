"""Summaries of a game: Shapley and Banzhaf values, interaction indices and interaction mass."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import combinations
from math import comb, fsum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pqeid.tables import (
    Coalition,
    Floats,
    as_table,
    compute_coalition_sizes,
    count_units,
    require_count,
    to_mask,
)
from pqeid.transform import compute_subset_sums, mobius

_Weights = Callable[[int], tuple[Floats, Floats]]

_MAX_DENSE_UNITS = 12


def shapley(values: ArrayLike) -> Floats:
    """Return each unit's Shapley value [m] for the table ``values`` [2**m]."""
    return _compute_semivalue(as_table(values), compute_shapley_weights)


def banzhaf(values: ArrayLike) -> Floats:
    """Return each unit's Banzhaf value [m] for the table ``values`` [2**m]."""
    table = as_table(values)
    unit_count = count_units(table)
    if unit_count <= _MAX_DENSE_UNITS:
        return _compute_semivalue(table, _compute_banzhaf_weights)
    # The weights are uniform, so averaging over half of the units preserves the other values.
    grid = table.reshape(-1, 1 << unit_count // 2)
    low, high = (np.full(size, 1 / size) for size in grid.shape[::-1])
    return np.concatenate([banzhaf(high @ grid), banzhaf(grid @ low)])


def shapley_interactions(values: ArrayLike, max_order: int = 2) -> dict[Coalition, float]:
    """Return the Shapley interaction index of each non-empty coalition.

    Args:
        values: the game table [2**m].
        max_order: the maximum coalition size.
    """
    return _compute_interaction_index(values, max_order, lambda size, order: 1 / (size - order + 1))


def banzhaf_interactions(values: ArrayLike, max_order: int = 2) -> dict[Coalition, float]:
    """Return the Banzhaf interaction index of each non-empty coalition.

    Args:
        values: the game table [2**m].
        max_order: the maximum coalition size.
    """
    return _compute_interaction_index(values, max_order, lambda size, order: 0.5 ** (size - order))


def shapley_taylor(values: ArrayLike, max_order: int = 2) -> dict[Coalition, float]:
    """Return the Shapley-Taylor index, which distributes higher dividends at ``max_order``.

    Args:
        values: the game table [2**m].
        max_order: the maximum coalition size.
    """

    def compute_share(size: int, order: int) -> float:
        return 1 / comb(size, order) if order == max_order else float(size == order)

    return _compute_interaction_index(values, max_order, compute_share)


def interaction_mass(dividends: ArrayLike | Mapping[Coalition, float]) -> float:
    """Return the fraction of absolute dividend mass on two or more units; 0 if there is none.

    Args:
        dividends: a table [2**m], or a mapping from coalitions to dividends.
    """
    if isinstance(dividends, Mapping):
        singleton_mass = fsum(abs(value) for units, value in dividends.items() if len(units) == 1)
        joint_mass = fsum(abs(value) for units, value in dividends.items() if len(units) > 1)
    else:
        mass = np.abs(as_table(dividends))
        sizes = compute_coalition_sizes(count_units(mass))
        singleton_mass, joint_mass = (
            float(mass.sum(where=sizes == 1)),
            float(mass.sum(where=sizes > 1)),
        )
    return joint_mass / (singleton_mass + joint_mass) if joint_mass else 0.0


@cache
def compute_shapley_weights(unit_count: int) -> tuple[Floats, Floats]:
    """Return a coalition's weights by size [m + 1], for a member and for a non-member."""
    weights = [1 / (unit_count * comb(unit_count - 1, size)) for size in range(unit_count)]
    return np.array([0.0, *weights]), np.array([*weights, 0.0])


def _compute_banzhaf_weights(unit_count: int) -> tuple[Floats, Floats]:
    weights = np.full(unit_count + 1, 2 / 2**unit_count)
    return weights, weights


def compute_weighted_sums(
    table: Floats, member_weights: Floats, nonmember_weights: Floats
) -> Floats:
    """Return [m]: for each unit, the weighted sum of ``table`` over all coalitions.

    Args:
        table: [2**m].
        member_weights: [m + 1], by size, for the coalitions that contain the unit.
        nonmember_weights: [m + 1], by size, for the other coalitions.
    """
    unit_count = count_units(table)
    low, high = unit_count // 2, unit_count - unit_count // 2
    grid = table.reshape(-1, 1 << low)
    # For the units of one half, only the size of a coalition's other half matters.
    halves = (
        (low, grid.T @ _build_size_indicator(high)),
        (high, grid @ _build_size_indicator(low)),
    )
    sums = []
    for half, totals in halves:
        sizes, members = (
            _compute_extended_sizes(half, unit_count - half),
            _build_membership_matrix(half),
        )
        member_totals, nonmember_totals = (
            np.einsum("ij,ij->i", totals, w[sizes]) for w in (member_weights, nonmember_weights)
        )
        sums.append(members @ (member_totals - nonmember_totals) + nonmember_totals.sum())
    return np.concatenate(sums)


def _compute_semivalue(table: Floats, weights: _Weights) -> Floats:
    unit_count = count_units(table)
    if unit_count <= _MAX_DENSE_UNITS:
        semivalues: Floats = _build_semivalue_matrix(unit_count, weights).dot(table)
        return semivalues
    member_weights, nonmember_weights = weights(unit_count)
    return compute_weighted_sums(table, member_weights, -nonmember_weights)


@cache
def _build_semivalue_matrix(unit_count: int, weights: _Weights) -> Floats:
    member_weights, nonmember_weights = weights(unit_count)
    sizes = compute_coalition_sizes(unit_count)
    return np.where(
        _build_membership_matrix(unit_count), member_weights[sizes], -nonmember_weights[sizes]
    )


@cache
def _build_membership_matrix(unit_count: int) -> Floats:
    """Return [m, 2**m]: 1 where the unit is in the coalition."""
    return (np.arange(1 << unit_count) >> np.arange(unit_count)[:, None] & 1).astype(np.float64)


@cache
def _build_size_indicator(unit_count: int) -> Floats:
    """Return [2**m, m + 1]: 1 where the coalition has that size."""
    return np.eye(unit_count + 1)[compute_coalition_sizes(unit_count)]


@cache
def _compute_extended_sizes(unit_count: int, other_count: int) -> NDArray[np.intp]:
    """Return [2**m, other_count + 1]: each coalition's size plus 0 to ``other_count``."""
    return compute_coalition_sizes(unit_count)[:, None] + np.arange(other_count + 1)


def _compute_interaction_index(
    values: ArrayLike, max_order: int, compute_share: Callable[[int, int], float]
) -> dict[Coalition, float]:
    """Sum over each coalition's supersets their dividends times ``compute_share(size, order)``."""
    require_count(max_order, "max_order", 1)
    dividends = mobius(values)
    unit_count = count_units(dividends)
    sizes = compute_coalition_sizes(unit_count)
    index = {}
    for order in range(1, min(max_order, unit_count) + 1):
        shares = np.array(
            [compute_share(n, order) if n >= order else 0.0 for n in range(unit_count + 1)]
        )
        # Reversing a table complements its coalitions, so subset sums become superset sums.
        sums = compute_subset_sums(dividends[::-1] * shares[sizes[::-1]], 1)[::-1]
        for coalition in combinations(range(unit_count), order):
            index[coalition] = float(sums[to_mask(coalition)])
    return index
