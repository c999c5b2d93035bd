"""Build a view: several methods' metrics on the same questions, with bootstrap intervals."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from knot.records import Floats
from knot.results import Interval, Metrics, View

RESAMPLE_COUNT = 300

Indices = NDArray[np.intp]
# Maps question indices, which may repeat, to one method's metrics on those questions.
Statistic = Callable[[Indices], Metrics]


def create_ratio_statistic(keys: Sequence[str], table: Floats) -> Statistic:
    """Return the statistic that divides sums over questions. It is None unless the divisor is > 0.

    Args:
        keys: the names of the metrics.
        table: [questions, len(keys), 2], the numerators and the denominators.
    """

    def compute_ratios(indices: Indices) -> Metrics:
        sums = zip(keys, table[indices].sum(0).tolist(), strict=True)
        return {key: total / divisor if divisor > 0 else None for key, (total, divisor) in sums}

    return compute_ratios


def create_mean_statistic(question_metrics: Sequence[Metrics]) -> Statistic:
    """Return the statistic that averages each metric over the questions where it is defined."""
    keys = list(question_metrics[0])
    table = np.array([[metrics[key] for key in keys] for metrics in question_metrics], dtype=float)
    return create_ratio_statistic(keys, np.stack([np.nan_to_num(table), ~np.isnan(table)], -1))


def _compute_interval(values: Sequence[float | None]) -> Interval:
    defined = [value for value in values if value is not None]
    return np.quantile(defined, [0.025, 0.975]).tolist() if defined else None


def _compute_difference_interval(
    samples: Sequence[Metrics], reference_samples: Sequence[Metrics], key: str
) -> Interval:
    pairs = ((a[key], b[key]) for a, b in zip(samples, reference_samples, strict=True))
    return _compute_interval([a - b for a, b in pairs if a is not None and b is not None])


def build_view(
    statistics: Mapping[str, Statistic],
    question_count: int,
    primary_metric: str | None = None,
    resample_statistics: Mapping[str, Statistic] | None = None,
) -> View:
    """Evaluate each method's statistic on all questions.

    Args:
        statistics: by method name.
        question_count: whole questions are resampled, since the rows of one are correlated.
        primary_metric: adds 95% intervals for all metrics, and for this metric's paired
            differences from the first method.
        resample_statistics: faster equivalents of `statistics`, for the resamples.
    """
    methods = {name: statistic(np.arange(question_count)) for name, statistic in statistics.items()}
    view: View = {"questions": question_count, "methods": methods}
    if primary_metric is None or question_count < 2:
        return view
    resamples = np.random.default_rng(0).integers(
        question_count, size=(RESAMPLE_COUNT, question_count)
    )
    samples = {
        name: list(map(statistic, resamples))
        for name, statistic in (resample_statistics or statistics).items()
    }
    view["intervals"] = {
        name: {key: _compute_interval([sample[key] for sample in samples[name]]) for key in metrics}
        for name, metrics in methods.items()
    }
    first, *others = samples
    differences = {
        name: _compute_difference_interval(samples[name], samples[first], primary_metric)
        for name in others
    }
    view["differences"] = {"metric": primary_metric, "from": first, "intervals": differences}
    return view


def build_mean_view(
    questions: Sequence[Mapping[str, Metrics]], primary_metric: str | None = None
) -> View:
    """Average `questions`, each of which holds metrics by method name."""
    statistics = {
        name: create_mean_statistic([question[name] for question in questions])
        for name in questions[0]
    }
    return build_view(statistics, len(questions), primary_metric)
