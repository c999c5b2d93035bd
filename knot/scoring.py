"""Score or review a sequence of records in bounded memory, with or without a teacher."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, compress

from knot.api import Knot, uses_likelihoods
from knot.attribution.adaptive_sampling import check_budget
from knot.attribution.estimate import RecordEstimate
from knot.attribution.response import ResponseAttribution
from knot.attribution.review import (
    Review,
    attribute_within_limit,
    build_risk_removals,
    has_response,
    is_different_from_teacher,
    measure_assessment,
)
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.session import AblationSession, open_sessions, prefetch_answers
from knot.likelihoods import Likelihoods
from knot.records import Mask, Record
from knot.teachers.base import RecordRejectedError, Teacher
from knot.teachers.tasks import Task, run_tasks

log = logging.getLogger(__name__)

_MAX_LOGGED_IDS = 5
_CHUNK_SIZE = 64
_iter_chunks = partial(batched, n=_CHUNK_SIZE, strict=False)

# A record's result, and its session if that measured removals.
type _Measured[Result] = tuple[Result, AblationSession | None]


def _prefetch_supports(
    model: Knot, results: Iterable[ResponseAttribution]
) -> Iterator[ResponseAttribution]:
    model.support_predictor.prefetch_supports(batch := list(results))
    return iter(batch)


def score_records(
    model: Knot, records: Sequence[Record], *, support: bool = False
) -> Iterator[ResponseAttribution]:
    """Yield the attribution of each of `records` by `model`, with no teacher calls.

    With `support`, the support of their statements is computed too, in batches.
    """
    for chunk in _iter_chunks(records):
        results = map(attribute_within_limit, model.estimate_records(chunk))
        yield from _prefetch_supports(model, results) if support else results


def review_records(model: Knot, records: Sequence[Record]) -> Iterator[Review]:
    """Yield the review of each of `records` by `model`, with no teacher calls."""
    for chunk in _iter_chunks(records):
        yield from model.create_reviews(chunk)


def _warn_rejected(record: Record, error: RecordRejectedError) -> None:
    log.warning("Record %s is scored with no calls: it %s.", record.id, error)


def _correct_estimate(
    estimate: RecordEstimate, likelihoods: Likelihoods | RecordRejectedError
) -> _Measured[ResponseAttribution]:
    if isinstance(likelihoods, RecordRejectedError):
        _warn_rejected(estimate.record, likelihoods)
        return estimate.attribute_statements(), None
    return estimate.correct_statements(likelihoods), None


def _create_task[Result](record: Record, run: Callable[[], Result]) -> Task[Result]:
    return Task((record.question, *record.texts), run)


class TeacherScorer:
    """Corrects a model's estimates with teacher calls.

    A record that the teacher rejects keeps its estimate, with a warning. For a teacher with several
    workers, records are measured concurrently while the next chunk is estimated.

    Args:
        model: the estimator.
        teacher: the QA model that gave the logged responses.
        matcher: compares answers.
        calls: the budget for each record in `score_records`.
    """

    def __init__(
        self, model: Knot, teacher: Teacher, matcher: AnswerMatcher, calls: int = 0
    ) -> None:
        self._model, self._teacher, self._matcher, self._calls = model, teacher, matcher, calls
        self._logged_count = self._differing_count = self._ablated_count = 0
        self._unchanged_ids: list[str] = []

    def score_records(
        self, records: Sequence[Record], *, support: bool = False
    ) -> Iterator[ResponseAttribution]:
        """Yield the results of the function `score_records`, corrected as in `Knot.rank`."""
        check_budget(self._calls, max((len(record.texts) for record in records), default=0))
        results = self._run_tasks(self._plan_scoring, records)
        if support:
            results = (*_prefetch_supports(self._model, chunk) for chunk in _iter_chunks(results))
        yield from results

    def review_records(self, records: Sequence[Record]) -> Iterator[Review]:
        """Yield the review of each of `records`. The teacher supplies missing responses."""
        return self._run_tasks(self._plan_reviews, records)

    def log_warnings(self, disagreement_effect: str) -> None:
        """Report unchanged answers, and disagreements together with `disagreement_effect`."""
        if self._differing_count:
            log.warning(
                "The teacher disagrees with %d of %d logged responses; %s.",
                self._differing_count,
                self._logged_count,
                disagreement_effect,
            )
        if self._unchanged_ids:
            ids = self._unchanged_ids[:_MAX_LOGGED_IDS]
            if len(ids) < len(self._unchanged_ids):
                ids.append("...")
            log.warning(
                "No removal changed the teacher's answer for %d of %d records (%s).",
                len(self._unchanged_ids),
                self._ablated_count,
                ", ".join(ids),
            )

    def _run_tasks[Result](
        self,
        plan_chunk: Callable[[Sequence[Record]], Iterable[Task[_Measured[Result]]]],
        records: Sequence[Record],
    ) -> Iterator[Result]:
        tasks = (*plan_chunk(chunk) for chunk in _iter_chunks(records))
        for result, session in run_tasks(tasks, self._teacher.concurrency, _CHUNK_SIZE):
            if session:
                self._count_ablation(session)
            yield result

    def _plan_scoring(
        self, records: Sequence[Record]
    ) -> Iterator[Task[_Measured[ResponseAttribution]]]:
        estimates = list(self._model.estimate_records(records))
        is_graded = [uses_likelihoods(estimate, self._teacher) for estimate in estimates]
        graded = self._plan_likelihoods(list(compress(estimates, is_graded)))
        others = [record for record, flag in zip(records, is_graded, strict=True) if not flag]
        changed = (
            partial(self._measure_changes, *case)
            for case in zip(others, self._open_sessions(others), strict=True)
        )
        for record, flag in zip(records, is_graded, strict=True):
            yield _create_task(record, next(graded) if flag else next(changed))

    def _plan_reviews(self, records: Sequence[Record]) -> list[Task[_Measured[Review]]]:
        sessions = self._open_sessions(records)
        answered = [
            session.record if session and not has_response(record) else record
            for record, session in zip(records, sessions, strict=True)
        ]
        cases = list(zip(sessions, review_records(self._model, answered), strict=True))
        if self._teacher.concurrency == 1:  # A local model needs them in one batch.
            prefetch_answers(
                [
                    (session, build_risk_removals(review.assessment.evidence, review.result.record))
                    for session, review in cases
                    if session
                ]
            )
        return [
            _create_task(review.result.record, partial(self._measure_review, session, review))
            for session, review in cases
        ]

    def _open_sessions(self, records: Sequence[Record]) -> list[AblationSession | None]:
        """Return None for a record that has no units or that the teacher rejects."""
        nonempty = [record for record in records if record.texts]
        results = iter(open_sessions(nonempty, self._teacher, self._matcher))
        sessions: list[AblationSession | None] = []
        for record in records:
            session = next(results) if record.texts else None
            if isinstance(session, RecordRejectedError):
                _warn_rejected(record, session)
                session = None
            elif session and has_response(record):
                self._logged_count += 1
                self._differing_count += is_different_from_teacher(str(record.response), session)
            sessions.append(session)
        return sessions

    def _count_ablation(self, session: AblationSession) -> None:
        if session.calls > 1:
            self._ablated_count += 1
            if not session.has_answer_changed:
                self._unchanged_ids.append(str(session.record.id))

    def _plan_likelihoods(
        self, estimates: Sequence[RecordEstimate]
    ) -> Iterator[Callable[[], _Measured[ResponseAttribution]]]:
        """A teacher with one worker gets the removals of all `estimates` as one batch."""
        items = ((each.record, each.select_removals(self._calls)) for each in estimates)
        compute_likelihoods = self._teacher.compute_likelihoods
        if self._teacher.concurrency == 1:
            for case in zip(estimates, compute_likelihoods(list(items)), strict=True):
                yield partial(_correct_estimate, *case)
        else:
            for estimate, item in zip(estimates, items, strict=True):
                yield partial(self._measure_likelihoods, estimate, item)

    def _measure_likelihoods(
        self, estimate: RecordEstimate, item: tuple[Record, Mask]
    ) -> _Measured[ResponseAttribution]:
        [likelihoods] = self._teacher.compute_likelihoods([item])
        return _correct_estimate(estimate, likelihoods)

    def _measure_changes(
        self, record: Record, session: AblationSession | None
    ) -> _Measured[ResponseAttribution]:
        if session:
            try:
                attribution = self._model.attribute_session(session, self._calls)
            except RecordRejectedError as error:
                _warn_rejected(record, error)
            else:
                [estimate] = self._model.estimate_records([session.record])
                return attribute_within_limit(estimate, attribution), session
        return next(score_records(self._model, [record])), None

    def _measure_review(self, session: AblationSession | None, review: Review) -> _Measured[Review]:
        record = review.result.record
        if session:
            try:
                assessment = measure_assessment(review.assessment, record, session)
            except RecordRejectedError as error:
                _warn_rejected(record, error)
            else:
                differs = is_different_from_teacher(str(record.response), session)
                response = session.record.response
                return Review(assessment, review.result, session.calls, response, differs), session
        return review, None
