"""Risk screening (C.4): how well sorting questions by risk ranks the wrong answers first."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np

from knot.evaluation.metrics import compute_mean, compute_screening_metrics, compute_top_risk_error
from knot.evaluation.views import Indices, build_view
from knot.records import Floats, Record
from knot.results import Metrics, ScreeningView

SHARES = [share / 20 for share in range(1, 21)]


def build_screening_view(
    records: Sequence[Record], risks: Mapping[str, Sequence[float | None]]
) -> ScreeningView:
    """Compare methods by how well their risks identify wrong answers.

    Args:
        records: each has `correct` set.
        risks: by method name, one per record. None excludes the record for that method.
    """
    errors = np.array([not record.correct for record in records], dtype=float)
    benchmarks = np.unique([record.dataset or "" for record in records], return_inverse=True)[1]
    arrays = {name: np.array(values, dtype=float) for name, values in risks.items()}

    def compute_metrics(values: Floats, indices: Indices, *, is_resample: bool = False) -> Metrics:
        def compute_pooled(group: Indices) -> Metrics:
            return compute_screening_metrics(values[group], errors[group], is_resample=is_resample)

        indices = indices[~np.isnan(values[indices])]
        metrics = compute_pooled(indices)
        if benchmarks.any():  # Pooled metrics reward knowing which benchmarks are hard.
            groups = (indices[benchmarks[indices] == i] for i in range(benchmarks.max() + 1))
            metrics["auroc_within"] = compute_mean(compute_pooled(g)["auroc"] for g in groups)
        return metrics

    curves = {
        name: [compute_top_risk_error(values[defined], errors[defined], share) for share in SHARES]
        for name, values in arrays.items()
        if (defined := ~np.isnan(values)).any()
    }
    statistics = {name: partial(compute_metrics, values) for name, values in arrays.items()}
    resample_statistics = {name: partial(f, is_resample=True) for name, f in statistics.items()}
    view = build_view(statistics, len(records), "auroc", resample_statistics)
    return cast(ScreeningView, {**view, "shares": SHARES, "concentration": curves})
