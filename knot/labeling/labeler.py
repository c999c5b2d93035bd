"""The pipeline from records to labels: candidates, teacher answers and answer matching."""

import logging
import sys
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from knot.candidates import generation
from knot.candidates.build import build_candidates, needs_generation
from knot.candidates.retrieval import Retriever
from knot.config import LabelingConfig
from knot.datasets.files import read_records, write_records
from knot.datasets.splits import sample_records
from knot.errors import KnotError
from knot.labeling.answer_change import derive_labels
from knot.labeling.answer_matching.factory import create_answer_matcher
from knot.labeling.collection import Planner, find_logged_response
from knot.labeling.label_collector import LabelCollector
from knot.labeling.summary import NO_CHANGE_WARNING, LabelCounter, LabelSummary
from knot.labeling.support_labels import get_support_labels
from knot.labeling.survival import derive_survival
from knot.records import LABELS_FORMAT, Record
from knot.runtime.distributed import DistributedContext
from knot.runtime.extensions import hash_extension
from knot.runtime.progress import create_progress_bar
from knot.runtime.storage import hash_values
from knot.teachers.base import Teacher
from knot.teachers.factory import create_local_teacher, create_teacher, log_teacher_usage
from knot.teachers.function import FunctionTeacher

log = logging.getLogger(__name__)


def has_stored_labels(records: Sequence[Record], *, accepts_support: bool) -> bool:
    """Return whether any of `records` has a teacher's labels or, if accepted, support labels."""
    return any(r.has_labels or (accepts_support and get_support_labels(r)) for r in records)


class Labeler:
    """The constructor locates every model and file that the records need, and calls no model.

    Args:
        relabel: call the teacher even if the records have labels.
        teacher: replaces `config.teacher`.
        accepts_support: whether support labels alone make the teacher unnecessary.

    Attributes:
        teacher: None if the records' stored labels are used.
    """

    def __init__(
        self,
        config: LabelingConfig,
        records: Sequence[Record],
        distributed_context: DistributedContext,
        *,
        relabel: bool,
        teacher: Teacher | None = None,
        accepts_support: bool = False,
    ) -> None:
        if not isinstance(teacher, Teacher | None):
            raise KnotError(
                "teacher must be a LocalTeacher, ServerTeacher or FunctionTeacher, "
                f"got {teacher!r:.60}"
            )
        self._config = config
        self._distributed_context = distributed_context
        self.records = records
        self.teacher: Teacher | None = None
        self._retriever: Retriever | None = None
        self._generator: Teacher | None = None
        if relabel or not has_stored_labels(records, accepts_support=accepts_support):
            self.teacher = teacher or create_teacher(config, distributed_context.size)
            self._create_candidate_sources()
        self._matcher = create_answer_matcher(config, config.judge, config.labels.entailment)

    def _create_candidate_sources(self) -> None:
        config, candidates = self._config, self._config.candidates
        needs_units = any(record.units is None for record in self.records)
        if needs_units and (candidates.retrieval.corpus or candidates.retrieval.index):
            self._retriever = Retriever(candidates.retrieval, config.cache, config.device)
        if any(needs_generation(record, candidates) for record in self.records):
            if not candidates.generator.model:
                raise KnotError("name candidates.generator.model, or set candidates.generate=never")
            self._generator = create_local_teacher(
                config, candidates.generator, style="long", max_new_tokens=generation.MAX_NEW_TOKENS
            )
        if not (self._retriever or self._generator or any(r.texts for r in self.records)):
            raise KnotError(
                "no record has `units` or `context`; name their field with "
                "data.columns.units=NAME, or a source such as candidates.retrieval.corpus=FILE"
            )

    @property
    def teachers(self) -> list[Teacher | None]:
        """The QA model, the generator and the judge."""
        return [self.teacher, self._generator, self._matcher.judge]

    @property
    def _needs_repeats(self) -> bool:
        return self.teacher is not None and not self.teacher.capabilities.is_deterministic

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the labels. A file counts by its contents, not its path."""
        config = self._config.model_dump(exclude={"data": {"columns", "loader"}})
        contents = hash_values([hash_values(record.to_json()) for record in self.records])
        candidates = config["candidates"] | {
            "generator": self._generator and self._generator.identity,
            "retrieval": self._retriever and self._retriever.identity,
        }
        if not self._needs_repeats:
            del config["labels"]["repeats"]
        teacher = self.teacher and self.teacher.describe() | {"window": self.teacher.window}
        if teacher and isinstance(self.teacher, FunctionTeacher) and not teacher["revision"]:
            teacher["revision"] = hash_extension(self.teacher.function)
            if scoring_function := self.teacher.log_likelihood_function:
                teacher["log_likelihood_function"] = hash_extension(scoring_function)
        if self._config.labels.kind == "answer_change":  # `_check_stored_kind` covers it.
            del config["labels"]["kind"]
        return {
            "data": config["data"] | {"name": None, "path": None, "contents": contents},
            "candidates": candidates,
            "teacher": teacher,
            "labels": config["labels"] | {"train_on": None} | self._matcher.describe(),
        }

    def _label_shards(self, planner: Planner | None) -> Iterator[Record]:
        config, seed = self._config, self._config.data.seed
        collector = (
            LabelCollector(self.teacher, config.labels, seed, planner) if self.teacher else None
        )
        repeat_count = config.labels.repeats if self._needs_repeats else 0
        repeated = {record.question for record in sample_records(self.records, repeat_count, seed)}
        if retriever := self._retriever:  # The index is built once, before the first model call.
            self._distributed_context.run_on_rank_zero(lambda: retriever.index is not None)

        def label_shard(shard: Sequence[Record]) -> Iterator[Record]:
            records = iter(shard)
            if collector:
                records = build_candidates(
                    shard, config.candidates, seed, retriever, self._generator
                )
                records = collector.iter_records(records, repeated)
            return (self._finalize_record(record, collector) for record in records)

        return self._distributed_context.map(label_shard, self.records)

    def _finalize_record(self, record: Record, collector: LabelCollector | None) -> Record:
        """Derive the labels that need no teacher call, and mark `record` as written by Knot."""
        options, seed = self._config.labels, self._config.data.seed
        is_stale = options.rematch and any(subset.survived for subset in record.subsets or [])
        record = derive_labels(record, self._matcher, options.alpha, seed, rematch=options.rematch)
        if is_stale or (collector and collector.needs_survival(record)):
            record = derive_survival(record, self._matcher)
        if record.likelihoods:
            record = record.replace(
                response=record.response or record.likelihoods.response,
                logged_response=find_logged_response(record),
                skipped=None,
            )
        return record.replace(format_version=LABELS_FORMAT)

    def _log_teacher(self, teacher: Teacher) -> None:
        model = teacher.identity.get("model")
        stored_model = (
            (self.records[0].teacher or {}).get("model", model) if self.records else model
        )
        if stored_model == model:
            log.info("Labelling with %s.", model)
        else:
            log.warning("Labelling with %s; the stored labels are from %s.", model, stored_model)

    def _log_stored_label_use(self) -> None:
        log.info("Using the stored labels; labels.relabel=true would call the teacher.")
        options = self._config.labels
        if options.kind in ("likelihood", "both") and not any(r.likelihoods for r in self.records):
            log.warning("labels.kind=%s changes nothing without labels.relabel=true.", options.kind)
        if (options.alpha is not None or options.rematch) and all(
            subset.answer is None for record in self.records for subset in record.subsets or []
        ):
            option = "rematch" if options.rematch else "alpha"
            log.warning("labels.%s changes nothing: these labels store no answers.", option)

    def iter_labels(self, planner: Planner | None = None) -> Generator[Record]:
        """Yield each record with its labels. `planner` replaces the default subset sampling."""
        if self.teacher is None:
            self._log_stored_label_use()
        else:
            self._log_teacher(self.teacher)
        counter = LabelCounter()
        progress_bar = create_progress_bar("labelling", len(self.records))
        # Standard output is reserved for results, whatever a user's function prints.
        with progress_bar, redirect_stdout(sys.stderr):
            for record in self._label_shards(planner):
                if record.skipped and self.teacher:
                    log.warning("Skipped record %s: it %s.", record.id, record.skipped)
                counter.add_record(record)
                progress_bar.update()
                yield record
        failure_count = 0
        if self.teacher:
            log_teacher_usage(self.teacher, self._distributed_context)
            failure_count = sum(
                self._distributed_context.gather(len(self.teacher.failed_questions))
            )
        summary = counter.get_summary()
        if not (summary["rows"] or summary["likelihood_rows"]):
            if self.teacher is None and any(map(get_support_labels, self.records)):
                return
            reason = summary["skipped"][0]["reason"] if summary["skipped"] else "has no subsets"
            raise KnotError(f"no record could be labelled; the first {reason}")
        _log_summary(summary, failure_count)

    def write_labels(self, path: Path, planner: Planner | None = None) -> None:
        """Write the labels to `path`, unless an earlier run has written them."""
        if not self._distributed_context.run_on_rank_zero(path.exists):
            with closing(self.iter_labels(planner)) as records:
                if self._distributed_context.is_global_zero:
                    write_records(path, records)
                else:
                    deque(records, maxlen=0)
        elif self.teacher and self._config.labels.kind == "answer_change":
            self._distributed_context.run_on_rank_zero(lambda: self._check_stored_kind(path))

    def _check_stored_kind(self, path: Path) -> None:
        """Reject the labels of an earlier run with `labels.kind=auto` if they lack subsets."""
        if any(r.likelihoods and not r.subsets for r in self.iter_stored_labels(path)):
            raise KnotError(
                f"{path} has records with only likelihood labels, and labels.kind is "
                "answer_change; use another output_dir"
            )

    def iter_stored_labels(self, path: Path) -> Iterator[Record]:
        """Yield the records that `write_labels` wrote, and raise if the file has been damaged."""
        record_count = 0
        try:
            for _, record in read_records(path):
                record_count += 1
                yield record
            if record_count != len(self.records):
                raise KnotError(f"{path} has {record_count} of {len(self.records)} records")
        except KnotError as error:
            raise KnotError(f"{error}; the file is damaged, delete it to label again") from None

    def load_labels(self, path: Path | None, planner: Planner | None = None) -> list[Record]:
        """Return the labeled records on every rank. A `path` stores them, or has them already."""
        if path is None:
            return list(self.iter_labels(planner))
        self.write_labels(path, planner)
        return self._distributed_context.run_on_rank_zero(
            lambda: list(self.iter_stored_labels(path))
        )


def _log_summary(summary: LabelSummary, failure_count: int) -> None:
    counts = []
    if summary["rows"]:
        counts.append(
            f"{summary['rows']} rows with mean sensitivity {summary['mean_sensitivity']:.2f}"
        )
    if summary["likelihood_rows"]:
        counts.append(f"{summary['likelihood_rows']} rows of likelihoods")
    log.info(
        "Labels: %s; %d records skipped; answers cut at max_new_tokens: %d.",
        " and ".join(counts),
        len(summary["skipped"]),
        summary["cut_answers"],
    )
    if (share := summary["full_correct"]) is not None:
        log.info("With all units, %.0f%% of the answers match their reference.", 100 * share)
    if (share := summary["logged_response_differs"]) is not None:
        log.info("The teacher disagrees with %.0f%% of the logged responses.", 100 * share)
    if (share := summary["repeat_differs"]) is not None:
        log.log(
            logging.WARNING if share else logging.INFO,
            "Repeating the same prompt changed the answer for %.0f%% of %d questions%s.",
            100 * share,
            summary["repeats"],
            ", so about as many changes in the labels are noise" if share else "",
        )
    if failure_count:
        log.warning(
            "To ask only the %d failed records again, use another output_dir.", failure_count
        )
    if not summary["teaches"]:
        log.warning(NO_CHANGE_WARNING)
