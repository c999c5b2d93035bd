import json
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from knot import Knot

ROOT = Path(__file__).resolve().parents[2]


def test_score_command_matches_python_api(knot, trained, write):
    question, units = "Who built it?", ["Rain \x1b[2J[bold] fell.", "Voss built it."]
    rows = [{"id": 7, "question": question, "units": units}, {"question": "Q?", "units": []}]
    write("a.jsonl", [*rows, {"question": "Q?", "context": "One fact. Two facts. Three."}])
    printed = knot("score", "a.jsonl", "--model", trained, "--json").out
    first, second, third = map(json.loads, printed.splitlines())
    expected = [unit.score for unit in sorted(Knot.load(trained).rank(question, units))]
    assert first == {"id": "7", "scores": approx(expected, abs=1e-5)}
    assert (second, len(third["scores"])) == ({"id": "2", "scores": []}, 3)
    assert third["units"] == ["One fact.", "Two facts.", "Three."]
    assert "[0] Rain \\x1b[2J[bold] fell." in knot("score", "a.jsonl", "--model", trained).out


def test_score_prints_no_result_if_any_line_is_invalid(knot, trained, write):
    write("a.jsonl", [*[{"question": "Q?", "units": ["a"]}] * 99, {"units": []}])
    printed = knot("score", "a.jsonl", "--model", trained, status=1)
    assert not printed.out and printed.err.startswith("knot: a.jsonl, line 100: question is miss")


@pytest.mark.slow
def test_scripts_run_outside_checkout():
    def run_script(script, *arguments):
        return subprocess.run(
            [sys.executable, ROOT / script, *arguments], capture_output=True, text=True
        )

    assert "factors: 30" in run_script("train.py", "--help").stdout
    failed = run_script("evaluate.py")
    assert (failed.returncode, failed.stderr) == (1, "knot: this command needs checkpoint=...\n")
