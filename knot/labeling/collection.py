"""Query the teacher under the full, perturbed and no-knowledge conditions (Eq. 30)."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from knot.labeling.subsets import sample_subsets
from knot.records import LABELING_FIELDS, LABELS_FORMAT, Record, Subset
from knot.runtime.storage import create_rng
from knot.teachers.base import Teacher
from knot.teachers.protocol import NoAnswerError, RecordRejectedError, Reply, Request

log = logging.getLogger(__name__)

# Maps each removal to the name of its strategy.
Plan = Mapping[tuple[int, ...], str]
Planner = Callable[[Record], Plan]
_Result = Reply | RecordRejectedError


def create_sampling_planner(count: int, seed: int) -> Planner:
    """Return the planner of A.4, which samples `count` removals per question from `seed`."""
    return lambda record: sample_subsets(
        record.formatted_question,
        record.passages,
        count,
        create_rng(seed, "subsets", record.formatted_question),
    )


def find_logged_response(record: Record) -> str | None:
    """Return the response that `record` had before Knot labeled it."""
    if record.format_version:
        return record.logged_response
    return record.likelihoods.response if record.likelihoods else record.response


def remove_labels(record: Record) -> Record:
    """Clear the fields that a teacher filled in; a logged response moves to `logged_response`."""
    cleared = dict.fromkeys(["response", "subsets", "likelihoods", *LABELING_FIELDS])
    logged_response = find_logged_response(record)
    return record.replace(**cleared, logged_response=logged_response, format_version=LABELS_FORMAT)


class _RecordRequests(NamedTuple):
    """`requests` is: all units, no units, each removal of `plan`, and an optional repeat."""

    record: Record
    plan: Plan
    requests: list[Request]


def _build_requests(
    record: Record, teacher: Teacher, planner: Planner, *, repeat: bool
) -> _RecordRequests:
    try:
        if not record.texts:
            raise RecordRejectedError("has no units and no context")
        teacher.check_window(teacher.build_requests(record, [[]])[0])
        teacher.check_readable(record)
    except RecordRejectedError as error:
        return _RecordRequests(record.replace(skipped=str(error)), {}, [])
    plan = planner(record)
    requests = teacher.build_requests(record, [[], range(len(record.texts)), *plan])
    if repeat:
        requests.append(requests[0]._replace(repeat=True))
    return _RecordRequests(record, plan, requests)


def _get_text(result: _Result) -> str | None:
    return result.text if isinstance(result, Reply) else None


def _get_raw_text(reply: Reply) -> str | None:
    """Return the raw reply if it differs from the answer."""
    return None if reply.raw.strip() in ("", reply.text) else reply.raw


def _apply_response(record: Record, reply: _Result) -> Record:
    if not isinstance(reply, Reply):
        return record.replace(skipped=str(reply))
    return record.replace(
        response=reply.text, raw_response=_get_raw_text(reply), cut_answers=int(reply.is_truncated)
    )


def _apply_results(item: _RecordRequests, results: Sequence[_Result]) -> Record:
    """Return the record with its answers. A removal that got no answer is omitted and counted."""
    if not results:
        return item.record
    full = results[0]
    if not isinstance(full, Reply):
        return item.record.replace(skipped=str(full))
    for result in results:
        if not isinstance(result, Reply | NoAnswerError):
            return item.record.replace(skipped=str(result))
    removal_results = results[2 : 2 + len(item.plan)]
    subsets = [
        Subset(removed=list(removed), answer=r.text, raw_answer=_get_raw_text(r), strategy=strategy)
        for (removed, strategy), r in zip(item.plan.items(), removal_results, strict=True)
        if isinstance(r, Reply)
    ]
    errors = [result for result in removal_results if not isinstance(result, Reply)]
    if errors and not subsets:
        return item.record.replace(skipped=str(errors[0]))
    record = _apply_response(item.record, full).replace(
        no_knowledge=_get_text(results[1]),
        repeated_response=_get_text(results[-1]) if item.requests[-1].repeat else None,
        cut_answers=sum(
            isinstance(r, Reply) and r.is_truncated for r in results[: 2 + len(item.plan)]
        ),
        subsets=subsets,
    )
    if errors:
        counts = len(errors), len(item.plan)
        log.warning("Record %s: %d of %d removals %s.", record.id, *counts, errors[0])
        record = record.replace(unanswered_removals=len(errors))
    return record


def _collect_batch(items: Sequence[_RecordRequests], teacher: Teacher) -> list[Record]:
    # If only a call can show that a record is too long, its full prompt is sent first.
    is_checked = teacher.capabilities.checks_window_locally
    results_by_item: list[list[_Result]] = [[] for _ in items]
    for stage in (slice(None),) if is_checked else (slice(1), slice(1, None)):
        batches = [
            item.requests[stage] if all(isinstance(result, Reply) for result in results) else []
            for item, results in zip(items, results_by_item, strict=True)
        ]
        replies = iter(teacher.try_complete([request for batch in batches for request in batch]))
        for results, batch in zip(results_by_item, batches, strict=True):
            results.extend(islice(replies, len(batch)))
    return list(map(_apply_results, items, results_by_item, strict=True))


def collect_responses(records: Sequence[Record], teacher: Teacher) -> list[Record]:
    """Return each record with the teacher's answer to all units, or marked as skipped."""
    items = [_build_requests(record, teacher, lambda _: {}, repeat=False) for record in records]
    replies = iter(teacher.try_complete([item.requests[0] for item in items if item.requests]))
    return [
        _apply_response(item.record, next(replies)) if item.requests else item.record
        for item in items
    ]


def collect_answers(
    records: Iterable[Record], teacher: Teacher, planner: Planner, repeated: Container[str] = ()
) -> Iterator[Record]:
    """Yield each record with the teacher's answers, or with the reason that it was skipped.

    Args:
        records: the records to label; existing labels are discarded.
        teacher: the QA model.
        planner: returns the removals of a record.
        repeated: the questions whose full-context prompt is sent twice.
    """
    pending: list[_RecordRequests] = []
    for record in records:
        unlabeled = remove_labels(record).replace(teacher=teacher.describe())
        repeat = record.question in repeated
        pending.append(_build_requests(unlabeled, teacher, planner, repeat=repeat))
        if sum(len(item.requests) or 1 for item in pending) >= teacher.chunk:
            yield from _collect_batch(pending, teacher)
            pending = []
    yield from _collect_batch(pending, teacher)
