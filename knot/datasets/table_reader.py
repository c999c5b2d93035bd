"""Stream rows from CSV files and Excel workbooks."""

import csv
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from itertools import chain, count, islice
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

lazy from openpyxl import load_workbook
lazy from openpyxl.utils.escape import unescape

from knot.datasets import rows
from knot.datasets.rows import RECORD_SCORE, Rows, RowSelector, TableRow, check_row_size, check_utf8
from knot.errors import KnotError, summarize_error

_HEADER_SEARCH_ROWS = 100
# Worksheet XML of real text compresses less than this.
_MAX_COMPRESSION_RATIO = 100
_QUOTED_CELL = re.compile('"[^"]*+"')


def _find_header(table: Iterable[Sequence[str]], selector: RowSelector) -> int:
    """Return the index of the header among the first rows of `table`, below any titles."""
    max_width, fallbacks = 0, {}
    for index, cells in enumerate(table):
        names = [cell.strip() for cell in cells if cell.strip()]
        score = selector.score_fields(names)
        # A row that is no wider than one above it may be data that resembles a field name.
        is_wider = len(names) > max_width
        if score > RECORD_SCORE or (score and is_wider and len(names) > 1):
            return index
        if is_wider:
            fallbacks[index] = (score > 0, len(names) > 1)
        max_width = max(max_width, len(names))
    return max(fallbacks, key=fallbacks.__getitem__, default=0)


def _read_table(table: Iterator[tuple[str, list[str]]]) -> Rows:
    """Yield the rows of `table`, whose first row is the header. Unnamed columns are ignored."""
    location, cells = next(table, ("", []))
    header = [cell.strip() for cell in cells]
    for name, column_count in Counter(header).items():
        if name and column_count > 1:
            raise KnotError(f"{location}: two columns are named {name!r:.60}")
    for location, cells in table:
        # Concatenated files repeat their header.
        if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            pairs = zip(header, chain(cells, [""] * len(header)), strict=False)
            yield location, TableRow((name, cell or None) for name, cell in pairs if name)


def _read_lines(file_name: str, file: IO[str]) -> Iterator[str]:
    file.seek(0)
    for line_number in count(1):
        if not (line := file.readline(rows.MAX_ROW_CHARACTERS + 1)):
            return
        check_row_size(len(line), file_name, line_number)
        yield check_utf8(line, file_name, line_number).removeprefix("\ufeff")


def _detect_delimiter(line: str) -> str:
    return max(",;\t", key=_QUOTED_CELL.sub("", line).count)


def _split_line(line: str) -> list[str]:
    if line.startswith("sep="):  # Excel's delimiter declaration.
        return []
    return next(csv.reader([line], delimiter=_detect_delimiter(line)), [])


def _parse_csv(
    file_name: str, lines: Iterator[str], header_line: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield (location, cells) from `lines`, which start with the header at `header_line`."""
    delimiter = _detect_delimiter(header := next(lines, ""))
    is_padded = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    reader = csv.reader(
        chain([header], lines), delimiter=delimiter, skipinitialspace=is_padded, strict=True
    )
    location, width = f"{file_name}, line {header_line}", 0
    try:
        for cells in reader:
            width = width or len(cells)
            if any(map(str.strip, cells if len(cells) < width else cells[width:])):
                raise KnotError(
                    f"{location}: {len(cells)} cells, but line {header_line} names {width} "
                    f"columns; quote any cell that contains {delimiter!r} or a line break"
                )
            yield location, cells
            location = f"{file_name}, line {header_line + reader.line_num}"
    except csv.Error as error:
        raise KnotError(f"{location}: not valid CSV ({error}); check the row's quotes") from None


def read_csv_rows(file_name: str, file: IO[str], selector: RowSelector) -> Rows:
    """Yield the rows of a file that is delimited by commas, semicolons or tabs.

    Args:
        file_name: The file's name in locations and messages.
        file: A seekable text stream.
        selector: Identifies the header.
    """
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    first_lines = islice(_read_lines(file_name, file), _HEADER_SEARCH_ROWS)
    header_index = _find_header(map(_split_line, first_lines), selector)
    lines = islice(_read_lines(file_name, file), header_index, None)
    return _read_table(_parse_csv(file_name, lines, header_index + 1))


def _format_cell(cell: Any) -> str:
    """Return a typed cell as text. Dates are in ISO format."""
    match cell.value:
        case None:
            return ""
        case str(text):
            return unescape(text)
        case bool(value):
            return str(value).lower()
        case int(number) | float(number) if "%" in cell.number_format:
            return f"{number * 100:.15g}%"
        case float(number):
            return f"{number:.15g}"
        case datetime() as value if value.time() == time.min:
            return value.date().isoformat()
    return str(cell.value)


def _iter_sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some writers declare a smaller range than they fill.
    return ([_format_cell(cell) for cell in cells] for cells in sheet.iter_rows())


def _open_workbook(file_name: str, file: IO[bytes]) -> Any:
    with ZipFile(file) as archive:
        for member in archive.infolist():
            limit = max(rows.MAX_ROW_CHARACTERS, member.compress_size * _MAX_COMPRESSION_RATIO)
            if member.file_size > limit:
                raise KnotError(
                    f"{file_name}: {member.filename!r:.60} decompresses to {member.file_size:,} "
                    f"bytes, past the limit of {limit:,}; save the worksheet as CSV"
                )
    with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
        return load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _read_workbook(file_name: str, workbook: Any, selector: RowSelector) -> Rows:
    header_indices, scores = {}, {}
    for sheet in workbook.worksheets:
        first_rows = list(islice(_iter_sheet_rows(sheet), _HEADER_SEARCH_ROWS))
        is_visible = sheet.sheet_state == "visible" or sheet.title == selector.section
        if is_visible and any(map(any, first_rows)):
            index = header_indices[sheet.title] = _find_header(first_rows, selector)
            scores[sheet.title] = selector.score_fields(map(str.strip, first_rows[index]))
    if title := selector.select_section(file_name, scores) or next(iter(scores), None):
        table = (
            (f"{file_name}, sheet {title!r}, row {number}", cells)
            for number, cells in enumerate(_iter_sheet_rows(workbook[title]), 1)
        )
        yield from _read_table(islice(table, header_indices[title], None))


def read_workbook_rows(file_name: str, file: IO[bytes], selector: RowSelector) -> Rows:
    """Yield the rows of one worksheet of an .xlsx file.

    Args:
        file_name: The file's name in locations and messages.
        file: A seekable binary stream.
        selector: Identifies the worksheet and its header.
    """
    try:
        with closing(_open_workbook(file_name, file)) as workbook:
            yield from _read_workbook(file_name, workbook, selector)
    except KnotError:
        raise
    except (
        BadZipFile,
        zlib.error,
        LookupError,
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise KnotError(
            f"{file_name}: not a valid .xlsx workbook ({summarize_error(error)}); extract an "
            "archive first, or open a spreadsheet and save it as CSV"
        ) from None
