"""Lexical features of each (response word, unit) pair, for token coverage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knot.text.tokenization import locate_words

Floats32 = NDArray[np.float32]
Integers = NDArray[np.int_]

# The order of the columns is part of the model format.
MATCH_NAMES = (
    *("exact_match", "stem_match", "match_count", "left_run", "right_run", "total_run"),
    *("previous_run", "next_run", "near_overlap", "wide_overlap", "question_nearby"),
    *("best_near_overlap", "best_wide_overlap"),
)
_STEM_LENGTH = 5
# Radii in words. The units are separated by enough padding that no window spans two.
_NEAR_RADIUS = 5
_WIDE_RADIUS = 16


def get_stem(key: str) -> str:
    """Return a prefix that inflected forms share. Numbers stay whole."""
    return key if key[-1:].isdigit() else key.removesuffix("s")[:_STEM_LENGTH] or key


class WordIds(NamedTuple):
    """The words of a text as integers, which are equal for equal words and for equal stems."""

    words: Integers
    stems: Integers


def encode_words(texts: Sequence[str]) -> list[WordIds]:
    """Return the ids of the words of each of `texts`, from one vocabulary."""
    words: dict[str, int] = {}
    rows = [[words.setdefault(w.key, len(words)) for w in locate_words(text)] for text in texts]
    stems = np.unique([get_stem(key) for key in words], return_inverse=True)[1]
    return [WordIds(ids, stems[ids]) for row in rows for ids in [np.array(row, dtype=int)]]


def _count_runs(matches: NDArray[np.bool_]) -> Floats32:
    """Return the length of the diagonal run of True that ends at each entry of `matches`."""
    runs = matches.astype(np.float32)
    for row in range(1, len(runs)):
        runs[row, 1:] *= 1 + runs[row - 1, :-1]
    return runs


def _compute_overlap(matches: NDArray[np.bool_], weights: Floats32, radius: int) -> Floats32:
    """Return [rows of `weights`, positions]: the share of weight matched within `radius`."""
    counts = np.pad(matches, ((0, 0), (radius + 1, radius))).cumsum(1, dtype=np.int32)
    is_nearby = counts[:, 2 * radius + 1 :] > counts[:, : matches.shape[1]]
    shares: Floats32 = weights / (weights.sum(1, keepdims=True) + 1) @ is_nearby.astype(np.float32)
    return shares


def match_words(
    segment: WordIds, weights: Floats32, question_stems: Integers, units: Sequence[WordIds]
) -> Floats32:
    """Return [words, units, len(MATCH_NAMES)]. Each value is the best over a unit's positions.

    Args:
        segment: consecutive words of one statement.
        weights: [words], how informative each of them is.
        question_stems: the stems of the question's keywords.
        units: the candidate units.
    """
    padding = np.full(_WIDE_RADIUS, -1)
    words, stems = (
        np.concatenate([part for ids in field for part in (ids, padding)])
        for field in zip(*units, strict=True)
    )
    starts = np.cumsum([0, *(len(unit.words) + _WIDE_RADIUS for unit in units[:-1])])
    matches = segment.stems[:, None] == stems
    left, right = _count_runs(matches), _count_runs(matches[::-1, ::-1])[::-1, ::-1]
    distances = np.abs(np.subtract.outer(*[np.arange(len(weights))] * 2))
    others = weights * (distances > 0)
    near = _compute_overlap(matches, others * (distances <= _NEAR_RADIUS), _NEAR_RADIUS + 2)
    wide = _compute_overlap(matches, others, _WIDE_RADIUS)
    question_weights = np.ones((1, len(question_stems)), dtype=np.float32)
    question = _compute_overlap(question_stems[:, None] == stems, question_weights, _WIDE_RADIUS)

    def pool_max(values: NDArray[np.bool_ | np.float32]) -> Floats32:
        return np.maximum.reduceat(values, starts, axis=1).astype(np.float32)

    left_runs, right_runs = np.log1p(pool_max(left)), np.log1p(pool_max(right))
    columns = {
        "exact_match": pool_max(segment.words[:, None] == words),
        "stem_match": pool_max(matches),
        "match_count": np.log1p(np.add.reduceat(matches, starts, axis=1, dtype=np.float32)),
        "left_run": left_runs,
        "right_run": right_runs,
        "total_run": np.log1p(pool_max(left + right - matches)),
        "previous_run": np.pad(left_runs[:-1], ((1, 0), (0, 0))),
        "next_run": np.pad(right_runs[1:], ((0, 1), (0, 0))),
        "near_overlap": pool_max(near * matches),
        "wide_overlap": pool_max(wide * matches),
        "question_nearby": pool_max(question * matches),
        "best_near_overlap": pool_max(near),
        "best_wide_overlap": pool_max(wide),
    }
    return np.stack([columns[name] for name in MATCH_NAMES], -1)
