"""The frozen encoder's embeddings, and the lexical features."""

import pytest
import torch
import transformers as tf
from pytest import approx

from knot.config import EncoderConfig
from knot.features.encoder import Encoder
from knot.features.lexical import NAMES, compute_lexical_features
from knot.records import Record

QUESTION = "Who built the Orrin bridge?"
UNITS = ["Fog covers Orrin.", "Mara Voss built the Orrin bridge.", "Belmar exports wool."]


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5"])
@torch.no_grad()
def test_embeddings_match_equation_13_on_qwen(name, config, tiny):
    directory = tiny(name)
    encoder = Encoder(config("encoder=qwen", f"encoder.model={directory}").encoder)
    [output] = encoder([Record(question=QUESTION, units=UNITS)])
    model = tf.AutoModel.from_pretrained(directory)
    tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    for unit, row in zip(UNITS, output["embeddings"], strict=True):
        inputs = tokenizer(f"Question: {QUESTION}\nCandidate: {unit}", return_tensors="pt")
        assert row.numpy() == approx(model(**inputs).last_hidden_state[0].mean(0).numpy(), abs=1e-4)


def test_second_encoder_loads_embeddings_from_cache(tmp_path):
    records = [Record(question=QUESTION, units=UNITS), Record(question="Other?", units=UNITS[:1])]
    first, second = (Encoder(EncoderConfig(), cache_dir=tmp_path) for _ in range(2))
    for computed, cached in zip(first(records), second(records), strict=True):
        assert torch.equal(computed["embeddings"], cached["embeddings"])
    assert (first.encoded_count, second.encoded_count) == (2, 0)


def test_end_of_long_unit_affects_embedding_with_long_question():
    filler = "Rain fell. " * 100
    record = Record(question=filler * 4 + QUESTION, units=[filler + unit for unit in UNITS[:2]])
    rows = Encoder(EncoderConfig())([record])[0]["embeddings"]
    assert (rows[0] - rows[1]).abs().max() > 1e-3


def test_lexical_features_match_manual_calculation():
    row = dict(zip(NAMES, compute_lexical_features(QUESTION, UNITS)[1], strict=True))
    # The question's keywords are built, Orrin and bridge; the first unit has Orrin too.
    expected = {"position": 0.5, "question_covered": 1, "unit_covered": 3 / 5, "sole_cover": 2 / 3}
    expected |= {"bm25": 1, "max_redundancy": 1 / 7, "mean_redundancy": 1 / 14}
    assert {name: row[name] for name in expected} == approx(expected)
