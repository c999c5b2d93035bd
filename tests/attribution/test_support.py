import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from knot import Knot
from knot.attribution.support_inputs import build_claim_inputs
from knot.attribution.support_predictor import SUPPORT_ENTAILMENT_MODEL
from knot.attribution.support_premises import select_premise
from knot.features.support_conflicts import (
    find_missing_names,
    find_missing_values,
    find_negated_stems,
)
from knot.labeling.answer_matching.entailment import MULTILINGUAL_ENTAILMENT_MODEL, EntailmentModel
from knot.labeling.support_labels import get_support_labels
from knot.records import Record, create_record
from knot.scoring import score_records

QUESTION = "What are the store's terms?"
UNITS = [
    "Returns are accepted for 30 days after delivery. Items must be unused.",
    "Fog is common in Orrin.",
    "Mara Voss built the Orrin bridge in 1871.",
    "Voss was born in Bergen. Prices increased last year.",
    "Shipping is free for orders over $50.",
]
SUPPORTED = [
    "Returns are accepted for 30 days after delivery.",
    "Customers have thirty days to return a purchase.",
    "Delivery costs nothing if you spend more than 50 dollars.",
    "The builder of the Orrin bridge was born in Bergen.",
]
UNSUPPORTED = {
    "Returns are accepted for 90 days after delivery.": 'no passage has "90 days"',
    "Shipping is free for orders over $1,500.": 'no passage has "$1,500"',
    "Mara Voss was born in Oslo.": 'no passage names "Oslo"',
    "Returns are not accepted after delivery.": "the closest quote says the opposite",
    "Prices decreased last year.": "the closest quotes do not state it",
    "The captain serves lobster and champagne.": "no passage has this content",
}


@pytest.fixture(scope="module")
def model():
    return Knot.load()


@pytest.fixture(scope="module")
def statements(model):
    """Each sentence is a response of its own, and all are predicted in one batch."""
    records = [create_record(QUESTION, UNITS, response=r) for r in [*SUPPORTED, *UNSUPPORTED]]
    results = score_records(model, records, support=True)
    return {result.record.response: result.statements[0] for result in results}


def get_claims(model, response, question=QUESTION, units=UNITS, **options):
    """Return each statement's entailment pairs, without running the entailment model."""
    result = model.attribute_response(question, units, response, **options)
    spans = build_claim_inputs(result.statements[0].evidence)
    return {
        s.text: [c.pair for c in claims] for s, claims in zip(result.statements, spans, strict=True)
    }


@pytest.mark.parametrize("text", SUPPORTED)
def test_support_accepts_copy_paraphrase_and_joint_claim(statements, text):
    assert statements[text].support > 0.6 and statements[text].reason is None


@pytest.mark.parametrize("text", UNSUPPORTED)
def test_support_rejects_changed_detail_and_names_cause(statements, text):
    assert statements[text].support < 0.3 and statements[text].reason == UNSUPPORTED[text]


def test_support_of_single_record_equals_batched_support(model, statements):
    [statement] = Knot.load().attribute_response(QUESTION, UNITS, SUPPORTED[1]).statements
    assert statement.support == approx(statements[SUPPORTED[1]].support, abs=1e-3)


def test_scores_and_citations_do_not_run_entailment_model(model, monkeypatch):
    monkeypatch.setattr(EntailmentModel, "predict_batch", lambda *_: pytest.fail("model was run"))
    result = model.attribute_response(QUESTION, UNITS, " ".join(SUPPORTED))
    assert result.to_dict(support=False)["statements"][0]["citations"][0]["unit_index"] == 0
    assert len(model.rank(QUESTION, UNITS, " ".join(SUPPORTED))) == len(UNITS)


@pytest.mark.parametrize(
    "remark",
    [
        "I'm sorry to hear that your parcel is late.",
        "Which courier brought your parcel?",
        "The documents do not mention exchanges.",
        "```\nloop\nend\n```",
        "To send an unwanted purchase back to the warehouse by post, follow these steps:",
        "For more information, I recommend contacting the store directly.",
    ],
)
def test_remark_beside_claim_is_not_a_claim(model, remark):
    claims = get_claims(model, f"{SUPPORTED[0]}\n\n{remark}\n\n{SUPPORTED[2]}")
    assert [text for text, pairs in claims.items() if pairs] == [SUPPORTED[0], SUPPORTED[2]]


@pytest.mark.parametrize(
    "text", ["Thanks to a new law, returns are free.", "I'm sorry, gift cards are never refunded."]
)
def test_claim_that_starts_like_courtesy_is_a_claim(model, text):
    assert all(get_claims(model, f"{SUPPORTED[0]} {text}").values())


@pytest.mark.parametrize(
    ("question", "response", "options", "expected"),
    [
        ("Who built it?", "Mara Voss", {}, "Who built it: Mara Voss."),
        ("Who built it?", "B", {"choices": ["Lee", "Voss"]}, "Who built it: Voss."),
        ("Which risks?", "They are: 1. Fog 2. Rain 3. Snow", {}, "Which risks: Snow."),
        ("Is the ferry running?", "No.", {}, "The ferry is not running."),
        ("Can I return it?", "Yes", {}, "I can return it."),
        (QUESTION, "You will need:\n- A receipt\n- The box", {}, "You will need: The box."),
        (
            QUESTION,
            "Mara Voss built it. However, she was born abroad.",
            {},
            "Mara Voss was born abroad.",
        ),
        (
            "And when?",
            "1871",
            {"history": ["Who built it?", "Voss."]},
            "Who built it? And when: 1871.",
        ),
    ],
)
def test_hypothesis_restates_statement_with_its_context(
    model, question, response, options, expected
):
    *_, [(_, hypothesis)] = get_claims(model, response, question, **options).values()
    assert hypothesis == expected


def test_response_that_only_greets_has_no_claim(model):
    assert not any(get_claims(model, "I have looked through all the documents for you.").values())


def test_span_is_judged_by_the_claims_that_it_contains(model):
    response = f"{next(iter(UNSUPPORTED))} {SUPPORTED[0]}"
    spans = [(0, 20), (25, 32), (0, len(response))]
    opening, number, paragraph = model.attribute_response(
        QUESTION, UNITS, response, spans
    ).statements
    assert opening.support > 0.6 > 0.3 > max(number.support, paragraph.support)
    assert number.reason == paragraph.reason == 'no passage has "90 days"'


@pytest.mark.parametrize("units", [[], ["", " "]])
def test_claim_without_passages_is_unsupported(model, units):
    claim, question = model.attribute_response(
        "Who?", units, "Voss built it. Which bridge?"
    ).statements
    assert (claim.support, claim.reason) == (0, "there are no passages")
    assert (question.support, question.reason, question.is_claim) == (1, None, False)


def test_other_languages_select_multilingual_model(model, monkeypatch):
    names = []

    def predict_entailed(self, questions, pairs):
        names.append(self._name)
        return [(0.98, 0.0)] * len(pairs)

    monkeypatch.setattr(EntailmentModel, "predict_batch", predict_entailed)
    question, german = (
        "Wie lange kann ich die Ware zurückgeben?",
        "Sie können die Ware 30 Tage lang zurückgeben.",
    )
    for units in (["Die Ware kann innerhalb von 30 Tagen zurückgegeben werden."], UNITS):
        assert model.attribute_response(question, units, german).statements[0].support > 0.8
    assert model.attribute_response(QUESTION, UNITS, SUPPORTED[0]).statements[0].is_claim
    assert names == [MULTILINGUAL_ENTAILMENT_MODEL] * 2 + [SUPPORT_ENTAILMENT_MODEL]


def test_risk_follows_weakest_claim_and_not_length(model):
    predict_risk = model.network.support.predict_risk
    assert (predict_risk([]), predict_risk([0.7])) == (0, approx(0.3))
    assert predict_risk([0.95] * 100) == approx(predict_risk([0.95] * 2)) == approx(0.05, abs=0.02)
    assert 0.9 <= predict_risk([0.1, *[0.99] * 20]) < predict_risk([0.1] * 3)


def test_premise_has_title_antecedent_and_second_source():
    filler = " ".join(["Gulls nest on the cliffs every spring."] * 6)
    texts = [
        f"Orrin bridge\n{filler} Mara Voss designed it. She died in Bergen.",
        "Bergen is rainy.",
    ]
    premise = select_premise(texts, {"died": 2, "berge": 1, "rainy": 1})
    assert premise.text.startswith("Orrin bridge") and premise.text.count("Gulls") < 3
    assert premise.text.endswith("Mara Voss designed it. She died in Bergen. Bergen is rainy.")
    assert premise.closest_sentence == "She died in Bergen."


@pytest.mark.parametrize(
    ("claim", "source", "expected"),
    [
        ("It takes two weeks.", "It takes 14 days.", []),
        ("It takes 14 weeks.", "It takes 14 days.", ["14 weeks"]),
        ("About 2 million live there.", "It has 2,034,000 residents.", []),
        ("It opened on 5 March 1871.", "It opened on 15 March 1871.", ["5 March 1871"]),
        ("It is 1.852 km away.", "It is 1 nautical mile (1.852 km) away.", []),
    ],
)
def test_find_missing_values_compares_values_and_not_spelling(claim, source, expected):
    assert find_missing_values(claim, [source], "en") == expected


def test_find_missing_names_accepts_acronyms_and_inflections():
    claim = "The UN sent German ships to Austria."
    source = "Germany lent ships to the United Nations in Australia."
    assert find_missing_names(claim, [source], "en") == ["Austria"]


def test_find_negated_stems_ignores_negation_of_other_clause():
    source = "Sale items are not refundable, but gift cards are accepted."
    assert find_negated_stems("Gift cards are accepted.", source, "en") == []
    assert find_negated_stems("Sale items are refundable.", source, "en") == ["refun"]


def test_claim_inputs_take_linear_time_in_unit_length(model):
    seconds = []
    for count in (300, 1200):
        unit = " ".join(f"Pier {i} of Orrin has {i} Voss boats." for i in range(count))
        start = time.process_time()
        get_claims(
            model, "Pier 7 of Orrin has 9,999 boats that Lee Marsh built long ago.", units=[unit]
        )
        seconds.append(time.process_time() - start)
    assert np.divide(*seconds[::-1]) < 10


def test_support_page_examples_run():
    page = (Path(__file__).resolve().parents[2] / "docs" / "support.md").read_text(encoding="utf-8")
    code, record = re.findall(r"```(?:python|json)\n(.*?)```", page, re.DOTALL)
    exec(code, namespace := {})
    assert [s.support > 0.5 for s in namespace["result"].statements] == [False, True, True]
    assert get_support_labels(Record(**json.loads(record))) == [(0, 17, False)]
