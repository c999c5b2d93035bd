"""`knot score`: rank the units of each record in a file, with or without teacher calls."""

from collections.abc import Iterable, Sequence

from knot.cli.job import Job
from knot.cli.record_output import RecordOutput, write_outputs
from knot.cli.scoring_session import Task, check_single_process, create_teacher_and_matcher
from knot.config import ScoreConfig, validate_config
from knot.page.entries import create_page_entry
from knot.records import Record
from knot.reporting.scoring_text import ScoreOptions, format_score_json, format_score_text
from knot.runtime.progress import iter_with_progress
from knot.teachers.factory import log_teacher_usage
lazy from knot.attribution.response import ResponseAttribution
lazy from knot.scoring import TeacherScorer, score_records


def _print_scores(
    task: Task,
    records: Sequence[Record],
    results: Iterable[ResponseAttribution],
    *,
    has_teacher: bool,
) -> None:
    options = ScoreOptions(task.explain, task.support, has_teacher)
    format_score = format_score_json if task.as_json else format_score_text

    def create_output(record: Record, result: ResponseAttribution) -> RecordOutput:
        logged = {"Logged response, replaced by the teacher's": record.response}
        entry = create_page_entry(result, other_responses=logged) if task.html else {}
        return RecordOutput(format_score(result, options), entry)

    outputs = map(create_output, records, results, strict=True)
    write_outputs(task, iter_with_progress("scoring", outputs, len(records)))


def run_without_teacher(task: Task, device: str) -> None:
    """Score `task.file` on `device`, with no teacher."""
    records = task.read_records()
    results = score_records(task.load_model(device), records, support=task.needs_support)
    _print_scores(task, records, results, has_teacher=False)


def run_job(job: Job, task: Task) -> None:
    """Score `task.file` with the teacher and the call budget in `job.config`."""
    config = validate_config(ScoreConfig, job.config)
    check_single_process(job)
    if not config.calls:
        run_without_teacher(task, config.device)
        return
    records = task.read_records()
    teacher, matcher = create_teacher_and_matcher(config)
    scorer = TeacherScorer(task.load_model(config.device), teacher, matcher, config.calls)
    results = scorer.score_records(records, support=task.needs_support)
    _print_scores(task, records, results, has_teacher=True)
    log_teacher_usage(teacher, job.distributed_context)
    scorer.log_warnings("the scores explain the teacher's answers")
