"""The result of `Knot.attribute_response`: scores for a response and for each of its statements."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import cloudpickle
import numpy as np

from knot.attribution.citations import Citation
from knot.attribution.evidence import ResponseEvidence
from knot.attribution.explanation import DEFAULT_RISK, Explanation, check_risk, explain_attribution
from knot.attribution.graded_posterior import DEFAULT_LEVEL
from knot.attribution.markers import Marker
from knot.attribution.protocol import Attribution
from knot.attribution.pruning import explain_statements
from knot.attribution.result_fields import get_id_fields
from knot.errors import KnotError
from knot.page.rendering import render_notebook_output, render_result_page
from knot.records import Floats, Mask, Record, Removals, build_removal_mask
from knot.text.sentences import Span

_NO_INTERVALS = "intervals need calls to a teacher that gives likelihoods; pass it as teacher="


def _check_span(span: Any, response: str) -> Span:
    offsets = list(span) if isinstance(span, Iterable) else []
    if len(offsets) != 2 or any(
        isinstance(n, bool) or not isinstance(n, Integral) for n in offsets
    ):
        raise KnotError(f"spans must be a list of (start, end) integer pairs; got {span!r:.60}")
    start, end = map(int, offsets)
    if not 0 <= start < end <= len(response):
        raise KnotError(
            f"span ({start}, {end}) needs 0 <= start < end <= {len(response)}, the number of "
            "characters in the response"
        )
    return start, end


def check_spans(spans: Iterable[Any], response: str) -> list[Span]:
    """Return `spans` as integer pairs, or raise `KnotError` unless each is a part of `response`."""
    return [
        _check_span(span, response) for span in (spans if isinstance(spans, Iterable) else [spans])
    ]


class StatementAttribution:
    """The units that one statement depends on.

    Attributes:
        start: the character offset of the statement in the response.
        end: the character offset of its end.
        text: `response[start:end]`.
        scores: [units], each unit's share, from 0 to 1.
    """

    def __init__(self, evidence: ResponseEvidence, index: int) -> None:
        self.evidence, self._index = evidence, index
        self.start, self.end = evidence.spans[index]
        self.text = str(evidence.record.response)[self.start : self.end]
        self.scores: Floats = evidence.scores[index]

    def __repr__(self) -> str:
        return f"StatementAttribution(text={self.text!r}, scores={self.scores!r})"

    @property
    def citations(self) -> list[Citation]:
        """The units that it depends on, each with a quote; empty if it depends on none."""
        return self.evidence.citations[self._index]

    @property
    def markers(self) -> list[Marker]:
        """Its own numbered citation markers, each with whether it names a wrong unit."""
        return self.evidence.markers[self._index]

    @property
    def support(self) -> float:
        """The probability that the units support it. The first use loads the entailment model."""
        return self.evidence.supports[self._index].probability

    @property
    def reason(self) -> str | None:
        """Why it is unsupported; None if `support` is at least 0.5."""
        return self.evidence.supports[self._index].reason

    @property
    def is_claim(self) -> bool:
        """False for a greeting, a lead-in or a refusal, whose `support` is 1."""
        return self.evidence.supports[self._index].is_claim

    def to_dict(self, *, support: bool = True) -> dict[str, Any]:
        """Return the fields as JSON values; without `support`, no entailment model is loaded."""
        fields: dict[str, Any] = {"start": self.start, "end": self.end, "text": self.text}
        fields["scores"] = self.scores.tolist()
        fields["citations"] = [citation.to_dict() for citation in self.citations]
        fields["markers"] = [marker.to_dict() for marker in self.markers]
        if support:
            fields |= {"support": self.support, "reason": self.reason, "is_claim": self.is_claim}
        return fields


@dataclass(frozen=True, eq=False, repr=False)
class ResponseAttribution:
    """The units that a response and each of its statements depend on.

    Attributes:
        record: the question, the units and the response that the statements are in.
        attribution: the scores, the answer-change game and the calls, for the whole response.
        statements: one for each statement, or for each of the requested spans.
    """

    record: Record
    attribution: Attribution
    statements: list[StatementAttribution]
    _is_long: bool
    _predict_drops: Callable[[Mask], Floats]
    _predict_drop_intervals: Callable[[Mask, float], Floats] | None = None
    _compute_score_intervals: Callable[[float], Floats] | None = None
    _default_explanation: Explanation | None = None  # Set in a pickled copy.

    def __repr__(self) -> str:
        return f"ResponseAttribution(scores={self.scores!r}, statements={self.statements!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the networks: support and the default explanation are computed first."""
        fields = vars(self) | {"attribution": replace(self.attribution, game=_raise_missing_game)}
        fields["_default_explanation"] = self.explain()
        return _load_result, (cloudpickle.dumps(fields),)  # The predictions are closures.

    @property
    def scores(self) -> Floats:
        """[units], for the whole response; `rank` orders by them."""
        return self.attribution.scores

    @property
    def call_count(self) -> int:
        """The teacher calls that were spent, cached ones included."""
        return self.attribution.call_count

    def predict_log_prob_drop(self, removed: Removals) -> Floats:
        """Return [subsets, statements]: the predicted loss of log-probability, in nats.

        Args:
            removed: lists of unit indices, or a boolean array [subsets, units].
        """
        return self._predict_drops(build_removal_mask(removed, len(self.scores)))

    def explain(self, risk: float = DEFAULT_RISK) -> Explanation:
        """Return the necessary units, the redundant groups and a sufficient set.

        For a long response they cover its supported statements, which loads the entailment model.

        Args:
            risk: the maximum predicted risk of keeping only the sufficient set.
        """
        check_risk(risk)
        if self._default_explanation and risk == DEFAULT_RISK:
            return self._default_explanation
        if not self._is_long:
            return explain_attribution(self.attribution, risk).attach_ids(self.record)
        citations = [statement.citations for statement in self.statements]
        supports = np.array([each.support * each.is_claim for each in self.statements])
        explanation = explain_statements(
            citations, supports, self.scores, self._predict_drops, risk
        )
        return explanation.attach_ids(self.record)

    def predict_drop_intervals(self, removed: Removals, level: float = DEFAULT_LEVEL) -> Floats:
        """Return [subsets, statements, 2]: the bounds of `predict_log_prob_drop(removed)`.

        Args:
            removed: lists of unit indices, or a boolean array [subsets, units].
            level: the posterior probability of each interval.
        """
        if self._predict_drop_intervals is None:
            raise KnotError(_NO_INTERVALS)
        return self._predict_drop_intervals(build_removal_mask(removed, len(self.scores)), level)

    def compute_score_intervals(self, level: float = DEFAULT_LEVEL) -> tuple[Floats, Floats]:
        """Return the bounds of `scores` [units, 2] and of the statements' [statements, units, 2].

        Args:
            level: the posterior probability of each interval.
        """
        if self._compute_score_intervals is None:
            raise KnotError(_NO_INTERVALS)
        intervals = self._compute_score_intervals(level)
        return intervals[-1], intervals[:-1]

    def to_html(self) -> str:
        """Return a self-contained page of the statements, their quotes and their support."""
        return render_result_page(self)

    def _repr_html_(self) -> str:
        return render_notebook_output(self)

    def to_dict(self, *, support: bool = True) -> dict[str, Any]:
        """Return `id`, `scores` and `statements` as JSON values.

        `unit_ids`, `sources` and `intervals` are included if there are any.

        Args:
            support: include each statement's support, which loads the entailment model.
        """
        statements = [statement.to_dict(support=support) for statement in self.statements]
        fields = get_id_fields(self.record)
        fields |= {"scores": self.scores.tolist(), "statements": statements}
        if self._compute_score_intervals is not None:
            whole_intervals, statement_intervals = self.compute_score_intervals()
            fields["intervals"] = whole_intervals.tolist()
            for statement, intervals in zip(statements, statement_intervals, strict=True):
                statement["intervals"] = intervals.tolist()
        return fields


def _raise_missing_game(removed: Mask) -> Floats:
    raise KnotError("a pickled result has no network; make this call before pickling it")


def _load_result(serialized_fields: bytes) -> ResponseAttribution:
    return ResponseAttribution(**cloudpickle.loads(serialized_fields))
