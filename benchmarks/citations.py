"""Citations, marker checks and pruning, against the passages that people marked.

python benchmarks/citations.py DATA [--fit] [--split train]

Thresholds were chosen on the train questions of `get_question_split`; the others are held out.
--fit prints the constants of knot/attribution/pruning.py.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from bundled_estimator.answers import get_question_split, read_answers
from scipy.optimize import minimize
from tabulate import tabulate

from knot import Knot, TrainConfig
from knot.attribution.pruning import LossModel
from knot.attribution.support_predictor import SUPPORT_ENTAILMENT_MODEL
from knot.labeling.answer_matching.entailment import EntailmentModel
from knot.records import build_removal_mask
from knot.runtime.storage import create_rng
from knot.text.bm25 import compute_bm25
from knot.text.citations import remove_citations
from knot.text.tokenization import tokenize_words

PADDED_UNITS = 15
RISKS = (0.05, 0.15, 0.3)


def load_rows(data, name, split):
    is_train = split == "train"
    rows = read_answers(data, name)
    return [row for row in rows if (get_question_split(row["question"]) == "train") == is_train]


def get_marked_statements(row):
    return [statement for statement in row["statements"] if statement["support"]]


def get_text(row, statement):
    return remove_citations(row["response"][statement["start"] : statement["end"]])


def attribute_marked(model, row):
    spans = [(statement["start"], statement["end"]) for statement in get_marked_statements(row)]
    return model.attribute_response(row["question"], row["units"], row["response"], spans)


def score_overlap(text, units):
    words = set(tokenize_words(text))
    return np.array([len(words.intersection(tokenize_words(unit))) for unit in units])


def score_entailment(entailment, row, text):
    pairs = [(unit, text) for unit in row["units"]]
    return np.array([each.entailment for each in entailment.predict(row["question"], pairs)])


def measure_citations(model, entailment, rows):
    """Return the error of each method's best unit, and the precision and recall of citations."""
    errors, counts = defaultdict(list), np.zeros(3)
    for row in filter(get_marked_statements, rows):
        statements = attribute_marked(model, row).statements
        for label, statement in zip(get_marked_statements(row), statements, strict=True):
            text = get_text(row, label)
            methods = {
                "Knot": statement.scores,
                "word overlap": score_overlap(text, row["units"]),
                "BM25": np.array(compute_bm25(text, row["units"])),
                "entailment alone": score_entailment(entailment, row, text),
            }
            for name, scores in methods.items():
                best_units = np.flatnonzero(scores == scores.max())
                errors[name].append(1 - np.isin(best_units, label["support"]).mean())
            cited = {citation.unit_index for citation in statement.citations}
            counts += len(cited.intersection(label["support"])), len(cited), len(label["support"])
    figures = {name: np.mean(values) for name, values in errors.items()}
    precision, recall = counts[0] / counts[1:]
    return {"sentences": len(errors["Knot"]), **figures, "precision": precision, "recall": recall}


def measure_markers(model, rows):
    """Append a marker of each unit to each marked sentence, and count those that are flagged."""
    flags = {True: [], False: []}
    for row in rows:
        for label in get_marked_statements(row):
            marker = "".join(f"[{index + 1}]" for index in range(len(row["units"])))
            response = f"{get_text(row, label).rstrip('. ')} {marker}."
            result = model.attribute_response(row["question"], row["units"], response)
            for each in result.statements[-1].markers:
                flags[each.unit_index in label["support"]].append(each.is_wrong)
    return {"marked unit flagged": np.mean(flags[True]), "other flagged": np.mean(flags[False])}


def pad_rows(rows):
    """Add units of other questions as distractors, and shuffle all units."""
    for row in rows:
        rng, units = create_rng("padding", row["question"]), row["units"]
        others = [*other["units"] for other in rows if other["question"] != row["question"]]
        pool = [unit for unit in dict.fromkeys(others) if unit not in units]
        units = units + rng.sample(pool, max(0, PADDED_UNITS - len(units)))
        order = rng.sample(range(len(units)), len(units))
        statements = [
            statement | {"support": [order.index(index) for index in statement["support"]]}
            for statement in row["statements"]
        ]
        is_distractor = np.array(order) >= len(row["units"])
        shuffled = [units[index] for index in order]
        yield row | {"units": shuffled, "statements": statements, "is_distractor": is_distractor}


def summarize_pruning(rows, kept_sets):
    dropped, covered, intact = [], [], []
    for row, kept in zip(rows, kept_sets, strict=True):
        dropped += [index not in kept for index in np.flatnonzero(row["is_distractor"])]
        labels = [label for label in get_marked_statements(row) if label["supported"]]
        has_source = [not set(kept).isdisjoint(label["support"]) for label in labels]
        covered += has_source
        intact.append(all(has_source))
    return {
        "distractors dropped": np.mean(dropped),
        "sentences with a source": np.mean(covered),
        "units kept": np.mean(list(map(len, kept_sets))),
        "measured risk": 1 - np.mean(intact),
    }


def measure_pruning(model, entailment, rows):
    """A baseline keeps the best unit of each sentence."""
    results = list(model.attribute_responses(rows))
    for risk in RISKS:
        explanations = [result.explain(risk) for result in results]
        summary = summarize_pruning(rows, [each.sufficient for each in explanations])
        predicted = np.mean([each.risk for each in explanations])
        yield {"method": f"Knot, risk={risk}", **summary, "predicted risk": predicted}
    baselines = {
        "word overlap": lambda row, text: score_overlap(text, row["units"]),
        "entailment alone": lambda row, text: score_entailment(entailment, row, text),
    }
    for name, score in baselines.items():
        kept_sets = [
            {score(row, get_text(row, each)).argmax() for each in row["statements"]} for row in rows
        ]
        yield {"method": name, **summarize_pruning(rows, kept_sets)}


def fit_loss_model(model, rows):
    """Fit to the removals that keep each answer's best 1 to 8 units, and those that are cited."""
    samples = []
    for row in filter(get_marked_statements, rows):
        result, unit_count = attribute_marked(model, row), len(row["units"])
        cited = {citation.unit_index for each in result.statements for citation in each.citations}
        kept_sets = [cited, *(np.argsort(-result.scores)[:size] for size in range(1, 9))]
        removed = ~build_removal_mask(kept_sets, unit_count)
        [totals] = result.predict_log_prob_drop([range(unit_count)])
        for mask, drops in zip(removed, result.predict_log_prob_drop(removed), strict=True):
            for label, drop, total in zip(get_marked_statements(row), drops, totals, strict=True):
                samples.append((drop, total, mask.mean(), mask[label["support"]].all()))
    *inputs, labels = np.array(samples).T

    def compute_log_loss(values):
        losses = LossModel(*values).predict_losses(*inputs).clip(1e-6, 1 - 1e-6)
        return -np.log(np.where(labels, losses, 1 - losses)).mean()

    bounds = [(None, None), (0.1, None), (0.01, None)]
    return LossModel(*minimize(compute_log_loss, [-1, 1, 0.5], bounds=bounds).x.round(2).tolist())


def print_table(rows):
    print(tabulate(list(rows), "keys", "github", floatfmt=".3f"), end="\n\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["train", "held-out"], default="held-out")
    parser.add_argument("--fit", action="store_true")
    options, cache = parser.parse_args(), TrainConfig().cache
    model, entailment = (
        Knot.load(cache=cache),
        EntailmentModel(SUPPORT_ENTAILMENT_MODEL, cache_dir=cache),
    )
    split = "train" if options.fit else options.split
    sets = {name: load_rows(options.data, name, split) for name in ("expertqa", "gensearch")}
    padded_rows = list(pad_rows(sets["expertqa"]))
    if options.fit:
        print(fit_loss_model(model, padded_rows))
        return
    print_table({"set": name} | measure_citations(model, entailment, r) for name, r in sets.items())
    print_table([measure_markers(model, sets["expertqa"])])
    print_table(measure_pruning(model, entailment, padded_rows))


if __name__ == "__main__":
    main()
