"""Explain a long response by its statements: the units that its supported statements need."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
lazy from scipy.special import expit, logit

from knot.attribution.citations import Citation
from knot.attribution.explanation import Explanation
from knot.records import Floats, Mask, build_removal_mask

_MIN_SUPPORT = 0.5


class LossModel(NamedTuple):
    """The probability that a removal leaves a supported statement without a source.

    Attributes:
        intercept: the log-odds if the statement loses half of its dependence on the units.
        slope: of the log-odds in those of the lost fraction.
        prior_nats: a dependence that all units share, which dominates that of a weak statement.
    """

    intercept: float
    slope: float
    prior_nats: float

    def predict_losses(self, drops: Floats, totals: Floats, removed_shares: Floats) -> Floats:
        """Return the probabilities for `drops`, given the drops `totals` without any unit.

        Args:
            drops: the loss of log-probability of each statement.
            totals: the same if all units are removed.
            removed_shares: the fraction of the units that is removed.
        """
        lost = drops.clip(min=0) + self.prior_nats * removed_shares
        fractions = (lost / (totals.clip(min=0) + self.prior_nats)).clip(max=1)
        losses: Floats = expit(self.intercept + self.slope * logit(fractions))
        return losses


# From `python benchmarks/citations.py DATA --fit`.
LOSS_MODEL = LossModel(intercept=-1.59, slope=1.44, prior_nats=0.28)


def _list_groups(citations: Sequence[Citation]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for citation in citations:
        groups.setdefault(citation.group, []).append(citation.unit_index)
    return list(groups.values())


def _cover_groups(groups: Sequence[Sequence[int]], scores: Floats) -> set[int]:
    """Return few units that include one of each of `groups`. `scores` breaks ties."""
    selected = {group[0] for group in groups if len(group) == 1}
    while remaining := [group for group in groups if selected.isdisjoint(group)]:
        counts = np.bincount([index for group in remaining for index in group])
        selected.add(int(np.lexsort([-scores[: len(counts)], -counts])[0]))
    return selected


def _select_disjoint_groups(groups: Sequence[Sequence[int]], needed: set[int]) -> list[list[int]]:
    selected, used = [], set(needed)
    for group in sorted(groups, key=len):
        if used.isdisjoint(group):
            selected.append(sorted(group))
            used.update(group)
    return selected


def explain_statements(
    citations: Sequence[Sequence[Citation]],
    supports: Floats,
    scores: Floats,
    predict_drops: Callable[[Mask], Floats],
    risk: float,
) -> Explanation:
    """Keep a unit of each cited group, and then add units until the predicted risk is `risk`.

    Args:
        citations: those of each statement.
        supports: [statements], the probability that each is a supported claim.
        scores: [units], for the whole response.
        predict_drops: maps removals [subsets, units] to drops [subsets, statements].
        risk: the maximum probability that some supported statement keeps no source.
    """
    unit_count = len(scores)
    is_supported = supports >= _MIN_SUPPORT
    totals = predict_drops(np.ones((1, unit_count), dtype=bool))

    def predict_risks(removed: Mask) -> Floats:
        shares = removed.mean(1, keepdims=True)
        losses = LOSS_MODEL.predict_losses(predict_drops(removed), totals, shares)
        risks: Floats = 1 - (1 - is_supported * supports * losses).prod(1)
        return risks

    groups = [*_list_groups(each) for each in compress(citations, is_supported)]
    [removed] = ~build_removal_mask([_cover_groups(groups, scores)], unit_count)
    [current_risk] = predict_risks(removed[None])
    while current_risk > risk:
        candidates = removed & ~np.eye(unit_count, dtype=bool)[removed]
        risks = predict_risks(candidates)
        removed, current_risk = candidates[risks.argmin()], risks.min()
    needed = {group[0] for group in groups if len(group) == 1}
    return Explanation(
        needed=sorted(needed),
        groups=_select_disjoint_groups(groups, needed),
        sufficient=np.flatnonzero(~removed).tolist(),
        risk=float(current_risk),
    )
