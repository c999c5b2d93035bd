"""Estimate by sampling the Shapley values of a game that is known only up to some order.

Distributing the known dividends is wrong: ten redundant units, each worth 2 alone, would get -7
each at order 2. A Shapley value is the mean, over positions in a permutation, of the unit's
marginal contribution at that position. The first positions are known exactly, and each round
samples every later position once for every unit.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, comb

import numpy as np
lazy from scipy.special import stdtrit

from pqeid.orders import create_content_rng
from pqeid.tables import Coalition, Floats

_MIN_SAMPLES = 6


@dataclass(frozen=True)
class ShapleyStep:
    """One marginal contribution: the ordered units in the prompt without and with ``unit``."""

    unit: int
    before: tuple[int, ...]
    after: tuple[int, ...]


def count_steps(unit_count: int, order: int, rounds: int) -> int:
    """Return how many steps :func:`draw_steps` yields."""
    return _count_rounds(unit_count, order, rounds) * unit_count * (unit_count - order)


def draw_steps(
    names: Sequence[str], order: int, rounds: int, *, shuffle: bool, seed: int
) -> Iterator[ShapleyStep]:
    """Yield the steps beyond ``order`` for every rotation of each round's random permutation."""
    sorted_indices, rng = create_content_rng(names, seed + 1)
    for _ in range(_count_rounds(len(names), order, rounds)):
        permutation = rng.permutation(sorted_indices).tolist()
        for start in range(len(permutation)):
            rotated = permutation[start:] + permutation[:start]
            # Presenting units in joining order would put the added unit last and bias its value.
            presentation = (
                rng.permutation(sorted_indices).tolist() if shuffle else range(len(names))
            )
            for position in range(order, len(permutation)):
                members, unit = set(rotated[: position + 1]), rotated[position]
                after = tuple(other for other in presentation if other in members)
                yield ShapleyStep(unit, tuple(other for other in after if other != unit), after)


def estimate_shapley(
    means: Mapping[Coalition, float], marginals: Sequence[Sequence[float]], alpha: float
) -> tuple[Floats, Floats]:
    """Return unbiased Shapley values [m] and approximate simultaneous radii [m].

    Args:
        means: the score of every coalition up to some order.
        marginals: for each unit, the change in score at each of its steps.
        alpha: the error level of the intervals.
    """
    samples = np.array(marginals)
    unit_count, sample_count = samples.shape
    order = max(map(len, means))
    exact_marginals = np.zeros((unit_count, order))
    for coalition, mean in means.items():
        for position, unit in enumerate(coalition):
            marginal = mean - means[coalition[:position] + coalition[position + 1 :]]
            subset_size = len(coalition) - 1
            exact_marginals[unit, subset_size] += marginal / comb(unit_count - 1, subset_size)
    sampled_share = 1 - order / unit_count
    values = exact_marginals.sum(axis=1) / unit_count + sampled_share * samples.mean(axis=1)
    # A small sample often misses a rare large marginal. Each variance is therefore at least the
    # mean over units, and at least the variance with the unit's exact marginals included.
    unit_variances = samples.var(axis=1, ddof=1)
    variances = np.maximum(
        unit_variances.clip(min=unit_variances.mean()),
        np.hstack([exact_marginals, samples]).var(1, ddof=1),
    )
    quantile = stdtrit(sample_count - 1, 1 - alpha / (2 * unit_count))
    return values, quantile * sampled_share * np.sqrt(variances / sample_count)


def _count_rounds(unit_count: int, order: int, rounds: int) -> int:
    """Return ``rounds``, increased if it gives too few samples to estimate a variance."""
    if not rounds or order >= unit_count:
        return 0
    return max(rounds, ceil(_MIN_SAMPLES / (unit_count - order)))
