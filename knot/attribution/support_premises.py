"""Select the sentences of the units that the entailment model reads for one claim."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import regex

from knot.attribution.quotes import StemWeights, _index_sentences, find_quote, sum_weights
from knot.features.support import Premise
from knot.text.tokenization import locate_words

_UNIT_COUNT = 4
# Sentences that add a word of the claim fill a premise up to the maximum, and others to the target.
_TARGET_WORDS, _MAX_WORDS = 30, 100
# A further sentence must add this fraction of the claim's weight.
_MIN_GAIN = 0.05
# If no sentence has this fraction, the source may be a paraphrase that shares no word.
_MIN_OVERLAP = 0.3
_NEIGHBOR_PRIORITY = 0.1
_TITLE = regex.compile(r"\s*+([^\n.!?:]{3,80}+)(?:\n|: )")
_ANAPHOR = regex.compile(r"(?i)\W*+(?:he|she|it|they|his|her|its|their|this|these|that|such)\b")


class _Sentence(NamedTuple):
    """A sentence of the unit at `rank` among the candidates. They sort in reading order."""

    position: int
    rank: int
    start: int
    end: int
    word_count: int
    stems: frozenset[str]
    has_anaphor: bool


def _iter_sentences(texts: Sequence[str], weights: StemWeights) -> Iterator[_Sentence]:
    quotes = ((rank, quote) for rank, text in enumerate(texts) for quote in _index_sentences(text))
    for index, (rank, (start, end, stems)) in enumerate(quotes):
        text = texts[rank][start:end]
        word_count, has_anaphor = len(locate_words(text)), bool(_ANAPHOR.match(text))
        yield _Sentence(
            index, rank, start, end, word_count, stems.intersection(weights), has_anaphor
        )


def _select_sentences(
    sentences: Sequence[_Sentence], selected: list[_Sentence], weights: StemWeights
) -> None:
    """Add to `selected` those of `sentences` that supply the rest of `weights`."""
    min_gain = _MIN_GAIN * sum(weights.values())
    while True:
        capacity = _MAX_WORDS - sum(sentence.word_count for sentence in selected)
        stems = frozenset().union(*(sentence.stems for sentence in selected))
        gains = {
            sentence: gain + sum_weights(weights, sentence.stems) / 4
            for sentence in sentences
            if sentence.word_count <= capacity
            and (gain := sum_weights(weights, sentence.stems - stems)) > min_gain
        }
        if not gains:
            return
        selected.append(max(gains, key=gains.__getitem__))


def _fill_premise(
    sentences: Sequence[_Sentence], selected: list[_Sentence], weights: StemWeights
) -> None:
    """Add the antecedents of pronouns, and then the sentences that may hold a paraphrase."""
    total = sum(weights.values()) or 1
    is_paraphrase = all(sum_weights(weights, s.stems) < _MIN_OVERLAP * total for s in selected)
    preceding = {s.position - 1 for s in selected if s.start}
    neighbors = preceding | {
        s.position for s in sentences if s.start and sentences[s.position - 1] in selected
    }
    antecedents = {s.position - 1 for s in selected if s.start and s.has_anaphor}
    priorities = {
        s: (s.position in antecedents) + overlap + _NEIGHBOR_PRIORITY * (s.position in neighbors)
        for s in sentences
        for overlap in [sum_weights(weights, s.stems) / total]
        if s not in selected and (is_paraphrase or overlap > _MIN_GAIN or s.position in neighbors)
    }
    word_count = sum(sentence.word_count for sentence in selected)
    for sentence in sorted(priorities, key=priorities.__getitem__, reverse=True):
        limit = _MAX_WORDS if is_paraphrase or sentence.position in antecedents else _TARGET_WORDS
        if word_count + sentence.word_count <= limit:
            selected.append(sentence)
            word_count += sentence.word_count


def _join_sentences(sentences: Sequence[_Sentence], texts: Sequence[str]) -> str:
    parts = []
    for rank, group in groupby(sorted(sentences), lambda sentence: sentence.rank):
        members, title = list(group), _TITLE.match(texts[rank])
        if title and title.end(1) <= members[0].start:
            parts.append(f"{title[1]}:")
        parts += [texts[rank][sentence.start : sentence.end] for sentence in members]
    return " ".join(" ".join(parts).split())


def select_premise(texts: Sequence[str], weights: StemWeights) -> Premise:
    """Return the quote of the best unit, with the sentences that complete it.

    Args:
        texts: the texts of the units, by descending score for the claim.
        weights: the weight of each stem of the claim and of its context.
    """
    texts = texts[:_UNIT_COUNT]
    sentences = list(_iter_sentences(texts, weights))
    if not sentences:
        return Premise("", "")
    quote = find_quote(texts[0], weights)
    quoted = [s for s in sentences if not s.rank and quote.start <= s.start < quote.end]
    best = max(quoted, key=lambda sentence: sum_weights(weights, sentence.stems), default=None)
    selected = [best] if best else []
    _select_sentences(quoted, selected, weights)
    _select_sentences(sentences, selected, weights)
    _fill_premise(sentences, selected, weights)
    closest = max(selected, key=lambda s: sum_weights(weights, s.stems), default=None)
    closest_text = texts[closest.rank][closest.start : closest.end] if closest else ""
    return Premise(_join_sentences(selected, texts), closest_text)
