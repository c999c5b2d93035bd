"""Open a file of any supported format and yield its rows with their locations."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from gzip import BadGzipFile, GzipFile
from io import TextIOWrapper
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import IO, cast

lazy from pyarrow import ArrowException, parquet

from knot.datasets.json_reader import read_json_rows
from knot.datasets.rows import Rows, RowSelector
from knot.datasets.table_reader import read_csv_rows, read_workbook_rows
from knot.errors import KnotError, summarize_error
from knot.runtime.storage import PathLike

__all__ = ["RowFile", "Rows", "open_row_file", "read_rows"]

_SIGNATURE_SIZE = 2**16


class RowFile:
    """An open file whose rows can be iterated more than once."""

    def __init__(self, name: str, file: IO[bytes], selector: RowSelector) -> None:
        self.name, self._file, self._selector = name, file, selector
        if self._read_signature().startswith(b"\x1f\x8b"):
            self._file = cast("IO[bytes]", GzipFile(fileobj=file, mode="rb"))
        # A wrapper closes its stream when it is collected, so all iterations share this one.
        self._text = TextIOWrapper(self._file, "utf-8-sig", errors="surrogateescape")

    def __iter__(self) -> Rows:
        try:
            yield from self._read_rows()
        except (BadGzipFile, EOFError, zlib.error) as error:
            raise KnotError(f"{self.name}: not valid gzip ({summarize_error(error)})") from None

    def _read_signature(self) -> bytes:
        self._file.seek(0)
        signature = self._file.read(_SIGNATURE_SIZE)
        self._file.seek(0)
        return signature

    def _read_rows(self) -> Rows:
        """Select a reader by content: a pipe has no suffix, and a suffix may be wrong."""
        signature = self._read_signature()
        suffix = Path(self.name.lower().removesuffix(".gz")).suffix
        if signature.startswith(b"PAR1") or suffix == ".parquet":
            return _read_parquet_rows(self.name, self._file)
        if signature.startswith(b"PK\x03\x04"):
            return read_workbook_rows(self.name, self._file, self._selector)
        if signature.startswith(b"\xd0\xcf\x11\xe0"):
            raise KnotError(f"{self.name} is an .xls or encrypted workbook; save it as .xlsx")
        first_character = signature.removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
        if suffix not in (".csv", ".tsv") and ("json" in suffix or first_character in (b"{", b"[")):
            return read_json_rows(self.name, self._text, self._selector)
        return read_csv_rows(self.name, self._text, self._selector)


@contextmanager
def open_row_file(path: PathLike, selector: RowSelector) -> Iterator[RowFile]:
    """Open JSON Lines, JSON, CSV, .xlsx or Parquet, each optionally compressed with gzip.

    Args:
        path: The file, or `-` for standard input. A pipe is copied to a temporary file.
        selector: Locates the rows among titles, metadata and worksheets.
    """
    is_stdin = str(path) == "-"
    path = Path(path).expanduser()
    if not is_stdin and (path.is_dir() or not path.exists()):
        raise KnotError(
            f"{path} is a directory, not a file" if path.is_dir() else f"no file {path}"
        )
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
        if is_stdin or not file.seekable():
            pipe, file = file, stack.enter_context(TemporaryFile())
            copyfileobj(pipe, file)
        yield RowFile("standard input" if is_stdin else str(path), file, selector)


def read_rows(path: PathLike) -> Rows:
    """Yield (location, row) for the top-level rows of `path`, without mapping their fields."""
    with open_row_file(path, RowSelector()) as file:
        yield from file


def _read_parquet_rows(file_name: str, file: IO[bytes]) -> Rows:
    try:
        batches = parquet.ParquetFile(file).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{file_name}, row {number}", row
    except (ArrowException, OSError) as error:
        raise KnotError(f"{file_name}: not a Parquet file ({summarize_error(error)})") from None
