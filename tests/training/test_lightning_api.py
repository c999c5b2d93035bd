import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from conftest import lines
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch.utils.data import DataLoader

from knot import (
    FunctionTeacher,
    Knot,
    KnotDataModule,
    KnotError,
    KnotModule,
    ModelConfig,
    collate_examples,
    evaluate_estimator,
    label_records,
    train_estimator,
)
from knot.models.serialization import read_model

V1 = Path(__file__).resolve().parents[1] / "stored" / "v1"
QUERY = ("Who built it?", ["Fog.", "Voss built it."], "Voss")
RECORDS = [
    {"question": f"Who built bridge {n}?", "units": [f"Voss{n} built it.", "It rained.", "Fog."]}
    for n in range(10)
]


def find_builder(question, passages):
    return next((text.split()[0] for text in passages if "built" in text), "I don't know")


def create_trainer(**options):
    defaults = {"max_epochs": 1, "logger": False, "accelerator": "cpu"}
    return lightning.Trainer(enable_progress_bar=False, **defaults | options)


@pytest.fixture
def module(cache_dir):
    return KnotModule(seed=0, cache=cache_dir)


@pytest.fixture
def labels(trained):
    return Path(shutil.copy(trained / "labels.jsonl", "labels.jsonl"))


def test_user_trainer_runs_every_stage_and_checkpoint_matches(module, labels, knot):
    data = KnotDataModule(labels)
    checkpoint = ModelCheckpoint(monitor="dev/mse")
    trainer = create_trainer(max_epochs=2, logger=CSVLogger("logs"), callbacks=[checkpoint])
    trainer.fit(module, data)
    assert trainer.validate(module, data)[0]["dev/mse"] > 0
    test_mse = trainer.test(module, data)[0]["test/mse"]
    predictions = [*batch for batch in trainer.predict(module, data)]
    trainer.save_checkpoint("mine.ckpt")

    record = data.records[-1]
    query = record.question, record.units, record.response
    ranked = Knot.load("mine.ckpt").rank(*query, history=record.history)
    assert len(predictions) == len(lines(labels))
    assert predictions[-1].scores == approx([unit.score for unit in sorted(ranked)], abs=1e-5)
    restored = KnotModule.load_from_checkpoint("mine.ckpt")
    assert create_trainer().test(restored, data)[0]["test/mse"] == approx(test_mse)
    assert Knot.load(checkpoint.best_model_path).metadata.training["seen"]
    assert "dev/mse" in next(Path("logs").rglob("metrics.csv")).read_text()
    assert not list(Path().rglob("labels-*.jsonl"))

    knot("evaluate", "checkpoint=mine.ckpt", "baselines=[BM25]", "output_dir=out")
    methods = json.loads(Path("out/metrics.json").read_text())["methods"]
    assert methods["Knot"]["mse"] == approx(test_mse, abs=1e-5) and "BM25" in methods


def test_datamodule_labels_with_teacher_and_stores_labels_for_evaluation(module):
    trainer, data = create_trainer(), KnotDataModule(iter(RECORDS), FunctionTeacher(find_builder))
    trainer.fit(module, data)
    trainer.save_checkpoint("mine.ckpt", weights_only=True)
    assert data.records[0].sensitivities.tolist() == data.records[0].removed[:, 0].tolist()
    metrics = evaluate_estimator("mine.ckpt", baselines=["BM25"]).metrics
    assert (metrics["questions"], metrics["teacher"]["model"]) == (2, "find_builder")


def test_unlabeled_records_can_be_predicted_but_not_fitted(trained):
    module, data = KnotModule.load_from_checkpoint(trained), KnotDataModule(RECORDS)
    [predictions] = create_trainer().predict(module, data)
    assert [len(prediction.scores) for prediction in predictions] == [3] * 10
    with pytest.raises(KnotError, match="pass teacher="):
        create_trainer().fit(module, data)


def test_user_dataloader_trains_and_records_its_questions(module):
    records = list(label_records(RECORDS, FunctionTeacher(find_builder)))
    loader = DataLoader(module.create_examples(records[:8]), 4, collate_fn=collate_examples)
    create_trainer(limit_val_batches=0).fit(module, loader)
    assert module.network.embedding_scale.mean.any()
    unsplit = [record.replace(split=None) for record in records]
    assert evaluate_estimator(module.to_estimator(), unsplit).metrics["questions"] == 2


def test_resumed_user_trainer_keeps_feature_statistics(module, labels):
    trainer = create_trainer()
    trainer.fit(module, KnotDataModule(labels))
    trainer.save_checkpoint("first.ckpt")
    resumed, data = KnotModule(), KnotDataModule(RECORDS, FunctionTeacher(find_builder))
    create_trainer(max_epochs=2).fit(resumed, data, ckpt_path="first.ckpt")
    assert torch.equal(resumed.network.embedding_scale.mean, module.network.embedding_scale.mean)
    assert set(resumed.metadata.training["seen"]) > set(module.metadata.training["seen"])


def test_load_from_checkpoint_opens_v1_checkpoint():
    path = V1 / "run" / "checkpoints" / "best.ckpt"
    estimator = KnotModule.load_from_checkpoint(path).to_estimator()
    assert estimator.rank(*QUERY) == Knot.load(path).rank(*QUERY)


def test_load_from_checkpoint_ignores_instantiator_in_file(trained):
    checkpoint = torch.load(trained / "checkpoints" / "best.ckpt")
    Path("payload.py").write_text("open('ran', 'w')")
    torch.save(checkpoint | {"hyper_parameters": {"_instantiator": "payload.run"}}, "other.ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        assert KnotModule.load_from_checkpoint("other.ckpt").config.factors == 30
    assert not Path("ran").exists()


def test_module_seed_determines_initial_weights():
    first, second, third = (KnotModule(seed=seed).network.project.weight for seed in (1, 1, 2))
    assert torch.equal(first, second) and not torch.equal(first, third)


def test_train_estimator_matches_train_command(trained, labels):
    result = train_estimator(
        labels, config={"model": {"epochs": 4}}, baselines=[], output_dir="run"
    )
    actual, expected = read_model(result.output_dir)[1], read_model(trained)[1]
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
    evaluation = evaluate_estimator(result.model, labels, baselines=[])
    assert evaluation.metrics["methods"]["Knot"] == approx(result.metrics["methods"]["Knot"])
    assert evaluation.output_dir is None and not Path("runs").exists()


def test_label_records_writes_files_only_on_request():
    labeled = label_records(
        RECORDS, FunctionTeacher(find_builder), config={"labels": {"subsets": 3}}
    )
    assert (len(labeled), labeled.summary["rows"], labeled.path) == (10, 30, None)
    assert not list(Path().glob("*.jsonl")) and not Path("runs").exists()
    labeled.save("saved.jsonl")
    assert list(label_records("saved.jsonl", output_dir="out")) == list(labeled)
    assert lines("out/labels.jsonl") == lines("saved.jsonl")


def test_relabeling_with_another_teacher_names_both(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("knot"), "propagate", True)
    labeled = label_records(RECORDS, FunctionTeacher(find_builder))
    label_records(labeled, FunctionTeacher(find_builder, name="other"))
    assert "Labelling with other; the stored labels are from find_builder" in caplog.text


def test_output_directory_of_edited_teacher_function_is_refused():
    label_records(RECORDS, FunctionTeacher(lambda _, units: f"{len(units)} days"), output_dir="out")
    with pytest.raises(KnotError, match=r"teacher\.revision was"):
        label_records(RECORDS, FunctionTeacher(lambda _, units: "30 days"), output_dir="out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": find_builder}, "teacher must be a LocalTeacher"),
        ({"config": {"model": {"factor": 3}}}, "model.factor is not a known option"),
        ({"config": {"model.factors": 0}}, "model.factors: Input should be greater"),
        ({"config": ModelConfig()}, "must be a TrainConfig, got a ModelConfig"),
        ({"config": "model=paper"}, "config must be a config object or a mapping"),
        ({"config": {"trainer": {"devices": 2}}}, "runs on one device"),
        ({"baselines": ["BM26"]}, "BM26"),
    ],
)
def test_train_estimator_rejects_invalid_arguments(options, message):
    with pytest.raises(KnotError, match=message):
        train_estimator(RECORDS, **options)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_user_trainer_with_two_processes_counts_each_question_once(labels, cache_dir, strategy):
    Path("fit.py").write_text(f"""
import json, lightning
from knot import KnotDataModule, KnotModule
data, module = KnotDataModule("labels.jsonl"), KnotModule(cache={str(cache_dir)!r})
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy={strategy!r})
trainer.fit(module, data)
trainer.save_checkpoint("mine.ckpt")
metrics = trainer.test(module, data)
if trainer.is_global_zero:
    json.dump(metrics, open("metrics.json", "w"))
""")
    subprocess.run([sys.executable, "fit.py"], check=True, timeout=200)
    expected = evaluate_estimator("mine.ckpt", baselines=[]).metrics["methods"]["Knot"]["mse"]
    assert json.loads(Path("metrics.json").read_text())[0]["test/mse"] == approx(expected, abs=1e-5)
    assert len(Knot.load("mine.ckpt").metadata.training["seen"]) == 13
