"""A claim: one normalized statement or list item, with the word sets that the rules compare."""

from dataclasses import dataclass
from functools import cached_property

import regex

from knot.labeling.answer_matching.language import ENGLISH, has_negation
from knot.labeling.answer_matching.names import Name, find_names
from knot.text.tokenization import NEGATIONS, STOPWORDS, tokenize_words

AUXILIARY = "is|are|was|were|am|do|does|did|has|have|had|can|could|may|must|should|will|would"

_MAX_FRAGMENT_WORDS = 4
_MAX_ITEM_WORDS = 3
_FOREIGN_STEM_LENGTH = 5
_ARTICLES = frozenset(["a", "an", "the"])
_FUNCTION_WORDS = STOPWORDS | NEGATIONS | frozenset(AUXILIARY.split("|")) | {"your", "my"}
_SUFFIX = regex.compile(r"(?<=\p{L}{3})(?:ing|ed|ies|es|e|s|ly|y)$")
# An auxiliary, a subject pronoun, or a verb between a name and its object.
_CLAUSE_MARKER = regex.compile(
    rf"(?i:\b(?:{AUXILIARY}|it|he|she|they|you|we|cannot)\b|n't\b)"
    r"|(?<=\w )(?:\p{Ll}{2,20}ed \w|(?!(?:and|for|from|with)\b)\p{Ll}{3,20} the\b)"
)
_CLAUSE_END = regex.compile(
    r"[,;:(] ?|[\uff0c\uff1b]| (?=(?:but|although|though|while|whereas|and not)\b)"
)
_ITEM_SEPARATOR = regex.compile(
    r"[,;] (?:and )?| (?:and|und|et|y|и|as well as) |[、\uff0c\uff1b]|(?:^| )\d\d?[.)] "
)
# Tokenization drops the case that tells "vitamin A" from an article; it keeps a trailing "#".
_LETTER_NAME = regex.compile(r"(?<=\w )A\b|\bA(?= (?:positive|negative)\b)|(?<=\p{Lu}\w{1,20} )I$")
# Quantities have lost their trailing zeros, so "3.10" is a version, which is not "3.1".
_VERSION_DOT = regex.compile(r"(?<=\d)\.(?=\d{1,9}0\b)")


def _tokenize_claim(text: str) -> tuple[str, ...]:
    text = _VERSION_DOT.sub(" ", text)
    tokens = tokenize_words(_LETTER_NAME.sub(r"\g<0>#", text))
    return tuple(token for token in tokens if token not in _ARTICLES) or tokens


def _compute_stem(token: str, language: str) -> str:
    if language == ENGLISH:
        return _SUFFIX.sub("", token)
    return token[:_FOREIGN_STEM_LENGTH] if token.isalpha() else token


def extract_stems(text: str, language: str) -> list[str]:
    """Return the stems of the content words of `text`, which is written in `language`."""
    return [
        _compute_stem(token, language)
        for token in _tokenize_claim(text)
        if token not in _FUNCTION_WORDS
        and (language == ENGLISH or not has_negation(token, language))
    ]


@dataclass(frozen=True)
class Claim:
    """A normalized statement, or one item of a list."""

    text: str
    language: str

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        """The words without articles; the text itself if it has only symbols."""
        return _tokenize_claim(self.text) or (self.text,)

    @cached_property
    def stems(self) -> frozenset[str]:
        return frozenset(extract_stems(self.text, self.language) or self.tokens)

    @cached_property
    def names(self) -> list[Name]:
        return [name for _, _, name in find_names(self.text) if name.is_certain]

    @cached_property
    def is_negated(self) -> bool:
        return has_negation(self.text, self.language)

    @cached_property
    def is_fragment(self) -> bool:
        """Whether the text is a short phrase or a list of them, and not a sentence."""
        max_words = _MAX_FRAGMENT_WORDS if len(self.items) == 1 else _MAX_ITEM_WORDS
        is_short = all(len(item.tokens) <= max_words for item in self.items)
        return is_short and not self.is_sentence

    @cached_property
    def is_sentence(self) -> bool:
        """Whether the text has a sign of an English finite verb."""
        return _CLAUSE_MARKER.search(self.text) is not None

    @cached_property
    def clauses(self) -> list[Claim]:
        """The parts of the text between punctuation marks and contrasting conjunctions."""
        return [Claim(text, self.language) for text in _CLAUSE_END.split(self.text)]

    @cached_property
    def items(self) -> list[Claim]:
        """The parts of the text between commas, conjunctions and inline item numbers."""
        parts = [part.strip(" .") for part in _ITEM_SEPARATOR.split(self.text)]
        return [Claim(part, self.language) for part in parts if part] or [self]
