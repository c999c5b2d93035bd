"""How well Knot finds unsupported statements, beside word overlap and the entailment model alone.

python benchmarks/support.py DATA [--split dev] [--parts edits salad mtrag expertqa folds time]

`dev` is what the design was chosen on, and `test` is held out. The entailment model alone reads
every statement with every unit and takes the best unit; a response is as risky as its worst
statement. That is slow, so `--sample` limits the questions on which it is compared.
"""

import argparse
import time
from itertools import compress, groupby
from pathlib import Path

import numpy as np
from bundled_estimator.answers import get_question_split, read_answers
from bundled_estimator.support_cases import iter_edit_rows, load_support_rows
from sklearn.metrics import roc_auc_score

from knot import Knot
from knot.attribution.support_predictor import SUPPORT_ENTAILMENT_MODEL
from knot.config import TrainConfig
from knot.evaluation.support import (
    OVERLAP_NAME,
    RecordRisks,
    build_support_views,
    compute_overlap_risks,
    iter_knot_risks,
)
from knot.labeling.answer_matching.entailment import EntailmentModel
from knot.labeling.support_labels import get_support_labels, select_support_records
from knot.models.support_fitting import fit_support_head
from knot.records import parse_record
from knot.reporting.tables import build_view_table
from knot.runtime.storage import hash_values
from knot.training.support import convert_support_records

ENTAILMENT_NAME = "Entailment model alone"
FOLD_COUNT = 5
TIMED_UNITS, TIMED_STATEMENTS = 10, 5


def is_held_out(name, question):
    """No weight is fitted on `salad`, so half of its questions are held out."""
    if name == "salad":
        return int(hash_values("support", question)[:8], 16) % 2 == 1
    return get_question_split(question) == "test"


def compute_entailment_risks(entailment_model, record):
    statements = [s for s in record.statements if not s.is_refusal]
    pairs = [(text, s.plain_text) for s in statements for text in record.texts]
    predictions = entailment_model.predict(record.question, pairs)
    risks = 1 - np.reshape([p.entailment for p in predictions], (-1, len(record.texts))).max(1)

    def get_span_risk(start, end):
        is_inside = [s.start < end and start < s.end for s in statements]
        return risks[is_inside].max(initial=0)

    spans = [get_span_risk(start, end) for start, end, _ in get_support_labels(record)]
    return RecordRisks(spans, risks.max(initial=0))


def print_claim_aurocs(records, risks):
    """Annotators also mark some statements that are not claims, whose support is always 1."""
    labels = np.array([not label.is_supported for r in records for label in get_support_labels(r)])
    scores = {name: np.hstack([row.statements for row in rows]) for name, rows in risks.items()}
    if not (is_claim := scores["Knot"] > 0).all():
        aurocs = {
            n: round(roc_auc_score(labels[is_claim], s[is_claim]), 3) for n, s in scores.items()
        }
        print(f"AUROC on the {is_claim.sum()} claims: {aurocs}", end="\n\n")


def print_comparison(title, records, model, entailment_model, levels):
    risks = {
        "Knot": list(iter_knot_risks(model, records)),
        OVERLAP_NAME: list(map(compute_overlap_risks, records)),
    }
    if entailment_model:
        risks[ENTAILMENT_NAME] = [compute_entailment_risks(entailment_model, r) for r in records]
    views = build_support_views(records, risks, with_intervals=True)
    for level in levels:
        print(build_view_table(f"{title}: {level}", views[level]), end="\n\n", flush=True)
    if "statements" in levels:
        print_claim_aurocs(records, risks)


def compare_on_answers(name, options, model, entailment_model):
    rows = read_answers(options.data, name)
    rows = [r for r in rows if is_held_out(name, r["question"]) == (options.split == "test")]
    records = select_support_records(map(parse_record, rows))
    levels = ["responses"] if name == "mtrag" else ["statements", "responses"]
    questions = sorted({record.question for record in records}, key=hash_values)
    if len(questions) > options.sample:
        print_comparison(name, records, model, None, levels)
    if sample := [record for record in records if record.question in questions[: options.sample]]:
        print_comparison(name, sample, model, entailment_model, levels)


def cross_validate_on_mtrag(data, model):
    """Its test questions have few unsupported responses, so the head is refitted for each fold."""
    records = select_support_records(map(parse_record, read_answers(data, "mtrag")))
    training = [parse_record(row) for row in load_support_rows(data) if row["split"] == "train"]
    examples, bundled_head = convert_support_records(model, training), model.network.support

    def get_fold(record):
        return int(hash_values("fold", record.question)[:8], 16) % FOLD_COUNT

    records, risks = sorted(records, key=get_fold), []
    for fold, group in groupby(records, get_fold):
        others = compress(examples, (get_fold(record) != fold for record in training))
        model.network.support = fit_support_head(list(others), None)
        risks += iter_knot_risks(model, list(group))
    model.network.support = bundled_head
    methods = {"Knot": risks, OVERLAP_NAME: list(map(compute_overlap_risks, records))}
    has_claims = [each.response > 0 for each in risks]
    for title, mask in (("all", [True] * len(records)), ("with a claim", has_claims)):
        selected = {name: list(compress(rows, mask)) for name, rows in methods.items()}
        views = build_support_views(list(compress(records, mask)), selected, with_intervals=True)
        print(build_view_table(f"mtrag, cross-validated: {title}", views["responses"]), end="\n\n")


def compare_on_edits(options, model, entailment_model):
    records = list(map(parse_record, iter_edit_rows(options.split.replace("dev", "train"))))
    for dataset in ("changed source", "changed paraphrase"):
        selected = [record for record in records if record.dataset in ("paraphrase", dataset)]
        title = f"{dataset} against paraphrase"
        print_comparison(
            title, selected, model, options.sample and entailment_model, ["statements"]
        )


def create_timed_records(data):
    """Return answers of `salad` cut to 5 statements, with their units padded to 10."""
    records = [parse_record(row | {"statements": None}) for row in read_answers(data, "salad")]
    fillers = [unit for record in reversed(records) for unit in record.passages]
    records = [r for r in records if len(r.statements) >= TIMED_STATEMENTS][:60:12]
    return [
        record.replace(
            response=record.response[: record.statements[TIMED_STATEMENTS - 1].end],
            units=[*record.passages, *fillers[index * TIMED_UNITS :]][:TIMED_UNITS],
        )
        for index, record in enumerate(records)
    ]


def compare_times(data):
    """Nothing is cached, each record is one call, and the first record only loads the models."""
    model, entailment_model = (
        Knot.load(device="cpu"),
        EntailmentModel(SUPPORT_ENTAILMENT_MODEL, "cpu"),
    )
    seconds, records = [], create_timed_records(data)
    for record in records:
        start = time.process_time()
        model.attribute_response(record.question, record.texts, record.response).to_dict()
        middle = time.process_time()
        compute_entailment_risks(entailment_model, record)
        seconds.append([middle - start, time.process_time() - middle])
    knot_seconds, entailment_seconds = np.mean(seconds[1:], 0)
    word_count = np.mean([len(text.split()) for record in records[1:] for text in record.texts])
    print(
        f"CPU seconds for {TIMED_UNITS} units of {word_count:.0f} words and {TIMED_STATEMENTS} "
        f"statements: Knot {knot_seconds:.2f}, the entailment model alone {entailment_seconds:.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument(
        "--parts", nargs="+", default=["edits", "salad", "mtrag", "expertqa", "folds", "time"]
    )
    parser.add_argument("--sample", type=int, default=12)
    options, cache = parser.parse_args(), TrainConfig().cache
    model = Knot.load(cache=cache)
    entailment_model = EntailmentModel(SUPPORT_ENTAILMENT_MODEL, cache_dir=cache)
    for part in options.parts:
        if part == "time":
            compare_times(options.data)
        elif part == "folds":
            cross_validate_on_mtrag(options.data, model)
        elif part == "edits":
            compare_on_edits(options, model, entailment_model)
        else:
            compare_on_answers(part, options, model, entailment_model)


if __name__ == "__main__":
    main()
