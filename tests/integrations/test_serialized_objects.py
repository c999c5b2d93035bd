"""The frameworks' serialized forms. test_framework_objects.py has the objects themselves."""

import json

import pandas
import pytest
from datasets import Dataset

from knot import KnotError, Record
from knot.datasets.files import iter_record_batches, iter_records
from knot.records import create_record

DOCUMENT = {"page_content": "Voss built it.", "metadata": {"url": "https://a.example"}, "id": "d"}
MESSAGE = {"role": "assistant", "content": "Voss"}


@pytest.mark.parametrize(
    ("unit", "stored"),
    [
        (
            DOCUMENT,
            {"text": "Voss built it.", "metadata": DOCUMENT["metadata"], "document_id": "d"},
        ),
        ({"text": "a", "url": "https://a.example"}, {"text": "a", "url": "https://a.example"}),
        (
            {"node": {"text": "a", "metadata": {"file_path": "https://a.example"}}, "score": 1},
            {"text": "a", "score": 1, "metadata": {"file_path": "https://a.example"}},
        ),
    ],
)
def test_source_from_metadata_is_read_but_not_serialized(unit, stored):
    record = create_record("Who?", [unit])
    assert record.to_json() == json.dumps({"question": "Who?", "units": [stored]})
    assert Record.model_validate_json(record.to_json()).sources == ["https://a.example"]


@pytest.mark.parametrize(
    "response",
    [
        MESSAGE,
        {"choices": [{"index": 0, "message": MESSAGE}]},
        {"messages": [{"role": "user", "content": "Who?"}, MESSAGE]},
        {"replies": ["Voss"]},
        [{"type": "thinking", "thinking": "Hale?"}, {"type": "text", "text": "Voss"}],
        {"input": "Who?", "answer": MESSAGE},
    ],
)
def test_nested_response_gives_its_text(response):
    assert create_record("Who?", [], response=response).response == "Voss"


@pytest.mark.parametrize(
    "response", [["Voss", "Hale"], [MESSAGE] * 2, {"a": 1}, [DOCUMENT], object]
)
def test_ambiguous_response_is_rejected(response):
    with pytest.raises(KnotError, match=r"^response: "):
        create_record("Who?", [], response=response)


def test_lone_surrogate_in_id_or_source_is_replaced():
    record = create_record("Who?", [{"text": "a", "doc_id": "d\ud83d", "url": "u\ud83d"}])
    assert (record.unit_ids, record.sources) == (["d?"], ["u?"])


def test_cyclic_response_is_rejected():
    response = {}
    response["answer"] = response
    with pytest.raises(KnotError, match=r"^response: "):
        create_record("Who?", [], response=response)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Who?", "units": ["Voss built it."], "answer": MESSAGE},
        {"question": "Who?", "context": [[DOCUMENT, 0.5]], "answer": "Voss"},
        {"question": "Who?", "docs": [DOCUMENT], "answer": "Voss"},
        {"query": "Who?", "response": {"response": "Voss", "source_nodes": [DOCUMENT]}},
    ],
)
def test_row_with_framework_values_gives_units_and_response(row):
    [(_, record)] = iter_records([row])
    assert (record.texts, record.response, record.answer) == (["Voss built it."], "Voss", None)


def test_text_passages_column_is_carried_in_a_log_and_read_in_a_batch():
    row = {"question": "Who?", "passages": ["Voss built it."], "response": "Voss"}
    [(_, logged)], [[streamed]] = iter_records([row]), iter_record_batches([row], 2)
    assert json.loads(logged.to_json()) == row | {"id": "1"}
    assert streamed.texts == row["passages"]


@pytest.mark.parametrize("create_table", [Dataset.from_list, pandas.DataFrame])
def test_record_batches_read_the_rows_of_a_table(create_table):
    rows = [{"input": "Who?", "context": [DOCUMENT], "answer": answer} for answer in ("Voss", None)]
    [batch] = iter_record_batches(create_table(rows), 2)
    assert [(r.unit_ids, r.response) for r in batch] == [(["d"], "Voss"), (["d"], None)]


def test_record_batches_yield_valid_records_before_naming_the_invalid_index():
    rows = [{"question": "Who?"}] * 3 + [{"question": "Who?", "units": [{"body": "a"}]}]
    batches = iter_record_batches(rows, 2)
    assert [[record.id for record in next(batches)] for _ in range(2)] == [["1", "2"], ["3"]]
    with pytest.raises(KnotError, match=r"^record 4 \(index 3\): units.0: text is missing"):
        next(batches)


def test_record_batches_warn_once_that_answer_is_the_reference(caplog):
    [batch] = iter_record_batches([{"question": "Who?", "units": ["a"], "answer": "Voss"}] * 2, 2)
    assert batch[0].response is None and caplog.text.count("is the reference") == 1
