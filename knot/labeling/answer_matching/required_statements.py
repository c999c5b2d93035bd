"""Select the statements of a response that an answer must preserve."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import regex

from knot.labeling.answer_matching.claims import Claim, extract_stems
from knot.labeling.answer_matching.language import split_polarity
from knot.labeling.answer_matching.questions import Question
from knot.text.response_parser import ParsedResponse, Statement

_CONCLUSION = regex.compile(r"(?i)(?:so|therefore|thus|hence),? the (?:\w+ )?answer is\b")
_BOLD_LINE = regex.compile(r"\s*+\*\*[^*\d\n]++\*\*[ \t]*+\n")
_SELECTIVE_QUESTION = regex.compile(r"(?i)\b(?:which|who|whom|whose|where|when)\b")


@lru_cache(maxsize=16)
def _extract_context_stems(texts: tuple[str, ...], language: str) -> frozenset[str]:
    return frozenset(stem for text in texts for stem in extract_stems(text, language))


def _has_title(response: ParsedResponse, question: Question) -> bool:
    """Return whether a bold first line only names the topic of an open question."""
    match = _BOLD_LINE.match(response.body)
    if not match or len(response.statements) < 3 or _SELECTIVE_QUESTION.search(question.text):
        return False
    title = Claim(response.statements[0].plain_text, question.language)
    is_topic = title.is_fragment and not title.stems.isdisjoint(question.stems)
    return is_topic and title.text in match[0]


def _remove_ungrounded_ends(
    statements: Sequence[Statement], question: Question, units: Sequence[str]
) -> list[Statement]:
    """Remove a first or last sentence with no name and no word of the units or the question."""
    context = _extract_context_stems((question.text, *units), question.language)
    claims = [Claim(statement.plain_text, question.language) for statement in statements]
    if not any(2 * len(claim.stems & context) >= len(claim.stems) for claim in claims):
        return list(statements)
    ungrounded = {
        index
        for index, claim in ((0, claims[0]), (len(claims) - 1, claims[-1]))
        if claim.stems.isdisjoint(context) and not (claim.names or claim.is_fragment)
        if split_polarity(claim.text)[0] is None
    }
    return [statement for index, statement in enumerate(statements) if index not in ungrounded]


def select_required_statements(
    question: Question, response: ParsedResponse, answer: ParsedResponse, units: Sequence[str]
) -> ParsedResponse:
    """Return `response` without a title, a derivation or conversational first and last sentences.

    Args:
        question: The question that both texts answer.
        response: The text whose statements are selected.
        answer: The text to compare. If its reasoning was removed, so is that of `response`.
        units: The record's passages; may be empty.
    """
    statements = [statement for statement in response.statements if not statement.is_refusal]
    if answer.has_reasoning and _CONCLUSION.match(statements[-1].plain_text):
        statements = statements[-1:]
    elif _has_title(response, question):
        statements = statements[1:] or statements
    if units and len(statements) > 1:
        statements = _remove_ungrounded_ends(statements, question, units)
    return replace(response, statements=tuple(statements))
