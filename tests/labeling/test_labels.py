from random import Random

import numpy as np
import pytest
from scripted import Scripted

from knot.labeling.answer_change import compute_sensitivity, compute_unit_hints, derive_labels
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.collection import collect_answers, create_sampling_planner
from knot.labeling.subsets import sample_subsets
from knot.labeling.summary import summarize_labels
from knot.records import Record, Unit

WHO = "Who built the Orrin bridge?"
MATCHER = AnswerMatcher(entailment=None)


@pytest.mark.parametrize(
    ("full", "perturbed", "changed", "expected"),
    [(1, 1, 0, 0), (1, 0, 1, 1), (1, 1, 1, 0.6), (1, 0, 0, 0.4), (0, 1, 1, 0.6), (0, 0, 0, 0)],
)
def test_sensitivity_follows_equations_10_and_31(full, perturbed, changed, expected):
    assert compute_sensitivity(full, perturbed, changed, 0.4) == pytest.approx(expected)


def test_unit_hints_follow_equation_11():
    removed = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0]], dtype=bool)
    assert compute_unit_hints(removed, np.array([1, 0.6, 0])) == pytest.approx([0.8, 0.3, 0])


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 11, 300])
def test_sample_subsets_returns_distinct_subsets_up_to_the_maximum(count):
    units = [Unit(text=f"Orrin {'bridge ' * (i % 3)}{i}", origin="ab"[i % 2]) for i in range(count)]
    for seed in range(10):
        subsets = sample_subsets(WHO, units, 12, Random(seed))
        assert len(subsets) == min(12, 2**count - 1)
        assert all(subset and set(subset) <= set(range(count)) for subset in subsets)
        assert count < 11 or len(set(subsets.values())) == 7


def test_each_strategy_removes_the_documented_units():
    texts = [
        "Rain fell.",
        "Voss built the Orrin bridge.",
        "Orrin is old.",
        "Masons.",
        "Sun.",
        "Fog.",
    ]
    origins = ["context", "context", "retrieval", "reasoning", "retrieval", "subquestion"]
    units = [Unit(text=t, origin=o) for t, o in zip(texts, origins, strict=True)]
    first = {name: subset for subset, name in sample_subsets(WHO, units, 7, Random(0)).items()}
    assert first["top_relevance"] == (1,)
    assert first["top_discriminative"] == (2,)
    assert first["mixed_source"] == (1, 2, 3, 5)
    assert first["background_control"] == (3,)
    assert first["complement"] == (0, 3, 4, 5)


def label_record(alpha=None, **fields):
    teacher = Scripted(lambda message: "Voss" if "Voss" in message else "Hale", window=200)
    record = Record(**{"question": WHO, "units": ["By Voss.", "Rain.", "Fog."]} | fields)
    [answered] = collect_answers([record], teacher, create_sampling_planner(12, 0))
    return derive_labels(answered, MATCHER, alpha, 0)


@pytest.mark.parametrize(("answer", "value"), [("Voss", 1), (None, 1), ("Hale", 0.6), ("X", 0.6)])
def test_labels_follow_the_deciding_unit(answer, value):
    record = label_record(answer=answer, response="Quill")
    assert record.sensitivities == pytest.approx(value * record.removed[:, 0])
    assert (record.response, record.no_knowledge) == ("Voss", "Hale")
    assert (record.logged_response, record.logged_response_differs) == ("Quill", True)
    assert any(subset.retained for subset in record.subsets) == (value == 1)


def test_derive_labels_recomputes_sensitivities_only_with_alpha():
    record = label_record(0.1, answer="X")
    assert set(derive_labels(record, MATCHER, None, 0).sensitivities) == {0, 0.9}
    assert set(derive_labels(record, MATCHER, 0.5, 0).sensitivities) == {0, 0.5}


def test_derive_labels_matches_a_row_with_a_missing_verdict():
    rows = [{"removed": [0], "answer": "Voss", "changed": False}]
    record = Record(question=WHO, units=["a"], answer="Voss", response="Voss", subsets=rows)
    assert derive_labels(record, MATCHER, None, 0).sensitivities.tolist() == [0]


def test_retention_marks_rows_and_deletes_none():
    rows = [{"removed": [i], "sensitivity": float(i == 0)} for i in range(6)]
    rows[5]["strategy"] = "background_control"
    record = Record(question=WHO, units=list("abcdef"), subsets=rows)
    retained = [subset.retained for subset in derive_labels(record, MATCHER, None, 0).subsets]
    assert (len(retained), sum(retained), retained[0], retained[5]) == (6, 3, True, True)


def test_summary_lists_skipped_records():
    records = [
        label_record(id="long", units=["word " * 99]),
        label_record(id="empty", units=[]),
        label_record(),
    ]
    summary = summarize_labels(records)
    assert [entry["id"] for entry in summary["skipped"]] == ["long", "empty"]
    assert summary["rows"] == 7


def create_stored_record(response, answers, **labels):
    rows = [{"removed": [i], "answer": answer, **labels} for i, answer in enumerate(answers)]
    return Record(question=WHO, units=list("abc"), response=response, subsets=rows)


def test_stored_verdicts_change_only_with_rematch():
    labels = {"changed": True, "correct": False, "sensitivity": 1.0, "retained": True}
    record = create_stored_record("Voss [2]", ["Voss [1]", "Hale [1]"], **labels)
    assert derive_labels(record, MATCHER, None, 0).subsets == record.subsets
    assert derive_labels(record, MATCHER, 0.7, 0).subsets == record.subsets
    rematched = derive_labels(record, MATCHER, None, 0, rematch=True)
    assert rematched.sensitivities.tolist() == [0, 1]
    assert rematched.hints == [0, 1, 0]


@pytest.mark.parametrize("reply", ["", "<think>The passage says", "Based on the context:"])
def test_stored_reply_without_an_answer_gets_no_label(reply):
    record = derive_labels(create_stored_record("Voss", [reply, "Hale"]), MATCHER, None, 0)
    assert [(row.answer, row.sensitivity) for row in record.subsets] == [("Hale", 1)]
    assert summarize_labels([record])["unanswered_removals"] == 1

    record = derive_labels(create_stored_record(reply, ["Voss", "Hale"]), MATCHER, None, 0)
    assert record.subsets is None
    assert "labels.relabel=true" in record.skipped

    record = create_stored_record("Voss", [reply], sensitivity=0.5)
    assert derive_labels(record, MATCHER, None, 0).sensitivities.tolist() == [0.5]
