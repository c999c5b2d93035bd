import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import SMALL_RUN

from knot.runtime.extensions import hash_extension
from knot.runtime.storage import read_json
from knot.training.callbacks import ResumableEarlyStopping

V1 = Path(__file__).resolve().parents[1] / "stored" / "v1"
COMMAND = ["train", *SMALL_RUN, "output_dir=run"]


@pytest.fixture
def run(trained, no_teacher, no_baselines):
    return Path(shutil.copytree(trained, "run"))


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("content", ["", "[]", '{"methods": {}}'])
def test_damaged_metrics_are_recomputed(run, knot, content):
    expected = read_json(run / "metrics.json")["methods"]["Knot"]
    (run / "metrics.json").write_text(content)
    assert "metrics.json is damaged" in knot(*COMMAND).err
    assert read_json(run / "metrics.json")["methods"]["Knot"] == expected


@pytest.mark.parametrize("content", ["", "[]", '{"kind": "train"}'])
def test_damaged_manifest_is_named(run, knot, content):
    (run / ".knot-run.json").write_text(content)
    assert ".knot-run.json is damaged" in knot(*COMMAND, status=1).err


@pytest.mark.parametrize("kept_lines", [0, 5, 5.5])
def test_truncated_labels_are_named(run, knot, kept_lines):
    rows = (run / "labels.jsonl").read_text().splitlines(keepends=True)
    partial_row = rows[5][:40] if kept_lines % 1 else ""
    (run / "labels.jsonl").write_text("".join(rows[: int(kept_lines)]) + partial_row)
    (run / "metrics.json").unlink()
    message = knot(*COMMAND, status=1).err.splitlines()[-1]
    assert "labels.jsonl" in message and "damaged" in message


def test_flipped_bit_in_model_weights_is_named(run, knot):
    flip_byte(run / "model" / "model.safetensors")
    assert "model is damaged" in knot(*COMMAND, status=1).err


def test_flipped_bit_in_checkpoint_is_named(run, knot):
    shutil.rmtree(run / "model")
    (run / "metrics.json").unlink()
    flip_byte(run / "checkpoints" / "last.ckpt")
    assert "last.ckpt is damaged" in knot(*COMMAND, status=1).err


def test_one_device_trains_inside_multi_task_slurm_allocation(trained, knot, monkeypatch):
    for name, value in {"NTASKS": "8", "JOB_NAME": "job", "PROCID": "0", "JOB_ID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    options = [f"data.path={trained / 'labels.jsonl'}", "model.epochs=1", "baselines=[]"]
    for devices in ("1", "auto"):
        knot("train", *options, f"trainer.devices={devices}", f"output_dir={devices}")
        assert Path(devices, "model").is_dir()


def test_early_stopping_reads_its_state_from_v1_checkpoint():
    states = torch.load(V1 / "run" / "checkpoints" / "best.ckpt")["callbacks"]
    assert ResumableEarlyStopping("dev/mse", mode="min").state_key in states


def test_run_with_v1_defaults_resumes_with_them(knot, trained):
    """The manifest was written by the release that defined format version 1."""
    manifest = Path(__file__).with_name("v1_run_config.json").read_text()
    knot("label", *SMALL_RUN, "labels.kind=answer_change", "output_dir=out")
    Path("out/.knot-run.json").write_text(manifest)
    knot("train", *SMALL_RUN, "output_dir=out")
    assert read_json(Path("out/.knot-run.json")) == json.loads(manifest)
    assert read_json(Path("out/model/config.json"))["model"]["rivals"]


def test_extension_hash_depends_on_code_and_parameters():
    def create_loss(weight):
        return lambda error: weight * error

    assert hash_extension(create_loss(1)) == hash_extension(create_loss(1))
    assert hash_extension(create_loss(1)) != hash_extension(create_loss(2))
    assert hash_extension(lambda error: error**2) != hash_extension(lambda error: error**3)
