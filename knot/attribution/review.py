"""Estimate the risk that a response has an unsupported statement, without a reference answer."""

import logging
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from knot.attribution.estimate import RecordEstimate, ResponseTooLongError
from knot.attribution.head_selection import HeadSelector
from knot.attribution.protocol import Attribution, Game
from knot.attribution.response import ResponseAttribution
from knot.attribution.result_fields import RecordResult
from knot.attribution.risk import compute_risk_at_k, select_top_units
from knot.attribution.support_predictor import NO_UNITS_REASON, SupportPredictor
from knot.features.response import build_support_matrix
from knot.labeling.session import AblationSession
from knot.records import Mask, Record, build_removal_mask
from knot.teachers.base import NoScoresError
from knot.text.bm25 import argsort_descending, compute_bm25
from knot.text.response_parser import is_refusal, parse_response
from knot.text.tokenization import tokenize_words

log = logging.getLogger(__name__)

EVIDENCE_COUNT = 2
# The scores of a paragraph need no encoder, so `doubt` alone would pay for encoding every unit.
_PARAGRAPH_DOUBT_UNITS = 4

# Longer responses all have a probability near 0, so it is normalized to this many words.
_CONFIDENCE_WORDS = 5
_STATEMENT_FIELDS = ("statement", "statement_index", "start", "end", "support", "reason")


class _AssessmentFields(NamedTuple):
    risk: float
    evidence: list[int]
    doubt: float
    unsupported: float
    risk_at_k: float
    confidence: float | None = None


class Assessment(_AssessmentFields, RecordResult):
    """The tuple `(risk, evidence, doubt, unsupported, risk_at_k, confidence)` of docs/review.md.

    The attributes describe the claim with the lowest support, and are None if there is no claim.

    Attributes:
        statement: its text.
        statement_index: its index in the response's statements.
        start: its character offset in the response.
        end: the character offset of its end.
        support: the probability that the units support it.
        reason: why it is unsupported, or why the record cannot be assessed; else None.
    """

    statement: str | None = None
    statement_index: int | None = None
    start: int | None = None
    end: int | None = None
    support: float | None = None
    reason: str | None = None

    def __repr__(self) -> str:
        return f"Assessment({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the attributes as JSON values, by name."""
        return super().to_dict() | {name: getattr(self, name) for name in _STATEMENT_FIELDS}

    def replace(self, **values: Any) -> Self:
        """Return a copy with `values` in place of the fields or attributes of those names."""
        values = self.to_dict() | values
        copy = type(self)(*map(values.pop, self._fields))
        vars(copy).update(values)
        return copy


class Review(NamedTuple):
    """One record's assessment. The `teacher_` fields are None if it got no teacher calls.

    `result` has the reviewed response's statements, whose support is computed already.
    """

    assessment: Assessment
    result: ResponseAttribution
    call_count: int = 0
    teacher_response: str | None = None
    teacher_differs: bool | None = None


def attribute_within_limit(
    estimate: RecordEstimate, overall: Attribution | None = None
) -> ResponseAttribution:
    """Return `estimate.attribute_statements`, with no statements if the response is too long."""
    try:
        return estimate.attribute_statements(overall=overall)
    except ResponseTooLongError as error:
        log.warning("Record %s has no statements: %s.", estimate.record.id, error)
        return estimate.attribute_statements([], overall)


def has_response(record: Record) -> bool:
    """Return False if `record.response` is absent, empty, or only reasoning or a lead-in."""
    return parse_response(record.response or "").kind in ("answer", "refusal")


def is_different_from_teacher(response: str, session: AblationSession) -> bool:
    """Compare a logged `response` with the teacher's. It does not count as a removal's change."""
    [differs] = session.matcher.changed(session.record, str(session.record.response), [response])
    return bool(differs)


def build_risk_removals(evidence: Sequence[int], record: Record) -> Mask:
    """Return the two removals of Risk@k: the `evidence` units, and all other units."""
    [top_units] = build_removal_mask([evidence], len(record.texts))
    return np.array([top_units, ~top_units])


def _select_evidence(record: Record, attribution: Attribution) -> list[int]:
    top_units = select_top_units(record, attribution.scores, [EVIDENCE_COUNT])
    return sorted(np.flatnonzero(top_units).tolist(), key=lambda i: -attribution.scores[i])


def _select_doubt_units(estimate: RecordEstimate) -> list[int]:
    """Return the units that `doubt` reads: for a paragraph, the evidence and its best rivals."""
    record = estimate.record
    if estimate.score_weight < 1:
        return list(range(len(record.texts)))
    evidence = _select_evidence(record, estimate.create_attribution())
    rivals = argsort_descending(compute_bm25(record.formatted_question, record.texts))
    return sorted(list(dict.fromkeys([*evidence, *rivals]))[:_PARAGRAPH_DOUBT_UNITS])


def _assess_units(
    estimate: RecordEstimate, doubt_units: list[int], question_game: Game
) -> Assessment:
    """Return every field but `risk`.

    Args:
        estimate: of a record that has units and a response.
        doubt_units: the indices of the units of `question_game`.
        question_game: estimated with the response hidden.
    """
    record, attribution = estimate.record, estimate.create_attribution()
    evidence = _select_evidence(record, attribution)
    removed = build_risk_removals(evidence, record)
    drop, insufficiency = attribution.predict_sensitivity(removed).tolist()
    if is_refusal(str(record.response)):  # It makes no claim that a unit would have to support.
        has_word = np.ones((len(record.texts), 1), dtype=bool)
    else:
        has_word = build_support_matrix(record)
    doubt = float(question_game(~(removed[:1] & has_word.any(1))[:, doubt_units])[0])
    unsupported = 1 - float(has_word.any(0).mean()) if has_word.size else 1.0
    return Assessment(1.0, evidence, doubt, unsupported, compute_risk_at_k(drop, 1 - insufficiency))


def _assess_records(
    heads: HeadSelector, records: Sequence[Record]
) -> list[tuple[RecordEstimate, Assessment]]:
    """Return the estimate and `_assess_units` of each of `records`, which have units."""
    estimates, predictor = heads.estimate_records(records), heads.change_predictor
    doubt_units = list(map(_select_doubt_units, estimates))
    views = [
        record.replace(units=list(map(record.passages.__getitem__, indices)))
        for record, indices in zip(records, doubt_units, strict=True)
    ]
    encodings = predictor.extractor.encode_records(views)
    games = predictor.predict_factor_games(views, encodings, hide_response=True)
    # The scores of a short response need the same encodings, since its view has all units.
    short = [index for index, estimate in enumerate(estimates) if estimate.score_weight < 1]
    shared = heads.estimate_records([records[i] for i in short], [encodings[i] for i in short])
    for index, estimate in zip(short, shared, strict=True):
        estimates[index] = estimate
    assessments = map(_assess_units, estimates, doubt_units, games, strict=True)
    return list(zip(estimates, assessments, strict=True))


def _add_riskiest_claim(assessment: Assessment, result: ResponseAttribution) -> Assessment:
    claims = [(s.support, index) for index, s in enumerate(result.statements) if s.is_claim]
    if not claims:
        return assessment
    support, index = min(claims)
    claim = result.statements[index]
    values = claim.text, index, claim.start, claim.end, support, claim.reason
    return assessment.replace(**dict(zip(_STATEMENT_FIELDS, values, strict=True)))


def _complete_assessment(
    assessment: Assessment | None, result: ResponseAttribution, predictor: SupportPredictor
) -> Assessment:
    """Add the risk and the riskiest claim. `assessment` is None without units or a response."""
    if assessment and result.statements:
        risk = predictor.compute_risk(result.statements[0].evidence.supports)
        return _add_riskiest_claim(assessment.replace(risk=risk), result)
    if assessment:
        return assessment.replace(reason="the response is too long to check")
    reason = NO_UNITS_REASON if has_response(result.record) else "there is no response"
    return _add_riskiest_claim(Assessment(1.0, [], 1.0, 1.0, 1.0), result).replace(reason=reason)


def create_reviews(heads: HeadSelector, records: Sequence[Record]) -> list[Review]:
    """Return the review of each of `records`, in batches and with no teacher."""
    is_valid = [bool(record.texts) and has_response(record) for record in records]
    assessed = iter(_assess_records(heads, list(compress(records, is_valid))))
    cases = [
        next(assessed) if valid else (heads.estimate_records([record])[0], None)
        for record, valid in zip(records, is_valid, strict=True)
    ]
    results = [attribute_within_limit(estimate) for estimate, _ in cases]
    predictor = heads.support_predictor
    predictor.prefetch_supports(results)
    return [
        Review(
            _complete_assessment(assessment, result, predictor).attach_ids(result.record), result
        )
        for (_, assessment), result in zip(cases, results, strict=True)
    ]


def _measure_confidence(response: str, session: AblationSession) -> float | None:
    if is_different_from_teacher(response, session):
        return 0.0
    word_count = len(tokenize_words(parse_response(str(session.record.response)).asserted_text))
    try:
        return float(
            session.compute_confidence() ** (_CONFIDENCE_WORDS / max(word_count, _CONFIDENCE_WORDS))
        )
    except NoScoresError:
        return None


def measure_assessment(
    predicted: Assessment, record: Record, session: AblationSession
) -> Assessment:
    """Replace the Risk@k of `predicted` with the teacher's, and add the teacher's confidence."""
    if not predicted.evidence:
        return predicted
    response = str(record.response)
    answers = session.fetch_answers(build_risk_removals(predicted.evidence, record))
    session.compare_answers(answers)  # Updates `session.has_answer_changed`.
    drop, insufficiency = session.matcher.changed(record, response, answers)
    risk_at_k = compute_risk_at_k(drop, 1 - insufficiency)
    confidence = _measure_confidence(response, session)
    is_different = is_different_from_teacher(response, session)
    disagreement = is_different if confidence is None else 1 - confidence
    # A teacher adds at most half of the remaining risk, so unsupported responses stay first.
    risk = 1 - (1 - predicted.risk) * (1 - (disagreement + insufficiency) / 4)
    return predicted.replace(risk=risk, risk_at_k=risk_at_k, confidence=confidence)
