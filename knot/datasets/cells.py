"""Parse lists that a log serializes as one string."""

import ast
import json
import re
import warnings
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from knot.errors import KnotError
from knot.records import MAX_CHARACTERS

# Python's parser needs about a hundred times its input in memory.
_MAX_LITERAL_CHARACTERS = 4 * MAX_CHARACTERS
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_STRING_ARRAY = re.compile(rf"\[(?:\s*+(?:{_STRING}))++\s*+\]")
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
# The row of dashes below the header of a Markdown table.
_DELIMITER_ROW = re.compile(r"\s*+\|?+\s*+:?-++:?\s*+(?:\|\s*+:?-++:?\s*+)*+\|?+\s*+")
_PRINTED_DOCUMENTS = re.compile(r"\[\(?(Document|NodeWithScore|TextNode)\(")
# A string, which may be unterminated, or else the `repr` of an enum member with its value.
_STRING_OR_ENUM = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|<[\w.]++: ('\w*+')>""")
_SOURCE_PREFIX, _TEXT_PREFIX = "deepeval_source=", ",deepeval_context="


class _ConstructorTransformer(ast.NodeTransformer):
    """Converts `Document(page_content="...")` to a dict, and other calls and names to strings."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node.args:
            return self.visit_Name(node)
        keys: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in node.keywords]
        return ast.Dict(keys, [self.visit(keyword.value) for keyword in node.keywords])

    def visit_Name(self, node: ast.AST) -> ast.AST:
        return ast.Constant(ast.unparse(node))


def is_printed_documents(text: str) -> bool:
    """Return whether `text` starts as the `repr` of a list of documents or nodes does."""
    return _PRINTED_DOCUMENTS.match(text) is not None


def _parse_literal(text: str) -> Any:
    """Parse a `repr` without executing it. `[citation]` is text, so a name is not an item."""
    if is_printed_documents(text):
        text = _STRING_OR_ENUM.sub(lambda match: match[1] or match[0], text)
    tree = ast.parse(text.replace("}\n {", "}, {"), mode="eval")
    if any(isinstance(item, ast.Name) for item in getattr(tree.body, "elts", ())):
        return None
    return ast.literal_eval(_ConstructorTransformer().visit(tree))


def parse_list(text: str) -> list[Any] | None:
    """Parse `text` as JSON, Python or NumPy (no commas) prints a list; None if it is not one."""
    if not ((text := text.strip()).startswith("[") and text.endswith("]")):
        return None
    if _NUMPY_STRING_ARRAY.fullmatch(text):
        text = f"[{','.join(re.findall(_STRING, text))}]"
    with suppress(*_PARSE_ERRORS):
        return list(json.loads(text, strict=False))
    if len(text) > _MAX_LITERAL_CHARACTERS:
        raise KnotError(f"{len(text):,} characters is past the limit of {MAX_CHARACTERS:,}")
    with suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
        return value if isinstance(value := _parse_literal(text), list) else None
    return None


def parse_source_marker(passage: Any) -> Any:
    """Convert DeepEval's `deepeval_source=...,deepeval_context=...` to a unit's fields."""
    if isinstance(passage, str) and passage.startswith(_SOURCE_PREFIX) and _TEXT_PREFIX in passage:
        source, _, text = passage.removeprefix(_SOURCE_PREFIX).partition(_TEXT_PREFIX)
        return {"text": text, "source": source or None}
    return passage


def _find_separators(lines: list[str]) -> list[list[int] | None]:
    """Return each line's offsets of `|` outside Markdown tables, or None if they are ambiguous."""
    separators: list[list[int] | None] = []
    row_pipe_count, has_borders = 0, False
    for line in lines:
        offsets = [match.start() for match in re.finditer(r"\|", line)]
        if offsets and _DELIMITER_ROW.fullmatch(line):
            row_pipe_count, has_borders = len(offsets), line.lstrip().startswith("|")
            if separators and separators[-1]:  # The header is the end of the previous line.
                del separators[-1][-row_pipe_count:]
            separators.append([])
            continue
        offsets = [offset for offset in offsets if line[offset - 1 : offset] != "\\"]
        starts_with_pipe = line.lstrip().startswith("|")
        is_row = 0 < row_pipe_count <= len(offsets) and starts_with_pipe == has_borders
        if is_row:
            row_end, offsets = offsets[row_pipe_count - 1] + 1, offsets[row_pipe_count:]
            if has_borders and line[row_end:].lstrip()[:1] not in ("", "|"):
                separators.append(None)  # A truncated row, or a separator in place of a border.
                continue
        if offsets or not is_row:
            row_pipe_count = 0
        separators.append(offsets)
    return separators


def _is_padded(text: str, offset: int) -> bool:
    """Return whether the `|` or `||` at `offset` has a space on both sides, as in prose."""
    window = text[max(0, offset - 2) : offset + 3]
    return " || " in window or text[max(0, offset - 1) : offset + 2] == " | "


def find_passage_separators(text: str) -> list[int] | None:
    """Return the offsets of `|` in `text` outside Markdown tables, or None if that is ambiguous."""
    lines = text.split("\n")
    offsets = []
    line_starts = accumulate((len(line) + 1 for line in lines), initial=0)
    for line, start, separators in zip(lines, line_starts, _find_separators(lines), strict=False):
        # A line that starts and ends like a table row may be a table that lost its header.
        if separators is None or _is_orphan_row(line, separators):
            return None
        offsets += [start + offset for offset in separators]
    return offsets


def _is_orphan_row(line: str, separators: list[int]) -> bool:
    return len(separators) > 1 and not line[: separators[0]].strip() and " |" in line


def has_unpadded_separator(text: str) -> bool:
    """Return whether `text` has a `|` as DeepEval writes one between passages."""
    offsets = find_passage_separators(text) if "|" in text else None
    return any(not _is_padded(text, offset) for offset in offsets or [])


def split_passages(text: str, *, keep_padded: bool) -> list[str] | None:
    """Split passages that are joined by `|`, or return None if the boundaries are ambiguous.

    Args:
        text: The joined passages. Markdown tables in them are kept intact.
        keep_padded: Whether ` | ` is part of a passage, as in the title "Fares | Kessel Ferries".
    """
    if (offsets := find_passage_separators(text)) is None:
        return None
    if keep_padded:
        offsets = [offset for offset in offsets if not _is_padded(text, offset)]
    return [text[start + 1 : end] for start, end in pairwise([-1, *offsets, len(text)])]
