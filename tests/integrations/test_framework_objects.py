"""The real objects of LangChain, LlamaIndex and Haystack, and the recipes of their page."""

import copy
import csv
import importlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread

import httpx2
import pytest
from test_docs import ROOT, extract_code_blocks

from knot import FunctionTeacher, KnotError, Record, label_records
from knot.datasets.files import iter_records, read_records
from knot.records import create_record

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "integrations.md"
QUESTION, TEXT = "Who built the bridge?", "Mara Voss built the Orrin bridge."


@pytest.fixture(scope="module")
def samples():
    """Import the frameworks without telemetry. It takes seconds, so collection does not do it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAYSTACK_TELEMETRY_ENABLED", "false")
        patch.setenv("LANGSMITH_TRACING_V2", "false")  # It overrides the other tracing variables.
        yield importlib.import_module("framework_samples")


def assert_complete_record(record):
    assert (record.question, record.texts, record.response) == (QUESTION, [TEXT], TEXT)
    assert (record.unit_ids, record.sources, record.answer) == (["a"], ["bridges.pdf"], None)


def test_documents_keep_text_id_and_source_without_embedding_or_mutation(samples):
    originals = copy.deepcopy(samples.DOCUMENTS)
    for document in samples.DOCUMENTS:
        record = create_record(QUESTION, [document], response=TEXT)
        assert_complete_record(record)
        assert_complete_record(Record.model_validate_json(record.to_json()))
        assert "123456" not in record.to_json()
    assert originals == samples.DOCUMENTS


def test_responses_give_their_text_without_reasoning(samples):
    for response in samples.create_responses():
        assert create_record(QUESTION, [], response=response).response == TEXT


def test_unconsumed_stream_is_rejected_and_left_unread(samples):
    response = samples.StreamingResponse(iter([TEXT]))
    with pytest.raises(KnotError, match="stream that is not consumed"):
        create_record(QUESTION, [], response=response)
    assert str(response) == TEXT


def test_questions_give_their_text(samples):
    assert {create_record(question, []).question for question in samples.QUESTIONS} == {QUESTION}


def test_tool_message_is_a_unit(samples):
    message = samples.messages.ToolMessage(TEXT, tool_call_id="1")
    assert create_record(QUESTION, [message]).texts == [TEXT]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_histories_give_their_turns(samples):
    for history in samples.create_histories():
        [(_, logged)] = iter_records([{"question": QUESTION, "chat_history": history}])
        for record in (logged, create_record(QUESTION, [], history=history)):
            assert Record.model_validate_json(record.to_json()).turns == samples.TURNS


def test_outputs_are_records_and_arguments(samples):
    for output in (samples.CHAIN_OUTPUT, samples.HAYSTACK_ANSWER):
        assert_complete_record(create_record(output, output, response=output))
    for _, record in iter_records(samples.ROWS):
        assert_complete_record(record)


def test_log_files_hold_serialized_and_printed_objects(samples, write):
    with Path("log.csv").open("w", newline="") as file:
        cells = [[samples.SCORED_NODE], [(samples.DOCUMENT, 0.5)]]
        rows = [[QUESTION, cell, TEXT] for cell in cells]
        csv.writer(file).writerows([["query", "context", "response"], *rows])
    records = [*read_records(write("log.jsonl", samples.SERIALIZED_ROWS)), *read_records("log.csv")]
    assert len(records) == 5
    for _, record in records:
        assert_complete_record(record)


def test_teacher_takes_and_returns_objects(samples):
    teacher = FunctionTeacher(lambda *_: samples.MESSAGE)
    assert teacher.answer(samples.QUESTIONS[0], [samples.NODE], [[]]) == [TEXT]
    [record] = label_records([samples.HAYSTACK_ANSWER], FunctionTeacher(lambda *_: TEXT))
    assert_complete_record(record)


def test_framework_recipes_cite_the_source(samples, capsys):
    namespace = {
        "query_engine": samples.create_query_engine(),
        "pipeline": samples.create_pipeline(),
    }
    exec("\n".join(extract_code_blocks(PAGE, "python")[:-1]), namespace)
    langchain_line, llama_line, _ = capsys.readouterr().out.splitlines()
    assert langchain_line.startswith(TEXT) and langchain_line.endswith("['bridges.pdf']")
    assert llama_line == "[('a', 'bridges.pdf')]"
    assert namespace["assessment"].risk < 0.5
    results = list(map(json.loads, Path("attributions.jsonl").read_text().splitlines()))
    assert [result["statements"][0]["citations"][0]["unit_id"] for result in results] == ["a", "a"]


def test_service_recipe_answers_concurrent_requests_and_rejects_bad_input():
    import uvicorn

    exec(extract_code_blocks(PAGE, "python")[-1], namespace := {})
    body = {"question": QUESTION, "response": TEXT}
    valid = [body | {"units": [*["Fog is common."] * n, {"text": TEXT, "id": n}]} for n in range(4)]
    invalid = [body, body | {"units": [{"body": TEXT}]}, valid[0] | {"response": " "}]
    server = uvicorn.Server(uvicorn.Config(namespace["app"], log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/attribute"
        thread = Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx2.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor() as pool:
                replies = list(pool.map(lambda row: client.post(url, json=row), valid + invalid))
        finally:
            server.should_exit = True
            thread.join()
    assert [reply.status_code for reply in replies] == [200] * 4 + [422] * 3
    citations = [reply.json()["statements"][0]["citations"][0] for reply in replies[:4]]
    assert [(c["unit_index"], c["unit_id"]) for c in citations] == [(n, str(n)) for n in range(4)]
    assert "units.0: text is missing" in replies[5].json()["detail"]
