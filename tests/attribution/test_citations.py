"""Citations, marker checks and pruning, with the bundled estimator."""

import numpy as np
import pytest
from duplicated_fact import DISTRACTORS
from pytest import approx

from knot import Knot
from knot.attribution.citations import Citation
from knot.attribution.pruning import LOSS_MODEL, explain_statements
from knot.attribution.quotes import find_quote
from knot.text.citations import find_numbered_markers

QUESTION = "What are the store's terms?"
RETURNS = "Returns are accepted for 45 days after delivery."
UNITS = [
    {"text": f"Our store is old 🙂. {RETURNS} Bring a receipt.", "id": "a", "source": "terms.pdf"},
    {"text": "Fog is common in Orrin.", "id": "b"},
    {"text": "The warranty lasts two years and covers parts.", "id": "c"},
    {"text": "Shipping is free on orders over $50.", "id": "d"},
]
JOINT_CLAIM = "The warranty lasts two years, and shipping is free over $50."
INVENTED_CLAIM = "However, our founder enjoys sailing in Norway."


@pytest.fixture(scope="module")
def model(cache_dir):
    return Knot.load(cache=cache_dir)


def list_relations(statement):
    return sorted((each.unit_index, each.relation) for each in statement.citations)


def list_markers(model, response, units=UNITS):
    statements = model.attribute_response(QUESTION, units, response).statements
    return [(m.number, m.unit_index, m.is_wrong) for each in statements for m in each.markers]


def test_citations_quote_sole_and_joint_sources(model):
    response = f"You have 45 days after delivery for returns. {JOINT_CLAIM} {INVENTED_CLAIM}"
    sole, joint, invented = model.attribute_response(QUESTION, UNITS, response).statements
    [citation] = sole.citations
    assert (citation.unit_index, citation.unit_id, citation.source) == (0, "a", "terms.pdf")
    assert UNITS[0]["text"][citation.start : citation.end] == citation.quote == RETURNS
    assert (citation.relation, list_relations(joint)) == ("sole", [(2, "joint"), (3, "joint")])
    assert invented.citations == []


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (RETURNS, [(0, "alternative"), (4, "alternative")]),
        (
            "We accept a return within 45 days of delivery.",
            [(0, "alternative"), (4, "alternative")],
        ),
        ("Returns are accepted for 90 days after delivery.", [(0, "sole")]),
    ],
)
def test_only_unit_with_same_fact_is_an_alternative(model, other, expected):
    [statement] = model.attribute_response(QUESTION, [*UNITS, other], RETURNS).statements
    assert list_relations(statement) == expected


def test_quote_spans_only_consecutive_sentences_that_add_words():
    text = "Rain fell. Voss built it. It took ten years. Fog is common. " + "word " * 200
    quote = find_quote(text, {"vos": 1, "built": 1, "year": 1})
    assert text[quote.start : quote.end] == "Voss built it. It took ten years."
    quote = find_quote(f"{'word ' * 200}Voss", {"vos": 1})
    assert quote.end == 1004 and quote.end - quote.start < 400


@pytest.mark.parametrize(
    ("marker", "numbers"),
    [
        ("[1][3], [4]", [1, 3, 4]),
        ("[1-3]", [1, 2, 3]),
        ("(Passage 2, page 14)", [2]),
        ("[Doc 1, Doc 3]", [1, 3]),
        ("[2](http://a.example/3)", [2]),
        ("[^2]", [2]),
        ("(report2.pdf)", None),
        ("(Voss et al., 2020)", None),
    ],
)
def test_marker_numbers_are_parsed(marker, numbers):
    expected = [(10, 10 + len(marker), numbers)] if numbers else []
    assert list(find_numbered_markers(f"Fog lifts {marker}.")) == expected


def test_markers_of_wrong_and_absent_units_are_flagged(model):
    response = f"{RETURNS} [1] {JOINT_CLAIM[:-1]} [3][2]. {INVENTED_CLAIM[:-1]} [4, 9]."
    expected = [(1, 0, False), (3, 2, False), (2, 1, True), (4, 3, True), (9, None, True)]
    assert list_markers(model, response) == expected


def test_marker_at_end_of_paragraph_covers_earlier_sentences(model):
    assert list_markers(model, f"{RETURNS} {JOINT_CLAIM} [1]") == [(1, 0, False)]
    assert list_markers(model, f"{RETURNS}\n\n{JOINT_CLAIM} [1]") == [(1, 0, True)]


@pytest.mark.parametrize(
    ("units", "number"),
    [
        ([RETURNS, "Fog."], 0),
        ([f"[7] {RETURNS}", "[1] Fog."], 7),
        ([{"text": RETURNS, "id": 2}, {"text": "Fog.", "id": 1}], 2),
    ],
)
def test_marker_follows_numbering_of_units(model, units, number):
    assert list_markers(model, f"{RETURNS[:-1]} [{number}].", units) == [(number, 0, False)]


def test_sufficient_set_covers_supported_statements_only(model):
    units = [*UNITS, RETURNS, "Gift cards expire after 12 months.", *DISTRACTORS[:9]]
    response = f"{RETURNS} {JOINT_CLAIM} Gift cards expire after 99 months. {INVENTED_CLAIM}"
    explanation = model.explain(QUESTION, units, response)
    assert (explanation.needed, explanation.groups) == ([2, 3], [[0, 4]])
    assert explanation.sufficient in ([0, 2, 3], [2, 3, 4]) and explanation.risk <= 0.15


@pytest.mark.parametrize(("risk", "expected"), [(1, [1]), (0.15, [1, 2]), (0, [0, 1, 2])])
def test_units_are_added_until_risk_is_met(risk, expected):
    """Unit 1 serves the first two statements. The third has no citation, and rests on unit 2."""
    citations = [
        [Citation(index, None, None, 0, 0, "", 0.5, 0, "alternative") for index in group]
        for group in ([0, 1], [1], [])
    ]

    def predict_drops(removed):
        return 20.0 * np.column_stack([removed[:, :2].all(1), removed[:, 1], removed[:, 2]])

    explanation = explain_statements(citations, np.ones(3), np.ones(3), predict_drops, risk)
    assert explanation.sufficient == expected and explanation.risk <= risk


def test_loss_probability_is_zero_without_removal_and_one_without_units():
    drops, totals, shares = np.array([[0.0, 9], [9, 9], [0, 1]])
    assert LOSS_MODEL.predict_losses(drops, totals, shares) == approx([0, 1])
