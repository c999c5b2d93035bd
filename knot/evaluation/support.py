"""Compare predicted support with support labels, beside word overlap."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from knot.api import Knot
from knot.attribution.support_predictor import attribute_labeled_spans
from knot.datasets.splits import get_question_key
from knot.evaluation.metrics import compute_calibration_error, compute_screening_metrics
from knot.evaluation.views import Indices, Statistic, build_view
from knot.features.support import UnitVocabulary, compute_missing_share
from knot.labeling.support_labels import get_labeled_response, get_support_labels
from knot.records import Floats, Record
from knot.results import Metrics, SupportComparison, View
from knot.text.tokenization import tokenize_words

OVERLAP_NAME = "Word overlap"
_RECORDS_PER_BATCH = 64


class RecordRisks(NamedTuple):
    """How likely each labeled span of one record is unsupported, and the response as a whole."""

    statements: Sequence[float]
    response: float


def compute_overlap_risks(record: Record) -> RecordRisks:
    """Return the share of the distinct words of each text that no unit of `record` has."""
    response, words = get_labeled_response(record), UnitVocabulary(record.texts).words
    texts = [response, *(response[start:end] for start, end, _ in get_support_labels(record))]
    response_share, *shares = (compute_missing_share(tokenize_words(text), words) for text in texts)
    return RecordRisks(shares, response_share)


def iter_knot_risks(model: Knot, records: Sequence[Record]) -> Iterator[RecordRisks]:
    """Yield one minus the support of each labeled span, and the `risk` of `model.review`."""
    predictor = model.support_predictor
    for batch in batched(records, _RECORDS_PER_BATCH, strict=False):
        labeled = attribute_labeled_spans(model.estimate_records, batch)
        full_results = list(model.attribute_responses(result.record for result in labeled))
        predictor.prefetch_supports([*labeled, *full_results])
        for result, full in zip(labeled, full_results, strict=True):
            supports = full.statements[0].evidence.supports if full.statements else []
            risks = [1 - statement.support for statement in result.statements]
            yield RecordRisks(risks, predictor.compute_risk(supports))


def _create_statistic(risks: Sequence[Floats], labels: Sequence[Floats]) -> Statistic:
    def compute_metrics(indices: Indices) -> Metrics:
        predicted, expected = (
            np.concatenate([rows[i] for i in indices]) for rows in (risks, labels)
        )
        metrics = compute_screening_metrics(predicted, expected, is_resample=True)
        return {
            "auroc": metrics["auroc"],
            "auprc": metrics["auprc"],
            "ece": compute_calibration_error(predicted, expected),
        }

    return compute_metrics


def build_support_views(
    records: Sequence[Record], risks: Mapping[str, Sequence[RecordRisks]], *, with_intervals: bool
) -> SupportComparison:
    """Score each method's `risks`, which has one entry for each of the labeled `records`.

    A response counts as unsupported if any of its labeled spans is.
    """
    groups = defaultdict(list)
    for index, record in enumerate(records):
        groups[get_question_key(record)].append(index)
    flags = [[not label.is_supported for label in get_support_labels(r)] for r in records]
    methods = {"": [RecordRisks(row, any(row)) for row in flags], **risks}

    def build_field_view(field: str) -> View:
        tables = {
            name: [
                np.hstack([getattr(rows[i], field) for i in group], dtype=float)
                for group in groups.values()
            ]
            for name, rows in methods.items()
        }
        labels = tables.pop("")
        statistics = {name: _create_statistic(table, labels) for name, table in tables.items()}
        return build_view(statistics, len(groups), "auroc" if with_intervals else None)

    statements, responses = build_field_view("statements"), build_field_view("response")
    statements["statements"], responses["responses"] = sum(map(len, flags)), len(records)
    return {"statements": statements, "responses": responses}


def compare_support(
    records: Sequence[Record], models: Mapping[str, Knot], *, with_intervals: bool
) -> SupportComparison:
    """Compare `models` and word overlap on `records`, which all have support labels."""
    risks = {name: list(iter_knot_risks(model, records)) for name, model in models.items()}
    risks[OVERLAP_NAME] = list(map(compute_overlap_risks, records))
    return build_support_views(records, risks, with_intervals=with_intervals)
