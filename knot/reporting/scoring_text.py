"""The JSON lines and terminal output of `knot score` and `knot review`."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from knot.attribution.citations import Citation
from knot.attribution.explanation import Explanation
from knot.attribution.response import ResponseAttribution, StatementAttribution
from knot.attribution.result_fields import get_id_fields
from knot.attribution.review import Review
from knot.records import Record
from knot.reporting.escaping import escape_terminal_text
from knot.runtime.formatting import round_floats
from knot.text.bm25 import argsort_descending

# With these fields and `history`, a line of the review queue is a record that `knot audit` reads.
_RECORD_FIELDS = {"question", "choices", "response", "units", "context"}
_MAX_QUOTE_LENGTH = 300


class ScoreOptions(NamedTuple):
    """What `knot score` adds to a result: its explanation, its support and its call count."""

    explain: bool
    support: bool
    has_teacher: bool


def _format_unit_label(index: int, unit_id: str | None) -> str:
    return f"[{index}] ({unit_id})" if unit_id else f"[{index}]"


def _format_units(record: Record) -> list[str]:
    """Return `[index] text` for each unit, or `[index] (id) text` if it has an id."""
    texts = record.texts
    unit_ids = record.unit_ids or [None] * len(texts)
    return [f"{_format_unit_label(i, unit_ids[i])} {text}" for i, text in enumerate(texts)]


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{escape_terminal_text(line)}\n" for line in lines)


def _format_sources(statement: StatementAttribution) -> str:
    """Return the cited units with their scores, as in `([0] 0.30 or [2] 0.28) and [1] 0.35`."""
    groups = [
        [f"[{citation.unit_index}] {citation.score:.2f}" for citation in group]
        for _, group in groupby(statement.citations, lambda citation: citation.group)
    ]
    parts = (
        f"({' or '.join(group)})" if len(group) > 1 < len(groups) else " or ".join(group)
        for group in groups
    )
    return " and ".join(parts) or "no unit"


def _format_quote(citation: Citation) -> str:
    quote = " ".join(citation.quote.split())
    if len(quote) > _MAX_QUOTE_LENGTH:
        quote = f"{quote[:_MAX_QUOTE_LENGTH]}..."
    return f'{_format_unit_label(citation.unit_index, citation.unit_id)} "{quote}"'


def _iter_statement_lines(
    statement: StatementAttribution, *, support: bool, label: str = ""
) -> Iterator[str]:
    yield f"  {label}{statement.text}  <- {_format_sources(statement)}"
    if support and statement.reason:
        yield f"      UNSUPPORTED (support {statement.support:.2f}): {statement.reason}"
    elif support:
        yield f"      support {statement.support:.2f}" if statement.is_claim else "      no claim"
    yield from (f"      {_format_quote(citation)}" for citation in statement.citations)
    for marker in statement.markers:
        if marker.is_wrong:
            target = "no unit" if marker.unit_index is None else f"unit [{marker.unit_index}]"
            yield f"      wrong marker [{marker.number}]: it names {target}"


def format_score_json(result: ResponseAttribution, options: ScoreOptions) -> str:
    """Return one line of `knot score --json`."""
    attribution, fields = result.attribution, result.to_dict(support=options.support)
    if not result.statements:
        del fields["statements"]
    if result.record.units is None:
        fields["units"] = result.record.texts
    if options.explain:
        fields |= result.explain().to_dict()
    if attribution.teacher_response is not None:
        fields["response"] = attribution.teacher_response
    if options.has_teacher:
        fields["calls"] = attribution.call_count
    if attribution.has_answer_changed is not None:
        fields["answer_changed"] = attribution.has_answer_changed
    return json.dumps(round_floats(fields))


def _iter_explanation_lines(explanation: Explanation) -> Iterator[str]:
    yield f"  needed: {explanation.needed or 'none'}"
    yield from (f"  back each other up: {group}" for group in explanation.groups)
    yield f"  enough alone: {explanation.sufficient or 'none'}, at risk {explanation.risk:.2f}"


def format_score_text(result: ResponseAttribution, options: ScoreOptions) -> str:
    """Return one record's block of `knot score`: its units by score, and then its statements."""
    record, attribution = result.record, result.attribution
    lines = [f"{record.id}: {record.question}"]
    if attribution.teacher_response is not None:
        lines.append(f"  the teacher answers: {attribution.teacher_response}")
    if attribution.has_answer_changed is False:
        lines.append("  no removal changed the answer")
    units, scores = _format_units(record), round_floats(result.scores.tolist())
    lines += [f" {scores[i]:z6.3f}  {units[i]}" for i in argsort_descending(scores)]
    if not units:
        lines.append("  (no units)")
    if units or options.support:
        for statement in result.statements:
            lines += _iter_statement_lines(statement, support=options.support)
    if units and options.explain:
        lines += _iter_explanation_lines(result.explain())
    return _join_lines(lines)


def format_review_json(review: Review) -> str:
    """Return one line of `knot review --json`."""
    record = review.result.record
    fields = get_id_fields(record) | round_floats(review.assessment.to_dict())
    fields["calls"] = review.call_count
    if review.teacher_response is not None:
        fields["teacher_response"] = review.teacher_response
        fields["teacher_differs"] = review.teacher_differs
    fields |= record.model_dump(include=_RECORD_FIELDS, exclude_none=True)
    if record.history is not None:
        fields["history"] = record.history
    return json.dumps(fields, default=str)


def _iter_riskiest_lines(review: Review) -> Iterator[str]:
    assessment, statements = review.assessment, review.result.statements
    if assessment.statement_index is not None:
        riskiest = statements[assessment.statement_index]
        yield from _iter_statement_lines(riskiest, support=True, label="riskiest sentence: ")
    elif assessment.reason:
        yield f"  reason: {assessment.reason}"
    if (unsupported_count := sum(bool(statement.reason) for statement in statements)) > 1:
        yield f"  {unsupported_count} of {len(statements)} sentences are unsupported"


def format_review_text(review: Review) -> str:
    """Return one record's block of `knot review`."""
    record, assessment = review.result.record, review.assessment
    units = _format_units(record)
    lines = [
        f"{assessment.risk:.3f}  {record.id}: {record.question}",
        f"  response: {record.response or '(none)'}",
    ]
    if review.teacher_differs:
        lines.append(f"  the teacher answers: {review.teacher_response}")
    lines += _iter_riskiest_lines(review)
    for title, i in zip(("best passage", "second best"), assessment.evidence, strict=False):
        lines.append(f"  {title}: {units[i]}")
    if not units:
        lines.append("  (no units)")
    elif assessment.evidence:
        terms = {
            "doubt": assessment.doubt,
            "unsupported": assessment.unsupported,
            "confidence": assessment.confidence,
            "Risk@2": assessment.risk_at_k,
        }
        texts = [f"{name} {value:.2f}" for name, value in terms.items() if value is not None]
        lines.append(f"  {', '.join(texts)}")
    return _join_lines(lines)
