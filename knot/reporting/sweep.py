"""A sweep's jobs as one ranked table. Jobs that differ only in their seed are averaged."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from io import StringIO
from statistics import fmean, stdev
from typing import NamedTuple

from knot.reporting.escaping import escape_spreadsheet_cell, render_template
from knot.reporting.tables import MISSING_VALUE, Cell, Table, format_heading
from knot.results import MODEL_NAME, Comparison, EvaluationMetrics, View
lazy from knot.reporting.figures import Plot, Plotter

_TABLE_METRICS = ("mse", "mae", "rmse", "pearson", "spearman", "ndcg@1", "ndcg@3")
_PLOT_METRICS = ("mae", "rmse", "pearson", "spearman")
_LIKELIHOOD_METRICS = ("lds", "statement_lds", "drop@3")

FlatMetrics = dict[str, float]
# The (option, value) pairs of a job, without its seed.
Setting = tuple[tuple[str, str], ...]


def _iter_prefixed_views(
    comparison: Comparison | None, prefix: str
) -> Iterator[tuple[str, View | None]]:
    yield prefix, comparison
    if comparison and (likelihoods := comparison.get("likelihoods")):
        yield prefix, likelihoods["responses"]
        yield f"{prefix}statement_", likelihoods["statements"]
        yield f"{prefix}pair_", likelihoods["pairs"]
    if comparison and (support := comparison.get("support")):
        yield f"{prefix}support_", support["statements"]
        yield f"{prefix}risk_", support["responses"]


def extract_final_metrics(metrics: EvaluationMetrics) -> FlatMetrics:
    """Return the metrics of the trained model's own heads, under names such as `test/mse`."""
    views = [
        *_iter_prefixed_views(metrics, f"{metrics['split']}/"),
        ("retained/", metrics["retained"]),
        *_iter_prefixed_views(metrics.get("dev"), "dev/"),
    ]
    return {
        prefix + key: value
        for prefix, view in views
        for key, value in (view["methods"].get(MODEL_NAME, {}) if view else {}).items()
        if value is not None and key != "calls"
    }


class FinishedJob(NamedTuple):
    """`options` are the overrides in which the jobs differ."""

    options: dict[str, str]
    directory: str
    metrics: FlatMetrics


def _group_by_setting(jobs: Sequence[FinishedJob]) -> dict[Setting, list[FlatMetrics]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[tuple(item for item in job.options.items() if item[0] != "seed")].append(job.metrics)
    return groups


def _format_setting(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting) or "as given"


def _build_cell(runs: Sequence[FlatMetrics], key: str) -> Cell:
    values = [run[key] for run in runs if key in run]
    deviation = f" ±{stdev(values):.4f}" if len(values) > 1 else ""
    return Cell(f"{fmean(values):.4f}{deviation}" if values else MISSING_VALUE)


def _compute_sort_key(runs: Sequence[FlatMetrics]) -> tuple[float, float]:
    """Order by dev MSE, and by dev LDS among runs that have no answer-change labels."""
    mse = fmean(run.get("dev/mse", 1) for run in runs)
    return mse, -fmean(run.get("dev/lds", -1) for run in runs)


def _select_reported_metrics(jobs: Sequence[FinishedJob], keys: Sequence[str]) -> list[str]:
    """Return `keys` unless `jobs` have only likelihood labels, then their likelihood metrics."""
    present = {key for job in jobs for key in job.metrics}
    likelihood_keys = [key for key in _LIKELIHOOD_METRICS if f"test/{key}" in present]
    if likelihood_keys and "dev/mse" not in present:
        return likelihood_keys
    return [*keys, *likelihood_keys]


def sort_jobs(jobs: Sequence[FinishedJob]) -> list[FinishedJob]:
    return sorted(jobs, key=lambda job: _compute_sort_key([job.metrics]))


def build_ranking_table(jobs: Sequence[FinishedJob]) -> Table:
    """Rank the settings of `jobs` on dev, so that the best one's test metrics are unbiased."""
    groups = _group_by_setting(jobs)
    order = sorted(groups, key=lambda setting: _compute_sort_key(groups[setting]))
    dev_key = "mse" if any("dev/mse" in job.metrics for job in jobs) else "lds"
    dev_heading = format_heading(dev_key)
    test_keys = _select_reported_metrics(jobs, _TABLE_METRICS)
    keys = [f"dev/{dev_key}", *(f"test/{key}" for key in test_keys)]
    rows = [
        [
            Cell(_format_setting(setting)),
            Cell(str(rank)),
            Cell(str(len(runs))),
            *(_build_cell(runs, key) for key in keys),
        ]
        for rank, setting in enumerate(order, 1)
        for runs in [groups[setting]]
    ]
    return Table(
        f"{len(jobs)} jobs, ranked by dev {dev_heading}; the other figures are on all test rows",
        ["Setting", "Rank", "Seeds", f"Dev {dev_heading}", *map(format_heading, test_keys)],
        rows,
        "With several seeds, each figure is their mean ± standard deviation.",
    )


def format_sweep_csv(jobs: Sequence[FinishedJob]) -> str:
    rows = [
        {
            name: escape_spreadsheet_cell(text)
            for name, text in (job.options | {"folder": job.directory}).items()
        }
        | job.metrics
        for job in sort_jobs(jobs)
    ]
    writer = csv.DictWriter(text := StringIO(), list({key: 0 for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def plot_sweep(jobs: Sequence[FinishedJob]) -> Plot | None:
    """Figure 9: the test metrics against the one option that varies, if there is only one."""
    options = {name for job in jobs for name in job.options} - {"seed"}
    if len(options) != 1:
        return None
    keys = _select_reported_metrics(jobs, _PLOT_METRICS)
    points = {
        "".join(value for _, value in setting): {
            k: [run.get(f"test/{k}", float("nan")) for run in runs] for k in keys
        }
        for setting, runs in _group_by_setting(jobs).items()
    }
    return Plotter().plot_error_bars(
        "Test metrics, with their spread over seeds", options.pop(), points
    )


def render_sweep_page(items: Sequence[object], warnings: Sequence[str]) -> str:
    return render_template("sweep.html", items=[item for item in items if item], warnings=warnings)
