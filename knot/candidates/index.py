"""Building, verifying and loading txtai indexes."""

import logging
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm
lazy from txtai import Embeddings

from knot.candidates.corpus import Corpus, CorpusSize
from knot.errors import KnotError, summarize_error
from knot.runtime.storage import hash_files, read_json, write_json

log = logging.getLogger(__name__)

_CHECKSUM_FILE = "checksums.json"
# Approximate index bytes for each byte of text. txtai stores the text twice, and a keyword index
# adds its postings.
_KEYWORD_SIZE_RATIO = 5
_DENSE_SIZE_RATIO = 2
_TYPICAL_PASSAGE_BYTES = 1200
# During a build the float32 vectors are on disk three times: spooled, memory-mapped and in Faiss.
_VECTOR_COPIES = 3
_DISK_SPACE_HINT = (
    "free some disk space, change cache_dir or set candidates.retrieval.max_documents"
)


def estimate_build_bytes(size: CorpusSize, dimensions: int | None) -> int:
    """Return the approximate peak disk usage of a build.

    Args:
        size: the size of the corpus.
        dimensions: the embedding size of a dense index, or None for a keyword index.
    """
    if dimensions is None:
        return _KEYWORD_SIZE_RATIO * size.text_bytes
    passage_count = max(size.document_count, size.text_bytes // _TYPICAL_PASSAGE_BYTES)
    return _DENSE_SIZE_RATIO * size.text_bytes + _VECTOR_COPIES * 4 * dimensions * passage_count


def _check_disk_space(directory: Path, required_bytes: int) -> None:
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        required, free = (tqdm.format_sizeof(n, "B") for n in (required_bytes, free_bytes))
        raise KnotError(
            f"the retrieval index needs about {required} in {directory}, which has {free} free; "
            + _DISK_SPACE_HINT
        )


def _compute_checksums(directory: Path) -> dict[str, str]:
    files = (path for path in directory.iterdir() if path.is_file() and path.name != _CHECKSUM_FILE)
    return {path.name: hash_files([path]) for path in files}


def _is_intact(directory: Path) -> bool:
    """Return whether an index exists and matches its checksums. Older indexes have none."""
    if not (directory / _CHECKSUM_FILE).exists():
        return any(directory.glob("config*"))
    try:
        return bool(
            read_json(directory / _CHECKSUM_FILE).items() <= _compute_checksums(directory).items()
        )
    except ValueError, AttributeError:
        return False


@contextmanager
def _redirect_temporary_files(directory: Path) -> Iterator[Path]:
    """Make `tempfile` use a new subdirectory of `directory`, which is deleted on exit."""
    previous_directory = tempfile.tempdir
    with tempfile.TemporaryDirectory(dir=directory) as scratch_directory:
        tempfile.tempdir = scratch_directory
        try:
            yield Path(scratch_directory)
        finally:
            tempfile.tempdir = previous_directory


def _write_index(directory: Path, corpus: Corpus, txtai_config: dict[str, Any]) -> None:
    with Embeddings(dict(txtai_config)) as index, _redirect_temporary_files(directory) as scratch:

        def iter_passages() -> Iterator[dict[str, str]]:
            # txtai has now created its SQLite databases, in the system's temporary directory.
            # Saving them while they are empty makes it write to `directory` from here on.
            index.save(str(directory))
            yield from corpus.iter_passages()
            # Writing to a memory map on a full disk raises SIGBUS instead of an exception.
            spooled_bytes = sum(path.stat().st_size for path in scratch.iterdir())
            _check_disk_space(directory.parent, (_VECTOR_COPIES - 1) * spooled_bytes)

        index.index(iter_passages())
        if not index.count():
            raise KnotError(f"{corpus.name} contains no text")
        index.save(str(directory))
    write_json(directory / _CHECKSUM_FILE, _compute_checksums(directory))


def _replace_index(
    directory: Path, corpus: Corpus, txtai_config: dict[str, Any], dimensions: int | None
) -> None:
    """Build the index in a staging directory and rename it. The caller holds the lock."""
    staging_directory = directory.with_suffix(".partial")
    if directory.exists():
        log.warning("The retrieval index %s is damaged and will be rebuilt.", directory)
        shutil.rmtree(directory)
    shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a killed process.
    _check_disk_space(directory.parent, estimate_build_bytes(corpus.size, dimensions))
    log.info("Indexing %s into %s.", corpus.name, directory)
    staging_directory.mkdir()
    try:
        _write_index(staging_directory, corpus, txtai_config)
        staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def build_index(
    directory: Path, corpus: Corpus, txtai_config: dict[str, Any], dimensions: int | None
) -> None:
    """Build an index, unless an intact one exists, in which case nothing is written.

    Args:
        directory: the location of the index. Temporary files are written next to it.
        corpus: the documents.
        txtai_config: the configuration of `txtai.Embeddings`.
        dimensions: the embedding size of a dense index, or None for a keyword index.
    """
    if _is_intact(directory):
        return
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not _is_intact(directory):  # Another process may have built it in the meantime.
                _replace_index(directory, corpus, txtai_config, dimensions)
    except (OSError, sqlite3.Error, RuntimeError) as error:  # Faiss raises RuntimeError.
        reason = summarize_error(error)
        if "disk" in reason.lower() or "No space left" in reason:
            reason += f"; {_DISK_SPACE_HINT}"
        action = "rebuild the damaged" if directory.exists() else "build the"
        raise KnotError(f"cannot {action} retrieval index {directory}: {reason}") from None


@contextmanager
def convert_read_errors(directory: Path) -> Iterator[None]:
    """Raise any error from reading the index in `directory` as a `KnotError` that names it."""
    try:
        yield
    except Exception as error:
        raise KnotError(
            f"cannot read index {directory}: {summarize_error(error)}; "
            "if it is damaged, delete it and build it again"
        ) from None


def load_index(directory: Path, gpu: int | bool) -> Any:
    """Return the `txtai.Embeddings` in `directory`; `gpu` is a CUDA device index or False."""
    with convert_read_errors(directory):
        index = Embeddings().load(str(directory), config={"gpu": gpu})
    if not index.config.get("content"):
        raise KnotError(f"index {directory} stores no text; build it with content=True")
    return index
