"""Select the text of a response that is scored, and map its tokens back to the response."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from knot.likelihoods import TokenScores
from knot.teachers.protocol import RecordRejectedError, Request, ScoredTokens
from knot.text.reasoning import find_answer_region
from knot.text.response_parser import parse_response
from knot.text.sentences import Span
from knot.text.tokenization import tokenize_words

MIN_SENTENCE_WORDS = 4
_MIN_UNPUNCTUATED_WORDS = 10
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f\u0964\u061f]\W{0,4}\Z")


def is_long_response(response: str) -> bool:
    """Return whether `response` has a sentence or more, as opposed to a short answer."""
    parsed = parse_response(response)
    texts = [statement.plain_text for statement in parsed.statements]
    is_sentence = any(map(_SENTENCE_END.search, texts))
    if is_sentence and len(tokenize_words(" ".join(texts))) >= MIN_SENTENCE_WORDS:
        return True
    return bool(texts) and len(tokenize_words(parsed.body)) >= _MIN_UNPUNCTUATED_WORDS


def extract_scored_text(response: str) -> tuple[str, Sequence[int]]:
    """Return `response` without reasoning, and the offset in `response` of each character.

    Reasoning restates the passages, so an answer that follows it is probable under any removal.
    """
    text, positions = response, list(range(len(response)))
    if (region := find_answer_region(response, is_truncated=False)).has_reasoning:
        joined = "".join(response[start:end] for start, end in region.spans)
        text, indent = joined.strip(), len(joined) - len(joined.lstrip())
        positions = [i for span in region.spans for i in range(*span)][indent : indent + len(text)]
    if not text.strip():
        raise RecordRejectedError("has a response that is empty, or only reasoning")
    return text, positions


class ScoringPlan(NamedTuple):
    """The requests that score one response.

    Attributes:
        requests: one for each removal, all with the same continuation.
        positions: the offset in the response of each character of the continuation, apart from a
            leading space that the teacher added.
    """

    requests: list[Request]
    positions: Sequence[int]

    @property
    def longest_request(self) -> Request:
        return max(self.requests, key=lambda request: len(request.message))

    def collect_scores(
        self, results: Mapping[Request, ScoredTokens | RecordRejectedError]
    ) -> TokenScores | RecordRejectedError:
        """Return the rows of `results` for `requests`, or the first error among them."""
        rows = []
        for request in [self.longest_request, *self.requests]:
            if isinstance(result := results[request], RecordRejectedError):
                return result
            rows.append(result)
        offsets = rows[0].offsets
        if not offsets or any(row.offsets != offsets for row in rows):
            return RecordRejectedError("has a response with no tokens that all prompts share")
        log_probs = np.array([row.log_probs for row in rows[1:]], dtype=np.float64)
        if not np.isfinite(log_probs).all():
            return RecordRejectedError("got a log-probability that is not finite")
        return TokenScores(log_probs, list(map(self._map_offsets, offsets)))

    def _map_offsets(self, offsets: Span) -> Span:
        added_count = len(self.requests[0].continuation or "") - len(self.positions)
        start, end = (max(0, offset - added_count) for offset in offsets)
        response_end = self.positions[end - 1] + 1 if end else self.positions[0]
        return self.positions[start] if start < end else response_end, response_end
