"""Lexical features of each unit (B.2), from the question and the units alone."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knot.records import Floats, Mask
from knot.text.bm25 import compute_bm25
from knot.text.tokenization import extract_keywords, tokenize_words

# The order of the columns is part of the model format.
NAMES = (
    "length",
    "position",
    "set_size",
    "question_length",
    "question_covered",
    "unit_covered",
    "bigrams_covered",
    "sole_cover",
    "bm25",
    "bm25_share",
    "bm25_rank",
    "max_redundancy",
    "mean_redundancy",
)


def build_feature_table(
    columns: Mapping[str, ArrayLike], names: Sequence[str], row_count: int
) -> Floats:
    """Return `columns` as [row_count, names], in the order of `names`. Scalars are broadcast."""
    arrays = [np.broadcast_to(columns[name], row_count) for name in names]
    return np.column_stack(arrays).astype(np.float64)


def build_incidence_matrix(rows: Sequence[Iterable[str]], vocabulary: Sequence[str]) -> Mask:
    """Return [rows, vocabulary], True where a row of tokens contains the token."""
    columns = {token: index for index, token in enumerate(vocabulary)}
    matrix = np.zeros((len(rows), len(vocabulary)), dtype=bool)
    for matrix_row, tokens in zip(matrix, rows, strict=True):
        matrix_row[[columns[token] for token in tokens if token in columns]] = True
    return matrix


def build_keyword_matrix(texts: Sequence[str], question: str) -> tuple[NDArray[np.float32], Mask]:
    """Return which keywords each of `texts` has, [units, keywords], and which `question` has."""
    rows = [extract_keywords(text) for text in [*texts, question]]
    matrix = build_incidence_matrix(rows, sorted(set().union(*rows)))
    return matrix[:-1].astype(np.float32), matrix[-1]


def compute_bigram_coverage(query: str, texts: Sequence[str]) -> list[float]:
    """Return the share of the distinct token bigrams of `query` that each of `texts` has."""
    bigrams = set(pairwise(tokenize_words(query)))
    return [
        len(bigrams.intersection(pairwise(tokenize_words(text)))) / max(1, len(bigrams))
        for text in texts
    ]


def compute_reciprocal_ranks(values: Floats) -> Floats:
    """Return 1 / rank for each of `values`; equal values share the best rank."""
    reciprocals: Floats = 1 / (1 + (values > values[:, None]).sum(1))
    return reciprocals


def compute_lexical_features(question: str, texts: Sequence[str]) -> Floats:
    """Return [units, len(NAMES)] for the units `texts`. Identical units get identical rows."""
    unit_count = len(texts)
    if unit_count == 0:
        return np.zeros((0, len(NAMES)))
    keywords, in_question = build_keyword_matrix(texts, question)
    keyword_counts = keywords.sum(1)
    matches = keywords[:, in_question]
    shared_counts = keywords @ keywords.T
    union_counts = keyword_counts[:, None] + keyword_counts - shared_counts
    jaccard = shared_counts / np.maximum(1, union_counts)
    np.fill_diagonal(jaccard, 0)
    bm25 = np.array(compute_bm25(question, texts))
    other_count = max(1, unit_count - 1)
    columns = {
        "length": np.log1p([len(tokenize_words(text)) for text in texts]),
        "position": np.array([texts.index(text) for text in texts]) / other_count,
        "set_size": np.log(unit_count),
        "question_length": np.log1p(len(tokenize_words(question))),
        "question_covered": matches.sum(1) / (in_question.sum() or 1),
        "unit_covered": matches.sum(1) / np.maximum(1, keyword_counts),
        "bigrams_covered": compute_bigram_coverage(question, texts),
        "sole_cover": matches[:, matches.sum(0) == 1].sum(1) / (in_question.sum() or 1),
        "bm25": bm25 / (bm25.max() or 1),
        "bm25_share": bm25 / (bm25.sum() or 1),
        "bm25_rank": compute_reciprocal_ranks(bm25),
        "max_redundancy": jaccard.max(1),
        "mean_redundancy": jaccard.sum(1) / other_count,
    }
    return build_feature_table(columns, NAMES, unit_count)
