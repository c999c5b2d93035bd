"""Select the two candidate answers that an audit compares."""

import logging
from typing import NamedTuple

import numpy as np

from knot.audit.contrast import build_letter_requests
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.claim_detection import is_greeting
from knot.records import Record, Unit
from knot.teachers.base import RecordRejectedError, Reply, Request, Teacher
from knot.text.options import parse_option
from knot.text.response_parser import is_refusal, parse_response
from pqeid.passages import compute_copy_key

log = logging.getLogger(__name__)

NO_RIVAL = "something else"


class CandidateAnswers(NamedTuple):
    """Positive log-odds favor the first of `answers`. Selecting them took `calls` teacher calls."""

    answers: tuple[str, str]
    calls: int


def count_selection_calls(record: Record) -> int:
    """Return the maximum number of teacher calls that `select_answers` makes for `record`."""
    choice_count = len(set(record.choices or []))
    if choice_count >= 2:
        return 0 if choice_count == 2 else 1
    prompt_count = len(_remove_copies(record).texts) + 2
    return 2 * prompt_count + len(record.references) + len(record.choices or [])


def needs_generated_answer(record: Record) -> bool:
    """Return whether `record` has no choices and no response that states an answer."""
    return not record.choices and not _extract_answer(record.response or "")


def generate_reply(teacher: Teacher, record: Record) -> Reply:
    """Return the reply of `teacher` given all units, to audit instead of `record.response`."""
    if record.response:
        log.warning(
            "%s: the response is a refusal or states no answer, so another answer is audited.",
            record.id,
        )
    return teacher.complete(teacher.build_requests(_remove_copies(record), [[]]))[0]


def select_answers(
    teacher: Teacher, record: Record, generated_reply: Reply | None = None
) -> CandidateAnswers:
    """Return two of `record.choices`, or else the response and its strongest rival.

    `generated_reply` is the result of `generate_reply`, if it is known already.

    Raises:
        RecordRejectedError: Neither `record` nor `teacher` provides an answer.
    """
    record = _remove_copies(record)
    choices = list(dict.fromkeys(record.choices or []))
    if len(choices) == 2:
        return CandidateAnswers((choices[0], choices[1]), calls=0)
    if len(choices) > 2:
        return _select_choices(teacher, record, choices)
    if generated_reply is None and needs_generated_answer(record):
        generated_reply = generate_reply(teacher, record)
    first = choices[0] if choices else _extract_answer(record.response or "")
    return _select_open_answers(teacher, record.replace(choices=None), first, generated_reply)


def _remove_copies(record: Record) -> Record:
    """A copy of a passage must change no dividend, so it must not change the answers either."""
    distinct_units: dict[str, Unit] = {}
    for unit in record.passages:
        distinct_units.setdefault(compute_copy_key(unit.text), unit)
    return record.replace(units=list(distinct_units.values()))


def _select_choices(teacher: Teacher, record: Record, choices: list[str]) -> CandidateAnswers:
    """Return the logged or most probable of the distinct `choices`, and the most probable other."""
    scores = teacher.score(build_letter_requests(teacher, record.replace(choices=choices)))
    ranking = [choices[index] for index in np.argsort(-scores, kind="stable")]
    options = record.choices or []
    logged_index = parse_option(record.response or "", options)
    first = ranking[0] if logged_index is None else options[logged_index]
    return CandidateAnswers((first, next(choice for choice in ranking if choice != first)), calls=1)


def _extract_answer(text: str) -> str | None:
    """Return what `text` asserts; None for a refusal, reasoning, a lead-in or a greeting."""
    response = parse_response(text)
    return (
        response.asserted_text if response.kind == "answer" and not is_greeting(response) else None
    )


def _select_open_answers(
    teacher: Teacher, record: Record, first: str | None, generated_reply: Reply | None
) -> CandidateAnswers:
    """Return `first`, or else the teacher's answer, and its strongest rival.

    The rivals are the references and the teacher's answers given all units, none, and each alone.
    """
    unit_count = len(record.texts)
    removed = np.vstack(
        [np.zeros(unit_count, bool), np.ones(unit_count, bool), ~np.eye(unit_count, dtype=bool)]
    )
    requests = teacher.build_requests(record, removed)
    known_replies = {requests[0]: generated_reply} if generated_reply else {}
    pending = [request for request in requests if request not in known_replies]
    new_replies = dict(zip(pending, teacher.try_complete(pending), strict=True))
    replies = map((new_replies | known_replies).get, requests)
    texts = [reply.text for reply in replies if isinstance(reply, Reply)]
    answers = [answer for answer in map(_extract_answer, texts) if answer]
    answers += [reference for reference in record.references if not is_refusal(reference)]
    first = first or next(iter(answers), None)
    if first is None:
        raise RecordRejectedError("has no answer to audit: no response or reply states one")
    rivals = _filter_rivals(record, first, answers)
    second, scoring_calls = _select_rival(teacher, requests[0], rivals)
    return CandidateAnswers((first, second), len(set(requests)) + scoring_calls)


def _filter_rivals(record: Record, first: str, answers: list[str]) -> list[str]:
    """Return the `answers` that differ from `first` and are not just more or less specific."""
    matcher = AnswerMatcher(entailment=None)
    return [
        answer
        for answer, is_changed in zip(answers, matcher.changed(record, first, answers), strict=True)
        if is_changed and matcher.changed(record, answer, [first])[0]
    ]


def _select_rival(teacher: Teacher, request: Request, rivals: list[str]) -> tuple[str, int]:
    """Return the most probable of `rivals` after `request`, and the number of calls made.

    If `teacher` scores only single tokens, the most frequent rival is returned.
    """
    distinct_rivals = list(dict.fromkeys(rivals))
    if not rivals or not teacher.capabilities.scores_text:
        return max(distinct_rivals, key=rivals.count, default=NO_RIVAL), 0
    scores = teacher.score(
        [
            request._replace(continuation=teacher.add_leading_space(rival))
            for rival in distinct_rivals
        ]
    )
    return distinct_rivals[np.argmax(scores)], len(distinct_rivals)
