"""The exact oracle: label every removal of a few units, and compare methods with the true game.

The game is the sensitivity of *removed* units, so a redundant pair has a positive dividend.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

import pqeid
from knot.attribution.protocol import Attribution, Attributor
from knot.attribution.shapley import enumerate_subsets
from knot.evaluation.compare import run_attributors
from knot.evaluation.metrics import compute_ndcg, compute_pair_dividends, compute_rank_agreement
from knot.evaluation.views import Indices, Statistic, build_view, create_mean_statistic
from knot.labeling.collection import Plan
from knot.records import Floats, Record
from knot.results import Metrics, OracleView
from knot.runtime.storage import create_rng

log = logging.getLogger(__name__)

# A predicted dividend of at most this size has no sign. True ones are sums of 0.4, 0.6 and 1.
SIGN_MARGIN = 0.1
_TOLERANCE = 1e-9


def sample_units(record: Record, unit_count: int, seed: int) -> Record:
    """Keep `unit_count` uniformly sampled units, in order. Relevance would favor some method."""
    passages = record.passages
    indices = create_rng(seed, "oracle", record.formatted_question).sample(
        range(len(passages)), min(unit_count, len(passages))
    )
    return record.replace(units=[passages[i] for i in sorted(indices)])


def plan_all_removals(record: Record) -> Plan:
    """List the non-empty removals of `record` in the order of a `pqeid` table."""
    removals = enumerate_subsets(len(record.texts))[1:]
    return {tuple(np.flatnonzero(row).tolist()): "oracle" for row in removals}


def select_complete_records(records: Sequence[Record]) -> list[Record]:
    """Return the `records` whose removals all got an answer, as exact values need a full table."""
    complete = [r for r in records if len(r.subsets or []) == 2 ** len(r.texts) - 1]
    if len(complete) < len(records):
        log.warning(
            "The oracle leaves out %d of %d questions, in which some removals got no answer.",
            len(records) - len(complete),
            len(records),
        )
    return complete


def _to_table(values: Floats) -> Floats:
    return np.concatenate([[0.0], values])


def _compute_pair_signs(values: Floats, margin: float) -> Floats:
    dividends = compute_pair_dividends(_to_table(values))
    return np.where(np.abs(dividends) > margin, np.sign(dividends), 0.0)


def _create_statistic(records: Sequence[Record], attributions: Sequence[Attribution]) -> Statistic:
    """Errors and signs are pooled over rows and pairs; rank metrics are averaged over questions."""
    rank_metrics, counts = [], []
    for record, attribution in zip(records, attributions, strict=True):
        labels, predicted = record.sensitivities, attribution.predict_sensitivity(record.removed)
        shapley = pqeid.shapley(_to_table(labels))
        rank_metrics.append(
            {
                "shapley_spearman": compute_rank_agreement(attribution.scores, shapley),
                "ndcg@3": compute_ndcg(attribution.scores, shapley.round(9).clip(0), 3),
            }
        )
        true_signs = _compute_pair_signs(labels, _TOLERANCE)
        signs = _compute_pair_signs(predicted, SIGN_MARGIN)
        errors = np.abs(predicted - labels)
        sign_counts = map(np.count_nonzero, (signs * true_signs > 0, signs, true_signs))
        counts.append([len(labels), errors @ errors, errors.sum(), *sign_counts])
    table, compute_means = np.array(counts), create_mean_statistic(rank_metrics)

    def compute_metrics(indices: Indices) -> Metrics:
        rows, squared, absolute, correct, signed, nonzero = table[indices].sum(0).tolist()
        return {
            "mse": squared / rows,
            "mae": absolute / rows,
            **compute_means(indices),
            "sign_precision": correct / signed if signed else None,
            "sign_recall": correct / nonzero if nonzero else None,
        }

    return compute_metrics


def compare_with_oracle(
    records: Sequence[Record], attributors: Mapping[str, Attributor], unit_count: int
) -> OracleView:
    """Score `attributors` on `records` of up to `unit_count` units with all removals labeled."""
    labels = [record.sensitivities for record in records]
    statistics = {
        name: _create_statistic(records, attributions)
        for name, attributions in run_attributors(records, attributors).items()
    }
    signs = (_compute_pair_signs(values, _TOLERANCE) for values in labels)
    view = {
        "units": unit_count,
        "teacher": records[0].teacher,
        "game": "sensitivity over removed units",
        "rows": sum(map(len, labels)),
        "nonzero_pairs": int(sum(map(np.count_nonzero, signs))),
        **build_view(statistics, len(records), "mse"),
    }
    if not any(values.any() for values in labels):
        view["no_answer_changed"] = True
    return cast(OracleView, view)
