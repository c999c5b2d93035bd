"""The causal encoder, against one plain forward pass."""

import pytest
import torch
import transformers as tf
from pytest import approx

from knot.config import EncoderConfig, ModelConfig
from knot.features import causal
from knot.features.causal import CausalEncoder, count_attention_heads
from knot.features.extractor import FeatureExtractor
from knot.records import Record
from knot.teachers.prompts import PARAGRAPH, fill_template

UNITS = ["Fog covers Orrin.", "Mara Voss built the Orrin bridge.", "Belmar exports wool."]
RECORD = Record(question="Who built it?", units=UNITS, response="It was **Mara** who built it [2].")


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "qwen2_sliding"])
@torch.no_grad()
def test_chunked_pass_matches_plain_forward_pass(name, tiny, monkeypatch):
    monkeypatch.setattr(causal, "_PREFILL_TOKENS", 16)
    monkeypatch.setattr(causal, "_QUERY_TOKENS", 3)
    directory = tiny(name)
    [output] = CausalEncoder(EncoderConfig(model=str(directory)))([RECORD])

    tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    model = tf.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    message = {"role": "user", "content": fill_template(PARAGRAPH, RECORD.question, UNITS)}
    prompt = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
    encoding = tokenizer(f"{prompt}It was Mara who built it.", return_tensors="pt")
    plain = model(**encoding, output_attentions=True)
    start = prompt.index(UNITS[1])
    keys = slice(*(encoding.char_to_token(i) for i in (start, prompt.index(UNITS[2]))))
    target = encoding.char_to_token(len(prompt) + len("It was Mara w"))
    attention = torch.cat([weights[0] for weights in plain.attentions if weights is not None])
    log_prob = plain.logits[0, target - 1].log_softmax(-1)[encoding["input_ids"][0, target]]

    assert output["attention"].shape == (6, 3, count_attention_heads(model.config))
    expected = attention[:, target - 1, keys].sum(1).numpy()
    assert output["attention"][3, 1].numpy() == approx(expected, abs=1e-4)
    assert float(output["log_probs"][3, 0]) == approx(float(log_prob), abs=1e-3)


def test_units_and_response_past_the_window_are_read_whole(tiny):
    units = [f"{'Rain fell. ' * 40}{unit}" for unit in UNITS * 2]
    record = Record(question="Who?", units=units, response="Mara Voss built the bridge. " * 30)
    [output] = CausalEncoder(EncoderConfig(model=str(tiny("qwen2"))))([record])
    assert output["attention"].shape[:2] == (150, 6)
    assert (output["attention"].sum(2) > 0).all() and (output["log_probs"] < 0).all()


def test_hidden_response_does_not_reach_unit_features(tiny):
    encoder = EncoderConfig(model=str(tiny("qwen2")))
    settings = ModelConfig(signals=[], cross_encoder=None, shortlist=None)
    extractor, hidden = FeatureExtractor(encoder, settings, None), RECORD.replace(response=None)
    first, second = (
        extractor.build_inputs(hidden, output)
        for output in extractor.encode_records([RECORD, hidden])
    )
    assert extractor.settings.attention_heads == 8
    assert first.features.numpy() == approx(second.features.numpy(), abs=1e-4)
    assert first.embeddings.numpy() == approx(second.embeddings.numpy(), abs=1e-4)
