"""Necessary units, redundant groups and a sufficient set, from a predicted game."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from knot.attribution.protocol import Attribution
from knot.attribution.result_fields import RecordResult
from knot.attribution.shapley import enumerate_subsets, expand_mask
from knot.errors import KnotError
from knot.records import Floats, Mask
from knot.text.bm25 import argsort_descending

DEFAULT_RISK = 0.15
_EXHAUSTIVE_UNITS = 10


class _ExplanationFields(NamedTuple):
    needed: list[int]
    groups: list[list[int]]
    sufficient: list[int]
    risk: float


class Explanation(_ExplanationFields, RecordResult):
    """The structure of an answer's dependence on its units, which are given by index.

    Attributes:
        needed: units whose removal alone probably changes the answer.
        groups: redundant units: the answer probably changes only if a whole group is removed.
        sufficient: the smallest set found that is predicted to preserve the answer by itself.
        risk: the predicted sensitivity of removing all units outside `sufficient`. For a long
            response, the probability that a supported statement then has no source.
    """


def check_risk(risk: float) -> None:
    """Raise `KnotError` unless `risk` is a probability."""
    if not isinstance(risk, int | float) or not 0 <= risk <= 1:
        raise KnotError(f"risk must be a number from 0 to 1; got {risk!r}")


def _find_smallest_set(
    compute_margins: Callable[[Mask], Floats], order: Sequence[int], unit_count: int
) -> list[int] | None:
    """Return the smallest set with a non-negative margin; the largest margin breaks ties.

    The candidates are all subsets of the first units in `order`, and its longer prefixes.
    """
    top_units = order[:_EXHAUSTIVE_UNITS]
    subsets = expand_mask(enumerate_subsets(len(top_units)), top_units, unit_count)
    prefixes = expand_mask(np.tri(len(order), dtype=bool)[_EXHAUSTIVE_UNITS:], order, unit_count)
    candidates = np.vstack([subsets, prefixes])
    margins = compute_margins(candidates)
    best = np.lexsort([-margins.round(6), candidates.sum(1), margins < 0])[0]
    return None if margins[best] < 0 else np.flatnonzero(candidates[best]).tolist()


def explain_attribution(attribution: Attribution, risk: float = DEFAULT_RISK) -> Explanation:
    """Explain `attribution`. `risk` bounds the predicted sensitivity of the sufficient set."""
    game, unit_count = attribution.predict_sensitivity, len(attribution.scores)
    order = argsort_descending(attribution.scores.tolist())
    sufficient = _find_smallest_set(lambda kept: risk - game(~kept), order, unit_count) or []
    critical_sets = []
    while units := _find_smallest_set(lambda removed: game(removed) - 0.5, order, unit_count):
        critical_sets.append(units)
        order = [i for i in order if i not in units]
    return Explanation(
        needed=[units[0] for units in critical_sets if len(units) == 1],
        groups=[units for units in critical_sets if len(units) > 1],
        sufficient=sufficient,
        risk=float(game(~np.isin(np.arange(unit_count), sufficient)[None])[0]),
    )
