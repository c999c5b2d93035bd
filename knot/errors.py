"""Errors that a user can act on. Commands print them as one line, with no traceback."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

lazy from pydantic import ValidationError


class KnotError(ValueError):
    """Bad input, a bad option or a missing file."""


def format_validation_error(error: ValidationError) -> str:
    """Name the first invalid field, what is wrong with it and its value."""
    first = error.errors(include_url=False)[0]
    location = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "missing":
        return f"{location} is missing"
    if first["type"] == "extra_forbidden":
        return f"{location} is not a known option"
    if first["type"] != "value_error":
        message += f", got {first['input']!r:.80}"
    return f"{location}: {message}" if location else message


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def format_suggestion(typed: str, known: Iterable[str]) -> str:
    """Return "; did you mean ...?", or nothing if no name in `known` is similar to `typed`."""
    names, last = list(known), typed.lstrip("-").rpartition(".")[2]
    matches = get_close_matches(typed, names, 1, 0.85)
    matches = matches or [name for name in names if name.rpartition(".")[2] == last][:3]
    matches = matches or [name for name in names if name.startswith(f"{typed}.")][:3]
    matches = matches or get_close_matches(typed, names, 2)
    return f"; did you mean {' or '.join(matches)}?" if matches else ""


def redact_secrets(text: str) -> str:
    """Mask the values of secret environment variables in `text`, before it is logged or stored."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("(KEY|TOKEN|SECRET|PASSWORD)(_|$)", name.upper()):
            text = text.replace(value, "***")
    return text


def check_minimum(name: str, value: int, minimum: int) -> int:
    if not isinstance(value, int) or value < minimum:
        raise KnotError(f"{name} must be at least {minimum}, got {value!r}")
    return value


def check_choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise KnotError(f"{name} must be {' or '.join(allowed)}, got {value!r}")
    return value


def check_format_version(version: object, supported: int, source: object) -> None:
    """Refuse a stored file that a later release wrote."""
    if not isinstance(version, int) or not 1 <= version <= supported:
        raise KnotError(
            f"{source} has format version {version!r}, and this Knot reads up to {supported}; "
            "upgrade knot-qa"
        )
