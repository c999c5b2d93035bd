"""The HTTP client under `openai`: which headers are sent, and which responses are retried."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx2
import openai

from knot.teachers.server.address import is_loopback, is_openai
from knot.teachers.server.schema import ChatResponse

# Marks a response with status 200 whose body is not a finished chat completion.
MALFORMED_HEADER = "x-knot-malformed"

_ALLOWED_HEADER = re.compile("host|accept.*|connection|content-.*|user-agent|x-stainless-.*")
_MAX_RETRY_AFTER_SECONDS = 120  # `openai` does not retry if a server asks for more.


class _DeadlineStream(httpx2.SyncByteStream):
    """Limits the total read time. A per-read timeout never ends a reply with keep-alive bytes."""

    def __init__(self, stream: Any, timeout: float) -> None:
        self._stream, self._deadline = stream, time.monotonic() + timeout

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            if time.monotonic() > self._deadline:
                raise httpx2.ReadTimeout("the reply did not end")
            yield chunk

    def close(self) -> None:
        self._stream.close()


def _set_error_status(response: httpx2.Response) -> None:
    """Set an error status on a failed chat completion. Gateways report those with status 200."""
    response.read()
    with suppress(ValueError, RecursionError):
        match body := response.json():
            case {"error": {"code": int(code)}} if 400 <= code < 600:
                response.status_code = code
                return
        if not ChatResponse.model_validate(body).is_aborted:
            return
    response.status_code = 502
    response.headers[MALFORMED_HEADER] = "true"


def create_http_client(url: str, key: str | None, timeout: float) -> httpx2.Client:
    """Return a client that sends `key` to `url` only, and reads a reply for `timeout` seconds."""

    def filter_headers(request: httpx2.Request) -> None:
        # `openai` adds keys, accounts and headers from the environment for any URL.
        for name in () if is_openai(url) else list(request.headers):
            if not _ALLOWED_HEADER.fullmatch(name):
                del request.headers[name]
        if key:
            request.headers["authorization"] = f"Bearer {key}"

    def normalize_response(response: httpx2.Response) -> None:
        response.stream = _DeadlineStream(response.stream, timeout)
        with suppress(KeyError, ValueError):
            if float(response.headers["retry-after"]) > _MAX_RETRY_AFTER_SECONDS:
                response.headers["retry-after"] = str(_MAX_RETRY_AFTER_SECONDS)
        if response.is_success and response.request.url.path.endswith("/chat/completions"):
            _set_error_status(response)

    return openai.DefaultHttpxClient(
        # A redirect or a proxy would send the key and the passages to another host.
        follow_redirects=False,
        trust_env=not is_loopback(url),
        event_hooks={"request": [filter_headers], "response": [normalize_response]},
    )
