"""Evaluation from end to end: custom baselines, live checks, the oracle and test-set filtering."""

import re
from pathlib import Path

import numpy as np
import pytest
from fake_server import find_builder
from pytest import approx
from scripted import Scripted

from knot import Knot, KnotError, evaluate_estimator
from knot.attribution.protocol import Attribution
from knot.evaluation.baselines import fit_baselines, validate_baselines
from knot.evaluation.compare import compare_attributors
from knot.evaluation.results import select_unseen_test_records
from knot.records import Record
from knot.reporting.evaluation_text import format_evaluation
from knot.results import EvaluationMetrics, LiveView, OracleView
from knot.runtime.storage import read_json

ROOT = Path(__file__).parents[2]
STORED_RUN = ROOT / "tests" / "stored" / "v1" / "run"
LABELED = Record(
    id="r1",
    question="Who?",
    units=["Fog.", "By Mara Voss."],
    subsets=[{"removed": [0], "sensitivity": 0}, {"removed": [1], "sensitivity": 1}],
)


@pytest.fixture(scope="module")
def model():
    return Knot.load()


class FunctionBaseline:
    def __init__(self, attribute_records, name="Custom"):
        self.attribute_records, self.name = attribute_records, name

    def fit(self, train_records, dev_records):
        self.splits = {r.split for r in train_records}, {r.split for r in dev_records}
        return self


def attribute_by_length(records):
    return [Attribution([len(text) for text in record.texts]) for record in records]


def compare_baseline(attribute_records):
    attributors = fit_baselines(
        [LABELED], [LABELED], 0, None, [FunctionBaseline(attribute_records)]
    )
    return compare_attributors([LABELED], attributors)["methods"]["Custom"]


def test_custom_baseline_without_game_is_calibrated_on_dev():
    metrics = compare_baseline(attribute_by_length)
    assert (metrics["mse"], metrics["ndcg@1"]) == (0, 1)


def test_custom_baseline_with_game_keeps_its_predictions():
    metrics = compare_baseline(lambda _: [Attribution([1, 0], lambda rows: [0.5] * len(rows))])
    assert (metrics["mse"], metrics["ndcg@1"]) == (0.25, 0)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([], "one Attribution for each of the 1 records"),
        ([[0.5, 0.5]], "one Attribution for each"),
        ([Attribution([1])], "scores of record r1 must be 2 finite numbers"),
        ([Attribution([1, np.nan])], "scores of record r1 must be 2 finite numbers"),
        ([Attribution([1, 0], lambda _: 0.5)], "values of a game must be 2 finite numbers"),
    ],
)
def test_malformed_baseline_result_raises_error_with_baseline_name(results, message):
    with pytest.raises(KnotError, match=f"baseline Custom: .*{message}"):
        compare_baseline(lambda _: results)


@pytest.mark.parametrize(
    "baselines",
    [["Lex-SVM"], [object()], [FunctionBaseline(None, "Knot")], [FunctionBaseline(None)] * 2],
)
def test_unknown_or_duplicate_baseline_is_rejected(baselines):
    with pytest.raises(KnotError, match=r"must be one of|already in use"):
        validate_baselines(baselines)


def test_custom_baselines_appear_in_every_comparison():
    page = (ROOT / "docs" / "evaluation.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], namespace := {})
    custom = FunctionBaseline(attribute_by_length, "Knot-like")
    metrics = evaluate_estimator(
        STORED_RUN,
        teacher=Scripted(lambda message: f"{len(message) % 3}", lambda *_: -1),
        config={
            "oracle": {"units": 2, "questions": 1},
            "live": {"questions": 1, "costly": [], "calls": []},
        },
        baselines=[custom, "BM25", namespace["WordOverlap"]()],
    ).metrics
    assert custom.splits == ({"train"}, {"dev"})
    for view in (metrics, metrics["oracle"], metrics["live"], metrics["live"]["subsets"]):
        names = [name for name in view["methods"] if name in ("BM25", "Knot-like", "Word overlap")]
        assert names == ["BM25", "Knot-like", "Word overlap"]


def test_live_checks_measure_known_effects(knot, bridges, server):
    live = ["live.questions=2", "live.k=[1,4]", "live.calls=[4]", "output_dir=out"]
    options = [f"data.path={bridges()}", "oracle.units=4", *server.options, *live]
    output = knot("evaluate", "checkpoint=bundled", *options)
    metrics = read_json(Path("out/metrics.json"))
    results = metrics["live"]
    expected = {"drop@1": 1, "drop@4": 1, "suff@1": 1, "suff@4": 1}
    for method, calls in {"Knot": 0, "Knot, 4 calls": 4, "LOO": 5}.items():
        assert results["methods"][method] == expected | {"calls": calls, "failed": 0}
    pruned = results["pruning"]["methods"]["risk=0.3"]
    assert (results["questions"], pruned["survives"], pruned["units_kept"]) == (2, 1, 1)
    assert pruned["tokens_saved"] == approx(8 / 12)
    page = Path("out/report.html").read_text()
    assert "Drop@4" in output.out and "Drop@4" in page and "Who built bridge 0?" in page
    assert "No removal changed" not in output.out + output.err
    views = {EvaluationMetrics: metrics, LiveView: results, OracleView: metrics["oracle"]}
    for schema, view in views.items():
        assert schema.__required_keys__ <= view.keys() <= schema.__annotations__.keys()


def test_live_checks_and_oracle_report_constant_teacher(model):
    records = [LABELED.replace(question=f"Who built bridge {n}?") for n in range(2)]
    config = {"oracle": {"units": 2}, "live": {"questions": 1, "costly": []}}
    metrics = evaluate_estimator(
        model, records, Scripted(find_builder, lambda *_: -1), config=config
    ).metrics
    text = format_evaluation(metrics)
    assert "No removal changed an answer in the live checks" in text
    assert "No removal changed an answer in the oracle" in text


@pytest.mark.parametrize("question_count", [1, 2])
def test_oracle_leaves_out_question_with_unanswered_removals(model, caplog, question_count):
    def answer_prompt(message):  # The one answered removal would form a table of one unit.
        return "" if "bridge 0" in message and "Fog" not in message else "Mara Voss"

    records = [LABELED.replace(question=f"Who built bridge {n}?") for n in range(question_count)]
    config = {"oracle": {"units": 2}}
    metrics = evaluate_estimator(model, records, Scripted(answer_prompt), config=config).metrics
    assert metrics.get("oracle", {"rows": 0})["rows"] == 3 * (question_count - 1)
    assert f"leaves out 1 of {question_count} questions" in caplog.text


def test_training_questions_of_reader_are_excluded_from_test():
    estimator = Knot.load(STORED_RUN)
    estimator.network.reader = Knot.load().network.reader
    titles = ["Super_Bowl_50", "Warsaw", "Normans", "Nikola_Tesla", "Oxygen", "An invented article"]
    records = [
        Record(question=f"What is {t}?", dataset="squad", title=t, split="test") for t in titles
    ]
    unseen = select_unseen_test_records(records, estimator)
    assert records[-1] in unseen and len(unseen) < len(records)
    estimator.network.reader = None
    assert select_unseen_test_records(records, estimator) == records
