"""Select the removals that a likelihood teacher scores, all in one batch."""

from collections.abc import Sequence

import numpy as np

from knot.attribution.adaptive_sampling import check_budget
from knot.attribution.coverage_game import CoverageGame
from knot.attribution.graded_process import compute_kernel, compute_prior_relevance
from knot.attribution.shapley import enumerate_subsets
from knot.records import Floats, Mask
from knot.text.sentences import Span

_CANDIDATE_COUNT = 1024
# The first removals are optimized jointly, the next ones one at a time, and the others are random.
_MAX_EXCHANGE_COUNT, _MAX_GREEDY_COUNT = 16, 64
_EXCHANGE_PASSES = 3
# After each block of this many removals, one more keeps only a few units.
_SMALL_CONTEXT_PERIOD = 16
# The prior variance of a constant term, relative to the kernel's.
_OFFSET_VARIANCE = 1.0
# Up to this number of units, the candidates are sampled from a list of all subsets.
_MAX_ENUMERATED_UNITS = 13
# The noise variance, relative to the kernel's, grows with this power of the removed fraction.
_MIN_NOISE_VARIANCE, _MAX_NOISE_VARIANCE, _NOISE_EXPONENT = 0.02, 4.0, 6


def _sample_removals(unit_count: int, count: int) -> Mask:
    """Return up to `count` distinct removals. Only the first is empty, and none is complete."""
    rng = np.random.default_rng(0)
    if unit_count <= _MAX_ENUMERATED_UNITS:
        subsets = enumerate_subsets(unit_count)
        return np.vstack([subsets[:1], rng.permutation(subsets[1:-1])])[:count]
    rows = {bytes(unit_count): None}
    while len(rows) < count:
        batch = rng.random((_CANDIDATE_COUNT, unit_count)) < rng.beta(8, 8, (_CANDIDATE_COUNT, 1))
        rows |= dict.fromkeys(map(bytes, batch[~batch.all(1)]))
    return np.frombuffer(b"".join(rows), dtype=bool).reshape(-1, unit_count)[:count]


def _compute_noise_variances(removed: Mask) -> Floats:
    """Return [subsets]. A prompt with few units left says little about the other subsets."""
    variances: Floats = (
        _MIN_NOISE_VARIANCE + _MAX_NOISE_VARIANCE * removed.mean(1) ** _NOISE_EXPONENT
    )
    return variances


class _VarianceCriterion:
    """The reduction, by one more observation, of the posterior variance among all subsets.

    It is a candidate's squared covariance with the centered subsets, divided by its own variance.
    The mean over subsets of a product of two kernels is a kernel with relevances `log(cosh(r))`,
    so no subset is enumerated. Its constant factor is omitted.
    """

    def __init__(self, candidates: Mask, relevance: Floats) -> None:
        self._candidates, self._relevance = candidates, relevance
        self._noise = _compute_noise_variances(candidates)
        self._squared_mean = np.prod((1 + 1 / np.cosh(relevance)) / 2)
        self._rows: dict[int, Floats] = {}

    def _compute_rows(self, index: int) -> Floats:
        """Return [2, candidates]: the prior covariances with `index`, and the mean products."""
        if index not in self._rows:
            pair = self._candidates[[index]], self._candidates
            covariances = compute_kernel(*pair, self._relevance) + _OFFSET_VARIANCE
            products = compute_kernel(*pair, np.log(np.cosh(self._relevance))) - self._squared_mean
            self._rows[index] = np.vstack([covariances, products])
        return self._rows[index]

    def compute_gains(self, indices: list[int]) -> Floats:
        """Return the reductions [candidates] after observing `indices`, whose own are -inf."""
        covariances, products = np.stack(list(map(self._compute_rows, indices)), axis=1)
        weights = (
            np.linalg.inv(covariances[:, indices] + np.diag(self._noise[indices])) @ covariances
        )
        changes = ((products[:, indices] @ weights - 2 * products) * weights).sum(0)
        variances = 1 + _OFFSET_VARIANCE + self._noise - (weights * covariances).sum(0)
        gains: Floats = (1 - self._squared_mean + changes) / variances
        gains[indices] = -np.inf
        return gains


def _select_candidates(criterion: _VarianceCriterion, count: int) -> list[int]:
    """Return the indices of `count` candidates, starting with 0, by greedy and exchange steps."""
    indices = [0]
    while len(indices) < count:
        indices.append(int(criterion.compute_gains(indices).argmax()))
        if len(indices) == min(count, _MAX_EXCHANGE_COUNT):
            for _ in range(_EXCHANGE_PASSES * (len(indices) - 1)):
                del indices[1]
                indices.append(int(criterion.compute_gains(indices).argmax()))
    return indices


def _insert_small_contexts(removals: Mask) -> Mask:
    """Interleave removals that keep a log-uniform number of units, keeping the number of rows.

    Shapley values weight all context sizes equally, but almost all subsets are near half size.
    """
    rng, unit_count = np.random.default_rng(1), removals.shape[1]
    rows: dict[bytes, Mask] = {}
    for index, row in enumerate(removals):
        if index and index % _SMALL_CONTEXT_PERIOD == 0:
            small = rng.permutation(unit_count) >= int((unit_count / 2) ** rng.random())
            rows[bytes(small)] = small
        rows[bytes(row)] = row
    return np.array(list(rows.values())[: len(removals)])


def select_removals(game: CoverageGame, spans: Sequence[Span], calls: int) -> Mask:
    """Return the distinct removals [min(calls, 2^units), units] to score. The first is empty.

    From 16 calls on, a larger budget includes the removals of a smaller one. All units are removed
    only if `calls` covers all subsets, since a prompt with no context says little about the others.

    Args:
        game: The estimator's prediction.
        spans: The character offsets of the statements.
        calls: The number of teacher calls, including the one with the full context.
    """
    unit_count = game.coverage.shape[1]
    check_budget(calls, unit_count)
    if calls >= 2**unit_count:
        return enumerate_subsets(unit_count)
    if calls <= 1:
        return np.zeros((calls, unit_count), dtype=bool)
    response_span = (0, max((end for _, end in game.word_spans), default=0))
    relevances = list(map(compute_prior_relevance, game.compute_shapley([*spans, response_span])))
    # The response counts as much as all statements, each of which counts equally.
    relevance = (relevances[-1] + np.mean(relevances[:-1] or relevances, axis=0)) / 2
    removals = _sample_removals(unit_count, max(calls, _CANDIDATE_COUNT))
    criterion = _VarianceCriterion(removals[:_CANDIDATE_COUNT], relevance)
    indices = _select_candidates(criterion, min(calls, _MAX_GREEDY_COUNT))
    removals = np.vstack([removals[indices], np.delete(removals, indices, axis=0)])[:calls]
    return _insert_small_contexts(removals)
