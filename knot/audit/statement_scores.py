"""Score the claims of a response under each prompt of an audit."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knot.audit.claims import format_contrast
from knot.audit.contrast import Prompts, replace_passages, score_contrast, score_in_batches
from knot.likelihoods import build_span_matrix
from knot.records import Floats, Record, Statement
from knot.teachers.base import Teacher
from knot.teachers.protocol import unwrap_results
from knot.teachers.responses import extract_scored_text
from knot.text.sentences import Span

# Small models separate these options better than two that both spell out the statement.
_DENIAL_QUESTION = '\nStatement: "{}"\nIs the statement true according to the context?'
_DENIAL_OPTIONS = ("Yes, it is true.", "No, it is not true.")


class StatementScores(NamedTuple):
    """Arrays [prompts, claims].

    Attributes:
        values: Log-likelihoods, or log-odds against the denials.
        letter_probabilities: With denials, the probability of either option letter.
    """

    values: Floats
    letter_probabilities: Floats | None = None


def score_spans(
    teacher: Teacher, record: Record, spans: Sequence[Span], prompts: Prompts, *, is_generated: bool
) -> StatementScores:
    """Return the log-likelihood of each of `spans` of `record.response`, at one call per prompt.

    `is_generated` is as in `Teacher.compute_likelihoods`.
    """

    def score_batch(batch: Prompts) -> list[Floats]:
        items: list[tuple[Record, list[list[int]]]] = [
            (replace_passages(record, prompt), [[]]) for prompt in batch
        ]
        results = unwrap_results(teacher.compute_likelihoods(items, is_generated=is_generated))
        return [np.dot(r.log_probs[0], build_span_matrix(r.spans, spans)) for r in results]

    # The longest prompt is sent alone and first, so a record past the window costs no other call.
    longest = max(range(len(prompts)), key=lambda i: sum(len(p.text) for p in prompts[i]))
    [longest_row] = score_batch([prompts[longest]])
    rows = score_in_batches(record, [*prompts[:longest], *prompts[longest + 1 :]], score_batch)
    return StatementScores(np.array([*rows[:longest], longest_row, *rows[longest:]]))


def find_prefix_bounds(response: str, claims: Sequence[Statement]) -> list[Span]:
    """Return for each claim the lengths of the scored text of `response` before and after it.

    Whitespace and list markers belong to the next claim, so adjacent claims share a prefix.
    """
    text, positions = extract_scored_text(response)
    bounds, previous_end = [], 0
    for claim in claims:
        start, end = (bisect_left(positions, offset) for offset in (claim.start, claim.end))
        gap = text[previous_end:start].rstrip()
        bounds.append((previous_end + (len(gap) if any(map(str.isalpha, gap)) else 0), end))
        previous_end = end
    return bounds


def list_prefix_lengths(bounds: Sequence[Span]) -> list[int]:
    """Return the distinct lengths in `bounds` apart from 0. Each costs one call per prompt."""
    return sorted({*span for span in bounds} - {0})


def score_prefixes(
    teacher: Teacher, record: Record, claims: Sequence[Statement], prompts: Prompts
) -> StatementScores:
    """Return each claim's log-likelihood as the difference between two prefixes of the response."""
    text, _ = extract_scored_text(str(record.response))
    bounds = find_prefix_bounds(str(record.response), claims)
    lengths = list_prefix_lengths(bounds)
    prefixes = [teacher.add_leading_space(text[:length]) for length in lengths]

    def score_batch(batch: Prompts) -> Floats:
        requests = [*teacher.build_requests(replace_passages(record, p), [[]]) for p in batch]
        scores = teacher.score([r._replace(continuation=p) for r in requests for p in prefixes])
        return scores.reshape(len(batch), len(prefixes))

    columns = np.transpose(score_in_batches(record, prompts, score_batch))
    totals = dict(zip(lengths, columns, strict=True)) | {0: 0.0}
    return StatementScores(np.column_stack([totals[end] - totals[start] for start, end in bounds]))


def score_denials(
    teacher: Teacher, record: Record, claims: Sequence[Statement], prompts: Prompts
) -> StatementScores:
    """Return each claim's log-odds against its denial. A repeated claim is scored once."""
    suffixes = [_DENIAL_QUESTION.format(format_contrast(claim.plain_text)[0]) for claim in claims]
    scores = {
        suffix: score_contrast(teacher, record, _DENIAL_OPTIONS, prompts, suffix)
        for suffix in dict.fromkeys(suffixes)
    }
    return StatementScores(
        np.column_stack([scores[suffix].log_odds for suffix in suffixes]),
        np.column_stack([scores[suffix].letter_probabilities for suffix in suffixes]),
    )
