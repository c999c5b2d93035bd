"""`knot review`: order a file's answered questions by descending risk."""

import heapq
import logging
import pickle
from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryFile

from knot.attribution.review import Review, has_response
from knot.cli.job import Job
from knot.cli.record_output import RecordOutput, write_outputs
from knot.cli.scoring_session import Task, check_single_process, create_teacher_and_matcher
from knot.config import ReviewConfig, validate_config
from knot.errors import KnotError
from knot.page.entries import create_page_entry
from knot.records import Record
from knot.reporting.scoring_text import format_review_json, format_review_text
from knot.runtime.progress import iter_with_progress
from knot.teachers.factory import log_teacher_usage
lazy from knot.scoring import TeacherScorer, review_records

log = logging.getLogger(__name__)


def _get_sort_key(review: Review) -> float:
    return -round(review.assessment.risk, 6)


def _create_output(task: Task, review: Review) -> RecordOutput:
    text = format_review_json(review) if task.as_json else format_review_text(review)
    if task.html is None:
        return RecordOutput(text, {})
    responses = {"The teacher answers": review.teacher_response} if review.teacher_differs else {}
    entry = create_page_entry(review.result, risk=review.assessment.risk, other_responses=responses)
    return RecordOutput(text, entry)


def _iter_queue(task: Task, reviews: Iterable[Review]) -> Iterator[RecordOutput]:
    """Yield the outputs by descending risk. They are buffered on disk to bound the memory."""
    if task.top is not None:
        reviews = heapq.nsmallest(task.top, reviews, key=_get_sort_key)
    with TemporaryFile() as file:
        offsets = []
        for review in reviews:
            offsets.append((_get_sort_key(review), file.tell()))
            pickle.dump(_create_output(task, review), file)
        for _, offset in sorted(offsets):
            file.seek(offset)
            yield pickle.load(file)


def _print_queue(task: Task, records: Sequence[Record], reviews: Iterable[Review]) -> None:
    write_outputs(task, _iter_queue(task, iter_with_progress("reviewing", reviews, len(records))))


def run_without_teacher(task: Task, device: str) -> None:
    """Review `task.file` on `device`, with no teacher."""
    records = task.read_records()
    missing_count = sum(not has_response(record) for record in records)
    if records and missing_count == len(records):
        raise KnotError(
            f"no record of {task.file} has a `response` to review; name its field with "
            "data.columns.response=, or have a teacher answer with teacher.model="
        )
    if missing_count:
        log.warning(
            "%d of %d records have no response, and come first.", missing_count, len(records)
        )
    _print_queue(task, records, review_records(task.load_model(device), records))


def run_job(job: Job, task: Task) -> None:
    """Review `task.file` with four calls per record to the teacher in `job.config`."""
    config = validate_config(ReviewConfig, job.config)
    check_single_process(job)
    records = task.read_records()
    teacher, matcher = create_teacher_and_matcher(config)
    scorer = TeacherScorer(task.load_model(config.device), teacher, matcher)
    _print_queue(task, records, scorer.review_records(records))
    log_teacher_usage(teacher, job.distributed_context)
    scorer.log_warnings("this raises their risk")
