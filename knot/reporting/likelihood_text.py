"""The tables of the comparisons on likelihood labels."""

from collections.abc import Iterator

from knot.reporting.tables import Table, build_metric_table, build_view_table
from knot.results import (
    DIVIDEND_MARGIN,
    EvaluationMetrics,
    LikelihoodComparison,
    LikelihoodOracle,
    LikelihoodViews,
)

_PAIRS_NOTE = (
    "The game is the loss of log-probability over removed units, so a redundant pair has a "
    "positive dividend, and a pair that helps only together has a negative one. Pearson is the "
    f"mean within a response. A dividend has a sign if it exceeds {DIVIDEND_MARGIN:g} nat in "
    "magnitude. Additive methods predict 0 for every pair and are omitted."
)


def _iter_view_tables(views: LikelihoodViews, scope: str) -> Iterator[Table]:
    yield build_view_table(f"{scope}: whole responses", views["responses"])
    if views["statements"]:
        yield build_view_table(f"{scope}: each statement", views["statements"])
    if views["pairs"]:
        yield build_view_table(f"{scope}: pair dividends", views["pairs"], _PAIRS_NOTE)


def _iter_comparison_tables(
    comparison: LikelihoodComparison, scope: str, *, with_groups: bool
) -> Iterator[Table]:
    yield from _iter_view_tables(comparison, scope)
    if groups := comparison["groups"]:
        responses = {name: views["responses"] for name, views in groups.items()}
        yield build_metric_table(f"{scope}: LDS by group", responses, "lds")
    for name, views in groups.items():
        if with_groups:
            yield from _iter_view_tables(views, f"{scope}, {name}")
        elif views["pairs"]:
            yield build_view_table(f"{scope}, {name}: pair dividends", views["pairs"])
    if full_tables := comparison.get("full_tables"):
        yield from _iter_comparison_tables(
            full_tables, "Full likelihood tables", with_groups=with_groups
        )


def iter_likelihood_tables(
    metrics: EvaluationMetrics, *, with_groups: bool = False
) -> Iterator[Table]:
    """Yield the tables of the stored likelihood labels; `with_groups` adds all of each group's."""
    if comparison := metrics.get("likelihoods"):
        scope = f"Likelihoods on {metrics['split']}"
        yield from _iter_comparison_tables(comparison, scope, with_groups=with_groups)


def iter_oracle_tables(oracle: LikelihoodOracle) -> Iterator[Table]:
    """Yield the tables of the likelihood oracle."""
    scope = f"Likelihood oracle from {oracle['teacher']['model']}, cut to {oracle['units']} units"
    return _iter_comparison_tables(oracle, scope, with_groups=False)
