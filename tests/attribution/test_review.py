import json
import math
from pathlib import Path

import pytest
from fake_server import create_completion, find_builder
from pytest import approx

from knot import Knot, LocalTeacher

UNITS = [
    "Fog covers Orrin in May.",
    "Voss built it, the Orrin bridge.",
    "Lee sells fish.",
    "Boats.",
]
QUESTION = {"question": "Who built the Orrin bridge?", "units": UNITS}
LOG = [
    QUESTION | {"id": "correct", "response": "Voss"},
    QUESTION | {"id": "wrong", "response": "Lee"},
    QUESTION | {"id": "empty", "response": "Voss", "units": []},
]


@pytest.fixture(scope="module")
def model():
    return Knot.load()


def parse_queue(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_review_without_teacher_ranks_response_from_wrong_passage_first(knot, write, model):
    output = knot("review", write("log.jsonl", LOG), "--json")
    empty, wrong, correct = results = parse_queue(output)
    assert [line["id"] for line in results] == ["empty", "wrong", "correct"]
    assert (empty["risk"], correct["evidence"][0], correct["calls"]) == (1, 1, 0)
    assert model.review(**QUESTION, response="Lee").risk == approx(wrong["risk"], abs=1e-4)
    write("references.jsonl", [record | {"answer": "Lee"} for record in LOG])
    assert knot("review", "references.jsonl", "--json").out == output.out
    text = knot("review", "log.jsonl", "--top", "2").out
    assert "response: Lee" in text and "correct" not in text
    Path("queue.jsonl").write_text(output.out)
    assert len(parse_queue(knot("score", "queue.jsonl", "--json"))[1]["scores"]) == 4


@pytest.mark.parametrize("logprobs", [True, False])
def test_review_with_teacher_measures_logged_response(knot, write, server, logprobs):
    def create_reply(message, body):
        if logprobs and body.get("logprobs"):
            tokens = [{"token": text, "logprob": -0.1, "top_logprobs": []} for text in ("Vo", "ss")]
            return create_completion(find_builder(message), logprobs={"content": tokens})
        return None

    server.reply = create_reply
    output = knot("review", write("log.jsonl", [*LOG, QUESTION]), "--json", *server.options)
    results = {line["id"]: line for line in parse_queue(output)}
    assert list(results)[:2] == ["empty", "wrong"] and "disagrees with 1 of 2" in output.err
    assert (results["wrong"]["risk_at_k"], results["correct"]["risk_at_k"]) == (1, 0.5)
    assert results["wrong"]["teacher_response"] == results["4"]["response"] == "Voss"
    assert results["correct"]["confidence"] == (
        approx(math.exp(-0.2), abs=1e-6) if logprobs else None
    )
    assert results["correct"]["calls"] == 3 + logprobs


def test_local_teacher_confidence_equals_answer_likelihood(model):
    teacher = LocalTeacher("google/flan-t5-small")
    [answer] = teacher.answer(**QUESTION, removed=[[]])
    [[likelihood]] = teacher.log_likelihood(**QUESTION, removed=[[]], answers=[answer])
    assessment = model.review(**QUESTION, response=answer, teacher=teacher)
    assert assessment.confidence == approx(math.exp(likelihood), rel=1e-4)


def test_unsupported_response_is_riskier_except_for_yes_or_no(model):
    correct, invented, polar = (
        model.review(**QUESTION, response=r) for r in ("Voss", "Smith", "Yes")
    )
    assert [each.unsupported for each in (correct, invented, polar)] == [0, 1, 0]
    assert correct.risk < 0.3 < 0.6 < invented.risk


def test_review_of_file_without_responses_names_column_option(knot, write):
    assert "data.columns.response=" in knot("review", write("a.jsonl", [QUESTION]), status=1).err


@pytest.mark.parametrize("prefix", ["Yes, and the", "No. The", "**Yes.** The"])
def test_leading_yes_or_no_does_not_hide_invented_claim(model, prefix):
    question, units = "Is the ferry running?", ["The ferry runs daily until October.", "Fog."]
    invented = model.review(question, units, f"{prefix} captain serves free lobster and champagne.")
    supported = model.review(question, units, "Yes, the ferry runs daily until October.")
    assert invented.unsupported > 0.7 and supported.unsupported == 0
    assert invented.risk > supported.risk + 0.2


@pytest.mark.parametrize(
    "refusal", ["I don't know.", "The passages do not mention the find_builder."]
)
def test_refusal_is_not_an_unsupported_claim(model, refusal):
    assessment = model.review(**QUESTION, response=refusal)
    assert assessment.unsupported == 0
    assert assessment.risk < model.review(**QUESTION, response="Smith").risk


def test_reasoning_before_answer_does_not_change_assessment(model):
    response = "<think>Perhaps Smith or Jones, who sell lobster.</think>Voss"
    assert model.review(**QUESTION, response=response) == model.review(**QUESTION, response="Voss")


@pytest.mark.parametrize("response", ["<think>Voss built it, so", "Here is the answer:"])
def test_reasoning_or_lead_in_alone_is_a_missing_response(knot, write, server, response):
    file = write("log.jsonl", [LOG[0], QUESTION | {"id": "missing", "response": response}])
    output = knot("review", file, "--json")
    first = parse_queue(output)[0]
    assert (first["id"], first["risk"], first["evidence"]) == ("missing", 1, [])
    assert "1 of 2 records have no response" in output.err
    output = knot("review", file, "--json", *server.options)
    assert [line["response"] for line in parse_queue(output)] == ["Voss", "Voss"]
    assert "disagrees" not in output.err and "No removal" not in output.err


def test_review_with_constant_teacher_reports_no_change(knot, write, server):
    server.reply = lambda *_: create_completion("Voss")
    output = knot("review", write("log.jsonl", LOG), "--json", *server.options)
    assert "No removal changed the teacher's answer for 2 of 2 records" in output.err


def test_review_keeps_unit_ids_through_the_queue(knot, write):
    units = [{"text": text, "doc_id": f"d{i}"} for i, text in enumerate(UNITS)]
    file = write("log.jsonl", [LOG[0] | {"units": units}])
    assert "best passage: [1] (d1) Voss built it" in knot("review", file).out
    output = knot("review", file, "--json")
    Path("queue.jsonl").write_text(output.out)
    for [line] in map(parse_queue, (output, knot("score", "queue.jsonl", "--json"))):
        assert line["unit_ids"] == ["d0", "d1", "d2", "d3"]


def test_review_names_changed_sentence_of_paragraph(model):
    units = ["Returns are accepted for 30 days.", *UNITS, "Gift cards expire after 12 months."]
    faithful = "Sure! Gift cards expire after 12 months. Returns are accepted for 30 days."
    changed = faithful.replace("30", "90")
    supported, assessment = (
        model.review("What are the terms?", units, r) for r in (faithful, changed)
    )
    risk, evidence, *_ = assessment
    assert supported.risk < 0.1 < 0.9 < 1 - assessment.support <= risk and len(assessment) == 6
    assert assessment.statement == changed[assessment.start : assessment.end]
    assert (assessment.statement_index, assessment.reason) == (1, 'no passage has "90 days"')
    assert sorted(evidence) == [0, 5] and supported.reason is None


def test_review_without_claim_or_units_has_no_computed_risk(model):
    refusal = model.review(**QUESTION, response="I don't know.")
    assert (refusal.risk, refusal.statement, refusal.reason) == (0, None, None)
    no_units = model.review("Who built it?", [], "Voss")
    assert (no_units.risk, no_units.statement, no_units.reason) == (
        1,
        "Voss",
        "there are no passages",
    )
