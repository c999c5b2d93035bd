"""Selection of a file's layout, and passages that are joined by `|`."""

import json
import logging
from pathlib import Path

import pandas as pd
import pytest

from knot import KnotError
from knot.datasets.files import iter_records, read_records
from knot.runtime.storage import get_package_directory

UNITS = ["Voss built it. It is long.", "Fog."]
TABLE = "| Route | Fare |\n| --- | --: |\n| Kessel | 7 |\n| Orrin | 4 |"


def load_records(source, **columns):
    return [record for _, record in iter_records(source, columns)]


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("knot"), "propagate", True)
    caplog.set_level(logging.INFO, "knot")
    return lambda: caplog.messages


@pytest.mark.parametrize(
    ("header", "overrides", "response", "reference"),
    [
        ("question units answer", {}, None, "answer"),
        ("question context answer", {}, None, "answer"),
        ("query units answer", {}, None, "answer"),
        ("question units answer reference result", {}, None, "answer"),
        ("question units result ground_truth", {}, None, "ground_truth"),
        ("query context answer", {}, "answer", None),
        ("question units response answer ground_truth", {}, "response", "answer"),
        ("question units answer ground_truth", {}, "answer", "ground_truth"),
        ("question context answer expected_answer", {}, "answer", "expected_answer"),
        ("question retrieved_contexts answer", {}, "answer", None),
        ("question contexts response answer", {}, "response", "answer"),
        ("question contexts response answer ground_truth", {}, "response", "ground_truth"),
        ("query contexts response result reference_answer", {}, "response", "reference_answer"),
        ("question contexts answer", {"units": "contexts"}, "answer", None),
        ("question contexts answer", {"context": "contexts"}, "answer", None),
        ("question contexts answer", {"answer": "answer"}, None, "answer"),
        ("question units answer", {"response": "answer"}, "answer", None),
        ("question units answer truth", {"answer": "truth"}, "answer", "truth"),
        ("question hits answer", {"units": "hits"}, None, "answer"),
        ("question hits answer reference", {"units": "hits"}, "answer", "reference"),
        ("query units result reference", {"question": "query"}, "result", "reference"),
        ("question contexts out answer ground_truth", {"response": "out"}, "out", "ground_truth"),
    ],
)
def test_layout_assigns_response_and_reference(header, overrides, response, reference):
    names = header.split()
    row = {name: name for name in names} | {names[1]: UNITS}
    [record] = load_records([row], **overrides)
    assert (record.response, record.answer) == (response, reference)
    assert " ".join(record.texts) == " ".join(UNITS)


@pytest.mark.parametrize(
    ("header", "response", "reference"),
    [
        ("question contexts answer ground_truth", "answer", "ground_truth"),
        ("question units answer ground_truth", "answer", "ground_truth"),
        ("question contexts response answer", "response", "answer"),
        ("input context answer reference", "answer", "reference"),
    ],
)
def test_empty_cell_does_not_change_layout(header, response, reference, write):
    names = header.split()
    complete = {name: name for name in names} | {names[1]: UNITS}
    rows = [{k: v for k, v in complete.items() if k != empty} for empty in names[1:]]
    pd.DataFrame(rows).to_csv("a.csv")
    expected = [(row.get(response), row.get(reference)) for row in rows]
    for path in ("a.csv", write("a.jsonl", rows)):
        assert [(record.response, record.answer) for record in load_records(path)] == expected


def test_empty_column_still_determines_layout():
    Path("a.csv").write_text("question,units,answer,ground_truth,note\nWho?,[],Hale,,\n")
    [record] = load_records("a.csv", id="note")
    assert (record.response, record.answer) == ("Hale", None)


def test_unused_columns_are_carried_unchanged():
    row = {"question": "Q?", "contexts": [], "response": "a", "ground_truth": "b", "answer": "c"}
    carried = {"_id": {"$oid": "f"}, "queryId": 3, "Run Name": "x"}
    [record] = load_records([row | carried])
    assert (record.id, record.model_extra) == ("1", {"logged_answer": "c"} | carried)


def test_stored_labels_are_not_remapped(write, messages):
    row = {"id": "1", "question": "Q?", "answer": "a", "units": ["b"], "format_version": 1}
    row |= {"ground_truth": "c", "actualOutput": "d"}
    [record] = load_records(write("labels.jsonl", [row]))
    assert record.to_json() == json.dumps(row) and not messages()


def test_ragchecker_ids_are_kept(write):
    row = {"query_id": "000", "query": "Who?", "gt_answer": "Voss", "response": "Hale"}
    row["retrieved_context"] = [{"doc_id": "d1", "text": "Fog."}, {"doc_id": None, "text": "Rain."}]
    [record] = load_records(write("a.json", [{"results": [row]}]))
    assert (record.id, record.unit_ids, record.answer) == ("000", ["d1", None], "Voss")


def test_ragas_context_ids_are_read_from_csv():
    row = {"user_input": "Who?", "retrieved_contexts": UNITS, "retrieved_context_ids": [4, "x"]}
    pd.DataFrame([row]).to_csv("a.csv")
    assert load_records("a.csv")[0].unit_ids == ["4", "x"]


def test_layout_and_missing_response_are_logged_once(write, messages):
    load_records(write("a.jsonl", [{"query": "Who?", "units": UNITS, "answer": "Voss"}] * 3))
    layout, warning = messages()
    assert layout == "Reading query as `question`."
    assert warning.startswith("No response found in a.jsonl")
    assert "data.columns.response=answer" in warning


def test_native_files_log_nothing(write, messages):
    row = {"question": "Who?", "units": UNITS}
    load_records(write("a.jsonl", [row, row | {"response": "Voss"}]))
    load_records(write("b.jsonl", [row | {"subsets": [{"removed": [0], "sensitivity": 1}]}]))
    load_records(get_package_directory("data") / "starter.jsonl")
    assert len(list(read_records(write("c.jsonl", [row]), warn_missing_response=False))) == 1
    assert not messages()


def test_deepeval_prefers_retrieved_to_gold_context(messages):
    case = {"input": "Who?", "actualOutput": "Voss", "context": ["Gold."]}
    cases = [case | {"retrievalContext": UNITS}, case | {"retrievalContext": []}, case]
    assert [record.texts for record in load_records(cases)] == [UNITS, [], ["Gold."]]
    assert messages()[-1].startswith("1 records have no retrieval context")


@pytest.mark.parametrize(
    "passages",
    [
        [TABLE],
        [TABLE, "Fog."],
        ["Fog.", TABLE, TABLE, "Rain."],
        [f"Fares:\n\n{TABLE}\n\nIn crowns.", "Fog."],
        [f"{TABLE}\n", "Fog.", "Rain."],
        ["Fog.", "Route | Fare\n--- | ---\nKessel | 7", "Rain."],
        ["Fares | Kessel Ferries", "if a || b", "Fog."],
    ],
)
@pytest.mark.parametrize("column", ["retrieval_context", "context"])
def test_joined_passages_keep_tables_and_padded_pipes(passages, column):
    rows = [{"input": "Who?", "actual_output": "7", column: "|".join(p)} for p in (passages, UNITS)]
    assert [record.texts for record in load_records(rows)] == [passages, UNITS]


def test_padded_pipes_separate_passages_if_file_has_no_others():
    [record] = load_records([{"input": "Who?", "retrieval_context": "Fog. | Rain."}])
    assert record.texts == ["Fog. ", " Rain."]


def test_truncated_table_is_ambiguous_until_read_as_context():
    rows = [{"input": "Who?", "retrieval_context": f"{TABLE}\n| Kell | 9 cro|Fog."}]
    with pytest.raises(KnotError, match=r"ambiguous.*data\.columns\.context=retrieval_context"):
        load_records(rows)
    assert load_records(rows, context="retrieval_context")[0].context.startswith(TABLE)


@pytest.mark.parametrize("serialize", [list, "|".join])
def test_deepeval_source_marker_becomes_unit_source(serialize):
    passages = serialize(["deepeval_source=a.md,deepeval_context=Fog, rain.", "Sun."])
    [record] = load_records([{"input": "Who?", "retrieval_context": passages}])
    assert [(u.text, u.source) for u in record.units] == [("Fog, rain.", "a.md"), ("Sun.", None)]
