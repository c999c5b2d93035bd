"""Summarize the default grouping of QACC's snippets, and time it on larger inputs.

OMP_NUM_THREADS=1 python benchmarks/grouping.py ConflictQA_Dataset.json
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np

import pqeid
from pqeid.reproduce.report import Report, measure_best_times


def parse_passages(record):
    pairs = zip(record["contexts"], record["sources"], strict=True)
    return [pqeid.Passage(text, source=source) for text, source in pairs]


def build_default_family(passages, answers=()):
    return pqeid.link(passages, answers=answers).family()


def count_groupings(records):
    rows = []
    for record in records:
        passages = parse_passages(record)
        answers = [record[key] for key in ("firstAnswer", "secondAnswer")]
        family = build_default_family(passages, [a for a in answers if isinstance(a, str)])
        calls = pqeid.plan_audit(passages, family, max_order=2).calls
        rows.append((len(passages), len(family.reference), len(family.partitions), calls))
    passages, units, groupings, calls = np.transpose(rows)
    counts = {
        "questions": len(rows),
        "with passages merged": (units < passages).sum(),
        "with a grouping in doubt": (groupings > 1).sum(),
        "most groupings": groupings.max(),
        "prompts at order 2 with Shapley values, median": np.median(calls),
        "the same, most": calls.max(),
    }
    rows = {name: [count] for name, count in counts.items()}
    return Report("The default grouping", ["count"], rows, {}, [",.0f"])


def measure_speed(records):
    all_passages = [passage for record in records for passage in parse_passages(record)]
    jobs = {
        f"group {n} passages": partial(build_default_family, all_passages[:n])
        for n in (10, 100, 500)
    }
    for count, order in ((10, 2), (10, 3), (8, 8)):
        passages = all_passages[:count]
        plan = partial(pqeid.plan_audit, passages, build_default_family(passages), max_order=order)
        built_plan = plan()
        jobs[f"plan {built_plan.calls:,} prompts"] = plan
        jobs[f"audit {built_plan.calls:,} prompts"] = partial(
            pqeid.audit, built_plan, lambda prompts: [len(prompt) for prompt in prompts]
        )
    rows = {name: [1000 * seconds] for name, seconds in measure_best_times(jobs, 3).items()}
    return Report("Time without the model", ["ms"], rows, {}, [",.1f"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("qacc", type=Path)
    records = json.loads(parser.parse_args().qacc.read_bytes())
    print(count_groupings(records), measure_speed(records), sep="\n\n")


if __name__ == "__main__":
    main()
