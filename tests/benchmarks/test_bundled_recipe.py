"""The recipe of the bundled estimator, and training that starts from it."""

from itertools import islice
from pathlib import Path
from random import Random

import build_bundled_estimator as recipe
import pytest
from bundled_estimator import card
from bundled_estimator import corpus as corpus_module
from bundled_estimator.corpus import PARTS, Corpus, Part
from bundled_estimator.facts import TOPICS, generate_fact_record
from bundled_estimator.labeling import LikelihoodPart
from bundled_estimator.support_cases import iter_edit_rows
from conftest import SMALL_RUN
from duplicated_fact import COPIES, DISTRACTORS, QUESTION
from pytest import approx

from knot import Knot
from knot.datasets.splits import hash_overlap_keys
from knot.models.serialization import read_model
from knot.runtime.storage import read_json


@pytest.fixture(scope="module")
def model():
    return Knot.load()


def test_training_starts_from_bundled_estimator(knot, trained, model):
    labels = f"data.path={trained / 'labels.jsonl'}"
    knot(
        "train",
        labels,
        "model=adapt",
        "model.lr=1e-9",
        "model.epochs=1",
        "baselines=[]",
        "output_dir=out",
    )
    adapted, errors = Knot.load("out"), read_json(Path("out/metrics.json"))["methods"]
    assert errors["Knot, unadapted"]["mse"] == approx(errors["Knot"]["mse"], abs=1e-4)
    before, after = (m.sensitivity(QUESTION, COPIES, [[0], [0, 1]]) for m in (model, adapted))
    assert after == approx(before, abs=1e-4)
    assert set(adapted.metadata.training["seen"]) > set(model.metadata.training["seen"])
    refused = knot("train", *SMALL_RUN, "model=adapt", "model.factors=2", status=1)
    assert "model.factors=30" in refused.err


def test_generated_answer_occurs_only_in_fact_units():
    for seed, topic in enumerate(TOPICS):
        case = generate_fact_record(topic, 2, 30, DISTRACTORS, Random(seed), crowded=seed % 2)
        stating = [case.answer.lower() in unit.text.lower() for unit in case.units]
        assert stating == [unit.origin == "fact" for unit in case.units]
        assert (sum(stating), len(set(case.texts))) == (2, 32)


@pytest.mark.slow
def test_training_questions_are_disjoint_from_labeled_test_split(public_data, tmp_path):
    corpus = Corpus(public_data, tmp_path)
    tested = {record.question for record in corpus.ready if record.split == "test"}
    pool = [record for name in ("squad", "hotpotqa") for record in corpus.load_benchmark(name)]
    test_hashes = {
        key for record in pool if record.question in tested for key in hash_overlap_keys(record)
    }
    assert len(test_hashes) > 200
    assert not any(
        test_hashes.intersection(hash_overlap_keys(r)) for r in pool if r.split != "test"
    )
    texts = {text for record in corpus.ready if record.split == "test" for text in record.texts}
    for record in islice(corpus.iter_questions("many-units", "train"), 100):
        assert texts.isdisjoint(record.texts) and len(record.texts) <= PARTS["many-units"].units


@pytest.mark.slow
def test_recipe_builds_model_and_card(write, monkeypatch):
    cases = [
        generate_fact_record(topic, 1, 3, DISTRACTORS, Random(i)) for i, topic in enumerate(TOPICS)
    ]
    squad = [
        {"id": i, "title": i, "question": case.question, "context": " ".join(case.texts)}
        | {"answers": {"text": [case.answer]}}
        for i, case in enumerate(cases)
    ]
    write("data/squad/dev.jsonl", squad)
    hotpot = {"id": 1, "question": "Who?", "answer": "Voss", "context": [["Orrin", ["Voss did."]]]}
    write("data/hotpotqa/dev.jsonl", [hotpot])
    for name in list(PARTS):
        monkeypatch.delitem(PARTS, name)
    for name, form in {"facts": "short", "squad": "choice"}.items():
        monkeypatch.setitem(PARTS, name, Part(name, form, 3, "google/flan-t5-small", 2, (3, 1, 1)))
    monkeypatch.setattr(card, "_CASES", {5: 1})
    monkeypatch.setattr(
        recipe, "LIKELIHOOD_PARTS", [LikelihoodPart("facts", "135M", (2, 1, 0), subsets=3)]
    )
    monkeypatch.setitem(recipe.TOKEN_HEAD_OPTIONS, "epochs", 2)
    monkeypatch.setattr(corpus_module, "STUDY_PARTS", {})
    rows = list(islice(iter_edit_rows("train"), 6))
    splits = ["train"] * 3 + ["dev"] * 3
    rows = [row | {"split": split} for row, split in zip(rows, splits, strict=True)]
    monkeypatch.setattr(recipe, "load_support_rows", lambda _: rows)
    recipe.main(["data", "--output", "out", "--reader"])
    assert "| squad, made multiple-choice" in Path("out/model/README.md").read_text()
    assert Knot.load("out/model").trained_heads == {"answer_change", "tokens", "support"}
    assert "| changed source" in Path("out/model/README.md").read_text()
    base, weights = (read_model(f"out/{name}")[1] for name in ("base", "model"))
    assert all(weights[name].equal(weight) for name, weight in base.items())
    assert str(Path.cwd()) not in Path("out/model/config.json").read_text()
