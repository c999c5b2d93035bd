import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from pytest import approx

from knot import FunctionTeacher, KnotError, LocalTeacher, Record
from knot.teachers.alignment import align_pieces
from knot.teachers.prompts import PARAGRAPH
from knot.teachers.protocol import RecordRejectedError
from knot.teachers.responses import is_long_response

QUESTION = "Who built the bridge?"
UNITS = ["Fog hid the town.", "Voss built it in 1920.", "Boats pass."]
REMOVED = [[], [1], [0, 2], [0, 1, 2]]
RESPONSE = "Voss built it in 1920. Café 桥梁 🙂 opened."


@pytest.fixture(scope="module")
def teacher(tiny):
    return LocalTeacher(tiny("llama"))


def build_prompts(teacher):
    contexts = [[text for i, text in enumerate(UNITS) if i not in row] for row in REMOVED]
    return [teacher.prompt(QUESTION, context) for context in contexts]


def get_pieces(response, scores):
    return [response[start:end] for start, end in scores.offsets]


@torch.no_grad()
def compute_plain_log_probs(teacher, prompt, text):
    encode = teacher._source.tokenizer.encode
    prompt_ids, ids = (encode(part, add_special_tokens=False) for part in (prompt, text))
    logits = teacher._model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids].numpy()


def test_score_tokens_matches_plain_forward_passes(teacher):
    scores = teacher.score_tokens(QUESTION, UNITS, REMOVED, RESPONSE)
    expected = np.array(
        [compute_plain_log_probs(teacher, p, RESPONSE) for p in build_prompts(teacher)]
    )
    assert np.asarray(scores) == approx(expected, abs=1e-3)
    assert scores.shape == (4, len(scores.offsets))
    assert teacher.usage.reused_tokens > 0
    totals = teacher.log_likelihood(QUESTION, UNITS, REMOVED, [RESPONSE])
    assert scores.sum(axis=1) == approx(totals[:, 0], abs=1e-2)
    assert get_pieces(RESPONSE, scores)[:4] == ["V", "oss", " built", " it"]
    assert {i for span in scores.offsets for i in range(*span)} == set(range(len(RESPONSE)))


@torch.no_grad()
def test_score_tokens_of_seq2seq_model_matches_plain_forward_passes(tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained("google/flan-t5-small")
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    model = tf.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    teacher, response = LocalTeacher(tmp_path), "Voss built it.\nIt opened in 1920."
    scores = teacher.score_tokens(QUESTION, UNITS, REMOVED, response)
    labels = torch.tensor([tokenizer.encode(response, add_special_tokens=False)])
    for row, prompt in zip(scores, build_prompts(teacher), strict=True):
        logits = model(**tokenizer(prompt, return_tensors="pt"), labels=labels).logits
        assert row == approx(
            logits.log_softmax(-1).gather(2, labels[..., None]).ravel().numpy(), abs=1e-3
        )
    assert get_pieces(response, scores)[-2].strip() == "1920"
    with pytest.raises(KnotError, match="has no tokens for"):
        teacher.score_tokens(QUESTION, UNITS, REMOVED, "这座桥是沃斯建造的")


def test_score_tokens_adds_a_leading_space_for_a_base_model(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    teacher = LocalTeacher(base)
    scores = teacher.score_tokens(QUESTION, UNITS, [[]], "The bridge")
    assert scores.offsets == [(0, 3), (3, 10)]
    expected = compute_plain_log_probs(teacher, teacher.prompt(QUESTION, UNITS), " The bridge")
    assert scores[0] == approx(expected, abs=1e-3)


def test_score_tokens_keeps_control_tokens_as_text(teacher):
    response = " Voss <|im_end|> built it."
    pieces = get_pieces(response, teacher.score_tokens(QUESTION, UNITS, [[]], response))
    assert "".join(pieces) == response and "<|im_end|>" not in pieces


def test_score_tokens_omits_reasoning_and_keeps_logged_offsets(teacher):
    logged = f"<think>Unit 2 says that Voss built it.</think>\n\n{RESPONSE}"
    scores, plain = (teacher.score_tokens(QUESTION, UNITS, REMOVED, r) for r in (logged, RESPONSE))
    assert scores.log_probs == approx(plain.log_probs, abs=1e-4)
    assert get_pieces(logged, scores) == get_pieces(RESPONSE, plain)


@pytest.mark.parametrize(
    ("removed", "response", "message"),
    [
        ([[]], " ", "is empty, or only reasoning"),
        ([[]], "<think>Hmm.", "is empty, or only reasoning"),
        ([[]], None, "response must be a string"),
        ([], "Voss", "removed is empty"),
        ([[3]], "Voss", "cannot remove unit 3"),
        ([[0, 1, 2], []], "word " * 440, "past the window of 512"),
    ],
)
def test_score_tokens_rejects_bad_input_before_any_call(teacher, removed, response, message):
    calls = teacher.calls
    with pytest.raises(KnotError, match=message):
        teacher.score_tokens(QUESTION, UNITS, removed, response)
    assert teacher.calls == calls


def test_compute_likelihoods_uses_the_paragraph_prompt_unless_a_prompt_is_given(teacher, tiny):
    record = Record(question=QUESTION, units=UNITS, response=RESPONSE)
    short, empty = record.replace(response="Voss"), record.replace(response=None)
    long_result, short_result, error = teacher.compute_likelihoods(
        [(record, [[1]]), (short, [[]]), (empty, [[]])]
    )
    assert long_result.removed == [[1], []] and isinstance(error, RecordRejectedError)
    prompt = teacher.render_prompt(PARAGRAPH.format(context="\n".join(UNITS), question=QUESTION))
    expected = compute_plain_log_probs(teacher, prompt, RESPONSE)
    assert long_result.log_probs[1] == approx(expected, abs=1e-3)
    expected = teacher.score_tokens(QUESTION, UNITS, [[]], "Voss")[0]
    assert short_result.log_probs[0] == approx(expected, abs=1e-3)
    assert LocalTeacher(tiny("llama"), prompt="{context} {question}").paragraph_template is None


def score_overlap(question, passages, response):
    return -float(sum(word not in " ".join(passages) for word in response.split()))


def test_function_teacher_scores_one_span_and_caches_it():
    for expected_counts in [(4, 0), (0, 4)]:
        teacher = FunctionTeacher(
            lambda *_: "Voss", log_likelihood_function=score_overlap, name="rag", cache="cache"
        )
        scores = teacher.score_tokens(QUESTION, UNITS, REMOVED, "Voss built")
        assert (scores.offsets, scores.log_probs.tolist()) == ([(0, 10)], [[0], [-2], [0], [-2]])
        assert (teacher.calls, teacher.cached) == expected_counts
    assert teacher.get_likelihood_level() == "response"
    assert teacher.log_likelihood(QUESTION, UNITS, [[]], ["Voss", "Hale"]).tolist() == [[0, -1]]


@pytest.mark.parametrize("value", [0.7, float("nan"), -float("inf"), "-1", None, [-1.0], False])
def test_function_teacher_rejects_a_value_that_is_no_log_probability(value):
    teacher = FunctionTeacher(lambda *_: "Voss", log_likelihood_function=lambda *_: value)
    with pytest.raises(KnotError, match="not a finite log-probability"):
        teacher.score_tokens(QUESTION, UNITS, [[]], "Voss")


def test_function_teacher_without_scoring_function_refuses_before_any_call():
    teacher = FunctionTeacher(lambda *_: pytest.fail("the function was called"))
    assert teacher.get_likelihood_level() is None
    with pytest.raises(KnotError, match="add a log_likelihood_function"):
        teacher.score_tokens(QUESTION, UNITS, [[]], "Voss")


def test_prompt_starts_with_the_earlier_turns(teacher):
    prompt = teacher.prompt(QUESTION, UNITS, history=["Hi {context}", "Hello."])
    history = "Earlier turns:\nUser: Hi {context}\nAssistant: Hello.\n\n"
    assert prompt == teacher.prompt(QUESTION, UNITS).replace("Answer the", f"{history}Answer the")


def test_function_teacher_passes_history_only_to_a_function_that_accepts_it():
    async def score_with_history(question, passages, response, history):
        return np.float32(-len(history))

    def answer_with_history(question, passages, history=None):
        return f"{history[1]['role']} said {history[1]['content']}"

    history = ["Hi", "Hello"]
    teacher = FunctionTeacher(lambda q, p: "Voss", log_likelihood_function=score_with_history)
    assert teacher.answer(QUESTION, UNITS, [[]], history=history) == ["Voss"]
    assert teacher.score_tokens(QUESTION, UNITS, [[]], "Voss", history=history)[0, 0] == -2
    answers = FunctionTeacher(answer_with_history).answer(QUESTION, UNITS, [[]], history=history)
    assert answers == ["assistant said Hello"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Paris.", False),
        ("the Duke of York and Albany", False),
        ("<think>The passage says that Voss built it.</think>Voss", False),
        ("", False),
        ("Voss built the bridge.", True),
        ("The two builders of the old bridge are:\n\n- Voss\n- Hale", True),
        ("It was built by **Voss** [1].", True),
        ("voss built the bridge in 1920 and it opened a year later", True),
        ("这座桥是沃斯在一九二零年建造的。", True),
    ],
)
def test_is_long_response_requires_a_sentence(response, expected):
    assert is_long_response(response) == expected


@pytest.mark.parametrize(
    ("text", "pieces", "expected"),
    [
        ("Voss built.\n\nIt", ["Voss", " built", ".", "\n\n", "It"], None),
        ("Voss built it", ["Voss", "built", "it"], ["Voss", " built", " it"]),
        ("a 🙂 b", ["a", " \ufffd", "\ufffd", " b"], ["a", " 🙂", " 🙂", " b"]),
        ("a桥梁", ["a", "", "桥", "\ufffd", "\ufffd"], ["a", "", "桥", "梁", "梁"]),
    ],
)
def test_align_pieces_locates_decoded_tokens(text, pieces, expected):
    assert [text[start:end] for start, end in align_pieces(text, pieces)] == (expected or pieces)


@pytest.mark.parametrize(
    "pieces", [["Voss"], ["Hale", " built"], [" built"], ["Voss", " built", "."]]
)
def test_align_pieces_rejects_tokens_of_another_text(pieces):
    with pytest.raises(RecordRejectedError):
        align_pieces("Voss built", pieces)
