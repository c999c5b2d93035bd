"""Calendar dates in text: month names from CLDR (Babel), parsing by dateutil."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache

import regex
lazy from babel.dates import get_month_names
lazy from dateutil import parser as date_parser

from knot.labeling.answer_matching.language import ENGLISH

type DateFields = tuple[int | None, int | None, int | None]  # Year, month and day.

# A field is absent from the text if it differs between the parses with these two defaults.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 2))
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th|er|º|\.)?"
_YEAR = r"(?:,? (?:of |del? )?(?P<year>\d{4}))"


@dataclass(frozen=True)
class Date:
    """A full or partial date. A numeric date such as 05/03/1871 has two `readings`."""

    readings: tuple[DateFields, ...]
    text: str

    def covers(self, other: Date) -> bool:
        """Return whether this date states every field of `other`."""
        return any(
            all(
                field in (None, stated_field)
                for field, stated_field in zip(fields, reading, strict=True)
            )
            for fields in other.readings
            for reading in self.readings
        )


@cache
def _get_month_numbers(language: str) -> dict[str, int]:
    return {
        name.rstrip(".").casefold(): number
        for locale in ("en_US", "en_GB", language)
        for width in ("wide", "abbreviated")
        for context in ("format", "stand-alone")
        for number, name in get_month_names(width, context, locale).items()
        if name[0].isalpha()
    }


@cache
def _compile_date_pattern(language: str) -> regex.Pattern[str]:
    month = r"(?P<month>\L<months>)"
    forms = (
        r"(?P<numeric>\d{4}(?P<mark>[-/])\d\d?(?P=mark)\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})",
        r"(?P<year>\d{4})[年년] ?(?P<month>\d\d?)[月월](?: ?(?P<day>\d\d?)[日号일])?",
        r"(?<!/)(?P<month>0[1-9]|1[0-2])/(?P<year>\d{4})",
        rf"{_DAY} (?:of |de )?{month}(?:\.?{_YEAR}|\b)",
        rf"\b{month}\.? (?:the )?{_DAY}{_YEAR}",
        rf"\b{month}\.?(?:{_YEAR}| (?P<day>\d\d?)(?:st|nd|rd|th)?\b(?![.,:]\d))",
    )
    return regex.compile(
        rf"(?i)(?<![\d.])(?:{'|'.join(forms)})(?!\d)", months=_get_month_numbers(language)
    )


def _parse_fields(text: str, *, day_first: bool) -> DateFields:
    first, second = (
        date_parser.parse(text, default=default, dayfirst=day_first).timetuple()
        for default in _DEFAULTS
    )
    year, month, day = (first[i] if first[i] == second[i] else None for i in range(3))
    return year, month, day


def _format_date(year: object, month: int, day: object) -> str:
    name = get_month_names(locale=ENGLISH)[month]
    return " ".join(str(part) for part in (day, name, year) if part)


def _parse_date(match: regex.Match[str], language: str) -> Date:
    text, orders = match["numeric"], [False]
    if text is None:
        month = _get_month_numbers(language).get(match["month"].casefold()) or int(match["month"])
        text = _format_date(match["year"], month, match["day"] and f"{match['day']}th")
    elif match["mark"] is None:
        orders = [True, False] if language == ENGLISH and "." not in text else [True]
    readings = tuple(dict.fromkeys(_parse_fields(text, day_first=order) for order in orders))
    year, month_number, day = readings[0]
    return Date(readings, _format_date(year, month_number or 1, day))


def find_dates(text: str, language: str) -> Iterator[tuple[int, int, Date]]:
    """Yield the start, the end and the value of each date in `text`, written in `language`."""
    for match in _compile_date_pattern(language).finditer(text):
        try:
            yield *match.span(), _parse_date(match, language)
        except ValueError, KeyError:  # Not a calendar date, such as 45/13/2020.
            continue
