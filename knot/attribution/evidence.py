"""The citations, markers and support of one response's statements, computed on demand."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from knot.attribution.citations import Citation, create_citations, group_units
from knot.attribution.coverage_game import CoverageGame
from knot.attribution.markers import Marker, check_markers
from knot.attribution.quotes import Quote, StemWeights, find_quote, sum_weights
from knot.attribution.support import Support
from knot.features.claim_words import ClaimWords
from knot.features.word_matching import get_stem
from knot.features.words import CANDIDATE_COUNT
from knot.likelihoods import build_span_matrix
from knot.records import Floats, Record
from knot.text.sentences import Span
from knot.text.tokenization import FUNCTION_WORDS, extract_keywords, locate_words

# The question's keywords select the quote if the statement's do not, as for a bare "Yes".
_QUESTION_WEIGHT = 0.05
# A marker of a unit that is not cited is still right if the unit's quote has these fractions of the
# weight of the best quote, and of the statement.
_MIN_MARKER_RATIO, _MIN_MARKER_OVERLAP = 0.5, 0.15


class ResponseEvidence:
    """Each list has one entry for each of `spans`.

    Args:
        record: the record.
        claim: the words of its response.
        game: their predicted coverage.
        spans: the statements, or the caller's character offsets in the response.
        scores: [spans, units].
        predict_support: returns the support of each span. It loads the entailment model.
    """

    def __init__(
        self,
        record: Record,
        claim: ClaimWords,
        game: CoverageGame,
        spans: Sequence[Span],
        scores: Floats,
        predict_support: Callable[[ResponseEvidence], Sequence[Support]],
    ) -> None:
        self.record, self.claim, self.game = record, claim, game
        self.spans, self.scores = spans, scores
        self._predict_support = predict_support

    def __getstate__(self) -> dict[str, Any]:
        """Replace the entailment model with its results."""
        return {"supports": self.supports} | vars(self) | {"_predict_support": None}

    @cached_property
    def word_indices(self) -> list[list[int]]:
        """The indices in `claim` of the words of each span."""
        matrix = build_span_matrix(self.claim.spans, self.spans)
        return [np.flatnonzero(column).tolist() for column in matrix.T]

    def _compute_stem_weights(self, word_indices: Sequence[int]) -> StemWeights:
        """Weight each keyword by the nats that it loses without the units."""
        words, weights = locate_words(self.claim.text), defaultdict[str, float](float)
        for index in word_indices:
            if words[index].key not in FUNCTION_WORDS:
                stem = get_stem(words[index].key)
                weights[stem] = max(weights[stem], float(self.game.weights[index]))
        question_stems = dict.fromkeys(map(get_stem, extract_keywords(self.record.question)))
        return dict.fromkeys(question_stems, _QUESTION_WEIGHT) | weights

    @cached_property
    def stem_weights(self) -> list[StemWeights]:
        """The weight of each keyword of each span."""
        return list(map(self._compute_stem_weights, self.word_indices))

    @cached_property
    def quotes(self) -> list[dict[int, Quote]]:
        """The best quote of each candidate unit of each span, by descending score."""
        texts = self.record.texts
        return [
            {
                index: find_quote(texts[index], weights)
                for index in np.argsort(-scores, kind="stable")[:CANDIDATE_COUNT].tolist()
            }
            for scores, weights in zip(self.scores, self.stem_weights, strict=True)
        ]

    @cached_property
    def citations(self) -> list[list[Citation]]:
        units, unit_ids = self.record.passages, self.record.unit_ids
        return [
            create_citations(group_units(scores, quotes, weights), scores, quotes, units, unit_ids)
            for scores, quotes, weights in zip(
                self.scores, self.quotes, self.stem_weights, strict=True
            )
        ]

    def _is_span_source(self, unit_index: int, span_index: int) -> bool:
        if any(citation.unit_index == unit_index for citation in self.citations[span_index]):
            return True
        weights = self.stem_weights[span_index]
        overlap = sum_weights(weights, find_quote(self.record.texts[unit_index], weights).stems)
        best = max(sum_weights(weights, quote.stems) for quote in self.quotes[span_index].values())
        total = sum(weights.values())
        return overlap > max(_MIN_MARKER_RATIO * best, _MIN_MARKER_OVERLAP * total)

    def _is_source(self, unit_index: int, scope: Span) -> bool:
        return any(
            start < scope[1] and scope[0] < end and self._is_span_source(unit_index, index)
            for index, (start, end) in enumerate(self.spans)
        )

    @cached_property
    def markers(self) -> list[list[Marker]]:
        """The response's own markers that start in each span."""
        markers = check_markers(self.record, self._is_source)
        return [[m for m in markers if start <= m.start < end] for start, end in self.spans]

    @cached_property
    def supports(self) -> Sequence[Support]:
        return self._predict_support(self)
