"""Score a given text with the prompt log-probabilities of vLLM or SGLang.

The server's tokenizer applies the chat template to the message and encodes the text. Their ids form
the prompt of a completion request, so the boundary between the two is exact.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from knot.teachers.alignment import align_pieces
from knot.teachers.protocol import MAX_LOG_PROB, NoScoresError, ScoredTokens
from knot.teachers.server.endpoint import Endpoint, TooLongError
from knot.teachers.server.escaping import escape_control_tokens, map_escaped_offsets
from knot.teachers.server.request_fields import SOFTWARE_FIELDS
from knot.teachers.server.schema import CompletionResponse, TokenizeResponse
from knot.text.sentences import Span

SCORING_SOFTWARE = ("vllm", "sglang")
# The request fields that change how a chat template is rendered.
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
# SGLang omits the prompt's values if `logprobs` is 0.
_ECHO_FIELDS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
_MULTIBYTE_CHARACTER = re.compile(r"[ \n]?[^\x00-\x7f]")


def _extend_partial_tokens(text: str, offsets: list[Span]) -> list[Span]:
    """Give the tokens of a character's first bytes, which vLLM decodes as "", that character.

    With an empty span their log-probabilities would count for the preceding word or statement.
    """
    extended = []
    for start, end in offsets:
        character = _MULTIBYTE_CHARACTER.match(text, start) if start == end else None
        extended.append((start, character.end() if character else end))
    return extended


class PromptScorer:
    """Sends the requests that score one text after one message.

    Args:
        endpoint: the server.
        model: the model's name on the server.
        software: one of `SCORING_SOFTWARE`.
        options: the user's request fields.
        window: maximum tokens in a request, if it is known.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        software: str | None,
        options: Mapping[str, Any],
        window: int | None,
    ) -> None:
        self._endpoint, self._model, self._window = endpoint, model, window
        root = endpoint.url.removesuffix("/v1") if software == "vllm" else endpoint.url
        self._tokenize_url = f"{root}/tokenize"
        fields = SOFTWARE_FIELDS[software] | dict(options)
        self._template_fields = {
            k: fields[k] for k in _TEMPLATE_FIELDS if fields.get(k) is not None
        }
        # One response is scored under many removals.
        self._encode_text = lru_cache(maxsize=1024)(
            lambda text: self._fetch_token_ids(prompt=text, add_special_tokens=False)
        )

    def _fetch_token_ids(self, **fields: Any) -> list[int]:
        body = {"model": self._model, **fields}
        return self._endpoint.post_json(self._tokenize_url, body, TokenizeResponse).tokens

    def fetch_scores(self, message: str, text: str) -> tuple[ScoredTokens, int]:
        """Return the scored tokens of `text` as the reply to `message`, and all tokens' count.

        Args:
            message: the user message, with its control tokens escaped.
            text: the text to score.
        """
        escaped = escape_control_tokens(text, "")
        messages = [{"role": "user", "content": message}]
        prompt_ids = self._fetch_token_ids(messages=messages, **self._template_fields)
        ids = prompt_ids + self._encode_text(escaped)
        if self._window and len(ids) >= self._window:  # The server also generates one token.
            raise TooLongError(
                f"needs {len(ids) + 1:,} tokens, past the window of {self._window:,}"
            )
        pieces, log_probs = self._fetch_echo(ids, len(prompt_ids))
        offsets = _extend_partial_tokens(escaped, align_pieces(escaped, pieces))
        return ScoredTokens(map_escaped_offsets(text, escaped, offsets), log_probs), len(ids)

    def _fetch_echo(self, ids: list[int], start: int) -> tuple[list[str], list[float]]:
        """Return the text and the log-probability of each token of `ids` from index `start`."""
        url = f"{self._endpoint.url}/completions"
        body = {"model": self._model, "prompt": ids, **_ECHO_FIELDS}
        response = self._endpoint.post_json(url, body, CompletionResponse)
        if 0 < (read_count := response.usage.prompt_tokens) < len(ids):
            raise TooLongError(f"is past the server's window, and was cut to {read_count:,} tokens")
        echo = response.choices[0].logprobs
        values = echo.token_logprobs[start : len(ids)]
        log_probs = [value for value in values if value is not None and value <= MAX_LOG_PROB]
        is_complete = len(ids) <= len(echo.tokens) == len(echo.token_logprobs) <= len(ids) + 1
        if not is_complete or len(log_probs) < len(values):
            raise NoScoresError(f"{url} does not return the log-probability of each prompt token")
        return echo.tokens[start : len(ids)], log_probs
