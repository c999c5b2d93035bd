"""LDS, top-k drop, Shapley agreement and pair dividend recovery, for one record.

Each metric is a ratio of sums, so records combine by addition. A denominator of 0 means that the
metric is undefined.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

import pqeid
from knot.evaluation.drop_table import DropEstimate, DropTable
from knot.evaluation.metrics import SCORE_DECIMALS, compute_pair_dividends
from knot.records import Floats
from knot.results import DIVIDEND_MARGIN

DROP_AT = (1, 3, 5)
# The first of each is the primary metric.
TARGET_METRICS = ("lds", *(f"drop@{k}" for k in DROP_AT), "top-1", "shapley_spearman", "calls")
PAIR_METRICS = ("pearson", "sign_precision", "sign_recall", "positive_recall", "negative_recall")

# By metric name: [2, targets], the numerators and the denominators.
Ratios = dict[str, Floats]


def _standardize_columns(values: Floats) -> Floats:
    """Center each column and scale it to norm 1. A constant column becomes 0."""
    centered = values - values.mean(0)
    norms = np.linalg.norm(centered, axis=0)
    standardized: Floats = centered / np.where(norms > 10.0**-SCORE_DECIMALS, norms, np.inf)
    return standardized


def _correlate_columns(predicted: Floats, expected: Floats) -> Floats:
    """Return Pearson's r: undefined for constant `expected`, 0 for constant `predicted`."""
    predicted, expected = _standardize_columns(predicted), _standardize_columns(expected)
    return np.array([(predicted * expected).sum(0), expected.any(0)])


def _rank_columns(values: Floats) -> Floats:
    """Values that are equal at float32 precision tie, as sums in different orders should."""
    ranks: Floats = rankdata(values.astype(np.float32), axis=0).astype(np.float64)
    return ranks


def _select_maxima(values: Floats) -> Floats:
    """Return weights that divide 1 equally among the maxima of each column."""
    is_maximum = values == values.max(0)
    weights: Floats = is_maximum / is_maximum.sum(0)
    return weights


def _compute_signs(dividends: Floats) -> Floats:
    return np.where(np.abs(dividends) > DIVIDEND_MARGIN, np.sign(dividends), 0.0)


class DropScorer:
    """Scores estimates against one table.

    Args:
        table: the labels.
        k_values: the sizes for top-k drop. `table` must have every removal of each size.
        use_shapley: whether to compare with the Shapley values. `table` must then be full.
    """

    def __init__(self, table: DropTable, k_values: Sequence[int], *, use_shapley: bool) -> None:
        self._table, self._k_values = table, k_values
        self._sizes = table.removed.sum(1)
        self._is_nonempty = self._sizes < table.unit_count
        self._drop_ranks = _rank_columns(table.drops[self._is_nonempty].round(SCORE_DECIMALS))
        self._shapley_ranks = None
        if use_shapley:
            shapley = np.array([pqeid.shapley(drops) for drops in table.drops.T]).T
            self._shapley_ranks = _rank_columns(shapley.round(SCORE_DECIMALS))

    def score_targets(self, estimate: DropEstimate) -> Ratios:
        """Return the metrics of each target. Tied scores are averaged over their orders."""
        predicted_ranks = _rank_columns(estimate.drops[self._is_nonempty])
        ratios = {"lds": _correlate_columns(predicted_ranks, self._drop_ranks)}
        score_ranks = _rank_columns(estimate.scores.T)
        for k in self._k_values:
            ratios[f"drop@{k}"] = self._compute_top_drop(score_ranks, k)
        if (shapley_ranks := self._shapley_ranks) is not None:
            spearman = _correlate_columns(score_ranks, shapley_ranks)
            hits = (_select_maxima(score_ranks) * (shapley_ranks == shapley_ranks.max(0))).sum(0)
            ratios["top-1"] = np.array([hits * spearman[1], spearman[1]])
            ratios["shapley_spearman"] = spearman
        return ratios

    def _compute_top_drop(self, score_ranks: Floats, k: int) -> Floats:
        """Undefined for `k` units or fewer, where every method removes the same units."""
        if k >= self._table.unit_count:
            return np.zeros((2, score_ranks.shape[1]))
        is_size_k = self._sizes == k
        drops = self._table.drops[is_size_k]
        weights = _select_maxima(self._table.removed[is_size_k] @ score_ranks)
        return np.array([(weights * drops).sum(0), drops.max(0)])


def score_pair_dividends(predicted_drops: Floats, true_drops: Floats) -> Ratios:
    """Compare the pair dividends of two full tables [2^units] of the game over removed units."""
    predicted, expected = map(compute_pair_dividends, (predicted_drops, true_drops))
    signs, true_signs = _compute_signs(predicted), _compute_signs(expected)
    is_correct = signs * true_signs > 0
    denominators = {
        "sign_precision": signs != 0,
        "sign_recall": true_signs != 0,
        "positive_recall": true_signs > 0,
        "negative_recall": true_signs < 0,
    }
    return {"pearson": _correlate_columns(predicted[:, None], expected[:, None])} | {
        key: np.array([[is_correct[is_counted].sum()], [is_counted.sum()]], dtype=float)
        for key, is_counted in denominators.items()
    }
