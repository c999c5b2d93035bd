"""Extract the answer from a model's raw reply, and decide whether more tokens would improve it."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from knot.teachers.prompts import Style
from knot.text.options import parse_option
from knot.text.response_parser import ParsedResponse, parse_response
from knot.text.tokenization import extract_keywords, tokenize_words

# Added to `max_new_tokens` when a reply is requested again.
LEAD_IN_TOKENS = 256
REASONING_TOKENS = 4096

_PROBLEMS = {"empty": "an empty reply", "lead_in": "only a lead-in", "reasoning": "only reasoning"}
_MIN_PREAMBLE_WORDS = 6
_MAX_WORDS_AROUND_OPTION = 4
# The words with which a model refers to its prompt before it answers.
_PROMPT_WORDS = (
    "according answer based context correct document documents following given information "
    "mentioned passage passages provided question stated states text"
)


class Extraction(NamedTuple):
    """The answer in a raw reply.

    Attributes:
        text: the answer; empty if `problem` is set.
        is_truncated: the token limit ended the answer itself, not only the text after it.
        problem: what the reply holds in place of an answer.
        extra_tokens: how far to raise `max_new_tokens` for a second request; 0 if none is needed.
    """

    text: str
    is_truncated: bool
    problem: str | None = None
    extra_tokens: int = 0


def is_preamble(text: str, question: str) -> bool:
    """Return whether `text` only restates `question`, as in "The bridge was built by"."""
    known_words = {*extract_keywords(question), *extract_keywords(_PROMPT_WORDS)}
    return len(tokenize_words(text)) >= _MIN_PREAMBLE_WORDS and known_words.issuperset(
        extract_keywords(text)
    )


def has_closing_tag(raw: str) -> bool:
    """Return whether `raw` ends a reasoning block that the chat template may have opened."""
    return parse_response(f"<think>{raw}Paris").kind != "reasoning"


def has_complete_first_line(raw: str) -> bool:
    """Return whether the generation of a short answer can stop after `raw`."""
    if "\n" not in raw.lstrip():  # This runs for every token, and parsing is far slower.
        return False
    parsed = parse_response(raw, is_truncated=True)
    return parsed.kind not in _PROBLEMS and parsed.is_first_line_complete


def is_continued_on_next_line(line: str) -> bool:
    """Return whether a short answer extends past `line`, such as a list item or a heading."""
    is_citation_marker = line.startswith("[") and line.endswith("]")  # "[3]" can be the answer.
    return not is_citation_marker and not has_complete_first_line(f"{line}\n")


def _is_option_explicit(line: str, choices: Sequence[str]) -> bool:
    """Return whether `line` selects an option, and does not just mention one in an argument."""
    if (index := parse_option(line, choices)) is None:
        return False
    other_word_count = len(tokenize_words(line)) - len(tokenize_words(choices[index]))
    has_letter = re.search(rf"\b{ascii_uppercase[index]}\b(?! [a-z])", line) is not None
    return has_letter or other_word_count <= _MAX_WORDS_AROUND_OPTION


def _is_short_answer_unfinished(
    parsed: ParsedResponse, question: str, choices: Sequence[str]
) -> bool:
    """Return whether a truncated reply may have ended before or within its short answer."""
    line = parsed.first_line
    if parsed.kind == "refusal":
        return False
    if choices:
        return not _is_option_explicit(line, choices)
    if parsed.is_first_line_complete:
        return False
    # The parser drops lead-ins, on a line of their own or within the answer's sentence.
    first_words = tokenize_words(parsed.raw)[:2]
    has_lead_in = first_words != tokenize_words(parsed.asserted_text)[:2]
    return has_lead_in or is_preamble(line, question)


def extract_answer(
    raw: str, *, is_truncated: bool, style: Style, question: str, choices: Sequence[str] = ()
) -> Extraction:
    """Return the answer in a reply.

    Args:
        raw: the reply as the model wrote it.
        is_truncated: generation was stopped before the model's end token.
        style: `short` keeps the first line of the answer, and `long` all of it.
        question: the question that the reply answers.
        choices: its options. A short answer is kept in full if a later line selects the option.
    """
    parsed = parse_response(raw, is_truncated=is_truncated)
    extra_tokens = REASONING_TOKENS if parsed.has_reasoning else LEAD_IN_TOKENS
    if problem := _PROBLEMS.get(parsed.kind):
        return Extraction("", is_truncated, problem, extra_tokens if is_truncated else 0)
    if style == "long":
        text, is_unfinished = parsed.body, is_truncated and parsed.has_reasoning
    else:
        text = parsed.first_line
        is_unfinished = is_truncated and _is_short_answer_unfinished(parsed, question, choices)
        option = parse_option(parsed.body, choices) if choices else None
        if option is not None and option != parse_option(text, choices):
            text = parsed.body
        elif parsed.is_first_line_complete:
            is_truncated = False
    return Extraction(text, is_truncated, None, extra_tokens if is_unfinished else 0)
