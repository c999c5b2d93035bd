"""The caller's ids and sources on results that are named tuples, and their JSON form."""

from typing import Any, NamedTuple, Self

from knot.records import Floats, Record
from knot.text.bm25 import argsort_descending


def get_id_fields(record: Record) -> dict[str, Any]:
    """Return the `id` of `record`, with `unit_ids` and `sources` if any unit has one."""
    lists = {"unit_ids": record.unit_ids, "sources": record.sources}
    return {"id": record.id} | {name: values for name, values in lists.items() if values}


class RecordResult:
    """A base of a named tuple that refers to units by index. Its attributes are not tuple items.

    Attributes:
        id: the record's id, or None.
        unit_ids: the caller's id for each unit, or None if no unit has one.
        sources: the source of each unit, or None if no unit has one.
    """

    id: str | None = None
    unit_ids: list[str | None] | None = None
    sources: list[str | None] | None = None

    def attach_ids(self, record: Record) -> Self:
        """Set the attributes from `record`, and return this result."""
        vars(self).update(get_id_fields(record))
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes that are set and the tuple's fields, by name, as JSON values."""
        return vars(self) | dict(self._asdict())  # type: ignore[attr-defined]


class _RankedUnitFields(NamedTuple):
    index: int  # type: ignore[assignment]
    score: float
    text: str


class RankedUnit(_RankedUnitFields):
    """The tuple `(index, score, text)`. The attributes `id` and `source` are the caller's."""

    id: str | None = None
    source: str | None = None

    def __new__(
        cls, index: int, score: float, text: str, id: str | None = None, source: str | None = None
    ) -> Self:
        unit = super().__new__(cls, index, score, text)
        unit.id, unit.source = id, source
        return unit

    def to_dict(self) -> dict[str, Any]:
        """Return `index`, `score`, `text`, `id` and `source` as JSON values."""
        return self._asdict() | {"id": self.id, "source": self.source}


def rank_units(record: Record, scores: Floats) -> list[RankedUnit]:
    """Return the units of `record` by descending `scores`."""
    values, units = scores.tolist(), record.passages
    unit_ids = record.unit_ids or [None] * len(units)
    return [
        RankedUnit(i, values[i], units[i].text, unit_ids[i], units[i].source)
        for i in argsort_descending(values)
    ]
