"""Features from the response, the cross-encoder and the overlap between units."""

import time

import numpy as np
import pytest
import torch
import transformers as tf
from pytest import approx

from knot.datasets.splits import hash_overlap_keys
from knot.features import response
from knot.features.extractor import FeatureExtractor, count_features
from knot.features.lexical import NAMES, compute_lexical_features
from knot.features.reader import load_reader, load_reader_training_hashes
from knot.features.signals import SIGNALS
from knot.records import Record
from knot.text.tokenization import split_words, tokenize_words

QUESTION = "Who built the Orrin bridge?"
UNITS = ["Fog covers Orrin.", "In spring Mara Voss built the Orrin bridge.", "Voss sold wool."]


@pytest.fixture(scope="module")
def extractor(config):
    settings = config("model.signals=[response,relevance,reader,links]")
    return FeatureExtractor(settings.encoder, settings.model, load_reader())


def compute_inputs(extractor, record):
    return extractor.build_inputs(record, extractor.encode_records([record])[0])


def compute_named_features(extractor, record):
    signals = extractor.settings.signals
    names = [*NAMES, *(name for signal in signals for name in SIGNALS[signal].names)]
    return dict(zip(names, compute_inputs(extractor, record).features.numpy().T, strict=True))


def test_response_features_match_manual_calculation():
    record = Record(question=QUESTION, units=UNITS, response="Mara Voss built it.")
    columns = response.compute_response_features(record).T.tolist()
    features = dict(zip(response.NAMES, columns, strict=True))
    assert features["contains_response"] == [0, 0, 0]
    assert features["novel_covered"] == [0, 1, 0.5]  # "built" is in the question.
    assert features["novel_sole_cover"] == [0, 0.5, 0]
    # "built", "Orrin" and "bridge" are in 1, 2 and 1 units, and 1, 3 and 4 tokens after "Voss".
    weights = np.array([2, 3, 2]) ** -0.5
    expected = weights @ np.array([1, 3, 4]) ** -0.5 / weights.sum()
    assert features["question_proximity"] == approx([0, expected, 0])
    assert not response.compute_response_features(record.replace(response=" ")).any()


@pytest.mark.parametrize("text", ["B", "B. Mara Voss", "The answer is (B).", "mara voss"])
def test_selected_option_is_replaced_by_its_text(text):
    record = Record(question=QUESTION, units=UNITS, choices=["Fog", "Mara Voss"], response=text)
    assert response.find_units_with_response(record).tolist() == [False, True, False]


def test_option_that_reads_as_refusal_is_an_answer():
    choices = ["Voss", "Cannot be determined"]
    record = Record(question=QUESTION, units=UNITS, choices=choices, response=choices[1])
    assert response.extract_claim(record) == choices[1] and not response.has_refusal(record)


@pytest.mark.parametrize(
    ("logged", "equivalent"),
    [
        ("<think>Fog covers Orrin, and Voss sold wool.</think>\nMara Voss", "Mara Voss"),
        ("Here is the answer:\n\n**Mara Voss** [2]\n\nSources:\n[2] Fog report", "Mara Voss"),
        ("<think>Voss sold wool, so", None),
        ("Here is the answer:", None),
        ("The documents do not say who built the Orrin bridge.", "I don't know."),
    ],
)
def test_features_depend_only_on_what_the_response_asserts(extractor, logged, equivalent):
    actual, expected = (
        compute_inputs(extractor, Record(question=QUESTION, units=UNITS, response=text))
        for text in (logged, equivalent)
    )
    assert torch.equal(actual.features, expected.features)


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        ("Yes.", None, 1),
        ("No, Voss built the Orrin bridge.", None, 1),
        ("Yes, and it has golden towers.", None, 0),
        ("Yes, in spring, with dragons.", None, 0.5),
        ("The answer is (B).", ["Never", "Certainly"], 1),
        ("B. Certainly. It has golden towers.", ["Never", "Certainly"], 0),
        ("Dragons", ["Never", "Certainly"], 0),
    ],
)
def test_support_matrix_exempts_only_the_polar_word_or_option(text, choices, expected):
    question = "Has Voss built the Orrin bridge?"
    record = Record(question=question, units=UNITS, choices=choices, response=text)
    assert response.build_support_matrix(record).any(0).mean() == expected


@torch.no_grad()
def test_relevance_equals_cross_encoder_logit(extractor):
    name = extractor.cross_encoder.settings.model
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer([QUESTION] * 3, UNITS, padding=True, return_tensors="pt")
    model = tf.AutoModelForSequenceClassification.from_pretrained(name)
    expected = model(**inputs, output_hidden_states=True)
    [output] = extractor.encode_records([Record(question=QUESTION, units=UNITS)])
    assert output["relevance"].tolist() == approx(expected.logits[:, 0].tolist(), abs=1e-4)
    assert (output["embeddings"] - expected.hidden_states[-1][:, 0]).abs().max() < 1e-4


@pytest.mark.parametrize("padding", [0, 200])
def test_reader_finds_answer_in_any_window(extractor, padding):
    units = [UNITS[0], "Rain fell again. " * padding + UNITS[1]]
    [output] = extractor.encode_records([Record(question=QUESTION, units=units)])
    words = [word.strip() for unit in units for word in split_words(unit)]
    assert len(output["words"]) == len(words)
    assert words[output["words"].argmax()] in ("Mara", "Voss")


def test_reader_training_hashes_cover_its_articles_and_no_other_question():
    hashes = load_reader_training_hashes(load_reader())
    assert len(hashes) == 4343 + 24
    trained_on = Record(question=QUESTION, dataset="squad", title="1973_oil_crisis")
    assert not hashes.isdisjoint(hash_overlap_keys(trained_on))
    assert hashes.isdisjoint(hash_overlap_keys(Record(question=QUESTION)))
    assert not load_reader_training_hashes(None)


def test_bridge_feature_links_two_hops(extractor):
    units = [
        "The mayor of Belmar is Ines Hale.",
        "Captain Tarn was born in Belmar.",
        "Captain Sorrel was born in Kessel.",
    ]
    question = "Who is the mayor of the town where Captain Tarn was born?"
    record = Record(question=question, units=units, response="Ines Hale")
    bridge = compute_named_features(extractor, record)["bridge"]
    assert bridge[1] > 0.3 > 0.01 > bridge[2]


def test_view_without_response_does_not_depend_on_response(extractor):
    record = Record(question=QUESTION, units=[*UNITS, *map(str, range(30))], response="Voss")
    _, view = extractor.create_training_views(record)
    actual, expected = (
        extractor.build_inputs(view, extractor.encode_records([r])[0]) for r in (record, view)
    )
    assert actual.shortlist.tolist() == expected.shortlist.tolist()
    assert (actual.features - expected.features).abs().max() < 1e-3


def test_shortlist_keeps_every_unit_that_contains_response(extractor):
    units = [f"Voss sold wool in {n}." for n in range(30)] + [f"Fog {n}." for n in range(30)]
    record = Record(question=QUESTION, units=units, response="Voss")
    assert compute_inputs(extractor, record).shortlist.tolist() == list(range(30))


@pytest.mark.parametrize("text", [None, "", "?", "the", "沃斯", "I do not know."])
def test_degenerate_texts_give_finite_features(extractor, text):
    for units in ([""], ["...", " ", "the"], ["桥是沃斯建的。", "🙂", "\u200b"]):
        record = Record(question="?", units=units, response=text)
        features = compute_named_features(extractor, record)
        assert np.isfinite(list(features.values())).all()
        assert len(features) == count_features(extractor.settings)


def test_long_whitespace_takes_linear_time_and_changes_no_feature(extractor):
    spaces = " " * 200_000
    record = Record(question=QUESTION, units=UNITS, response="Voss")
    expected = compute_inputs(extractor, record).features
    units = [UNITS[0] + spaces, *UNITS[1:]]
    padded = Record(question=QUESTION + spaces, units=units, response="Voss" + spaces)
    start = time.process_time()
    assert torch.allclose(compute_inputs(extractor, padded).features, expected, atol=1e-3)
    assert time.process_time() - start < 10


def test_lexical_features_take_linear_time_in_long_question_unit_and_response():
    text = " ".join(map(str, range(20_000)))
    record = Record(question=text, units=[text, "Fog."], response=text)
    start = time.process_time()
    assert compute_lexical_features(text, record.texts)[:, NAMES.index("bm25")].tolist() == [1, 0]
    assert response.compute_response_features(record)[0, response.NAMES.index("novel_covered")] == 1
    assert len(tokenize_words("1" * 100_000 + ".1.1")) == 1
    assert time.process_time() - start < 10
