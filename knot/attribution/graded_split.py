"""Divide the drop of a whole response among its segments, if the teacher gives only the total."""

import numpy as np

from knot.attribution.graded_process import compute_prior_relevance, sample_prior, shuffle_samples
from knot.records import Floats, Mask

# The weight of the common scale in each segment's scale: a fraction of the segment's predicted
# drops, plus a number of nats.
_SHRINKAGE, _PSEUDO_DROP = 0.1, 0.1
_ITERATIONS = 30
# The weight by which a drop that the prior does not explain is divided by length.
_LENGTH_WEIGHT = 0.3
# The standard deviation of the logarithm of a segment's weight.
_LOG_WEIGHT_DEVIATION = 0.6
# The standard deviation of a shift of a segment's share, relative to its share of the words.
_SHIFT_DEVIATION = 0.6
_SEED = 2**16


class DropSplitter:
    """Splits a total in proportion to the prior's drops, with one fitted scale for each segment.

    Args:
        totals: [observations], the measured drops of the response.
        prior_drops: [observations, segments], the estimator's drops.
        prior_shapley: [units], the estimator's Shapley values for the response.
        lengths: [segments], word counts, of which at least one is positive.
    """

    def __init__(
        self, totals: Floats, prior_drops: Floats, prior_shapley: Floats, lengths: Floats
    ) -> None:
        self._fractions = lengths / lengths.sum()
        self._relevance = compute_prior_relevance(prior_shapley)
        totals, sums = totals.clip(min=0), prior_drops.sum(0)
        common_scale = (totals.sum() + _PSEUDO_DROP) / (sums.sum() + _PSEUDO_DROP)
        pseudo_drops = _SHRINKAGE * sums + _PSEUDO_DROP
        self._scales = np.full(len(lengths), common_scale)
        # Expectation maximization for a Poisson likelihood keeps the scales positive.
        for _ in range(_ITERATIONS):
            ratios = totals / (prior_drops @ self._scales + 1e-9)
            assigned_drops = self._scales * (ratios @ prior_drops)
            self._scales = (assigned_drops + pseudo_drops * common_scale) / (sums + pseudo_drops)

    def _compute_weights(self, totals: Floats, prior_drops: Floats) -> Floats:
        scaled_drops = prior_drops * self._scales
        residuals = abs(totals - scaled_drops.sum(1, keepdims=True))
        weights: Floats = scaled_drops + (_LENGTH_WEIGHT * residuals + 1e-12) * self._fractions
        return weights

    def split_drops(self, totals: Floats, prior_drops: Floats) -> Floats:
        """Return [..., subsets, segments], whose rows sum to `totals` [..., subsets, 1]."""
        weights = self._compute_weights(totals, prior_drops)
        drops: Floats = totals * weights / weights.sum(-1, keepdims=True)
        return drops

    def split_samples(self, removed: Mask, totals: Floats, prior_drops: Floats) -> Floats:
        """Return [samples, subsets, segments]: random splits of `totals` [samples, subsets, 1]."""
        noise = shuffle_samples(sample_prior(removed, self._relevance, _SEED), len(self._scales))
        weights = self._compute_weights(totals, prior_drops) * np.exp(_LOG_WEIGHT_DEVIATION * noise)
        # Shifts that sum to 0 cover a drop that the prior missed, or one of the opposite sign.
        shifts = self._fractions * (noise[::-1] - noise[::-1] @ self._fractions[:, None])
        drops: Floats = totals * (
            weights / weights.sum(2, keepdims=True) + _SHIFT_DEVIATION * shifts
        )
        return drops
