"""Measure the answer cache: its files after labelling through a server, and its lookups at scale.

python benchmarks/answer_cache.py [--questions 1000] [--stored-questions 100000]
"""

import argparse
import random
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from knot import ServerTeacher
from knot.records import create_record
from knot.runtime.storage import hash_values
from knot.teachers.cache import AnswerCache

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from fake_server import FakeServer

CALLS_PER_QUESTION = 14
LOOKUP_COUNT = 2000


def describe_directory(directory):
    """Return the number of files and directories in `directory`, and their size on disk."""
    paths = list(directory.rglob("*"))
    file_count = sum(path.is_file() for path in paths)
    megabytes = sum(path.stat().st_blocks for path in paths) * 512 / 1e6
    return f"{file_count:,} files, {len(paths) - file_count:,} directories, {megabytes:.1f} MB"


def measure_server_run(directory, question_count):
    """Send 14 removals of each question to a mock server, and then repeat them from the cache."""
    removals = [[unit for unit in range(4) if row >> unit & 1] for row in range(CALLS_PER_QUESTION)]
    units = ["Fog hid the town.", "Voss built it.", "It rained.", "Boats pass."]
    records = [create_record(f"Who built bridge {n}?", units) for n in range(question_count)]
    with FakeServer() as server:
        for job in ("first run", "second run"):
            teacher = ServerTeacher(base_url=server.url, cache=directory)
            start = time.perf_counter()
            teacher.complete([*teacher.build_requests(record, removals) for record in records])
            seconds = time.perf_counter() - start
            print(f"{question_count:,} questions, {job}: {teacher.calls:,} calls, {seconds:.1f} s")
    print(describe_directory(directory))


def measure_lookups(directory, question_count):
    """Store 14 answers for each question in one write, and look up random questions."""
    cache, start = AnswerCache(directory, {}), time.process_time()
    for number in range(question_count):
        prefix = hash_values(number)[:30]
        entries = {f"{prefix}{i:02}:raw": ["Mara Voss", False] for i in range(CALLS_PER_QUESTION)}
        cache.add(str(number), entries)
    milliseconds = (time.process_time() - start) / question_count * 1000
    print(f"{question_count:,} questions: {describe_directory(directory)}")
    print(f"write: {milliseconds:.2f} ms of CPU")
    questions = list(map(str, random.Random(0).choices(range(question_count), k=LOOKUP_COUNT)))

    def read_questions():
        reader = AnswerCache(directory, {})
        assert all(len(reader.read(question)) == CALLS_PER_QUESTION for question in questions)

    start = time.process_time()
    read_questions()
    milliseconds = (time.process_time() - start) / LOOKUP_COUNT * 1000
    tracemalloc.start()
    read_questions()
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    print(f"lookup: {milliseconds:.2f} ms of CPU; peak memory {megabytes:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--stored-questions", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measure_server_run(Path(directory, "server"), options.questions)
        measure_lookups(Path(directory, "lookups"), options.stored_questions)


if __name__ == "__main__":
    main()
