import shutil
import signal
from pathlib import Path

import pytest
import torch
from conftest import SMALL_RUN, lines

from knot import Knot
from knot.models.serialization import read_model
from knot.runtime.storage import get_package_directory, read_json
from knot.training.module import KnotModule

BASELINES = ["Size", "Lex-Ridge", "Lex-HGB", "Lex-ET", "Lex-MLP", "All-HGB", "BM25"]
METHODS = ["Knot", "Knot, no response", *BASELINES, "String rule"]
CHOICES = [
    f"{p.parent.name}={p.stem}" for p in sorted(get_package_directory("conf").glob("*/*.yaml"))
]


def test_train_writes_labels_checkpoints_model_and_metrics(trained):
    for name in ("checkpoints/best.ckpt", "checkpoints/last.ckpt", "model/model.safetensors"):
        assert (trained / name).is_file()
    metrics, labels = read_json(trained / "metrics.json"), lines(trained / "labels.jsonl")
    assert list(metrics["methods"]) == METHODS
    assert (metrics["questions"], metrics["rows"], len(labels)) == (3, 36, 17)
    assert metrics["likelihoods"]["statements"]["methods"]["Knot"]["top-1"] is not None
    assert labels[0]["teacher"]["model"] == "google/flan-t5-small"
    assert "{context}" in labels[0]["teacher"]["prompt"] and labels[0]["format_version"] == 1


def test_repeated_train_calls_no_teacher_and_returns_equal_metrics(knot, trained, no_teacher):
    again = knot("train", *SMALL_RUN, f"output_dir={trained}")
    assert "finished already" in again.err and again.out.startswith("All test rows")
    assert knot("train", *SMALL_RUN).out == again.out
    [repeated_run] = Path("runs").glob("starter-*")
    assert read_json(repeated_run / "metrics.json") == read_json(trained / "metrics.json")


def test_finished_run_directory_is_not_overwritten(knot, trained):
    before = (trained / "metrics.json").read_bytes()
    refused = knot("train", *SMALL_RUN, "model.factors=2", f"output_dir={trained}", status=1)
    assert "model.factors was 30 and is now 2" in refused.err
    knot("evaluate", f"checkpoint={trained}", f"output_dir={trained}", status=1)
    assert (trained / "metrics.json").read_bytes() == before
    Path("metrics.json").write_text("mine")
    assert "already holds" in knot("train", *SMALL_RUN, "output_dir=.", status=1).err


def test_interrupted_training_resumes_to_equal_weights(knot, trained, no_teacher, no_baselines):
    epochs = []

    def record_epoch(self):
        epochs.append(self.current_epoch)
        if epochs == [0, 1, 2]:
            raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KnotModule, "on_train_epoch_start", record_epoch)
        knot("train", *SMALL_RUN, "output_dir=run", status=1)
        knot("train", *SMALL_RUN, "output_dir=run")
    assert epochs == [0, 1, 2, 2, 3]
    for name in ("model", "checkpoints/last.ckpt"):
        resumed, expected = read_model(Path("run", name))[1], read_model(trained / name)[1]
        assert all(torch.equal(resumed[key], expected[key]) for key in expected)


def test_resumed_run_trains_no_epoch_after_early_stopping(knot, trained, no_teacher, no_baselines):
    command = ["train", *SMALL_RUN, "model.epochs=50", "model.lr=1e-30", "output_dir=run"]
    for _ in range(2):
        knot(*command)
        assert torch.load("run/checkpoints/last.ckpt")["epoch"] == 8
        shutil.rmtree("run/model")
        Path("run/metrics.json").unlink()


def test_train_reuses_labels_in_output_directory(knot, trained, no_teacher, no_baselines):
    assert knot("label", *SMALL_RUN, "output_dir=run").out.strip() == "run/labels.jsonl"
    assert [path.name for path in Path("run").glob("[!.]*")] == ["labels.jsonl"]
    assert lines("run/labels.jsonl") == lines(trained / "labels.jsonl")
    knot("train", *SMALL_RUN, "output_dir=run")
    assert Path("run/model").is_dir()


@pytest.mark.parametrize("choice", CHOICES)
def test_each_config_group_choice_is_valid(choice, config, knot, trained, no_teacher, no_baselines):
    built = config(choice)
    if choice.startswith(("model=", "logger=none")):
        labels = f"data.path={trained / 'labels.jsonl'}"
        knot("train", choice, labels, "model.epochs=1", "output_dir=run")
        assert read_model("run")[0].model.loss == built.model.loss
    if choice.startswith("data="):
        assert built.data.name == choice.removeprefix("data=")


def test_paper_config_has_table_9_values(config):
    paper = config("experiment=paper")
    model = paper.model.model_dump()
    assert paper.model == config("model=paper").model
    assert list(model.pop("loss").values()) == [0.2, 0.2, 0.005, 5e-5, 0.1, 0.1, 0.1]
    table_9 = {"layers": 3, "factors": 30, "lr": 1e-4, "weight_decay": 1e-4, "batch_size": 16}
    assert model.items() >= (table_9 | {"epochs": 5, "rho": 0.5, "head": "coverage"}).items()
    assert (paper.encoder.model, paper.encoder.max_length) == ("Qwen/Qwen2.5-1.5B-Instruct", 256)
    assert paper.teacher.model == paper.judge.model == paper.candidates.generator.model
    assert (paper.teacher.model, len(paper.data.benchmarks)) == ("Qwen/Qwen3.5-35B-A3B", 5)


def test_paper_experiment_trains_with_tiny_qwen_models(knot, tiny, write, no_baselines):
    options = {"choices": ["salt", "wool"], "answer": "salt", "context": "Orrin has salt."}
    write("q.jsonl", [{"question": f"What is in Orrin barge {i}?"} | options for i in range(3)])
    write("corpus.jsonl", [{"text": "An Orrin barge is slow."}, {"text": "Fog."}])
    knot(
        "train",
        "experiment=paper",
        "data=file",
        "data.path=q.jsonl",
        "candidates.retrieval.corpus=corpus.jsonl",
        f"teacher.model={tiny('qwen3_5_moe')}",
        "teacher.max_new_tokens=2",
        f"encoder.model={tiny('qwen2')}",
        "labels.train_on=all",
        "labels.entailment=null",
        "trainer.accelerator=cpu",
        "output_dir=run",
    )
    origins = {unit["origin"] for unit in lines("run/labels.jsonl")[0]["units"]}
    assert origins >= {"context", "retrieval"}
    assert len(Knot.load("run").rank("Q?", ["a", "b"])) == 2


def test_model_with_qwen_encoder_loads_after_encoder_is_moved(knot, trained, tiny):
    directory = shutil.copytree(tiny("qwen2"), "qwen")
    encoder = ["encoder=qwen", f"encoder.model={directory}", "baselines=[All-HGB]"]
    knot("train", f"data.path={trained / 'labels.jsonl'}", *encoder, "output_dir=run")
    methods = list(read_json(Path("run/metrics.json"))["methods"])
    assert methods == ["Knot", "Knot, no response", "All-HGB", "String rule"]
    arguments = ("Who built it?", ["Fog.", "Voss built it.", "Rain."], "Voss")
    before = Knot.load("run").rank(*arguments)
    assert before[0].index == 1
    assert Knot.load("run", encoder=shutil.move(directory, "moved")).rank(*arguments) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=none.jsonl", "no file none.jsonl"),
        ("data=file", "data.path=FILE"),
        ("data=qacc", "not on the Hub"),
        ("data.size.train=0", "train split is empty"),
        ("+teacher.base_url=x", "base_url needs teacher=server"),
        ("baselines=[BM26]", "baselines.0"),
        ("model.head={_target_:no.Head}", "cannot load _target_ no.Head"),
        ("model.factors=0", "model.factors: Input should be greater than 0"),
        ("+model.factor=3", "model.factor is not a known option"),
        ("labels.alpha=2", "labels.alpha"),
        ("trainer.precision=7", "trainer:"),
        ("+trainer.epochs=7", "trainer:"),
        ("trainer.max_epochs=0", "trainer:"),
        ("trainer.max_steps=0", "trainer:"),
        ("trainer.precision=bf16-true", "trainer:"),
        ("encoder.model=./none", "cannot load model"),
        ("judge.model=./none", "cannot load model"),
        ("teacher.prompt_file=none.txt", "none.txt"),
    ],
)
def test_invalid_override_fails_before_any_teacher_call(override, message, knot, no_teacher):
    printed = knot("train", override, status=1)
    assert message in printed.err.splitlines()[-1]
    assert not printed.out and not Path("runs").exists()


def test_failed_training_writes_no_model(knot, trained, no_teacher, monkeypatch):
    assert "diverged" in knot("train", *SMALL_RUN, "model.lr=1e30", status=1).err
    monkeypatch.setattr(
        KnotModule, "on_train_epoch_start", lambda _: signal.raise_signal(signal.SIGTERM)
    )
    assert "interrupted" in knot("train", *SMALL_RUN, status=130).err
    assert not list(Path("runs").glob("*/model"))
