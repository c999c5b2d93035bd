"""Measure how often `parse_option` reads the selected option from a response.

Usage: python benchmarks/option_parsing.py benchmarks/option_responses/dev.jsonl

Each line has `choices`, `response` and `expected`, the index of the selected option.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase

from knot.text.options import parse_option


def parse_first_letter(response: str, choices: Sequence[str]) -> int | None:
    """Return the index of the first standalone option letter in `response` (the baseline)."""
    match = re.search(rf"\b[{ascii_uppercase[: len(choices)]}]\b", response)
    return ascii_uppercase.index(match[0]) if match else None


def main() -> None:
    """Print the counts of correct, wrong and missing options for each parser."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="JSONL file of responses")
    lines = parser.parse_args().path.read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    for parse in (parse_first_letter, parse_option):
        results = [(parse(row["response"], row["choices"]), row["expected"]) for row in rows]
        correct_count = sum(index == expected for index, expected in results)
        missing_count = sum(index is None and expected is not None for index, expected in results)
        print(
            f"{parse.__name__}: {correct_count}/{len(rows)} correct, "
            f"{len(rows) - correct_count - missing_count} wrong, {missing_count} without an option"
        )


if __name__ == "__main__":
    main()
