"""A posterior over the sets of units that an answer depends on, updated by teacher answers.

The answer changes when all units of some *critical set* are removed. The two-sided head defines a
distribution over critical sets, so the prior is a large sample from it. Identifying the true sets
from removals is noisy group testing, solved here by belief propagation.
"""

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import expit, log_expit

from knot.records import Floats, Mask

_PRIOR_SAMPLES, _EXPANSION_SAMPLES = 6000, 600
# The expected number of critical sets that the estimator does not predict, and their mean size.
_BACKGROUND_RATE, _BACKGROUND_SIZE = 0.4, 2.5
# A change implies a removed critical set. The converse fails if a competing unit is removed too.
_FALSE_POSITIVE_RATE, _FALSE_NEGATIVE_RATE = 1e-9, 0.05
_SIZE_PENALTY = 0.25
_ITERATIONS = 20
_MAX_EXPANSIONS_PER_BATCH = 4
_MAX_TOP_SETS, _MAX_STORED_SETS = 1000, 20_000


def _compute_containment(sets: Mask, removed: Mask) -> Mask:
    """Return [subsets, sets]: whether each row of `removed` contains each of `sets`."""
    contains: Mask = (~removed).astype(np.float32) @ sets.T.astype(np.float32) == 0
    return contains


class DependencyPosterior:
    """A game that predicts answer changes, and is updated by `observe_changes`.

    Args:
        coverage: [units, factors], the probability that a unit covers a factor.
        need: [factors], the probability that the answer requires a factor.
        scores: [units], the estimator's unit scores.
    """

    def __init__(self, coverage: Floats, need: Floats, scores: Floats) -> None:
        self._rng = np.random.default_rng(0)
        roots = np.sqrt(scores.clip(min=1e-9))
        self._unit_weights = 0.7 * roots / roots.sum() + 0.3 / len(scores)
        self.removed: Mask = np.zeros((0, len(scores)), dtype=bool)
        self.changed: Floats = np.zeros(0)
        self._sets, self._rates = self.removed, np.zeros(0)
        hazards = -np.log1p(-need.clip(max=0.999))
        background = self._sample_background(self._unit_weights, _PRIOR_SAMPLES)
        self._add_sets(background, _BACKGROUND_RATE if hazards.any() else 2)
        if hazards.any():
            factors = self._rng.choice(len(need), _PRIOR_SAMPLES, p=hazards / hazards.sum())
            samples = self._rng.random((_PRIOR_SAMPLES, len(scores))) < coverage.T[factors]
            self._add_sets(samples, hazards.sum())
        self._propagate_beliefs()

    def _add_sets(self, samples: Mask, total_rate: float) -> None:
        """Add candidate critical sets, of which `total_rate` are expected to be true."""
        rates = np.append(self._rates, np.full(len(samples), total_rate / len(samples)))
        sets = np.vstack([self._sets, samples])
        indices: dict[bytes, int] = {}
        groups = [indices.setdefault(bytes(row), len(indices)) for row in np.packbits(sets, 1)]
        sets, totals = sets[np.unique(groups, return_index=True)[1]], np.bincount(groups, rates)
        self._sets, self._rates = sets[sets.any(1)], totals[sets.any(1)].astype(np.float64)

    def _sample_sets(self, sizes: NDArray[np.int64], weights: Floats) -> Mask:
        """Sample one set of each of `sizes`, by unit `weights` and without replacement."""
        keys = self._rng.exponential(size=(len(sizes), len(weights))) / (weights + 1e-30)
        last = np.minimum(sizes, np.count_nonzero(weights))[:, None] - 1
        return keys <= np.take_along_axis(np.sort(keys), last, 1)

    def _sample_background(self, weights: Floats, count: int) -> Mask:
        return self._sample_sets(self._rng.geometric(1 / _BACKGROUND_SIZE, count), weights)

    def observe_changes(self, removed: Mask, changed: Floats) -> None:
        """Condition on whether each row of `removed` `changed` the answer (1) or not (0).

        NaN means no answer: the removal is not selected again, and is no evidence.
        """
        self.removed = np.vstack([self.removed, removed])
        self.changed = np.append(self.changed, changed)
        for row in removed[changed > 0][:_MAX_EXPANSIONS_PER_BATCH]:
            # The critical set that caused this change may not have been sampled yet.
            share = self._unit_weights[row].sum() ** _BACKGROUND_SIZE
            samples = self._sample_background(self._unit_weights * row, _EXPANSION_SAMPLES)
            self._add_sets(samples, _BACKGROUND_RATE * share)
        self._propagate_beliefs()

    def _get_observations(self) -> tuple[Mask, Floats]:
        is_answered = ~np.isnan(self.changed)
        return self.removed[is_answered], self.changed[is_answered]

    def _propagate_beliefs(self) -> None:
        removed, changed = self._get_observations()
        rows, sets = np.nonzero(_compute_containment(self._sets, removed))
        # The likelihood of each observation if a critical set was removed, and if none was.
        if_removed = np.where(changed, 1 - _FALSE_NEGATIVE_RATE, _FALSE_NEGATIVE_RATE)[rows]
        if_intact = np.where(changed, _FALSE_POSITIVE_RATE, 1 - _FALSE_POSITIVE_RATE)[rows]
        prior = log_odds = np.log(np.expm1(self._rates))
        messages = np.zeros(len(rows))
        for _ in range(_ITERATIONS):
            absent = log_expit(messages - log_odds[sets])
            no_other = np.exp(np.bincount(rows, absent)[rows] - absent).clip(max=1)
            updates = np.log(if_removed / (if_removed * (1 - no_other) + if_intact * no_other))
            messages = (messages + updates) / 2
            log_odds = prior + np.bincount(sets, messages, len(prior))
        order = np.argsort(-log_odds, kind="stable")
        top, stored = order[:_MAX_TOP_SETS], np.sort(order[:_MAX_STORED_SETS])
        self._top_sets, self._log_odds = self._sets[top], log_odds[top]
        self._sets, self._rates = self._sets[stored], self._rates[stored]

    def select_active_units(self, max_count: int) -> list[int]:
        """Return up to `max_count` units, by descending weight in the most probable sets."""
        weights = (expit(self._log_odds) / self._top_sets.sum(1)) @ self._top_sets
        return [int(i) for i in np.argsort(-weights, kind="stable")[:max_count]]

    def __call__(self, removed: Mask) -> Floats:
        """Return the probability that each removal changes the answer, or its observed value."""
        contains = _compute_containment(self._top_sets, removed)
        probabilities = -np.expm1(contains @ log_expit(-self._log_odds))
        observed = {bytes(row): y for row, y in zip(*self._get_observations(), strict=True)}
        pairs = zip(removed, probabilities, strict=True)
        return np.array([observed.get(bytes(row), probability) for row, probability in pairs])

    def select_removals(self, count: int) -> Mask:
        """Return the `count` unobserved removals of highest variance, penalized by size."""
        sets, weights = self._top_sets, expit(self._log_odds)
        unit_count, sample_count = sets.shape[1], 200 + 2 * count
        pairs = self._rng.choice(len(sets), (2, sample_count), p=weights / weights.sum())
        first, second = sets[pairs[0]], sets[pairs[1]]
        sizes = self._rng.integers(1, unit_count + 1, sample_count)
        candidates = [sets, first | second, first & second]
        candidates += [self._sample_sets(sizes, w) for w in (self._unit_weights, weights @ sets)]
        excluded = {bytes(unit_count), *map(bytes, self.removed)}
        unique = {bytes(row): row for row in np.vstack(candidates) if bytes(row) not in excluded}
        removed = np.array(list(unique.values()), dtype=bool).reshape(-1, unit_count)
        probabilities = self(removed)
        utility = probabilities * (1 - probabilities) / removed.sum(1) ** _SIZE_PENALTY
        return removed.take(np.argsort(-utility, kind="stable")[:count], axis=0)
