"""Training the token head, and the heads that a model takes from the bundled estimator."""

from random import Random

import lightning
import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from knot import Knot, KnotError, KnotModule, Record, collate_examples, train_estimator
from knot.attribution.shapley import enumerate_subsets
from knot.text.tokenization import locate_words

REMOVALS = [np.flatnonzero(row).tolist() for row in enumerate_subsets(3)]
VOCABULARY = (
    "river stone market winter garden bridge window silver forest morning village letter engine "
    "doctor island castle farmer yellow museum ticket mirror pencil summer valley rabbit"
)
QUERY = ("Who built it?", ["Fog.", "Voss built it."], [[0], [1]], "Voss")


def create_record(number, kind):
    """Two sentences copy units 0 and 1, but the labels say that each rests on the other's unit."""
    words = Random(number).sample(VOCABULARY.split(), 21)
    units = [" ".join(words[i : i + 7]).capitalize() + "." for i in (0, 7, 14)]
    response = " ".join(units[:2])
    fields = {"question": f"What is item {number}?", "units": units, "response": response}
    if kind == "survival":
        fields["subsets"] = [
            {"removed": r, "sensitivity": float(r != [2]), "survived": [1 not in r, 0 not in r]}
            for r in REMOVALS[1:]
        ]
    else:
        spans = [word[1:] for word in locate_words(response)]
        log_probs = [[-3.0 * (1 - i // 7 in r) for i in range(14)] for r in REMOVALS]
        if kind == "response":  # Only the uncopied unit matters.
            spans, log_probs = [(0, len(response))], [[-30.0 * (2 in r)] for r in REMOVALS]
        labels = {"spans": spans, "removed": REMOVALS, "log_probs": log_probs}
        fields["likelihoods"] = {"response": response, **labels}
    return Record(**fields, split=("train", "train", "dev")[number % 3])


def fit_module(module, records, epoch_count):
    loader = DataLoader(module.create_examples(records), 4, collate_fn=collate_examples)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=epoch_count, accelerator="cpu", **options).fit(module, loader)
    return module.to_estimator()


def predict_drops(model, record):
    result = model.attribute_response(record.question, record.units, record.response)
    return result.predict_log_prob_drop([[0], [1], [2]])


@pytest.mark.parametrize("kind", ["tokens", "survival", "response"])
def test_each_kind_of_label_trains_token_head(kind, cache_dir):
    module = KnotModule({"token_init": None}, seed=0, cache=cache_dir)
    model = fit_module(module, [create_record(n, kind) for n in range(8)], 30)
    drops = predict_drops(model, create_record(99, kind))
    assert "tokens" in model.trained_heads
    assert drops.argmax(0).tolist() == ([2, 2] if kind == "response" else [1, 0])


def test_likelihood_only_model_takes_answer_change_from_bundled_estimator(cache_dir):
    records = [create_record(n, "tokens") for n in range(6)]
    model = train_estimator(records, output_dir="run", config={"model": {"epochs": 1}}).model
    bundled = Knot.load(cache=cache_dir)
    assert model.trained_heads == {"tokens"}
    assert model.sensitivity(*QUERY) == approx(bundled.sensitivity(*QUERY), abs=1e-5)
    assert predict_drops(model, records[0]) != approx(predict_drops(bundled, records[0]))


def test_head_without_labels_keeps_its_initial_weights(cache_dir):
    module = KnotModule({"init": "bundled"}, cache=cache_dir)
    bundled = Knot.load(cache=cache_dir)
    adapted = fit_module(module, [create_record(0, "tokens")], 2)
    assert adapted.sensitivity(*QUERY) == approx(bundled.sensitivity(*QUERY), abs=1e-6)
    short = Record(question=QUERY[0], units=QUERY[1], subsets=[{"removed": [1], "sensitivity": 1}])
    model, record = fit_module(KnotModule(cache=cache_dir), [short], 2), create_record(0, "tokens")
    assert model.trained_heads == {"answer_change"}
    assert predict_drops(model, record) == approx(predict_drops(bundled, record))


@torch.no_grad()
def test_padded_training_batch_matches_scoring_each_record(cache_dir):
    model = Knot.load(cache=cache_dir)
    module = KnotModule({"init": "bundled"}, cache=cache_dir).eval()
    first, second = create_record(0, "survival"), create_record(1, "survival")
    records = [
        first,
        second.replace(units=[*second.units, *first.units], subsets=second.subsets[:3]),
    ]
    examples = module.create_examples([*records, create_record(2, "tokens")], augment=False)
    rows = module(collate_examples(examples)).subsets[:-1]
    for record, row, attribution in zip(
        records, rows, model.attribute_records(records), strict=True
    ):
        expected = attribution.predict_sensitivity(record.removed)
        assert row[: len(expected)].numpy() == approx(expected, abs=1e-4)


def test_causal_encoder_adds_attention_to_saved_model(tiny):
    records = [create_record(n, "tokens") for n in range(6)]
    config = {"encoder": {"model": tiny("qwen2")}, "model": {"epochs": 1}}
    train_estimator(records, output_dir="run", config=config)
    model = Knot.load("run")
    before = predict_drops(model, records[0])
    torch.nn.init.zeros_(model.network.tokens.causal.attention.weight)
    assert model.metadata.model.attention_heads == 8
    assert predict_drops(model, records[0]) != approx(before, abs=1e-6)


def test_model_without_token_head_refuses_likelihood_labels():
    config = {"model": {"tokens": False}, "labels": {"kind": "likelihood"}}
    with pytest.raises(KnotError, match="needs a token head"):
        train_estimator([create_record(0, "tokens")], config=config)
