"""`Knot.attribute_response` and `knot score` on paragraph answers, with the bundled estimator."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pytest
from duplicated_fact import DISTRACTORS
from pytest import approx

import pqeid
from knot import FunctionTeacher, Knot, KnotError, LocalTeacher, ServerTeacher
from knot.attribution.coverage_game import CoverageGame
from knot.attribution.shapley import enumerate_subsets
from knot.features.extractor import FeatureExtractor

V1_MODEL = Path(__file__).parents[1] / "stored" / "v1" / "two-sided"
QUESTION = "What are the store's terms?"
UNITS = [
    "Returns are accepted for 45 days after delivery.",
    "Fog is common in Orrin.",
    "The warranty lasts two years and covers spare parts.",
    "Shipping is free on orders over $50.",
]
SENTENCES = [
    "Returns are accepted for 45 days after delivery.",
    "Spare parts have a warranty of two years.",
    "Orders over $50 ship for free.",
]
SOURCES = [0, 2, 3]
RESPONSE = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def model(cache_dir):
    return Knot.load(cache=cache_dir)


def compute_log_likelihood(question, passages, response):
    """Depend on unit 1, which shares no word with the response, and on unit 2."""
    return -5 - 40 * (UNITS[1] not in passages) - 15 * (UNITS[2] not in passages)


def create_scoring_teacher():
    return FunctionTeacher(lambda *_: "unused", log_likelihood_function=compute_log_likelihood)


@pytest.mark.parametrize("seed", range(5))
def test_coverage_game_matches_plain_products_and_enumerated_shapley_values(seed):
    rng = np.random.default_rng(seed)
    coverage = rng.random((4, 6)) * (rng.random((4, 6)) < 0.7)
    game = CoverageGame([(i, i + 1) for i in range(4)], rng.random(4), coverage)
    removed, spans = enumerate_subsets(6), [(0, 3), (2, 4)]
    misses = np.array([(1 - coverage[:, ~row]).prod(1) for row in removed])
    word_drops = game.weights * (misses - misses[0])
    expected = np.column_stack([word_drops[:, start:end].sum(1) for start, end in spans])
    assert game.predict_drops(removed, spans) == approx(expected)
    assert game.compute_shapley(spans) == approx(np.array([pqeid.shapley(t) for t in expected.T]))


@pytest.mark.parametrize("distractor_count", [0, 296])
def test_each_statement_depends_on_its_source(model, distractor_count):
    units = [*UNITS, *(DISTRACTORS * 2)[:distractor_count]]
    result = model.attribute_response(QUESTION, units, RESPONSE)
    assert [statement.text for statement in result.statements] == SENTENCES
    for statement, source in zip(result.statements, SOURCES, strict=True):
        assert RESPONSE[statement.start : statement.end] == statement.text
        assert statement.scores[source] > 0.7 and statement.scores.sum() <= 1
    no_removal, *single_removals = result.predict_log_prob_drop([[], *([i] for i in SOURCES)])
    assert not no_removal.any() and np.argmax(single_removals, 1).tolist() == [0, 1, 2]
    assert not result.predict_log_prob_drop([[1]]).any()
    ranked = model.rank(QUESTION, units, RESPONSE)
    assert [unit.score for unit in sorted(ranked)] == approx(result.scores)
    assert {unit.index for unit in ranked[:3]} == set(SOURCES)
    assert sorted(model.explain(QUESTION, units, RESPONSE).needed) == SOURCES


def test_paragraph_needs_no_encoder_pass(model, monkeypatch):
    monkeypatch.delattr(FeatureExtractor, "encode_records")
    assert model.explain(QUESTION, UNITS, RESPONSE).sufficient == SOURCES


def test_copies_share_score_and_replace_each_other(model):
    result = model.attribute_response(QUESTION, [*UNITS, UNITS[0]], RESPONSE)
    scores = result.statements[0].scores
    assert scores[0] == scores[4] == approx(0.5, abs=0.1)
    first, second, both = result.predict_log_prob_drop([[0], [4], [0, 4]])[:, 0]
    assert max(first, second) < 0.3 * both


def test_copy_outside_candidates_replaces_removed_copies(model):
    result = model.attribute_response(QUESTION, [UNITS[0]] * 15, SENTENCES[0])
    all_but_last, all_copies = result.predict_log_prob_drop([range(14), range(15)])[:, 0]
    assert all_but_last < 0.3 * all_copies


def test_markup_citations_and_reasoning_do_not_change_scores(model):
    items = [f"- **{SENTENCES[0][:-1]}** [1].", f"- {SENTENCES[1]} [3]", f"- {SENTENCES[2]}"]
    logged = "<think>Fog is common in Orrin.</think>\nHere is what I found:\n\n" + "\n".join(items)
    plain, marked = (model.attribute_response(QUESTION, UNITS, r) for r in (RESPONSE, logged))
    assert marked.scores == approx(plain.scores, abs=1e-6)
    for expected, actual in zip(plain.statements, marked.statements, strict=True):
        assert actual.scores == approx(expected.scores, abs=1e-6)
        assert logged[actual.start : actual.end] == actual.text


def test_drops_of_adjacent_spans_add_up(model):
    middle, end = RESPONSE.index("two years"), len(RESPONSE)
    spans = [(0, middle), (middle, end), (0, end), (middle, middle + 9)]
    result = model.attribute_response(QUESTION, UNITS, RESPONSE, spans)
    first, second, total, _ = result.predict_log_prob_drop(enumerate_subsets(4)).T
    assert first + second == approx(total)
    assert (result.statements[3].text, result.statements[3].scores.argmax()) == ("two years", 2)


def test_thousand_word_response_finds_each_source_among_300_units(model):
    rng = Random(0)
    template = "In {} the town had {} ships, {} carts, {} men, {} horses and {} sacks of raw wool."
    units = [template.format(*rng.sample(range(100, 9999), 6)) for _ in range(300)]
    sources = rng.sample(range(300), 56)
    result = model.attribute_response(QUESTION, units, " ".join(units[i] for i in sources))
    assert [statement.scores.argmax() for statement in result.statements] == sources


def test_words_from_history_depend_less_on_units(model):
    history = [{"role": "user", "content": "Returns?"}, {"role": "assistant", "content": UNITS[0]}]
    without, with_history = (
        model.attribute_response(QUESTION, UNITS, RESPONSE, history=turns)
        .predict_log_prob_drop([[0]])
        .sum()
        for turns in (None, history)
    )
    assert with_history < without


def test_short_answer_has_one_statement_with_the_scores_of_rank(model):
    result = model.attribute_response("How long is the warranty?", UNITS, "Two years")
    assert result.statements[0].scores == approx(result.scores) and result.scores[2] > 0.8


def test_refusal_and_empty_units_give_low_scores(model):
    refusal = "The context does not say anything about the terms of the store, I am afraid."
    assert model.attribute_response(QUESTION, UNITS, refusal).scores.max() < 0.45
    result = model.attribute_response(QUESTION, [], RESPONSE)
    assert result.predict_log_prob_drop([[]]).tolist() == [[0, 0, 0]] and not len(result.scores)


@pytest.mark.parametrize(
    "spans", [[(5, 5)], [(9, 2)], [(-1, 4)], [(0, 10**4)], [(0.0, 4)], (0, 4), ["ab"], 7]
)
def test_invalid_span_is_refused_before_any_call(model, spans):
    teacher = create_scoring_teacher()
    with pytest.raises(KnotError, match="span"):
        model.attribute_response(QUESTION, UNITS, RESPONSE, spans, teacher=teacher)
    assert teacher.calls == 0


@pytest.mark.parametrize("response", [None, " ", "<think>Fog.</think>"])
def test_response_without_statement_is_refused(model, response):
    with pytest.raises(KnotError, match="no statement"):
        model.attribute_response(QUESTION, UNITS, response)


def test_whole_response_likelihoods_correct_every_statement(model):
    teacher = create_scoring_teacher()
    result = model.attribute_response(QUESTION, UNITS, RESPONSE, teacher=teacher, calls=10)
    assert (teacher.calls, result.call_count, result.scores.argmax()) == (10, 10, 1)
    assert result.predict_log_prob_drop([[1]]).sum() == approx(40, abs=8)
    lower, upper = result.compute_score_intervals()[0].T
    assert (lower <= result.scores).all() and (result.scores <= upper).all()
    assert result.predict_drop_intervals([[1], [0, 2]]).shape == (2, 3, 2)
    assert len(json.loads(json.dumps(result.to_dict()))["statements"][0]["intervals"]) == 4
    assert model.rank(QUESTION, UNITS, RESPONSE, teacher=teacher, calls=10)[0].index == 1


def test_full_budget_reproduces_token_likelihoods(model, tiny):
    teacher = LocalTeacher(tiny("llama"), prompt="{context}\n{question}")
    result = model.attribute_response(QUESTION, UNITS, RESPONSE, teacher=teacher)
    removed = enumerate_subsets(4)
    totals = teacher.score_tokens(QUESTION, UNITS, removed, RESPONSE).log_probs.sum(1)
    assert result.predict_log_prob_drop(removed).sum(1) == approx(totals[0] - totals, abs=1e-3)


def test_text_only_teacher_keeps_answer_change_game(model, server):
    units = ["Fog hid the town.", "Voss built it.", "It rained."]
    teacher = ServerTeacher("fake", base_url=server.url)
    result = model.attribute_response("Who built it?", units, "It was Voss.", teacher=teacher)
    assert result.scores == approx([0, 1, 0]) and result.attribution.teacher_response == "Voss"
    with pytest.raises(KnotError, match="intervals need"):
        result.compute_score_intervals()


def test_v1_model_takes_statements_from_bundled_estimator(model):
    stored = Knot.load(V1_MODEL)
    actual, expected = (m.attribute_response(QUESTION, UNITS, RESPONSE) for m in (stored, model))
    assert stored.trained_heads == {"answer_change"}
    assert actual.predict_log_prob_drop([[0]]) == approx(expected.predict_log_prob_drop([[0]]))
    ranked = sorted(stored.rank(QUESTION, UNITS, RESPONSE))
    assert actual.scores == approx([unit.score for unit in ranked])


def test_score_command_prints_statements(knot, write, model):
    rows = [{"question": QUESTION, "units": UNITS, "response": r} for r in (RESPONSE, None)]
    file = write("answers.jsonl", rows)
    paragraph, unanswered = map(json.loads, knot("score", file, "--json").out.splitlines())
    expected = model.attribute_response(QUESTION, UNITS, RESPONSE).to_dict(support=False)[
        "statements"
    ]
    for actual, statement in zip(paragraph["statements"], expected, strict=True):
        assert actual.keys() == statement.keys()
        assert actual["scores"] == approx(statement["scores"], abs=1e-6)
        assert actual["citations"][0]["quote"] == statement["citations"][0]["quote"]
    assert "statements" not in unanswered
    assert f"{SENTENCES[1]}  <- [2] " in knot("score", file).out


def test_score_command_spends_budget_on_likelihoods_of_long_responses_only(knot, write):
    Path("mine.py").write_text(
        "def answer(question, passages):\n    return 'Fog' if passages else 'Unknown'\n"
        "def score(question, passages, response):\n    return -9.0 * ('Fog' not in str(passages))\n"
    )
    rows = [{"question": QUESTION, "units": UNITS, "response": r} for r in ("Fog", RESPONSE)]
    options = ["teacher.function=mine.py:answer", "teacher.log_likelihood_function=mine.py:score"]
    output = knot("score", write("a.jsonl", rows), "--json", "teacher=function", *options)
    short, long = map(json.loads, output.out.splitlines())
    assert short["response"] == "Fog" and "intervals" not in short
    assert (long["calls"], np.argmax(long["scores"]), len(long["intervals"])) == (16, 1, 4)


def test_response_past_word_limit_is_ranked_without_statements(knot, write, model, monkeypatch):
    monkeypatch.setattr("knot.features.claim_words.MAX_RESPONSE_WORDS", 10)
    teacher = create_scoring_teacher()
    with pytest.raises(KnotError, match="22 words, past the limit"):
        model.attribute_response(QUESTION, UNITS, RESPONSE, teacher=teacher)
    file = write("a.jsonl", [{"question": QUESTION, "units": UNITS, "response": RESPONSE}])
    output = knot("score", file, "--json")
    assert (teacher.calls, list(json.loads(output.out))) == (0, ["id", "scores"])
    assert "has no statements" in output.err
