"""Numbers with their units, and times of day, in text."""

import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache

import regex
lazy from babel.numbers import get_decimal_symbol
lazy from text_to_num import alpha2digit

from knot.labeling.answer_matching.units import PERCENT, get_conversion, get_unit_names

SPELLED_NUMBER_LANGUAGES = frozenset(["da", "de", "en", "es", "fr", "it", "nl", "pt"])

_TIME_OF_DAY = "TIME"
_MAX_CONVERSION_ERROR = 0.02
_HOMONYMOUS_UNITS = ({"£", "pound"}, {"degree", "celsius"}, {"degree", "fahrenheit"})
_SCALE_EXPONENTS = {"k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9, "tn": 12, "万": 4, "亿": 8, "億": 8}
_SPLIT_NUMBER = regex.compile(r"\b(?:(\d{1,9}(?:[.,]\d{1,9})?|[Aa]) (10{2,12})|(1\d|20) (\d\d))\b")
_POWER_OF_TEN = regex.compile(
    r"(?<![\w.,])(?:(?P<mantissa>\d{1,3}(?:\.\d{1,9})?) ?[\u00d7x*·] ?)?10"
    r"(?:\^(?P<exponent>[-\u2212]?\d\d?)|(?P<exponent>⁻?[⁰¹²³⁴-⁹]{1,2}))(?!\d)"
    r"|(?<![\w.,-])(?P<mantissa>\d(?:\.\d{1,9})?)e(?P<exponent>[-+]?\d\d?)(?![\w-])"
)
_DURATION = r"(?:minute|hour|day|week|month|year)"
# Idioms and symbols, rewritten to the forms that the quantity pattern reads.
_REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\b(?:\d|one|a|per) )2nd\b", "second"),
        (r"(?i)\b(?:a |one )?dozen\b", "12"),
        (r"(?i)\b(?:a |one )?fortnight\b", "14 days"),
        (r"(?i)\b(?:a )?quarter of an hour\b", "15 minutes"),
        (rf"(?i)\bhalf an? (?={_DURATION})", "0.5 "),
        (rf"(?i)(?:^an?|\bone) ({_DURATION}) and a half", r"1.5 \1s"),
        (rf"(?i)(?:^an?|\bone)[ -](?={_DURATION}\b)", "1 "),
        (r"(?<=\d) and a half\b", ".5"),
        (r"(?i)^(?:(?:one[ -])?half|1/2)\b", "50%"),
        (r"(?i)^(?:(?:one|a)[ -]quarter|1/4)\b", "25%"),
        (r"(?i)^(?:3[ -]quarters|3/4)\b", "75%"),
        (r"(?i)\b(?:12 )?(?:noon|midday)\b", "12:00"),
        (r"(?i)\b(?:12 )?midnight\b", "00:00"),
        (r"(?i)\b(?:minus|negative) (?=\d)|(?<![\w)%]|\d )[\u2012-\u2014\u2212](?=\p{Sc}?\d)", "-"),
        (r"(?i)\b(\d{1,3} degrees(?: \w{1,10})?) below zero", r"-\1"),
        (r"\b((1\d|20)\d\d)[-\u2013](\d\d)\b(?![-/])", r"\1 to \g<2>\3"),
        (r"(?<=\d) ?[-\u2013\u2014] ?(?=\d)", " to "),
        (r"(?i)\bbetween (\S{0,20}\d) and (?=\p{Sc}?\d)", r"\1 to "),
        (r"\bA\.?D\.? (\d{1,4})\b", r"\1 AD"),
        (r"(?:>=|≥) ?(?=\p{Sc}?\d)", "at least "),
        (r"(?:<=|≤) ?(?=\p{Sc}?\d)", "at most "),
        (r"> ?(?=\p{Sc}?\d)", "more than "),
        (r"< ?(?=\p{Sc}?\d)", "less than "),
    )
]
_LOWER_BOUND = r"(?:more|greater|longer|higher) than|over|above|at least|after"
_UPPER_BOUND = r"(?:less|fewer|shorter|lower) than|under|below|at most|up to|before|nearly|almost"
_BOUND = regex.compile(
    rf"(?ir)\b(?:(?P<negated>not?) )?(?:(?P<lower>{_LOWER_BOUND})|{_UPPER_BOUND}) $"
)
_NUMBER = (
    r"\d{1,3}(?P<group>[,. '\u202f])\d{3}(?:(?P=group)\d{3}){0,6}(?:[.,]\d{1,9})?(?!\d)"
    r"|\d{1,24}(?:[.,]\d{1,12})?|(?<!\w)\.\d{1,12}"
)
_TIME = (
    r"(?P<hour>[012]?\d)(?:(?::(?P<minute>[0-5]\d))? ?(?:(?P<meridiem>[ap])\.?m\b"
    r"|in the (?:(?P<morning>morning)|afternoon|evening))|:(?P<minute>[0-5]\d)(?![\d:]))"
)
_VERSION_PREFIX = regex.compile(r"(?r)(?:(?i:version|release)|\p{Lu}\p{L}{1,20}) $")


@dataclass(frozen=True)
class Quantity:
    """A number and its unit. `bound` is 1 after "more than", -1 after "less than", and else 0."""

    magnitude: Decimal
    unit: str | None
    text: str
    bound: int = 0

    def covers(self, other: Quantity) -> bool:
        """Return whether this quantity equals `other`, after unit conversion and rounding."""
        if self.bound * other.bound < 0:
            return False
        if self.unit is None or other.unit is None or self.unit == other.unit:
            return self.magnitude == other.magnitude or _is_same_fraction(self, other)
        if {self.unit, other.unit} in _HOMONYMOUS_UNITS:
            return self.magnitude == other.magnitude
        return _is_rounded_conversion(self, other) or _is_rounded_conversion(other, self)


def _is_same_fraction(first: Quantity, second: Quantity) -> bool:
    magnitudes = {first.unit: first.magnitude, second.unit: second.magnitude}
    return magnitudes.keys() == {None, PERCENT} and magnitudes[PERCENT] == 100 * magnitudes[None]


def _convert_magnitude(quantity: Quantity, unit: str | None) -> float | None:
    conversion = get_conversion(quantity.unit, unit) if quantity.unit and unit else None
    return conversion[0] * float(quantity.magnitude) + conversion[1] if conversion else None


def _is_rounded_conversion(source: Quantity, target: Quantity) -> bool:
    converted = _convert_magnitude(source, target.unit)
    if converted is None:
        return False
    rounding_error = 0.5 * 10.0 ** int(target.magnitude.as_tuple().exponent)
    tolerance = min(rounding_error, _MAX_CONVERSION_ERROR * abs(converted))
    return math.isclose(converted, target.magnitude, abs_tol=tolerance + 1e-9)


def convert_spelled_numbers(text: str, language: str) -> str:
    """Return `text` with spelled numbers as digits, except a lone "one" or "first"."""
    if language not in SPELLED_NUMBER_LANGUAGES:
        return text

    def join_parts(match: regex.Match[str]) -> str:
        # text2num leaves "2 million" and "nineteen eighty" as two numbers.
        if match[0] in text:
            return match[0]
        if match[3]:
            return match[3] + match[4]
        factor = Decimal(1) if match[1].isalpha() else _parse_number(match[1], language)
        return _format_number(factor * int(match[2]))

    return _SPLIT_NUMBER.sub(join_parts, alpha2digit(text, language, 2))


def _expand_power(match: regex.Match[str]) -> str:
    exponent = unicodedata.normalize("NFKC", match["exponent"]).replace("\u2212", "-")
    return _format_number(Decimal(match["mantissa"] or 1).scaleb(int(exponent)))


def normalize_number_idioms(text: str) -> str:
    """Return `text` with powers, ranges, signs, comparison symbols and idioms in one form each."""
    text = _POWER_OF_TEN.sub(_expand_power, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


@cache
def _compile_quantity_pattern(language: str) -> regex.Pattern[str]:
    return regex.compile(
        rf"(?i)(?<![\p{{Latin}}\d]|\d[.,])(?:{_TIME}|(?P<sign>-)?"
        r"(?:(?P<currency>\p{Sc}|USD|EUR|GBP|CHF) ?(?P<sign>-)?)?"
        rf"(?P<number>{_NUMBER})(?!\d|\.\d|st\b|nd\b|rd\b|th\b|(?<=\d\d0)'?s\b)"
        r"(?:(?P<scale>[万亿億]|(?:k|mn|bn|tn|(?-i:[MB])|(?(currency)[mb]|(?!)))\b))?"
        r"(?:[ -]?(?P<unit>\L<units>)(?![\p{Latin}\p{Cyrillic}²³/]))?)",
        units=get_unit_names(language),
    )


def _parse_number(text: str, language: str) -> Decimal:
    text = regex.sub(r"[ '\u202f]", "", text)
    *integer_parts, last_part = regex.split(r"[.,]", text)
    if not integer_parts:
        return Decimal(text)
    mark = text[-len(last_part) - 1]
    is_group = len(last_part) == 3 and integer_parts[0] not in ("", "0")
    is_group &= not ("," in text and "." in text)
    is_group &= text.count(mark) > 1 or mark != get_decimal_symbol(language)
    return Decimal("".join(integer_parts) + ("" if is_group else ".") + last_part)


def _format_number(magnitude: Decimal) -> str:
    return f"{magnitude.normalize():f}"


def _parse_time(match: regex.Match[str]) -> Quantity:
    hour, minute = int(match["hour"]), int(match["minute"] or 0)
    if not match[0][-1].isdigit():
        is_morning = match["morning"] or match["meridiem"] in ("a", "A")
        hour = hour % 12 + (0 if is_morning else 12)
    text = f"{(hour - 1) % 12 + 1}:{minute:02} {('a.m.', 'p.m.')[hour // 12 % 2]}"
    return Quantity(Decimal(hour) + Decimal(minute) / 60, _TIME_OF_DAY, text)


def _parse_quantity(match: regex.Match[str], language: str) -> Quantity:
    if match["hour"]:
        return _parse_time(match)
    magnitude = _parse_number(match["number"], language)
    if match["scale"]:
        magnitude = magnitude.scaleb(_SCALE_EXPONENTS.get(match["scale"].casefold(), 0))
    if match["sign"]:
        magnitude = -magnitude
    name = match["currency"] or match["unit"]
    unit = get_unit_names(language).get(name.casefold(), name) if name else None
    text = f"{match['currency'] or ''}{_format_number(magnitude)} {match['unit'] or ''}".strip()
    return Quantity(magnitude, unit, text)


def _merge_compound(first: Quantity, second: Quantity) -> Quantity | None:
    """Return the sum of a compound such as "1 hour 30 minutes", or None if it is not one."""
    converted = _convert_magnitude(first, second.unit) if first.unit != second.unit else None
    if converted is None or converted <= second.magnitude:
        return None
    magnitude = Decimal(f"{converted:.9g}") + second.magnitude
    return replace(first, magnitude=magnitude, unit=second.unit, text=f"{first.text} {second.text}")


def find_quantities(text: str, language: str) -> Iterator[tuple[int, int, Quantity]]:
    """Yield the start, the end and the value of each quantity in `text`, written in `language`."""
    spans: list[tuple[int, int, Quantity]] = []
    for match in _compile_quantity_pattern(language).finditer(text):
        start, end = match.span()
        quantity, prefix = _parse_quantity(match, language), text[max(0, start - 24) : start]
        if "." in match[0] and quantity.unit is None and _VERSION_PREFIX.search(prefix):
            continue
        if bound := _BOUND.search(prefix):
            is_lower = bool(bound["lower"]) != bool(bound["negated"])
            quantity = replace(quantity, bound=1 if is_lower else -1)
        if spans:
            previous_start, previous_end, previous = spans[-1]
            gap = text[previous_end:start]
            if gap == " (" and text[end : end + 1] == ")" and previous.covers(quantity):
                spans[-1] = previous_start, end + 1, previous
                continue
            if gap in (" ", " and ") and (compound := _merge_compound(previous, quantity)):
                spans[-1] = previous_start, end, compound
                continue
        spans.append((start, end, quantity))
    return iter(spans)
