"""Proper names, taken to be runs of capitalized words, and their shortened forms."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import regex

from knot.text.tokenization import NEGATIONS, STOPWORDS, tokenize_words

# One of these words before a name makes it another name: West Virginia, New York.
_QUALIFIER_WORDS = (
    "north south east west northern southern eastern western central new upper lower great vice "
    "former deputy"
)
NAME_QUALIFIERS = frozenset(_QUALIFIER_WORDS.split())

_WORD = r"(?:\p{Lu}\.(?:\p{Lu}\.){0,5}|(?:Dr|Prof|Mrs?|Ms)\.|\p{Lu}[\p{L}\p{M}]{0,40}\b)"
_NAME = regex.compile(rf"(?<![\w°]){_WORD}(?:[ -]{_WORD}){{0,7}}")
_NAME_WORD = regex.compile(_WORD)
_ACRONYM = regex.compile(r"(?<!\w)(?:\p{Lu}\.?){2,6}(?!\w)")
_ACRONYM_SOURCE = regex.compile(
    r"(?<!\w)\p{Lu}\p{Ll}{1,40}(?: (?:(?:and|of|for|the) ){0,2}\p{Lu}\p{Ll}{1,40}){1,6}"
)
_TITLE_WORDS = "dr doctor prof professor mr mrs ms sir dame captain president"
_TITLES = frozenset(_TITLE_WORDS.split())
_SENTENCE_OPENERS = STOPWORDS | NEGATIONS | {"either", "both", "only", "all", "yes", "maybe"}


@dataclass(frozen=True)
class Name:
    """A name's normalized `words`, without titles, and its text as written."""

    words: tuple[str, ...]
    text: str = field(compare=False)
    is_sentence_start: bool = field(default=False, compare=False)

    @property
    def is_certain(self) -> bool:
        """False for a single word that may be capitalized only because it starts a sentence."""
        return len(self.words) > 1 or not self.is_sentence_start

    def matches(self, other: Name) -> bool:
        """Return whether one name shortens the other, as Voss and M. Voss shorten Mara Voss."""
        short, long = sorted((self.words, other.words), key=len)
        if short[-1] != long[-1] or NAME_QUALIFIERS & (set(short) ^ set(long)):
            return False
        remaining = iter(long[:-1])
        return all(
            any(_is_abbreviation(word, candidate) for candidate in remaining) for word in short[:-1]
        )


def _is_abbreviation(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)


def find_names(text: str) -> Iterator[tuple[int, int, Name]]:
    """Yield the start, the end and the value of each name in the sentence `text`."""
    for match in _NAME.finditer(text):
        start, end = match.span()
        first_word = _NAME_WORD.findall(match[0])[0]
        if first_word.casefold() in _SENTENCE_OPENERS and not _ACRONYM.fullmatch(first_word):
            start += len(first_word) + 1
        words = tuple(word for word in tokenize_words(text[start:end]) if word not in _TITLES)
        if words:
            is_sentence_start = start == 0 and not _ACRONYM.fullmatch(match[0])
            yield start, end, Name(words, text[start:end], is_sentence_start)


def find_acronym_expansions(text: str) -> dict[str, str]:
    """Return the capitalized phrases of `text` by their initials: {"UN": "United Nations"}."""
    phrases = (match[0].removeprefix("The ") for match in _ACRONYM_SOURCE.finditer(text))
    expansions = {"".join(filter(str.isupper, phrase)): phrase for phrase in phrases}
    if "US" in expansions:
        expansions.setdefault("USA", expansions["US"])
    return expansions


def expand_acronyms(text: str, expansions: dict[str, str]) -> str:
    """Return `text` with each acronym that is a key of `expansions` written in full."""
    return _ACRONYM.sub(lambda match: expansions.get(match[0].replace(".", ""), match[0]), text)
