"""Detect that a server silently truncated a prompt, as Ollama does.

Such a server reports about the same token count for every truncated prompt: its window, or half
of it. A count far below another therefore belongs to an intact prompt, and a padded copy of the
prompt decides the remaining cases.
"""

import math
from collections.abc import Callable
from threading import Lock

_TOLERANCE = 16
_PADDING_WORD = "word "  # At least one token under any tokenizer.
_MIN_PADDING = 4 * _TOLERANCE


class TruncationDetector:
    """Compares the token counts that one server reports.

    Args:
        count_tokens: sends a message, and returns the number of tokens that the server read.
            It returns None if the server rejects the message as too long, and 0 for any other
            rejection.
    """

    def __init__(self, count_tokens: Callable[[str], int | None]) -> None:
        self._count_tokens = count_tokens
        self._lock = Lock()
        self._max_safe_count = 0.0
        self._truncated_count: int | None = None

    def is_intact(self, message: str, token_count: int) -> bool:
        """Return whether the `token_count` tokens that the server read are all of `message`.

        This costs one call whenever the longest prompt grows by half, and more near the window.
        """
        with self._lock:
            if token_count > self._max_safe_count and self._truncated_count is None:
                self._probe_window(message, token_count)
        if self._truncated_count is None:
            if token_count <= self._max_safe_count:
                return True
        elif abs(token_count - self._truncated_count) > _TOLERANCE:
            return True
        padded_count = self._count_tokens(_PADDING_WORD * _MIN_PADDING + message)
        if padded_count == 0:
            # A rejected probe is no evidence of truncation. Fewer tokens than words would be.
            return self._truncated_count is None and token_count >= len(message.split())
        return padded_count is None or padded_count > token_count + 2 * _TOLERANCE

    def _probe_window(self, message: str, token_count: int) -> None:
        padding = 2 * token_count + _MIN_PADDING
        padded_count = self._count_tokens(_PADDING_WORD * padding + message)
        if padded_count is None:
            self._max_safe_count = math.inf  # The server rejects long prompts.
        elif padded_count == 0:
            return
        elif padded_count >= token_count + padding - _TOLERANCE:
            self._max_safe_count = padded_count / 2 - _TOLERANCE
        elif (self._count_tokens("Hi") or 0) >= padded_count - _TOLERANCE:
            self._max_safe_count = math.inf  # The counts do not depend on the length.
        else:
            self._truncated_count = padded_count
