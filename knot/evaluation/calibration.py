"""Derive subset predictions from unit scores, for methods that provide no game."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.isotonic import IsotonicRegression

from knot.attribution.protocol import Attribution
from knot.records import Floats, Mask, Record


def _compute_removed_sum(scores: Floats, removed: Mask) -> Floats:
    total: Floats = removed @ scores
    return total


def _compute_removed_share(scores: Floats, removed: Mask) -> Floats:
    positive = scores.clip(0) if (scores > 0).any() else np.ones(len(scores))
    return _compute_removed_sum(positive / positive.sum(), removed)


class ScoreCalibrator:
    """An isotonic regression from the pooled scores of the removed units to the sensitivity.

    Scores are pooled as a share of all positive scores or as a sum, whichever fits better.

    Args:
        dev_scores: labeled records, each with the method's unit scores.
    """

    def __init__(self, dev_scores: Sequence[tuple[Record, Floats]]) -> None:
        labels = np.concatenate([record.sensitivities for record, _ in dev_scores])
        candidates = []
        for pool in (_compute_removed_share, _compute_removed_sum):
            pooled = np.concatenate([pool(scores, r.removed) for r, scores in dev_scores]).round(9)
            model = IsotonicRegression().fit(pooled, labels)
            candidates.append((np.mean((model.predict(pooled) - labels) ** 2), pool, model))
        _, self._pool, model = min(candidates, key=lambda candidate: candidate[0])
        self._thresholds = model.X_thresholds_, model.y_thresholds_

    def add_game(self, attribution: Attribution) -> Attribution:
        """Return a copy of `attribution` whose game is derived from its scores."""

        def predict_sensitivity(removed: Mask) -> Floats:
            pooled = self._pool(attribution.scores, removed).round(9)
            values: Floats = np.interp(pooled, *self._thresholds) * removed.any(1)
            return values

        return replace(attribution, game=predict_sensitivity)
