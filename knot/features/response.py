"""Lexical features that compare each unit with the QA model's response."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from knot.features.lexical import (
    build_feature_table,
    build_incidence_matrix,
    compute_bigram_coverage,
)
from knot.records import Floats, Mask, Record
from knot.text.options import parse_option
from knot.text.response_parser import parse_response
from knot.text.tokenization import contains_phrase, extract_keywords, tokenize_words

# The order of the columns is part of the model format.
NAMES = (
    "has_response",
    "response_length",
    "response_question_overlap",
    "response_polar",
    "response_refuses",
    "has_choices",
    "option_index",
    "match_count",
    "contains_response",
    "contains_verbatim",
    "novel_mentions",
    "response_covered",
    "novel_covered",
    "novel_covered_gap",
    "novel_sole_cover",
    "response_bigrams",
    "question_nearby",
    "question_proximity",
    "contains_other_option",
)
# Features see this text for every refusal, so that its wording has no effect.
CANONICAL_REFUSAL = "unanswerable"
_MAX_NEARBY_DISTANCE = 6
_POLAR_TOKENS = frozenset(["yes", "no", "true", "false"])
_OPTION_TOKENS = frozenset(["answer", "option", "choice", "correct", "final", "best", "not"])


@lru_cache(maxsize=4096)
def _parse_claim(response: str, choices: tuple[str, ...]) -> str:
    # An option such as "Cannot be determined" is an answer, although it reads as a refusal.
    if choices and (index := parse_option(response, choices)) is not None:
        return choices[index]
    parsed = parse_response(response)
    return CANONICAL_REFUSAL if parsed.kind == "refusal" else parsed.asserted_text


def extract_claim(record: Record) -> str:
    """Return the text that features use in place of `record.response`.

    It is the text of the selected option, `CANONICAL_REFUSAL`, or what the response asserts,
    without reasoning, lead-ins, markup and citations. It is empty if there is no answer.
    """
    return _parse_claim(record.response or "", tuple(record.choices or ()))


def has_refusal(record: Record) -> bool:
    """Return whether `record.response` declines to answer."""
    claim = extract_claim(record)
    return claim == CANONICAL_REFUSAL and claim not in (record.choices or ())


def find_units_with_response(record: Record) -> Mask:
    """Return [units], True where a unit of `record` contains the whole claim."""
    claim = extract_claim(record)
    return np.array([contains_phrase(text, claim) for text in record.texts], dtype=bool)


def get_novel_tokens(record: Record) -> set[str]:
    """Return the claim's keywords that the question lacks, or all of them if there are none."""
    claim = extract_claim(record)
    tokens = set(extract_keywords(claim) or tokenize_words(claim))
    return tokens.difference(tokenize_words(record.question)) or tokens


def _build_token_matrix(record: Record, tokens: set[str]) -> Mask:
    return build_incidence_matrix([tokenize_words(text) for text in record.texts], sorted(tokens))


def build_novel_token_matrix(record: Record) -> Mask:
    """Return [units, novel tokens], True where a unit of `record` contains the token."""
    return _build_token_matrix(record, get_novel_tokens(record))


def compute_novel_token_coverage(record: Record) -> Floats:
    """Return [units]: the share of the novel tokens that each unit of `record` contains."""
    matrix = build_novel_token_matrix(record)
    shares: Floats = matrix.sum(1) / max(1, matrix.shape[1])
    return shares


def _get_exempt_tokens(record: Record) -> set[str]:
    """Return the tokens that select or reject options, or a leading yes or no."""
    claim = extract_claim(record)
    if record.choices and claim in record.choices:
        return {*_OPTION_TOKENS, *tokenize_words(record.formatted_question)}
    return set(_POLAR_TOKENS.intersection(tokenize_words(claim)[:1]))


def build_support_matrix(record: Record) -> Mask:
    """Return [units, tokens], True where a unit contains a response token that needs support.

    An option, a yes or a no needs none. If the response adds nothing else to the question, the
    result is a single column of True.
    """
    if not (exempt_tokens := _get_exempt_tokens(record)):
        return build_novel_token_matrix(record)
    tokens = set(extract_keywords(parse_response(record.response or "").asserted_text))
    if tokens := tokens.difference(exempt_tokens, tokenize_words(record.question)):
        return _build_token_matrix(record, tokens)
    return np.ones((len(record.texts), 1), dtype=bool)


def _compute_proximity(
    tokens: Sequence[str], novel_tokens: set[str], weights: Mapping[str, float]
) -> tuple[float, float]:
    """Return the `weights` of question tokens near a novel token, and decayed by the distance."""
    positions = [index for index, token in enumerate(tokens) if token in novel_tokens]
    distances: dict[str, int] = {}
    for index, token in enumerate(tokens):
        if positions and token in weights:
            following = bisect_left(positions, index)
            neighbors = positions[max(0, following - 1) : following + 1]
            distance = min(abs(index - position) for position in neighbors)
            distances[token] = min(distance, distances.get(token, distance))
    return (
        sum(weights[t] for t, distance in distances.items() if distance <= _MAX_NEARBY_DISTANCE),
        sum(weights[t] / math.sqrt(max(1, distance)) for t, distance in distances.items()),
    )


def _compute_question_weights(question: str, units: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return a weight for each keyword of `question`, lower if many `units` have it; sum 1."""
    frequencies = Counter(token for tokens in units for token in set(tokens))
    weights = {token: (1 + frequencies[token]) ** -0.5 for token in extract_keywords(question)}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def compute_response_features(record: Record) -> Floats:
    """Return [units, len(NAMES)], all zero if `record` has no claim."""
    texts, claim = record.texts, extract_claim(record)
    if not claim or not texts:
        return np.zeros((len(texts), len(NAMES)))
    units = [tokenize_words(text) for text in texts]
    claim_tokens, novel_tokens = tokenize_words(claim), get_novel_tokens(record)
    distinct_tokens = set(claim_tokens)
    distinct_count, novel_count = max(1, len(distinct_tokens)), max(1, len(novel_tokens))
    weights = _compute_question_weights(record.question, units)
    nearby, proximity = np.array([_compute_proximity(u, novel_tokens, weights) for u in units]).T
    novel_matrix, has_claim = build_novel_token_matrix(record), find_units_with_response(record)
    coverage = novel_matrix.sum(1) / novel_count
    choices = record.choices or []
    other_options = [choice for choice in choices if choice != claim]
    question_overlap = len(distinct_tokens.intersection(tokenize_words(record.question)))
    columns = {
        "has_response": 1,
        "response_length": math.log1p(len(claim_tokens)),
        "response_question_overlap": question_overlap / distinct_count,
        "response_polar": not _POLAR_TOKENS.isdisjoint(claim_tokens[:1]),
        "response_refuses": has_refusal(record),
        "has_choices": bool(choices),
        "option_index": choices.index(claim) if claim in choices else 0,
        "match_count": math.log1p(has_claim.sum()),
        "contains_response": has_claim,
        "contains_verbatim": has_claim & [claim in text for text in texts],
        "novel_mentions": np.log1p(
            [sum(t in novel_tokens for t in u) / novel_count for u in units]
        ),
        "response_covered": [len(distinct_tokens.intersection(u)) / distinct_count for u in units],
        "novel_covered": coverage,
        "novel_covered_gap": coverage - coverage.max(),
        "novel_sole_cover": novel_matrix[:, novel_matrix.sum(0) == 1].sum(1) / novel_count,
        "response_bigrams": compute_bigram_coverage(claim, texts),
        "question_nearby": nearby,
        "question_proximity": proximity,
        "contains_other_option": [
            any(contains_phrase(text, option) for option in other_options) for text in texts
        ],
    }
    return build_feature_table(columns, NAMES, len(texts))
