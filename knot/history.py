"""Convert a chat history, in the shapes that logs have, to turns of the user and the assistant."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from knot.frameworks import (
    extract_response,
    extract_text_blocks,
    get_fields,
    get_messages,
    is_message,
)

# Strings, messages or exchanges; a transcript; or a framework's chat history or memory object.
type History = Any


class Turn(NamedTuple):
    """One earlier message of a chat."""

    role: Literal["user", "assistant"]
    text: str


_HISTORY_FIELD = re.compile(
    "(chat|conversation|message|dialog(ue)?)[ _-]?history|history"
    "|(previous|prior|past|earlier)[ _-]?(turns|messages)",
    re.IGNORECASE,
)
# None marks a message that is no turn. System and tool messages often contain the passages, which
# would then remain in the prompt under every removal.
_ROLES: dict[str, Literal["user", "assistant"] | None] = {
    **dict.fromkeys(["user", "human", "customer"], "user"),
    **dict.fromkeys(["assistant", "ai", "bot", "chatbot", "agent", "model", "gpt"], "assistant"),
    **dict.fromkeys(["system", "developer", "tool", "function", "observation", "ipython"]),
    **dict.fromkeys(["function_call", "function_call_output", "reasoning"]),
}
_ROLE_KEYS = ("role", "speaker", "from", "sender", "author", "type")
_CONTENT_KEYS = ("content", "text", "value", "message", "parts", "blocks")
_EXCHANGE_KEYS = (("question", "query", "input", "prompt"), ("answer", "response", "output"))
_TRANSCRIPT_LABEL = re.compile(
    r"^(user|human|assistant|ai|system): ?", re.IGNORECASE | re.MULTILINE
)


def find_history_field(names: Iterable[str]) -> str:
    """Return the one of `names` that holds a chat history, preferring `history`; or else ""."""
    matches = [name for name in names if _HISTORY_FIELD.fullmatch(str(name))]
    return "history" if "history" in matches else next(iter(matches), "")


def _normalize_role(name: Any) -> str:
    """Convert "Human", "AIMessage" or "MessageRole.USER" to a key of `_ROLES`."""
    return str(name).lower().rpartition(".")[2].removesuffix("chunk").removesuffix("message")


def _convert_object(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "__dict__") and hasattr(item, "content"):
        return {key: getattr(item, key) for key in (*_ROLE_KEYS, "content") if hasattr(item, key)}
    if is_message(item):  # A Haystack message, whose fields are private.
        role = _normalize_role(get_fields(item).get("role"))
        return {"role": role, "content": extract_response(item)}
    return item


def convert_message_objects(history: Any) -> Any:
    """Replace the message objects in `history` with their fields, which JSON can represent."""
    history = history if isinstance(history, Mapping) else get_messages(history)
    return list(map(_convert_object, history)) if isinstance(history, list | tuple) else history


def _unwrap_message(item: Any) -> Any:
    """Return the fields of a message object, or of a framework's serialization of one."""
    match item := _convert_object(item):
        case Mapping():
            return get_fields(item)
        case [str(role), content] if role in _ROLES:
            return {"role": role, "content": content}
    return item


def _extract_text(content: Any) -> str:
    return "\n".join(extract_text_blocks(content))


def _parse_item(item: Any, index: int) -> list[tuple[str, Any]]:
    """Return the (role, content) of each message in `item`, the one at `index` of a history."""
    match item := _unwrap_message(item):
        case str():
            return [(("user", "assistant")[index % 2], item)]
        case [str() | None as question, str() | None as answer]:
            return [("user", question), ("assistant", answer)]
        case Mapping():
            return _parse_fields({str(key).lower(): value for key, value in item.items()})
    raise ValueError(f"expected a string or a message with role and content, got {item!r:.60}")


def _parse_fields(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    names = [fields[key] for key in _ROLE_KEYS if fields.get(key) is not None]
    if role := next((role for role in map(_normalize_role, names) if role in _ROLES), None):
        keys = [key for key in _CONTENT_KEYS if key in fields]
        if _ROLES[role] and not keys and fields.keys().isdisjoint(["tool_calls", "function_call"]):
            raise ValueError(f"content is missing; the fields are {', '.join(fields):.100}")
        return [(role, next((fields[key] for key in keys if fields[key] is not None), None))]
    user_keys = [k for k in fields if k in _EXCHANGE_KEYS[0] or _ROLES.get(k) == "user"]
    reply_keys = [k for k in fields if k in _EXCHANGE_KEYS[1] or _ROLES.get(k) == "assistant"]
    if user_keys and reply_keys:
        return [("user", fields[user_keys[0]]), ("assistant", fields[reply_keys[0]])]
    if names:
        raise ValueError(f"role must be user, assistant, system or tool, got {names[0]!r:.40}")
    raise ValueError(f"role is missing; the fields are {', '.join(fields):.100}")


def _split_transcript(history: Any) -> Any:
    """Convert a string of lines such as "Human: ..." and "AI: ..." to messages."""
    if not isinstance(history, str) or _TRANSCRIPT_LABEL.match(history.lstrip()) is None:
        return [] if history is None or history == "" else history
    _, *parts = _TRANSCRIPT_LABEL.split(history.strip())
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": role, "content": text.strip()} for role, text in pairs]


def parse_turns(history: Any) -> list[Turn]:
    """Return the non-empty turns of the user and the assistant in `history`.

    Raises:
        ValueError: `history` is not a chat history. The message names the invalid item.
    """
    if not isinstance(items := _split_transcript(get_messages(history)), list | tuple):
        raise ValueError(f"history must be a list of strings or messages, got {history!r:.60}")
    turns = []
    for index, item in enumerate(items):
        try:
            for name, content in _parse_item(item, index):
                if (role := _ROLES[name]) and (text := _extract_text(content)).strip():
                    turns.append(Turn(role, text.encode(errors="replace").decode()))
        except ValueError as error:
            raise ValueError(f"history.{index}: {error}") from None
    return turns


def has_chat_messages(history: Any) -> bool:
    """Return whether `history` is a list with a message of the user or the assistant."""
    return isinstance(history, list) and any(
        isinstance(item, Mapping)
        and _ROLES.get(_normalize_role(item.get("role")))
        and not item.keys().isdisjoint(_CONTENT_KEYS)
        for item in history
    )


def remove_current_exchange(
    turns: list[Turn], question: str, responses: Iterable[str | None]
) -> list[Turn]:
    """Remove the last user turn if it asks `question`, with any reply that is in `responses`.

    Many applications log the history after they append the current turn to it.
    """
    user_indices = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not user_indices or question.strip() not in turns[user_indices[-1]].text:
        return turns
    last_text = turns[-1].text.strip()
    is_current = turns[-1].role == "user" or any(r and r.strip() == last_text for r in responses)
    return turns[: user_indices[-1]] if is_current else turns
