"""Arguments, workloads and result tables shared by the teacher benchmarks."""

import argparse
import json
import random
import time
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knot.cli.console import configure_logging, disable_loading_bars
from knot.datasets.files import read_records
from knot.datasets.splits import sample_records
from knot.labeling.collection import create_sampling_planner
from knot.records import Record

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Measurement(NamedTuple):
    seconds: float
    result: Any


def create_parser(description):
    """Configure logging, and return a parser with the common arguments."""
    configure_logging()
    disable_loading_bars()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("records", help="a file of test records with a reference and 10-12 units")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=4)
    return parser


def load_records(options):
    """Sample `options.questions` test records that have a reference and 10 to 12 units."""
    records = [
        record
        for _, record in read_records(options.records)
        if record.split == "test" and 10 <= len(record.texts) <= 12 and record.references
    ]
    return sample_records(records, options.questions, 0)


def build_passage_records(path, record_count, unit_count, word_range):
    """Return records of sampled passages, each with a question about its first passage's title.

    Args:
        path: JSON Lines with `title` and `text`.
        record_count: the number of records.
        unit_count: the passages in each record.
        word_range: the minimum and maximum number of words in a passage.
    """
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").strip().split("\n"))
    rows = [row for row in rows if word_range[0] <= len(row["text"].split()) <= word_range[1]]
    return [
        Record(
            question=f"Which article begins with: {' '.join(group[0]['text'].split()[:5])}?",
            units=[row["text"] for row in group],
            answer=group[0]["title"],
        )
        for group in batched(
            random.Random(0).sample(rows, record_count * unit_count), unit_count, strict=True
        )
    ]


def create_all_removals(unit_count):
    """Return the [2 ** unit_count, unit_count] mask of all removals."""
    return (np.arange(2**unit_count)[:, None] >> np.arange(unit_count) & 1).astype(bool)


def build_requests(teacher, records, subset_count=12):
    """Return each record's full-context request, and one for each sampled removal."""
    sample_subsets = create_sampling_planner(subset_count, 0)
    return [
        request
        for record in records
        for request in teacher.build_requests(record, [[], *sample_subsets(record)])
    ]


def generate_answers(teacher, requests):
    return [reply.text for reply in teacher.complete(requests)]


def measure_time(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return Measurement(time.perf_counter() - start, result)


def describe_agreement(actual, expected):
    """Count the identical answers, or give the largest difference between scores."""
    if isinstance(actual[0], str):
        match_count = sum(a == b for a, b in zip(actual, expected, strict=True))
        return f"{match_count} of {len(actual)} identical"
    return f"within {np.abs(np.subtract(actual, expected)).max():.0e}"


def print_table_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title, baseline_name):
    columns = f"| job | {baseline_name} | Knot | ratio | agreement |"
    print(f"{title}\n\n{columns}\n|---|---|---|---|---|")


def print_comparison(job, measurement, baselines):
    """Print a row that compares Knot's `measurement` with the fastest of `baselines`.

    Args:
        job: the description of the workload.
        measurement: Knot's `Measurement`.
        baselines: a `Measurement` for each setting of the baseline, keyed by its description.
    """
    setting, baseline = min(baselines.items(), key=lambda item: item[1].seconds)
    cells = [
        job,
        f"{baseline.seconds:.1f} s ({setting})",
        f"{measurement.seconds:.1f} s",
        f"{baseline.seconds / measurement.seconds:.1f}x",
        describe_agreement(measurement.result, baseline.result),
    ]
    print_table_row(*cells)
