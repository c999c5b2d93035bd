"""Measure how often statement audits report a marked source, and an unrelated passage.

Each answer gets one passage of another question. Usage:

    python benchmarks/audit_findings.py DATA/answers MODEL [--questions N]
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from knot import AuditResult, LocalTeacher, audit_record
from knot.audit.contrast import ANSWER_MARGIN

DATASETS = ("quotesum", "expertqa")
MAX_UNITS, MAX_CHARACTERS = 3, 2500


def sample_rows(path: Path, count: int) -> list[dict[str, Any]]:
    """Return `count` short answers to distinct questions, each with an unrelated last unit."""
    lines = path.read_text(encoding="utf-8").splitlines()
    rows = list({row["question"]: row for row in map(json.loads, lines)}.values())
    random.Random(0).shuffle(rows)
    return [
        row | {"units": [*row["units"], rows[index - 1]["units"][0]]}
        for index, row in enumerate(rows)
        if len(row["units"]) <= MAX_UNITS
        and sum(map(len, [row["response"], *row["units"]])) <= MAX_CHARACTERS
    ][:count]


def add_outcomes(outcomes: dict[str, list[bool]], row: dict[str, Any], result: AuditResult) -> None:
    """Append the outcome of each measure for each statement of `result`."""
    unit_by_passage = {p: i for i, unit in enumerate(result.units) for p in unit.passages}
    unrelated = unit_by_passage[len(row["units"]) - 1]
    for statement in result.statements:
        reported = {*dividend.units for dividend in statement.dividends if dividend.finding}
        dividend = statement.dividends[unrelated]
        outcomes["unrelated, beyond 0.1 nats"].append(abs(dividend.value) > ANSWER_MARGIN)
        outcomes["unrelated, has a sign"].append(dividend.sign is not None)
        outcomes["unrelated, in a finding"].append(unrelated in reported)
        marked = {
            unit_by_passage[passage]
            for label in row["statements"]
            if label["supported"] and label["start"] < statement.end
            if statement.start < label["end"]
            for passage in label["support"]
        }
        if marked:
            outcomes["a marked passage is in a finding"].append(bool(marked & reported))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("model")
    parser.add_argument("--questions", type=int, default=8, help="for each data set")
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    teacher = LocalTeacher(arguments.model, dtype="float32", cache=arguments.cache)
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for name in DATASETS:
        for row in sample_rows(arguments.directory / f"{name}.jsonl", arguments.questions):
            result = audit_record(row, teacher, config={"max_order": 2, "shapley_rounds": 0})
            if result.statements:
                add_outcomes(outcomes, row, result)
    for measure, values in outcomes.items():
        print(f"{measure}: {sum(values)} of {len(values)} statements ({mean(values):.0%})")


if __name__ == "__main__":
    main()
