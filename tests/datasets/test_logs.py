"""File formats, and the field names of other tools."""

import csv
import gzip
import io
import json
import os
import sys
import threading
import time
import tracemalloc
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import lines

from knot import KnotError
from knot.datasets.files import iter_records, read_records
from knot.records import create_record

UNITS = ['He said "no", twice; =1+1', "It's\nin 1961 . 北京 🙂", "a, b"]
CLEAN = [
    {"id": str(n), "question": f"Who, {n}?", "units": UNITS, "response": "Voss", "answer": "1961"}
    for n in (7, 8)
]
DOCUMENTS = [{"page_content": text, "metadata": {}, "type": "Document"} for text in UNITS]
PRINTED = "[{}]".format(", ".join(f"Document(id=f(2), page_content={t!r})" for t in UNITS))


def load_fields(path, **columns):
    return [
        {"id": r.id, "question": r.question, "units": r.texts}
        | {"response": r.response, "answer": r.answer}
        for _, r in read_records(path, columns)
    ]


def format_csv(units=json.dumps, **options):
    frame = pd.DataFrame(CLEAN).assign(units=[units(UNITS)] * 2)
    return frame.to_csv(**{"index": False} | options)


def format_workbook(**sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return file.getvalue()


CELLS = [list(CLEAN[0]), *([n, f"Who, {n}?", json.dumps(UNITS), "Voss", 1961] for n in (7, 8))]
RUN = {"input": "a.csv", "scores": [{"mean": 1.5}], "run": {"cases": CLEAN, "n": 12.25}, "x": []}
FORMS = {
    "nested": lambda: json.dumps(RUN),
    "nested_indented": lambda: json.dumps(RUN, indent=2),
    "nested_batches": lambda: "\n".join(json.dumps({"results": [row]}) for row in CLEAN),
    "wrapped_lines": lambda: "\n".join(json.dumps({"record": row}) for row in CLEAN),
    "title": lambda: 'Query\nExported,today\n"Log; all, 5" wide\n,,\n\n' + format_csv(sep=";"),
    "padded_csv": lambda: "\n".join(
        ", ".join('"{}"'.format(str(cell).replace('"', '""')) for cell in row) for row in CELLS
    ),
    "line_break_in_list": lambda: format_csv(lambda units: json.dumps(units).replace("\\n", "\n")),
    "repeated_header": lambda: format_csv() + format_csv().partition("\n")[0],
    "xlsx": lambda: format_workbook(Notes=[["About"]], Log=[["RAG log"], [], *CELLS, [None]]),
    "lines": lambda: "".join(json.dumps(row) + "\n" for row in CLEAN),
    "array": lambda: json.dumps(CLEAN),
    "indented": lambda: "\ufeff" + json.dumps(CLEAN, indent=2).replace("\n", "\r\n"),
    "jq": lambda: "\n".join(json.dumps(row, indent=1) for row in CLEAN),
    "csv": format_csv,
    "pandas": lambda: format_csv(repr, index=True),
    "datasets": lambda: format_csv(lambda units: str(np.array(units, dtype=object))),
    "excel": lambda: "\ufeffsep=;\n" + format_csv(sep=";").replace("\n", "\r\n") + ";;;;\r\n",
    "tabs": lambda: format_csv(sep="\t", quoting=csv.QUOTE_ALL).replace("question", " Question"),
    "parquet": lambda: pd.DataFrame(CLEAN).assign(id=[7.0, 8.0], answer=1961).to_parquet(),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("form", FORMS)
def test_each_format_is_read_from_file_pipe_and_stdin(form, compress, monkeypatch):
    content = FORMS[form]()
    content = compress(content.encode() if isinstance(content, str) else content)
    Path("log").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    monkeypatch.setattr("knot.datasets.json_reader._CHUNK_SIZE", 50)
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content], daemon=True).start()
    assert load_fields("log") == load_fields("-") == load_fields("pipe") == CLEAN


def test_json_suffix_accepts_json_lines(write):
    assert load_fields(write("log.json", CLEAN)) == CLEAN


@pytest.mark.parametrize(
    ("names", "units"),
    [
        (("user_input", "retrieved_contexts", "response", "reference"), UNITS),
        (("question", "contexts", "answer", "ground_truth"), UNITS),
        (("input", "retrieval_context", "actual_output", "expected_output"), UNITS),
        (("input", "retrieval_context", "actual_output", "expected_output"), "|".join(UNITS)),
        (("query", "source_documents", "result", "answer"), DOCUMENTS),
        (("input", "retrievalContext", "actualOutput", "expectedOutput"), UNITS),
        (("input", "context", "actual_output", "expected_output"), "|".join(UNITS)),
        (("query", "retrieved_context", "response", "gt_answer"), [{"text": t} for t in UNITS]),
        (("Question", "Retrieved Contexts", "Answer", "Ground Truth"), UNITS),
        (("question", "units", "answer", "gold_answer"), UNITS),
        (("input", "context", "answer", "reference"), DOCUMENTS),
        (("input", "context", "answer", "reference"), UNITS),
        (("input", "context", "answer", "reference"), PRINTED),
        (("question", "units", "response", "answer"), [{"lc": 1, "kwargs": d} for d in DOCUMENTS]),
    ],
)
def test_tool_field_names_map_to_record_fields(write, names, units):
    rows = [
        {"id": row["id"]} | dict(zip(names, [row["question"], units, "Voss", 1961], strict=True))
        for row in CLEAN
    ]
    pd.DataFrame(rows).to_csv("log.csv")
    assert load_fields(write("log.jsonl", rows)) == load_fields("log.csv") == CLEAN


def test_concatenated_logs_keep_their_layouts(write):
    chain = {"input": "Who?", "context": DOCUMENTS, "answer": "Voss"}
    native = {"question": "Who?", "units": UNITS, "reference": "ticket 4", "result": "ok"}
    no_documents = {"question": "Who?", "context": [], "answer": "Voss"}
    records = load_fields(write("log.jsonl", [chain, no_documents, native]))
    assert [row["response"] for row in records] == ["Voss", "Voss", None]
    assert not any(row["answer"] for row in records)


def test_create_record_accepts_document_objects():
    document = SimpleNamespace(page_content="Fog.", metadata={"source": "a.pdf"}, id=None)
    record = create_record("Who?", [document, None])
    assert (record.texts, record.units[0].source) == (["Fog.", ""], "a.pdf")


def test_column_overrides_apply_to_every_command(knot, write, server):
    hits = [{"body": "Fog."}, {"body": "Voss built it."}]
    write("log.jsonl", [{"in": {"q": "Who built it?"}, "die Stücke": hits, "answer": "Voss"}])
    names = {"question": "in.q", "units": "die Stücke", "text": "body", "response": "answer"}
    mapping = [f"data.columns.{field}={name}" for field, name in names.items()]
    first, second = json.loads(knot("score", "log.jsonl", "--json", *mapping).out)["scores"]
    assert first < second
    assert "response: Voss" in knot("review", "log.jsonl", *mapping, *server.options).out
    [labeled] = lines(knot("label", "data.path=log.jsonl", *mapping, *server.options).out.strip())
    assert labeled["units"] == ["Fog.", "Voss built it."] and "answer" not in labeled
    mistyped = [*mapping[:3], "data.columns.response=anwser"]
    for command in ("score", "audit"):
        assert "no record has 'anwser'" in knot(command, "log.jsonl", *mistyped, status=1).err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'question,units\n"Who,\nreally?",[]\nWho, me?,[]\n', "line 4: 3 cells"),
        ("a.csv", 'question,units\nWho?,[]\n"Who?,[]\n', "line 3: not valid CSV"),
        ("a.csv", "question,units\nWho?\n", "line 2: 1 cells"),
        ("a.csv", "question,question\na,b\n", "line 1: two columns"),
        ("a.csv", "question,contexts\nWho?,Fog. Rain.\n", "line 2: .*columns.context=contexts"),
        ("a.csv", "prompt,units\nWho?,[]\n", "line 2: .*prompt, units.*columns.question="),
        ("a.csv", "question\nWho?\n\udce9\n", "line 3: not UTF-8"),
        ("a.csv", "input,query\na,b\n", "line 2: both input and query"),
        ("a.json", '[\n{"question": "a"},\n{"question":\n b}]', "line 4: not valid JSON"),
        ("a.json", '[\n{"question": "a"},\n', "line 3: the array does not end"),
        ("a.json", '[\n{"question": "a"},\n{"question": []}]', r"record 2 \(line 3\)"),
        ("a.jsonl", "[" * 100_000, "line 1: not valid JSON"),
        ("a.csv", "input,context\na,[Document(page_content='x...\n", "line 2: context must be"),
        ("a.json", '{"question": {"0": "a"}}', "orient='records'"),
        ("a.json", '{"cases": [{"prompt": "a"}]}', r"cases \(with prompt\).*columns.question="),
        ("a.json", '{"question": "a", "units": [{"body": ""}]}', "body, and data.columns.text="),
        ("a.xlsx", "PK\x03\x04", "save it as CSV"),
        ("a.xls", "\udcd0\udccf\x11\udce0", "save it as .xlsx"),
        ("a.gz", "\x1f\udc8b\x08\x00", "not valid gzip"),
        ("a.jsonl", '{"question": "a",\n{"question": "b"}', "line 1: not valid JSON"),
        ("a.jsonl", '{"question": "a"}\n{"id": 1\n{"question": "b"}', "line 2: not valid JSON"),
        ("a.json", '{"cases": [\n{"question": "a"},\n{"id": 1}]}', r"record 2 \(line 3\)"),
        ("a.json", '{"cases": [{"question": "a"}]}\n{"question": "b"}', "line 2: no 'cases'"),
        ("a.json", '{"question": ["a"], "contexts": [["b"]]}', "orient='records'"),
        ("a.csv", "Log\n\nquestion,units\nWho?,[],[]\n", "line 4: 3 cells, but line 3"),
        ("a.csv", "prompt,kind\nWho?,question\nWhy?,x\n", "line 2: question is missing"),
        ("a.csv", "input,retrieval_context\na,| Kessel | 7 ||Fog.\n", "line 2: .*is ambiguous"),
        ("a.csv", "input,retrieval_context\na,['Fog. Ra\n", "line 2: .*must be a list"),
    ],
    ids=range(28),
)
def test_invalid_file_error_names_location_and_cause(name, content, message):
    Path(name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(KnotError, match=f"^{name}.*{message}"):
        load_fields(name)


@pytest.mark.parametrize("template", ["{}", '{{"run": {{"cases": {}}}}}'])
def test_long_array_is_streamed(template):
    rows = [{"question": "Who?", "units": ["x" * 20_000]}] * 700
    Path("a.json").write_text(template.format(json.dumps(rows)))
    tracemalloc.start()
    record_count = sum(1 for _ in read_records("a.json"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert record_count == 700 and peak_bytes < 8e6


@pytest.mark.parametrize(
    "content",
    [json.dumps({"a": CLEAN[:1], "b": CLEAN}).encode(), format_workbook(a=CELLS[:2], b=CELLS)],
    ids=["json", "xlsx"],
)
def test_several_record_sections_require_an_override(content):
    Path("log").write_bytes(content)
    with pytest.raises(KnotError, match=r"both 'a' and 'b'.*data\.columns\.records="):
        load_fields("log")
    with pytest.raises(KnotError, match="the sections are a, b"):
        load_fields("log", records="c")
    assert load_fields("log", records="b") == CLEAN


def test_question_override_locates_nested_records_and_titled_header():
    Path("a.json").write_text(json.dumps({"run": 1, "cases": [{"prompt": "Who?"}]}))
    Path("a.csv").write_text("Exported,today\nprompt,note,kind\nWho?,,\n")
    for name in ("a.json", "a.csv"):
        assert [row["question"] for row in load_fields(name, question="prompt")] == ["Who?"]


def test_record_with_earlier_turns_is_not_unwrapped(write):
    row = {"history": [{"question": "Where?", "answer": "Kell"}], "input": "Who?", "contexts": []}
    assert [row["question"] for row in load_fields(write("a.jsonl", [row]))] == ["Who?"]


def test_typed_workbook_cells_become_text():
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "response"])
    for value in (datetime(1871, 5, 4), 0.07, 0.1 + 0.2, True, 0, "007", "a_x000D_\nb"):
        workbook.active.append(["When?", value])
    workbook.active["B3"].number_format = "0%"
    workbook.save("a.xlsx")
    expected = ["1871-05-04", "7%", "0.3", "true", "0", "007", "a\r\nb"]
    assert [row["response"] for row in load_fields("a.xlsx")] == expected
    workbook.active.append([None, "x"])
    workbook.save("a.xlsx")
    with pytest.raises(KnotError, match="sheet 'Sheet', row 9: question is null"):
        load_fields("a.xlsx")


@pytest.mark.parametrize(
    ("start", "filler"),
    [(b'{"question": "', b"a"), (b"[", b" "), (b'{"units": [', b'"a",'), (b"question\n", b"a")],
)
def test_oversized_gzip_row_is_rejected_before_the_end(start, filler, monkeypatch):
    monkeypatch.setattr("knot.datasets.rows.MAX_ROW_CHARACTERS", 100_000)
    # The corrupt end would raise a different error if the reader reached it.
    members = gzip.compress(start) + gzip.compress(filler * 2**20) * 1000
    Path("a.gz").write_bytes(members + b"corrupt")
    with pytest.raises(KnotError, match=r"^a\.gz, line \d: one record is past the limit"):
        load_fields("a.gz")


def test_workbook_with_extreme_compression_is_rejected(monkeypatch):
    monkeypatch.setattr("knot.datasets.rows.MAX_ROW_CHARACTERS", 100_000)
    Path("a.xlsx").write_bytes(format_workbook(a=[["question"], *[["a" * 30_000]] * 20]))
    with pytest.raises(KnotError, match="decompresses to"):
        load_fields("a.xlsx")


@pytest.mark.parametrize("run", [" ", '"', "'", "[", "\\", "'a' ", "|", "|-", " |\n", "-", "é',"])
def test_long_character_runs_are_parsed_in_linear_time(run):
    start_time = time.process_time()
    for text in (f"[{run * 30_000}x]", f"|{run * 30_000}x"):
        with Path("a.csv").open("w", encoding="utf-8") as file:
            csv.writer(file).writerows([["input", "retrieval_context"], ["Who?", text]])
        try:
            assert "".join(load_fields("a.csv")[0]["units"]).rstrip("]").endswith("x")
        except KnotError as error:
            assert "line 2" in str(error)
    assert time.process_time() - start_time < 3


def test_iter_records_accepts_records_mappings_and_frames():
    row = {"user_input": "Who?", "retrieved_contexts": np.array(UNITS), "response": "Voss"}
    frame = pd.DataFrame([row, row | {"response": None}]).convert_dtypes()
    for source in (frame, iter([row, create_record("Who?", UNITS)])):
        assert [(location, r.id, r.texts, r.response) for location, r in iter_records(source)] == [
            ("record 1", "1", UNITS, "Voss"),
            ("record 2", "2", UNITS, None),
        ]
    with pytest.raises(KnotError, match="a path or a list of records"):
        iter_records(row)
    with pytest.raises(KnotError, match=r"^record 2: a record must be"):
        list(iter_records([row, "Who?"]))
    with pytest.raises(KnotError, match="did you mean response"):
        list(iter_records([row], {"respons": "output"}))
