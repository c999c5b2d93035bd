"""Types and checks that the file readers share."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from knot.errors import KnotError

# Each row comes with its location, such as "log.csv, line 3".
Rows = Iterator[tuple[str, Any]]

# Bounds the memory for one serialized row, which includes escapes, labels and carried fields.
MAX_ROW_CHARACTERS = 64_000_000
# The lowest `RowSelector.score_fields` result that identifies a record beyond doubt.
RECORD_SCORE = 2

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class TableRow(dict[str, str | None]):
    """A CSV or worksheet row. Lists are serialized as text, and an empty cell is None."""


class RowSelector(NamedTuple):
    """Locates the rows in a file that also has titles, metadata or other worksheets.

    Attributes:
        score_fields: Rates a set of field names; 0 means that they are not a record's.
        section: The dotted JSON key or the worksheet to read, or None to detect it.
    """

    score_fields: Callable[[Iterable[str]], int] = lambda _: 0
    section: str | None = None

    def select_section(self, file_name: str, scores: Mapping[str, int]) -> str | None:
        """Return the key or worksheet that has the records, or None if there is none.

        Args:
            file_name: The file's name in messages.
            scores: The `score_fields` result for each section of the file.
        """
        if self.section is not None:
            if self.section not in scores:
                sections = ", ".join(scores) or "none"
                raise KnotError(
                    f"{file_name} has no records under {self.section!r}, which "
                    f"data.columns.records names; the sections are {sections:.200}"
                )
            return self.section
        candidates = [name for name, score in scores.items() if score >= RECORD_SCORE]
        candidates = candidates or [name for name, score in scores.items() if score]
        if len(candidates) > 1:
            raise KnotError(
                f"{file_name} has records under both {candidates[0]!r:.60} and "
                f"{candidates[1]!r:.60}; select one with data.columns.records=NAME"
            )
        return candidates[0] if candidates else None


def check_utf8(text: str, file_name: str, line_number: int) -> str:
    """Return `text`, which starts at `line_number`, unless it has bytes that did not decode."""
    if not text.isascii() and (match := _UNDECODED_BYTE.search(text)):
        line_number += text.count("\n", 0, match.start())
        raise KnotError(f"{file_name}, line {line_number}: not UTF-8; save the file as UTF-8")
    return text


def check_row_size(character_count: int, file_name: str, line_number: int) -> None:
    """Reject the row at `line_number` if `character_count` is past `MAX_ROW_CHARACTERS`."""
    if character_count > MAX_ROW_CHARACTERS:
        raise KnotError(
            f"{file_name}, line {line_number}: one record is past the limit of "
            f"{MAX_ROW_CHARACTERS:,} characters in the file"
        )
