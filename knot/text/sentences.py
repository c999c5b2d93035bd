"""Sentence splitting, in any script."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

import sentencex

Span = tuple[int, int]

# Frequent words of each language, used only to select its list of abbreviations.
_FUNCTION_WORDS = {
    "en": "the and of is was were are that with it he she by from this has have in to on at for",
    "de": "der die das und ist wurde war von mit im am den dem ein eine nicht sind auf für er sie",
    "fr": "le la les des est et une du dans pour qui sur été au il à de",
    "es": "el la los las es fue una del por con que y en de se",
    "pt": "os foi uma do da em com não que é pelo na de",
    "it": "il la di è che della nel per una gli dal sono fu del",
    "nl": "het een van werd en op zijn niet met voor de hij door",
    "da": "og blev ble er den det av af til på ikke som med",
    "sv": "och är att av den det på för inte som med ett",
    "fi": "ja oli ei se että hän ovat vuonna myös joka mukaan",
    "pl": "w i z się na jest nie był była przez przy że roku",
    "sk": "v je se sa na byl byla bol bola že roce roku z jako ve",
    "hr": "je i u su se na za bio godine koji",
    "hu": "az és egy hogy volt nem meg szerint",
    "ro": "și în este fost cu din la pe",
    "tr": "ve bir bu ile için olarak yılında",  # noqa: RUF001
    "el": "και το η ο του της στο είναι",  # noqa: RUF001
    "ru": "и в на не что он она с по был была из это году",  # noqa: RUF001
    "uk": "і в у на не що він з був була це році",  # noqa: RUF001
}
_VOCABULARIES = {language: frozenset(words.split()) for language, words in _FUNCTION_WORDS.items()}
_WORD = re.compile(r"[^\W\d_]+")
_LANGUAGE_SAMPLE_LENGTH = 4000

# Month names that follow an ordinal day, in languages that write ordinals with a period.
MONTH_PATTERN = (
    r"(?:J[aä]nuar|Jänner|Februar|März|Mai|Ju[nl]i|Oktober|Dezember|januar|februar|mar[st]s|ma[ij]"
    r"|ju[nl]i|oktober|de[cs]ember|\w{3,6}kuuta|ledna|února|března|dubna|května|červ(?:na|ence)"
    r"|srpna|září|října|listopadu|prosince)\b"
)
_DATE_PERIOD = re.compile(rf"(?<=\d\.)\s{MONTH_PATTERN} \d{{4}}")
_GERMAN_ORDINAL = re.compile(
    r"(?i)\b(?:[aiu]m|[vz][ou]m|zur|beim|ins|de[mnrs]|die|das|(?:sein|ihr|jed)e[mnrs]?"
    r"|\d{1,2}\. (?:und|bis|oder)) \d{1,3}\.$"
)
# Thai has no period. A space after a long run of its letters ends a sentence or a clause.
_THAI = r"[\u0e01-\u0e3a\u0e40-\u0e5b]"
_THAI_BREAK = re.compile(rf"(?<={_THAI}{{15}})(?<![\u0e46\u0e2f])\s++(?={_THAI}{{8}})")
# The time of sentencex is quadratic in the number of these characters.
_DELIMITER = re.compile(r"""["'`()\[\]«»‹›‘-‟「」『』《》（）@]""")  # noqa: RUF001
_MAX_DELIMITER_COUNT = 2000
# sentencex 1.0.32 panics on non-ASCII whitespace between a capital letter and a period.
_SPACE_AFTER_INITIAL = re.compile(r"(?<=[A-Z])\s++(?=\.)")
_NON_ASCII = re.compile(r"[^\0-\x7f]")


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences, each unchanged apart from the surrounding whitespace."""
    return [text[start:end] for start, end in find_sentence_spans(text)]


def find_sentence_spans(text: str) -> list[Span]:
    """Return the (start, end) character offsets of each sentence of `text`."""
    boundaries = _find_boundaries(text, "en")
    if len(boundaries) > 1:
        boundaries = _remove_false_boundaries(text, boundaries)
    if not text.isascii():
        boundaries = sorted([*boundaries, *(match.end() for match in _THAI_BREAK.finditer(text))])
    spans = (strip_span(text, start, end) for start, end in pairwise([0, *boundaries]))
    return [(start, end) for start, end in spans if start < end]


def strip_span(text: str, start: int, end: int) -> Span:
    """Return the offsets of `text[start:end]` without its surrounding whitespace."""
    stripped = text[start:end].lstrip()
    start = end - len(stripped)
    return start, start + len(stripped.rstrip())


def _find_boundaries(text: str, language: str) -> list[int]:
    """Return the end offset of each sentence, segmenting `text` in windows of bounded cost."""
    boundaries: list[int] = []
    start = 0
    while start < len(text):
        delimiters = islice(_DELIMITER.finditer(text, start), _MAX_DELIMITER_COUNT, None)
        end = delimiter.start() if (delimiter := next(delimiters, None)) else len(text)
        ends = list(_find_segment_ends(text[start:end], language, start))
        if end < len(text):
            # The last sentence continues in the next window.
            ends = ends[:-1]
            end = ends[-1] if ends and ends[-1] > (start + end) // 2 else end
        boundaries += ends
        start = end
    return boundaries


def _find_segment_ends(window: str, language: str, offset: int) -> Iterator[int]:
    # Lone surrogates cannot be passed to sentencex; each becomes one "?", so offsets are kept.
    window = window.encode(errors="replace").decode()
    window = _SPACE_AFTER_INITIAL.sub(lambda match: _NON_ASCII.sub(" ", match[0]), window)
    end = 0
    for segment in sentencex.segment(language, window):
        end = window.index(segment, end) + len(segment)
        if segment.strip():
            yield offset + end - (len(segment) - len(segment.rstrip()))


def _detect_language(text: str) -> str:
    """Return the code of the language of `text`; "en" unless another is clearly more likely."""
    words = set(_WORD.findall(text[:_LANGUAGE_SAMPLE_LENGTH]))
    # Capitalized words are ignored, because English text has names such as "La Paz" and "Die Hard".
    counts = {language: len(words & vocabulary) for language, vocabulary in _VOCABULARIES.items()}
    language = max(counts, key=counts.__getitem__)
    min_count = max(2 if text.isascii() else 1, 2 * counts["en"])
    return language if counts[language] >= min_count else "en"


def _remove_false_boundaries(text: str, boundaries: list[int]) -> list[int]:
    """Remove the boundaries that follow an ordinal or an abbreviation that is not English."""
    *inner, last = boundaries
    inner = [end for end in inner if not _DATE_PERIOD.match(text, end)]
    if (language := _detect_language(text)) != "en":
        confirmed = set(_find_boundaries(text, language))
        inner = [
            end
            for end in inner
            if text[end - 1] != "."
            or text[end] in "\r\n"
            or (end in confirmed and not _is_sentence_continued(text, end, language))
        ]
    return [*inner, last]


def _is_sentence_continued(text: str, offset: int, language: str) -> bool:
    if text[offset : offset + 3].lstrip()[:1].islower():
        return True
    return language == "de" and bool(_GERMAN_ORDINAL.search(text, max(0, offset - 20), offset))
