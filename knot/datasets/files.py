"""Read and write files of records."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from knot.datasets.columns import ColumnMapper, Columns
from knot.datasets.layouts import score_fields
from knot.datasets.readers import open_row_file
from knot.datasets.rows import Rows
from knot.errors import KnotError
from knot.frameworks import get_fields
from knot.records import Record, parse_record
from knot.runtime.storage import PathLike, get_package_directory, write_atomically

log = logging.getLogger(__name__)

RecordSource = PathLike | Iterable[Record | Mapping[str, Any] | Any]
LocatedRecords = Iterator[tuple[str, Record]]


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except KnotError as error:
        raise KnotError(f"{location}: {error}") from None


def _map_rows(read_rows: Callable[[], Rows], mapper: ColumnMapper, name: str) -> LocatedRecords:
    """Read the source `name` twice: to select the layout, and then to create the records."""
    has_mappings = False
    for location, row in read_rows():
        if isinstance(row, Mapping):
            has_mappings = True
            with _locate_errors(location):
                mapper.observe_row(row)
        elif not isinstance(row, Record):
            raise KnotError(f"{location}: a record must be a JSON object, got {row!r:.60}")
    if has_mappings:
        mapper.check_overrides(name)
    try:
        for number, (location, row) in enumerate(read_rows(), 1):
            with _locate_errors(location):
                record = row if isinstance(row, Record) else parse_record(mapper.map_row(row))
            yield location, record.fill_id(number)
    finally:  # The caller may stop early.
        mapper.log_layout()


def read_records(
    path: PathLike,
    columns: Columns | None = None,
    *,
    convert_row: Callable[[Any, str], Any] = lambda row, _: row,
    warn_missing_response: bool = True,
) -> LocatedRecords:
    """Yield (location, record) for each record of a file, holding one in memory at a time.

    Args:
        path: A file in any supported format, or `-` for standard input.
        columns: The file's name for each record field that is not detected by default.
        convert_row: Called with each row and its location; returns the row to map.
        warn_missing_response: Whether to warn if an unlabeled file has no response.
    """
    mapper = ColumnMapper(columns)
    with open_row_file(path, mapper.selector) as file:
        yield from _map_rows(
            lambda: ((location, convert_row(row, location)) for location, row in file),
            mapper,
            file.name,
        )
    if warn_missing_response and Path(path) != get_package_directory("data") / "starter.jsonl":
        mapper.warn_missing_response(file.name)


def parse_rows(
    rows: Rows, columns: Columns | None = None, *, warn_missing_response: bool = False
) -> LocatedRecords:
    """Yield (location, record) for each of `rows`, which are all loaded into memory.

    Args:
        rows: Pairs of a location and a mapping or a Record.
        columns: The rows' name for each record field that is not detected by default.
        warn_missing_response: Whether to warn if the rows are unlabeled and have no response.
    """
    mapper, loaded_rows = ColumnMapper(columns), list(rows)
    yield from _map_rows(lambda: iter(loaded_rows), mapper, "records")
    if warn_missing_response:
        mapper.warn_missing_response("the records")


def _convert_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # pandas yields NumPy arrays and scalars.
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _convert_row(row: Any) -> Any:
    """Return the fields of a mapping or of an object with a question, as Python values."""
    if isinstance(row, Record):
        return row
    if not isinstance(row, Mapping):
        if not score_fields(fields := get_fields(row), {}):
            return row
        row = fields
    return {key: _convert_value(value) for key, value in row.items()}


def _iter_rows(source: Any) -> Iterator[Any]:
    if hasattr(source, "to_dict") and hasattr(source, "isna"):  # A DataFrame, with NA as None.
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if isinstance(source, Mapping | Record | bytes) or not isinstance(source, Iterable):
        raise KnotError(f"records must be a path or a list of records, got {source!r:.60}")
    return map(_convert_row, source)


def iter_records(
    source: RecordSource, columns: Columns | None = None, *, warn_missing_response: bool = True
) -> LocatedRecords:
    """Yield (location, record) for each record of a file or of Python objects.

    Args:
        source: A path, a pandas DataFrame, or an iterable of Record objects or mappings.
        columns: The source's name for each record field that is not detected by default.
        warn_missing_response: Whether to warn if an unlabeled source has no response.
    """
    if isinstance(source, str | os.PathLike):
        return read_records(source, columns, warn_missing_response=warn_missing_response)
    rows = ((f"record {number}", row) for number, row in enumerate(_iter_rows(source), 1))
    return parse_rows(rows, columns, warn_missing_response=warn_missing_response)


def _stream_records(source: RecordSource) -> Iterator[Record]:
    """Read `source` once. Unlike in a file, each row's own fields determine its layout."""
    if isinstance(source, str | os.PathLike):
        yield from (record for _, record in read_records(source))
        return
    has_warned = False
    for index, row in enumerate(_iter_rows(source)):
        if isinstance(row, Record):
            yield row
            continue
        with _locate_errors(f"record {index + 1} (index {index})"):
            if isinstance(row, Mapping):
                mapper = ColumnMapper(has_text_documents=True)
                mapper.observe_row(row)
                row = mapper.map_row(row)
            record = parse_record(row).fill_id(index + 1)
        if "response" not in row and record.references and not has_warned:
            has_warned = True
            log.warning("Record %s has no `response`; its `answer` is the reference.", record.id)
        yield record


def iter_record_batches(source: RecordSource, batch_size: int) -> Iterator[list[Record]]:
    """Yield lists of at most `batch_size` records, holding one list in memory at a time.

    The records before an invalid one are yielded before its `KnotError` is raised.
    """
    batch: list[Record] = []
    try:
        for record in _stream_records(source):
            batch.append(record)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except KnotError:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Write `records` to `path` as JSON Lines, atomically."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="\n") as file,
    ):
        for record in records:
            file.write(record.to_json() + "\n")
