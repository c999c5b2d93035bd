"""The error rate of answer matching on model-labelled pairs of answers.

python benchmarks/answer_matching.py [PAIRS.jsonl...] [--show-errors]

Each line of a file has `question`, `response`, `answer`, `style`, the expected `changed`, and
optionally `choices` and `units`. The default is every file in answer_matching_pairs/. Tune on the
dev files, never on a test file.
"""

import argparse
import json
import time
from pathlib import Path

from tabulate import tabulate

from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.records import Record
from knot.text.tokenization import normalize_text

PAIR_FILES = sorted(Path(__file__).with_name("answer_matching_pairs").glob("*.jsonl"))
STYLES = ("short", "long")


def predict_with_matcher(matcher, pair):
    fields = {name: pair.get(name) for name in ("question", "choices", "units")}
    return matcher.changed(Record(**fields), pair["response"], [pair["answer"]])[0]


def predict_with_entailment(model, pair):
    """Return True unless the raw answer, after the question, entails the raw response."""
    premise = f"{pair['question']} {pair['answer']}"
    [probabilities] = model.predict(pair["question"], [(premise, pair["response"])])
    return probabilities.entailment < 0.5


def predict_with_exact_match(pair):
    return normalize_text(pair["response"]) != normalize_text(pair["answer"])


def create_methods():
    """Return, by method name, a function that predicts `changed` for a pair."""
    matcher, rules = AnswerMatcher(), AnswerMatcher(entailment=None)
    return {
        "default": lambda pair: predict_with_matcher(matcher, pair),
        "rules only": lambda pair: predict_with_matcher(rules, pair),
        "entailment model only": lambda pair: predict_with_entailment(matcher.entailment, pair),
        "normalized exact match": predict_with_exact_match,
    }


def format_error_rate(errors, pairs, styles):
    error_count, count = (sum(pair["style"] in styles for pair in rows) for rows in (errors, pairs))
    return f"{error_count}/{count} ({error_count / max(1, count):.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, default=PAIR_FILES)
    parser.add_argument("--show-errors", action="store_true", help="of the default matcher")
    arguments = parser.parse_args()
    methods = create_methods()
    for path in arguments.paths:
        pairs = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        rows = []
        for name, predict in methods.items():
            start = time.process_time()
            errors = [pair for pair in pairs if predict(pair) != pair["changed"]]
            groups = (STYLES, STYLES[:1], STYLES[1:])
            rates = [format_error_rate(errors, pairs, styles) for styles in groups]
            rows.append([name, *rates, round(time.process_time() - start, 1)])
            if arguments.show_errors and name == "default":
                print(*(json.dumps(pair, ensure_ascii=False) for pair in errors), sep="\n")
        print(tabulate(rows, [path.name, "wrong", *STYLES, "CPU seconds"], "github"))


if __name__ == "__main__":
    main()
