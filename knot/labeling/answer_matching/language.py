"""Language detection, and the closed word classes that the matching rules use."""

# ruff: noqa: RUF001 (the word lists are in several scripts)

from functools import cache, lru_cache
from typing import Any

import regex
lazy from py3langid import langid

from knot.text.tokenization import NEGATIONS, tokenize_words

ENGLISH = "en"

_LANGUAGES = "ar cs da de el en es fa fi fr he hi hu id it ja ko nl pl pt ro ru sv th tr uk vi zh"
_DETECTION_CHARACTERS = 500
_MIN_DETECTION_WORDS = 3
# In log-probability. Short English texts with names score up to 7 higher in another language.
_MIN_SCORE_MARGIN = 12
# Frequent English words that are not frequent in another language of the Latin script.
_ENGLISH_MARKER = regex.compile(
    r"(?i)\b(?:the|what|who|whom|whose|which|when|where|why|how|does|did|are|were|and|with|from"
    r"|that|this|there|it|you|my|not|can|should)\b"
)
_NON_LATIN_LETTER = regex.compile(r"[\p{L}--\p{Latin}]", regex.V1)

_YES = (
    "yes|yeah|yep|true|correct|ja|oui|s[íìi]|sim|da|да|так|tak|ano|evet|kyllä|igen|ναι|نعم|بله|כן"
    "|हाँ|हां|はい|是的?|对|네|예|ใช่"
)
_NO = (
    "no|nope|false|incorrect|nein|non|não|nee|nej|nie|ne|nu|ei|nem|нет|ні|не|hayır|όχι|لا|خیر|לא"
    "|नहीं|いいえ|不是?|否|아니[요오]|tidak|không|ไม่ใช่"
)
_LEADING_POLARITY = regex.compile(
    rf"(?i)[^\w]{{0,4}}(?:({_YES})|{_NO})(?:[,!:;，。、！،]|\.(?! ?\d)| ?[\u2013\u2014]| - |$"
    r"|(?= (?:it|he|she|they|you|we|there)\b))"
)
_NEGATIONS_BY_LANGUAGE = {
    "da": "ikke|ingen|aldrig",
    "de": r"nichts?|kein\w{0,2}|nie|niemals",
    "es": "no|nunca|ning[uú]n[ao]?",
    "fi": "ei|eivät",
    "fr": "ne|n(?=['\u2019])|pas|non|jamais|aucune?",
    "hu": "nem|nincs",
    "id": "tidak|bukan|belum",
    "it": "non|mai|nessun[ao]?",
    "nl": "niet|geen|nooit",
    "pl": "nie|nigdy",
    "pt": "não|nunca|nenhuma?",
    "ro": "nu",
    "sv": "inte|ingen|aldrig",
    "tr": r"değil\w{0,4}|yok",
    "vi": "không|chưa",
}
# The words of other scripts are unambiguous, so they apply whichever language was detected.
_OTHER_NEGATIONS = (
    r"\b(?:не|нет|ні|никогда|δεν|لا|ليست?|لم|لن|غير|نیست|לא|אין|नहीं|안)\b"
    r"|[不没沒无無未않없]|ない|ません|ไม่"
)


@cache
def _load_identifier() -> Any:
    identifier = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
    identifier.set_languages(_LANGUAGES.split())
    return identifier


@lru_cache(maxsize=1024)
def detect_language(text: str) -> str:
    """Return the ISO 639-1 code of the language of `text`; English if there is too little text."""
    text = text[:_DETECTION_CHARACTERS]
    word_count = len(text.split())
    is_latin = 4 * len(_NON_LATIN_LETTER.findall(text)) <= sum(map(str.isalpha, text))
    marker_count = len(_ENGLISH_MARKER.findall(text))
    if is_latin and (word_count < _MIN_DETECTION_WORDS or 8 * marker_count >= word_count):
        return ENGLISH
    scores: dict[str, float] = dict(_load_identifier().rank(text))
    language = max(scores, key=scores.__getitem__)
    return language if scores[language] - scores[ENGLISH] > _MIN_SCORE_MARGIN else ENGLISH


def split_polarity(text: str) -> tuple[bool | None, str]:
    """Return the leading yes (True) or no (False) of `text`, or None, and the remaining text."""
    match = _LEADING_POLARITY.match(text)
    if match is None:
        return None, text
    return match[1] is not None, text[match.end() :].strip()


@cache
def _compile_negation_pattern(language: str) -> regex.Pattern[str]:
    words = _NEGATIONS_BY_LANGUAGE.get(language, "not")
    return regex.compile(rf"(?i)\b(?:{words})\b|{_OTHER_NEGATIONS}")


def has_negation(text: str, language: str) -> bool:
    """Return whether `text`, written in `language`, contains a negation word."""
    if language == ENGLISH:
        return not NEGATIONS.isdisjoint(tokenize_words(text))
    return _compile_negation_pattern(language).search(text) is not None
