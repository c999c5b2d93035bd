"""The segment store with many writes, damaged files, failed merges and concurrent processes."""

import errno
import os
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from knot.teachers import segments
from knot.teachers.segments import SegmentStore

DIRECTORY = Path("store")
# Prints each key once its write has returned.
WRITER = """
import sys
from pathlib import Path
from knot.teachers.segments import SegmentStore
store = SegmentStore(Path("store"))
for number in range(400):
    key = f"{sys.argv[1]}/{number}"
    store.append_value(key, key.encode())
    print(key, flush=True)
"""


def write_numbers(numbers):
    for number in numbers:
        SegmentStore(DIRECTORY).append_value(str(number), b"%0200d" % number)


def find_missing_numbers(count):
    store = SegmentStore(DIRECTORY)
    return [n for n in range(count) if store.read_values(str(n)) != [b"%0200d" % n]]


def count_files():
    return len(list(DIRECTORY.iterdir()))


def test_store_matches_dictionary_with_few_files_over_many_writers(monkeypatch):
    monkeypatch.setattr(segments, "_MIN_BLOCK_BYTES", 128)
    rng, expected, reader = random.Random(0), defaultdict(list), SegmentStore(DIRECTORY)
    for number in range(600):
        key = str(rng.choice([0, rng.randrange(150)]))
        expected[key].append(b"%d" % number + b"x" * rng.choice([0, 0, 40, 900]))
        SegmentStore(DIRECTORY).append_value(key, expected[key][-1])
        assert count_files() <= 7 * 3
        if number % 10 == 0:
            assert reader.read_values(key) == expected[key]
    assert all(reader.read_values(str(n)) == expected[str(n)] for n in range(200))


@pytest.mark.parametrize(
    ("corrupt", "lost_count"),
    [
        (lambda lines: [*lines[:-1], lines[-1][:50]], 1),
        (
            lambda lines: [b"f" * 8 + line[8:] if i % 2 else line for i, line in enumerate(lines)],
            32,
        ),
        (lambda lines: [*lines[:30], b"\0" * 9000 + b"\n", *lines[33:]], 3),
    ],
)
def test_damaged_segment_loses_only_its_damaged_lines(corrupt, lost_count):
    write_numbers(range(64))
    [path] = DIRECTORY.iterdir()
    path.write_bytes(b"".join(corrupt(path.read_bytes().splitlines(keepends=True))))
    assert len(missing := find_missing_numbers(64)) == lost_count
    path.rename(DIRECTORY / "0-damaged.segment")
    write_numbers(range(64, 71))
    assert count_files() == 1 and find_missing_numbers(71) == missing


def test_truncated_line_keeps_earlier_values_of_its_key():
    for number in range(8):
        SegmentStore(DIRECTORY).append_value("key", b"%d" % number)
    [path] = DIRECTORY.iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    assert SegmentStore(DIRECTORY).read_values("key") == [b"%d" % n for n in range(7)]


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace", "pathlib.Path.unlink"])
def test_failed_merge_loses_nothing_and_is_repeated(step, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_numbers(range(7))
    with monkeypatch.context() as patch:
        patch.setattr(SegmentStore, "_merge_full_levels", lambda _: None)
        write_numbers([7])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(step, raise_disk_full)
        SegmentStore(DIRECTORY)._merge_full_levels()
    assert not find_missing_numbers(8)
    write_numbers(range(8, 16))
    assert not find_missing_numbers(16) and not list(DIRECTORY.glob("0-*"))


def test_read_follows_lines_that_are_merged_after_its_listing(monkeypatch):
    write_numbers(range(7))
    reader = SegmentStore(DIRECTORY)
    listings = [reader._list_names()]
    write_numbers([7])
    listings.append(reader._list_names())
    monkeypatch.setattr(reader, "_list_names", lambda: listings.pop(0))
    assert reader.read_values("3") == [b"%0200d" % 3]


def test_merge_removes_only_expired_drafts():
    write_numbers(range(7))
    for name in ("expired", "active"):
        (DIRECTORY / f".{name}.draft").touch()
    os.utime(DIRECTORY / ".expired.draft", (0, 0))
    write_numbers([7])
    assert [path.name for path in DIRECTORY.glob(".*")] == [".active.draft"]


@pytest.mark.slow
def test_concurrent_and_killed_writers_lose_no_finished_write():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, name], stdout=subprocess.PIPE, text=True, env=environment
        )
        for name in "abcd"
    ]
    reader, keys = SegmentStore(DIRECTORY), []
    for index, writer in enumerate(writers):
        with writer:
            for number, line in enumerate(writer.stdout):
                if line.endswith("\n"):
                    keys.append(key := line.strip())
                    assert reader.read_values(key) == [key.encode()]
                if index < 2 and number == 70:
                    writer.kill()
    assert len(keys) > 940 and count_files() < 100
    assert all(reader.read_values(key) == [key.encode()] for key in keys)
