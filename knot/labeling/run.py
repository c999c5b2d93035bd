"""`label_records`: label removed subsets with a teacher."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from knot.config import LabelingConfig, TrainConfig, resolve_options
from knot.datasets.files import RecordSource, write_records
from knot.datasets.loading import load_records
from knot.datasets.record_store import DiskRecordStore
from knot.labeling.collection import Planner
from knot.labeling.labeler import Labeler
from knot.labeling.summary import LabelSummary, summarize_labels
from knot.records import Record
from knot.runtime.distributed import DistributedContext
from knot.runtime.extensions import hash_extension
from knot.runtime.run_directory import RunContext, lock_run_directory
from knot.runtime.storage import PathLike
from knot.teachers.base import Teacher
from knot.teachers.resuming import restore_stored_dtype


class LabeledRecords(DiskRecordStore):
    """A sequence of labeled records, kept in a temporary file.

    Attributes:
        path: the `labels.jsonl` that was written, if there was an output directory.
    """

    def __init__(self, records: Iterable[Record], path: Path | None = None) -> None:
        super().__init__(records)
        self.path = path

    @property
    def summary(self) -> LabelSummary:
        """Counts of questions, rows and skipped records, as under `labels` in `metrics.json`."""
        return summarize_labels(self)

    def save(self, path: PathLike) -> None:
        """Write the records to `path` as JSON Lines."""
        write_records(Path(path).expanduser(), self)


def create_labeler(
    config: LabelingConfig,
    data: RecordSource | None,
    teacher: Teacher | None,
    distributed_context: DistributedContext,
    *,
    accepts_support: bool = False,
) -> Labeler:
    """Load the records. A `teacher` that is passed explicitly replaces their stored labels.

    With `accepts_support`, records with only support labels need no teacher unless one is named.
    """
    records = load_records(config.data, data, label_kind=config.labels.kind)
    relabel = config.labels.relabel or teacher is not None
    if config.labels.kind == "answer_change":  # Stored likelihoods are no substitute.
        relabel = relabel or not any(record.subsets for record in records)
    accepts_support &= config.teacher == type(config.teacher)() and config.labels.kind == "auto"
    options: dict[str, Any] = {"relabel": relabel, "accepts_support": accepts_support}
    return Labeler(config, records, distributed_context, teacher=teacher, **options)


def label_records(
    data: RecordSource | None = None,
    teacher: Teacher | None = None,
    *,
    output_dir: PathLike | None = None,
    config: LabelingConfig | Mapping[str, Any] | None = None,
    planner: Planner | None = None,
    context: RunContext | None = None,
) -> LabeledRecords:
    """Ask a teacher each question with subsets of its units removed, and label each subset.

    Args:
        data: a file, or an iterable of mappings or `Record`s. None uses `config.data`.
        teacher: the QA model. None uses the records' stored labels, or else `config.teacher`.
        output_dir: where to write `labels.jsonl`. None writes no file.
        config: the options of `knot label`, such as `{"labels": {"subsets": 20}}`.
        planner: replaces the subset sampling. It maps a record to a mapping from each tuple of
            removed unit indices to the name of its strategy.
        context: set by the `knot` command, whose runs always have an output directory.
    """
    options = resolve_options(LabelingConfig, config, output_dir)
    if isinstance(options, TrainConfig) and not options.model.tokens:
        options = options.disable_likelihoods()
    run_context = context or RunContext()
    labeler = create_labeler(options, data, teacher, run_context.distributed_context)
    if options.output_dir is None and context is None:
        return LabeledRecords(labeler.iter_labels(planner))

    def get_identity() -> dict[str, Any]:
        identity = labeler.identity
        if planner is not None:
            identity["labels"]["planner"] = hash_extension(planner)
        return identity

    name = f"labels-{options.data.title}"
    identity = restore_stored_dtype(
        labeler.teachers, get_identity, run_context, options.output_dir, name
    )
    with lock_run_directory(run_context, options.output_dir, "train", name, identity) as directory:
        labeler.write_labels(path := directory.path / "labels.jsonl", planner)
        is_reader = run_context.distributed_context.is_global_zero
        return LabeledRecords(labeler.iter_stored_labels(path) if is_reader else [], path)
