"""Draft tokens for speculative decoding, proposed without a draft model.

One forward pass verifies a whole draft, and the tokens after the first mismatch are rejected, so
the output equals that of ordinary greedy decoding.
"""

from collections.abc import Sequence
from functools import cached_property
from struct import pack

from knot.inference.protocol import TokenIds

_MAX_NGRAM_LENGTH = 3
# A sequence that matches its reference is not scheduled until the reference is this many tokens
# ahead, so that one pass verifies several tokens.
_MIN_REFERENCE_LOOKAHEAD = 3


def _encode_as_string(token_ids: Sequence[int]) -> str:
    """Map each token id to one character, so that `str.rfind` can search for n-grams."""
    return pack(f"<{len(token_ids)}I", *token_ids).decode("utf-32-le", "surrogatepass")


class DraftProposer:
    """Proposes draft tokens for one sequence.

    Args:
        prompt_ids: the sequence's prompt.
        reference_ids: the output of the longest prompt in the sequence's group, which is usually
            the full-context answer. The engine appends to this list during decoding.
    """

    def __init__(self, prompt_ids: TokenIds, reference_ids: TokenIds) -> None:
        self._prompt_ids = prompt_ids
        self.reference_ids = reference_ids

    @cached_property
    def _prompt(self) -> str:
        return _encode_as_string(self._prompt_ids)

    def should_defer(self, output_ids: TokenIds) -> bool:
        """Return whether `output_ids` matches a reference that is too short to give a draft."""
        reference = self.reference_ids
        return (
            output_ids is not reference
            and len(reference) - len(output_ids) < _MIN_REFERENCE_LOOKAHEAD
            and output_ids[: len(reference)] == reference[: len(output_ids)]
        )

    def propose_tokens(self, output_ids: TokenIds, max_lookup_tokens: int) -> TokenIds:
        """Return the rest of the reference if `output_ids` is a prefix of it, or an n-gram draft.

        The n-gram draft (prompt lookup) is the tokens that follow the longest suffix of
        `output_ids` that occurs in the reference or the prompt.

        Args:
            output_ids: the tokens generated so far.
            max_lookup_tokens: the maximum length of an n-gram draft.
        """
        reference, output_length = self.reference_ids, len(output_ids)
        if len(reference) > output_length and reference[:output_length] == output_ids:
            return reference[output_length:]
        for ngram_length in range(min(output_length, _MAX_NGRAM_LENGTH), 0, -1):
            ngram = _encode_as_string(output_ids[-ngram_length:])
            for source in (_encode_as_string(reference), self._prompt):
                if (start := source.rfind(ngram, 0, -1)) >= 0:
                    return list(map(ord, source[start + ngram_length :][:max_lookup_tokens]))
        return []
