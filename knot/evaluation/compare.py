"""Score attributions against labels: on all rows, on retained rows, by benchmark and by size."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import cast

import numpy as np

from knot.attribution.protocol import Attribution, Attributor
from knot.evaluation.metrics import (
    ROW_METRICS,
    compute_calibration_curve,
    compute_ndcg,
    compute_rank_agreement,
    compute_row_metrics,
)
from knot.evaluation.views import Indices, Statistic, build_view, create_mean_statistic
from knot.labeling.answer_change import compute_unit_hints
from knot.records import Floats, Record, Subset
from knot.results import Comparison, Metrics, SubsetView, View

NDCG_AT = (1, 3, 5)
_SIZE_BAND_LIMITS = {"1": 1, "2": 2, "3": 3, "4-5": 5, "6-8": 8, "9+": np.inf}
_QUESTION_METRICS = ("spearman_within", *(f"ndcg@{k}" for k in NDCG_AT))

# By method name, one attribution per record.
AttributionsByMethod = Mapping[str, Sequence[Attribution]]


def get_size_band(subset: Subset) -> str:
    """Return the name of the range that contains the number of units that `subset` removes."""
    return next(name for name, limit in _SIZE_BAND_LIMITS.items() if len(subset.removed) <= limit)


def run_attributors(
    records: Sequence[Record], attributors: Mapping[str, Attributor]
) -> AttributionsByMethod:
    """Run each of `attributors` on `records`, and precompute its games for the labeled rows."""
    masks = [record.removed for record in records]
    return {
        name: [
            result.tabulate_game(mask)
            for result, mask in zip(attributor.attribute_records(records), masks, strict=True)
        ]
        for name, attributor in attributors.items()
    }


@lru_cache(maxsize=2**15)
def _compute_ndcgs(scores: bytes, hints: bytes) -> list[float | None]:
    """Cached, because a question with the same rows recurs in several views."""
    return [compute_ndcg(np.frombuffer(scores), np.frombuffer(hints), k) for k in NDCG_AT]


def _evaluate_question(
    record: Record, attributions: Sequence[Attribution]
) -> list[tuple[Floats, Metrics]]:
    """Return each attribution's [2, rows] predictions and labels, and per-question metrics."""
    removed, labels = record.removed, record.sensitivities
    hints = compute_unit_hints(removed, labels).tobytes()
    results: list[tuple[Floats, Metrics]] = []
    for attribution in attributions:
        if attribution.has_failed:
            results.append((np.zeros((2, 0)), dict.fromkeys(_QUESTION_METRICS)))
            continue
        predicted = attribution.predict_sensitivity(removed)
        ndcgs = _compute_ndcgs(attribution.scores.tobytes(), hints)
        values = [compute_rank_agreement(predicted, labels), *ndcgs]
        metrics = dict(zip(_QUESTION_METRICS, values, strict=True))
        results.append((np.stack([predicted, labels]), metrics))
    return results


def _create_statistic(questions: Sequence[tuple[Floats, Metrics]]) -> Statistic:
    compute_means = create_mean_statistic([metrics for _, metrics in questions])

    def compute_metrics(indices: Indices) -> Metrics:
        predicted, labels = np.concatenate([questions[i][0] for i in indices], 1)
        if not len(labels):
            return dict.fromkeys(ROW_METRICS) | compute_means(indices)
        return compute_row_metrics(predicted, labels) | compute_means(indices)

    return compute_metrics


def _build_row_view(
    records: Sequence[Record],
    attributions: AttributionsByMethod,
    is_included: Callable[[Record, Subset], object],
    *,
    with_intervals: bool = False,
) -> View | None:
    """Return the view of the rows that satisfy `is_included`, or None if there are none."""
    questions, row_count = [], 0
    for record, *record_attributions in zip(records, *attributions.values(), strict=True):
        if subsets := [subset for subset in record.subsets or [] if is_included(record, subset)]:
            questions.append(
                _evaluate_question(record.replace(subsets=subsets), record_attributions)
            )
            row_count += len(subsets)
    if not questions:
        return None
    columns = zip(attributions, zip(*questions, strict=True), strict=True)
    statistics = {name: _create_statistic(column) for name, column in columns}
    view = build_view(statistics, len(questions), "mse" if with_intervals else None)
    return cast(View, {"rows": row_count, **view})


def build_subset_view(
    records: Sequence[Record], attributions: AttributionsByMethod, *, with_intervals: bool
) -> SubsetView:
    """Return the view of all labeled rows of `records`, with that of the retained rows inside."""
    view, retained = (
        _build_row_view(records, attributions, is_included, with_intervals=with_intervals)
        for is_included in (lambda _, __: True, lambda _, subset: subset.retained)
    )
    return cast(SubsetView, {**(view or {}), "retained": retained})


def compare_attributors(
    records: Sequence[Record], attributors: Mapping[str, Attributor], *, detailed: bool = False
) -> Comparison:
    """Compare `attributors` on the answer-change labels of `records`, which may be empty.

    Args:
        detailed: add intervals, views by removal size, and calibration curves.
    """
    if not records:
        return {"questions": 0, "rows": 0, "methods": {}, "retained": None, "benchmarks": {}}
    attributions = run_attributors(records, attributors)

    def build_group_views(
        get_group: Callable[[Record, Subset], str | None], groups: Sequence[str]
    ) -> dict[str, View]:
        def build_group_view(group: str) -> View | None:
            return _build_row_view(records, attributions, lambda *row: get_group(*row) == group)

        return {group: view for group in groups if (view := build_group_view(group))}

    benchmarks = sorted({record.dataset for record in records if record.dataset})
    comparison = cast(Comparison, build_subset_view(records, attributions, with_intervals=detailed))
    comparison["benchmarks"] = build_group_views(lambda record, _: record.dataset, benchmarks)
    if detailed:
        bands = list(_SIZE_BAND_LIMITS)
        comparison["sizes"] = build_group_views(lambda _, subset: get_size_band(subset), bands)
        labels = np.concatenate([record.sensitivities for record in records])
        masks = [record.removed for record in records]
        comparison["calibration"] = {}
        for name, results in attributions.items():
            predicted = list(map(Attribution.predict_sensitivity, results, masks, strict=True))
            curve = compute_calibration_curve(np.concatenate(predicted), labels)
            comparison["calibration"][name] = curve
    return comparison
