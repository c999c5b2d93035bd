"""The parts of an OpenAI-compatible server's responses that Knot reads.

Only a reply's message is required. An invalid optional field, such as `usage`, gets its default.
"""

import re
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    NonNegativeInt,
    OnErrorOmit,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticUseDefault

_TRUNCATED = re.compile("length|max_tokens", re.IGNORECASE)
_MODERATED = re.compile(
    "filter|safety|prohibited|blocklist|recitation|sensitive|refusal|guardrail", re.IGNORECASE
)
_ABORTED = re.compile("error|abort|cancel|insufficient|timeout", re.IGNORECASE)


def _validate_or_default(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise PydanticUseDefault from None


_LENIENT = WrapValidator(_validate_or_default)


class _ModelMeta(BaseModel):
    n_ctx: Annotated[PositiveInt | None, _LENIENT] = None
    size: Any = None


class ModelEntry(BaseModel):
    id: str
    owned_by: Annotated[str | None, _LENIENT] = None
    created: Annotated[int | None, _LENIENT] = None
    root: Any = None
    max_model_len: Annotated[PositiveInt | None, _LENIENT] = None
    meta: Annotated[_ModelMeta, _LENIENT] = _ModelMeta()


class ModelList(BaseModel):
    data: list[OnErrorOmit[ModelEntry]]


class _TokenDetails(BaseModel):
    cached_tokens: Annotated[NonNegativeInt, _LENIENT] = 0
    reasoning_tokens: Annotated[NonNegativeInt, _LENIENT] = 0


class _Usage(BaseModel):
    prompt_tokens: Annotated[NonNegativeInt, _LENIENT] = 0
    completion_tokens: Annotated[NonNegativeInt | None, _LENIENT] = None
    prompt_tokens_details: Annotated[_TokenDetails, _LENIENT] = _TokenDetails()
    completion_tokens_details: Annotated[_TokenDetails, _LENIENT] = _TokenDetails()


class _Candidate(BaseModel):
    token: str
    logprob: FiniteFloat


class TokenLogprobs(BaseModel):
    token: Annotated[str, _LENIENT] = ""
    logprob: Annotated[FiniteFloat | None, _LENIENT] = None
    top_logprobs: Annotated[list[OnErrorOmit[_Candidate]], _LENIENT] = []


class _Logprobs(BaseModel):
    content: list[TokenLogprobs] = []


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None


class _Message(BaseModel):
    content: str | list[str | _ContentPart] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    refusal: Any = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: Annotated[str, _LENIENT] = ""
    logprobs: Annotated[_Logprobs, _LENIENT] = _Logprobs()
    error: Any = None


class TokenizeResponse(BaseModel):
    tokens: list[NonNegativeInt] = Field(min_length=1)


class _EchoLogprobs(BaseModel):
    tokens: list[str] = []
    token_logprobs: list[FiniteFloat | None] = []


class _CompletionChoice(BaseModel):
    logprobs: Annotated[_EchoLogprobs, _LENIENT] = _EchoLogprobs()


class CompletionResponse(BaseModel):
    choices: list[_CompletionChoice] = Field(min_length=1)
    usage: Annotated[_Usage, _LENIENT] = _Usage()


class ChatResponse(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: Annotated[_Usage, _LENIENT] = _Usage()

    @property
    def _message(self) -> _Message:
        return self.choices[0].message or _Message()

    @property
    def _parts(self) -> list[_ContentPart]:
        content = self._message.content or ""
        parts = [content] if isinstance(content, str) else content
        return [_ContentPart(text=part) if isinstance(part, str) else part for part in parts]

    @property
    def text(self) -> str:
        return "".join(p.text or "" for p in self._parts if p.type in ("text", "output_text"))

    @property
    def tokens(self) -> list[TokenLogprobs]:
        return self.choices[0].logprobs.content

    def compute_log_likelihood(self, start: int, *, first_line_only: bool) -> float | None:
        """Return the log-probability of the text from an offset, or None if it is not listed.

        Args:
            start: character offset in the text, not counting leading whitespace.
            first_line_only: stop at the first line break after `start`.
        """
        text, logprobs = "", []
        for token in self.tokens:
            text = (text + token.token).lstrip()
            if first_line_only and "\n" in text[start:]:
                break
            if len(text) > start or not start:
                if token.logprob is None:
                    return None
                logprobs.append(token.logprob)
        return sum(logprobs) if logprobs else None

    @property
    def has_separate_reasoning(self) -> bool:
        """Whether the server reports reasoning that is not part of `text`."""
        message = self._message
        return (
            any(str(text or "").strip() for text in (message.reasoning_content, message.reasoning))
            or any(part.type in ("thinking", "reasoning") for part in self._parts)
            or self.usage.completion_tokens_details.reasoning_tokens > 0
        )

    @property
    def is_truncated(self) -> bool:
        return bool(_TRUNCATED.search(self.choices[0].finish_reason))

    @property
    def is_moderated(self) -> bool:
        return bool(self._message.refusal or _MODERATED.search(self.choices[0].finish_reason))

    @property
    def is_aborted(self) -> bool:
        """Whether generation failed, although the HTTP status was 200."""
        choice = self.choices[0]
        if self.is_moderated or self.is_truncated:  # Gemini counts no tokens of hidden reasoning.
            return False
        is_missing = not choice.message or (not self.text and self.usage.completion_tokens == 0)
        return bool(choice.error or _ABORTED.search(choice.finish_reason) or is_missing)
