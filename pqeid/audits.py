"""Score a plan's prompts and compute dividends, Shapley values and certificates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pqeid.bounds import (
    Bound,
    RadiusRule,
    Sampled,
    WorstCase,
    compute_sampling_scale,
    require_alpha,
)
from pqeid.certificates import (
    CONDITION,
    Certificate,
    Interval,
    decide_signs,
    estimate_dividends,
    require_margin,
)
from pqeid.games import as_scores
from pqeid.indices import shapley
from pqeid.orders import compute_dividend_by_order, is_enumerated
from pqeid.passages import Passage
from pqeid.plan import Plan
from pqeid.shapley_sampling import estimate_shapley
from pqeid.tables import Coalition, Floats, compute_coalition_sizes, to_mask

Scorer = Callable[[Sequence[tuple[Passage, ...]]], ArrayLike]


@dataclass(frozen=True)
class Spread:
    """Statistics of one dividend over the presentation orders of its units.

    Attributes:
        low: the minimum.
        high: the maximum.
        std: the standard deviation.
        given: the dividend with the units in the order of the reference grouping.
    """

    low: float
    high: float
    std: float
    given: float


@dataclass(frozen=True)
class Audit:
    """The result of an audit. Coalitions are tuples of units of ``plan.family.reference``.

    Attributes:
        baseline: the score with no passages.
        values: the contrastive game of Eq. 2, for each coalition that was evaluated.
        certificates: for each non-empty coalition, its dividend and its sign or abstention.
        spreads: for each coalition whose orders were all scored; its dividend is exact.
        shapley: [m] in the reference grouping. Sampled unless ``plan.complete``, and None if
            the plan has no rounds for that.
        shapley_intervals: [m, 2], simultaneous; approximate when the values are sampled, and
            infinite when sampled orders have no declared range.
    """

    game: ClassVar[str] = "log-odds over kept units"
    condition: ClassVar[str] = CONDITION

    plan: Plan
    margin: float
    baseline: float
    values: dict[Coalition, float]
    certificates: dict[Coalition, Certificate]
    spreads: dict[Coalition, Spread]
    shapley: Floats | None
    shapley_intervals: Floats | None

    @property
    def dividends(self) -> dict[Coalition, float]:
        """Each non-empty coalition's dividend in the reference grouping."""
        return {units: certificate.value for units, certificate in self.certificates.items()}


def audit(
    plan: Plan,
    score: Scorer,
    *,
    margin: float = 0.1,
    score_range: Interval | None = None,
    alpha: float = 0.05,
    bound: Bound = "narrowest",
) -> Audit:
    """Score the prompts of ``plan`` in one batch and certify the signs of the dividends.

    Args:
        plan: the result of :func:`plan_audit`.
        score: a deterministic function from prompts to the log-odds [prompts] of one candidate
            answer against the other.
        margin: the magnitude, in log-odds, that a dividend must exceed to get a sign.
        score_range: lower and upper bounds of every score. Without them, a dividend that
            depends on sampled orders gets no sign.
        alpha: the error level for the signs, and separately for the Shapley intervals.
        bound: ``"narrowest"`` for the tightest valid bound, or ``"paper"`` for Eqs. 9-10.
    """
    require_margin(margin)
    require_alpha(alpha)
    error: Sampled | WorstCase = WorstCase(0.0)
    sampled_scale = math.inf
    if score_range is not None:
        error = Sampled(*score_range, 1 if isinstance(plan.orders, str) else plan.orders, alpha)
        if plan.orders != "fixed":
            sampled_scale = float(compute_sampling_scale(error))
    scale_by_size = [
        0.0 if is_enumerated(size, plan.orders) else sampled_scale
        for size in range(plan.max_order + 1)
    ]
    test_count = sum(map(len, plan._coalition_prompts))
    rule = RadiusRule.from_error_model(error, bound, sum_count=test_count, score_count=test_count)

    scores = as_scores(score(plan.prompts), plan.calls)
    if score_range and not score_range[0] <= scores.min() <= scores.max() <= score_range[1]:
        raise ValueError(
            f"scores range from {scores.min()} to {scores.max()}, outside score_range={score_range}"
        )

    score_list = scores.tolist()
    means = [
        {
            units: math.fsum(score_list[p] for p in indices) / len(indices)
            for units, indices in game.items()
        }
        for game in plan._coalition_prompts
    ]
    estimates = [
        estimate_dividends(game, {units: scale_by_size[len(units)] for units in game}, rule)
        for game in means
    ]
    baseline = means[0][()]
    values = {units: mean - baseline for units, mean in means[0].items()}
    shapley_estimate: tuple[Floats, Floats] | None
    if plan.complete:
        rule = RadiusRule.from_error_model(
            error, bound, sum_count=plan.max_order, score_count=1 << plan.max_order
        )
        shapley_estimate = _compute_complete_shapley(
            values, scale_by_size, rule, fixed=plan.orders == "fixed"
        )
    else:
        shapley_estimate = _estimate_sampled_shapley(plan, values, scores, alpha)
    shapley_values = intervals = None
    if shapley_estimate is not None:
        shapley_values, radii = shapley_estimate
        intervals = np.stack([shapley_values - radii, shapley_values + radii], axis=1)
    return Audit(
        plan=plan,
        margin=margin,
        baseline=baseline,
        values=values,
        certificates=decide_signs(plan.family, estimates[0], estimates, margin),
        spreads=_compute_spreads(plan, scores),
        shapley=shapley_values,
        shapley_intervals=intervals,
    )


def _compute_spreads(plan: Plan, scores: Floats) -> dict[Coalition, Spread]:
    scores_by_order = {
        units: scores[indices]
        for units, indices in plan._coalition_prompts[0].items()
        if is_enumerated(len(units), plan.orders)
    }
    spreads = {}
    for units in filter(None, scores_by_order):
        values = compute_dividend_by_order(units, scores_by_order)
        spreads[units] = Spread(*map(float, (values.min(), values.max(), values.std(), values[0])))
    return spreads


def _compute_complete_shapley(
    values: dict[Coalition, float], scale_by_size: list[float], rule: RadiusRule, *, fixed: bool
) -> tuple[Floats, Floats]:
    """Return the Shapley values [m] and their radii [m], given every coalition's value."""
    unit_count = len(scale_by_size) - 1
    table = np.empty(1 << unit_count)
    table[[to_mask(coalition) for coalition in values]] = list(values.values())
    # A fixed order defines its own game, whose Shapley values are exact.
    if fixed or math.isinf(scale_by_size[-1]):
        return shapley(table), np.full(unit_count, 0.0 if fixed else math.inf)
    scales = np.array(scale_by_size)[compute_coalition_sizes(unit_count)]
    return shapley(table), rule.compute_shapley_radii(scales)


def _estimate_sampled_shapley(
    plan: Plan, values: dict[Coalition, float], scores: Floats, alpha: float
) -> tuple[Floats, Floats] | None:
    if not plan._shapley_steps:
        return None
    marginals: list[list[float]] = [[] for _ in plan.family.reference]
    for unit, before, after in plan._shapley_steps:
        marginals[unit].append(scores[after] - scores[before])
    return estimate_shapley(values, marginals, alpha)
