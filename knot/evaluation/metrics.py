"""Error, correlation and ranking metrics. An undefined value is None."""

from collections.abc import Iterable
from itertools import combinations

import numpy as np
from scipy.stats import rankdata
lazy from sklearn.metrics import average_precision_score, ndcg_score, roc_auc_score

import pqeid
from knot.records import Floats
from knot.results import Metrics

ROW_METRICS = ("mse", "mae", "rmse", "ece", "pearson", "spearman")
REVIEWED_SHARE = 0.1
_BIN_COUNT = 10
# Values are rounded before ranking, so that sums taken in different orders still tie.
SCORE_DECIMALS, _RISK_DECIMALS = 9, 12


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None."""
    defined = [value for value in values if value is not None]
    return float(sum(defined) / len(defined)) if defined else None


def _is_constant(values: Floats) -> bool:
    return len(values) < 2 or bool(np.ptp(values) == 0)


def compute_pearson(first: Floats, second: Floats) -> float | None:
    if _is_constant(first) or _is_constant(second):
        return None
    return float(np.corrcoef(first, second)[0, 1])


def compute_spearman(first: Floats, second: Floats) -> float | None:
    return compute_pearson(*rankdata(np.stack([first, second]).round(SCORE_DECIMALS), axis=1))


def compute_rank_agreement(scores: Floats, targets: Floats) -> float | None:
    """Return Spearman within one question: None for constant `targets`, 0 for constant `scores`."""
    if _is_constant(targets.round(SCORE_DECIMALS)):
        return None
    return compute_spearman(scores, targets) or 0.0


def compute_row_metrics(predicted: Floats, labels: Floats) -> Metrics:
    """Return the `ROW_METRICS` of `predicted` sensitivities against `labels`."""
    mse = float(np.mean((predicted - labels) ** 2))
    return {
        "mse": mse,
        "mae": float(np.mean(np.abs(predicted - labels))),
        "rmse": mse**0.5,
        "ece": compute_calibration_error(predicted, labels),
        "pearson": compute_pearson(predicted, labels),
        "spearman": compute_spearman(predicted, labels),
    }


def compute_calibration_curve(predicted: Floats, labels: Floats) -> list[list[float]]:
    """Return [mean prediction, mean label, row count] for each non-empty equal-width bin."""
    bins = (predicted * _BIN_COUNT).astype(int).clip(0, _BIN_COUNT - 1)
    sums = zip(*(np.bincount(bins, values) for values in (predicted, labels, None)), strict=True)
    return [[float(prediction / n), float(label / n), int(n)] for prediction, label, n in sums if n]


def compute_calibration_error(predicted: Floats, labels: Floats) -> float:
    curve = compute_calibration_curve(predicted, labels)
    return sum(count * abs(prediction - label) for prediction, label, count in curve) / len(labels)


def compute_ndcg(scores: Floats, gains: Floats, k: int) -> float | None:
    """Return NDCG@k with non-negative linear `gains`, which are averaged over tied `scores`."""
    if _is_constant(gains):
        return None
    return float(ndcg_score(gains[None], scores.round(SCORE_DECIMALS)[None], k=k))


def compute_pair_dividends(table: Floats) -> Floats:
    """Return the dividend of each pair of units in the game `table` [2^units]."""
    unit_count = len(table).bit_length() - 1
    return pqeid.mobius(table)[[1 << i | 1 << j for i, j in combinations(range(unit_count), 2)]]


def _count_above_thresholds(risks: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """Return cumulative question and error counts by descending distinct risk, starting at 0."""
    groups = np.unique(-risks.round(_RISK_DECIMALS), return_inverse=True)[1] + 1
    return np.bincount(groups).cumsum(dtype=float), np.bincount(groups, errors).cumsum()


def compute_top_risk_error(risks: Floats, errors: Floats, share: float) -> float:
    """Return the error rate of the riskiest `share` of questions, averaged over tie orders."""
    reviewed_count = max(1, round(share * len(risks)))
    return float(
        np.interp(reviewed_count, *_count_above_thresholds(risks, errors)) / reviewed_count
    )


def _compute_curve_areas(risks: Floats, errors: Floats, is_resample: bool) -> tuple[float, float]:
    """Return AUROC and average precision."""
    if not is_resample:
        risks = risks.round(_RISK_DECIMALS)
        return float(roc_auc_score(errors, risks)), float(average_precision_score(errors, risks))
    # The same values without scikit-learn's input validation, which takes 25 times as long as the
    # computation. A bootstrap of the live checks makes about 100,000 of these calls.
    flagged, true_positives = _count_above_thresholds(risks, errors)
    recall, false_positives = true_positives / true_positives[-1], flagged - true_positives
    auroc = np.trapezoid(recall, false_positives / false_positives[-1])
    return float(auroc), float(np.diff(recall) @ (true_positives[1:] / flagged[1:]))


def compute_screening_metrics(
    risks: Floats, errors: Floats, *, is_resample: bool = False
) -> Metrics:
    """Measure how well `risks` rank the wrong answers first. It needs both kinds of answer.

    Args:
        risks: [questions].
        errors: [questions], 1 for a wrong answer and 0 for a correct one.
        is_resample: use the faster computation for bootstrap resamples.
    """
    metrics: Metrics = dict.fromkeys(["auroc", "auprc", "error", "error@10%", "lift"])
    error_rate = metrics["error"] = float(errors.mean()) if len(errors) else None
    if error_rate is None or error_rate in (0, 1):
        return metrics
    auroc, auprc = _compute_curve_areas(risks, errors, is_resample)
    top_error = compute_top_risk_error(risks, errors, REVIEWED_SHARE)
    lift = top_error / error_rate
    return metrics | {"auroc": auroc, "auprc": auprc, "error@10%": top_error, "lift": lift}
