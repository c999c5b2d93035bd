import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from knot import KnotError
from knot.datasets.files import read_records, write_records
from knot.records import MAX_CHARACTERS, Statement, build_removal_mask, create_record

ROWS = [
    {"id": "7", "question": "Quand ?", "answer": "1984", "units": ["Née\u2028en 1984.", "true"]},
    {"id": "007", "question": "When?", "answer": "2020-01-02", "units": ["None"]},
]


def load_file(path):
    return [record for _, record in read_records(path)]


def test_bom_crlf_nulls_and_numbers_do_not_change_records(write):
    clean = load_file(write("clean.jsonl", ROWS))
    assert [r.model_dump(exclude_none=True) for r in clean] == ROWS
    untyped_rows = [
        ROWS[0] | {"id": 7, "answer": 1984, "choices": None, "response": float("nan")},
        ROWS[1],
    ]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in untyped_rows)
    Path("windows.jsonl").write_bytes(lines.encode("utf-8-sig"))
    Path("array.json").write_text(json.dumps(ROWS, indent=2))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "table.parquet")
    for name in ("windows.jsonl", "array.json", "table.parquet"):
        assert load_file(name) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"question": "Q?", ', "not valid JSON"),
        (b'{"question": "caf\xe9"}', "not UTF-8"),
        (b"[1]", "must be a JSON object"),
        (b'{"units": []}', "question is missing"),
        (b'{"question": " "}', "question is empty"),
        (b'{"question": "Q \\ud83d"}', "question"),
        (b'{"question": "Q?", "units": "text"}', "units must be a list"),
        (b'{"question": "Q?", "units": [{"id": 1}]}', "units.0: text is missing"),
        (b'{"question": "Q?", "split": "val"}', "split: Input should be"),
        (b'{"question": "Q?", "format_version": 99}', "upgrade knot-qa"),
        (b'{"question": "Q?", "units": ["a"], "subsets": [{"removed": [0]}]}', "needs a sens"),
        (
            b'{"question": "Q?", "units": ["a"], "subsets": [{"removed": [1], "sensitivity": 1}]}',
            "cannot remove unit 1",
        ),
        (
            b'{"question": "Q?", "units": ["a"], "subsets": [{"removed": [0], "sensitivity": 2}]}',
            "less than or equal to 1",
        ),
        (json.dumps({"question": "Q?", "units": ["a"] * 1001}).encode(), "limit of 1,000"),
    ],
    ids=range(14),
)
def test_invalid_record_error_names_file_line_and_cause(line, message):
    Path("bad.jsonl").write_bytes(b'{"question": "Fine?"}\n\n' + line + b"\n")
    with pytest.raises(KnotError, match=rf"^bad\.jsonl, line 3: .*{message}"):
        load_file("bad.jsonl")


def test_write_records_preserves_unknown_fields(write):
    row = {"id": "q", "question": "Q?", "units": ["a", {"text": "b", "page": 3}], "user": {"n": 1}}
    write_records(Path("out.jsonl"), load_file(write("in.jsonl", [row])))
    assert json.loads(Path("out.jsonl").read_text()) == row


def test_log_fields_that_collide_with_labeling_fields_are_prefixed(write):
    row = {"question": "Q?", "answers": ["x"], "teacher": "gpt", "correct": 3, "note": "cut \ud83d"}
    write_records(Path("out.jsonl"), load_file(write("in.jsonl", [row])))
    [record] = load_file("out.jsonl")
    assert (record.references, record.teacher, record.correct) == (["x"], None, None)
    assert record.model_extra == {"logged_teacher": "gpt", "logged_correct": 3, "note": row["note"]}


def test_record_formats_choices_and_splits_context(write):
    [record] = load_file(
        write(
            "a.jsonl", [{"question": "Q?", "choices": [1, "x"], "context": "It rained. We left."}]
        )
    )
    assert (record.id, record.formatted_question, record.texts) == (
        "1",
        "Q?\nA. 1\nB. x",
        ["It rained.", "We left."],
    )


def test_removal_mask_accepts_indices_or_booleans():
    expected = [[True, False, True], [False, False, False]]
    assert build_removal_mask([[0, 2], []], 3).tolist() == expected
    assert build_removal_mask(np.array(expected), 3).tolist() == expected
    for invalid in ([0, 2], [[-1]], [[0.5]], [[True]], None, np.array([[0, 0, 1]])):
        with pytest.raises(KnotError):
            build_removal_mask(invalid, 3)


def test_create_record_rejects_string_as_units():
    with pytest.raises(KnotError, match="valid list"):
        create_record("Q?", "a passage")


@pytest.mark.parametrize("field", ["response", "logged_response", "answer"])
def test_text_fields_count_toward_size_limit_except_in_stored_labels(field):
    fields = {field: "x" * MAX_CHARACTERS}
    with pytest.raises(KnotError, match="1,000,003 characters is past the limit"):
        create_record("Q?", ["a"], **fields)
    assert getattr(create_record("Q?", ["a"], format_version=1, **fields), field) == fields[field]


def test_unit_ids_are_read_from_each_tools_field():
    units = [
        {"text": "a", "id": 0, "doc_id": "ignored"},
        {"text": "b", "doc_id": 7.0},
        {"page_content": "c", "id": "shared"},
        {"page_content": "d", "id": "shared"},
        {"page_content": "e", "metadata": {"id": "m"}},
        {"node": {"id_": "n", "text": "f"}, "score": 0.5},
        "g",
    ]
    record = create_record("Q?", units)
    assert record.unit_ids == ["0", "7", "shared", "shared", "m", "n", None]
    assert [unit.id for unit in record.units] == ["0", *[None] * 6]
    assert record.texts == list("abcdefg")
    assert create_record("Q?", ["a", "b"]).unit_ids is None
    assert create_record("Q?", ["a", "b"], retrieved_context_ids=[4, "x"]).unit_ids == ["4", "x"]
    assert create_record("Q?", ["a"], retrievedContextIds=["x"]).unit_ids == ["x"]
    assert create_record("Q?", ["a", "b"], retrieved_context_ids=[4]).unit_ids is None


def test_statements_index_the_logged_response():
    response = "<think>Hale?</think>Voss built it. It opened in 1871."
    statements = create_record("Q?", [], response=response).statements
    assert all(isinstance(statement, Statement) for statement in statements)
    assert [response[s.start : s.end] for s in statements] == [
        "Voss built it.",
        "It opened in 1871.",
    ]
    assert create_record("Q?", []).statements == ()
