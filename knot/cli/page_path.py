"""Validate the argument of `--html` before any work is done."""

from pathlib import Path
from tempfile import TemporaryFile

from knot.errors import KnotError

_DOCTYPE = b"<!doctype html"


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(len(_DOCTYPE)).lower()
    return path.suffix.lower() in (".html", ".htm") or prefix in (b"", _DOCTYPE)


def check_page_path(argument: str, input_file: str) -> Path:
    """Return the absolute path of the page, or raise `KnotError` if it must not be written.

    Args:
        argument: the value of `--html`.
        input_file: the file of records, or `-` for standard input.
    """
    path = Path(argument).expanduser().resolve()
    input_path = Path("/dev/stdin" if input_file == "-" else input_file).expanduser()
    if argument == "-" or argument.endswith("/") or (path.exists() and not path.is_file()):
        raise KnotError(f"--html needs the path of a regular file; got {argument!r}")
    if path.exists() and input_path.exists() and path.samefile(input_path):
        raise KnotError(f"--html {argument} would overwrite the input file")
    if path.exists() and not _is_replaceable(path):
        raise KnotError(f"--html {argument} would overwrite a file that is not HTML")
    try:
        TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    except OSError as error:
        raise KnotError(f"--html {argument} cannot be written: {error.strerror}") from None
    return path
