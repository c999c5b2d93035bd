"""Token coverage: the noisy-OR game whose factors are the words of a response."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from knot.likelihoods import build_span_matrix
from knot.records import Floats, Mask
from knot.text.sentences import Span

# Below this fraction of a statement's largest Shapley value, the order of the units is noise.
_MIN_RELATIVE_VALUE = 0.04


@dataclass(frozen=True, eq=False)
class CoverageGame:
    """Predicts the loss of log-probability of each word. It is 0 if nothing is removed.

    A word loses `weight * prod over kept i of (1 - coverage[i])`, less that value for all units.

    Attributes:
        word_spans: the character offsets of each word in the response.
        weights: [words], the nats that a word loses if no unit covers it.
        coverage: [words, units], in [0, 1).
    """

    word_spans: Sequence[Span]
    weights: Floats
    coverage: Floats

    def predict_word_drops(self, removed: Mask) -> Floats:
        """Return [subsets, words] for `removed` [subsets, units]."""
        log_miss = np.log1p(-self.coverage.T)
        drops: Floats = -self.weights * np.exp(~removed @ log_miss) * np.expm1(removed @ log_miss)
        return drops

    def predict_drops(self, removed: Mask, spans: Sequence[Span]) -> Floats:
        """Return [subsets, len(spans)]: the drops of the words in each of `spans`, summed."""
        drops: Floats = self.predict_word_drops(removed) @ build_span_matrix(self.word_spans, spans)
        return drops

    def compute_shapley(self, spans: Sequence[Span]) -> Floats:
        """Return the exact Shapley values [len(spans), units], in nats.

        A unit's value is its coverage times the integral over q in [0, 1] of the product of
        `1 - q * coverage` over the other units, which Gauss-Legendre quadrature gives exactly.
        """
        degree = int((self.coverage > 0).sum(1).max(initial=0))
        nodes, node_weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
        integrals = np.zeros_like(self.coverage)
        for node, node_weight in zip((nodes + 1) / 2, node_weights / 2, strict=True):
            miss = 1 - node * self.coverage
            integrals += node_weight * miss.prod(1, keepdims=True) / miss
        values = self.weights[:, None] * self.coverage * integrals
        sums: Floats = build_span_matrix(self.word_spans, spans).T @ values
        return sums

    def prune_units(self, spans: Sequence[Span]) -> CoverageGame:
        """Return the game in which a unit of negligible value to one of `spans` has none."""
        values = self.compute_shapley(spans)
        is_relevant = values >= _MIN_RELATIVE_VALUE * values.max(1, keepdims=True, initial=0)
        is_kept = build_span_matrix(self.word_spans, spans) @ is_relevant > 0
        return replace(self, coverage=self.coverage * is_kept)
