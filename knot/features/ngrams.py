"""Language-independent source logits from character n-grams, for text an encoder cannot read."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import regex

from knot.features.language import is_latin_script
from knot.features.response import extract_claim, has_refusal
from knot.records import Floats, Record
from knot.text.bm25 import compute_bm25
from knot.text.response_parser import parse_response

_IDEOGRAPHIC = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(
    rf"[{_IDEOGRAPHIC}]\p{{M}}*|\p{{N}}+|[[\p{{L}}\p{{M}}]--[{_IDEOGRAPHIC}]]+", regex.V1
)
# Optional in writing: Arabic vowel marks, hamza and tatweel, Hebrew points, and the dot of İ.
_OPTIONAL_MARK = regex.compile(r"[\u064b-\u065f\u0670\u0640\u05b0-\u05bd\u0307]")
# A run of these letters is a whole phrase, in which short words have no boundary to pad.
_UNSEGMENTED_LETTER = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_MAX_STATEMENTS = 8

# Chosen on the dev data of docs/languages.md.
_BM25_PARAMETERS = {"k1": 0.6, "b": 0.6}
_BIGRAM_WEIGHT = 0.25  # Relative to the BM25 score of character n-grams.
_MAX_QUESTION_LOGIT = 4.7
_MAX_RESPONSE_LOGIT = 8.0
_RELEVANCE_WEIGHT = 0.15


class FallbackInputs(NamedTuple):
    """A record in a language that the encoder does not support."""

    record: Record
    relevance: Floats  # [units], the cross-encoder's logits; zeros without a cross-encoder


class SourceEstimate(NamedTuple):
    """Which unit is the source of one statement of the answer."""

    logits: Floats  # [units]
    coverage: Floats | None  # [units], the share of the statement's n-grams; None without one


def _extract_words(text: str) -> list[str]:
    """An ideograph is a word, and so is a run of Thai letters. NFKD splits Hangul into letters."""
    return _WORD.findall(_OPTIONAL_MARK.sub("", unicodedata.normalize("NFKD", text).casefold()))


@lru_cache(maxsize=1024)
def _extract_ngrams(text: str) -> tuple[str, ...]:
    return tuple(
        padded[start : start + size]
        for padded in map(" {} ".format, _extract_words(text))
        for size in ((2, 3, 4) if _UNSEGMENTED_LETTER.match(padded, 1) else (3, 4))
        for start in range(len(padded) - size + 1)
    )


def _extract_word_bigrams(text: str) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(_extract_words(text))]


def _divide_by_max(scores: Floats | Sequence[float]) -> Floats:
    return np.divide(scores, max(scores) or 1)


def _compute_question_logits(question: str, texts: Sequence[str], relevance: Floats) -> Floats:
    # A word has many n-grams and an ideograph has one, so bigrams matter mostly for ideographs.
    ngrams, bigrams = (
        np.array(compute_bm25(question, texts, **_BM25_PARAMETERS, extract_terms=extract_terms))
        for extract_terms in (_extract_ngrams, _extract_word_bigrams)
    )
    logits = _MAX_QUESTION_LOGIT * _divide_by_max(ngrams + _BIGRAM_WEIGHT * bigrams)
    if is_latin_script(question):  # An English model still matches names and cognates there.
        logits += _RELEVANCE_WEIGHT * relevance
    return logits


def _match_statement(statement: str, question: str, texts: Sequence[str]) -> SourceEstimate:
    """Score `texts` by the n-grams that `statement` adds to `question`."""

    def extract_terms(text: str) -> set[str]:
        return {*_extract_ngrams(text), *_extract_word_bigrams(text)}

    terms = extract_terms(statement)
    terms = terms - extract_terms(question) or terms
    matches = [terms.intersection(extract_terms(text)) for text in texts]
    coverage = np.array([len(matched) for matched in matches]) / max(1, len(terms))
    frequencies = Counter(term for matched in matches for term in matched)
    weights = {term: math.log((len(texts) + 1) / count) for term, count in frequencies.items()}
    scores = [math.fsum(weights[term] for term in matched) for matched in matches]
    # The best match counts for less if it covers little of the statement.
    logits = _MAX_RESPONSE_LOGIT * math.sqrt(coverage.max()) * _divide_by_max(scores)
    return SourceEstimate(logits, coverage)


def _split_claim(record: Record) -> list[str]:
    """Return the statements of the response, joined into at most `_MAX_STATEMENTS` texts."""
    claim, parsed = extract_claim(record), parse_response(record.response or "")
    if not claim or has_refusal(record):
        return []
    if claim != parsed.asserted_text:  # The response selects an option.
        return [claim]
    texts = [statement.plain_text for statement in parsed.statements if not statement.is_refusal]
    size = math.ceil(len(texts) / _MAX_STATEMENTS)
    return [" ".join(group) for group in batched(texts, size, strict=False)]


def estimate_sources(inputs: FallbackInputs) -> list[SourceEstimate]:
    """Return an estimate for each statement of the response, or one from the question alone."""
    question, texts = inputs.record.formatted_question, inputs.record.texts
    logits = _compute_question_logits(question, texts, inputs.relevance)
    matches = [
        _match_statement(statement, inputs.record.question, texts)
        for statement in _split_claim(inputs.record)
    ]
    estimates = [match._replace(logits=logits + match.logits) for match in matches]
    return estimates or [SourceEstimate(logits, None)]
