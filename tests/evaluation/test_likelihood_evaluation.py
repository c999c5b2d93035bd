"""`evaluate_estimator` on likelihood labels, from the input file to the report."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import lines
from pytest import approx

import pqeid
from knot import FunctionTeacher, Knot, KnotError, evaluate_estimator
from knot.attribution.shapley import enumerate_subsets
from knot.datasets.files import read_records
from knot.datasets.splits import hash_overlap_keys
from knot.evaluation.drop_table import DropTable
from knot.records import Record
from knot.reporting import sweep
from knot.reporting.evaluation_text import format_evaluation
from knot.runtime.storage import read_json

ROOT = Path(__file__).parents[2]
STORED_RUN = ROOT / "tests" / "stored" / "v1" / "run"
BUILT, PAINTED = "Mara Voss built the bridge.", "Hugo Hale painted the <b>mural</b>."
RESPONSE = f"{BUILT} {PAINTED}"
UNITS = [BUILT, "Fog covers the town.", PAINTED, "The bridge is the work of Mara Voss."]
SHORT_RECORD = {
    "question": "Who built it?",
    "units": UNITS[:2],
    "response": "Mara Voss",
    "subsets": [{"removed": [0], "sensitivity": 1}, {"removed": [1], "sensitivity": 0}],
}


@pytest.fixture(scope="module")
def model():
    return Knot.load()


def compute_log_probs(passages):
    """Return the log-probability of each statement of `RESPONSE`."""
    context = " ".join(passages)
    return [-1.0 if "Voss" in context else -9.0, -1.0 if "Hale" in context else -13.0]


def list_contexts():
    return [np.array(UNITS)[kept].tolist() for kept in enumerate_subsets(len(UNITS))]


def create_table_row(number, **fields):
    log_probs = [sum(compute_log_probs(context)) for context in list_contexts()]
    row = {"question": f"Who made landmark {number}?", "units": UNITS, "response": RESPONSE}
    return row | {"log_probs": log_probs} | fields


def create_token_row(number, row_count=16):
    """The scored text differs from `response`, as it does beside answer-change labels."""
    removed = [np.flatnonzero(~kept).tolist() for kept in enumerate_subsets(len(UNITS))]
    likelihoods = {
        "response": RESPONSE,
        "spans": [(0, len(BUILT)), (len(BUILT), len(RESPONSE))],
        "removed": removed[-row_count:],
        "log_probs": list(map(compute_log_probs, list_contexts()))[-row_count:],
    }
    row = {"question": f"Who made landmark {number}?", "units": UNITS, "response": "Voss"}
    return row | {"likelihoods": likelihoods}


def test_file_of_full_tables_is_evaluated_without_a_teacher(knot, write, monkeypatch):
    monkeypatch.setattr("knot.evaluation.run.create_teacher", None)
    path = write("tables.jsonl", [create_table_row(n, subset=f"kind {n % 2}") for n in range(4)])
    printed = knot("evaluate", "checkpoint=bundled", f"data.path={path}", "output_dir=out").out
    metrics = read_json(Path("out/metrics.json"))
    comparison = metrics["likelihoods"]
    assert metrics["methods"] == {} and list(comparison["groups"]) == ["kind 0", "kind 1"]
    methods = comparison["responses"]["methods"]
    assert methods["Knot"]["top-1"] == 1
    assert methods["KernelSHAP, 16 calls"]["shapley_spearman"] == approx(1)
    assert methods["Leave-one-out"]["calls"] == 5 and "ContextCite, 32 calls" not in methods
    pairs = comparison["pairs"]["methods"]
    assert pairs["Knot, 16 calls"]["pearson"] == approx(1) and "Word overlap" not in pairs
    page = Path("out/report.html").read_text(encoding="utf-8")
    for text in ("whole responses", "kind 1: pair dividends", "Drop@3", "LDS by group"):
        assert text in printed and text in page
    assert "MSE" not in printed and "<b>mural" not in page
    assert "<b>S2</b> Hugo Hale painted the &lt;b&gt;mural" in page


def test_mixed_labels_are_each_compared_on_their_own_records(model):
    page = (ROOT / "docs" / "evaluation.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], namespace := {})
    rows = [create_token_row(0), create_token_row(1, row_count=6), SHORT_RECORD]
    metrics = evaluate_estimator(model, rows, baselines=[namespace["WordOverlap"]()]).metrics
    comparison, full_tables = metrics["likelihoods"], metrics["likelihoods"]["full_tables"]
    assert (metrics["rows"], comparison["statements"]["statements"]) == (2, 4)
    names = ["Knot", "Word overlap", "Word coverage", "Word overlap (custom)"]
    assert list(comparison["statements"]["methods"]) == names
    assert comparison["responses"]["methods"]["Knot"]["top-1"] is None
    assert full_tables["responses"]["responses"] == 1
    for name in ("Knot", "Knot, 16 calls", "Word overlap (custom)"):
        assert full_tables["statements"]["methods"][name]["top-1"] == 1
    assert metrics["audits"]["likelihoods"]["test"]["total_drop"] == 20
    flat_metrics = sweep.extract_final_metrics(metrics)
    assert {"test/mse", "test/lds", "test/statement_lds"} <= flat_metrics.keys()


def test_untrained_head_is_labeled_as_bundled_and_excludes_its_training_questions(monkeypatch):
    stored_model, rows = Knot.load(STORED_RUN), [create_table_row(0), create_table_row(1)]
    training = stored_model.bundled_estimator.metadata.training
    monkeypatch.setitem(training, "seen", hash_overlap_keys(Record(question=rows[0]["question"])))
    metrics = evaluate_estimator(stored_model, [*rows, SHORT_RECORD], baselines=[]).metrics
    view = metrics["likelihoods"]["responses"]
    names = [name for name in view["methods"] if name.startswith("Knot")]
    assert names == ["Knot (bundled)", "Knot (bundled), 16 calls"] and view["responses"] == 1
    assert "Knot" in metrics["methods"] and "test/lds" not in sweep.extract_final_metrics(metrics)
    assert "Knot (bundled) is the bundled estimator" in format_evaluation(metrics)


def test_model_without_answer_change_head_is_labeled_as_bundled(model, monkeypatch):
    token_model = Knot.load()
    token_model.metadata.training["heads"] = ["tokens"]
    monkeypatch.setitem(model.metadata.training, "seen", hash_overlap_keys(Record(**SHORT_RECORD)))
    token_model.bundled_estimator = model
    with pytest.raises(KnotError, match="new to the bundled estimator"):
        evaluate_estimator(token_model, [SHORT_RECORD])
    rows = [SHORT_RECORD, SHORT_RECORD | {"question": "Who made it?"}, create_table_row(0)]
    metrics = evaluate_estimator(token_model, rows).metrics
    assert list(metrics["methods"])[:2] == ["Knot (bundled)", "Knot (bundled), no response"]
    assert metrics["questions"] == 1 and "test/mse" not in sweep.extract_final_metrics(metrics)


def test_oracle_and_live_checks_relabel_records_that_have_only_likelihoods(model):
    teacher = FunctionTeacher(
        lambda question, passages: "Hale" if PAINTED in passages else "Nobody",
        log_likelihood_function=lambda question, passages, _: sum(compute_log_probs(passages)),
    )
    config = {
        "oracle": {"units": 4},
        "live": {"questions": 1, "costly": ["LOO"], "calls": []},
        "labels": {"entailment": None},
        "examples": 0,
    }
    rows = [create_token_row(0, row_count=3)]
    metrics = evaluate_estimator(model, rows, teacher, output_dir="out", config=config).metrics
    assert metrics["oracle"]["rows"] == 15 and metrics["live"]["methods"]["LOO"]["drop@1"] == 1
    oracle = metrics["likelihood_oracle"]
    assert oracle["pairs"]["methods"]["Word coverage"]["positive_recall"] == 1
    [(_, record)] = read_records("out/likelihood_oracle.jsonl")
    table = DropTable.from_labels(record, record.likelihoods)
    assert record.response == RESPONSE and pqeid.shapley(table.drops[:, 0]) == approx([4, 0, 12, 4])
    assert "Likelihood oracle" in format_evaluation(metrics)
    assert "Voss" not in Path("out/report.html").read_text(encoding="utf-8")


def test_sweep_without_answer_change_labels_is_ranked_by_dev_lds():
    jobs = [
        sweep.FinishedJob({"model.lr": name}, name, {"dev/lds": lds, "test/lds": 1 - lds})
        for name, lds in (("1", 0.2), ("2", 0.7))
    ]
    table = sweep.build_ranking_table(jobs)
    assert table.headings[3:] == ["Dev LDS", "LDS"] and table.rows[0][0].text == "model.lr=2"
    assert sweep.sort_jobs(jobs)[0].directory == "2"


def test_shapley_values_match_those_of_llmx(public_data, write):
    rows = lines(public_data / "answers" / "llmx.jsonl")[::40]
    for row, (_, record) in zip(rows, read_records(write("sample.jsonl", rows)), strict=True):
        table = DropTable.from_labels(record, record.likelihoods)
        assert pqeid.shapley(table.drops[:, 0]) == approx(row["shapley"], abs=1e-3)
