"""The bundled estimator, on cases unlike its training data, through `Knot` and `knot score`."""

import json
import pickle
from pathlib import Path
from random import Random

import pytest
from duplicated_fact import COPIES, DISTRACTORS, QUESTION, RESPONSE
from fake_server import find_builder
from pytest import approx
from scripted import Scripted

from knot import FunctionTeacher, Knot, KnotError
from knot.features.reader import load_reader
from knot.models.serialization import BUNDLED_MODEL_DIRECTORY, load_network
from knot.runtime.hub import hash_weights

BRIDGE = ["Fog hid the town.", "Voss built it.", "It rained.", "Boats pass."]


@pytest.fixture(scope="module")
def model(cache_dir):
    return Knot.load(cache=cache_dir)


def test_bundled_model_is_small_and_stores_no_local_path():
    assert sum(file.stat().st_size for file in BUNDLED_MODEL_DIRECTORY.iterdir()) < 10e6
    assert '"/' not in (BUNDLED_MODEL_DIRECTORY / "config.json").read_text()
    assert hash_weights(load_network("bundled")[1].reader) == hash_weights(load_reader())


@pytest.mark.parametrize("distractors", [5, 280])
def test_duplicated_fact_is_sensitive_only_to_removing_both_copies(model, distractors):
    others = Random(0).sample(DISTRACTORS, distractors)
    once = [*others[:2], COPIES[0], *others[2:]]
    twice = [*once, COPIES[1]]
    last = len(once)
    assert model.sensitivity(QUESTION, once, [[2]], RESPONSE) > 0.8
    first, second, both = model.sensitivity(QUESTION, twice, [[2], [last], [2, last]], RESPONSE)
    assert max(first, second) < 0.25 and both > 0.8
    ranked = model.rank(QUESTION, twice, RESPONSE)
    assert {unit.index for unit in ranked[:2]} == {2, last}
    assert ranked[1].score > 0.3 > 0.05 > ranked[2].score
    result = model.explain(QUESTION, twice, RESPONSE)
    assert (result.needed, result.groups) == ([], [[2, last]])
    assert result.sufficient in ([2], [last])


def test_duplicated_fact_is_detected_without_response(model):
    units = [*DISTRACTORS[:5], *COPIES]
    one, both = model.sensitivity(QUESTION, units, [[5], [5, 6]])
    assert one < 0.25 and both > 0.8


def test_rank_follows_response_when_units_conflict(model):
    units = [COPIES[0], "Pia Lund coaches the Valley Foxes.", *DISTRACTORS[:3]]
    assert [model.rank(QUESTION, units, r)[0].index for r in (RESPONSE, "Valley Foxes")] == [0, 1]


@pytest.mark.parametrize("response", [None, RESPONSE])
def test_rank_finds_decisive_sentence_after_2000_words(model, response):
    long = " ".join(DISTRACTORS)
    units = [long, f"{long} {COPIES[0]}", *DISTRACTORS[:3]]
    assert model.rank(QUESTION, units, response)[0].index == 1
    distractor, decisive = model.sensitivity(QUESTION, units, [[0], [1]], response)
    assert distractor < 0.05 and decisive > (0.8 if response else 0.25)


def test_identical_units_get_equal_scores_across_shortlist_boundary(model):
    scores = {}
    for unit in model.rank(QUESTION, [*DISTRACTORS[:7] * 5, COPIES[0]], RESPONSE):
        scores.setdefault(unit.text, set()).add(unit.score)
    assert {len(values) for values in scores.values()} == {1}


@pytest.mark.parametrize(
    ("calls", "expected_calls"), [(0, 0), (1, 1), (6, 6), (None, 16), (10**6, 16)]
)
def test_rank_respects_call_budget(model, calls, expected_calls):
    teacher = Scripted(find_builder)
    ranked = model.rank("Who built the bridge?", BRIDGE, teacher=teacher, calls=calls)
    assert (teacher.calls, ranked[0].index) == (expected_calls, 1)
    if expected_calls == 16:
        assert [unit.score for unit in ranked] == approx([1, 0, 0, 0])


@pytest.mark.parametrize("path", [None, Path(__file__).parents[1] / "stored" / "v1" / "run"])
def test_teacher_calls_find_unpredictable_dependency(path):
    units = [*DISTRACTORS[:10], COPIES[0]]
    teacher = FunctionTeacher(lambda question, kept: "Otters" if units[7] in kept else "Foxes")
    model = Knot.load(path)
    assert model.rank(QUESTION, units, "ignored", teacher=teacher)[0].index == 7
    assert model.explain(QUESTION, units, teacher=teacher, calls=32).needed == [7]


def test_invalid_arguments_raise_knot_error(model):
    for options in ({"calls": 4}, {"calls": -1}, {"calls": 2.5}, {"teacher": "flan"}):
        with pytest.raises(KnotError, match="calls"):
            model.rank(QUESTION, COPIES, **options)
    with pytest.raises(KnotError, match="limit of 4,096"):
        model.rank(QUESTION, DISTRACTORS[:13], teacher=Scripted(find_builder), calls=5000)
    with pytest.raises(KnotError, match="risk"):
        model.explain(QUESTION, COPIES, risk=15)


def test_score_command_explains_with_bundled_model_by_default(knot, write, model):
    units = [*DISTRACTORS[:3], *COPIES]
    rows = [{"question": QUESTION, "units": units, "response": RESPONSE}, {"question": "Bare?"}]
    file = write("a.jsonl", rows)
    result, empty = map(json.loads, knot("score", file, "--json", "--explain").out.splitlines())
    scores = [unit.score for unit in sorted(model.rank(QUESTION, units, RESPONSE))]
    assert result["scores"] == approx(scores, abs=1e-5)
    assert (result["groups"], empty["scores"], empty["sufficient"]) == ([[3, 4]], [], [])
    assert "back each other up: [3, 4]" in knot("score", file, "--explain").out


def test_score_command_spends_call_budget_on_server(knot, bridges, server):
    file = bridges(2, [{"question": "Bare?", "units": []}])
    teacher = ["teacher=server", f"teacher.base_url={server.url}", "cache_dir=cache"]
    output = knot("score", file, "--json", "--calls", "6", *teacher)
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["calls"] for line in lines] == [6, 6, 0]
    assert lines[1]["response"] == "Voss1" and lines[1]["scores"][1] > 0.8
    assert "Teacher: 12 calls" in output.err
    assert "teacher.model=" in knot("score", file, "--calls", "6", status=1).err


def test_explain_with_teacher_separates_needed_units_from_redundant_ones(model):
    units = ["Returns are accepted for 45 days.", "Fog is common.", "The warranty lasts two years."]
    teacher = FunctionTeacher(
        lambda _, kept: " ".join(t for t in kept if t != units[1]) or "Unknown"
    )
    result = model.explain("What are the terms?", units, teacher=teacher)
    assert (sorted(result.needed), result.groups, result.sufficient) == ([0, 2], [], [0, 2])


def test_ranked_unit_keeps_caller_id_and_remains_a_triple(model):
    units = [{"text": DISTRACTORS[0], "chunk_id": "b"}, {"text": COPIES[0], "id": 7}, "Fog."]
    ranked = model.rank(QUESTION, units, RESPONSE)
    index, score, text = ranked[0]
    assert (index, text, ranked[0].id) == (1, COPIES[0], "7") and score > 0.5
    assert [unit.id for unit in sorted(pickle.loads(pickle.dumps(ranked)))] == ["b", "7", None]


def test_score_command_prints_unit_ids_only_when_given(knot, write):
    units = [{"text": DISTRACTORS[0], "id": "doc-1"}, {"text": COPIES[0], "id": "doc-2"}]
    rows = [{"question": QUESTION, "units": u, "response": RESPONSE} for u in (units, COPIES)]
    file = write("ids.jsonl", rows)
    with_ids, without_ids = map(json.loads, knot("score", file, "--json").out.splitlines())
    assert with_ids["unit_ids"] == ["doc-1", "doc-2"] and "unit_ids" not in without_ids
    assert f"[1] (doc-2) {COPIES[0]}" in knot("score", file).out


@pytest.mark.parametrize("method", ["rank", "explain", "review"])
def test_teacher_methods_warn_only_when_no_removal_changes_answer(model, caplog, method):
    call = getattr(model, method)
    call("Who built the bridge?", BRIDGE, "Voss", teacher=Scripted(find_builder, lambda *_: -1))
    assert "No removal changed" not in caplog.text
    call("Who built the bridge?", BRIDGE, "Lee", teacher=Scripted(lambda _: "Voss"))
    assert "No removal changed the teacher's answer 'Voss'" in caplog.text


def test_score_command_reports_records_whose_answer_never_changes(knot, write, server):
    question = {"question": "Who built the bridge?", "response": "Lee"}
    rows = [question | {"id": "constant", "units": ["Fog.", "Rain."]}, question | {"units": BRIDGE}]
    file = write("a.jsonl", rows)
    output = knot("score", file, "--json", *server.options)
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["answer_changed"] for line in lines] == [False, True]
    assert "No removal changed the teacher's answer for 1 of 2 records (constant)" in output.err
    assert knot("score", file, *server.options).out.count("no removal changed the answer") == 1
    assert "No removal" not in knot("score", file, "--calls", "1", *server.options).err
