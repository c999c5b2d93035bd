"""Derive each dividend's sign and finding from an audit's scores."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import pqeid
from knot.audit.results import Dividend, Finding, TeacherAbstention
from knot.records import Floats
from pqeid.tables import Coalition

# Below this probability the reply starts with something else, such as reasoning or a lead-in,
# and the log-odds of the two letters do not measure the teacher's choice.
MIN_LETTER_PROBABILITY = 0.01
# Any text shifts the log-odds a little. A strong unit has this share of the largest unit effect.
STRONG_EFFECT_SHARE = 0.25

Signs = Mapping[Coalition, int | None]


def certify_signs(audit: pqeid.Audit, letter_probabilities: Floats | None) -> Signs:
    """Return the signs of `audit`, omitting the sets for which the teacher replies with no letter.

    Args:
        audit: The audit of the teacher's scores.
        letter_probabilities: [prompts], the probability of either option letter; None if the game
            has no options.
    """
    signs = {units: certificate.sign for units, certificate in audit.certificates.items()}
    if letter_probabilities is None:
        return signs
    # The values of this second game are the mean letter probabilities of the coalitions.
    letters = pqeid.audit(audit.plan, lambda _: letter_probabilities)
    return {
        units: sign
        for units, sign in signs.items()
        if letters.baseline + letters.values[units] >= MIN_LETTER_PROBABILITY
    }


def build_game_fields(
    audit: pqeid.Audit, signs: Signs, classify_dividend: Callable[[Coalition], Finding | None]
) -> dict[str, Any]:
    """Return the measured fields that `AuditResult` and `StatementAudit` share."""
    dividends = [
        Dividend(
            units=units,
            value=certificate.value,
            sign=signs.get(units),
            reason=(
                certificate.reason if units in signs else TeacherAbstention.LOW_LETTER_PROBABILITY
            ),
            finding=classify_dividend(units),
            across_groupings=certificate.interval,
            across_orders=(audit.spreads[units].low, audit.spreads[units].high),
        )
        for units, certificate in audit.certificates.items()
    ]
    intervals = audit.shapley_intervals
    return {
        "margin": audit.margin,
        "baseline": audit.baseline,
        "dividends": dividends,
        "shapley": None if audit.shapley is None else audit.shapley.tolist(),
        "shapley_intervals": None if intervals is None else intervals.tolist(),
        "interaction_mass": pqeid.interaction_mass(audit.dividends),
        "interaction_mass_given_order": pqeid.interaction_mass(
            {units: spread.given for units, spread in audit.spreads.items()}
        ),
    }


def classify_answer_dividend(audit: pqeid.Audit, signs: Signs, units: Coalition) -> Finding | None:
    """Return the finding for `units` in the game of two answers, from the certified `signs`."""
    sign, unit_signs = signs.get(units), [signs.get((unit,)) for unit in units]
    max_effect = max(abs(audit.values[unit,]) for unit in range(len(audit.plan.family.reference)))
    is_strong = all(abs(audit.values[unit,]) >= STRONG_EFFECT_SHARE * max_effect for unit in units)
    if is_strong and unit_signs in ([1, -1], [-1, 1]):
        return Finding.OPPOSE
    if sign is None:
        return None

    def is_decisive(coalition: Coalition) -> bool:
        return sign * (audit.baseline + audit.values[coalition]) > audit.margin

    if len(units) == 1:
        # If the baseline already favors this answer, the unit's effect must exceed the baseline.
        exceeds_baseline = abs(audit.values[units]) > sign * audit.baseline
        is_sufficient = is_strong and exceeds_baseline and is_decisive(units)
        return Finding.CARRIES if is_sufficient else Finding.LEANS
    subsets = (subset for size in range(1, len(units)) for subset in combinations(units, size))
    if is_decisive(units) and not any(map(is_decisive, subsets)):
        return Finding.TOGETHER
    if is_strong and unit_signs == [-sign, -sign]:
        return Finding.REPEAT
    return Finding.REINFORCE if is_strong and unit_signs == [sign, sign] else Finding.INTERACT
