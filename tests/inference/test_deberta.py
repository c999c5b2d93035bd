"""The plain DeBERTa classifier, against transformers."""

import shutil

import pytest
import torch
import transformers as tf
from pytest import approx
from safetensors.torch import load_file, save_file

from knot import KnotError
from knot.config import DEFAULT_ENTAILMENT_MODEL
from knot.inference.encoders.deberta import DebertaClassifier
from knot.labeling.answer_matching.entailment import EntailmentModel
from knot.runtime.hub import PretrainedModel, get_default_device, pad_token_ids

PAIRS = [
    ("", ""),
    ("Mara Voss [SEP] built 桥 🙂 it.", "Voss built it."),
    ("Rain fell on Belmar.", "It was dry in Belmar for the whole of that week."),
    ("Boats passed the Orrin bridge in the fog. " * 70, "Boats passed."),
]


def create_tiny_model(directory, **fields):
    """Save the default entailment model's architecture with small random weights."""
    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 3, "initializer_range": 0.5}
    config = tf.AutoConfig.from_pretrained(DEFAULT_ENTAILMENT_MODEL, **sizes)
    config.update(fields)
    torch.manual_seed(0)
    model = tf.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(directory)
    tf.AutoTokenizer.from_pretrained(DEFAULT_ENTAILMENT_MODEL).save_pretrained(directory)
    return model


@pytest.fixture(scope="module")
def tiny_deberta(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deberta")
    return directory, create_tiny_model(directory)


@torch.no_grad()
def check_predictions(entailment_model, name):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    model = tf.AutoModelForSequenceClassification.from_pretrained(name)
    options = {"truncation": True, "max_length": 512, "split_special_tokens": True}
    for (premise, hypothesis), actual in zip(
        PAIRS, entailment_model.predict("", PAIRS), strict=True
    ):
        inputs = tokenizer([premise], [hypothesis], return_tensors="pt", **options)
        contradiction, entailment, _ = model(**inputs).logits[0].softmax(0).tolist()
        assert actual == approx((entailment, contradiction), abs=1e-4)


@pytest.mark.parametrize("lengths", [[1], [2, 1], [7, 40, 3], [130, 129], [300, 512, 5]])
@torch.no_grad()
def test_logits_match_transformers_for_near_and_far_positions(lengths, tiny_deberta):
    directory, reference = tiny_deberta
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 1000, [length], generator=generator) for length in lengths]
    source = PretrainedModel(directory, dtype="float32", device=get_default_device())
    model = source.load_plain_model(DebertaClassifier, "deberta.")
    actual = model(*pad_token_ids([row.tolist() for row in rows], source.device)).cpu()
    expected = torch.cat([reference(row[None]).logits for row in rows])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_default_entailment_model_matches_transformers():
    model = EntailmentModel()
    check_predictions(model, DEFAULT_ENTAILMENT_MODEL)
    assert isinstance(model._model, DebertaClassifier)


@pytest.mark.parametrize("fields", [{"conv_kernel_size": 3}, {"share_att_key": False}])
def test_other_deberta_variants_run_through_transformers(fields, tmp_path):
    create_tiny_model(tmp_path, **fields)
    model = EntailmentModel(str(tmp_path))
    check_predictions(model, tmp_path)
    assert not isinstance(model._model, DebertaClassifier)


def test_missing_weight_is_named(tiny_deberta, tmp_path):
    directory = shutil.copytree(tiny_deberta[0], tmp_path / "model")
    tensors = load_file(tiny_deberta[0] / "model.safetensors")
    del tensors["classifier.bias"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(KnotError, match=r"cannot load model.*no weights for classifier\.bias"):
        EntailmentModel(str(directory)).predict("", PAIRS)
