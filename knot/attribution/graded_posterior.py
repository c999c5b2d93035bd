"""Correct the estimator's coverage game with a teacher's measured log-probabilities."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
lazy from scipy.sparse import csr_array

from knot.attribution.coverage_game import CoverageGame
from knot.attribution.graded_process import SAMPLE_COUNT
from knot.attribution.graded_regression import DropRegression
from knot.attribution.graded_shapley import (
    build_exact_operator,
    build_sampled_operator,
    fit_marginal_slopes,
)
from knot.attribution.graded_split import DropSplitter
from knot.attribution.shapley import EXACT_UNITS
from knot.errors import KnotError
from knot.likelihoods import Likelihoods, build_span_matrix
from knot.records import Floats, Mask, build_removal_mask
from knot.text.sentences import Span

DEFAULT_LEVEL = 0.9
# The limit on the entries of a temporary array, which sets the number of removals in a batch.
_MAX_BATCH_ENTRIES = 2**21


def _compute_intervals(estimates: Floats, samples: Floats, level: float) -> Floats:
    """Return [..., 2]: the central quantiles of `samples`, extended to include `estimates`."""
    if not 0 < level < 1:
        raise KnotError(f"level must be between 0 and 1; got {level!r}")
    lower, upper = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return np.stack([np.minimum(lower, estimates), np.maximum(upper, estimates)], axis=-1)


def _build_segments(
    word_spans: Sequence[Span], spans: Sequence[Span], likelihoods: Likelihoods
) -> tuple[Floats, Floats, Floats]:
    """Group the words and tokens that belong to the same `spans` into segments.

    Returns:
        Indicator matrices: [segments, spans + 1], [words, segments] and [tokens, segments]. A word
        that the teacher did not score, such as one in the model's reasoning, is in no segment.
    """
    token_spans = likelihoods.spans
    start, end = np.min(token_spans), np.max(token_spans)
    if len(token_spans) == 1:
        token_spans = [(start, len(likelihoods.response[:end].rstrip()))]
    matrix = build_span_matrix([*word_spans, *token_spans], spans)
    memberships, indices = np.unique(
        np.c_[matrix, np.ones(len(matrix))], axis=0, return_inverse=True
    )
    word_matrix, token_matrix = np.split(np.eye(len(memberships))[indices], [len(word_spans)])
    return memberships, word_matrix * build_span_matrix(word_spans, [(start, end)]), token_matrix


class GradedPosterior:
    """The drops of log-probability and the Shapley values, in nats, given measured removals.

    Results have one entry for each of `spans`, and a last one for the whole response. A token or
    word belongs to the spans that have its last character, and always to the whole response.

    Internally the response is partitioned into segments: the sets of tokens and words that belong
    to the same spans. Overlapping spans are sums of segments, so their results are consistent.

    Args:
        game: The estimator's prediction, which is the prior.
        spans: The character offsets of the statements. They may overlap or leave gaps.
        likelihoods: The measurements, by token or for the whole response, at any removals.
    """

    def __init__(self, game: CoverageGame, spans: Sequence[Span], likelihoods: Likelihoods) -> None:
        self._game, self._unit_count = game, int(game.coverage.shape[1])
        removed = build_removal_mask(likelihoods.removed, self._unit_count)
        rows = np.sort(np.unique(np.packbits(removed, axis=1), axis=0, return_index=True)[1])
        self._removed = removed[rows]
        self._indices = {bytes(row): i for i, row in enumerate(self._removed)}
        self._memberships, self._word_matrix, token_matrix = _build_segments(
            game.word_spans, spans, likelihoods
        )
        has_tokens = len(likelihoods.spans) > 1
        log_probs = np.array(likelihoods.log_probs)[rows]
        if has_tokens:
            log_probs = log_probs @ token_matrix
        self._losses = -log_probs[self._indices[bytes(self._unit_count)]]
        self._drops = -self._losses - log_probs
        self._prior_shapley = self._word_matrix.T @ game.compute_shapley(game.word_spans)
        self._splitter = None
        if not has_tokens:
            prior_drops, shapley = self._predict_prior(self._removed), self._prior_shapley.sum(0)
            lengths = (self._word_matrix if self._word_matrix.any() else token_matrix).sum(0)
            self._splitter = DropSplitter(self._drops[:, 0], prior_drops, shapley, lengths)

    def _split_rows(self, row_count: int, sample_count: int = 1) -> Iterator[slice]:
        width = max(len(self._word_matrix), len(self._removed), self._unit_count)
        width = max(width, sample_count * max(self._memberships.shape))
        size = max(_MAX_BATCH_ENTRIES // width, 1)
        return (slice(start, start + size) for start in range(0, max(row_count, 1), size))

    def _predict_prior(self, removed: Mask) -> Floats:
        """Return the estimator's drops [subsets, segments]."""
        batches = (removed[rows] for rows in self._split_rows(len(removed)))
        return np.vstack([self._game.predict_word_drops(b) @ self._word_matrix for b in batches])

    def _merge_segments(self, values: Floats) -> Floats:
        """Sum `values` [rows, segments] to the columns that the teacher measured."""
        return values.sum(1, keepdims=True) if self._splitter else values

    @cached_property
    def _regression(self) -> DropRegression:
        prior_drops = self._merge_segments(self._predict_prior(self._removed))
        shapley = self._merge_segments(self._prior_shapley.T).T
        return DropRegression(self._removed, self._drops, self._losses, prior_drops, shapley)

    def _evaluate_batch(self, removed: Mask, sample_count: int = 1) -> Floats:
        """Return [sample_count, subsets, segments]: the estimate for a count of 1, else samples."""
        prior_drops = self._predict_prior(removed)
        indices = np.array([self._indices.get(bytes(row), -1) for row in removed], dtype=int)
        drops = np.tile(self._drops[indices], (sample_count, 1, 1))
        if (is_new := indices < 0).any():
            regression = self._regression
            evaluate = regression.predict_drops if sample_count == 1 else regression.sample_drops
            drops[:, is_new] = evaluate(removed[is_new], self._merge_segments(prior_drops[is_new]))
        if not self._splitter:
            return drops
        if sample_count == 1:
            return self._splitter.split_drops(drops, prior_drops)
        return self._splitter.split_samples(removed, drops, prior_drops)

    def _predict_segments(self, removed: Mask) -> Floats:
        batches = (removed[rows] for rows in self._split_rows(len(removed)))
        return np.vstack([self._evaluate_batch(batch)[0] for batch in batches])

    def _sample_batch(self, removed: Mask) -> tuple[Floats, Floats]:
        """Return the estimates [subsets, spans + 1] and samples [samples, subsets, spans + 1]."""
        samples = self._evaluate_batch(removed, SAMPLE_COUNT) @ self._memberships
        return self.predict_drops(removed), samples

    def predict_drops(self, removed: Mask) -> Floats:
        """Return [subsets, spans + 1]: the measured drops where they exist, and else estimates.

        Args:
            removed: [subsets, units], True for a removed unit.
        """
        drops: Floats = self._predict_segments(removed) @ self._memberships
        return drops

    def predict_drop_intervals(self, removed: Mask, level: float = DEFAULT_LEVEL) -> Floats:
        """Return [subsets, spans + 1, 2]: the lower and upper bounds of each drop.

        Args:
            removed: [subsets, units], True for a removed unit.
            level: The posterior probability of each interval.
        """
        batches = (removed[rows] for rows in self._split_rows(len(removed), SAMPLE_COUNT))
        return np.vstack([_compute_intervals(*self._sample_batch(b), level) for b in batches])

    @property
    def _enumerates_subsets(self) -> bool:
        return self._unit_count <= EXACT_UNITS or len(self._removed) == 1 << self._unit_count

    def _build_operator(self) -> tuple[Mask, csr_array]:
        build = build_exact_operator if self._enumerates_subsets else build_sampled_operator
        return build(self._unit_count)

    @cached_property
    def shapley(self) -> Floats:
        """[spans + 1, units]: the Shapley values of `predict_drops`; sampled if units are many."""
        removed, operator = self._build_operator()
        drops = self._predict_segments(removed)
        values: Floats = operator.T @ drops
        if not self._enumerates_subsets:
            # The prior is a control variate, since its exact values give its sampling error.
            prior_drops = self._predict_prior(removed)
            slopes = fit_marginal_slopes(drops, prior_drops, self._unit_count)
            values -= slopes * (operator.T @ prior_drops - self._prior_shapley.T)
        span_values: Floats = (values @ self._memberships).T
        return span_values

    def compute_shapley_intervals(self, level: float = DEFAULT_LEVEL) -> Floats:
        """Return [spans + 1, units, 2]: the lower and upper bounds of each Shapley value.

        Args:
            level: The posterior probability of each interval.
        """
        removed, operator = self._build_operator()
        errors = np.zeros((self._unit_count, SAMPLE_COUNT * len(self.shapley)))
        for rows in self._split_rows(len(removed), SAMPLE_COUNT):
            estimates, samples = self._sample_batch(removed[rows])
            differences = (samples - estimates).swapaxes(0, 1).reshape(len(estimates), -1)
            errors += operator[rows].T @ differences
        offsets = errors.reshape(self._unit_count, SAMPLE_COUNT, -1).transpose(1, 2, 0)
        return _compute_intervals(self.shapley, self.shapley + offsets, level)
