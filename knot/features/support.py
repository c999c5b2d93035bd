"""Features that compare one claim with the units, and with the premise that was quoted for it."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from knot.features.support_conflicts import (
    find_missing_names,
    find_missing_values,
    find_negated_stems,
    find_other_names,
    find_other_polarity,
    find_other_values,
)
from knot.features.word_matching import get_stem
from knot.text.tokenization import FUNCTION_WORDS, tokenize_words


class Hypothesis(NamedTuple):
    """What a statement asserts.

    Attributes:
        text: the assertion, without markup and connectives.
        context: the question, lead-in or earlier statement that it continues.
        is_phrase: whether `text` is no sentence, but an answer to `context` or an item under it.
        is_excerpt: whether `text` is a part of the sentence `context`.
    """

    text: str
    context: str
    is_phrase: bool = False
    is_excerpt: bool = False


class Premise(NamedTuple):
    """The quotes that the entailment model reads, and the one sentence closest to the claim."""

    text: str
    closest_sentence: str


def extract_content_stems(text: str) -> list[str]:
    """Return the stems of the words of `text` that are not function words."""
    return [get_stem(word) for word in tokenize_words(text) if word not in FUNCTION_WORDS]


class UnitVocabulary:
    """The words and stems of the units `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word for text in self.texts for word in tokenize_words(text))

    @cached_property
    def stems(self) -> frozenset[str]:
        return frozenset(map(get_stem, self.words))


def compute_missing_share[Item](items: Iterable[Item], known: Collection[Item]) -> float:
    """Return the share of the distinct `items` that are not in `known`; 0 if there are none."""
    distinct = set(items)
    return sum(item not in known for item in distinct) / max(1, len(distinct))


def compute_word_features(
    hypothesis: Hypothesis, premise: Premise, units: UnitVocabulary
) -> dict[str, float]:
    """Return the shares of the words of `hypothesis` that the units and `premise` lack."""
    words = tokenize_words(hypothesis.text)
    stems = extract_content_stems(hypothesis.text) or list(map(get_stem, words))
    premise_stems, closest_stems = (set(map(get_stem, tokenize_words(text))) for text in premise)
    context_stems = set(extract_content_stems(hypothesis.context)).difference(stems)
    return {
        "novel_words": compute_missing_share(words, units.words),
        "novel_stems": compute_missing_share(stems, units.stems),
        "unquoted_stems": compute_missing_share(stems, premise_stems),
        "distant_stems": compute_missing_share(stems, closest_stems),
        "distant_context": compute_missing_share(context_stems, closest_stems),
    }


def find_conflicts(
    hypothesis: Hypothesis, premise: Premise, units: UnitVocabulary, question: str, language: str
) -> dict[str, list[str]]:
    """Return, for each feature of a changed detail, the parts of `hypothesis` that have it."""
    text, closest = hypothesis.text, premise.closest_sentence
    unquoted_values = find_missing_values(text, [premise.text], language)
    unquoted_names = find_missing_names(text, [premise.text, hypothesis.context], language)
    is_checked = not hypothesis.is_excerpt  # A negation may lie outside an excerpt.
    return {
        "novel_value": unquoted_values and find_missing_values(text, units.texts, language),
        "unquoted_value": unquoted_values,
        "other_value": find_other_values(text, closest, language),
        "novel_name": unquoted_names
        and find_missing_names(text, [*units.texts, question], language),
        "unquoted_name": unquoted_names,
        "other_name": find_other_names(text, closest, language),
        "negated_word": find_negated_stems(text, premise.text, language) if is_checked else [],
        "other_polarity": find_other_polarity(text, closest, language) if is_checked else [],
    }
