"""The Markdown that carries meaning in a comparison: table headers and code spans."""

from collections.abc import Iterator

import regex

from knot.text.response_parser import ParsedResponse, parse_response

_TABLE_RULE = regex.compile(r"[ :]*+\|[-|: ]++")
_CODE = regex.compile(r"```[^\n`]*+\n([^`]++)```|`([^`\n]++)`")
_CODE_TOKEN = regex.compile(r"(?<![\w-])(?:--?)?\w++")
_IDENTIFIER = regex.compile(r"^--?\p{L}|_|\p{Ll}\p{Lu}")


def _split_cells(row: str) -> list[str]:
    return [parse_response(cell).asserted_text for cell in row.strip().strip("|").split("|")]


def extract_statement_texts(parsed: ParsedResponse) -> Iterator[str]:
    """Yield the statements that are not refusals, with one "Row column: cell" per table cell."""
    header: list[str] = []
    position = 0
    for statement in parsed.statements:
        lines = parsed.raw[position : statement.start].strip().splitlines()
        position = statement.end
        if len(lines) > 1 and _TABLE_RULE.fullmatch(lines[-1]):
            header = _split_cells(lines[-2])
        if statement.is_refusal:
            continue
        cells = _split_cells(statement.text) if header and "|" in statement.text else []
        if len(cells) == len(header) and any(cells[1:]):
            for column, cell in zip(header[1:], cells[1:], strict=True):
                # With two columns, the header is often only "Property | Value".
                label = f"{cells[0]} {column.lower()}" if len(cells) > 2 else cells[0]
                if cell:
                    yield f"{label}: {cell}"
        else:
            yield " ".join(statement.plain_text.split())


def _extract_tokens(text: str) -> set[str]:
    return {token for token in _CODE_TOKEN.findall(text) if not token.lstrip("-").isdigit()}


def _extract_code_tokens(parsed: ParsedResponse) -> set[str]:
    code = " ".join(block or span for block, span in _CODE.findall(parsed.body))
    return _extract_tokens(code) & _extract_tokens(parsed.asserted_text)


def _find_missing_code(source: ParsedResponse, target: ParsedResponse) -> list[str]:
    tokens = _extract_tokens(target.body)
    words = {token.casefold() for token in tokens if not token.startswith("-")}
    return [t for t in _extract_code_tokens(source) - tokens if t.casefold() not in words]


def is_code_changed(response: ParsedResponse, answer: ParsedResponse) -> bool:
    """Return whether `answer` replaces a code token of `response`, or omits an identifier."""
    missing = _find_missing_code(response, answer)
    is_replaced = bool(missing and _find_missing_code(answer, response))
    return is_replaced or any(map(_IDENTIFIER.search, missing))
