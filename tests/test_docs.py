import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import lines
from fake_server import create_completion

import knot as knot_package
from knot.datasets.files import read_records

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_scoring_page_examples_run(knot, trained, capsys):
    page = ROOT / "docs" / "scoring.md"
    shutil.copytree(trained, "runs/mine")
    exec("\n".join(extract_code_blocks(page, "python")), {})
    assert "Mara Voss built the Orrin bridge." in capsys.readouterr().out
    Path("questions.jsonl").write_text(extract_code_blocks(ROOT / "docs" / "data.md", "json")[0])
    for line in extract_code_blocks(page, "sh")[0].splitlines():
        assert "q1" in knot(*shlex.split(line, comments=True)[1:]).out


def test_statements_page_examples_run(capsys):
    exec("\n".join(extract_code_blocks(ROOT / "docs" / "statements.md", "python")), namespace := {})
    assert [statement.scores.argmax() for statement in namespace["result"].statements] == [0, 2]


def test_teachers_page_examples_run(knot, server, bridges, capsys, monkeypatch):
    page = ROOT / "docs" / "teachers.md"
    pipeline, python = extract_code_blocks(page, "python")
    exec(python.replace("http://localhost:8000/v1", server.url), {})
    assert "['nobody'] ['Mara Voss built" in capsys.readouterr().out
    Path("documented.py").write_text(pipeline)
    bridges().rename("logs.jsonl")
    monkeypatch.setenv("EXAMPLE_KEY", "key")
    commands = re.sub(r"https?://\S+", server.url, "".join(extract_code_blocks(page, "sh")))
    for line in commands.replace("\\\n", "").replace("pipeline.py", "documented.py").splitlines():
        assert "Voss0" in next(read_records(knot(*line.split()[1:]).out.strip()))[1].response


def test_python_tutorial_runs(trained, no_teacher, cache_dir, write, capsys):
    fields = ("id", "question", "answer", "units", "split")
    write(
        "logs.jsonl",
        [
            {key: row[key] for key in fields}
            for row in lines(trained / "labels.jsonl")
            if "subsets" in row
        ],
    )
    code = "\n".join(extract_code_blocks(ROOT / "docs" / "python.md", "python"))
    code = code.replace("~/.cache/knot", str(cache_dir)).replace(
        "Trainer(", "Trainer(accelerator='cpu', "
    )
    exec(code, namespace := {})
    assert "test/mse" in capsys.readouterr().out
    assert namespace["model"].rank("Who built it?", ["Fog.", "Voss built it."], "Voss")


def test_api_reference_names_every_export():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in knot_package.__all__ if f"`{name}" not in reference] == []
    assert all(getattr(knot_package, name) for name in knot_package.__all__)


def test_readme_record_is_valid():
    Path("a.jsonl").write_text(extract_code_blocks(PAGES[0], "json")[0])
    assert [len(record.texts) for _, record in read_records("a.jsonl")] == [2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_readme_commands_run_in_shell(server, bridges):
    def create_reply(message, body):
        listed = [{"token": letter, "logprob": -1} for letter in "AB"]
        scores = {"content": [{"top_logprobs": listed}]}
        return create_completion("A", logprobs=scores) if body.get("logprobs") else None

    server.reply = create_reply
    rows = [row | {"response": "Voss1"} for row in lines(bridges(10))]
    Path("logs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    script = extract_code_blocks(PAGES[0], "sh")[1].replace("http://localhost:8000/v1", server.url)
    script = script.replace("knot train", "knot train model.epochs=1 baselines=[BM25]")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-eo", "pipefail", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | path)
    assert done.returncode == 0, done.stderr
    assert "3 jobs, ranked" in done.stdout and list(Path("runs").glob("*/report.html"))
    assert len(lines(next(Path("runs").glob("audit-*/audit.jsonl")))) == 3


def test_review_and_data_page_examples_run(knot):
    record = extract_code_blocks(ROOT / "docs" / "data.md", "json")[0]
    Path("questions.jsonl").write_text(record)
    for line in extract_code_blocks(ROOT / "docs" / "review.md", "sh")[0].splitlines():
        assert "q1" in knot(*shlex.split(line.split("|")[0], comments=True)[1:]).out
    Path("log.csv").write_text("request.prompt,hits\nWho?,[{'body': 'Voss.'}]\n")
    assert (
        "[0] Voss."
        in knot(*extract_code_blocks(ROOT / "docs" / "data.md", "sh")[0].split()[1:]).out
    )
