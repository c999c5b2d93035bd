"""Units of measurement and currencies: names from CLDR (Babel), conversion factors from Pint."""

from functools import cache
from typing import Any

import regex
lazy import pint
lazy from babel.numbers import get_currency_name
lazy from babel.units import format_unit

PERCENT = "percent"

# CLDR unit identifiers by category. Pint parses each one with spaces in place of hyphens.
_CLDR_UNITS = {
    "length": "nanometer micrometer millimeter centimeter meter kilometer inch foot yard mile"
    " nautical-mile light-year",
    "area": "square-meter square-kilometer square-foot square-mile hectare acre",
    "volume": "milliliter centiliter deciliter liter cubic-meter gallon quart pint cup tablespoon"
    " teaspoon fluid-ounce",
    "mass": "microgram milligram gram kilogram tonne ounce pound",
    "duration": "millisecond second minute hour day week month year decade century",
    "speed": "meter-per-second kilometer-per-hour mile-per-hour",
    "temperature": "celsius fahrenheit kelvin",
    "digital": "byte kilobyte megabyte gigabyte terabyte petabyte",
    "power": "watt kilowatt megawatt gigawatt horsepower",
    "energy": "joule kilojoule kilocalorie kilowatt-hour",
    "frequency": "hertz kilohertz megahertz gigahertz",
    "electric": "volt ampere milliampere ohm",
    "pressure": "bar millibar hectopascal kilopascal megapascal",
    "concentr": PERCENT,
}
# Pint knows each of these as one name.
_COMPOUND_NAMES = ("nautical-mile", "light-year", "fluid-ounce")
DURATION_UNITS = frozenset(_CLDR_UNITS["duration"].split())
_CURRENCIES = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "CHF": "CHF"}
_INFORMAL_NAMES = {
    "kilogram": "kilo,kilos",
    "microgram": "mcg,ug",
    "milliliter": "cc",
    PERCENT: "per cent,pct,percentage point,percentage points,pp",
    "permyriad": "basis point,basis points,bp",
    "pound": "lbs",
    "second": "s",
    "hour": "h",
    "celsius": "celsius,degrees c",
    "fahrenheit": "fahrenheit,degrees f",
    "square-meter": "sq m",
    "kilometer-per-hour": "kmh",
    "degree": "degree,degrees,°",
    "$": "dollar,dollars",
    "£": "pounds sterling",
    "¥": "yen",
    "₹": "rupee,rupees",
    "BC": "bc,bce,b.c,b.c.e",
    "AD": "ad,ce,a.d,c.e",
}
# These counts select every plural form of the supported languages.
_PLURAL_COUNTS = (1, 2, 5)
_COUNT = regex.compile(r"^\d\s?")


@cache
def get_unit_names(language: str) -> dict[str, str]:
    """Return the unit identifier of each case-folded unit name in `language` or English."""
    names = {name: unit for unit, forms in _INFORMAL_NAMES.items() for name in forms.split(",")}
    for locale in dict.fromkeys(("en_US", "en_GB", language)):
        for count in _PLURAL_COUNTS:
            for code, symbol in _CURRENCIES.items():
                for name in (code, symbol, get_currency_name(code, count, locale)):
                    names.setdefault(name.casefold(), symbol)
            for category, units in _CLDR_UNITS.items():
                for unit in units.split():
                    for length in ("long", "short"):
                        text = format_unit(count, f"{category}-{unit}", length, locale=locale)
                        names.setdefault(_COUNT.sub("", text).rstrip(".").casefold(), unit)
    del names["in"], names["a"]  # Far more often a preposition and an article.
    return names


@cache
def _load_registry() -> Any:
    registry: Any = pint.UnitRegistry()
    registry.define("permyriad = 0.01 percent")
    return registry


@cache
def get_conversion(source_unit: str, target_unit: str) -> tuple[float, float] | None:
    """Return the scale and offset from `source_unit` to `target_unit`; None if incompatible."""
    if not (source_unit.islower() and target_unit.islower()):  # A currency, an era or a time.
        return None
    registry = _load_registry()
    source, target = (
        registry.parse_expression(unit.replace("-", "_" if unit in _COMPOUND_NAMES else " ")).units
        for unit in (source_unit, target_unit)
    )
    try:
        zero, one = (registry.convert(value, source, target) for value in (0.0, 1.0))
    except pint.DimensionalityError:
        return None
    return one - zero, zero
