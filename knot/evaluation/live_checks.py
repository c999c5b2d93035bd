"""The live checks of `knot evaluate`, distributed over the job's ranks."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, cast

from knot.api import Knot
from knot.attribution.adaptive_sampling import check_budget
from knot.attribution.protocol import Attribution, Attributor
from knot.attribution.review import Assessment, measure_assessment
from knot.config import EvaluateConfig
from knot.datasets.splits import sample_records, select_labeled_records
from knot.errors import KnotError
from knot.evaluation import llm_rank
from knot.evaluation.calibration import ScoreCalibrator
from knot.evaluation.compare import build_subset_view
from knot.evaluation.interventions import (
    attribute_record,
    measure_effects,
    measure_pruning,
    measure_risks,
)
from knot.evaluation.references import (
    BudgetedKnot,
    LeaveOneOut,
    MonteCarloShapley,
    RandomRanking,
    SessionProvider,
)
from knot.evaluation.relabeling import create_answer_labeler
from knot.evaluation.screening import build_screening_view
from knot.evaluation.views import build_mean_view
from knot.labeling.answer_matching.factory import create_answer_matcher
from knot.labeling.session import AblationSession
from knot.labeling.summary import SkippedRecord
from knot.records import Record
from knot.results import (
    LiveView,
    Metrics,
    RiskBasis,
    RiskScreening,
    ScreeningView,
    SubsetView,
)
from knot.runtime.distributed import DistributedContext
from knot.runtime.progress import iter_with_progress
from knot.teachers.base import RecordRejectedError, Teacher
from knot.teachers.factory import create_local_teacher, log_teacher_usage

log = logging.getLogger(__name__)

# By value of `live.costly`.
_CALLS_PER_UNIT = {"LLM-Rank": 0, "LOO": 1, "MC-S4": 4, "MC-S16": 16}

AttributedRecord = tuple[Record, Mapping[str, Attribution]]


class _Measurements(NamedTuple):
    """The measurements of one test question. The first three fields are by method name."""

    attributions: dict[str, Attribution]
    effects: dict[str, Metrics]
    risks: dict[str, dict[tuple[RiskBasis, int], float | None]]
    pruning: dict[str, Metrics]
    assessment: Assessment
    has_answer_changed: bool


def _create_ranking_model(config: EvaluateConfig, teacher: Teacher) -> Teacher | None:
    if "LLM-Rank" not in config.live.costly:
        return None
    if config.live.ranker.model:
        return create_local_teacher(
            config, config.live.ranker, style="long", max_new_tokens=llm_rank.MAX_NEW_TOKENS
        )
    if teacher.capabilities.accepts_prompts:
        return teacher.copy_with_long_style(llm_rank.MAX_NEW_TOKENS)
    log.warning("LLM-Rank is left out: the teacher accepts no prompts. Set live.ranker.model.")
    return None


def _compare_subset_predictions(
    test: Sequence[AttributedRecord], dev: Sequence[AttributedRecord]
) -> SubsetView:
    """Build Table 10. A method without a game is calibrated on `dev`, or else omitted."""
    attributions = {}
    for name in test[0][1]:
        results = [by_method[name] for _, by_method in test]
        dev_scores = [
            (record, by_method[name].scores)
            for record, by_method in dev
            if name in by_method and not by_method[name].has_failed
        ]
        if dev_scores:
            results = list(map(ScoreCalibrator(dev_scores).add_game, results))
        if any(result.game and not result.has_failed for result in results):
            attributions[name] = results
    return build_subset_view([record for record, _ in test], attributions, with_intervals=True)


def _build_risk_screening(
    results: Sequence[tuple[Record, _Measurements]], k_values: Sequence[int]
) -> RiskScreening | None:
    records = [record for record, _ in results if record.correct is not None]
    measurements = [result for record, result in results if record.correct is not None]
    if len({record.correct for record in records}) < 2:
        log.warning("Risk screening is left out: it needs both correct and wrong answers.")
        return None
    peers: dict[str, list[float | None]] = {}
    confidences = [result.assessment.confidence for result in measurements]
    if any(value is not None for value in confidences):
        peers["Teacher's confidence"] = [None if value is None else -value for value in confidences]
    peers["knot review"] = [result.assessment.risk for result in measurements]

    def build_risk_view(basis: RiskBasis, k: int) -> ScreeningView:
        risks = {
            name: [result.risks[name][basis, k] for result in measurements]
            for name in measurements[0].risks
        }
        return build_screening_view(records, peers | risks if basis == "agreement" else risks)

    return {
        "error": sum(not record.correct for record in records) / len(records),
        "agreement": {str(k): build_risk_view("agreement", k) for k in k_values},
        "reference": {str(k): build_risk_view("reference", k) for k in k_values},
    }


class LiveChecks:
    """Tests attributors against `teacher`. The constructor resolves all models and calls none."""

    def __init__(
        self, config: EvaluateConfig, distributed_context: DistributedContext, teacher: Teacher
    ) -> None:
        self._config, self._distributed_context = config, distributed_context
        self._teacher = teacher
        matcher = create_answer_matcher(config, config.judge, config.labels.entailment)
        self._sessions = SessionProvider(teacher, matcher)
        self._ranking_model = _create_ranking_model(config, teacher)
        self.teachers = [matcher.judge, self._ranking_model]
        self._references = self._create_references()
        self._skipped: list[SkippedRecord] = []

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that determine the results."""
        ranker = self._ranking_model and self._ranking_model.identity
        return self._config.live.model_dump() | {"ranker": ranker}

    def create_attributors(self, model_name: str, model: Knot) -> dict[str, Attributor]:
        """Return the attributors that only the live checks use, by name."""
        attributors: dict[str, Attributor] = {"Random": RandomRanking(self._config.data.seed)}
        for calls in self._config.live.calls:
            attributors[f"{model_name}, {calls} calls"] = BudgetedKnot(self._sessions, model, calls)
        return attributors | self._references

    def run_checks(
        self,
        test_records: Sequence[Record],
        dev_records: Sequence[Record],
        model: Knot,
        attributors: Mapping[str, Attributor],
        output_directory: Path | None,
    ) -> tuple[LiveView, RiskScreening | None] | None:
        """Return `live` and `risk` of `metrics.json` on rank zero, and None on the other ranks.

        Args:
            test_records: the pool of `live.questions`.
            dev_records: the pool of `live.dev`, for calibrating the costly references.
            model: the estimator for pruning and for `knot review`.
            attributors: the methods to test, including those of `create_attributors`.
            output_directory: receives `live.jsonl`.
        """
        self._skipped = []
        test, dev = self._label_samples(test_records, dev_records, output_directory)
        results = self._map_sessions(
            "live checks", test, lambda session: self._measure_record(session, model, attributors)
        )
        dev_results = self._map_sessions(
            "calibrating", dev, lambda session: attribute_record(session.record, self._references)
        )
        log_teacher_usage(self._teacher, self._distributed_context)
        if not results:
            reason = self._skipped[0]["reason"]
            raise KnotError(f"no record could be checked live; the first {reason}")
        if not self._distributed_context.is_global_zero:
            return None
        return self._build_view(results, dev_results), _build_risk_screening(
            results, self._config.live.k
        )

    def _create_references(self) -> dict[str, Attributor]:
        sessions, seed = self._sessions, self._config.data.seed
        references: dict[str, Attributor] = {}
        if self._ranking_model:
            references["LLM-Rank"] = llm_rank.LLMRank(sessions, self._ranking_model)
        references["LOO"] = LeaveOneOut(sessions)
        references |= {f"MC-S{n}": MonteCarloShapley(sessions, n, seed) for n in (4, 16)}
        return {name: r for name, r in references.items() if name in self._config.live.costly}

    def _label_samples(
        self, test: Sequence[Record], dev: Sequence[Record], output_directory: Path | None
    ) -> tuple[list[Record], list[Record]]:
        """Sample records and relabel them, so that all answers come from one teacher."""
        config, references = self._config, self._references
        records = sample_records(test, config.live.questions, config.data.seed)
        test_count = len(records)
        if references:
            if not dev:
                log.warning("With no dev questions, %s predict no subsets.", ", ".join(references))
            records += sample_records(dev, config.live.dev, config.data.seed)
        unit_counts = [len(record.texts) for record in records]
        check_budget(max(config.live.calls, default=0), max(unit_counts))
        if calls := sum(unit_counts) * sum(_CALLS_PER_UNIT[name] for name in references):
            log.info("The costly references take up to %s calls; see live.costly.", f"{calls:,}")
        log.info(
            "Live checks: %d test and %d dev questions.", test_count, len(records) - test_count
        )
        labeler = create_answer_labeler(config, records, self._distributed_context, self._teacher)
        labeled = labeler.load_labels(output_directory and output_directory / "live.jsonl")
        self._skipped += [{"id": r.id, "reason": r.skipped} for r in labeled if r.skipped]
        return select_labeled_records(labeled, "test"), select_labeled_records(labeled, "dev")

    def _map_sessions[Result](
        self, title: str, records: Sequence[Record], function: Callable[[AblationSession], Result]
    ) -> list[tuple[Record, Result]]:
        """Apply `function` to each record's session, and skip records that the teacher rejects."""

        def process_shard(shard: Sequence[Record]) -> Iterator[Result | str]:
            for record in shard:
                try:
                    yield function(self._sessions.open_session(record))
                except RecordRejectedError as error:
                    yield str(error)

        outputs = self._distributed_context.map(process_shard, records, block=4)
        results = []
        with redirect_stdout(sys.stderr):
            progress = iter_with_progress(title, outputs, len(records))
            for record, output in zip(records, progress, strict=True):
                if isinstance(output, str):
                    log.warning("Skipped record %s: it %s.", record.id, output)
                    self._skipped.append({"id": record.id, "reason": output})
                else:
                    results.append((record, output))
        return results

    def _measure_record(
        self, session: AblationSession, model: Knot, attributors: Mapping[str, Attributor]
    ) -> _Measurements:
        record, k_values, alpha = session.record, self._config.live.k, self._config.labels.alpha
        attributions = attribute_record(record, attributors)
        effects = measure_effects(session, attributions, k_values)
        risks = {n: measure_risks(session, a, k_values, alpha) for n, a in attributions.items()}
        assessment = measure_assessment(model.assess_records([record])[0], record, session)
        pruning = measure_pruning(session, model)
        has_changed = session.has_answer_changed or bool(record.sensitivities.any())
        return _Measurements(attributions, effects, risks, pruning, assessment, has_changed)

    def _build_view(
        self, results: Sequence[tuple[Record, _Measurements]], dev: Sequence[AttributedRecord]
    ) -> LiveView:
        k_values = self._config.live.k
        test = [(record, result.attributions) for record, result in results]
        view = {
            **build_mean_view([result.effects for _, result in results], f"drop@{max(k_values)}"),
            "k": k_values,
            "subsets": _compare_subset_predictions(test, dev),
            "pruning": build_mean_view([result.pruning for _, result in results]),
            "teacher": self._teacher.describe(),
            "ranker": self.identity["ranker"],
            "skipped": self._skipped,
        }
        if not any(result.has_answer_changed for _, result in results):
            view["no_answer_changed"] = True
        return cast(LiveView, view)
