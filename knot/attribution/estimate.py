"""One record's predictions by both heads, and their correction by measured likelihoods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from knot.attribution.coverage_game import CoverageGame
from knot.attribution.evidence import ResponseEvidence
from knot.attribution.graded_design import select_removals
from knot.attribution.graded_posterior import GradedPosterior
from knot.attribution.posterior import DependencyPosterior
from knot.attribution.predicted_game import PredictedGame
from knot.attribution.protocol import Attribution
from knot.attribution.response import ResponseAttribution, StatementAttribution
from knot.attribution.shapley import average_duplicate_scores
from knot.attribution.support import Support
from knot.errors import KnotError
from knot.features.claim_words import MAX_RESPONSE_WORDS, ClaimWords
from knot.likelihoods import Likelihoods, build_span_matrix
from knot.models.token_head import SensitivityLink
from knot.records import Floats, Mask, Record
from knot.text.sentences import Span

# A text's scores sum to 1 - 1/e if it loses this many nats without any unit.
_BASE_NATS, _NATS_PER_WORD = 1.0, 0.3


class ResponseTooLongError(KnotError):
    """A response has more words than token coverage accepts."""


def _compute_share_factors(values: Floats, word_counts: Floats) -> Floats:
    """Return [spans, 1], which converts Shapley `values` [spans, units] in nats to shares."""
    totals = values.clip(min=0).sum(1)
    dependence = -np.expm1(-totals / (_BASE_NATS + _NATS_PER_WORD * word_counts))
    factors: Floats = (dependence / np.where(totals > 0, totals, 1))[:, None]
    return factors


@dataclass(frozen=True, eq=False)
class RecordEstimate:
    """The predictions for one record. A head runs only if a result needs it.

    Attributes:
        record: the record.
        claim: the words of its response.
        score_weight: how much token coverage counts in the scores, from 0 to 1.
        sensitivity_weight: the same for the sensitivity, before the link's own weight.
        predict_factor_game: runs the answer-change head.
        predict_coverage_game: runs the token head.
        get_link: returns the function from drops to answer change.
        predict_support: runs the entailment model and the support head.
    """

    record: Record
    claim: ClaimWords
    score_weight: float
    sensitivity_weight: float
    predict_factor_game: Callable[[], PredictedGame]
    predict_coverage_game: Callable[[], CoverageGame]
    get_link: Callable[[], SensitivityLink]
    predict_support: Callable[[ResponseEvidence], Sequence[Support]]

    @property
    def is_long(self) -> bool:
        """Whether the statements, more than the latent factors, decide what the answer needs."""
        return self.sensitivity_weight >= 0.5 and bool(self.record.texts)

    def check_length(self) -> None:
        """Raise `ResponseTooLongError` if the response is too long for token coverage."""
        if self.claim.is_too_long:
            raise ResponseTooLongError(
                f"the response to {self.record.question!r:.60} has {len(self.claim.spans):,} "
                f"words, past the limit of {MAX_RESPONSE_WORDS:,}; attribute it in parts"
            )

    @cached_property
    def coverage_game(self) -> CoverageGame:
        self.check_length()
        return self.predict_coverage_game()

    @cached_property
    def _statement_spans(self) -> list[Span]:
        return [(statement.start, statement.end) for statement in self.record.statements]

    @cached_property
    def _all_units(self) -> Mask:
        return np.ones((1, len(self.record.texts)), dtype=bool)

    def _count_words(self, spans: Sequence[Span]) -> Floats:
        counts: Floats = build_span_matrix(self.claim.spans, spans).sum(0)
        return counts

    def _convert_to_shares(self, values: Floats, word_counts: Floats) -> Floats:
        """Return the scores [spans, units] for the Shapley `values` of texts of `word_counts`."""
        shares = values.clip(min=0) * _compute_share_factors(values, word_counts)
        texts = self.record.texts
        return np.array([average_duplicate_scores(row, texts) for row in shares]).reshape(
            values.shape
        )

    def _predict_shares(self, spans: Sequence[Span]) -> Floats:
        values = self.coverage_game.compute_shapley(spans)
        return self._convert_to_shares(values, self._count_words(spans))

    @cached_property
    def scores(self) -> Floats:
        """The score of each unit for the whole response, in [0, 1]."""
        scores = np.zeros(len(self.record.texts))
        if self.score_weight < 1 and len(scores):
            scores += (1 - self.score_weight) * self.predict_factor_game().scores
        if self.score_weight > 0:
            response_span = 0, len(self.record.response or "")
            scores += self.score_weight * self._predict_shares([response_span])[0]
        return scores

    def _compute_statement_losses(
        self, predict_drops: Callable[[Mask], Floats], removed: Mask
    ) -> Floats:
        """Return [statements, subsets]: the probability that a removal loses each statement."""
        drops = torch.from_numpy(predict_drops(np.vstack([removed, self._all_units])).T)
        with torch.no_grad():
            link = self.get_link()
            drops = drops.clamp(min=0).to(link.shape.device)
            losses: Floats = link(drops[:, :-1], drops[:, -1:]).cpu().numpy()
        return losses

    def _predict_statement_drops(self, removed: Mask) -> Floats:
        """Return [subsets, statements with words]."""
        indices = np.unique(self.claim.statement_indices)
        return self.coverage_game.predict_drops(removed, self._statement_spans)[:, indices]

    def predict_sensitivity(self, removed: Mask) -> Floats:
        """Return the probability that the answer changes, for `removed` [subsets, units]."""
        if not self.record.texts:
            return np.zeros(len(removed))
        if not self.sensitivity_weight:
            return self.predict_factor_game()(removed)
        losses = self._compute_statement_losses(self._predict_statement_drops, removed)
        link_weights = self.get_link().compute_weights().tolist()
        weight = self.sensitivity_weight * link_weights[len(losses) > 1]
        changes: Floats = weight * (1 - (1 - losses).prod(0))
        if weight < 1:
            changes += (1 - weight) * self.predict_factor_game()(removed)
        return changes

    def create_attribution(self) -> Attribution:
        """Return the scores and the answer-change game of the whole response."""
        return Attribution(self.scores, self.predict_sensitivity)

    def create_posterior(self) -> DependencyPosterior:
        """Return the answer-change game as a prior. A long response's factors are statements."""
        if not self.is_long:
            return self.predict_factor_game().create_posterior()
        removed = np.vstack([~np.eye(len(self.scores), dtype=bool), self._all_units])
        losses = self._compute_statement_losses(self._predict_statement_drops, removed).T
        need = losses[-1]
        coverage = 1 - losses[:-1] / np.where(need > 0, need, 1)
        return DependencyPosterior(coverage * (need > 0), need, self.scores)

    def _create_statements(
        self, spans: Sequence[Span], shares: Floats
    ) -> list[StatementAttribution]:
        evidence = ResponseEvidence(
            self.record, self.claim, self.coverage_game, spans, shares, self.predict_support
        )
        return [StatementAttribution(evidence, index) for index in range(len(spans))]

    def attribute_statements(
        self, spans: Sequence[Span] | None = None, overall: Attribution | None = None
    ) -> ResponseAttribution:
        """Return the prediction for each of `spans`.

        Args:
            spans: character offsets in the response; by default those of its statements.
            overall: the attribution of the whole response, if a teacher's answers corrected it.
        """
        spans = self._statement_spans if spans is None else spans
        overall = overall or self.create_attribution()
        if not spans:
            return ResponseAttribution(
                self.record, overall, [], False, lambda removed: np.zeros((len(removed), 0))
            )
        game = self.coverage_game.prune_units(self._statement_spans)
        shares, word_counts = self._predict_shares(spans), self._count_words(spans)
        shares[word_counts == (len(self.claim.spans) or -1)] = overall.scores.clip(min=0)
        return ResponseAttribution(
            self.record,
            overall,
            self._create_statements(spans, shares),
            self.is_long and overall.teacher_response is None,
            lambda removed: game.predict_drops(removed, spans),
        )

    def select_removals(self, calls: int, spans: Sequence[Span] | None = None) -> Mask:
        """Return at most `calls` removals to measure for `spans`, starting with the empty one."""
        spans = self._statement_spans if spans is None else spans
        return select_removals(self.coverage_game, spans, calls)

    def correct_statements(
        self, likelihoods: Likelihoods, spans: Sequence[Span] | None = None
    ) -> ResponseAttribution:
        """Return `attribute_statements(spans)`, corrected by a teacher's `likelihoods`."""
        spans = self._statement_spans if spans is None else spans
        posterior = GradedPosterior(self.coverage_game, spans, likelihoods)
        word_counts = np.append(self._count_words(spans), len(self.claim.spans))
        shares = self._convert_to_shares(posterior.shapley, word_counts)

        def compute_score_intervals(level: float) -> Floats:
            factors = _compute_share_factors(posterior.shapley, word_counts)[..., None]
            lower, upper = np.moveaxis(posterior.compute_shapley_intervals(level) * factors, -1, 0)
            return np.stack([lower.clip(0, shares), upper.clip(shares, 1)], -1)

        def predict_drops(removed: Mask) -> Floats:
            return posterior.predict_drops(removed)[:, :-1]

        def predict_sensitivity(removed: Mask) -> Floats:
            changes: Floats = 1 - (1 - self._compute_statement_losses(predict_drops, removed)).prod(
                0
            )
            return changes

        return ResponseAttribution(
            self.record,
            Attribution(shares[-1], predict_sensitivity, len(likelihoods.removed)),
            self._create_statements(spans, shares[:-1]),
            self.is_long,
            predict_drops,
            lambda removed, level: posterior.predict_drop_intervals(removed, level)[:, :-1],
            compute_score_intervals,
        )
