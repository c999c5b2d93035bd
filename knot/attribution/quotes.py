"""Find the part of a unit that has the words of a statement."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

from knot.features.word_matching import get_stem
from knot.text.sentences import Span, find_sentence_spans
from knot.text.tokenization import locate_words

_MAX_SENTENCE_WORDS = 60
_MAX_QUOTE_SENTENCES = 4
# A further sentence must add this fraction of the statement's weight to the quote.
_SENTENCE_COST = 0.06

type StemWeights = Mapping[str, float]


class Quote(NamedTuple):
    """Character offsets in a unit, and the stems of the statement that occur between them."""

    start: int
    end: int
    stems: frozenset[str]


def _split_long_sentence(text: str, span: Span) -> Iterator[Quote]:
    start, end = span
    parts = list(batched(locate_words(text[start:end]), _MAX_SENTENCE_WORDS, strict=False))
    for index, words in enumerate(parts):
        yield Quote(
            start + words[0].start if index else start,
            start + words[-1].end if index < len(parts) - 1 else end,
            frozenset(get_stem(word.key) for word in words),
        )


@lru_cache(maxsize=1024)
def _index_sentences(text: str) -> list[Quote]:
    return [*_split_long_sentence(text, span) for span in find_sentence_spans(text)]


def sum_weights(weights: StemWeights, stems: frozenset[str]) -> float:
    """Return the sum of the `weights` of `stems`, in an order that does not depend on hashing."""
    return sum(weight for stem, weight in weights.items() if stem in stems)


def find_quote(text: str, weights: StemWeights) -> Quote:
    """Return the consecutive sentences of `text` with the most of `weights`, and few of them."""
    sentences = [q._replace(stems=q.stems.intersection(weights)) for q in _index_sentences(text)]
    cost = _SENTENCE_COST * sum(weights.values())
    best, best_value = sentences[0] if sentences else Quote(0, len(text), frozenset()), 0.0
    for index, first in enumerate(sentences):
        stems: frozenset[str] = frozenset()
        window = sentences[index : index + _MAX_QUOTE_SENTENCES] if first.stems else []
        for extra_count, last in enumerate(window):
            stems |= last.stems
            if (value := sum_weights(weights, stems) - cost * extra_count) > best_value:
                best, best_value = Quote(first.start, last.end, stems), value
    return best
