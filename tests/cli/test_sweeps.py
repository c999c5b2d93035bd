import csv
import json
import os
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import SMALL_RUN
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from wandb.proto.wandb_internal_pb2 import Record as Logged

from knot.features.encoder import Encoder
from knot.models.serialization import read_model
from knot.reporting.sweep import FinishedJob, build_ranking_table, format_sweep_csv
from knot.runtime.storage import get_package_directory, read_json
from knot.training.module import KnotModule

QUICK = [*SMALL_RUN[:3], "model.epochs=1", "baselines=[]", "output_dir=s"]


@pytest.fixture(autouse=True)
def _no_login(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))


def list_runs():
    return sorted(path.parent for path in Path("s").glob("*/metrics.json"))


def read_sweep_table():
    return list(csv.DictReader(next(Path("s").glob("sweep-*.csv")).read_text().splitlines()))


def read_wandb_records(run):
    """The file is a LevelDB log: blocks of 32 KiB, with a header before each piece of a record."""
    [path] = run.glob("logs/wandb/offline-run-*/*.wandb")
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 2**15 in range(1, 7):
            at += -at % 2**15
            continue
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Logged.FromString(pieces)
            pieces = b""


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_sweep_reuses_labels_and_embeddings_and_logs_to_tensorboard(knot, no_teacher, monkeypatch):
    monkeypatch.setattr(
        Encoder, "_compute_outputs", lambda *_: pytest.fail("a question was encoded")
    )
    printed = knot("train", "model.factors=2,10,30", "-m", "model.layers=0,3", *QUICK)
    assert "6 jobs, ranked by dev MSE" in printed.out and printed.err.count("Teacher: 0 calls") == 1
    rows = read_sweep_table()
    assert printed.out.strip().endswith(rows[0]["folder"])
    assert [float(r["dev/mse"]) for r in rows] == sorted(float(r["dev/mse"]) for r in rows)
    assert (
        len({(row["model.factors"], row["model.layers"]) for row in rows}) == len(list_runs()) == 6
    )
    for row in rows:
        run = Path(row["folder"])
        mse = read_json(run / "metrics.json")["methods"]["Knot"]["mse"]
        events = EventAccumulator(str(run / "logs")).Reload()
        [start] = [
            content
            for tag, content in events.PluginTagToContent("hparams").items()
            if "session_start" in tag
        ]
        options = parse_session_start_info_plugin_data(start).hparams
        assert options["model.factors"].number_value == int(row["model.factors"])
        assert read_model(run)[0].model.layers == int(row["model.layers"])
        assert events.Scalars("final/test/mse")[0].value == approx(mse)
        assert float(row["test/mse"]) == mse and len(events.Scalars("dev/mse")) == 1


def test_sweep_continues_after_failed_job_and_repeats_only_that_job(knot, no_teacher):
    def raise_error(self):
        if self.network.settings.factors == 3:
            raise RuntimeError("out of memory")

    command = ["train", "-m", "model.factors=0,3,4", *QUICK]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KnotModule, "on_train_epoch_start", raise_error)
        printed = knot(*command, status=1)
    assert [row["model.factors"] for row in read_sweep_table()] == ["4"] and "1 jobs" in printed.out
    assert "job model.factors=3 failed: RuntimeError: out of memory" in printed.err
    assert "job model.factors=0 failed: model.factors" in printed.err
    again = knot(*command, status=1)
    assert again.err.count("finished already") == 1 and "1 of 3 jobs failed" in again.err


def test_wandb_logs_grouped_runs_and_models_without_text(knot, trained, no_teacher):
    printed = knot("train", "-m", "model.layers=0,1", "logger=wandb", *QUICK)
    assert printed.err.count("wandb sync") == 2
    actual = []
    for run in list_runs():
        records = list(read_wandb_records(run))
        [start] = [record.run for record in records if record.HasField("run")][:1]
        history = {k: v for record in records for k, v in parse_items(record.history.item).items()}
        [model] = [record.artifact for record in records if record.HasField("artifact")]
        mse = read_json(run / "metrics.json")["methods"]["Knot"]["mse"]
        assert history["final/test/mse"] == approx(mse) and "dev/mse" in history
        assert parse_items(start.config.update)["model.layers"] == read_model(run)[0].model.layers
        assert {e.path for e in model.manifest.contents} == {"config.json", "model.safetensors"}
        actual.append((start.run_group, start.run_id))
        question = json.loads((run / "labels.jsonl").read_text().splitlines()[0])["question"]
        about = next(e.local_path for e in model.manifest.contents if e.path == "config.json")
        assert "{context}" not in Path(about).read_text()
        sent = [path for path in run.glob("logs/wandb/offline*/**/*") if path.is_file()]
        assert not any(question.encode() in path.read_bytes() for path in sent)
        assert not any("table" in path.name for path in sent)
    assert actual[0][0] == actual[1][0] != "" and actual[0][1] != actual[1][1]


def test_wandb_logs_text_if_enabled(knot, no_teacher):
    knot("train", "logger=wandb", "logger.text=true", *QUICK)
    [sent] = Path("s").glob("logs/wandb/offline*/files/media/table/*.json")
    assert read_json(sent)["columns"][:4] == ["id", "question", "response", "passage"]


def test_wandb_sweep_config_has_valid_options_and_metric(knot, no_teacher):
    sweep = yaml.safe_load((get_package_directory("conf") / "wandb_sweep.yaml").read_text())
    trial = [f"{k}={v.get('values', [v.get('min')])[0]}" for k, v in sweep["parameters"].items()]
    knot(*sweep["command"][2:-1], *trial, *QUICK)
    logged = [name for r in read_wandb_records(Path("s")) for name in parse_items(r.history.item)]
    assert sweep["metric"]["name"] in logged


def test_csv_logger_writes_curves_and_final_metrics(knot, no_teacher):
    knot("train", "logger=csv", *QUICK)
    rows = list(csv.DictReader(next(Path("s/logs").rglob("metrics.csv")).read_text().splitlines()))
    mse = read_json(Path("s/metrics.json"))["methods"]["Knot"]["mse"]
    assert float(rows[-1]["final/test/mse"]) == approx(mse) and any(r["dev/mse"] for r in rows)


def test_predefined_sweep_averages_three_seeds_on_equal_labels(knot, trained, no_teacher):
    labels = f"data.path={trained / 'labels.jsonl'}"
    printed = knot("train", "sweep=figure9b", "model.layers=0,1", "model.width=16", labels, *QUICK)
    assert sorted((row["model.layers"], row["seed"]) for row in read_sweep_table()) == [
        (layers, seed) for layers in "01" for seed in "012"
    ]
    assert len({(run / "labels.jsonl").read_bytes() for run in list_runs()}) == 1
    assert {read_model(run)[0].model.head for run in list_runs()} == {"coverage"}
    assert "±" in printed.out and "<svg" in next(Path("s").glob("*.svg")).read_text()


@pytest.mark.slow
def test_submitit_launcher_runs_jobs_in_subprocesses(trained):
    launcher = "-m hydra/launcher=submitit_local model.factors=0,2"
    command = [Path(sys.executable).with_name("knot"), "train", *shlex.split(launcher), *QUICK]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "1 of 2 jobs failed" in done.stderr, done.stderr
    assert [row["model.factors"] for row in read_sweep_table()] == ["2"]


def test_ranking_table_sorts_by_dev_and_averages_seeds():
    jobs = [
        FinishedJob({"x": x, "seed": seed}, "f", {"dev/mse": dev, "test/mse": test})
        for x, seed, dev, test in [
            ("a", "0", 0.3, 0.1),
            ("a", "1", 0.1, 0.1),
            ("=1+1", "0", 0.15, 0.9),
        ]
    ]
    rows = [[cell.text for cell in row[:4]] for row in build_ranking_table(jobs).rows]
    assert rows == [["x==1+1", "1", "1", "0.1500"], ["x=a", "2", "2", "0.2000 ±0.1414"]]
    assert "\n'=1+1,0" in format_sweep_csv(jobs)
