"""One OpenAI-compatible server: its connection, its retries and the classes of its errors."""

import json
import re
from typing import Any

import httpx2
import openai
from pydantic import BaseModel, ValidationError

from knot.errors import KnotError, summarize_error
from knot.teachers.protocol import RecordRejectedError, TeacherError
from knot.teachers.server.address import KEY_ADVICE, compile_key_pattern, select_api_key
from knot.teachers.server.schema import ChatResponse, ModelEntry, ModelList
from knot.teachers.server.transport import MALFORMED_HEADER, create_http_client

_CONTEXT = re.compile("context.(length|size|window|limit)", re.IGNORECASE)
_TOO_LONG = re.compile(
    rf"{_CONTEXT.pattern}|too (long|many tokens)|maximum (model|input|prompt)"
    r"|max_model_len|exceeds? the (maximum|max) (number of|allowed) tokens",
    re.IGNORECASE,
)
_MODERATED = re.compile(
    "content.(filter|policy|management|exists.risk)|moderat(ion|ed)|flagged|guardrail|usage.polic"
    "|inappropriate|prohibited.content|safety.(filter|system|polic|reason)",
    re.IGNORECASE,
)
_OUTPUT_LIMIT = re.compile("could not finish the message|output limit was reached", re.IGNORECASE)


class OutageError(TeacherError):
    """A call failed after all its retries."""


class UnreachableError(OutageError):
    """The connection failed."""


class RefusedError(TeacherError):
    """The server rejected a request, and a retry would not help."""


class InvalidRequestError(RefusedError):
    """The server rejected a request's content, which may be specific to one record."""


class OutputLimitError(InvalidRequestError):
    """The model reached the token limit during hidden reasoning."""


class TooLongError(RecordRejectedError):
    """A prompt exceeds the server's window."""


class ModeratedError(RecordRejectedError):
    """The server's content filter rejected a prompt or its reply."""


class Endpoint:
    """Sends requests, and converts every failure to a one-line `KnotError` without the key.

    Args:
        url: the base URL.
        api_key: the bearer token; see `select_api_key`.
        timeout: seconds per request.
        retries: the number of retries, with backoff, after a temporary failure.
    """

    def __init__(self, url: str, api_key: str | None, timeout: float, retries: int) -> None:
        self.url = url
        self._key = select_api_key(url, api_key)
        self._key_pattern = compile_key_pattern(self._key)
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=retries,
            http_client=create_http_client(url, self._key, timeout),
        )

    def contains_key(self, text: str) -> bool:
        return self._key_pattern.search(text) is not None

    def list_models(self) -> list[ModelEntry]:
        """Return the valid entries of the server's model list."""
        client = self._client.with_options(max_retries=min(2, self._client.max_retries))
        try:
            body = client.models.with_raw_response.list().http_response.json()
            redacted = self._key_pattern.sub("***", json.dumps(body))
            return ModelList.model_validate_json(redacted).data
        except openai.APIError as error:
            converted = self._convert_error(error)
        except ValueError, RecursionError:
            return []
        raise converted

    def send_message(self, model: str, message: str, fields: dict[str, Any]) -> ChatResponse:
        """Send `message` as the only user message to `model`, with the request `fields`."""
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=model, messages=[{"role": "user", "content": message}], extra_body=fields
            )
            return ChatResponse.model_validate(response.http_response.json())
        except openai.APIError as error:
            converted = self._convert_error(error)
        raise converted  # Outside the handler, so that its context holds no request and no key.

    def post_json[Body: BaseModel](
        self, url: str, body: dict[str, Any], schema: type[Body]
    ) -> Body:
        """Send `body` to `url`, a route of this server, and return the response as a `schema`."""
        try:
            response = self._client.post(url, body=body, cast_to=httpx2.Response)
            return schema.model_validate_json(self._key_pattern.sub("***", response.text))
        except openai.APIError as error:
            converted = self._convert_error(error)
        except ValidationError:
            converted = InvalidRequestError(f"{url} answered 200 with a malformed reply")
        raise converted

    def _convert_error(self, error: openai.APIError) -> KnotError:
        if isinstance(error, openai.APITimeoutError):
            return OutageError(f"{self.url} did not answer within teacher.timeout")
        if not isinstance(error, openai.APIStatusError):
            cause = self._format_error(error.__cause__ or error)
            return UnreachableError(f"cannot reach {self.url} ({cause})")
        status, detail, text = error.status_code, self._format_error(error), str(error)
        if MALFORMED_HEADER in error.response.headers:
            return OutageError(f"{self.url} answered 200 with a malformed reply ({detail})")
        is_chat = error.request.method == "POST"
        if is_chat and status in (400, 403, 422, 451) and _MODERATED.search(text):
            return ModeratedError(f"was refused by the server's filter ({detail})")
        if status in (401, 403):  # These messages often quote a part of the key.
            advice = "check the key" if self._key else KEY_ADVICE
            return RefusedError(f"{self.url} answered {status}; {advice}")
        if status == 413:
            return RecordRejectedError(f"is too large for the server ({detail})")
        if (status in (400, 422) and _TOO_LONG.search(text)) or (
            status == 500 and _CONTEXT.search(text)
        ):
            return TooLongError(f"is past the server's window ({detail})")
        message = f"{self.url} answered {status} ({detail})"
        if status in (408, 409, 429) or (status >= 500 and status != 501):
            return OutageError(message)
        if status in (400, 422):
            is_limit = _OUTPUT_LIMIT.search(text)
            return OutputLimitError(message) if is_limit else InvalidRequestError(message)
        if status == 404 or status < 400:
            message += "; check teacher.model and teacher.base_url, which usually ends in /v1"
        return RefusedError(message)

    def _format_error(self, error: BaseException) -> str:
        body = getattr(error, "body", None)
        message = body.get("message") if isinstance(body, dict) else None
        text = self._key_pattern.sub("***", summarize_error(Exception(message or error)))
        if self._key:
            text = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "***", text)
        return "".join(filter(str.isprintable, text[:200]))
