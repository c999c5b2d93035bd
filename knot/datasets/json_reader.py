"""Stream rows from JSON Lines, JSON arrays, and arrays nested in a JSON object."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from knot.datasets.rows import RECORD_SCORE, Rows, RowSelector, check_row_size, check_utf8
from knot.errors import KnotError, summarize_error

_CHUNK_SIZE = 2**20
# A number or an escape this close to the end of the buffer may continue in the next chunk.
_LOOKAHEAD = 16
_MAX_DEPTH = 8
_MAX_METADATA_ITEMS = 100_000
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_ARRAY_START = re.compile(r"\[\s*+(.?)")
_DECODER = json.JSONDecoder()
_UNCLOSED_OBJECT = "not valid JSON (the object that starts on this line does not end)"


class _JsonScanner:
    """A cursor over a JSON text that buffers one value at a time and counts lines."""

    def __init__(self, file_name: str, file: IO[str]) -> None:
        file.seek(0)
        self._file_name, self._file = file_name, file
        self._buffer, self._offset = "", 0
        self.line_number = 1

    def peek_token(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        skipped_count, first_line = 0, self.line_number
        while True:
            if match := _SEPARATORS.match(self._buffer, self._offset):
                skipped_count += match.end() - self._offset
                self._move_to(match.end())
            check_row_size(skipped_count, self._file_name, first_line)
            if self._offset < len(self._buffer) or not self._read_chunk():
                return self._buffer[self._offset : self._offset + 1]

    def is_object_array(self) -> bool:
        """Return whether the value at the cursor is an array whose first item is an object."""
        while (match := _ARRAY_START.match(self._buffer, self._offset)) and not match[1]:
            if not self._read_chunk():
                break
        return match is not None and match[1] == "{"

    def decode_value(self) -> Any:
        """Decode the value at the cursor."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_incomplete = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if is_incomplete and self._read_chunk():
                    continue
                raise self._create_syntax_error(error) from None
            except (ValueError, RecursionError) as error:
                raise self._create_error(f"not valid JSON ({summarize_error(error)})") from None
            if not (self._is_near_end(end) and self._read_chunk()):
                self._move_to(end)
                return value

    def iter_items(self) -> Iterator[str]:
        """Enter an array or object and yield each item's first character.

        The caller consumes each item before it requests the next.
        """
        kind, closing = ("array", "]") if self.peek_token() == "[" else ("object", "}")
        self._offset += 1
        while (token := self.peek_token()) != closing:
            if not token:
                raise self._create_error(f"the {kind} does not end, so it is not valid JSON")
            yield token
        self._offset += 1

    def iter_keys(self) -> Iterator[str]:
        """Enter an object and yield each key, with the cursor at its value."""
        first_line = self.line_number
        for token in self.iter_items():
            if token == "{":  # The next line of JSON Lines, after a truncated one.
                raise self._create_error(_UNCLOSED_OBJECT, first_line - self.line_number)
            key = self.decode_value()
            if token != '"' or self.peek_token() != ":":
                raise self._create_error("not valid JSON (expected a quoted key and a colon)")
            self._offset += 1
            self.peek_token()
            yield key

    def _is_near_end(self, offset: int) -> bool:
        return offset + _LOOKAHEAD >= len(self._buffer)

    def _move_to(self, offset: int) -> None:
        self.line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _read_chunk(self) -> bool:
        """Extend the buffer; return False at the end. Doubling keeps the total time linear."""
        pending_count = len(self._buffer) - self._offset
        check_row_size(pending_count, self._file_name, self.line_number)
        if chunk := self._file.read(max(_CHUNK_SIZE, pending_count)):
            text = self._buffer[self._offset :] + chunk
            self._buffer, self._offset = check_utf8(text, self._file_name, self.line_number), 0
        return bool(chunk)

    def _create_error(self, problem: str, line_offset: int = 0) -> KnotError:
        return KnotError(f"{self._file_name}, line {self.line_number + line_offset}: {problem}")

    def _create_syntax_error(self, error: json.JSONDecodeError) -> KnotError:
        decoded = self._buffer[self._offset : error.pos]
        excerpt = self._buffer[error.pos : error.pos + 30]
        is_json_lines = not decoded.startswith(("{\n", "[\n"))
        if is_json_lines and decoded.endswith("\n") and excerpt[:1] in ("{", ""):
            return self._create_error(_UNCLOSED_OBJECT)
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} at {excerpt!r})"
        return self._create_error(problem, decoded.count("\n"))


def _iter_object_arrays(
    scanner: _JsonScanner, keys: list[str], path: tuple[str, ...] = ()
) -> Iterator[str]:
    """Consume an object, appending its keys to `keys`.

    Yield the dotted key of each array of objects in it, which the caller consumes.
    """
    for key in scanner.iter_keys():
        keys.append(key)
        if scanner.peek_token() == "{" and len(path) < _MAX_DEPTH:
            yield from _iter_object_arrays(scanner, [], (*path, key))
        elif scanner.is_object_array():
            yield ".".join((*path, key))
        else:
            scanner.decode_value()


def _find_section(file_name: str, scanner: _JsonScanner, selector: RowSelector) -> str | None:
    """Return the dotted key of the records in the first value, or None if they are not nested."""
    keys: list[str] = []
    scores: dict[str, int] = {}
    if scanner.peek_token() == "{":
        for section in _iter_object_arrays(scanner, keys):
            if not scores and _is_record(keys, selector):
                return None
            for index, _ in enumerate(scanner.iter_items()):
                item = scanner.decode_value()
                if index == 0:
                    scores[section] = selector.score_fields(item)
                if index > _MAX_METADATA_ITEMS and not scores[section]:
                    return None
    return None if _is_record(keys, selector) else selector.select_section(file_name, scores)


def _is_record(keys: list[str], selector: RowSelector) -> bool:
    return selector.section is None and selector.score_fields(keys) >= RECORD_SCORE


def read_json_rows(file_name: str, file: IO[str], selector: RowSelector) -> Rows:
    """Yield the rows of a sequence of JSON objects or arrays.

    Args:
        file_name: The file's name in locations and messages.
        file: A seekable text stream.
        selector: Identifies the records if they are nested in an object.
    """
    section = _find_section(file_name, _JsonScanner(file_name, file), selector)
    scanner, record_numbers = _JsonScanner(file_name, file), count(1)

    def read_array() -> Rows:
        for _ in scanner.iter_items():
            location = f"{file_name}, record {next(record_numbers)} (line {scanner.line_number})"
            yield location, scanner.decode_value()

    has_arrays = scanner.peek_token() == "["
    while token := scanner.peek_token():
        location = f"{file_name}, line {scanner.line_number}"
        if token == "[" and has_arrays:
            yield from read_array()
        elif token == "{" and section is not None:
            keys: list[str] = []
            for key in _iter_object_arrays(scanner, keys):
                if key == section:
                    yield from read_array()
                else:
                    for _ in scanner.iter_items():
                        scanner.decode_value()
            if not any(section == key or section.startswith(f"{key}.") for key in keys):
                raise KnotError(f"{location}: no {section!r}, where the first object has records")
        else:
            yield location, scanner.decode_value()
