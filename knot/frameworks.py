"""Read the objects of LangChain, LlamaIndex and Haystack, and their serialized forms.

Objects are recognized by their fields, so none of these packages is imported. No function modifies
its argument, and a value that is not recognized is returned unchanged for `Record` to validate.
"""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from knot.errors import KnotError

# Where a unit or its metadata names its source, most specific first.
_SOURCE_FIELDS = ("source", "url", "URL", "uri", "link", "file_path", "file_name", "filename")
_QUESTION_FIELDS = ("query_str", "question", "input", "query")
_RESPONSE_FIELDS = ("answer", "result", "response", "response_txt", "replies", "message")
# The fields of an answer object or of a chain's output that list the retrieved documents.
DOCUMENT_FIELDS = (
    *("source_nodes", "source_documents", "documents", "docs", "context"),
    *("retrieved_documents", "retrieved_docs", "nodes", "passages", "chunks"),
)
_HAYSTACK_DOCUMENT_FIELDS = frozenset(
    {"id", "content", "blob", "meta", "metadata", "score", "dataframe"}
    | {"embedding", "sparse_embedding", "multivector_embedding"}
)
_TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")
_ASSISTANT_TYPES = ("ai", "assistant", "aimessage", "aimessagechunk")
_MAX_NESTING = 8
_SCALARS = (str, bytes, int, float, type(None))


def get_fields(value: Any) -> Mapping[str, Any]:
    """Return the fields of an object or of its serialized form; a scalar or a list has none."""
    if isinstance(value, (*_SCALARS, list, tuple)):
        return {}
    match value:
        case {"lc": _, "id": [*_, class_name], "kwargs": Mapping() as fields}:  # LangChain's dumpd.
            return {"type": class_name, **fields}
        case {"type": str(role), "data": Mapping() as fields} if "page_content" not in value:
            return {"type": role, **fields}  # LangChain's message_to_dict.
        case {"type": str(), "init_parameters": Mapping() as fields}:  # Haystack 2.
            return fields
        case {"_role": role, "_content": content}:  # `asdict` of a Haystack message.
            return {"role": role, "content": content}
        case Mapping():
            return value
    return get_fields(dict(getattr(value, "__dict__", {})))


def _find_value(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def find_source(fields: Mapping[str, Any]) -> str | None:
    """Return the source that a unit's `fields` or their `metadata` name, or None."""
    for mapping in (fields, get_fields(fields.get("metadata")), get_fields(fields.get("meta"))):
        for value in map(mapping.get, _SOURCE_FIELDS):
            if isinstance(value, str | os.PathLike) and str(value).strip():
                return str(value).encode(errors="replace").decode()
    return None


def _convert_langchain_document(fields: dict[str, Any]) -> dict[str, Any]:
    source = get_fields(fields.get("metadata")).get("source")
    fields["document_id"] = fields.pop("id", None)  # Chunks may share it.
    text = fields.pop("page_content") or ""
    return {"text": text, "source": source if isinstance(source, _SCALARS) else None} | fields


def _convert_llamaindex_node(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A node of an image has no text. Relationships and embeddings are dropped."""
    text = fields.get("text") or get_fields(fields.get("text_resource")).get("text") or ""
    return {"text": text, "node_id": fields["id_"], "metadata": fields.get("metadata") or None}


def _convert_haystack_document(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`Document.to_dict` puts the keys of `meta` beside the other fields."""
    metadata = {k: v for k, v in fields.items() if k not in _HAYSTACK_DOCUMENT_FIELDS}
    metadata |= get_fields(fields.get("meta") or fields.get("metadata"))
    return {
        "text": fields["content"] or "",
        "document_id": fields.get("id"),
        "score": fields.get("score"),
        "metadata": metadata or None,
    }


def _is_haystack_document(fields: Mapping[str, Any]) -> bool:
    return "content" in fields and not fields.keys().isdisjoint(["meta", "blob", "score"])


def _split_score(value: Any) -> tuple[Any, Any]:
    """Return the document and the score of a `(document, score)` pair or a `NodeWithScore`."""
    match value:
        case [document, Real() as score] if not isinstance(document, Real):
            return document, float(score)
    fields = get_fields(value)
    node = fields.get("node")
    return (node, fields.get("score")) if "id_" in get_fields(node) else (value, None)


def convert_document(value: Any) -> Any:
    """Return the fields of a unit for a document, a node or a pair of one and its score."""
    if isinstance(value, Mapping):
        if "text" in value:
            return value
        if isinstance(node := value.get("node"), Mapping) and "text" in node:
            return {key: item for key, item in value.items() if key != "node"} | dict(node)
    document, score = _split_score(value)
    is_dump = isinstance(document, Mapping) and "lc" in document
    fields = get_fields(document.get("kwargs", document) if is_dump else document)
    if "page_content" in fields:
        unit = _convert_langchain_document(dict(fields))
    elif "id_" in fields and not fields.keys().isdisjoint(["text", "text_resource"]):
        unit = _convert_llamaindex_node(fields)
    elif _is_haystack_document(fields):
        unit = _convert_haystack_document(fields)
    elif is_message(document) and (text := extract_response(document)):  # Such as a tool's result.
        unit = {"text": text, "document_id": fields.get("id"), "source": find_source(fields)}
    elif isinstance(document, str) or (isinstance(document, Mapping) and "text" in document):
        unit = dict(fields) or {"text": document}
    else:
        return value
    return unit if score is None else unit | {"score": score}


def is_document(value: Any) -> bool:
    """Return whether `value` is a framework's document or node, or its serialized form."""
    fields = get_fields(_split_score(value)[0])
    return "page_content" in fields or "id_" in fields or _is_haystack_document(fields)


def find_documents(output: Any) -> list[Any] | None:
    """Return the retrieved documents of an answer object or of a chain's `output`, or None."""
    fields = get_fields(output)
    lists = [fields[name] for name in DOCUMENT_FIELDS if isinstance(fields.get(name), list | tuple)]
    if fields.get("document") is not None and "data" in fields:  # Haystack's ExtractedAnswer.
        lists.append([fields["document"]])
    return list(max(lists, key=bool)) if lists else None


def is_message(value: Any) -> bool:
    """Return whether `value` is a chat message or its serialized form."""
    keys = get_fields(value).keys()
    return not (keys.isdisjoint(["role", "type"]) or keys.isdisjoint(["content", "blocks"]))


def extract_text_blocks(content: Any) -> list[str]:
    """Return the texts in a message's `content`, without images, tool calls and reasoning.

    Raises:
        ValueError: `content` is neither text nor content blocks.
    """
    if isinstance(content, list | tuple):
        return [*extract_text_blocks(block) for block in content]
    if isinstance(content, str | int | float | None):
        return [] if content in (None, "") else [str(content)]
    if not (fields := get_fields(content)) and not isinstance(content, Mapping):
        raise ValueError(f"content must be text or a list of parts, got {content!r:.60}")
    if "parts" in fields:
        return extract_text_blocks(fields["parts"])
    is_text = fields.get("type", "text") in _TEXT_BLOCK_TYPES and not fields.get("thought")
    return [str(fields["text"])] if is_text and fields.get("text") else []


def _join_blocks(content: Any) -> str:
    """Join as the message's framework does, so that offsets in a result index its text."""
    blocks = content if isinstance(content, list | tuple) else [content]
    is_langchain = any("type" in get_fields(block) for block in blocks)
    return ("" if is_langchain else "\n").join(extract_text_blocks(blocks))


def _is_block_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        not (is_message(block) or is_document(block))
        and not get_fields(block).keys().isdisjoint(["type", "block_type"])
        for block in value
    )


def _is_answer(fields: Mapping[str, Any]) -> bool:
    """Return whether `fields` are those of Haystack's `GeneratedAnswer` or `ExtractedAnswer`."""
    return {"data", "query"} <= fields.keys() and not fields.keys().isdisjoint(
        ["documents", "document"]
    )


def _unwrap_text(value: Any, names: Iterable[str]) -> Any:
    """Remove one layer around a question or a response. `names` are the fields that may hold it."""
    if isinstance(value, list | tuple):
        if _is_block_list(value):
            return _join_blocks(value)
        return value[0] if len(value) == 1 and get_fields(value[0]) else value
    fields = get_fields(value)
    if is_message(value):
        return _join_blocks(_find_value(fields, ["content", "blocks"]))
    text = _find_value(fields, names)
    return value if text is None else text


def _unwrap_response(value: Any) -> Any:
    match fields := get_fields(value):
        case {"response_gen": _, "response_txt": None} | {"chat_stream": _, "response": ""}:
            raise KnotError("the response is a stream that is not consumed; pass its text")
        case {"choices": [reply]} | {"messages": [*_, reply]} if "answer" not in fields:
            return reply
        case {"answers": [reply, *_]} if _is_answer(get_fields(reply)):  # They are ranked.
            return reply
        case {"source_nodes": _, "response": None}:
            return None
    if _is_answer(fields):
        return fields["data"]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]  # The `replies` of a Haystack generator.
    # `text` is that of a LangChain `Generation` or of a LlamaIndex `CompletionResponse`.
    return _unwrap_text(value, (*_RESPONSE_FIELDS, "text"))


def extract_response(value: Any) -> Any:
    """Return the text of a message, of content blocks, of an answer object or of a chain's output.

    Raises:
        KnotError: `value` is a streaming response whose text is not available yet.
    """
    text = value
    for _ in range(_MAX_NESTING):
        if isinstance(text := _unwrap_response(text), _SCALARS):
            return text
    return value


def extract_question(value: Any) -> Any:
    """Return the text of a message, of a query, or of the question in a chain's output."""
    text = value
    for _ in range(_MAX_NESTING):
        if isinstance(text := _unwrap_text(text, _QUESTION_FIELDS), _SCALARS):
            return text
    return value


def is_generated(value: Any) -> bool:
    """Return whether `value` is a model's message or an answer object, and so not a reference."""
    fields = get_fields(value)
    role = str(_find_value(fields, ["role", "type"])).lower().rpartition(".")[2]
    return role in _ASSISTANT_TYPES or find_documents(value) is not None


def get_messages(history: Any) -> Any:
    """Return the messages of a chat history object or of a memory; any other value unchanged."""
    if callable(getattr(history, "get_all", None)):  # A LlamaIndex memory.
        return history.get_all()
    if isinstance(history, Mapping):
        return history.get("messages", history)
    return getattr(getattr(history, "chat_memory", history), "messages", history)


def find_documents_field(row: Mapping[str, Any], *, allow_text: bool) -> str | None:
    """Return the key in `row` of a list of documents; with `allow_text`, of any passages."""
    for name in DOCUMENT_FIELDS:
        if isinstance(items := row.get(name), list) and (
            allow_text or any(map(is_document, items))
        ):
            return name
    return None


def _convert_answer(answer: Any) -> dict[str, Any]:
    """`meta` is dropped, since it repeats the model's messages."""
    fields = get_fields(answer)
    carried = {
        k: v for k, v in fields.items() if k not in ("data", "documents", "document", "meta")
    }
    return carried | {"response": fields["data"], "units": find_documents(answer)}


def expand_answer(row: Mapping[str, Any], *, has_question: bool) -> Mapping[str, Any]:
    """Return a record's fields if `row` is a Haystack answer or has a list of them in `answers`.

    Args:
        row: a row of a log. Without `has_question`, it may be the result of a whole pipeline.
        has_question: whether it has a question of its own.
    """
    if "response" in row:
        return row
    if _is_answer(get_fields(row)):
        return _convert_answer(row)
    for outputs in [row] if has_question else [row, *row.values()]:
        match outputs:
            case {"answers": [answer, *_]} if _is_answer(get_fields(answer)):
                scalars = {key: item for key, item in row.items() if isinstance(item, _SCALARS)}
                return scalars | _convert_answer(answer)
    return row
