"""Gaussian process regression on removal masks, with one relevance parameter for each unit.

The kernel is `exp(-sum of relevance[i] over the units i on which two masks differ)`. It has
interactions of every order, and their variance is largest among the most relevant units.
"""

from functools import cached_property

import numpy as np
lazy from scipy.linalg import cho_factor, cho_solve
lazy from scipy.special import softmax

from knot.records import Floats, Mask

SAMPLE_COUNT = 200
# The sum of the prior relevances, and the fraction of it that is uniform over the units.
_TOTAL_RELEVANCE, _UNIFORM_FRACTION = 2.5, 0.1
# The other fraction follows this power of the prior's shares, which are overconfident. Below the
# minimum share it is linear, so that hundreds of minor units do not outweigh the major ones.
_SHARE_EXPONENT, _MIN_SHARE = 0.7, 0.02
# The prior variance of each log relevance.
_LOG_RELEVANCE_VARIANCE = 0.6
# The relevance of an important unit that the prior missed, and the prior odds that one exists.
_OUTLIER_RELEVANCE, _OUTLIER_ODDS = 1.0, 0.3
# These variances are relative to that of the kernel.
_OFFSET_VARIANCE, _NOISE_VARIANCE, _OUTLIER_VARIANCE = 9.0, 0.01, 10.0
# The prior variance of the mean function's slope, whose prior mean is 1.
_SLOPE_VARIANCE = 0.1
_ITERATIONS = 4
_MAX_RELEVANCE_ROWS = 256
_FEATURE_COUNT = 128
# The number of observations that the prior of an output's scale is worth.
_SCALE_DEGREES = 2
# Errors are multiplied by `_ERROR_BASE + _ERROR_GROWTH * removed fraction ** 3`, because a model's
# log-probabilities are less regular when few units are left.
_ERROR_BASE, _ERROR_GROWTH = 1.05, 1.8


def compute_prior_relevance(shapley: Floats) -> Floats:
    """Return the kernel's relevances [units] from the prior's non-negative `shapley` [units]."""
    weights = (shapley + 1e-12) / (shapley + 1e-12).sum()
    weights *= np.maximum(weights, _MIN_SHARE) ** (_SHARE_EXPONENT - 1)
    shares: Floats = weights / weights.sum()
    return _TOTAL_RELEVANCE * ((1 - _UNIFORM_FRACTION) * shares + _UNIFORM_FRACTION / len(shares))


def compute_kernel(first: Mask, second: Mask, relevance: Floats) -> Floats:
    """Return the correlations [len(first), len(second)] of two sets of removals."""
    kernel: Floats = np.where(first, relevance, -relevance) @ second.T
    kernel -= (first @ relevance)[:, None]
    return np.exp(kernel, out=kernel)


def sample_prior(removed: Mask, relevance: Floats, seed: int) -> Floats:
    """Return [subsets, samples] of the prior, from random Fourier features.

    A `seed` identifies the sampled functions, so they can be evaluated on any rows in any order.
    """
    rng = np.random.default_rng(seed)
    frequencies = (
        rng.normal(size=(len(relevance), _FEATURE_COUNT)) * np.sqrt(2 * relevance)[:, None]
    )
    angles = removed @ frequencies + rng.uniform(0, 2 * np.pi, _FEATURE_COUNT)
    weights = rng.normal(size=(_FEATURE_COUNT, SAMPLE_COUNT)) * np.sqrt(2 / _FEATURE_COUNT)
    samples: Floats = np.cos(angles) @ weights
    return samples


def shuffle_samples(samples: Floats, output_count: int) -> Floats:
    """Return [samples, subsets, outputs]: `samples` [subsets, samples] in one order per output."""
    indices = np.tile(np.arange(SAMPLE_COUNT)[:, None], output_count)
    return samples[:, np.random.default_rng(0).permuted(indices, axis=0)].swapaxes(0, 1)


class GaussianProcess:
    """The posterior of several outputs that share a kernel. Each has its own slope and variance.

    Args:
        removed: [observations, units], distinct removals.
        values: [observations, outputs].
        means: [observations, outputs], the mean function before it is multiplied by its slope.
        relevance: [units], the prior's relevances, which are refitted to `values`.
        prior_scales: [outputs], the positive standard deviations if there are no observations.
        seed: the seed of `sample_errors`.
    """

    def __init__(
        self,
        removed: Mask,
        values: Floats,
        means: Floats,
        relevance: Floats,
        prior_scales: Floats,
        seed: int,
    ) -> None:
        self._prior_scales, self._seed = prior_scales, seed
        rows = slice(_MAX_RELEVANCE_ROWS)
        self._fit_relevance(removed[rows], values[rows], means[rows], relevance)
        self._fit_weights(removed, values, means)

    def _compute_covariance(self, removed: Mask) -> Floats:
        covariance = compute_kernel(removed, self._removed, self.relevance)
        covariance += _OFFSET_VARIANCE
        return covariance

    def _apply_precision(self, values: Floats) -> Floats:
        solution: Floats = cho_solve(self._factor, values, check_finite=False)
        return solution

    def _fit_weights(self, removed: Mask, values: Floats, means: Floats) -> None:
        """Fit the slopes, weights and scales for the current `relevance`."""
        self._removed = removed
        covariance = self._compute_covariance(removed)
        # The empty removal has no noise, since its error would be added to every small removal.
        self._noise_variances = _NOISE_VARIANCE * removed.any(1)
        covariance.flat[:: len(removed) + 1] += self._noise_variances
        self._factor = cho_factor(covariance.T, overwrite_a=True, check_finite=False)
        whitened = self._apply_precision(means)
        penalty = ((values**2).mean(0) + self._prior_scales**2) / _SLOPE_VARIANCE
        self._slopes = ((whitened * values).sum(0) + penalty) / (
            (whitened * means).sum(0) + penalty
        )
        residuals = values - self._slopes * means
        self._weights = self._apply_precision(residuals)
        self._degrees = len(removed) - 1 + _SCALE_DEGREES
        squares = (residuals * self._weights).sum(0) + _SCALE_DEGREES * self._prior_scales**2
        self._scales = np.sqrt(squares / self._degrees)

    def _fit_relevance(self, removed: Mask, values: Floats, means: Floats, prior: Floats) -> None:
        """Set `relevance` by damped fixed-point steps toward its posterior mode."""
        self.relevance, log_ratios = prior, np.zeros_like(prior)
        for _ in range(_ITERATIONS):
            self._fit_weights(removed, values, means)
            precision = self._apply_precision(np.eye(len(removed)))
            weights = self._weights / self._scales
            gradient = self._compute_gradient(precision, weights)
            log_ratios += np.clip(_LOG_RELEVANCE_VARIANCE * gradient - log_ratios, -1, 1) / 2
            outlier_probabilities = self._detect_outliers(precision, weights)
            prior = np.maximum(prior, _OUTLIER_RELEVANCE * outlier_probabilities)
            self.relevance = prior * np.exp(log_ratios)

    def _compute_gradient(self, precision: Floats, weights: Floats) -> Floats:
        """Return the gradient in log relevance of the mean log marginal likelihood of an output."""
        removed = self._removed
        products = weights @ weights.T / weights.shape[1] - precision
        products *= compute_kernel(removed, removed, self.relevance)
        gradient: Floats = -self.relevance * ((products @ ~removed) * removed).sum(0)
        return gradient

    def _detect_outliers(self, precision: Floats, weights: Floats) -> Floats:
        """Return the probability [units] that a unit has a large effect that the kernel lacks.

        Gradient steps cannot find such a unit among hundreds, as its relevance starts near 0. The
        Bayes factor of one more linear term, with the scale integrated out, has a closed form.
        """
        removed = self._removed
        information = 1 + _OUTLIER_VARIANCE * ((precision @ removed) * removed).sum(0)
        explained = _OUTLIER_VARIANCE * (weights.T @ removed) ** 2 / information / self._degrees
        log_factors = -self._degrees * np.log1p(-explained.clip(max=1 - 1e-9)) - np.log(information)
        log_odds = log_factors / 2 + np.log(_OUTLIER_ODDS / removed.shape[1])
        # Column 0 is the hypothesis that there is no such unit. The mean over the outputs bounds
        # the sum of the relevances; a large sum would make all removals uncorrelated.
        probabilities: Floats = softmax(np.pad(log_odds, [(0, 0), (1, 0)]), axis=1)[:, 1:].mean(0)
        return probabilities

    def predict_values(self, removed: Mask, means: Floats) -> Floats:
        """Return the posterior mean [subsets, outputs], given the mean function at `removed`."""
        values: Floats = self._slopes * means + self._compute_covariance(removed) @ self._weights
        return values

    @cached_property
    def _sample_weights(self) -> Floats:
        noise = np.random.default_rng([self._seed, 1]).normal(
            size=(len(self._removed), SAMPLE_COUNT)
        )
        samples = sample_prior(self._removed, self.relevance, self._seed)
        return self._apply_precision(samples + np.sqrt(self._noise_variances)[:, None] * noise)

    def sample_errors(self, removed: Mask) -> Floats:
        """Return [samples, subsets, outputs]: posterior samples minus the posterior mean."""
        errors = sample_prior(removed, self.relevance, self._seed)
        errors -= self._compute_covariance(removed) @ self._sample_weights
        # The scale is estimated, so the errors have Student's t distribution.
        squares = np.random.default_rng([self._seed, 2]).chisquare(self._degrees, SAMPLE_COUNT)
        errors *= np.sqrt(self._degrees / squares)
        errors *= _ERROR_BASE + _ERROR_GROWTH * removed.mean(1, keepdims=True) ** 3
        return shuffle_samples(errors, len(self._scales)) * self._scales
