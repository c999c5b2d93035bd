"""BM25 scores of passages for a query."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from knot.text.tokenization import extract_keywords


def compute_bm25(
    query: str,
    passages: Sequence[str],
    k1: float = 1.5,
    b: float = 0.75,
    *,
    extract_terms: Callable[[str], Iterable[str]] = extract_keywords,
) -> list[float]:
    """Return the BM25 score of each passage.

    Args:
        query: the text to match; a repeated term counts once.
        passages: the texts to score, which are also the collection for document frequencies.
        k1: the term frequency saturation.
        b: the strength of length normalization, in [0, 1].
        extract_terms: splits a text into terms.
    """
    query_terms = set(extract_terms(query))
    lengths, postings = [], defaultdict(list)
    for index, passage in enumerate(passages):
        counts = Counter(extract_terms(passage))
        lengths.append(counts.total())
        for term in query_terms.intersection(counts):
            postings[term].append((index, counts[term]))
    mean_length = sum(lengths) / max(1, len(lengths))
    scores = [0.0] * len(passages)
    for _, matches in sorted(postings.items()):
        idf = math.log(1 + (len(passages) - len(matches) + 0.5) / (len(matches) + 0.5))
        for index, count in matches:
            saturation = k1 * (1 - b + b * lengths[index] / mean_length)
            scores[index] += idf * count * (k1 + 1) / (count + saturation)
    return scores


def argsort_descending(scores: Sequence[float]) -> list[int]:
    """Return the indices of `scores` in descending order; the sort is stable."""
    return sorted(range(len(scores)), key=lambda i: -scores[i])
