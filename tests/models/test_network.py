import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from knot import Knot, KnotError
from knot.features.lexical import NAMES, compute_lexical_features
from knot.records import Record

QUESTION = "Who built the Orrin bridge?"
UNITS = ["Fog covers Orrin.", "Mara Voss built the Orrin bridge.", "Belmar exports wool."]


@pytest.fixture(scope="module")
def model(trained):
    return Knot.load(trained)


def compute_scores(model, record):
    [attribution] = model.attribute_records([record])
    return attribution.scores


def test_lexical_features_match_known_values():
    row = dict(zip(NAMES, compute_lexical_features(QUESTION, UNITS)[1], strict=True))
    # The question's keywords are built, Orrin and bridge; the first unit has Orrin too.
    expected = {"position": 0.5, "question_covered": 1, "unit_covered": 3 / 5, "sole_cover": 2 / 3}
    expected |= {"bm25": 1, "max_redundancy": 1 / 7, "mean_redundancy": 1 / 14}
    assert {name: row[name] for name in expected} == approx(expected)


def test_scores_ignore_reference_and_labels(model):
    unlabeled = {"question": QUESTION, "units": UNITS}
    labeled = {
        "question": QUESTION,
        "units": [{"text": text, "origin": "retrieval"} for text in UNITS],
        "answer": "wool",
        "subsets": [{"removed": [2], "sensitivity": 1}],
    }
    assert np.array_equal(compute_scores(model, unlabeled), compute_scores(model, labeled))


def test_rank_is_sorted_and_sensitivity_is_bounded(model):
    ranked = model.rank(
        QUESTION, [UNITS[0], {"text": UNITS[1], "id": 1}, UNITS[2]], response="Voss"
    )
    assert [unit.score for unit in ranked] == sorted((unit.score for unit in ranked), reverse=True)
    assert {unit.index: unit.text for unit in ranked} == dict(enumerate(UNITS))
    none, one, every = model.sensitivity(QUESTION, UNITS, removed=[[], [1], [0, 1, 2]])
    assert 0 == none < min(one, every) <= max(one, every) <= 1


def test_edge_case_unit_lists_get_one_score_per_unit(model):
    assert model.rank(QUESTION, []) == []
    assert model.sensitivity(QUESTION, [], [[]]).tolist() == [0]
    for units in ([""], ["a"], [f"Fact {i}." for i in range(300)]):
        scores = [unit.score for unit in model.rank(QUESTION, units)]
        assert len(scores) == len(units) and all(0 <= score <= 1 for score in scores)
    scores = {unit.index: unit.score for unit in model.rank(QUESTION, [*UNITS, UNITS[1]])}
    assert scores[1] == approx(scores[3], abs=1e-6)


def test_scores_are_independent_of_batch_composition(model):
    records = [Record(question=QUESTION, units=units) for units in (UNITS, [], ["Long. " * 99] * 7)]
    for record, attribution in zip(records, model.attribute_records(records), strict=True):
        assert attribution.scores == approx(compute_scores(model, record), abs=1e-5)


def test_moved_model_directory_and_checkpoint_load(model, trained):
    directory = shutil.copytree(trained / "model", "é = moved")
    file = shutil.copy(trained / "checkpoints" / "best.ckpt", "lone.ckpt")
    for path in (directory, file):
        assert Knot.load(path).rank(QUESTION, UNITS) == model.rank(QUESTION, UNITS)


class _Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_invalid_model_files_are_refused_without_running_code(trained):
    Path("foreign.ckpt").write_bytes(pickle.dumps(_Payload(), protocol=2))
    truncated, newer = (Path(shutil.copytree(trained / "model", name)) for name in ("cut", "newer"))
    (truncated / "model.safetensors").write_bytes(
        (truncated / "model.safetensors").read_bytes()[:999]
    )
    (newer / "config.json").write_text(json.dumps({"format_version": 99}))
    cases = {
        "foreign.ckpt": "not a Knot",
        truncated: "damaged",
        newer: "upgrade",
        "no": "no run",
        ".": "no Knot",
    }
    for path, message in cases.items():
        with pytest.raises(KnotError, match=message):
            Knot.load(path)
    assert not Path("ran").exists()
