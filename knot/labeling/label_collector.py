"""Select the kind of labels that suits each record, and collect its likelihood labels."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched

import numpy as np

from knot.config import LabelsConfig
from knot.labeling.collection import (
    Planner,
    collect_answers,
    collect_responses,
    create_sampling_planner,
    remove_labels,
)
from knot.labeling.prefix_subsets import sample_likelihood_removals
from knot.likelihoods import Likelihoods
from knot.records import Record
from knot.runtime.storage import create_rng
from knot.teachers.base import Teacher
from knot.teachers.protocol import NoScoresError, RecordRejectedError
from knot.teachers.responses import is_long_response

log = logging.getLogger(__name__)

_DECIMALS = 4
# All subsets are scored if that exceeds `labels.subsets` by at most this factor.
_MAX_TABLE_RATIO = 4 / 3


def _get_logged_response(record: Record) -> str | None:
    return record.logged_response if (record.logged_response or "").strip() else None


def _get_scored_response(record: Record) -> str:
    return _get_logged_response(record) or record.response or ""


def _map_selected(
    transform: Callable[[list[Record]], Iterable[Record]],
    records: Sequence[Record],
    is_selected: Callable[[Record], bool],
) -> list[Record]:
    """Return `records`, with the selected ones replaced by their results of `transform`."""
    indices = [index for index, record in enumerate(records) if is_selected(record)]
    outputs = transform([records[index] for index in indices]) if indices else []
    results = dict(zip(indices, outputs, strict=True))
    return [results.get(index, record) for index, record in enumerate(records)]


def _store_likelihoods(record: Record, result: Likelihoods | RecordRejectedError) -> Record:
    """Return `record` with `result`. It is skipped only if it has labels of neither kind."""
    if isinstance(result, RecordRejectedError):
        if record.subsets:
            log.warning("Record %s has no likelihood labels: it %s.", record.id, result)
            return record
        return record.replace(skipped=record.skipped or str(result))
    if record.skipped:
        log.warning("Record %s has no answer-change labels: it %s.", record.id, record.skipped)
    rounded = np.round(result.log_probs, _DECIMALS).tolist()
    return record.replace(
        likelihoods=result.model_copy(update={"log_probs": rounded}),
        response=record.response or result.response,
        skipped=None,
    )


class LabelCollector:
    """Queries a teacher for the labels that `labels.kind` selects.

    The constructor raises `NoScoresError` if the kind needs scores that the teacher cannot give.

    Args:
        teacher: the QA model.
        options: the kind of labels and the number of removals.
        seed: the seed of the removals.
        planner: replaces the sampling of removals. With it, `auto` gives no likelihood labels.
    """

    def __init__(
        self, teacher: Teacher, options: LabelsConfig, seed: int, planner: Planner | None = None
    ) -> None:
        self._teacher, self._seed, self._planner = teacher, seed, planner
        self._kind, self._subset_count = options.kind, options.subsets
        if self._kind in ("likelihood", "both"):
            try:
                teacher.check_likelihood_support()
            except NoScoresError as error:
                raise NoScoresError(f"labels.kind={self._kind} is not possible: {error}") from None

    @cached_property
    def _can_score(self) -> bool:
        """Evaluated at the first long response, so that short answers cause no probe."""
        try:
            self._teacher.check_likelihood_support()
        except NoScoresError as error:
            advice = "; teacher.style=long keeps whole answers" if self._is_short_style else ""
            log.info("Long responses get answer-change labels%s (%s).", advice, error)
            return False
        return True

    @property
    def _is_short_style(self) -> bool:
        return self._teacher.style == "short"

    def _needs_likelihoods(self, record: Record) -> bool:
        if self._kind != "auto":
            return self._kind != "answer_change"
        if self._planner or (self._is_short_style and not _get_logged_response(record)):
            return False
        return is_long_response(_get_scored_response(record)) and self._can_score

    @property
    def _always_needs_answers(self) -> bool:
        """`teacher.style=long` asks a model for long answers. A function has no such option."""
        if self._kind != "auto":
            return self._kind != "likelihood"
        is_long_style = not self._is_short_style and self._teacher.capabilities.accepts_prompts
        return is_long_style or self._planner is not None

    def _needs_response(self, record: Record) -> bool:
        """Return whether the teacher's own response is needed before any removal."""
        if self._always_needs_answers or _get_logged_response(record):
            return False
        return self._kind == "likelihood" or (
            not self._is_short_style and self._teacher.capabilities.scores_text
        )

    def _needs_answers(self, record: Record) -> bool:
        return not record.skipped and (
            self._always_needs_answers or not self._needs_likelihoods(record)
        )

    def needs_survival(self, record: Record) -> bool:
        """Return whether the collected `record` needs a label for each statement of its answers."""
        is_eligible = (
            self._kind == "auto" and record.subsets and is_long_response(record.response or "")
        )
        return bool(is_eligible) and not self._can_score

    def _plan_removals(self, record: Record) -> Sequence[Sequence[int]]:
        if self._planner:
            return list(self._planner(record))
        texts, count = record.texts, max(2, self._subset_count)
        if 2 ** len(texts) <= _MAX_TABLE_RATIO * count:
            count = 2 ** len(texts)
        rng = create_rng(self._seed, "likelihood", record.question)
        return sample_likelihood_removals(_get_scored_response(record), texts, count, rng)

    def _score_records(self, records: list[Record]) -> Iterator[Record]:
        """Score `records`, which all have a logged response or all have only the teacher's."""
        items = [
            (record.replace(response=_get_scored_response(record)), self._plan_removals(record))
            for record in records
        ]
        is_generated = _get_logged_response(records[0]) is None
        results = self._teacher.compute_likelihoods(items, is_generated=is_generated)
        return map(_store_likelihoods, records, results, strict=True)

    def _prepare_record(self, record: Record) -> Record:
        skipped = None if record.texts else "has no units and no context"
        return remove_labels(record).replace(teacher=self._teacher.describe(), skipped=skipped)

    def _label_batch(self, batch: Sequence[Record], repeated: Container[str]) -> list[Record]:
        teacher = self._teacher
        planner = self._planner or create_sampling_planner(self._subset_count, self._seed)
        records = _map_selected(
            lambda selected: collect_responses(selected, teacher),
            list(map(self._prepare_record, batch)),
            lambda record: not record.skipped and self._needs_response(record),
        )
        records = _map_selected(
            lambda selected: collect_answers(selected, teacher, planner, repeated),
            records,
            self._needs_answers,
        )
        records = _map_selected(self._score_records, records, self._needs_logged_scores)
        return _map_selected(self._score_records, records, self._needs_generated_scores)

    def _needs_logged_scores(self, record: Record) -> bool:
        return bool(record.texts and _get_logged_response(record)) and self._needs_likelihoods(
            record
        )

    def _needs_generated_scores(self, record: Record) -> bool:
        return not (record.skipped or _get_logged_response(record)) and self._needs_likelihoods(
            record
        )

    def iter_records(
        self, records: Iterable[Record], repeated: Container[str] = ()
    ) -> Iterator[Record]:
        """Yield each record with the teacher's answers and likelihoods, or marked as skipped.

        Args:
            records: the records to label; existing labels are discarded.
            repeated: the questions whose full-context prompt is sent twice.
        """
        # A record has `labels.subsets` removals, and the prompts with all units and with none.
        batch_size = -(-self._teacher.chunk // (self._subset_count + 2))
        for batch in batched(records, batch_size, strict=False):
            yield from self._label_batch(batch, repeated)
