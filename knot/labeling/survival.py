"""Label whether each statement of a response survives in the answer after a removal."""

from collections.abc import Sequence

from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.records import Record, Statement
from knot.text.response_parser import parse_response


def _match_verbatim(
    statement: Statement, response_texts: set[str], answer: Sequence[Statement]
) -> bool | None:
    """Return whether `statement` survives in `answer`, or None if the matcher has to decide."""
    if statement.is_refusal:
        return any(other.is_refusal for other in answer)
    answer_texts = {other.plain_text for other in answer if not other.is_refusal}
    if statement.plain_text in answer_texts:
        return True
    return False if answer_texts <= response_texts else None


def _match_statements(
    record: Record, statements: Sequence[Statement], answers: set[str], matcher: AnswerMatcher
) -> dict[str, list[bool]]:
    """Return, for each of `answers`, whether each of `statements` survives in it."""
    if len(statements) == 1:
        return {answer: [False] for answer in answers}
    parsed = {answer: parse_response(answer).statements for answer in sorted(answers)}
    response_texts = {statement.plain_text for statement in statements}
    # With `choices`, the matcher would compare the selected options and not the statements.
    open_record = record.replace(choices=None)
    survived: dict[str, list[bool]] = {answer: [] for answer in parsed}
    for statement in statements:
        verdicts = {a: _match_verbatim(statement, response_texts, parsed[a]) for a in parsed}
        if undecided := [answer for answer, verdict in verdicts.items() if verdict is None]:
            changes = matcher.changed(open_record, statement.plain_text, undecided)
            verdicts |= {a: not changed for a, changed in zip(undecided, changes, strict=True)}
        for answer, verdict in verdicts.items():
            survived[answer].append(bool(verdict))
    return survived


def derive_survival(record: Record, matcher: AnswerMatcher) -> Record:
    """Return `record` with `survived` in each subset that has an answer and a `changed` verdict.

    An unchanged answer preserves every statement, so only the changed ones are compared again.
    """
    if not (record.subsets and (statements := record.statements)):
        return record
    answers = {subset.answer for subset in record.subsets if subset.answer and subset.changed}
    survived = _match_statements(record, statements, answers, matcher)
    subsets = [
        subset.replace(survived=survived.get(subset.answer, [True] * len(statements)))
        if subset.answer and subset.changed is not None
        else subset
        for subset in record.subsets
    ]
    return record.replace(subsets=subsets)
