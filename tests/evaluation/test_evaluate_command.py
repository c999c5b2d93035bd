import shutil
from pathlib import Path

import pytest
from conftest import SMALL_RUN, lines
from pytest import approx

from knot.runtime.storage import read_json

BASELINES = ["Size", "Lex-Ridge", "Lex-HGB", "Lex-ET", "Lex-MLP", "All-HGB", "BM25"]
METHODS = ["Knot", "Knot, no response", *BASELINES, "String rule"]


@pytest.mark.parametrize("form", [".", "model", "checkpoints/best.ckpt"])
def test_evaluate_reproduces_training_metrics(form, knot, trained, no_teacher):
    moved = Path(shutil.copytree(trained, "moved"))
    knot("evaluate", f"checkpoint={moved / form}", "output_dir=out")
    actual, expected = (read_json(Path(f, "metrics.json"))["methods"] for f in ("out", trained))
    assert all(actual[name] == approx(expected[name]) for name in METHODS)
    actual_view, expected_view = (
        read_json(Path(f, "metrics.json"))["likelihoods"]["statements"] for f in ("out", trained)
    )
    assert actual_view["methods"]["Knot"] == approx(expected_view["methods"]["Knot"])
    assert f"{expected['Knot']['mse']:.3f}" in Path("out/report.html").read_text(encoding="utf-8")


def test_evaluate_excludes_training_questions_from_new_data(knot, trained, write, no_teacher):
    keys = ("id", "question", "answer", "units")
    rows = [row for row in lines(trained / "labels.jsonl") if "subsets" in row]
    write("new.jsonl", [{key: row[key] for key in keys} for row in rows])
    printed = knot("evaluate", f"checkpoint={trained}", "data.path=new.jsonl", "output_dir=out")
    assert "Left out 11" in printed.err
    assert read_json(Path("out/metrics.json"))["questions"] == 3


def test_evaluate_inherits_teacher_and_prompt(knot, tiny, no_baselines):
    Path("prompt.txt").write_bytes(b"\xef\xbb\xbf{question}\r\n{context}\r\n")
    teacher = [f"teacher.model={tiny('qwen2')}", "teacher.max_new_tokens=1"]
    options = ["teacher.prompt_file=prompt.txt", "labels.entailment=null"]
    knot("train", *SMALL_RUN, *teacher, *options, "output_dir=run")
    Path("prompt.txt").unlink()
    printed = knot(
        "evaluate", "checkpoint=run", "oracle.units=3", "oracle.questions=2", "output_dir=out"
    )
    metrics = read_json(Path("out/metrics.json"))
    assert metrics["oracle"]["teacher"] == metrics["teacher"]
    assert metrics["teacher"]["prompt"] == "{question}\n{context}"
    assert metrics["oracle"]["rows"] == 14 and "Sign recall" in printed.out
    other = ["evaluate", "checkpoint=run", f"teacher.model={tiny('llama')}"]
    assert "change nothing" in knot(*other, "output_dir=same").err
    assert read_json(Path("same/metrics.json"))["teacher"] == metrics["teacher"]
    knot(*other, "labels.relabel=true", "output_dir=other")
    teacher = read_json(Path("other/metrics.json"))["teacher"]
    assert teacher["model"] == str(tiny("llama"))
    assert (teacher["prompt"], teacher["max_new_tokens"]) == ("{question}\n{context}", 1)


def test_style_override_resets_default_prompt_and_token_limit(knot, trained, no_baselines):
    options = ["labels.relabel=true", "teacher.style=long", "data.size.test=1", "output_dir=out"]
    knot("evaluate", f"checkpoint={trained}", *options)
    teacher = read_json(Path("out/metrics.json"))["teacher"]
    assert teacher["max_new_tokens"] == 128 and "full sentences" in teacher["prompt"]


def test_baselines_are_fitted_only_on_model_training_rows(knot, trained, write, no_teacher):
    rows = lines(trained / "labels.jsonl")
    leak = next(row for row in rows if row["split"] == "train") | {"split": "test"}
    write("own.jsonl", [*rows, leak])
    write(
        "other.jsonl", [row | {"subsets": row["subsets"][:3]} for row in rows if "subsets" in row]
    )
    assert (
        "Left out 1" in knot("train", "data.path=own.jsonl", "model.epochs=1", "output_dir=run").err
    )
    shutil.move("run/model", "model")
    shutil.rmtree("run")
    assert "data.path=" in knot("evaluate", "checkpoint=model", status=1).err
    assert "Lex-HGB" in knot("evaluate", "checkpoint=model", "data.path=own.jsonl").out
    assert "Lex-HGB" not in knot("evaluate", "checkpoint=model", "data.path=other.jsonl").out


def test_oracle_requires_teacher_if_labels_name_none(
    knot, trained, write, no_teacher, no_baselines
):
    write("bare.jsonl", [row | {"teacher": None} for row in lines(trained / "labels.jsonl")])
    knot("train", "data.path=bare.jsonl", "model.epochs=1", "output_dir=run")
    assert "teacher.model=" in knot("evaluate", "checkpoint=run", "oracle.units=3", status=1).err
