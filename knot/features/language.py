"""Detect records in a language that an encoder's vocabulary does not cover."""

from collections.abc import Callable, Sequence
from typing import Any

import regex
lazy import py3langid

_SAMPLE_CHARACTERS = 4000
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]|\p{Thai}{1,4}|[\p{Latin}\p{M}]+|\p{L}[\p{L}\p{M}]*"
)
_LATIN_LETTER = regex.compile(r"\p{Latin}")
# English function words that are rare in other languages, unlike `a`, `in`, `is` or `was`.
_ENGLISH_MARKER_WORDS = (
    "the of and that this with from which what who whom whose when where why how does did were "
    "been have it its they their she you not"
)
_ENGLISH_MARKERS = frozenset(_ENGLISH_MARKER_WORDS.split())
_MIN_MARKER_SHARE = 0.1
_MAX_NAME_WORDS = 3
# The least log-likelihood ratio, in nats, of another language against English.
_MIN_LANGUAGE_MARGIN = 15.0
_MIN_MARGIN_FOR_ENGLISH_QUESTION = 60.0
_MAX_UNKNOWN_TOKEN_SHARE = 0.2
# Frequent words, each of which is one token in a vocabulary that was built for its language.
_ENGLISH_PROBES = ("although", "government", "themselves", "knowledge", "usually")
_FOREIGN_PROBES = ("nicht", "también", "être", "không", "için", "время", "التي")


def _extract_common_words(text: str) -> list[str]:
    """Return the words of `text` that are not capitalized, since names have no language."""
    words = _WORD.findall(text)
    if text.isupper() and len(words) > _MAX_NAME_WORDS:
        return [word.lower() for word in words]
    return [w.lower() for w in words if not w[0].isupper() or w.lower() in _ENGLISH_MARKERS]


def _has_english_markers(words: Sequence[str]) -> bool:
    return sum(word in _ENGLISH_MARKERS for word in words) >= _MIN_MARKER_SHARE * len(words)


def _is_mostly_latin(words: Sequence[str]) -> bool:
    return 2 * sum(bool(_LATIN_LETTER.match(word)) for word in words) >= len(words)


def is_latin_script(text: str) -> bool:
    """Return whether at least half of the words of `text`, names aside, are in Latin script."""
    return _is_mostly_latin(_extract_common_words(text))


def _sample_text(texts: Sequence[str]) -> list[str]:
    """Return a prefix of each of `texts`, so that detection takes bounded time."""
    length = max(40, _SAMPLE_CHARACTERS // max(1, len(texts)))
    return [text.lstrip()[:length] for text in texts]


def is_english(question: str, texts: Sequence[str]) -> bool:
    """Return False if `question` and the units `texts` are clearly in another language.

    A question in another script decides alone. Text without evidence counts as English.
    """
    [question] = _sample_text([question])
    words = _extract_common_words(question)
    question_has_marker = not _ENGLISH_MARKERS.isdisjoint(words)
    if not question_has_marker and not _is_mostly_latin(words):
        return False
    words += [word for text in _sample_text(texts) for word in _extract_common_words(text)]
    if _has_english_markers(words):
        return True
    if not _is_mostly_latin(words):
        return False
    # Repeated words, as in the rows of a table, are not further evidence.
    log_likelihoods = dict(py3langid.rank(" ".join(dict.fromkeys(words))))
    min_margin = _MIN_MARGIN_FOR_ENGLISH_QUESTION if question_has_marker else _MIN_LANGUAGE_MARGIN
    return bool(max(log_likelihoods.values()) - log_likelihoods["en"] < min_margin)


def _compute_single_token_share(tokenizer: Any, words: Sequence[str]) -> float:
    encodings = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    return sum(len(ids) == 1 and ids != [tokenizer.unk_token_id] for ids in encodings) / len(words)


def has_english_only_vocabulary(tokenizer: Any) -> bool:
    """Return whether `tokenizer` has whole tokens for English words and for no other language."""
    return (
        _compute_single_token_share(tokenizer, _ENGLISH_PROBES) > 0.5
        and _compute_single_token_share(tokenizer, _FOREIGN_PROBES) < 0.5
    )


def is_supported_language(
    question: str, texts: Sequence[str], load_tokenizer: Callable[[], Any]
) -> bool:
    """Return whether an encoder can represent `question` and the units `texts`.

    Every encoder supports English. Another language needs a vocabulary that is not English-only,
    and few unknown tokens.

    Args:
        load_tokenizer: returns the encoder's tokenizer; it is not called for English.
    """
    if is_english(question, texts):
        return True
    if has_english_only_vocabulary(tokenizer := load_tokenizer()):
        return False
    sample = " ".join(_sample_text([question, *texts]))
    ids = tokenizer(sample, add_special_tokens=False, verbose=False)["input_ids"]
    return bool(ids.count(tokenizer.unk_token_id) <= _MAX_UNKNOWN_TOKEN_SHARE * len(ids))
