"""The checks of `knot evaluate`: baselines, label statistics, the oracle and the live checks."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from knot.api import Knot
from knot.attribution.protocol import Baseline
from knot.config import DEFAULT_TABLE_CALLS, EvaluateConfig
from knot.datasets.files import write_records
from knot.datasets.splits import sample_records, select_labeled_records, select_records_with_labels
from knot.errors import KnotError
from knot.evaluation.agreement import measure_agreement, sample_balanced_rows
from knot.evaluation.baselines import validate_baselines
from knot.evaluation.label_statistics import compute_label_statistics
from knot.evaluation.likelihood_oracle import get_scored_response, label_full_tables
from knot.evaluation.live_checks import LiveChecks
from knot.evaluation.model_selection import exclude_bundled_questions, select_models
from knot.evaluation.oracle import (
    compare_with_oracle,
    plan_all_removals,
    sample_units,
    select_complete_records,
)
from knot.evaluation.relabeling import create_answer_labeler
from knot.evaluation.results import ModelComparison, select_evaluated_records
from knot.labeling.answer_matching.matcher import JUDGE_TOKENS
from knot.records import Record
from knot.reporting.examples import (
    Example,
    build_answer_example,
    build_response_example,
    select_examples,
)
from knot.results import MODEL_NAME, EvaluationMetrics, LikelihoodOracle
from knot.runtime.distributed import DistributedContext
from knot.teachers.base import Teacher
from knot.teachers.factory import create_local_teacher

log = logging.getLogger(__name__)

_NO_UNSEEN_QUESTION = (
    "no test question is new to the bundled estimator, whose head the model uses; name some with "
    "data.path="
)


def _build_model_names(paths: Sequence[str]) -> list[str]:
    """Name several checkpoints by the shortest suffixes of their `paths` that are distinct."""
    if len(paths) == 1:
        return [MODEL_NAME]
    for depth in range(1, max(len(Path(path).parts) for path in paths) + 1):
        suffixes = ["/".join(Path(path).parts[-depth:]) for path in paths]
        if len(set(suffixes)) == len(paths):
            return [f"{MODEL_NAME} ({suffix})" for suffix in suffixes]
    raise KnotError("checkpoint names the same path twice")


def _create_judge(config: EvaluateConfig) -> Teacher | None:
    if not config.agreement.rows:
        return None
    judge_config = config.agreement.judge if config.agreement.judge.model else config.judge
    if not judge_config.model:
        raise KnotError("agreement.rows needs a judge; name one with agreement.judge.model=")
    return create_local_teacher(config, judge_config, max_new_tokens=JUDGE_TOKENS)


def _add_oracles(
    metrics: EvaluationMetrics,
    comparison: ModelComparison,
    answer_records: Sequence[Record],
    table_records: Sequence[Record],
    unit_count: int,
) -> None:
    """Add to `metrics` the oracle for each kind of record that has all its removals labeled."""
    if answer_records:
        metrics["oracle"] = compare_with_oracle(answer_records, comparison.attributors, unit_count)
    if likelihoods := comparison.compare_likelihoods(table_records, with_intervals=True):
        source = {"units": unit_count, "teacher": table_records[0].teacher}
        metrics["likelihood_oracle"] = cast(LikelihoodOracle, {**likelihoods, **source})


class EvaluationSuite:
    """The checks that `config` enables. The constructor validates them and calls no model.

    Args:
        config: the evaluation options.
        models: the estimators to compare. The first determines the baselines' training rows.
        checkpoint_names: the path of each model, for display.
        distributed_context: the ranks that share the teacher calls and the encoding.
        teacher: the QA model; required for the oracle and the live checks.
        baselines: built-in names and `Baseline` objects.
    """

    def __init__(
        self,
        config: EvaluateConfig,
        models: Sequence[Knot],
        checkpoint_names: Sequence[str],
        distributed_context: DistributedContext,
        *,
        teacher: Teacher | None,
        baselines: Sequence[str | Baseline],
    ) -> None:
        needs_teacher = config.oracle.units or config.live.questions
        if needs_teacher and teacher is None:
            raise KnotError("oracle.units and live.questions need a teacher")
        validate_baselines(baselines)
        self._config, self._distributed_context = config, distributed_context
        self._teacher, self._baselines = teacher, baselines
        names = _build_model_names(checkpoint_names)
        self._models = dict(zip(names, models, strict=True))
        self._paths = dict(zip(names, checkpoint_names, strict=True))
        self._live_checks, self._live_attributors = None, {}
        if teacher and config.live.questions:
            self._live_checks = LiveChecks(config, distributed_context, teacher)
            name, model = next(iter(select_models(self._models, "answer_change").items()))
            self._live_attributors = self._live_checks.create_attributors(name, model)
        for baseline in baselines:
            if not isinstance(baseline, str) and baseline.name in (*names, *self._live_attributors):
                raise KnotError(f"the baseline name {baseline.name!r} is already in use")
        self._judge = _create_judge(config)

    @property
    def teachers(self) -> list[Teacher | None]:
        """The QA model and the other generative models that the checks call."""
        live_teachers = self._live_checks.teachers if self._live_checks else []
        return [self._teacher, self._judge, *live_teachers]

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that determine the results, for the run fingerprint."""
        config, teacher, judge = self._config, self._teacher, self._judge
        needs_teacher = config.oracle.units or config.live.questions
        identity: dict[str, Any] = {
            "examples": config.examples,
            "oracle": config.oracle.model_dump(),
            "live": {"checks": self._live_checks and self._live_checks.identity},
            "agreement": {"rows": config.agreement.rows, "judge": judge and judge.identity},
            "probed": {"teacher": teacher.describe() if teacher and needs_teacher else None},
        }
        if tuple(config.table_calls) != DEFAULT_TABLE_CALLS:
            identity["table_calls"] = config.table_calls
        return identity

    def run(
        self,
        test_records: Sequence[Record],
        training_records: Sequence[Record],
        output_directory: Path | None,
    ) -> EvaluationMetrics:
        """Return the contents of `metrics.json`. Every rank must call this and gets the result.

        Args:
            test_records: labeled test records.
            training_records: the first model's labels, for the baselines; may be empty.
            output_directory: receives the labels of the oracles and of the live checks, or is None.
        """
        config, context, live_results = self._config, self._distributed_context, None
        labeled = select_evaluated_records(test_records, "test")
        if not labeled:
            raise KnotError("there are no labeled test records to evaluate on")
        comparison = ModelComparison(
            self._models, training_records, self._baselines, config.table_calls
        )
        answerable = labeled
        if config.oracle.units or self._live_checks:
            answerable = exclude_bundled_questions(labeled, self._models.values(), "answer_change")
        if not answerable:
            raise KnotError(_NO_UNSEEN_QUESTION)
        oracle_records = self._label_oracle_records(answerable, output_directory)
        table_records = self._label_table_records(labeled, output_directory)
        if context.size > 1:  # Every rank fills the embedding cache, which rank zero then reads.
            for model in self._models.values():
                read = model.feature_extractor.encode_records
                list(context.map(read, [*labeled, *oracle_records], block=1024))
        if self._live_checks:
            live_results = self._live_checks.run_checks(
                answerable,
                select_records_with_labels(training_records, "dev"),
                next(iter(comparison.answer_change_models.values())),
                comparison.attributors | self._live_attributors,
                output_directory,
            )

        def compute_metrics() -> EvaluationMetrics:
            teacher = labeled[0].teacher
            others = [r for r in training_records if r.split != "test" and r.teacher == teacher]
            metrics = self._compare_offline(labeled, [*others, *test_records], comparison)
            if live_results:
                metrics["live"], metrics["risk"] = live_results
            if unit_count := config.oracle.units:
                _add_oracles(metrics, comparison, oracle_records, table_records, unit_count)
            return metrics

        return context.run_on_rank_zero(compute_metrics)

    def build_examples(self, test_records: Sequence[Record]) -> list[Example]:
        """Return the examples of the report, sampled from `test_records`."""
        return [
            build_response_example(
                record, record.likelihoods.response, select_models(self._models, "tokens")
            )
            if record.likelihoods
            else build_answer_example(record, select_models(self._models, "answer_change"))
            for record in select_examples(
                test_records, self._config.examples, self._config.data.seed
            )
        ]

    def _sample_oracle_records(self, records: Sequence[Record], title: str) -> list[Record]:
        oracle, seed = self._config.oracle, self._config.data.seed
        if not (oracle.units and records):
            return []
        sample = sample_records(records, oracle.questions, seed)
        sample = [sample_units(record, oracle.units, seed) for record in sample]
        calls = sum(2 ** len(record.texts) for record in sample)
        log.info("%s: %d questions take up to %d teacher calls.", title, len(sample), calls)
        return sample

    def _label_oracle_records(
        self, records: Sequence[Record], output_directory: Path | None
    ) -> list[Record]:
        """The full-context answers are requested again, so that all come from one teacher."""
        if not (sample := self._sample_oracle_records(records, "Oracle")):
            return []
        labeler = create_answer_labeler(
            self._config, sample, self._distributed_context, self._teacher
        )
        path = output_directory and output_directory / "oracle.jsonl"
        labeled = select_labeled_records(labeler.load_labels(path, plan_all_removals), "test")
        return select_complete_records(labeled)

    def _label_table_records(
        self, records: Sequence[Record], output_directory: Path | None
    ) -> list[Record]:
        """Return the records of the likelihood oracle, if the teacher can score text."""
        teacher, context = self._teacher, self._distributed_context
        if not (self._config.oracle.units and teacher):
            return []
        if not (records := list(filter(get_scored_response, records))):
            return []
        if not teacher.get_likelihood_level():
            log.info("The likelihood oracle is left out: the teacher cannot score a given text.")
            return []
        sample = self._sample_oracle_records(records, "Likelihood oracle")
        labeled = label_full_tables(sample, teacher, context)
        if output_directory and context.is_global_zero:
            write_records(output_directory / "likelihood_oracle.jsonl", labeled)
        return labeled

    def _compare_offline(
        self,
        test_records: Sequence[Record],
        all_records: Sequence[Record],
        comparison: ModelComparison,
    ) -> EvaluationMetrics:
        """Return the metrics that need no teacher call."""
        config = self._config
        metrics = comparison.compute_metrics(test_records, all_records, detailed=True)
        if not (metrics["methods"] or "likelihoods" in metrics or "support" in metrics):
            raise KnotError(_NO_UNSEEN_QUESTION)
        metrics["audits"] = compute_label_statistics(all_records)
        if self._judge and config.agreement.rows:
            if rows := sample_balanced_rows(all_records, config.agreement.rows, config.data.seed):
                metrics["agreement"] = measure_agreement(rows, self._judge, config.labels.alpha)
            else:
                log.warning("The judge has nothing to check: these labels store no answers.")
        metrics["checkpoints"] = {
            name: {"path": self._paths[name], "encoder": model.metadata.encoder.model}
            for name, model in self._models.items()
        }
        return metrics
