"""The dual sign certificate (Eqs. 12-13) and the structural edit radius (4.6)."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations

from numpy.typing import ArrayLike

from pqeid.bounds import Bound, ErrorModel, RadiusRule, compute_table_scales
from pqeid.games import count_coalitions, iter_coalitions
from pqeid.partitions import Family, as_target, map_coalition, map_units
from pqeid.tables import Coalition, as_table, count_units, require_memory, to_mask
from pqeid.transform import compute_truncated_subset_sums

Interval = tuple[float, float]

CONDITION = "Each certified sign assumes that the true grouping is one of those tested."

_BYTES_PER_INTERVAL = 1000


class Abstention(StrEnum):
    """Why no sign was certified. Each value is a clause for display."""

    UNITS_MERGE = "two of these units may be the same evidence"
    UNIT_SPLITS = "one of these units may be several pieces of evidence"
    GROUPINGS_DISAGREE = "the sign depends on the grouping"
    NEGLIGIBLE = "the effect is within the margin"
    UNCERTAIN = "the error bound reaches into the margin"
    UNBOUNDED = "not every presentation order was scored, and no error bound was declared"
    UNTESTED = "the call budget does not cover this unit in every grouping"


@dataclass(frozen=True)
class Certificate:
    """The sign of one dividend across a family of groupings, or the reason it has none.

    It holds only if the true grouping is in the family; see :data:`CONDITION`.

    Attributes:
        units: the target, as indices of units in the reference grouping.
        value: its dividend in the reference grouping.
        sign: 1, -1, or None to abstain.
        reason: why there is no sign, or None.
        intervals: its interval in each grouping; None where it was not compared.
    """

    units: Coalition
    value: float
    sign: int | None
    reason: Abstention | None
    intervals: tuple[Interval | None, ...]

    @property
    def interval(self) -> Interval | None:
        """L and U of Eq. 12, or None when the target does not align in every grouping."""
        return _compute_hull(self.intervals)

    def __str__(self) -> str:
        verdict = f"sign {self.sign:+d}. {CONDITION}" if self.sign else f"no sign: {self.reason}."
        return f"units {self.units}: {self.value:+.4g}, {verdict}"


def certify(
    tables: Sequence[ArrayLike],
    error: ErrorModel,
    *,
    family: Family | None = None,
    targets: Iterable[Iterable[int]] | None = None,
    margin: float = 0.0,
    bound: Bound = "narrowest",
) -> dict[Coalition, Certificate]:
    """Certify the signs of dividends simultaneously, against scoring and grouping errors.

    Args:
        tables: the estimated game [2**m] of each grouping, in the order of ``family``.
        error: the error model of the scores.
        family: the groupings. If None, ``tables`` has one game, whose grouping is assumed correct.
        targets: tuples of units, selected independently of the scores; by default all of them.
        margin: delta of Eq. 13, the magnitude that a dividend must exceed.
        bound: ``"narrowest"`` for the tightest valid bound, or ``"paper"`` for Eqs. 9-10.
    """
    require_margin(margin)
    games = [as_table(table) for table in tables]
    if family is None:
        family = Family([[[unit] for unit in range(count_units(game))] for game in games[:1]])
    sizes = [len(partition) for partition in family.partitions]
    if (table_sizes := [count_units(game) for game in games]) != sizes:
        raise ValueError(f"the groupings have {sizes} units, but the tables have {table_sizes}")
    scales = [compute_table_scales(game, error) for game in games]
    target_list, required_coalitions = _resolve_targets(targets, sizes[0], len(games))
    masks = []
    for partition in family.partitions:
        mapping = map_units(family.reference, partition)
        mapped_subsets = (
            (subset, map_coalition(subset, mapping)) for subset in required_coalitions
        )
        masks.append(
            {subset: to_mask(units) for subset, units in mapped_subsets if units is not None}
        )
    rule = RadiusRule.from_error_model(
        error,
        bound,
        sum_count=sum(target in aligned for aligned in masks for target in target_list),
        score_count=sum(map(len, masks)),
    )
    estimates = [
        estimate_dividends(
            {subset: game.item(mask) for subset, mask in aligned.items()},
            {subset: scale.item(mask) for subset, mask in aligned.items()},
            rule,
        )
        for game, scale, aligned in zip(games, scales, masks, strict=True)
    ]
    return decide_signs(family, target_list, estimates, margin)


def edit_radius(certificate: Certificate, neighbourhood: Family) -> int | None:
    """Return the largest number of grouping edits under which a dividend keeps its sign.

    Args:
        certificate: a result of :func:`certify` with ``neighbourhood`` as the family.
        neighbourhood: a result of :meth:`Linkage.neighbourhood`, whose costs are edit counts.

    Returns:
        At most the largest cost in ``neighbourhood``, or None if the interval in the reference
        grouping contains zero.
    """
    if len(certificate.intervals) != len(neighbourhood.costs):
        raise ValueError(
            f"the certificate covers {len(certificate.intervals)} groupings, "
            f"the neighbourhood {len(neighbourhood.costs)}"
        )
    pairs = list(zip(neighbourhood.costs, certificate.intervals, strict=True))
    radius = None
    for edits in range(int(max(neighbourhood.costs)) + 1):
        hull = _compute_hull([interval for distance, interval in pairs if distance <= edits])
        if hull is None or hull[0] <= 0 <= hull[1]:
            break
        radius = edits
    return radius


def estimate_dividends(
    scores: Mapping[Coalition, float], scales: Mapping[Coalition, float], rule: RadiusRule
) -> dict[Coalition, tuple[float, float]]:
    """Return the dividend and its radius for each non-empty coalition of one game."""
    radii = rule.compute_dividend_radii(scales)
    # Without a floating-point tolerance, rounding error could give a zero dividend a sign.
    rounding_scale = 4 * sys.float_info.epsilon * max(map(abs, scores.values()))
    return {
        units: (value, radii[units] + rounding_scale * len(units) * 2 ** len(units))
        for units, value in compute_truncated_subset_sums(scores, -1).items()
        if units
    }


def decide_signs(
    family: Family,
    targets: Iterable[Coalition],
    estimates: Sequence[Mapping[Coalition, tuple[float, float]]],
    margin: float,
) -> dict[Coalition, Certificate]:
    """Apply Eqs. 12-13, given each grouping's :func:`estimate_dividends`."""
    mappings = [map_units(family.reference, partition) for partition in family.partitions]
    split_units = {
        unit
        for mapping in mappings
        for unit, mapped_unit in enumerate(mapping)
        if mapped_unit is None
    }
    certificates = {}
    for target in targets:
        target_estimates = (game_estimates.get(target) for game_estimates in estimates)
        intervals = tuple(
            estimate and (estimate[0] - estimate[1], estimate[0] + estimate[1])
            for estimate in target_estimates
        )
        compared = [interval for interval in intervals if interval]
        if len(compared) == len(intervals):
            sign, reason = _decide_sign(compared, margin)
        elif all(map_coalition(target, mapping) is not None for mapping in mappings):
            sign, reason = None, Abstention.UNTESTED
        elif split_units.isdisjoint(target):
            sign, reason = None, Abstention.UNITS_MERGE
        else:
            sign, reason = None, Abstention.UNIT_SPLITS
        certificates[target] = Certificate(target, estimates[0][target][0], sign, reason, intervals)
    return certificates


def require_margin(margin: float) -> None:
    """Raise ``ValueError`` if ``margin`` is negative or not finite."""
    if not 0 <= margin < math.inf:
        raise ValueError(f"margin must be finite and not negative, got {margin}")


def _decide_sign(intervals: list[Interval], margin: float) -> tuple[int | None, Abstention | None]:
    lows, highs = zip(*intervals, strict=True)
    if min(lows) > margin:
        return 1, None
    if max(highs) < -margin:
        return -1, None
    if math.isinf(max(highs)):
        return None, Abstention.UNBOUNDED
    if -margin <= min(lows) and max(highs) <= margin:
        return None, Abstention.NEGLIGIBLE
    if max(lows) > margin >= min(highs) or min(highs) < -margin <= max(lows):
        return None, Abstention.GROUPINGS_DISAGREE
    return None, Abstention.UNCERTAIN


def _compute_hull(intervals: Sequence[Interval | None]) -> Interval | None:
    compared = [interval for interval in intervals if interval]
    if len(compared) < len(intervals):
        return None
    return min(low for low, _ in compared), max(high for _, high in compared)


def _resolve_targets(
    targets: Iterable[Iterable[int]] | None, unit_count: int, grouping_count: int
) -> tuple[list[Coalition], list[Coalition]]:
    """Return the validated targets, and every coalition that their dividends depend on."""
    bytes_per_target = grouping_count * _BYTES_PER_INTERVAL
    if targets is None:
        require_memory(
            count_coalitions(unit_count) * bytes_per_target,
            f"certifying all targets of {unit_count} units",
        )
        required_coalitions = list(iter_coalitions(unit_count, None))
        return required_coalitions[1:], required_coalitions
    target_list = list(dict.fromkeys(as_target(target, unit_count) for target in targets))
    require_memory(
        2 ** max(map(len, target_list), default=0) * bytes_per_target, "the largest target"
    )
    subsets = (
        s for t in target_list for count in range(len(t)) for s in combinations(t, count + 1)
    )
    return target_list, [(), *dict.fromkeys(subsets)]
