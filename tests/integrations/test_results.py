import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
from transformers import TokenizersBackend

from knot import FunctionTeacher, Knot, KnotError

QUESTION, RESPONSE = "Who built the Orrin bridge?", "Mara Voss built the Orrin bridge in 1871."
UNITS = [
    {"text": "Fog is common.", "id": "fog"},
    {"text": RESPONSE, "id": 7, "metadata": {"file_name": "bridges.pdf"}},
]
ROW = {"id": "q", "question": QUESTION, "units": UNITS, "response": RESPONSE}
IDS = {"unit_ids": ["fog", "7"], "sources": [None, "bridges.pdf"]}


@pytest.fixture(scope="module")
def model():
    return Knot.load()


def serialize_result(result):
    return json.loads(json.dumps(result.to_dict(), allow_nan=False))


def test_ranked_unit_is_a_triple_with_id_and_source(model):
    best = pickle.loads(pickle.dumps(model.rank(QUESTION, UNITS, RESPONSE)))[0]
    index, score, text = best
    expected = {"index": index, "score": score, "text": text, "id": "7", "source": "bridges.pdf"}
    assert serialize_result(best) == expected and index == 1


@pytest.mark.parametrize(
    ("method", "field"),
    [("explain", "sufficient"), ("review", "risk"), ("attribute_response", "statements")],
)
def test_result_keeps_ids_and_sources_in_json_and_pickle(model, method, field):
    result = getattr(model, method)(QUESTION, UNITS, RESPONSE)
    restored = serialize_result(pickle.loads(pickle.dumps(result)))
    assert restored == serialize_result(result)
    assert field in restored and restored.items() >= IDS.items()


@pytest.mark.parametrize("calls", [0, 4])
def test_pickled_attribution_predicts_drops_without_the_networks(model, calls):
    teacher = FunctionTeacher(
        lambda *_: RESPONSE, log_likelihood_function=lambda q, units, r: -1 - 9 * (r not in units)
    )
    result = model.attribute_response(QUESTION, UNITS, RESPONSE, teacher=teacher, calls=calls)
    restored = pickle.loads(serialized := pickle.dumps(result))
    assert b"torch" not in serialized
    assert restored.predict_log_prob_drop([[1]]) == result.predict_log_prob_drop([[1]]) > 1
    assert (restored.to_dict(), restored.to_html()) == (result.to_dict(), result.to_html())
    with pytest.raises(KnotError, match="pickled result has no network"):
        restored.attribution.predict_sensitivity(np.ones((1, 2), dtype=bool))


def test_batch_methods_match_single_calls_and_keep_incomplete_records(model, monkeypatch):
    monkeypatch.setattr("knot.features.claim_words.MAX_RESPONSE_WORDS", 20)
    long_response = "Voss built it. " * 7
    rows = [ROW, ROW | {"response": None}, ROW | {"units": []}, ROW | {"response": long_response}]
    results = pickle.loads(pickle.dumps(list(model.attribute_responses(rows))))
    assert [(len(r.scores), len(r.statements)) for r in results] == [(2, 1), (2, 0), (0, 1), (2, 0)]
    assert serialize_result(results[0])["id"] == "q"
    [best, _], _, empty = model.rank_records(rows[:3])
    assert best.score == pytest.approx(model.rank(QUESTION, UNITS, RESPONSE)[0].score, abs=1e-4)
    assert (best.id, empty) == ("7", [])
    risks = [assessment.risk for assessment in model.review_records(rows)]
    expected_risks = [model.review(QUESTION, UNITS, RESPONSE).risk, 1, 1, 1]
    assert risks == pytest.approx(expected_risks, abs=1e-4)


def test_batch_method_reads_an_unbounded_iterator_lazily(model):
    indices = count()
    rows = ({"question": "Who?", "units": []} for _ in indices)
    assert len(list(islice(model.attribute_responses(rows), 300))) == 300
    assert next(indices) <= 512


def test_batch_method_rejects_a_single_record(model):
    with pytest.raises(KnotError, match="a list of records"):
        next(model.attribute_responses(ROW))


@pytest.mark.slow
def test_concurrent_first_calls_match_sequential_calls(monkeypatch):
    set_options = TokenizersBackend.set_truncation_and_padding

    def set_options_and_switch_thread(*arguments, **options):
        set_options(*arguments, **options)
        time.sleep(0.005)

    def compute_values(index):
        prefix = "Fog is common. " * 140 if index == 0 else ""  # It needs several windows.
        units = [f"{prefix}Voss built it.", "Boats pass.", "It rained."]
        result = model.attribute_response(f"Who built bridge {index}?", units, "Voss")
        return [*result.scores, result.statements[0].support]

    monkeypatch.setattr(
        TokenizersBackend, "set_truncation_and_padding", set_options_and_switch_thread
    )
    model = Knot.load()
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(compute_values, range(4)))
    np.testing.assert_allclose(actual, list(map(compute_values, range(4))), atol=1e-4)
