"""The plain BERT classifier and the pair tokenizer, against transformers."""

import subprocess
import sys

import pytest
import torch
import transformers as tf
from pytest import approx

from knot.config import EncoderConfig
from knot.features.cross_encoder import CrossEncoder
from knot.inference.encoders.bert import BertClassifier

QUESTION = "Who built the Örrin bridge?"
TEXTS = ["Fog.", "", "Mara Voss [SEP] built 桥 🙂 it. " * 9, "Rain fell on Belmar. " * 70]


@torch.no_grad()
def test_windows_and_states_match_transformers():
    settings = EncoderConfig()
    encoder = CrossEncoder(settings, None)
    tokenizer = tf.AutoTokenizer.from_pretrained(settings.model)
    model = tf.AutoModelForSequenceClassification.from_pretrained(settings.model)
    options = {"truncation": "only_second", "max_length": 256, "split_special_tokens": True}
    expected_ids = tokenizer(
        [QUESTION] * len(TEXTS), TEXTS, stride=24, return_overflowing_tokens=True, **options
    )["input_ids"]
    actual_ids = []
    for windows, _, output in encoder.iter_forward_passes([(QUESTION, text) for text in TEXTS]):
        for row, window in enumerate(windows):
            inputs = {name: torch.tensor([ids]) for name, ids in window.inputs.items()}
            expected = model(**inputs, output_hidden_states=True)
            states = torch.stack(output.hidden_states)[:, row, : inputs["input_ids"].shape[1]]
            torch.testing.assert_close(states, torch.cat(expected.hidden_states), atol=1e-3, rtol=0)
            assert float(output.logits[row]) == approx(float(expected.logits), abs=1e-3)
            actual_ids.append(window.inputs["input_ids"])
    assert isinstance(encoder._model, BertClassifier)
    assert sorted(actual_ids) == sorted(expected_ids)


@pytest.mark.slow
def test_scoring_one_record_imports_no_slow_library(write):
    file = write("a.jsonl", [{"question": QUESTION, "units": TEXTS[:1], "response": "Fog"}])
    code = f"import sys, knot.cli; knot.cli.main(['score', '{file}']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in modules
    assert {"transformers", "scipy", "sympy", "lightning"}.isdisjoint(modules)
