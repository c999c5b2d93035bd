"""Statements against a held-out teacher, a causal encoder beside AT2, and the learning curve.

BUNDLE is the output directory of build_bundled_estimator.py. Finished runs are not repeated.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from build_bundled_estimator import TOKEN_HEAD_OPTIONS
from bundled_estimator.corpus import SEED, Corpus
from bundled_estimator.labeling import LIKELIHOOD_PARTS, LikelihoodPart, load_likelihood_labels
from llmx import print_view, read_rows, select_split
from matplotlib.figure import Figure

from knot import Knot, TrainConfig, train_estimator
from knot.datasets.files import iter_records
from knot.datasets.splits import sample_records
from knot.evaluation.drop_baselines import create_word_baselines
from knot.evaluation.drop_comparison import compare_drop_methods
from knot.evaluation.drop_knot import estimate_with_knot
from knot.evaluation.drop_table import DropTable

# SmolLM2-135M labelled nothing that the bundled estimator learnt from.
HELD_OUT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_SIZES = {"expertqa": 16, "mtrag": 24, "mtrag_un": 24, "quotesum": 16}
TABLE_SIZES = {
    "expertqa": (0, 4, 10),
    "mtrag": (0, 4, 10),
    "mtrag_un": (0, 4, 0),
    "quotesum": (0, 4, 10),
    "salad": (0, 0, 10),
}
HELD_OUT_PARTS = [
    *(LikelihoodPart(name, "135M", (size, 0, 0)) for name, size in TRAINING_SIZES.items()),
    *(LikelihoodPart(name, "135M", sizes, subsets=32) for name, sizes in TABLE_SIZES.items()),
]
CURVE_SIZES = (8, 24, 80)
CURVE_SEEDS = (0, 1)


def create_tables(records):
    return [DropTable.from_labels(record, record.likelihoods) for record in records]


def create_method(model, calls=0):
    return partial(estimate_with_knot, model, calls)


def compute_lds(method, tables, view="statements"):
    comparison = compare_drop_methods(tables, {"method": method}, with_intervals=False)
    return comparison[view]["methods"]["method"]["lds"]


class Study:
    def __init__(self, data, bundle, split):
        self.corpus, self.bundle, self.split = Corpus(data, TrainConfig().cache), bundle, split
        self.held_out = self.load_parts(HELD_OUT_PARTS)

    def load_parts(self, parts):
        directory = self.bundle / "parts"
        return [*load_likelihood_labels(self.corpus, part, directory) for part in parts]

    def get_tables(self, split):
        return create_tables(record for record in self.held_out if record.split == split)

    def train_model(self, name, records, config):
        records = [record for record in records if record.split != "test"]
        output = self.bundle / "statements" / name
        train_estimator(records, output_dir=output, config=config)
        return Knot.load(output, cache=self.corpus.cache_dir)

    def print_comparison(self, title, methods):
        methods |= create_word_baselines()
        views = compare_drop_methods(self.get_tables(self.split), methods, with_intervals=True)
        print_view(f"{title}, {self.split}", views["statements"])


def measure_held_out_teacher(study):
    model = Knot.load()
    methods = {"Knot": create_method(model), "Knot, 8 calls": create_method(model, 8)}
    study.print_comparison("Statements under SmolLM2-135M", methods)


def measure_causal_encoder(study):
    from at2_baseline import AttentionFeatures, fit_at2

    features = AttentionFeatures(HELD_OUT_MODEL, study.bundle / "statements" / "at2")
    training_tables, dev_tables = study.get_tables("train"), study.get_tables("dev")
    at2_models = [
        fit_at2(features, training_tables, steps, rate, non_negative=non_negative)
        for steps, rate, non_negative in product((100, 1000), (1e-4, 1e-3), (False, True))
    ]

    def train_models(name, encoder):
        for batch_size in (32, 8):
            config = {"encoder": encoder, "model": {"batch_size": batch_size}}
            yield create_method(study.train_model(f"{name}-{batch_size}", study.held_out, config))

    candidates = {
        "Knot, causal encoder": train_models(
            "causal", {"model": HELD_OUT_MODEL, "pooling": "mean"}
        ),
        "Knot, default encoder": train_models("default", {}),
        "AT2": [partial(m, min_share=s) for m, s in product(at2_models, (0, 0.04, 0.15, 0.3))],
    }
    methods = {
        name: max(variants, key=lambda method: compute_lds(method, dev_tables))
        for name, variants in candidates.items()
    }
    study.print_comparison("SmolLM2-135M as teacher and encoder", methods)


def plot_curve(sizes, curves, baselines, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for panel, (title, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        panel.plot(sizes, np.mean(values, 1), marker="o", label="Knot")
        panel.fill_between(sizes, np.min(values, 1), np.max(values, 1), alpha=0.2)
        for (name, value), style in zip(baselines[title].items(), ("--", ":"), strict=True):
            panel.axhline(value, color="gray", linestyle=style, label=name)
        panel.set(title=title, xscale="log", xlabel="labelled responses", ylabel="LDS")
        panel.set_xticks(sizes, map(str, sizes))
        panel.minorticks_off()
    figure.axes[0].legend(loc="center right")
    figure.savefig(path, dpi=110)


def measure_learning_curve(study):
    """Train the token head alone on samples of the bundled labels. Smaller ones get more epochs."""
    labels = study.load_parts(LIKELIHOOD_PARTS)
    train, dev = ([r for r in labels if r.split == split] for split in ("train", "dev"))
    rows = select_split(read_rows(study.corpus.directory / "answers" / "llmx.jsonl"), "dev")
    targets = {
        "llmx, dev": (create_tables(record for _, record in iter_records(rows)), "responses"),
        "SmolLM2-135M statements, dev": (study.get_tables("dev"), "statements"),
    }
    sizes, curves = [*CURVE_SIZES, len(train)], {title: [] for title in targets}
    for size in sizes:
        methods = []
        for seed in CURVE_SEEDS:
            epochs = round(TOKEN_HEAD_OPTIONS["epochs"] * (len(train) / size) ** 0.5)
            options = TOKEN_HEAD_OPTIONS | {"epochs": epochs, "patience": epochs}
            records = sample_records(train, size, SEED + seed) + dev
            model = study.train_model(
                f"curve-{size}-{seed}", records, {"seed": seed, "model": options}
            )
            methods.append(create_method(model))
        for title, target in targets.items():
            curves[title].append([compute_lds(method, *target) for method in methods])
            print(f"{size} responses, {title}: LDS {np.mean(curves[title][-1]):.3f}", flush=True)
    baselines = {
        title: {name: compute_lds(m, *target) for name, m in create_word_baselines().items()}
        for title, target in targets.items()
    }
    plot_curve(sizes, curves, baselines, study.bundle / "statements" / "learning_curve.png")


if __name__ == "__main__":
    studies = {
        "held-out": measure_held_out_teacher,
        "causal": measure_causal_encoder,
        "curve": measure_learning_curve,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--split", choices=["dev", "test"], default="dev")
    parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    options = parser.parse_args()
    study = Study(options.data, options.bundle, options.split)
    for name in options.only:
        studies[name](study)
