"""Error models for coalition scores, and the simultaneous bounds they allow (Eqs. 8-11)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from pqeid.indices import compute_shapley_weights, compute_weighted_sums, shapley
from pqeid.tables import Coalition, Floats, as_table, count_units
from pqeid.transform import compute_truncated_subset_sums

Bound = Literal["narrowest", "paper"]


@dataclass(frozen=True)
class WorstCase:
    """Each raw score has an absolute error of at most ``radius``.

    Attributes:
        radius: one number, or one for each coalition [2**m]. 0 declares exact scores.
    """

    radius: ArrayLike

    def __post_init__(self) -> None:
        radius = np.asarray(self.radius, dtype=np.float64)
        if not (np.isfinite(radius) & (radius >= 0)).all():
            raise ValueError(f"radius must be finite and not negative, got {radius}")


@dataclass(frozen=True)
class Sampled:
    """Each raw score is the mean of independent draws that lie in ``[low, high]``.

    Repeated calls of a deterministic model are one draw, however many are made.

    Attributes:
        low: the lower bound of a draw.
        high: the upper bound of a draw.
        samples: draws for each coalition; one number, or [2**m].
        alpha: the maximum probability that any bound of one call fails.
        shared: coalitions reuse each other's draws or random numbers, which widens the bound.
    """

    low: float
    high: float
    samples: ArrayLike
    alpha: float = 0.05
    shared: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(
                f"sampled scores need a finite range with low < high, got [{self.low}, {self.high}]"
            )
        samples = np.asarray(self.samples, dtype=np.float64)
        if not (np.isfinite(samples) & (samples >= 1)).all():
            raise ValueError(f"samples must be finite and at least 1, got {samples}")
        require_alpha(self.alpha)


ErrorModel = WorstCase | Sampled


@dataclass(frozen=True)
class RadiusRule:
    """A signed sum's radius is ``factor`` times the ``power``-norm of its terms' scales."""

    factor: float
    power: int
    includes_baseline: bool

    @classmethod
    def from_error_model(
        cls, error: ErrorModel, bound: Bound, *, sum_count: int, score_count: int
    ) -> RadiusRule:
        """Return a simultaneous bound for ``sum_count`` signed sums of ``score_count`` scores."""
        if bound not in ("narrowest", "paper"):
            raise ValueError(f"bound must be 'narrowest' or 'paper', got {bound!r}")
        is_paper_bound = bound == "paper"
        if isinstance(error, WorstCase):
            return cls(1.0, 1, is_paper_bound)
        # Sub-Gaussian scales add in quadrature when independent and linearly otherwise, so one
        # Hoeffding bound covers each sum, and the union bound runs over sums instead of scores.
        power = 1 if is_paper_bound or error.shared else 2
        event_count = (
            score_count
            if is_paper_bound
            else min(sum_count, score_count)
            if error.shared
            else sum_count
        )
        return cls(
            math.sqrt(math.log(2 * max(event_count, 1) / error.alpha)), power, is_paper_bound
        )

    def compute_dividend_radii(self, scales: Mapping[Coalition, float]) -> dict[Coalition, float]:
        """Return the radius of each coalition's dividend, given every subset's scale."""
        sums = compute_truncated_subset_sums(
            {s: scale**self.power for s, scale in scales.items()}, 1
        )
        if self.includes_baseline:
            sums = {s: total + (2 ** len(s) - 2) * scales[()] for s, total in sums.items() if s}
        return {s: self.factor * total ** (1 / self.power) for s, total in sums.items()}

    def compute_shapley_radii(self, scales: Floats) -> Floats:
        """Return the radius [m] of each Shapley value, given every coalition's scale [2**m]."""
        if self.includes_baseline:
            scales = np.concatenate([[0.0], scales[1:] + scales[0]])
        inside, outside = compute_shapley_weights(count_units(scales))
        sums = compute_weighted_sums(scales**self.power, inside**self.power, outside**self.power)
        radii: Floats = self.factor * sums ** (1 / self.power)
        return radii


def shapley_intervals(
    values: ArrayLike, error: ErrorModel, *, bound: Bound = "narrowest"
) -> Floats:
    """Return simultaneous lower and upper bounds [m, 2] of the Shapley values.

    Args:
        values: the estimated game table [2**m].
        error: the error model of its scores.
        bound: ``"narrowest"`` for the tightest valid bound, or ``"paper"`` for Eqs. 9-11.
    """
    table = as_table(values)
    rule = RadiusRule.from_error_model(
        error, bound, sum_count=count_units(table), score_count=len(table)
    )
    centers, radii = shapley(table), rule.compute_shapley_radii(compute_table_scales(table, error))
    return np.stack([centers - radii, centers + radii], axis=1)


def compute_table_scales(table: Floats, error: ErrorModel) -> Floats:
    """Validate ``error`` against ``table`` and return each score's error scale [2**m]."""
    if isinstance(error, WorstCase):
        scales = np.asarray(error.radius, dtype=np.float64)
    elif isinstance(error, Sampled):
        # Only the range can be checked, because the baseline may have been subtracted.
        if (span := np.ptp(table)) > (error.high - error.low) * (1 + 1e-9):
            raise ValueError(
                f"the scores span {span}, more than the range [{error.low}, {error.high}]"
            )
        scales = compute_sampling_scale(error)
    else:
        raise TypeError(f"error must be WorstCase or Sampled, got {error!r}")
    if scales.ndim and scales.shape != table.shape:
        raise ValueError(f"the error model has shape {scales.shape}, the table {table.shape}")
    return np.broadcast_to(scales, table.shape)


def compute_sampling_scale(error: Sampled) -> Floats:
    """Return Eq. 9 without its logarithmic factor, which depends on the number of bounds."""
    return np.asarray((error.high - error.low) / np.sqrt(2 * np.asarray(error.samples, float)))


def require_alpha(alpha: float) -> None:
    """Raise ``ValueError`` unless ``alpha`` is in (0, 1)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, got {alpha}")
