"""Check the response's own citation markers, such as `[2]`, against the units that they name."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from knot.records import Record
from knot.text.citations import find_numbered_markers
from knot.text.sentences import Span

_LEADING_NUMBER = re.compile(
    r"\s*+(?:\[(\d{1,3})\]|(?:source|document|passage) (\d{1,3})[:\s])", re.I
)


@dataclass(frozen=True)
class Marker:
    """One number of a citation marker in the response.

    Attributes:
        start: the character offset of the marker in the response.
        end: the character offset of its end.
        number: the number as it is written.
        unit_index: the unit that it names, or None if there is no such unit.
        is_wrong: the unit has no part of the text that the marker follows.
    """

    start: int
    end: int
    number: int
    unit_index: int | None
    is_wrong: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self)


def _map_numbers(record: Record, numbers: set[int]) -> dict[int, list[int]]:
    """Return the units that each number names: by their own labels, their ids, or their order."""
    matches = [_LEADING_NUMBER.match(text) for text in record.texts]
    labels: Sequence[str | None] = [match and match[match.lastindex or 0] for match in matches]
    if not all(labels):
        labels = record.unit_ids or []
        if not numbers.issubset(int(label) for label in labels if label and label.isdecimal()):
            labels = [str(index + (0 not in numbers)) for index in range(len(matches))]
    return {n: [i for i, label in enumerate(labels) if label == str(n)] for n in numbers}


def _iter_scopes(record: Record, starts: Sequence[int]) -> Iterator[Span]:
    """Yield the text that each marker can refer to: back to the previous marker or line break."""
    response, statements = record.response or "", record.statements
    index = 0
    for start, previous in zip(starts, [-1, *starts], strict=False):
        while index + 1 < len(statements) and statements[index + 1].start <= start:
            index += 1
        first = index
        while (
            first
            and previous < statements[first - 1].start
            and "\n" not in response[statements[first - 1].end : statements[first].start]
        ):
            first -= 1
        yield statements[first].start, statements[index].end


def check_markers(record: Record, is_source: Callable[[int, Span], bool]) -> list[Marker]:
    """Return the markers in the statements of `record`.

    Args:
        record: has a response.
        is_source: whether a unit has a part of any statement within a span of the response.
    """
    found = [
        (statement.start + start, statement.start + end, numbers)
        for statement in record.statements
        for start, end, numbers in find_numbered_markers(statement.text)
    ]
    units = _map_numbers(record, {number for _, _, numbers in found for number in numbers})
    scopes = _iter_scopes(record, [start for start, _, _ in found])
    markers = []
    for (start, end, numbers), scope in zip(found, scopes, strict=True):
        for number in numbers:
            sources = [index for index in units[number] if is_source(index, scope)]
            unit_index = next(iter(sources or units[number]), None)
            markers.append(Marker(start, end, number, unit_index, not sources))
    return markers
