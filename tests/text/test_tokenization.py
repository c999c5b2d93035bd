import math

import pytest

from knot.text.bm25 import compute_bm25
from knot.text.sentences import split_sentences
from knot.text.tokenization import contains_phrase, normalize_text, split_into_chunks


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1,000", "1000"),
        ("2.50", "2.5"),
        (".5", "0.5"),
        ("Café", "cafe"),
        ("U.S. Navy", "US navy"),
        ("ten", "10"),
        ("4th", "4"),
        ("can't", "can not"),
        ("\u0661\u0669\u0666\u0661", "1961"),
        ("1990-1995", "1990 \u2013 1995"),
    ],
)
def test_normalize_text_equates_variant_forms(first, second):
    assert normalize_text(first) == normalize_text(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.5", "15"),
        ("-5", "5"),
        ("100", "1"),
        ("C++", "C"),
        ("😀", "😢"),
        ("ข้าว", "ขาว"),
        ("+", "*"),
    ],
)
def test_normalize_text_distinguishes_different_texts(first, second):
    assert normalize_text(first) != normalize_text(second)


def test_contains_phrase_matches_complete_words_in_any_script():
    assert contains_phrase("It was the Beatles' year.", "The Beatles")
    assert contains_phrase("中国的首都是北京。", "北京")
    assert not contains_phrase("It cost 115 pounds.", "15")
    assert not contains_phrase("A party.", "art")
    assert not contains_phrase("Anything.", "")


def test_split_sentences_preserves_sentence_text():
    text = "He was born in 1961 . He met  Dr. Lee of the U.S. Navy. 北京很大。上海也是。"
    assert split_sentences(text) == [
        "He was born in 1961 .",
        "He met  Dr. Lee of the U.S. Navy.",
        "北京很大。",
        "上海也是。",
    ]


@pytest.mark.parametrize(
    "parts",
    [
        ["กรุงเทพเป็นเมืองหลวงของประเทศไทย", "เชียงใหม่อยู่ทางเหนือ ปี 1961"],
        ["ولد في عام 1961.", "أين عاش؟", "عاش في القاهرة."],
        ["Great 😀.", "It is 1.5 times 1,000!"],
    ],
    ids=["Thai", "Arabic", "emoji"],
)
def test_split_sentences_handles_other_scripts(parts):
    assert split_sentences(" ".join(parts)) == parts


def test_split_into_chunks_returns_even_chunks():
    assert split_into_chunks("a b c d e f g", 5) == ["a b c d", "e f g"]
    assert split_into_chunks("北京是首都", 3) == ["北京是", "首都"]


def test_compute_bm25_matches_formula():
    # One of two passages contains "fox", twice in three words; the mean length is two.
    expected = math.log(2) * 2 * 2.5 / (2 + 1.5 * (0.25 + 0.75 * 1.5))
    assert compute_bm25("the fox", ["fox red fox", "hen"]) == pytest.approx([expected, 0])
