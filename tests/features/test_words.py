"""The words of a response, and their lexical features."""

from random import Random

import numpy as np
import pytest
from pytest import approx

from knot.features.claim_words import find_claim_words
from knot.features.word_matching import MATCH_NAMES, encode_words, match_words
from knot.records import Record


def count_run(segment, unit, row, column, step):
    length = 0
    while 0 <= row < len(segment) and 0 <= column < len(unit) and segment[row] == unit[column]:
        length, row, column = length + 1, row + step, column + step
    return length


@pytest.mark.parametrize("seed", range(5))
def test_run_lengths_match_plain_loops(seed):
    rng = Random(seed)
    segment, *units = (rng.choices(["ab", "cd", "ef"], k=size) for size in (7, 9, 0, 1, 12))
    segment_ids, *unit_ids = encode_words([" ".join(words) for words in (segment, *units)])
    table = match_words(segment_ids, np.ones(7, np.float32), np.zeros(0, int), unit_ids)
    for name, step in (("left_run", -1), ("right_run", 1)):
        expected = [
            [
                max((count_run(segment, u, i, j, step) for j in range(len(u))), default=0)
                for u in units
            ]
            for i in range(7)
        ]
        assert np.expm1(table[..., MATCH_NAMES.index(name)]) == approx(np.array(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<think>No.</think> **Mara** built it [2].", ["Mara", "built", "it"]),
        (
            "See [Orrin](http://a.example/Orrin) in 1,200 ways.",
            ["See", "Orrin", "in", "1,200", "ways"],
        ),
        ("桥是玛拉建的。", list("桥是玛拉建的")),
        ("", []),
    ],
)
def test_word_spans_point_into_logged_response(response, expected):
    claim = find_claim_words(Record(question="Who?", response=response))
    assert [response[start:end] for start, end in claim.spans] == expected


def test_selected_option_supplies_words_and_counts_as_short_answer():
    claim = find_claim_words(Record(question="Who?", choices=["Lee", "Mara Voss"], response="B"))
    assert (claim.text, claim.spans, claim.asserted_count) == ("Mara Voss", [(0, 1), (0, 1)], 0)


def test_explanation_after_selected_option_keeps_its_words():
    response = "The answer is B. She built the bridge in the year 1900."
    claim = find_claim_words(Record(question="Who?", choices=["Lee", "Voss"], response=response))
    assert (claim.text, claim.statement_indices) == (f"Voss {response[17:]}", [0] + [1] * 8)
