"""Regress measured drops of log-probability on removals, with the estimator as the prior."""

import numpy as np

from knot.attribution.graded_process import GaussianProcess, compute_prior_relevance
from knot.records import Floats, Mask

# In nats. It keeps the slope of the square root finite where a loss is 0.
_LOSS_OFFSET = 0.03
# The prior's scale is estimated as if both it and the teacher had this fraction of the prior's
# largest drop, plus this number of nats, in one more observation.
_PSEUDO_FRACTION, _PSEUDO_DROP = 0.1, 0.1
# The standard deviation before any observation, as a fraction of the prior's largest value.
_PRIOR_SCALE, _MIN_SCALE = 0.15, 0.02
# The limit on the entries of all covariance matrices. Beyond it, adjacent outputs share a kernel.
_MAX_COVARIANCE_ENTRIES = 2**23


class DropRegression:
    """Gaussian processes on the square root of each output's negative log-probability.

    The transform makes the variance of a drop grow with its size, and makes units that are
    additive in the transformed value partly redundant in nats, as passages usually are.

    Args:
        removed: [observations, units], distinct removals.
        drops: [observations, outputs], the measured drops.
        losses: [outputs], the negative log-probabilities with all units.
        prior_drops: [observations, outputs], the estimator's drops.
        prior_shapley: [outputs, units], the estimator's Shapley values.
    """

    def __init__(
        self,
        removed: Mask,
        drops: Floats,
        losses: Floats,
        prior_drops: Floats,
        prior_shapley: Floats,
    ) -> None:
        # A user's function may return unnormalized values, whose losses can be negative.
        self._losses = np.maximum(losses, -drops.min(0)) + _LOSS_OFFSET
        self._max_prior_drops = prior_drops.max(0)
        max_drops = prior_shapley.sum(1)
        pseudo_drops = _PSEUDO_FRACTION * max_drops + _PSEUDO_DROP
        self._factors = (abs(drops).sum(0) + pseudo_drops) / (prior_drops.sum(0) + pseudo_drops)
        values, means = self._encode_drops(drops), self._compute_means(prior_drops)
        scales = _PRIOR_SCALE * self._compute_means(max_drops) + _MIN_SCALE
        kernel_count = np.clip(_MAX_COVARIANCE_ENTRIES // len(removed) ** 2, 1, len(losses))
        self._processes = []
        for seed, outputs in enumerate(np.array_split(np.arange(len(losses)), kernel_count)):
            relevance = compute_prior_relevance(prior_shapley[outputs].sum(0))
            process = GaussianProcess(
                removed, values[:, outputs], means[:, outputs], relevance, scales[outputs], seed
            )
            self._processes.append((outputs, process))

    def _encode_drops(self, drops: Floats) -> Floats:
        values: Floats = np.sqrt(self._losses + drops) - np.sqrt(self._losses)
        return values

    def _decode_drops(self, values: Floats) -> Floats:
        roots = np.sqrt(self._losses)
        values = np.maximum(values, -roots)
        drops: Floats = values * (values + 2 * roots)
        return drops

    def _compute_means(self, prior_drops: Floats) -> Floats:
        """Scale and transform `prior_drops`. Beyond the observed range the factor is at most 1."""
        excess = np.maximum(prior_drops - self._max_prior_drops, 0)
        drops = self._factors * (prior_drops - excess) + np.minimum(self._factors, 1) * excess
        return self._encode_drops(drops)

    def _predict_values(self, removed: Mask, prior_drops: Floats) -> Floats:
        means = self._compute_means(prior_drops)
        return np.hstack([gp.predict_values(removed, means[:, i]) for i, gp in self._processes])

    def predict_drops(self, removed: Mask, prior_drops: Floats) -> Floats:
        """Return the posterior medians [subsets, outputs], given the estimator's `prior_drops`."""
        return self._decode_drops(self._predict_values(removed, prior_drops))

    def sample_drops(self, removed: Mask, prior_drops: Floats) -> Floats:
        """Return posterior samples [samples, subsets, outputs], which are the same on each call."""
        errors = np.concatenate([gp.sample_errors(removed) for _, gp in self._processes], axis=2)
        return self._decode_drops(self._predict_values(removed, prior_drops) + errors)
