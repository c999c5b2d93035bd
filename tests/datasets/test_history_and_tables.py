import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from knot import KnotError, Record
from knot.datasets.files import iter_records, read_records
from knot.records import create_record

ROW = {"question": "Who built it?", "units": ["Voss built it.", "Fog."], "response": "Voss"}
TURNS = [("user", "Hi"), ("assistant", "Hello")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
TABLE = [-9.0, -2.0, -8.0, -1.0]


def read_rows(*rows, columns=None):
    return [record for _, record in iter_records(rows, columns)]


@pytest.mark.parametrize(
    "history",
    [
        ["Hi", "Hello"],
        MESSAGES,
        json.dumps(MESSAGES),
        [["Hi", "Hello"]],
        [("human", "Hi"), ("ai", "Hello")],
        [{"question": "Hi", "answer": "Hello"}],
        "Human: Hi\nAI: Hello",
        [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}],
        [{"role": "USER", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": ["Hello"]}],
        [
            {"type": "human", "data": {"content": "Hi"}},
            {"lc": 1, "id": ["langchain", "AIMessage"], "kwargs": {"content": "Hello"}},
        ],
        [SimpleNamespace(type="human", content="Hi"), SimpleNamespace(type="ai", content="Hello")],
        [
            {"role": "system", "content": "Context: Voss built it."},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
            {"role": "tool", "content": "Voss built it."},
            MESSAGES[1],
        ],
        ["Hi", "Hello", "Who built it?"],
        ["Hi", "Hello", "Context: Voss built it.\nQuestion: Who built it?", "Voss"],
    ],
)
def test_history_of_each_shape_gives_the_earlier_turns(history):
    [record] = read_rows(ROW | {"history": history})
    assert record.turns == TURNS
    assert Record.model_validate_json(record.to_json()).turns == TURNS


def test_history_keeps_an_earlier_turn_that_asked_the_same_question():
    record = Record(**ROW, history=["Who built it?", "Hale"])
    assert record.turns == [("user", "Who built it?"), ("assistant", "Hale")]


@pytest.mark.parametrize(("name", "columns"), [("Chat History", None), ("log", {"history": "log"})])
def test_history_is_read_from_a_csv_cell_under_another_name(name, columns):
    with Path("log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "context", name], ["Who?", "Voss.", MESSAGES]])
    [(_, record)] = read_records("log.csv", columns)
    assert record.turns == TURNS


@pytest.mark.parametrize("history", ["edited twice", 3, {"edits": 2}, [1, 2], [{"role": "admin"}]])
def test_history_of_another_shape_is_carried_in_a_log_and_refused_in_a_call(history, caplog):
    [record] = read_rows(ROW | {"history": history})
    assert (record.turns, json.loads(record.to_json())["history"]) == ([], history)
    assert "not read as a chat" in caplog.text
    with pytest.raises(KnotError, match="history"):
        create_record("Who?", [], history=history)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "narrator", "content": "Hi"}, "role must be user, assistant, system or tool"),
        ({"role": "user"}, "content is missing"),
        ({"content": "Hi"}, "role is missing"),
        (7, "expected a string or a message"),
    ],
)
def test_malformed_chat_is_an_error_except_in_stored_labels(message, problem):
    row = ROW | {"history": [MESSAGES[0], message]}
    with pytest.raises(KnotError, match=f"record 1: history.1: {problem}"):
        read_rows(row)
    assert read_rows(row | {"format_version": 1})[0].history == row["history"]


def test_full_table_is_read_as_likelihoods_of_one_span():
    record, partial = read_rows(ROW | {"log_probs": TABLE}, ROW | {"log_probs": [None, *TABLE[1:]]})
    assert record.likelihoods.spans == [(0, 4)] and record.log_probs == TABLE
    assert record.likelihoods.removed == [[0, 1], [1], [0], []]
    assert record.likelihoods.drops.ravel().tolist() == [8, 1, 7, 0]
    assert partial.likelihoods.removed == [[1], [0], []]
    with pytest.raises(KnotError, match="record 1: log_probs needs a finite last value"):
        read_rows(ROW | {"log_probs": [*TABLE[:3], None]})


@pytest.mark.parametrize(
    "fields",
    [
        [{"log_probs": TABLE}, {"log_probs": TABLE[:3]}],
        [{"log_probs": TABLE, "tokens": list("Voss")}],
        [{"log_probs": [{"token": "V", "logprob": -1}] * 4}],
        [{"log_probs": -3.5, "likelihoods": [0.2, 0.8]}],
    ],
)
def test_token_log_probs_stay_carried_fields(fields):
    records = read_rows(*(ROW | row for row in fields))
    assert not any(record.has_labels for record in records)
    assert [record.log_probs for record in records] == [row["log_probs"] for row in fields]


def test_likelihoods_with_an_unknown_unit_are_rejected():
    labels = {"response": "Voss", "spans": [[0, 4]], "removed": [[], [2]], "log_probs": [[0], [-1]]}
    with pytest.raises(KnotError, match="record 1: cannot remove unit 2"):
        read_rows(ROW | {"likelihoods": labels})


def test_public_answers_load_with_their_history_and_tables(public_data):
    def read_first(name):
        with (public_data / "answers" / f"{name}.jsonl").open(encoding="utf-8") as file:
            return read_rows(json.loads(next(file)))[0]

    assert len(read_first("llmx").likelihoods.removed) == 1024
    chat = read_first("mtrag_un")
    assert [turn.text for turn in chat.turns] == chat.history
