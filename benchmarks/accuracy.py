"""The estimator's error against the baselines, its ablations, and how it adapts to a new teacher.

BUNDLE keeps the labels and the runs. Finished ones are not repeated.
"""

import argparse
from pathlib import Path

import numpy as np
from bundled_estimator.corpus import STUDY_PARTS, Corpus
from bundled_estimator.labeling import load_answer_change_labels

from knot import TrainConfig, compose_config, label_records, train_estimator
from knot.runtime.storage import hash_values

SEEDS = (0, 1, 2)
BOOSTING = "baselines=[Lex-HGB,All-HGB]"
ABLATIONS = {
    "the default": [],
    "with links and rivals": [
        "model.signals=[response,relevance,reader,links]",
        "model.rivals=true",
    ],
    "no relevance": ["model.signals=[response,reader]"],
}


class Study:
    def __init__(self, data, bundle):
        self.bundle, self.directory = bundle, bundle / "accuracy"
        self.corpus = Corpus(data, TrainConfig().cache)
        self.given = list(label_records(self.corpus.ready))

    def load_parts(self, *names):
        return [*load_answer_change_labels(self.corpus, n, self.bundle / "parts") for n in names]

    def train_model(self, records, *overrides):
        key = hash_values([record.to_json() for record in records])[:8]
        output = self.directory / hash_values(key, overrides)[:8]
        records = [record.replace(teacher=None) for record in records]
        return train_estimator(
            records, output_dir=output, config=compose_config(*overrides)
        ).metrics

    def train_seeds(self, records, *overrides):
        return [
            self.train_model(records, f"seed={seed}", "data.seed=0", *overrides) for seed in SEEDS
        ]


def average_metric(runs, method, key="mse"):
    return np.average([r["methods"][method][key] for r in runs], weights=[r["rows"] for r in runs])


def print_table(title, runs, more=()):
    print(f"\n{title}: {runs[0]['questions']} test questions, {runs[0]['rows']} rows\n")
    print("| | MSE | MAE | Spearman | ECE |\n|---|---|---|---|---|")
    for name, method_runs, method in [
        *((method, runs, method) for method in runs[0]["methods"]),
        *more,
    ]:
        deviation = np.std([run["methods"][method]["mse"] for run in method_runs], ddof=1)
        mse, *rest = (
            f"{average_metric(method_runs, method, k):.3f}"
            for k in ("mse", "mae", "spearman", "ece")
        )
        print(f"| {name} | {mse} ± {deviation:.3f} | {' | '.join(rest)} |", flush=True)


def measure_ready_labels(study):
    print_table("Ready labels", study.train_seeds(study.given, BOOSTING))


def measure_paper_model(study):
    print_table("`model=paper`", study.train_seeds(study.given, "model=paper", "baselines=[]"))


def measure_unseen_benchmark(study):
    selected = [
        record for record in study.given if (record.dataset == "qacc") == (record.split == "test")
    ]
    print_table("QACC, left out of training", study.train_seeds(selected, BOOSTING))


def measure_causal_teacher(study):
    records = study.load_parts(*(name for name in STUDY_PARTS if name.startswith("causal")))
    print_table("SmolLM2-360M", study.train_seeds(records, BOOSTING))
    others = [record for record in study.given if record.split == "train"]
    print_table(
        "The same, with flan-t5-small's labels added", study.train_seeds(records + others, BOOSTING)
    )


def measure_ablations(study):
    """Dev alone is too small to tell these apart, so each third of train and dev takes a turn."""
    pool = [record for record in study.given if record.split != "test"]
    folds = [
        [r.replace(split="test" if i % 3 == fold else "train") for i, r in enumerate(pool)]
        for fold in range(3)
    ]
    print("\n| variant | MSE | with no response |\n|---|---|---|")
    for name, overrides in ABLATIONS.items():
        runs = [study.train_model(fold, "baselines=[]", *overrides) for fold in folds]
        errors = (average_metric(runs, method) for method in ("Knot", "Knot, no response"))
        print(f"| {name} | {' | '.join(f'{error:.4f}' for error in errors)} |", flush=True)


def measure_adaptation(study):
    records = study.load_parts("unseen-causal")
    print("\n| questions | bundled | `model=adapt` | from scratch | Lex-HGB |\n" + "|---" * 5 + "|")
    for size in (8, 16, 32, 64):
        sized = f"data.size.train={size}"
        adapted = study.train_seeds(records, sized, "model=adapt", "baselines=[]")
        from_scratch = study.train_seeds(records, sized, "baselines=[Lex-HGB]")
        errors = [average_metric(adapted, method) for method in ("Knot, unadapted", "Knot")]
        errors += [average_metric(from_scratch, method) for method in ("Knot", "Lex-HGB")]
        print(f"| {size} | {' | '.join(f'{error:.3f}' for error in errors)} |", flush=True)


if __name__ == "__main__":
    studies = {
        "ready": measure_ready_labels,
        "paper": measure_paper_model,
        "unseen": measure_unseen_benchmark,
        "causal": measure_causal_teacher,
        "ablations": measure_ablations,
        "adaptation": measure_adaptation,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    options = parser.parse_args()
    study = Study(options.data, options.bundle)
    for name in options.only:
        studies[name](study)
