"""What version 1 of each format stored opens whole. Never write these files again."""

from pathlib import Path

import pytest
from pytest import approx

from knot import Knot, LocalTeacher
from knot.datasets.files import read_records
from knot.runtime.storage import read_json

V1 = Path(__file__).resolve().parent / "stored" / "v1"


@pytest.mark.parametrize("form", ["model", "checkpoints/best.ckpt"])
def test_v1_model_and_labels_reproduce_stored_metrics(form, knot):
    knot("evaluate", f"checkpoint='{V1 / 'run' / form}'", "output_dir=out")
    actual, stored = (read_json(f / "metrics.json") for f in (Path("out"), V1 / "run"))
    stored = stored["methods"]["Knot"]
    assert {key: actual["methods"]["Knot"][key] for key in stored} == approx(stored, abs=1e-4)


def test_v1_two_sided_model_reproduces_stored_scores():
    model = Knot.load(V1 / "two-sided")
    for case in read_json(V1 / "two-sided" / "expected.json"):
        ranked = sorted(model.rank(case["question"], case["units"], case["response"]))
        assert [unit.score for unit in ranked] == approx(case["scores"], abs=1e-3)


def test_v1_cache_answers_all_requests():
    records = [record for _, record in read_records(V1 / "run" / "labels.jsonl")]
    options = records[0].teacher
    teacher = LocalTeacher(**options, cache=V1 / "cache")
    for record in records:
        answers = teacher.answer(record.question, record.units, record.removed)
        assert answers == [subset.answer for subset in record.subsets]
    assert (teacher.calls, teacher.cached) == (0, 12)
