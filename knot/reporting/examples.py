"""The example questions of `report.html`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from knot.api import Knot
from knot.attribution.response import StatementAttribution
from knot.datasets.splits import sample_records
from knot.records import Floats, Record


class Example(NamedTuple):
    """`scores` has the unit scores by model name, and `statements` is from the first model."""

    record: Record
    scores: dict[str, Floats]
    statements: Sequence[StatementAttribution] = ()


def _has_nonzero_label(record: Record) -> bool:
    return bool(record.likelihoods or record.sensitivities.any())


def select_examples(records: Sequence[Record], count: int, seed: int) -> list[Record]:
    """Sample `count` labeled `records` round-robin by benchmark and by kind of label.

    Records whose labels are all zero come last.
    """
    labeled = [r for r in records if r.texts and r.has_labels]
    selected: list[Record] = []
    for is_nonzero in (True, False):
        groups = defaultdict(list)
        for record in labeled:
            if _has_nonzero_label(record) == is_nonzero:
                groups[record.dataset, record.likelihoods is None].append(record)
        samples = [sample_records(group, count, seed) for group in groups.values()]
        selected += [record for row in zip_longest(*samples) for record in row if record]
    return selected[:count]


def build_answer_example(record: Record, models: Mapping[str, Knot]) -> Example:
    """Score the units of `record` by the answer change that each of `models` predicts."""
    scores = {
        name: next(model.attribute_records([record])).scores for name, model in models.items()
    }
    return Example(record, scores)


def build_response_example(record: Record, response: str, models: Mapping[str, Knot]) -> Example:
    """Score the units of `record` for `response` and its statements, with each of `models`."""
    if response != record.response:  # The hints are for the teacher's own answer.
        record = record.replace(response=response, hints=None)
    results = {name: next(model.attribute_responses([record])) for name, model in models.items()}
    scores = {name: result.scores for name, result in results.items()}
    return Example(record, scores, next(iter(results.values())).statements)
