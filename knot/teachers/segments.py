"""A key-value store that processes share without locks: a log-structured merge tree.

A segment is an immutable file of sorted lines, `KEY TIME VALUE CHECKSUM`. Each write creates a
segment of level 0, and the writer that completes a level merges it into one segment of the next.
A merge deletes its inputs only after its output is on disk, so a crash or a concurrent merge can
duplicate lines but not lose them. The next merge removes the duplicates.
"""

import errno
import heapq
import os
import time
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count, groupby
from pathlib import Path
from typing import BinaryIO

import xxhash

from knot.runtime.storage import write_atomically, write_bytes

_SUFFIX = ".segment"
_KEY_LENGTH = 16
_SEGMENTS_PER_LEVEL, _MAX_MERGE_INPUTS = 8, 64
_MIN_BLOCK_BYTES, _MAX_BLOCKS = 8192, 4096
_DRAFT_EXPIRY_SECONDS = 3600
# NFS reports ESTALE for a file that another machine deleted.
_DELETED_ERRORS = (errno.ENOENT, errno.ESTALE)


def _hash_key(key: str) -> bytes:
    return xxhash.xxh3_64_hexdigest(key.encode(errors="surrogatepass")).encode()


def _format_checksum(content: bytes) -> bytes:
    return b" %016x\n" % xxhash.xxh3_64_intdigest(content)


_HEADER_LENGTH, _CHECKSUM_LENGTH = _KEY_LENGTH + 18, len(_format_checksum(b""))


def _is_intact(line: bytes) -> bool:
    return line.endswith(_format_checksum(line[:-_CHECKSUM_LENGTH]))


class _Segment:
    """Finds lines by binary search over blocks, and memoizes the first key of each block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        size = path.stat().st_size
        self._block_bytes = max(_MIN_BLOCK_BYTES, size // _MAX_BLOCKS)
        self._offsets = range(self._block_bytes, size, self._block_bytes)
        self._first_keys: dict[int, bytes] = {}
        self._content = None if self._offsets else path.read_bytes()

    def _read_blocks(self, file: BinaryIO, key: bytes) -> bytes:
        def get_first_key(offset: int) -> bytes:
            if offset not in self._first_keys:
                file.seek(offset)
                file.readline()
                line = next(filter(_is_intact, file), b"\xff")
                self._first_keys[offset] = line[:_KEY_LENGTH]
            return self._first_keys[offset]

        first = bisect_left(self._offsets, key, key=get_first_key)
        last = bisect_right(self._offsets, key, key=get_first_key)
        file.seek(first * self._block_bytes)
        return file.read((last - first + 1) * self._block_bytes) + file.readline()

    def find_lines(self, key: bytes) -> list[bytes]:
        """Return the intact lines of the hashed `key`."""
        if (content := self._content) is None:
            with self._path.open("rb", buffering=_MIN_BLOCK_BYTES) as file:
                content = self._read_blocks(file, key)
        if (start := content.find(key)) < 0:
            return []
        end = content.find(b"\n", content.rfind(key)) + 1 or len(content)
        lines = content[start:end].splitlines(keepends=True)
        return [line for line in lines if line.startswith(key) and _is_intact(line)]


class SegmentStore:
    """Maps each key to all values that were appended to it.

    Args:
        directory: holds the segments; the first write creates it.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._segments: dict[str, _Segment] = {}

    def read_values(self, key: str) -> list[bytes]:
        """Return the intact values of `key`, from the oldest to the latest."""
        lines = sorted(set(self._find_lines(_hash_key(key))))
        return [line[_HEADER_LENGTH:-_CHECKSUM_LENGTH] for line in lines]

    def append_value(self, key: str, value: bytes) -> None:
        """Store `value`, which must contain no line break, under `key`."""
        content = b"%s %016x %s" % (_hash_key(key), time.time_ns(), value)
        write_bytes(self._create_path(0), content + _format_checksum(content))
        with suppress(OSError):  # A failed merge keeps its inputs, and a later write repeats it.
            self._merge_full_levels()

    def _create_path(self, level: int) -> Path:
        return self._directory / f"{level}-{uuid.uuid4().hex}{_SUFFIX}"

    def _list_names(self, prefix: str = "", suffix: str = _SUFFIX) -> list[str]:
        try:
            names = os.listdir(self._directory)  # noqa: PTH208  (a Path for each name is slow)
        except OSError:
            return []
        return [name for name in names if name.startswith(prefix) and name.endswith(suffix)]

    def _find_lines(self, key: bytes) -> Iterator[bytes]:
        visited: set[str] = set()
        is_listing_stale = True
        while is_listing_stale:
            names, known, is_listing_stale = set(self._list_names()), self._segments, False
            self._segments = segments = {name: known[name] for name in names if name in known}
            for name in names - visited:
                try:
                    if name not in segments:
                        segments[name] = _Segment(self._directory / name)
                    yield from segments[name].find_lines(key)
                except OSError as error:  # A merge moves lines to a segment that is not listed yet.
                    is_listing_stale |= error.errno in _DELETED_ERRORS
            visited |= names

    def _merge_full_levels(self) -> None:
        for level in count():
            names = self._list_names(f"{level}-")
            # Writers that arrive during a merge see a remainder, and so do not repeat it.
            if not names or len(names) % _SEGMENTS_PER_LEVEL:
                break
            self._merge_segments(names[:_MAX_MERGE_INPUTS], level + 1)
            self._remove_expired_drafts()

    def _merge_segments(self, names: list[str], level: int) -> None:
        files: dict[Path, BinaryIO] = {}
        with ExitStack() as stack:
            for path in (self._directory / name for name in names):
                with suppress(PermissionError):  # Another user's segment is left as it is.
                    files[path] = stack.enter_context(path.open("rb"))
            lines = heapq.merge(*(filter(_is_intact, file) for file in files.values()))
            with write_atomically(self._create_path(level)) as draft, draft.open("wb") as output:
                output.writelines(line for line, _ in groupby(lines))
                output.flush()
                os.fsync(output.fileno())
        for path in files:
            path.unlink(missing_ok=True)

    def _remove_expired_drafts(self) -> None:
        """Delete the temporary files of processes that were killed while writing."""
        for path in (self._directory / name for name in self._list_names(".", ".draft")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _DRAFT_EXPIRY_SECONDS:
                    path.unlink()
