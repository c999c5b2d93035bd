"""Summary statistics of a set of labels."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, TypedDict

from knot.labeling.support_labels import get_support_labels
from knot.records import SPLITS, Record

# The boolean fields of a record whose rate the summary reports.
_RATE_FIELDS = ("correct", "no_knowledge_correct", "logged_response_differs", "repeat_differs")

NO_CHANGE_WARNING = (
    "No removal changed an answer, so these labels have no training signal. Check that the teacher "
    "reads the passages, and cannot answer as well without them."
)


class SkippedRecord(TypedDict):
    """A record without labels, and the reason."""

    id: str | None
    reason: str


class LabelSummary(TypedDict):
    """Statistics of a set of labels. A rate is None if no record has the field.

    Attributes:
        questions: The number of labelled records in each split.
        rows: The number of labelled subsets.
        likelihood_rows: The number of subsets under which a response was scored.
        retained_rows: How many of `rows` pass the retention filter.
        units_per_question: The mean number of units of each origin.
        mean_sensitivity: The mean label.
        teaches: Whether any training row (any row, without a training split) is not zero; also
            True if there are only support labels.
        full_correct: The rate of responses that match a reference.
        no_knowledge_correct: The rate of correct answers without any unit.
        logged_response_differs: The rate of logged responses that differ from the teacher's.
        repeat_differs: The rate of repeated requests that changed the answer.
        repeats: The number of repeated requests.
        cut_answers: The number of answers that reached `max_new_tokens`.
        unanswered_removals: The number of removals left out because the reply had no answer.
        skipped: The records without labels.
    """

    questions: dict[str, int]
    rows: int
    likelihood_rows: int
    retained_rows: int
    units_per_question: dict[str, float]
    mean_sensitivity: float | None
    teaches: bool
    full_correct: float | None
    no_knowledge_correct: float | None
    logged_response_differs: float | None
    repeat_differs: float | None
    repeats: int
    cut_answers: int
    unanswered_removals: int
    skipped: list[SkippedRecord]


class LabelCounter:
    """Accumulates a `LabelSummary` from a stream of records, without storing them."""

    def __init__(self) -> None:
        self._counts: Counter[Any] = Counter()
        self._origin_counts: Counter[str] = Counter()
        self._sensitivity_sum = 0.0
        self._skipped: list[SkippedRecord] = []

    def add_record(self, record: Record) -> None:
        """Count `record`."""
        self._counts["support"] += len(get_support_labels(record))
        if record.skipped:
            self._skipped.append({"id": record.id, "reason": record.skipped})
        if record.likelihoods:
            self._counts["likelihood_rows"] += len(record.likelihoods.removed)
            self._counts["changed", record.split] += bool(record.likelihoods.drops.any())
        if record.has_labels:
            rows = record.subsets or []
            self._origin_counts.update(unit.origin or "given" for unit in record.passages)
            self._counts.update(
                [record.split, *((field, getattr(record, field)) for field in _RATE_FIELDS)]
            )
            self._counts.update(
                questions=1,
                rows=len(rows),
                retained=sum(bool(row.retained) for row in rows),
                cut=record.cut_answers or 0,
                unanswered=record.unanswered_removals or 0,
            )
            self._counts["changed", record.split] += bool(record.sensitivities.any())
            self._sensitivity_sum += float(record.sensitivities.sum())

    def _count_values(self, field: str) -> int:
        return self._counts[field, True] + self._counts[field, False]

    def _compute_rate(self, field: str) -> float | None:
        value_count = self._count_values(field)
        return self._counts[field, True] / value_count if value_count else None

    def get_summary(self) -> LabelSummary:
        """Return the summary of the records added so far."""
        counts = self._counts
        training_splits = ["train"] if counts["train"] else [*SPLITS, None]
        return {
            "questions": {split: counts[split] for split in SPLITS},
            "rows": counts["rows"],
            "likelihood_rows": counts["likelihood_rows"],
            "retained_rows": counts["retained"],
            "units_per_question": {
                origin: unit_count / counts["questions"]
                for origin, unit_count in sorted(self._origin_counts.items())
            },
            "mean_sensitivity": self._sensitivity_sum / counts["rows"] if counts["rows"] else None,
            "teaches": any(counts["changed", split] for split in training_splits)
            or bool(counts["support"] and not counts["questions"]),
            "full_correct": self._compute_rate("correct"),
            "no_knowledge_correct": self._compute_rate("no_knowledge_correct"),
            "logged_response_differs": self._compute_rate("logged_response_differs"),
            "repeat_differs": self._compute_rate("repeat_differs"),
            "repeats": self._count_values("repeat_differs"),
            "cut_answers": counts["cut"],
            "unanswered_removals": counts["unanswered"],
            "skipped": self._skipped,
        }


def summarize_labels(records: Iterable[Record]) -> LabelSummary:
    """Return the statistics of the labels of `records`."""
    counter = LabelCounter()
    for record in records:
        counter.add_record(record)
    return counter.get_summary()
