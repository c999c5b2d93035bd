"""Compare Knot with the baselines on the full likelihood tables of `llmx`.

python benchmarks/llmx.py path/to/llmx.jsonl --split dev
"""

import argparse
import json
from pathlib import Path

from knot import evaluate_estimator
from knot.reporting.tables import build_view_table
from knot.runtime.storage import hash_values

BENCHMARK_SUBSETS = ("NQ", "BIOASK")
DEFAULT_PATH = Path(__file__).resolve().parents[2] / "shared" / "data" / "answers" / "llmx.jsonl"


def read_rows(path):
    """Return the JSON object on each line of the file `path`."""
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def select_split(rows, split):
    """Return the NQ and BioASQ `rows` of `split`, which is `dev`, `test` or `all`.

    The distinct questions of each subset are sorted by their hash and alternate between dev and
    test, so all answers to one question are in the same split.
    """
    selected = []
    for subset in BENCHMARK_SUBSETS:
        subset_rows = [row for row in rows if row["subset"] == subset]
        questions = sorted(
            {row["question"] for row in subset_rows}, key=lambda q: hash_values(0, q)
        )
        by_split = {"dev": questions[::2], "test": questions[1::2], "all": questions}
        selected += [row for row in subset_rows if row["question"] in by_split[split]]
    return selected


def evaluate_rows(model, rows, calls):
    """Return the comparison on the tables in `rows`, with each of the budgets `calls` for Knot."""
    return evaluate_estimator(model, rows, config={"table_calls": calls}).metrics["likelihoods"]


def print_view(title, view):
    """Print the table of `view`, and the 95% intervals of its first method."""
    print(build_view_table(title, view), end="\n\n")
    for name, intervals in list(view.get("intervals", {}).items())[:1]:
        texts = [f"{key} {i[0]:.3f} to {i[1]:.3f}" for key, i in intervals.items() if i and any(i)]
        print(f"95% intervals for {name}: {', '.join(texts)}", end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default=DEFAULT_PATH)
    parser.add_argument("--split", choices=["dev", "test", "all"], default="dev")
    parser.add_argument("--model", default="bundled", help="a run directory, model or checkpoint")
    parser.add_argument("--calls", type=int, nargs="*", default=[4, 8, 16, 32])
    arguments = parser.parse_args()
    model, rows = arguments.model, read_rows(arguments.path)
    comparison = evaluate_rows(model, select_split(rows, arguments.split), arguments.calls)
    print_view(f"NQ and BioASQ, {arguments.split}", comparison["responses"])
    synthetic_rows = [row for row in rows if row["subset"] not in BENCHMARK_SUBSETS]
    for name, views in evaluate_rows(model, synthetic_rows, arguments.calls)["groups"].items():
        print_view(f"Pair dividends, {name}", views["pairs"])


if __name__ == "__main__":
    main()
