"""Find the statements of a response that an audit treats as claims."""

from collections.abc import Sequence
from itertools import compress

from knot.labeling.claim_detection import mark_claims
from knot.records import Record, Statement
from knot.teachers.responses import is_long_response
from knot.text.response_parser import parse_response
from knot.text.tokenization import tokenize_words


def find_claims(record: Record) -> list[Statement]:
    """Return the statements of `record.response` that are not refusals, courtesies or lead-ins.

    The list is empty for a short answer or a multiple-choice question, which have another game.
    """
    response = parse_response(record.response or "")
    if record.choices or not is_long_response(response.asserted_text):
        return []
    return list(compress(response.statements, mark_claims(response)))


def count_words(claims: Sequence[Statement]) -> int:
    """Return the number of words in `claims`, and at least 1."""
    return max(1, sum(len(tokenize_words(claim.plain_text)) for claim in claims))


def format_contrast(text: str) -> tuple[str, str]:
    """Return the claim `text` and its denial, each on one line."""
    line = " ".join(text.split())
    return line, f'It is not true that "{line}"'
