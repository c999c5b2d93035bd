"""The tables of `metrics.json`, and their terminal output."""

from collections.abc import Iterator, Mapping

from knot.labeling.summary import NO_CHANGE_WARNING
from knot.reporting.likelihood_text import iter_likelihood_tables, iter_oracle_tables
from knot.reporting.tables import (
    Table,
    build_metric_table,
    build_statistics_table,
    build_view_table,
)
from knot.results import (
    BUNDLED_MODEL_NAME,
    AgreementView,
    EvaluationMetrics,
    GroupStatistics,
    LiveView,
    OracleView,
    RiskBasis,
    RiskScreening,
)

_RETAINED_NOTE = (
    "The paper's filter: no question that the teacher is known to get wrong, and about as many "
    "nonzero labels as zero labels."
)
_RISK_CAPTIONS = {
    "agreement": (
        "by agreement with the response",
        "Needs no reference answer, so it applies to any logged question.",
    ),
    "reference": (
        "by the reference answer, which already knows the errors",
        "For comparison with the paper only: screening is unnecessary when a reference exists.",
    ),
}
# By key under `audits`: the title, the heading of the first column, and the note.
_STATISTICS_CAPTIONS = {
    "candidates_by_split": (
        "Table 2: candidate spaces",
        "Split",
        "Units per question, by source. Answer coverage is the share of questions with a unit that "
        "contains the reference answer.",
    ),
    "likelihoods": (
        "Likelihood labels",
        "Split",
        "Means per response. Total drop is the loss of log-probability without any unit, in nats; "
        "near 0, the teacher does not use the units.",
    ),
    "retrieval": (
        "Table 5: retrieval",
        "Benchmark",
        "The share of the question's words in the best retrieved unit; the share of questions "
        "that have a word in a retrieved title; and of those whose answer was retrieved.",
    ),
    "candidates_by_benchmark": ("Table 6: candidate spaces of the test split", "Benchmark", ""),
    "strategies": ("Table 7: subset strategies on the train split", "Strategy", ""),
    "sizes": ("Labels by the size of the removal", "Units removed", ""),
    "supervision": ("Table 8: retained rows", "Benchmark, split", _RETAINED_NOTE),
    "teacher": (
        "The teacher on all rows",
        "Benchmark",
        "Labels are uninformative where the accuracy is no higher than chance.",
    ),
}


def iter_warnings(metrics: EvaluationMetrics) -> Iterator[str]:
    """Yield a warning for each uninformative part of `metrics`, and for a replaced model."""
    likelihoods = metrics.get("likelihoods") or metrics.get("likelihood_oracle")
    views = (
        metrics,
        metrics.get("live"),
        metrics.get("oracle"),
        likelihoods and likelihoods["responses"],
        (support := metrics.get("support")) and support["statements"],
    )
    is_bundled_shown = any(view and BUNDLED_MODEL_NAME in view["methods"] for view in views)
    if is_bundled_shown and BUNDLED_MODEL_NAME not in metrics.get("checkpoints", {}):
        yield (
            f"{BUNDLED_MODEL_NAME} is the bundled estimator, which replaces a model that has not "
            "trained the head that a table tests."
        )
    if metrics["labels"].get("teaches") is False:
        yield NO_CHANGE_WARNING
    for name, view in (("live checks", metrics.get("live")), ("oracle", metrics.get("oracle"))):
        if view and view.get("no_answer_changed"):
            yield f"No removal changed an answer in the {name}, so those metrics are uninformative."


def iter_prediction_tables(metrics: EvaluationMetrics) -> Iterator[Table]:
    if metrics["methods"]:
        yield build_view_table(f"All {metrics['split']} rows", metrics)
    if metrics["retained"]:
        yield build_view_table("Retained rows", metrics["retained"], _RETAINED_NOTE)
    if len(metrics["benchmarks"]) > 1:
        yield build_metric_table("MSE by benchmark", metrics["benchmarks"], "mse")


def iter_support_tables(metrics: EvaluationMetrics) -> Iterator[Table]:
    if support := metrics.get("support"):
        note = "How well each method ranks the unsupported ones first. ECE is calibration error."
        yield build_view_table("Unsupported statements", support["statements"], note)
        yield build_view_table("Responses with an unsupported statement", support["responses"])


def iter_cost_tables(live: LiveView) -> Iterator[Table]:
    note = "Methods that only score units are calibrated on dev questions."
    yield build_view_table("Subset prediction on the live sample", live["subsets"], note)
    if live["subsets"]["retained"]:
        yield build_view_table("Retained rows of the live sample", live["subsets"]["retained"])


def iter_live_tables(live: LiveView) -> Iterator[Table]:
    yield build_view_table(
        f"Live checks with {live['teacher']['model']}",
        live,
        "Drop@k is the share of answers that change without a method's best k units, and Suff@k "
        "the share that stay with those alone. Calls are counted as if nothing were cached. A "
        "question that a method failed on is left out of its figures.",
    )
    yield build_view_table("Keeping only the sufficient set", live["pruning"])


def iter_risk_tables(risk: RiskScreening, basis: RiskBasis) -> Iterator[Table]:
    wording, note = _RISK_CAPTIONS[basis]
    for k, view in risk[basis].items():
        yield build_view_table(f"Risk@{k}, {wording}", view, note)


def build_oracle_table(oracle: OracleView) -> Table:
    model = oracle["teacher"]["model"]
    return build_view_table(
        f"Oracle from {model}: {oracle['game']}, cut to {oracle['units']} a question",
        oracle,
        f"The teacher answered every removal. Unit scores are compared with exact Shapley values, "
        f"and predicted signs with those of the pairs' dividends, {oracle['nonzero_pairs']:,} of "
        "which are not zero.",
    )


def build_agreement_table(agreement: AgreementView) -> Table:
    return build_view_table(
        f"Labels against {agreement['judge']['model']} as the only judge",
        agreement,
        f"Half of the rows have a label above zero. The judge said neither yes nor no to "
        f"{agreement['undecided']:,} of {agreement['comparisons']:,} comparisons.",
    )


def build_statistics_tables(audits: Mapping[str, GroupStatistics]) -> dict[str, Table]:
    return {
        name: build_statistics_table(title, heading, audits[name], note)
        for name, (title, heading, note) in _STATISTICS_CAPTIONS.items()
        if name in audits
    }


def format_evaluation(metrics: EvaluationMetrics) -> str:
    """Return the tables and warnings of `metrics` as terminal text."""
    parts: list[object] = [*iter_prediction_tables(metrics), *iter_likelihood_tables(metrics)]
    parts += iter_support_tables(metrics)
    if live := metrics.get("live"):
        parts += [*iter_cost_tables(live), *iter_live_tables(live)]
    if risk := metrics.get("risk"):
        parts += [*iter_risk_tables(risk, "agreement"), *iter_risk_tables(risk, "reference")]
    if oracle := metrics.get("oracle"):
        parts.append(build_oracle_table(oracle))
    if likelihood_oracle := metrics.get("likelihood_oracle"):
        parts += iter_oracle_tables(likelihood_oracle)
    if agreement := metrics.get("agreement"):
        parts.append(build_agreement_table(agreement))
    return "\n\n".join(map(str, [*parts, *iter_warnings(metrics)]))
