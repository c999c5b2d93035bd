"""Model results on disk."""

import errno
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from knot.runtime.storage import hash_values
from knot.teachers.segments import SegmentStore

log = logging.getLogger(__name__)

CACHE_FORMAT = 2


@cache
def _warn_read_only(cache_dir: Path) -> None:
    log.warning("The cache in %s is read-only, so new results are not stored.", cache_dir)


@contextmanager
def try_cache_write(cache_dir: Path, *, warn: bool = True) -> Iterator[None]:
    """Ignore the error of a write to a read-only `cache_dir`; `warn` logs it once per process."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        if warn:
            _warn_read_only(cache_dir)


def _get_checksum(path: Path) -> str:
    """Return the checksum in a name `TIME-CHECKSUM.json`, or "" for a name `UUID.json`."""
    return path.stem.partition("-")[2]


def _read_v1_file(path: Path) -> dict[str, Any]:
    """Return the entries of a version 1 file, or none if it is damaged."""
    try:
        content = path.read_bytes()
        entries = json.loads(content)
    except OSError, ValueError, RecursionError:
        return {}
    is_intact = _get_checksum(path) in ("", xxhash.xxh3_64_hexdigest(content))
    return entries if is_intact and isinstance(entries, dict) else {}


def _read_v1_entries(root: Path, question: str) -> dict[str, Any]:
    """Version 1 has a directory for each question, and a file for each batch of results."""
    key = hash_values(question)
    paths = (root / key[:2] / key).glob("*.json")
    ordered = sorted(paths, key=lambda path: (bool(_get_checksum(path)), path.name))
    return {**_read_v1_file(path) for path in ordered}


class AnswerCache:
    """The results of one model, grouped by question. Processes and machines share it without locks.

    Args:
        cache_dir: root of the cache.
        identity: everything besides the entry's key that can change a result.
    """

    def __init__(self, cache_dir: Path, identity: Mapping[str, Any]) -> None:
        self._cache_dir = cache_dir
        root, name = cache_dir / "answers", hash_values(identity)
        self._store = SegmentStore(root / f"v{CACHE_FORMAT}" / name)
        self._v1_root = root / "v1" / name

    def read(self, question: str) -> dict[str, Any]:
        """Return the entries stored for `question`; the latest value of a key wins.

        Damaged entries are ignored. Files of Knot's first release have no checksum, so the caller
        validates the type of each value.
        """
        entries = {**json.loads(value) for value in self._store.read_values(question)}
        return _read_v1_entries(self._v1_root, question) | entries

    def add(self, question: str, results: Mapping[str, Any]) -> None:
        """Store `results`, a mapping from keys to JSON values, for `question`."""
        with try_cache_write(self._cache_dir):
            self._store.append_value(question, json.dumps(results, separators=(",", ":")).encode())
