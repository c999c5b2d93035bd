"""The examples of docs/extending.md."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import lightning
import pytest
from conftest import lines

from knot import Knot, KnotDataModule, KnotError, KnotModule
from knot.models.serialization import read_model
from knot.runtime.storage import read_json

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
EXTENSIONS, PYTHON, SHELL = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def _example_files(trained, no_teacher, monkeypatch):
    shutil.copy(trained / "labels.jsonl", ".")
    Path("extensions.py").write_text(EXTENSIONS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("extensions", None)


def test_extensions_plug_in_from_python(capsys):
    sys.path.append(str(Path.cwd()))
    exec(PYTHON, namespace := {})
    assert "epoch 7: " in capsys.readouterr().out
    assert namespace["result"].metrics["methods"]["Length"]["mse"] > 0
    assert isinstance(namespace["model"].network.head, namespace["MaxHead"])
    module = KnotModule.load_from_checkpoint("runs/python", head=namespace["MaxHead"])
    with pytest.raises(KnotError, match="compute_absolute_error; pass it as loss="):
        lightning.Trainer(logger=False, accelerator="cpu").fit(
            module, KnotDataModule("labels.jsonl")
        )


def test_extensions_plug_in_through_hydra_and_loading_imports_nothing(knot):
    commands = [shlex.split(line)[1:] for line in SHELL.replace("\\\n", "").splitlines()]
    training, evaluation, scores = (knot(*command).out for command in commands)
    assert "epoch 7: " in training and "| Length" in training and "| BM25" in evaluation
    assert lines("labels.jsonl")[0]["question"] in scores
    metadata, weights = read_model("runs/hydra")
    assert metadata.model.head == {"_target_": "extensions.MaxHead", "temperature": 2.0}
    assert "head.effect.weight" in weights
    assert read_json(Path("runs/hydra/metrics.json"))["questions"] == 3

    head = sys.modules.pop("extensions").MaxHead
    for load in (Knot.load, KnotModule.load_from_checkpoint):
        with pytest.raises(KnotError, match=r"custom head extensions\.MaxHead"):
            load("runs/hydra")
    assert "custom head" in knot("evaluate", "checkpoint=runs/hydra", status=1).err
    assert Knot.load("runs/hydra", head=head).network.head.temperature == 2
    assert "extensions" not in sys.modules


def test_custom_loss_replaces_default_objective():
    module = KnotModule(
        {"weight_decay": 0}, loss=lambda prediction, _: 0 * prediction.subsets.sum()
    )
    initial_weight = module.network.project.weight.clone()
    trainer = lightning.Trainer(max_epochs=2, logger=False, accelerator="cpu")
    trainer.fit(module, KnotDataModule("labels.jsonl", config={"data": {"size": {"train": 2}}}))
    assert trainer.global_step == 2 and module.network.project.weight.equal(initial_weight)
