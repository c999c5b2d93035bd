import io
import shutil
import sys
from pathlib import Path

import pytest
from conftest import lines

from knot.cli import main


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("scroe a.jsonl", "did you mean score?"),
        ("score a.jsonl --jsno", "did you mean --json?"),
        ("score a.jsonl data.columns.qestion=q", "did you mean question?"),
        ("score a.jsonl teacher.modle=x", "did you mean teacher.model?"),
        ("audit a.jsonl max_calls=9", "did you mean audit.max_calls?"),
        ("train model.factor=3", "did you mean model.factors?"),
        ("train epochs=3", "did you mean model.epochs?"),
        ("train -m model.layer=1,2", "did you mean model.layers?"),
        ("train model.layers=1,2", "add -m"),
        ("train --output_dir x", "did you mean output_dir=?"),
        ("train --epochs=3", "did you mean model.epochs=?"),
        ("train model=papr", "did you mean paper?"),
        ("train data=logs.jsonl", "data.path=logs.jsonl"),
        ("train teacher=Qwen/Qwen3-8B", "did you mean teacher.model=Qwen/Qwen3-8B?"),
        ("train logger.project=x", "needs logger=wandb"),
        ("train teacher.base_url=x", "teacher.base_url needs teacher=server"),
        ("train teacher=function teacher.model=x", "needs teacher=local or teacher=server"),
        ("train logs.jsonl", "data.path=logs.jsonl"),
        ("evaluate runs/mine", "checkpoint=runs/mine"),
        ("evaluate checkpoint=x live.question=3", "did you mean live.questions?"),
    ],
)
def test_mistyped_option_gets_suggestion(command, advice, capsys):
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    assert status and advice in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path().glob("*/*/"))


@pytest.mark.parametrize("command", ["train", "label", "evaluate"])
def test_help_lists_examples_and_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert "knot train data.path=" in shown and "base_url" in shown and "server" in shown


@pytest.mark.parametrize("name", ["mes données=1, (v2)", "007", "it's [new]"])
def test_paths_need_no_inner_quotes(knot, server, bridges, name):
    Path(name).mkdir()
    path = bridges().rename(f"{name}/{name}.jsonl")
    knot(
        "label",
        f"data.path={path}",
        f"output_dir={name}",
        *server.options[:2],
        f"cache_dir={name}/c",
    )
    assert len(lines(f"{name}/labels.jsonl")) == 3


def test_evaluate_accepts_moved_run_directory(knot, trained):
    shutil.copytree(trained, "déjà vu=1")
    printed = knot("evaluate", "checkpoint=[déjà vu=1,bundled]", "baselines=[]", "examples=0")
    assert "Knot (déjà vu=1)" in printed.out


def test_ascii_terminal_gets_escaped_text(write, monkeypatch):
    write("a.jsonl", [{"question": "北?", "units": ["[bold]=1+1\x1b[2J"]}])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    assert main(["score", "a.jsonl"]) == 0
    assert rb"\u5317?" in shown.getvalue() and rb"[bold]=1+1\x1b[2J" in shown.getvalue()
