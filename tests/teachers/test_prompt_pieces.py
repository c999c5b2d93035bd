"""Prompts that are assembled from cached parts are compared with the plain computation."""

from functools import cache
from itertools import compress, product

import pytest
import transformers as tf
from conftest import SMOLLM
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from knot.teachers import piece_cache
from knot.teachers.prompt_tokenizer import PromptTokenizer
from knot.teachers.prompts import SEQ2SEQ, SHORT, fill_template

UNITS = [
    "Mara Voss built the Orrin bridge in 1984, and it's still the longest one.",
    "  Fog hides the town\n\nfor most of the year, say the local boatmen.  \r\n",
    "奥林大桥由沃斯在很多年以前建造，它至今仍然是这条河上最长的桥，每天都有很多船经过。",  # noqa: RUF001
    "",
    "12",
    "'s café e\u0301tait ouvert 😀 toute la nuit près du pont...",
]
TEMPLATES = [SHORT, SEQ2SEQ, "{context}{question}"]


def build_messages(template=SHORT):
    subsets = product([True, False], repeat=len(UNITS))
    return [fill_template(template, "Who?", list(compress(UNITS, kept))) for kept in subsets]


@cache
def load_tokenizer(name):
    """Return a Hub tokenizer, or one of a family that is trained on the test's messages."""
    if "/" in name:
        return tf.AutoTokenizer.from_pretrained(name)
    if name == "python":
        return tf.ByT5Tokenizer()
    backend = Tokenizer(models.BPE())
    if name == "qwen":  # Punctuation merges with the line breaks after it.
        backend.pre_tokenizer = tf.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    elif name == "llama2":  # Every text gets a leading space.
        backend.normalizer = normalizers.Prepend(" ")
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=["a"], show_progress=False)
    backend.train_from_iterator(build_messages(), trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend)


def render_plainly(tokenizer, message):
    if not tokenizer.chat_template:
        return message
    chat = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", [SMOLLM, "google/flan-t5-small", "qwen", "llama2", "multiword"])
def test_encode_prompts_equals_tokenizing_each_prompt(name, monkeypatch):
    monkeypatch.setattr(piece_cache, "_MAX_CACHED_CHARACTERS", 1000)
    tokenizer = load_tokenizer(name)
    prompt_tokenizer = PromptTokenizer(tokenizer, chat=False)
    for template in TEMPLATES:
        messages = build_messages(template)
        expected = {message: tokenizer(message).input_ids for message in messages}
        assert prompt_tokenizer.encode_prompts(messages) == expected
        assert prompt_tokenizer.encode_prompt(messages[5]) == expected[messages[5]]
    if name in (SMOLLM, "qwen", "multiword"):  # The last has tokens that span words.
        assert prompt_tokenizer._piece_cache.is_exact == (name != "multiword")


@pytest.mark.parametrize("name", [SMOLLM, "google/flan-t5-small", "qwen", "llama2", "python"])
def test_piece_cache_tokenizes_each_passage_only_for_its_piece_and_one_check(name):
    texts = []

    def encode_texts(batch):
        texts.extend(batch)
        return [load_tokenizer(name)(text, add_special_tokens=False).input_ids for text in batch]

    cache = piece_cache.PieceCache(encode_texts)
    passages = [f"Many boats pass under bridge {n} on their way to the open sea." for n in range(5)]
    prompts = ["\n".join(compress(passages, kept)) for kept in product([0, 1], repeat=5)]
    ids = cache.encode_prompts(prompts)
    assert [sum(f"bridge {n}" in text for text in texts) for n in range(5)] == [2] * 5
    assert ids == encode_texts(prompts)


@pytest.mark.parametrize(
    "content",
    [
        "m",
        "m | trim",
        "m | tojson",
        "m.replace('\\n\\n', '\\n')",
        "m.replace('Fog', '')",
        "m ~ ('!' if '12' in m else '')",
        "m ~ ('!' if m.startswith('12') else '')",
    ],
)
def test_render_prompt_equals_rendering_each_message(content):
    tokenizer = tf.ByT5Tokenizer()
    tokenizer.chat_template = f"{{% set m = messages[0].content %}}<u>{{{{ {content} }}}}<a>"
    prompt_tokenizer = PromptTokenizer(tokenizer, chat=True)
    for message in [*build_messages(), *build_messages("{context}{question}")]:
        assert prompt_tokenizer.render_prompt(message) == render_plainly(tokenizer, message)


def test_chat_template_is_rendered_once_for_all_subsets(monkeypatch):
    tokenizer, messages = load_tokenizer(SMOLLM), build_messages()
    prompts = [render_plainly(tokenizer, message) for message in messages]
    prompt_tokenizer = PromptTokenizer(tokenizer, chat=True)
    prompt_tokenizer.render_prompt(messages[0])
    monkeypatch.setattr(tokenizer, "apply_chat_template", None)
    ids = prompt_tokenizer.encode_prompts(messages)
    assert [ids[message] for message in messages] == tokenizer(prompts).input_ids


def test_has_line_break_finds_line_breaks_inside_tokens():
    tokenizer = load_tokenizer(SMOLLM)
    ids = tokenizer("a\n\n   b\n").input_ids
    has_line_break = PromptTokenizer(tokenizer, chat=True).has_line_break
    assert list(map(has_line_break, ids)) == [False, True, False, True]
