"""`report.html`: a single file with no scripts or network requests."""

from collections.abc import Iterator, Sequence

from knot.reporting import evaluation_text, likelihood_text
from knot.reporting.escaping import render_template
from knot.reporting.examples import Example
from knot.reporting.figures import Plot, Plotter, Series
from knot.reporting.tables import Table, build_metric_table, build_view_table
from knot.results import BUNDLED_MODEL_NAME, EvaluationMetrics

Parts = Iterator[Table | Plot | str]


def _iter_prediction_parts(metrics: EvaluationMetrics, plotter: Plotter) -> Parts:
    if not metrics["methods"]:
        return
    yield (
        "How well each method predicts the effect of a removal on the answer. MSE, the primary "
        "metric, and MAE, RMSE and ECE (calibration) are errors; for the rest higher is better. "
        "Spearman/q is the mean within a question, and NDCG ranks units against their weak hints."
    )
    tables = evaluation_text.iter_prediction_tables(metrics)
    yield next(tables)
    yield plotter.plot_tradeoff("Figure 2: error against correlation", metrics)
    yield from tables
    yield build_metric_table("MSE by the number of units removed", metrics["sizes"], "mse")
    curves: Series = {
        name: ([point[0] for point in curve], [point[1] for point in curve])
        for name, curve in metrics["calibration"].items()
    }
    model_names = {*metrics["checkpoints"], BUNDLED_MODEL_NAME}
    model_curves = {
        name: curve
        for name, curve in curves.items()
        if name.removesuffix(", no response") in model_names
    }
    panels = {"All methods": curves, "Knot alone": model_curves}
    axes = ("Predicted sensitivity", "Mean label")
    yield plotter.plot_curves("Calibration", axes, panels, {"Perfect": ([0, 1], [0, 1])})


def _iter_likelihood_parts(metrics: EvaluationMetrics, plotter: Plotter) -> Parts:
    if not (comparison := metrics.get("likelihoods")):
        return
    yield (
        "How well each method predicts the response's loss of log-probability. LDS is the mean "
        "Spearman correlation over the removals that keep a unit. Drop@k is the mean loss without "
        "the best k units, over the mean of the largest possible. Top-1 and Shapley Spearman "
        "compare unit scores with exact Shapley values. Higher is better. A metric or a method is "
        "omitted if the stored removals cannot support it."
    )
    view = comparison.get("full_tables", comparison)["responses"]
    calls = {name: values["calls"] or 0 for name, values in view["methods"].items()}
    if any(calls.values()):
        yield plotter.plot_against_cost(
            "Full tables: quality against cost", view, calls, ["lds", "top-1"]
        )
    yield from likelihood_text.iter_likelihood_tables(metrics, with_groups=True)


def _iter_live_parts(metrics: EvaluationMetrics, plotter: Plotter) -> Parts:
    if not (live := metrics.get("live")):
        yield "Not run. live.questions=150 adds the costly references and the live checks."
        return
    calls = {name: values["calls"] or 0 for name, values in live["methods"].items()}
    yield from evaluation_text.iter_cost_tables(live)
    yield plotter.plot_against_cost(
        "Figure 3: error against cost", live["subsets"], calls, ["mse", "spearman"]
    )
    checks, pruning = evaluation_text.iter_live_tables(live)
    k = live["k"][len(live["k"]) // 2]
    title = "Figure 4: faithfulness against cost"
    yield from (
        checks,
        plotter.plot_against_cost(title, live, calls, [f"drop@{k}", f"suff@{k}"]),
        pruning,
    )


def _iter_risk_parts(metrics: EvaluationMetrics, plotter: Plotter) -> Parts:
    if not (risk := metrics.get("risk")):
        yield (
            "Not run. It needs live.questions=, and reference answers by which the teacher gets "
            "some of those questions right and some wrong."
        )
        return
    yield (
        "How well sorting by risk ranks the wrong answers first. A random order has an AUROC of "
        "0.5 and a lift of 1. Metrics are averaged over the orders of tied questions."
    )
    yield from evaluation_text.iter_risk_tables(risk, "agreement")
    k = "2" if "2" in risk["agreement"] else next(iter(risk["agreement"]))
    views = {"By agreement": risk["agreement"][k], "By the reference answer": risk["reference"][k]}
    panels = {
        basis: {name: (view["shares"], curve) for name, curve in view["concentration"].items()}
        for basis, view in views.items()
    }
    axes = ("Share reviewed, riskiest first", "Error rate among those")
    chance: Series = {"Random order": ([0, 1], [risk["error"]] * 2)}
    yield plotter.plot_curves(
        f"Figure 5: concentration of errors under Risk@{k}", axes, panels, chance
    )
    yield from evaluation_text.iter_risk_tables(risk, "reference")


def _iter_oracle_parts(metrics: EvaluationMetrics) -> Parts:
    if oracle := metrics.get("oracle"):
        yield evaluation_text.build_oracle_table(oracle)
    if likelihood_oracle := metrics.get("likelihood_oracle"):
        yield from likelihood_text.iter_oracle_tables(likelihood_oracle)
    if not (oracle or likelihood_oracle):
        yield "Not run. oracle.units=5 adds it."


def _iter_statistics_parts(metrics: EvaluationMetrics, plotter: Plotter) -> Parts:
    audits = metrics["audits"]
    for name, table in evaluation_text.build_statistics_tables(audits).items():
        yield table
        if name == "sizes":
            keys = ["sensitivity", "retained_sensitivity"]
            yield plotter.plot_bars("Figure 6: labels by size", "Units removed", audits[name], keys)
    keys = ["full_correct", "perturbed_correct", "no_knowledge_correct"]
    for name, rows in (("teacher_on_retained", "retained"), ("teacher", "all")):
        if any(row[keys[0]] is not None for row in audits.get(name, {}).values()):
            yield plotter.plot_bars(
                f"Figure 8: right answers, on {rows} rows", "", audits[name], keys
            )
    if agreement := metrics.get("agreement"):
        yield evaluation_text.build_agreement_table(agreement)
        title = "Figure 7: agreement with the judge"
        yield plotter.plot_bars(title, "", agreement["methods"], ["mae", "spearman"])
    else:
        yield "Figure 7 was not run. agreement.rows=200 agreement.judge.model=NAME adds it."


def render_evaluation_page(metrics: EvaluationMetrics, examples: Sequence[Example]) -> str:
    """Return the HTML of `report.html`.

    Args:
        metrics: the result of `EvaluationSuite.run`.
        examples: without any, the page contains no question or passage.
    """
    plotter = Plotter()
    benchmarks = metrics["benchmarks"] if len(metrics["benchmarks"]) > 1 else {}
    sections: dict[str, Parts] = {
        "Subset prediction": _iter_prediction_parts(metrics, plotter),
        "Likelihoods": _iter_likelihood_parts(metrics, plotter),
        "Support": evaluation_text.iter_support_tables(metrics),
        "Costly references and live checks": _iter_live_parts(metrics, plotter),
        "Risk screening": _iter_risk_parts(metrics, plotter),
        "The oracle": _iter_oracle_parts(metrics),
        "Audits": _iter_statistics_parts(metrics, plotter),
        "Each benchmark": (build_view_table(name, view) for name, view in benchmarks.items()),
    }
    return render_template(
        "report.html",
        metrics=metrics,
        warnings=list(evaluation_text.iter_warnings(metrics)),
        sections={name: items for name, parts in sections.items() if (items := list(parts))},
        examples=examples,
    )
