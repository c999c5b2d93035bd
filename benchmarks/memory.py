"""Measure the peak memory of `knot label` for COUNT questions, and for ten times as many.

python benchmarks/memory.py RECORDS COUNT [overrides]

The records are repeated as needed. For counts too large for a real model, use the teacher function
`benchmarks/memory.py:first_words`.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from knot.datasets.files import read_records, write_records


def first_words(question, passages):
    """Answer with the first two words of the passages."""
    return " ".join(re.findall(r"\w+", " ".join(passages))[:2]) or "unknown"


def measure_peak_memory(records, question_count, overrides):
    """Label `question_count` distinct questions, and return the peak resident memory in MiB."""
    with tempfile.TemporaryDirectory() as directory:
        distinct_records = (
            record.replace(question=f"{i}. {record.question}", subsets=None)
            for i, record in enumerate(islice(cycle(records), question_count))
        )
        write_records(path := Path(directory, "records.jsonl"), distinct_records)
        paths = [f"data.path={path}", f"cache_dir={directory}/cache", f"output_dir={directory}/out"]
        start = time.perf_counter()
        process = subprocess.Popen(["knot", "label", *paths, *overrides], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"knot label failed with exit code {os.waitstatus_to_exitcode(status)}")
        peak_mib, seconds = usage.ru_maxrss / 1024, time.perf_counter() - start
        print(f"{question_count:,} questions: {peak_mib:,.0f} MiB, {seconds:.0f} s")
        return peak_mib


def main():
    path, count, *overrides = sys.argv[1:]
    records = [record for _, record in read_records(path) if 10 <= len(record.texts) <= 12]
    small_peak = measure_peak_memory(records, int(count), overrides)
    large_peak = measure_peak_memory(records, 10 * int(count), overrides)
    print(f"ratio {large_peak / small_peak:.2f}")


if __name__ == "__main__":
    main()
