"""`evaluate_estimator`: trained estimators beside the baselines and, on request, the teacher."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from knot.api import Knot
from knot.attribution.protocol import Baseline
from knot.config import EvaluateConfig, RuntimeConfig, resolve_options, to_overrides
from knot.datasets.files import RecordSource, read_records
from knot.datasets.loading import load_records
from knot.datasets.splits import hash_training_rows, sample_records
from knot.errors import KnotError
from knot.evaluation.baseline_targets import describe_baselines, resolve_baselines
from knot.evaluation.config_merge import MergedConfig, merge_evaluation_config
from knot.evaluation.results import select_unseen_test_records
from knot.evaluation.suite import EvaluationSuite
from knot.labeling.labeler import Labeler, has_stored_labels
from knot.models.heads import HeadFactory
from knot.models.serialization import resolve_model_path
from knot.records import Record
from knot.results import EvaluationMetrics
from knot.runtime.hub import hash_weights
from knot.runtime.run_directory import RunContext, RunDirectory, lock_run_directory
from knot.runtime.storage import PathLike, hash_files, hash_values, write_text
from knot.teachers.base import Teacher
from knot.teachers.factory import create_teacher
from knot.teachers.resuming import restore_stored_dtype
lazy from knot.reporting.evaluation_page import render_evaluation_page

log = logging.getLogger(__name__)

ModelSource = Knot | PathLike


@dataclass(frozen=True)
class EvaluationResult:
    """The outcome of `evaluate_estimator`.

    Attributes:
        metrics: the contents of `metrics.json`.
        output_dir: the directory with `metrics.json` and `report.html`, if there is one.
    """

    metrics: EvaluationMetrics
    output_dir: Path | None


def _hash_model(source: ModelSource) -> str:
    if isinstance(source, Knot):
        return hash_values(hash_weights(source.network), source.metadata.model_dump())
    path = resolve_model_path(source)
    return hash_files(sorted(path.glob("*.*")) if path.is_dir() else [path])


def _iter_stored_labels(source: ModelSource, original_path: str | None) -> Iterator[list[Record]]:
    """Yield the labels files beside the model, and the one that it was trained on."""
    paths = [Path(original_path)] if original_path else []
    if not isinstance(source, Knot):
        names = dict.fromkeys(["labels.jsonl", *(path.name for path in paths)])
        directories = resolve_model_path(source).resolve().parents[:2]
        paths = [*(directory / name for directory in directories for name in names), *paths]
    for path in filter(Path.is_file, paths):
        with suppress(KnotError):
            yield [record for _, record in read_records(path)]


def _load_evaluation_records(
    merged: MergedConfig, data: RecordSource | None, source: ModelSource, models: Sequence[Knot]
) -> tuple[list[Record], list[Record]]:
    """Return the test records, and the first model's labels if they are found."""
    data_config, labels = merged.config.data, models[0].metadata.training["labels"]
    new_records = []
    if merged.has_new_data:
        new_records = list(load_records(data_config, data, default_split="test"))
    candidates = chain([new_records], _iter_stored_labels(source, labels["path"]))
    training_records = next(
        (each for each in candidates if each and hash_training_rows(each) == labels["contents"]), []
    )
    if not (new_records or training_records):
        raise KnotError(
            "the model's labels.jsonl is missing or has changed; name that file, or other test "
            "data, with data.path="
        )
    if not training_records:
        log.warning("The model's training labels were not found, so no baseline is fitted.")
    test_records = select_unseen_test_records(new_records or training_records, *models)
    test_records = sample_records(test_records, merged.test_size, data_config.seed)
    if not test_records:
        raise KnotError("no test question is new to the model; name some with data.path=")
    return test_records, training_records


def _select_teacher(
    merged: MergedConfig, teacher: Teacher | None, test_records: Sequence[Record], processes: int
) -> Teacher | None:
    """Return the teacher if the evaluation calls one."""
    config = merged.config
    is_teacher_named = teacher or merged.has_teacher_overrides
    accepts_support = not (is_teacher_named or config.oracle.units or config.live.questions)
    has_labels = has_stored_labels(test_records, accepts_support=accepts_support)
    needs_labels = config.labels.relabel or not has_labels
    if not (needs_labels or config.oracle.units or config.live.questions):
        if is_teacher_named:
            log.warning("The teacher options change nothing here without labels.relabel=true.")
        return None
    if teacher is None and merged.teacher_problem:
        raise KnotError(merged.teacher_problem)
    return teacher or create_teacher(config, processes)


def evaluate_estimator(
    model: ModelSource | Sequence[ModelSource],
    data: RecordSource | None = None,
    teacher: Teacher | None = None,
    *,
    output_dir: PathLike | None = None,
    config: EvaluateConfig | Mapping[str, Any] | None = None,
    baselines: Sequence[str | Baseline] | None = None,
    head: HeadFactory | None = None,
    context: RunContext | None = None,
) -> EvaluationResult:
    """Compare estimators with the baselines, on test questions that none was trained on.

    Args:
        model: a `Knot`, a path that `Knot.load` opens, or a list of them. The first determines the
            questions, the teacher and the baselines.
        data: the test records. None uses `config.data`, or else the model's own test split.
        teacher: replaces the run's teacher, for unlabeled records, the oracle and live checks.
        output_dir: where to write `metrics.json` and `report.html`. None writes no file.
        config: overrides of the run's options, such as `{"oracle": {"units": 4}}`.
        baselines: names of built-in baselines and `Baseline` objects, in place of the config's.
        head: the class of a custom head, for a model that is given by its path.
        context: set by the `knot` command, whose runs always have an output directory.
    """
    overrides, run_context = to_overrides(config), context or RunContext()
    distributed_context = run_context.distributed_context
    runtime_options = {k: v for k, v in overrides.items() if k in RuntimeConfig.model_fields}
    runtime = resolve_options(RuntimeConfig, runtime_options, output_dir)
    sources: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    if not sources:
        raise KnotError("model is an empty list")
    load_model = partial(Knot.load, device=runtime.device, cache=runtime.cache, head=head)
    models = [source if isinstance(source, Knot) else load_model(source) for source in sources]
    names = [f"model {i}" if isinstance(s, Knot) else str(s) for i, s in enumerate(sources, 1)]
    training = models[0].metadata.training
    merged = merge_evaluation_config(training, overrides, has_records=data is not None)
    options = merged.config
    test_records, training_records = _load_evaluation_records(merged, data, sources[0], models)
    teacher = _select_teacher(merged, teacher, test_records, distributed_context.size)
    labeler = Labeler(
        options,
        test_records,
        distributed_context,
        relabel=options.labels.relabel,
        teacher=teacher,
        accepts_support=teacher is None,
    )
    resolved_baselines = resolve_baselines(options.baselines if baselines is None else baselines)
    suite = EvaluationSuite(
        options, models, names, distributed_context, teacher=teacher, baselines=resolved_baselines
    )
    if runtime.output_dir is None and context is None:
        return EvaluationResult(suite.run(labeler.load_labels(None), training_records, None), None)

    def compute_metrics(directory: RunDirectory) -> EvaluationMetrics:
        records = labeler.load_labels(directory.path / "labels.jsonl" if labeler.teacher else None)
        metrics = suite.run(records, training_records, directory.path)

        def write_report(path: Path) -> None:
            write_text(path, render_evaluation_page(metrics, suite.build_examples(records)))

        directory.write_on_rank_zero("report.html", write_report)
        return metrics

    uses_baselines = training_records or any(record.likelihoods for record in test_records)
    sections = {
        "checkpoint": list(map(_hash_model, sources)),
        "baselines": describe_baselines(resolved_baselines) if uses_baselines else [],
    }
    identity = restore_stored_dtype(
        labeler.teachers + suite.teachers,
        lambda: labeler.identity | sections | suite.identity,
        run_context,
        runtime.output_dir,
        "evaluation",
    )
    with lock_run_directory(
        run_context, runtime.output_dir, "evaluate", "evaluation", identity
    ) as directory:
        metrics = directory.load_or_compute_metrics(partial(compute_metrics, directory))
    return EvaluationResult(metrics, directory.path)
