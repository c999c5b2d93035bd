"""Live removals from one record, compared with the same teacher's full-context answer."""

import logging
from collections.abc import Sequence

import numpy as np

from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.records import Floats, Mask, Record
from knot.teachers.base import Teacher
from knot.teachers.protocol import (
    NoAnswerError,
    RecordRejectedError,
    Reply,
    Request,
    unwrap_results,
)

log = logging.getLogger(__name__)


def _build_full_request(record: Record, teacher: Teacher) -> Request:
    teacher.check_readable(record)
    return teacher.build_requests(record, [[]])[0]


class AblationSession:
    """Queries a teacher about one record. No prompt is sent twice.

    The constructor sends the full-context prompt, which counts as one call.

    Args:
        record: the question and its units.
        teacher: the QA model.
        matcher: decides whether two answers differ.
        full: the reply to the full-context prompt, if the caller already has it.

    Attributes:
        record: the record, with the teacher's answer as its response.
        calls: the number of answers requested.
        has_answer_changed: whether any removal measured so far changed the answer.
        unanswered_count: the number of removals for which `measure_changes` returned NaN.
    """

    def __init__(
        self, record: Record, teacher: Teacher, matcher: AnswerMatcher, full: Reply | None = None
    ) -> None:
        self._teacher, self.matcher = teacher, matcher
        self._logged_record = record  # Its response identifies the current turn in its history.
        self._full_request = _build_full_request(record, teacher)
        self._full_reply = full or teacher.complete([self._full_request])[0]
        self.record = record.replace(response=self._full_reply.text)
        self.calls = 1
        self.has_answer_changed = False
        self.unanswered_count = 0
        self._results: dict[Request, Reply | RecordRejectedError] = {
            self._full_request: self._full_reply
        }

    def _fetch_results(self, removed: Mask) -> list[Reply | RecordRejectedError]:
        requests = self._teacher.build_requests(self._logged_record, removed)
        if missing := [r for r in dict.fromkeys(requests) if r not in self._results]:
            self._results.update(zip(missing, self._teacher.try_complete(missing), strict=True))
        self.calls += len(requests)
        return [self._results[request] for request in requests]

    def fetch_answers(self, removed: Mask) -> list[str]:
        """Return the answer after each removal; raise `RecordRejectedError` if one has none."""
        return [reply.text for reply in unwrap_results(self._fetch_results(removed))]

    def compare_answers(self, answers: Sequence[str]) -> Floats:
        """Return 1 for each of `answers` that differs from the response, and otherwise 0."""
        changed = self.matcher.changed(self.record, str(self.record.response), answers)
        self.has_answer_changed |= any(changed)
        return np.array(changed, float)

    def detect_changes(self, removed: Mask) -> Floats:
        """Return 1 for each removal that changes the answer; raises as `fetch_answers` does."""
        return self.compare_answers(self.fetch_answers(removed))

    def measure_changes(self, removed: Mask) -> Floats:
        """Return what `detect_changes` does, but NaN for a removal whose reply holds no answer."""
        results = self._fetch_results(removed)
        errors = {i: r for i, r in enumerate(results) if isinstance(r, NoAnswerError)}
        indices = [index for index in range(len(results)) if index not in errors]
        replies = unwrap_results([results[index] for index in indices])
        if errors and not self.unanswered_count:
            log.warning("Record %s: a removal %s.", self.record.id, errors[min(errors)])
        self.unanswered_count += len(errors)
        changes = np.full(len(results), np.nan)
        changes[indices] = self.compare_answers([reply.text for reply in replies])
        return changes

    def compute_confidence(self) -> float:
        """Return the probability that the teacher assigns to its response."""
        probability = self._teacher.compute_confidence(self._full_request, self._full_reply)
        self.calls += 1
        return probability


def open_sessions(
    records: Sequence[Record], teacher: Teacher, matcher: AnswerMatcher
) -> list[AblationSession | RecordRejectedError]:
    """Return a session or an error for each record; the full-context prompts form one batch."""
    results: dict[int, AblationSession | RecordRejectedError] = {}
    requests = {}
    for index, record in enumerate(records):
        try:
            requests[index] = _build_full_request(record, teacher)
        except RecordRejectedError as error:
            results[index] = error
    for index, reply in zip(requests, teacher.try_complete(list(requests.values())), strict=True):
        if isinstance(reply, Reply):
            results[index] = AblationSession(records[index], teacher, matcher, reply)
        else:
            results[index] = reply
    return [results[index] for index in range(len(records))]


def prefetch_answers(plans: Sequence[tuple[AblationSession, Mask]]) -> None:
    """Send in one batch the removals that several sessions of one teacher will request."""
    missing = [
        (session, request)
        for session, removed in plans
        for request in session._teacher.build_requests(session._logged_record, removed)
        if request not in session._results
    ]
    if missing:
        results = plans[0][0]._teacher.try_complete([request for _, request in missing])
        for (session, request), result in zip(missing, results, strict=True):
            session._results[request] = result
