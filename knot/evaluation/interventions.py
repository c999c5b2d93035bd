"""Interventions (4.3): query the teacher without a method's top units, and with only those."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import get_args

import numpy as np

from knot.attribution.explanation import DEFAULT_RISK, explain_attribution
from knot.attribution.protocol import Attribution, Attributor
from knot.attribution.risk import compute_risk_at_k, select_top_units
from knot.labeling.answer_change import ALPHA, compute_sensitivity
from knot.labeling.session import AblationSession
from knot.records import Mask, Record, build_removal_mask
from knot.results import Metrics, RiskBasis
from knot.text.tokenization import tokenize_words

PRUNING_RISKS = (0.05, DEFAULT_RISK, 0.3)
RISK_BASES: tuple[RiskBasis, ...] = get_args(RiskBasis)


def attribute_record(
    record: Record, attributors: Mapping[str, Attributor]
) -> dict[str, Attribution]:
    """Return each attributor's picklable result, with its game tabulated for the labeled rows."""
    return {
        name: attribution.tabulate_game(record.removed)
        for name, attributor in attributors.items()
        for attribution in attributor.attribute_records([record])
    }


def _build_removals(record: Record, attribution: Attribution, k_values: Sequence[int]) -> Mask:
    """Return [2 * k_values, units]: the top k units, then their complements."""
    top_units = select_top_units(record, attribution.scores, k_values)
    return np.vstack([top_units, ~top_units])


def _measure_effects(
    session: AblationSession, attribution: Attribution, k_values: Sequence[int]
) -> Metrics:
    effects: Metrics = {
        "calls": float(attribution.call_count),
        "failed": float(attribution.has_failed),
        **dict.fromkeys(f"{name}@{k}" for name in ("drop", "suff") for k in k_values),
    }
    if not attribution.has_failed:
        changed = session.detect_changes(_build_removals(session.record, attribution, k_values))
        for k, drop, insufficiency in zip(k_values, *changed.reshape(2, -1).tolist(), strict=True):
            effects |= {f"drop@{k}": drop, f"suff@{k}": 1 - insufficiency}
    return effects


def measure_effects(
    session: AblationSession, attributions: Mapping[str, Attribution], k_values: Sequence[int]
) -> dict[str, Metrics]:
    """Return the call count, Drop@k and Suff@k of each of `attributions` of `session.record`."""
    removals = [
        _build_removals(session.record, attribution, k_values)
        for attribution in attributions.values()
        if not attribution.has_failed
    ]
    if removals:
        session.fetch_answers(np.vstack(removals))  # Prefetch in one batch.
    return {name: _measure_effects(session, a, k_values) for name, a in attributions.items()}


def measure_risks(
    session: AblationSession,
    attribution: Attribution,
    k_values: Sequence[int],
    alpha: float | None = None,
) -> dict[tuple[RiskBasis, int], float | None]:
    """Return Risk@k by agreement with the response and, if there is one, by the reference.

    Args:
        alpha: the weight in the sensitivity label; None for the default.
    """
    record = session.record
    risks: dict[tuple[RiskBasis, int], float | None] = dict.fromkeys(product(RISK_BASES, k_values))
    if attribution.has_failed:
        return risks
    answers = session.fetch_answers(_build_removals(record, attribution, k_values))
    drops, insufficiencies = session.compare_answers(answers).reshape(2, -1).tolist()
    for k, drop, insufficiency in zip(k_values, drops, insufficiencies, strict=True):
        risks["agreement", k] = compute_risk_at_k(drop, 1 - insufficiency)
    if record.references:
        full_correct, *correct = session.matcher.correct(record, [str(record.response), *answers])
        weight = ALPHA if alpha is None else alpha
        for i, k in enumerate(k_values):
            drop = compute_sensitivity(full_correct, correct[i], drops[i], weight)
            risks["reference", k] = compute_risk_at_k(drop, correct[len(k_values) + i])
    return risks


def measure_pruning(session: AblationSession, attributor: Attributor) -> dict[str, Metrics]:
    """Measure the effect of keeping only the sufficient set, at each of `PRUNING_RISKS`."""
    [attribution] = attributor.attribute_records([session.record])
    token_counts = np.array([len(tokenize_words(text)) for text in session.record.texts])
    results: dict[str, Metrics] = {}
    for risk in PRUNING_RISKS:
        explanation = explain_attribution(attribution, risk)
        removed = ~build_removal_mask([explanation.sufficient], len(token_counts))
        results[f"risk={risk}"] = {
            "predicted": 1 - explanation.risk,
            "survives": float(1 - session.detect_changes(removed)[0]),
            "tokens_saved": float(token_counts @ removed[0] / max(1, token_counts.sum())),
            "units_kept": float(len(explanation.sufficient)),
        }
    return results
