"""Compare methods on likelihood labels: for responses, for statements and for pairs of units."""

from collections.abc import Mapping, Sequence
from math import comb
from typing import Literal, NamedTuple, cast

import numpy as np

from knot.datasets.splits import get_question_key
from knot.evaluation.drop_metrics import (
    DROP_AT,
    PAIR_METRICS,
    TARGET_METRICS,
    DropScorer,
    Ratios,
    score_pair_dividends,
)
from knot.evaluation.drop_table import DropMethod, DropTable
from knot.evaluation.views import build_view, create_ratio_statistic
from knot.records import Record
from knot.results import LikelihoodComparison, LikelihoodViews, View
from knot.runtime.progress import iter_with_progress

# With two units, removing the pair leaves an empty context, which may have had another prompt.
_MIN_UNITS_FOR_PAIRS = 3

ViewName = Literal["responses", "statements", "pairs"]


class _ViewEntry(NamedTuple):
    """One record's part of a view: its number of items, and its ratios by method name."""

    record: Record
    item_count: int
    ratios: dict[str, Ratios]


def _get_group(record: Record) -> str | None:
    subset = getattr(record, "subset", None)
    return subset if subset and isinstance(subset, str) else record.dataset


def _slice_targets(ratios: Mapping[str, Ratios], targets: slice) -> dict[str, Ratios]:
    return {
        name: {key: values[:, targets] for key, values in by_metric.items()}
        for name, by_metric in ratios.items()
    }


def _score_tables(
    tables: Sequence[DropTable], methods: Mapping[str, DropMethod]
) -> dict[ViewName, list[_ViewEntry]]:
    """Score each of `methods` with the metrics that all `tables` support."""
    is_full = all(table.is_full for table in tables)
    k_values = [
        k for k in DROP_AT if all(k >= t.unit_count or t.has_all_removals(k) for t in tables)
    ]
    entries: dict[ViewName, list[_ViewEntry]] = {"responses": [], "statements": [], "pairs": []}
    rows = zip(tables, *(method(tables) for method in methods.values()), strict=True)
    for table, *results in iter_with_progress("likelihoods", rows, len(tables)):
        estimates = dict(zip(methods, results, strict=True))
        scorer, ratios = DropScorer(table, k_values, use_shapley=is_full), {}
        record, unit_count, target_count = table.record, table.unit_count, len(table.texts)
        for name, estimate in estimates.items():
            ratios[name] = scorer.score_targets(estimate)
            if is_full:
                ratios[name]["calls"] = np.outer([estimate.call_count, 1], np.ones(target_count))
        entries["responses"].append(_ViewEntry(record, 1, _slice_targets(ratios, slice(1))))
        if target_count > 1:
            statement_ratios = _slice_targets(ratios, slice(1, None))
            entries["statements"].append(_ViewEntry(record, target_count - 1, statement_ratios))
        nonadditive = {name: e.drops[:, 0] for name, e in estimates.items() if e.has_interactions}
        if is_full and nonadditive and unit_count >= _MIN_UNITS_FOR_PAIRS:
            pair_ratios = {
                name: score_pair_dividends(drops, table.drops[:, 0])
                for name, drops in nonadditive.items()
            }
            entries["pairs"].append(_ViewEntry(record, comb(unit_count, 2), pair_ratios))
    return entries


def _build_view(name: ViewName, entries: Sequence[_ViewEntry], *, with_intervals: bool) -> View:
    """Several responses to one question are resampled together."""
    question_keys = [get_question_key(entry.record) for entry in entries]
    questions, question_indices = np.unique(np.array(question_keys, object), return_inverse=True)
    keys = PAIR_METRICS if name == "pairs" else TARGET_METRICS
    statistics = {}
    for method in entries[0].ratios:
        table = np.zeros((len(questions), len(keys), 2))
        for index, entry in zip(question_indices, entries, strict=True):
            for key, values in entry.ratios[method].items():
                table[index, keys.index(key)] += values.sum(1)
        statistics[method] = create_ratio_statistic(keys, table)
    view = build_view(statistics, len(questions), keys[0] if with_intervals else None)
    view[name] = sum(entry.item_count for entry in entries)
    return view


def compare_drop_methods(
    tables: Sequence[DropTable], methods: Mapping[str, DropMethod], *, with_intervals: bool
) -> LikelihoodComparison:
    """Compare `methods` on all `tables`, and on those of each `subset` or dataset.

    Args:
        tables: the labels. A metric is None unless all of them have the rows that it needs.
        methods: by name. Paired differences are from the first.
        with_intervals: add 95% bootstrap intervals.
    """
    entries = _score_tables(tables, methods)

    def build_views(group: str | None) -> LikelihoodViews:
        views: dict[ViewName, View | None] = dict.fromkeys(entries)
        for name, all_entries in entries.items():
            if selected := [e for e in all_entries if group in (None, _get_group(e.record))]:
                views[name] = _build_view(name, selected, with_intervals=with_intervals)
        return cast(LikelihoodViews, views)

    groups = sorted({group for table in tables if (group := _get_group(table.record))})
    by_group = {group: build_views(group) for group in groups if len(groups) > 1}
    return cast(LikelihoodComparison, {**build_views(None), "groups": by_group})
