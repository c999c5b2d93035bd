"""Language detection, the n-gram fallback, and the predicted game of a refusal."""

from pathlib import Path

import numpy as np
import pytest
from languages import count_top_ranked, load_cases
from pytest import approx
from transformers import AutoTokenizer

from knot import FunctionTeacher, Knot
from knot.attribution.ngram_game import NgramGame
from knot.attribution.shapley import compute_shapley
from knot.features.language import has_english_only_vocabulary, is_english
from knot.features.ngrams import FallbackInputs
from knot.records import Record

V1_MODEL = Path(__file__).parents[1] / "stored" / "v1" / "run" / "model"
QUESTION = "谁建造了石桥？"  # noqa: RUF001
UNITS = ["山谷秋天多雾。", "沃斯建造了石桥。", "石桥是沃斯建造的。", "渡轮每天九点出发。"]


@pytest.fixture(scope="module")
def model():
    return Knot.load()


@pytest.fixture(scope="module", params=["bundled", "paper"])
def any_model(request, model):
    return model if request.param == "bundled" else Knot.load(V1_MODEL)


@pytest.mark.parametrize(
    ("question", "units"),
    [
        ("Who scored?", ["Nguyễn Văn Toàn", "İlkay Gündoğan", "Thomas Müller", "José Giménez"]),
        ("Who is 毛泽东?", ["毛泽东 led the party from 1943.", "Фёдор Достоевский was a writer."]),
        ("What does je ne sais quoi mean?", ["It is a quality that is hard to describe."]),
        ("tyrosine kinase inhibitors", ["imatinib 400 mg daily", "dasatinib: pleural effusion"]),
        ("Who?", [f"u {number} kg" for number in range(30)]),
        ("capital Peru", ["Lima", "Quito"]),
        ("?", ["", "12 + 5", "🙂"]),
    ],
)
def test_english_with_foreign_names_is_english(question, units):
    assert is_english(question, units)


@pytest.mark.parametrize(
    ("question", "units"),
    [
        ("WER BAUTE DIE BRÜCKE?", ["MARA VOSS BAUTE DIE BRÜCKE."]),
        ("¿Cuándo se estrenó Doctor Who?", ["La serie se estrenó en 1963 y duró muchos años."]),
        ("Wie bouwde de brug?", ["Het regent.", "Voss bouwde de brug."]),
        ("Voss 建造了什么", ["Voss built the bridge of the town."]),
        ("Who built it?", UNITS),
    ],
)
def test_other_language_in_question_or_units_is_detected(question, units):
    assert not is_english(question, units)


def test_every_benchmark_question_is_detected():
    records = [case.record for cases in load_cases("dev").values() for case in cases]
    assert not any(is_english(record.question, record.texts) for record in records)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        pytest.param("cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", False, marks=pytest.mark.slow),
    ],
)
def test_english_only_vocabulary_is_recognized(name, expected):
    assert has_english_only_vocabulary(AutoTokenizer.from_pretrained(name)) == expected


@pytest.mark.parametrize("use_response", [False, True])
def test_ngram_game_ranks_at_least_as_well_as_both_baselines(use_response):
    def compute_scores(records):
        return [NgramGame(FallbackInputs(r, np.zeros(len(r.texts)))).scores for r in records]

    cases = [case for cases in load_cases("dev").values() for case in cases]
    counts = count_top_ranked(compute_scores, cases, use_response=use_response)
    assert counts["Knot"] == max(counts.values())


@pytest.mark.parametrize("response", [None, "沃斯"])
def test_fallback_scores_are_shapley_values_of_its_game(any_model, response):
    [attribution] = any_model.attribute_records(
        [Record(question=QUESTION, units=UNITS, response=response)]
    )
    assert attribution.scores == approx(compute_shapley(attribution.game, len(UNITS)))
    assert attribution.scores[[1, 2]].sum() > 0.75 and attribution.scores.sum() <= 1
    assert any_model.sensitivity(QUESTION, UNITS, [[]], response) == 0


def test_fallback_groups_units_that_repeat_the_answer(any_model):
    explanation = any_model.explain(QUESTION, UNITS, "沃斯")
    assert (explanation.needed, explanation.groups) == ([], [[1, 2]])


def test_fallback_needs_the_source_of_each_statement(model):
    units = [UNITS[0], UNITS[1], UNITS[3]]
    explanation = model.explain("石桥和渡轮的情况如何", units, "石桥由沃斯建造。渡轮九点出发。")
    assert (sorted(explanation.needed), explanation.groups) == ([1, 2], [])


@pytest.mark.parametrize("units", [[""], ["。", "🙂"], [UNITS[1]] * 2])
@pytest.mark.parametrize("response", [None, "?", "I don't know."])
def test_fallback_gives_equal_finite_scores_to_equivalent_units(model, units, response):
    scores = [unit.score for unit in model.rank(QUESTION, units, response)]
    assert 0 < min(scores) == max(scores) <= 1


def test_teacher_calls_correct_the_fallback(model):
    teacher = FunctionTeacher(lambda question, kept: "甲" if UNITS[3] in kept else "乙")
    assert model.rank(QUESTION, UNITS, teacher=teacher, calls=10)[0].index == 3


@pytest.mark.parametrize(
    ("question", "units"),
    [(QUESTION, UNITS), ("Who built the bridge?", ["Fog is common.", "Voss built the bridge."])],
)
def test_refusal_needs_no_unit(model, question, units):
    explanation = model.explain(question, units, "Sorry, I could not find that in the documents.")
    assert (explanation.needed, explanation.groups) == ([], [])


def test_multilingual_config_replaces_both_models_and_drops_reader(config):
    settings = config("encoder=multilingual")
    assert settings.model.cross_encoder == settings.encoder and "mmarco" in settings.encoder.model
    assert settings.model.signals == ["response", "relevance", "links"]


@pytest.mark.slow
def test_multilingual_estimator_trains_and_scores_without_fallback(knot):
    labels = V1_MODEL.parent / "labels.jsonl"
    knot("train", f"data.path='{labels}'", "encoder=multilingual", "baselines=[]", "output_dir=out")
    model, record = Knot.load("out"), Record(question=QUESTION, units=UNITS)
    [output] = model.feature_extractor.encode_records([record])
    assert output["relevance"].argmax() in (1, 2)
    assert model.feature_extractor.build_inputs(record, output).fallback is None
    assert np.isfinite([unit.score for unit in model.rank(QUESTION, UNITS)]).all()
