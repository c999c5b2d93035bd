"""Decide which spans of a response are claims, and restate each so that it can be read alone."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import regex

from knot.attribution.evidence import ResponseEvidence
from knot.features.claim_words import resolve_statement_text
from knot.features.support import Hypothesis
from knot.labeling.answer_matching.claims import AUXILIARY, Claim
from knot.labeling.answer_matching.language import ENGLISH, split_polarity
from knot.labeling.answer_matching.names import find_names
from knot.labeling.claim_detection import mark_claims
from knot.records import Record
from knot.text.response_parser import parse_response
from knot.text.tokenization import locate_words

_MAX_CONTEXT_CHARACTERS = 300
_MAX_PHRASE_WORDS = 8
_CONNECTIVE = regex.compile(
    r"(?i)^(?:however|therefore|thus|moreover|furthermore|additionally|also|finally|lastly|overall"
    r"|first(?:ly)?|second(?:ly)?|third(?:ly)?|next|indeed|so|instead|similarly|specifically"
    r"|in (?:addition|summary|short|conclusion|fact|contrast|other words)|on the other hand"
    r"|for (?:example|instance)|as a result|ultimately|unfortunately|basically|essentially), "
)
_PERSONAL_PRONOUN = regex.compile(r"(?i)^(?:He|She|(?P<possessive>His|Her))\b")
_POLAR_QUESTION = regex.compile(
    rf"(?:^|[.,!] )(?P<verb>(?i:{AUXILIARY})) "
    r"(?P<subject>(?:(?:the|an?|my|your|our) )?(?:(?:\p{Lu}\S* )++|\S+ ))"
)


class ClaimPart(NamedTuple):
    """The words of one statement that a span contains, and what they assert."""

    word_indices: Sequence[int]
    hypothesis: Hypothesis


def _find_only_name(text: str) -> str | None:
    names = {name.text for _, _, name in find_names(text) if name.is_certain}
    return names.pop() if len(names) == 1 else None


def _resolve_pronoun(text: str, previous_text: str, question: str) -> str:
    """Replace a leading he or she with the previous subject, or the name in `question`."""
    if not (pronoun := _PERSONAL_PRONOUN.match(text)):
        return text
    names = [n.text for start, _, n in find_names(previous_text) if not start and n.is_certain]
    if not previous_text and not question.lower().startswith("who"):
        names = list(filter(None, [_find_only_name(question)]))
    if not names:
        return text
    return (
        names[0].removesuffix("'s")
        + ("'s" if pronoun["possessive"] else "")
        + text[pronoun.end() :]
    )


def _convert_polar_question(question: str, *, is_affirmed: bool) -> str:
    """Return "the ferry is running." or "the ferry is not running." for "Is the ferry running?"."""
    text = question.strip("?\uff1f\u00bf ")
    if not (match := _POLAR_QUESTION.search(text)):
        return f"{text}." if is_affirmed else f"It is not true that {text}."
    verb = match["verb"].lower() + ("" if is_affirmed else " not")
    return f"{match['subject']}{verb} {text[match.end() :]}."


def _find_lead_in(response: str, start: int) -> str | None:
    """Return the line that introduces the list whose item starts at the offset `start`."""
    lines = response[max(0, start - 10 * _MAX_CONTEXT_CHARACTERS) : start].splitlines()
    texts = (line.strip(" *#-") for line in reversed(lines))
    return next((text[:-1].rpartition(". ")[2] for text in texts if text.endswith(":")), None)


def _get_question(record: Record) -> str:
    """Return the question, after the user's previous one if it is a follow-up of few words."""
    turns = [text for role, text in record.turns if role == "user"][-1:]
    is_follow_up = len(locate_words(record.question)) <= _MAX_PHRASE_WORDS // 2
    return " ".join([*(turns if is_follow_up else []), record.question])[-_MAX_CONTEXT_CHARACTERS:]


def _is_phrase(text: str) -> bool:
    claim = Claim(text, ENGLISH)
    word_count = len(locate_words(text))
    is_punctuated = word_count > 2 and text.endswith((".", "。"))
    is_short = claim.is_fragment or (word_count <= _MAX_PHRASE_WORDS and not is_punctuated)
    return is_short and not claim.is_sentence and not (is_punctuated and word_count > 4)


def _iter_hypotheses(record: Record, texts: Sequence[str]) -> Iterator[Hypothesis | None]:
    """Yield what each statement asserts, given the resolved `texts`; None if it is no claim."""
    response, question = parse_response(record.response or ""), _get_question(record)
    statements, previous_text = response.statements, ""
    cases = zip(statements, texts, mark_claims(response), strict=True)
    for statement, text, is_claim in cases:
        polarity, rest = split_polarity(text)
        if not (is_claim or text in (record.choices or ())):
            yield None
        elif polarity is not None and not locate_words(rest):
            # The statements that follow a yes or a no say what it means.
            last_question = record.question[-_MAX_CONTEXT_CHARACTERS:]
            assertion = _convert_polar_question(last_question, is_affirmed=polarity)
            yield Hypothesis(assertion, "") if len(texts) == 1 else None
        elif _is_phrase(rest):
            lead_in = _find_lead_in(response.raw, statement.start)
            yield Hypothesis(rest, (lead_in or question)[-_MAX_CONTEXT_CHARACTERS:], is_phrase=True)
        else:
            context = f"{question} {previous_text[:_MAX_CONTEXT_CHARACTERS]}"
            previous_text = _resolve_pronoun(_CONNECTIVE.sub("", rest), previous_text, question)
            yield Hypothesis(previous_text, context)


def find_claim_parts(evidence: ResponseEvidence) -> list[list[ClaimPart]]:
    """Return the claims in each span of `evidence`: one for each statement that it overlaps."""
    claim, record = evidence.claim, evidence.record
    words, statements = locate_words(claim.text), record.statements
    texts = [resolve_statement_text(statement, record.choices) for statement in statements]
    hypotheses = list(_iter_hypotheses(record, texts))

    def iter_parts(word_indices: Sequence[int]) -> Iterator[ClaimPart]:
        for index, group in groupby(word_indices, claim.statement_indices.__getitem__):
            if hypothesis := hypotheses[index]:
                indices = list(group)
                if len(indices) < len(locate_words(texts[index])):
                    text = claim.text[words[indices[0]].start : words[indices[-1]].end]
                    context = texts[index][:_MAX_CONTEXT_CHARACTERS]
                    hypothesis = Hypothesis(text, context, is_excerpt=True)
                yield ClaimPart(indices, hypothesis)

    return [list(iter_parts(word_indices)) for word_indices in evidence.word_indices]
