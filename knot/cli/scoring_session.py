"""The arguments and inputs that `knot score` and `knot review` share."""

import logging
from pathlib import Path
from typing import NamedTuple

from knot.attribution.review import has_response
from knot.cli.console import disable_loading_bars
from knot.cli.job import Job
from knot.config import ReviewConfig
from knot.datasets.files import read_records
from knot.datasets.record_store import DiskRecordStore
from knot.errors import KnotError
from knot.labeling.answer_matching.factory import create_answer_matcher
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.teachers.base import Teacher
from knot.teachers.factory import create_teacher
lazy from knot.api import Knot
lazy from knot.runtime.extensions import resolve_target

log = logging.getLogger(__name__)


class Task(NamedTuple):
    """The command-line arguments other than config overrides."""

    file: str
    columns: dict[str, str]
    model: str | None
    as_json: bool
    explain: bool = False
    support: bool = False
    top: int | None = None
    html: Path | None = None
    head: str | None = None  # The dotted name of the class of a custom head.

    @property
    def needs_support(self) -> bool:
        """Whether the output has the support of every statement."""
        return self.support or self.html is not None

    def read_records(self) -> DiskRecordStore:
        """Read and validate all records of `file`."""
        records = DiskRecordStore(record for _, record in read_records(self.file, self.columns))
        if not records:
            log.warning("%s holds no records.", "Standard input" if self.file == "-" else self.file)
        no_units_count = no_answer_count = 0
        for record in records:
            no_units_count += record.units is None and record.context is None
            no_answer_count += bool(record.response) and not has_response(record)
        if no_units_count:
            log.warning(
                "%d of %d records have neither `units` nor `context`; data.columns.units=NAME "
                "names another field.",
                no_units_count,
                len(records),
            )
        if no_answer_count:
            log.warning(
                "%d of %d responses are blank, only reasoning or a lead-in, and count as missing.",
                no_answer_count,
                len(records),
            )
        return records

    def load_model(self, device: str) -> Knot:
        """Load the estimator `model` on `device`."""
        disable_loading_bars()
        head = resolve_target({"_target_": self.head}).func if self.head else None
        return Knot.load(self.model, device=device, head=head)


def check_single_process(job: Job) -> None:
    """Raise `KnotError` if `job` has more than one rank."""
    if job.distributed_context.size > 1:
        raise KnotError("this command runs in one process; split the file to use several")


def create_teacher_and_matcher(config: ReviewConfig) -> tuple[Teacher, AnswerMatcher]:
    """Create the teacher and the answer matcher that `config` names."""
    return create_teacher(config), create_answer_matcher(config, config.judge, config.entailment)
