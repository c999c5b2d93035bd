import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from fake_server import create_completion
from pytest import approx
from scripted import Scripted

from knot import AuditResult, FunctionTeacher, KnotError, LocalTeacher, ServerTeacher
from knot.audit.api import audit_record, audit_records
from knot.audit.results import Game
from knot.reporting.audit_page import render_audit_page
from knot.reporting.audit_text import format_audit
from knot.runtime.storage import read_json, write_json
from knot.teachers.protocol import ScoredTokens

UNITS = ["Voss built it.", "Signed: Voss.", "Length: 90.", "Material: steel.", "Fog is common."]
CLAIMS = ["It was built by **Voss** [1].", "It has 90 metres of steel.", "Nobody pays any toll."]
RESPONSE = (
    f"<think>Voss, steel?</think>Sure! Here is what I found:\n\n{CLAIMS[0]} {CLAIMS[1]} "
    f"I don't know who painted it. {CLAIMS[2]} Let me know if you need anything else!"
)
ROW = {"id": "q", "question": "What is known?", "units": UNITS, "response": RESPONSE}
FINDINGS = [
    {(0,): "carries", (1,): "carries", (0, 1): "repeat"},
    {(2,): "leans", (3,): "leans", (2, 3): "together"},
    {},
]


def score_word(context, word):
    """A keyword costs 10 nats unless the context has it. Fog shifts every word slightly."""
    keyword = re.search("Voss|90|steel|painted|found", word)
    return -1 - 10 * bool(keyword and keyword[0] not in context) - 0.1 * ("Fog" in context)


def score_response(question, passages, response):
    return sum(score_word(" ".join(passages), word) for word in response.split())


class TokenTeacher(Scripted):
    """`score(message, word)` is the log-probability of each word."""

    def check_likelihood_support(self):
        return "tokens"

    def _compute_token_scores(self, requests):
        self.messages += [request.message for request in requests]
        for index, request in enumerate(requests):
            words = list(re.finditer(r"\s*\S+", request.continuation))
            scores = [self._likelihood(request.message, word[0]) for word in words]
            yield {index: ScoredTokens([word.span() for word in words], scores)}


def get_findings(audit):
    return {dividend.units: dividend.finding for dividend in audit.dividends if dividend.finding}


def audit_gains(compute_gain, unit_count=4, **config):
    """Audit a nine-word statement, with a margin of 3, whose gain depends on the kept digits."""
    teacher = FunctionTeacher(
        pytest.fail, log_likelihood_function=lambda _, units, __: compute_gain("".join(units)) - 200
    )
    row = ROW | {"units": list("0123456789"[:unit_count]), "response": "word " * 8 + "end."}
    return audit_record(row, teacher, config=config).statements[0]


@pytest.fixture(scope="module")
def token_audit():
    teacher = TokenTeacher(score=score_word)
    return audit_record(ROW, teacher), teacher


def test_token_teacher_audits_every_claim_from_one_call_per_prompt(token_audit):
    result, teacher = token_audit
    assert [result.response[s.start : s.end] for s in result.statements] == CLAIMS
    assert list(map(get_findings, result.statements)) == FINDINGS
    assert result.calls == teacher.calls == 326 and result.exact
    first = result.statements[0]
    assert {d.units: d.value for d in first.dividends if d.sign} == approx(
        {(0,): 10, (1,): 10, (0, 1): -10}
    )
    assert (first.baseline, first.margin) == approx((-16, math.sqrt(5)))
    assert first.shapley == approx([5, 5, 0, 0, -0.6])
    assert result.shapley == approx(np.sum([s.shapley for s in result.statements], axis=0))
    assert result.answers == (f"It was built by Voss. {CLAIMS[1]} {CLAIMS[2]}",)


def test_every_output_names_the_game_and_result_round_trips(token_audit):
    result, _ = token_audit
    line = json.dumps(result.to_dict(), allow_nan=False)
    assert AuditResult.model_validate(json.loads(line)) == result
    assert result.has_preference_change and result.describe_warning() is None
    text = format_audit(result)
    for output in (line, text, render_audit_page([result])):
        assert "log-likelihood of each statement over kept units" in output
        assert "log-odds" not in output and "assumes that the true grouping" in output
    assert "U2 + U3: +20.00 together; +10.00, +10.00 alone" in text
    assert text.count("No finding") == 1


@pytest.mark.parametrize(
    ("compute_gain", "expected"),
    [
        (lambda kept: 20 * ("0" in kept and "1" in kept), {(0, 1): "together"}),
        (lambda kept: 20 * (set(kept) >= set("012")), {(0, 1, 2): "together"}),
        (
            lambda kept: 20 * len(set(kept) & set("012")),
            {(0,): "leans", (1,): "leans", (2,): "leans", (0, 1, 2): "together"},
        ),
        (
            lambda kept: 60 * ("0" in kept) + 8 * ("1" in kept),
            {(0,): "leans", (1,): "leans", (0, 1): "together"},
        ),
        (
            lambda kept: 20 * ("2" in kept and bool(set(kept) & set("01"))),
            {(0, 2): "together", (1, 2): "together"},
        ),
        (lambda kept: 20 * ("0" in kept) - 15 * ("1" in kept), {(0,): "carries", (0, 1): "oppose"}),
        # The first unit has only a part of what the second has, so it does not replace it.
        (
            lambda kept: max(25 * ("0" in kept), 45 * ("1" in kept)),
            {(0,): "leans", (1,): "carries", (0, 1): "interact"},
        ),
        # Unrelated units that matter only without the source.
        (
            lambda kept: 30 if "0" in kept else 5 * ("1" in kept) - 9 * ("2" in kept),
            {(0,): "carries"},
        ),
        (lambda kept: -5 * len(kept), {}),
    ],
)
def test_findings_match_known_game(compute_gain, expected):
    assert get_findings(audit_gains(compute_gain)) == expected


def test_pairs_are_not_sufficient_when_the_full_context_adds_more():
    statement = audit_gains(lambda kept: 20 * len(set(kept) & set("012")), max_order=2)
    assert set(get_findings(statement).values()) == {"leans"}


def test_dividends_are_averaged_over_orders_and_margin_option_replaces_default():
    statement = audit_gains(lambda kept: 2 * (kept == "01"), unit_count=2, margin=0.5)
    pair = statement.dividends[2]
    assert (pair.value, pair.across_orders, pair.sign, statement.margin) == (1, (0, 2), 1, 0.5)


def test_copies_form_one_unit_and_uncertain_pair_gets_no_finding():
    units = ["Voss built the old bridge at Orrin.", "Voss built the old bridge in Orrin."]
    result = audit_record(ROW | {"units": [*units, units[0]]}, TokenTeacher(score=score_word))
    assert [unit.passages for unit in result.units] == [(0, 2), (1,)] and result.groupings == 2
    assert get_findings(result.statements[0]) == {(0,): "carries", (1,): "carries"}


def test_separated_copies_are_redundant_and_counted_once():
    teacher = TokenTeacher(score=score_word)
    result = audit_record(ROW | {"units": UNITS[:1] * 2, "cannot_link": [[0, 1]]}, teacher)
    assert get_findings(result.statements[0]) == FINDINGS[0] and result.calls == teacher.calls == 3


def test_response_that_no_unit_affects_gets_warning():
    result = audit_record(ROW | {"units": UNITS[4:]}, TokenTeacher(score=score_word))
    assert not result.has_preference_change
    assert "made the response more probable" in format_audit(result)


@pytest.mark.parametrize(
    "response", [None, "I cannot answer that.", "You're welcome! Have a great day."]
)
def test_own_response_is_audited_if_the_record_states_no_answer(response):
    teacher = TokenTeacher(lambda _: CLAIMS[1], score_word)
    result = audit_record(ROW | {"units": UNITS[2:4], "response": response}, teacher)
    assert result.response == CLAIMS[1] and result.calls == teacher.calls == 6


@pytest.mark.parametrize(
    "fields",
    [
        {"response": "Sure! Here is the answer to your question about the bridge:\n\nMara Voss"},
        {"response": "It was built by Voss.", "choices": ["Voss", "Hale"]},
    ],
)
def test_short_answer_and_multiple_choice_keep_the_log_odds_game(fields):
    result = audit_record(ROW | fields | {"units": UNITS[:1]}, Scripted(str, lambda *_: -1.0))
    assert (result.game, result.margin) == ("log-odds over kept units", 0.1)
    assert not {"statements", "response"} & result.to_dict().keys()


def test_record_past_the_window_is_skipped_without_a_call():
    teacher = TokenTeacher(score=score_word, window=60)
    assert "window" in audit_record(ROW, teacher).skipped and teacher.calls == 0


def test_function_teacher_gets_statements_by_prefixes():
    teacher = FunctionTeacher(pytest.fail, log_likelihood_function=score_response)
    result = audit_record(ROW, teacher, config={"shapley_rounds": 0})
    assert result.game == Game.STATEMENT and list(map(get_findings, result.statements)) == FINDINGS
    assert [statement.baseline for statement in result.statements] == approx([-16, -26, -4])
    # Three claims, a lead-in and a refusal end five prefixes.
    assert result.calls == teacher.calls == 5 * 86


def test_function_teacher_gets_whole_response_if_prefixes_exceed_budget():
    teacher = FunctionTeacher(pytest.fail, log_likelihood_function=score_response)
    result = audit_record(ROW, teacher, config={"max_calls": 30})
    assert result.game == Game.RESPONSE and not result.statements
    assert result.calls == teacher.calls == 26 and get_findings(result)[0, 1] == "repeat"
    assert Game.RESPONSE in format_audit(result) and Game.RESPONSE in render_audit_page([result])


def test_function_teacher_skips_short_answers_and_refuses_a_file_of_them():
    teacher = FunctionTeacher(pytest.fail, log_likelihood_function=score_response)
    short_row = ROW | {"response": "Voss"}
    with pytest.raises(KnotError, match="no log-probabilities of options"):
        audit_record(short_row, teacher)
    assert teacher.calls == 0
    short, long = audit_records([short_row, ROW | {"units": UNITS[:1]}], teacher)
    assert "cannot compare short answers" in short.skipped and long.statements


def test_text_only_teachers_are_refused_before_any_record_is_sent(server):
    for teacher in (FunctionTeacher(pytest.fail), ServerTeacher(base_url=server.url)):
        with pytest.raises(KnotError, match="no log-probabilities"):
            audit_record(ROW, teacher)
    assert server.messages == ["Reply with the letter A."]


def create_letter_reply(message, body):
    """Prefer a claim about Voss if the context names Voss, and its denial if it names Hale."""
    context, _, options = message.partition("Question:")
    log_odds = ("Voss" in options) * (4 * ("Voss" in context) - 6 * ("Hale" in context)) - 1
    log_odds *= -1 if "A. No, it is not true" in options else 1
    top_logprobs = [
        {"token": letter, "logprob": -math.log1p(math.exp(-sign * log_odds))}
        for letter, sign in (("A", 1), ("B", -1))
    ]
    return create_completion("A", logprobs={"content": [{"top_logprobs": top_logprobs}]})


def test_server_without_text_scores_compares_statements_with_denials(server):
    server.reply = create_letter_reply
    teacher = ServerTeacher(base_url=server.url)
    turns = ["Which bridge?", "The one in Orrin.", ROW["question"], RESPONSE]
    row = ROW | {"units": ["Voss built it.", "Hale did."], "history": turns}
    result = audit_record(row, teacher)
    first, *others = result.statements
    assert first.answers == ("It was built by Voss.", 'It is not true that "It was built by Voss."')
    assert [d.value for d in first.dividends] == approx([4, -6, 0], abs=1e-9)
    assert get_findings(first) == {(0,): "carries", (1,): "leans", (0, 1): "oppose"}
    assert not any(map(get_findings, others)) and result.has_preference_change
    assert result.calls == teacher.calls == 2 * 3 * 5
    assert all("in Orrin" in m and "Sure!" not in m for m in server.messages[-result.calls :])
    assert Game.DENIAL in format_audit(result) and "U1 for the denial" in format_audit(result)


def test_denials_past_the_budget_are_refused_before_any_record_is_sent(server):
    server.reply = create_letter_reply
    rows = [ROW | {"units": UNITS[:1]}, ROW]
    with pytest.raises(KnotError, match=r"3 statements .* 36 calls, which exceeds"):
        audit_records(rows, ServerTeacher(base_url=server.url), config={"max_calls": 35})
    assert not any(ROW["question"] in message for message in server.messages)


def test_local_teacher_values_equal_its_token_scores_with_history(tiny):
    teacher = LocalTeacher(tiny("llama"), prompt="{context}\n{question}")
    history = ["Which bridge?", "The one in Orrin."]
    result = audit_record(ROW | {"units": UNITS[:1], "history": history}, teacher)
    assert result.calls == teacher.calls == 2
    scores = teacher.score_tokens(ROW["question"], UNITS[:1], [[], [0]], RESPONSE, history=history)
    for statement in result.statements:
        kept, removed = scores[
            :, [statement.start < end <= statement.end for _, end in scores.offsets]
        ]
        assert statement.baseline == approx(removed.sum(), abs=1e-3)
        assert statement.dividends[0].value == approx(kept.sum() - removed.sum(), abs=1e-3)


def test_command_audits_queue_line_and_resumes_first_release_directory(knot, write):
    units = ["Mara Voss built the bridge in 1887.", "Fog is common in autumn."]
    response = "The bridge was built by Mara Voss in 1887."
    row = {"question": "Who built the bridge?", "units": units, "response": response}
    queue_fields = {"risk": 0.4, "statement": 0, "reason": "a", "statements": [{"text": "b"}]}
    arguments = ["audit", write("a.jsonl", [row | queue_fields]), "--json", "output_dir=out"]
    printed = knot(*arguments).out
    [statement] = json.loads(printed)["statements"]
    assert [d["finding"] for d in statement["dividends"]] == ["carries", None, None]
    manifest = read_json(path := Path("out/.knot-run.json"))
    manifest["config"]["audit"] = {
        "questions": None,
        "max_calls": 800,
        "max_order": None,
        "margin": 0.1,
        "threshold": 3.0,
        "shapley_rounds": 1,
    }
    write_json(path, manifest)
    assert knot(*arguments).out == printed == Path("out/audit.jsonl").read_text(encoding="utf-8")
