"""Derive labels from stored answers, without teacher calls."""

from collections.abc import Sequence

import numpy as np

from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.records import Floats, Mask, Record, Subset
from knot.runtime.storage import create_rng
from knot.text.response_parser import parse_response

ALPHA = 0.4
_MIN_ZERO_ROWS = 2
_NO_STORED_ANSWER = (
    "has a stored response or stored answers that are empty, or only reasoning or a lead-in; "
    "labels.relabel=true requests them again"
)


def compute_sensitivity(full_correct: float, correct: float, changed: float, alpha: float) -> float:
    """Return the label of one removal (Eqs. 10 and 31).

    Args:
        full_correct: 1 if the answer with all units is correct, else 0.
        correct: 1 if the answer after the removal is correct, else 0.
        changed: 1 if the removal changed the answer, else 0.
        alpha: The weight of lost correctness; the change has weight `1 - alpha`.
    """
    return min(1.0, alpha * max(0.0, full_correct - correct) + (1 - alpha) * changed)


def compute_unit_hints(removed: Mask, sensitivities: Floats) -> Floats:
    """Return [units]: the mean label of the subsets that remove each unit (Eq. 11).

    Args:
        removed: [subsets, units], True where a subset removes the unit.
        sensitivities: [subsets], the labels.
    """
    hints: Floats = sensitivities @ removed / np.maximum(1, removed.sum(0))
    return hints


def _has_answer(reply: str) -> bool:
    """Return False for a reply that is empty, or only reasoning or a lead-in."""
    return parse_response(reply).kind in ("answer", "refusal")


def _clear_labels(record: Record) -> Record:
    """Remove the labels that the stored answers of `record` can reproduce."""
    cleared = dict.fromkeys(["sensitivity", "correct", "changed"])
    subsets = [
        subset.replace(retained=None, **({} if subset.answer is None else cleared))
        for subset in record.subsets or []
    ]
    return record.replace(subsets=subsets)


def _remove_unanswered_subsets(record: Record, response: str) -> Record:
    """Remove the subsets whose label would derive from a reply that contains no answer."""
    has_response = _has_answer(response)
    subsets = [
        subset
        for subset in record.subsets or []
        if subset.sensitivity is not None or (has_response and _has_answer(subset.answer or ""))
    ]
    if not subsets:
        return record.replace(subsets=None, hints=None, skipped=_NO_STORED_ANSWER)
    if removed_count := len(record.subsets or []) - len(subsets):
        record = record.replace(
            unanswered_removals=removed_count + (record.unanswered_removals or 0)
        )
    return record.replace(subsets=subsets)


def _match_answers(record: Record, response: str, matcher: AnswerMatcher) -> Record:
    """Set `correct` and `changed` for each stored answer.

    Without a reference, `response` is the reference, so the label is answer change.
    """
    subsets = record.subsets or []
    other_answers = (record.no_knowledge, record.logged_response, record.repeated_response)
    answers = [response, *(subset.answer for subset in subsets), *other_answers]
    texts = [answer for answer in answers if answer is not None]
    changed: dict[str | None, bool] = dict(
        zip(texts, matcher.changed(record, response, texts), strict=True)
    )
    correct = {answer: not has_changed for answer, has_changed in changed.items()}
    if record.references:
        correct = dict(zip(texts, matcher.correct(record, texts), strict=True))
    return record.replace(
        correct=correct[response] if record.references else None,
        no_knowledge_correct=correct.get(record.no_knowledge),
        logged_response_differs=changed.get(record.logged_response),
        repeat_differs=changed.get(record.repeated_response),
        subsets=[
            subset
            if subset.answer is None
            else subset.replace(correct=correct[subset.answer], changed=changed[subset.answer])
            for subset in subsets
        ],
    )


def _derive_sensitivity(record: Record, subset: Subset, alpha: float | None) -> Subset:
    is_derivable = subset.answer is not None and record.response is not None
    if not is_derivable or (subset.sensitivity is not None and alpha is None):
        return subset
    sensitivity = compute_sensitivity(
        record.correct is not False,
        bool(subset.correct),
        bool(subset.changed),
        ALPHA if alpha is None else alpha,
    )
    return subset.replace(sensitivity=sensitivity)


def _mark_retained(record: Record, subsets: Sequence[Subset], seed: int) -> list[Subset]:
    """Mark the rows that pass the retention filter.

    A wrongly answered question retains none. Any other retains its rows above zero and as many
    zero rows, at least two, with the control rows first.
    """
    zero_indices = [i for i, subset in enumerate(subsets) if not subset.sensitivity]
    create_rng(seed, "retention", record.question).shuffle(zero_indices)
    zero_indices.sort(key=lambda i: subsets[i].strategy != "background_control")
    dropped_indices = set(zero_indices[max(_MIN_ZERO_ROWS, len(subsets) - len(zero_indices)) :])
    return [
        subset.replace(retained=record.correct is not False and i not in dropped_indices)
        for i, subset in enumerate(subsets)
    ]


def derive_labels(
    record: Record, matcher: AnswerMatcher, alpha: float | None, seed: int, *, rematch: bool = False
) -> Record:
    """Return `record` with its sensitivities, retention marks and hints.

    A subset without a sensitivity is removed if its answer, or the response, is empty or only
    reasoning or a lead-in. A record that loses all its subsets is marked as skipped.

    Args:
        record: A record whose subsets have answers, sensitivities or both.
        matcher: Compares the answers that have no stored `changed` and `correct`.
        alpha: If not None, recompute with it the sensitivity of each subset that has an answer.
        seed: The seed of the retention filter.
        rematch: Whether to discard stored verdicts and compare the stored answers again.
    """
    if record.subsets and (response := record.response) is not None:
        record = _remove_unanswered_subsets(_clear_labels(record) if rematch else record, response)
        if any(None in (subset.changed, subset.correct) for subset in record.subsets or []):
            record = _match_answers(record, response, matcher)
    if not record.subsets:
        return record
    subsets = [_derive_sensitivity(record, subset, alpha) for subset in record.subsets]
    if any(subset.retained is None for subset in subsets):
        subsets = _mark_retained(record, subsets, seed)
    record = record.replace(subsets=subsets)
    return record.replace(hints=compute_unit_hints(record.removed, record.sensitivities).tolist())
