"""Shapley values of a game over removed units. Two copies of a required fact each get half."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import pqeid
from knot.attribution.protocol import Game
from knot.records import Floats, Mask

EXACT_UNITS = 11
_PERMUTATION_COUNT = 64


def enumerate_subsets(unit_count: int) -> Mask:
    """Return all subsets as a [2^unit_count, unit_count] mask, in the order of a `pqeid` table."""
    return (np.arange(2**unit_count)[:, None] >> np.arange(unit_count) & 1).astype(bool)


def compute_shapley(game: Game, unit_count: int, exact_units: int = EXACT_UNITS) -> Floats:
    """Return the Shapley values: exact up to `exact_units` units, else from seeded permutations."""
    if unit_count <= exact_units:
        return pqeid.shapley(game(enumerate_subsets(unit_count)))
    identity = np.tile(np.arange(unit_count), (_PERMUTATION_COUNT, 1))
    positions = np.random.default_rng(0).permuted(identity, axis=1)
    # Adding the reverse of each permutation makes the split of pairwise interactions exact.
    return average_marginal_contributions(game, np.vstack([positions, unit_count - 1 - positions]))


def average_marginal_contributions(game: Game, positions: NDArray[np.int_]) -> Floats:
    """Return each unit's mean marginal contribution to `game`.

    Args:
        positions: [permutations, units], each unit's position in each removal order.
    """
    unit_count = positions.shape[1]
    removed = positions[:, None] < np.arange(unit_count + 1)[:, None]
    gains = np.diff(game(removed.reshape(-1, unit_count)).reshape(len(positions), -1))
    return np.take_along_axis(gains, positions, 1).mean(0)


def expand_mask(removed: Mask, columns: Sequence[int], unit_count: int) -> Mask:
    """Expand a mask over the units `columns` to `unit_count` units. The other units are kept."""
    expanded = np.zeros((len(removed), unit_count), dtype=bool)
    expanded[:, columns] = removed
    return expanded


def average_duplicate_scores(scores: Floats, texts: Sequence[str]) -> Floats:
    """Give units with identical `texts` the mean of their `scores`."""
    group_indices = {text: i for i, text in enumerate(dict.fromkeys(texts))}
    groups = np.array([group_indices[text] for text in texts], dtype=int)
    means: Floats = np.bincount(groups, scores) / np.bincount(groups)
    return means.take(groups)
