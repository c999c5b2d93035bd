"""Separate what a model response asserts from its reasoning, lead-ins and markup."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from knot.text import boilerplate
from knot.text.blocks import Block, is_bold_line, split_blocks
from knot.text.citations import match_source_heading, remove_attribution
from knot.text.conversation import is_conversational
from knot.text.markup import convert_to_plain_text, mask_markup, remove_markup
from knot.text.reasoning import AnswerRegion, find_answer_region
from knot.text.refusals import is_refusal_accompaniment, split_refusal
from knot.text.sentences import Span, find_sentence_spans, strip_span

ResponseKind = Literal["answer", "refusal", "empty", "reasoning", "lead_in"]

_COLONS = (":", "\uff1a")
# Matches wherever a block may have a second sentence.
_INNER_BOUNDARY = re.compile(r"[.!?].|[^\0-\u052f]")
_JSON_START = re.compile(r'\s*+(?:```(?:json)?\s*+)?\{\s*+(?:"|\Z)')
_JSON_ANSWER = re.compile(r'(?i)"(?:final_?)?answer"\s*+:\s*+"((?:[^"\\]|\\.)*+)"')
_JSON_ESCAPE = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/nrt]))++')
_EMOJI = re.compile(r"[\U0001f600-\U0001f64f]++ ++")
_ALPHANUMERIC = re.compile(r"[^\W_]")


class Statement(NamedTuple):
    """A sentence, list item or table row of a response.

    Attributes:
        start: The character offset of the statement in the raw response.
        end: The character offset of its end.
        text: `raw[start:end]`.
        plain_text: The text without markup, citation markers and attribution phrases. For a
            partial refusal, only the clauses that assert something.
        is_refusal: Whether the statement declines to answer and asserts nothing.
    """

    start: int
    end: int
    text: str
    plain_text: str
    is_refusal: bool


@dataclass(frozen=True)
class ParsedResponse:
    """The result of `parse_response`.

    Attributes:
        raw: The reply as the model wrote it.
        statements: The statements, in order.
        body: `raw` without reasoning, stripped. Markdown and citations are kept.
        asserted_text: The plain text of the statements that are not refusals. Equal to
            `raw.strip()` for an answer with nothing to remove.
        first_line: The first line that contains a statement, or the list that it starts.
        is_first_line_complete: Whether generation can stop, because `first_line` has ended.
        has_reasoning: Whether `raw` contains reasoning.
        kind: "answer" or "refusal"; or, if there is no statement, what `raw` contains instead.
    """

    raw: str
    statements: tuple[Statement, ...]
    body: str
    asserted_text: str
    first_line: str
    is_first_line_complete: bool
    has_reasoning: bool
    kind: ResponseKind


class _Candidate(NamedTuple):
    """A statement with its block. A fallback counts only in a response with no other statement."""

    statement: Statement
    block: Block
    is_fallback: bool


def parse_response(raw: str, *, is_truncated: bool = False) -> ParsedResponse:
    """Parse a model's reply, in time linear in its length.

    Args:
        raw: The reply as the model wrote it.
        is_truncated: Whether the reply reached its token limit. Untagged reasoning that reaches
            no conclusion is then of kind "reasoning".
    """
    region = find_answer_region(raw, is_truncated=is_truncated)
    body = "".join(raw[start:end] for start, end in region.spans).strip()
    all_candidates = _extract_candidates(raw, region)
    candidates = [c for c in all_candidates if not c.is_fallback] or all_candidates[:1]
    candidates = _remove_trailing_lead_in(candidates, is_truncated=is_truncated)
    if not candidates:
        has_reasoning = region.has_reasoning or region.is_provisional
        kind: ResponseKind = "lead_in" if body else "empty"
        if region.is_provisional or (has_reasoning and not body):
            kind = "reasoning"
        return ParsedResponse(raw, (), body, "", "", False, has_reasoning, kind)
    statements = _mark_accompaniments([candidate.statement for candidate in candidates])
    assertions = [statement for statement in statements if not statement.is_refusal]
    first_line, is_complete = _extract_first_line(raw, candidates)
    return ParsedResponse(
        raw=raw,
        statements=tuple(statements),
        body=body,
        asserted_text=_join_plain_text(raw, assertions),
        first_line=first_line,
        is_first_line_complete=is_complete
        and not (region.is_provisional or _JSON_START.match(body)),
        has_reasoning=region.has_reasoning,
        kind="answer" if assertions else "refusal",
    )


def is_refusal(text: str) -> bool:
    """Return whether the response `text` declines to answer and asserts nothing."""
    return parse_response(text).kind == "refusal"


def _extract_candidates(raw: str, region: AnswerRegion) -> list[_Candidate]:
    candidates: list[_Candidate] = []
    for start, end in region.spans:
        field = _JSON_START.match(raw, start, end) and _JSON_ANSWER.search(raw, start, end)
        blocks = split_blocks(raw, *(field.span(1) if field else (start, end)))
        if field:
            # A JSON object cannot be cut into lines.
            blocks = [block._replace(line=strip_span(raw, start, end)) for block in blocks]
        for block in blocks:
            is_after_answer = bool(candidates) and not candidates[-1].is_fallback
            if is_after_answer and boilerplate.is_valediction(raw[block.start : block.end]):
                break
            candidates += _parse_block(raw, block, is_after_answer, is_json=bool(field))
    return candidates


def _parse_block(
    raw: str, block: Block, is_after_answer: bool, *, is_json: bool
) -> Iterator[_Candidate]:
    """Yield the statements of `block`; `is_after_answer` is whether a statement precedes it."""
    for start, end in _split_block(raw, block):
        text = raw[start:end]
        if block.kind == "code":
            yield _Candidate(Statement(start, end, text, text, False), block, False)
            continue
        if start > block.start and match_source_heading(text):
            return
        labeled = _convert_sentence(_decode_json_escapes(text) if is_json else text, block)
        plain_text = boilerplate.remove_label(labeled)
        if plain_text != labeled:
            plain_text = remove_attribution(plain_text)
        is_heading = plain_text == labeled and _is_heading(text, block, is_after_answer)
        if not plain_text or _is_lead_in(plain_text, text, block):
            continue
        assertion, has_refusal = split_refusal(plain_text)
        statement = Statement(
            start, end, text, assertion or plain_text, has_refusal and not assertion
        )
        is_fallback = is_heading or boilerplate.is_interjection(plain_text) or _is_marker(text)
        if block.kind == "paragraph" and plain_text == labeled and not has_refusal:
            is_fallback = is_fallback or is_conversational(plain_text)
        yield _Candidate(statement, block, is_fallback)
        is_after_answer = is_after_answer or not is_fallback


def _split_block(raw: str, block: Block) -> list[Span]:
    """Return the sentences of `block`, each with its emphasis and its trailing citations."""
    text = raw[block.start : block.end]
    if block.kind in ("code", "row") or not _INNER_BOUNDARY.search(text):
        return [(block.start, block.end)]
    starts = [0]
    for (_, previous_end), (start, end) in pairwise(find_sentence_spans(mask_markup(text))):
        if _ALPHANUMERIC.search(text, start, end):
            # An emoji ends the previous sentence; asterisks directly before one open its emphasis.
            start = emoji.end() if (emoji := _EMOJI.match(text, start, end)) else start
            gap = text[previous_end:start]
            starts.append(previous_end + len(gap.rstrip("*") or gap))
    offsets = [block.start + start for start in starts]
    return [strip_span(raw, start, end) for start, end in pairwise([*offsets, block.end])]


def _decode_json_escapes(text: str) -> str:
    return _JSON_ESCAPE.sub(lambda match: json.loads(f'"{match[0]}"'), text)


def _is_marker(text: str) -> bool:
    """Return whether `text` consists of citation markers, as the answer "[3]" does."""
    return "[" in text and not _ALPHANUMERIC.search(mask_markup(text))


def _convert_sentence(text: str, block: Block) -> str:
    if block.kind == "row":
        cells = (convert_to_plain_text(cell.strip()) for cell in text.split("|"))
        return ", ".join(cell for cell in cells if cell)
    return remove_markup(text) if _is_marker(text) else convert_to_plain_text(text)


def _is_heading(text: str, block: Block, is_after_answer: bool) -> bool:
    if block.kind == "heading":
        return not text.endswith(".")
    # A bold first line is usually the answer itself, and a later one is usually a section title.
    return is_after_answer and block.kind == "paragraph" and is_bold_line(text)


def _is_lead_in(plain_text: str, text: str, block: Block) -> bool:
    """Return whether a sentence, with markup (`text`) and without, is never a statement."""
    if plain_text.endswith(_COLONS) and block.kind != "item":
        return not boilerplate.is_informative_introduction(plain_text)
    if block.kind == "heading" or is_bold_line(text):
        return boilerplate.is_generic_heading(plain_text)
    return boilerplate.is_boilerplate(plain_text)


def _remove_trailing_lead_in(
    candidates: list[_Candidate], *, is_truncated: bool
) -> list[_Candidate]:
    """Return no candidates if the only one stops before the answer that it introduces."""
    if len(candidates) != 1:
        return candidates
    _, _, text, plain_text, is_refused = candidates[0].statement
    if is_refused or boilerplate.is_polar_answer(plain_text):
        return candidates
    is_attributed = is_truncated and remove_attribution(text) != text
    if plain_text.endswith(_COLONS) or (is_attributed and boilerplate.is_incomplete(plain_text)):
        return []
    return candidates


def _mark_accompaniments(statements: list[Statement]) -> list[Statement]:
    """Mark all statements as refusals if the others only accompany a refusal."""
    if any(statement.is_refusal for statement in statements) and all(
        statement.is_refusal or is_refusal_accompaniment(statement.plain_text)
        for statement in statements
    ):
        return [statement._replace(is_refusal=True) for statement in statements]
    return statements


def _extract_first_line(raw: str, candidates: Sequence[_Candidate]) -> tuple[str, bool]:
    """Return the first line with a statement, and whether it has ended.

    A list or table counts as one line, since an answer changes when it loses any item.
    """
    first = candidates[0]
    start, end = first.block.line
    blocks = [first.block, *(c.block for c in candidates if c.block.line[1] > end)]
    if raw[start:end].rstrip("*").endswith(_COLONS):
        # The line both asserts and introduces, so it is kept with the line that it introduces.
        if len(blocks) == 1:
            return raw[start:end], False
        del blocks[0]
    if items := list(takewhile(lambda block: block.kind in ("item", "row"), blocks)):
        # Only a complete later line shows that it is not another item.
        is_ended = len(items) < len(blocks) and "\n" in raw[blocks[len(items)].line[1] :]
        return raw[start : items[-1].line[1]], is_ended
    end = blocks[0].line[1]
    return raw[start:end], not first.is_fallback and "\n" in raw[end:]


def _join_plain_text(raw: str, statements: Sequence[Statement]) -> str:
    """Join the statements' plain text, keeping the whitespace between adjacent statements."""
    parts = [statement.plain_text for statement in statements[:1]]
    for previous, statement in pairwise(statements):
        gap = raw[previous.end : statement.start]
        if gap.strip():
            gap = "\n" if "\n" in gap else " "
        parts += [gap, statement.plain_text]
    return "".join(parts)
