"""Replies with reasoning, lead-ins or no answer, for every kind of teacher."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers as tf
from conftest import SMOLLM, lines
from fake_server import create_completion, create_error, find_builder
from scripted import Scripted

from knot import FunctionTeacher, KnotError, LocalTeacher, ServerTeacher
from knot.inference.protocol import EngineOutput
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.collection import collect_answers
from knot.labeling.session import AblationSession
from knot.records import create_record
from knot.teachers import Request
from knot.teachers.answers import LEAD_IN_TOKENS, REASONING_TOKENS, extract_answer
from knot.teachers.prompt_tokenizer import PromptTokenizer
from knot.teachers.protocol import NoAnswerError, NoScoresError, TeacherError

QUESTION = "Who made the Orrin bridge?"
UNITS = ["Fog.", "Voss built it.", "Rain."]
ARGUMENTS = (QUESTION, UNITS, [[], [1]])
RECORD = create_record(QUESTION, UNITS)
CHOICES = ["oak", "granite", "steel"]
THOUGHT = "Passage two names a person, and the others cover weather.\n" * 4


def set_word_replies(server, create_text):
    """Make `server` reply with `create_text(answer)`, limited to one word per token."""

    def create_reply(message, body):
        words = create_text(find_builder(message)).split(" ")
        limit = body["max_tokens"]
        tokens = [{"token": f"{word} ", "logprob": -0.5} for word in words[:limit]]
        tokens[0]["top_logprobs"] = [{"token": words[0], "logprob": -0.5}] + [
            {"token": letter, "logprob": -9} for letter in "AB"
        ]
        return create_completion(
            " ".join(words[:limit]),
            finish_reason="length" if len(words) > limit else "stop",
            logprobs={"content": tokens},
        )

    server.reply = create_reply


def create_scripted_local_teacher(directory, text, **options):
    """Return a `LocalTeacher` whose engine generates `text`, subject to the real stop condition."""
    teacher = LocalTeacher(directory, **options)
    tokenizer = teacher._source.tokenizer
    ids = [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]

    class ScriptedEngine:
        def generate(self, prompts, stop_condition, questions):
            length = next(n for n in range(1, len(ids) + 1) if stop_condition.should_stop(ids[:n]))
            yield EngineOutput(dict.fromkeys(range(len(prompts)), ids[:length]), 0)

    teacher._engine = ScriptedEngine()
    return teacher


@pytest.fixture(scope="module")
def tokenizer():
    return tf.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def reasoning_model(tiny, tmp_path_factory):
    """A model whose reasoning tags are special tokens."""
    directory = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("reasoning") / "model")
    tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("raw", "text", "extra_tokens"),
    [
        ("Mara Voss, an engineer from", "Mara Voss, an engineer from", 0),
        ("Mara Voss\nShe was", "Mara Voss", 0),
        ("Here is the answer:\n\n", "", LEAD_IN_TOKENS),
        ("Here is the answer:\n\nMara", "Mara", LEAD_IN_TOKENS),
        ("The Orrin bridge was made by", "The Orrin bridge was made by", LEAD_IN_TOKENS),
        ("<think>Passage two", "", REASONING_TOKENS),
        ("Okay, let me read the passages.\nThe second", "", REASONING_TOKENS),
        ("<think>Two.</think>Mara", "Mara", REASONING_TOKENS),
    ],
)
def test_extract_answer_requests_more_tokens_only_if_answer_was_displaced(raw, text, extra_tokens):
    answer = extract_answer(raw, is_truncated=True, style="short", question=QUESTION)
    assert (answer.text, answer.extra_tokens) == (text, extra_tokens)


@pytest.mark.parametrize(
    "create_text",
    [
        lambda answer: f"{'Sure! ' * 20}Here is the answer:\n\n{answer}",
        lambda answer: f"<think>{THOUGHT}</think>\n{answer}",
        lambda answer: f"{THOUGHT}</think>\n{answer}",
    ],
    ids=["lead_in", "tagged", "closing_tag_only"],
)
def test_server_reply_that_exhausts_token_limit_is_requested_again(create_text, server):
    set_word_replies(server, create_text)
    for expected_calls in (4, 0):
        teacher = ServerTeacher(base_url=server.url, cache="cache")
        assert teacher.answer(*ARGUMENTS) == ["Voss", "nobody"]
        assert teacher.calls == expected_calls


def test_raised_token_limit_is_halved_until_server_accepts_it(server):
    set_word_replies(server, lambda answer: f"<think>{THOUGHT}</think>{answer}")
    create_reply, error = server.reply, create_error(400, "maximum context length is 600 tokens")
    server.reply = lambda m, body: error if body["max_tokens"] > 600 else create_reply(m, body)
    assert ServerTeacher(base_url=server.url).answer(*ARGUMENTS) == ["Voss", "nobody"]


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (create_completion(""), "an empty reply"),
        (create_completion([{"type": "text", "text": None}]), "an empty reply"),
        (create_completion("", message_fields={"reasoning_content": "Voss"}), "only reasoning"),
        (create_completion("Here is the answer:"), "only a lead-in"),
        (create_completion("Okay, let me see. First I", finish_reason="length"), "only reasoning"),
    ],
)
def test_server_reply_without_answer_is_retried_then_fails_uncached(reply, problem, server):
    server.reply = lambda *_: reply if len(server.bodies) == 1 else None
    assert ServerTeacher(base_url=server.url).answer(QUESTION, UNITS, [[]]) == ["Voss"]
    server.reply = lambda message, _: None if "Voss" in message else reply
    with pytest.raises(TeacherError, match=problem):
        ServerTeacher(base_url=server.url, cache="cache").answer(*ARGUMENTS)
    teacher = ServerTeacher(base_url=server.url, cache="cache", on_failure="skip")
    [record] = collect_answers([RECORD], teacher, lambda _: {(0,): "test", (1,): "test"})
    assert problem in record.skipped and teacher.failed_questions == {QUESTION}
    server.reply = lambda *_: None
    teacher = ServerTeacher(base_url=server.url, cache="cache")
    assert (teacher.answer(*ARGUMENTS), teacher.calls) == (["Voss", "nobody"], 1)


def test_labels_store_raw_reply_only_if_it_differs_from_answer(knot, server, bridges):
    set_word_replies(server, lambda a: a if a == "nobody" else f"Based on the context:\n\n{a}")
    knot("label", f"data.path={bridges(1)}", *server.options, "output_dir=out")
    [record] = lines(Path("out/labels.jsonl"))
    assert record["response"] == "Voss0"
    assert record["raw_response"] == "Based on the context:\n\nVoss0"
    for subset in record["subsets"]:
        is_evidence_kept = 1 not in subset["removed"]
        assert ("raw_answer" in subset) == is_evidence_kept == (subset["sensitivity"] == 0)


def test_function_answer_is_kept_in_full_without_reasoning():
    teacher = FunctionTeacher(lambda _, units: f"<think>{len(units)}</think>\nVoss [1]\n\nIn 1900.")
    assert teacher.answer(*ARGUMENTS) == ["Voss [1]\n\nIn 1900."] * 2


def test_empty_function_answer_fails_unless_context_is_empty():
    teacher = FunctionTeacher(lambda _, units: " ".join(units))
    [record] = collect_answers([RECORD], teacher, lambda _: {(1,): "test"})
    assert record.no_knowledge is None and record.subsets[0].answer == "Fog. Rain."
    with pytest.raises(TeacherError, match="an empty reply"):
        FunctionTeacher(lambda *_: " ").answer(*ARGUMENTS)


def test_deterministic_empty_answer_drops_only_its_row(caplog):
    teacher = Scripted(lambda message: find_builder(message) if "Fog" in message else "")
    [record] = collect_answers([RECORD], teacher, lambda _: {(0,): "test", (1,): "test"})
    assert [subset.removed for subset in record.subsets] == [[1]]
    assert record.unanswered_removals == 1 and "1 of 2 removals" in caplog.text
    [record] = collect_answers([RECORD], teacher, lambda _: {(0,): "test"})
    assert "an empty reply" in record.skipped and not record.subsets


def test_session_reports_unanswered_removal_as_nan_and_tracks_changes():
    teacher = Scripted(lambda message: find_builder(message) if "Fog" in message else "")
    session, removed = AblationSession(RECORD, teacher, AnswerMatcher()), np.eye(3, dtype=bool)
    np.testing.assert_equal(session.measure_changes(removed[[0, 2]]), [np.nan, 0])
    assert session.unanswered_count == 1 and not session.has_answer_changed
    assert session.detect_changes(removed[[1]]).tolist() == [1] and session.has_answer_changed
    with pytest.raises(NoAnswerError):
        session.detect_changes(removed)
    assert len(teacher.messages) == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Based on the context:\n\nMara Voss\nShe was an engineer.", "Mara Voss"),
        (f"[THINK]{THOUGHT}[/THINK]Mara Voss", "Mara Voss"),
    ],
)
def test_local_teacher_generates_past_lead_in_and_special_token_reasoning(
    text, expected, reasoning_model
):
    teacher = create_scripted_local_teacher(reasoning_model, text)
    assert teacher.answer(*ARGUMENTS) == [expected] * 2


def test_local_reasoning_model_is_refused_for_scoring_and_for_unfinished_reasoning(reasoning_model):
    teacher = create_scripted_local_teacher(reasoning_model, f"[THINK]{THOUGHT * 20}")
    with pytest.raises(NoScoresError, match="reasoning"):
        teacher.log_likelihood(*ARGUMENTS, ["A"])
    with pytest.raises(NoAnswerError, match="only reasoning"):
        teacher.answer(*ARGUMENTS)


def test_local_reasoning_that_loops_ends_early(reasoning_model):
    teacher = create_scripted_local_teacher(reasoning_model, f"[THINK]{'Or is it Voss? ' * 500}")
    with pytest.raises(NoAnswerError, match="only reasoning"):
        teacher.answer(*ARGUMENTS[:2], [[]])
    assert 256 < teacher.usage.answer_tokens < 320


def test_local_model_that_ignores_closed_block_answers_after_closing_tag(tiny, tmp_path):
    directory = shutil.copytree(tiny("llama"), tmp_path / "model")
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    teacher = create_scripted_local_teacher(directory, f"{THOUGHT}</think>Voss\nBecause.")
    assert teacher.answer(*ARGUMENTS) == ["Voss"] * 2
    with pytest.raises(NoScoresError, match="reasoning"):
        teacher.check_scoring()


def test_short_style_keeps_option_letter_after_first_line(tiny, server):
    text = "The passages describe an old bridge.\nAnswer: B"
    set_word_replies(server, lambda _: text)
    for teacher in (
        create_scripted_local_teacher(tiny("llama"), text),
        ServerTeacher(base_url=server.url),
    ):
        # The text before "Answer:" is reasoning.
        assert teacher.answer(QUESTION, UNITS, [[]], choices=CHOICES) == ["Answer: B"]
    teacher = create_scripted_local_teacher(tiny("llama"), "B\nIt is not oak.")
    assert (teacher.answer(QUESTION, UNITS, [[]], choices=CHOICES), teacher.calls) == (["B"], 1)


@pytest.mark.parametrize(
    ("generation_prompt", "suffix"),
    [
        ("<think>\n", "\n</think>\n\n"),
        ("[THINK]", "\n[/THINK]\n\n"),
        ("<|START_THINKING|>", "\n<|END_THINKING|>\n\n"),
        ("<think>\n\n</think>\n\n", ""),
        ("<|channel>thought\n<channel|>", ""),
        ("<|channel|>analysis<|message|>", None),
    ],
)
def test_reasoning_block_opened_by_chat_template_is_closed_or_refused(
    generation_prompt, suffix, tokenizer
):
    tokenizer.chat_template = "{{ messages[0].content }}{{ %r }}" % generation_prompt  # noqa: UP031
    if suffix is None:
        with pytest.raises(KnotError, match="reasoning block"):
            PromptTokenizer(tokenizer, chat=True)
    else:
        prompt = PromptTokenizer(tokenizer, chat=True).render_prompt("Who?")
        assert prompt == f"Who?{generation_prompt}{suffix}"


def test_chat_template_date_is_constant(tokenizer):
    tokenizer.chat_template = (
        "{{ strftime_now('%d %b %Y') }} {{ strftime_now('%-d') | int - 1 }}: "
        "{{ messages[0].content }}"
    )
    assert PromptTokenizer(tokenizer, chat=True).render_prompt("Who?") == "26 Jul 2024 25: Who?"


@pytest.mark.parametrize("opening_tag", ["<think>", ""])
def test_server_logprobs_of_reasoning_are_never_used(opening_tag, server):
    server.listing["data"][0]["owned_by"] = "vllm"
    set_word_replies(server, lambda _: f"{opening_tag}{THOUGHT}</think>A")
    teacher = ServerTeacher(base_url=server.url)
    session = AblationSession(RECORD, teacher, AnswerMatcher())
    for get_scores in (
        teacher.check_scoring,
        lambda: teacher.log_likelihood(*ARGUMENTS, ["A", "B"]),
        session.compute_confidence,
    ):
        with pytest.raises(NoScoresError, match="reasoning"):
            get_scores()


def test_server_logprobs_after_separate_reasoning_are_never_used(server):
    logprobs = {"content": [{"top_logprobs": [{"token": "A", "logprob": 0}]}]}
    reply = create_completion("A", message_fields={"reasoning": "Hm."}, logprobs=logprobs)
    server.reply = lambda *_: reply
    with pytest.raises(NoScoresError, match="reasoning"):
        ServerTeacher(base_url=server.url).score([Request("q", "A or B?", "A")])


def test_confidence_excludes_lead_in_tokens(server):
    set_word_replies(server, lambda answer: f"Here is the answer:\n Mara {answer}")
    scripted = Scripted(
        lambda _: "Here is the answer:\nMara Voss", lambda _, t: -len(t.split()) / 2
    )
    for teacher in (ServerTeacher(base_url=server.url), scripted):
        confidence = AblationSession(RECORD, teacher, AnswerMatcher()).compute_confidence()
        assert confidence == pytest.approx(math.exp(-1))
