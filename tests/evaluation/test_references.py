"""The costly references, the live checks and risk screening, on games with known answers."""

import numpy as np
import pytest
from pytest import approx
from scripted import Scripted
from sklearn.metrics import average_precision_score, roc_auc_score

from knot.attribution.protocol import Attribution
from knot.evaluation.agreement import measure_agreement, sample_balanced_rows
from knot.evaluation.interventions import attribute_record, measure_effects, measure_risks
from knot.evaluation.label_statistics import compute_label_statistics
from knot.evaluation.llm_rank import LLMRank, parse_ranking
from knot.evaluation.metrics import compute_screening_metrics
from knot.evaluation.references import LeaveOneOut, MonteCarloShapley, SessionProvider
from knot.evaluation.screening import build_screening_view
from knot.evaluation.views import build_view, create_mean_statistic
from knot.labeling.answer_change import derive_labels
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.records import Record
from knot.teachers.base import Reply

UNITS = ["Fog.", "Voss built it.", "Rain.", "It is by Voss."]
RECORD = Record(question="Who built it?", units=UNITS)


@pytest.fixture
def sessions():
    teacher = Scripted(lambda message: "Voss" if "Voss" in message else "nobody")
    return SessionProvider(teacher, AnswerMatcher(entailment=None))


def test_monte_carlo_shapley_finds_redundant_units_that_leave_one_out_misses(sessions):
    record = sessions.open_session(RECORD).record
    attributors = {"loo": LeaveOneOut(sessions), "sampled": MonteCarloShapley(sessions, 4, 0)}
    for _ in range(2):  # The second pass is fully cached, and reports the same call counts.
        loo, sampled = attribute_record(record, attributors).values()
        assert (loo.scores.tolist(), loo.call_count, sampled.call_count) == ([0] * 4, 5, 17)
        assert sampled.scores[[1, 3]].sum() == 1 and not sampled.scores[[0, 2]].any()
    [precise] = MonteCarloShapley(sessions, 400, 0).attribute_records([RECORD])
    assert precise.scores == approx([0, 0.5, 0, 0.5], abs=0.06)


@pytest.mark.parametrize(
    ("reply", "order"),
    [
        ("2, 4, 1", [1, 3, 0]),
        ("The order is [4] > [2] > [1] > [3].", [3, 1, 0, 2]),
        ("1. [4] It is\n2. [2] Voss\n3. [1] Fog", [3, 1, 0]),
        ("Passage 2, passage 2, passage 3 and passage 1", [1, 2, 0]),
        ("2", None),
        ("2, 4, 9", None),
        ("Voss, in 1961", None),
    ],
)
def test_parse_ranking_returns_indices_or_none(reply, order):
    assert parse_ranking(Reply(reply, False), 4) == order


def test_llm_rank_retries_with_distinct_prompts_and_reports_failure(sessions):
    replies = iter(["Voss", "4, 2, 1"])
    [result] = LLMRank(sessions, Scripted(lambda _: next(replies))).attribute_records([RECORD])
    assert result.call_count == 2 and result.scores == approx([1 / 3, 1 / 2, 0, 1])
    failing_model, session = Scripted(lambda _: "Voss"), sessions.open_session(RECORD)
    attributions = attribute_record(session.record, {"LLM": LLMRank(sessions, failing_model)})
    assert len(set(failing_model.messages)) == 3
    expected = {"calls": 3, "failed": 1, "drop@1": None, "suff@1": None}
    assert measure_effects(session, attributions, [1]) == {"LLM": expected}


@pytest.mark.parametrize(("answer", "expected_risk"), [("Voss", 0), ("Lee", 0.5)])
def test_only_reference_risk_depends_on_correctness(sessions, answer, expected_risk):
    attributions = {"good": Attribution([0, 2, 0, 1]), "bad": Attribution([2, 0, 1, 0])}
    session = sessions.open_session(RECORD.replace(answer=answer))
    effects = measure_effects(session, attributions, [1, 2])
    keys = ["drop@1", "drop@2", "suff@1", "suff@2"]
    assert [effects["good"][key] for key in keys] == [0, 1, 1, 1]
    assert [effects["bad"][key] for key in keys] == [0, 0, 0, 0]
    risks = measure_risks(session, attributions["good"], [1, 2])
    assert [risks["agreement", k] for k in (1, 2)] == [0, 0.5]
    assert risks["reference", 1] == expected_risk


@pytest.mark.parametrize("seed", range(5))
def test_screening_metrics_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    risks, wrong = rng.integers(0, 4, 60) / 2, (rng.random(60) < 0.3).astype(float)
    result = compute_screening_metrics(risks, wrong)
    assert result["auroc"] == approx(roc_auc_score(wrong, risks))
    assert result["auprc"] == approx(average_precision_score(wrong, risks))
    assert compute_screening_metrics(risks, wrong, is_resample=True) == approx(result, abs=1e-12)
    assert result["error@10%"] == approx(wrong[risks == 1.5].mean())
    assert result["lift"] == approx(result["error@10%"] / wrong.mean())


def test_auroc_within_benchmark_ignores_benchmark_difficulty():
    truth = [("a", 1), ("a", 1), ("a", 1), ("a", 0), ("b", 1), ("b", 0), ("b", 0), ("b", 0)]
    records = [Record(question="q").replace(dataset=d, correct=bool(c)) for d, c in truth]
    result = build_screening_view(records, {"m": [0] * 4 + [1] * 4})["methods"]["m"]
    assert (result["auroc"], result["auroc_within"]) == (0.75, 0.5)


def test_bootstrap_intervals_have_normal_width_and_paired_differences():
    values = np.random.default_rng(0).normal(size=400)
    shifted = {
        name: create_mean_statistic([{"x": x + d} for x in values])
        for name, d in (("a", 0), ("b", 0.01))
    }
    result = build_view(shifted, 400, "x")
    assert np.ptp(result["intervals"]["a"]["x"]) == approx(2 * 1.96 / 20, rel=0.15)
    assert result["differences"]["intervals"]["b"] == approx([0.01, 0.01])


@pytest.fixture
def labeled_records():
    units = [
        {"text": "Voss built it.", "origin": "context"},
        {"text": "Fog.", "origin": "retrieval"},
    ]
    subsets = [
        {"removed": [0], "answer": "nobody", "strategy": "single"},
        {"removed": [1], "answer": "Voss.", "strategy": "single"},
    ]
    fields = {"answer": "Voss", "response": "Voss", "split": "test", "dataset": "d"}
    record = Record(question="Who built it?", units=units, subsets=subsets, **fields)
    return [derive_labels(record, AnswerMatcher(entailment=None), None, 0)]


def test_label_statistics_count_sources_coverage_and_labels(labeled_records):
    audits = compute_label_statistics(labeled_records)
    space, teacher = audits["candidates_by_split"]["test"], audits["teacher"]["d"]
    assert [space[k] for k in ("units", "context", "retrieval", "answer_coverage")] == [2, 1, 1, 1]
    assert audits["retrieval"]["d"]["answer_hit"] == 0
    assert audits["strategies"]["single"]["sensitivity"] == 0.5
    assert (teacher["full_correct"], teacher["perturbed_correct"]) == (1, 0.5)


def test_always_accepting_judge_disagrees_on_changed_row(labeled_records):
    rows = sample_balanced_rows(labeled_records, 2, 0)
    result = measure_agreement(rows, Scripted(lambda _: "yes"), None)
    assert result["methods"]["Rules only"] == {"mae": 0.5, "spearman": None, "equal": 0.5}
    assert measure_agreement(rows, Scripted(lambda _: "eh"), None)["undecided"] > 0
