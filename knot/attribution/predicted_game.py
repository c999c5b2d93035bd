"""The prediction for one record: a game over its units, and their scores."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from knot.attribution.ngram_game import NgramGame
from knot.attribution.posterior import DependencyPosterior
from knot.attribution.shapley import average_duplicate_scores, compute_shapley
from knot.features.extractor import NetworkInputs
from knot.models.heads import TwoSidedHead
from knot.models.network import Analysis, Network
from knot.records import Floats, Mask

_MAX_BATCH_SUBSETS = 16_384
# A refusal needs no unit, so its values stay below the 0.5 at which a unit counts as needed.
_MAX_REFUSAL_SENSITIVITY = 0.45


class PredictedGame:
    """Maps removed subsets of one record's units to the probability that the answer changes.

    Removing a unit outside the shortlist has no effect. If the encoder does not support the
    record's language, an `NgramGame` replaces the network.

    Args:
        network: the estimator.
        analysis: its analysis of this record alone, with a batch dimension of 1.
        inputs: the inputs that `analysis` was computed from.
        texts: the record's units.
    """

    def __init__(
        self, network: Network, analysis: Analysis, inputs: NetworkInputs, texts: Sequence[str]
    ) -> None:
        self._network, self._analysis, self._texts = network, analysis, texts
        self._shortlist, self._priority = inputs.shortlist, inputs.priority
        self._max_value = _MAX_REFUSAL_SENSITIVITY if inputs.is_refusal else None
        self._fallback = NgramGame(inputs.fallback) if inputs.fallback else None

    def __call__(self, removed: Mask) -> Floats:
        """Return [subsets] for `removed` [subsets, units]."""
        if self._fallback:
            return self._fallback(removed)
        return self._predict_shortlist(removed[:, self._shortlist])

    @torch.no_grad()
    def _predict_shortlist(self, removed: Mask) -> Floats:
        states, gates, _ = self._analysis
        batches = torch.from_numpy(removed).to(states.device)[None].split(_MAX_BATCH_SUBSETS, 1)
        values = torch.cat([self._network.head(states, gates, batch)[0][0] for batch in batches])
        # The absolute value turns -0.0 into 0.0.
        return values.abs().cpu().numpy().astype(np.float64).clip(max=self._max_value)

    def _compute_shortlist_scores(self) -> torch.Tensor:
        network, (states, gates, ranks) = self._network, self._analysis
        if not isinstance(network.head, TwoSidedHead):
            none_removed = torch.zeros_like(gates[:, None], dtype=torch.bool)
            return network.combine_scores(network.head(states, gates, none_removed)[1], ranks)
        values = compute_shapley(self._predict_shortlist, len(self._shortlist)).clip(0, 1)
        # Shapley values are shares, and so is the distribution that the rank head learns.
        shares = (ranks / network.settings.loss.temperature).softmax(-1)
        return network.combine_scores(torch.from_numpy(values).to(gates)[None], shares)

    @cached_property
    @torch.no_grad()
    def scores(self) -> Floats:
        """The score of each unit, in [0, 1]. Identical units have equal scores."""
        if self._fallback:
            return average_duplicate_scores(self._fallback.scores, self._texts)
        shortlist_scores = self._compute_shortlist_scores()[0].cpu().double().numpy()
        # The other units rank below the shortlist, in the order of their priority.
        priority_gaps = (self._priority - self._priority[self._shortlist].min()).clip(max=0)
        scores = shortlist_scores.min() / (2 - priority_gaps)
        scores[self._shortlist] = shortlist_scores
        return average_duplicate_scores(scores, self._texts)

    @torch.no_grad()
    def create_posterior(self) -> DependencyPosterior:
        """Return this prediction as a prior that teacher answers can update."""
        if self._fallback:
            return self._fallback.create_posterior()
        head, unit_count = self._network.head, len(self._texts)
        if not isinstance(head, TwoSidedHead):
            return DependencyPosterior(np.zeros((unit_count, 0)), np.zeros(0), self.scores)
        factors = head.compute_factors(self._analysis.states, self._analysis.gates)
        coverage = np.zeros((unit_count, factors.need.shape[1]))
        coverage[self._shortlist] = factors.coverage[0].cpu().numpy()
        return DependencyPosterior(coverage, factors.need[0].cpu().double().numpy(), self.scores)
