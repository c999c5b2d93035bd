"""Group a record's passages, and plan the highest-order audit that fits the call budget."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import pqeid
from knot.audit.contrast import CALLS_PER_PROMPT
from knot.config import AuditOptions
from knot.errors import KnotError
from knot.records import Record


class AuditDesign(NamedTuple):
    """The pairwise links between a record's passages, and the prompts to score."""

    linkage: pqeid.Linkage
    plan: pqeid.Plan
    calls_per_prompt: int

    @property
    def calls(self) -> int:
        return self.calls_per_prompt * self.plan.calls


def design_audit(
    record: Record,
    answers: Sequence[str],
    options: AuditOptions,
    seed: int,
    calls_per_prompt: int = CALLS_PER_PROMPT,
) -> AuditDesign:
    """Plan the audit of `record` without a teacher call.

    Args:
        record: A record with at least one passage.
        answers: The candidate answers, or none if they are not known yet.
        options: The budget, the maximum order and the grouping threshold.
        seed: The seed of the sampled Shapley values.
        calls_per_prompt: The teacher calls that score one ordered set of units.

    Raises:
        KnotError: The provenance is invalid, or even order 1 exceeds a limit.
    """
    passages = [dict(unit) for unit in record.passages]
    constraints = {name: _get_constraint(record, name) for name in ("must_link", "cannot_link")}
    try:
        linkage = pqeid.link(passages, answers=answers, **constraints)
        family = linkage.family(threshold=options.threshold)
    except (ValueError, TypeError) as error:
        raise KnotError(str(error)) from None
    plan = _plan_prompts(passages, family, options, seed, calls_per_prompt)
    return AuditDesign(linkage, plan, calls_per_prompt)


def _get_constraint(record: Record, name: str) -> Any:
    pairs = getattr(record, name, ())
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise KnotError(f"{name} must be a list of pairs, such as [[0, 1]]; got {pairs!r:.60}")
    return pairs


def _plan_prompts(
    passages: list[dict[str, Any]],
    family: pqeid.Family,
    options: AuditOptions,
    seed: int,
    calls_per_prompt: int,
) -> pqeid.Plan:
    unit_count = len(family.reference)
    if (min_calls := calls_per_prompt * (unit_count + 1)) > options.max_calls:
        raise KnotError(
            f"{unit_count} units take at least {min_calls:,} calls, which exceeds "
            f"audit.max_calls={options.max_calls}; raise it, or give fewer passages"
        )
    create_plan = partial(
        pqeid.plan_audit,
        passages,
        family,
        max_order=options.max_order,
        budget=options.max_calls // calls_per_prompt,
        seed=seed,
    )
    try:
        without_shapley = create_plan(shapley_rounds=0, allow_untested=True)
    except pqeid.TooManyCallsError:
        raise KnotError(
            f"{unit_count} units in {len(family.partitions):,} groupings are too many to compare; "
            "lower audit.threshold, add must_link or cannot_link pairs, or give fewer passages"
        ) from None
    try:
        with_shapley = create_plan(shapley_rounds=options.shapley_rounds)
    except pqeid.TooManyCallsError:
        return without_shapley
    # Pair dividends have priority over sampled Shapley values.
    keeps_pairs = with_shapley.max_order >= min(2, without_shapley.max_order)
    return with_shapley if keeps_pairs else without_shapley
