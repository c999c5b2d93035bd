"""Word tokenization and normalization for any script, in time linear in the text length."""

import math
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import regex

# Scripts written without spaces are compared character by character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = regex.compile(
    rf"""(?:(?<![\w.)%])-)?(?:\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)*|(?<![\w.])\.\d+)
    | [{_UNSPACED}]\p{{M}}*
    | [[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+(?:\+\+|\#)?
    | \p{{So}}""",
    regex.VERBOSE | regex.V1,
)
_NUMBER = regex.compile(r"-?[\d,]*+(?:\.\d++|(?<=\d))")
_LATIN_ACCENT = regex.compile(r"(?<=\p{Latin})\p{M}+")
_INITIALS = regex.compile(r"\b(?:\p{Latin}\.)+\p{Latin}\b")
_NEGATION_SUFFIX = regex.compile(r"(?<=\bcan)(?:['\u2019]t|not)\b|(?<!\bca)n['\u2019]t\b")
_SUFFIX = regex.compile(r"(?<=\w)['\u2019]s\b|(?<=\d)(?:st|nd|rd|th)\b")
# The lookbehind prevents a rescan of trailing whitespace from each of its positions.
_WORD = regex.compile(rf"(?<!\s)\s*+(?:[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+)")
_NUMERALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_DIGITS = {word: str(value) for value, word in enumerate(_NUMERALS.split())}
_FUNCTION_WORDS = (
    "a an the of in on at to by for from with as into about and or but is are was were be been "
    "being am do does did has have had it its this that these those there he she his her they "
    "their them what which who whom whose when where why how i you we would could should also"
)
STOPWORDS = frozenset(_FUNCTION_WORDS.split())
_DISCOURSE_WORDS = (
    "however therefore thus hence moreover furthermore additionally besides finally lastly overall "
    "instead although though while whereas because since so if than then such other another also "
    "can will may might must more most some any all both each very often just our your my us him"
)
# Words whose match with a passage says little about where a statement comes from.
FUNCTION_WORDS = STOPWORDS.union(_DISCOURSE_WORDS.split())
_ARTICLES = frozenset(["a", "an", "the"])
NEGATIONS = frozenset(["not", "no", "never", "neither", "nor", "none", "non"])


class LocatedWord(NamedTuple):
    """A word's comparison key, and its character offsets in a text."""

    key: str
    start: int
    end: int


def is_number(token: str) -> bool:
    """Return whether `token` is a decimal number, with optional sign and commas."""
    return _NUMBER.fullmatch(token) is not None


def _normalize_token(token: str) -> str:
    if not is_number(token):
        return _DIGITS.get(token, token)
    token = "".join(str(unicodedata.decimal(char, char)) for char in token if char != ",")
    if "." in token:
        token = regex.sub(r"^(-?)\.", r"\g<1>0.", token).rstrip("0").rstrip(".")
    return token


@lru_cache(maxsize=4096)
def tokenize_words(text: str) -> tuple[str, ...]:
    """Return the tokens of `text` without case, accents or punctuation; `1,000.0` is `1000`."""
    text = unicodedata.normalize("NFKD", text).casefold().replace("\u2212", "-")
    text = _INITIALS.sub(lambda match: match[0].replace(".", ""), _LATIN_ACCENT.sub("", text))
    text = _SUFFIX.sub("", _NEGATION_SUFFIX.sub(" not", text))
    return tuple(map(_normalize_token, _TOKEN.findall(text)))


@lru_cache(maxsize=65_536)
def _normalize_word(word: str) -> str:
    return "".join(tokenize_words.__wrapped__(word))


@lru_cache(maxsize=1024)
def locate_words(text: str) -> tuple[LocatedWord, ...]:
    """Return the words of `text` with their offsets, normalized as by `tokenize_words`."""
    matches = _TOKEN.finditer(text)
    return tuple(LocatedWord(_normalize_word(match[0]), *match.span()) for match in matches)


def extract_keywords(text: str) -> list[str]:
    """Return the tokens of `text` that are not English stopwords."""
    return [token for token in tokenize_words(text) if token not in STOPWORDS]


def normalize_text(text: str) -> str:
    """Return a comparison key of `text` that ignores case, accents and punctuation."""
    return " ".join(tokenize_words(text)) or text.strip()


@lru_cache(maxsize=4096)
def _join_tokens(text: str, *, keep_articles: bool) -> str:
    """Return the tokens of `text`, each between spaces, so that substrings match whole tokens."""
    tokens = [token for token in tokenize_words(text) if keep_articles or token not in _ARTICLES]
    return f" {' '.join(tokens)} "


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether the tokens of `phrase` occur consecutively in `text`.

    Articles are ignored, unless `phrase` has no other token.
    """
    if not tokenize_words(phrase):
        return False
    keep_articles = _join_tokens(phrase, keep_articles=False).isspace()
    pattern = _join_tokens(phrase, keep_articles=keep_articles)
    return pattern in _join_tokens(text, keep_articles=keep_articles)


def split_words(text: str) -> list[str]:
    """Split `text` into unnormalized words, each with its leading whitespace."""
    return _WORD.findall(text)


def split_into_chunks(text: str, max_words: int) -> list[str]:
    """Split `text` into the fewest chunks of similar size with at most `max_words` words."""
    words = split_words(text)
    if not words:
        return []
    size = math.ceil(len(words) / math.ceil(len(words) / max_words))
    return ["".join(words[i : i + size]).strip() for i in range(0, len(words), size)]
