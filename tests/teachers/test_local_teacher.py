import functools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf
from conftest import SMOLLM

from knot import KnotError, LocalTeacher
from knot.inference.flex_runner import FlexRunner
from knot.records import create_record
from knot.teachers.factory import create_teacher
from knot.teachers.prompt_tokenizer import PromptTokenizer
from knot.teachers.protocol import RecordRejectedError

FLAN = "google/flan-t5-small"
QUESTION = "Who built the Orrin bridge?"
UNITS = ["Rain fell on the town for a week.", {"text": "Mara Voss built the Orrin bridge."}, "Fog."]
REMOVED = [[], [0], [1], [0, 2], [0, 1, 2]]
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen2_sliding", "qwen3_5", "qwen3_5_moe", "mistral"]


@pytest.fixture(scope="module", autouse=True)
def shared_tokenizers():
    """Loading a tokenizer takes longer than running a tiny model, so teachers share them."""
    load_tokenizer = functools.cache(tf.AutoTokenizer.from_pretrained)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "knot.runtime.hub.AutoTokenizer", SimpleNamespace(from_pretrained=load_tokenizer)
        )
        yield


@functools.cache
def load_reference_tokenizer(name):
    return tf.AutoTokenizer.from_pretrained(name)


def build_prompts(teacher):
    kept = [[unit for i, unit in enumerate(UNITS) if i not in removed] for removed in REMOVED]
    return [teacher.prompt(QUESTION, units) for units in kept]


def load_reference_model(name):
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, load_reference_tokenizer(name)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_answer_matches_uncached_argmax_loop(name, tiny):
    teacher = LocalTeacher(tiny(name), max_new_tokens=5, style="long")
    model, tokenizer = load_reference_model(tiny(name))
    expected = []
    for prompt in build_prompts(teacher):
        ids = tokenizer(prompt, add_special_tokens=False).input_ids
        for _ in range(5):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        expected.append(tokenizer.decode(ids[-5:]).strip())
    assert len(set(expected)) > 1
    assert teacher.answer(QUESTION, UNITS, REMOVED) == expected


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_log_likelihood_matches_single_forward_passes(name, tiny):
    teacher = LocalTeacher(tiny(name))
    model, tokenizer = load_reference_model(tiny(name))
    answers = ["A", "B", "Mara Voss", "Mara Hale of Orrin", ""]
    expected = []
    for prompt in build_prompts(teacher):
        start = tokenizer(prompt, add_special_tokens=False).input_ids
        for answer in answers:
            answer_ids = tokenizer(answer, add_special_tokens=False).input_ids
            log_probs = model(torch.tensor([start + answer_ids])).logits[0].log_softmax(-1)
            expected.append(
                sum(float(log_probs[len(start) - 1 + i, t]) for i, t in enumerate(answer_ids))
            )
    scores = teacher.log_likelihood(QUESTION, UNITS, REMOVED, answers)
    assert scores == pytest.approx(np.reshape(expected, (5, 5)), abs=1e-3)


@torch.no_grad()
def test_seq2seq_answers_and_scores_match_transformers():
    teacher = LocalTeacher(FLAN)
    answers = teacher.answer(QUESTION, UNITS, REMOVED)
    assert [answer == "Mara Voss" for answer in answers] == [True, True, False, True, False]
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(FLAN)
    tokenizer = tf.AutoTokenizer.from_pretrained(FLAN)
    labels = tokenizer("Mara Voss", add_special_tokens=False, return_tensors="pt").input_ids
    expected = [
        -float(model(**tokenizer(prompt, return_tensors="pt"), labels=labels).loss) * labels.numel()
        for prompt in build_prompts(teacher)
    ]
    scores = teacher.log_likelihood(QUESTION, UNITS, REMOVED, ["Mara Voss", "A"])
    assert scores[:, 0] == pytest.approx(expected, abs=1e-3)


def test_causal_answer_changes_when_evidence_is_removed():
    full, without = LocalTeacher(SMOLLM).answer(QUESTION, UNITS[1:], [[], [0]])
    assert "Voss" in full and "Voss" not in without


def test_short_style_returns_list_without_lead_in():
    options = {"prompt": "{question} One on each line.{context}", "max_new_tokens": 20}
    arguments = ("List three fruits.", [], [[]])
    teacher = LocalTeacher(SMOLLM, **options)
    [long_answer] = teacher.copy_with_long_style(20).answer(*arguments)
    lead_in, *items = filter(None, long_answer.splitlines())
    assert lead_in.endswith(":") and len(items) > 1
    assert teacher.answer(*arguments) == ["\n".join(items)]


def test_cache_key_covers_weights_prompt_and_decoding_options(tiny, tmp_path):
    def count_calls(model=None, **options):
        teacher = LocalTeacher(
            model or tiny("qwen2"), cache="cache", **{"max_new_tokens": 2} | options
        )
        teacher.answer(QUESTION, UNITS, [[], [0], [0]])
        return teacher.calls

    assert [count_calls(), count_calls()] == [2, 0]
    assert (
        count_calls(dtype="bfloat16")
        == count_calls(max_new_tokens=3)
        == count_calls(style="long")
        == 2
    )
    assert count_calls(prompt="{question} {context}") == 2
    copy = shutil.copytree(tiny("qwen2"), tmp_path / "copy")
    assert [count_calls(copy), count_calls(copy)] == [2, 0]
    model = tf.AutoModelForCausalLM.from_pretrained(copy)
    model.lm_head.weight.data.neg_()
    model.save_pretrained(copy)
    assert count_calls(copy) == 2


def test_cache_keeps_completed_batches_after_exception(tiny, monkeypatch):
    monkeypatch.setattr("knot.runtime.hub.PretrainedModel.batch_tokens", 1)
    broken = LocalTeacher(tiny("gpt_neox"), max_new_tokens=2, cache="cache")
    add_usage = broken._add_usage
    monkeypatch.setattr(
        broken, "_add_usage", lambda *counts: 1 / 0 if broken.calls == 3 else add_usage(*counts)
    )
    with pytest.raises(ZeroDivisionError):
        broken.answer(QUESTION, UNITS, REMOVED)
    resumed = LocalTeacher(tiny("gpt_neox"), max_new_tokens=2, cache="cache")
    resumed.answer(QUESTION, UNITS, REMOVED)
    assert (resumed.calls, resumed.cached) == (2, 3)


def test_attention_option_selects_the_runner_and_is_not_stored(tiny, config):
    default, flex = (
        config(f"teacher.model={tiny('qwen2')}", *overrides)
        for overrides in ([], ["teacher.attention=flex"])
    )
    teacher = create_teacher(flex)
    assert type(teacher._engine._create_engine(1)._runner) is FlexRunner
    assert flex.model_dump() == default.model_dump()
    assert teacher.identity == create_teacher(default).identity


def test_prompt_longer_than_window_is_rejected(tiny):
    with pytest.raises(RecordRejectedError, match="window of 512"):
        LocalTeacher(tiny("qwen2")).answer(QUESTION, ["word " * 600], [[]])


def test_text_unknown_to_tokenizer_is_rejected():
    with pytest.raises(RecordRejectedError, match="no tokens for"):
        LocalTeacher(FLAN).answer("谁建了桥", ["张三建了桥"], [[]])
    LocalTeacher(SMOLLM).check_readable(create_record("谁建了桥", ["张三建了桥"]))
    LocalTeacher(FLAN).check_readable(create_record(QUESTION, [*UNITS, "张三 😀"]))


def test_placeholders_and_control_tokens_in_input_stay_text():
    teacher = LocalTeacher(FLAN, prompt='{"a": 1} {context} / {question}')
    assert (
        teacher.prompt("{context}?", ["{question} \\1"]) == '{"a": 1} {question} \\1 / {context}?'
    )
    for name, chat, token in ((SMOLLM, True, "<|im_end|>"), (FLAN, False, "</s>")):
        tokenizer = tf.AutoTokenizer.from_pretrained(name)
        prompt_tokenizer, control = (
            PromptTokenizer(tokenizer, chat=chat),
            tokenizer.convert_tokens_to_ids(token),
        )
        plain, with_token = (
            prompt_tokenizer.encode_prompt("a b"),
            prompt_tokenizer.encode_prompt(f"a {token} b"),
        )
        assert with_token.count(control) == plain.count(control)
        assert token[1:] in tokenizer.decode(with_token, skip_special_tokens=True)


@pytest.mark.parametrize("template", [None, "{{ bos_token }}{{ messages[0].content }}"])
def test_encode_prompt_adds_one_start_token(template):
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_bos_token, tokenizer.chat_template = True, template
    ids = PromptTokenizer(tokenizer, chat=True).encode_prompt("Hello")
    assert ids == [tokenizer.bos_token_id, *tokenizer("Hello", add_special_tokens=False).input_ids]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {}, "cannot write answers"),
        ("./no/such/directory", {}, "cannot load model"),
        (FLAN, {"prompt": "{question}"}, "needs the placeholders"),
        (FLAN, {"dtype": "int8"}, "dtype must be"),
        (FLAN, {"attention": "flash"}, "attention must be"),
        (FLAN, {"device": "abacus"}, "cannot use device"),
    ],
)
def test_invalid_constructor_argument_raises_one_line_error(model, options, message):
    with pytest.raises(KnotError, match=message) as caught:
        LocalTeacher(model, **options)
    assert "\n" not in str(caught.value)
