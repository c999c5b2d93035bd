"""The comparison that ends both training and evaluation."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

from knot.api import Knot
from knot.attribution.protocol import Attribution, Attributor, Baseline
from knot.config import DEFAULT_TABLE_CALLS
from knot.datasets.splits import select_labeled_records
from knot.errors import summarize_error
from knot.evaluation import drop_baselines
from knot.evaluation.baselines import FittedBaseline, StringRule, fit_baselines, validate_baselines
from knot.evaluation.compare import compare_attributors
from knot.evaluation.drop_comparison import compare_drop_methods
from knot.evaluation.drop_knot import estimate_with_knot
from knot.evaluation.drop_table import DropMethod, DropTable
from knot.evaluation.model_selection import (
    exclude_bundled_questions,
    exclude_training_questions,
    select_models,
)
from knot.evaluation.support import compare_support
from knot.labeling.summary import summarize_labels
from knot.labeling.support_labels import get_support_labels, select_support_records
from knot.records import Record, Split
from knot.results import (
    INITIAL_MODEL_NAME,
    METRICS_FORMAT,
    MODEL_NAME,
    Comparison,
    EvaluationMetrics,
    LikelihoodComparison,
)

log = logging.getLogger(__name__)

_BASELINE_CALLS = (16, 32, 64)


@dataclass(frozen=True)
class HiddenResponseKnot:
    """The estimates of `model` with each record's response hidden."""

    model: Knot

    def attribute_records(self, records: Sequence[Record]) -> Iterator[Attribution]:
        return self.model.attribute_records(records, hide_response=True)


def select_evaluated_records(records: Sequence[Record], split: Split) -> list[Record]:
    """Return the `records` of `split` that have labels for any head."""
    return [r for r in records if r.split == split and (r.has_labels or get_support_labels(r))]


def select_unseen_test_records(records: Sequence[Record], *models: Knot) -> list[Record]:
    """Return the test `records` that share no question or article with any training data."""
    return exclude_training_questions([r for r in records if r.split == "test"], models)


class ModelComparison:
    """Compares estimators with baselines on each kind of label. Baselines are fitted on first use.

    Args:
        models: the estimators by name. The first determines the baselines' training rows.
        training_records: the first model's labels; may be empty.
        baselines: built-in names and `Baseline` objects.
        table_calls: the first model's call budgets on full likelihood tables.
        initial_model: the estimator that training started from, if any.
    """

    def __init__(
        self,
        models: Mapping[str, Knot],
        training_records: Sequence[Record],
        baselines: Sequence[str | Baseline],
        table_calls: Sequence[int] = DEFAULT_TABLE_CALLS,
        initial_model: Knot | None = None,
    ) -> None:
        self._models, self._training_records = dict(models), training_records
        self._baselines, self._table_calls = baselines, table_calls
        self._custom_baselines = [b for b in baselines if not isinstance(b, str)]
        self._has_single_model = len(models) == 1
        if initial_model:
            self._models[INITIAL_MODEL_NAME] = initial_model

    @cached_property
    def answer_change_models(self) -> dict[str, Knot]:
        """The estimators that predict answer change, by name."""
        return select_models(self._models, "answer_change")

    @cached_property
    def _token_models(self) -> dict[str, Knot]:
        """The estimators that predict losses of log-probability, by name."""
        return select_models(self._models, "tokens")

    @cached_property
    def _fitted_baselines(self) -> dict[str, Attributor]:
        """The baselines, fitted on the first model's answer-change rows if there are any."""
        model = next(iter(self._models.values()))
        config = model.metadata.training["config"]
        train, dev = (
            select_labeled_records(self._training_records, split, config["labels"]["train_on"])
            for split in ("train", "dev")
        )
        if not (train and dev):
            return {}
        return fit_baselines(train, dev, config["seed"], model.feature_extractor, self._baselines)

    @cached_property
    def attributors(self) -> dict[str, Attributor]:
        """The methods that predict answer change, by name."""
        attributors: dict[str, Attributor] = dict(self.answer_change_models)
        name, model = next(iter(self.answer_change_models.items()))
        if self._has_single_model and "response" in model.metadata.model.signals:
            attributors[f"{name}, no response"] = HiddenResponseKnot(model)
        fitted = self._fitted_baselines
        if names := [b.name for b in self._custom_baselines if b.name not in fitted]:
            log.warning(
                "Left out %s: there are no train and dev labels to fit on.", ", ".join(names)
            )
        return attributors | fitted | {StringRule.name: StringRule()}

    @cached_property
    def _custom_drop_methods(self) -> dict[str, DropMethod]:
        """Without answer-change rows, a custom baseline is fitted on the likelihood records."""
        train, dev = (
            [r for r in self._training_records if r.split == split and r.likelihoods]
            for split in ("train", "dev")
        )
        methods: dict[str, DropMethod] = {}
        for baseline in self._custom_baselines:
            fitted = self._fitted_baselines.get(baseline.name)
            if not isinstance(fitted, FittedBaseline):
                try:
                    fitted = FittedBaseline(baseline, train, dev)
                except Exception as error:  # A user's `fit` may require answer-change labels.
                    log.warning(
                        "Left out %s: its fit failed on %d records with only likelihood labels: %s",
                        *(baseline.name, len(train), summarize_error(error)),
                    )
                    continue
            methods[baseline.name] = partial(
                drop_baselines.estimate_with_attributor, fitted.run_attributor
            )
        return methods

    def _create_drop_methods(self, tables: Sequence[DropTable]) -> dict[str, DropMethod]:
        """Methods with calls need full tables. A budget above every table's size is omitted."""
        methods: dict[str, DropMethod] = {
            name: partial(estimate_with_knot, model, 0)
            for name, model in self._token_models.items()
        }
        baselines = drop_baselines.create_word_baselines()
        if all(table.is_full for table in tables):
            row_count = max(len(table.removed) for table in tables)
            name, model = next(iter(self._token_models.items()))
            for calls in self._table_calls:
                if calls <= row_count:
                    methods[f"{name}, {calls} calls"] = partial(estimate_with_knot, model, calls)
            budgets = [calls for calls in _BASELINE_CALLS if calls <= row_count]
            baselines |= drop_baselines.create_call_baselines(budgets)
        methods |= baselines
        for name, method in self._custom_drop_methods.items():
            methods[f"{name} (custom)" if name in methods else name] = method
        return methods

    def compare_likelihoods(
        self, records: Sequence[Record], *, with_intervals: bool
    ) -> LikelihoodComparison | None:
        """Return the comparison on the likelihood labels of `records`; None if there are none."""
        if records := [record for record in records if record.likelihoods and record.texts]:
            records = exclude_bundled_questions(records, self._models.values(), "tokens")
        tables = [DropTable.from_labels(r, r.likelihoods) for r in records if r.likelihoods]
        if not tables:
            return None

        def compare_tables(selected: Sequence[DropTable]) -> LikelihoodComparison:
            methods = self._create_drop_methods(selected)
            return compare_drop_methods(selected, methods, with_intervals=with_intervals)

        comparison = compare_tables(tables)
        if 0 < len(full_tables := [table for table in tables if table.is_full]) < len(tables):
            comparison["full_tables"] = compare_tables(full_tables)
        return comparison

    def compute_metrics(
        self, records: Sequence[Record], all_records: Sequence[Record], *, detailed: bool = False
    ) -> EvaluationMetrics:
        """Return the required keys of `metrics.json`, and `likelihoods` if there are such labels.

        Args:
            records: the labeled records of the evaluated split.
            all_records: the records of all splits, for the label summary.
            detailed: add intervals, views by removal size, and calibration curves.
        """
        attributors: dict[str, Attributor] = {}
        if labeled := [record for record in records if record.subsets]:
            labeled = exclude_bundled_questions(labeled, self._models.values(), "answer_change")
            attributors = self.attributors
        if all(record.response is None for record in labeled):
            attributors = {
                name: attributor
                for name, attributor in attributors.items()
                if not isinstance(attributor, HiddenResponseKnot | StringRule)
            }
        comparison = compare_attributors(labeled, attributors, detailed=detailed)
        if likelihoods := self.compare_likelihoods(records, with_intervals=detailed):
            comparison["likelihoods"] = likelihoods
        if support_records := select_support_records(records):
            unseen = exclude_bundled_questions(support_records, self._models.values(), "support")
            if unseen:
                models = select_models(self._models, "support")
                comparison["support"] = compare_support(unseen, models, with_intervals=detailed)
        metrics = {
            "format_version": METRICS_FORMAT,
            "split": records[0].split,
            "teacher": records[0].teacher,
            **comparison,
            "labels": summarize_labels(all_records),
        }
        return cast(EvaluationMetrics, metrics)


def _compare_on_dev(model: Knot, records: Sequence[Record]) -> Comparison:
    """Score only the heads that `model` trained, for selecting among runs."""
    labeled = []
    if "answer_change" in model.trained_heads:
        labeled = select_labeled_records(records, "dev")
    comparison = compare_attributors(labeled, {MODEL_NAME: model})
    dev = [record for record in records if record.split == "dev" and record.texts]
    tables = [DropTable.from_labels(r, r.likelihoods) for r in dev if r.likelihoods]
    if tables and "tokens" in model.trained_heads:
        methods = {MODEL_NAME: partial(estimate_with_knot, model, 0)}
        comparison["likelihoods"] = compare_drop_methods(tables, methods, with_intervals=False)
    if (labeled := select_support_records(records, "dev")) and "support" in model.trained_heads:
        comparison["support"] = compare_support(labeled, {MODEL_NAME: model}, with_intervals=False)
    return comparison


def compare_after_training(
    model: Knot,
    records: Sequence[Record],
    baselines: Sequence[str | Baseline],
    initial_model: Knot | None,
) -> EvaluationMetrics:
    """Return the contents of a training run's `metrics.json`.

    Args:
        model: the trained estimator.
        records: the labeled records of all splits. Dev is evaluated if no test record is usable.
        baselines: built-in names and `Baseline` objects.
        initial_model: the estimator that training started from, if any.
    """
    validate_baselines(baselines)
    test = select_unseen_test_records(select_evaluated_records(records, "test"), model)
    evaluated = test or select_evaluated_records(records, "dev")
    comparison = ModelComparison(
        {MODEL_NAME: model}, records, baselines, initial_model=initial_model
    )
    metrics = comparison.compute_metrics(evaluated, records)
    metrics["dev"] = _compare_on_dev(model, records)
    return metrics
