"""Escape user text for terminals, spreadsheets and HTML."""

import re
from typing import Any

from knot.runtime.formatting import get_template_environment

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"(?!-?[\d.]+(e-?\d+)?$)\s*[-=+@]")


def escape_terminal_text(text: str) -> str:
    """Return `text` as one line without control characters."""
    return _CONTROL.sub(lambda m: " " if m[0].isspace() else f"\\x{ord(m[0]):02x}", text)


def escape_spreadsheet_cell(text: str) -> str:
    """Return `text` as a CSV cell that spreadsheets do not evaluate as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` of `templates/` with the autoescaped `values`."""
    return get_template_environment("knot.reporting").get_template(template).render(**values)
