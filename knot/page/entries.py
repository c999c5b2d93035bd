"""The data that the page shows for one record."""

from collections.abc import Mapping
from typing import Any, Protocol

from knot.records import Record
from knot.runtime.formatting import round_floats

type PageEntry = dict[str, Any]


class PageResult(Protocol):
    """The part of `ResponseAttribution` that the page reads; `attribution` imports this package."""

    @property
    def record(self) -> Record: ...

    def to_dict(self) -> dict[str, Any]: ...

    def explain(self) -> Any: ...  # An `Explanation`.


def create_page_entry(
    result: PageResult,
    *,
    risk: float | None = None,
    other_responses: Mapping[str, str | None] | None = None,
) -> PageEntry:
    """Return the JSON values of `result` that the page shows. This computes the support.

    Args:
        result: the attribution of one response.
        risk: the record's risk in the review queue.
        other_responses: responses by label, shown if they differ from the attributed one.
    """
    record, fields, explanation = result.record, result.to_dict(), result.explain()
    passages = record.passages
    unit_ids = record.unit_ids or [None] * len(passages)
    entry: PageEntry = {
        "id": record.id,
        "question": record.formatted_question,
        "turns": [turn._asdict() for turn in record.turns],
        "response": record.response or "",
        "other_responses": {
            label: text
            for label, text in (other_responses or {}).items()
            if text and text != record.response
        },
        "units": [
            {"text": unit.text, "id": unit_id, "source": unit.source}
            for unit, unit_id in zip(passages, unit_ids, strict=True)
        ],
        "scores": fields["scores"],
        "intervals": fields.get("intervals"),
        "statements": fields["statements"],
        "is_too_long": bool(record.statements and not fields["statements"]),
        "sufficient": explanation.sufficient,
        "pruning_risk": explanation.risk,
        "risk": risk,
    }
    return dict(round_floats(entry))
