from pathlib import Path

import pytest
from conftest import lines
from scripted import Scripted

from knot import FunctionTeacher, KnotError, Record, label_records
from knot.datasets.splits import (
    hash_training_rows,
    select_labeled_records,
    select_records_with_labels,
)
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.prefix_subsets import sample_likelihood_removals
from knot.labeling.survival import derive_survival
from knot.runtime.storage import create_rng, hash_values

UNITS = ["Voss built the bridge.", "It opened in 1920.", "Fog hid the town."]
PARAGRAPH = "Voss built the bridge. It opened in 1920."
ROW = {"question": "What is known about the bridge?", "units": UNITS, "split": "train"}


def answer_with_facts(text):
    return " ".join(unit for unit in UNITS[:2] if unit in text) or "I don't know."


def score_overlap(text, response):
    return -sum(word not in text for word in response.split()) / 3


def create_teacher(style="short", window=10_000):
    answer = answer_with_facts if style == "long" else lambda m: "Voss" if "Voss" in m else "Hale"
    return Scripted(answer, score_overlap, window, style)


def label_rows(rows, teacher, planner=None, **options):
    config = {"labels": {"entailment": None, **options}}
    return label_records(rows, teacher, config=config, planner=planner)


@pytest.mark.parametrize(
    ("kind", "style", "response", "has_subsets", "scored"),
    [
        ("auto", "short", None, True, None),
        ("auto", "short", "Voss", True, None),
        ("auto", "short", PARAGRAPH, False, PARAGRAPH),
        ("auto", "long", None, True, PARAGRAPH),
        ("auto", "long", "Hale built the old bridge.", True, "Hale built the old bridge."),
        ("answer_change", "long", PARAGRAPH, True, None),
        ("likelihood", "short", None, False, "Voss"),
        ("likelihood", "short", " ", False, "Voss"),
        ("likelihood", "long", "Hale", False, "Hale"),
        ("both", "short", PARAGRAPH, True, PARAGRAPH),
    ],
)
def test_label_kind_selects_the_labels(kind, style, response, has_subsets, scored):
    teacher = create_teacher(style)
    [record] = label_rows([ROW | {"response": response}], teacher, kind=kind)
    assert bool(record.subsets) == has_subsets
    assert (record.likelihoods and record.likelihoods.response) == scored
    assert record.logged_response == response
    assert not any(subset.survived for subset in record.subsets or [])
    if not has_subsets:
        assert record.response == scored
        assert len(teacher.messages) == int(scored != response)


def test_likelihood_labels_use_the_seeded_removals_and_four_decimals():
    units = [*UNITS, "Boats pass."]
    rows = [ROW | {"response": PARAGRAPH, "units": units}]
    [record] = label_rows(rows, create_teacher(), subsets=8)
    rng = create_rng(0, "likelihood", ROW["question"])
    expected = sample_likelihood_removals(PARAGRAPH, units, 8, rng)
    assert record.likelihoods.removed == list(map(list, expected))
    assert record.likelihoods.log_probs[:2] == [[0], [-2.3333]]
    assert len(label_rows(rows, create_teacher())[0].likelihoods.removed) == 16


def test_planner_selects_the_removals_of_the_requested_kind():
    rows, plan = [ROW | {"response": PARAGRAPH}], {(0,): "first"}
    [record] = label_rows(rows, create_teacher(), lambda _: plan)
    assert record.likelihoods is None and record.subsets[0].strategy == "first"
    [record] = label_rows(rows, create_teacher(), lambda _: plan, kind="likelihood")
    assert record.likelihoods.removed == [[0], []]


def test_mixed_labels_load_without_teacher_and_relabel_from_the_logged_response():
    rows = [
        ROW | {"response": PARAGRAPH},
        ROW | {"question": "Who built it?"},
        ROW | {"question": "Why?", "response": PARAGRAPH, "units": ["word " * 100]},
        ROW | {"question": "How?", "response": PARAGRAPH, "units": []},
    ]
    labeled = label_rows([row | {"split": "test"} for row in rows], create_teacher(window=200))
    summary = labeled.summary
    assert (summary["rows"], summary["likelihood_rows"], summary["questions"]["test"]) == (7, 8, 2)
    reasons = [skipped["reason"] for skipped in summary["skipped"]]
    assert reasons == ["needs more than the window", "has no units and no context"]
    labeled.save("labels.jsonl")
    label_rows("labels.jsonl", None).save("copy.jsonl")
    assert Path("copy.jsonl").read_bytes() == Path("labels.jsonl").read_bytes()
    assert [record.id for record in select_records_with_labels(labeled, "test")] == ["1", "2"]
    assert [record.id for record in select_labeled_records(labeled, "test")] == ["2"]
    relabeled = label_rows("labels.jsonl", create_teacher(), kind="answer_change")[0]
    assert (relabeled.likelihoods, relabeled.logged_response) == (None, PARAGRAPH)


def test_run_directory_with_only_likelihoods_is_refused_for_answer_change():
    def label_into_directory(kind):
        rows, config = [ROW | {"response": PARAGRAPH}], {"labels.kind": kind}
        return label_records(rows, create_teacher(), output_dir="run", config=config)

    assert label_into_directory("auto")[0].likelihoods
    with pytest.raises(KnotError, match="only likelihood labels"):
        label_into_directory("answer_change")


def test_hash_training_rows_covers_likelihoods_and_is_unchanged_without_them():
    [record] = label_rows([ROW | {"response": PARAGRAPH}], create_teacher(), kind="both")
    row = ("train", record.question, UNITS, record.removed.tolist(), record.sensitivities.tolist())
    assert hash_training_rows([record.replace(likelihoods=None)]) == hash_values([row])
    assert hash_training_rows([record]) != hash_values([row])


def test_full_table_is_used_as_stored_labels_and_keeps_its_response_for_relabeling():
    row = ROW | {"response": PARAGRAPH, "log_probs": [-8, -5, -6, -1, -8, -5, -6, -1]}
    labeled = label_rows([row], None)
    assert labeled.summary["teaches"] and labeled.summary["mean_sensitivity"] is None
    [record] = label_rows(labeled, create_teacher())
    assert record.likelihoods.response == PARAGRAPH and record.likelihoods.log_probs[0] == [0]


def test_text_only_teacher_labels_the_survival_of_each_statement():
    teacher = FunctionTeacher(lambda question, passages: answer_with_facts(passages))
    labeled = label_rows([ROW], teacher)
    for subset in labeled[0].subsets:
        assert subset.survived == [0 not in subset.removed, 1 not in subset.removed]
    assert label_rows(labeled, None, rematch=True)[0].subsets == labeled[0].subsets
    [record] = label_rows([ROW], teacher, kind="answer_change")
    assert [subset.survived for subset in record.subsets] == [None] * 7
    with pytest.raises(KnotError, match="kind=both is not possible"):
        label_rows([ROW], FunctionTeacher(lambda *_: pytest.fail("was called")), kind="both")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The bridge was built by Voss. It opened in 1931.", [True, False]),
        ("Hale built the bridge. In 1920 it opened.", [False, True]),
        ("**Voss** built the bridge [1]. The context does not say when it opened.", [True, False]),
    ],
)
def test_derive_survival_matches_reworded_statements(answer, expected):
    subsets = [{"removed": [0], "answer": answer, "changed": True}]
    record = Record(**ROW, response=PARAGRAPH, subsets=subsets)
    assert derive_survival(record, AnswerMatcher(entailment=None)).subsets[0].survived == expected


def test_label_command_scores_with_a_function_and_resumes_from_the_cache(knot, write):
    Path("scoring_pipeline.py").write_text(
        "def answer(question, passages):\n"
        "    return 'Voss built the bridge.'\n"
        "def score(question, passages, response, history):\n"
        "    return -len(history) - 1 / (1 + len(passages))\n"
    )
    write("logs.jsonl", [ROW | {"chat_history": ["Hi", "Hello"]}])
    options = ["data.path=logs.jsonl", "teacher=function", "cache_dir=cache"]
    options += ["teacher.function=scoring_pipeline.py:answer"]
    options += ["teacher.log_likelihood_function=scoring_pipeline.py:score"]
    assert "9 calls, 0 cached" in knot("label", *options, "output_dir=first").err
    assert "0 calls, 9 cached" in knot("label", *options, "output_dir=second").err
    [row] = lines("second/labels.jsonl")
    assert "subsets" not in row and row["likelihoods"]["log_probs"][:2] == [[-2.25], [-3]]
    assert row["likelihoods"]["spans"] == [[0, 22]]
