"""The predicted game of a record in a language that the encoder does not support."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.special import softmax

from knot.attribution.posterior import DependencyPosterior
from knot.features.ngrams import FallbackInputs, SourceEstimate, estimate_sources
from knot.features.response import has_refusal
from knot.records import Floats, Mask
from knot.text.tokenization import normalize_text

# The probability that the answer changes when its source is lost. These are not fitted to labels.
_DEPENDENCE_WITHOUT_RESPONSE = 0.85
_DEPENDENCE_OF_REFUSAL = 0.1
_MIN_DEPENDENCE, _MAX_DEPENDENCE = 0.5, 0.95  # At a statement coverage of 0 and of 1.
# A unit replaces a source if both cover the statement and its logit is not far below.
_MIN_BACKUP_COVERAGE = 0.8
_MAX_BACKUP_GAP = 2.5
_BACKUP_RELIABILITY = 0.9


class _Dependencies(NamedTuple):
    """Mutually exclusive hypotheses, each that a statement is lost with a given set of units."""

    unit_sets: Mask  # [hypotheses, units]
    probabilities: Floats  # [hypotheses]

    def compute_loss_probability(self, removed: Mask) -> Floats:
        kept_counts = (~removed).astype(np.float32) @ self.unit_sets.T.astype(np.float32)
        probabilities: Floats = (kept_counts == 0) @ self.probabilities
        return probabilities

    def compute_shapley_values(self) -> Floats:
        values: Floats = self.probabilities / self.unit_sets.sum(1) @ self.unit_sets
        return values


def _build_dependencies(estimate: SourceEstimate, is_copy: Mask, is_refusal: bool) -> _Dependencies:
    """Each unit is a possible source, with two hypotheses: its backups replace it, or they fail."""
    logits, coverage = estimate
    dependence = _DEPENDENCE_OF_REFUSAL if is_refusal else _DEPENDENCE_WITHOUT_RESPONSE
    with_backups = is_copy
    if coverage is not None:
        dependence = _MIN_DEPENDENCE + (_MAX_DEPENDENCE - _MIN_DEPENDENCE) * math.sqrt(
            coverage.max()
        )
        covers = coverage >= _MIN_BACKUP_COVERAGE
        is_close = logits >= logits[:, None] - _MAX_BACKUP_GAP
        with_backups = is_copy | (covers & covers[:, None] & is_close)
    return _Dependencies(
        np.vstack([with_backups, np.eye(len(logits), dtype=bool)]),
        dependence * np.kron([_BACKUP_RELIABILITY, 1 - _BACKUP_RELIABILITY], softmax(logits)),
    )


class NgramGame:
    """The answer changes if any of its statements loses its source and all backups of it.

    Args:
        inputs: the record, with or without its response.

    Attributes:
        scores: [units], the statements' Shapley values, scaled to sum to the value of removing
            all units. With one statement or no response, they are this game's Shapley values.
    """

    def __init__(self, inputs: FallbackInputs) -> None:
        keys = {key: index for index, key in enumerate(map(normalize_text, inputs.record.texts))}
        groups = np.array([keys[normalize_text(text)] for text in inputs.record.texts])
        self._statements = [
            _build_dependencies(estimate, groups == groups[:, None], has_refusal(inputs.record))
            for estimate in estimate_sources(inputs)
        ]
        values = np.sum([statement.compute_shapley_values() for statement in self._statements], 0)
        self.scores: Floats = values / values.sum() * self(np.ones((1, len(groups)), dtype=bool))

    def __call__(self, removed: Mask) -> Floats:
        """Return the probability that the answer changes, for `removed` [subsets, units]."""
        losses = np.array([each.compute_loss_probability(removed) for each in self._statements])
        changes: Floats = 1 - (1 - losses).prod(0)
        return changes

    def create_posterior(self) -> DependencyPosterior:
        """Return this prediction as a prior that teacher answers can update."""
        unit_sets, probabilities = map(np.concatenate, zip(*self._statements, strict=True))
        return DependencyPosterior(unit_sets.T.astype(np.float64), probabilities, self.scores)
