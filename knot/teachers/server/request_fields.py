"""The fields of a chat request, adapted to those that the server accepts."""

from collections.abc import Callable, Mapping
from typing import Any

from knot.teachers.server.endpoint import InvalidRequestError, OutputLimitError
from knot.teachers.server.schema import ChatResponse

# Greedy decoding without thinking, as in `LocalTeacher`. An omitted penalty takes the default of
# the model or the server, and changes the probabilities of words that the passages contain.
_NEUTRAL_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SOFTWARE_FIELDS: dict[str | None, dict[str, Any]] = {
    "llamacpp": _NO_THINKING | {"repeat_penalty": 1.0},
    "vllm": _NO_THINKING | {"repetition_penalty": 1.0},
    "sglang": _NO_THINKING | {"repetition_penalty": 1.0},
    "ollama": {"reasoning_effort": "none"},
}


class RequestFields:
    """Builds request fields, and remembers the ones that the server has rejected.

    Args:
        options: the user's fields. They override Knot's, and a value of None omits a field.
        limit_name: the initial name of the token limit's field.
    """

    def __init__(self, options: Mapping[str, Any], limit_name: str) -> None:
        self._options = dict(options)
        self._limit_name = (
            "max_completion_tokens" if "max_completion_tokens" in options else limit_name
        )
        self._rejected_names: frozenset[str] = frozenset()

    def send_request(
        self,
        send: Callable[[dict[str, Any]], ChatResponse],
        software: str | None,
        max_tokens: int,
        extra_fields: Mapping[str, Any],
    ) -> ChatResponse:
        """Call `send(fields)`, and after a rejection call it again without optional fields.

        Args:
            send: sends one request.
            software: the server's software, if it is known.
            max_tokens: the limit of new tokens.
            extra_fields: required fields, such as `logprobs`.
        """
        defaults = _NEUTRAL_PENALTIES | SOFTWARE_FIELDS.get(software, {})
        limit_name, rejected_names = self._limit_name, self._rejected_names
        while True:
            optional = {k: v for k, v in defaults.items() if k not in rejected_names}
            required = {limit_name: max_tokens, "temperature": 0, **extra_fields}
            fields = optional | required | self._options
            try:
                response = send({k: v for k, v in fields.items() if v is not None})
            except InvalidRequestError as error:
                text = str(error)
                if isinstance(error, OutputLimitError):
                    self._limit_name, self._rejected_names = limit_name, rejected_names
                    raise
                if limit_name == "max_tokens" and _is_limit_name_rejected(text):
                    limit_name = "max_completion_tokens"
                elif names := _find_rejected_names(text, optional.keys() - self._options, fields):
                    rejected_names |= names
                else:
                    raise
            else:
                # Only a success shows that the fields were at fault, and not the record.
                if limit_name != "max_tokens":
                    self._limit_name = limit_name
                self._rejected_names |= rejected_names
                return response


def _is_limit_name_rejected(error_text: str) -> bool:
    """Azure's reasoning models accept only `max_completion_tokens`."""
    text = error_text.lower()
    is_unsupported = any(word in text for word in ("support", "unknown", "unrecognized"))
    return "max_completion_tokens" in text or ("max_tokens" in text and is_unsupported)


def _find_rejected_names(
    error_text: str, optional_names: set[str], fields: Mapping[str, Any]
) -> set[str]:
    """Return the optional fields that an error names, or all of them if it names no field."""
    named = {name for name in fields if name in error_text}
    return named & optional_names if named else optional_names
