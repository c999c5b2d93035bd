"""Classify the dividends of a statement's game.

A log-likelihood has no threshold at which an answer is chosen, and it is additive over words: two
parts of one sentence have a dividend near 0. Findings therefore also compare *gains*, the values
of sets minus the baseline.
"""

from itertools import combinations

import pqeid
from knot.audit.findings import STRONG_EFFECT_SHARE, Signs
from knot.audit.results import Finding
from pqeid.tables import Coalition

# A unit replaces a set if it has this share of the set's gain. Paraphrases differ by up to a third.
_REPLACEMENT_SHARE = 2 / 3
# Several units are sufficient if they have this share of the largest gain.
_SUFFICIENT_SHARE = 0.75
# A unit opposes another if it removes this share of the largest gain from it.
_OPPOSITION_SHARE = 0.4


class StatementClassifier:
    """Derives findings from certified signs and from gains in the reference grouping.

    Args:
        audit: The audit of one statement, or of their sum.
        signs: The certified signs.
        full_score: The mean score of the prompts with the most passages.
        is_log_odds: The scores are log-odds, so a sufficient set must make them positive.
    """

    def __init__(
        self, audit: pqeid.Audit, signs: Signs, *, full_score: float, is_log_odds: bool
    ) -> None:
        self._audit, self._signs, self._is_log_odds = audit, signs, is_log_odds
        self._gains, self._margin = audit.values, audit.margin
        self._units = range(len(audit.plan.family.reference))
        self._max_gain = max(full_score - audit.baseline, *self._gains.values())
        effects = [abs(value) if is_log_odds else value for value in audit.dividends.values()]
        self._min_strong_effect = STRONG_EFFECT_SHARE * max(effects)
        self._complements = {units for units in signs if self._is_complementary(units)}
        self._sources = {*units for units in self._complements} | {
            unit for unit in self._units if self._is_strong(unit, sign=1)
        }

    def classify_dividend(self, units: Coalition) -> Finding | None:
        """Return the finding for the set `units`, or None if it has no role of practical size."""
        if len(units) == 1:
            return self._classify_unit(units[0])
        if units in self._complements:
            return Finding.TOGETHER
        return self._classify_pair(units) if len(units) == 2 and self._is_tested(units) else None

    def _classify_unit(self, unit: int) -> Finding | None:
        if unit in self._sources and self._signs.get((unit,)) == 1:
            is_sufficient = self._is_sufficient((unit,), _REPLACEMENT_SHARE)
            return Finding.CARRIES if is_sufficient else Finding.LEANS
        # Unrelated text often lowers a log-likelihood, so only log-odds show a contradiction.
        prefers_denial = self._is_log_odds and self._get_score((unit,)) < -self._margin
        return Finding.LEANS if prefers_denial and self._is_strong(unit, sign=-1) else None

    def _classify_pair(self, pair: Coalition) -> Finding | None:
        sign = self._signs.get(pair)
        weaker, stronger = sorted(pair, key=lambda unit: self._gains[unit,])
        if stronger not in self._sources or self._signs.get((stronger,)) != 1:
            return None
        # The loss is the sum of two dividends, so it must exceed two margins.
        loss = self._gains[stronger,] - self._gains[pair]
        if loss > max(2 * self._margin, _OPPOSITION_SHARE * self._max_gain):
            is_certified = -1 in (sign, self._signs.get((weaker,)))
            return Finding.OPPOSE if is_certified else None
        if sign is None or weaker not in self._sources:
            return None
        if sign < 0 and self._is_redundant(weaker, stronger):
            return Finding.REPEAT
        if abs(self._audit.certificates[pair].value) < self._min_strong_effect:
            return None
        return Finding.REINFORCE if sign > 0 else Finding.INTERACT

    def _get_score(self, units: Coalition) -> float:
        return self._audit.baseline + self._gains[units]

    def _is_tested(self, units: Coalition) -> bool:
        return units in self._signs and self._audit.certificates[units].interval is not None

    def _is_strong(self, unit: int, *, sign: int) -> bool:
        is_large = sign * self._gains[unit,] >= self._min_strong_effect
        return is_large and self._signs.get((unit,)) == sign

    def _is_redundant(self, first: int, second: int) -> bool:
        """Return whether either unit replaces the other."""
        gains = [self._gains[first,], self._gains[second,]]
        joint_gain = self._gains[min(first, second), max(first, second)]
        return min(gains) > max(self._margin, _REPLACEMENT_SHARE * max(joint_gain, *gains))

    def _is_needed(self, unit: int, units: Coalition) -> bool:
        """Return whether `unit` adds to the rest of `units`, none of which replaces it."""
        others = tuple(other for other in units if other != unit)
        added_gain = self._gains[units] - self._gains[others]
        is_large = added_gain >= STRONG_EFFECT_SHARE * self._gains[units]
        return (
            added_gain > self._margin
            and (is_large or self._signs.get((unit,)) == 1)
            and not any(self._is_redundant(unit, other) for other in others)
        )

    def _is_sufficient(self, units: Coalition, min_share: float) -> bool:
        """Return whether `units` has `min_share` of the largest gain and needs no other unit."""
        if self._gains[units] < min_share * self._max_gain:
            return False
        if self._is_log_odds and self._get_score(units) <= 0:
            return False
        supersets = {u: tuple(sorted((*units, u))) for u in self._units if u not in units}
        return not any(
            superset in self._gains and all(self._is_needed(u, superset) for u in superset)
            for superset in supersets.values()
        )

    def _is_complementary(self, units: Coalition) -> bool:
        """Return whether `units` is sufficient, and each of its units is certified and needed."""
        if len(units) < 2 or not all(self._is_needed(unit, units) for unit in units):
            return False
        subsets = [*combinations(units, size + 1) for size in range(len(units))]
        certified_units = {*subset for subset in subsets if self._signs.get(subset) == 1}
        return (
            len(certified_units) == len(units)
            and self._is_tested(units)
            and self._is_sufficient(units, _SUFFICIENT_SHARE)
        )
