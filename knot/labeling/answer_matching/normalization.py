"""Rewrite statements so that equal values and names are equal text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import islice

import regex

from knot.labeling.answer_matching.claims import Claim
from knot.labeling.answer_matching.dates import Date, find_dates
from knot.labeling.answer_matching.names import Name, find_names
from knot.labeling.answer_matching.quantities import (
    Quantity,
    convert_spelled_numbers,
    find_quantities,
    normalize_number_idioms,
)

type Value = Date | Quantity
type Segment = str | Value

# Each lookup examines at most this many candidates, which keeps time linear in the text.
MAX_CANDIDATES = 64

# Symbols that tokenization would drop, and abbreviations with one expansion.
_REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?i)^the (?:correct |final )?answer is:? ", ""),
        (r"(?<=\b[A-FO]{1,3})\+(?![\w+])", " positive"),  # Blood groups, grades and ratings.
        (r"(?<=\b[A-FO]{1,3})[-\u2013\u2212](?![\w+])", " negative"),
        (r"\bSt\.? (?=\p{Lu})", "Saint "),
        (r"\bMt\.? (?=\p{Lu})", "Mount "),
        (r"\bv(?=\d+\.\d)", "version "),
        (r" & ", " and "),
    )
]


def _split_at_spans(text: str, spans: Iterable[tuple[int, int, Value]]) -> list[Segment]:
    segments: list[Segment] = []
    position = 0
    for start, end, value in spans:
        segments += [text[position:start], value]
        position = end
    return [*segments, text[position:]]


@lru_cache(maxsize=4096)
def segment_values(text: str, language: str) -> tuple[Segment, ...]:
    """Split `text` into strings, dates and quantities. Strings and values alternate."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = convert_spelled_numbers(text, language)
    segments: list[Segment] = []
    for segment in _split_at_spans(text, find_dates(text, language)):
        if isinstance(segment, str):
            rewritten = normalize_number_idioms(segment)
            segments += _split_at_spans(rewritten, find_quantities(rewritten, language))
        else:
            segments.append(segment)
    return tuple(segments)


def get_values(segments: Iterable[Segment]) -> list[Value]:
    return [segment for segment in segments if not isinstance(segment, str)]


def join_segments(segments: Iterable[Segment]) -> str:
    return "".join(segment if isinstance(segment, str) else segment.text for segment in segments)


def _get_index_keys(value: Value) -> set[object]:
    if isinstance(value, Quantity):
        return {value.magnitude}
    return {Decimal(year or day or 0) for year, _, day in value.readings}


def is_value_covered(value: Value, by: Value) -> bool:
    """Return whether the value `by` states `value`, as 5 March 1871 states 1871."""
    if isinstance(by, Quantity):
        return isinstance(value, Quantity) and by.covers(value)
    if isinstance(value, Date):
        return by.covers(value)
    return value.unit in (None, "AD") and any(value.magnitude in fields for fields in by.readings)


class ValueIndex:
    """The dates and quantities of a text, with constant-time lookup of possible matches."""

    def __init__(self, values: Iterable[Value]) -> None:
        self.values = dict.fromkeys(values)
        self._values_by_key: defaultdict[object, list[Value]] = defaultdict(list)
        for value in self.values:
            for key in _get_index_keys(value):
                self._values_by_key[key].append(value)

    def find_candidates(self, value: Value) -> list[Value]:
        """Return the indexed values that may match `value`, the most likely first."""
        candidates = [value] if value in self.values else []
        for key in _get_index_keys(value):
            candidates += self._values_by_key.get(key, [])[:MAX_CANDIDATES]
        return [*candidates, *islice(self.values, MAX_CANDIDATES)]

    def covers(self, value: Value) -> bool:
        return any(
            is_value_covered(value, by=candidate) for candidate in self.find_candidates(value)
        )


@dataclass(frozen=True)
class Vocabulary:
    """A response's statements, values and names. An answer's equivalents are rewritten to them."""

    claims: list[Claim]
    values: ValueIndex
    names_by_last_word: dict[str, list[Name]]

    @classmethod
    def from_statements(cls, statements: Sequence[Sequence[Segment]], language: str) -> Vocabulary:
        names: defaultdict[str, dict[Name, None]] = defaultdict(dict)
        claims = [Claim(join_segments(segments), language) for segments in statements]
        for claim in claims:
            for _, _, name in find_names(claim.text):
                if name.is_certain or len(statements) == 1:
                    names[name.words[-1]][name] = None
        values = ValueIndex(value for segments in statements for value in get_values(segments))
        return cls(
            claims, values, {word: list(group)[:MAX_CANDIDATES] for word, group in names.items()}
        )

    def normalize_values(self, segments: Sequence[Segment]) -> str:
        """Join `segments`, with each value written as the equal value of the vocabulary."""
        aligned = list(segments)
        for i in range(1, len(segments), 2):
            value = segments[i]
            assert not isinstance(value, str)
            # "120 steps" is not "120 meters", although a bare "120" is.
            has_other_unit = isinstance(value, Quantity) and value.unit is None
            has_other_unit &= str(segments[i + 1])[1:2].isalpha()
            equal_values = (
                candidate
                for candidate in self.values.find_candidates(value)
                if type(candidate) is type(value) and is_value_covered(candidate, by=value)
            )
            if not has_other_unit:
                aligned[i] = next(equal_values, value)
        return join_segments(aligned)

    def normalize_names(self, text: str) -> str:
        """Return `text` with each name written as the one name of the vocabulary that matches."""
        parts, position = [], 0
        for start, end, name in find_names(text):
            candidates = self.names_by_last_word.get(name.words[-1], [])
            matches = [candidate for candidate in candidates if candidate.matches(name)]
            # A longer name stays: its first word may be no part of it, as in "Possibly Mara Voss".
            if matches and not any(name.words[1:] == candidate.words for candidate in matches):
                parts += [
                    text[position:start],
                    min(matches, key=lambda candidate: candidate != name).text,
                ]
                position = end
        return "".join([*parts, text[position:]])
