"""Spend a budget of teacher calls on the most informative removals."""

from numbers import Integral

import numpy as np

import pqeid
from knot.attribution.posterior import DependencyPosterior
from knot.attribution.protocol import Attribution, Game, TabularGame
from knot.attribution.shapley import EXACT_UNITS, compute_shapley, enumerate_subsets, expand_mask
from knot.errors import KnotError
from knot.records import Floats
from knot.teachers.base import RecordRejectedError

MAX_CALLS = 4096
# After this many removals with no answer change, the next one removes all units.
_UNCHANGED_LIMIT = 3
_MAX_ACTIVE_UNITS = 48


def check_budget(calls: int, unit_count: int) -> None:
    """Raise `KnotError` unless `calls` is a valid budget for a record of `unit_count` units."""
    if isinstance(calls, bool) or not isinstance(calls, Integral) or calls < 0:
        raise KnotError(f"calls must be a non-negative integer; got {calls!r}")
    if min(calls, 2**unit_count) > MAX_CALLS:
        raise KnotError(f"calls={calls} on {unit_count} units exceeds the limit of {MAX_CALLS:,}")


def _check_any_answered(changed: Floats) -> None:
    if len(changed) and np.isnan(changed).all():
        raise RecordRejectedError(f"got no answer to any of its {len(changed)} removals")


def _attribute_exactly(posterior: DependencyPosterior, teacher_game: Game) -> Attribution:
    removed = enumerate_subsets(posterior.removed.shape[1])
    values = np.append(0.0, teacher_game(removed[1:]))
    _check_any_answered(values[1:])
    if (is_missing := np.isnan(values)).any():
        posterior.observe_changes(removed[1:], values[1:])
        values[is_missing] = posterior(removed[is_missing])
    return Attribution(pqeid.shapley(values), TabularGame(removed, values))


def refine_attribution(
    posterior: DependencyPosterior, teacher_game: Game, max_removals: int
) -> Attribution:
    """Update `posterior` with measured removals, and return its game and Shapley values.

    Args:
        posterior: the estimator's prior; it is updated in place.
        teacher_game: returns 1 for each removal that changes the teacher's answer, 0 for one
            that does not, and NaN for one that got no answer. Those are imputed by `posterior`.
        max_removals: the budget. A larger one starts with the removals of a smaller one, and one
            that covers all subsets gives the exact values.
    """
    unit_count = posterior.removed.shape[1]
    if max_removals >= 2**unit_count - 1:
        return _attribute_exactly(posterior, teacher_game)
    while (sent_count := len(posterior.changed)) < max_removals:
        # Early answers are the most informative. Later calls are batched for throughput.
        batch_size = min(1 + sent_count // 12, max_removals - sent_count)
        removed = posterior.select_removals(1 + sent_count // 12)[:batch_size]
        is_constant = sent_count == _UNCHANGED_LIMIT and not (posterior.changed > 0).any()
        if is_constant and not posterior.removed.all(1).any():
            removed = np.ones((1, unit_count), dtype=bool)
        if not len(removed):
            break
        posterior.observe_changes(removed, teacher_game(removed))
    _check_any_answered(posterior.changed)
    active_units = posterior.select_active_units(_MAX_ACTIVE_UNITS)
    scores = np.zeros(unit_count)
    scores[active_units] = compute_shapley(
        lambda removed: posterior(expand_mask(removed, active_units, unit_count)),
        len(active_units),
        max(EXACT_UNITS, int(max_removals).bit_length()),
    )
    return Attribution(scores, posterior)
