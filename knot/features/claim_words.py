"""The words of a response's statements, with their offsets in the response as it was logged."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from knot.features.response import extract_claim
from knot.records import Record, Statement
from knot.text.options import parse_option
from knot.text.sentences import Span
from knot.text.tokenization import LocatedWord, locate_words

# Words are aligned in blocks, since alignment takes quadratic time.
_ALIGNMENT_WORDS = 256
_MAX_SELECTION_WORDS = 6
# The arrays of token coverage grow with the words times the units, and times the statements.
MAX_RESPONSE_WORDS = 5000


class ClaimWords(NamedTuple):
    """The factors of token coverage.

    Attributes:
        text: the plain text of the statements, whose words `locate_words` finds.
        spans: the offsets of each word in `record.response`.
        statement_indices: the index in `record.statements` of each word's statement.
        asserted_count: the number of words outside refusals; 0 if the response selects an option.
    """

    text: str
    spans: list[Span]
    statement_indices: list[int]
    asserted_count: int

    @property
    def is_too_long(self) -> bool:
        return len(self.spans) > MAX_RESPONSE_WORDS


def _align_words(words: Sequence[LocatedWord], text: str, offset: int) -> list[Span]:
    """Return the spans of `words` in `text`, plus `offset`. An absent word gets its neighbor's."""
    originals, spans, position = locate_words(text), [], 0
    if words == originals:
        return [(offset + word.start, offset + word.end) for word in words]
    span = originals[0][1:] if originals else (0, len(text))
    for start in range(0, len(words), _ALIGNMENT_WORDS):
        keys = [word.key for word in words[start : start + _ALIGNMENT_WORDS]]
        block = originals[position : position + 2 * _ALIGNMENT_WORDS]
        matcher = SequenceMatcher(None, keys, [word.key for word in block], autojunk=False)
        indices = {i + k: j + k for i, j, n in matcher.get_matching_blocks() for k in range(n)}
        position += max(indices.values(), default=-1) + 1
        for index in range(len(keys)):
            span = block[indices[index]][1:] if index in indices else span
            spans.append((offset + span[0], offset + span[1]))
    return spans


def resolve_statement_text(statement: Statement, choices: Sequence[str] | None) -> str:
    """Return the plain text of `statement`, or the option's if it does no more than select one."""
    text = statement.plain_text
    if choices and len(locate_words(text)) <= _MAX_SELECTION_WORDS:
        index = parse_option(text, choices)
        return text if index is None else choices[index]
    return text


def find_claim_words(record: Record) -> ClaimWords:
    """Return the words of `record.response` without reasoning, lead-ins, markup and citations."""
    texts, spans, statement_indices, asserted_count = [], [], [], 0
    for index, statement in enumerate(record.statements):
        texts.append(resolve_statement_text(statement, record.choices))
        words = locate_words(texts[-1])
        spans += _align_words(words, statement.text, statement.start)
        statement_indices += [index] * len(words)
        asserted_count += 0 if statement.is_refusal else len(words)
    if record.choices and extract_claim(record) in record.choices:
        asserted_count = 0
    return ClaimWords(" ".join(texts), spans, statement_indices, asserted_count)
