"""The `Knot` class: a trained estimator that scores units, with optional teacher calls."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from knot.attribution.adaptive_sampling import check_budget, refine_attribution
from knot.attribution.estimate import RecordEstimate
from knot.attribution.explanation import DEFAULT_RISK, Explanation, check_risk
from knot.attribution.head_selection import HeadSelector
from knot.attribution.predictor import Predictor
from knot.attribution.protocol import Attribution
from knot.attribution.response import ResponseAttribution, check_spans
from knot.attribution.result_fields import RankedUnit, rank_units
from knot.attribution.review import (
    Assessment,
    Review,
    attribute_within_limit,
    create_reviews,
    has_response,
    measure_assessment,
)
from knot.attribution.shapley import average_duplicate_scores
from knot.datasets.files import RecordSource, iter_record_batches
from knot.errors import KnotError
from knot.features.extractor import FeatureExtractor
from knot.history import History
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.session import AblationSession
from knot.models.heads import HeadFactory
from knot.models.network import Network
from knot.models.serialization import Head, ModelMetadata, load_network
from knot.records import (
    Floats,
    Question,
    Record,
    Removals,
    Response,
    Units,
    build_removal_mask,
    create_record,
)
from knot.runtime.locks import with_model_lock
from knot.runtime.storage import PathLike
from knot.teachers.base import Teacher
from knot.teachers.protocol import unwrap_results
from knot.teachers.responses import is_long_response
from knot.text.sentences import Span

log = logging.getLogger(__name__)

DEFAULT_CALLS = 16
_RECORDS_PER_BATCH = 256


class Knot:
    """A trained estimator. Create one with `Knot.load`. It implements `Attributor`."""

    def __init__(
        self,
        metadata: ModelMetadata,
        network: Network,
        feature_extractor: FeatureExtractor,
        cache_directory: Path | None = None,
    ) -> None:
        self.metadata = metadata
        self.feature_extractor = feature_extractor
        self._predictor = Predictor(network, feature_extractor)
        self.network = self._predictor.network
        self._cache_directory = cache_directory
        self._heads = HeadSelector(self._predictor, self.trained_heads, self._get_bundled_predictor)
        self.support_predictor = self._heads.support_predictor

    @property
    def trained_heads(self) -> frozenset[Head]:
        """The heads that had labels. The bundled estimator's head stands in for any other."""
        return self.metadata.trained_heads

    @cached_property
    def bundled_estimator(self) -> Knot:
        """The bundled estimator, on the same device and with the same cache."""
        device = str(self.feature_extractor.encoder.device)
        return Knot.load(device=device, cache=self._cache_directory)

    def _get_bundled_predictor(self) -> Predictor:
        return self.bundled_estimator._predictor

    @classmethod
    @with_model_lock
    def load(
        cls,
        path: PathLike | None = None,
        *,
        device: str = "auto",
        encoder: PathLike | None = None,
        cache: PathLike | None = None,
        head: HeadFactory | None = None,
    ) -> Knot:
        """Load an estimator. No code from its files is run.

        Args:
            path: a run directory, a model directory or a `.ckpt`; None for the bundled estimator.
            device: `auto`, `cpu` or `cuda`.
            encoder: the current path of a frozen encoder that was a local directory and has moved.
            cache: directory that stores embeddings between runs.
            head: the class of the head, if the estimator was trained with a custom one.
        """
        metadata, network = load_network("bundled" if path is None else path, head)
        encoder_config, model_config = metadata.encoder, metadata.model
        if encoder is not None:
            update = {"model": str(encoder)}
            cross_encoder = model_config.cross_encoder
            if cross_encoder and cross_encoder.model == encoder_config.model:
                cross_encoder = cross_encoder.model_copy(update=update)
                model_config = model_config.model_copy(update={"cross_encoder": cross_encoder})
            encoder_config = encoder_config.model_copy(update=update)
        cache_directory = None if cache is None else Path(cache).expanduser()
        feature_extractor = FeatureExtractor(
            encoder_config, model_config, network.reader, device, cache_directory
        )
        return cls(metadata, network, feature_extractor, cache_directory)

    def rank(
        self,
        question: Question,
        units: Units,
        response: Response | None = None,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
        teacher: Teacher | None = None,
        calls: int | None = None,
    ) -> list[RankedUnit]:
        """Return the units by descending dependency score.

        Args:
            question: the question that the QA model answered, as text, a message or a query.
            units: the passages: strings, mappings with `text` and `id`, or the documents or nodes
                of LangChain, LlamaIndex or Haystack.
            response: the QA model's answer with all units, as text, a message or an answer object.
                It improves the scores.
            choices: the options of a multiple-choice question.
            history: the earlier chat turns, as strings, messages or a chat history object.
            teacher: the QA model, to correct the estimate. If it gives likelihoods and `response`
                is a sentence or more, it scores `response`; otherwise its own answer is used.
            calls: the maximum number of teacher calls, 16 by default. 2^units gives exact scores.
        """
        record = create_record(question, units, response=response, choices=choices, history=history)
        return rank_units(record, self._attribute_record(record, teacher, calls).scores)

    def attribute_response(
        self,
        question: Question,
        units: Units,
        response: Response,
        spans: Iterable[Span] | None = None,
        history: History | None = None,
        teacher: Teacher | None = None,
        calls: int | None = None,
        *,
        choices: Sequence[str] | None = None,
    ) -> ResponseAttribution:
        """Return the scores of the units for `response`, and for each of its statements.

        Args:
            spans: (start, end) character offsets in `response`, in place of its statements.
            teacher: corrects all statements with its likelihoods of `response`. One that gives
                only text corrects the scores of the whole response, as in `rank`.

        The other arguments are those of `rank`.
        """
        record = create_record(question, units, response=response, choices=choices, history=history)
        if not has_response(record):
            raise KnotError(
                f"response has no statement, since it is blank, only reasoning or a lead-in: "
                f"{response!r:.60}; rank scores units without a response"
            )
        spans = None if spans is None else check_spans(spans, str(record.response))
        [estimate], overall = self.estimate_records([record]), None
        estimate.check_length()
        if calls := _resolve_budget(record, teacher, calls):
            assert teacher is not None
            if teacher.get_likelihood_level():
                return _measure_statements(estimate, spans, teacher, calls)
            overall = self._measure_answer_change(record, teacher, calls)
        return estimate.attribute_statements(spans, overall)

    def sensitivity(
        self,
        question: Question,
        units: Units,
        removed: Removals,
        response: Response | None = None,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
    ) -> Floats:
        """Return the predicted answer change of each removal, in [0, 1].

        Args:
            removed: lists of unit indices, or a boolean array [subsets, units].

        The other arguments are those of `rank`.
        """
        record = create_record(question, units, response=response, choices=choices, history=history)
        mask = build_removal_mask(removed, len(record.texts))
        return next(self.estimate_records([record])).predict_sensitivity(mask)

    def explain(
        self,
        question: Question,
        units: Units,
        response: Response | None = None,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
        risk: float = DEFAULT_RISK,
        teacher: Teacher | None = None,
        calls: int | None = None,
    ) -> Explanation:
        """Return the necessary units, the redundant groups and a sufficient set.

        Args:
            risk: the maximum predicted risk of keeping only the sufficient set.

        The other arguments are those of `rank`.
        """
        record = create_record(question, units, response=response, choices=choices, history=history)
        check_risk(risk)
        return self._attribute_record(record, teacher, calls).explain(risk)

    def review(
        self,
        question: Question,
        units: Units,
        response: Response,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
        teacher: Teacher | None = None,
    ) -> Assessment:
        """Estimate the probability that the units do not support a statement of `response`.

        Args:
            teacher: the QA model, which gets four calls to measure Risk@2 and its confidence.

        The other arguments are those of `rank`.
        """
        record = create_record(question, units, response=response, choices=choices, history=history)
        [predicted] = self.assess_records([record])
        if teacher is None or not predicted.evidence:
            return predicted
        session = AblationSession(record, _check_teacher(teacher), self._matcher)
        assessment = measure_assessment(predicted, record, session)
        if not session.has_answer_changed:
            _warn_answer_unchanged(session)
        return assessment

    def rank_records(self, records: RecordSource) -> Iterator[list[RankedUnit]]:
        """Yield the `rank` result of each of `records`, which are as in `attribute_records`."""
        return (rank_units(each.record, each.scores) for each in self.estimate_records(records))

    def attribute_responses(self, records: RecordSource) -> Iterator[ResponseAttribution]:
        """Yield the `attribute_response` result of each of `records`, with no teacher.

        `records` are as in `attribute_records`. If a response is absent or past the word limit, the
        result has unit scores and no statements.
        """
        return map(attribute_within_limit, self.estimate_records(records))

    def review_records(self, records: RecordSource) -> Iterator[Assessment]:
        """Yield the `review` result of each of `records`, which are as in `attribute_records`."""
        for batch in iter_record_batches(records, _RECORDS_PER_BATCH):
            yield from self.assess_records(batch)

    def attribute_records(
        self, records: RecordSource, *, hide_response: bool = False
    ) -> Iterator[Attribution]:
        """Yield the predicted game and unit scores of each record, computed in batches.

        Args:
            records: a path, or an iterable of `Record`s, dicts, dataset rows or chain outputs.
            hide_response: estimate as if no record had a response.
        """
        estimates = self.estimate_records(records, hide_response=hide_response)
        return (estimate.create_attribution() for estimate in estimates)

    def estimate_records(
        self, records: RecordSource, *, hide_response: bool = False
    ) -> Iterator[RecordEstimate]:
        """Yield all predictions for each record. The arguments are those of `attribute_records`."""
        for batch in iter_record_batches(records, _RECORDS_PER_BATCH):
            yield from self._heads.estimate_records(batch, hide_response=hide_response)

    def attribute_session(self, session: AblationSession, calls: int) -> Attribution:
        """Correct the estimate for `session.record` with the teacher's answers.

        Args:
            session: the teacher's session for one record.
            calls: the budget, including the session's full-context call.
        """
        record, previous_calls = session.record, session.calls
        [estimate] = self.estimate_records([record])
        if calls <= 1:
            return Attribution(estimate.scores, estimate.predict_sensitivity, 1, record.response)
        posterior = estimate.create_posterior()
        refined = refine_attribution(posterior, session.measure_changes, calls - 1)
        return replace(
            refined,
            scores=average_duplicate_scores(refined.scores, record.texts),
            call_count=1 + session.calls - previous_calls,
            teacher_response=record.response,
            has_answer_changed=session.has_answer_changed,
        )

    def create_reviews(self, records: Sequence[Record]) -> list[Review]:
        """Return the assessment and the statements of each of `records`, which form one batch."""
        return create_reviews(self._heads, records)

    def assess_records(self, records: Sequence[Record]) -> list[Assessment]:
        """Return the `review` result of each of `records`, which form one batch."""
        return [review.assessment for review in self.create_reviews(records)]

    def _attribute_record(
        self, record: Record, teacher: Teacher | None, calls: int | None
    ) -> ResponseAttribution:
        """Return the result that `rank` and `explain` read. A short response has no statements."""
        [estimate], overall = self.estimate_records([record]), None
        if calls := _resolve_budget(record, teacher, calls):
            assert teacher is not None
            if uses_likelihoods(estimate, teacher):
                return _measure_statements(estimate, None, teacher, calls)
            overall = self._measure_answer_change(record, teacher, calls)
        return estimate.attribute_statements(None if estimate.is_long else [], overall)

    def _measure_answer_change(self, record: Record, teacher: Teacher, calls: int) -> Attribution:
        session = AblationSession(record, teacher, self._matcher)
        attribution = self.attribute_session(session, calls)
        if attribution.has_answer_changed is False:
            _warn_answer_unchanged(session)
        return attribution

    @cached_property
    def _matcher(self) -> AnswerMatcher:
        device = str(self.feature_extractor.encoder.device)
        return AnswerMatcher(device=device, cache_dir=self._cache_directory)


def uses_likelihoods(estimate: RecordEstimate, teacher: Teacher) -> bool:
    """Return whether `rank` corrects `estimate` by the likelihoods of `teacher`, or its answers."""
    record, claim = estimate.record, estimate.claim
    if not record.texts or not claim.asserted_count or claim.is_too_long:
        return False
    return is_long_response(str(record.response)) and teacher.get_likelihood_level() is not None


def _measure_statements(
    estimate: RecordEstimate, spans: Sequence[Span] | None, teacher: Teacher, calls: int
) -> ResponseAttribution:
    removed = estimate.select_removals(calls, spans)
    [likelihoods] = unwrap_results(teacher.compute_likelihoods([(estimate.record, removed)]))
    return estimate.correct_statements(likelihoods, spans)


def _check_teacher(teacher: object) -> Teacher:
    if not isinstance(teacher, Teacher):
        raise KnotError(
            "calls need a LocalTeacher, ServerTeacher or FunctionTeacher as teacher=, "
            f"got {teacher!r:.60}"
        )
    return teacher


def _resolve_budget(record: Record, teacher: Teacher | None, calls: int | None) -> int:
    """Validate `teacher` and `calls`, and return the number of calls that `record` may take."""
    if calls is None:
        calls = 0 if teacher is None else DEFAULT_CALLS
    check_budget(calls, len(record.texts))
    if not (calls and record.texts):
        return 0
    _check_teacher(teacher)
    return calls


def _warn_answer_unchanged(session: AblationSession) -> None:
    log.warning(
        "No removal changed the teacher's answer %.80r to the question %.80r.",
        session.record.response,
        session.record.question,
    )
