"""Find the numbers, names and negations of a claim that differ from those of its sources."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise

import regex

from knot.features.word_matching import get_stem
from knot.labeling.answer_matching.language import has_negation
from knot.labeling.answer_matching.names import find_acronym_expansions, find_names
from knot.labeling.answer_matching.normalization import (
    Value,
    ValueIndex,
    get_values,
    segment_values,
)
from knot.labeling.answer_matching.quantities import Quantity
from knot.text.tokenization import FUNCTION_WORDS, tokenize_words

_APPROXIMATION = regex.compile(
    r"(?i)\b(?:about|around|roughly|approximately|approx|nearly|almost|some|over|under|close to"
    r"|(?:more|less|fewer) than)\b|~"
)
# The response counts these items itself.
_COUNT_OF_ITEMS = regex.compile(r"(?i)\b(?:the|these|those|following) (?:two|three)\b(?!-)")
_MAX_ROUNDING_ERROR = Decimal("0.1")
_MIN_PREFIX_LENGTH = 4
# These languages capitalize every noun.
_CAPITALIZING_LANGUAGES = ("de",)
_LABEL = regex.compile(r"^(?:[^:.]{1,60}+: )++")
_CLAUSE_BOUNDARY = regex.compile(
    r"(?i)[.;:!?,()\u2014](?!\d)|\b(?:but|although|though|while|whereas|because|unless|if|so|which)\b"
)
_IDIOM = regex.compile(
    r"(?i)\b(?:not (?:only|just)|or not|no matter|no (?:more|less|later) than|no\.)"
)
_NEGATIVE_WORDS = (
    "without nothing nobody unable lack lacks lacking fail fails failed prohibited forbidden "
    "banned excluded except impossible unavailable ineligible avoid prevent prevents rarely "
    "hardly refused denied free only stop stopped unlikely instead rather"
)
_IMPLICIT_NEGATIONS = frozenset(_NEGATIVE_WORDS.split())
_NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "dis", "non")


@lru_cache(maxsize=1024)
def _index_values(text: str, language: str) -> ValueIndex:
    return ValueIndex(get_values(segment_values(text, language)))


def _is_rounded(value: Value, source: Value) -> bool:
    if not (isinstance(value, Quantity) and isinstance(source, Quantity)):
        return False
    error = source.magnitude - value.magnitude
    is_year = value.unit is None and 1000 < value.magnitude < 2100
    is_close = abs(error) <= _MAX_ROUNDING_ERROR * abs(source.magnitude) and not is_year
    return is_close and value.unit == source.unit and value.bound * error >= 0


def _is_stated(value: Value, text: str, language: str, *, is_approximate: bool) -> bool:
    index = _index_values(text, language)
    candidates = index.find_candidates(value)
    if index.covers(value) or (is_approximate and any(_is_rounded(value, c) for c in candidates)):
        return True
    # The parser misses values in tables, versions and ranges of dates, so their words count too.
    is_parsed = isinstance(value, Quantity) and any(
        isinstance(other, Quantity) and other.magnitude == value.magnitude for other in candidates
    )
    return not is_parsed and set(tokenize_words(value.text)) <= _get_words(text)


def find_missing_values(claim: str, texts: Sequence[str], language: str) -> list[str]:
    """Return the numbers and dates of `claim` that none of `texts` states."""
    is_approximate = bool(_APPROXIMATION.search(claim))
    return [
        value.text
        for value in _index_values(_COUNT_OF_ITEMS.sub("", claim), language).values
        if not any(_is_stated(value, t, language, is_approximate=is_approximate) for t in texts)
    ]


def find_other_values(claim: str, sentence: str, language: str) -> list[str]:
    """Return the values of `claim` that `sentence` lacks, if it has one that `claim` lacks."""
    missing = find_missing_values(claim, [sentence], language)
    return missing if missing and find_missing_values(sentence, [claim], language) else []


@lru_cache(maxsize=1024)
def _get_words(text: str) -> frozenset[str]:
    return frozenset(tokenize_words(text))


@lru_cache(maxsize=1024)
def _get_name_forms(text: str) -> frozenset[str]:
    """Return the words of `text`, their forms without a short suffix, and its names' initials."""
    words = _get_words(text)
    prefixes = (w[:-n] for w in words for n in (1, 2, 3) if len(w) - n >= _MIN_PREFIX_LENGTH)
    return words.union(prefixes, map(str.lower, find_acronym_expansions(text)))


def _has_name_word(text: str, word: str) -> bool:
    prefixes = (word[:-n] for n in (1, 2, 3) if len(word) - n >= _MIN_PREFIX_LENGTH)
    return word in _get_name_forms(text) or not _get_words(text).isdisjoint(prefixes)


def _iter_missing_names(claim: str, texts: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yield each name that has a word in none of `texts`, and whether it is certainly a name."""
    for _, _, name in find_names(claim):
        words = [word for word in name.words if len(word) > 1 and word not in FUNCTION_WORDS]
        missing = [word for word in words if not any(_has_name_word(text, word) for text in texts)]
        initials = "".join(word[0] for word in words)
        is_acronym = len(initials) > 1 and initials not in FUNCTION_WORDS
        if missing and not (is_acronym and any(initials in _get_words(text) for text in texts)):
            yield name.text, name.is_certain


def find_missing_names(claim: str, texts: Sequence[str], language: str) -> list[str]:
    """Return the names in `claim` that have a word that is in none of `texts`."""
    if language in _CAPITALIZING_LANGUAGES:
        return []
    return [name for name, certain in _iter_missing_names(_LABEL.sub("", claim), texts) if certain]


def find_other_names(claim: str, sentence: str, language: str) -> list[str]:
    """Return the names of `claim` that `sentence` lacks, if it has one that `claim` lacks."""
    if language in _CAPITALIZING_LANGUAGES:
        return []
    others = list(_iter_missing_names(sentence, [claim]))
    missing = list(_iter_missing_names(_LABEL.sub("", claim), [sentence]))
    if not any(is_certain for _, is_certain in [*others, *missing]) or not others:
        return []
    return [name for name, _ in missing]


def _find_polarities(text: str, language: str) -> dict[str, set[bool]]:
    """Return for each stem of `text` whether a negation precedes it in its clause."""
    polarities: dict[str, set[bool]] = {}
    for clause in _CLAUSE_BOUNDARY.split(_IDIOM.sub("", text)):
        is_negated = False
        for word in tokenize_words(clause):
            if has_negation(word, language) or word == "without":
                is_negated = True
            elif word not in FUNCTION_WORDS:
                polarities.setdefault(get_stem(word), set()).add(is_negated)
    return polarities


def _iter_negated_stems(text: str, language: str) -> Iterator[str]:
    """Yield the stem of the first content word after each negation."""
    words = [w for w in tokenize_words(_IDIOM.sub("", text)) if w not in FUNCTION_WORDS]
    for word, following in pairwise(words):
        if has_negation(word, language):
            yield get_stem(following)


def _has_implicit_negation(text: str, other_text: str) -> bool:
    words, other_words = _get_words(text), _get_words(other_text)
    return not _IMPLICIT_NEGATIONS.isdisjoint(words - other_words) or any(
        prefix + word in words
        for word in other_words - FUNCTION_WORDS
        for prefix in _NEGATING_PREFIXES
    )


def find_negated_stems(claim: str, premise: str, language: str) -> list[str]:
    """Return the stems that one of `claim` and `premise` negates and the other only affirms."""
    in_claim, in_premise = _find_polarities(claim, language), _find_polarities(premise, language)
    return [
        stem
        for text, polarities, other in (
            (claim, in_claim, in_premise),
            (premise, in_premise, in_claim),
        )
        for stem in _iter_negated_stems(text, language)
        if polarities.get(stem) == {True} and other.get(stem) == {False}
    ]


def find_other_polarity(claim: str, sentence: str, language: str) -> list[str]:
    """Return `[claim]` if exactly one of `claim` and `sentence` is negated."""
    texts = [_IDIOM.sub("", text) for text in (claim, sentence)]
    negated = [has_negation(text, language) for text in texts]
    if negated[0] == negated[1]:
        return []
    plain, negative = texts[::-1] if negated[0] else texts
    return [] if _has_implicit_negation(plain, negative) else [claim]
